"""The messages about one isolated op. They hold plain values, so the parent needs no torch."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

Window = tuple[int, int]  # the start and stop of what is kept along an axis


class Axis(NamedTuple):
    """Something about a call that can be made smaller."""

    owner: str  # a tensor, an integer that states a size, or a list of tensors, named as in `tensors[2]`
    size: int
    dim: int | None = None  # of a tensor
    rank: int = 0
    is_list: bool = False


class Workaround(StrEnum):
    """A change to a call that may avoid a faulty kernel. The values appear in reports."""

    FLOAT64 = "float64"
    CONTIGUOUS = "contiguous inputs"
    CPU = "the CPU"
    NO_CUDNN = "cuDNN off"


@dataclass(frozen=True)
class Symptom:
    """How one attempt went. Two are equal if they are the same failure."""

    kind: str | None = None  # a FindingKind, or None if the op did not fail
    identity: str = ""  # what must stay the same while inputs shrink
    text: str = field(default="", compare=False)  # follows the op's name
    unchecked: str | None = field(default=None, compare=False)  # why it is not known whether the result is right

    @property
    def is_fatal(self) -> bool:
        return self.kind in ("crash", "device-fault")


class LoadedOp(NamedTuple):
    """The worker's answer to `load`: how the op can be shrunk, and which workarounds apply."""

    cpu_fallback: bool  # the CPU runs it for a device that is not here
    axes: list[Axis]
    workarounds: dict[str, str | None]  # those that apply, each with the reason if it cannot be tried
    subject: str  # the op and its place. For a region or a CUDA graph, that of the op in it which fails
    is_kernel: bool  # a Triton kernel, which has axes only if it has a reference
