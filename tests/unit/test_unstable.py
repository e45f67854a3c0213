"""An op is blamed for a result that the replay does not repeat only if its inputs and settings were the same."""

import _thread
import ctypes
import mmap
import threading

import pytest
import torch
from torch.nn import functional

import dispatchdbg
from tests.judging import planted
from tests.replaying import replay_here

aten = torch.ops.aten


def wrong_in_the_run(op=aten.exp.default):
    """The replay runs without this kernel."""
    return planted(op, lambda result, *_: result + 1)


@torch.library.custom_op("unstable::peek", mutates_args=())
def peek(x: torch.Tensor) -> None:
    pass


def private(x):
    return x


def lent_to_numpy(x):
    x.numpy()
    return x


def given_to_a_custom_op(x):
    peek(x)
    return x


def written_by_a_thread(x):
    worker = threading.Thread(target=x.add_, args=(1,))
    worker.start()
    worker.join()
    return x


def test_a_write_by_a_raw_thread_or_a_byte_swap_is_recorded(path):
    done = threading.Event()
    with dispatchdbg.trace(path):
        x, y = torch.ones(8) * 2, torch.ones(8) * 2
        _thread.start_new_thread(lambda: (x.add_(1), done.set()), ())
        done.wait()
        y.untyped_storage().byteswap(torch.float32)
        x.mul(3).add(y)
    assert replay_here(path).verdict == "clean"


@pytest.mark.parametrize(
    ("expose", "cause"),
    [
        (private, None),
        (lent_to_numpy, "holds the address of `self`"),
        (torch.Tensor.share_memory_, "holds the address of `self`"),
        (given_to_a_custom_op, "unstable.peek"),
        (written_by_a_thread, "another thread used `self`"),
    ],
)
def test_the_burden_of_proof(path, expose, cause):
    with wrong_in_the_run(), dispatchdbg.trace(path):
        expose(torch.rand(8)).exp()
    found = replay_here(path)
    if cause is None:
        assert [finding.kind for finding in found.findings] == ["unstable-result"]
    else:
        assert (found.verdict, found.coverage.unchecked_ops[-1].reason.slug) == ("inconclusive", "not-reproduced")
        assert cause in found.notes[0]


@pytest.mark.parametrize(("check_inputs", "verdict"), [(False, "inconclusive"), (True, "found")])
def test_a_thread_from_before_the_trace_could_have_written_anything(path, check_inputs, verdict):
    done = threading.Event()
    thread = threading.Thread(target=done.wait, name="learner")
    thread.start()
    with wrong_in_the_run(), dispatchdbg.trace(path, check_inputs=check_inputs):
        torch.rand(8).exp()
    done.set()
    thread.join()
    found = replay_here(path)
    assert found.verdict == verdict
    assert check_inputs or "(learner) wrote one of its inputs, which --check-inputs would show" in found.notes[0]


@pytest.mark.parametrize("verdict", ["found", "inconclusive"])
def test_a_variable_that_the_replay_lacks(path, monkeypatch, verdict):
    monkeypatch.setenv("MKL_CBWR", "AUTO")
    with wrong_in_the_run(aten.mm.default), dispatchdbg.trace(path):
        torch.rand(4, 4) @ torch.rand(4, 4)
    if verdict == "inconclusive":
        monkeypatch.delenv("MKL_CBWR")
    assert replay_here(path).verdict == verdict


def through_a_mapped_file(folder):
    (folder / "weights").write_bytes(bytes(32))
    weights = torch.from_file(str(folder / "weights"), shared=True, size=8)
    for value in (1.0, 2.0):
        with (folder / "weights").open("r+b") as file:
            file.write(bytes(ctypes.c_float(value)))
        weights.exp()


def through_shared_memory(_):
    weights = torch.zeros(8).share_memory_()
    for value in (1.0, 2.0):  # as another process would, which holds the address from before
        ctypes.c_float.from_address(torch._C.TensorBase.data_ptr(weights)).value = value
        weights.exp()


def through_a_storage(_):
    weights = torch.zeros(8)
    for value in (1.0, 2.0):
        ctypes.c_float.from_address(weights.untyped_storage().data_ptr()).value = value
        weights.exp()


def by_the_sobol_engine(_):
    for scramble in (False, True):
        engine = torch.quasirandom.SobolEngine(3, scramble)
        engine.draw(8).sum() + engine.fast_forward(4).draw(8).sum()


def without_onednn(_):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        functional.gelu(torch.randn(5000))
        with torch.backends.nnpack.flags(enabled=False):
            functional.conv2d(torch.randn(32, 8, 16, 16), torch.randn(8, 8, 3, 3))


def with_coarse_products(_):
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        functional.affine_grid(torch.randn(4, 2, 3), [4, 1, 64, 64], align_corners=False)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def with_autocast_inside_ops(_):
    x = torch.randn(4, 8)
    with torch.autocast("cpu"):
        functional.affine_grid(torch.randn(4, 2, 3), [4, 1, 8, 8], align_corners=False)
        functional.bilinear(x, x, torch.randn(3, 8, 8))
        assert (torch.linalg.pinv(x).dtype, torch.pinverse(x).dtype) == (torch.bfloat16, torch.float32)


def on_unaligned_weights(_):
    for offset in (4, 8, 24, 40):
        file = mmap.mmap(-1, offset + 2 * 96 * 200 * 4)
        file[offset:] = torch.randn(2 * 96 * 200).numpy().tobytes()
        weights = torch.frombuffer(file, dtype=torch.float32, offset=offset)
        assert weights.data_ptr() % 64 == offset
        for weight in (weights.view(-1, 200), weights.view(200, -1).T, weights.view(-1, 400)[:, 1::2]):
            functional.linear(torch.randn(1, 200), weight).sum() + weight.sum(1)


@pytest.mark.parametrize(
    "work",
    [through_a_mapped_file, through_shared_memory, through_a_storage, by_the_sobol_engine, without_onednn,
     with_coarse_products, with_autocast_inside_ops, on_unaligned_weights],
)  # fmt: skip
def test_what_the_recorder_can_know_replays_bit_for_bit(path, work):
    with dispatchdbg.trace(path):
        work(path.parent)
    found = replay_here(path)
    assert (found.verdict, found.notes, found.coverage.matched) == ("clean", [], found.coverage.checked), found
