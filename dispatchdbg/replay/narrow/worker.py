"""The worker's side of narrowing a region: compiling a variant of it, and judging that."""

import contextlib
import gc
import re
from dataclasses import asdict
from typing import Any

import torch

from dispatchdbg import compiler_compat
from dispatchdbg.model.errors import UsageError, describe
from dispatchdbg.model.events import Role, TensorRef, short_name
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.model.graph import Node, position_in
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.call import Outputs
from dispatchdbg.ops.precision import roundoff
from dispatchdbg.regions import cut
from dispatchdbg.regions.call import RegionCall
from dispatchdbg.regions.check import RegionCheck
from dispatchdbg.regions.compiler import Compiled
from dispatchdbg.regions.eager import OpFailed, Place
from dispatchdbg.regions.findings import event_at, part_of
from dispatchdbg.regions.single_ops import custom_calls, unlike_its_fake
from dispatchdbg.replay.ipc.messages import Send
from dispatchdbg.replay.isolate.messages import Symptom
from dispatchdbg.replay.narrow import stale
from dispatchdbg.replay.narrow.messages import LoadedRegion, Variant
from dispatchdbg.replay.runtime.digests import are_close
from dispatchdbg.replay.runtime.replayer import DeviceDied, Replayer, Skipped
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

_MOST_LINES = 6
_DRIFT = 64  # roundings, between eager and compiled code
# Each turns one optimization off. They are tried where this torch has them, and the region has them on.
_OPTIMIZATIONS = {
    "inductor.pattern_matcher": False,
    "inductor.split_reductions": False,
    "inductor.layout_optimization": False,
    "inductor.inplace_buffers": False,
    "inductor.max_fusion_size": 1,
}
_FOR_THE_CPU = {"inductor.cpp.simdlen": 1}
_FOR_RANDOM_OPS = {"inductor.fallback_random": True}


