"""Made-up traces of two GPUs in one process. tests/gpu/test_two_gpus.py records real ones."""

import random

import numpy as np
import pytest
import torch

import dispatchdbg
from dispatchdbg.analysis import concurrency, progress
from dispatchdbg.devices.base import Backend
from dispatchdbg.model.events import Kind, Role, Status
from dispatchdbg.record.core import NOWHERE, Position, peer_devices
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.store.markers import MARKER_BUFFER_BYTES
from tests.schedules import GPU, SECOND, Schedule

BOTH, ERROR = (GPU, SECOND), "device-side assert triggered"
STREAMS = [(GPU, 0), (GPU, 16), (SECOND, 0), (SECOND, 32)]


def places(finding):
    return [(place.role, place.index) for place in finding.related]


def test_the_default_streams_of_two_gpus_are_two_streams(path):
    schedule = Schedule(BOTH)
    staging = schedule.tensor(device="cpu")
    download = schedule.copy(0, schedule.tensor(), staging)
    upload = schedule.copy(0, staging, schedule.tensor(device=SECOND), device=SECOND)
    (finding,) = schedule.report(path).findings
    assert (finding.kind, finding.index, places(finding)) == ("race", upload, [("conflict", download)])
    assert "default stream of cuda:1" in finding.message and "current_stream(1).wait_stream" in finding.help[0]


def random_schedule(seed):
    """Ops and copies between GPUs, and the first that races, found by following every edge."""
    draw, schedule = random.Random(seed), Schedule(BOTH)
    tensors = {gpu: [schedule.tensor(device=gpu) for _ in range(3)] for gpu in BOTH}
    over = {stream: set() for stream in STREAMS}
    touches, first = [], None
    for _ in range(6):
        own, other = draw.sample(STREAMS, 2)
        if own[0] == other[0] or draw.random() < 0.3:
            other = own
        read, written = draw.choice(tensors[other[0]]), draw.choice(tensors[own[0]])
        if own == other:
            index = schedule.op(own[1], read, written, device=own[0])
        else:
            index = schedule.copy_across(read, other[1], written, own[1])
        known = over[own] | over[other]
        new = [(index, read["storage"], False), (index, written["storage"], True)]
        races = any(a not in known and s == t and (w or x) for a, s, w in touches for _, t, x in new)
        first = index if races and first is None else first
        touches += new
        over[own] = over[other] = known | {index}
    return schedule, first


def test_a_copy_orders_the_two_current_streams_and_no_others(path):
    racy = 0
    for seed in range(60):
        schedule, first = random_schedule(seed)
        found = [finding.evidence["then"] for finding in schedule.report(path).findings]
        assert min(found, default=None) == first, seed
        racy += first is not None
    assert 10 < racy < 55


@pytest.mark.parametrize("dead", [[GPU], [SECOND], BOTH])
def test_one_fault_is_one_finding_on_whichever_gpu_it_surfaced(path, dead):
    schedule = Schedule(BOTH, device_errors=dict.fromkeys(dead, ERROR))
    made = schedule.tensor(device=SECOND)
    culprit = schedule.op(0, make=made, device=SECOND, progress="started")
    schedule.copy_across(made, 0, schedule.tensor(), 0, waits_for=[SECOND], progress="queued")
    assert [(one.kind, one.index) for one in schedule.report(path).findings] == [("device-fault", culprit)]


def test_ops_that_ran_on_both_are_only_candidates(path):
    schedule = Schedule(BOTH, device_errors=dict.fromkeys(BOTH, ERROR))
    running = [schedule.op(0, make=schedule.tensor(device=gpu), device=gpu, progress="started") for gpu in BOTH]
    (finding,) = schedule.report(path).findings
    assert (finding.index, places(finding)) == (None, [("candidate", index) for index in running])
    assert finding.related[1].message.endswith("of cuda:1")


def test_an_op_is_only_a_candidate_if_another_gpu_stopped_between_ops(path):
    schedule = Schedule(BOTH, device_errors={SECOND: ERROR})
    states = [(SECOND, "finished"), (GPU, "started"), (SECOND, "queued")]
    last, running, following = (schedule.op(0, device=gpu, progress=state) for gpu, state in states)
    (finding,) = schedule.report(path).findings
    assert (finding.index, places(finding)) == (None, [("candidate", running), ("after", last), ("before", following)])
    assert finding.message.startswith("aten.work, or a launch outside the dispatcher on cuda:1")


