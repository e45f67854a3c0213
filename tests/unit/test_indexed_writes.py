"""An indexed write to a large tensor has only the indexed elements digested, and every reader allows for that."""

import contextlib
import itertools
import json

import pytest
import torch

import dispatchdbg
from dispatchdbg.analysis import evidence
from dispatchdbg.devices.indexed import digest_indexed
from dispatchdbg.model import machine
from dispatchdbg.model.events import short_name
from dispatchdbg.model.indexed import Index, Selection
from dispatchdbg.ops import reference, slices
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.record.core import indexed
from tests.indexed import (
    _small_tensors_count_as_large,  # noqa: F401
    at,
    buffer,
    each_write,
    put_rows,
    recorded_part,
    values,
    written,
)
from tests.judging import planted
from tests.replaying import replay_here
from tests.support import in_process
from tests.tensors import DTYPES, digest

aten = torch.ops.aten
twins = pytest.mark.parametrize("healthy", [False, True], ids=["faulty", "healthy"])
pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


@each_write
def test_the_digest_is_that_of_the_indexed_elements_and_the_replay_matches_it(path, write):
    recorded_part(path, write, buffer())
    found = replay_here(path)
    assert (found.verdict, found.coverage.matched) == ("clean", found.coverage.checked)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if not str(dtype).startswith("torch.uint")], ids=str)
def test_each_dtype(path, dtype):
    recorded_part(path, put_rows, buffer(dtype=dtype))
    found = replay_here(path)
    assert not found.findings and not found.coverage.close


def test_the_hash_tells_rows_apart_but_not_layouts_or_ways_to_count(path):
    def hashed(x, *rows):
        return recorded_part(path, lambda x: x.index_fill_(0, at(x, *rows), 0)[list(rows)], x).digest.hash

    transposed = buffer().permute(2, 1, 0).contiguous().permute(2, 1, 0)
    assert hashed(buffer(), 1, 399) == hashed(transposed, 1, -1) != hashed(buffer(), 2, 399)


def test_an_index_out_of_range_reads_nothing_outside_the_tensor():
    x, rows = torch.arange(40.0).view(10, 4), Selection("float32", 4, (4, 4), (0, 1), (Index(1, 8, (1, 0), 10, 4),))
    wild, tame = torch.tensor([10, -11, 2**62, -(2**63)]), torch.zeros(4, dtype=torch.int64)
    assert digest_indexed(rows, [x.data_ptr(), wild.data_ptr()]) == digest_indexed(
        rows, [x.data_ptr(), tame.data_ptr()]
    )


@twins
def test_an_index_out_of_range_is_blamed_on_the_op(path, healthy):
    with contextlib.suppress(IndexError), dispatchdbg.trace(path):
        x = buffer()
        x[at(x, 3, 399 if healthy else 400)] = 1.0
    found = replay_here(path)
    assert [(one.kind, short_name(one.op)) for one in found.findings] == (
        [] if healthy else [("bad-input", "aten.index_put_")]
    )


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (lambda x: x.index_put_((x[:, 0, 0] > 55,), values(x, 1)), {}),
        (lambda x: x.index_fill_(0, torch.arange(100), 1), {}),
        (lambda x: x[:8].index_fill_(1, at(x, 1), 1), {}),
        (lambda x: x.transpose(0, 1).put_(at(x, 1), values(x, 1)), {}),
        (lambda x: x.index_fill_(0, at(x, 1), 1), {"check_inputs": True}),
        (lambda x: x.index_fill_(0, at(x, 1), 1), {"shadow": True}),
    ],
    ids=["mask", "much", "small", "unordered", "check_inputs", "shadow"],
)
def test_where_the_digest_stays_whole(path, write, options):
    x = buffer()
    with dispatchdbg.trace(path, **options):
        result = write(x)
    (ref,) = written(path)
    assert (ref.part, ref.digest.hash) == (None, digest(result).hash)


def test_only_in_place_indexed_writes_are_named():
    assert indexed.may_digest_in_part(operator_of(aten.scatter_.value))
    assert not any(indexed.may_digest_in_part(operator_of(op)) for op in (aten.scatter.src_out, aten.add_.Tensor))


def spoiled(healthy, spoil, call=None):
    """A kernel of `index_copy_` that goes on to spoil its buffer: on one call, or on all."""
    calls = itertools.count()

    def kernel(result, x, dim, index, _):
        if x.dtype == torch.float32 and call in (None, next(calls)):
            spoil(x, index)
        return result

    return contextlib.nullcontext() if healthy else planted(aten.index_copy_.default, kernel)


def spill(x, _):
    x[200, -1, -1] += 50


