"""What the replay keeps of one call of a custom function, and what its ops' names and data flow say of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import torch

from dispatchdbg.analysis.backward.derivatives import ancestors
from dispatchdbg.analysis.backward.spans import FunctionCall
from dispatchdbg.gradients import intent
from dispatchdbg.gradients.judge import FLOAT32, Incoming, wide
from dispatchdbg.model.events import Event, Role, TensorRef, is_floating
from dispatchdbg.ops.arguments import DTYPES
from dispatchdbg.ops.call import Outputs
from dispatchdbg.ops.precision import Precision, roundoff
from dispatchdbg.replay.backward.float64 import Step

_KINKS = intent.CLAMPS | {"relu", "threshold", "maximum", "minimum", "gt", "ge", "lt", "le", "topk", "sort"}
_SELECTS = frozenset({"max", "min", "amax", "amin"})
_UNIFORM = frozenset({"rand", "rand_like", "uniform"})
_EIGHT_BITS = ("float8_e4m3", "float8_e5m2")


@dataclass
class Tape:
    """Its tensors are copies on the CPU. One that the replay lacks is missing."""

    call: FunctionCall
    forward: list[Step] = field(default_factory=list)
    backward: list[Step] = field(default_factory=list)
    host_reads: list[Event] = field(default_factory=list)  # of the forward, with no op
    inputs: Outputs = field(default_factory=dict)  # those that need a gradient
    outputs: Outputs = field(default_factory=dict)
    incoming: Incoming = field(default_factory=lambda: Incoming({}, {}))
    returned: Outputs = field(default_factory=dict)
    obstacle: str | None = None  # to checking it

    @cached_property
    def to_outputs(self) -> list[Step]:
        """The forward's ops that its outputs depend on."""
        return leading_to(self.forward, self.call.forward.end.inputs)

    @property
    def unit(self) -> float:
        """One rounding, in the coarsest precision of its ops."""
        events = [step.event for step in (*self.forward, *self.backward)] + [*self.call.forward, *self.call.backward]
        dtypes = {ref.dtype for event in events for ref in (*event.inputs, *event.outputs) if ref.dtype in DTYPES}
        coarsest = max((roundoff(DTYPES[name]) for name in dtypes if not name.startswith("float8")), default=0.0)
        for cast in filter(_casts_to_float8, descendants(self.to_outputs, self.call.differentiable)[0]):
            coarsest = max(coarsest, roundoff(DTYPES[cast.event.outputs[0].dtype]))
        settings = {event.flags: event for event in events}.values()
        return max(coarsest, FLOAT32, *(Precision.of_any_op(event.settings).float32 for event in settings))


def descendants(steps: list[Step], refs: Iterable[TensorRef]) -> tuple[list[Step], set[int]]:
    """The steps that depend on some tensors, or that overwrite what does, and the storages that they write."""
    storages, found = {ref.storage for ref in refs}, []
    for step in steps:
        written = {ref.storage for ref in step.event.outputs}
        if storages & (step.reads | written):
            found.append(step)
            storages |= written
    return found, storages


def leading_to(steps: list[Step], refs: Iterable[TensorRef]) -> list[Step]:
    wanted = {event.index for event in ancestors([step.event for step in steps], refs)}
    return [step for step in steps if step.event.index in wanted]


def rounds(step: Step) -> bool:
    """By its name, by a cast to integers or eight bits, or by working on a number's bits."""
    if step.name in intent.ROUNDS or step.event.arguments.get("rounding_mode"):
        return True
    if step.name not in ("_to_copy", "copy") or not any(
        is_floating(ref.dtype) for ref in step.event.inputs if ref.is_read
    ):
        return False
    return any(ref.dtype != "bool" and (ref.itemsize == 1 or not is_floating(ref.dtype)) for ref in step.event.outputs)


def _casts_to_float8(step: Step) -> bool:
    return rounds(step) and step.event.outputs[0].dtype.startswith(_EIGHT_BITS)


def _result(step: Step) -> tuple[object, ...]:
    """It is the same for an op that the backward runs again."""
    return tuple(ref.digest.hash if ref.digest else step for ref in step.event.outputs)


def quantizes(tape: Tape, path: list[Step], ref: TensorRef) -> bool:
    """Whether rounding in the forward makes the derivative by one input the wrong thing to ask for."""
    own = set(descendants(path, [ref])[0])
    if reinterprets(path, tape.call.differentiable) or any(rounds(one) and not _casts_to_float8(one) for one in own):
        return True
    # Eight bits are a precision like any other, unless the cast is the function's purpose.
    if any(map(_casts_to_float8, own)) and (
        any(one.dtype.startswith(_EIGHT_BITS) for one in tape.call.forward.end.inputs)
        or (
            ref.name in tape.returned
            and intent.is_straight_through(wide(tape.returned[ref.name]), tape.incoming.values, masked=True)
        )
    ):
        return True
    # The forward rounds another operand, and the backward takes that operand as it was before.
    returned = [one for one in tape.call.backward.end.inputs if one.name == ref.name]
    used = leading_to([*tape.forward, *tape.backward], returned)
    results, reads = set(map(_result, used)), {storage for step in used for storage in step.reads}
    others = [step for step in tape.to_outputs if step not in own and not draws(step) and _result(step) not in results]
    skipped = [step for step in others if rounds(step) or step.name in ("sign", "sgn")]
    sources = leading_to(tape.to_outputs, [one for step in skipped for one in step.event.outputs])
    return any(reads & step.reads for step in sources)


