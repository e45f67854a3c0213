"""Where custom autograd functions and checkpointed blocks begin and end, in forward and in backward."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import BEGIN, Boundary
from dispatchdbg.record.callsite.functions import Application, Definition, FunctionObserver, definition_of
from dispatchdbg.record.callsite.sites import Resume
from dispatchdbg.record.core import BACKWARD, Position, Site
from dispatchdbg.record.hooks.front_end import FrontEnd

Tensors = dict[str, torch.Tensor]
_CALL = "dispatchdbg"  # a key in the metadata of an autograd node


class AutogradHooks:
    """Writes the boundaries, and gives a backward or a recomputation the stack and the module of its forward."""

    def __init__(self, front_end: FrontEnd, observer: FunctionObserver | None = None) -> None:
        self._front_end, self._recorder, self._session = front_end, front_end.recorder, front_end.session
        self._observer = observer or FunctionObserver()
        self._functions: weakref.WeakKeyDictionary[type, Definition | None] = weakref.WeakKeyDictionary()
        self._calls: weakref.WeakKeyDictionary[Any, Application] = weakref.WeakKeyDictionary()  # by autograd node
        self._unseen: set[str] = set()  # functions that the trace has a note on

    def _is_recording(self) -> bool:
        return self._front_end.is_recording_here() and not (
            self._recorder.current_index is not None
            or self._recorder.is_capturing_a_graph
            or torch_compat.is_transforming()
        )

    def _mark(self, boundary: Boundary, at: Position, tensors: Tensors, **detail: Any) -> int:
        with torch_compat.no_torch_function():
            return self._recorder.memory.note_boundary(boundary, tensors, at, **detail)

    def _definition(self, function: Any) -> Definition | None:
        if function not in self._functions:
            self._functions[function] = definition_of(function)
        return self._functions[function]

    def _here(self) -> tuple[Position, Resume]:
        locator, frame = self._front_end.locator, sys._getframe()
        return locator.position(frame), locator.sites.resumption(frame)

    def function_applied(self, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is torch.utils.checkpoint.CheckpointFunction and args and not kwargs:
            return self._checkpoint_reentrant(original, *args)
        if (call := self._begin_forward(function, args, kwargs)) is None:
            return original(*args, **kwargs)
        result = None
        try:
            return (result := original(*args, **kwargs))
        finally:
            self._end_forward(call, result)

    def _begin_forward(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Application | None:
        if not torch.is_grad_enabled():
            return None
        with self._session.guarded(), torch_compat.no_torch_function():
            if (known := self._definition(function)) is None or not self._is_recording():
                return None
            names = [*known.parameters, *(f"argument {at}" for at in range(len(known.parameters), len(args)))]
            tensors = _tensors(names, args)
            if not (wanted := [name for name, tensor in tensors.items() if tensor.requires_grad]):
                return None
            at, resume = self._here()
            detail = {"function": known.name, "library": known.library, "differentiable": wanted}
            call = Application(self._mark(Boundary.FORWARD, at, tensors, **detail), names, at.site, resume)
            self._observer.forward_began(function, call, args, kwargs)
            return call
        return None

    def _end_forward(self, call: Application, result: Any) -> None:
        if not self._session.recording:
            return
        with self._session.guarded(), torch_compat.no_torch_function():
            outputs = _differentiable(result)
            node = next((tensor.grad_fn for tensor in outputs.values()), None)
            base = torch_compat.base_of(next(iter(outputs.values()), None))
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                self._calls[node] = call
            elif base is not None and base.grad_fn:  # it wrote a view, so its node is hidden inside one of the base's
                base.grad_fn.metadata[_CALL] = _InPlace()
                node = base.grad_fn.metadata[_CALL]
                self._calls[node] = call
            self._end(call.begin, call.site, outputs)
            self._observer.forward_ended(call, node, outputs)

    def _end(self, begin: int, site: Site, tensors: Tensors) -> None:
        at = self._front_end.locator.position(sys._getframe())
        self._mark(Boundary.END, Position(site, at.phase, at.forward, at.step), tensors, **{BEGIN: begin})

    def backward_called(self, original: Callable[..., Any], node: Any, /, *gradients: Any) -> Any:
        if not self._is_recording() or any(map(_is_stand_in, gradients)):
            return original(node, *gradients)
        key = node if node in self._calls else _InPlace.running()
        if key is None or (call := self._calls.get(key)) is None:
            self._note_unseen_forward(torch_compat.function_of(node))
            return original(node, *gradients)
        at, begin = Position(call.site, BACKWARD, call.begin, self._recorder.step), None
        with self._session.guarded():
            incoming = _tensors(count(), gradients)
            begin = self._mark(Boundary.BACKWARD, at, incoming)
            self._observer.backward_began(key, incoming)
        result = call.resume(original, node, *gradients)
        if begin is not None and self._session.recording:
            with self._session.guarded():
                returned = _tensors(call.names, _as_tuple(result))
                self._mark(Boundary.END, at, returned, **{BEGIN: begin}, **self._observer.backward_ended(key, returned))
        return result

    def _note_unseen_forward(self, function: Any) -> None:
        with self._session.guarded():
            if (known := self._definition(function)) and known.name not in self._unseen:
                self._unseen.add(known.name)
                note = f"a backward of {known.name} was not compared with its forward, whose call was not recorded"
                self._session.journal.update_metadata(notes=[note])

    def checkpointed(self, original: Callable[..., Iterator[Any]], block: Any, /, *args: Any, **kwargs: Any) -> Any:
        """torch runs the block between this generator's two steps, and gives it the block only to recompute it."""
        call = self._begin_checkpoint()
        try:
            yield from original(partial(self._recompute, call, block) if call else block, *args, **kwargs)
        finally:
            self._end_block(call and call.begin, call, None)

    def _checkpoint_reentrant(self, original: Callable[..., Any], block: Any, /, *args: Any) -> Any:
        call, result = self._begin_checkpoint(), None
        try:
            return (
                result := original(_SecondTime(block, partial(self._recompute, call, block)) if call else block, *args)
            )
        finally:
            self._end_block(call and call.begin, call, result)

    def _begin_checkpoint(self) -> Application | None:
        with self._session.guarded():
            if torch.is_grad_enabled() and self._is_recording():
                at, resume = self._here()
                return Application(self._mark(Boundary.CHECKPOINT, at, {}), (), at.site, resume)
        return None

    def _recompute(self, call: Application, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_recording():
            return block(*args, **kwargs)
        at, begin, result = Position(call.site, BACKWARD, call.begin, self._recorder.step), None, None
        with self._session.guarded():
            begin = self._mark(Boundary.RECOMPUTATION, at, {})
        try:
            return (result := call.resume(block, *args, **kwargs))
        finally:  # torch stops a recomputation early by an exception
            self._end_block(begin, call, result)

    def _end_block(self, begin: int | None, call: Application | None, result: Any) -> None:
        if call and begin is not None and self._session.recording:
            with self._session.guarded():
                self._end(begin, call.site, _differentiable(result))


class _InPlace:
    """Stands for the node of a function that marked a view as dirty. The `CopySlices` that wraps that node holds it."""

    @staticmethod
    def running() -> Any:
        return getattr(torch_compat.current_autograd_node(), "metadata", {}).get(_CALL)


class _SecondTime:
    """Reentrant checkpointing calls one function for the first run and for the recomputations."""

    def __init__(self, first: Callable[..., Any], later: Callable[..., Any]) -> None:
        self._next, self._later = first, later

    def __call__(self, *args: Any) -> Any:
        run, self._next = self._next, self._later
        return run(*args)


def _as_tuple(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple) else (result,)


def _tensors(names: Iterable[object], values: Sequence[Any]) -> Tensors:
    pairs = zip(names, values, strict=False)
    return {str(name): value for name, value in pairs if isinstance(value, torch.Tensor) and not _is_stand_in(value)}


def _is_stand_in(value: Any) -> bool:
    """Such as a gradient under `is_grads_batched`. It has no memory to describe."""
    return isinstance(value, torch.Tensor) and torch_compat.is_transformed(value)


def _differentiable(result: Any) -> Tensors:
    with torch_compat.no_torch_function():
        return {name: one for name, one in _tensors(count(), _as_tuple(result)).items() if one.requires_grad}


# Dynamo must leave these alone, and still compile the program's own forward, as it would with no recording.
for _passing in (AutogradHooks.function_applied, AutogradHooks._checkpoint_reentrant, _SecondTime.__call__):
    torch_compat.hide_from_dynamo(_passing, with_callees=False)
for _own in (
    AutogradHooks._begin_forward,
    AutogradHooks._end_forward,
    AutogradHooks._begin_checkpoint,
    AutogradHooks._end_block,
):
    torch_compat.hide_from_dynamo(_own)
