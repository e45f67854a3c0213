"""Writing the script: what it is about, the settings, the inputs, and a verdict."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.events import Event
from dispatchdbg.model.run import RunInfo
from dispatchdbg.ops import kernels, sparse
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.replay.isolate.attempt import Attempt
from dispatchdbg.replay.isolate.case import Case
from dispatchdbg.replay.isolate.messages import Symptom, Window
from dispatchdbg.replay.isolate.worker import IsolateWorker
from dispatchdbg.replay.repro import assertions, literals, settings
from dispatchdbg.replay.repro.folder import SCRIPT
from dispatchdbg.replay.repro.outcome import command

# Python reads an encoding from a comment in the first two lines, so those hold no text from the trace.
TITLE = '''\
"""One PyTorch operator, cut out of a recorded run by dispatchdbg. Exits non-zero if the failure shows."""
'''
_REGISTER = '''\
def register(target):
    """Run a file, a module or a shared library for the ops and kernels that it defines."""
    path = Path(target)
    if path.suffix in (".so", ".dylib", ".dll"):
        return torch.ops.load_library(target)
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [target]
    return runpy.run_path(target) if path.is_file() else importlib.import_module(target)'''
REGISTERED = "registered = [register(target) for target in sys.argv[1:]]  # kernels last as long as these do"
_MODULES = ("faulthandler", "functools", "importlib", "platform", "runpy", "sys", "traceback", "triton")


def write(
    isolated: IsolateWorker, windows: list[Window] | None, symptom: dict[str, Any], folder: str, imports: list[str]
) -> list[str]:
    """Write the script and its data for the loaded op. Returns a description of each tensor argument."""
    case, expected, event = isolated.resized(windows), Symptom(**symptom), isolated.event
    assert case is not None
    attempt = Attempt(expected) if expected.is_fatal else isolated.rerun(case)
    wrong = attempt.outputs.get(attempt.output or "", next(iter(attempt.outputs.values()), None))
    if attempt.mismatch and wrong is not None and wrong.layout != torch.strided:
        raise UsageError(f"{event.name} ({event.place}) has a sparse result, which repro cannot compare")
    try:
        source = _source(isolated, case, expected, attempt, literals.Data(Path(folder)), imports)
        Path(folder, SCRIPT).write_text(source, encoding="ascii")
    except OSError as error:
        raise UsageError(f"cannot write the repro: {error.strerror}") from None
    return [f"{name} {dtype_name(tensor.dtype)}{list(tensor.shape)}" for name, tensor in case.call.tensors()]


def _source(
    isolated: IsolateWorker, case: Case, symptom: Symptom, attempt: Attempt, data: literals.Data, imports: list[str]
) -> str:
    setup = [f"DEVICE = {literals.string(str(case.device))}", *versions(case.device)]
    setup += [REGISTERED] * bool(imports)
    setup += settings.lines_for(case.settings, case.device.type, case.call.op, isolated.default_flags)
    inputs = call_lines(case, data)
    if case.generator is not None:
        state = data.storage("generator", case.generator.untyped_storage(), torch.uint8)
        inputs.append(settings.generator_line(case.device, state))
    epilogue = assertions.epilogue(case, symptom, attempt, data)
    parts = [*epilogue.helpers, "\n\n".join("\n".join(part) for part in (setup, inputs, epilogue.lines))]
    return assembled(TITLE, header(isolated.event, isolated.trace.info, symptom, imports), parts, data, imports)


def assembled(title: str, comments: list[str], parts: list[str], data: literals.Data, imports: list[str]) -> str:
    """The whole script, with the imports and helpers that its parts need."""
    body = "\n\n\n".join([*[_REGISTER] * bool(imports), *[literals.LOAD] * bool(data.files), *parts])
    modules = [f"import {module}" for module in _MODULES if re.search(rf"(?<![\w.\"]){module}\.", body)]
    modules += ["from pathlib import Path"] * ("Path(" in body)
    return "\n".join(
        [title, *comments, "", *modules, "", "import torch", "", *[""] * body.startswith("def "), body, ""]
    )


def header(event: Event, info: RunInfo, symptom: Symptom, imports: list[str]) -> list[str]:
    source = (info.source(event.file, event.line) or "").strip()
    machine = info.devices.get(event.device or "", {}).get("name")
    lines = [
        f"{event.name} {symptom.text}" if symptom.kind else f"{event.name} did not fail when it was run by itself",
        f"From {event.location}" + (f": {source}" if source else ""),
        f"Recorded with torch {info.environment.get('torch')} on {machine}",
    ]
    if imports:
        lines.append(f"Run it with the code that defines the op or its kernel: {command(SCRIPT, imports)}")
    return [literals.comment(line) for line in lines]


def versions(device: torch.device) -> list[str]:
    lines = ['print("torch", torch.__version__, "| Python", platform.python_version(), "|", platform.platform())']
    if device.type == "cuda":
        lines.append(
            'print(torch.cuda.get_device_name(DEVICE), "| CUDA", torch.version.cuda, "| cuDNN", '
            "torch.backends.cudnn.version())"
        )
    elif device.type == "cpu":
        lines.append('print("CPU", torch.backends.cpu.get_cpu_capability())')
    return [*lines, "sys.stdout.flush()"]


def call_lines(case: Case, data: literals.Data) -> list[str]:
    call, tensors, op = case.call, Tensors(dict(case.call.tensors()), case.device, data), "torch.ops"
    for part in call.op.name.split("."):
        op = literals.attribute(op, part)
    launch = kernels.launch_of(call)
    lines = [*tensors.shared_lines(), *(_launch_lines(launch) if launch else [f"op = {op}"]), "arguments = {"]
    for name, value in call.arguments.items():
        lines.append(f"    {literals.string(name)}: {literals.value(value, tensors.device, tensors.source)},")
    return [*lines, "}"]


def _launch_lines(launch: kernels.KernelLaunch) -> list[str]:
    """The names are those of the imported kernel, and not the trace's."""

    def source(value: Any) -> str:
        is_dtype = hasattr(value, "codegen_name")
        return f"triton.language.{value.codegen_name()}" if is_dtype else literals.value(value, str, str)

    name = literals.string(launch.kernel.fn.__name__)
    scalars = "".join(f", {parameter}={source(value)}" for parameter, value in launch.scalars.items())
    return [
        "names = [found if isinstance(found, dict) else vars(found) for found in registered if found]",
        f"kernel = next(found[{name}] for found in names if {name} in found)",
        "while not isinstance(kernel, triton.JITFunction):  # under an autotuner, say",
        "    kernel = kernel.fn",
        f"op = functools.partial(kernel[{tuple(map(int, launch.grid))}]{scalars})",
    ]


