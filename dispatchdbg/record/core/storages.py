"""Which bytes of each storage a replay will have. Any others are stored just before an op first reads them.

The state rides on the storage's Python object, so it goes when the storage does and keeps nothing alive.
"""

import bisect
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import xxhash

from dispatchdbg import torch_compat
from dispatchdbg.devices import host
from dispatchdbg.model.events import SPARSE, Source
from dispatchdbg.ops import sparse

_MOST_FINGERPRINTS = 8
_address_of = torch_compat.storage_address
Span = tuple[int, int, int]  # a tensor's position in its call, and the start and stop of its bytes


class DeviceMemory:
    """All the storages of one device. Moving to a new epoch invalidates them at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = str(device)
        self.is_host = device.type == "cpu"
        self.tag = (self.name, "")  # of its plain storages. Plan keys compare quicker where they hold one object
        self.epoch = 0
        self.invalidated_by = Source.OUTSIDE

    def invalidate(self, why: Source) -> None:
        self.epoch += 1
        self.invalidated_by = why


class StorageState:
    """One storage's identity, and which of its bytes are valid: those that a replay will have at this point."""

    __slots__ = (
        "address", "all_valid_in", "epoch", "fingerprints", "id", "is_digested", "memory", "nbytes", "owner", "ranges",
        "ref", "source", "tag",
    )  # fmt: skip

    def __init__(
        self, owner: object, memory: DeviceMemory, number: int, address: int, nbytes: int, traits: str = ""
    ) -> None:
        self.owner, self.memory = owner, memory
        self.id, self.address, self.nbytes = self.ref = (number, address, nbytes)
        self.tag = (memory.name, traits) if traits else memory.tag
        self.all_valid_in = -1  # the epoch in which all of it is valid
        self.epoch = memory.epoch  # the epoch of what follows
        self.ranges: Sequence[int] = ()  # sorted bounds of valid bytes: start, stop, start, stop, ...
        self.source = Source.OUTSIDE  # why the rest is not valid
        self.is_digested = False  # a launch wrote it and left a digest, though replay has none of its bytes
        self.fingerprints: dict[tuple[int, int], int] | None = None  # for host memory that others can write

    def invalidate(self, why: Source) -> None:
        self.all_valid_in, self.epoch, self.ranges, self.source = -1, self.memory.epoch, (), why
        self.is_digested = False
        if self.fingerprints:
            self.fingerprints = {}

    def share(self) -> None:
        """Code outside the dispatcher has its address, and may write it at any time."""
        if self.fingerprints is None and self.id:
            self.invalidate(Source.SHARED)
            self.tag = (self.memory.name, "shared")
            if self.memory.is_host:
                self.fingerprints = {}

    @property
    def is_current(self) -> bool:
        """If not, its device has been invalidated since its fields were set."""
        return self.epoch == self.memory.epoch

    def is_valid(self, start: int, stop: int) -> bool:
        if not self.is_current:
            self.invalidate(self.memory.invalidated_by)
        if self.fingerprints is not None:
            return self.fingerprints.get((start, stop)) == self._fingerprint(start, stop)
        at = bisect.bisect_right(ranges := self.ranges, start)
        return bool(at % 2 and stop <= ranges[at])

    def mark_valid(self, start: int, stop: int) -> None:
        if not self.is_current:
            self.invalidate(self.memory.invalidated_by)
        ranges = list(self.ranges)
        left, right = bisect.bisect_left(ranges, start), bisect.bisect_right(ranges, stop)
        ranges[left:right] = [start] * (1 - left % 2) + [stop] * (1 - right % 2)
        self.ranges, self.is_digested = ranges, False
        if self.fingerprints is not None:
            apart = [item for item in self.fingerprints.items() if item[0][1] <= start or stop <= item[0][0]]
            self.fingerprints = dict([*apart[-_MOST_FINGERPRINTS:], ((start, stop), self._fingerprint(start, stop))])
        elif ranges == [0, self.nbytes]:
            self.all_valid_in = self.epoch

    def _fingerprint(self, start: int, stop: int) -> int:
        return xxhash.xxh3_64_intdigest(host.memory(self.address + start, max(min(stop, self.nbytes) - start, 0)))


