"""Running a script or a module the way `python` would."""

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import zipfile
from pathlib import Path
from types import CodeType, ModuleType

from dispatchdbg.model.errors import UsageError


class Program:
    """Making one checks that it exists, and sets up `sys.argv` and `sys.path` for it."""

    def __init__(self, target: str, arguments: list[str], *, is_module: bool) -> None:
        self._file: str | None = None
        self._module = target if is_module else "__main__"
        path = Path(target)
        if is_module:
            folder = str(Path.cwd())
        elif target == "-":
            self._file, folder = "<stdin>", ""
        elif path.is_dir() or (path.is_file() and zipfile.is_zipfile(path)):  # looking into a pipe would empty it
            folder = str(path.absolute())
        elif path.exists():
            self._file = os.path.join(Path.cwd(), target)  # noqa: PTH118  Python keeps a "./", which Path would drop
            folder = str(path.resolve().parent)
        else:
            raise UsageError(f"{target} does not exist")
        if not sys.flags.safe_path:
            sys.path[0] = folder
        elif not (is_module or self._file):
            sys.path.insert(0, folder)
        self._folder = folder if sys.path[0] == folder else None
        sys.argv = ["-m" if is_module else target, *arguments]
        # Only the top package is looked up: finding a submodule would run the program's code.
        if is_module and (
            target.startswith(".") or not target or not importlib.util.find_spec(target.partition(".")[0])
        ):
            raise UsageError(f"there is no module named {target}")
        try:
            self._source = sys.stdin.buffer.read() if target == "-" else path.read_bytes() if self._file else b""
        except OSError as error:
            raise UsageError(f"cannot read {target}: {error.strerror}") from None

    def run(self) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        if "__mp_main__" in sys.modules:  # multiprocessing finds there the classes that spawned workers send back
            sys.modules["__mp_main__"] = main
        if self._folder is not None:
            _yield_names(self._folder)
        vars(main).update(__builtins__=builtins, __annotations__={})
        if self._file is None:
            runpy._run_module_as_main(self._module, self._module != "__main__")  # type: ignore[attr-defined]
            return
        compiled = self._source.startswith(importlib.util.MAGIC_NUMBER)
        kind = importlib.machinery.SourcelessFileLoader if compiled else importlib.machinery.SourceFileLoader
        loader = kind("__main__", self._file)
        vars(main).update(__file__=self._file, __cached__=None, __loader__=loader)
        code = loader.get_code("__main__") if compiled else compile(self._source, self._file, "exec", dont_inherit=True)
        assert code is not None
        exec(code, vars(main))


def _yield_names(folder: str) -> None:
    """The program's own `secrets.py` or `rich.py` must not lose to a module of that name that only we imported."""
    names = list(sys.modules)
    for name in names[names.index("site") + 1 :] if "site" in names else ():  # Python's start-up ends with `site`
        loaded = getattr(sys.modules.get(name), "__spec__", None)
        if "." in name or name == "dispatchdbg" or not (loaded and loaded.has_location):
            continue
        own = importlib.machinery.PathFinder.find_spec(name, [folder])
        if own and own.origin and Path(own.origin).resolve() != Path(loaded.origin).resolve():
            for part in names:
                if part.partition(".")[0] == name:
                    del sys.modules[part]


LAUNCHER: CodeType = Program.run.__code__
