"""Joining writes with names: which write made a loss or a gradient, and which changed a parameter."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.arrays import Array, mix, numbers, positions, text_hash
from dispatchdbg.analysis.history.writes import FORWARD, WRITE, joined, lasts
from dispatchdbg.analysis.selection import as_mask, is_one_of
from dispatchdbg.model.events import Phase
from dispatchdbg.model.names import TensorRole
from dispatchdbg.store.arrays import find
from dispatchdbg.store.names import INDEX, START, STOP, STORAGE, SYMBOL
from dispatchdbg.store.reader import Trace

_SCALER_OPS = np.array(
    [text_hash(f"aten._amp_{name}_.default") for name in ("foreach_non_finite_check_and_unscale", "update_scale")],
    np.uint64,
)
_MULTIPLY = text_hash("aten.mul.Tensor")
_MOST_PAIRS = 1 << 24  # of a write to a flat buffer and a tensor in it


def _keys(storage: Array, start: Array, stop: Array) -> Array:
    return mix(storage, start, stop).view(np.int64)


def latest(keys: Array, indices: Array, wanted: Array, at: Array) -> Array:
    """For each wanted key, the last position that has it, with an index up to `at`; or -1."""
    order = np.lexsort((np.concatenate([indices, at]), np.concatenate([keys, wanted])))
    is_given = order < len(keys)
    before = np.maximum.accumulate(np.where(is_given, np.arange(len(order)), -1))
    found = np.full(len(wanted), -1)
    found[order[~is_given] - len(keys)] = np.where(before >= 0, order[before], -1)[~is_given]
    return np.where((found >= 0) & (np.append(keys, 0)[found] == wanted), found, -1)


class NamedWrites:
    """Takes batches in their order, and keeps only the writes to storages that have a name."""

    def __init__(self, trace: Trace, batches: Sequence[int]) -> None:
        self._trace, names = trace, trace.names
        self.parameters = list(dict.fromkeys(one.name for one in names.all if one.role == TensorRole.PARAMETER))
        codes = {name: code for code, name in enumerate(self.parameters)}
        self._codes = np.array([codes.get(one.name, -1) for one in names.all], np.int64)
        found = np.concatenate([np.empty((0, 5), np.int64), *(names.bindings(at) for at in batches if names.all)])

        def having(role: TensorRole) -> Array:
            fits = [one.role == role and (role == TensorRole.LOSS or one.name in codes) for one in names.all]
            return found.compress(np.array(fits, bool)[found[:, SYMBOL]], axis=0)

        self.losses = having(TensorRole.LOSS) if names.all else _seeds(trace, batches)
        self.gradients, self._parameters = having(TensorRole.GRADIENT), having(TensorRole.PARAMETER)
        self._storages = np.unique(np.concatenate([self.losses, self.gradients, self._parameters])[:, STORAGE])
        self._parts: list[Array] = []
        self.writes, self._keys, self._is_scaled = np.empty(0, WRITE), np.empty(0, np.int64), False

    def add(self, writes: Array) -> None:
        may_be_loss = (writes["numel"] == 1) & (writes["phase"] == FORWARD) & writes["is_float"]  # before its scaling
        self._parts.append(writes.compress(may_be_loss | (find(self._storages, writes["storage"]) >= 0)))
        self._is_scaled = self._is_scaled or bool(np.isin(writes["op"], _SCALER_OPS).any())

    def finish(self) -> None:
        writes, self._parts = joined(self._parts), []
        # For a fused optimizer that op only checks, so its results may or may not be scaled.
        self.writes = writes[writes["op"] != _SCALER_OPS[0]] if self._is_scaled else writes
        self._keys = _keys(self.writes["storage"], self.writes["start"], self.writes["stop"])

    def _made(self, bindings: Array) -> Array:
        """For each named tensor, the write that gave it its contents, or -1."""
        wanted = _keys(bindings[:, STORAGE], bindings[:, START], bindings[:, STOP])
        found = latest(self._keys, self.writes["index"], wanted, bindings[:, INDEX])
        return np.where(np.append(self.writes["is_known"], False)[found], found, -1)

    def loss_values(self) -> tuple[Array, Array]:
        """The losses that are known, before any GradScaler's scaling; and the scale of every backward pass."""
        made, scales = self._made(self.losses), np.ones(len(self.losses))
        products = np.flatnonzero((made >= 0) & (np.append(self.writes["op"], np.uint64(0))[made] == _MULTIPLY))
        if self._is_scaled and len(products):
            factors = _first_factors(self._trace, self.writes["index"][made[products]])
            plain = self._made(factors)
            products, plain = products[plain >= 0], plain[plain >= 0]
            with np.errstate(all="ignore"):
                scales[products] = self.writes["abs_sum"][made[products]] / self.writes["abs_sum"][plain]
            made[products] = plain
            is_usable = np.isfinite(scales) & (scales > 0)
            scales = np.append(scales, 1)[np.maximum.accumulate(np.where(is_usable, np.arange(len(scales)), -1))]
        return self.writes[made[made >= 0]], scales

    def gradient_values(self, scales: Array) -> tuple[Array, Array, Array]:
        """As each backward pass left them, less the scale: the writes, their parameters, and when each was named."""
        made = self._made(self.gradients)
        bindings, values = self.gradients[made >= 0], self.writes.take(made[made >= 0])
        scale = np.append(scales, 1)[self.losses[:, INDEX].searchsorted(values["index"]) - 1]
        for name in ("min", "max", "abs_sum"):
            values[name] /= np.where(values["phase"] == FORWARD, 1, scale)  # the scaler has unscaled those
        return values, self._codes[bindings[:, SYMBOL]], bindings[:, INDEX]

    def parameter_writes(self) -> tuple[Array, Array]:
        """By parameter and then in order. A move to memory whose contents have no digest counts as a write."""
        bindings = self._parameters[np.argsort(self._codes[self._parameters[:, SYMBOL]], kind="stable")]
        codes, keys = self._codes[bindings[:, SYMBOL]], _keys(*bindings[:, STORAGE:].T)
        moved = np.flatnonzero((codes[1:] == codes[:-1]) & (keys[1:] != keys[:-1])) + 1
        moved = moved[self._made(bindings[moved]) < 0]
        unknown = np.zeros(len(moved), WRITE)
        unknown["index"] = bindings[moved, INDEX]
        unknown["step"] = np.append(self.writes["step"], 0)[
            self.writes["index"].searchsorted(unknown["index"], "right") - 1
        ]
        return self._writes_to(self._parameters, unknown, codes[moved])

    def gradient_writes(self) -> tuple[Array, Array]:
        return self._writes_to(self.gradients, np.empty(0, WRITE), np.empty(0, np.int64))

    def codes_of(self, bindings: Array) -> Array:
        return self._codes[bindings[:, SYMBOL]]

    def _writes_to(self, bindings: Array, more: Array, their_codes: Array) -> tuple[Array, Array]:
        """A write to a part of a tensor, or to a buffer around it, says nothing of its values."""
        keys, writes = _keys(*bindings[:, STORAGE:].T), self.writes
        distinct, first = np.unique(keys, return_index=True)
        at = find(distinct, self._keys)
        exact = np.flatnonzero(at >= 0)
        owners = latest(keys, bindings[:, INDEX], self._keys[exact], writes["index"][exact] - 1)
        owners = np.where(owners >= 0, owners, first[at[exact]])
        others = np.flatnonzero(at < 0)
        spans = first[np.argsort(bindings[first, STORAGE])]
        low, high = (
            bindings[spans, STORAGE].searchsorted(writes["storage"][others], side) for side in ("left", "right")
        )
        counts = np.where(np.cumsum(high - low) <= _MOST_PAIRS, high - low, 0)
        others, spans = np.repeat(others, counts), spans[np.repeat(low, counts) + positions(counts)]
        meets = (writes["start"][others] < bindings[spans, STOP]) & (bindings[spans, START] < writes["stop"][others])
        partial = writes[others[meets]]
        partial["is_known"] = False
        found = joined([writes.take(exact), partial, more])
        codes = np.concatenate([self.codes_of(bindings[owners]), self.codes_of(bindings[spans[meets]]), their_codes])
        order = np.lexsort((found["index"], codes))
        return found.take(order), codes[order]


