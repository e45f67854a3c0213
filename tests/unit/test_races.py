import itertools
import random

import pytest

import dispatchdbg
from dispatchdbg.analysis.races import Walk, concurrent_devices, detector
from dispatchdbg.model.events import START
from tests.schedules import Schedule, view

MAIN, SIDE, THIRD, HOST = 0, 0x10, 0x20, None


def pairs(report):
    return [(finding.evidence["first"], finding.evidence["then"]) for finding in report.findings]


class Oracle:
    """Every node holds the set of all that precede it, and every access the set of its elements."""

    def __init__(self):
        self.over = {timeline: set() for timeline in (MAIN, SIDE, THIRD, HOST)}
        self.events, self.accesses, self.races = {}, [], []

    def wait(self, waiter, done):
        self.over[waiter] |= done

    def access(self, index, timeline, tensor, writes):
        positions = itertools.product(*map(range, tensor["shape"]))
        elements = {
            (tensor["storage"], tensor["offset"] + sum(map(int.__mul__, at, tensor["stride"]))) for at in positions
        }
        before = self.over[timeline] | self.over[HOST]
        rivals = [
            (other, on)
            for other, on, touched, wrote in self.accesses
            if other not in before and on != timeline and (writes or wrote) and touched & elements
        ]
        if rivals:
            other, on = max(rivals)
            self.races.append((other, index))
            self.wait(timeline, self.over[on])  # one missing wait is one fault
        self.accesses.append((index, timeline, elements, writes))
        self.over[timeline].add(index)


def random_schedule(chance):
    schedule, oracle = Schedule(), Oracle()
    on_gpu, pinned = [schedule.tensor() for _ in range(2)], schedule.tensor(device="cpu")

    def part(tensor):
        layouts = [((4, 4), (4, 1), 0), ((2, 4), (4, 1), 4 * chance.randrange(3)), ((4,), (4,), chance.randrange(4))]
        return view(tensor, *chance.choice([*layouts, ((8,), (2,), chance.randrange(2))]))

    waits = chance.choice([2, 10, 40])
    for _ in range(chance.randrange(5, 40)):
        stream, event, writes = chance.choice([MAIN, SIDE, THIRD]), chance.randrange(3), chance.random() < 0.4
        match chance.choices(["op", "copy", "host", "order"], [4, 2, 2, waits])[0], chance.randrange(9):
            case "op" | "host" as kind, _:
                stream, tensor = (HOST, part(pinned)) if kind == "host" else (stream, part(chance.choice(on_gpu)))
                oracle.access(schedule.op(stream, **{"write" if writes else "read": tensor}), stream, tensor, writes)
            case "copy", _:
                ends = [view(tensor, (4,), (1,), chance.randrange(13)) for tensor in (pinned, chance.choice(on_gpu))]
                source, target = ends if writes else ends[::-1]
                index = schedule.copy(stream, source, target)
                oracle.access(index, stream, target, True)
                oracle.access(index, stream, source, False)
            case _, 0 | 1 | 2:
                schedule.sync("event.record", stream, event=event)
                oracle.events[event] = set(oracle.over[stream])
            case _, 3 | 4:
                schedule.sync("event.wait", stream, event=event)
                oracle.wait(stream, oracle.events.get(event, set()))
            case _, 5:
                schedule.sync(chance.choice(["event.synchronize", "event.query"]), event=event)
                oracle.wait(HOST, oracle.events.get(event, set()))
            case _, 6:
                schedule.sync(chance.choice(["stream.synchronize", "stream.query"]), stream)
                oracle.wait(HOST, oracle.over[stream])
            case _, 7:
                schedule.sync("device.synchronize")
                oracle.wait(HOST, set().union(*oracle.over.values()))
            case _:
                schedule.tool_wait()
    return schedule, oracle


def test_it_agrees_with_brute_force_on_random_schedules(path):
    racy = 0
    for seed in range(200):
        schedule, oracle = random_schedule(random.Random(seed))
        trace = dispatchdbg.load(schedule.write(path))
        found = Walk.over(trace).detector if concurrent_devices(trace) else detector.Detector()
        assert [(one.earlier.index, one.later.index) for one in found.conflicts] == oracle.races, seed
        racy += bool(oracle.races)
    assert 50 < racy < 190


def freed_while_in_use(protect=None, born=True, then=lambda schedule: None, **columns):
    schedule = Schedule()
    old = schedule.tensor()
    schedule.op(MAIN, **{"make" if born else "write": old})
    schedule.wait_stream(SIDE, MAIN)
    use = schedule.op(SIDE, read=old, **columns)
    then(schedule)
    if protect is not None:
        schedule.record_stream(old, protect)
    return schedule, use, schedule.op(MAIN, make=schedule.tensor((2, 4), address=old["address"] + 16))


