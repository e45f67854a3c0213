"""Checking one call against the reference, whole or in pieces. The live shadow and the replay both ask here."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Access
from dispatchdbg.ops import defects, reference, rules, slices, sparse, stock
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.comparison import Comparison, Judgement
from dispatchdbg.ops.precision import Precision
from dispatchdbg.ops.registry import NoReference, Split, rule_for

__all__ = ["Check", "Judgement", "rules"]


class Check:
    """Make it before the op runs, since the op may overwrite its inputs. Then call `judge`."""

    def __init__(self, call: Call, flags: Mapping[str, Any], device_type: str, *, exhaustive: bool = False) -> None:
        self._call, self._exhaustive, self._device_type = call, exhaustive, device_type
        self._precision, self._on_cpu = Precision.of(call.op, flags, call), device_type == "cpu"
        self._most = reference.MOST_WHOLE << (3 if exhaustive else 0)
        self._whole: Comparison | None = None
        self._early: list[tuple[slices.Piece, Call]] | None = None
        tensors = dict(call.tensors())
        self._readable = all(tensor.layout == torch.strided or sparse.is_sparse(tensor) for tensor in tensors.values())
        # What an op leaves alone is read after it, when its outputs can help to choose the slices.
        if not self._readable or not any(call.tensors(Access.UPDATE, Access.WRITE)):
            return
        splits = self._splits(tensors)
        if splits and not exhaustive:
            with contextlib.suppress(NoReference):  # `judge` meets it again
                self._early = list(self._pieces(splits, tensors, {}))
        elif splits:
            written = {tensor.untyped_storage() for _, tensor in call.tensors(Access.UPDATE, Access.WRITE)}

            def kept(name: str, tensor: torch.Tensor) -> torch.Tensor:
                changes = call.access(name) != Access.WRITE and tensor.untyped_storage() in written
                return tensor.detach().to("cpu", copy=True) if changes else tensor

            self._call = call.map(kept)
        elif self._fits(tensors):
            self._whole = self._comparison(call)

    def _splits(self, tensors: Mapping[str, torch.Tensor]) -> list[Split]:
        """Empty if the call is checked whole."""
        if all(tensor.numel() <= slices.MOST_WHOLE >> 6 for tensor in tensors.values()):
            return []
        splits = slices.splits_of(self._call)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        return splits if any(slices.work(split, shapes) > slices.MOST_WHOLE for split in splits) else []

    def _fits(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        return all(sparse.values_of(tensor).numel() <= self._most for tensor in tensors.values())

    def _comparison(self, call: Call) -> Comparison:
        return Comparison(reference.snapshot(call), self._precision, self._on_cpu, made=self._call)

    def judge(self, outputs: Outputs) -> Judgement:
        try:
            with stock.in_use():
                return self._with_known_defect(self._judge(outputs))
        except NoReference as refusal:
            return Judgement(unchecked=refusal.reason)
        except (RuntimeError, MemoryError) as error:  # one op that cannot be checked must not cost the rest theirs
            return Judgement(unchecked=Reason.CHECK_FAILED, note=f"could not be checked: {describe(error)}")

    def _with_known_defect(self, judgement: Judgement) -> Judgement:
        if found := judgement.mismatch:
            dtypes = {tensor.dtype for _, tensor in self._call.tensors()}
            if defect := defects.known(self._call.op, self._device_type, dtypes):
                note, workaround = defect
                found.notes.append(note)
                found.help.append(f"to avoid the known defect, {workaround}")
                found.evidence["known_defect"] = True
        return judgement

    def _judge(self, outputs: Outputs) -> Judgement:
        tensors = {**outputs, **dict(self._call.tensors())}
        if not self._readable or any(_is_unusual(tensor) for tensor in outputs.values()):
            return Judgement(unchecked=Reason.UNUSUAL_TENSORS)
        if self._whole is None:
            if self._early is not None or (splits := self._splits(tensors)):
                return self._judge_pieces(self._early or self._pieces(splits, tensors, outputs), outputs)
            condense = rule_for(self._call.op).condense
            large = any(tensor.numel() > slices.MOST_WHOLE for tensor in tensors.values())
            small = condense(self._call) if condense and large else None
            if small is None and not self._fits(tensors):
                raise NoReference(Reason.TOO_LARGE)
            self._whole = self._comparison(small or self._call)
        return self._whole.judge(outputs, len(outputs) > 1)

    def _pieces(self, splits: list[Split], tensors: Outputs, outputs: Outputs) -> Iterator[tuple[slices.Piece, Call]]:
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        for split in splits:
            pieces = slices.every_piece(split, shapes) if self._exhaustive else slices.sample(split, tensors, outputs)
            for piece in pieces:
                if piece.largest(shapes) > self._most:
                    raise NoReference(Reason.TOO_LARGE)
                yield piece, reference.snapshot(piece.call(self._call))

    def _judge_pieces(self, pieces: Iterable[tuple[slices.Piece, Call]], outputs: Outputs) -> Judgement:
        worst, note = 0.0, None
        for piece, call in pieces:
            comparison = Comparison(call, self._precision, self._on_cpu, piece.positions(outputs))
            judgement = comparison.judge(piece.outputs(outputs), len(outputs) > 1)
            if judgement.unchecked or judgement.mismatch:
                judgement.sampled = not self._exhaustive and not judgement.unchecked
                return judgement
            worst, note = max(worst, judgement.divergence or 0.0), note or judgement.note
        return Judgement(divergence=worst, note=note, sampled=not self._exhaustive)

    def unit(self, dtype: torch.dtype) -> float:
        """One rounding of a result, under the settings of this call."""
        return self._precision.unit(dtype)

    def covers(self, name: str) -> bool:
        """After `judge`: whether anything was asked of this output."""
        return self._whole is None or self._whole.covers(name)

    def expectation(self, name: str) -> tuple[torch.Tensor, torch.Tensor] | None:
        """After `judge`: what an output should be, and by how much each element may differ.

        None if several answers are right, or only pieces of it were looked at.
        """
        with stock.in_use(), contextlib.suppress(NoReference):
            return self._whole.expectation(name) if self._whole else None
        return None


def _is_unusual(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_nested
        or tensor.is_quantized
        or tensor.is_meta
        or tensor.is_mkldnn
        or torch_compat.is_zero_tensor(tensor)
    )
