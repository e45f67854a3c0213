"""The worker's side of memcheck. A fault may kill the process, so it reports what is guarded before each run."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

import torch

from dispatchdbg.devices.guards import Guards, HostGuards
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import UsageError, describe
from dispatchdbg.model.events import Event, Progress, Status
from dispatchdbg.ops import domains, flags
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.generators import set_random_state
from dispatchdbg.replay.ipc.messages import Send
from dispatchdbg.replay.isolate.case import Case
from dispatchdbg.replay.memcheck.guard_pages import GuardedCall
from dispatchdbg.replay.runtime.replayer import DeviceDied, Replayer, Skipped
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace


class MemcheckWorker:
    """Serves memcheck requests. It owns the guard-page allocators, so create it before CUDA is initialized."""

    def __init__(self, trace: Trace, send: Send) -> None:
        self._trace, self._send = trace, send
        # Benchmarking asks the allocator for statistics, which torch refuses for any but its own.
        self.forced_flags = {"cudnn_benchmark": False}
        self._guards: dict[str, Guards] = {"cpu": HostGuards()} if HostGuards.available else {}
        if torch.version.cuda and torch.cuda.is_available():
            from dispatchdbg.devices.cuda.guards import CudaGuards

            self._guards["cuda"] = CudaGuards(self._give_up)

    def _give_up(self, reason: str) -> NoReturn:
        self._send(refused=reason, kind=UsageError.__name__)
        os._exit(0)

    def _guarded_call(self, event: Event, at_end: bool, guarded: Callable[[int], bool]) -> GuardedCall:
        sizes = {ref.nbytes for ref in event.outputs if ref.name[0].isdigit()}
        return GuardedCall(self._guards, sizes, at_end, guarded)

    def sweep(self, setup: Setup, exempt: list[str]) -> str | None:
        """Run every op with a guard before each tensor, then with one after it. Returns what killed the device."""
        replayer, counts = Replayer(self._trace, setup), Counter[str]()

        def visit(event: Event) -> None:
            if event.status == Status.RAISED and event.progress != Progress.STARTED:
                raise Skipped(Reason.RAISED)
            call = replayer.prepare(event)
            if domains.violation(call):
                raise Skipped(Reason.BAD_INPUT)
            self._send(at=event.index, at_end=None, counts=counts)
            outputs, outcome = self._run_guarded(replayer, event, call, setup, event.op in exempt)
            if outputs is None and event.status == Status.RETURNED:
                outputs = replayer.execute_with_fallback(event, call)
            counts[outcome] += 1
            # Copies, so that results do not each hold on to a page of their own.
            replayer.keep(event, {name: tensor.clone() for name, tensor in (outputs or {}).items()})

        try:
            replayer.replay(visit, lambda reason, _: counts.update([reason.summary]))
        except DeviceDied as error:
            return str(error)
        self._send(at=None, at_end=None, counts=counts)
        return None

    def _run_guarded(
        self, replayer: Replayer, event: Event, call: Call, setup: Setup, exempt: bool
    ) -> tuple[Outputs | None, str]:
        """The op's outputs, unless it has to be run again without guards, and how it is counted."""
        device = replayer.device_of(event)
        kinds = {device.type, *(tensor.device.type for _, tensor in call.tensors())}
        if event.device in setup.cpu_fallback or not kinds <= self._guards.keys():
            return None, "for a device that is not here, or has no guard pages"
        if len(event.devices) > 1:  # guarded memory is mapped for its own GPU alone
            return None, "that copy between GPUs"
        if exempt:
            return None, "that fault when their tensors are moved"
        for at_end in (False, True):
            guarded_call = self._guarded_call(event, at_end, lambda _: True)
            moved = guarded_call.move(call)
            setup.backend(device).synchronize()
            self._send(at_end=at_end)
            try:
                outputs = guarded_call.run(device, partial(replayer.execute, event, moved))
            except DeviceDied:
                raise
            except Exception:
                self._send(at_end=None)
                return None, "that raise when their tensors are moved"
            self._send(at_end=None)
        return outputs, "arguments" if guarded_call.missed_an_output else "all"

    def probe(self, setup: Setup, case: Case, index: int, at_end: bool, block: int | None) -> dict[str, Any]:
        """Run one op with a guard at one end of one block: of none if it is None, and of all if it is negative."""
        flags.apply(case.settings)
        backend = setup.backend(case.device)
        guarded_call = self._guarded_call(self._trace.event(index), at_end, lambda number: block in (number, -1))
        moved, error, fault = guarded_call.move(case.call), None, None
        set_random_state(case.device, case.generator)
        backend.synchronize()
        self._send(running=True)
        try:
            guarded_call.run(case.device, moved.run)
            backend.synchronize()
        except Exception as raised:
            error, fault = describe(raised), backend.error()
        return {"blocks": [asdict(block) for block in guarded_call.blocks], "error": error, "fault": fault}
