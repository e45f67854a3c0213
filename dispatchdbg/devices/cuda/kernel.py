"""Compiling the digest kernel, and preparing its launches so that each costs one pack and one driver call."""

import contextlib
import ctypes
import math
import os
import struct
from functools import cache
from importlib import resources
from typing import Any

import torch
import xxhash

from dispatchdbg.devices.cuda.driver import Context, DriverError
from dispatchdbg.devices.layout import ELEMENTS, Layout
from dispatchdbg.model import digest
from dispatchdbg.model.children import cache_folder
from dispatchdbg.model.errors import describe, first_line
from dispatchdbg.store import markers

THREADS = 256
BLOCKS_PER_SM = 3
MAX_BLOCKS = 1024
MAX_DIMS = 6
MAX_ITEMS = 20  # the parameters of a launch must fit in 4 KB
FEW_ITEMS = 4  # most ops have no more outputs, and a launch with fewer parameters costs less
INDEXED_DIMS, INDEX_TENSORS, HOST_INDEX_BYTES = 6, 4, 3072  # of `digest_indexed`, within the same 4 KB
SCRATCH_BYTES = 128 + MAX_BLOCKS * 72
ROUND_BYTES = THREADS * 64  # what a block reads in one round of the quick way
_ITEM = struct.Struct(f"<2Q6I{2 * MAX_DIMS}Q{MAX_DIMS}I")
_HEAD_BYTES = 8 * (3 + MAX_ITEMS)


def source() -> str:
    constants = {name: globals()[name] for name in ("THREADS", "BLOCKS_PER_SM", "MAX_BLOCKS", "MAX_DIMS", "MAX_ITEMS")}
    constants |= {name: globals()[name] for name in ("FEW_ITEMS", "INDEXED_DIMS", "INDEX_TENSORS", "HOST_INDEX_BYTES")}
    constants |= {name: getattr(markers, name) for name in ("MARK_SLOTS", "DIGEST_SLOTS", "DIGESTS_OFFSET")}
    constants |= {name: getattr(digest, name) for name in ("KEY_STEP", "KEY_START", "KEY_SECOND", "POSITION_BITS")}
    defines = "".join(f"#define {name} {value}u\n" for name, value in constants.items())
    files = (resources.files(__package__).joinpath(name) for name in ("launch.h", "digest.cu", "digest_indexed.cu"))
    return defines + "".join(file.read_text() for file in files)


def target_for(gpu: int, known: list[int]) -> str:
    """A GPU that NVRTC does not know gets PTX for the newest architecture before it, which the driver compiles."""
    older = [architecture for architecture in known if architecture < gpu]
    return f"compute_{max(older)}" if older and gpu not in known else f"sm_{gpu}"


@cache
def _nvrtc() -> ctypes.CDLL:
    """The copy that every CUDA build of torch brings. A package of bindings would have to match that build."""
    name = f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}"
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        raise DriverError(f"NVRTC is not available, {describe(error)}; add its folder to LD_LIBRARY_PATH") from None
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_nvrtc(), f"nvrtc{function}")(*arguments):
        raise DriverError(f"NVRTC: {_nvrtc().nvrtcGetErrorString(status).decode()}")


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"Get{kind}Size", program, ctypes.byref(size))
    _call(f"Get{kind}", program, output := ctypes.create_string_buffer(size.value))
    return output.raw


def known_architectures() -> list[int]:
    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    _call("GetSupportedArchs", known := (ctypes.c_int * count.value)())
    return list(known)


def compile_image(major: int, minor: int) -> bytes:
    """A cubin, or PTX with its closing NUL."""
    target, program = target_for(10 * major + minor, known_architectures()), ctypes.c_void_p()
    _call("CreateProgram", ctypes.byref(program), source().encode(), b"digest.cu", 0, None, None)
    try:
        options = (f"--gpu-architecture={target}".encode(), b"--device-as-default-execution-space")  # for lambdas
        if _nvrtc().nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DriverError(f"NVRTC: {first_line(log)}")
        return _output(program, "PTX" if target.startswith("compute_") else "CUBIN")
    finally:
        _call("DestroyProgram", ctypes.byref(program))


