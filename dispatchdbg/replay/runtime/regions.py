"""Rebuilding and running a trace's compiled regions. Importing this imports torch's compiler."""

from dataclasses import replace
from typing import NamedTuple

import torch

from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import TraceError, describe
from dispatchdbg.model.events import COMPILED_REGION, GRAPH, Event, Phase
from dispatchdbg.model.graph import TANGENTS, input_name, is_backward
from dispatchdbg.ops import arguments
from dispatchdbg.ops.call import Outputs
from dispatchdbg.regions.call import RegionCall, copies
from dispatchdbg.regions.compiler import Compiled
from dispatchdbg.regions.draws import DrawLog
from dispatchdbg.regions.eager import EagerRun
from dispatchdbg.regions.interpreter import Program
from dispatchdbg.replay.runtime.memory import Memory, Skipped, Trust
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store import graphs, limits
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace


class Prepared(NamedTuple):
    call: RegionCall
    trust: Trust
    originals: list[object]  # the tensors of the replay's memory that the forward's inputs were copied from


class Ran(NamedTuple):
    outputs: Outputs
    log: DrawLog | None  # None if the graph ran op by op
    failure: str | None = None  # why it did


class Regions:
    """Owns the graphs that have been read, and each forward's inputs until its last backward."""

    def __init__(self, trace: Trace, setup: Setup, memory: Memory) -> None:
        self._trace, self._setup, self._memory = trace, setup, memory
        self._stored = graphs.StoredGraphs(trace)
        self._programs: dict[int, Program] = {}  # by value event
        self._forwards: dict[int, Prepared] = {}
        backwards = matching(trace, op=COMPILED_REGION, phase=Phase.BACKWARD)
        self._last_backward = {event.forward: event.index for event in backwards if is_backward(event)}

    def program(self, event: Event) -> Program:
        index = event.details[GRAPH]
        if index not in self._programs:
            try:
                if (data := self._stored.raw(index)) is None:
                    raise Skipped(Reason.NOT_STORED)
                if data not in self._setup.programs:  # each segment stores it again
                    self._setup.programs[data] = Program(graphs.parsed(data), self._setup.operator, self._device)
            except limits.Malformed as error:
                name = shown(self._trace.files.values)
                raise TraceError(f"{name} has a graph that cannot be used ({event.place}): {error}") from None
            self._programs[index] = self._setup.programs[data]
        return self._programs[index]

    def _device(self, name: str) -> torch.device:
        """Plain "cuda" stays so, since Inductor draws seeds for it apart from those for "cuda:0"."""
        device = self._memory.device(name)
        return device if ":" in name else torch.device(device.type)

    def prepare(self, event: Event, trust: Trust, generator: torch.Tensor | None) -> Prepared:
        """Raises Skipped."""
        program = self.program(event)
        if node := program.missing_op():
            is_custom = not node.op.startswith(("aten.", "prims.", "_c10d", "higher_order."))
            raise Skipped(Reason.CUSTOM_OP if is_custom else Reason.OPAQUE if "c10d" in node.op else Reason.MISSING_OP)
        if trust == Trust.LOST:
            raise Skipped(Reason.NOT_STORED)
        if any(ref.extent[1] > ref.nbytes for ref in (*event.inputs, *event.outputs)):
            raise Skipped(Reason.MALFORMED)
        try:
            return (
                self._backward(event, trust) if is_backward(event) else self._forward(event, program, trust, generator)
            )
        except (arguments.Undecodable, KeyError):
            raise Skipped(Reason.MALFORMED) from None

    def _forward(self, event: Event, program: Program, trust: Trust, generator: torch.Tensor | None) -> Prepared:
        given: dict[str, object] = {
            name: value for name, value in event.arguments.items() if type(value) in (int, float, bool)
        }
        given |= {ref.name: self._memory.tensor(ref) for ref in event.inputs}
        inputs = [given[input_name(at)] for at in range(len(program.graph.inputs))]
        call = RegionCall(
            program, self._memory.device(event.device or "cpu"), inputs, generator if program.graph.draws else None
        )
        if event.index in self._last_backward or program.graph.mutated:
            call = replace(call, inputs=copies(inputs))
        prepared = Prepared(call, trust, inputs)
        if event.index in self._last_backward:
            self._forwards[event.index] = prepared
        return prepared

    def _backward(self, event: Event, trust: Trust) -> Prepared:
        if event.forward is None or (forward := self._forwards.get(event.forward)) is None:
            raise Skipped(Reason.NOT_STORED)
        if self._last_backward[event.forward] == event.index and not event.details.get("replay"):
            del self._forwards[event.forward]
        tangents = {ref.name: self._memory.tensor(ref).clone() for ref in event.inputs if ref.name.startswith(TANGENTS)}
        return Prepared(replace(forward.call, tangents=tangents), max(trust, forward.trust), forward.originals)

    def compiled(self, call: RegionCall) -> Compiled:
        return self._setup.compiled.setdefault(id(call.program), Compiled())  # type: ignore[no-any-return]

    def run_op_by_op(self, event: Event, call: RegionCall) -> None:
        """Raises OpFailed."""
        if event.device in self._setup.cpu_fallback:
            EagerRun(call, None).evaluate()
        else:
            self.compiled(call).run_op_by_op(call)

    def run(self, event: Event, call: RegionCall) -> Ran:
        """Through the compiler where that works here, since only that gives the recorded bits. Raises OpFailed."""
        key = (id(call.program), call.tangents is None)
        failure = f"the CPU stands in for {event.device}" if event.device in self._setup.cpu_fallback else None
        if not (failure := failure or self._setup.compile_failures.get(key)):
            try:
                outputs, log = self.compiled(call).run(call)
                self._setup.backend(call.device).synchronize()
                return Ran(outputs, log)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if self._setup.backend(call.device).error():
                    raise
                failure = self._setup.compile_failures[key] = f"compiling it again raised {describe(error)}"
        return Ran(EagerRun(call, None).evaluate(), None, failure)
