"""One call with all that it needs to run again, and keeping it on disk for the next worker."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import as_bytes
from dispatchdbg.devices.host import memory
from dispatchdbg.model.events import Access
from dispatchdbg.ops import arguments
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import Operator

_PIECE = 1 << 26


@dataclass(frozen=True)
class Case:
    """One call, with the device, flags and random state that it needs. It owns the call's tensors."""

    call: Call
    device: torch.device
    settings: dict[str, Any]
    generator: torch.Tensor | None = None  # the state that a random op starts from

    @property
    def is_dense(self) -> bool:
        return all(tensor.layout == torch.strided for _, tensor in self.call.tensors())

    def clone_mutated_args(self) -> Call:
        """The call, with copies of the storages that the op writes. Views of one storage still share it."""
        written = [tensor for _, tensor in self.call.tensors(Access.WRITE, Access.UPDATE)]
        storages = {tensor.untyped_storage() for tensor in written if tensor.layout == torch.strided}
        copies = {storage: storage.clone() for storage in storages}

        def copy(_: str, tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout != torch.strided:
                return tensor.clone()
            storage = copies.get(tensor.untyped_storage())
            return tensor if storage is None else placed(tensor, storage, int(tensor.storage_offset()))

        return self.call.map(copy)

    def save(self, folder: Path) -> None:
        storages: dict[torch.UntypedStorage, int] = {}
        tensors: list[list[Any]] = []

        def place(tensor: torch.Tensor) -> int:
            number = storages.setdefault(tensor.untyped_storage(), len(storages))
            layout = [tensor.storage_offset(), tensor.shape, tensor.stride()]
            tensors.append([number, arguments.dtype_name(tensor.dtype), layout, tensor.is_conj(), tensor.is_neg()])
            return len(tensors) - 1

        values = {**self.call.arguments, "": self.generator}
        encoded = {name: arguments.encode(value, place) for name, value in values.items()}
        for storage, number in storages.items():
            write_bytes(as_bytes(storage), folder / str(number))
        devices = [str(storage.device) for storage in storages]
        # Written last, so a folder that has it is complete.
        (folder / "case.json").write_text(json.dumps([encoded, tensors, devices, str(self.device), self.settings]))

    @classmethod
    def load(cls, folder: Path, op: Operator) -> Self | None:
        if not (folder / "case.json").exists():
            return None
        encoded, tensors, devices, device, settings = json.loads((folder / "case.json").read_text())
        storages = [_read_bytes(folder / str(number), name).untyped_storage() for number, name in enumerate(devices)]

        def tensor(position: int) -> torch.Tensor:
            number, dtype, layout, conj, neg = tensors[position]
            empty = torch.empty(0, dtype=arguments.DTYPES[dtype], device=devices[number])
            return with_bits(empty.set_(storages[number], *layout), conj, neg)

        values = {name: arguments.decode(value, tensor, torch.device) for name, value in encoded.items()}
        generator = values.pop("")
        return cls(Call(op, values), torch.device(device), settings, generator)


def with_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    torch_compat.set_lazy_bits(tensor, conj=conj, neg=neg)
    return tensor


def placed(
    like: torch.Tensor, storage: torch.UntypedStorage, offset: int, stride: tuple[int, ...] | None = None
) -> torch.Tensor:
    """A view of a storage with another tensor's dtype, shape and lazy bits."""
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    return with_bits(tensor.set_(storage, offset, like.shape, stride or like.stride()), like.is_conj(), like.is_neg())


def map_named(call: Call, change: Callable[[str, Any], Any]) -> Call:
    """Change every value, where an element of a list is named as in `tensors[2]`. A list comes after its elements."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            value = [visit(f"{name}[{position}]", item) for position, item in enumerate(value)]
        return change(name, value)

    return call.with_arguments(**{name: visit(name, value) for name, value in call.arguments.items()})


def write_bytes(data: torch.Tensor, path: Path) -> None:
    with path.open("wb") as file:
        for piece in data.split(_PIECE):
            host = piece.cpu()
            file.write(memory(host.data_ptr(), host.numel()))


def _read_bytes(path: Path, device: str) -> torch.Tensor:
    data = torch.empty(path.stat().st_size, dtype=torch.uint8, device="cpu")
    with path.open("rb") as file:
        file.readinto(memory(data.data_ptr(), data.numel()))
    return data.to(device)
