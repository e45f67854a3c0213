"""Running recorded ops again in float64, under autograd.

Each op has its own copy of the inputs that the replay gave it. Where an input was written by an op that ran here, the
float64 result takes the place of that copy. Storages link the two, so views and in-place writes need no rules.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch

from dispatchdbg import torch_compat
from dispatchdbg.gradients.judge import signs, wide
from dispatchdbg.model import traits
from dispatchdbg.model.events import Event, Role, TensorRef, is_floating
from dispatchdbg.ops import reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.ops.registry import rule_for


@dataclass(eq=False)
class Step:
    """One op as the replay ran it, on the CPU. `call` is None if the replay could not run it."""

    event: Event
    call: Call | None
    outputs: Outputs

    @property
    def name(self) -> str:
        return traits.base_name(self.event.op or "")

    @property
    def reads(self) -> set[int]:
        return {ref.storage for ref in self.event.inputs if ref.is_read}


class NotDifferentiable(Exception):
    """The message says why, as the end of a sentence."""


def slots(ref: TensorRef) -> int:
    """How many real numbers its storage holds."""
    return ref.nbytes // ref.itemsize * (2 if _is_complex(ref) else 1)


def _is_complex(ref: TensorRef) -> bool:
    return ref.dtype.startswith("complex")


def _layout(ref: TensorRef) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    if _is_complex(ref):
        return (*ref.shape, 2), (*(2 * step for step in ref.stride), 1), 2 * ref.offset
    return ref.shape, ref.stride, ref.offset


def view(flat: torch.Tensor, ref: TensorRef) -> torch.Tensor:
    """Of a storage's numbers, those of one tensor."""
    values = flat.as_strided(*_layout(ref))
    values = torch.view_as_complex(values.contiguous()) if _is_complex(ref) else values
    values = values.conj() if "conj" in ref.traits else values
    return -values if "neg" in ref.traits else values


def _as_stored(values: torch.Tensor, ref: TensorRef) -> torch.Tensor:
    values = -values if "neg" in ref.traits else values
    values = values.conj() if "conj" in ref.traits else values
    return torch.view_as_real(values.resolve_conj()) if _is_complex(ref) else values


def spread(values: torch.Tensor, ref: TensorRef) -> torch.Tensor:
    """A tensor's gradient as its storage's. Elements that share memory add up."""
    positions = torch.arange(slots(ref)).as_strided(*_layout(ref)).reshape(-1)
    return torch.zeros(slots(ref), dtype=torch.float64).index_add_(0, positions, _as_stored(values, ref).reshape(-1))


def _kind(ref: TensorRef) -> tuple[bool, int]:
    return is_floating(ref.dtype), slots(ref)


