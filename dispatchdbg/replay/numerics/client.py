"""The parent's side of the `replay` request: one worker for all segments, or several side by side.

Each segment replays on its own, but a finding's symptoms may lie in later ones. So only the results of segments with
no finding are joined. The worker that makes the first finding goes on from there to the end, as a single worker would.
"""

import re
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from dispatchdbg.analysis import footprint
from dispatchdbg.analysis.scope import Scope, Span
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import COMPILED_REGION, GRAPH_REPLAY
from dispatchdbg.model.findings import Conclusions, Finding
from dispatchdbg.replay.ipc.client import Worker, WorkerDied
from dispatchdbg.replay.ipc.messages import Message, Replayed
from dispatchdbg.replay.ipc.pool import Need, Pool
from dispatchdbg.store.reader import Trace

_ACROSS_SEGMENTS = (COMPILED_REGION, GRAPH_REPLAY)
_PROCESS = 1 << 29  # bytes that a worker takes on the host, and on each GPU, before it has any tensor
_MOST_FOR_A_CHECK = 4 << 30
_COPIES_IN_A_CHECK = 32  # of an op's largest tensor, counting each one in float64 as two


class News(NamedTuple):
    done: int  # ops
    findings: list[Finding]
    reached: int  # the index before which there can be no other finding


Listener = Callable[[News], None]


def need_of(trace: Trace, device: str | None) -> Need:
    """`device` is the one that the user chose. It takes the accelerator's work, or the CPU's if there was none."""
    sizes, taken = footprint.in_replay(trace), Counter[str]()
    for name, (peak, _) in sizes.items():
        taken[device if device and (name != "cpu" or len(sizes) == 1) else name] += 2 * peak
    largest = max((largest for _, largest in sizes.values()), default=0)
    fixed, host, gpus = (
        _PROCESS + min(_COPIES_IN_A_CHECK * largest, _MOST_FOR_A_CHECK),
        taken.pop("cpu", 0),
        Counter[int](),
    )
    for name, count in taken.items():
        gpus[int(index) if (index := name.partition(":")[2]).isdecimal() else 0] += fixed + count
    return Need(fixed + host, dict(gpus))


