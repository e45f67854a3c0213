"""Staying under max_size: when to begin a segment, which to drop, and which values to leave out.

The journal gets half of max_size, since it still stands while the trace is written from it.
"""

import errno
import gc
import itertools
import math
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.coverage import DOES_NOT_FIT
from dispatchdbg.record.session import Session
from dispatchdbg.store import draft, step_summaries
from dispatchdbg.store.journal import LOG_BYTES, Segment, drop_segment, is_kept

SEGMENT_BYTES = 16 << 20  # of log, where the model's state is small
_SUMMARIZING_S, _SUMMARIZING_SHARE = 2.0, 0.01  # of the program's time that summaries of steps may take
_SMALL = 64 << 10
_SMALL_INTEGERS = 16 << 20
_LOOK_AT_STATE = 32 << 20  # of values in a segment


def sized(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


class Budget:
    """Keeps the sizes of the journal's segments, and deletes the oldest when they outgrow `max_size` or the disk."""

    def __init__(self, session: Session) -> None:
        self._session, self._max_size = session, session.options.max_size
        self._past: dict[Path, int] = {}  # the size of each earlier segment that is still there, oldest first
        self._kept: dict[Path, int] = {}  # those of them that hold a finding
        self._limit = self._room = self._max_size // 2  # for all segments; for those that hold no finding
        self._looked_at = -LOG_BYTES  # the segment's size when the disk was last looked at
        self._began, self._summarizing_s = time.monotonic(), 0.0
        self._state = 0  # what a new segment has to store again
        self._measured = self._is_over_budget = self._warned = False

    def retire(self, segment: Segment) -> None:
        self._past[segment.folder] = segment.size
        self._looked_at, self._measured = -LOG_BYTES, False
        if sum(self._past.values()) > self._limit // 4:
            step_summaries.ask_for_summaries(segment.folder.parent)

    def is_full(self, segment: Segment, slack: float) -> bool:
        """A new segment stores the model's state again, so a large state makes for long segments."""
        self._make_room(segment, 0)
        state = 0 if self._is_over_budget else self._state
        if segment.log.log_bytes > slack * min(max(SEGMENT_BYTES, state // 8), self._room // 4):
            return True
        return segment.size > min(slack * max(self._room / 4, 1.5 * state), max(0.9 * self._room, state))

    def admits(self, segment: Segment, dtype: torch.dtype, length: int, *, wanted: bool) -> bool:
        if length <= _SMALL:
            return True
        if not self._measured and segment.value_bytes + length > min(_LOOK_AT_STATE, self._room // 8):
            self._weigh_state(segment)
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        if self._is_over_budget and not wanted and not (is_integer and length <= _SMALL_INTEGERS):
            return False
        if self._make_room(segment, length):
            return True
        self._warn(f"a tensor of {sized(length)} {DOES_NOT_FIT}", 2 * (segment.size + length))
        return False

    def _weigh_state(self, segment: Segment) -> None:
        self._measured, self._state = True, _state_bytes()
        self._make_room(segment, 0)
        self._is_over_budget = self._state > 0.9 * self._room
        if self._is_over_budget:
            what = f"the model's state ({sized(self._state)}) {DOES_NOT_FIT}"
            self._warn(f"{what}, so only digests and small or integer tensors are kept", 3 * self._state)

    def _warn(self, problem: str, needed: int) -> None:
        if not self._warned:
            self._warned = True
            more = "free disk space" if self._limit < self._max_size // 2 else "max_size"
            self._session.warn(
                f"{problem}. Faults, bad inputs, NaNs and races are still found, but ops on what is left out cannot "
                f"be replayed: that needs {sized(needed)} of {more}. spot_check and shadow check them as they run, "
                "and capture=STEP:OP stores the inputs of one"
            )

    def _make_room(self, segment: Segment, incoming: int) -> bool:
        """Drop old segments until this much more fits. False if it cannot."""
        size = segment.size + incoming + 2 * LOG_BYTES  # the log may grow, and then a new segment begin
        if segment.size + incoming >= self._looked_at + LOG_BYTES:
            self._look_at_disk(segment)
        if incoming and size > self._room:
            return False
        while sum(self._past.values()) + size > self._limit:
            self._look_at_disk(segment)
            if not (oldest := next((folder for folder in self._past if folder not in self._kept), None)):
                break
            del self._past[oldest]
            self._summarize(oldest)
            drop_segment(oldest)
        return size <= self._room

    def _summarize(self, folder: Path) -> None:
        """The watcher has mostly done that. It is late when it has only just started, or has no core to run on."""
        began = time.monotonic()
        can_afford = self._summarizing_s < _SUMMARIZING_S + _SUMMARIZING_SHARE * (began - self._began)
        if can_afford and not (self._session.options.light or step_summaries.is_summarized(folder)):
            from dispatchdbg.analysis.history import summaries

            try:
                summaries.summarize(folder)
            except Exception as error:
                self._summarizing_s = math.inf
                self._session.go_on_without("summaries of the steps that it drops", error)
            self._summarizing_s += time.monotonic() - began

    def _look_at_disk(self, segment: Segment) -> None:
        self._looked_at = segment.size
        disk = shutil.disk_usage(segment.folder)
        drafted = sum(file.stat().st_size for file in draft.files_in(segment.folder.parent) if file.exists())
        spare = disk.free + drafted - min(disk.total // 20, 1 << 30)  # the draft is the trace's half
        self._limit = min(self._max_size, sum(self._past.values()) + segment.size + spare) // 2
        if self._limit < 2 * LOG_BYTES:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        self._kept = {}
        for folder, held in self._past.items():
            if is_kept(folder) and sum(self._kept.values()) + held <= (0.5 if self._kept else 0.9) * self._limit:
                self._kept[folder] = held
        self._room = self._limit - sum(self._kept.values())


def _instances(*kinds: type) -> list[Any]:
    """Found by exact type, since isinstance would wake lazy proxies.

    No Python code runs while the list of all objects exists, and so no other thread does. One that is filling a tuple
    would get a SystemError, because the list refers to that tuple.
    """
    family = list(kinds)
    for kind in family:
        family += type.__subclasses__(kind)
    things: list[Any] = []
    fill = map(things.extend, itertools.starmap(gc.get_objects, [()]))
    pick = itertools.compress(things, map(set(map(id, family)).__contains__, map(id, map(type, things))))
    return list(itertools.chain(fill, pick, map(list.clear, [things])))[1:-1]


def _state_bytes() -> int:
    """Of the parameters and optimizer states that are alive."""
    tensors: dict[int, torch.Tensor] = {}
    for thing in _instances(torch.nn.Parameter, torch.optim.Optimizer):
        if issubclass(type(thing), torch.nn.Parameter):
            tensors[id(thing)] = thing
        else:
            for parameter, state in list(vars(thing).get("state", {}).items()):
                held = [parameter, *(state.values() if isinstance(state, dict) else ())]
                tensors |= {id(value): value for value in held if isinstance(value, torch.Tensor)}
    with torch_compat.no_torch_function():
        local = [torch_compat.local_shard(tensor) for tensor in tensors.values()]
        plain = [tensor for tensor in local if type(tensor) in (torch.Tensor, torch.nn.Parameter)]
        return sum(tensor.numel() * tensor.itemsize for tensor in plain if not tensor.is_meta)
