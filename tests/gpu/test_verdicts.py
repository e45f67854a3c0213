"""Healthy programs that a debugger could break or accuse, and races behind something that looks like a wait."""

import pytest
import torch

import dispatchdbg
from tests import sameness, support, ties
from tests.judging import assert_right, judge
from tests.replaying import replay_here


@pytest.mark.parametrize("dtype", ties.DTYPES, ids=str)
def test_ties(dtype):
    ties.assert_only_possible_values_pass("cuda", dtype)


@pytest.mark.parametrize("bounds", [(8, 0, 7), (8, 0, 8), (5, 0, 0), (3, 2, 5), (7, -3, 40)])
def test_a_histogram_of_integers(bounds):
    call = (torch.ops.aten.histc.default, torch.randint(8, (999,), dtype=torch.int32, device="cuda"), *bounds)
    assert_right(judge(*call))
    assert judge(*call, spoil=lambda outputs: outputs["0"][1].add_(1)).mismatch


def test_modes():
    ties.assert_any_mode_passes("cuda")


@pytest.mark.parametrize("step", [1, 2, 3, 10, 1000])
@pytest.mark.parametrize("beta2", [0.95, 0.999, 0.9999])
def test_fused_adam_corrects_its_bias_in_float32(step, beta2):
    def call(**how):
        torch.manual_seed(0)
        gradient = torch.randn(4096, device="cuda")
        lists = [1e-5 * torch.randn_like(gradient)], [gradient], [gradient / 10], [gradient.square() * (1 - beta2)]
        options = {"lr": 1e-3, "beta1": 0.9, "beta2": beta2, "weight_decay": 0.01, "eps": 1e-8}
        steps = [torch.tensor(float(step), device="cuda")]
        return judge(
            torch.ops.aten._fused_adamw_.default, *lists, [], steps, amsgrad=False, maximize=False, **options, **how
        )

    healthy = call()
    assert_right(healthy)
    assert healthy.divergence <= 1
    assert call(spoil=lambda outputs: outputs["self[0]"].mul_(1.01)).mismatch


@pytest.mark.parametrize("setting", ["autocast", "autocast-inference"])
def test_ops_and_modules_agree_under_autocast(path, setting):
    assert sameness.differences(path, sameness.cases(setting, "cuda", share=0.2, each=1)) == {}


DOWNLOAD = """
    import os, torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.cuda.set_sync_debug_mode(os.environ["STRICTNESS"])
    host = torch.arange(32, device="cuda").to("cpu", non_blocking=True)
    dist.barrier()
    if os.environ["HEALTHY"]:
        torch.cuda.synchronize()
    host.tolist()
    print(torch.cuda.get_sync_debug_mode())
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("strictness", "flags", "healthy"), [("default", [], False), ("error", [], False), ("error", ["--shadow"], True)]
)
def test_a_gloo_barrier_and_sync_debug_mode_hide_no_race(tmp_path, strictness, flags, healthy):
    program, env = support.script(tmp_path, DOWNLOAD), {"STRICTNESS": strictness}
    trace, done = support.record(tmp_path, program, *flags, device="cuda", healthy=healthy, env=env)
    assert done.stdout == ("2\n" if strictness == "error" else "0\n"), done.stderr
    report = dispatchdbg.bisect(trace, replay=False)
    assert (report.verdict, [one.kind for one in report.findings]) == (
        ("clean", []) if healthy else ("found", ["race"])
    )


PLUGGABLE = """
    import ctypes, torch

    driver = ctypes.CDLL("libcuda.so.1")

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def allocate(size, device, stream):
        address = ctypes.c_void_p()
        driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size + 1))
        return address.value

    functions = (allocate, ctypes.CDLL(None).getpid)  # nothing is freed
    allocator = torch._C._cuda_customAllocator(*(ctypes.cast(one, ctypes.c_void_p).value for one in functions))
    torch._C._cuda_changeCurrentAllocator(allocator)
    torch.cuda.synchronize()
    print(torch.ones(4, device="cuda").sum().item())
    torch.cuda.empty_cache()
"""


def test_empty_cache_under_a_pluggable_allocator(tmp_path):
    _, done = support.record(tmp_path, support.script(tmp_path, PLUGGABLE), device="cuda")
    assert (done.returncode, done.stdout) == (0, "4.0\n"), done.stderr


def test_a_step_that_begins_inside_a_capture(path):
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with dispatchdbg.trace(path, steps="1-") as recording:
        with torch.cuda.graph(graph):
            total.add_(1)
            recording.step()
            total.add_(2)
        graph.replay()
        assert total.sum().item() == 12
    found = replay_here(path)
    assert (found.findings, [one.op for one in found.coverage.unchecked_ops]) == ([], ["cuda.graph_replay"])


@pytest.mark.parametrize("begins_inside", [False, True])
def test_a_recording_that_begins_or_ends_inside_a_capture(path, begins_inside):
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    recording = dispatchdbg.trace(path)
    inside, outside = (recording.start, recording.stop) if begins_inside else (recording.stop, recording.start)
    if not begins_inside:
        outside()
    with torch.cuda.graph(graph):
        total.add_(1)
        inside()
        total.add_(2)
    graph.replay()
    assert total.sum().item() == 12
    recording.stop()
    assert (dispatchdbg.load(path).info.state, recording.report.findings) == ("ended", [])


def test_torchvision_ops_are_on_the_users_line_and_are_checked(path):
    from torchvision import ops

    boxes = torch.tensor([[0, 1, 1, 6, 7], [0, 2, 0, 5, 4.5]], device="cuda")
    with dispatchdbg.trace(path):
        ops.roi_align(torch.randn(1, 3, 8, 8, device="cuda"), boxes, 2)  # culprit
    (event,) = (event for event in dispatchdbg.load(path).events() if "roi_align" in (event.op or ""))
    assert (event.file, event.line) == (__file__, support.line_of(__file__))
    assert dispatchdbg.bisect(path).verdict == "clean"


@pytest.mark.parametrize("op", [torch.ops.aten.remainder, torch.ops.aten.fmod, torch.ops.aten.floor_divide], ids=str)
@pytest.mark.parametrize("dtype", ties.DTYPES, ids=str)
def test_a_scalar_divisor_may_be_rounded(op, dtype):
    ties.assert_divisions_pass(op, "cuda", dtype)
