"""A script that shows a finding on a machine with no GPU, and none of the program's code.

For a wrong result it holds the op's inputs and what the op gave, and compares that with a reference on the CPU. Where
the op was wrong only on the recorded machine, all that is known of its result is the digest.
"""

import math
from dataclasses import replace
from pathlib import Path

import torch

from dispatchdbg.model.digest import KEY_SECOND, KEY_START, KEY_STEP
from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.events import Event
from dispatchdbg.model.findings import FindingKind
from dispatchdbg.ops import stock
from dispatchdbg.ops.call import CPU
from dispatchdbg.ops.precision import widened
from dispatchdbg.replay.isolate.attempt import Attempt
from dispatchdbg.replay.isolate.case import Case, placed
from dispatchdbg.replay.isolate.messages import Symptom, Window
from dispatchdbg.replay.isolate.worker import IsolateWorker
from dispatchdbg.replay.repro import assertions, literals, script
from dispatchdbg.replay.repro.folder import SCRIPT
from dispatchdbg.replay.repro.outcome import FAILED, PASSED
from dispatchdbg.replay.runtime.digests import limits_of
from dispatchdbg.replay.runtime.setup import Setup

_TITLE = '''\
"""What one PyTorch operator gave, against the CPU. It needs no GPU, and exits non-zero if that is wrong."""
'''
DIGEST = f'''\
def digest(tensor):
    """As dispatchdbg records it. The probes are sums with pseudo-random weights by position."""
    values = tensor.double().flatten()
    finite = values[values.isfinite()]
    values = values.nan_to_num(0.0, 0.0, 0.0)
    t = (torch.arange(len(values)) * {KEY_STEP:#x} + {KEY_START:#x}) & 0xFFFFFFFF
    keys = [((t ^ t >> 15) | 1) * t * factor for factor in (1, {KEY_SECOND:#x})]
    a, b = ((key & 0x807FFFFF | 0x3F000000).int().view(torch.float32).double() for key in keys)
    sums = dict(sum=values.sum(), abs_sum=values.abs().sum(), probe_a=values @ a, probe_b=values @ b)
    return dict(min=finite.min(), max=finite.max(), **sums)'''
_COMPARE_DIGESTS = f"""\
right = digest(expected)
wrong = [name for name in recorded if abs(recorded[name] - right[name]) > allowed[name]]
for name in wrong:
    print(f"{{name}}: recorded {{recorded[name]:.8g}}, expected {{right[name]:.8g}} +- {{allowed[name]:.2g}}")
if wrong:
    sys.exit("{FAILED}no result within rounding of the expected one has the recorded digest")
print("{PASSED}the recorded digest is within rounding")"""


def write(
    isolated: IsolateWorker, setup: Setup, windows: list[Window] | None, kind: str, by_digest: bool, folder: str
) -> None:
    """For the loaded op, and a finding of this kind. `by_digest` says that its digest is what showed the fault."""
    case = isolated.resized(windows)
    if case is None or case.call.op.namespace != "aten" or case.call.through or not case.is_dense or case.call.draws:
        raise UsageError("that takes one of torch's own ops, on dense tensors and with no random numbers")
    on_cpu, data = _on_the_cpu(case), literals.Data(Path(folder))
    attempt = isolated.rerun(case if kind == FindingKind.WRONG_RESULT else on_cpu)
    symptom, title = attempt.symptom, _TITLE
    if kind != FindingKind.WRONG_RESULT:
        if symptom.kind != kind:
            raise UsageError("on the CPU the op does not fail that way")
        epilogue, title = assertions.epilogue(on_cpu, symptom, attempt, data), script.TITLE
    elif attempt.mismatch:
        epilogue = _of_result(on_cpu, attempt, data)
    elif not by_digest:
        raise UsageError("run by itself, the op is right")
    else:
        epilogue = _of_digest(isolated.event, setup, on_cpu, attempt, data)
        symptom = Symptom(kind, text="gave a wrong result on the recorded machine")
    opening = ['DEVICE = "cpu"', *script.versions(CPU)]
    parts = ["\n".join(part) for part in (opening, script.call_lines(on_cpu, data), epilogue.lines)]
    header = script.header(isolated.event, isolated.trace.info, symptom, [])
    source = script.assembled(title, header, [*epilogue.helpers, "\n\n".join(parts)], data, [])
    Path(folder, SCRIPT).write_text(source, encoding="ascii")


def _on_the_cpu(case: Case) -> Case:
    """With the same strides, and the same sharing of storages."""
    storages = {tensor.untyped_storage(): tensor.untyped_storage().cpu() for _, tensor in case.call.tensors()}
    call = case.call.map(lambda _, one: placed(one, storages[one.untyped_storage()], int(one.storage_offset())))
    return replace(case, call=call.map(lambda *_: CPU, torch.device), device=CPU, generator=None)


def _expectation(attempt: Attempt, name: str | None) -> tuple[torch.Tensor, torch.Tensor] | None:
    found = attempt.check.expectation(name) if name and attempt.check else None
    if found is None or found[0].shape != attempt.outputs[name or ""].shape:
        return None
    return found[0].to(widened(found[0].dtype)), found[1]


def _of_result(case: Case, attempt: Attempt, data: literals.Data) -> assertions.Epilogue:
    if not attempt.output or (expectation := _expectation(attempt, attempt.output)) is None:
        raise UsageError("the op has no one right answer, or its result is too large")
    with stock.in_use():
        return assertions.of_stored(case.call, attempt.output, attempt.outputs[attempt.output], *expectation, data)


def _of_digest(event: Event, setup: Setup, case: Case, attempt: Attempt, data: literals.Data) -> assertions.Epilogue:
    for ref in event.outputs:
        expectation = _expectation(attempt, ref.name) if ref.name in attempt.outputs else None
        if not (ref.digest and expectation and ref.numel) or expectation[0].is_complex():
            continue
        allowed, right = limits_of(*expectation), setup.digest(expectation[0])
        recorded = {name: getattr(ref.digest, name) for name in allowed}
        if any(allowed[name] < abs(recorded[name] - getattr(right, name)) < math.inf for name in allowed):
            with stock.in_use():
                expected = assertions.expected_lines(case.call, ref.name, *expectation, data)
            lines = [f"recorded = {_numbers(recorded)}", f"allowed = {_numbers(allowed)}  # what rounding can explain"]
            return assertions.Epilogue([*expected.lines, *lines, _COMPARE_DIGESTS], (*expected.helpers, DIGEST))
    raise UsageError("run by itself the op is right, and its recorded digest does not show the fault")


def _numbers(values: dict[str, float]) -> str:
    return f"dict({', '.join(f'{name}={literals.number(float(value))}' for name, value in values.items())})"
