"""A call under test, and comparing pieces of it with the reference, on the CPU or on an accelerator."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import torch

from dispatchdbg.model import machine
from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops import lists, reference, second_opinions, slices, sparse
from dispatchdbg.ops.arithmetic import NEED_NO_WIDENING
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.comparison import Comparison, Judgement
from dispatchdbg.ops.pieces import Piece, Shapes
from dispatchdbg.ops.precision import Precision, widened
from dispatchdbg.ops.registry import NoReference, Place, Split, rule_for
from dispatchdbg.ops.results import Results

_MOST_WITH_HALO = 1 << 27  # elements. The sizes of a piece do not show how far a wide window reaches
_COPIES = 20  # a check's peak memory over its tensors' size in float64. An FFT of a prime length needs the most


class Taken(NamedTuple):
    """A piece's inputs, ready for the reference."""

    piece: Piece
    own: Call
    made: Call | None  # the piece's call, if `own` only condenses it
    device: torch.device


class Subject:
    """Owns a call's inputs as the op found them and, once it has run, its outputs."""

    def __init__(self, call: Call, precision: Precision, *, on_cpu: bool, most: int) -> None:
        """`on_cpu` is about the op under test. A tensor of more than `most` elements is too large for float64."""
        self.precision, self._on_cpu, self._most = precision, on_cpu, most
        self.may_fill_memory = False  # whether the host's free memory takes the place of `most`
        self.whole: Comparison | None = None  # the CPU's, if it has judged the call in one piece
        self.update(call, {})

    def update(self, call: Call, outputs: Outputs) -> None:
        self.call, self.outputs, self.tensors = call, outputs, {**outputs, **dict(call.tensors())}
        for cached in ("shapes", "can_join_lists"):
            vars(self).pop(cached, None)

    @cached_property
    def shapes(self) -> Shapes:
        return {name: sparse.values_of(tensor).shape for name, tensor in self.tensors.items()}

    @cached_property
    def can_join_lists(self) -> bool:
        return lists.can_join(self.call, self.outputs)

    def joins_lists(self, piece: Piece, device: torch.device) -> bool:
        """The CPU keeps them apart, since it must say which tensor is wrong."""
        return device != CPU and not piece.chosen and self.can_join_lists

    def splits(self, largest_slice: int) -> list[Split]:
        return [slices.without_needless_cuts(one, self.shapes, largest_slice) for one in slices.splits_of(self.call)]

    def splits_for_the_cpu(self) -> list[Split]:
        """Empty if the CPU checks the call whole."""
        if all(tensor.numel() <= slices.MOST_WHOLE >> 6 for tensor in self.tensors.values()):
            return []
        splits = self.splits(slices.largest_slice())
        return splits if any(slices.work(split, self.shapes) > slices.MOST_WHOLE for split in splits) else []

    def sample(self) -> Iterator[Piece]:
        for split in self.splits_for_the_cpu():
            yield from slices.sample(split, self.tensors, self.outputs)

    def take(self, piece: Piece, place: Place | None = None) -> Taken:
        """Raises NoReference if it is too large. The CPU judges a condensed call, wherever its partials were made."""
        largest = piece.largest(self.shapes)
        is_large = largest > (place.piece if place else slices.MOST_WHOLE)
        if is_large and (taken := self.condensed(piece, place or Place(CPU, slices.PIECE), CPU)):
            return taken
        most, device = (4 * place.piece, place.device) if place else (self._most, CPU)
        if largest > most:
            self._require_memory(piece.sizes(self.shapes))
        call = piece.call(self.call)
        if call.part and call.part.claims and call.first.numel() > _MOST_WITH_HALO:
            self._require_memory(piece.sizes(self.shapes) | {next(call.tensors())[0]: call.first.numel()})
        call = lists.joined_call(call, device) if self.joins_lists(piece, device) else call
        return Taken(piece, reference.snapshot(call, device), None, device)

    def _require_memory(self, elements: Mapping[str, float]) -> None:
        def bytes_each(dtype: torch.dtype) -> int:  # an RNN's large uint8 workspace is copied, but never compared
            return 4 if dtype == torch.uint8 else _COPIES * widened(dtype).itemsize

        needed = (count * bytes_each(self.tensors[name].dtype) for name, count in elements.items())
        if not self.may_fill_memory or sum(needed) > machine.share_of_free_memory():
            raise NoReference(Reason.TOO_LARGE)

    def condensed(self, piece: Piece, place: Place, judge: torch.device) -> Taken | None:
        """None if the op's rule has no way to."""
        if (condense := rule_for(self.call.op).condense) is None or any(map(sparse.is_sparse, self.tensors.values())):
            return None
        small = condense(call := piece.call(self.call), place)
        return Taken(piece, reference.snapshot(small, judge), call, judge) if small else None

    def compare(self, taken: Taken) -> tuple[Comparison, Judgement]:
        """Off the CPU, a mismatch is only a suspicion."""
        results = self._results(taken)
        if taken.device == CPU:
            return second_opinions.judge(results)
        comparison = Comparison(results, *results.for_the_reference())
        return comparison, comparison.judge()

    def first_look(self, taken: Taken) -> tuple[Comparison, list[torch.Tensor]]:
        results = self._results(taken)
        comparison = Comparison(results, *results.for_the_reference(NEED_NO_WIDENING))
        return comparison, comparison.first_look()

    def _results(self, taken: Taken) -> Results:
        piece, own, made, device = taken
        outputs, positions = self.outputs, {}
        if self.joins_lists(piece, device):
            outputs = lists.joined_outputs(piece.outputs(outputs), device)
        elif made or not piece.is_whole:
            outputs, positions = piece.outputs(outputs), piece.positions(outputs)
        if made and positions and own.op is not made.op:  # a sum of partial results has one output, whichever it is
            ((name, tensor),) = outputs.items()
            outputs, positions = {"0": tensor}, {"0": positions[name]}
        has_carry = own.part and own.part.terms  # which is wide, and so hides the input's dtype
        made = made or (self.call if piece.is_whole or has_carry else own)
        outputs = {name: reference.moved(tensor, device) for name, tensor in outputs.items()}
        return Results(own, made, outputs, positions, len(self.outputs) > 1, self.precision, self._on_cpu, device)

    def judge(self, pieces: Iterable[Piece | Taken]) -> Judgement:
        """On the CPU, until one is wrong or cannot be checked."""
        together = Judgement(divergence=0.0)
        for piece in pieces:
            comparison, judgement = self.compare(taken := piece if isinstance(piece, Taken) else self.take(piece))
            if taken.piece.is_whole:
                self.whole = comparison
            if taken.piece.is_whole or judgement.unchecked or judgement.mismatch:
                return judgement
            together.include(judgement)
        return together

    def described(self, judgement: Judgement) -> Judgement:
        """A sample spans the whole output. If it shows a piece's fault too, it says more of where that begins."""
        if not judgement.mismatch or self.whole:
            return judgement
        splits = self.splits_for_the_cpu()
        pieces = list(self.sample()) if splits else [Piece()]
        if splits and len(pieces) > len(splits):  # they are single places, which say no more than this one
            return judgement
        return spanning if (spanning := self.judge(pieces)).mismatch else judgement
