"""Preparing launches of the kernel in `digest_indexed.cu`."""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from dispatchdbg.devices.cuda.driver import Config
from dispatchdbg.devices.cuda.kernel import HOST_INDEX_BYTES, INDEX_TENSORS, INDEXED_DIMS, MAX_BLOCKS, THREADS
from dispatchdbg.devices.host import memory
from dispatchdbg.devices.indexed import index_bytes
from dispatchdbg.devices.layout import ELEMENTS, layout_of
from dispatchdbg.model.indexed import Selection

_PER_THREAD = 4  # elements, before another block pays
_HEAD_WORDS = 4 + INDEX_TENSORS
_FIXED_WORDS = 6 + 2 * INDEXED_DIMS + INDEX_TENSORS * (4 + INDEXED_DIMS)
_HOST_INDICES = 8 * (_HEAD_WORDS + _FIXED_WORDS)


def _dims(selection: Selection) -> list[int]:
    """Innermost first."""
    return [dim for dim, size in enumerate(selection.shape) if size != 1][::-1]


def _host_lengths(selection: Selection, on_host: Sequence[bool]) -> list[int]:
    """Of each index, how many elements travel in the kernel's parameters."""
    pairs = zip(selection.indices, on_host, strict=True)
    return [index_bytes(selection, index) // index.itemsize if is_on_host else 0 for index, is_on_host in pairs]


def fits(selection: Selection, on_host: Sequence[bool]) -> bool:
    is_simple = len(_dims(selection)) <= INDEXED_DIMS and len(selection.indices) <= INDEX_TENSORS
    return is_simple and selection.numel < 2**32 and 8 * sum(_host_lengths(selection, on_host)) <= HOST_INDEX_BYTES


class IndexedLaunch:
    """The kernel's parameters for one selection. `pack` fills in what changes from call to call.

    torch lets a tensor on the CPU index one on a GPU. Such indices travel in the parameters, which the driver copies
    at the launch, so they need no memory on the device and no wait.
    """

    def __init__(self, selection: Selection, on_host: Sequence[bool], marker_buffer: int, full_grid: int) -> None:
        self._selection, self._on_host, self._lengths = selection, on_host, _host_lengths(selection, on_host)
        self.buffer = ctypes.create_string_buffer(_HOST_INDICES + HOST_INDEX_BYTES)
        self._host_indices = np.frombuffer(memoryview(self.buffer), np.int64, offset=_HOST_INDICES)
        dims, layout = _dims(selection), layout_of(0, selection.dtype, selection.itemsize, (), (), 0)

        def along(numbers: tuple[int, ...]) -> list[int]:
            return [numbers[dim] for dim in dims] + [0] * (INDEXED_DIMS - len(dims))

        words = [marker_buffer, selection.numel, ELEMENTS.index(layout.element), selection.itemsize // layout.itemsize]
        words += [len(dims), len(selection.indices), *along(selection.shape), *along(selection.stride)]
        for index, is_on_host in zip(selection.indices, on_host, strict=True):
            words += [is_on_host, index.itemsize, index.bound, index.step, *along(index.stride)]
        struct.pack_into(f"<{len(words)}Q", self.buffer, 8 * _HEAD_WORDS, *words)
        self._pack_head = struct.Struct(f"<{4 + len(selection.indices)}Q").pack_into
        blocks = max(1, min(selection.numel // (THREADS * _PER_THREAD), full_grid, MAX_BLOCKS))
        self.config = Config((blocks, 1, 1), (THREADS, 1, 1))
        self.config_address = ctypes.addressof(self.config)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.buffer))
        self.parameters = ctypes.addressof(self._pointers)

    def pack(self, event: int, ticket: int, scratch: int, addresses: Sequence[int]) -> None:
        """`addresses` are those of the first element of the written tensor, and then of each index."""
        target, *sources = addresses
        start = 0
        for which, (index, length) in enumerate(zip(self._selection.indices, self._lengths, strict=True)):
            if self._on_host[which]:
                values = np.frombuffer(memory(sources[which], length * index.itemsize), f"<i{index.itemsize}")
                self._host_indices[start : start + length] = values
                sources[which], start = 8 * start, start + length
        self._pack_head(self.buffer, 0, event, ticket, scratch, target, *sources)
