"""The options of a recording: keywords of `trace()`, flags of `run`, and DISPATCHDBG_<NAME> variables."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from dispatchdbg.model import patterns
from dispatchdbg.model.errors import UsageError

DEFAULT_OUTPUT = "trace.arrow"
LEAST_SIZE = 16_000_000
RECORDERS = ("auto", "native", "python")
IN_PYTHON = "recording in Python"  # how the warning begins if there is no native recorder
_NEED_THE_MODE = ("sync", "shadow", "check_inputs", "stress")  # they work on each op in Python


def _flag(value: object) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("use 1 or 0")
    return word in ("1", "true", "yes", "on")


def _size(value: object) -> int:
    if (size := patterns.size(value)) < LEAST_SIZE:
        raise ValueError("a trace needs at least 16MB")
    return size


def _seconds(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError("use a positive number of seconds")
    return float(value)


def _recorder(value: object) -> str:
    if (word := str(value).strip().lower()) not in RECORDERS:
        raise ValueError("use auto, native or python")
    return word


def _list(value: Any) -> str:
    return ",".join(patterns.words(value))


_PARSERS: dict[str, Callable[[Any], object]] = {
    "output": os.fspath,
    **dict.fromkeys(
        ("sync", "shadow", "spot_check", "light", "eager", "check_inputs", "stress", "stop_on_finding"), _flag
    ),
    "stress_seed": int,
    "steps": patterns.steps_text,
    "only": _list,
    "ignore": _list,
    "capture": lambda text: patterns.Call.parse(text) and text,
    "max_size": _size,
    "hang_timeout": _seconds,
    "recorder": _recorder,
}


@dataclass(frozen=True)
class Options:
    output: str = DEFAULT_OUTPUT
    sync: bool = False
    shadow: bool = False
    light: bool = False
    eager: bool = False
    check_inputs: bool = False
    stress: bool = False
    stress_seed: int = 0
    steps: str | None = None
    only: str = ""  # lists are joined by commas, as in a variable
    ignore: str = ""
    capture: str | None = None
    max_size: int = 8 << 30
    stop_on_finding: bool = False
    hang_timeout: float | None = None
    recorder: str = "auto"
    spot_check: bool = False

    def __post_init__(self) -> None:
        if self.only and not (self.shadow or self.spot_check):
            raise UsageError(
                "`only` narrows the shadow, so it needs `shadow` or `spot_check`; `steps` narrows what is recorded"
            )
        if self.stress_seed and not self.stress:
            raise UsageError("`stress_seed` needs `stress`")
        for name in ("check_inputs", "capture"):
            if self.light and getattr(self, name):
                raise UsageError(f"`{name}` needs the digests and values that `light` leaves out")
        if self.capture and not self.records(patterns.Call.parse(self.capture).step):
            raise UsageError(f"capture={self.capture} lies outside steps={self.steps}")
        if self.recorder == "native" and self.needs_the_mode:
            raise UsageError(f"`{self.needs_the_mode}` works on each op in Python, so it cannot use recorder=native")

    @property
    def needs_the_mode(self) -> str | None:
        """The first option that only the dispatch mode serves."""
        return next((name for name in _NEED_THE_MODE if getattr(self, name)), None)

    @property
    def waits_after_ops(self) -> bool:
        return self.sync or self.shadow

    def records(self, step: int) -> bool:
        return self.steps is None or any(step in wanted for wanted in patterns.step_ranges(self.steps))

    @classmethod
    def resolve(cls, **given: object) -> Self:
        """An option given as None falls back to its variable, then to its default."""
        if unknown := sorted(given.keys() - _PARSERS.keys()):
            raise UsageError(f"there is no option {unknown[0]!r}; the options are {', '.join(_PARSERS)}")
        chosen: dict[str, Any] = {}
        for name, parse in _PARSERS.items():
            origin, value = name, given.get(name)
            if value is None:
                origin = f"DISPATCHDBG_{name.upper()}"
                value = os.environ.get(origin) or None
            if value is not None:
                try:
                    chosen[name] = parse(value)
                except (TypeError, ValueError) as error:
                    raise UsageError(f"{origin}={value!r} is not valid: {error}") from None
        return cls(**chosen)
