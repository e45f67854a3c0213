"""Each module's output: the last floating-point result that was computed before its call returned.

The trace has no event for a call. A call has returned when the next op is outside the module.
"""

import functools

import numpy as np
import pyarrow as pa

from dispatchdbg.analysis.diff.arrays import Array, Texts, positions
from dispatchdbg.analysis.history.writes import FORWARD, WRITE, firsts, joined
from dispatchdbg.model.names import Symbol, TensorRole

_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class ModuleOutputs:
    """Takes batches in their order. `paths` grows with the modules that it meets; the first stands for no module."""

    def __init__(self, symbols: list[Symbol]) -> None:
        self.paths, self._codes = [""], {"": 0}
        self._roots: dict[str, set[str]] = {}  # by the name of a child: the classes of the roots that have one
        for root in (symbol for symbol in symbols if symbol.role == TensorRole.ACTIVATION):
            for child in (root.path, *root.key.split()):
                self._roots.setdefault(child, set()).add(root.path)
        self._left, self._code = functools.cache(self._modules_left), functools.cache(self._new_code)
        self._last, self._last_module = np.empty(0, WRITE), np.empty(0, np.int64)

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
        modules = np.concatenate([self._last_module, np.where(writes["phase"][chosen] == FORWARD, modules, 0)])
        results = joined([self._last, writes.take(chosen)])
        self._last, self._last_module = results[-1:], modules[-1:]
        return self._outputs(results, modules[:-1], modules[1:])

    def finish(self) -> tuple[Array, Array]:
        return self._outputs(self._last, self._last_module, np.zeros_like(self._last_module))

    def _outputs(self, results: Array, modules: Array, following: Array) -> tuple[Array, Array]:
        moves = np.flatnonzero((modules != following) & (modules != 0) & results["is_known"][: len(modules)])
        pairs, which = np.unique(modules[moves] << 32 | following[moves], return_inverse=True)
        left = [self._left(*divmod(pair, 1 << 32)) for pair in pairs.tolist()]
        sizes = np.array(list(map(len, left)), np.int64)
        codes, counts = np.array([code for some in left for code in some], np.int64), sizes[which]
        starts = (np.cumsum(sizes) - sizes)[which]
        return results.take(np.repeat(moves, counts)), codes[np.repeat(starts, counts) + positions(counts)]
