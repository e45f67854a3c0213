"""The end of a script: the lines that run the op, and exit with 1 if the failure shows."""

import math
from typing import Any, NamedTuple

import torch

from dispatchdbg.model.findings import FindingKind
from dispatchdbg.ops import reference, sparse
from dispatchdbg.ops.arithmetic import same
from dispatchdbg.ops.call import CPU, Call
from dispatchdbg.ops.precision import is_inexact, widened
from dispatchdbg.replay.isolate.attempt import Attempt
from dispatchdbg.replay.isolate.case import Case
from dispatchdbg.replay.isolate.messages import Symptom
from dispatchdbg.replay.repro import literals
from dispatchdbg.replay.repro.outcome import BEGINS, FAILED, PASSED

_MOST_PLAIN = 2**26  # elements, for the script to hold a float64 copy

_WIDEN = '''\
def widen(value):
    """The same argument for the reference: on the CPU, contiguous, in float64."""
    if isinstance(value, list):
        return [widen(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.to("cpu", widen(value.dtype), copy=True).contiguous()
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value'''

_REPORT = f'''\
if not right.all():
    at = (~right).nonzero()[0].tolist()
    print(f"at {{at}}: got {{actual[tuple(at)].item()}}, expected {{expected[tuple(at)].item()}}")
    sys.exit(f"{FAILED}{{int((~right).sum())}} of {{right.numel()}} elements are wrong")'''


class Epilogue(NamedTuple):
    """The last lines of a script, and the helper functions that they call."""

    lines: list[str]
    helpers: tuple[str, ...] = ()


def epilogue(case: Case, symptom: Symptom, attempt: Attempt, data: literals.Data) -> Epilogue:
    kind = case.device.type
    wait = [] if kind == "cpu" else [f"torch.{kind}.synchronize({'' if kind == 'mps' else 'DEVICE'})"]
    if symptom.kind == FindingKind.BAD_INPUT:
        return Epilogue(_bad_input(symptom, wait))
    if symptom.kind == FindingKind.NON_FINITE and attempt.output:
        return Epilogue(_non_finite(case.call, attempt.output, attempt.outputs[attempt.output].dtype, symptom.identity))
    if symptom.kind in (None, FindingKind.WRONG_RESULT) and (compared := _compared(case, attempt, data)):
        return compared
    return Epilogue([*_guarded(wait, fatal=symptom.is_fatal), _passed("the op ran; its result was not checked")])


def _passed(text: str) -> str:
    return f"print({literals.string(PASSED + text)})"


def _guarded(wait: list[str], fatal: bool) -> list[str]:
    # An op that kills the context may raise something else first. The wait then gives the device's own error.
    call = (
        ["try:", "    op(**arguments)", "finally:", f"    {wait[0]}"] if wait and fatal else ["op(**arguments)", *wait]
    )
    return [
        *(["faulthandler.enable()"] if fatal else []),
        f'print("{BEGINS}", op, flush=True)',
        "try:",
        *(f"    {line}" for line in call),
        "except Exception as error:",
        "    traceback.print_exc()",
        f'    sys.exit(f"{FAILED}{{type(error).__name__}}: {{error}}")',
    ]


def _bad_input(symptom: Symptom, wait: list[str]) -> list[str]:
    return [
        f"print({literals.string(f'The call {symptom.text}')})",
        *_guarded(wait, fatal=True),
        f'sys.exit("{FAILED}the op accepted the bad input without an error")',
    ]


def _non_finite(call: Call, name: str, dtype: torch.dtype, special: str) -> list[str]:
    return [
        *_get(call, "actual", name, then=".cpu().float()" if dtype.itemsize == 1 else ".cpu()"),
        f"found = actual.is{special.lower()}().nonzero().tolist()",
        "if found:",
        f'    sys.exit(f"{FAILED}{special} in {{len(found)}} of {{actual.numel()}} elements, first at {{found[0]}}")',
        _passed(f"there is no {special}"),
    ]


