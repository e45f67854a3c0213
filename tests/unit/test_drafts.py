"""The trace that the watcher writes while the job runs is the one that the journal gives afterwards."""

import contextlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time

import pyarrow as pa
import pytest
import torch

import dispatchdbg
from dispatchdbg.analysis import races
from dispatchdbg.model.digest import POSITION_BITS, RECORD
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.model.options import Options
from dispatchdbg.model.run import State
from dispatchdbg.record import summary
from dispatchdbg.record.session import Session
from dispatchdbg.record.watchdog import watcher
from dispatchdbg.record.watchdog.drafter import Drafter
from dispatchdbg.store import blocks, container, draft, lifecycle, row_draft, schema
from dispatchdbg.store.journal import Record, Table, is_kept
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.tail import Tail
from tests import support
from tests.journals import GPU, Feeder, Step, with_nans
from tests.unit.test_long_runs import wait_until
from tests.unit.test_non_finite import FAULTS, HARMLESS, report_of
from tests.unit.test_races import random_schedule

SMALL_SEGMENTS = 1 << 20


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    return Step(tmp_path_factory.mktemp("step"), 4, masked=True, uploads=True)


@pytest.fixture
def session(path):
    session = Session(Options(), TracePaths.of(path))
    yield session
    session.finish(report=False) if session.active else None
    lifecycle.marker_buffer_path(session.run, 0).unlink(missing_ok=True)


def without_dictionaries(kind):
    if pa.types.is_large_list(kind):
        return pa.large_list(without_dictionaries(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, without_dictionaries(field.type)) for field in kind])
    return schema.TEXT if kind == schema.WORD else kind


def spelled_out(path):
    return dispatchdbg.load(path).table.cast(pa.schema(without_dictionaries(pa.struct(schema.EVENTS))))


def values_of(path):
    batches = pa.ipc.open_file(TracePaths(path).values).read_all().to_pydict()
    found = {}
    for index, _, data in sorted(zip(*batches.values(), strict=True)):
        found[index] = found.get(index, b"") + data
    return found


def converted_at_once(paths):
    """From the journal as it is now."""
    target = TracePaths(paths.trace.with_name("at_once.arrow"))
    lifecycle.write_trace(paths.journal, target, State.ENDED)
    return target.trace


def assert_same(path, expected, found):
    assert spelled_out(path).equals(spelled_out(expected))
    assert values_of(path) == values_of(expected)
    assert pa.ipc.open_file(path).read_all().equals(dispatchdbg.load(path).table)
    assert found.to_json() == summary.conclude(dispatchdbg.load(path)).to_json()


def feed(feeder, steps, each=lambda: None):
    for _ in range(steps):
        feeder.step()
        each()


def wait_for_draft(paths):
    wait_until(lambda: draft.files_in(paths.journal)[0].stat().st_size)


@pytest.mark.parametrize("fault", [False, True])
def test_the_watcher_finishes_a_long_recording(session, step, path, fault):
    feeder = Feeder(session, step, segment_bytes=SMALL_SEGMENTS, state_bytes=9 << 20, most_segments=3)
    feed(feeder, 12)
    wait_for_draft(session.paths)
    feed(feeder, 30, lambda: time.sleep(0.02))
    feeder.step(with_nans) if fault else None
    feeder.close()
    expected = converted_at_once(session.paths)
    found = session.finish(report=True)
    assert [finding.kind for finding in found.findings[:1]] == ["non-finite"] * fault
    assert_same(path, expected, found)
    assert dispatchdbg.load(path).info.segments[0]["segment"] > 0
    assert not session.paths.journal.exists()
    for file in (path, session.paths.values):
        count = len(pa.ipc.open_file(file).read_all())
        assert len(pytest.importorskip("pandas").read_feather(file)) == count
        assert len(pytest.importorskip("polars").read_ipc(file)) == count


def test_a_finding_among_rows_that_keep_coming_keeps_its_segment(session, step):
    feeder = Feeder(session, step)
    feed(feeder, 12)
    wait_for_draft(session.paths)
    feed(feeder, 30, lambda: time.sleep(0.05))
    feeder.step(with_nans)
    folder = feeder.segment.folder
    wait_until(lambda: feed(feeder, 2) or is_kept(folder))
    feeder.close()


