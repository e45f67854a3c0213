"""A dispatch mode belongs to one thread. This hands it to the Python threads that start while it is on."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType

from dispatchdbg import torch_compat
from dispatchdbg.record import frames
from dispatchdbg.record.mode import RecordingMode
from dispatchdbg.record.patching import replaced
from dispatchdbg.record.recorder import Recorder

PATIENCE_S = 10.0
# Our own threads, and DataLoader's, which only pins batches: they are stored when the program first reads them.
_LEFT_ALONE = ("dispatchdbg.", "torch.utils.data.")
_TOUCH_NO_TENSORS = ("ipykernel.", "IPython.", "tqdm.", "debugpy.", "pydevd", "_pydevd_bundle.")
_AT_WORK = frozenset({"__torch_dispatch__", Recorder.record.__name__, Recorder.launch.__name__})


class Threads:
    def __init__(self, mode: RecordingMode, died: Callable[[BaseException], None] = lambda _: None) -> None:
        """`died` hears of an exception that ends a thread."""
        self._mode, self._died = mode, died
        self._undo = ExitStack()

    def follow(self) -> None:
        # `start` waits for this method, which calls `run` and handles what that raises.
        self._undo.enter_context(replaced(threading.Thread, "_bootstrap_inner", self._run))

    def stop_following(self) -> None:
        self._undo.close()

    def _run(self, original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        if _is_left_alone(thread):
            return original(thread)
        self._mode.threaded = True
        self._mode.threads.add(thread)
        thread._invoke_excepthook = partial(self._report_death, thread._invoke_excepthook)  # type: ignore[attr-defined]
        torch_compat.push_mode(self._mode)
        try:
            return original(thread)
        finally:
            if torch_compat.mode_stack()[-1:] == [self._mode]:
                torch_compat.pop_mode()

    def _report_death(self, excepthook: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        if error := sys.exception():
            self._died(error)
        excepthook(thread)

    def unrecorded(self) -> list[str]:
        """The threads that may run ops unseen, since they were there before the mode."""
        others = (thread for thread in threading.enumerate() if thread not in self._mode.threads)
        return [one.name for one in others if not (_is_left_alone(one) or _owner(one).startswith(_TOUCH_NO_TENSORS))]

    def drain(self) -> None:
        """Wait for the ops that other threads are in, since each will still use the journal and the back ends."""
        if not self._mode.threaded:
            return
        pending, deadline = set(_at_work()), time.monotonic() + PATIENCE_S
        while pending and time.monotonic() < deadline:
            time.sleep(0.002)
            pending.intersection_update(_at_work())
        if pending:
            self._mode.session.warn("another thread was still inside an op when the recording ended")
            # A mark queued after its memory is released would kill the CUDA context.
            for backend in self._mode.recorder.backends.values():
                vars(backend).update(dict.fromkeys(("begin", "end", "digest", "capture", "settle"), lambda *_: None))


def _owner(thread: threading.Thread) -> str:
    """The module of the code that it runs."""
    return str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", ""))


def _is_left_alone(thread: threading.Thread) -> bool:
    return _owner(thread).startswith(_LEFT_ALONE) or thread.name.startswith("dispatchdbg")


def _at_work() -> Iterator[FrameType]:
    for thread, innermost in sys._current_frames().items():
        frame = innermost if thread != threading.get_ident() else None
        while frame is not None:
            if frame.f_code.co_name in _AT_WORK and frames.is_ours(frame.f_code.co_filename):
                yield frame
            frame = frame.f_back
