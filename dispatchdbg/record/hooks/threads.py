"""A front end is on in one thread. This hands it to the Python threads that start while it is on."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from dispatchdbg.record.hooks.front_end import FrontEnd

# Our own threads, and DataLoader's, which only pins batches: they are stored when the program first reads them.
_LEFT_ALONE = ("dispatchdbg.", "torch.utils.data.")
_TOUCH_NO_TENSORS = ("ipykernel.", "IPython.", "tqdm.", "debugpy.", "pydevd", "_pydevd_bundle.")


class ThreadHooks:
    """Switches the front end on in each new thread while it runs. `died` hears of an exception that ends one."""

    def __init__(self, front_end: FrontEnd, died: Callable[[BaseException], None] = lambda _: None) -> None:
        self._front_end, self._died = front_end, died

    def thread_started(self, original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        if _is_left_alone(thread):
            return original(thread)
        self._front_end.threads.add(thread)
        thread._invoke_excepthook = partial(self._report_death, thread._invoke_excepthook)  # type: ignore[attr-defined]
        with self._front_end.on_for_a_while():
            return original(thread)

    def raw_thread_started(self, original: Callable[..., int], function: Callable[..., object], *rest: Any) -> int:
        def run(*args: Any, **kwargs: Any) -> None:
            with self._front_end.on_for_a_while():
                function(*args, **kwargs)

        return original(run if callable(function) else function, *rest)

    def _report_death(self, excepthook: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        if error := sys.exception():
            self._died(error)
        excepthook(thread)

    def unrecorded(self) -> list[str]:
        """The threads that may run ops unseen, since they were there before the front end."""
        others = (thread for thread in threading.enumerate() if thread not in self._front_end.threads)
        return [one.name for one in others if not (_is_left_alone(one) or _owner(one).startswith(_TOUCH_NO_TENSORS))]


def others_may_run_ops() -> bool:
    others = (one for one in threading.enumerate() if one.ident != threading.get_ident())
    ours = ("dispatchdbg.", *_TOUCH_NO_TENSORS)
    return any(not (_owner(one).startswith(ours) or one.name.startswith("dispatchdbg")) for one in others)


def _owner(thread: threading.Thread) -> str:
    """The module of the code that it runs."""
    return str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", ""))


def _is_left_alone(thread: threading.Thread) -> bool:
    return _owner(thread).startswith(_LEFT_ALONE) or thread.name.startswith("dispatchdbg")