class RegionWorker:
    """Serves requests about one call of a region. It owns that call, from one `load` to the next."""

    def __init__(self, trace: Trace, setup: Setup, send: Send) -> None:
        self.trace, self._setup, self._send = trace, setup, send

    def load(self, index: int) -> LoadedRegion:
        gc.collect()  # a finished replay still holds its tensors, in cycles
        replayer, event = Replayer(self.trace, self._setup), self.trace.event(index)
        try:
            self.event = replayer.advance_to(event)
            self.call = replayer.prepare_region(self.event).call
        except Skipped as skip:
            raise UsageError(f"{event.name} ({event.place}) cannot be replayed: {skip.reason.value.what}") from None
        except DeviceDied as error:
            raise UsageError(f"an earlier op killed the device before {event.name} ({event.place}): {error}") from None
        self._whole, graph = replayer.regions.compiled(self.call), self.call.graph
        return LoadedRegion(len(graph.nodes), bool(graph.hints), self._options())

    def _options(self) -> list[dict[str, Any]]:
        """First the defaults of what the program had changed."""
        graph, changes = self.call.graph, dict[str, Any]()
        for name, value in graph.compiler.items():
            part, _, option = name.partition(".")
            config = compiler_compat.CONFIGS.get(part)
            if (
                config
                and option in compiler_compat.options_of(config)
                and value != (default := compiler_compat.default_of(config, option))
            ):
                changes[name] = default
        changes |= (_FOR_RANDOM_OPS if graph.draws else {}) | _OPTIMIZATIONS
        changes |= _FOR_THE_CPU if self.call.device.type == "cpu" else {}
        return [{name: value} for name, value in changes.items() if graph.compiler.get(name, value) != value]

    def variant(self, variant: Variant) -> tuple[RegionCall, Compiled]:
        if variant == Variant():
            return self.call, self._whole
        call = self.call
        if variant.kept is not None:
            outputs = cut.live_results(call, variant.kept) if variant.outputs is None else variant.outputs
            call = cut.cut(call, variant.kept, outputs, dynamic=not variant.static)
        return call, Compiled(variant.backend, variant.options, static=variant.static)

    def outputs(self, kept: list[int]) -> list[int]:
        return cut.live_results(self.call, kept)

    def attempt(self, variant: list[Any]) -> dict[str, Any]:
        try:
            return asdict(self._symptom(*self.variant(Variant(*variant))))
        except Exception as error:  # in making the inputs, or in the reference
            if self._setup.backend(self.call.device).error():
                raise
            return asdict(Symptom(unchecked=describe(error), text="could not be tried"))

    def _symptom(self, call: RegionCall, compiled: Compiled) -> Symptom:
        backend = self._setup.backend(call.device)
        compiled.run_op_by_op(call)  # what fails here too is no fault of the compiler's
        self._send(running=True)
        try:
            outputs, log = compiled.run(call)
            backend.synchronize()
        except Exception as error:
            if death := backend.error():
                return Symptom(FindingKind.DEVICE_FAULT, death, f"kills the device's context: {death}")
            return Symptom(FindingKind.OP_ERROR, re.sub(r"\d+", "#", describe(error)), f"raises {describe(error)}")
        check = RegionCheck(call, log)
        judgement = check.judge(outputs)
        self._send(running=False)  # code that corrupts the heap may die only now
        if judgement.mismatch:
            return Symptom(FindingKind.WRONG_RESULT, "values", judgement.mismatch.headline)
        if found := check.aliasing(outputs):
            return Symptom(FindingKind.WRONG_RESULT, "aliasing", check.aliasing_text(*found))
        return Symptom()

    def place(self, kept: list[int]) -> dict[str, Any]:
        """A finding that has only the place of these nodes: that of the likeliest, and the other lines as related."""
        nodes = [self.call.graph.nodes[at] for at in kept]
        # The last op is where the values go wrong. Those before it only make the compiler take that path.
        last = max(reversed(nodes), key=lambda node: (node.draws, not self._is_view(node)))
        culprit, fake = self._wrong_fake(nodes) or (last, None)
        event, *others = (
            event_at(self.event, self.call.graph, Place(node, node.op, self.call.tangents is not None))
            for node in (culprit, *nodes)
        )
        finding = Finding.at(event, FindingKind.WRONG_RESULT, "")
        lines = {(one.file, one.line): one for one in others if (one.file, one.line) != (event.file, event.line)}
        finding.related += [Related.at(one, "fused", f"with {one.name}") for one in list(lines.values())[-_MOST_LINES:]]
        finding.related.append(part_of(self.event))
        finding.evidence = {
            "nodes": [short_name(node.op) for node in nodes],
            "random_nodes": sum(node.draws for node in nodes),
        } | ({"fake": fake} if fake else {})
        return finding.to_json()

    def _is_view(self, node: Node) -> bool:
        op = self.call.program.operator(node.op)
        return op is not None and op.role == Role.VIEW

    def _wrong_fake(self, nodes: list[Node]) -> tuple[Node, str] | None:
        """One of these nodes that is a custom op whose fake function misleads the compiler, and how it does."""
        with contextlib.suppress(OpFailed, RuntimeError):
            for place, inner in () if self.call.graph.is_built_in else custom_calls(self.call, None):
                if place.node in nodes and place.op == place.node.op and (text := unlike_its_fake(inner)):
                    return place.node, text
        return None

    def stale(self, wrong: list[str]) -> tuple[int, str] | None:
        """The node that a missing guard makes wrong, and how."""
        refs = [ref for ref in self.event.outputs if ref.name in wrong]

        def is_recorded(outputs: Outputs) -> bool:
            return all(self._has_digest_of(ref, outputs[ref.name]) for ref in refs)

        others = [program.graph for program in self._setup.programs.values()]
        guess = None if self.call.graph.draws else stale.confirmed(self.call, others, is_recorded)
        return (guess.node, guess.text) if guess else None

    def _has_digest_of(self, ref: TensorRef, tensor: torch.Tensor) -> bool:
        if ref.digest is None or (tensor.shape, dtype_name(tensor.dtype)) != (ref.shape, ref.dtype):
            return False
        return are_close(ref.digest, self._setup.digest(tensor), ref.numel, _DRIFT * roundoff(tensor.dtype))

    def suspects(self, wrong: list[str]) -> list[int]:
        """With no compiler to ask: the nodes that lead to the wrong outputs or gradients, and to no right one."""
        graph = self.call.graph
        if not all(name[0].isdigit() for name in wrong):
            return []
        if self.call.tangents is None:
            sources = [set(graph.leading_to(output)) for output in graph.outputs]
        else:
            sources = [set(graph.following(item.value) if item.requires_grad else ()) for item in graph.inputs]
        positions = set(map(position_in, wrong))
        right = set().union(*(nodes for at, nodes in enumerate(sources) if at not in positions))
        return sorted(set.intersection(*(sources[at] for at in positions)) - right)
