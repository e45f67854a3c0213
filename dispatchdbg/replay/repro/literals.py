"""Values as Python source. Whatever came from a trace goes through here, and so stays data."""

import keyword
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dispatchdbg.devices.base import as_bytes
from dispatchdbg.replay.isolate.case import write_bytes
from dispatchdbg.replay.repro.folder import DATA

_MOST_INLINE = 32  # elements
_INLINE_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}

LOAD = """\
def load(name, dtype):
    return torch.frombuffer(bytearray(Path(__file__).with_name(name).read_bytes()), dtype=dtype)"""


def string(text: str) -> str:
    literal = ascii(text)
    return f'"{literal[1:-1]}"' if '"' not in text and "'" not in text else literal


def comment(text: str) -> str:
    """Printable ASCII, so that nothing in it can end the line."""
    return "# " + re.sub(r"[^ -~]", lambda found: ascii(found[0])[1:-1], text[:300])


def attribute(owner: str, name: str) -> str:
    plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{owner}.{name}" if plain else f"getattr({owner}, {string(name)})"


def number(value: complex, dtype: torch.dtype = torch.float64) -> str:
    if isinstance(value, complex):
        return f"complex({number(value.real, dtype.to_real())}, {number(value.imag, dtype.to_real())})"
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return repr(next((near for near in shorter if torch.tensor(near, dtype=torch.float64).to(dtype) == value), value))


def value(item: Any, device: Callable[[torch.device], str], tensor: Callable[[torch.Tensor], str]) -> str:
    match item:
        case list() | tuple():
            return f"[{', '.join(value(part, device, tensor) for part in item)}]"
        case torch.Tensor():
            return tensor(item)
        case torch.device():
            return f"torch.device({device(item)})"
        case torch.dtype() | torch.layout() | torch.memory_format() | None:
            return str(item)
        case str():
            return string(item)
    return number(item)


class Data:
    """Turns tensors into expressions. It owns the data files, for tensors too long to write in the script."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files: list[str] = []

    def storage(self, label: str, storage: torch.UntypedStorage, dtype: torch.dtype) -> str:
        """An expression for a flat CPU tensor of a storage's bytes."""
        data = as_bytes(storage)
        count = len(data) // dtype.itemsize
        data = data[: count * dtype.itemsize]
        if not count:
            return f"torch.empty(0, dtype={dtype})"
        if dtype in _INLINE_TYPES and (inline := _inline(data, count, dtype)):
            return inline
        name = DATA.format(re.sub(r"[^a-z0-9]+", "_", label.lower()).strip("_")[:40])
        name = DATA.format(f"{len(self.files)}") if name in self.files else name
        self.files.append(name)
        write_bytes(data, self._folder / name)
        return f"load({string(name)}, {dtype})"

    def tensor(self, label: str, tensor: torch.Tensor) -> str:
        """An expression for a tensor's values, on the CPU."""
        copy = tensor.cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        return f"{self.storage(label, copy.untyped_storage(), copy.dtype)}.view({list(copy.shape)})"


def _inline(data: torch.Tensor, count: int, dtype: torch.dtype) -> str | None:
    size = dtype.itemsize
    if count <= _MOST_INLINE:
        numbers = ", ".join(number(item, dtype) for item in data.cpu().view(dtype).tolist())
        return f"torch.tensor([{numbers}], dtype={dtype})"
    if torch.equal(data[size:], data[:-size]):
        return f"torch.full([{count}], {number(data[:size].cpu().view(dtype).item(), dtype)}, dtype={dtype})"
    return None
