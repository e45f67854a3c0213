"""Reading and digesting host memory by address. `Tensor.numpy()` would make the storage non-resizable for good."""

import ctypes
import math
import sys
from functools import cache, lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from dispatchdbg.devices.layout import Layout
from dispatchdbg.model.digest import KEY_SECOND, KEY_START, KEY_STEP, Digest

_BASE = 4096
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - _BASE)).from_address(_BASE)).cast("B")

_CHUNK = 1 << 13  # elements. In a dot product of over 10,000, numpy's BLAS starts threads that fight with torch's
_CACHED_CHUNKS = 128
_ONES = np.ones(_CHUNK)
_STEPS = np.arange(_CHUNK, dtype=np.uint32) * np.uint32(KEY_STEP)
_UNSIGNED = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}
_NAN_BITS = 0xFFFFFFFF

_Keys = tuple[npt.NDArray[Any], ...]  # two for the hash, and the weights of the three sums


def memory(address: int, length: int) -> memoryview:
    return _MEMORY[address - _BASE : address - _BASE + length] if length else memoryview(bytearray())


def _first_keys(chunk: int) -> npt.NDArray[Any]:
    t = _STEPS + np.uint32((chunk * _CHUNK * KEY_STEP + KEY_START) % 2**32)
    keys: npt.NDArray[Any] = (t ^ t >> 15 | 1) * t
    return keys


def _make_keys(chunk: int) -> _Keys:
    first = _first_keys(chunk)
    second = first * np.uint32(KEY_SECOND)
    a, b = ((key & 0x807FFFFF | 0x3F000000).view(np.float32).astype(np.float64) for key in (first, second))
    return first.astype(np.uint64), second, _ONES, a, b


_early_keys = lru_cache(_CACHED_CHUNKS)(_make_keys)


@lru_cache(1024)
def _keys_of_small(count: int) -> _Keys:
    return tuple(key[:count] for key in _early_keys(0))


def _keys(chunk: int, count: int) -> _Keys:
    if not chunk:
        return _keys_of_small(count)
    keys = _early_keys(chunk) if chunk < _CACHED_CHUNKS else _make_keys(chunk)
    return keys if count == _CHUNK else tuple(key[:count] for key in keys)


@cache
def _float8_table(element: str) -> npt.NDArray[np.float64]:
    bits = np.arange(256, dtype=np.uint16)
    if element == "float8_e5m2":
        return (bits << 8).view(np.float16).astype(np.float64)
    table = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16).astype(np.float64) * 256
    table[bits & 0x7F == 0x7F] = math.nan
    return table


def as_numbers(bits: npt.NDArray[Any], element: str) -> npt.NDArray[np.float64]:
    if element == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if element.startswith("float8"):
        return _float8_table(element).take(bits)
    return bits.view(element).astype(np.float64)


@lru_cache(4096)
def _for_numpy(shape: tuple[int, ...], stride: tuple[int, ...], itemsize: int) -> tuple[list[int], list[int]]:
    """It takes fewer dimensions than torch, and steps in bytes."""
    steps = [step * itemsize for size, step in zip(shape, stride, strict=True) if size != 1]
    return [size for size in shape if size != 1], steps


def _flat(address: int, layout: Layout) -> npt.NDArray[Any]:
    """The elements' bits in row-major order. There must be some."""
    sizes, steps = _for_numpy(layout.shape, layout.stride, layout.itemsize)
    return np.ndarray(sizes, _UNSIGNED[layout.itemsize], _MEMORY, address + layout.offset - _BASE, steps).ravel()


def hash_memory(address: int, layout: Layout) -> int:
    """The digest's hash, in a fraction of the time, if the tensor holds no NaN."""
    if 0 in layout.shape:
        return 0
    flat, hashed = _flat(address, layout), 0
    if len(flat) <= _CHUNK and layout.itemsize < 8:
        return int(flat.dot(_keys_of_small(len(flat))[0]))
    for chunk, start in enumerate(range(0, len(flat), _CHUNK)):
        words = flat[start : start + _CHUNK]
        if chunk >= _CACHED_CHUNKS and layout.itemsize < 8:  # making the other keys would take most of the time
            hashed += int(words.dot(_first_keys(chunk)[: len(words)].astype(np.uint64)))
            continue
        first, second, *_ = _keys(chunk, len(words))
        if layout.itemsize == 8:
            hashed += int((words >> 32).dot(second))
            words = words & 0xFFFFFFFF
        hashed += int(words.dot(first))
    return hashed % 2**64


def digest_memory(address: int, layout: Layout) -> Digest:
    """The digest of the tensor whose storage begins at this address. It equals the CUDA kernel's."""
    _, element, itemsize, shape, *_ = layout
    hashed = nan = inf = 0
    low, high, total, magnitude, probe_a, probe_b = math.inf, -math.inf, 0.0, 0.0, 0.0, 0.0
    if 0 in shape:
        return Digest(hashed, nan, inf, low, high, total, magnitude, probe_a, probe_b)
    flat = _flat(address, layout)
    with np.errstate(all="ignore"):
        for chunk, start in enumerate(range(0, len(flat), _CHUNK)):
            bits = flat[start : start + _CHUNK]
            count = len(bits)
            first, second, ones, a, b = _keys(chunk, count)
            values, words = as_numbers(bits, element), bits.astype(np.uint64)
            least, most = values.item(values.argmin()), values.item(values.argmax())  # a NaN wins both
            if not -math.inf < least <= most < math.inf:
                is_nan, finite = np.isnan(values), np.isfinite(values)
                nans = int(is_nan.sum())
                nan, inf = nan + nans, inf + count - int(finite.sum()) - nans
                words[is_nan] = _NAN_BITS
                least = float(values.min(where=finite, initial=math.inf))
                most = float(values.max(where=finite, initial=-math.inf))
                values[~finite] = 0
            if itemsize == 8:
                hashed += int((words >> 32).dot(second))
                words &= 0xFFFFFFFF
            hashed += int(words.dot(first))
            plain = float(values.dot(ones))
            probe_a += float(values.dot(a))
            probe_b += float(values.dot(b))
            low, high, total = min(low, least), max(high, most), total + plain
            magnitude += plain if least >= 0 else float(np.abs(values, values).dot(ones))
    return Digest(hashed % 2**64, nan, inf, low, high, total, magnitude, probe_a, probe_b)
