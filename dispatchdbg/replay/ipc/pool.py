"""Sharing the free cores and memory among the workers of one bisect, which threads of the parent drive."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

from dispatchdbg.model import machine
from dispatchdbg.replay.ipc.peers import Peers

_T = TypeVar("_T")


class Need(NamedTuple):
    """The bytes that one worker may take."""

    host: int
    gpus: dict[int, int]  # on each GPU, by the index that it would like


class Pool:
    """It owns the count of seats. A worker replays only while it has one, and the first never has to wait."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._seated: list[Need] = []
        self._gpu_count: int | None = None  # unknown until a worker has started
        self._gpu_room: dict[int, int] = {}
        self._on_interrupt: list[Callable[[], None]] = []
        self.interrupted = False
        self.sharers = 1  # how many traces are bisected at once

    def __enter__(self) -> Self:
        self._peers = Peers()
        return self

    def __exit__(self, *_: object) -> None:
        self._peers.close()

    @cached_property
    def cores(self) -> int:
        if (limit := machine.core_limit()) == 1:
            return 1
        usable = machine.idle_cores() + 1  # a worker may be starting already
        return max(round(min(usable, limit // self._peers.count())), 1)

    @property
    def share(self) -> int:
        """The cores for one trace."""
        return max(self.cores // self.sharers, 1)

    @cached_property
    def _room(self) -> int:
        return machine.free_memory() // self._peers.count()

    def report(self, gpu_count: int, free: dict[int, int]) -> None:
        """What a worker saw before it replayed anything."""
        with self._changed:
            self._gpu_count, self._gpu_room = gpu_count, free | self._gpu_room
            self._changed.notify_all()

    def _fits(self, need: Need) -> bool:
        if not self._seated:
            return True
        needs = [*self._seated, need]
        if len(needs) > self.cores or (self._gpu_count is None and need.gpus):
            return False
        host, taken, users = sum(one.host for one in needs), Counter[int](), Counter[int]()
        for one in needs:
            for index, count in one.gpus.items():
                if not self._gpu_count:  # the CPU stands in
                    host += count
                else:
                    taken[local := index if index < self._gpu_count else 0] += count
                    users[local] += 1
        return host <= self._room and all(users[at] == 1 or taken[at] <= self._gpu_room.get(at, 0) for at in taken)

    @contextmanager
    def seat(self, need: Need, is_wanted: Callable[[], bool] = lambda: True) -> Iterator[bool]:
        """Wait for a seat. Gives False, and none, if it is not wanted any more by then."""
        with self._changed:
            self._changed.wait_for(lambda: self.interrupted or not is_wanted() or self._fits(need))
            if is_seated := is_wanted() and not self.interrupted:
                self._seated.append(need)
        try:
            yield is_seated
        finally:
            with self._changed:
                if is_seated:
                    self._seated.remove(need)
                self._changed.notify_all()

    def wake(self) -> None:
        """After a change that may make a seat unwanted."""
        with self._changed:
            self._changed.notify_all()

    def on_interrupt(self, action: Callable[[], None]) -> None:
        self._on_interrupt.append(action)
        if self.interrupted:
            action()

    def interrupt(self) -> None:
        self.interrupted = True
        for action in list(self._on_interrupt):
            action()
        self.wake()

    def run(self, tasks: Sequence[Callable[[], _T]]) -> list[_T]:
        """Each on a thread of its own. Ctrl-C reaches them through their workers, and the first error is raised."""
        results: dict[int, _T] = {}
        errors: dict[int, BaseException] = {}
        done = threading.Semaphore(0)  # after Ctrl-C, a thread's `join` may return while it still runs

        def work(number: int) -> None:
            try:
                results[number] = tasks[number]()
            except BaseException as error:
                if not self.interrupted:
                    errors[number] = error
                    self.interrupt()
            finally:
                done.release()

        for number in range(len(tasks)):
            threading.Thread(target=work, args=(number,), name="dispatchdbg", daemon=True).start()
        left = len(tasks)
        while left:
            try:
                left -= done.acquire()
            except KeyboardInterrupt:
                if self.interrupted:
                    raise
                self.interrupt()
        if errors:
            raise errors[min(errors)]
        return [results[number] for number in sorted(results)]
