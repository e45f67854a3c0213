"""Whether two paired ops read the same values, and if not, where the difference came from."""

from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import zip_longest

import numpy as np

from dispatchdbg.analysis.diff import stored
from dispatchdbg.analysis.diff.columns import STATISTICS, Table, have_like_digests, rounding_of
from dispatchdbg.analysis.diff.drift import FLOOR, JUMP, relative_errors
from dispatchdbg.analysis.diff.pairs import Pairs
from dispatchdbg.model import traits
from dispatchdbg.model.events import TensorRef


class Outcome(Enum):
    SAME = auto()
    UNKNOWN = auto()  # a digest or a stored value is missing
    DATA = auto()  # what came from outside differs
    UPSTREAM = auto()  # paired ops wrote different values
    WRITER = auto()  # ops that are not partners wrote it
    VIEW = auto()  # the same values, and another part or arrangement of them
    LAYOUT = auto()  # the same values, in another order in memory


@dataclass
class Input:
    outcome: Outcome
    refs: tuple[TensorRef, TensorRef]
    writes: tuple[int, int] = (-1, -1)  # those that differ
    difference: stored.Difference | None = None
    error: float = field(default=np.inf)
    in_part: bool = False  # it is unknown, since a digest covers only what an op indexed


class Inputs:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self.stored = stored.Stored(pairs.a), stored.Stored(pairs.b)

    def of(self, op_a: int, op_b: int, exactly: bool) -> list[Input]:
        """Unless `exactly`, what ops wrote is left to the drift analysis."""
        sides = []
        for run, op in zip(self._pairs.runs, (op_a, op_b), strict=True):
            refs = [ref for ref in run.event(op).inputs if ref.is_read]
            sides.append({ref.name: (ref, read) for ref, read in zip(refs, run.reads_of(op), strict=True)})
        return [
            self._compare((ref, sides[1][name][0]), (read, sides[1][name][1]), exactly)
            for name, (ref, read) in sides[0].items()
            if name in sides[1] and (ref.numel or sides[1][name][0].numel)
        ]

    def _compare(self, refs: tuple[TensorRef, TensorRef], reads: tuple[int, int], exactly: bool) -> Input:
        pairs, (a, b) = self._pairs, self._pairs.runs
        if not (refs[0].storage and refs[1].storage):  # a sparse tensor's parts follow it
            return Input(Outcome.SAME if refs[0].is_replayable else Outcome.UNKNOWN, refs)
        histories = a.history(reads[0]), b.history(reads[1])
        if not all(histories):
            return Input(Outcome.UNKNOWN, refs)
        latest = histories[0][0], histories[1][0]
        whole = len(histories[0]) == len(histories[1]) == 1
        if whole and a.writes.op[latest[0]] < 0 and b.writes.op[latest[1]] < 0:
            return self._stored_tensors(refs, latest)
        unknown = in_part = False
        for left, right in zip_longest(*histories, fillvalue=-1):
            if min(left, right) >= 0 and a.writes.in_part[left] != b.writes.in_part[right]:
                return Input(Outcome.UNKNOWN, refs, in_part=True)  # from here back, the histories are out of step
            found = self._writes(refs, (left, right), exactly)
            if found.outcome not in (Outcome.SAME, Outcome.UNKNOWN):
                return found
            unknown |= found.outcome == Outcome.UNKNOWN
            in_part |= bool(left >= 0 and a.writes.in_part[left])
        if unknown:
            return Input(Outcome.UNKNOWN, refs, in_part=in_part)
        first = histories[0][-1], histories[1][-1]
        views = [
            (
                ref.offset - run.writes.start[write] // ref.itemsize,
                ref.shape,
                [step * (size > 1) for size, step in zip(ref.shape, ref.stride, strict=True)],
                ["conj" in ref.traits, "neg" in ref.traits],
            )
            for ref, run, write in zip(refs, pairs.runs, first, strict=True)
        ]
        if views[0] == views[1]:
            # Either run may have written more than it indexed.
            return Input(Outcome.UNKNOWN if in_part else Outcome.SAME, refs, in_part=in_part)
        alike = all(
            getattr(a.writes, name)[first[0]] == getattr(b.writes, name)[first[1]] for name in ("stride", "shape")
        )
        return Input(Outcome.VIEW if alike else Outcome.LAYOUT, refs, latest)

    def _stored_tensors(self, refs: tuple[TensorRef, TensorRef], writes: tuple[int, int]) -> Input:
        if refs[0].shape != refs[1].shape:
            return Input(Outcome.DATA, refs, writes)
        left, right = (side.tensor(write, ref) for side, write, ref in zip(self.stored, writes, refs, strict=True))
        if left is None or right is None or left.bits.shape != right.bits.shape:
            return Input(Outcome.UNKNOWN, refs, writes)
        if difference := stored.difference(left, right):
            return Input(Outcome.DATA, refs, writes, difference, difference.error)
        return Input(Outcome.SAME if refs[0].stride == refs[1].stride else Outcome.LAYOUT, refs, writes)

    def _writes(self, refs: tuple[TensorRef, TensorRef], writes: tuple[int, int], exactly: bool) -> Input:
        pairs, (a, b), (left, right) = self._pairs, self._pairs.runs, writes
        if min(writes) < 0:
            run, write = (a, left) if right < 0 else (b, right)
            by_op = run.writes.op[write] >= 0
            return Input((Outcome.WRITER if exactly else Outcome.SAME) if by_op else Outcome.UNKNOWN, refs, writes)
        ops = int(a.writes.op[left]), int(b.writes.op[right])
        if max(ops) < 0:
            data = self.stored[0].of_write(left), self.stored[1].of_write(right)
            if data[0] is None or data[1] is None or refs[0].dtype != refs[1].dtype:
                return Input(Outcome.UNKNOWN, refs, writes)
            return Input(Outcome.SAME if np.array_equal(data[0], data[1]) else Outcome.DATA, refs, writes)
        if min(ops) < 0:
            return self._stored_against_digest(refs, writes, int(ops[1] < 0), exactly)
        if not have_like_digests(a.writes, left, b.writes, right):
            return Input(Outcome.UNKNOWN, refs, writes)
        if pairs.same_bits(left, right):
            return Input(Outcome.SAME, refs)
        partners = pairs.pair_of[0][ops[0]] == pairs.pair_of[1][ops[1]] >= 0
        if not exactly:
            measured = partners or a.writes.shape[left] == b.writes.shape[right]
            return Input(Outcome.SAME if measured else Outcome.UNKNOWN, refs, writes)
        return Input(Outcome.UPSTREAM if partners else Outcome.WRITER, refs, writes)

    def _stored_against_digest(
        self, refs: tuple[TensorRef, TensorRef], writes: tuple[int, int], side: int, exactly: bool
    ) -> Input:
        """One run (`side`) read outside data directly. In the other an op, such as an upload or a cast, wrote it."""
        other, write = self._pairs.runs[1 - side], writes[1 - side]
        event = other.event(int(other.writes.op[write]))
        like = next((ref for ref in event.outputs if ref.storage == other.writes.storage[write]), None)
        digest = like and like.digest and self.stored[side].digest(writes[side], refs[side], like)
        if not (like and like.digest and digest):
            changed = exactly and like and like.is_read and self._pairs.pair_of[1 - side][other.writes.op[write]] < 0
            return Input(Outcome.WRITER if changed else Outcome.UNKNOWN, refs, writes)
        table, rows = Table(), np.array([write])
        columns = {
            name: getattr(other.writes, name)[rows] for name in ("numel", "shape", "rounding", "digested", "in_part")
        }
        with np.errstate(all="ignore"):
            columns |= {name: np.array([getattr(digest, name)], np.float32) for name in STATISTICS}
            table.add(**columns, nonfinite=np.array([digest.nan + digest.inf]))
            error = float(relative_errors(table, np.array([0]), other.writes, rows)[0])
        if like.dtype == refs[side].dtype and (exactly or traits.is_copy(event.op or "")):
            same = digest.hash == like.digest.hash
        else:
            same = not error > JUMP * max(FLOOR, *(rounding_of(ref.dtype) for ref in refs))
        outside = traits.is_copy(event.op or "") or not like.is_read
        return Input(Outcome.SAME if same else Outcome.DATA if outside else Outcome.WRITER, refs, writes, error=error)
