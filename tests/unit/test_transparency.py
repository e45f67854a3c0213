"""Promise 1: the program behaves the same."""

import copy
import gc
import io
import pickle
import signal
import threading
import warnings

import pytest
import torch
from torch import nn

import dispatchdbg
from dispatchdbg.torch_compat import COMPILES_UNDER_A_MODE
from tests import opinfo, sameness, support


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_opinfo_results_agree(path, dtype):
    cases = list(opinfo.samples("cpu", dtype, each=2))
    assert len(cases) > 600
    assert sameness.differences(path, cases) == {}


@pytest.mark.parametrize("setting", [one for one in sameness.SETTINGS if one != "plain"])
def test_ops_and_modules_agree_under_autocast_inference_mode_and_nested_layouts(path, setting):
    cases = sameness.cases(setting, "cpu", share=0.4, each=1)
    assert len(cases) > 250
    assert sameness.differences(path, cases) == {}


def test_foreach_still_bumps_version_counters(path):
    with dispatchdbg.trace(path):
        x = torch.ones(3, requires_grad=True)
        y = x.exp()
        with torch.no_grad():
            torch._foreach_add_([y], 1)
            assert y._version == 1
            assert y.add_(1)._version == 2
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_random_numbers_are_the_same(path):
    def draw():
        torch.manual_seed(3)
        return torch.cat([torch.randn(5), nn.functional.dropout(torch.ones(9)), torch.rand(2)])

    with dispatchdbg.trace(path, shadow=True):
        recorded = draw()
    assert torch.equal(recorded, draw())


def test_storages_stay_resizable_and_tensors_swappable(path):
    with dispatchdbg.trace(path):
        left, right = torch.ones(3) * 2, torch.zeros(5)
        left.resize_(100)
        torch.utils.swap_tensors(left, right)
        buffer = io.BytesIO()
        torch.save(copy.deepcopy(left), buffer)
    assert (left.shape, right.untyped_storage().resizable()) == ((5,), True)
    assert b"dispatchdbg" not in buffer.getvalue()


def test_the_transformer_fast_path_is_kept(path):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    with torch.no_grad():
        plain = layer(x)
        with dispatchdbg.trace(path):
            assert torch.equal(layer(x), plain)
    assert "aten._transformer_encoder_layer_fwd.default" in dispatchdbg.load(path).table["op"].to_pylist()


def test_no_tensor_lives_longer(path):
    import weakref

    with dispatchdbg.trace(path):
        x = nn.Linear(3, 3)(torch.ones(3)).detach()
        storage = weakref.ref(x.untyped_storage())
        del x
        assert storage() is None


def test_nothing_is_left_patched(path):
    before = dict(vars(torch.Tensor)), torch.cuda.CUDAGraph.replay, threading.enumerate()
    with dispatchdbg.trace(path):
        torch.ones(1).numpy()
    assert (dict(vars(torch.Tensor)), torch.cuda.CUDAGraph.replay, threading.enumerate()) == before
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_subclass_runs_and_its_inner_ops_are_seen(path):
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.ones(2), torch.zeros(2))
    with dispatchdbg.trace(path):
        result = pair.exp()
    assert result.b.tolist() == [1, 1]
    assert dispatchdbg.load(path).table["op"].to_pylist().count("aten.exp.default") == 2


def test_torch_function_sees_no_call_of_ours(path):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.ones(2).as_subclass(Watched)
    with dispatchdbg.trace(path):
        x.exp()
    assert seen == ["exp"]


def test_unusual_tensors_run_and_show_in_coverage(path):
    with dispatchdbg.trace(path):
        dense = torch.eye(3)
        assert (dense.to_sparse() * 2).to_dense().sum() == 6
        assert torch.ones(2, device="meta").exp().is_meta
        assert torch.nested.nested_tensor([dense[0], dense[1, :2]]).sin().is_nested
    report = dispatchdbg.bisect(path)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert {one.reason.slug for one in report.coverage.unchecked_ops} == {"unusual-tensors"}


def test_an_exception_from_a_signal_handler_is_the_programs(path):
    def ring(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGVTALRM, ring)
    gc.disable()  # Python itself drops an exception that is raised in a finalizer
    try:
        with dispatchdbg.trace(path):
            for _ in range(10):
                with pytest.raises(TimeoutError):
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
                    for _ in range(100_000):
                        torch.ones(1).add(1)
    finally:
        gc.enable()
        signal.signal(signal.SIGVTALRM, previous)
    assert dispatchdbg.load(path).info.state == "ended"
    assert not dispatchdbg.bisect(path).findings