def _cached_image(major: int, minor: int) -> bytes:
    """Compiling takes seconds, so it is done once per machine. A cache that cannot be used is only slower."""
    name = xxhash.xxh3_64_hexdigest(f"{source()} {major}.{minor} {torch.version.cuda}".encode())
    path = cache_folder() / f"digest-{name}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            return stored[8:]
    image = compile_image(major, minor)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(xxhash.xxh3_64_digest(image) + image)
        unfinished.replace(path)
    return image


@cache
def load(index: int) -> list[int]:
    """The three kernels' handles on one device. Loading may wait for the device."""
    context = Context(index)
    module = context.create(context.driver.cuModuleLoadData, _cached_image(*torch.cuda.get_device_capability(index)))
    names = (b"digest", b"digest_few", b"digest_indexed")
    return [context.create(context.driver.cuModuleGetFunction, module, name) for name in names]


def memory_order(layout: Layout) -> list[tuple[int, int, int]]:
    """Size, stride and row-major stride of each dimension, innermost first, with neighbours merged if possible."""
    dims, position = [], 1
    for size, stride in zip(reversed(layout.shape), reversed(layout.stride), strict=True):
        if size != 1:
            dims.append((size, stride, position))
        position *= size
    merged: list[tuple[int, int, int]] = []
    for size, stride, position in sorted(dims, key=lambda dim: dim[1] or math.inf):
        if merged and (stride, position) == (merged[-1][0] * merged[-1][1], merged[-1][0] * merged[-1][2]):
            merged[-1] = (merged[-1][0] * size, *merged[-1][1:])
        else:
            merged.append((size, stride, position))
    return merged if merged and 0 not in layout.shape else [(math.prod(layout.shape), 1, 1)]


def fits(layout: Layout) -> bool:
    return len(memory_order(layout)) <= MAX_DIMS


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Launch:
    """The parameters for digesting some of a plan's tensors. `pack_head` fills in what changes from call to call."""

    __slots__ = ("_pointers", "buffer", "config", "config_address", "members", "pack_head", "parameters")

    def __init__(self, layouts: list[Layout], members: list[int], marker_buffer_address: int, full_grid: int) -> None:
        self.members = members
        self.buffer = ctypes.create_string_buffer(_HEAD_BYTES + 16 + MAX_ITEMS * _ITEM.size)
        self.pack_head = struct.Struct(f"<{3 + len(members)}Q").pack_into
        struct.pack_into("<2Q", self.buffer, _HEAD_BYTES, marker_buffer_address, len(members))
        sizes = [math.prod(layouts[member].shape) * layouts[member].itemsize for member in members]
        grid = 0
        for number, (member, size) in enumerate(zip(members, sizes, strict=True)):
            share = full_grid * size // max(sum(sizes), 1)
            blocks = max(1, min(size // ROUND_BYTES, share))
            self._pack_item(number, layouts[member], grid, blocks)
            grid += blocks
        self.config = Config((grid, 1, 1), (THREADS, 1, 1))
        self.config_address = ctypes.addressof(self.config)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.buffer))
        self.parameters = ctypes.addressof(self._pointers)

    def _pack_item(self, number: int, layout: Layout, first_block: int, blocks: int) -> None:
        sizes, strides, positions = zip(*memory_order(layout), strict=True)
        lanes, padding = 16 // layout.itemsize, (0,) * (MAX_DIMS - len(sizes))
        aligned = all(stride % lanes == 0 for stride in strides[1:])
        steps = (position * digest.KEY_STEP % 2**32 for position in positions)
        _ITEM.pack_into(
            self.buffer, _HEAD_BYTES + 16 + number * _ITEM.size,
            layout.offset, math.prod(sizes), ELEMENTS.index(layout.element), len(sizes), layout.position,
            first_block, blocks, strides[0] == 1 and aligned, *sizes, *padding, *strides, *padding, *steps, *padding,
        )  # fmt: skip
