"""Whether the native front end can be had. Importing this does not import torch."""

import subprocess
import sys

from dispatchdbg.model.children import python_command
from dispatchdbg.model.errors import UsageError


def why_not() -> str:
    """Build it if need be. Empty if it can be had.

    A program may set variables before it imports torch, so until then a child process imports it.
    """
    if "torch" in sys.modules:
        return _load()
    command = python_command(__name__)
    child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    return "torch cannot be imported" if child.returncode else child.stdout.strip()


def require() -> None:
    if cause := why_not():
        raise UsageError(f"the native recorder is not available: {cause}")


def _load() -> str:
    from dispatchdbg.record.native import compiler, library

    try:
        library.load(insist=True)
    except compiler.Unavailable as cause:
        return str(cause)
    return ""


def main() -> None:
    print(_load())
