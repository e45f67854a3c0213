"""Running a case once, and naming what goes wrong."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Access
from dispatchdbg.model.findings import FindingKind
from dispatchdbg.ops import domains, flags, reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.check import Check, ReferenceDevices
from dispatchdbg.ops.generators import set_random_state
from dispatchdbg.ops.mismatch import Mismatch, output_label
from dispatchdbg.ops.operator import leaves
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.replay.isolate.case import Case
from dispatchdbg.replay.isolate.messages import Symptom
from dispatchdbg.replay.runtime.indexed import IndexedPart
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.replay.runtime.unindexed import Unindexed

_SPECIAL = {"NaN": torch.isnan, "Inf": torch.isinf}


@dataclass
class Attempt:
    """The result of running a case once: its symptom, its outputs, and the check that judged them."""

    symptom: Symptom
    outputs: Outputs = field(default_factory=dict)
    output: str | None = None  # the one that shows the symptom
    check: Check | None = None
    mismatch: Mismatch | None = None


def run_once(case: Case, setup: Setup, running: Callable[[bool], None], judged: bool = True) -> Attempt:
    """Calls `running` before and after the op, so that the parent can tell whether a crash was the op's."""
    flags.apply(case.settings)
    if violation := domains.violation(case.call):
        # Cutting the other arguments could change the valid range, and that would be another fault.
        fault = [violation.argument.partition("[")[0], *map(violation.evidence.get, ("value", "valid"))]
        return Attempt(Symptom(FindingKind.BAD_INPUT, json.dumps(fault), f"has a bad input: {violation.message}"))
    call, backend = case.clone_mutated_args(), setup.backend(case.device)
    devices = ReferenceDevices()  # each attempt has a whole allowance, or a workaround might pass on a sample
    check = (
        Check(call, case.settings, case.device.type, exhaustive=setup.exhaustive, devices=devices) if judged else None
    )
    unindexed = Unindexed(part) if judged and (part := IndexedPart.of(call)) else None
    set_random_state(case.device, case.generator)
    running(True)
    try:
        outputs = call.run()
        backend.synchronize()
    except torch.OutOfMemoryError as error:
        return Attempt(Symptom(FindingKind.OP_ERROR, type(error).__name__, "runs out of memory"))
    except Exception as error:
        if death := backend.error():
            return Attempt(Symptom(FindingKind.DEVICE_FAULT, death, f"kills the device's context: {death}"))
        # Sizes and positions in the message change as the inputs shrink.
        return Attempt(Symptom(FindingKind.OP_ERROR, re.sub(r"\d+", "#", describe(error)), f"raises {describe(error)}"))
    finally:
        running(False)
    if check is None:
        return Attempt(Symptom(unchecked="only a failure to run was looked for"), outputs)
    judgement = check.judge(outputs)
    judgement = unindexed.judge(judgement) if unindexed else judgement
    unchecked = judgement.unchecked.summary if judgement.unchecked else None
    if found := judgement.mismatch:
        label = found.evidence.get("output", "")
        name = next((name for name in outputs if output_label(name, len(outputs) > 1) == label), None)
        identity = "" if len(outputs) == 1 or "[" in (name or "") else label
        return Attempt(Symptom(FindingKind.WRONG_RESULT, identity, found.headline), outputs, name, check, found)
    if made := _new_non_finite(case.call, outputs):
        name, special = made
        text = f"makes {special} from inputs that hold none"
        return Attempt(Symptom(FindingKind.NON_FINITE, special, text, unchecked), outputs, name, check)
    return Attempt(Symptom(unchecked=unchecked), outputs, None, check)


def _new_non_finite(call: Call, outputs: Outputs) -> tuple[str, str] | None:
    scratch = reference.scratch_names(call)
    numbers = [item for value in call.arguments.values() for _, item in leaves("", value) if isinstance(item, float)]
    given = [tensor for _, tensor in call.tensors(Access.READ, Access.UPDATE)]
    given.append(torch.tensor(numbers, dtype=torch.float64, device="cpu"))
    for special in _SPECIAL:
        name = next((name for name, tensor in outputs.items() if name not in scratch and _holds(tensor, special)), None)
        if name is not None and not any(_holds(tensor, special) for tensor in given):
            return name, special
    return None


def _holds(tensor: torch.Tensor, special: str) -> bool:
    if not is_inexact(tensor.dtype) or tensor.layout != torch.strided:
        return False
    return bool(_SPECIAL[special](tensor.float() if tensor.itemsize == 1 else tensor).any())