def fill(path, dtype=torch.float32, rows=(3, 9), read=True, **options):
    with dispatchdbg.trace(path, **options):
        x = torch.ones(400, 300, 6, dtype=dtype)
        for step in range(3):
            x.index_copy_(0, at(x, *rows) + step, values(x, 2, 300, 6))
        if read:
            x[198:202].exp()
    return path


@twins
@pytest.mark.parametrize("too_large", [False, True])
def test_a_kernel_that_always_writes_beyond_its_rows_is_found(path, monkeypatch, healthy, too_large):
    if too_large:  # for the reference, and for the host
        monkeypatch.setattr(machine, "free_memory", lambda: 0)
        monkeypatch.setattr(reference, "MOST_WHOLE", 1 << 8)
        monkeypatch.setattr(slices, "MOST_WHOLE", 1 << 14)
    with spoiled(healthy, lambda x, _: x.shape == (400, 300, 6) and x[200, 151, 2].add_(1)):
        found = replay_here(fill(path, read=False))
    assert [(one.kind, short_name(one.op)) for one in found.findings] == (
        [] if healthy else [("wrong-result", "aten.index_copy_")]
    )
    if too_large and not healthy:
        assert found.findings[0].evidence == {
            "output": "self",
            "unindexed": 1,
            "position": [200, 151, 2],
            "expected": 1,
            "allowed": 0,
        }


@twins
def test_a_wrong_row_in_the_run_alone_is_blamed_on_its_write(path, healthy):
    with spoiled(healthy, lambda x, index: x[int(index[0])].neg_(), call=1):
        fill(path)
    second = [event.index for event in dispatchdbg.load(path).events() if "index_copy" in (event.op or "")][1]
    found = replay_here(path)
    assert [(one.kind, one.index) for one in found.findings] == ([] if healthy else [("unstable-result", second)])


@twins
def test_a_write_beyond_the_rows_in_the_run_alone_is_not_blamed_on_its_reader(path, healthy):
    with spoiled(healthy, spill, call=1):
        fill(path)
    found = replay_here(path)
    assert (found.verdict, found.findings) == ("clean" if healthy else "inconclusive", [])
    assert any("digested only the indexed elements" in note for note in found.notes)
    assert any("an indexed write such as aten.index_copy_" in note for note in found.notes) != healthy
    with spoiled(healthy, spill, call=1):
        fill(path, check_inputs=True)
    assert [short_name(one.op) for one in replay_here(path).findings] == ([] if healthy else ["aten.index_copy_"])


@twins
def test_a_whole_digest_that_matches_clears_the_buffer(path, healthy):
    fault = contextlib.nullcontext() if healthy else planted(aten.exp.default, lambda result, *_: result + 1)
    with fault, dispatchdbg.trace(path):
        x = torch.ones(400, 300, 6)
        x[at(x, 1)] = 2.0
        x.mul_(2)[:2].exp()
    assert [short_name(one.op) for one in replay_here(path).findings] == ([] if healthy else ["aten.exp"])


def test_a_matching_part_does_not_vouch_for_a_buffer_that_drifted(path):
    with planted(aten.mul_.Tensor, lambda result, *_: result.add_(1)), dispatchdbg.trace(path):
        x = torch.ones(400, 300, 6).mul_(torch.tensor(2.0))
        x[at(x, 1)] = 2.0
        x[:4].exp()
    found = replay_here(path)
    assert [short_name(one.op) for one in found.findings] == ["aten.mul_.Tensor"] and not found.coverage.unchecked


def non_finite(path, work):
    with dispatchdbg.trace(path):
        work()
    found = evidence.examine(dispatchdbg.load(path))
    return [(short_name(one.op), one.evidence["cause"]) for one in found.findings], found


def logs(healthy):
    return torch.full((6,), 1.0 if healthy else -1.0).log()


@twins
@pytest.mark.parametrize("later_writes", [0, 3])
def test_a_nan_that_a_write_puts_in_is_followed_past_later_ones(path, healthy, later_writes):
    def work():
        x = torch.zeros(400, 300, 6)
        x[at(x, 5), at(x, 5)] = logs(healthy)
        for step in range(later_writes):
            x[at(x, 10 + step)] = 1.0
        x.sum().item()

    assert non_finite(path, work)[0] == ([] if healthy else [("aten.log", "computed")])


@twins
def test_a_nan_that_a_write_makes_is_its_own(path, healthy):
    def work():
        x = torch.zeros(400, 300, 6)
        x.index_add_(0, at(x, 5, 5), torch.full((2, 300, 6), 1.0 if healthy else 3e38))
        (x[5] * 0).sum().item()

    assert non_finite(path, work)[0] == ([] if healthy else [("aten.index_add_", "computed")])


