"""Running a trace's ops again on their recorded values, with no checks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dispatchdbg.analysis import flow
from dispatchdbg.devices.host import memory
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Event, Kind, Progress, Role, Source, Status
from dispatchdbg.ops import arguments, flags, reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.replay.runtime.allowlist import is_plausible
from dispatchdbg.replay.runtime.memory import Memory, Trust
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

OnProgress = Callable[[Event, bool], None]


class DeviceDied(Exception):
    """The op that was being replayed killed the context."""


class Skipped(Exception):
    """The op cannot be run."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.summary)
        self.reason = reason


class Replayer:
    """Rebuilds and runs the calls of a trace. It owns their Memory and the recorded random states.

    `on_progress` is called before each op, since the op may kill the process, and again after it.
    """

    def __init__(self, trace: Trace, setup: Setup, on_progress: OnProgress = lambda *_: None) -> None:
        self.memory = Memory(setup.devices)
        self._trace, self._setup, self._on_progress = trace, setup, on_progress
        self._values = trace.values()
        self._generators: dict[str | None, list[memoryview] | None] = {}
        self._flags: str | None = None

    def replay(
        self,
        visit: Callable[[Event], None],
        skipped: Callable[[Reason, Event], None],
        start: int = 0,
        stop: int = 2**62,
    ) -> None:
        """Load stored values, and visit each computing op from `start`, which begins a segment, up to `stop`."""
        last_uses = flow.last_uses(self._trace)
        for event in self._trace.events(start):
            if event.index >= stop:
                return
            if event.kind == Kind.VALUE:
                self.load(event)
            elif event.computes:
                try:
                    visit(event)
                except Skipped as skip:
                    skipped(skip.reason, event)
                    for ref in event.outputs:
                        self.memory.slot(ref).trust = Trust.LOST
            self.memory.free(last_uses.pop(event.index, []))

    def advance_to(self, target: Event) -> Call:
        """Run what precedes an op in its segment, unchecked, and give its call. Raises Skipped if it cannot."""

        def run(event: Event) -> None:
            call = self.prepare(event)
            if event.status != Status.RETURNED or event.progress == Progress.STARTED:
                raise Skipped(Reason.FAILED)
            self.keep(event, self.execute_with_fallback(event, call))

        start = self._trace.info.segment_start(target.index)
        self.replay(run, lambda *_: None, start, target.index)
        return self.prepare(target)

    def keep(self, event: Event, outputs: Outputs) -> None:
        """Store an op's outputs for the ops that follow."""
        for ref in event.outputs:
            if ref.storage and self.memory.bind(ref, outputs) is None:
                self.memory.slot(ref).trust = Trust.LOST

    def load(self, event: Event) -> None:
        """Apply a value event."""
        if event.status != Status.RETURNED:
            return
        details = event.details
        pieces = self._values.pieces(event.index, details["stop"] - details["start"]) if self._values else None
        if details["source"] == Source.GENERATOR:
            self._generators[event.thread] = pieces
        else:
            self.memory.load(event, pieces)

    def trust_in(self, event: Event) -> Trust:
        return max((self.memory.trust(ref) for ref in event.inputs if ref.is_read), default=Trust.EXACT)

    def device_of(self, event: Event) -> torch.device:
        return self.memory.device(event.device or "cpu")

    def prepare(self, event: Event) -> Call:
        """Build an op's call, and set the flags that it ran under."""
        if event.progress == Progress.QUEUED or event.details.get("captured"):
            raise Skipped(Reason.NEVER_RAN)
        op = self._setup.operator(event.op or "") if event.kind == Kind.OP else None
        if op is None:
            is_built_in = (event.op or "").startswith("aten.") and event.role != Role.OPAQUE
            raise Skipped(Reason.MISSING_OP if is_built_in else Reason.of_opaque(event))
        if not all(ref.is_replayable for ref in (*event.inputs, *event.outputs)):
            raise Skipped(Reason.UNUSUAL_TENSORS)
        if self.trust_in(event) == Trust.LOST or (op.random and not self._generators.get(event.thread)):
            raise Skipped(Reason.NOT_STORED)
        if not is_plausible(op, event):
            raise Skipped(Reason.MALFORMED)
        try:
            call = Call(op, {name: self._decode(value, event) for name, value in event.arguments.items()})
        except arguments.Undecodable:
            raise Skipped(Reason.UNSTORABLE) from None
        if call.arguments.keys() - op.parameters.keys():
            raise Skipped(Reason.MISSING_OP)
        if event.flags != self._flags:
            flags.apply(event.settings | self._setup.forced_flags)
            self._flags = event.flags
        if dtype := arguments.DTYPES.get(str(event.settings.get(flags.AUTOCAST))) if op.calls_ops else None:
            call = replace(call, autocast=(self.device_of(event).type, dtype))
        if op.base == "_pin_memory" and not torch.accelerator.is_available():
            return replace(call, through=lambda tensor, *_: tensor.clone())
        return call.with_arguments(pin_memory=False) if call.get("pin_memory") else call

    def _decode(self, value: Any, event: Event) -> Any:
        def device(name: str) -> torch.device:  # plain "cuda" meant the one that was current
            return self.device_of(event) if (event.device or "").startswith(f"{name}:") else self.memory.device(name)

        return arguments.decode(value, lambda position: self.memory.tensor(event.inputs[position]), device)

    def execute(self, event: Event, call: Call) -> Outputs:
        """Run an op and wait for it. Raises what it raises, or DeviceDied."""
        backend = self._setup.backend(self.device_of(event))
        if call.op.random:
            set_random_state(backend.device, self.generator_state(event))
        self._on_progress(event, True)
        try:
            outputs = call.run()
            backend.synchronize()
        except Exception:
            if error := backend.error():
                raise DeviceDied(error) from None
            self._on_progress(event, False)
            raise
        self._on_progress(event, False)
        return outputs

    def execute_with_fallback(self, event: Event, call: Call) -> Outputs:
        """Like `execute`, but if the CPU replaces a GPU and lacks the kernel, the reference gives the results."""
        try:
            return self.execute(event, call)
        except DeviceDied:
            raise
        except Exception as error:
            if event.device not in self._setup.cpu_fallback:
                raise Skipped(Reason.RAISED_IN_REPLAY) from error
        outputs = reference.stand_in(call, {ref.name: arguments.DTYPES[ref.dtype] for ref in event.outputs})
        if not outputs:
            raise Skipped(Reason.NOT_ON_CPU)
        return outputs

    def generator_state(self, event: Event) -> torch.Tensor | None:
        """What a random op started from. None on another kind of device, which draws other numbers from any state."""
        data = b"".join(self._generators.get(event.thread) or ())
        if not data or (event.device or "").partition(":")[0] != self.device_of(event).type:
            return None
        state = torch.empty(len(data), dtype=torch.uint8, device="cpu")
        memory(state.data_ptr(), len(data))[:] = data
        return state


def set_random_state(device: torch.device, state: torch.Tensor | None) -> None:
    if state is None:
        return
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device.type).set_rng_state(state, device)
