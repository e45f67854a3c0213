"""Recording which storage is which parameter, gradient, buffer, optimizer state or loss.

| When | What is named |
|---|---|
| a backward pass begins, and ends | its loss; the gradients |
| a model or an optimizer is new, a tensor has moved, a segment is new, or many events have passed | all the rest |

`.to()` and `.data =` move a tensor with no sign. So each call looks at one tensor in turn, and at all those
that moved lately. A name also holds for earlier events, so it does no harm that a move is noticed late.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import extent
from dispatchdbg.model.names import RENEWED_EVERY, Symbol, TensorRole
from dispatchdbg.record.core import Observer
from dispatchdbg.record.hooks import variables
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.record.hooks.models import Models, gradient_of

_MOST_SYMBOLS = 200_000
_FIRST_INTERVAL = 1024  # events between two full looks. It doubles
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LOSS = Symbol(TensorRole.LOSS, "", "loss")
_Span = tuple[int, int, int]  # a storage's id, and a tensor's first byte in it and the one after its last
_NOWHERE = (0, 0, 0)


@dataclass(slots=True)
class _Slot:
    symbol: Symbol
    fetch: Callable[[], Any]
    span: _Span
    has_moved: bool = False  # since the last full look
    gradient: int = -1  # the number of its gradient's symbol, once it has had one

    @property
    def of_gradient(self) -> Symbol:
        return self.symbol._replace(role=TensorRole.GRADIENT, key="")


class NameHooks(Observer):
    """Owns the trace's table of names, and knows where each named tensor was last seen."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, self._recorder, self._session = front_end, front_end.recorder, front_end.session
        self._models, self._lock, self._storage_of = Models(), threading.Lock(), self._recorder.memory.storage_of
        self._numbers: dict[Symbol, int] = {}
        self._new_symbols: list[Symbol] = []
        self._slots: dict[Symbol, _Slot] = {}
        self._parameters: list[_Slot] = []
        self._restless: list[_Slot] = []  # those that moved between two full looks
        self._in_turn: Iterator[_Slot] = iter(())
        self._segment: object = None  # in which all were last named
        self._due, self._interval = 0, _FIRST_INTERVAL
        self._sizes: dict[int, int] = {}  # of each optimizer's state
        self._last_gradient: tuple[_Slot, _Span] | None = None  # of this step
        self._has_failed = False  # as with an optimizer that is unlike any other
        self._named: list[str] = []  # what the running call will write

    def _naming(self, work: Callable[..., None], *args: object) -> None:
        """A thread that finds the lock taken goes on, and a later call names what this one would have."""
        is_wanted = self._session.recording and not self._has_failed and torch_compat.current_backward_pass() < 0
        if not (is_wanted and self._lock.acquire(blocking=False)):
            return
        try:
            with torch_compat.no_torch_function():
                work(*args)
            if self._new_symbols:
                self._session.journal.update_metadata(names=self._new_symbols)
            if text := "".join(self._named):
                self._recorder.note_names(text)
        except Exception as error:
            self._has_failed = True
            self._session.go_on_without("further names of tensors", error)
        finally:
            self._new_symbols, self._named = [], []
            self._lock.release()

    def model_called(self, root: torch.nn.Module) -> str:
        """For a module that was called from no other. Its path, if it is a part of a larger model."""
        self._naming(self._add_model, root)
        return self._models.path_of(root)

    def backward_called(self, original: Callable[..., Any], roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        # `autograd.grad` comes here too, and fills no `.grad`.
        if not (kwargs.get("accumulate_grad") and self._front_end.is_recording_here()):
            return original(roots, *args, **kwargs)
        self._naming(self._name_losses, roots)
        try:
            return original(roots, *args, **kwargs)
        finally:
            self._naming(self._after_backward)

    def step_began(self, optimizer: torch.optim.Optimizer) -> None:
        self._naming(self._before_step, optimizer)

    def step_ended(self, optimizer: torch.optim.Optimizer) -> None:
        self._naming(self._after_step, optimizer)

    def time_passed(self) -> None:
        if self._slots:
            self._naming(self._look)

    def close(self) -> None:
        if self._slots:
            self._naming(self._name_all)

    def _add_model(self, root: torch.nn.Module) -> None:
        if self._models.add_root(root):
            self._name_all()
        if not self._models.path_of(root):
            children = " ".join(key for key, _ in torch_compat.children_of(root))
            self._number_of(Symbol(TensorRole.ACTIVATION, "", type(root).__name__, children))

    def _after_backward(self) -> None:
        if not self._sizes or self._restless or not self._recorder.is_in_segment(self._segment):
            self._look()  # otherwise the optimizer's step will
        if self._parameters:  # they may be swapped for others, and back before the step
            one = self._parameters[~self._recorder.step % len(self._parameters)]
            if self._span_of(_tensor_of(one)) != one.span:
                self._name_all()
        self._name_gradients()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        last = self._last_gradient
        if self._models.add_optimizer(optimizer):
            self._name_all()
            # The others were named as backward left them, and may have been clipped since.
            self._name_gradients_of([one for one in self._parameters if one.of_gradient not in self._numbers])
        # With no backward pass, or after one, the program may have assigned them.
        if last is None or self._span_of(gradient_of(_tensor_of(last[0]))) != last[1]:
            self._name_gradients()

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._last_gradient, size = None, len(getattr(optimizer, "state", ()))
        if self._sizes.get(id(optimizer), 0) < size:
            self._due = 0
        self._sizes[id(optimizer)] = size
        self._look()

    def _look(self) -> None:
        recorder = self._recorder
        if recorder.next_index >= self._due or not recorder.is_in_segment(self._segment):
            self._name_all()
            return
        for slot in self._restless:
            if (span := self._span_of(_tensor_of(slot))) != slot.span:
                slot.span, slot.has_moved = span, True
                self._name(slot.symbol, span)
        if (one := next(self._in_turn, None)) and self._span_of(_tensor_of(one)) != one.span:
            self._name_all()

    def _name_all(self) -> None:
        earlier, self._slots = self._slots, {}
        for symbol, fetch in self._models.holders():
            slot = self._slots[symbol] = _Slot(symbol, fetch, _NOWHERE)
            slot.span = self._span_of(_tensor_of(slot))
            self._name(symbol, slot.span)
            slot.gradient = earlier.get(symbol, slot).gradient
        slots = list(self._slots.values())
        pairs = ((slot, earlier.get(slot.symbol, slot)) for slot in slots)
        self._restless = [slot for slot, before in pairs if before.has_moved or before.span != slot.span]
        self._parameters = [slot for slot in slots if slot.symbol.role == TensorRole.PARAMETER]
        self._in_turn = itertools.cycle(slots)
        self._segment, self._due = self._recorder.segment, self._recorder.next_index + self._interval
        self._interval = min(2 * self._interval, RENEWED_EVERY)

    def _name_losses(self, roots: Any) -> None:
        for root in roots:
            if isinstance(root, torch.Tensor) and root.numel() == 1:
                self._name(_LOSS, self._span_of(root))

    def _name_gradients(self) -> None:
        if self._name_gradients_of(self._parameters):
            return
        held = variables.on_stack()
        if self._models.add_those_with_gradients(held):
            self._name_all()
            self._name_gradients_of(self._parameters)
            return
        # A loop may update plain tensors by hand.
        tensors = {id(value): (name, value) for name, value in reversed(held) if isinstance(value, torch.Tensor)}
        for name, tensor in reversed(tensors.values()):
            if (gradient := gradient_of(tensor)) is not None:
                self._name(Symbol(TensorRole.PARAMETER, "", name), self._span_of(tensor))
                self._name(Symbol(TensorRole.GRADIENT, "", name), self._span_of(gradient))

    def _name_gradients_of(self, slots: list[_Slot]) -> bool:
        """Whether any of these parameters has one."""
        try:
            parameters = [slot.fetch() for slot in slots]
        except LookupError:
            parameters = list(map(_tensor_of, slots))
        text, left = self._recorder.memory.name_gradients(parameters, [slot.gradient for slot in slots])
        self._named.append(text)
        last = None
        for at in left:
            if (gradient := gradient_of(parameters[at])) is not None:
                last = (slot := slots[at], span := self._span_of(gradient))
                if slot.gradient < 0:
                    slot.gradient = self._number_of(slot.of_gradient)
                self._bind(slot.gradient, span)
        self._last_gradient = last or self._last_gradient
        return last is not None

    def _name(self, symbol: Symbol, span: _Span) -> None:
        self._bind(self._number_of(symbol), span)

    def _bind(self, number: int, span: _Span) -> None:
        if number >= 0 and span[0]:
            self._named.append(f",{number},{span[0]},{span[1]},{span[2]}")

    def _number_of(self, symbol: Symbol) -> int:
        if symbol not in self._numbers and len(self._numbers) < _MOST_SYMBOLS:
            self._numbers[symbol] = len(self._numbers)
            self._new_symbols.append(symbol)
        return self._numbers.get(symbol, -1)

    def _span_of(self, tensor: Any) -> _Span:
        if type(tensor) not in _PLAIN:
            if not isinstance(tensor, torch.Tensor):
                return _NOWHERE
            tensor = torch_compat.local_shard(tensor)
        storage, _, nbytes = self._storage_of(tensor)
        if not (storage and nbytes):
            return _NOWHERE
        if tensor.nbytes == nbytes:
            return storage, 0, nbytes
        return storage, *extent(tensor.size(), tensor.stride(), tensor.storage_offset(), tensor.itemsize)


def _tensor_of(slot: _Slot) -> Any:
    try:
        return slot.fetch()
    except LookupError:
        return None


for _method in (NameHooks.model_called, NameHooks.time_passed):  # the others run inside a function that is hidden
    torch_compat.hide_from_dynamo(_method)
