"""Choosing between the native front end and the dispatch mode."""

from dispatchdbg import torch_compat
from dispatchdbg.model.options import IN_PYTHON, Options
from dispatchdbg.record.hooks.dispatch_mode import RecordingMode
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.record.native import availability, library
from dispatchdbg.record.native.compiler import Unavailable
from dispatchdbg.record.native.front_end import NativeFrontEnd


def choose(options: Options) -> FrontEnd:
    """Raises UsageError if the native one is asked for and cannot be had."""
    if options.recorder == "python" or options.needs_the_mode:
        return RecordingMode()
    # A mode that is on already may stand in for kernels. Only another mode can see the calls that it is given.
    if options.recorder == "auto" and torch_compat.mode_count():
        return RecordingMode()
    if options.recorder == "native":
        availability.require()
    try:
        return NativeFrontEnd(library.load())
    except Unavailable as cause:
        mode = RecordingMode()
        mode.warning = (
            f"{IN_PYTHON}, which makes a step of small ops about five times slower than the native recorder "
            f"does, because {cause}. `--recorder python` chooses that without this warning"
        )
        return mode