class Evaluation:
    """One run. `shifts` are added to the storages of inputs, and `noise` is the relative error given to constants."""

    def __init__(self, shifts: dict[int, torch.Tensor]) -> None:
        self._shifts, self.noise = shifts, 0.0
        # By storage: its kind, its numbers here, and those of the replay that they stand for.
        self._written: dict[int, tuple[tuple[bool, int], torch.Tensor, torch.Tensor]] = {}

    def fork(self, noise: float = 0.0) -> "Evaluation":
        other = Evaluation(self._shifts)
        other._written, other.noise = dict(self._written), noise
        return other

    def read(self, ref: TensorRef, replayed: torch.Tensor) -> torch.Tensor:
        values = constant = wide(replayed) if is_inexact(replayed.dtype) else replayed
        if self.noise and is_inexact(replayed.dtype):
            values = values * (1 + self.noise * signs(values, ref.storage))
        if is_inexact(replayed.dtype) and ref.storage in self._shifts and len(self._shifts[ref.storage]) == slots(ref):
            values = values + view(self._shifts[ref.storage], ref)
        if ref.storage in self._written and self._written[ref.storage][0] == _kind(ref):
            _, ours, theirs = self._written[ref.storage]
            # Bytes that no op here has written, or that something has changed since, keep the replay's values.
            is_ours = view(theirs, ref) == constant
            values = view(ours, ref) if bool(is_ours.all()) else torch.where(is_ours, view(ours, ref), values)
        return values

    def _write(self, ref: TensorRef, values: torch.Tensor, replayed: torch.Tensor) -> None:
        replayed = wide(replayed) if is_inexact(replayed.dtype) else replayed
        new = [_as_stored(one.to(replayed.dtype).reshape(ref.shape), ref) for one in (values, replayed)]
        if ref.fills_storage and sorted(ref.stride, reverse=True) == list(ref.stride):
            flats = [one.reshape(-1) for one in new]
        else:
            known = self._written.get(ref.storage)
            blank = new[1].new_full([slots(ref)], torch.nan if is_floating(ref.dtype) else 0)
            old = known[1:] if known and known[0] == _kind(ref) else (blank, blank)
            positions = torch.arange(slots(ref)).as_strided(*_layout(ref)).reshape(-1)
            flats = [flat.index_put((positions,), one.reshape(-1)) for flat, one in zip(old, new, strict=True)]
        self._written[ref.storage] = (_kind(ref), flats[0], flats[1])

    def run(self, steps: Iterable[Step], skipped: Collection[str] = ()) -> None:
        """An op that cannot run here keeps the replay's results. One that is `skipped` returns its first input."""
        for step in steps:
            results = self._results(step, skipped) if step.call else {}
            for ref in step.event.outputs:
                if ref.storage and ref.name in step.outputs:
                    replayed = step.outputs[ref.name]
                    ours = results.get(ref.name)
                    self._write(ref, ours if ours is not None and ours.numel() == ref.numel else replayed, replayed)
                else:
                    self._written.pop(ref.storage, None)

    def _results(self, step: Step, skipped: Collection[str]) -> Outputs:
        assert step.call
        refs, given = {ref.name: ref for ref in step.event.inputs if ref.is_read}, dict(step.call.tensors())
        narrow = rule_for(step.call.op).narrow

        def substitute(name: str, widened: torch.Tensor) -> torch.Tensor:
            is_linked = name in refs and name not in narrow and refs[name].shape == widened.shape
            return self.read(refs[name], given[name]) if is_linked else widened

        call = reference.widen(step.call, step.outputs).map_leaves(substitute)
        if step.name in skipped:
            return {step.event.outputs[0].name: call.first}
        if step.name == "native_dropout" and call["train"] is not False:
            return {"0": call.first * step.outputs["1"] / (1 - call["p"] if call["p"] < 1 else 1)}
        if call.draws:
            if step.name == "normal" and any(refs):  # the same draw, scaled and moved
                mean, deviation = (given.get(name, step.call[name]) for name in ("mean", "std"))
                return {"0": call["mean"] + call["std"] * (step.outputs["0"] - mean) / deviation}
            return {}
        return _compute(call)


def _compute(call: Call) -> Outputs:
    op = call.op
    if op.role == Role.OPAQUE and not rule_for(op).reference:
        if call.through:  # a kernel has no float64 form on the CPU
            raise NotDifferentiable("it launches a kernel that has no reference")
        # Below autograd, which would use the very backward that is in question. A Python body is then differentiated.
        return replace(call, through=partial(torch_compat.call_on_cpu, op.func)).run_on_copies()
    outs = [name for name, parameter in op.parameters.items() if parameter.is_out]
    if outs and op.role == Role.COMPUTE:  # autograd refuses `out`
        result = getattr(torch.ops.aten, op.base)(
            **{name: one for name, one in call.arguments.items() if name not in outs}
        )
        return dict(zip(outs, result if isinstance(result, tuple) else (result,), strict=False))
    if op.role == Role.COMPUTE:
        try:
            return call.run_on_copies()
        except (RuntimeError, TypeError, ValueError):  # it has no CPU kernel in float64
            pass
    return reference.expected_outputs(call)
