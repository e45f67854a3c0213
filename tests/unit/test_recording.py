import json
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dispatchdbg
from dispatchdbg.model.version import untested_torch
from dispatchdbg.record.core import budget, segments
from tests import support


def ops(path, name=None):
    events = [event for event in dispatchdbg.load(path).events() if event.kind == "op"]
    return [event for event in events if name is None or event.op.split(".")[1] == name]


def line(marker):
    return support.line_of(__file__, marker)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)  # block
        return x.sin()  # sine


def test_line_stack_module_phase_and_step(path):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with dispatchdbg.trace(path):
        for _ in range(2):
            loss = net(torch.ones(3, 4)).sum()  # net
            loss.backward()  # backward
            optimizer.step()  # step
    tanh = ops(path, "tanh")
    assert [(event.module, event.step) for event in tanh] == [
        (f"blocks.{n}.1", step) for step in (0, 1) for n in (0, 1)
    ]
    assert (tanh[0].file, [frame.line for frame in tanh[0].stack[:2]]) == (__file__, [line("block"), line("net")])
    sine, cosine = ops(path, "sin")[1], ops(path, "cos")[1]
    assert (sine.module, sine.phase, sine.thread) == ("Net", "forward", "MainThread")
    assert (cosine.phase, cosine.line, cosine.forward, cosine.module) == ("backward", line("sine"), sine.index, "Net")
    assert {(event.phase, event.line) for event in ops(path, "add_")} == {
        ("optimizer", line("step")),
        ("backward", line("backward")),
    }


