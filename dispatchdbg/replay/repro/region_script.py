"""Writing the script for a miscompile: a function of a few ops, run with and without torch.compile."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dispatchdbg import compiler_compat
from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.findings import FindingKind
from dispatchdbg.model.graph import HIGHER_ORDER, OF_BASE, OF_INPUT, Node, position_in, tagged
from dispatchdbg.ops import arguments
from dispatchdbg.ops.arguments import DTYPES, dtype_name
from dispatchdbg.regions import settings as region_settings
from dispatchdbg.regions import symbols
from dispatchdbg.regions.call import RegionCall
from dispatchdbg.regions.check import RegionCheck
from dispatchdbg.regions.compiler import Compiled
from dispatchdbg.replay.isolate.messages import Symptom
from dispatchdbg.replay.narrow.explain import option_line
from dispatchdbg.replay.narrow.messages import Variant
from dispatchdbg.replay.narrow.worker import RegionWorker
from dispatchdbg.replay.repro import literals, script, settings
from dispatchdbg.replay.repro.folder import SCRIPT
from dispatchdbg.replay.repro.outcome import BEGINS, FAILED, PASSED

_TITLE = '"""torch.compile gets these ops wrong. Cut out of a run by dispatchdbg. Exits non-zero if that shows."""\n'
_OPERATORS = {
    "Add": " + ",
    "Mul": " * ",
    "FloorDiv": " // ",
    "CleanDiv": " // ",
    "Mod": " % ",
    "PythonMod": " % ",
    "IntTrueDiv": " / ",
    "FloatTrueDiv": " / ",
}
_FUNCTIONS = {"Max": "max", "Min": "min", "ToFloat": "float", "TruncToInt": "int"}


def write(
    worker: RegionWorker,
    defaults: dict[str, Any],
    variant: list[Any],
    symptom: dict[str, Any],
    folder: str,
    imports: list[str],
) -> list[str]:
    """Write the script and its data. Returns a description of each tensor that the function takes."""
    chosen, expected = Variant(*variant), Symptom(**symptom)
    call, compiled = worker.variant(chosen)
    if node := next((node for node in call.graph.nodes if node.op.startswith(HIGHER_ORDER)), None):
        raise UsageError(f"the fault takes {node.op}, which repro cannot write as a script")
    data = literals.Data(Path(folder))
    try:
        writer = _Writer(call, data, is_static=chosen.static)
        options = {
            name: value
            for name, value in call.graph.compiler.items()
            if name in region_settings.differing(call.graph.compiler)
        }
        setup = [
            f"DEVICE = {literals.string(str(call.device))}",
            *script.versions(call.device),
            "aten = torch.ops.aten",
        ]
        setup += [script.REGISTERED] * bool(imports)
        setup += settings.lines_for(call.graph.settings, call.device.type, None, defaults)
        setup += [option_line({name: value}) for name, value in options.items()]
        parts = [
            "\n".join(part) for part in (setup, writer.function(), writer.runner(), writer.verdict(compiled, expected))
        ]
        source = script.assembled(
            _TITLE, script.header(worker.event, worker.trace.info, expected, imports), parts, data, imports
        )
        imported = "".join(
            f"import {module}\n" for module in compiler_compat.CONFIG_MODULES.values() if f"{module}." in source
        )
        Path(folder, SCRIPT).write_text(
            source.replace("import torch\n", f"import torch\n{imported}", 1), encoding="ascii"
        )
    except OSError as error:
        raise UsageError(f"cannot write the repro: {error.strerror}") from None
    return [
        f"x{at} {dtype_name(one.dtype)}{list(one.shape)}" for at, one in enumerate(call.inputs) if torch.is_tensor(one)
    ]


class _Writer:
    """Every name in the script is made here, and every value goes through `literals`."""

    def __init__(self, call: RegionCall, data: literals.Data, *, is_static: bool) -> None:
        self._call, self._graph, self._data, self._is_static = call, call.graph, data, is_static
        self._names = {item.value: f"x{at}" for at, item in enumerate(call.graph.inputs)}
        tensors = {f"x{at}": one for at, one in enumerate(call.inputs) if torch.is_tensor(one)}
        self._tensors = script.Tensors(tensors | (call.tangents or {}), call.device, data)
        self._symbols: dict[str, str] = {}
        for at, item in enumerate(call.graph.inputs):
            places = [(item.number, f"x{at}"), *((size, f"x{at}.shape[{dim}]") for dim, size in enumerate(item.shape))]
            places += [(step, f"x{at}.stride({dim})") for dim, step in enumerate(item.stride)]
            for tree, text in places:
                self._symbols.setdefault(symbols.name_of(tree) or "", text)

    def function(self) -> list[str]:
        lines = [f"def function({', '.join(self._names.values())}):"]
        read = {*tagged(self._graph.outputs, "tensor"), *(value for node in self._graph.nodes for value in node.reads)}
        for node in self._graph.nodes:
            lines += self._statement(node, read | {place[0] for place in node.binds.values()})
        return [*lines, f"    return {self._text(self._graph.outputs)}"]

    def _statement(self, node: Node, read: set[int]) -> list[str]:
        op, names = self._call.program.operator(node.op), node.op.split(".")
        assert op is not None
        target = "aten" if names[0] == "aten" else literals.attribute("torch.ops", names[0])
        for name in names[1:]:
            target = literals.attribute(target, name)
        given = [self._text(item) for item in node.args]
        given += [f"{name}={self._text(item)}" for name, item in node.kwargs.items() if name in op.parameters]
        text = (
            given[0]
            if op.base == "lift_fresh_copy"
            else f"{given[0]}.item()"
            if op.base == "item"
            else f"{target}({', '.join(given)})"
        )
        for value in node.results:
            self._names[value] = f"t{len(self._names)}" if value in read else "_"
        if read.intersection(node.results):
            is_one = len(op.schema.returns) == 1 and "List" not in str(op.schema.returns[0].type)
            results = ", ".join(self._names[value] for value in node.results)
            text = f"{results if is_one else f'[{results}]'} = {text}"
        for name, (value, *dim) in node.binds.items():
            self._symbols[name] = self._names[value] + "".join(f".shape[{int(at)}]" for at in dim)
        contexts = ", ".join(_contexts(node.settings))
        return [f"    with {contexts}:", f"        {text}"] if contexts else [f"    {text}"]

    def _text(self, item: Any) -> str:
        match item:
            case list(items) | {"tuple": list(items)}:
                return f"[{', '.join(map(self._text, items))}]"
            case {"tensor": int(value)}:
                return self._names[value]
            case {"symbol": str(name)}:
                return self._symbols[name]
            case {"call": str(name), "of": list(items)} if name in _OPERATORS:
                return f"({_OPERATORS[name].join(map(self._text, items))})"
            case {"call": str(name), "of": list(items)} if name in _FUNCTIONS:
                return f"{_FUNCTIONS[name]}({', '.join(map(self._text, items))})"
            case {"call": _}:
                raise UsageError("the fault takes arithmetic on sizes that repro cannot write as a script")
            case {"constant": list(numbers), "dtype": str(dtype), "shape": list(shape)}:
                nested = (
                    torch.tensor(arguments.decode(numbers, _no_tensor, torch.device), dtype=DTYPES[dtype])
                    .view(shape)
                    .tolist()
                )
                return f"torch.tensor({literals.value(nested, self._tensors.device, str)}, dtype={DTYPES[dtype]})"
        return literals.value(arguments.decode(item, _no_tensor, self._call.program.device), self._tensors.device, str)

    def runner(self) -> list[str]:
        """`run` gives what is compared: the results and the inputs after the call, or the gradients."""
        call, inputs = self._call, self._tensors
        lines, leaves = ["def run(function):", *(f"    {line}" for line in inputs.shared_lines())], []
        for at, (item, value) in enumerate(zip(self._graph.inputs, call.inputs, strict=True)):
            source = inputs.source(value) if torch.is_tensor(value) else literals.number(value)
            lines.append(f"    x{at} = {source}{'.requires_grad_()' * item.requires_grad}")
            leaves += [f"x{at}"] * item.requires_grad
        names = ", ".join(f"x{at}{'' if item.is_leaf else '.clone()'}" for at, item in enumerate(self._graph.inputs))
        if call.generator is not None and self._graph.draws:
            state = self._data.storage("generator", call.generator.untyped_storage(), torch.uint8)
            lines.append(f"    {settings.generator_line(call.device, state)}")
        contexts = ", ".join(
            _contexts({name: value for name, value in self._graph.settings.items() if name != "grad" and value})
        )
        lines += [
            f"    inputs = [{names}]",
            *[f"    with {contexts}:"] * bool(contexts),
            f"    {'    ' * bool(contexts)}results = function(*inputs)",
        ]
        if call.tangents is None:
            return [*lines, "    return [*results, *inputs]"]
        targets = [
            f"{'inputs' if name.startswith(OF_INPUT) else 'results'}[{position_in(name)}]"
            + "._base" * name.startswith(OF_BASE)
            for name in call.tangents
        ]
        lines.append(f"    gradients = [{', '.join(map(inputs.source, call.tangents.values()))}]")
        given = f"[{', '.join(targets)}], [{', '.join(leaves)}], gradients"
        return [*lines, f"    return torch.autograd.grad({given}, materialize_grads=True)"]

    def _position(self, name: str) -> int:
        """Of an output, in what `run` returns."""
        if self._call.tangents is not None:
            return sum(item.requires_grad for item in self._graph.inputs[: position_in(name)])
        return position_in(name) + (0 if name[0].isdigit() else len(self._graph.outputs))

    def verdict(self, compiled: Compiled, symptom: Symptom) -> list[str]:
        compiling = f"run(torch.compile(function, dynamic={not self._is_static}))"
        lines = ["eager = run(function)", f'print("{BEGINS} the compiled function", flush=True)']
        if symptom.kind != FindingKind.WRONG_RESULT:
            waits = ["    torch.cuda.synchronize()"] * (self._call.device.type == "cuda")
            failure = f'    sys.exit(f"{FAILED}{{type(error).__name__}}: {{error}}")'
            return [
                *lines,
                "try:",
                f"    {compiling}",
                *waits,
                "except Exception as error:",
                failure,
                f'print("{PASSED}it runs")',
            ]
        outputs, log = compiled.run(self._call)
        check = RegionCheck(self._call, log)
        lines.append(f"compiled = {compiling}")
        if not (wrong := check.judge(outputs).wrong) and (found := check.aliasing(outputs)):
            left, right = map(self._position, found[:2])
            lines += [
                f"shares = [x[{left}].untyped_storage() is x[{right}].untyped_storage() for x in (eager, compiled)]",
                "if shares[0] != shares[1]:",
                f'    sys.exit(f"{FAILED}two tensors share memory: {{shares[0]}} eager, {{shares[1]}} compiled")',
            ]
            return [*lines, f'print("{PASSED}the same tensors share memory")']
        name = wrong[0] if wrong else next(iter(outputs))
        at, expectation = self._position(name), check.expectation(name)
        tolerance = float(expectation[1].nan_to_num(0.0, 0.0).max()) if expectation and expectation[1].numel() else 0.0
        expected = f"eager[{at}]"
        if self._graph.draws:
            lines.append(
                "# Eager mode draws other numbers, so this is what it gives with those of the compiled forward."
            )
            expected = f"{self._data.tensor('expected', check.eager[name])}.to(DEVICE)"
        if (
            outputs[name].shape == check.eager[name].shape
            and outputs[name].is_floating_point()
            and outputs[name].numel()
        ):
            gap = float((outputs[name].double() - check.eager[name].double()).abs().nan_to_num(math.inf).max())
            tolerance = min(tolerance, gap / 2)  # where only some elements may be so far off
        return [
            *lines,
            "try:",
            f"    torch.testing.assert_close(compiled[{at}], {expected}, rtol=0, atol={tolerance:.3g}, equal_nan=True)",
            "except AssertionError as error:",
            f'    sys.exit("{FAILED}" + " ".join(str(error).split()))',
            f'print("{PASSED}the compiled function agrees with eager mode")',
        ]


def _no_tensor(_: int) -> torch.Tensor:
    raise arguments.Undecodable


def _contexts(values: dict[str, Any]) -> Iterator[str]:
    if "grad" in values:
        yield f"torch.set_grad_enabled({bool(values['grad'])})"
    for name, device in region_settings.AUTOCAST.items():
        if name in values:
            dtype = DTYPES.get(values[name])
            yield f'torch.autocast("{device}", {dtype or "enabled=False"})'