def _get(call: Call, variable: str, name: str, arguments: str = "arguments", then: str = ".cpu()") -> list[str]:
    """Lines that call the op and pick an output, which is named as `Call.outputs` names it."""
    head, bracket, rest = name.partition("[")
    if not head.isdigit():
        return [f"op(**{arguments})", f"{variable} = {arguments}[{literals.string(head)}]{bracket}{rest}{then}"]
    returns = call.op.schema.returns
    picked = f"op(**{arguments}){f'[{head}]' if len(returns) > 1 else ''}{bracket}{rest}"
    if "Tensor" not in str(returns[int(head)].type):
        picked = f"torch.tensor({picked}, dtype=torch.float64)"
    return [f"{variable} = {picked}{then}"]


def _compared(case: Case, attempt: Attempt, data: literals.Data) -> Epilogue | None:
    """The strongest comparison that the op's check supports. None if there is nothing to compare."""
    call, evidence = case.call, attempt.mismatch.evidence if attempt.mismatch else {}
    scratch = reference.scratch_names(call)
    names = [name for name, tensor in attempt.outputs.items() if name not in scratch and tensor.layout == torch.strided]
    if not names or attempt.check is None:
        return None
    misshapen = [name for name in names if list(attempt.outputs[name].shape) == evidence.get("actual_shape")]
    if misshapen:
        return _shape(call, misshapen[0], evidence["expected_shape"])
    name = names[0] if attempt.mismatch is None else attempt.output if attempt.output in names else None
    expectation = attempt.check.expectation(name) if name else None
    if name and expectation and expectation[0].shape == attempt.outputs[name].shape:
        expected, allowed = expectation[0].to(widened(expectation[0].dtype)), expectation[1]
        errors = _errors(attempt.outputs[name], expected)
        # The check has finer rules, as for overflow. The script's simple one is used only where it says the same.
        if bool((errors > allowed).any()) == (attempt.mismatch is not None):
            return _whole(call, name, expected, allowed, errors, data)
    if attempt.mismatch is None:
        return None
    if name and not call.op.random and 0 < len(evidence.get("position", ())) == attempt.outputs[name].dim():
        return _element(call, name, evidence)
    return _as_observed(call, name or names[-1], attempt, data)


def _shape(call: Call, name: str, shape: list[int]) -> Epilogue:
    failure = f'    sys.exit(f"{FAILED}the shape is {{list(actual.shape)}}, where {shape} is right")'
    test = [f"if list(actual.shape) != {shape}:", failure, _passed("the shape is right")]
    return Epilogue([*_get(call, "actual", name, then=""), *test])


def _errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """As the script will see them: 0 where the two are alike, and Inf where the difference is not a number."""
    rounded, actual = expected.to(actual.dtype).to(expected.dtype), actual.cpu().to(expected.dtype)
    error = (actual - expected if is_inexact(expected.dtype) else actual.double() - expected.double()).abs()
    alike = same(actual, rounded)
    return error.nan_to_num(math.inf, math.inf).masked_fill(alike, 0)


def expected_lines(
    call: Call, name: str, expected: torch.Tensor, allowed: torch.Tensor, data: literals.Data
) -> Epilogue:
    if not _has_plain_reference(call, name, expected, allowed):
        return Epilogue(["# What a reference on the CPU gave.", f"expected = {data.tensor('expected', expected)}"])
    widening = "wide = {name: widen(value) for name, value in arguments.items()}"
    return Epilogue([widening, *_get(call, "expected", name, "wide", then="")], (_WIDEN,))


def of_stored(
    call: Call, name: str, actual: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor, data: literals.Data
) -> Epilogue:
    """It compares a result that it holds, and does not run the op in its own dtype."""
    stored = ["# What the op gave where it went wrong.", f"actual = {data.tensor('actual', actual)}"]
    return _whole(call, name, expected, allowed, _errors(actual, expected), data, stored)


