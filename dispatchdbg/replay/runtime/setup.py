"""The environment of a replay."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import Backend
from dispatchdbg.devices.host import hash_memory
from dispatchdbg.devices.layout import Layout, layout_of
from dispatchdbg.devices.select import open_backend
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.errors import UsageError, describe
from dispatchdbg.model.run import RunInfo
from dispatchdbg.ops import stock
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.operator import Operator, operator_of
from dispatchdbg.ops.reference_devices import ReferenceDevices
from dispatchdbg.replay.runtime.allowlist import may_run

_CPU = torch.device("cpu")
# The modules that register PyTorch's own custom ops, by namespace. A trace can choose among these, and no others.
FRAMEWORK_OPS = {"fsdp": "torch.distributed.fsdp", "torchvision": "torchvision.ops"}


def _present(name: str) -> torch.device | None:
    """The named device or, failing that, the first of its type."""
    try:
        device = torch.device(name)
        if device.type in ("cpu", "meta"):
            return _CPU if device.type == "cpu" else None
        module = torch.get_device_module(device.type)
        if not module.is_available():
            return None
        return torch.device(device.type, device.index if (device.index or 0) in range(1, module.device_count()) else 0)
    except (RuntimeError, AttributeError, ImportError):
        return None


class Setup:
    """Maps recorded devices and op names to local ones, after running the user's imports. It owns the back ends."""

    def __init__(self, info: RunInfo, device: str | None, imports: list[str], exhaustive: bool = False) -> None:
        self.exhaustive, self.reference_devices = exhaustive, ReferenceDevices()
        self.threads: int | None = None  # how many cores this replay may keep busy
        self.forced_flags: dict[str, Any] = {}  # these override the recorded flags
        # For compiled regions, so that each graph is compiled once however often the trace is replayed.
        self.programs: dict[bytes, Any] = {}
        self.compiled: dict[int, Any] = {}
        self.compile_failures: dict[tuple[int, bool], str] = {}
        before = _registered()
        if imports:
            stock.remember()
        for target in imports:
            _load(target)
        self._allowed = _registered() - before | set(filter(_is_built_in, before))
        self._operators: dict[str, Operator | None] = {}
        chosen = _present(device) if device else None
        if device and (chosen is None or (torch.device(device).index or 0) != (chosen.index or 0)):
            raise UsageError(f"--device {device} is not available on this machine")
        # A device that the user names takes the accelerator's work, or the CPU's if there was no accelerator.
        names = [name for name in info.devices if name != "cpu"]
        self.devices = {"cpu": chosen if chosen and not names else _CPU}
        self.devices |= {name: chosen or _present(name) or _CPU for name in names}
        self._backends = {device: open_backend(device) for device in {_CPU, *self.devices.values()}}
        self.differences = {name: self._difference(info, name) for name in self.devices}
        # Recorded devices that are absent, so the CPU runs their ops. A CPU kernel's error is then not the run's.
        self.cpu_fallback = {name for name in names if self.devices[name] == _CPU}

    def _difference(self, info: RunInfo, name: str) -> str | None:
        recorded, here = info.devices.get(name, {}), self._backends[self.devices[name]].describe()
        if any(recorded.get(key) != value for key, value in here.items()):
            return f"{recorded.get('name')} there, {here['name']} here"
        if info.environment.get("torch") != torch.__version__:
            return f"torch {info.environment.get('torch')} there, {torch.__version__} here"
        return None

    def backend(self, device: torch.device) -> Backend:
        return self._backends[device]

    def digest(self, tensor: torch.Tensor, likely: Digest | None = None) -> Digest:
        """On the CPU, it takes less time to confirm a `likely` digest than to compute one."""
        if likely and tensor.is_cpu and likely.hash == self.hash(tensor):
            return likely
        return self.backend(tensor.device).digest_now(tensor, _layout(tensor))

    def hash(self, tensor: torch.Tensor) -> int:
        """That of its digest, unless it is on the CPU and holds a NaN."""
        if tensor.is_cpu:
            return hash_memory(tensor.untyped_storage().data_ptr(), _layout(tensor))
        return self.digest(tensor).hash

    @contextlib.contextmanager
    def spare_threads(self) -> Iterator[None]:
        """For references. An op itself needs the recorded number of threads, which decides how it rounds."""
        before = torch.get_num_threads()
        if self.threads in (None, before):
            yield
            return
        torch.set_num_threads(self.threads or before)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def operator(self, name: str) -> Operator | None:
        """None if the op is not registered here, or may not run. The name is untrusted, so it is only looked up."""
        if name not in self._operators:
            self._operators[name] = self._find(name)
        return self._operators[name]

    def _find(self, name: str) -> Operator | None:
        if name.count(".") != 2:
            return None
        namespace, base, overload = name.split(".")
        qualified = f"{namespace}::{base}" + ("" if overload == "default" else f".{overload}")
        if namespace in FRAMEWORK_OPS:
            with contextlib.suppress(ImportError, RuntimeError):  # it is missing, or built for another torch
                importlib.import_module(FRAMEWORK_OPS[namespace])
                self._allowed |= {qualified} & _registered()
        if _is_built_in(qualified) and qualified not in self._allowed:  # the compiler adds some when it is imported
            self._allowed |= {qualified} & _registered()
        if qualified not in self._allowed:
            return None
        func: Any = getattr(getattr(getattr(torch.ops, namespace), base), overload)
        return op if may_run(op := operator_of(func)) else None


def _layout(tensor: torch.Tensor) -> Layout:
    place = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
    return layout_of(0, dtype_name(tensor.dtype), tensor.itemsize, *place)


def _is_built_in(qualified: str) -> bool:
    return qualified.startswith(("aten::", "prims::"))


def _registered() -> set[str]:
    return set(torch_compat.registered_op_names())


def _load(target: str) -> None:
    path = Path(target)
    is_file = path.suffix in (".py", ".so") or path.is_file()
    if is_file and not path.is_file():
        raise UsageError(f"--import {target}: there is no such file")
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    sys.argv = [target]
    try:
        if not is_file:
            importlib.import_module(target)
        elif path.suffix == ".so":
            torch.ops.load_library(target)
        else:
            name = path.stem if path.stem not in sys.modules else f"_imported_{path.stem}"
            loader = importlib.machinery.SourceFileLoader(name, str(path.absolute()))
            spec = importlib.util.spec_from_loader(name, loader)
            assert spec is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            loader.exec_module(sys.modules[name])
    except (Exception, SystemExit) as error:
        raise UsageError(f"--import {target} failed: {describe(error)}") from None
