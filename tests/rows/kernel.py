import triton
import triton.language as tl


@triton.jit
def add_one(source, target, size: tl.constexpr):
    offsets = tl.arange(0, size)
    tl.store(target + offsets, tl.load(source + offsets) + 1)
