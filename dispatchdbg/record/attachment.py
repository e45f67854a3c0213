"""Putting a recording together: the core, its observers and the hooks in torch. And taking it apart again."""

import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import Backend
from dispatchdbg.devices.cuda.plain import is_capturing_here
from dispatchdbg.model.patterns import Call
from dispatchdbg.model.version import untested_torch
from dispatchdbg.ops import dispatch, flags, stock
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.core import Observer, Recorder
from dispatchdbg.record.hooks import table
from dispatchdbg.record.hooks.autograd import AutogradHooks
from dispatchdbg.record.hooks.c10d import CollectiveHooks
from dispatchdbg.record.hooks.cuda_sync import SyncHooks
from dispatchdbg.record.hooks.dispatch_mode import RecordingMode
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.record.hooks.graphs import GraphHooks
from dispatchdbg.record.hooks.host_access import HostAccessHooks
from dispatchdbg.record.hooks.imports import when_imported
from dispatchdbg.record.hooks.inductor import InductorHooks
from dispatchdbg.record.hooks.names import NameHooks
from dispatchdbg.record.hooks.nccl import NcclHooks
from dispatchdbg.record.hooks.regions import RegionHooks
from dispatchdbg.record.hooks.steps import StepHooks
from dispatchdbg.record.hooks.table import Group
from dispatchdbg.record.hooks.threads import ThreadHooks
from dispatchdbg.record.hooks.triton_kernels import TritonHooks
from dispatchdbg.record.observers.backward_shadow import BackwardShadow
from dispatchdbg.record.observers.capture import Capture
from dispatchdbg.record.observers.input_checksums import InputChecksums
from dispatchdbg.record.observers.op_errors import OpErrors
from dispatchdbg.record.observers.post_mortem import PostMortem
from dispatchdbg.record.observers.shadow import Shadow
from dispatchdbg.record.observers.stress import Stress
from dispatchdbg.record.packages import imported_packages
from dispatchdbg.record.session import Session


def _devices_in_use() -> list[torch.device]:
    """None during a capture, when they must be left alone."""
    if not torch.cuda.is_initialized() or is_capturing_here():
        return []
    return [torch.device("cuda", at) for at in range(torch.cuda.device_count()) if torch_compat.has_cuda_context(at)]


def dead_context() -> str | None:
    """The error of a CUDA context that was dead before recording began."""
    return next(filter(None, (Backend(device).error() for device in _devices_in_use())), None)


def _optional_observers(recorder: Recorder) -> list[Observer]:
    options = recorder.session.options
    observers: list[Observer] = [Shadow(recorder)] if options.shadow or options.spot_check else []
    observers += [Capture(recorder, Call.parse(options.capture))] if options.capture else []
    observers += [InputChecksums(recorder)] if options.check_inputs else []
    return observers + ([Stress(options.stress_seed)] if options.stress else [])


