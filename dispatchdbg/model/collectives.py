"""What a trace says of collectives, beyond their own rows: who waits for them, and what they carried."""

import re
from enum import StrEnum
from typing import NamedTuple, Self

WAITER = "waiter"  # in the `detail` of a collective that returns before it is over
OF = "of"  # in the `detail` of a wait or a probe: the index of its collective. A wait that lacks it may be for any
SENT, RECEIVED = "sent", "received"  # the `op` of the probes. The first is also the collective's key for its probe
WAIT_TENSOR = "_c10d_functional.wait_tensor.default"
PASSES_ON = (WAIT_TENSOR, "_c10d_functional._wrap_tensor_autograd.default")  # they return their input

# Families in which a rank sends each peer a piece of its own, and those in which it gets one from each.
SCATTERING = ("reduce_scatter", "all_to_all", "scatter")
GATHERING = ("all_gather", "all_to_all", "gather")
FROM_ROOT, TO_ROOT = ("broadcast", "scatter"), ("reduce", "gather")


class Waiter(StrEnum):
    PROGRAM = "program"  # it got the handle, so every wait is in the trace
    ANY = "any"  # C++ may wait, which is not seen


class Piece(NamedTuple):
    """The `name` of a probe's output: which of the call's tensors, and which rank of the group it is for or from."""

    slot: int
    peer: int | None = None

    def __str__(self) -> str:
        return f"tensor {self.slot}" + ("" if self.peer is None else f", peer {self.peer}")

    @classmethod
    def parse(cls, name: str) -> Self | None:
        found = re.fullmatch(r"tensor ([0-9]{1,9})(?:, peer ([0-9]{1,9}))?", name)
        return cls(int(found[1]), found[2] and int(found[2])) if found else None  # type: ignore[arg-type]
