"""Custom backwards and recomputations on CUDA, where backward has a thread of its own and forwards may be kernels."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dispatchdbg
from tests.functions import USES
from tests.replaying import backward_here, only_finding
from tests.support import bisect, line_of, record, script

DEVICE = "cuda"
SQUARE = """
    import os
    import dispatchdbg
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def square(source, target, WIDTH: tl.constexpr):
        at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        value = tl.load(source + at)
        tl.store(target + at, value * value)

    @triton.jit
    def square_backward(source, incoming, target, FACTOR: tl.constexpr, WIDTH: tl.constexpr):
        at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        tl.store(target + at, FACTOR * tl.load(source + at) * tl.load(incoming + at))

    @dispatchdbg.reference(square)
    def _(source, target):
        target.copy_(source * source)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            square[(len(x),)](x, y := torch.empty_like(x), WIDTH=64)
            return y

        @staticmethod
        def backward(ctx, grad):
            (x,), factor = ctx.saved_tensors, 2 if os.environ["HEALTHY"] else 1
            square_backward[(len(x),)](x, grad.contiguous(), out := torch.empty_like(x), factor, WIDTH=64)  # culprit
            return out

    if __name__ == "__main__":
        x = torch.randn(16, 64, device="cuda", requires_grad=True)
        Square.apply(x).sin().sum().backward()
"""


def checked(folder, work):
    with dispatchdbg.trace(folder / "trace.arrow"):
        work()
    found = backward_here(folder / "trace.arrow")
    assert not found.inconclusive_reasons
    return found


@pytest.mark.parametrize("use", USES, ids=lambda use: use.function.__name__)
def test_each_function_and_one_of_its_faults(tmp_path, use):
    healthy = checked(tmp_path, partial(use.run, None, torch.bfloat16, DEVICE))
    assert (healthy.findings, [note for note in healthy.notes if "backward of" in note]) == ([], [])
    (finding,) = checked(tmp_path, partial(use.run, use.function.BUGS[1], device=DEVICE)).findings
    assert finding.evidence["function"] == use.function.__name__


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_in_a_checkpointed_transformer(tmp_path, reentrant):
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True, device=DEVICE)

    def block(x):
        return layer(x)  # culprit

    def work(preserves):
        x = torch.randn(2, 16, 64, device=DEVICE, requires_grad=True)
        with torch.autocast(DEVICE, torch.bfloat16):
            y = checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=preserves)
        y.sin().sum().backward()

    assert not checked(tmp_path, partial(work, True)).findings
    assert "other random numbers" in only_finding(checked(tmp_path, partial(work, False))).message


@pytest.mark.parametrize("shadow", [False, True])
def test_a_kernel_through_its_reference_or_under_the_shadow(tmp_path, shadow):
    program = script(tmp_path, SQUARE)
    recording, replay = (["--shadow"], ["--no-replay"]) if shadow else ([], ["--import", program])
    trace, _ = record(tmp_path, program, *recording, device="cuda")
    (finding,) = bisect(trace, *replay, device="cuda")["findings"]
    assert (finding["line"], finding["evidence"]["pattern"]) == (line_of(program), "factor")
    trace, _ = record(tmp_path, program, *recording, device="cuda", healthy=True)
    report = bisect(trace, *replay, device="cuda", healthy=True)
    assert (report["findings"], [note for note in report["notes"] if "backward of" in note]) == ([], [])
