"""Dynamic sizes and numbers as data: an expression is a tree of calls from a fixed table."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch

from dispatchdbg import compiler_compat
from dispatchdbg.ops.arguments import Undecodable

Symbols = dict[str, Any]  # plain numbers when a graph runs, and symbolic ones while it is compiled
_MOST_EXPONENT = 64  # a power of integers has no bound on its size


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *numbers: reduce(function, numbers)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and (exponent > _MOST_EXPONENT or abs(base) >= 2**64):
        raise Undecodable
    return base**exponent


# By the name of sympy's class, or torch's.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: function
    for names, function in {
        "Add": _folding(operator.add),
        "Mul": _folding(operator.mul),
        "Max": _folding(torch.sym_max),
        "Min": _folding(torch.sym_min),
        "And BitwiseFn_bitwise_and": _folding(operator.and_),
        "Or BitwiseFn_bitwise_or": _folding(operator.or_),
        "Not": torch.sym_not,
        "Pow PowByNatural FloatPow": _power,
        "FloorDiv CleanDiv": operator.floordiv,
        "Mod PythonMod": operator.mod,
        "IntTrueDiv FloatTrueDiv": operator.truediv,
        "ToFloat": torch.sym_float,
        "TruncToInt": math.trunc,
        "FloorToInt floor": math.floor,
        "CeilToInt ceiling": math.ceil,
        "RoundToInt": round,
        "Abs": abs,
        "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
        "Equality": operator.eq,
        "Unequality": operator.ne,
        "StrictLessThan": operator.lt,
        "LessThan": operator.le,
        "StrictGreaterThan": operator.gt,
        "GreaterThan": operator.ge,
    }.items()
    for name in names.split()
}


def encode(number: Any) -> Any:
    """Raises Undecodable if it takes a function that is not in the table."""
    return _tree(compiler_compat.expression_of(number)) if isinstance(number, compiler_compat.SYMBOLIC) else number


def _tree(expression: Any) -> Any:
    name = type(expression).__name__
    if name in ("bool", "BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if expression.is_Symbol:
        return {"symbol": expression.name}
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if name not in _FUNCTIONS:
        raise Undecodable(f"it computes a size or a number with {name}")
    return {"call": name, "of": [_tree(argument) for argument in expression.args]}


def evaluate(tree: Any, symbols: Mapping[str, Any]) -> Any:
    match tree:
        case bool() | int() | float():
            return tree
        case {"symbol": str(name)} if name in symbols:
            return symbols[name]
        case {"call": str(name), "of": list(arguments)} if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(evaluate(argument, symbols) for argument in arguments))
    raise Undecodable


def name_of(tree: Any) -> str | None:
    """If the expression is just a symbol."""
    return tree.get("symbol") if isinstance(tree, dict) else None