def replay(trace: Trace, worker: Worker, pool: Pool, scope: Scope, spans: list[Span], listen: Listener) -> Replayed:
    """If several traces share the pool, `worker` has its seat already."""
    count = min(len(spans), pool.share)
    # A compiled backward, or a CUDA graph's replay, needs what an earlier segment left, and each worker would compile.
    if count > 1 and not any(_has(trace, op) for op in _ACROSS_SEGMENTS):
        parts = _Parts(pool, scope, [[span] for span in spans], pool.share // count, listen)
        need = need_of(trace, worker.config.device)
        pool.on_interrupt(worker.interrupt)
        with pool.seat(need) if pool.sharers == 1 else nullcontext():
            pool.run([partial(parts.work, worker), *[partial(parts.help, worker, need)] * (count - 1)])
    else:
        (parts := _Parts(pool, scope, [spans], pool.share, listen)).work(worker)
    result = parts.joined()
    result.interrupted |= pool.interrupted
    if worker.alive and not result.interrupted:
        worker.tell("release")
    return result


def _has(trace: Trace, op: str) -> bool:
    return next(matching(trace, op=op), None) is not None


class _Parts:
    """Hands out the parts of a replay in their order, and owns their results."""

    def __init__(self, pool: Pool, scope: Scope, parts: list[list[Span]], threads: int, listen: Listener) -> None:
        self._threads = threads
        self._pool, self._scope, self._parts, self._listen = pool, scope, parts, listen
        self._lock = threading.Lock()
        self._results: list[Replayed] = []
        self._workers: dict[int, Worker] = {}  # of the parts that are under way
        self._last = len(parts) - 1  # the results of later parts are not wanted

    def _are_left(self) -> bool:
        return len(self._results) <= self._last

    def help(self, like: Worker, need: Need) -> None:
        with self._pool.seat(need, self._are_left) as is_seated, like.another() as worker:
            if is_seated:
                self._pool.on_interrupt(worker.interrupt)
                self.work(worker)

    def work(self, worker: Worker) -> None:
        while True:
            with self._lock:
                if not self._are_left():
                    break
                number, self._workers[len(self._results)] = len(self._results), worker
                self._results.append(result := Replayed())
            self._run(worker, number, self._parts[number])
            if not self._results[number].finished or self._results[number].conclusions.findings:
                self._end_at(number)
                if result.finished and self._last == number and (rest := self._parts[number + 1 :]):
                    self._run(worker, number, [span for part in rest for span in part], resume=True)
            with self._lock:
                del self._workers[number]
        self._pool.wake()

    def _end_at(self, number: int) -> None:
        with self._lock:
            self._last = min(self._last, number)
            for later, worker in self._workers.items():
                if later > number:
                    worker.cancel()

    def _run(self, worker: Worker, number: int, spans: list[Span], *, resume: bool = False) -> None:
        result = self._results[number]
        self._ask(worker, result, spans, range(0), resume)
        if result.finished or result.interrupted or result.unjudged is None or number > self._last:
            return
        # Small ops run back to back, so it is not known which one did this, nor what those before it would have shown.
        first, how = result.unjudged, result.device_error or result.failure
        vars(result).update(vars(Replayed()))
        spans = [span for part in self._parts[number:] for span in part] if resume else spans
        self._ask(worker, result, spans, range(first, 2**62), resume=False)
        if result.finished:
            reason = f"a first replay ended soon after op {first} ({how}), though a second one did not"
            result.conclusions.inconclusive_reasons.append(reason)

    def _ask(self, worker: Worker, result: Replayed, spans: list[Span], one_by_one: range, resume: bool) -> None:
        def update(message: Message) -> None:
            if gpus := message.pop("gpus", None):
                self._pool.report(gpus[0], dict(gpus[1]))
            if "conclusions" in message:
                result.conclusions = Conclusions.from_json(message.pop("conclusions"))
            if counts := message.pop("counts", None):
                vars(result.conclusions.coverage).update(counts, unchecked=Counter(counts["unchecked"]))
            vars(result).update(message)
            self._tell()

        request = {"spans": spans, "scope": asdict(self._scope), "threads": self._threads, "resume": resume}
        result.finished = False
        try:
            worker.ask("replay", request | {"one_by_one": [one_by_one.start, one_by_one.stop]}, update)
        except KeyboardInterrupt:
            result.interrupted = True
        except WorkerDied as death:
            result.failure = result.failure or str(death)
        if not result.finished:
            worker.stop()
        result.output = worker.output()

    def _tell(self) -> None:
        with self._lock:
            results = self._results[: self._last + 1]
            front = next((one for one in results if one.conclusions.findings or not one.finished), results[-1])
            reached = 2**62 if front.finished and not self._are_left() else front.at or 0
            done = sum(one.conclusions.coverage.total for one in results)
            self._listen(News(done, front.conclusions.findings, reached))

    def joined(self) -> Replayed:
        if not self._results:
            return Replayed(interrupted=True)
        *earlier, last = self._results[: self._last + 1]
        whole, topics = Conclusions(findings=last.conclusions.findings), set[str]()
        for part in (*earlier, last):
            found = part.conclusions
            whole.notes += [note for note in found.notes if _topic(note) not in topics]
            topics |= set(map(_topic, found.notes))
            whole.inconclusive_reasons += found.inconclusive_reasons
            whole.coverage.include(found.coverage)
        for part in reversed(earlier):
            last.divergences, last.outcomes = part.divergences | last.divergences, part.outcomes | last.outcomes
            last.cpu_fallback = last.cpu_fallback or part.cpu_fallback
        last.conclusions = whole if earlier else last.conclusions
        return last


def _topic(note: str) -> str:
    """One worker makes one note about an op, and one of each other kind."""
    return found[0] if (found := re.match(r"\S+\.\S+ |(\S+ ){3}", note)) else note