def reinterprets(steps: list[Step], inputs: Iterable[TensorRef]) -> bool:
    """Whether some memory is read as floats and as integers."""
    refs = [*inputs, *(ref for step in steps for ref in (*step.event.inputs, *step.event.outputs))]
    return len({(ref.storage, is_floating(ref.dtype)) for ref in refs}) > len({ref.storage for ref in refs})


def decides(step: Step) -> bool:
    return step.name in intent.DECIDES


def draws(step: Step) -> bool:
    return step.call is not None and step.call.draws


def is_opaque(step: Step) -> bool:
    return step.event.role == Role.OPAQUE


def has_flats(path: list[Step]) -> bool:
    """A maximum counts only as the result, since a softmax subtracts one to no effect."""
    return any(step.name in _KINKS for step in path) or any(step.name in _SELECTS for step in path[-1:])


def reruns_forward(tape: Tape) -> bool:
    """Whether its backward runs some of the forward's lines again, and then autograd on them."""
    lines, events = (
        {(step.event.file, step.event.line) for step in tape.forward},
        [step.event for step in tape.backward],
    )
    is_nested = any((event.forward or 0) > tape.call.backward.begin.index for event in events)
    return is_nested and any((event.file, event.line) in lines for event in events)


def excuse(tape: Tape, path: list[Step], backward: list[Step]) -> str | None:
    """What the ops alone show of a backward that differs on purpose. `path` leads from the inputs to the outputs."""
    call, returned = tape.call, [ref for step in backward[-1:] for ref in step.event.outputs]
    if any(step.name in intent.CLIPS or rounds(step) for step in descendants(backward, call.backward.begin.inputs)[0]):
        return intent.CLIPS_GRADIENT
    drawn, steps = [step for step in backward if draws(step)], [*tape.forward, *backward]
    random = {*drawn, *descendants(backward, [ref for step in drawn for ref in step.event.outputs])[0]}
    from_arguments = set(descendants(steps, call.forward.begin.inputs)[0])
    # A mask of random numbers is rounded too, and compresses nothing.
    data = from_arguments | (set(backward) - random)
    shared = set(map(_result, tape.to_outputs))  # nor does a rounding that the outputs have too
    if any(rounds(step) and step in data and _result(step) not in shared for step in leading_to(steps, returned)):
        return "it works from tensors that were compressed to save memory"
    if drawn and not any(map(draws, tape.forward)):
        return "it is a random estimate"
    if drawn and all(map(_is_weight_per_sample, drawn)) and not any(rounds(one) or decides(one) for one in random):
        return "it weights each sample by a new random number, as shake-shake does"
    unused = {ref.storage for ref in call.forward.begin.inputs if is_floating(ref.dtype)}
    unused -= {storage for step in tape.to_outputs for storage in step.reads}
    if any(step.reads & unused for step in backward):
        return "it uses an argument that the forward's result does not depend on, as feedback alignment does"
    if reruns_forward(tape):
        return "it runs autograd on the forward's own code, as checkpointing and reversible layers do"
    if _converges(path):
        return "its forward iterates toward a solution, and it may differentiate that solution and not the steps"
    return None


def _is_weight_per_sample(draw: Step) -> bool:
    return draw.name in _UNIFORM and all(sum(size > 1 for size in ref.shape) <= 1 for ref in draw.event.outputs)


def _converges(path: list[Step]) -> bool:
    """Whether the last op of a loop moves less and less."""
    loops: dict[object, list[torch.Tensor]] = {}
    for step in path:
        for tensor in list(step.outputs.values())[:1]:
            key = (step.event.op, step.event.file, step.event.line, tensor.shape)
            loops[key] = [*loops.pop(key, ()), tensor]
    last = next((values for values in reversed(loops.values()) if len(values) >= intent.LEAST_ITERATIONS), [])
    for period in (1, 2, 3) if last else ():  # a line may have the same op several times
        moves = [float((wide(one) - wide(other)).norm()) for one, other in pairwise(last[::-1][::period])]
        if len(moves) >= intent.LEAST_ITERATIONS - 1 and 3 * moves[0] < moves[-1] and moves[0] <= min(moves):
            return True
    return False
