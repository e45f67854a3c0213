"""Traces from a real GPU, read with none. They are also the stored examples of each format version."""

import pytest

import dispatchdbg
from tests import support

TRACES = support.ROOT / "traces"


def bisect(name, **options):
    return dispatchdbg.bisect(TRACES / f"{name}.arrow", device="cpu", **options)


def culprit(name):
    return support.line_of(TRACES / f"{name}.py")


@pytest.mark.parametrize("script", sorted(TRACES.glob("*.py")), ids=lambda script: script.stem)
def test_each_opens_whole_and_is_of_its_script(script):
    trace = dispatchdbg.load(script.with_suffix(".arrow"))
    assert len(list(trace.events())) == trace.table.num_rows == trace.info.rows
    assert trace.info.devices["cuda:0"]["marks"]
    (stored,) = (lines for file, lines in trace.info.sources.items() if file.endswith(script.name))
    lines = script.read_text().splitlines()
    assert {number: lines[int(number) - 1] for number in stored} == stored


@pytest.mark.parametrize("replay", [False, True])
def test_a_device_assert_is_pinned_to_its_op(replay):
    (finding,) = bisect("bad_label", replay=replay).findings
    assert (finding.kind, finding.op, finding.step) == ("bad-input", "aten.nll_loss_forward.default", 1)
    assert (finding.line, finding.evidence["value"]) == (culprit("bad_label"), 255)
    (surfaced,) = (place for place in finding.related if place.role == "surfaced")
    assert surfaced.line > finding.line


def test_a_wrong_gpu_kernel_is_found_from_its_digest():
    (finding,) = bisect("pool_gradient").findings
    assert (finding.kind, finding.op) == ("wrong-result", "aten.avg_pool2d_backward.default")
    assert (finding.line, finding.phase) == (culprit("pool_gradient"), "backward")


def test_a_healthy_run_is_not_accused_and_not_called_clean_on_too_little():
    report = bisect("healthy_training")
    assert (report.findings, report.verdict) == ([], "inconclusive")
    assert set(report.coverage.unchecked) == {"whose recorded inputs only the recorded device can reproduce"}
    assert any("led as far as aten.native_dropout" in note and "random numbers" in note for note in report.notes)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("race_early_read", "synchronize()"),
        ("race_staging_buffer", "synchronize()"),
        ("race_two_streams", "wait_stream"),
        ("race_reused_memory", "record_stream"),
    ],
)
def test_each_race_has_both_lines_and_its_twin_is_quiet(name, advice):
    (finding,) = bisect(name, replay=False).findings
    lines = [support.line_of(TRACES / f"{name}.py", marker) for marker in ("culprit", "involved")]
    assert (finding.kind, [finding.line, finding.related[0].line]) == ("race", lines)
    assert advice in finding.help[0]
    twin = bisect(f"{name}.healthy", replay=False)
    assert (twin.findings, twin.notes) == ([], [])


@pytest.mark.parametrize(
    ("name", "kind", "op"),
    [("triton_fault", "device-fault", "triton.first_column"), ("triton_overrun", "corrupted-tensor", "triton.ramp")],
)
def test_a_triton_launch_is_blamed_on_its_own_line(name, kind, op):
    (finding,) = bisect(name, replay=False).findings
    assert (finding.kind, finding.op, finding.line) == (kind, op, culprit(name))
    assert not bisect(f"{name}.healthy", replay=False).findings