class Tensors:
    """The source that rebuilds some tensors. A storage that several of them share gets a variable."""

    def __init__(self, tensors: dict[str, torch.Tensor], device: torch.device, data: literals.Data) -> None:
        self._main_device, self._data = device, data
        self._users: dict[torch.UntypedStorage, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for name, tensor in tensors.items():
            for label, part in sparse.with_parts(name, tensor):
                if part.layout == torch.strided:
                    self._users[part.untyped_storage()].append((label, part))
        self._shared: dict[torch.UntypedStorage, str] = {}

    def shared_lines(self) -> list[str]:
        """These come first."""
        lines = []
        for storage, users in self._users.items():
            if len(users) > 1:
                flat = self._flat(storage)
                self._shared[storage] = f"shared{len(self._shared) + 1}"
                lines.append(f"{self._shared[storage]} = {flat}")
        return lines

    def device(self, device: torch.device) -> str:
        return "DEVICE" if device == self._main_device else literals.string(str(device))

    def _dtype(self, storage: torch.UntypedStorage) -> torch.dtype:
        dtypes = {tensor.dtype for _, tensor in self._users[storage]}
        return dtypes.pop() if len(dtypes) == 1 else torch.uint8

    def _flat(self, storage: torch.UntypedStorage) -> str:
        values = self._data.storage(self._users[storage][0][0], storage, self._dtype(storage))
        stays = storage.device.type == "cpu" and self._main_device.type != "cpu"
        return values if stays else f"{values}.to({self.device(storage.device)})"

    def _sparse(self, tensor: torch.Tensor) -> str:
        parts = ", ".join(map(self.source, sparse.parts(tensor).values()))
        if tensor.layout == torch.sparse_coo:
            maker, option = "sparse_coo_tensor", f"is_coalesced={tensor.is_coalesced()}"
        else:
            maker, option = "sparse_compressed_tensor", f"layout={tensor.layout}"
        device = self.device(tensor.device)
        return f"torch.{maker}({parts}, {list(tensor.shape)}, {option}, device={device}, check_invariants=False)"

    def source(self, tensor: torch.Tensor) -> str:
        if sparse.is_sparse(tensor):
            return self._sparse(tensor)
        storage = tensor.untyped_storage()
        source = self._shared.get(storage) or self._flat(storage)
        count = storage.nbytes() // tensor.itemsize
        if tensor.dtype != self._dtype(storage):
            source += f"[:{count * tensor.itemsize}].view({tensor.dtype})"
        shape, stride, offset = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
        if offset or count != tensor.numel() or tensor.stride() != torch.empty(shape, device="meta").stride():
            source += f".as_strided({shape}, {stride}{f', {offset}' if offset else ''})"
        elif len(shape) != 1:
            source += f".view({shape})"
        source += ".conj()" if tensor.is_conj() else ""
        return f"torch._neg_view({source})" if tensor.is_neg() else source