def _whole(
    call: Call,
    name: str,
    expected: torch.Tensor,
    allowed: torch.Tensor,
    errors: torch.Tensor,
    data: literals.Data,
    actual: list[str] | None = None,
) -> Epilogue:
    lines, helpers = expected_lines(call, name, expected, allowed, data)
    lines += actual or _get(call, "actual", name)
    if is_inexact(expected.dtype):
        lines.append("rounded, actual = expected.to(actual.dtype).to(expected.dtype), actual.to(expected.dtype)")
        right, error = "(actual == rounded) | (actual.isnan() & expected.isnan())", "actual - expected"
    else:
        right, error = "(actual == expected)", "actual.double() - expected.double()"
    if bool(allowed.any()):
        lines.append(f"allowed = {_tolerance(errors, allowed, data)}  # what rounding can explain")
        right += f" | (({error}).abs() <= allowed)"
    return Epilogue([*lines, f"right = {right}", _REPORT, _passed("the result is right")], helpers)


def _has_plain_reference(call: Call, name: str, expected: torch.Tensor, allowed: torch.Tensor) -> bool:
    """Whether the op's own float64 kernel on the CPU gives the expected values. This does what `widen` will do."""
    tensors = [tensor for _, tensor in call.tensors()]
    if sum(tensor.numel() for tensor in tensors) > _MOST_PLAIN or any(map(sparse.is_sparse, tensors)):
        return False
    wide = call.map(lambda _, tensor: tensor.to("cpu", widened(tensor.dtype), copy=True).contiguous())
    wide = wide.map(lambda _, dtype: widened(dtype), torch.dtype).map(lambda *_: CPU, torch.device)
    try:
        plain = wide.run()[name]
    except Exception:
        return False
    if (plain.shape, plain.dtype) != (expected.shape, expected.dtype):
        return False
    alike = same(plain, expected)
    return bool((alike | ((plain - expected).abs() <= allowed / 16) if is_inexact(plain.dtype) else alike).all())


def _tolerance(errors: torch.Tensor, allowed: torch.Tensor, data: literals.Data) -> str:
    """One number, if the failure shows even against the largest tolerance. Otherwise one for each element."""
    largest = float(f"{float(allowed.max()) * 1.01:.3g}")
    if math.isfinite(largest) and bool((errors > largest).any()) == bool((errors > allowed).any()):
        return repr(largest)
    return data.tensor("allowed", allowed)


def _element(call: Call, name: str, evidence: dict[str, Any]) -> Epilogue:
    """For an output that is too large to compare whole."""
    at = [int(part) for part in evidence["position"]]
    expected, allowed = (complex(evidence[key]) for key in ("expected", "allowed"))
    return Epilogue(
        [
            *_get(call, "actual", name, then=f"{at}.item()"),
            "# The worst element: what a reference on the CPU gave, and what rounding can explain.",
            f"expected, allowed = {literals.number(expected if expected.imag else expected.real)}, "
            + literals.number(allowed.real),
            "if not (actual == expected or abs(actual - expected) <= allowed):",
            f'    sys.exit(f"{FAILED}element {at} is {{actual}}, where {{expected}} is right")',
            _passed("that element is right"),
        ]
    )


def _as_observed(call: Call, name: str, attempt: Attempt, data: literals.Data) -> Epilogue:
    """For an op with many right answers, the script can only recognize the wrong one."""
    assert attempt.mismatch is not None
    wrong = attempt.outputs[name]
    headline = f"{FAILED}this is the result that {attempt.mismatch.headline}"
    return Epilogue(
        [
            "# The op has more than one right answer. This one was checked by its properties, and is wrong:",
            *(literals.comment(f"  {detail}") for detail in attempt.mismatch.details),
            f"wrong = {data.tensor('wrong', wrong)}",
            *_get(call, "actual", name),
            "if torch.allclose(actual, wrong, rtol=1e-5, atol=0, equal_nan=True):",
            f"    sys.exit({literals.string(headline)})",
            _passed("the result is not the wrong one seen before; it was not checked further"),
        ]
    )
