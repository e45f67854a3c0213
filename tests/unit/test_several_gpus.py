"""Made-up traces of two GPUs in one process. tests/gpu/test_two_gpus.py records real ones."""

import random

import pytest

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


@pytest.mark.parametrize(("used", "where"), [([SECOND], "on cuda:1, after"), (BOTH, "on one of 2 GPUs")])
def test_an_unseen_launch_may_be_on_any_gpu_that_had_work(path, used, where):
    schedule = Schedule(BOTH, device_errors=dict.fromkeys(BOTH, ERROR))
    last = [schedule.op(0, make=schedule.tensor(device=gpu), device=gpu, progress="finished") for gpu in used]
    (finding,) = schedule.report(path).findings
    assert where in finding.message and places(finding) == [("after", index) for index in last]
