"""Under the shadow: checking a custom backward by directional differences, where a replay cannot see into its forward.

The forward runs again, on copies. So it is done only if that forward changed nothing but its arguments and results.
"""

import contextlib
import io
import random
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import own_work
from dispatchdbg.gradients import intent
from dispatchdbg.gradients.constraints import Constraints
from dispatchdbg.gradients.judge import FLOAT32, Incoming, smallest, wide
from dispatchdbg.gradients.slopes import Slopes
from dispatchdbg.model import traits
from dispatchdbg.model.derivatives import DERIVATIVES, Agreement, Outcome
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Access, Role
from dispatchdbg.ops import dispatch
from dispatchdbg.ops.call import Outputs
from dispatchdbg.ops.generators import drawing_from, random_state
from dispatchdbg.ops.precision import roundoff
from dispatchdbg.record.callsite.functions import Application, FunctionObserver
from dispatchdbg.record.core import Observer, OpenEvent, Recorder
from dispatchdbg.regions.region import Region

_MOST_ELEMENTS = 1 << 24  # of an input or the outputs. A score of copies are held in float64
_MOST_CHECKS = 3  # of the calls from one line that are alike


@dataclass(eq=False)
class _Forward:
    """A call with copies of its arguments, and what its ops have shown."""

    run: Callable[..., Any]
    application: Application
    args: list[Any]
    differentiable: list[int]
    device: torch.device
    generators: list[tuple[torch.device, torch.Tensor | None]]
    autocast: torch.dtype | None
    own: set[int]  # the storages of its arguments
    newest: int  # a storage with a higher id is one that it made
    written: set[int] = field(default_factory=set)
    is_opaque: bool = False
    obstacle: str | None = None
    outputs: Outputs = field(default_factory=dict)
    incoming: Incoming | None = None
    clips: bool = False  # its backward does


class _Running(threading.local):
    forward: _Forward | None = None
    backward: _Forward | None = None


