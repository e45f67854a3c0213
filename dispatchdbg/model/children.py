"""Starting a module of this package in a process of its own, and the cache that such processes share."""

import importlib.abc
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

# The child gets this very copy of the package, installed or not.
_BOOTSTRAP = """\
import importlib.util, sys
spec = importlib.util.spec_from_file_location("dispatchdbg", sys.argv[1])
sys.modules["dispatchdbg"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["dispatchdbg"])
importlib.import_module(sys.argv[2]).main(*sys.argv[3:])
"""


def python_command(module: str, *arguments: str, isolated: bool = True) -> list[str]:
    """A command that calls `main(*arguments)` of a module. If isolated, it imports nothing from the current folder."""
    return [
        sys.executable,
        *["-P"] * isolated,
        "-c",
        _BOOTSTRAP,
        str(Path(__file__).parents[1] / "__init__.py"),
        module,
        *arguments,
    ]


def cache_folder() -> Path:
    """Where what is compiled once for a machine is kept."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "dispatchdbg")  # noqa: PTH111


class _NoPandas(importlib.abc.Loader):
    """It fails on loading and not on finding, since torch asks where pandas is."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "pandas" else None

    def exec_module(self, module: object) -> None:
        raise ModuleNotFoundError("pandas")


def keep_pandas_out() -> None:
    """pyarrow imports pandas if it can, which takes longer than most commands. For processes that run no user code."""
    sys.meta_path.insert(0, _NoPandas())