COMPILED = """
    import torch, dispatchdbg
    from torch._dynamo.utils import counters

    @torch.compile(fullgraph=True)
    def scale(x, total):
        total += x.sum()
        return (x @ x).sin() * 2

    x, total = torch.randn(4, 4), torch.zeros(())
    with dispatchdbg.trace():
        total += 1
        inside = scale(x, total) + total
        layers = torch.compile(lambda y: torch.addmm(y, torch.addmm(y, y, y).relu(), y))(x)  # relu is done in place
        chosen = torch.cond(total > 1e6, torch.sin, torch.cos, (x,))
    assert torch.allclose(inside, (x @ x).sin() * 2 + 1 + x.sum(), atol=1e-5) and torch.allclose(chosen, x.cos())
    graphs = counters["stats"]["unique_graphs"]
    torch.compile(lambda y: y.cos() + 1, backend="eager")(x)
    assert counters["stats"]["unique_graphs"] == graphs + 1

    product = torch.compile(lambda left, right: left @ right)  # a library call, so there is no C++ to build
    for name, value in (("healthy", 1.0), ("made", 1e30), ("given", float("nan"))):
        left = torch.full((2, 2), value)
        with dispatchdbg.trace(f"{name}.arrow"):
            product(product(left, left), left).sum().item()
"""


@pytest.mark.skipif(not COMPILES_UNDER_A_MODE, reason="this torch runs it eager")
def test_compiled_code_stays_compiled_and_a_nan_is_followed_with_no_replay(tmp_path):
    scalar = {"TORCHINDUCTOR_VEC_ISA_OK": "0"}  # or inductor builds a program to try each vector extension
    done = support.python(support.script(tmp_path, COMPILED), cwd=tmp_path, env=scalar)
    assert done.returncode == 0, done.stderr
    assert "inductor.compiled_region" in dispatchdbg.load(tmp_path / "trace.arrow").table["op"].to_pylist()
    healthy, (made,), (given,) = (
        dispatchdbg.bisect(tmp_path / f"{name}.arrow", replay=False).findings for name in ("healthy", "made", "given")
    )
    assert not healthy
    assert made.message.startswith("inductor.compiled_region made Inf")
    assert given.message.startswith("inductor.compiled_region was given NaN")


LOADER = """
    import torch

    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, item):
            return torch.tensor(float(item)).square()

    loader = torch.utils.data.DataLoader(Squares(), 2, num_workers=2, multiprocessing_context="fork")
    print(sum(batch.sum().item() for batch in loader))
"""


def test_forked_workers_do_not_record(tmp_path):
    trace, done = support.record(tmp_path, support.script(tmp_path, LOADER))
    assert done.stdout == "140.0\n"
    assert "aten.pow.Tensor_Scalar" not in dispatchdbg.load(trace).table["op"].to_pylist()
    assert support.bisect(trace)["verdict"] == "clean"


DISK_FILLS = """
    import resource, signal, torch
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    total = torch.ones(3).sum()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    total += torch.tensor([1.0] * 100_000).sum()
    print(total.item())
"""


def test_a_failing_disk_ends_the_recording_and_not_the_program(tmp_path):
    trace, done = support.record(tmp_path, support.script(tmp_path, DISK_FILLS))
    assert (done.returncode, done.stdout, done.stderr.count("warning")) == (0, "100003.0\n", 1), done.stderr
    report = support.bisect(trace)
    assert (report["verdict"], report["coverage"]["checked"]) == ("inconclusive", 2)


def test_a_subclass_still_finds_wrapped_methods_in_its_table(path):
    names = ("tolist", "numpy", "data_ptr", "__repr__")
    table = {getattr(torch.Tensor, name): name for name in names}

    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return table[func]

    tensor = torch.ones(2).as_subclass(Strict)
    with dispatchdbg.trace(path):
        assert [getattr(tensor, name)() for name in names] == list(names)
        assert pickle.loads(pickle.dumps(torch.Tensor.tolist))(torch.ones(1)) == [1]
        assert torch.from_dlpack(pickle.loads(pickle.dumps(torch.to_dlpack))(torch.ones(1))) == 1


@torch.library.custom_op("transparency::inside", mutates_args=())
def inside(x: torch.Tensor) -> torch.Tensor:
    return torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x) @ x.mT


@pytest.mark.parametrize("context", sameness.CONTEXTS)
def test_autocast_autograd_and_torch_func_stay_on_inside_a_custom_op(path, context):
    def work():
        x = torch.linspace(0, 1, 12).view(3, 4).requires_grad_(context == "plain")
        with sameness.CONTEXTS[context]("cpu"), warnings.catch_warnings(action="ignore"):
            results = [inside(x.detach()), torch.ops.transparency.plain(x)]
            return results + list(torch.autograd.grad(results[1].sum(), x) if x.requires_grad else ())

    with torch.library._scoped_library("transparency", "FRAGMENT") as library:
        library.define("plain(Tensor x) -> Tensor")
        library.impl("plain", lambda x: x @ x.mT, "CPU")  # with no autograd kernel, its inner ops make the graph
        plain = work()
        with dispatchdbg.trace(path):
            recorded = work()
    torch.testing.assert_close(recorded, plain, rtol=0, atol=0)
    assert plain[0].dtype == (torch.bfloat16 if "autocast" in context else torch.float32)


def test_the_nested_tensor_that_an_encoder_makes_itself(path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    model.layers[0].linear1.register_forward_hook(lambda *_: None)  # which turns its fused layer off
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        plain = model(x, src_key_padding_mask=padding)
        with dispatchdbg.trace(path):
            assert torch.equal(model(x, src_key_padding_mask=padding), plain)