@twins
def test_a_nan_that_a_write_brings_is_not_laid_to_those_that_mark_empty_rows(path, healthy):
    def work():
        x = torch.full((400, 300, 6), torch.nan)
        x[at(x, 5)] = logs(healthy)
        x[at(x, 5)].sum().item()

    assert non_finite(path, work)[0] == ([] if healthy else [("aten.log", "computed")])


@twins
@pytest.mark.parametrize("outside", [False, True])
def test_a_nan_that_was_there_before_has_not_vanished(path, healthy, outside):
    loaded = torch.zeros(400, 300, 6) + logs(healthy)

    def work():
        x = loaded if outside else torch.zeros(400, 300, 6) + logs(healthy)
        x[at(x, 5)] = 1.0
        x.mean().item()

    faulty = [("aten.mean", "outside") if outside else ("aten.log", "computed")]
    assert non_finite(path, work)[0] == ([] if healthy else faulty)


@pytest.mark.parametrize(
    ("count", "healthy", "verdict"), [(2, False, "found"), (1, False, "inconclusive"), (1, True, "clean")]
)
def test_the_host_reads_a_nan_only_if_the_writes_are_too_few_to_have_replaced_it(path, count, healthy, verdict):
    def work():
        x = torch.zeros(10_000, 6)
        x[:count] = logs(healthy)
        x[at(x, 0)] = 1.0
        x.tolist()

    findings, found = non_finite(path, work)
    doubts = [reason for reason in found.inconclusive_reasons if "may have replaced" in reason]
    assert (bool(findings), bool(doubts)) == (verdict == "found", verdict == "inconclusive")


@twins
@pytest.mark.parametrize("outside", [False, True])
def test_a_nan_that_may_have_been_replaced_is_not_blamed_for_a_new_one(path, healthy, outside):
    loaded = torch.zeros(400, 300, 6)
    loaded[5, 5] = torch.nan

    def work():
        x = loaded if outside else torch.zeros(400, 300, 6)
        if not outside:
            x[5, 5] = logs(False)
        x[at(x, 5)] = 1.0 if healthy else -1.0
        x.sqrt().sum().item()

    assert non_finite(path, work)[0] == ([] if healthy else [("aten.sqrt", "unknown")])


@twins
def test_diff_names_a_write_to_other_rows(tmp_path, healthy):
    report = dispatchdbg.diff(fill(tmp_path / "a"), fill(tmp_path / "b", rows=(3, 9) if healthy else (3, 20)))
    assert [one.kind for one in report.findings] == ([] if healthy else ["different-data"])
    assert any("only the indexed elements" in note for note in report.notes)


@twins
def test_diff_does_not_call_the_reader_of_a_stray_write_nondeterministic(tmp_path, healthy):
    with spoiled(healthy, spill, call=1):
        fill(tmp_path / "b")
    report = dispatchdbg.diff(fill(tmp_path / "a"), tmp_path / "b")
    found = [(one.kind, one.evidence["confidence"], "digested in part" in one.notes[0]) for one in report.findings]
    assert found == ([] if healthy else [("different-result", "low", True)])


@twins
def test_diff_across_precisions_measures_the_indexed_elements(tmp_path, healthy):
    with spoiled(healthy, lambda x, index: x[int(index[0])].neg_(), call=0):
        fill(tmp_path / "b")
    report = dispatchdbg.diff(fill(tmp_path / "a", torch.float64), tmp_path / "b")
    assert [short_name(one.op) for one in report.findings] == ([] if healthy else ["aten.index_copy_"])
    assert report.verdict == ("clean" if healthy else "found")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_diff_does_not_compare_a_part_with_a_whole(tmp_path, monkeypatch, dtype):
    fill(tmp_path / "a")
    monkeypatch.setattr(indexed, "LEAST_BYTES_TO_DIGEST_IN_PART", dict.fromkeys(("cpu", "cuda"), 1 << 40))
    report = dispatchdbg.diff(tmp_path / "a", fill(tmp_path / "b", dtype))
    assert not report.findings and report.coverage.unchecked["with no digest"] == 3


def test_the_trace_and_show_say_what_the_digest_covers(path):
    trace = dispatchdbg.load(fill(path))
    write = next(event for event in trace.events() if "index_copy" in (event.op or ""))
    assert json.loads(trace.table["detail"][write.index].as_py()) == {"digested_elements": 3600}
    for index in (write.index, len(trace) - 1):  # as an output, and as where an input came from
        assert "in the 3,600 indexed elements" in " ".join(in_process("show", path, "--op", index)[1].split())