@pytest.mark.parametrize("ending", ["fault", "hang"])
def test_an_unseen_launch_is_placed_on_the_gpu_that_the_other_waits_for(path, ending):
    facts = {"device_errors": {GPU: ERROR}} if ending == "fault" else {"hang": {"index": 2, "seconds": 1}}
    schedule = Schedule(BOTH, **facts)
    made, target = schedule.tensor(device=SECOND), schedule.tensor()
    last = schedule.op(0, make=made, device=SECOND, progress="finished")
    schedule.op(0, make=target, progress="finished")
    copy = schedule.copy_across(made, 0, target, 0, waits_for=[SECOND], progress="queued")
    (finding,) = schedule.report(path).findings
    assert (finding.op, places(finding)) == (None, [("after", last), ("before", copy)])
    assert "on cuda:1, after job.py:1" in finding.message
    doing = progress.streams(dispatchdbg.load(path))
    assert doing["cuda:0 stream 0x0"].startswith("waiting for cuda:1") and "no op" in doing["cuda:1 stream 0x0"]


@pytest.mark.parametrize(("used", "where"), [([SECOND], "on cuda:1, after"), (BOTH, "on one of 2 GPUs")])
def test_an_unseen_launch_may_be_on_any_gpu_that_had_work(path, used, where):
    schedule = Schedule(BOTH, device_errors=dict.fromkeys(BOTH, ERROR))
    last = [schedule.op(0, make=schedule.tensor(device=gpu), device=gpu, progress="finished") for gpu in used]
    (finding,) = schedule.report(path).findings
    assert where in finding.message and places(finding) == [("after", index) for index in last]


@pytest.mark.parametrize(("stream", "contended"), [(16, False), (0, True)])
def test_the_source_of_a_copy_is_read_on_its_own_gpus_stream(path, stream, contended):
    schedule = Schedule(BOTH)
    source = schedule.tensor()
    schedule.op(16, make=source)
    schedule.copy_across(source, stream, schedule.tensor(device=SECOND), 0)
    assert (source["storage"] in concurrency.contended_storages(dispatchdbg.load(schedule.write(path)))) == contended


@pytest.mark.parametrize(
    ("kind", "own", "other", "expected"),
    [
        (Kind.OP, 0, 1, ("queued", [GPU])),
        (Kind.OP, 1, 0, ("queued", [SECOND])),
        (Kind.OP, 1, 1, ("started", None)),
        (Kind.OP, 2, 1, ("finished", None)),
        (Kind.LAUNCH, 2, 0, ("queued", [SECOND])),
        (Kind.LAUNCH, 2, 1, ("started", None)),
        (Kind.LAUNCH, 2, 2, ("finished", None)),
    ],
)
def test_work_on_both_is_as_far_as_the_slower(path, kind, own, other, expected):
    """`own` and `other` count the marks that each has written."""
    with dispatchdbg.trace(path):
        recorder = FrontEnd.current.recorder
        writer, columns = recorder._segments.writer, {"kind": kind, "op": "work", "role": Role.OPAQUE, "device": GPU}
        index = writer.begin(columns, Position(NOWHERE, 0, -1, 0), 0, [], [], marked=True)
        writer.segment.amend(index, other_streams={SECOND: 0})
        writer.end(index, Status.RETURNED)
        for number, count in enumerate((own, other)):
            marker_buffer = np.zeros(MARKER_BUFFER_BYTES, np.uint8)
            marker_buffer.view("<u4")[2 * index :][:count] = index + 1
            recorder.session.journal.update_metadata(devices={BOTH[number]: {"marks": True}})
            recorder.session.journal.save_marker_buffer(number, marker_buffer.data)
    event = dispatchdbg.load(path).event(index)
    assert (event.progress, event.details.get("waits_for")) == expected


class Gpu(Backend):
    def __init__(self, polls, error=None):
        super().__init__(torch.device(GPU))
        self.polls, self.death = polls, error

    def is_busy(self):
        self.polls -= 1
        return self.polls > 0

    def fault(self, stream):
        return self.death


def test_the_end_of_a_recording_waits_for_a_busy_gpu_unless_another_has_died(monkeypatch):
    monkeypatch.setattr(peer_devices, "PATIENCE_S", 0.001)
    slow, stuck = Gpu(20), Gpu(float("inf"))
    assert (peer_devices.PeerDevices([slow, Gpu(0)]).stuck(), slow.polls) == ([], 0)
    assert peer_devices.PeerDevices([stuck, Gpu(0, ERROR)]).stuck() == [stuck]
