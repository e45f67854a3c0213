"""The core's storages, with their state kept where C++ can use it without the GIL."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import Source
from dispatchdbg.record.core.storages import DeviceMemory, Span, Storages, StorageState, is_foreign, unusual


def _shared(name: str) -> Any:
    return property(lambda self: getattr(self.native, name), lambda self, value: setattr(self.native, name, value))


class _Memory(DeviceMemory):
    def __init__(self, device: torch.device, native: Any) -> None:
        super().__init__(device)
        self._native = native

    def invalidate(self, why: Source) -> None:
        super().invalidate(why)
        self._native.invalidated_by, self._native.epoch = why, self.epoch


class _State(StorageState):
    """A view of a native state. Each look at a storage makes a new one."""

    __slots__ = ("native",)
    all_valid_in, epoch, source, is_digested = map(_shared, ("all_valid_in", "epoch", "source", "is_digested"))
    ranges = _shared("ranges")

    def __init__(self, native: Any, memory: DeviceMemory) -> None:
        self.native, self.memory = native, memory
        self.id, self.address, self.nbytes = self.ref = native.ref

    @property
    def tag(self) -> tuple[str, str]:
        return self.memory.name, "shared" if self.native.is_shared else ""

    @tag.setter
    def tag(self, tag: tuple[str, str]) -> None:
        self.native.is_shared = bool(tag[1])

    @property
    def fingerprints(self) -> dict[tuple[int, int], int] | None:
        return None if (items := self.native.fingerprints) is None else dict(items)

    @fingerprints.setter
    def fingerprints(self, fingerprints: dict[tuple[int, int], int] | None) -> None:
        self.native.fingerprints = None if fingerprints is None else list(fingerprints.items())


class _States(Sequence[StorageState]):
    """The storage states of one call. A compiled region has hundreds, so each `_State` is made on demand."""

    def __init__(self, native: Any, count: int, memory_of: Callable[[torch.device], DeviceMemory]) -> None:
        self.native, self._positions, self._memory_of = native, range(count), memory_of

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, position: int) -> StorageState:  # type: ignore[override]
        state, device = self.native.at(self._positions[position])
        return _State(state, self._memory_of(device))


class NativeStorages(Storages):
    """It gives a storage no Python object, since autograd adds gradients in place only into one that has none."""

    def __init__(self, recording: Any) -> None:
        self._recording = recording
        super().__init__()

    @property
    def newest(self) -> int:  # type: ignore[override]
        return int(self._recording.newest_storage())

    def _new_memory(self, device: torch.device) -> DeviceMemory:
        return _Memory(device, self._recording.memory_of(device))

    def watch(self, state: StorageState, is_watched: bool) -> None:
        if isinstance(state, _State):
            state.native.is_watched = is_watched

    def name_gradients(self, parameters: list[Any], names: list[int]) -> tuple[str, Sequence[int]]:
        return self._recording.name_gradients(parameters, names)  # type: ignore[no-any-return]

    def ref_of(self, tensor: torch.Tensor) -> tuple[int, int, int]:
        return super().ref_of(tensor) if (native := self._recording.find(tensor)) is None else native.ref

    def alive(self) -> dict[str, tuple[int, list[int]]]:
        return {memory.name: self._recording.alive(device) for device, memory in list(self._memories.items())}

    def not_all_valid(self, states: Sequence[StorageState], spans: list[Span]) -> list[Span]:
        if not isinstance(states, _States):
            return super().not_all_valid(states, spans)
        is_valid = states.native.all_valid()
        return [span for span in spans if not is_valid[span[0]]]

    def computed(
        self, states: Sequence[StorageState], newest: int, replayable: list[Span], small_results: list[int]
    ) -> None:
        if isinstance(states, _States) and not small_results:
            states.native.computed(newest)
            if not self.not_all_valid(states, replayable):
                return
        super().computed(states, newest, replayable, small_results)

    def observe(
        self, tensors: list[torch.Tensor], key: list[Any], refs: list[int], fresh: bool
    ) -> Sequence[StorageState]:
        if (observed := self._recording.observe(tensors)) is None:
            each = self._observe_each(tensors, own_key := list[Any](), own_refs := list[int](), fresh)
            # Their storages are known now, so C++ may take the next call. Both calls must get the same plan key.
            if (observed := self._recording.observe(tensors)) is None:
                key += own_key
                refs += own_refs
                return each
        layouts, words, states = observed
        key.append(layouts)
        refs += words
        return _States(states, len(tensors), self.memory_of)

    def _observe_each(
        self, tensors: list[torch.Tensor], key: list[Any], refs: list[int], fresh: bool
    ) -> list[StorageState]:
        """The slow path: for tensors that are not plain memory, and new storages that other code may write."""
        states: list[StorageState] = []
        for tensor in tensors:  # the list grows where a sparse tensor's parts follow it
            if (native := self._recording.find(tensor)) is None and unusual(tensor):
                state = self._without_memory(tensors, len(states), key)
            else:
                state = _State(native or self._recording.adopt(tensor), self.memory_of(tensor.device))
                if native is None and torch_compat.STORAGES_LINGER:
                    tensor.untyped_storage()  # for `storage_taken`
                if native is None and not fresh and is_foreign(tensor.untyped_storage()):
                    state.share()
                    state.source = Source.OUTSIDE
                layout = (tensor.dtype, tensor.size(), tensor.stride(), tensor.storage_offset())
                key += (*layout, tensor.is_conj(), tensor.is_neg(), state.tag)
            refs += state.ref
            states.append(state)
        return states
