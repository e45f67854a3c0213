"""What the two front ends, the dispatch mode and the native one, are to the other hooks."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any, ClassVar

import torch

from dispatchdbg.devices.cuda.waits import WaitSource
from dispatchdbg.model.events import Access
from dispatchdbg.ops.operator import Operator
from dispatchdbg.record.callsite import allocations
from dispatchdbg.record.callsite.locator import Locator
from dispatchdbg.record.core import Launch, OpenEvent, Position, Recorder, Results
from dispatchdbg.record.session import Session

Inputs = dict[str, tuple[torch.Tensor, Access]]  # of a launch, by name
Run = Callable[[OpenEvent], Any]


class FrontEnd:
    """Turns ops into events, in the threads where it is on. Other hooks hold it, to ask whether theirs is recorded."""

    name: ClassVar[str]  # as the option `recorder` has it
    current: ClassVar["FrontEnd | None"] = None  # that of the process's one recording
    session: Session
    recorder: Recorder
    locator: Locator
    collective_runner: Callable[[Operator, FrameType | None, Run], Run]
    region_called: Callable[..., Any]

    def __init__(self) -> None:
        super().__init__()
        self.live = False  # a thread that outlives the recording keeps the front end, which then only passes calls on
        self.before_start: Callable[[FrameType | None], None] | None = None  # hears of ops until it is live
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # that were given it
        self.has_other_threads = False
        self.warning: str | None = None  # why it is not the one that was wanted

    def bind(self, session: Session) -> None:
        """Make the recorder and the locator."""
        raise NotImplementedError

    def sync_callbacks(self) -> WaitSource:
        raise NotImplementedError

    def is_on_here(self) -> bool:
        """Whether it would see an op of this thread now."""
        raise NotImplementedError

    def switch_on(self) -> None:
        """In this thread, and in the backward passes that it starts."""
        raise NotImplementedError

    def switch_off(self) -> None:
        raise NotImplementedError

    def suspended(self) -> AbstractContextManager[None]:
        """For work that is recorded as a whole."""
        raise NotImplementedError

    @contextmanager
    def on_for_a_while(self) -> Iterator[None]:
        """In a thread other than the one that owns it."""
        self.has_other_threads = True
        self.switch_on()
        try:
            yield
        finally:
            self.switch_off()

    def insert(self) -> None:
        """Switch it on in the thread that owns it."""
        self.threads.add(threading.current_thread())
        self.switch_on()

    def remove(self) -> None:
        self.switch_off()

    def go_live(self) -> None:
        self.live, FrontEnd.current = True, self
        self.recorder.state_changed()

    def close(self) -> None:
        self.live, self.before_start, FrontEnd.current = False, None, None
        self.remove()

    def is_recording_here(self) -> bool:
        return self.live and self.session.recording and self.is_on_here()

    def runner(self, op: Operator, caller: FrameType | None, run: Run) -> Run:
        """`run`, with what some ops add to their events."""
        if op.is_collective:
            return self.collective_runner(op, caller, run)
        if op.leaves_unwritten and not self.session.options.light and allocations.is_direct(caller):
            return partial(self._allocate_directly, run)
        return run

    def _allocate_directly(self, run: Run, event: OpenEvent) -> Any:
        result = run(event)
        if event.index >= 0:  # or the recording has ended
            with self.session.guarded():
                self.recorder.annotate(event, direct=True)
        return result

    def launch(
        self, name: str, device: torch.device, inputs: Inputs, work: Callable[[], Any], *,
        results: Results = Results.UNKNOWN, others: tuple[torch.device, ...] = (), at: Position | None = None,
    ) -> Any:  # fmt: skip
        """Record work outside the dispatcher as one event. `inputs` is emptied, so that it keeps no tensor alive."""
        launch = Launch(name, device, tuple((label, access) for label, (_, access) in inputs.items()), results, others)
        tensors = [tensor for tensor, _ in inputs.values()]
        inputs.clear()
        at = at or self.locator.position(sys._getframe())
        return self.recorder.record(launch, tensors, {}, at, lambda _: work())


def device_of(inputs: Mapping[str, tuple[torch.Tensor, Access]]) -> torch.device:
    """Where a launch with these inputs runs."""
    return next((tensor.device for tensor, _ in inputs.values() if not tensor.is_cpu), torch.device("cpu"))
