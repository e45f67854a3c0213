"""A tensor's stored bytes, as a numpy array. It needs no torch."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dispatchdbg.store.values import ValueSource

READABLE = {"bfloat16": "uint16"} | {
    name: name
    for name in ("float16", "float32", "float64", "complex64", "complex128", "bool", "uint8", "int8", "int32", "int64")
}


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def array_of(
    values: ValueSource, index: int, detail: dict[str, Any], start: int, layout: Layout
) -> npt.NDArray[Any] | None:
    """From the value event with this index and detail. None if its bytes are not in the file."""
    if not (pieces := values.pieces(index, detail["stop"] - detail["start"])):
        return None
    dtype, data = np.dtype(READABLE[layout.dtype]), pieces[0] if len(pieces) == 1 else b"".join(pieces)
    strides = [step * dtype.itemsize for step in layout.stride]
    return np.ndarray(layout.shape, dtype, data, start - detail["start"], strides)


def widened(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """numpy has no bfloat16, so `array_of` gives its bits."""
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array
