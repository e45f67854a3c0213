"""What the program calls a tensor: a parameter, its gradient, a buffer, an optimizer's state, or the loss."""

from enum import StrEnum
from typing import NamedTuple

NAMES = "names"  # in an event's stored `detail`: four numbers for each tensor that had a name just after that event
RENEWED_EVERY = 100_000  # events, after which the recorder writes every name again. So a reader looks no further
FROZEN = "frozen"  # the `key` of a parameter that needs no gradient
OPTIMIZED = "optimized"  # and of one that an optimizer has, once that has taken a step


class TensorRole(StrEnum):
    LOSS = "loss"
    PARAMETER = "parameter"
    GRADIENT = "gradient"
    ACTIVATION = "activation"  # a module's output. The rows show those, so only each root module's class is recorded
    BUFFER = "buffer"
    STATE = "state"  # an optimizer's


class Relation(StrEnum):
    """How a tensor stands to the one that has the name. Each value words it."""

    SAME = "{}"  # the same bytes, in any shape
    PART = "part of {}"
    HOLDS = "a buffer that holds {}"
    CAST = "a cast of {}"
    BEFORE_CAST = "{}, before its cast"


class Symbol(NamedTuple):
    """An entry of `RunInfo.names`."""

    role: str
    model: str  # the variable or the class of the root module; empty for a tensor in no module
    path: str  # as in named_parameters()
    key: str = ""  # of an optimizer's state; FROZEN or OPTIMIZED; the children of a root module, with spaces between


class Name(NamedTuple):
    """As a reader gives it. A gradient and an optimizer's state have the `name` of their parameter."""

    name: str  # with its model in front, if the run has several
    role: str
    key: str = ""
    relation: Relation = Relation.SAME
    others: int = 0  # further named tensors that a flat buffer holds

    def __str__(self) -> str:
        text = f"{self.name}.grad" if self.role == TensorRole.GRADIENT else self.name
        text = f"{self.key} of {text}" if self.role == TensorRole.STATE else text
        return self.relation.format(f"{text} and {self.others:,} more" if self.others else text)
