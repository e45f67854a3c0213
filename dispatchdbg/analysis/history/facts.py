"""What a history shows of the parameters. All of it is legal, so each is a note, and none changes a verdict."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from dispatchdbg.analysis.arrays import Array, text_hash
from dispatchdbg.analysis.history.series import History
from dispatchdbg.analysis.history.writes import BACKWARD, firsts, lasts, peaks
from dispatchdbg.model.names import FROZEN, OPTIMIZED, TensorRole
from dispatchdbg.store.names import INDEX, STORAGE

_LEAST_STEPS = 3
_MOST_NAMED = 4
_ACCUMULATES = np.uint64(text_hash("aten.add_.Tensor"))


def listed(names: list[str]) -> str:
    shown, rest = names[:_MOST_NAMED], len(names) - _MOST_NAMED
    if rest > 1:
        return f"{', '.join(shown)} and {rest:,} more parameters"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _by_code(items: Array, codes: Array) -> dict[int, Array]:
    order = np.argsort(codes, kind="stable")
    starts = firsts(codes[order])
    return dict(zip(codes[order][starts].tolist(), np.split(items.take(order, axis=0), starts[1:]), strict=False))


class _Parameters:
    def __init__(self, history: History) -> None:
        self._history, names, named = history, history.trace.names, history.named
        latest = {
            name.name: symbol
            for name, symbol in zip(names.all, names.symbols, strict=True)
            if name.role == TensorRole.PARAMETER
        }
        keys = defaultdict(set)
        for name in names.all:
            keys[name.name, name.role].add(name.key)
        self.optimized = {name for name in latest if OPTIMIZED in keys[name, TensorRole.PARAMETER]}
        self._trainable = [name for name in latest if FROZEN not in keys[name, TensorRole.PARAMETER]]
        self._reached = {name for name in latest if keys[name, TensorRole.GRADIENT]}
        self._models = {name: symbol.model for name, symbol in latest.items()}
        self._gradients = {
            one.name: history.rows_of(at) for at, one in enumerate(history.series) if one.role == TensorRole.GRADIENT
        }

        def by_name(items: Array, codes: Array) -> dict[str, Array]:
            found = {named.parameters[code]: some for code, some in _by_code(items, codes).items()}
            return defaultdict(lambda: items[:0], found)

        self._writes, self._gradient_writes = by_name(*history.parameter_writes), by_name(*named.gradient_writes())
        self._bindings = by_name(named.gradients, named.codes_of(named.gradients))
        self._first_backward = int(named.losses[:, INDEX].min(initial=named.gradients[:, INDEX].min(initial=2**62)))

    def having(self, test: Callable[[str], bool]) -> list[str]:
        return list(filter(test, self._trainable))

    def _updates(self, name: str) -> Array:
        return self._writes[name][self._writes[name]["index"] > self._first_backward]

    def _steps_with_gradient(self, name: str) -> Array:
        rows = self._gradients.get(name)
        return np.empty(0, np.int64) if rows is None else rows["step"][peaks(rows) > 0]

    def lacks_gradient(self, name: str) -> bool:
        """A teacher or a moving average is in no optimizer, and needs none."""
        if name in self._reached or len(self._updates(name)):
            return False
        if self.optimized:
            return name in self.optimized
        return any(self._models[other] == self._models[name] for other in self._reached)

    def has_zero_gradient(self, name: str) -> bool:
        rows = self._gradients.get(name)
        is_known = rows is not None and len(rows) >= _LEAST_STEPS and not (rows["nan"] + rows["inf"]).any()
        return is_known and not len(self._steps_with_gradient(name))

    def is_never_written(self, name: str) -> bool:
        """What an optimizer has, it may write with a kernel that the trace does not show."""
        has_gradients = len(self._steps_with_gradient(name)) >= _LEAST_STEPS
        return has_gradients and name not in self.optimized and not len(self._updates(name))

    def steps_unchanged(self, name: str) -> tuple[int, int]:
        """Of the steps that gave it a gradient and wrote it: in how many it kept every bit, and how many there are."""
        writes = self._writes[name]
        writes = writes[lasts(writes["step"])]
        before, after = writes[:-1], writes[1:]
        counts = before["is_known"] & after["is_known"] & np.isin(after["step"], self._steps_with_gradient(name))
        counts &= after["nan"] + after["inf"] == 0
        return int((counts & (before["hash"] == after["hash"])).sum()), int(counts.sum())

    def is_stuck(self, name: str) -> bool:
        unchanged, steps = self.steps_unchanged(name)
        return unchanged >= _LEAST_STEPS and 2 * unchanged > steps

    def dtype_of(self, name: str) -> str:
        last = self._writes[name][self._writes[name]["is_known"]][-1]
        return self._history.trace.event(int(last["index"])).outputs[int(last["position"])].dtype

    def is_never_cleared(self, name: str) -> bool:
        """It stays in one storage, to which backward only adds, from the parameter's first update to its last."""
        bindings, updates, writes = self._bindings[name], self._updates(name), self._gradient_writes[name]
        if len(np.unique(updates["step"])) < _LEAST_STEPS or len(np.unique(bindings[:, STORAGE])) != 1:
            return False
        writes = writes[(updates["index"][0] < writes["index"]) & (writes["index"] < updates["index"][-1])]
        added = writes[writes["phase"] == BACKWARD]
        is_kept = writes["is_known"] & writes["is_update"] & (writes["abs_sum"] + writes["nan"] + writes["inf"] > 0)
        return len(added) >= _LEAST_STEPS - 1 and bool(is_kept.all() and (added["op"] == _ACCUMULATES).all())


