"""The digest kernel's source, and its launches, prepared so that each costs one pack and one driver call."""

import ctypes
import math
import struct
from functools import cache
from importlib import resources

from dispatchdbg.devices.cuda import nvrtc
from dispatchdbg.devices.cuda.driver import Config
from dispatchdbg.devices.layout import ELEMENTS, Layout
from dispatchdbg.model import digest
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


@cache
def load(index: int) -> list[int]:
    """The three kernels' handles on one device."""
    return nvrtc.load(index, source(), "digest", "digest_few", "digest_indexed")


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