def test_a_wrapped_optimizer_is_one_step_and_a_closure_is_forward(path):
    weight = torch.ones(2, requires_grad=True)
    inner = torch.optim.SGD([weight], lr=0.1)

    class Outer(torch.optim.Optimizer):
        def step(self, closure):
            inner.step(closure)

    outer = Outer([weight], {})
    with dispatchdbg.trace(path):
        for _ in range(3):
            outer.step(lambda: weight.exp().sum().backward())
    assert [(event.step, event.phase) for event in ops(path, "exp")] == [(step, "forward") for step in range(3)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_forward_line(path, reentrant):
    net, x = Net(), torch.ones(3, 4, requires_grad=True)
    with dispatchdbg.trace(path):
        checkpoint(net, x, use_reentrant=reentrant).sum().backward()
    assert [event.line for event in ops(path, "tanh_backward") + ops(path, "cos")] == [line("block")] * 2 + [
        line("sine")
    ]


def test_arguments_layouts_and_storages(path):
    base = torch.arange(24.0).reshape(4, 6)
    with dispatchdbg.trace(path):
        torch.add(base[1:, ::2], 1, alpha=2.5)
        for scalar in (1, 1.0, True, -0.0, 0.0, float("inf")):
            base.new_full((), scalar)
        torch.empty(4, 6).copy_(base, non_blocking=True)
    (add,), (copy,) = ops(path, "add"), ops(path, "copy_")
    assert add.arguments == {"self": {"tensor": 0}, "other": 1, "alpha": 2.5}
    (ref,) = add.inputs
    assert (ref.dtype, ref.shape, ref.stride, ref.offset, ref.nbytes) == ("float32", (3, 3), (6, 2), 6, 96)
    assert (ref.address, ref.storage) == (base.data_ptr(), copy.inputs[1].storage)
    assert (add.outputs[0].digest.min, add.outputs[0].digest.max) == (8.5, 24.5)
    fills = [json.dumps(event.arguments["fill_value"]) for event in ops(path, "new_full")]
    assert fills == ["1", "1.0", "true", "-0.0", "0.0", '{"float": "inf"}']
    assert (copy.non_blocking, copy.direction, add.non_blocking) == (True, "host_to_host", None)


def test_each_call_keeps_its_own_list_of_scalars(path):
    tensors = [torch.ones(2), torch.ones(3)]
    with dispatchdbg.trace(path):
        for scalars in ([2.0, 3.0], [4, 0.5]):
            torch._foreach_mul_(tensors, scalars)
    calls = ops(path, "_foreach_mul_")
    assert [(event.arguments["scalars"], event.detail) for event in calls] == [([2.0, 3.0], None), ([4, 0.5], None)]


def test_a_library_frame_comes_with_the_projects_own(tmp_path):
    library = tmp_path / "site-packages"
    library.mkdir()
    support.script(
        library,
        "def pick(x, depth=9):\n    return pick(x, depth - 1) if depth else x.index_select(0, x.long())",
        "picker.py",
    )
    program = support.script(tmp_path, "import picker, torch\npicker.pick(torch.tensor([5.0]))")
    trace, _ = support.record(tmp_path, program, env={"PYTHONPATH": f"{support.ROOT}:{library}"})
    (finding,) = support.bisect(trace, "--no-replay")["findings"]
    assert finding["file"] == str(library / "picker.py")
    assert [(place["role"], place["file"], place["line"]) for place in finding["related"]] == [
        ("caller", str(program), 2),
        ("origin", str(program), 2),
    ]


def test_only_what_replay_cannot_recompute_is_stored(path):
    dataset = torch.randn(10_000, 100)
    with dispatchdbg.trace(path):
        for _ in range(3):
            (dataset[50:60] * 2).exp().sin()
    values = [event.details for event in dispatchdbg.load(path).events() if event.kind == "value"]
    assert [(value["start"], value["stop"]) for value in values] == [(20_000, 24_000)]


def test_light_has_no_digests_and_no_values(path):
    with dispatchdbg.trace(path, light=True):
        torch.ones(3).exp()
    assert [event.outputs[0].digest for event in ops(path)] == [None, None]
    assert [file.name for file in path.parent.iterdir()] == ["trace.arrow"]
    report = dispatchdbg.bisect(path)
    assert report.verdict == "inconclusive"
    assert "record without light" in str(report)


def test_shadow_fills_divergence_and_reports_as_it_goes(tmp_path):
    program = support.PROGRAMS / "truncated_batch.py"
    trace = tmp_path / "trace.arrow"
    done = support.python(
        "-u", "-m", "dispatchdbg", "run", "--shadow", "-o", trace, program, env={"DEV": "cpu", "HEALTHY": ""}
    )
    assert done.stderr.count("error[wrong-result]") == 2  # once when it happens, once in the closing report
    divergence = {event.name: event.divergence for event in ops(trace) if event.computes}
    assert divergence.pop("aten.convolution") > 1000
    assert all(0 <= value <= 1 for value in divergence.values())
    (finding,) = support.bisect(trace)["findings"]
    assert (finding["kind"], finding["line"], finding["count"]) == ("wrong-result", support.line_of(program), 1)
    assert finding["evidence"]["region"][0] == [65536, 66000]


def test_a_healthy_shadow_is_clean_with_no_replay(path):
    with dispatchdbg.trace(path, shadow=True) as recording:
        Net()(torch.randn(3, 4)).sum().backward()
    assert (recording.report.verdict, recording.report.coverage.unchecked) == ("clean", {})


def test_decorator_and_start_stop(path, monkeypatch):
    monkeypatch.chdir(path.parent)

    @dispatchdbg.trace
    def bare():
        return torch.ones(1).exp()

    @dispatchdbg.trace(path, sync=True)
    def called():
        return torch.ones(1).sin()

    bare(), called(), called(), bare()
    assert ops(path, "exp") and ops(path.with_name("trace.prev.arrow"), "sin")
    assert dispatchdbg.bisect(path.with_name("trace.prev.arrow")).verdict == "clean"
    recording = dispatchdbg.trace().start()
    torch.ones(1).cos()
    with pytest.raises(dispatchdbg.UsageError, match="has not stopped"):
        _ = recording.report
    with pytest.raises(dispatchdbg.UsageError, match="cannot be nested"):
        dispatchdbg.trace("other.arrow").start()
    recording.stop()
    assert ops(recording.path, "cos") and recording.report.findings == []


def test_options_come_from_variables(path, monkeypatch):
    monkeypatch.setenv("DISPATCHDBG_LIGHT", "1")
    monkeypatch.setenv("DISPATCHDBG_OUTPUT", str(path))
    with dispatchdbg.trace():
        pass
    assert dispatchdbg.load(path).info.options["light"] is True
    monkeypatch.setenv("DISPATCHDBG_SYNC", "maybe")
    with pytest.raises(dispatchdbg.UsageError, match="DISPATCHDBG_SYNC"):
        dispatchdbg.trace()
    with pytest.raises(dispatchdbg.UsageError, match="no option 'shadows'"):
        dispatchdbg.trace(shadows=True)


def test_each_segment_replays_on_its_own(path, monkeypatch):
    monkeypatch.setattr(budget, "SEGMENT_BYTES", 0)
    monkeypatch.setattr(segments, "CHECK_EVERY", 10)
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    with dispatchdbg.trace(path, max_size="900MB"):
        for _ in range(3):
            net(torch.randn(3, 4)).sum().backward()
            optimizer.step()
    events, have = list(dispatchdbg.load(path).events()), set()
    assert len({event.segment for event in events if event.computes}) > 20  # in mid-step too
    for event in events:
        have |= {(event.segment, ref.storage) for ref in event.inputs if event.kind == "value"}
        assert all((event.segment, ref.storage) in have for ref in event.inputs if ref.is_read)
        have |= {(event.segment, ref.storage) for ref in event.outputs if event.computes}
    coverage = dispatchdbg.bisect(path).coverage
    assert coverage.matched == coverage.total


def test_the_exception_stays_and_the_report_follows_it(tmp_path):
    program = support.script(tmp_path, """
        import torch, dispatchdbg
        with dispatchdbg.trace():
            try:
                torch.ones(2) @ torch.ones(3)
            except RuntimeError:
                pass
            torch.ones(2) + torch.ones(3)  # culprit
    """)  # fmt: skip
    done = support.python(program, cwd=tmp_path)
    traceback, _, report = done.stderr.partition("\nRuntimeError: The size of tensor a")
    assert done.returncode == 1
    assert traceback.count("File ") == 1
    assert "error[op-error]" in report and f"program.py:{support.line_of(program)}" in report
    assert "aten.dot (op 2 at program.py:4) raised, and the program went on" in report


def test_a_caught_exception_is_unchanged_and_still_reported(path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(RuntimeError) as caught, dispatchdbg.trace(path) as recording:
        torch.ones(2) + torch.ones(3)
    assert not hasattr(caught.value, "__notes__")
    assert [finding.kind for finding in recording.report.findings] == ["op-error"]
    assert "error[op-error]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("version", "warns"),
    [
        ("2.5.1", True),
        ("2.6.0", False),
        ("2.11.0+cu130", False),
        ("2.14.0a0+git1", False),
        ("2.15.0", True),
        ("3.0", True),
    ],
)
def test_untested_torch_versions(version, warns):
    assert bool(untested_torch(version)) == warns


def test_a_mapped_file_is_stored_as_shared_memory(path, tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(32))
    with dispatchdbg.trace(path):
        torch.from_file(str(tmp_path / "zeros"), shared=True, size=8).add(1)
    assert [event.details["source"] for event in dispatchdbg.load(path).events() if event.kind == "value"] == ["shared"]


@pytest.mark.parametrize("count", [1, 20])
def test_each_call_keeps_its_own_floats(path, count):
    tensors, factors = [torch.ones(2) for _ in range(count)], [*(1 + n / 1024 for n in range(300)), 1.0]
    with dispatchdbg.trace(path, light=True):
        for factor in factors:
            torch._foreach_mul(tensors, factor)
    assert [event.arguments["scalar"] for event in dispatchdbg.load(path).events() if event.computes] == factors