@pytest.mark.parametrize("mishap", ["killed", "stopped", "disk full"])
def test_the_recording_finishes_it_if_the_watcher_cannot(session, step, path, monkeypatch, mishap):
    monkeypatch.setattr(watcher, "_SILENCE_S", 3)
    feeder, process = Feeder(session, step), session._watcher._process
    feed(feeder, 12)
    wait_for_draft(session.paths)
    if mishap == "disk full":
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, 1))
    else:
        process.send_signal(signal.SIGKILL if mishap == "killed" else signal.SIGSTOP)
    feed(feeder, 12)
    feeder.close()
    expected = converted_at_once(session.paths)
    assert session.finish(report=True) is None
    assert spelled_out(path).equals(spelled_out(expected))
    assert not session.paths.journal.exists()


BUSY = """
    import sys, torch, dispatchdbg
    x = torch.ones(3)
    for _ in range(9000):
        x = x + 1
    print(dispatchdbg.Recording._current._session._watcher._process.pid, flush=True)
    sys.stdin.read()
    (-x).log().sum().item()
"""


@pytest.mark.parametrize("ending", ["well", "killed", "both killed"])
def test_a_real_program_with_a_draft(tmp_path, path, ending):
    command = [sys.executable, "-m", "dispatchdbg", "run", "-o", path, support.script(tmp_path, BUSY)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=support.ROOT, text=True, **pipes) as process:
        pid = int(process.stdout.readline())
        wait_for_draft(TracePaths(path))
        assert len(dispatchdbg.load(path)) == 9001
        if ending == "both killed":
            os.kill(pid, signal.SIGKILL)
        if ending != "well":
            process.kill()
        printed = process.communicate()[1]
    trace = dispatchdbg.load(path)
    assert trace.table["op"].to_pylist().count("aten.add.Tensor") == 9000
    assert trace.info.state == ("ended" if ending == "well" else "died")
    assert not TracePaths(path).journal.exists()
    assert ending == "both killed" or printed.endswith(f"{summary.report_of(trace, trace.info.run)}\n")
    assert ("error[non-finite]" in printed) == (ending == "well")


class Here:
    """The watcher's drafter in this process, so that a test says when it runs."""

    def __init__(self, session):
        session._watcher.dismiss()
        session._watcher, self._session = None, session
        self.drafter = Drafter(session.paths, Tail(session.paths.journal, session.paths.trace.parent))

    def catch_up(self):
        while self.drafter.advance():
            pass

    def finish(self):
        paths, self._session.active = self._session.paths, False
        self._session.journal.update_metadata(state=State.ENDED)
        expected = converted_at_once(paths)
        with contextlib.ExitStack() as held:
            assert self.drafter.finish(self._session.run, held)
        assert_same(paths.trace, expected, found := self.drafter.conclude())
        self.drafter.abandon()
        return found


@pytest.mark.parametrize("steps_later", [0, 12])
def test_records_and_marks_may_come_long_after_their_event(session, step, path, monkeypatch, steps_later):
    monkeypatch.setattr(row_draft, "_PATIENCE", 100)
    here, feeder = Here(session), Feeder(session, step, segment_bytes=SMALL_SEGMENTS)
    feeder.step()
    first, slow = feeder.segment, feeder.events
    plan = first.define(Table.PLAN, {"kind": "launch", "op": "triton.slow", "device": GPU, "inputs": []})
    first.write(Record.BEGIN, (slow, plan, 0, -1, -1, 0, 0, 0, 1))
    feeder.steps += 1
    feed(feeder, 30, here.catch_up)
    assert here.drafter.trace.event(slow).status == "running" and feeder.segment is not first
    tensor = ["0", "write", "int16", 2, GPU, [], [], 0, ""]
    first.write(Record.END, (slow, first.define(Table.OUTPUTS, {"status": "raised", "outputs": [tensor]}), 10**6, 8, 2))
    first.amend(slow, error="late")
    first.write(Record.BEGIN, (slow + 1, plan, 0, -1, -1, 0, 0, 0, 0))
    with (first.folder / "digests").open("ab") as digests:
        digests.write(RECORD.pack(slow << POSITION_BITS, 7, 0, 0, *[1.0] * 6))
    feeder._marks[slow] = slow + 1
    feed(feeder, steps_later, here.catch_up)
    feeder.close()
    assert "the program went on: late" in here.finish().notes[0]
    event = dispatchdbg.load(path).event(slow)
    assert (event.status, event.progress, event.outputs[0].digest.hash) == ("raised", "finished", 7)


