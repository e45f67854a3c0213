"""The messages about one region. They hold plain values, so the parent needs no torch."""

from typing import Any, NamedTuple


class Variant(NamedTuple):
    """A way to compile a region, or a part of it."""

    kept: list[int] | None = None  # the positions of its nodes; None for the region as it was recorded
    outputs: list[int] | None = None  # the values that it returns; None for all that the other nodes need
    static: bool = False
    backend: str = "inductor"
    options: dict[str, Any] | None = None


class LoadedRegion(NamedTuple):
    """The worker's answer to `load_region`."""

    nodes: int
    is_dynamic: bool
    options: list[dict[str, Any]]  # changes to the compiler's options that may avoid a fault, the mildest first