def last_of_each_step(values: Array, codes: Array, steps: Array) -> tuple[Array, Array]:
    """Within one parameter, the values are in their order."""
    order = np.lexsort((steps, codes))
    order = order[lasts(codes[order], steps[order])]
    values = values.take(order)
    values["step"] = steps[order]
    return values, codes[order]


def _first_inputs(batch: pa.RecordBatch) -> Array:
    """In the form of bindings, for ops whose first input has one element."""
    tensors = pc.list_element(batch["inputs"], 0)
    storage, offset, itemsize = (numbers(tensors.field(name)) for name in ("storage", "offset", "itemsize"))
    index = numbers(batch["index"])
    return np.column_stack([index, np.zeros_like(index), storage, offset * itemsize, (offset + 1) * itemsize])


def _first_factors(trace: Trace, indices: Array) -> Array:
    """Of products of two tensors, as `scaler.scale(loss)` is. Any other op gets no storage."""
    found = np.zeros((len(indices), 5), np.int64)
    for number in np.unique([trace.batches_between(index, index)[0] for index in indices.tolist()]).tolist():
        batch = trace.decode(number, ["index", "inputs"])
        wanted = np.isin(numbers(batch["index"]), indices) & (numbers(pc.list_value_length(batch["inputs"])) == 2)
        if wanted.any():
            factors = _first_inputs(batch.filter(wanted))
            at = find(factors[:, INDEX], indices)
            found[at >= 0] = factors[at[at >= 0]]
    return found


def _seeds(trace: Trace, batches: Sequence[int]) -> Array:
    """The losses of a trace that has no names. A backward pass begins by making ones like its loss."""
    found = [np.empty((0, 5), np.int64)]
    for number in batches:
        batch = trace.decode(number, ["op", "phase"])
        backward = as_mask(is_one_of(batch["phase"], Phase.BACKWARD))
        seeds = as_mask(is_one_of(batch["op"], "aten.ones_like.default")) & ~backward & np.append(backward[1:], True)
        if seeds.any():
            batch = trace.decode(number, ["index", "inputs"]).filter(seeds)
            found.append(_first_inputs(batch.filter(pc.greater(pc.list_value_length(batch["inputs"]), 0))))
    return np.concatenate(found)