def test_dropped_segments_leave_room_for_later_ones(session, step, path, monkeypatch):
    monkeypatch.setattr(blocks, "_SMALL", 0)
    here = Here(session)
    feeder = Feeder(session, step, segment_bytes=SMALL_SEGMENTS, state_bytes=5 << 20, most_segments=3)
    feed(feeder, 120, here.catch_up)
    feeder.close()
    assert all(one.count < 5 * len(here.drafter.trace.keys) for one in here.drafter.trace.bookmarks.values())
    session.journal.update_metadata(notes=["longer than the room that was left for the header " * 10_000])
    here.finish()
    assert dispatchdbg.load(path).info.segments[0]["segment"] > 12
    assert session.paths.values.stat().st_size < 1.6 * path.with_name("at_once.values.arrow").stat().st_size

    whole, table, held = path.read_bytes(), dispatchdbg.load(path).table, set()
    for size in range(len(whole) - 1, 600_000, -len(whole) // 20):
        (cut := path.with_name(f"{size}.arrow")).write_bytes(whole[:size])
        part = dispatchdbg.load(cut).table
        assert part.equals(table[: len(part)])
        held.add(len(part))
    assert len(held) > 2 and len(table) in held


@pytest.mark.parametrize("extents", [[[9000, 99_000], [9000, 99_000]], [[9, "10"]], 3])
def test_extents_are_checked(path, monkeypatch, extents):
    real = container.header_metadata
    monkeypatch.setattr(container, "header_metadata", lambda content, info: real(content, info, extents))
    container.write_file(path, "events", schema.EVENTS, {"run": "0"}, [], None)
    with pytest.raises(dispatchdbg.TraceError, match="is corrupt: its extents"):
        dispatchdbg.load(path)


@pytest.fixture
def read_ahead(path, monkeypatch):
    """Recordings are drafted and analysed a few rows at a time, as a watcher does it with thousands."""

    def finish(self, *, report):
        drafter = Drafter(TracePaths(path), Tail(TracePaths(path).journal, path.parent))
        while drafter.advance():
            pass
        with contextlib.ExitStack() as held:
            assert drafter.finish(self._run, held)
        found = json.loads(json.dumps(drafter.conclude().to_json()))
        drafter.abandon()
        return Conclusions.from_json(found)

    monkeypatch.setattr(watcher.Watcher, "finish", finish)
    for name, rows in {"FIRST_BATCH_ROWS": 2, "BATCH_ROWS": 16, "_MARGIN": 1}.items():
        monkeypatch.setattr(row_draft, name, rows)


@pytest.mark.parametrize("case", [(fault.values[0], True) for fault in FAULTS[::3]] + [(one,) for one in HARMLESS[::3]])
def test_nans_are_judged_alike_when_read_ahead(path, read_ahead, case):
    report, trace = report_of(path, *case), dispatchdbg.load(path)
    assert str(report) == str(summary.report_of(trace, trace.info.run))
    assert len(report.findings) == len(case) - 1


def test_a_bad_input_that_was_written_many_batches_earlier(path, read_ahead):
    with dispatchdbg.trace(path) as recording:
        bad, good, outside = torch.full((2, 3), 5), torch.full((2, 3), 1), torch.tensor([[1] * 3] * 2)
        for number in range(30):
            scores = torch.randn(9, 2, 5)[:8]  # a stray read stays inside the storage
            torch.nn.functional.ctc_loss(scores, bad if number % 12 == 11 else good, [8, 8], [3, 3])
            torch.nn.functional.ctc_loss(scores, outside, [8, 8], [3, 3])
    assert [(finding.kind, finding.count) for finding in recording.report.findings] == [("bad-input", 2)]


def test_races_are_judged_alike_when_read_ahead(path):
    for seed in range(40):
        schedule, oracle = random_schedule(random.Random(seed))
        schedule.write(path)
        batches = dispatchdbg.load(path).table.to_batches(3)
        container.write_file(path, "events", schema.EVENTS, dispatchdbg.load(path).info.to_json(), batches, None)
        trace = dispatchdbg.load(path)
        for count in range(len(batches) + 1):
            trace.keys = range(count)
            while not races.read_ahead(trace):
                pass
        conflicts = races.Walk.over(trace).detector.conflicts if races.concurrent_devices(trace) else []
        assert [(one.earlier.index, one.later.index) for one in conflicts] == oracle.races, seed
