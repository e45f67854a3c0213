"""Checking one call against the reference. The live shadow and the replay both ask here.

The CPU is the judge. It checks a small call whole, and a large one in all its pieces or on a sample of them. Where
`ReferenceDevices` allows, the call's own accelerator goes over every element. The CPU confirms what that suspects, and
glances at the first of each distinct call, since a float64 kernel can share the fault.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Access
from dispatchdbg.ops import chunks, defects, reference, rules, slices, sparse, stock
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.comparison import Judgement
from dispatchdbg.ops.every_element import EveryElement, GaveUp, glance
from dispatchdbg.ops.pieces import Piece
from dispatchdbg.ops.precision import Precision
from dispatchdbg.ops.reference_devices import Accelerator, ReferenceDevices, multiplications
from dispatchdbg.ops.registry import NoReference, rule_for
from dispatchdbg.ops.rerun import Rerun
from dispatchdbg.ops.subject import Subject, Taken

__all__ = ["Check", "Judgement", "ReferenceDevices", "cheapest_form", "rules"]

_WRITTEN = (Access.UPDATE, Access.WRITE)
_MOST_KEPT_ON_DEVICE = 1 << 30  # bytes of the inputs that an op overwrites


class Check:
    """Make it before the op runs, since the op may overwrite its inputs. Then call `judge`."""

    def __init__(
        self,
        call: Call,
        flags: Mapping[str, Any],
        device_type: str,
        *,
        exhaustive: bool = False,
        devices: ReferenceDevices | None = None,
        reruns: bool = False,
        is_spot_check: bool = False,
    ) -> None:
        """With `exhaustive`, the CPU itself checks every element.

        With `reruns`, an op whose rule asks for it is also held to a second run. A replay is one already.
        A spot check leaves out what is huge and cannot be divided, which would stall a job for minutes.
        """
        self._op, self._device_type, self._devices = call.op, device_type, None if exhaustive else devices
        self._is_spot_check = is_spot_check
        self._call = call = cheapest_form(call)
        most = reference.MOST_WHOLE << (3 if exhaustive else 0)
        precision = Precision.of(call.op, flags, call)
        if not flags.get("stand_in"):  # when the CPU stands in for a GPU, the tolerance must suit the GPU's kernel too
            precision = precision.on(device_type, call)
        self._subject = Subject(call, precision, on_cpu=device_type == "cpu", most=most)
        self._in_full: bool | None = exhaustive or None  # whether the CPU checks all the pieces; None until decided
        self._early: list[Taken] | NoReference | None = None
        self._has_inputs = True  # as the op found them
        self._screened: set[str] | None = None  # the outputs that an accelerator has cleared
        tensors = self._subject.tensors.values()
        self._readable = all(tensor.layout == torch.strided or sparse.is_sparse(tensor) for tensor in tensors)
        # What an op leaves alone is read after it, when its outputs can help to choose the slices.
        if self._readable and any(call.tensors(*_WRITTEN)):
            with stock.in_use():
                self._before_writes()
        self._rerun = Rerun.of(call) if reruns else None

    def _before_writes(self) -> None:
        accelerator = self._accelerator()
        if (accelerator or self._is_in_full()) and self._keep_inputs(accelerator):
            return
        self._in_full = False
        try:
            self._early = list(map(self._subject.take, self._pieces()))
        except NoReference as refusal:
            self._early = refusal
            self._has_inputs = self._is_checked_undivided(refusal, {}) and self._keep_inputs(None)

    def _is_checked_undivided(self, refusal: NoReference, outputs: Outputs) -> bool:
        return refusal.reason == Reason.TOO_LARGE and (not self._is_spot_check or chunks.can_check(self._call, outputs))

    def _keep_inputs(self, accelerator: Accelerator | None) -> bool:
        """Copy those that the op is about to overwrite. False if there is no room for them."""
        call = self._call
        written = {sparse.values_of(tensor).untyped_storage() for _, tensor in call.tensors(*_WRITTEN)}

        def changes(name: str, tensor: torch.Tensor) -> bool:
            is_read = call.access(name.partition("[")[0]) != Access.WRITE
            return is_read and sparse.values_of(tensor).untyped_storage() in written

        def keep(device: torch.device | None) -> None:
            kept = call.map(lambda name, one: one.detach().to(device, copy=True) if changes(name, one) else one)
            self._subject.update(kept, {})

        size = sum(sparse.values_of(tensor).nbytes for name, tensor in call.tensors() if changes(name, tensor))
        if accelerator and size <= _MOST_KEPT_ON_DEVICE:
            with contextlib.suppress(torch.OutOfMemoryError), accelerator.working():
                keep(None)
                return True
        if size > _MOST_KEPT_ON_DEVICE and not reference.fits_on_host(size):
            return False
        keep(CPU)
        return True

    def _accelerator(self) -> Accelerator | None:
        tensors = self._subject.tensors.values()
        if self._devices is None or self._device_type == "cpu" or any(map(sparse.is_sparse, tensors)):
            return None
        is_small = sum(tensor.numel() for tensor in tensors) <= min(slices.GLANCE, slices.PIECE)  # the CPU is as quick
        return None if is_small else self._devices.accelerator_for(self._call)

    def _is_in_full(self) -> bool:
        """Whether the call is large, and the CPU is to check all its pieces."""
        subject = self._subject
        if not (splits := subject.splits_for_the_cpu()):
            return False
        if self._in_full is None:
            elements = sum(slices.work_in_full(split, subject.shapes) for split in splits)
            products = multiplications(self._call, subject.tensors)
            self._in_full = bool(self._devices and self._devices.can_afford(elements, products))
        return self._in_full

    def _pieces(self) -> Iterator[Piece]:
        """Those that the CPU checks, if it is on its own."""
        subject = self._subject
        if not (splits := subject.splits_for_the_cpu()):
            yield Piece()
        elif self._is_in_full():
            yield from (piece for split in splits for piece in Piece(split).divided(subject.shapes, slices.PIECE))
        else:
            yield from subject.sample()

    def judge(self, outputs: Outputs) -> Judgement:
        try:
            with stock.in_use():
                return self._verdict(outputs)
        except NoReference as refusal:
            return Judgement(unchecked=refusal.reason)
        except (RuntimeError, MemoryError) as error:  # one op that cannot be checked must not cost the rest theirs
            return Judgement(unchecked=Reason.CHECK_FAILED, note=f"could not be checked: {describe(error)}")

    def _verdict(self, outputs: Outputs) -> Judgement:
        return self._with_second_run(self._with_known_defect(self._judge(outputs)), outputs)

    def _with_second_run(self, judgement: Judgement, outputs: Outputs) -> Judgement:
        rerun, self._rerun = self._rerun, None
        if rerun and not (judgement.mismatch or judgement.unchecked) and (found := rerun.mismatch(outputs)):
            return Judgement(divergence=math.inf, mismatch=found)
        return judgement

    def _with_known_defect(self, judgement: Judgement) -> Judgement:
        if found := judgement.mismatch:
            dtypes = {tensor.dtype for _, tensor in self._call.tensors()}
            if defect := defects.known(self._op, self._device_type, dtypes):
                note, workaround = defect
                found.notes.append(note)
                found.help.append(f"to avoid the known defect, {workaround}")
                found.evidence["known_defect"] = True
        return judgement

    def _judge(self, outputs: Outputs) -> Judgement:
        if not self._readable or any(_is_unusual(tensor) for tensor in outputs.values()):
            return Judgement(unchecked=Reason.UNUSUAL_TENSORS)
        self._subject.update(self._subject.call, outputs)
        try:
            if self._early is None and (accelerator := self._accelerator()):
                return self._judge_with(accelerator)
            return self._judge_on_the_cpu()
        except NoReference as refusal:
            if not (self._has_inputs and self._is_checked_undivided(refusal, outputs)):
                raise
        return self._judge_undivided(outputs)

    def _judge_undivided(self, outputs: Outputs) -> Judgement:
        """Its smallest piece is huge. An exact result is compared by chunks, and any other is held if it fits."""
        if chunks.can_check(self._call, outputs):
            try:
                return chunks.judge(self._subject.call, outputs)
            except NoReference as refusal:
                if self._is_spot_check or refusal.reason != Reason.TOO_LARGE:
                    raise
        self._subject.may_fill_memory, self._early = True, None
        return self._judge_on_the_cpu()

    def _judge_on_the_cpu(self) -> Judgement:
        if isinstance(self._early, NoReference):
            raise self._early
        judgement = self._subject.judge(self._early or self._pieces())
        if self._in_full:
            return self._subject.described(judgement)
        judgement.sampled = not (self._subject.whole or judgement.unchecked)
        return judgement

    def _judge_with(self, accelerator: Accelerator) -> Judgement:
        assert self._devices
        every_element = EveryElement(self._subject, accelerator, signature := self._call.signature())
        if signature not in self._devices.glanced_at:
            if (judgement := glance(self._subject)).mismatch:
                return every_element.first_fault() or self._subject.described(judgement)
            if not judgement.unchecked:
                self._devices.glanced_at.add(signature)
            if self._subject.whole or judgement.unchecked:
                return judgement
        try:
            judgement = every_element.judge()
        except GaveUp as why:
            if (judgement := self._judge_on_the_cpu()).sampled and not (judgement.mismatch or judgement.note):
                judgement.note = (
                    f"was checked on slices, since {accelerator.device} could not check all of it: {why}. "
                    "`bisect --exhaustive` checks every element on the CPU"
                )
            return judgement
        self._screened = None if judgement.mismatch else every_element.covered
        return judgement

    def unit(self, dtype: torch.dtype) -> float:
        """One rounding of a result, under the settings of this call."""
        return self._subject.precision.unit(dtype)

    def covers(self, name: str) -> bool:
        """After `judge`: whether anything was asked of this output."""
        if whole := self._subject.whole:
            return whole.covers(name)
        return self._screened is None or name in self._screened

    def expectation(self, name: str) -> tuple[torch.Tensor, torch.Tensor] | None:
        """After `judge`: what an output should be, and by how much each element may differ.

        None if several answers are right, or the output is so large that it was looked at in pieces.
        """
        subject = self._subject
        with stock.in_use(), contextlib.suppress(NoReference):
            if self._screened is not None and not (subject.whole or subject.splits_for_the_cpu()):
                subject.judge([Piece()])
            return subject.whole.expectation(name) if subject.whole else None
        return None


def cheapest_form(call: Call) -> Call:
    """The call, or one with the same outputs that its rule offers."""
    equivalent = rule_for(call.op).equivalent
    return (equivalent(call) if equivalent else None) or call


def _is_unusual(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_nested
        or tensor.is_quantized
        or tensor.is_meta
        or tensor.is_mkldnn
        or torch_compat.is_zero_tensor(tensor)
    )
