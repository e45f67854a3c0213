"""Norms, poolings and interpolations whose one channel, row or plane is over `LIMIT`, which stands for 2**27."""

import contextlib
import random

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.indivisible import assert_judged_in_full
from tests.judging import held_up_to, sliced_above

LIMIT = 500
PLANES = {1: (900,), 2: (27, 31), 3: (9, 10, 11)}


@contextlib.contextmanager
def low_limit():
    with sliced_above(120), held_up_to(LIMIT):
        yield


class _Collecting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.name() for word in ("_norm", "pool", "upsample", "d_backward")):
            copies = torch.utils._pytree.tree_map_only(torch.Tensor, lambda one: one.detach().clone(), args)
            self.calls.append((func, copies, kwargs or {}))
        return func(*args, **(kwargs or {}))


def calls_of(layer, x):
    """The ops under test that a layer makes, forward and backward."""
    with _Collecting() as mode:
        y = layer(x.requires_grad_())
        y.backward(torch.randn_like(y))
    return mode.calls


def _norm(kind, chooser, randn):
    def parameters(*shape):
        return [randn(*shape).requires_grad_() if is_affine else None for _ in range(2)]

    is_affine, plane = chooser.random() < 0.8, PLANES[chooser.randint(1, 3)]
    if kind == "group_norm":
        groups = chooser.choice([1, 2, 4])
        return lambda x: functional.group_norm(x, groups, *parameters(4)), (chooser.randint(1, 2), 4, *plane)
    if kind == "layer_norm":
        return lambda x: functional.layer_norm(x, plane, *parameters(*plane)), (*[2] * chooser.randint(0, 2), *plane)
    if kind == "layer_norm of many rows":
        return lambda x: functional.layer_norm(x, [5], *parameters(5)), (*plane, 5)
    shape = chooser.choice([(1, 2, *plane), (2, 2, *plane), (700, 2)])
    running = [randn(2), randn(2).abs()] if kind == "frozen batch_norm" or chooser.random() < 0.8 else [None, None]
    return lambda x: functional.batch_norm(x, *running, *parameters(2), kind == "batch_norm", 0.3), shape


def _resampling(kind, chooser):
    dims = 2 if kind in ("bicubic", "antialiased") else chooser.randint(1, 3)
    plane = PLANES[dims]

    def each(least, most):
        return [chooser.randint(least, most) for _ in plane]

    if kind in ("avg_pool", "max_pool"):
        sizes, func = each(1, 4), getattr(functional, f"{kind}{dims}d")
        window = sizes, each(1, 3), [chooser.randint(0, size // 2) for size in sizes]
        options = {"ceil_mode": chooser.random() < 0.5}
        if kind == "max_pool":
            options["dilation"] = each(1, 2)
        else:
            options["count_include_pad"] = chooser.random() < 0.5
            options |= {"divisor_override": 5} if dims > 1 and chooser.random() < 0.2 else {}
        return lambda x: func(x, *window, **options), plane
    lengths = [chooser.randint(size // 3, size * 2) for size in plane]
    if kind.startswith("adaptive"):
        return lambda x: getattr(functional, f"{kind}{dims}d")(x, lengths), plane
    if kind in ("reflect", "replicate"):
        padding = each(-2, 4) + each(-2, 4)
        return lambda x: functional.pad(x, padding, kind), plane
    factors = [chooser.choice([0.5, 1, 2] if kind == "nearest-exact" else [0.45, 0.8, 1.37, 2, 2.6]) for _ in plane]
    options = {"scale_factor": factors} if kind == "nearest-exact" or chooser.random() < 0.5 else {"size": lengths}
    mode = {"linear": ("", "bi", "tri")[dims - 1] + kind, "antialiased": chooser.choice(["bilinear", "bicubic"])}
    if "nearest" not in kind:
        options |= {"align_corners": chooser.random() < 0.5, "antialias": kind == "antialiased"}
    return lambda x: functional.interpolate(x, mode=mode.get(kind, kind), **options), plane


NORMS = ["batch_norm", "frozen batch_norm", "layer_norm", "layer_norm of many rows", "group_norm"]
KINDS = [*NORMS, "avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool", "reflect", "replicate"]
KINDS += ["nearest", "nearest-exact", "linear", "bicubic", "antialiased"]


def draw(kind, seed, device, dtype=torch.float32):
    """A layer and its input."""
    chooser = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)

    def randn(*shape):
        return torch.randn(shape).to(device, dtype)

    if kind in NORMS:
        layer, shape = _norm(kind, chooser, randn)
    else:
        layer, plane = _resampling(kind, chooser)
        shape = (1, chooser.randint(1, 2), *plane)
    x = randn(*shape) + chooser.choice([0, 3])
    return layer, x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 3 and chooser.random() < 0.3 else x


def assert_twins(calls, make_devices, chooser, must_find=True):
    assert calls
    for func, args, kwargs in calls:
        with low_limit():
            assert_judged_in_full(func, args, kwargs, make_devices(), chooser, must_find)
