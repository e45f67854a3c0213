"""Each module's output: of its call's last floating-point results, the first that an op outside it reads, or the last.

The trace has no event for a call. A call has returned when the next op is outside the module. It may have gone on after
it computed its output, as for attention weights or an auxiliary loss. Decoding every op's inputs would be slow, so only
the first call that ends on a line is looked into, and later ones take the result that lies as far before their end.
"""

import functools
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.arrays import Array, Texts, mix, numbers, positions
from dispatchdbg.analysis.history.writes import FORWARD, WRITE, firsts, joined
from dispatchdbg.analysis.selection import as_mask, is_one_of
from dispatchdbg.model.events import Kind, Phase
from dispatchdbg.model.names import TensorRole
from dispatchdbg.store.reader import Trace

_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_MOST_RESULTS = 32  # at the end of a call, among which its output may be
_MOST_EVENTS = 2048  # after it, among which that may be read


class ModuleOutputs:
    """Takes batches in their order. `paths` grows with the modules that it meets; the first stands for no module."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self.paths, self._codes = trace, [""], {"": 0}
        self._roots: dict[str, set[str]] = {}  # by the name of a child: the classes of the roots that have one
        for root in (symbol for symbol in trace.names.symbols if symbol.role == TensorRole.ACTIVATION):
            for child in (root.path, *root.key.split()):
                self._roots.setdefault(child, set()).add(root.path)
        self._inside, self._code = functools.cache(self._is_inside), functools.cache(self._new_code)
        self._reads = functools.lru_cache(4)(self._reads_of)
        self._last, self._last_modules = np.empty(0, WRITE), np.empty(0, np.int64)
        # By a call's last op and the module that follows: each module that returns there, how many results before that
        # op its output is, and the place of the op that gives it.
        self._returns: dict[int, list[tuple[int, int, int]]] = {}

    def _new_code(self, path: str) -> int:
        path = ".".join(part for part in path.split(".") if part not in _WRAPPERS)
        if path not in self._codes:
            self._codes[path] = len(self.paths)
            self.paths.append(path)
        return self._codes[path]

    def _is_root(self, path: str) -> bool:
        """A root goes by its class. An old trace does not list them."""
        if self._roots:
            return path in self._roots.get(path, ())
        return "." not in path and path[:1].isupper()

    def _chain(self, path: str) -> list[str]:
        """A module and those around it, from the inside out."""
        parts = path.split(".") if path else []
        chain = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
        roots = self._roots.get(parts[0], set()) if parts else set()
        return chain + list(roots) * (len(roots) == 1 and not self._is_root(parts[0]))

    def _modules_left(self, code: int, following: int) -> list[int]:
        path, chain = self.paths[code], self._chain(self.paths[following])
        if self._is_root(path) and chain and not self._is_root(chain[-1]):  # that may be a child of it
            return []
        return [self._code(one) for one in self._chain(path) if one not in chain]

    def add(self, batch: pa.RecordBatch, writes: Array) -> tuple[Array, Array]:
        """The outputs of the calls that are now known to have returned, and the module of each."""
        floats = np.flatnonzero(writes["is_float"])
        rows = writes["row"][floats]
        chosen = floats[np.lexsort((~writes["is_result"][floats], rows))[firsts(rows)]]
        modules = Texts(batch["module"]).map(self._code, np.int64)[writes["row"][chosen]]
        modules = np.concatenate([self._last_modules, np.where(writes["phase"][chosen] == FORWARD, modules, 0)])
        results, first = joined([self._last, writes.take(chosen)]), max(len(self._last) - 1, 0)
        self._last, self._last_modules = results[-_MOST_RESULTS:], modules[-_MOST_RESULTS:]
        return self._outputs(results, modules, first)

    def finish(self) -> tuple[Array, Array]:
        return self._outputs(self._last, np.append(self._last_modules, 0), max(len(self._last) - 1, 0))

    def _outputs(self, results: Array, modules: Array, first: int) -> tuple[Array, Array]:
        """Of the calls that end with a result from the `first` on."""
        ends = first + np.flatnonzero((modules[first:-1] != modules[first + 1 :]) & (modules[first:-1] != 0))
        places = mix(results["op"], results["line"], modules[: len(results)])
        keys, examples, which = np.unique(mix(places[ends], modules[ends + 1]), return_index=True, return_inverse=True)
        for key, end in zip(keys.tolist(), ends[examples].tolist(), strict=True):
            if key not in self._returns:
                left = self._modules_left(modules[end], modules[end + 1])
                backs = [self._back_to_output(code, results[: end + 1], modules[: end + 1]) for code in left]
                self._returns[key] = [
                    (code, back, int(places.view(np.int64)[end - back])) for code, back in zip(left, backs, strict=True)
                ]
        returns = [self._returns[key] for key in keys.tolist()]
        sizes = np.array(list(map(len, returns)), np.int64)
        table, counts = np.array([one for some in returns for one in some], np.int64).reshape(-1, 3), sizes[which]
        codes, backs, place = table[np.repeat((np.cumsum(sizes) - sizes)[which], counts) + positions(counts)].T
        at = np.maximum(np.repeat(ends, counts) - backs, 0)
        # A call that took another way than the first one has no known output.
        is_known = results["is_known"][at] & (places.view(np.int64)[at] == place)
        return results.take(at[is_known]), codes[is_known]

    def _is_inside(self, code: int, module: int) -> bool:
        return bool(code) and self.paths[module] in self._chain(self.paths[code])

    def _back_to_output(self, module: int, results: Array, modules: Array) -> int:
        """How many results before the last of these is the output of the call that has just returned."""
        latest = modules[-_MOST_RESULTS:][::-1].tolist()
        count = len(list(itertools.takewhile(lambda code: self._inside(code, module), latest)))
        if count < 2:
            return 0
        own, end = results["storage"][-count:][::-1], int(results["index"][-1])
        for number in self._trace.batches_between(end, end + _MOST_EVENTS):
            indices, storages, readers = self._reads(number)
            for at in np.flatnonzero((end < indices) & (indices <= end + _MOST_EVENTS) & np.isin(storages, own)):
                if not self._inside(readers[at], module):
                    return int((own == storages[at]).argmax())
        return 0

    def _reads_of(self, number: int) -> tuple[Array, Array, Array]:
        """For each input of a forward op: the op's index, the storage, and the op's module."""
        batch = self._trace.decode(number, ["index", "kind", "phase", "module", "inputs"])
        rows, storages = pc.list_parent_indices(batch["inputs"]), batch["inputs"].flatten().field("storage")
        is_forward = as_mask(is_one_of(batch["phase"], Phase.FORWARD))
        kept = (is_forward & as_mask(is_one_of(batch["kind"], Kind.OP, Kind.LAUNCH)))[rows := numbers(rows)]
        modules = Texts(batch["module"]).map(self._code, np.int64)
        return numbers(batch["index"])[rows[kept]], numbers(storages)[kept], modules[rows[kept]]
