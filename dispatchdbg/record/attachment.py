"""Attaching a session to torch, and taking it off again."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import Backend
from dispatchdbg.devices.cuda.plain import is_capturing_here
from dispatchdbg.model.version import untested_torch
from dispatchdbg.ops import dispatch, flags
from dispatchdbg.record import frames
from dispatchdbg.record.compiled import CompiledWork
from dispatchdbg.record.escapes import Escapes
from dispatchdbg.record.exchanges import Exchanges
from dispatchdbg.record.kernels import Kernels
from dispatchdbg.record.mode import RecordingMode
from dispatchdbg.record.patching import replaced
from dispatchdbg.record.recorder import Recorder
from dispatchdbg.record.session import Session
from dispatchdbg.record.steps import Steps
from dispatchdbg.record.threads import Threads


def _devices_in_use() -> list[torch.device]:
    """None during a capture, when they must be left alone."""
    if not torch.cuda.is_initialized() or is_capturing_here():
        return []
    indices = range(torch.cuda.device_count())
    return [torch.device("cuda", index) for index in indices if torch_compat.has_cuda_context(index)]


def dead_context() -> str | None:
    """The error of a CUDA context that was dead before recording began."""
    return next(filter(None, (Backend(device).error() for device in _devices_in_use())), None)


class Attachment:
    def __init__(self, session: Session, launcher: CodeType | None, mode: RecordingMode | None = None) -> None:
        """`mode` is one that is on the stack already."""
        self._session = session
        session.journal.update_metadata(
            environment={"torch": str(torch.__version__), "torch_commit": torch.version.git_version}
        )
        if warning := untested_torch(torch.__version__):
            session.warn(warning)
        self._recorder = Recorder(session)
        if launcher:
            self._recorder.sites.stop_at(launcher)
        self._mode, self._inserted = mode or RecordingMode(), mode is not None
        self._mode.bind(self._recorder)
        self._threads = Threads(self._mode, self._thread_died)
        self._undo = ExitStack()
        self.steps = Steps(self._mode)
        self._compiled = CompiledWork(self._mode, self.steps.capture_ended)

    def attach(self) -> None:
        if self._recorder.is_capturing():
            self._session.pause(True)
        for device in (torch.device("cpu"), *_devices_in_use()):
            self._recorder.backend_of(device)
        for hooks in (self.steps, Escapes(self._mode), Kernels(self._recorder), Exchanges(self._mode)):
            hooks.install(self._undo)
        self._compiled.install()
        self._undo.enter_context(dispatch.watching_autocast())
        if torch.distributed.is_available():
            self._undo.enter_context(replaced(torch.distributed.Work, "wait", self._wait_for_collective))
        self._threads.follow()
        self._mode.live = True
        if not self._inserted:
            self._mode.insert()
        self._session.journal.update_metadata(unrecorded_threads=self._threads.unrecorded())

    def _wait_for_collective(self, original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        with self._mode.suspended():  # gloo finishes some with a copy from its own buffer
            done = original(*args, **kwargs)
        self._recorder.collectives.waited()
        return done

    def remove_mode(self) -> None:
        self._mode.live = False
        self._mode.remove()
        self._threads.stop_following()
        self._undo.close()
        self._compiled.remove()
        self._recorder.ordering.stop()

    def detach(self) -> None:
        self.remove_mode()
        self._threads.drain()
        self._recorder.close()
        with self._session.guarded():
            self._session.journal.update_metadata(extensions=_native_extensions(), variables=flags.variables())

    def op_that_raised(self, error: BaseException) -> int | None:
        return self._recorder.errors.op_behind(error, self._recorder.storages.newest)

    def _thread_died(self, error: BaseException) -> None:
        """The process goes on, but the work of that thread is lost."""
        if self._session.active and (index := self.op_that_raised(error)) is not None:
            with self._session.guarded():
                self._session.note_failure(error, index)


_LINKS_TORCH: dict[str, bool] = {}


def _native_extensions() -> list[str]:
    """Modules linked against torch's Python bindings: they take tensors, and can write them with no op."""
    found = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith((".so", ".pyd")) and not frames.is_internal(file):
            if file not in _LINKS_TORCH:
                _LINKS_TORCH[file] = _links_torch(Path(file))
            if _LINKS_TORCH[file] and not name.startswith(("functorch", "torch.")):
                found.append(name)
    return found


def _links_torch(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            # A linker puts the names of needed libraries near the start, and tools that repair wheels near the end.
            head = file.read(1 << 20)
            file.seek(max(path.stat().st_size - (1 << 20), len(head)))
            return b"torch_python." in head + file.read()
    except OSError:
        return False
