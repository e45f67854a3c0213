"""What the parent and the worker send each other, one JSON line at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dispatchdbg.model.findings import Conclusions

Message = dict[str, Any]
Send = Callable[..., None]  # sends its keyword arguments to the parent, as one message


class WorkerConfig(NamedTuple):
    """What a worker process is started with."""

    path: str
    device: str | None
    imports: list[str]
    exhaustive: bool
    guarded: bool  # take device memory from an allocator that can place guard pages
    ignore: list[str]
    search_path: list[str]


@dataclass
class Replayed:
    """The state of a `replay` request: the latest value of each field that the worker sent, and how it ended."""

    conclusions: Conclusions = field(default_factory=Conclusions)
    outcomes: dict[str, str | None] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)
    divergences: dict[str, float] = field(default_factory=dict)
    cpu_fallback: list[str] = field(default_factory=list)
    at: int | None = None  # the last op that was begun
    running: bool = False  # whether it had not returned
    unjudged: int | None = None  # the first of the small ops that have run and are not yet judged
    wanted_before: int = 2**62  # the user has left out the events from here on
    finished: bool = False
    interrupted: bool = False
    overdue: int = 0  # the timeout in seconds, if an op hung in the replay
    device_error: str | None = None
    failure: str | None = None  # why the worker ended early, other than a dead device
    output: str = ""  # what it printed
