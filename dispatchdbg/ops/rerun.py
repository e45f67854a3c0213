"""Running an op again on its own device, where the reference cannot say what it should have given.

A spoiled mask is one that the op could have drawn, and a sum whose terms cancel is mostly rounding. But each is a
function of the op's inputs and its generator's state, so a second run must give the same. That shows a fault which does
not repeat, such as a stray write. A kernel that is always wrong agrees with itself.
"""

import contextlib
import math
import os
from dataclasses import replace
from functools import cache

import torch

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Access, extent
from dispatchdbg.ops import mismatch, reference, stock
from dispatchdbg.ops.arithmetic import same
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.generators import drawing_from, random_state
from dispatchdbg.ops.mismatch import Mismatch
from dispatchdbg.ops.operator import Operator, operator_of
from dispatchdbg.ops.precision import roundings, roundoff
from dispatchdbg.ops.registry import NoReference, rule_for
from dispatchdbg.ops.rules.random import DRAWS
from dispatchdbg.ops.streams import on_own_stream

_FEW_BYTES = 1 << 24  # asking the host for its free memory takes longer than filling fewer
_MOST_BYTES = 1 << 30  # of a call's results
_BYTES_TO_DESCRIBE = 16  # of the host's memory, for each element of a result that differs
_REORDERED = 2.0**-6  # of an element's size. Another order of a float32 sum explains less
_UNRELATED = 1 / 4  # of the distance between two independent draws
_NO_STATE = torch.empty(0, device="cpu")  # of an op that takes nothing from a generator


