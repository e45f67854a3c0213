"""The worker's side of isolating an op."""

import contextlib
import gc
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from dispatchdbg.analysis import capturing
from dispatchdbg.devices.base import as_bytes
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import UsageError, describe
from dispatchdbg.model.events import CAPTURE, GRAPH, Access, Event
from dispatchdbg.ops import domains, flags, kernels
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.replay.ipc.messages import Send
from dispatchdbg.replay.isolate import inside, resize, variants
from dispatchdbg.replay.isolate.attempt import Attempt, run_once
from dispatchdbg.replay.isolate.case import Case
from dispatchdbg.replay.isolate.kernel_resize import KernelResizer
from dispatchdbg.replay.isolate.messages import LoadedOp, Symptom, Window, Workaround
from dispatchdbg.replay.runtime.memory import POISON
from dispatchdbg.replay.runtime.replayer import DeviceDied, Replayer, Skipped
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

_MOST_SAVED = 2**31  # bytes; above this, replaying up to the op again is cheaper than saving


class IsolateWorker:
    """Serves requests about one op. It owns that op's Case, from one `load` to the next."""

    def __init__(self, trace: Trace, send: Send) -> None:
        self.trace, self._send = trace, send
        self.default_flags = flags.current("cpu") | flags.current("cuda")

    def load(self, setup: Setup, index: int, folder: str | None) -> LoadedOp:
        """Rebuild an op's call. With a folder, cache it there for the next worker process."""
        event = self.trace.event(index)
        op = setup.operator(event.op or "")
        case = Case.load(Path(folder), op) if folder and op else None
        if case is None:
            event, case = self._advance(setup, event)
            if folder and op and case.is_dense and sum(ref.nbytes for ref in event.inputs) <= _MOST_SAVED:
                with contextlib.suppress(OSError):  # it only saves time
                    case.save(Path(folder))
        self._setup, self.event, self.case = setup, event, case
        launch = kernels.launch_of(case.call)
        # Only a reference can tell a kernel's own failure from one that a wrong grid or scalar makes.
        self._axes = resize.axes_of(case.call) if case.is_dense and (not launch or launch.has_definition) else []
        self._kernel_resizer: KernelResizer | None = None
        self._has_meta_kernel: bool | None = None
        workarounds = variants.applicable(case, sum(ref.numel for ref in event.outputs))
        subject = f"{event.name} ({event.place})"
        return LoadedOp(event.device in setup.cpu_fallback, self._axes, workarounds, subject, launch is not None)

    def _advance(self, setup: Setup, event: Event) -> tuple[Event, Case]:
        gc.collect()  # a finished replay still holds its tensors, in cycles
        replayer = Replayer(self.trace, setup)
        try:
            event = replayer.advance_to(event)
            event, call = (
                inside.failing_op(replayer, event)
                if {GRAPH, CAPTURE} & event.details.keys()
                else (event, replayer.prepare(event))
            )
        except Skipped as skip:
            reason = skip.reason
            hint = (
                "; if the program defines it, pass that code with --import"
                if reason in (Reason.CUSTOM_OP, Reason.KERNEL)
                else ""
            )
            if reason == Reason.NOT_STORED and (advice := capturing.advice(self.trace, event)):
                hint = f"; {advice}"
            raise UsageError(
                f"{event.name} ({event.place}) cannot be replayed: it is among the ops {_those(reason)}{hint}"
            ) from None
        except DeviceDied as error:
            raise UsageError(f"an earlier op killed the device before {event.name} ({event.place}): {error}") from None
        _blank_unread(call)
        device = replayer.device_of(event)
        generator = replayer.generator_state(event) if call.op.random else None
        return event, Case(call, device, flags.current(device.type, call.op), generator)

    def resized(self, windows: list[Window] | None) -> Case | None:
        """The case cut to a window on each axis. None if the sizes do not fit together."""
        if windows is None:
            return self.case
        original = self.case.call
        if kernels.launch_of(original):
            return self._resized_kernel(windows)
        call = resize.narrowed(original, self._axes, windows)
        if self._has_meta_kernel is None:
            self._has_meta_kernel = resize.shapes_fit(original)
        if self._has_meta_kernel and not resize.shapes_fit(call):
            return None
        # An op with a bad input is not run here, so nothing else would notice sizes that it refuses.
        if not self._has_meta_kernel and domains.violation(original):
            return None
        return replace(self.case, call=resize.compacted(call, original, self._axes, windows))

    def _resized_kernel(self, windows: list[Window]) -> Case | None:
        if self._kernel_resizer is None:
            backend = self._setup.backend(self.case.device)
            self._kernel_resizer = KernelResizer(self.case.call, self._axes, self.rerun(self.case), backend)
        call = self._kernel_resizer.resized(windows)
        return None if call is None else replace(self.case, call=call)

    def attempt(self, windows: list[Window] | None, workaround: str | None, judged: bool) -> dict[str, Any]:
        try:
            case = variants.variant(self.case, Workaround(workaround)) if workaround else self.resized(windows)
            if case is None:
                return asdict(Symptom(unchecked="its sizes do not fit together"))
            result = run_once(case, self._setup, lambda running: self._send(running=running), judged)
        except Exception as error:  # in making the inputs, or in the reference
            if self._setup.backend(self.case.device).error():
                raise
            return asdict(Symptom(unchecked=describe(error), text="could not be tried"))
        _poison_outputs(result.outputs, case.call)
        return asdict(result.symptom)

    def rerun(self, case: Case) -> Attempt:
        """Run a case again, and keep its outputs and its check, from which a repro script is written."""
        return run_once(case, self._setup, lambda _: None)


def _those(reason: Reason) -> str:
    """A reason's summary, reworded to follow `the ops`."""
    return "that are " * (reason.summary in (Reason.OPAQUE.summary, Reason.MISSING_OP.summary)) + reason.summary


def _blank_unread(call: Call) -> None:
    """Memory that the op does not read holds leftovers. They must not reach a file, or pass for a result."""
    dense = {name: tensor for name, tensor in call.tensors() if tensor.layout == torch.strided}
    read = {dense[name].untyped_storage() for name, _ in call.tensors(Access.READ, Access.UPDATE) if name in dense}
    for tensor in dense.values():
        if tensor.untyped_storage() not in read:
            as_bytes(tensor.untyped_storage()).fill_(POISON if tensor.is_floating_point() else 0)


def _poison_outputs(outputs: Outputs, call: Call) -> None:
    """The next attempt may reuse this memory. A kernel that skips elements must not find the right values there."""
    inputs = {tensor.untyped_storage() for _, tensor in call.tensors() if tensor.layout == torch.strided}
    for tensor in outputs.values():
        # An op from imported code may return a tensor that it keeps.
        if call.op.namespace == "aten" and tensor.layout == torch.strided and tensor.untyped_storage() not in inputs:
            as_bytes(tensor.untyped_storage()).fill_(POISON)
