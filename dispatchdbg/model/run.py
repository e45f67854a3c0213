"""What a trace knows about the run as a whole."""

import itertools
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

from dispatchdbg.model.events import Frame
from dispatchdbg.model.findings import Conclusions

MOST_IN_CENSUS = 200_000  # storages that one lists. Its bytes count them all
OUT_OF_MEMORY = "out of memory"  # begins the name of a census that was taken then


class State(StrEnum):
    LIVE = "live"  # the process is still recording
    ENDED = "ended"  # the recording was closed in good order
    DIED = "died"  # the process vanished
    ABANDONED = "abandoned"  # the recorder failed, and the program went on without it


class Operand(NamedTuple):
    """A tensor that the failing call had at hand, under the name that it has in the code."""

    name: str
    dtype: str
    device: str
    shape: list[int]
    stride: list[int]
    offset: int
    storage: int


class Saved(NamedTuple):
    """The tensor that an autograd node saved, and refused because its version had changed."""

    node: str
    event: int | None  # that made the node
    tensor: Operand


class KeptGraph(NamedTuple):
    """A variable that held tensors with a `grad_fn` when memory ran out."""

    variable: str
    tensors: int
    nodes: int  # that can be reached from them
    oldest: int | None  # the event that made the first of those nodes
    newest: int | None


@dataclass
class Census:
    """The storages that were alive on one device, among those that the recording had met."""

    device: str
    event: int  # the latest one
    nbytes: int
    gaps: str  # the differences between their sorted ids, which are shorter than the ids

    @classmethod
    def of(cls, device: str, event: int, nbytes: int, storages: list[int]) -> Self:
        pairs = itertools.pairwise([0, *sorted(storages)[-MOST_IN_CENSUS:]])
        return cls(device, event, nbytes, " ".join(str(later - earlier) for earlier, later in pairs))

    @property
    def storages(self) -> list[int]:
        return list(itertools.accumulate(map(int, self.gaps.split())))


@dataclass
class Failure:
    """The exception that left the recording."""

    error: str
    index: int | None  # the op that raised it, if one did
    stack: list[Frame]
    operands: list[Operand] = field(default_factory=list)  # if torch raised it with no op
    saved: Saved | None = None
    graphs: list[KeptGraph] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        saved = data.get("saved")
        return cls(
            data["error"],
            data["index"],
            [Frame(*frame) for frame in data["stack"]],
            [Operand(*one) for one in data.get("operands", ())],
            Saved(saved[0], saved[1], Operand(*saved[2])) if saved else None,
            [KeptGraph(*one) for one in data.get("graphs", ())],
        )


@dataclass
class RunInfo:
    run: str  # a random id, which the values file repeats
    state: str = State.LIVE
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    devices: dict[str, dict[str, Any]] = field(default_factory=dict)
    sources: dict[str, dict[str, str]] = field(default_factory=dict)  # file, then line number, to text
    notes: list[str] = field(default_factory=list)
    failure: Failure | None = None
    device_errors: dict[str, str] = field(default_factory=dict)  # devices found dead at the end
    extensions: list[str] = field(default_factory=list)  # native modules that can write tensors unseen
    variables: dict[str, str] = field(default_factory=dict)  # of the environment, that choose a library's kernels
    unrecorded_threads: list[str] = field(default_factory=list)  # that were running when the recording began
    missing_hooks: dict[str, str] = field(default_factory=dict)  # functions that torch lacked, and what that cost
    unseen_waits: list[str] = field(default_factory=list)  # libraries that may have waited for the device
    paused: bool = False  # whether it ended in a step that was not recorded
    hang: dict[str, Any] = field(default_factory=dict)  # the `index` of an op that stalled, and for how many `seconds`
    names: list[Any] = field(default_factory=list)  # the fields of each `names.Symbol`, which `store.names` checks
    censuses: dict[str, Census] = field(default_factory=dict)  # by occasion and device
    step_summaries: str = ""  # if segments were dropped: see `store.step_summaries`
    shadow: Conclusions | None = None
    segments: list[dict[str, int]] = field(default_factory=list)
    rows: int = 0

    @property
    def gpus(self) -> list[str]:
        return sorted(name for name in self.devices if name.startswith("cuda"))

    @property
    def unseen_writer(self) -> str | None:
        """What may have written any tensor with no op in the trace."""
        if self.extensions:
            return f"a native extension ({', '.join(self.extensions[:3])})"
        if self.unrecorded_threads:
            return f"a thread that began before the trace ({', '.join(self.unrecorded_threads[:3])})"
        return None

    def is_dead(self, device: str | None) -> bool:
        """A fault on one GPU may stop the process's others, and the program may not have asked them."""
        gpus = self.gpus
        return any(name in self.device_errors for name in (gpus if device in gpus else [device]))

    def source(self, file: str | None, line: int | None) -> str | None:
        return self.sources.get(file or "", {}).get(str(line))

    def segment_start(self, index: int) -> int:
        """Where a replay must begin to reach an event."""
        return max(segment["first"] for segment in self.segments if segment["first"] <= index)

    def to_json(self) -> dict[str, Any]:
        failure = vars(self.failure) if self.failure else None
        shadow = self.shadow.to_json() if self.shadow else None
        censuses = {name: vars(census) for name, census in self.censuses.items()}
        return {**vars(self), "failure": failure, "shadow": shadow, "censuses": censuses}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        failure, shadow = data.get("failure"), data.get("shadow")
        parts: dict[str, Any] = {
            "failure": Failure.from_json(failure) if failure else None,
            "shadow": Conclusions.from_json(shadow) if shadow else None,
            "censuses": {name: Census(**census) for name, census in data.get("censuses", {}).items()},
        }
        return cls(**(data | parts))
