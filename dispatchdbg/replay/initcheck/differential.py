"""Two replays in lockstep, which differ only in what uninitialized memory holds."""

from collections.abc import Collection
from dataclasses import replace

import torch

from dispatchdbg.devices.base import as_bytes
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Access, Event, Progress, Status, TensorRef
from dispatchdbg.ops import arguments, domains, flags, reference, sparse
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.replay.initcheck.allocations import Allocation
from dispatchdbg.replay.runtime.memory import Memory
from dispatchdbg.replay.runtime.replayer import Replayer, Skipped
from dispatchdbg.replay.runtime.setup import Setup

# The second pattern, NaN, fails every comparison, so each should pass for one of these. All are exact in any float.
_FIRST_FLOATS = (0.75, -1.5, 0.0, 96.0)
_SECOND_INTEGER = 101  # the first pattern is 0. This one fits every type, and is harmless as a size
_NOISE = 1e-4  # of a tensor's largest element: what atomics may change from run to run


class DifferentialReplay:
    """`first` is the replayer's memory. `second`, owned here, has only the storages on which the two may differ."""

    def __init__(self, replayer: Replayer, setup: Setup) -> None:
        self._replayer, self.first, self.second = replayer, replayer.memory, Memory(setup.devices)

    def fill(self, allocation: Allocation, carried: TensorRef | None) -> None:
        """Fill new memory with the two patterns. `carried` is what it was resized from, if that is tainted."""
        ref = allocation.ref
        elements = replace(ref, shape=(ref.nbytes // ref.itemsize,), stride=(1,), offset=0, traits="")
        for memory in (self.first, self.second):
            tensor = memory.tensor(elements)
            tensor.copy_(_pattern(tensor, memory is self.second))
            if carried:
                _bytes(memory, ref)[: allocation.kept].copy_(_bytes(memory, carried)[: allocation.kept])

    def fill_part(self, ref: TensorRef, unwritten: torch.Tensor) -> None:
        self.fork(ref)
        for memory in (self.first, self.second):
            tensor = memory.tensor(ref)
            tensor.copy_(torch.where(unwritten, _pattern(tensor, memory is self.second), tensor))

    def load_kept(self, event: Event, kept: int) -> None:
        """Apply a stored value to both replays, but only to the bytes that a resize carried over."""
        ref, start = event.inputs[0], event.details["start"]
        fresh = _bytes(self.first, ref)[kept:].clone()
        self._replayer.load(event)
        stop = min(event.details["stop"], kept)
        _bytes(self.first, ref)[kept:].copy_(fresh)
        _bytes(self.second, ref)[start:stop].copy_(_bytes(self.first, ref)[start:stop])

    def fork(self, ref: TensorRef) -> None:
        """Give the second replay its own copy of a storage."""
        if (slot := self.second.slot(ref)).storage is None:
            slot.storage = _bytes(self.first, ref).clone().untyped_storage()

    def difference(self, ref: TensorRef) -> torch.Tensor:
        return _unequal(self.first.tensor(ref), self.second.tensor(ref))

    def differs(self, ref: TensorRef) -> bool:
        return bool(self.difference(ref).any())

    def run(self, event: Event, call: Call, second: Collection[int] = ()) -> Outputs | str:
        """The outputs, or the error, with the storages in `second` taken from the second replay. Changes no memory."""

        def tensor(position: int) -> torch.Tensor:
            ref = event.inputs[position]
            return (self.second if ref.storage in second else self.first).tensor(ref)

        involved = {ref.name.partition("[")[0].partition(".")[0] for ref in event.inputs if ref.storage in second}
        call = call.with_arguments(
            **{name: arguments.decode(event.arguments[name], tensor, self.first.device) for name in involved}
        )
        if violation := domains.violation(call):
            return violation.message
        if event.status == Status.RUNNING or event.progress == Progress.STARTED:
            return {}  # it may be fatal
        try:
            return self._replayer.execute_with_fallback(event, _clone_mutated_args(call))
        except Skipped as reason:
            return describe(reason.__cause__ or reason)

    def left_unwritten(self, event: Event, call: Call, name: str) -> torch.Tensor | None:
        """The elements of an output that the op does not write. In deterministic mode, torch marks fresh memory."""
        before = flags.current("cpu")
        flags.apply({"deterministic": True})
        try:
            outputs = self.run(event, call)
        finally:
            flags.apply({"deterministic": before["deterministic"]})
        if isinstance(outputs, str) or name not in outputs:
            return None
        if not is_inexact(outputs[name].dtype):
            return outputs[name] == torch.iinfo(outputs[name].dtype).max
        scratch = reference.scratch_names(call)
        others = [*call.tensors(Access.READ), *(item for item in outputs.items() if item[0] not in scratch)]
        computed_nan = any(sparse.values_of(tensor).isnan().any() for _, tensor in others)
        return None if computed_nan else outputs[name].isnan()


def _bytes(memory: Memory, ref: TensorRef) -> torch.Tensor:
    return as_bytes(memory.tensor(ref).untyped_storage())


def _clone_mutated_args(call: Call) -> Call:
    written = (Access.WRITE, Access.UPDATE)
    return call.map(lambda name, tensor: tensor.clone() if call.access(name) in written else tensor)


def _pattern(like: torch.Tensor, second: bool) -> torch.Tensor:
    if not is_inexact(like.dtype):
        return torch.tensor(_SECOND_INTEGER * second).to(like.device, like.dtype)
    if second:
        return torch.tensor(torch.nan).to(like.device, like.dtype)
    cycle = torch.tensor(_FIRST_FLOATS).to(like.device, like.dtype)
    return cycle.repeat(-(-like.numel() // len(cycle)))[: like.numel()].view(like.shape)


def _unequal(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.itemsize == 1:  # the one-byte floats have few kernels
        return left.view(torch.uint8) != right.view(torch.uint8)
    return (left != right) & ((left == left) | (right == right))


def differing(first: Outputs, second: Outputs) -> set[str]:
    def differs(left: torch.Tensor, right: torch.Tensor) -> bool:
        if sparse.is_sparse(left):
            return any(map(differs, sparse.parts(left).values(), sparse.parts(right).values()))
        return left.shape != right.shape or bool(_unequal(left, right).any())

    return {name for name in first if differs(first[name], second[name])}


def without_noise(first: Outputs, second: Outputs) -> Outputs:
    """The second replay's outputs, with the first's values wherever summation order could explain the difference."""

    def steadied(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        plain = left.layout == torch.strided and left.shape == right.shape and left.numel()
        if not (plain and is_inexact(left.dtype) and left.itemsize > 1):
            return right
        allowed = max(_NOISE, 4 * torch.finfo(left.dtype).eps) * left.abs().nan_to_num(0.0, 0.0).max()
        return torch.where((left - right).abs() <= allowed, left, right)

    return {name: steadied(first[name], tensor) for name, tensor in second.items()}
