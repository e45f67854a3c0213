"""Going over every element of one call on its accelerator. The CPU stays the judge."""

import contextlib
from collections.abc import Hashable
from dataclasses import replace

import torch

from dispatchdbg.model.errors import describe
from dispatchdbg.ops import slices
from dispatchdbg.ops.arithmetic import greatest
from dispatchdbg.ops.comparison import Comparison, Judgement
from dispatchdbg.ops.pieces import Piece, member_of
from dispatchdbg.ops.reference_devices import Accelerator, multiplications
from dispatchdbg.ops.registry import NoReference, Split, rule_for
from dispatchdbg.ops.subject import Subject


class GaveUp(Exception):
    """The accelerator cannot settle this call. The message says why."""


def glance(subject: Subject) -> Judgement:
    """A little of the call on the CPU, for a fault that the accelerator's float64 kernel shares."""
    splits, shapes = slices.splits_of(subject.call), subject.shapes
    if not any(slices.work(split, shapes) > 2 * min(slices.GLANCE, slices.PIECE) for split in splits):
        pieces = [Piece()]
    elif subject.can_join_lists:
        pieces = _glance_at_the_largest_member(subject, splits[0])
    else:
        pieces = [piece for split in splits for piece in slices.glance(split, subject.tensors)]
    if rule_for(subject.call.op).condense:  # the CPU judges the partial results of a huge one in any case
        pieces = [piece for piece in pieces if piece.largest(shapes) <= slices.largest_slice()]
    return subject.judge(pieces)


def _glance_at_the_largest_member(subject: Subject, split: Split) -> list[Piece]:
    """The accelerator's reference gets one tensor at a time, so a fault that it shares would show in any member."""
    members = subject.call.first
    at = max(range(len(members)), key=lambda at: members[at].numel())
    tensors = {name: tensor for name, tensor in subject.tensors.items() if member_of(name) in (at, None)}
    axes = [replace(axis, cost=1) for axis in split.axes if at in map(member_of, axis.dims)]
    return [replace(piece, members=range(at, at + 1)) for piece in slices.glance(replace(split, axes=axes), tensors)]


class EveryElement:
    """Owns what the pieces of one call have shown so far."""

    def __init__(self, subject: Subject, accelerator: Accelerator, signature: Hashable) -> None:
        self._subject, self._accelerator, self._signature = subject, accelerator, signature
        self._together = Judgement(divergence=0.0)
        self.covered: set[str] = set()  # the outputs of which anything was asked

    def judge(self) -> Judgement:
        """Right in every element, or wrong by the CPU's own account. Raises GaveUp otherwise."""
        subject, accelerator = self._subject, self._accelerator
        if accelerator.is_too_slow_for(multiplications(subject.call, subject.tensors)):
            raise GaveUp(f"its float64 is {accelerator.slowdown:.0f} times slower than its float32")
        if (suspect := self._suspect_within_memory()) is None:
            return self._together
        if subject.splits_for_the_cpu() and (confirmed := subject.judge([suspect])).mismatch:
            return subject.described(confirmed)
        raise GaveUp("the CPU did not confirm what it suspected")

    def first_fault(self) -> Judgement | None:
        """Of a call that the CPU has found wrong somewhere. It says where the fault begins, which a glance cannot."""
        with contextlib.suppress(GaveUp):
            if self._subject.splits_for_the_cpu() and (judgement := self.judge()).mismatch:
                return judgement
        return None

    def _suspect_within_memory(self) -> Piece | None:
        while True:
            try:
                with self._accelerator.working():
                    return self._suspect()
            except (NoReference, RuntimeError, TypeError) as error:
                cause = error.__cause__ or error
                if not isinstance(cause, torch.OutOfMemoryError):
                    raise GaveUp(f"its reference failed, {describe(cause)}") from None
                if not self._accelerator.make_do_with_less():
                    raise GaveUp("its memory is short") from None

    def _suspect(self) -> Piece | None:
        """The first piece that looks wrong, made small enough for the CPU."""
        shapes, most = self._subject.shapes, self._accelerator.piece
        for split in self._subject.splits(most) or [Split([])]:
            if self._clears_in_partial_sums(split) or self._clears_at_first_look(split):
                continue
            if piece := next(filter(self._looks_wrong, Piece(split).divided(shapes, most)), None):
                return next(filter(self._looks_wrong, piece.divided(shapes, slices.PIECE)), piece)
        return None

    def _clears_at_first_look(self, split: Split) -> bool:
        """Most results pass with no noise. Pieces can then be larger, and the host need not wait for each."""
        subject, accelerator = self._subject, self._accelerator
        rule, place = rule_for(subject.call.op), accelerator.place_for_first_look(subject.call.op)
        if (rule.condense and not rule.products) or self._signature in accelerator.needing_noise:
            return False
        ratios, covered, note = list[torch.Tensor](), set[str](), None
        for piece in Piece(split).divided(subject.shapes, place.piece):
            if piece.largest(subject.shapes) > place.piece:
                return False
            comparison, more = subject.first_look(subject.take(piece, place))
            ratios += more
            covered.update(self._covered_by(comparison, piece))
            note = note or comparison.caveat
            del comparison  # it holds the piece's tensors
        if is_clear := (worst := greatest(ratios)) <= 1:
            self._together.include(Judgement(divergence=worst, note=note))
            self.covered |= covered
        else:
            accelerator.needing_noise.add(self._signature)
        return is_clear

    def _clears_in_partial_sums(self, split: Split) -> bool:
        """A small product of two large factors, such as a weight's gradient. Its pieces would read them many times."""
        subject, place, whole = self._subject, self._accelerator.place, Piece(split)
        if not rule_for(subject.call.op).products:
            return False
        large = {name for name, size in whole.sizes(subject.shapes).items() if size > place.piece}
        if len(large) < 2 or large & subject.outputs.keys():
            return False
        if (taken := subject.condensed(whole, place, place.device)) is None:
            return False
        _, judgement = subject.compare(taken)
        if is_clear := not (judgement.unchecked or judgement.mismatch or judgement.note):
            self._together.include(judgement)
            self.covered.update(whole.names(subject.outputs).values())
        return is_clear

    def _looks_wrong(self, piece: Piece) -> bool:
        subject = self._subject
        comparison, judgement = subject.compare(subject.take(piece, self._accelerator.place))
        if judgement.unchecked:
            raise NoReference(judgement.unchecked)
        self._together.include(judgement)
        self.covered.update(self._covered_by(comparison, piece))
        return bool(judgement.mismatch)

    def _covered_by(self, comparison: Comparison, piece: Piece) -> list[str]:
        names = piece.names(self._subject.outputs)
        is_joined = self._subject.joins_lists(piece, comparison.results.device)
        return [whole for own, whole in names.items() if is_joined or comparison.covers(own)]
