"""What became of comparing a custom backward with its forward's derivative, in the replay or under the shadow."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

DERIVATIVES = "derivatives"  # in the `detail` of the boundary that ends a backward: the shadow's outcomes
APPROXIMATION = "approximation"  # in the `evidence` of an outcome that only its small size excuses


class Agreement(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    DELIBERATE = "deliberate"  # it differs in a way that backwards do on purpose
    UNCHECKED = "unchecked"


@dataclass
class Outcome:
    """For the gradient of one input."""

    input: str
    agreement: str
    text: str = ""  # what is wrong with it, why it may differ, or why it was not checked
    details: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    help: list[str] = field(default_factory=list)
