"""Smaller launches of a kernel: the guesses at its grid and scalars, and the evidence that a guess needs."""

import ctypes
import json

import pytest
import torch

from dispatchdbg.devices.base import Backend
from dispatchdbg.model.findings import FindingKind
from dispatchdbg.ops import kernels
from dispatchdbg.ops.check import Check
from dispatchdbg.replay.isolate import resize
from dispatchdbg.replay.isolate.attempt import Attempt
from dispatchdbg.replay.isolate.kernel_resize import KernelResizer
from dispatchdbg.replay.isolate.launches import Layout, Proposal, proposals
from dispatchdbg.replay.isolate.messages import Symptom
from dispatchdbg.replay.repro.shrink import Shrinker


def guesses(grid, scalars, *shapes):
    """Each of `shapes` is a contiguous tensor's, before and after the cut. Capitals name a constexpr."""
    layouts = [tuple(Layout(one, torch.empty(one, device="meta").stride()) for one in pair) for pair in shapes]
    return list(proposals(Proposal(grid, scalars), [name for name in scalars if name.isupper()], layouts))


@pytest.mark.parametrize(
    ("recorded", "shapes", "smaller"),
    [
        (((12,), {"n": 3000, "BLOCK": 256}), ((3000,), (300,)), ((2,), {"n": 300, "BLOCK": 256})),
        (((6,), {"n": 384, "BLOCK": 64}), ((16, 24), (3, 24)), ((2,), {"n": 72, "BLOCK": 64})),
        (((16,), {"stride": 100, "n": 100}), ((16, 100), (2, 7)), ((2,), {"stride": 7, "n": 7})),
        (((40,), {"n": 9}), ((4, 10, 9), (1, 3, 9)), ((3,), {"n": 9})),
        (((4, 14), {"M": 32, "N": 16}), ((100, 210), (33, 5)), ((2, 1), {"M": 32, "N": 16})),
        (((28,), {"M": 32, "N": 16}), ((100, 110), (33, 40)), ((6,), {"M": 32, "N": 16})),
    ],
)
def test_the_grid_and_the_scalars_follow_the_sizes(recorded, shapes, smaller):
    assert smaller in guesses(*recorded, shapes)[:2]


def test_other_scalars_stay():
    scalars = {"seed": 77, "scale": 16.0, "one": 1, "flag": True, "mode": "fast", "bias": None}
    assert guesses((16,), scalars, ((16, 1), (2, 1))) == [((2,), scalars), ((16,), scalars)]


def test_a_constexpr_that_equals_a_size_first_stays():
    assert [one.scalars["BLOCK"] for one in guesses((1,), {"BLOCK": 64}, ((64,), (8,)))] == [64, 8]


def test_equal_sizes_are_tried_both_ways_and_the_guesses_are_few():
    assert ((2,), {"rows": 2, "width": 8}) in guesses((8,), {"rows": 8, "width": 8}, ((8, 8), (2, 8)))
    assert len(guesses((8,), {f"n{number}": 8 for number in range(40)}, ((8, 8), (2, 3)))) == 24


class Kernel:
    """A flat kernel on the CPU. As Triton does, it goes by addresses and knows no tensor's size."""

    arg_names, constexprs = ("source", "target", "count", "BLOCK"), (3,)

    def __init__(self, name, body):
        self.src, self.fn = name, body
        kernels.define(self, lambda source, target: target.copy_(2 * source))

    def __getitem__(self, grid):
        def launch(source, target, count, BLOCK):
            self.fn(memory(source), memory(target), torch.arange(min(grid[0] * BLOCK, count)))

        return launch


def memory(tensor):
    return torch.frombuffer((ctypes.c_float * 4096).from_address(tensor.data_ptr()), dtype=torch.float32)


def healthy(source, target, at):
    target[at] = 2 * source[at]


def clamps(source, target, at):
    target[at] = 2 * source[at].clamp(max=50)


def wraps(source, target, at):
    target[at] = 2 * source[at % 200]


def stops_early(source, target, at):
    healthy(source, target, at[:200])


def shrunk(body, count=300, grid=5):
    """The smaller launch's size, grid and count. None if there is none."""
    source = torch.arange(300.0) / 300 + 1
    source[170] = 100
    launch = kernels.KernelLaunch(Kernel(body.__name__, body), (grid,), {"count": count, "BLOCK": 64}, ("target",))
    # The storages are longer than the tensors, for a count that is too.
    call = launch.call({"source": source.repeat(2)[:300], "target": torch.full([600], torch.nan)[:300]})
    ran = call.map(lambda _, tensor: tensor.as_strided([600], [1]).clone()[:300])
    check, outputs = Check(ran, {}, "cpu"), ran.run()
    symptom = Symptom(FindingKind.WRONG_RESULT if check.judge(outputs).mismatch else None)
    axes = resize.axes_of(call)
    resizer = KernelResizer(call, axes, Attempt(symptom, outputs, "target", check), Backend(torch.device("cpu")))
    # A worker gets its windows as JSON.
    shrinker = Shrinker(axes, lambda windows: resizer.resized(json.loads(json.dumps(windows))) is not None)
    shrinker.run()
    if not shrinker.shrunk:
        return None
    small = resizer.resized(shrinker.windows)
    launch = kernels.launch_of(small)
    return len(small["target"]), launch.grid, launch.scalars["count"]


@pytest.mark.parametrize(
    ("body", "smaller"),
    [(clamps, (2, (1,), 2)), (wraps, (201, (4,), 201)), (stops_early, (201, (4,), 201)), (healthy, None)],
)
def test_a_launch_shrinks_as_far_as_its_own_fault_allows(body, smaller):
    assert shrunk(body) == smaller


def test_a_smaller_launch_that_leaves_its_tensors_is_refused():
    assert shrunk(clamps, count=310, grid=6) is None, "neither number equals a size, so neither follows"
