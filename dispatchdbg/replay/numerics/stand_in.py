"""Judging the ops of a GPU that is not here, by their recorded digests alone.

The CPU rounds otherwise, so its values soon differ from the run's in their last bits. An op whose recorded digest is
still within rounding of the CPU's result is cleared all the same. One whose digest is not can be blamed only if the
inputs were the very ones of the run: a step or a cancellation can turn a last bit into any difference.
"""

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import Event, TensorRef
from dispatchdbg.ops.arguments import DTYPES
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check, Judgement
from dispatchdbg.ops.precision import roundings
from dispatchdbg.replay.numerics.state import CheckState
from dispatchdbg.replay.runtime.digests import Digests, are_close, beyond_rounding
from dispatchdbg.replay.runtime.memory import Trust

_INHERITED = 4  # tolerances of one rounding, for the op's own error and for that of its inputs
_GROSS = 1000  # tolerances


class StandIn:
    """Owns the set of storages that are not even within rounding of the run's."""

    def __init__(self, state: CheckState) -> None:
        self._state, self._far = state, set[int]()

    def judge(self, event: Event, call: Call, check: Check, digests: Digests, by_reference: Judgement) -> Judgement:
        """`by_reference` says that the CPU's result is right. What does that say of the run's?"""
        trust, read = self._state.replayer.trust_in(event), (ref for ref in event.inputs if ref.is_read)
        had_near_inputs = not any(ref.storage in self._far and self._state.memory.trust(ref) for ref in read)
        far = [ref for ref in digests.differing if call.draws or not _is_near(ref, digests.replayed[ref.name], check)]
        self._far -= {ref.storage for ref in event.outputs if ref.fills_storage}
        self._far |= {ref.storage for ref in (far if digests.differing or digests.matching else event.outputs)}
        if by_reference.unchecked or not event.outputs:
            return by_reference
        if digests.differing and trust == Trust.EXACT and not call.draws:
            return by_reference  # the caller goes on to explain the difference
        # A digest of the indexed part cannot clear a GPU's kernel, which may have written elsewhere too.
        if (digests.differing or digests.matching) and not far and not any(ref.part for ref in event.outputs):
            return by_reference
        if had_near_inputs and not call.draws and any(_is_gross(ref, digests.replayed[ref.name], check) for ref in far):
            lead = (
                "had a result far from the CPU's, though its inputs agreed to within rounding. If this run went wrong"
            )
            self._state.note(event, f"{lead}, suspect this op first: a bisect on the recorded machine can tell")
        return Judgement(unchecked=Reason.OTHER_DEVICE)


def _is_near(ref: TensorRef, replayed: Digest, check: Check) -> bool:
    if ref.digest is None or not (unit := check.unit(DTYPES[ref.dtype])):
        return False
    drift = _INHERITED * roundings(unit) * unit
    reach = drift * max(abs(replayed.min), abs(replayed.max))
    has_range = abs(ref.digest.min - replayed.min) <= reach and abs(ref.digest.max - replayed.max) <= reach
    return has_range and are_close(ref.digest, replayed, ref.numel, drift)


def _is_gross(ref: TensorRef, replayed: Digest, check: Check) -> bool:
    if ref.digest is None or not DTYPES[ref.dtype].is_floating_point or are_close(ref.digest, replayed, ref.numel):
        return False
    expectation = check.expectation(ref.name)
    return bool(expectation and beyond_rounding(ref.digest, replayed, expectation[0], _GROSS * expectation[1]))