class BackwardShadow(Observer, FunctionObserver):
    """Owns the copies of the calls that wait for their backward."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._running = recorder, _Running()
        self._waiting: weakref.WeakKeyDictionary[Any, _Forward] = weakref.WeakKeyDictionary()  # by autograd node
        self._left: dict[object, int] = {}  # how many more calls from each line to check

    def forward_began(self, function: Any, call: Application, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        tensors = {at: value for at, value in enumerate(args) if isinstance(value, torch.Tensor)}
        storages = {self._recorder.memory.describe(one, Access.READ)[0] for one in tensors.values()}
        if kwargs or self._running.forward or 0 in storages or not self._left.setdefault(_line(call), _MOST_CHECKS):
            return
        device = next((one.device for one in tensors.values() if not one.is_cpu), torch.device("cpu"))
        with self._unrecorded():
            copies = [value.detach().clone() if at in tensors else value for at, value in enumerate(args)]
            generators = [(one, random_state(one)) for one in {device, torch.device("cpu")}]
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        wanted = [at for at, tensor in tensors.items() if tensor.requires_grad and tensor.numel()]
        run, newest = torch_compat.forward_of(function), self._recorder.memory.newest_storage
        self._running.forward = _Forward(run, call, copies, wanted, device, generators, autocast, storages, newest)

    def ended(self, event: OpenEvent, result: Any, outputs: list[torch.Tensor]) -> None:
        if (backward := self._running.backward) and traits.base_name(event.work.name) in intent.CLIPS:
            backward.clips = True
        if (forward := self._running.forward or backward) and traits.is_collective(event.work.name):
            forward.obstacle = ""  # its derivative spans other processes
        if not (forward := self._running.forward) or not event.plan.computes:
            return
        forward.is_opaque |= event.plan.role == Role.OPAQUE or any(
            "shared" in item.traits for item in event.plan.inputs
        )
        written = {self._recorder.memory.describe(one, Access.READ)[0] for one in outputs}
        forward.written |= written
        changed = {event.states[number].id for number in event.plan.written} - forward.own
        if isinstance(getattr(event.work, "subject", None), Region):
            forward.obstacle = ""
        elif any(storage <= forward.newest for storage in changed) and forward.obstacle is None:
            forward.obstacle = "its forward changes tensors that are not its arguments, so it cannot run again"

    def forward_ended(self, call: Application, node: Any, outputs: Outputs) -> None:
        if not (forward := self._running.forward) or forward.application is not call:
            return
        self._running.forward = None
        described = [self._recorder.memory.describe(one, Access.READ) for one in outputs.values()]
        is_unseen = any(
            storage not in forward.written | forward.own or "shared" in item.traits for storage, item in described
        )
        if node is None or forward.obstacle == "" or not (forward.is_opaque or is_unseen):
            self._left[_line(call)] = 0
            return
        self._left[_line(call)] -= 1
        sizes = [forward.args[at].numel() for at in forward.differentiable] + [sum(map(torch.numel, outputs.values()))]
        if max(sizes) > _MOST_ELEMENTS:
            forward.obstacle = "its tensors are too large for directional differences"
        elif not forward.obstacle:
            with self._unrecorded():
                forward.outputs = {name: wide(tensor) for name, tensor in outputs.items()}
        self._waiting[node] = forward

    def backward_began(self, node: Any, incoming: Outputs) -> None:
        if forward := self._waiting.get(node):
            self._running.backward = forward
            with self._unrecorded():
                forward.incoming = Incoming.of({name: one for name, one in incoming.items() if name in forward.outputs})

    def backward_ended(self, node: Any, returned: Outputs) -> dict[str, Any]:
        if (forward := self._waiting.pop(node, None)) is None:
            return {}
        self._running.backward = None
        if forward.obstacle is not None:
            return (
                {DERIVATIVES: [asdict(Outcome("", Agreement.UNCHECKED, forward.obstacle))]} if forward.obstacle else {}
            )
        try:
            with self._unrecorded():
                outcomes = [
                    _check(forward, at, returned.get(forward.application.names[at])) for at in forward.differentiable
                ]
        except Exception as error:  # it is the program's code
            outcomes = [Outcome("", Agreement.UNCHECKED, f"its forward raised on float32 copies ({describe(error)})")]
        if any(outcome.agreement == Agreement.WRONG for outcome in outcomes):
            self._recorder.keep_segment()
        return {DERIVATIVES: list(map(asdict, outcomes))}

    @contextlib.contextmanager
    def _unrecorded(self) -> Iterator[None]:
        with dispatch.unobserved(), own_work(), self._recorder.memory.lending():
            yield


def _line(call: Application) -> object:
    return *call.names, *call.site.stack


def _run(forward: _Forward, position: int, shift: torch.Tensor) -> Outputs:
    """In float32 at least, since differences of half-precision results are mostly rounding."""
    args = [_copy(value) if isinstance(value, torch.Tensor) else value for value in forward.args]
    args[position] = args[position].copy_(wide(args[position]) + shift)
    state = random.getstate()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            for generator in forward.generators:
                stack.enter_context(drawing_from(*generator))
            result = forward.run(*args)
    finally:
        random.setstate(state)
    results = result if isinstance(result, tuple) else (result,)
    return {name: wide(results[int(name)]) for name in forward.outputs}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype, copy=True)


def _check(forward: _Forward, position: int, returned: torch.Tensor | None) -> Outcome:
    name, point, incoming = forward.application.names[position], wide(forward.args[position]), forward.incoming
    if not (incoming and incoming.values):
        return Outcome(name, Agreement.RIGHT)
    tensors = [value for value in forward.args if isinstance(value, torch.Tensor)]
    unit = max(FLOAT32, *(roundoff(dtype) for dtype in (forward.autocast, *(one.dtype for one in tensors)) if dtype))
    slopes = Slopes(lambda shift: _run(forward, position, shift), point, Constraints(point, unit).direction)
    for output, recorded in forward.outputs.items():
        difference, size = (
            one.abs().nan_to_num(0.0, 0.0).norm() for one in (slopes.middle[output] - recorded, recorded)
        )
        if difference > max(16 * unit, 1e-3) * size:
            return Outcome(name, Agreement.UNCHECKED, "its forward gives another result when it runs again on copies")
    gradient = torch.zeros_like(point) if returned is None else wide(returned).sum_to_size(point.shape)
    comparison = slopes.compare(gradient, incoming, unit, smallest(forward.args[position].dtype))
    if comparison.fits(comparison.expected):
        return slopes.agreement(name, comparison)
    reason = intent.of_the_gradient(gradient) or intent.of_the_forward(map(wide, tensors), forward.outputs, unit)
    pattern = comparison.pattern()
    reason = reason or intent.of_the_slopes(
        slopes.ends[0][0], comparison.expected, gradient, incoming.values, has_pattern=bool(pattern)
    )
    if reason or (forward.clips and not pattern):
        return Outcome(name, Agreement.DELIBERATE, reason or intent.CLIPS_GRADIENT)
    return comparison.outcome(name, pattern, by_element=False)
