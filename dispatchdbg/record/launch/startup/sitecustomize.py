"""`dispatchdbg run -- COMMAND` puts this folder on PYTHONPATH, so every Python that the command starts runs this.

That may be any version of Python, with or without dispatchdbg installed.
"""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))), "__init__.py")  # noqa: PTH118, PTH120


def _arm() -> None:
    # Our own helpers, such as the one that replays, name the package on their command line.
    if sys.version_info < (3, 11) or _PACKAGE in sys.orig_argv:
        return
    if "dispatchdbg" not in sys.modules:
        spec = importlib.util.spec_from_file_location("dispatchdbg", _PACKAGE)
        assert spec is not None and spec.loader is not None
        sys.modules["dispatchdbg"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["dispatchdbg"])
    importlib.import_module("dispatchdbg.record.launch.process").arm()


def _give_way() -> None:
    """Import the `sitecustomize` that this one hides, which then takes its place in `sys.modules`."""
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    else:
        sys.modules["sitecustomize"] = ours


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    try:
        _give_way()
    finally:
        _arm()
