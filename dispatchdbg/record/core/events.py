"""An event while it is being recorded, and who is told of it."""

from collections.abc import Sequence
from typing import Any

import torch

from dispatchdbg.devices.base import Backend
from dispatchdbg.model.events import Sync
from dispatchdbg.ops.operator import Operator
from dispatchdbg.record.core.plans import CallPlan, Launch
from dispatchdbg.record.core.position import Position
from dispatchdbg.record.core.storages import StorageState
from dispatchdbg.record.core.writer import RecordWriter


class OpenEvent:
    """An op or a launch, from its beginning until it ends or fails. The recorder fills it in; others only read it."""

    __slots__ = (
        "args", "at", "backend", "index", "is_marked", "kwargs", "mutated", "needs_keys", "newest_storage", "outer",
        "plan", "runs", "source", "states", "stream", "work", "writer",
    )  # fmt: skip

    plan: CallPlan
    writer: RecordWriter  # that of the segment in which it began
    backend: Backend | None  # None on the meta device
    stream: int
    runs: bool  # it computes, and now: during stream capture, work only goes into the graph
    is_marked: bool  # it has progress marks on its stream
    states: Sequence[StorageState]  # of its inputs
    mutated: list[torch.Tensor]
    source: torch.Tensor  # of a download that the host does not wait for
    newest_storage: int  # a storage with a higher id was made by this event

    def __init__(
        self, work: Operator | Launch, args: Any, kwargs: dict[str, Any], at: Position, outer: "OpenEvent | None"
    ) -> None:
        self.work, self.args, self.kwargs, self.at = work, args, kwargs, at
        self.outer = outer  # the event that this thread was in, such as the compiled region around a kernel
        self.index = -1  # until its first record is written
        self.needs_keys = True  # whether to restore the caller's dispatch keys around the call


class Observer:
    """Hears of each event. The recorder calls only the methods that a subclass overrides.

    If one raises, the recording stops and the program goes on.
    """

    def needs_every_op(self, step: int) -> bool:
        """The native front end tells observers of its ops only in such a step, or if their storages are watched."""
        return False

    def before(self, event: OpenEvent, inputs: list[torch.Tensor]) -> None:
        """For an event that will run. Its inputs are stored, and it has no index yet."""

    def begun(self, event: OpenEvent) -> None:
        """The event has its index, and its work has not started."""

    def captured(self, event: OpenEvent, inputs: list[torch.Tensor]) -> None:
        """For an event that only goes into a CUDA graph. It has its index."""

    def ended(self, event: OpenEvent, result: Any, outputs: list[torch.Tensor]) -> None:
        """The work returned. `outputs` are the mutated arguments, then the results."""

    def failed(self, event: OpenEvent, error: BaseException) -> None:
        """The work raised."""

    def synced(self, what: Sync, number: int | None) -> None:
        """The program ordered one thing after another, through the CUDA event with this number."""

    def time_passed(self) -> None:
        """After some thousands of events, and when a segment is new. It may be in the middle of a step."""

    def device_opened(self, backend: Backend) -> None:
        """Before the first event on a device."""

    def close(self) -> None:
        """The recording is over, and the journal still takes metadata."""