def is_foreign(storage: torch.UntypedStorage) -> bool:
    """Whether others can write it. Memory that torch does not own, or has lent to numpy, cannot be resized."""
    return not storage.resizable() or (storage.device.type == "cpu" and storage.is_shared())


def unusual(tensor: torch.Tensor) -> str:
    """Why a tensor is not plain strided memory, or an empty string."""
    if type(tensor) is not torch.Tensor and torch_compat.has_own_dispatch(type(tensor)):
        return "subclass"
    if tensor.is_meta:
        return "meta"
    if tensor.is_nested:
        return "nested"
    if tensor.layout is not torch.strided:
        return "mkldnn" if tensor.is_mkldnn else SPARSE
    return "quantized" if tensor.is_quantized else "zero" if torch_compat.is_zero_tensor(tensor) else ""


class Storages:
    """Gives each storage that the recording meets its id and its state."""

    newest = 0  # the latest id

    def __init__(self) -> None:
        self._memories: dict[torch.device, DeviceMemory] = {}
        self._host = self.memory_of(torch.device("cpu"))
        self._token = object()  # states may outlive the recording, and must not keep it alive
        self._next_id: Callable[[], int] = itertools.count(1).__next__
        self._met: list[weakref.ref[Any]] = []  # storages, until `alive` finds them gone

    def memory_of(self, device: torch.device) -> DeviceMemory:
        return self._memories.get(device) or self._memories.setdefault(device, self._new_memory(device))

    def _new_memory(self, device: torch.device) -> DeviceMemory:
        return DeviceMemory(device)

    def watch(self, state: StorageState, is_watched: bool) -> None:
        """Under the mode, observers hear of every op anyway."""

    def invalidate_all(self) -> None:
        for memory in self._memories.values():
            memory.invalidate(Source.OUTSIDE)

    def alive(self) -> dict[str, tuple[int, list[int]]]:
        """For each device, the bytes and the ids of the storages that the program still holds."""
        met, self._met = self._met, []
        held = {storage._dispatchdbg: storage for storage in map(operator.call, met) if storage is not None}
        self._met += map(weakref.ref, held.values())
        states = [state for state, storage in held.items() if state.nbytes == storage.nbytes()]
        by_device = {one.name: [state for state in states if state.memory is one] for one in [*self._memories.values()]}
        return {name: (sum(one.nbytes for one in here), [one.id for one in here]) for name, here in by_device.items()}

    def observe(
        self, tensors: list[torch.Tensor], key: list[Any], refs: list[int], fresh: bool
    ) -> Sequence[StorageState]:
        """Add each tensor's layout to a key, and its storage to a record. This is the hottest loop of all."""
        states: list[StorageState] = []
        token = self._token
        for tensor in tensors:  # the list grows where a sparse tensor's parts follow it
            try:
                storage = tensor.untyped_storage()
                state = getattr(storage, "_dispatchdbg", None)
                # A storage that was resized is a new one.
                if (
                    state is None
                    or state.owner is not token
                    or state.address != _address_of(storage)
                    or state.nbytes != len(storage)
                ):
                    state = self._adopt(tensor, storage, fresh)
                key += (
                    dtype := tensor.dtype,
                    tensor.size(),  # a subclass may have a `shape` of its own, as a lazy parameter has
                    tensor.stride(),
                    tensor.storage_offset(),
                    dtype.is_complex and tensor.is_conj(),
                    tensor.is_neg(),
                    state.tag,
                )
            except RuntimeError:
                state = self._without_memory(tensors, len(states), key)
            refs += state.ref
            states.append(state)
        return states

    def _without_memory(self, tensors: list[torch.Tensor], at: int, key: list[Any]) -> StorageState:
        """For a tensor that is not plain memory. A sparse one's parts are put after it."""
        tensor = tensors[at]
        state = StorageState(self._token, self.memory_of(tensor.device), 0, 0, 0, unusual(tensor) or "unusual")
        key += (tensor.dtype, shape_of(tensor), state.tag)
        if sparse.has_parts(tensor):
            key += (tensor.layout, sparse.is_coalesced(tensor))
            tensors[at + 1 : at + 1] = sparse.parts(tensor).values()
        return state

    def _adopt(self, tensor: torch.Tensor, storage: Any, fresh: bool) -> StorageState:
        if why := unusual(tensor):
            raise RuntimeError(why)
        self.newest = number = self._next_id()
        memory = self._host if tensor.is_cpu else self.memory_of(tensor.device)
        state = storage._dispatchdbg = StorageState(self._token, memory, number, _address_of(storage), storage.nbytes())
        self._met.append(weakref.ref(storage))
        if not fresh and is_foreign(storage):
            state.share()
            state.source = Source.OUTSIDE
        return state

    def not_all_valid(self, states: Sequence[StorageState], spans: list[Span]) -> list[Span]:
        """The spans whose storage a replay may not have in full."""
        return [span for span in spans if (state := states[span[0]]).all_valid_in != state.memory.epoch]

    def computed(
        self, states: Sequence[StorageState], newest: int, replayable: list[Span], small_results: list[int]
    ) -> None:
        """For the outputs of an op that a replay runs. Storages with an id above `newest` are its results."""
        for state in states:
            if state.id > newest:
                state.all_valid_in = state.memory.epoch
        for number, start, stop in replayable:
            if (state := states[number]).all_valid_in != state.memory.epoch:
                state.mark_valid(start, stop)
        for number in small_results:
            if states[number].id > newest:
                states[number].invalidate(Source.RESULT)

    def written_unseen(
        self, tensors: list[torch.Tensor], states: Sequence[StorageState], newest: int, why: Source
    ) -> None:
        """For the outputs of work that a replay does not run."""
        for tensor, state in zip(tensors, states, strict=True):
            state.invalidate(why)
            if state.id > newest and is_foreign(tensor.untyped_storage()):  # such as a mapped file
                state.share()
            if state.tag[1] == "nested":  # its values may be a dense tensor that we know
                self.state_of(tensor.values()).invalidate(Source.OPAQUE)

    def state_of(self, tensor: torch.Tensor) -> StorageState:
        return self.observe([tensor], [], [], False)[0]

    def ids_of(self, tensors: list[torch.Tensor]) -> list[int]:
        """The id of each tensor's storage, or 0 for a tensor that is not plain memory."""
        self.observe(with_parts := [*tensors], [], refs := list[int](), False)
        return refs[::3] if len(with_parts) == len(tensors) else [self.state_of(tensor).id for tensor in tensors]

    def name_gradients(self, parameters: list[Any], names: list[int]) -> tuple[str, Sequence[int]]:
        """A shortcut for what each backward pass does for every parameter. A name is a number, or -1 for none yet.

        Gives four numbers for some gradients, each after a comma, as `model.names.NAMES` has them; and the positions
        that it leaves to the caller, among which is the first parameter that has a gradient.
        """
        return "", range(len(parameters))

    def ref_of(self, tensor: torch.Tensor) -> tuple[int, int, int]:
        """Its storage's id, address and size, or zeros. The tensor may be one that no op is ever given."""
        return (0, 0, 0) if unusual(tensor) or torch_compat.is_wrapper(tensor) else self.state_of(tensor).ref


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Empty where the sizes are ragged or symbolic."""
    try:
        return tuple(tensor.shape) if all(type(size) is int for size in tensor.shape) else ()
    except RuntimeError:
        return ()
