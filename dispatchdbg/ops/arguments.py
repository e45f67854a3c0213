"""Arguments as JSON, and back. Decoding only ever picks from fixed tables."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch

from dispatchdbg.ops import sparse

_NAMED: dict[str, type] = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_BY_NAME = {
    tag: {str(value).removeprefix("torch."): value for value in vars(torch).values() if type(value) is kind}
    for tag, kind in _NAMED.items()
}
DTYPES: dict[str, torch.dtype] = _BY_NAME["dtype"]  # type: ignore[assignment]


class Undecodable(Exception):
    """The trace does not hold this argument in a form that can be passed again."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def stream_handle(stream: Any) -> int:
    """The driver's, which only the class in torch.cuda tells in every version."""
    if not isinstance(stream, torch.cuda.Stream):
        names = ("stream_id", "device_index", "device_type")
        stream = torch.cuda.Stream(**{name: getattr(stream, name) for name in names})
    return int(stream.cuda_stream)


def encode(value: Any, place: Callable[[torch.Tensor], int]) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if isinstance(value, torch.Tensor):
        encoded: dict[str, Any] = {"tensor": place(value)}
        if sparse.has_parts(value):
            parts = [place(part) for part in sparse.parts(value).values()]
            layout = str(value.layout).removeprefix("torch.")
            encoded |= {
                "sparse": layout,
                "size": list(value.shape),
                "coalesced": sparse.is_coalesced(value),
                "parts": parts,
            }
        return encoded
    if isinstance(value, list | tuple):
        return [encode(item, place) for item in value]
    if isinstance(value, complex):
        return {"complex": [encode(value.real, place), encode(value.imag, place)]}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.Stream) and value.device.type == "cuda":
        return {"stream": stream_handle(value)}
    if isinstance(value, torch.Generator):
        return {"generator": str(value.device)}
    for tag, kind in _NAMED.items():
        if isinstance(value, kind):
            return {tag: str(value).removeprefix("torch.")}
    return {"opaque": type(value).__name__}


def decode(value: Any, tensor: Callable[[int], torch.Tensor], device: Callable[[str], torch.device]) -> Any:
    """A generator becomes None: replay gives its state to the device's default one."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [decode(item, tensor, device) for item in value]
        case {"sparse": str(layout), "size": list(size), "coalesced": bool(coalesced), "parts": list(parts)}:
            known = decode({"layout": layout}, tensor, device)
            pieces = [decode({"tensor": position}, tensor, device) for position in parts]
            with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
                return sparse.assemble(known, size, pieces, coalesced)
        case {"tensor": int(position)} if position >= 0:
            return tensor(position)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"complex": [real, imaginary]}:
            halves = decode([real, imaginary], tensor, device)
            if all(isinstance(half, float) for half in halves):
                return complex(*halves)
        case {"device": str(name)}:
            return device(name)
        case {"generator": _}:
            return None
        case dict() if len(value) == 1:
            ((tag, name),) = value.items()
            if isinstance(name, str) and name in _BY_NAME.get(tag, ()):
                return _BY_NAME[tag][name]
    raise Undecodable
