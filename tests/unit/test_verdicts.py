"""`clean` means that everything was checked, apart from what the user left out."""

import json

import pytest
import torch

import dispatchdbg
from dispatchdbg.analysis import muting
from dispatchdbg.model.coverage import Coverage, Reason
from tests import support
from tests.judging import held_up_to
from tests.replaying import replay_here


@torch.library.custom_op("verdicts::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@torch.library.custom_op("verdicts::version", mutates_args=())
def version() -> int:
    return 3


def with_a_custom_op(path, **options):
    with dispatchdbg.trace(path, **options) as recording:
        x = torch.ones(3)
        for _ in range(50):
            x = double(x)  # custom
    return recording


def test_an_unchecked_op_is_named_with_its_line_count_and_remedy(path):
    with_a_custom_op(path)
    done, line = support.cli("bisect", path), support.line_of(__file__, "custom")
    assert done.returncode == 125
    assert (
        f"not checked: verdicts.double at test_verdicts.py:{line} (50 calls): a custom op; pass --import" in done.stdout
    )
    report = json.loads(support.in_process("bisect", path, "--json", "--ignore", "verdicts::double")[1])
    assert (report["verdict"], report["coverage"]["unchecked"]) == ("clean", {"opaque": 50})
    (unchecked,) = report["coverage"]["unchecked_ops"]
    assert [unchecked[key] for key in ("op", "file", "line", "count", "reason", "ignored")] == [
        "verdicts.double.default", __file__, line, 50, "custom-op", True,
    ]  # fmt: skip


@pytest.mark.parametrize("pattern", ["double", "verdicts.double", "test_verdicts.py:LINE"])
def test_ignore_accepts_an_unchecked_op_and_the_last_line_says_so(path, pattern):
    assert with_a_custom_op(path, shadow=True).report.verdict == "inconclusive"
    pattern = pattern.replace("LINE", str(support.line_of(__file__, "custom")))
    report = dispatchdbg.bisect(path, replay=False, ignore=pattern)
    assert (report.verdict, report.notes) == ("clean", [])
    assert "left out at your request: verdicts.double\n" in str(report)


def test_what_only_and_steps_leave_out_is_no_obstacle(path):
    report = with_a_custom_op(path, shadow=True, only="ones", steps="0").report
    assert report.verdict == "clean"
    assert "left out at your request: all but steps 0; all but ones from the shadow" in str(report)


def test_a_misspelled_only_gets_a_note(path):
    notes = with_a_custom_op(path, shadow=True, only="ones,dubble").report.notes
    assert notes == ["`only` has dubble, which is no op or module of this trace; did you mean double?"]


def test_ignore_mutes_a_finding_and_the_ops_after_it_are_still_checked(path):
    with dispatchdbg.trace(path):
        x = torch.arange(12.0).view(4, 3)
        x[:, 1:].copy_(x[:, :-1])
        x.exp().sum()
    assert [finding.kind for finding in dispatchdbg.bisect(path, replay=False).findings] == ["bad-input"]
    report = dispatchdbg.bisect(path, ignore=["bad-input"])
    assert (report.verdict, dict(report.coverage.unchecked)) == ("clean", {"with a bad input": 1})
    assert "left out at your request: 1 finding (bad-input)" in str(report)


@pytest.mark.parametrize(
    ("pattern", "warning"),
    [
        ("non_finite", "no kind of finding and no op of this trace; did you mean non-finite?"),
        ("doubel", "did you mean double?"),
        ("test_verdicts.py:1", "no op of this trace was called from that line"),
        ("race", None),
        ("aten::ones", None),
    ],
)
def test_an_ignore_that_matches_nothing_warns(path, pattern, warning):
    for report in (with_a_custom_op(path, ignore=pattern).report, dispatchdbg.bisect(path, replay=False)):
        warnings = [note for note in report.notes if note.startswith("`ignore`")]
        assert [warning in text for text in warnings] == [True] * bool(warning)
    trace = dispatchdbg.load(path)
    muting.extend(trace.info, ["absent"])
    assert len(muting.unmatched(trace)) == 1 + bool(warning)


@pytest.mark.parametrize(("limit", "verdict"), [(10, "inconclusive"), (100, "clean")])
def test_an_op_that_is_too_large_to_check(path, limit, verdict):
    with dispatchdbg.trace(path):
        torch.ones(2).sum()
        torch.arange(50.0)
    with held_up_to(limit):
        found = replay_here(path)
    assert found.verdict == verdict
    assert [(one.op, one.reason) for one in found.coverage.unchecked_ops] == [
        ("aten.arange.default", Reason.TOO_LARGE)
    ] * (verdict != "clean")


@pytest.mark.parametrize("healthy", [False, True])
def test_a_run_that_dies_in_backward(path, healthy):
    recording = dispatchdbg.trace(path, shadow=True)
    try:
        with recording:
            y = torch.ones(3, requires_grad=True).exp().sum()
            y.backward(retain_graph=healthy)
            y.backward()
    except RuntimeError:
        assert "an exception that no op raised at test_verdicts.py" in recording.report.notes[0]
    assert recording.report.verdict == ("clean" if healthy else "inconclusive")


def test_inputs_caught_errors_and_ops_without_tensors_are_no_obstacle(path):
    path.with_name("data").write_bytes(bytes(16))
    with dispatchdbg.trace(path, shadow=True) as recording:
        torch.from_file(str(path.with_name("data")), size=4).add(version())
        with pytest.raises(RuntimeError):
            torch.ones(2) @ torch.ones(3)
    assert (recording.report.verdict, replay_here(path).verdict) == ("clean", "clean")


def test_a_detector_that_was_off(path):
    with dispatchdbg.trace(path, shadow=True, light=True) as recording:
        torch.ones(2).sum()
    assert recording.report.verdict == "inconclusive"
    assert "no search for NaN" in recording.report.notes[0]


def test_the_shadow_of_a_format_1_trace_still_counts():
    report = dispatchdbg.bisect(support.ROOT / "traces" / "formats" / "1" / "shadow.arrow", replay=False)
    assert (report.verdict, report.coverage.checked, dict(report.coverage.unchecked)) == (
        "inconclusive",
        2,
        {"opaque": 1},
    )


@pytest.mark.parametrize("version", ["2", "3"])
def test_the_shadow_of_a_later_format_names_its_unchecked_op(version):
    report = dispatchdbg.bisect(support.ROOT / "traces" / "formats" / version / "shadow.arrow", replay=False)
    assert [(one.op, one.line) for one in report.coverage.unchecked_ops] == [("demo.double.default", 11)]


def test_every_reason_survives_json():
    coverage = Coverage()
    for count, reason in enumerate(Reason.__members__.values(), 1):
        coverage.skip_many(reason, count)
    assert len(coverage.unchecked_ops) == len(Reason.__members__)
    assert Coverage.from_json(json.loads(json.dumps(coverage.to_json()))) == coverage


@pytest.mark.filterwarnings("ignore")
def test_torchs_quantized_ops_are_placed_on_the_users_line_and_need_no_import(path):
    with dispatchdbg.trace(path, shadow=True) as recording:
        model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(8, 8)))
        model(torch.ones(2, 8))
    unchecked = [one for one in recording.report.coverage.unchecked_ops if one.prevents_clean]
    assert {(one.reason.slug, one.file) for one in unchecked} == {("unusual-tensors", __file__)}
