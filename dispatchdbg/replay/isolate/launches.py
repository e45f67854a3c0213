"""Guesses at the grid and scalars that a kernel's caller would pass for smaller tensors. It needs no torch.

A number that equals a size, a stride or a count of blocks may be that, or may equal it by chance. So these are only
proposals, and `kernel_resize.py` tests each one.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_MOST_PROPOSALS = 24  # for one set of shapes. Each may cost a compilation

Change = tuple[int, int]  # a quantity in the recorded launch, and in the smaller one


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Proposal(NamedTuple):
    grid: tuple[int, ...]
    scalars: dict[str, Any]


def proposals(
    recorded: Proposal, constexprs: Collection[str], layouts: Sequence[tuple[Layout, Layout]]
) -> Iterator[Proposal]:
    """The likeliest first. `layouts` has each tensor's, as recorded and as cut."""
    sizes = [change for old, new in layouts for change in _sizes(old, new)]
    strides = [change for old, new in layouts for change in zip(old.stride, new.stride, strict=True)]
    numbers = {name: value for name, value in recorded.scalars.items() if type(value) is int and value > 1}
    blocks = [value for name, value in numbers.items() if name in constexprs]
    programs = [*sizes, *_block_counts(sizes, blocks), *_tile_counts(layouts, blocks)]
    choices = [_choices(entry, programs) for entry in recorded.grid]
    for name, value in numbers.items():
        known = strides if "stride" in name.lower() else [*sizes, *strides]
        # A constexpr that equals a size is more often a block that happens to fit.
        choices.append(_choices(value, [(value, value), *known] if name in constexprs else known))
    rank = len(recorded.grid)
    for chosen in itertools.islice(_fewest_departures_first(choices), _MOST_PROPOSALS):
        yield Proposal(tuple(chosen[:rank]), recorded.scalars | dict(zip(numbers, chosen[rank:], strict=True)))


def _sizes(old: Layout, new: Layout) -> Iterator[Change]:
    """Each size, then each product of adjacent sizes, since a kernel may treat several dimensions as one."""
    for length in range(1, len(old.shape) + 1):
        for start in range(len(old.shape) - length + 1):
            yield math.prod(old.shape[start : start + length]), math.prod(new.shape[start : start + length])


def _block_counts(sizes: Iterable[Change], blocks: Sequence[int]) -> list[Change]:
    return [(-(-old // block), -(-new // block)) for old, new in sizes for block in blocks]


def _tile_counts(layouts: Sequence[tuple[Layout, Layout]], blocks: Sequence[int]) -> Iterator[Change]:
    """A matrix product often numbers its tiles along one entry of the grid."""
    for old, new in layouts:
        counts = [_block_counts([size], blocks) for size in zip(old.shape[-2:], new.shape[-2:], strict=True)]
        if len(counts) == 2:
            yield from ((rows[0] * columns[0], rows[1] * columns[1]) for rows, columns in itertools.product(*counts))


def _choices(value: int, changes: Iterable[Change]) -> list[int]:
    """What each quantity with this value becomes. Last, the value stays."""
    return list(dict.fromkeys([*(new for old, new in changes if old == value), value]))


def _fewest_departures_first(choices: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Every combination, in order of how many numbers do not take their first choice."""
    open_places = [place for place, some in enumerate(choices) if len(some) > 1]
    for count in range(len(open_places) + 1):
        for places in itertools.combinations(open_places, count):
            for others in itertools.product(*(choices[place][1:] for place in places)):
                departed = dict(zip(places, others, strict=True))
                yield [departed.get(place, some[0]) for place, some in enumerate(choices)]