@pytest.mark.parametrize("protect", [None, MAIN, THIRD])
def test_reused_memory_needs_record_stream_on_the_right_stream(path, protect):
    schedule, use, reuse = freed_while_in_use(protect)
    (finding,) = schedule.report(path).findings
    assert (finding.index, finding.related[0].index) == (use, reuse)
    assert "record_stream" in finding.help[0]
    assert not freed_while_in_use(SIDE)[0].report(path).findings


def test_reuse_is_only_a_note_if_record_stream_may_precede_the_trace(path):
    report = freed_while_in_use(born=False)[0].report(path)
    assert not report.findings
    assert "record_stream may have been called" in report.notes[0]


def test_the_engine_protects_its_gradients_and_a_hook_does_not(path):
    for forward in (None, 0):  # it sums gradients on a stream that need not be the forward op's
        for by_engine in (True, False):
            schedule = freed_while_in_use(phase="backward", forward=forward)[0]
            if by_engine:
                schedule.sync("event.wait", SIDE)
            assert len(schedule.report(path).findings) == (not by_engine)


def test_a_tensor_that_is_fetched_back_for_backward_needs_record_stream(path):
    schedule = Schedule()
    forward, fetched = schedule.op(MAIN, make=schedule.tensor()), schedule.tensor()
    schedule.op(SIDE, make=fetched, phase="backward", forward=forward)
    schedule.wait_stream(MAIN, SIDE)
    use = schedule.op(MAIN, read=fetched, phase="backward", forward=forward)
    reuse = schedule.op(SIDE, make=schedule.tensor(address=fetched["address"]), phase="backward", forward=forward)
    assert pairs(schedule.report(path)) == [(use, reuse)]


def test_record_stream_also_covers_the_streams_that_it_waited_for(path):
    assert not freed_while_in_use(THIRD, then=lambda one: one.wait_stream(THIRD, SIDE))[0].report(path).findings


def test_waits_and_record_stream_may_be_in_dropped_segments(path):
    schedule = Schedule()
    read = two_streams(schedule)
    for number, races in ((1, 1), (2, 0)):
        schedule.info.segments = [
            {"segment": 0, "first": 0, "last": 0},
            {"segment": number, "first": read, "last": read},
        ]
        assert len(schedule.report(path).findings) == races


def test_record_stream_may_be_in_a_step_that_was_not_recorded(path):
    schedule = Schedule()
    old = schedule.tensor()
    schedule.op(MAIN, make=old)
    schedule.tool_wait(START)
    schedule.op(SIDE, read=old)
    schedule.op(MAIN, make=schedule.tensor(address=old["address"]))
    report = schedule.report(path)
    assert not report.findings
    assert "record_stream may have been called" in report.notes[0]


def test_an_out_argument_that_the_op_resizes_is_written(path):
    schedule = Schedule()
    result = schedule.tensor()
    write = schedule.op(SIDE, write=schedule.tensor((0,)))
    schedule.rows[write]["outputs"] = [{**result, "name": "self", "access": "write"}]
    read = schedule.op(MAIN, read=result)
    assert pairs(schedule.report(path)) == [(write, read)]


def test_a_light_trace_knows_that_a_kernel_writes_a_fresh_tensor(path):
    for role, races in (("allocate", 1), ("compute", 0)):
        schedule = Schedule(options={"light": True})
        result = schedule.tensor()
        schedule.op(MAIN, make=result, role=role)
        schedule.wait_stream(SIDE, MAIN)
        schedule.launch(SIDE, result)
        schedule.op(MAIN, read=result)
        assert len(schedule.report(path).findings) == races


def test_opaque_work_may_reach_pinned_memory_from_its_stream(path):
    for stream, races in ((MAIN, 0), (SIDE, 1)):
        schedule = Schedule()
        pinned = schedule.tensor(device="cpu")
        schedule.copy(MAIN, schedule.tensor(), pinned)
        schedule.op(stream, read=pinned, op="demo.gather_blocks.default", role="opaque")
        report = schedule.report(path)
        assert (len(report.findings), any("same stream" in note for note in report.notes)) == (races, not races)


def test_a_numpy_write_is_found_though_the_array_is_older_than_the_trace(path):
    schedule = Schedule()
    pinned = schedule.tensor(device="cpu")
    upload = schedule.copy(MAIN, pinned, schedule.tensor())
    write = schedule.changed(pinned)
    assert pairs(schedule.report(path)) == [(upload, write)]


