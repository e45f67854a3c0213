"""The worker's side of the `replay` request."""

import gc
import os
import threading
from typing import Any

import torch

from dispatchdbg.analysis.scope import Scope, Span
from dispatchdbg.model import intervals
from dispatchdbg.model.errors import DispatchdbgError, describe
from dispatchdbg.model.events import Event, Progress, Status
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.replay.ipc.messages import Send
from dispatchdbg.replay.numerics.checker import Checker
from dispatchdbg.replay.runtime.replayer import DeviceDied
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

HANG_TIMEOUT_S = 30


class ReplayWorker:
    """It owns the Checker, which goes on from one request to the next, and tells the parent how far that has come."""

    def __init__(self, trace: Trace, setup: Setup, send: Send) -> None:
        self._trace, self._setup, self._send = trace, setup, send
        self._checker: Checker | None = None
        self._sent_sizes: tuple[int, ...] = ()
        self._alarm: threading.Timer | None = None

    def replay(
        self, spans: list[list[int]], scope: dict[str, Any], threads: int, one_by_one: list[int], resume: bool
    ) -> None:
        """Spans must follow those of earlier requests. With `resume`, the conclusions include those of the last one."""
        if (checker := self._checker) is None:
            checker = self._checker = Checker(self._trace, self._setup, self._on_progress, self._on_backlog)
            self._send(cpu_fallback=sorted(self._setup.cpu_fallback), gpus=self._gpus())
        if not resume:
            checker.conclusions, checker.divergences = Conclusions(), {}
        self._setup.threads, checker.scope, checker.one_by_one = threads, Scope(**scope), range(*one_by_one)
        try:
            for span in map(Span._make, intervals.joined(spans)):
                checker.needed = checker.scope.needed(self._trace, span)
                checker.run(*span)
        except DeviceDied as error:
            self._send_results(device_error=str(error), divergences=checker.divergences)
        except DispatchdbgError:
            raise
        except Exception as error:
            self._send_results(failure=describe(error), running=False)
            if os.environ.get("PYTHONDEVMODE"):
                raise
        else:
            self._send_results(finished=True, divergences=checker.divergences)
        finally:
            gc.enable()

    def release(self) -> None:
        """The passes that follow need the memory."""
        self._checker = None
        gc.collect()

    def _gpus(self) -> tuple[int, list[tuple[int, int]]]:
        """How many there are, and the free bytes of those that this replay uses."""
        used = [device for device in self._setup.devices.values() if device.type != "cpu"]
        if not used:
            return 0, []
        module = torch.get_device_module(used[0].type)
        free = getattr(module, "mem_get_info", lambda _: (0, 0))
        return module.device_count(), [(device.index or 0, free(device)[0]) for device in used]

    def _send_results(self, **more: Any) -> None:
        checker = self._checker
        assert checker is not None
        self._send(conclusions=checker.conclusions.to_json(), outcomes=checker.outcomes, causes=checker.causes, **more)

    def _send_news(self, **more: Any) -> None:
        checker = self._checker
        assert checker is not None
        found = checker.conclusions
        growing = (found.findings, found.notes, found.coverage.unchecked, checker.outcomes, checker.causes)
        if (sizes := tuple(len(part) for part in growing)) != self._sent_sizes:
            self._sent_sizes = sizes
            self._send_results()
        self._send(counts=found.coverage.counts(), **more)

    def _give_up(self) -> None:
        self._send(overdue=HANG_TIMEOUT_S)
        os._exit(0)

    def _on_progress(self, event: Event, running: bool) -> None:
        if self._alarm:
            self._alarm.cancel()
        # An op that never finished in the run may hang again.
        if running and (event.status == Status.RUNNING or event.progress == Progress.STARTED):
            self._alarm = threading.Timer(HANG_TIMEOUT_S, self._give_up)
            self._alarm.start()
        self._send_news(at=event.index, running=running)

    def _on_backlog(self, index: int, is_settled: bool) -> None:
        # A queue is many thousand objects that all die when it is settled. A collection would only walk through them.
        (gc.enable if is_settled else gc.disable)()
        self._send_news(at=index, running=False, unjudged=None if is_settled else index)
