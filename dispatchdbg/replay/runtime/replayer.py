"""Running a trace's ops again on their recorded values, with no checks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import pyarrow as pa
import torch

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.selection import as_mask, is_computing, is_one_of
from dispatchdbg.devices.base import as_bytes
from dispatchdbg.devices.host import memory
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import (
    CAPTURE,
    FREED,
    GRAPH,
    SOURCE,
    TRIAL,
    Access,
    Event,
    Kind,
    Progress,
    Role,
    Source,
    Status,
)
from dispatchdbg.ops import arguments, domains, flags, kernels, reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.generators import random_state, set_random_state
from dispatchdbg.replay.runtime.allowlist import is_plausible
from dispatchdbg.replay.runtime.cuda_graphs import Captures
from dispatchdbg.replay.runtime.memory import POISON, Memory, Skipped, Trust
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.arrays import find
from dispatchdbg.store.reader import Trace

if TYPE_CHECKING:
    from dispatchdbg.replay.runtime.regions import Prepared, Ran, Regions

__all__ = ["DeviceDied", "OnProgress", "Replayer", "Skipped"]

OnProgress = Callable[[Event, bool], None]
Visit = Callable[[Event], None]
OnSkip = Callable[[Reason, Event], None]
AroundGraph = Callable[[Event], AbstractContextManager[Any]]
_T = TypeVar("_T")


class DeviceDied(Exception):
    """The op that was being replayed killed the context."""


class _Reached(Exception):
    """Ends a replay at an op inside a CUDA graph."""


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
        self._captures = Captures(trace)

    @cached_property
    def regions(self) -> "Regions":
        from dispatchdbg.replay.runtime.regions import Regions

        return Regions(self._trace, self._setup, self.memory)

    def replay(
        self, visit: Visit, skipped: OnSkip, start: int = 0, stop: int = 2**62, around_graph: AroundGraph = nullcontext
    ) -> None:
        """Load stored values, and visit each computing event from `start`, which begins a segment, up to `stop`.

        In the place of a CUDA graph's replay, its captured ops are visited, inside `around_graph`.
        """
        last_uses = self._last_uses
        if start > 0:  # of an earlier part, what the skipped events were the last to use
            self.free([storage for index, storages in last_uses.items() if index < start for storage in storages])
        frees = np.sort(np.fromiter(last_uses, np.int64))

        def matters(batch: pa.RecordBatch) -> pa.Array:
            """A third of the rows are views, which cost more to decode than to pass over."""
            indices = batch["index"].to_numpy()
            is_work = as_mask(is_computing(batch)) | as_mask(is_one_of(batch["kind"], Kind.VALUE))
            return pa.array(is_work | (find(frees, indices) >= 0) | (indices >= stop))

        for event in self._trace.picked(matters, start):
            if event.index >= stop:
                return
            if event.kind == Kind.VALUE:
                self.load(event)
            elif event.computes:
                self.step(event, visit, skipped, around_graph)
            if storages := last_uses.get(event.index):
                self.free(storages)

    @cached_property
    def _last_uses(self) -> dict[int, list[int]]:
        return flow.last_uses(self._trace)

    def free(self, storages: list[int]) -> None:
        self.memory.free([storage for storage in storages if storage not in self._captures.storages])

    def step(self, event: Event, visit: Visit, skipped: OnSkip, around_graph: AroundGraph = nullcontext) -> None:
        try:
            if CAPTURE in event.details and event.progress != Progress.QUEUED:
                with around_graph(event):
                    for freed in event.details.get(FREED, ()):
                        self.memory.lose(freed["storage"])
                    for captured in self._captures.ops_of(event):
                        self._step_in_graph(captured, visit, skipped)
            else:
                visit(event)
        except Skipped as skip:
            skipped(skip.reason, event)
            if GRAPH in event.details:
                self.pass_over(event)
            elif not event.details.get("captured"):
                self.keep(event, {})

    def _step_in_graph(self, event: Event, visit: Visit, skipped: OnSkip) -> None:
        """The trace has the generator's state before the graph, and each random op goes on from the one before."""
        for ref in event.inputs:
            if ref.is_read and self.memory.slot(ref).storage is None and not ref.name.startswith("saved"):
                self.memory.lose(ref.storage)  # the graph that made it ran before this replay began
        self.step(event, visit, skipped)
        if self._generators.get(event.thread) and (op := self._setup.operator(event.op or "")) and op.random:
            state = random_state(self.device_of(event))
            self._generators[event.thread] = [memoryview(state.numpy().tobytes())] if state is not None else None

    def pass_over(self, event: Event) -> None:
        """Give later events the results of a region or a CUDA graph that the caller has no use for."""
        if GRAPH in event.details and not event.details.get("captured"):
            try:
                self.run_unchecked(event)
            except Skipped:
                self.keep(event, {})
        elif CAPTURE in event.details:
            self.step(event, self.run_unchecked, lambda *_: None)
        elif not event.details.get("captured"):
            self.keep(event, {})

    def run_unchecked(self, event: Event) -> None:
        self.keep(event, self.outputs_of(event))

    def outputs_of(self, event: Event) -> Outputs:
        """Run an op, a kernel or a region. Raises Skipped."""
        prepared = self.prepare_region(event) if GRAPH in event.details else self.prepare(event)
        if event.status != Status.RETURNED or event.progress == Progress.STARTED:
            raise Skipped(Reason.FAILED)
        if isinstance(prepared, Call):
            if "replay" in event.details and domains.violation(prepared):  # no mark says that this op failed
                raise Skipped(Reason.BAD_INPUT)
            return self.execute_with_fallback(event, prepared)
        try:
            return self.run_region(event, prepared).outputs
        except DeviceDied:
            raise
        except Exception as error:
            raise Skipped(Reason.RAISED_IN_REPLAY) from error

    def advance_to(self, target: Event) -> Event:
        """Run what precedes an event in its segment, unchecked. Gives it back, or a captured op's first run."""

        def run(event: Event) -> None:
            if event.index == target.index and not event.details.get("captured"):
                raise _Reached(event)
            self.run_unchecked(event)

        # A backward is replayed from its forward's inputs.
        start = self._trace.info.segment_start(
            target.forward or target.index if GRAPH in target.details else target.index
        )
        try:
            self.replay(run, lambda *_: None, start, 2**62 if target.details.get("captured") else target.index)
        except _Reached as reached:
            return cast(Event, reached.args[0])
        return target

    def keep(self, event: Event, outputs: Outputs) -> None:
        """Store an op's outputs for the ops that follow."""
        for ref in event.outputs:
            if ref.storage and self.memory.bind(ref, outputs) is None:
                self.memory.slot(ref).trust = Trust.LOST

    def load(self, event: Event) -> None:
        """Apply a value event."""
        if event.status != Status.RETURNED:
            return
        if (source := event.details["source"]) == Source.GENERATOR:
            self._generators[event.thread] = self.stored(event)
        elif source != Source.GRAPH:
            self.memory.load(event, self.stored(event))

    def stored(self, event: Event) -> list[memoryview] | None:
        """A value event's bytes, if they reached the file."""
        details = event.details
        return self._values.pieces(event.index, details["stop"] - details["start"]) if self._values else None

    def trust_in(self, event: Event) -> Trust:
        worst = Trust.EXACT
        for ref in event.inputs:
            if ref.is_read and self.memory.slot(ref).trust > worst:  # seldom, and cheaper to ask than `trust`
                worst = max(worst, self.memory.trust(ref))
        return worst

    def device_of(self, event: Event) -> torch.device:
        return self.memory.device(event.device or "cpu")

    def prepare(self, event: Event) -> Call:
        """Build an op's call, and set the flags that it ran under."""
        if event.progress == Progress.QUEUED or event.details.get("captured"):
            raise Skipped(Reason.NEVER_RAN)
        if SOURCE in event.details and not event.details.keys() & {TRIAL, "within"}:
            return self._prepare_kernel(event)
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
        self.use_flags(event)
        if dtype := arguments.DTYPES.get(str(event.settings.get(flags.AUTOCAST))) if op.calls_ops else None:
            call = replace(call, autocast=(self.device_of(event).type, dtype))
        if op.base == "_pin_memory" and not torch.accelerator.is_available():
            return replace(call, through=lambda tensor, *_: tensor.clone())
        return call.with_arguments(pin_memory=False) if call.get("pin_memory") else call

    def use_flags(self, event: Event) -> None:
        if event.flags != self._flags:
            flags.apply(event.settings | self._setup.forced_flags)
            self._flags = event.flags

    def _prepare_kernel(self, event: Event) -> Call:
        """The trace holds no code: the kernel is one that the user's imports defined, with the same source."""
        if (kernel := kernels.imported(str(event.details[SOURCE]))) is None:
            raise Skipped(Reason.KERNEL)
        if event.device in self._setup.cpu_fallback:
            raise Skipped(Reason.NOT_ON_CPU)
        if self.trust_in(event) == Trust.LOST:
            raise Skipped(Reason.NOT_STORED)
        # A tensor of addresses would point into the memory of the recorded process.
        if "pointer_type" in kernel.src or any(ref.extent[1] > ref.nbytes for ref in event.inputs):
            raise Skipped(Reason.UNSTORABLE)
        try:
            given = {name: self._decode(value, event) for name, value in event.arguments.items()}
            tensors = {ref.name: self.memory.tensor(ref) for ref in event.inputs}
            written = tuple(ref.name for ref in event.inputs if ref.access != Access.READ)
            call = kernels.KernelLaunch.of(kernel, given, written).call(tensors)
        except arguments.Undecodable:
            raise Skipped(Reason.UNSTORABLE) from None
        for ref in event.inputs:
            if ref.access == Access.WRITE and ref.fills_storage:  # what it leaves unwritten then shows
                as_bytes(tensors[ref.name].untyped_storage()).fill_(POISON)
        return call

    def prepare_region(self, event: Event) -> "Prepared":
        """Raises Skipped."""
        if event.progress == Progress.QUEUED or event.details.get("captured"):
            raise Skipped(Reason.NEVER_RAN)
        return self.regions.prepare(event, self.trust_in(event), self.generator_state(event))

    def run_region(self, event: Event, prepared: "Prepared") -> "Ran":
        return self.guarded(event, partial(self.regions.run, event, prepared.call))

    def _decode(self, value: Any, event: Event) -> Any:
        def device(name: str) -> torch.device:  # plain "cuda" meant the one that was current
            return self.device_of(event) if (event.device or "").startswith(f"{name}:") else self.memory.device(name)

        return arguments.decode(value, lambda position: self.memory.tensor(event.inputs[position]), device)

    def execute(self, event: Event, call: Call) -> Outputs:
        """Run an op and wait for it. Raises what it raises, or DeviceDied."""
        if call.op.random:
            set_random_state(self.device_of(event), self.generator_state(event))
        return self.guarded(event, call.run)

    def guarded(self, event: Event, work: Callable[[], _T]) -> _T:
        """Do an event's work, which may kill the process, and wait for it. Raises what it raises, or DeviceDied."""
        backend = self._setup.backend(self.device_of(event))
        self._on_progress(event, True)
        try:
            outputs = work()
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
