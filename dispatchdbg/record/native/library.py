"""The built front end: found in the cache, or built and tested once for each torch, Python and source."""

import contextlib
import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any

import xxhash

from dispatchdbg import torch_compat
from dispatchdbg.model.children import cache_folder, python_command
from dispatchdbg.model.errors import first_line
from dispatchdbg.record.native import compiler
from dispatchdbg.record.native.compiler import Unavailable
from dispatchdbg.report import console
from dispatchdbg.store.locks import exclusively

_NAME = "dispatchdbg_native"
_loaded: Any = None  # one in a process, since it stands in torch's one dispatcher


def load(*, insist: bool = False) -> Any:
    """The module. Raises Unavailable. A build that failed is tried again only with `insist`, since it takes long."""
    if _loaded is None:
        if sys.platform != "linux" or not torch_compat.HANDS_OUT_KERNELS:
            raise Unavailable("it needs Linux, and torch 2.9 or later")
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise Unavailable("it needs a Python with the GIL")
        path = cache_folder() / f"native-{xxhash.xxh3_64_hexdigest(compiler.inputs())}.so"
        try:
            if not path.exists():
                _build_once(path, insist=insist)
        except OSError as error:
            raise Unavailable(
                f"{path.parent} cannot be written ({error.strerror}); set XDG_CACHE_HOME to a folder that can"
            ) from None
        use(path)
    return _loaded


def use(path: Path) -> None:
    global _loaded
    spec = importlib.util.spec_from_file_location(_NAME, path)
    assert spec and spec.loader
    try:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    except ImportError as error:
        raise Unavailable(f"it cannot be loaded ({first_line(error)}); delete {path} to build it again") from None
    _loaded = module


def _build_once(path: Path, *, insist: bool) -> None:
    """Ranks that start together take turns, and all but the first find it built."""
    command, failure = compiler.find(), path.with_suffix(".failed")
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(TimeoutError):  # a builder on another machine may have died
            held.enter_context(exclusively(path.with_suffix(".building")))
        if path.exists():
            return
        if not insist and failure.exists() and (known := failure.read_text().splitlines())[:1] == [repr(command)]:
            raise Unavailable(f"{known[1]} (the log is {failure}; `dispatchdbg doctor` tries again)")
        console.show([console.labelled("dispatchdbg", "bold", "building the native recorder, once for this torch")])
        try:
            _build(path, command)
        except Unavailable as error:
            failure.write_text("\n".join([repr(command), str(error), *getattr(error, "__notes__", ())]))
            raise Unavailable(f"{error} (the log is {failure})") from None
        failure.unlink(missing_ok=True)


def _build(path: Path, command: list[str]) -> None:
    """It gets its name only once it has passed its test, in a process that it is free to crash."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        compiler.compile_into(library := Path(folder, path.name), command)
        compiler.run(python_command("dispatchdbg.record.self_test", str(library)), "its self-test")
        library.replace(path)