class Rerun:
    """Owns the state that a call is about to draw from. Make it before the op runs.

    No other thread may draw until `mismatch` returns. The recorder sees to that for the threads that it records.
    """

    def __init__(self, call: Call, names: list[str]) -> None:
        self._call, self._names, self._device = call, names, call.indexed_device
        self._repeats = not rule_for(call.op).unrepeatable
        self._before = self._state()

    @classmethod
    def of(cls, call: Call) -> "Rerun | None":
        """None if the op's rule asks for no second run, or its generator does not give its state."""
        if (rerun := rule_for(call.op).rerun) and (names := rerun(call)):
            with contextlib.suppress(RuntimeError):
                return cls(call, names)
        return None

    def _state(self) -> torch.Tensor:
        if not self._call.op.random:
            return _NO_STATE
        generator = self._call.get("generator")
        state: torch.Tensor | None = random_state(self._device) if generator is None else generator.get_state()
        if state is None:
            raise RuntimeError(f"{self._device} does not give its generator's state")
        return state

    def mismatch(self, outputs: Outputs) -> Mismatch | None:
        """None if the results are those of a second run, or if there can be no second run to hold them to."""
        held = {name: outputs[name] for name in self._names if name in outputs and outputs[name].numel()}
        # Memory may be short, or a dtype may have no arithmetic. The reference has passed the op in any case.
        with contextlib.suppress(RuntimeError, MemoryError):
            if held and self._can_run(held):
                with on_own_stream(self._device):
                    return self._compare(held, several=len(outputs) > 1)
        return None

    def _can_run(self, held: Outputs) -> bool:
        call, on_cpu = self._call, self._device.type == "cpu"
        tensors = [*held.values(), *(tensor for _, tensor in call.tensors())]
        if any(one.layout != torch.strided or one.is_conj() or one.is_neg() for one in tensors):
            return False
        if any(one.device != self._device for one in held.values()):  # it drew from another device's generator
            return False
        written = {tensor.untyped_storage() for _, tensor in call.tensors(Access.WRITE, Access.UPDATE)}
        if any(tensor.untyped_storage() in written for _, tensor in call.tensors(Access.READ, Access.UPDATE)):
            return False  # its inputs are gone
        if on_cpu and os.environ.get("OMP_DYNAMIC", "").strip().lower() == "true":
            return False  # the machine's load then decides how a sum is shared among threads
        size = sum(extent(tuple(one.shape), one.stride(), 0, one.itemsize)[1] for one in held.values())
        if size > _MOST_BYTES or (on_cpu and size > _FEW_BYTES and not reference.fits_on_host(size)):
            return False
        # A replaced kernel may take its numbers from anywhere, and must not take more. One random op calls another.
        families = DRAWS if call.op.random else "sum"
        return not any(stock.is_any_replaced(one, self._device.type.upper()) for one in (call.op.family, families))

    def _compare(self, held: Outputs, *, several: bool) -> Mismatch | None:
        after = self._state()
        second, ended = self._run(self._before)
        if not torch.equal(ended, after):  # something else has drawn, or seeded, or answered in the kernel's place
            return None
        for name, actual in held.items():
            expected = second[name]
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or self._agrees(actual, expected):
                continue
            if not reference.fits_on_host(_BYTES_TO_DESCRIBE * actual.numel()):
                raise NoReference(Reason.TOO_LARGE)  # the two runs differ, so the op is not cleared
            actual, expected = reference.to_host(actual), reference.to_host(expected)
            if (allowed := self._allowed(name, actual, expected, after)) is not None:
                return _described(mismatch.output_label(name, several), actual, expected, allowed, self._call)
        return None

    def _agrees(self, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        if self._repeats:
            return torch.equal(actual, expected)
        return not ((actual - expected).abs_() > _share_of(expected, _REORDERED)).any()

    def _allowed(
        self, name: str, actual: torch.Tensor, second: torch.Tensor, after: torch.Tensor
    ) -> torch.Tensor | None:
        """By how much `actual` may differ, if it differs by more and further runs uphold that. Otherwise None."""
        if not (gap := _gap(actual, second)).any():
            return None
        third, ended = self._run(self._before)
        noise = _gap(reference.to_host(third.pop(name)), second).max()
        if not torch.equal(ended, after) or (self._repeats and noise):
            return None
        if not self._repeats:
            allowed = _share_of(second, _REORDERED) + 16 * noise
        elif self._call.op.random:
            allowed = torch.zeros_like(noise)
        else:  # a sum's last bits do no harm, and another thread may have updated an input that it shares
            allowed = _share_of(second, roundings(unit := roundoff(second.dtype)) * unit)
        if not (gap > allowed).any():
            return None
        if not torch.equal(self._before, after):  # a run from the later state is then an independent draw
            unrelated = _gap(reference.to_host(self._run(after)[0][name]), second)
            if gap.nan_to_num_(0.0, 0.0).sum() > _UNRELATED * unrelated.nan_to_num_(0.0, 0.0).sum():
                return None  # they are other numbers, as from a kernel that was replaced in C++, and not spoiled ones
        return allowed

    def _run(self, state: torch.Tensor) -> tuple[Outputs, torch.Tensor]:
        """The results, and the state that they leave. The program's tensors and generator stay as they are."""

        def fresh(name: str, tensor: torch.Tensor) -> torch.Tensor:
            """Strides decide which element gets which number."""
            is_written = self._call.access(name) == Access.WRITE
            return tensor.new_empty_strided(tensor.shape, tensor.stride()) if is_written else tensor

        call = self._call.map(fresh)
        if not call.op.random:
            return call.run(), state
        if op := _with_generator(call.op):
            generator = torch.Generator(self._device).set_state(state)
            return replace(call, op=op).with_arguments(generator=generator).run(), generator.get_state()
        with drawing_from(self._device, state):  # dropout and attention take no generator
            return call.run(), self._state()


def _described(label: str, actual: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor, call: Call) -> Mismatch:
    ratio = (_gap(actual, expected) / allowed).nan_to_num_(0.0, math.inf)
    found = mismatch.of_values(label, actual, expected, allowed, ratio, None)
    given = "inputs and random state" if call.op.random else "inputs"
    found.notes.append(f"two more runs on the same {given} gave the expected values, so the fault does not repeat")
    found.help.append("look for a write to this memory from another thread or stream, or for faulty hardware")
    found.evidence["rerun"] = True
    return found


@cache
def _with_generator(op: Operator) -> Operator | None:
    """The op, or that overload of it which differs only in taking a generator."""

    def others(one: Operator) -> dict[str, str]:
        return {name: str(parameter.type) for name, parameter in one.parameters.items() if name != "generator"}

    packet = op.func.overloadpacket
    overloads = (op, *(operator_of(getattr(packet, name)) for name in packet.overloads()))
    return next((one for one in overloads if "generator" in one.parameters and others(one) == others(op)), None)


def _share_of(expected: torch.Tensor, share: float) -> torch.Tensor:
    """Of each element's size plus the tensor's root mean square. Inf if the tensor is not finite."""
    size = expected.abs().to(torch.promote_types(expected.dtype, torch.float32))
    size += torch.linalg.vector_norm(size) / math.sqrt(size.numel())
    return size.mul_(share).add_(torch.finfo(expected.dtype).tiny).nan_to_num_(math.inf, math.inf)


def _gap(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """In float64. It is 0 where the two are equal, or both NaN."""
    wide = torch.complex128 if actual.is_complex() else torch.float64
    gap = (actual.to(wide) - expected.to(wide)).abs().nan_to_num_(math.inf, math.inf)
    return gap.masked_fill_(same(actual, expected), 0)
