"""Bad inputs in recorded runs: from the trace alone, in a replay, and under the shadow."""

import contextlib
import json
import linecache

import pytest
import torch
import torch.nn.functional as F

import dispatchdbg
from dispatchdbg.analysis import evidence, inputs
from dispatchdbg.analysis.inputs import recorded
from dispatchdbg.store import objects
from tests.replaying import replay_here

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def record(path, work, **options):
    """What the trace shows with no replay."""
    torch.manual_seed(0)
    with contextlib.suppress(RuntimeError, IndexError), dispatchdbg.trace(path, **options):
        work()
    found = evidence.examine(dispatchdbg.load(path))
    json.dumps(found.to_json(), allow_nan=False)
    return found


def marker(place):
    return linecache.getline(place.file, place.line).strip().rpartition("# ")[2]


def origin(finding):
    (place,) = [place for place in finding.related if place.role == "origin"]
    return marker(place)


def ctc(labels):
    scores = torch.randn(9, 2, 5)[:8].requires_grad_()  # a stray read stays inside the storage
    F.ctc_loss(scores, labels, [8, 8], [3, 3]).backward()  # culprit


def test_a_label_is_followed_back_through_views_copies_and_casts(path):
    def work():
        labels = torch.randint(0, 4, (2, 3, 5), dtype=torch.uint8)
        labels[1, 2] = 255  # void
        labels[0, :, 1] = 2
        batch = torch.zeros(2, 2, 5, 3, dtype=torch.int32)
        batch[1] = labels.transpose(1, 2)
        F.cross_entropy(torch.randn(2, 4, 5, 3), batch[1].clone().long())  # culprit

    (quick,), (replayed,) = record(path, work).findings, replay_here(path).findings
    assert quick.message == replayed.message == "cross-entropy target contains 255, but there are 4 classes"
    assert [(one.kind, marker(one), origin(one)) for one in (quick, replayed)] == [("bad-input", "culprit", "void")] * 2
    assert (replayed.evidence["position"], replayed.evidence["count"]) == ([1, 0, 2], 5)


def test_a_cast_that_wraps_around_is_the_origin(path):
    def work():
        labels = torch.arange(3) - 1
        small = labels.to(torch.uint8)  # wraps
        F.cross_entropy(torch.randn(3, 4), small.long())

    assert origin(record(path, work).findings[0]) == "wraps"


def test_the_stored_values_stand_in_for_a_missing_digest(path):
    def work():
        ids = torch.tensor([[99, 1, 7], [99, 7, 2]])  # made
        F.embedding(ids[:, 1:], torch.randn(5, 2))

    (finding,) = record(path, work).findings
    assert (finding.evidence["position"], finding.evidence["count"], origin(finding)) == ([0, 1], 2, "made")
    path.with_name("trace.values.arrow").unlink()
    assert [finding.kind for finding in evidence.examine(dispatchdbg.load(path)).findings] == ["op-error"]


SILENT = {
    "ctc": lambda bad: ctc(torch.arange(6).view(2, 3) % 3 + 2 + bad),
    "bag": lambda bad: F.embedding_bag(
        torch.arange(4), torch.randn(4, 2), torch.arange(3) * (2 - bad), include_last_offset=True, mode="max"
    ),
    "lengths": lambda bad: torch.segment_reduce(
        torch.randn(8)[:4], "sum", lengths=torch.full((2,), 2 + bad), unsafe=True
    ),
    "overlap": lambda bad: (history := torch.randn(4, 6))[:, 3 - bad : 6 - bad].copy_(history[:, :3]),
}


@pytest.mark.parametrize("name", SILENT)
def test_an_op_that_carries_on_is_found_once_with_and_without_a_replay(path, name):
    def loop(bad):
        return lambda: [SILENT[name](bad * (step > 1)) for step in range(5)]

    (quick,), (replayed,) = record(path, loop(1)).findings, replay_here(path).findings
    assert (quick.kind, quick.index, quick.count) == (replayed.kind, replayed.index, 3) == ("bad-input", quick.index, 3)
    assert record(path, loop(0)).findings == replay_here(path).findings == []


def test_a_sparse_constructor_is_judged_by_its_dense_indices(path):
    def build(width):
        return lambda: torch.sparse_csr_tensor(torch.arange(3), torch.arange(2) * 3, torch.ones(2), (2, width))

    assert [finding.message for finding in record(path, build(3)).findings] == [
        "sparse column index contains 3, but the tensor has 3 columns"
    ]
    assert record(path, build(4)).findings == []


def test_overlap_needs_only_a_light_trace(path):
    (finding,) = record(path, lambda: SILENT["overlap"](1), light=True).findings
    assert (finding.evidence["written_at"], finding.evidence["read_at"]) == ([0, 0], [0, 2])


def test_a_digest_that_is_not_of_the_very_input_accuses_nobody(path):
    def work():
        ctc((torch.arange(8).view(2, 4) % 4 + 2)[:, :3])
        ctc((torch.arange(12) % 2 * 8 + 1)[::2].view(2, 3))
        labels = torch.arange(1, 7).view(2, 3)
        labels[1] = 1
        ctc(labels)
        labels = torch.arange(1, 7).view(2, 3)
        labels.numpy()[1] = 1
        ctc(labels)

    assert record(path, work).findings == replay_here(path).findings == []


@pytest.mark.parametrize("shadow", [False, True])
def test_an_error_that_the_program_survives_is_a_note(path, shadow):
    def work():
        with contextlib.suppress(IndexError):
            F.embedding(torch.arange(9), torch.randn(5, 2))

    found = record(path, work, shadow=shadow)
    assert found.findings == replay_here(path).findings == []
    assert "the program went on" in found.notes[0]


def test_the_shadow_tells_of_a_bad_input_once_and_runs_no_reference_on_it(path, capsys):
    def work():
        labels = torch.tensor([[1, 2, 3], [4, 5, 1]])  # made
        ctc(labels)
        assert capsys.readouterr().err.count("error[bad-input]: CTC target contains 5") == 1

    found = record(path, work, shadow=True)
    (finding,) = found.findings
    assert (marker(finding), finding.evidence["position"]) == ("culprit", [1, 1])
    assert found.coverage.unchecked["with a bad input"] == 2
    trace = dispatchdbg.load(path)
    assert origin(inputs.from_shadow(trace, trace.info.shadow.findings)[0]) == "made"


def test_a_healthy_loop_is_sifted_without_python_looking_at_each_op(path, monkeypatch):
    def work():
        table, state = torch.randn(5, 2, requires_grad=True), torch.zeros(2, 301)
        for step in range(300):
            F.embedding(torch.randint(0, 5, (3,)), table).sum().backward()
            state[:, step + 1] += state[:, step]

    record(path, work)
    trace, looks = dispatchdbg.load(path), []
    events_in = objects.events_in
    monkeypatch.setattr(objects, "events_in", lambda batch: looks.extend(events := events_in(batch)) or events)
    for module, name in ((recorded, "constraints"), (recorded, "overlap_in")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real: looks.append(real) or real(*args))
    assert inputs.examine(trace) == []
    assert len(looks) < 6
