"""What a trace knows about the run as a whole."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from dispatchdbg.model.events import Frame
from dispatchdbg.model.findings import Conclusions


class State(StrEnum):
    LIVE = "live"  # the process is still recording
    ENDED = "ended"  # the recording was closed in good order
    DIED = "died"  # the process vanished
    ABANDONED = "abandoned"  # the recorder failed, and the program went on without it


@dataclass
class Failure:
    """The exception that left the recording."""

    error: str
    index: int | None  # the op that raised it, if one did
    stack: list[Frame]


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
        return {**vars(self), "failure": failure, "shadow": self.shadow.to_json() if self.shadow else None}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        failure, shadow = data.get("failure"), data.get("shadow")
        if failure:
            failure = Failure(failure["error"], failure["index"], [Frame(*frame) for frame in failure["stack"]])
        return cls(**{**data, "failure": failure, "shadow": Conclusions.from_json(shadow) if shadow else None})
