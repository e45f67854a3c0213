"""The shadow's check of a compiled region: against its graph, and against the Python function that it came from."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch

from dispatchdbg import compiler_compat, torch_compat
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Event, Frame, Role
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.model.graph import FUNCTION, HIGHER_ORDER, TANGENTS, Graph, Site, input_name, result_name
from dispatchdbg.ops.call import Outputs
from dispatchdbg.ops.generators import drawing_from
from dispatchdbg.ops.operator import Operator, operator_of
from dispatchdbg.ops.registry import rule_for
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.core import OpenEvent, Recorder
from dispatchdbg.regions import capture, findings, python_function
from dispatchdbg.regions.call import RegionCall, copies
from dispatchdbg.regions.check import RegionCheck
from dispatchdbg.regions.draws import DrawLog, UnmatchedDraws
from dispatchdbg.regions.eager import OpFailed, Place
from dispatchdbg.regions.interpreter import Program, on_own_thread
from dispatchdbg.regions.python_function import Lineage
from dispatchdbg.regions.region import Region


@dataclass
class _Pending:
    call: RegionCall
    log: DrawLog
    inputs: list[Any]  # the program's own
    step: int
    python: tuple[RegionCall, list[torch.Tensor], Lineage, Lineage] | None = None  # if it runs other ops than the graph


def _operator(name: str) -> Operator | None:
    return None if name.startswith(HIGHER_ORDER) else operator_of(reduce(getattr, name.split("."), torch.ops))


def _call_of(graph: Graph, device: torch.device, inputs: Sequence[Any]) -> RegionCall:
    return RegionCall(Program(graph, _operator, torch.device), device, on_own_thread(lambda: copies(inputs)))


class RegionShadow:
    """Owns copies of the inputs of the regions that are running, and of the forwards whose backward may follow."""

    def __init__(self, recorder: Recorder, conclusions: Conclusions) -> None:
        self._session, self._conclusions = recorder.session, conclusions
        self._pending: dict[OpenEvent, _Pending] = {}
        self._forwards: dict[int, _Pending] = {}

    def prepare(self, event: OpenEvent, tensors: list[torch.Tensor]) -> Reason | None:
        region: Region = event.work.subject  # type: ignore[union-attr]
        assert region.graph is not None and event.backend is not None
        if any("c10d" in node.op for node in region.graph.all_nodes()):  # other ranks would have to join in
            return Reason.OPAQUE
        # As in eager code, a custom op is run again only if it has a reference. It may draw numbers, or keep state.
        custom = filter(None, (_operator(node.op) for node in region.graph.all_nodes()))
        if any(op.role == Role.OPAQUE and not rule_for(op).reference for op in custom):
            return Reason.CUSTOM_OP
        event.backend.synchronize()
        given = {item.name: tensor for item, tensor in zip(event.plan.inputs, tensors, strict=True)} | event.kwargs
        if tangents := {name: tensor for name, tensor in given.items() if name.startswith(TANGENTS)}:
            if (forward := self._forwards.get(event.at.forward)) is None:
                return Reason.NOT_STORED
            kept = dict(zip(tangents, on_own_thread(lambda: copies(list(tangents.values()))), strict=True))
            self._pending[event] = replace(forward, call=replace(forward.call, tangents=kept), python=None)
            return None
        inputs = [given[input_name(at)] for at in range(len(region.graph.inputs))]
        pending = _Pending(_call_of(region.graph, region.device, inputs), DrawLog(), inputs, event.at.step)
        self._call_python(region, pending, event)
        self._pending[event] = pending
        return None

    def _call_python(self, region: Region, pending: _Pending, event: OpenEvent) -> None:
        frame = compiler_compat.compiled_frame(region.code) if region.code else None
        if not (why_not := region.impurity or (None if frame else "its frame was not found")):
            assert region.code and frame
            try:
                with drawing_from(region.device, None), drawing_from(torch.device("cpu"), None):
                    graph, taken = capture.from_python(python_function.same_call(region.code, frame), self._site)
                with torch_compat.no_torch_function():
                    ours, theirs = Lineage(graph, taken), Lineage(pending.call.graph, pending.inputs)
                if ours.first_not_in(theirs) or len(graph.mutated) != len(pending.call.graph.mutated):
                    pending.python = _call_of(graph, region.device, taken), taken, ours, theirs
                return
            except Exception as error:
                ops = (node.op for node in pending.call.graph.nodes if node.op != FUNCTION)
                untraceable = next((op for op in ops if op.startswith(HIGHER_ORDER)), None)
                why_not = f"it calls {untraceable}" if untraceable else f"on copies it raised {describe(error)}"
        stack = event.at.site.stack
        where = Event(0, "", file=stack[0].file, line=stack[0].line).location if stack else "an unknown line"
        self._note(
            f"the compiled function at {where} was not run as Python, so a stale constant would not show: {why_not}"
        )

    def _note(self, note: str) -> None:
        self._conclusions.notes += [note] * (note not in self._conclusions.notes)

    def _site(self) -> Site:
        """Of the op that the Python function is calling."""
        stack: list[Frame] = []
        frame: Any = sys._getframe()
        while frame.f_code is not capture.from_python.__code__:
            if not frames.is_internal(frame.f_code.co_filename):
                stack.append(frames.frame_of(frame.f_code, frame.f_lineno))
            frame = frame.f_back
        return Site(frames.shorten(stack))

    def start(self, event: OpenEvent) -> bool:
        """False if it is no region that is being checked."""
        if (pending := self._pending.get(event)) and pending.call.tangents is None:
            pending.log.__enter__()  # type: ignore[no-untyped-call]
        return pending is not None

    def stop(self, event: OpenEvent) -> _Pending | None:
        if (pending := self._pending.pop(event, None)) and pending.call.tangents is None:
            pending.log.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self._forwards = {index: one for index, one in self._forwards.items() if one.step >= pending.step}
            if any(item.requires_grad for item in pending.call.graph.inputs) and torch.is_grad_enabled():
                self._forwards[event.index] = replace(pending, inputs=[], python=None)
        return pending

    def judge(self, pending: _Pending, results: Any, row: Event) -> Finding | None:
        """It counts the region too."""
        coverage, nodes = self._conclusions.coverage, sum(1 for _ in pending.call.graph.all_nodes())
        coverage.graph_nodes += nodes
        outcome: Finding | Reason | None
        try:
            outcome = on_own_thread(lambda: self._judge(pending, results, row))
        except UnmatchedDraws:
            outcome = Reason.UNMATCHED_DRAWS
        except Exception as error:  # one region that cannot be checked must not end the recording
            outcome = Reason.CHECK_FAILED
            self._note(f"{row.name} at {row.location} could not be checked: {describe(error.__cause__ or error)}")
        if isinstance(outcome, Reason):
            coverage.skip(outcome, row)
            return None
        coverage.checked += 1
        coverage.graph_nodes_checked += nodes
        return outcome

    def _judge(self, pending: _Pending, results: Any, row: Event) -> Finding | Reason | None:
        call = pending.call
        if isinstance(results, torch_compat.RecomputationEnds):
            return Reason.RAISED
        check = RegionCheck(call, pending.log)
        actual: Outputs = {
            name: torch.zeros_like(one) for name, one in check.eager.items() if call.tangents is not None
        }
        actual |= {input_name(at): one.detach() for at, one in enumerate(pending.inputs) if torch.is_tensor(one)}
        actual |= {result_name(at): torch.as_tensor(one).detach() for at, one in enumerate(results) if one is not None}
        if (judgement := check.judge(actual)).mismatch:
            is_unsure = call.graph.draws and call.tangents is None  # only narrowing it, in the replay, can tell
            return Reason.UNMATCHED_DRAWS if is_unsure else findings.wrong_result(row, call.graph, judgement, True)
        if outcome := findings.of_custom_ops(row, call, pending.log):
            return outcome[0] if isinstance(outcome, tuple) else outcome
        return self._against_python(pending, results, row) if pending.python else None

    def _against_python(self, pending: _Pending, results: Any, row: Event) -> Finding | None:
        assert pending.python is not None
        call, taken, ours, theirs = pending.python
        try:
            check = RegionCheck(call, pending.log)
        except (UnmatchedDraws, OpFailed):
            self._conclusions.inconclusive_reasons.append(
                f"the compiled function at {row.location} runs other ops as Python, "
                "and their results could not be compared"
            )
            return None
        judgement = check.judge(python_function.matched(check.eager, [one.detach() for one in taken], results))
        if (found := judgement.mismatch) is None:
            return None
        node = ours.first_not_in(theirs, judgement.wrong[0])
        inner = findings.event_at(row, call.graph, Place(node, node.op, False)) if node else row
        self._session.add_sources(frames.sources_of(inner.stack))
        # Where the op is in a function that the graph never entered, the two part at the call of that function.
        entered = {(frame.file, frame.function) for site in theirs.graph.sites for frame in site.stack}
        stack = list(itertools.dropwhile(lambda frame: (frame.file, frame.function) not in entered, inner.stack))
        event = replace(inner, file=stack[0].file, line=stack[0].line, stack=stack) if stack else inner
        message = f"the compiled function no longer does what its Python code does: it {found.headline}"
        finding = Finding.at(event, FindingKind.WRONG_RESULT, message, details=found.details)
        finding.evidence = found.evidence | {"stage": "capture"}
        finding.related += [Related.at(inner, "called", "it now leads here")] * (event.line != inner.line)
        finding.related.append(findings.part_of(row))
        finding.notes += [
            f"this {event.name} is the first op that its graph lacks, or has with other arguments"
        ] * bool(node)
        finding.notes.append(
            "it goes wrong in the capture: the graph was made for an earlier call, and no guard saw the change"
        )
        return finding
