"""Checking a Triton kernel: against its reference if it has one, and against itself."""

from functools import partial

import torch

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Event
from dispatchdbg.model.findings import Finding, FindingKind, add_once
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check, Judgement
from dispatchdbg.ops.kernels import KernelLaunch
from dispatchdbg.ops.tally import tally
from dispatchdbg.replay.numerics.consistency import Consistency
from dispatchdbg.replay.numerics.state import CheckState
from dispatchdbg.replay.runtime.digests import Digests, are_close
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.runtime.replayer import DeviceDied, Skipped


class KernelChecker:
    def __init__(self, state: CheckState) -> None:
        self._state, self._examined = state, set[tuple[object, ...]]()

    def visit(self, event: Event, call: Call, launch: KernelLaunch) -> None:
        state, findings = self._state, self._state.conclusions.findings
        trust, device = state.replayer.trust_in(event), state.replayer.device_of(event)
        finding = self.consistency(event, call)
        if finding and finding.kind == FindingKind.OUT_OF_BOUNDS:  # here it would write into the replay's own tensors
            add_once(findings, finding)
            raise Skipped(Reason.FAILED)
        check = Check(
            call, launch.settings, device.type, exhaustive=state.setup.exhaustive, devices=state.setup.reference_devices
        )
        outputs = state.replayer.execute_with_fallback(event, call)
        judgement = check.judge(outputs) if launch.has_definition else Judgement(unchecked=Reason.UNDEFINED)
        digests = state.bind(event, outputs, set())
        if not (judgement.unchecked or judgement.mismatch) and trust == Trust.EXACT and not _is_as_recorded(digests):
            judgement = Judgement(unchecked=Reason.NOT_REPRODUCED)
        wrong = tally(judgement, event, str(device), state.conclusions)
        if wrong and finding:
            wrong.notes, wrong.help = wrong.notes + finding.notes, wrong.help + finding.help
        if finding := wrong or finding:
            add_once(findings, finding)
        state.count(event, digests, trust, finding)
        state.propagate(event, digests, trust, finding)

    def consistency(self, event: Event, call: Call) -> Finding | None:
        """Once for each way in which a kernel or a custom op is called."""
        key = (event.op, event.file, event.line, *((one.shape, _strides(one), one.dtype) for _, one in call.tensors()))
        if key in self._examined:
            return None
        self._examined.add(key)
        replayer = self._state.replayer
        try:
            outcome = Consistency(event, call, replayer.device_of(event), partial(replayer.execute, event)).examine()
        except DeviceDied:
            raise
        except Exception:  # it refuses such copies, which is its right
            return None
        if isinstance(outcome, str):
            self._state.note(event, outcome)
        return outcome if isinstance(outcome, Finding) else None


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.layout == torch.strided else ()


def _is_as_recorded(digests: Digests) -> bool:
    """What a kernel leaves unwritten is NaN in the replay, and anything in the run."""
    pairs = ((ref, digests.replayed[ref.name]) for ref in digests.differing)
    return all(ours.nan or (ref.digest and are_close(ref.digest, ours, ref.numel)) for ref, ours in pairs)
