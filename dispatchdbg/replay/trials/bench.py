"""The worker's side of trials: it holds one op's call, and runs it on request."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from dispatchdbg.analysis import capturing
from dispatchdbg.devices.base import as_bytes
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import UsageError, describe
from dispatchdbg.model.events import Access, Event
from dispatchdbg.ops import domains, flags
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.replay.memory import POISON
from dispatchdbg.replay.player import DeviceDied, Player, Skipped
from dispatchdbg.replay.repro import script
from dispatchdbg.replay.setup import Setup
from dispatchdbg.replay.trials import resize, trial, variants
from dispatchdbg.replay.trials.case import Case
from dispatchdbg.replay.trials.terms import Symptom, Taken, Way, Window
from dispatchdbg.store.reader import Trace

_MOST_SAVED = 2**31  # bytes; for more, replaying up to the op again is the lesser cost


class Bench:
    def __init__(self, trace: Trace, send: Callable[..., None]) -> None:
        self._trace, self._send = trace, send
        self._defaults = flags.current("cpu") | flags.current("cuda")

    def take(self, setup: Setup, index: int, folder: str | None) -> Taken:
        """Get an op's call. With a folder, it is kept there for the worker that follows this one."""
        event = self._trace.event(index)
        op = setup.operator(event.op or "")
        case = Case.load(Path(folder), op) if folder and op else None
        if case is None:
            case = self._advance(setup, event)
            if folder and case.is_dense and sum(ref.nbytes for ref in event.inputs) <= _MOST_SAVED:
                with contextlib.suppress(OSError):  # it only saves time
                    case.save(Path(folder))
        self._setup, self._event, self._case = setup, event, case
        self._axes = resize.axes_of(case.call) if case.is_dense else []
        self._has_meta_kernel: bool | None = None
        ways = variants.applicable(case, sum(ref.numel for ref in event.outputs))
        return Taken(str(case.device), event.device in setup.standing_in, self._axes, ways)

    @property
    def case(self) -> Case:
        return self._case

    def _advance(self, setup: Setup, event: Event) -> Case:
        gc.collect()  # a finished replay still holds its tensors, in cycles
        player = Player(self._trace, setup)
        try:
            call = player.advance_to(event)
        except Skipped as skip:
            reason = skip.reason
            hint = "; if the program defines it, pass that code with --import" if reason == Reason.CUSTOM_OP else ""
            if reason == Reason.NOT_STORED and (advice := capturing.advice(self._trace, event)):
                hint = f"; {advice}"
            raise UsageError(
                f"{event.name} ({event.place}) cannot be replayed: it is among the ops {_those(reason)}{hint}"
            ) from None
        except DeviceDied as error:
            raise UsageError(f"an earlier op killed the device before {event.name} ({event.place}): {error}") from None
        _blank_unread(call)
        device = player.device_of(event)
        generator = player.generator_state(event) if call.op.random else None
        return Case(call, device, flags.current(device.type, call.op), generator)

    def _cut(self, windows: list[Window] | None) -> Case | None:
        """None if the sizes do not fit together."""
        if windows is None:
            return self._case
        original = self._case.call
        call = resize.narrowed(original, self._axes, windows)
        if self._has_meta_kernel is None:
            self._has_meta_kernel = resize.shapes_fit(original)
        if self._has_meta_kernel and not resize.shapes_fit(call):
            return None
        # An op with a bad input is not run here, so nothing else would notice sizes that it refuses.
        if not self._has_meta_kernel and domains.violation(original):
            return None
        return self._case.with_call(resize.compacted(call, original, self._axes, windows))

    def attempt(self, windows: list[Window] | None, way: str | None, judged: bool) -> dict[str, Any]:
        try:
            case = variants.variant(self._case, Way(way)) if way else self._cut(windows)
            if case is None:
                return asdict(Symptom(unchecked="its sizes do not fit together"))
            tried = trial.run(case, self._setup, lambda running: self._send(running=running), judged)
        except Exception as error:  # in making the inputs, or in the reference
            if self._setup.backend(self._case.device).error():
                raise
            return asdict(Symptom(unchecked=describe(error), text="could not be tried"))
        _spoil(tried.outputs, case.call)
        return asdict(tried.symptom)

    def write(
        self, windows: list[Window] | None, symptom: dict[str, Any], folder: str, imports: list[str]
    ) -> list[str]:
        """Write the script and its data. Returns a description of each tensor argument."""
        case, expected = self._cut(windows), Symptom(**symptom)
        assert case is not None
        tried = trial.Trial(expected) if expected.is_fatal else trial.run(case, self._setup, lambda _: None)
        wrong = tried.outputs.get(tried.output or "", next(iter(tried.outputs.values()), None))
        if tried.mismatch and wrong is not None and wrong.layout != torch.strided:
            raise UsageError(
                f"{self._event.name} ({self._event.place}) has a sparse result, which repro cannot compare"
            )
        context = script.Context(self._event, self._trace.info, self._defaults, imports)
        try:
            return script.write(Path(folder), case, expected, tried, context)
        except OSError as error:
            raise UsageError(f"cannot write the repro: {error.strerror}") from None


def _those(reason: Reason) -> str:
    """Coverage words a reason to follow a count."""
    return "that are " * (reason.summary in (Reason.OPAQUE.summary, Reason.MISSING_OP.summary)) + reason.summary


def _blank_unread(call: Call) -> None:
    """Memory that the op does not read holds leftovers. They must not reach a file, or pass for a result."""
    dense = {name: tensor for name, tensor in call.tensors() if tensor.layout == torch.strided}
    read = {dense[name].untyped_storage() for name, _ in call.tensors(Access.READ, Access.UPDATE) if name in dense}
    for tensor in dense.values():
        if tensor.untyped_storage() not in read:
            as_bytes(tensor.untyped_storage()).fill_(POISON if tensor.is_floating_point() else 0)


def _spoil(outputs: Outputs, call: Call) -> None:
    """The next attempt may get this memory, and a kernel that leaves some unwritten must not find the answer there."""
    inputs = {tensor.untyped_storage() for _, tensor in call.tensors() if tensor.layout == torch.strided}
    for tensor in outputs.values():
        # An op from imported code may return a tensor that it keeps.
        if call.op.namespace == "aten" and tensor.layout == torch.strided and tensor.untyped_storage() not in inputs:
            as_bytes(tensor.untyped_storage()).fill_(POISON)
