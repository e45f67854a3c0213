"""What the report adds to torch's own errors, and `show --memory`."""

import inspect
import re
import weakref

import pytest
import torch

import dispatchdbg
from dispatchdbg.analysis import evidence, footprint
from tests import mistakes, support

TOO_MUCH = 1 << 50


def line_of(function, mark):
    source, first = inspect.getsourcelines(function)
    return next(number for number, text in enumerate(source, first) if text.endswith(f"# {mark}\n"))


@pytest.mark.parametrize(("work", "says"), mistakes.MISTAKES)
def test_the_report_names_the_lines_behind_the_error(path, work, says):
    mistakes.check(path, work, says, "cpu")


def test_an_older_trace_names_the_write_only_if_one_line_can_be_meant(path):
    def findings(other_write):
        with pytest.raises(RuntimeError), dispatchdbg.trace(path):
            y = torch.ones(3, requires_grad=True).exp()
            y += 1
            z = (y * 2).relu_() if other_write else y
            z.sum().backward()
        trace = dispatchdbg.load(path)
        trace.info.failure.saved = None
        return [finding.op for finding in evidence.examine(trace).findings]

    assert (findings(False), findings(True)) == (["aten.add_.Tensor"], [])


def test_the_programs_own_exception_is_blamed_on_no_line(path):
    with pytest.raises(RuntimeError), dispatchdbg.trace(path) as recording:
        x = torch.ones(3, dtype=torch.float64)
        raise RuntimeError(f"bad dtype {x.dtype} or shape {x.shape}")
    assert (recording.report.verdict, recording.report.findings) == ("inconclusive", [])


def test_a_refused_value_is_no_mismatch_though_its_message_has_a_shape(path):
    with pytest.raises(ValueError, match="of shape"), dispatchdbg.trace(path) as recording:
        torch.distributions.Normal(torch.zeros(3), -torch.ones(3), validate_args=True)
    assert (recording.report.verdict, recording.report.findings) == ("inconclusive", [])


@pytest.mark.parametrize("faulty", [True, False])
def test_out_of_memory_names_what_grew_and_the_variable_that_kept_it(path, faulty):
    with pytest.raises(RuntimeError, match="allocate"), dispatchdbg.trace(path) as recording:
        history = mistakes.keep_graphs("cpu", faulty, 12)
        torch.ones(TOO_MUCH)
    (finding,) = recording.report.findings
    assert finding.message.startswith("aten.ones ran out of memory on cpu, asking for 4,096.0 TiB")
    roles = {place.role: place.line for place in finding.related}
    grows, kept = (line_of(mistakes.keep_graphs, mark) for mark in ("grows", "kept"))
    assert (roles["grew"], roles.get("kept"), len(history)) == ((grows, kept, 12) if faulty else (kept, None, 12))
    if faulty:
        assert "3.0 MiB in 12 tensors, made by aten.tanh in `1`; it grew by 256.0 KiB in each of 12 steps" in str(
            recording.report
        )
        assert finding.evidence["kept_by"] == "history"


@pytest.mark.parametrize("faulty", [True, False])
def test_show_memory_finds_a_leak_that_was_gone_by_the_end(path, faulty):
    with dispatchdbg.trace(path):
        mistakes.keep_graphs("cpu", faulty, 30)
    status, out, _ = support.in_process("show", path, "--memory")
    assert (status, "what grew" in out) == (0, faulty)
    assert bool(re.search(r"# grows\n +grew by 256.0 KiB in each of \d\d steps", out)) == faulty


def test_the_peak_counts_what_was_alive_together_and_nothing_that_had_died(path):
    with dispatchdbg.trace(path):
        held = torch.ones(1000)
        torch.ones(3000).sum()
        (torch.ones(2000) + torch.ones(2000)).max()
    (peak,) = footprint.peaks(dispatchdbg.load(path))
    assert (peak.nbytes, dispatchdbg.load(path).event(peak.event).name) == (held.nbytes + 24000, "aten.add.Tensor")


def test_a_process_with_no_memory_left_still_gets_its_report(tmp_path):
    source = """
        import resource, torch, dispatchdbg
        with dispatchdbg.trace("trace.arrow"):
            kept = [torch.ones(1 << 16)]
            mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + (20 << 20), -1))
            while True:
                kept.append(torch.empty(1 << 15).fill_(1))
        """
    done = support.python(support.script(tmp_path, source), cwd=tmp_path, env={"OMP_NUM_THREADS": "1"})
    assert re.search(r"error\[op-error\]: .* ran out of memory on cpu(?s:.*)it grew by 128", done.stderr), done.stderr


def test_the_recorder_keeps_no_loss_alive(path):
    with dispatchdbg.trace(path):
        loss = torch.ones(3, requires_grad=True).sum()
        alive = weakref.ref(loss)
        loss.backward()
        del loss
        assert alive() is None


def test_a_program_that_recovers_is_shown_at_its_peak(path):
    with dispatchdbg.trace(path) as recording:
        with pytest.raises(RuntimeError):
            torch.ones(TOO_MUCH, dtype=torch.ones(1).dtype)
        torch.ones(1024)
    assert not recording.report.findings
    assert "4.0 KiB in 1 tensor at the peak" in support.in_process("show", path, "--memory")[1]


def test_a_trace_with_no_census_gives_a_lower_bound():
    status, out, _ = support.in_process("show", support.ROOT / "traces" / "healthy_training.arrow", "--memory")
    assert (status, out.startswith("cuda:0: at least"), "no census" in out) == (0, True, True)
