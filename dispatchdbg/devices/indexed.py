"""Digesting the elements that an indexed write selects, on the host. It agrees with `cuda/digest_indexed.cu`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dispatchdbg.devices.host import digest_memory, memory
from dispatchdbg.devices.layout import layout_of
from dispatchdbg.model.digest import KEY_SECOND, Digest
from dispatchdbg.model.events import extent
from dispatchdbg.model.indexed import Index, Selection


class Places(NamedTuple):
    """Where each element of a selection lies, in row-major order."""

    offsets: npt.NDArray[np.int64]  # in elements, from the tensor's first
    labels: npt.NDArray[np.uint32]  # they stand for its indices in the hash, and do not depend on the tensor's strides


def index_bytes(selection: Selection, index: Index) -> int:
    """From its first element to the end of the last one that is used."""
    return extent(selection.shape, index.stride, 0, index.itemsize)[1]


def locate(selection: Selection, addresses: Sequence[int]) -> Places:
    """`addresses` are those of each index's first element, in host memory."""
    shape = selection.shape
    if 0 in shape:
        return Places(np.zeros(0, np.int64), np.zeros(0, np.uint32))
    offsets = labels = np.zeros((1,) * len(shape), np.int64)
    for index, address in zip(selection.indices, addresses, strict=True):
        # Left unexpanded, so that the work on an index is done once for its whole slice.
        sizes = [size if step else 1 for size, step in zip(shape, index.stride, strict=True)]
        data, steps = memory(address, index_bytes(selection, index)), [step * index.itemsize for step in index.stride]
        values = np.ndarray(sizes, f"<i{index.itemsize}", data, 0, steps).astype(np.int64)
        values = np.where((-index.bound <= values) & (values < index.bound), values % index.bound, 0)
        offsets, labels = offsets + values * index.step, (labels * index.bound + values) & 0xFFFFFFFF
    for dim, (size, step) in enumerate(zip(shape, selection.stride, strict=True)):
        if step and size > 1:
            offsets = offsets + (np.arange(size) * step).reshape(-1, *(1,) * (len(shape) - dim - 1))
    mixed = np.asarray(labels * KEY_SECOND).astype(np.uint32)
    return Places(np.broadcast_to(offsets, shape).ravel(), np.broadcast_to(mixed, shape).ravel())


def digest_gathered(selection: Selection, address: int, places: Places) -> Digest:
    """Of a selection's elements, which lie end to end at this address.

    The hash covers their indices too, since the same values in other rows make another tensor.
    """
    shape = (len(places.labels),)
    values = digest_memory(address, layout_of(0, selection.dtype, selection.itemsize, shape, (1,), 0))
    labels = digest_memory(places.labels.ctypes.data, layout_of(0, "uint32", 4, shape, (1,), 0))
    return values._replace(hash=(values.hash + labels.hash) % 2**64)


def digest_indexed(selection: Selection, addresses: Sequence[int]) -> Digest:
    """`addresses` are those of the first element of the written tensor, and then of each index."""
    places, itemsize = locate(selection, addresses[1:]), selection.itemsize
    data = memory(addresses[0], (int(places.offsets.max(initial=-1)) + 1) * itemsize)
    # Bytes, since numpy's `take` would first copy all of a tensor that is not aligned for a wider type.
    gathered: npt.NDArray[Any] = np.frombuffer(data, f"V{itemsize}").take(places.offsets)
    return digest_gathered(selection, gathered.ctypes.data, places)
