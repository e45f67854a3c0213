"""What the native front end does in C++, and what only it can do. tests/unit/test_rows.py compares it with the mode."""

import contextlib
import json
import random
import struct
import threading
import warnings

import pytest
import torch
from torch import nn

import dispatchdbg
from dispatchdbg.ops import flags
from dispatchdbg.torch_compat import HANDS_OUT_KERNELS
from tests import crowd, support, tensors
from tests import natively as checks
from tests.natively import natively, ops_of

pytestmark = pytest.mark.skipif(not HANDS_OUT_KERNELS, reason="this torch has only the mode")


def test_new_sizes_and_numbers_call_no_python(path, monkeypatch):
    checks.assert_new_sizes_and_numbers_call_no_python(path, monkeypatch, "cpu")


@pytest.mark.parametrize("dtype", tensors.DTYPES, ids=str)
def test_its_digests_are_those_of_the_reference(path, dtype):
    checks.assert_digests_are_those_of_the_reference(path, dtype, "cpu", 1e-12)


def test_it_writes_floats_as_python_does(path):
    chance = random.Random(0)
    numbers = [*(10.0**power for power in range(-20, 25)), -0.0, 5e-324, 9999999999999998.0, 0.1 + 0.2]
    numbers += [struct.unpack("d", chance.randbytes(8))[0] for _ in range(300)]
    numbers += [chance.uniform(-1, 1) * 10 ** chance.randint(-6, 17) for _ in range(300)]
    with natively(path):
        x = torch.ones(2, dtype=torch.float64)
        for number in numbers:
            x * number
    written = [event.args for event in ops_of(path)[1:]]
    assert written == [json.dumps({"self": {"tensor": 0}, "other": number}) for number in numbers]


@pytest.mark.parametrize("name", flags.flags_for("cpu", None))
def test_it_notices_each_change_of_setting(path, name):
    checks.assert_a_change_of_setting_is_noticed(path, name, "cpu")


def test_it_leaves_torch_its_own_formulas_and_its_tracer(path):
    def work():
        torch.manual_seed(0)
        x = torch.randn(40, 40, requires_grad=True)
        results = [torch.autograd.grad(one.sum(), x)[0] for one in (x.prod(1), x.cumprod(1))]
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", torch.jit.TracerWarning)
            traced = torch.jit.trace(nn.Sequential(nn.Conv1d(40, 2, 3), nn.Flatten(), nn.Linear(38, 2)), x.detach())
        return [*results, torch.linalg.svdvals(x.detach()), torch.linalg.eigvalsh(x.detach()), traced(x)]

    with natively(path):
        recorded = work()
    torch.testing.assert_close(recorded, work(), rtol=0, atol=0)


def test_ops_that_are_defined_while_it_records(path):
    with natively(path), warnings.catch_warnings(action="error"):
        x = torch.ones(2)
        for schema in ("late(Tensor x) -> Tensor", "late(Tensor x, int times=2) -> Tensor"):
            with torch.library._scoped_library("native_test", "FRAGMENT") as library:
                library.define(schema)
                library.impl("late", lambda x, *_: x.sin(), "CompositeImplicitAutograd")
                torch.ops.native_test.late(x)
                library.impl("late", lambda x, *_: x.cos(), "CPU")
                torch.ops.native_test.late(x)

        @torch.library.custom_op("native_test::made", mutates_args=(), device_types="cpu")
        def made(count: int, device: torch.device) -> torch.Tensor:  # it has a kernel on our key
            return torch.arange(count, device=device)

        assert made(3, torch.device("cpu")).tolist() == [0, 1, 2]
    names = [event.op.removesuffix(".default") for event in ops_of(path)]
    assert names == ["aten.ones", *["aten.sin", "native_test.late"] * 2, "native_test.made"]
    assert made(1, torch.device("cpu")).tolist() == [0]


def test_it_leaves_the_dispatcher_unless_another_thread_may_be_in_it(path):
    def stands():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::sin", "BackendSelect")

    done = threading.Event()
    other = threading.Thread(target=done.wait)
    with natively(path):
        other.start()
    assert stands() and torch.zeros(2).sin().tolist() == [0, 0]
    done.set(), other.join()
    alone = "import torch, dispatchdbg\nwith dispatchdbg.trace(recorder='native'): torch.ones(9).sin()\n"
    probe = "print(torch._C._dispatch_has_kernel_for_dispatch_key('aten::sin', 'BackendSelect'))"
    assert support.python("-c", alone + probe, cwd=path.parent).stdout == "False\n"


BACKGROUND = """
    import torch, dispatchdbg

    @torch.jit.script
    def spin(stop):
        count = 0
        while bool(stop[0] == 0):
            count += int((torch.zeros(2) + 1).sum())
        return count

    @torch.jit.script
    def start(stop):
        return torch.jit.fork(spin, stop)

    future = start(stop := torch.zeros(1))
    for _ in range(10):
        with dispatchdbg.trace(recorder="native"):
            torch.ones(2) + 1
    stop.fill_(1)
    print(future.wait() > 0, torch._C._dispatch_has_kernel_for_dispatch_key("aten::sin", "BackendSelect"))
"""


def test_it_stays_for_a_thread_that_python_does_not_know(tmp_path):
    done = support.python(support.script(tmp_path, BACKGROUND), cwd=tmp_path)
    assert done.stdout == "True True\n", done.stderr


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("least", [1.0, -1.0])
def test_a_composite_op_that_computes_through_a_pointer_is_checked_and_passes_a_nan_on(path, context, least):
    with natively(path), context():
        nn.functional.max_pool1d(torch.linspace(least, 2, 16).sqrt().view(1, 2, 8), 2).sum().item()
    report = dispatchdbg.bisect(path)
    assert "aten.max_pool1d.default" in [event.op for event in ops_of(path)]
    assert [finding.op for finding in report.findings] == ["aten.sqrt.default"] * (least < 0)
    assert least < 0 or (report.verdict, report.coverage.unchecked) == ("clean", {})


def test_a_new_model_at_an_old_ones_address_gets_its_own_module_paths(path):
    with natively(path):
        for order in ("ab", "ba") * 10:
            model = nn.Sequential()
            for name in order:
                model.add_module(name, nn.Tanh())
            model(torch.ones(1))
            del model
    assert "".join(event.module for event in ops_of(path) if event.module) == "abba" * 10


def test_threads_that_train_at_once_across_segments(path):
    crowd.train(path, steps=12)
    assert len(dispatchdbg.load(path).info.segments) > 1
    report = dispatchdbg.bisect(path)
    assert (report.verdict, report.coverage.matched) == ("clean", report.coverage.total)
