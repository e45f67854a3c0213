"""Acting when a module is imported, so that the tool never imports it before the program does."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watch:
    """A finder. Its abstract base is slow to import, and every launched process comes here."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action
        self.armed = True
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self._searching or not self.armed:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: Any, watch: _Watch) -> None:
        self._real, self._watch = real, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        if self._watch.armed:
            self._watch.armed = False
            self._watch.action(module)


@contextlib.contextmanager
def when_imported(name: str, action: Callable[[ModuleType], None]) -> Iterator[None]:
    """Act now if the module is loaded, or else right after it loads inside this context."""
    if name in sys.modules:
        action(sys.modules[name])
        yield
        return
    watch = _Watch(name, action)
    sys.meta_path.insert(0, watch)
    try:
        yield
    finally:
        watch.armed = False
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(watch)
