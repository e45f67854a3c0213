"""Checks of a custom op or a kernel with no definition: it agrees with itself, and keeps to its tensors."""

import re
from collections.abc import Callable

import torch

from dispatchdbg.model.events import Access, Event
from dispatchdbg.model.findings import Finding, FindingKind
from dispatchdbg.ops import kernels, mismatch
from dispatchdbg.ops.arithmetic import same
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.generators import drawing_from, random_state
from dispatchdbg.ops.precision import is_inexact, roundoff
from dispatchdbg.replay.runtime.margins import WithMargins

_NAMES_A_STRIDE = re.compile(r"stride|pitch|^ld[a-z]?$", re.IGNORECASE)
_LEAST_DIFFERENCE = 0.01  # of a tensor's largest element. Another order of summing explains less


class Consistency:
    """Make it before the call runs. `run` executes a call in the event's place."""

    def __init__(self, event: Event, call: Call, device: torch.device, run: Callable[[Call], Outputs]) -> None:
        self._event, self._call, self._device, self._run = event, call, device, run
        self._launch, self._has_drawn = kernels.launch_of(call), False

    def examine(self) -> Finding | str | None:
        """A finding, or a note on what could not be decided."""
        tensors = dict(self._call.tensors())
        if not all(one.layout == torch.strided and not (one.is_conj() or one.is_neg()) for one in tensors.values()):
            return None
        placed = WithMargins.of(self._call)
        first = self._outputs(placed.call)
        if finding := self._stray_write(placed):
            return finding
        if self._has_drawn or self._call.op.random:
            return None
        if found := _difference(first, self._outputs(WithMargins.of(self._call).call)):
            return self._of_two_results(found)
        return self._of_layout(first, tensors)

    def _outputs(self, call: Call) -> Outputs:
        with drawing_from(self._device, None):
            before, outputs = random_state(self._device), self._run(call)
            after = random_state(self._device)
        self._has_drawn |= before is not None and after is not None and not torch.equal(before, after)
        return {name: tensor.clone() for name, tensor in outputs.items() if tensor.layout == torch.strided}

    def _stray_write(self, placed: WithMargins) -> Finding | None:
        written = {placed.blocks[name][0] for name, _ in self._call.tensors(Access.WRITE, Access.UPDATE)}
        for name, (block, _) in placed.blocks.items():
            if stray := placed.stray_write(name):
                side, count = stray
                message = f"{self._event.name} writes {count:,} bytes {side} the memory of `{name}`"
                advice = ["check its grid and masks against the size of that tensor"]
                return self._finding(FindingKind.OUT_OF_BOUNDS, message, help=advice, evidence={"tensor": name})
            if block not in written and not self._launch and placed.has_changed(name):
                message = f"{self._event.name} changes `{name}`, which its schema says it only reads"
                advice = [
                    f"list {name.partition('[')[0]!r} in its mutates_args, or work on a clone: "
                    "autograd and torch.compile count on that"
                ]
                return self._finding(FindingKind.CORRUPTED_TENSOR, message, help=advice, evidence={"tensor": name})
        return None

    def _of_two_results(self, found: mismatch.Mismatch) -> Finding | str:
        # An op may keep state of its own, and atomic additions may hand out places in any order.
        if self._launch is None or "atomic" in self._launch.kernel.src:
            return f"gave two results for the same inputs: the second {found.headline}"
        message = f"{self._event.name} gives two results for the same inputs: the second {found.headline}"
        advice = ["look for programs that write the same element, or that read what another one writes"]
        return self._finding(
            FindingKind.UNSTABLE_RESULT, message, details=found.details, evidence=found.evidence, help=advice
        )

    def _of_layout(self, first: Outputs, tensors: Outputs) -> Finding | str | None:
        strided = {name: one for name, one in tensors.items() if not one.is_contiguous()}
        is_aliased = len({one.untyped_storage() for one in tensors.values()}) < len(tensors)
        scalars = self._launch.scalars if self._launch else self._call.arguments
        numbers = {name: value for name, value in scalars.items() if type(value) is int}
        if not strided or is_aliased or any(map(_NAMES_A_STRIDE.search, numbers)):
            return None
        # A block that ends too soon must not make it fault, so these get margins too.
        dense = WithMargins.of(self._call.map(lambda _, one: one.clone(memory_format=torch.contiguous_format))).call
        steps = {
            step for one in strided.values() for step, size in zip(one.stride(), one.shape, strict=True) if size > 1
        }
        if told := [
            name for name, value in numbers.items() if value > 1 and value in steps and not _is_size(value, tensors)
        ]:
            return f"was not tried on contiguous inputs, since `{told[0]}` may be a stride"
        if (found := _difference(first, self._outputs(dense))) is None:
            return None
        name, tensor = next(iter(strided.items()))
        layout = f"`{name}` has the shape {list(tensor.shape)} and the strides {list(tensor.stride())}"
        if tensor.dim() >= 4 and tensor.movedim(1, -1).is_contiguous():  # a kernel may be written for that layout alone
            return f"gives another result on contiguous copies of its channels-last inputs: {layout}"
        message = f"{self._event.name} takes its inputs for contiguous: against contiguous copies, it {found.headline}"
        finding = self._finding(FindingKind.WRONG_RESULT, message, details=found.details, evidence=found.evidence)
        finding.evidence["stage"] = "kernel"
        finding.notes.append(f"{layout}, and it is given no stride")
        finding.help.append(f"call .contiguous() on `{name}`, or pass its strides")
        return finding

    def _finding(self, kind: FindingKind, message: str, **more: object) -> Finding:
        return Finding.at(self._event, kind, message, **more)


def _is_size(value: int, tensors: Outputs) -> bool:
    return any(value in (*one.shape, one.numel()) for one in tensors.values())


def _difference(actual: Outputs, expected: Outputs) -> mismatch.Mismatch | None:
    for name in actual.keys() & expected.keys():
        ours, theirs, label = actual[name].cpu(), expected[name].cpu(), mismatch.output_label(name, len(actual) > 1)
        if ours.shape != theirs.shape:
            return mismatch.of_shape(label, ours, theirs)
        if not ours.numel():
            continue
        wide = torch.complex128 if ours.is_complex() else torch.float64
        share = max(_LEAST_DIFFERENCE, 16 * roundoff(ours.dtype)) if is_inexact(ours.dtype) else 0.0
        ours, theirs = ours.to(wide), theirs.to(wide)
        allowed = share * theirs.abs().nan_to_num(0.0, 0.0).max()
        alike = same(ours, theirs)
        ratio = ((ours - theirs).abs() / allowed).nan_to_num(torch.inf, torch.inf).masked_fill(alike, 0)
        if bool((ratio > 1).any()):
            return mismatch.of_values(label, ours, theirs, allowed, ratio, None)
    return None