def test_old_shapes_of_a_buffer_do_not_crowd_out_the_latest(path):
    schedule = Schedule()
    buffer = schedule.tensor((2000,))
    for length in range(1100, 1700):
        schedule.op(MAIN, read=view(buffer, (length,), (1,), 0))
    schedule.wait_stream(SIDE, MAIN)
    read = schedule.op(MAIN, read=view(buffer, (1800,), (1,), 0))
    write = schedule.op(SIDE, write=buffer)
    report = schedule.report(path)
    assert pairs(report) == [(read, write)]
    assert not any("missed" in note for note in report.notes)


def test_fresh_memory_needs_a_wait_for_its_last_owner(path):
    schedule = Schedule()
    old = schedule.tensor()
    last = schedule.op(MAIN, make=old)
    new = schedule.tensor(address=old["address"])
    schedule.op(MAIN, make=new, role="allocate")
    first = schedule.op(SIDE, write=new)
    report = schedule.report(path)
    assert pairs(report) == [(last, first)]
    assert "wait_stream" in report.findings[0].help[0]


def test_host_memory_is_reused_safely_but_an_alias_races(path):
    schedule = Schedule()
    pinned, target = schedule.tensor(device="cpu"), schedule.tensor()
    upload = schedule.copy(MAIN, pinned, target)
    write = schedule.op(HOST, write=schedule.tensor(device="cpu", address=pinned["address"]))
    assert not schedule.report(path).findings
    schedule.copy(MAIN, pinned, target)  # so the first was still alive
    assert pairs(schedule.report(path)) == [(upload, write)]


@pytest.mark.parametrize(("stride", "pinned", "races"), [((4, 1), True, 1), ((4, 1), False, 0), ((8, 2), True, 0)])
def test_a_copy_through_pageable_memory_is_over_on_the_host(path, stride, pinned, races):
    for upload in (True, False):
        schedule = Schedule()
        host, device = view(schedule.tensor((8, 8), "cpu"), (4, 4), stride, 0), schedule.tensor()
        schedule.copy(MAIN, *((host, device) if upload else (device, host)), pinned=pinned)
        schedule.op(HOST, write=host)
        assert len(schedule.report(path).findings) == races


def two_streams(schedule, between=lambda: None, **columns):
    tensor = schedule.tensor()
    schedule.op(SIDE, write=view(tensor, (2, 4), (4, 1), 0), line=1)
    between()
    return schedule.op(MAIN, read=tensor, line=2, **columns)


def test_a_loop_is_one_finding_with_both_lines_and_streams(path):
    schedule = Schedule()
    for _ in range(3):
        two_streams(schedule)
    (finding,) = schedule.report(path).findings
    assert (finding.line, finding.related[0].line, finding.count) == (2, 1, 3)
    assert finding.evidence["streams"] == [SIDE, MAIN]


def test_a_wait_made_in_cpp_or_inside_the_op_orders_it(path):
    schedule = Schedule()
    two_streams(schedule, lambda: schedule.sync("event.wait", MAIN))
    schedule.sync("stream.synchronize", SIDE, within=two_streams(schedule))
    assert not schedule.report(path).findings


def test_what_cannot_be_established_is_a_note(path):
    by_values, by_poll, unheard = Schedule(), Schedule(unseen_waits=["cupy"]), Schedule()
    two_streams(by_values, op="aten.masked_select.default")
    two_streams(by_poll)
    two_streams(unheard)
    unheard.info.devices["cuda:0"]["waits"] = False
    for schedule, words in ((by_values, "only other elements"), (by_poll, "through cupy"), (unheard, "not looked for")):
        report = schedule.report(path)
        assert not report.findings
        assert words in report.notes[0]


def test_a_blocking_stream_is_ordered_with_the_default_one(path):
    schedule = Schedule()
    schedule.info.devices["cuda:0"]["blocking_streams"] = [SIDE]
    two_streams(schedule)
    assert not schedule.report(path).findings


def test_thousands_of_disjoint_slices_cost_a_few_comparisons_each(path, monkeypatch):
    compared = []
    judge = detector.Detector._judge
    monkeypatch.setattr(detector.Detector, "_judge", lambda *args: compared.append(1) or judge(*args))
    schedule = Schedule()
    buffer = schedule.tensor((2000, 4))
    for row in range(2000):
        schedule.op((MAIN, SIDE)[row % 2], write=view(buffer, (4,), (1,), 4 * row))
    read = schedule.op(MAIN, read=view(buffer, (4,), (1,), 4))
    assert pairs(schedule.report(path)) == [(1, read)]
    assert len(compared) < 3 * 2000