def notes(history: History) -> Iterator[str]:
    if len(history.steps) < _LEAST_STEPS or not history.named.parameters:
        return
    parameters, info = _Parameters(history), history.trace.info
    when = " in the recorded steps" if info.options.get("steps") else ""
    if names := parameters.having(parameters.lacks_gradient):
        yield f"{listed(names)} never got a gradient{when}, though requires_grad is set"
    if names := parameters.having(parameters.has_zero_gradient):
        yield f"the gradient of {listed(names)} was exactly 0 in every step that the trace holds"
    if not info.unseen_writer and (names := parameters.having(parameters.is_never_written)):
        why = (
            "no optimizer that took a step has" if parameters.optimized else "no optimizer took a step, and no op wrote"
        )
        yield f"{listed(names)} got gradients but never changed: {why} {'them' if names[1:] else 'it'}"
    yield from _lost_updates(parameters)
    if names := parameters.having(parameters.is_never_cleared):
        yield (
            f"the gradient of {listed(names)} was never cleared: each backward pass added to that of the steps "
            "before, as happens without zero_grad()"
        )


def _lost_updates(parameters: _Parameters) -> Iterator[str]:
    by_dtype = defaultdict(list)
    for name in parameters.having(parameters.is_stuck):
        by_dtype[parameters.dtype_of(name)].append(name)
    updated = parameters.having(lambda name: parameters.steps_unchanged(name)[1] > 0) if by_dtype else []
    for dtype, names in by_dtype.items():
        unchanged, steps = parameters.steps_unchanged(names[0])
        fact = f"{listed(names)} kept every bit through an update with a gradient that is not 0"
        fact += f" ({names[0]} in " if names[1:] else " (in "
        fact += f"{unchanged:,} of {steps:,} steps)"
        if dtype in ("float16", "bfloat16"):
            yield f"{fact}: unless the learning rate is 0, the updates are lost to rounding in {dtype}"
        elif 2 * len(names) > len(updated):  # a few always are, such as a bias that a batch norm cancels
            yield f"{fact}: the learning rate is 0, or the updates are lost to rounding in {dtype}"