class Attachment:
    """Owns the recorder and every hook, from when torch is imported until the recording stops."""

    def __init__(self, session: Session, launcher: CodeType | None, front_end: FrontEnd) -> None:
        """`launcher` is the code that calls the program. The front end may be on already."""
        self._session, self._undo = session, ExitStack()
        versions = {"torch": str(torch.__version__), "torch_commit": torch.version.git_version}
        session.journal.update_metadata(environment={**versions, "recorder": front_end.name})
        for warning in filter(None, (untested_torch(torch.__version__), front_end.warning)):
            session.warn(warning)
        front_end.bind(session)
        self._front_end, self._recorder = front_end, front_end.recorder
        if launcher:
            front_end.locator.sites.stop_at(launcher)
        self._has_failed = False  # a thread has
        self._names = NameHooks(front_end)
        self._errors, self.steps = OpErrors(self._recorder), StepHooks(front_end, self._names)

    def _install(self, group: Group, hooks: object) -> None:
        table.install(group, hooks, self._undo, self._session.note_missing_hook)

    def attach(self) -> None:
        front_end, recorder, options = self._front_end, self._recorder, self._session.options
        collectives, host_access, inductor = (
            CollectiveHooks(front_end),
            HostAccessHooks(front_end),
            InductorHooks(front_end),
        )
        threads, regions = ThreadHooks(front_end, self._thread_died), RegionHooks(front_end)
        front_end.collective_runner, front_end.region_called = collectives.runner, regions.forward_called
        for observer in (SyncHooks(front_end, self._undo), self._errors, self._names, *_optional_observers(recorder)):
            recorder.add_observer(observer)
        recorder.open_devices([torch.device("cpu"), *_devices_in_use()])
        self.steps.install(self._undo)
        self._install(Group.HOST_ACCESS, host_access)
        # A storage's address is mostly taken to compare it. With check_inputs, a write through it would show.
        if not options.check_inputs:
            self._install(Group.STORAGE_ADDRESS, host_access)
        self._install(Group.GRAPHS, GraphHooks(front_end, self.steps.switch_front_end))
        self._install(Group.INDUCTOR, inductor)
        self._install(Group.REGIONS, regions)
        self._install(Group.TRITON, TritonHooks(front_end))
        self._install(Group.NCCL, NcclHooks(front_end))
        self._install(Group.C10D, collectives)
        self._install(Group.THREADS, threads)
        self._install(Group.NAMES, self._names)
        front_end.locator.sites.root_called = self._names.model_called
        if backward_shadow := BackwardShadow(recorder) if options.shadow and not options.only else None:
            recorder.add_observer(backward_shadow)
        self._install(Group.AUTOGRAD, AutogradHooks(front_end, backward_shadow))
        if isinstance(front_end, RecordingMode):
            self._undo.enter_context(dispatch.watching_autocast())
            if options.shadow:
                self._install(Group.KERNELS, self._undo.enter_context(stock.RegistrationWatch()))
            if torch_compat.GUARDS_SEE_MODES:
                self._install(Group.GUARDS, inductor)
        if not torch_compat.COMPILES_UNDER_A_MODE:
            self._install(Group.NO_COMPILER, inductor)
        if options.eager:
            self._undo.enter_context(when_imported("torch._dynamo", lambda _: self._turn_compilation_off(inductor)))
        front_end.go_live()
        if not front_end.before_start:
            front_end.insert()
        self._session.journal.update_metadata(unrecorded_threads=threads.unrecorded())

    def _turn_compilation_off(self, inductor: InductorHooks) -> None:
        self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        self._install(Group.EAGER, inductor)

    def remove_hooks(self) -> None:
        self._front_end.close()
        self._undo.close()

    def detach(self) -> None:
        self.remove_hooks()
        self._recorder.close()
        with self._session.guarded():
            self._session.journal.update_metadata(
                extensions=_native_extensions(),
                variables=flags.variables(),
                environment={"packages": imported_packages()},
            )

    def note_failure(self, error: BaseException) -> None:
        """Store an exception that ends the recorded code, with what its frames say of the cause."""
        failure, sources = frames.failure_of(error, self._errors.op_behind(error))
        # It looks at the program's objects, which may be anything. The exception is stored without them then.
        with suppress(Exception), self._front_end.suspended(), torch_compat.no_torch_function():
            PostMortem(self._recorder, self._front_end.locator).examine(error, failure)
        self._session.note_failure(failure, sources)

    def _thread_died(self, error: BaseException) -> None:
        """The process goes on, but the work of that thread is lost."""
        if not self._session.active or isinstance(error, SystemExit):
            return
        index = self._errors.op_behind(error)
        # Libraries let their own background threads die, as of a failed download. That costs no computation.
        if index is not None or (self._recorder.has_recorded_this_thread and not self._has_failed):
            self._has_failed = True
            with self._session.guarded():
                self.note_failure(error)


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
