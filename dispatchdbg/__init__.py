"""Find the first PyTorch operator that went wrong, on your own line, from one run."""

import contextlib
import importlib
import os
import sys
from typing import TYPE_CHECKING

from dispatchdbg.model.version import VERSION as __version__

if TYPE_CHECKING:
    from dispatchdbg.api import Trace, bisect, diff, load, reference, trace
    from dispatchdbg.model.errors import DispatchdbgError, TraceError, UsageError
    from dispatchdbg.model.findings import Finding
    from dispatchdbg.record.recording import Recording
    from dispatchdbg.report.report import Report

__all__ = [
    "DispatchdbgError", "Finding", "Recording", "Report", "Trace", "TraceError", "UsageError",
    "__version__", "bisect", "diff", "load", "reference", "trace",
]  # fmt: skip

_HOMES = {
    "Finding": "model.findings",
    **dict.fromkeys(("DispatchdbgError", "TraceError", "UsageError"), "model.errors"),
}


def _load_own_libstdcxx() -> None:
    """conda's torch needs its environment's libstdc++, but pyarrow's wheel takes the system's, and the first one stays.

    Importing torch first would do too, but a program may set variables that torch reads when it is imported.
    """
    if os.path.exists(f"{sys.base_prefix}/lib/libstdc++.so.6"):  # noqa: PTH110  pathlib is slow to import
        import ctypes

        with contextlib.suppress(OSError):
            ctypes.CDLL("libstdc++.so.6")  # by name, so that the interpreter's search path chooses


_load_own_libstdcxx()


def load_ipython_extension(shell: object) -> None:
    """Called by `%load_ext dispatchdbg`."""
    importlib.import_module("dispatchdbg.integrations.ipython").register(shell)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The public names load on first use, so that importing the package costs nothing."""
        if name not in __all__:
            raise AttributeError(f"module 'dispatchdbg' has no attribute {name!r}")
        return getattr(importlib.import_module(f"dispatchdbg.{_HOMES.get(name, 'api')}"), name)

    def __dir__() -> list[str]:
        return __all__
