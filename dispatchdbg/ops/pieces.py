"""A piece of a large call, and dividing a call into pieces that cover it."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops.call import Call, Outputs, Part
from dispatchdbg.ops.mismatch import Positions
from dispatchdbg.ops.reference import to_host
from dispatchdbg.ops.registry import Axis, Split

_MOST_GATHERED = 1 << 20  # elements that go to the host at once, to be sliced there

Runs = list[range]
Shapes = Mapping[str, torch.Size]


@lru_cache(1 << 14)
def member_of(name: str) -> int | None:
    """The position of a tensor in its list."""
    return int(name[name.index("[") + 1 : -1]) if name.endswith("]") else None


def work_of(axis: Axis, sizes: Mapping[str, float]) -> float:
    """The elements of the largest tensor along an axis, weighted by their cost."""
    names = (name for name in axis.dims if name in sizes)
    return max((sizes[name] * (axis.cost if axis.costly in (name, None) else 1) for name in names), default=0)


@dataclass
class Piece:
    """Some slices of a call: for each axis that was narrowed, the runs of indices that it keeps.

    With nothing narrowed, it is the whole call.
    """

    split: Split = field(default_factory=lambda: Split([]))
    chosen: list[tuple[Axis, Runs]] = field(default_factory=list)
    members: range | None = None  # the positions of the call's lists that it keeps

    @property
    def is_whole(self) -> bool:
        return not self.chosen and self.members is None and self.split.outputs is None

    def _cuts(self, name: str, shape: torch.Size, *, is_read: bool = False) -> list[tuple[int, Runs]]:
        cuts = []
        for axis, runs in self.chosen:
            dim = axis.dims.get(name)
            if dim is None or not -len(shape) <= dim < len(shape) or (axis.cut and is_read):
                continue
            if shape[dim] == axis.size or (name == axis.padded and shape[dim] > axis.size):
                cuts.append((dim, runs))
        return cuts

    def take(self, name: str, tensor: torch.Tensor, *, is_read: bool = False) -> torch.Tensor:
        """A view, or a copy on the CPU. The device's indexing kernels may have the very bug."""
        cuts = self._cuts(name, tensor.shape, is_read=is_read)
        for dim, (run, *others) in cuts:
            tensor = tensor if others else tensor.detach().narrow(dim, run.start, len(run))
        scattered = [(dim, runs) for dim, runs in cuts if len(runs) > 1]
        return _gather(tensor.detach(), scattered) if scattered else tensor

    def sizes(self, shapes: Shapes) -> dict[str, float]:
        """The elements of each tensor that it has, but for halos."""
        wanted = self.split.outputs
        sizes = {
            name: float(shape.numel())
            for name, shape in shapes.items()
            if self._has(name) and (wanted is None or name in wanted or not name[0].isdigit())
        }
        for axis, runs in self.chosen:
            for name in axis.dims.keys() & sizes.keys():
                if axis.cut or self._cuts(name, shapes[name]).count((axis.dims[name], runs)):
                    sizes[name] *= sum(map(len, runs)) / axis.size
        return sizes

    def largest(self, shapes: Shapes) -> float:
        return max(self.sizes(shapes).values(), default=0)

    def _has(self, name: str) -> bool:
        return self.members is None or (member := member_of(name)) is None or member in self.members

    def call(self, whole: Call) -> Call:
        if self.is_whole:
            return whole

        def take(name: str, tensor: torch.Tensor) -> torch.Tensor:
            is_read = whole.access(name.partition("[")[0]) != Access.WRITE
            return self.take(name, tensor, is_read=is_read) if self._has(name) else tensor

        call = whole.map_leaves(take).with_arguments(**self.split.arguments)
        call = replace(call, part=Part({name: tensor.shape for name, tensor in whole.tensors()}))
        for axis, runs in self.chosen:
            call = axis.resize(call, sum(map(len, runs))) if axis.resize else call
        for axis, runs in self.chosen:
            call = axis.cut(call, runs[0]) if axis.cut else call
        return call if self.members is None else self._of_members(call, self.members)

    def _of_members(self, call: Call, members: range) -> Call:
        def is_listed(name: str, value: Any) -> bool:
            return (isinstance(value, list | tuple) or name == "scalars") and len(value) == self.split.members

        listed = {name: value for name, value in call.arguments.items() if is_listed(name, value)}
        return call.with_arguments(**{name: value[members.start : members.stop] for name, value in listed.items()})

    def names(self, whole: Outputs) -> dict[str, str]:
        """Of the outputs that it checks, by what it calls them itself."""
        wanted, first = self.split.outputs, self.members.start if self.members else 0
        names = (name for name in whole if self._has(name) and (wanted is None or name in wanted))
        return {
            name if (at := member_of(name)) is None else f"{name[: name.index('[')]}[{at - first}]": name
            for name in names
        }

    def outputs(self, whole: Outputs) -> Outputs:
        return {own: self.take(name, whole[name]) for own, name in self.names(whole).items()}

    def positions(self, whole: Outputs) -> dict[str, Positions]:
        def of(name: str, tensor: torch.Tensor) -> Positions:
            runs = {dim % tensor.dim(): runs for dim, runs in self._cuts(name, tensor.shape)}
            return Positions(tuple(tensor.shape), runs, name)

        return {own: of(name, whole[name]) for own, name in self.names(whole).items()}

    def divided(self, shapes: Shapes, most: int) -> Iterator[Self]:
        """Pieces that cover this one, which has one run on each axis. None is more work than `most`, if it can be."""
        if not self.split.members:
            yield from self._along(self.split.axes, shapes, most)
            return
        members = self.members or range(self.split.members)
        sizes = dict.fromkeys(members, 0.0)
        for name, size in self.sizes(shapes).items():
            if (at := member_of(name)) is not None:
                sizes[at] = max(sizes[at], size)
        start, total = members.start, 0.0
        for at in members:
            total += sizes[at]
            if at + 1 < members.stop and total + sizes[at + 1] <= most:
                continue
            # In a list, an axis's cost only shares a sample out among the members.
            axes = [axis for axis in self.split.axes if total > most and at in map(member_of, axis.dims)]
            yield from replace(self, members=range(start, at + 1))._along(axes, shapes, most, weighted=False)
            start, total = at + 1, 0.0

    def _along(self, axes: list[Axis], shapes: Shapes, most: int, *, weighted: bool = True) -> Iterator[Self]:
        sizes, choices = self.sizes(shapes), []
        for axis in axes:
            span = next((runs[0] for other, runs in self.chosen if other is axis), range(axis.size))
            work = work_of(axis if weighted else replace(axis, cost=1), sizes)
            count = max(math.floor(len(span) * most / max(work, 1)), 1)
            if count < len(span):
                count = math.ceil(len(span) / math.ceil(len(span) / count))  # even pieces, so few distinct shapes
                choices.append([(axis, [span[at : at + count]]) for at in range(0, len(span), count)])
                sizes |= {name: sizes[name] * count / len(span) for name in axis.dims if name in sizes}
        kept = [entry for entry in self.chosen if not any(entry[0] is choice[0][0] for choice in choices)]
        for together in itertools.product(*choices):
            yield replace(self, chosen=[*kept, *together])


def _gather(part: torch.Tensor, cuts: list[tuple[int, Runs]]) -> torch.Tensor:
    if not cuts:
        return to_host(part)
    if part.numel() <= _MOST_GATHERED:
        part = to_host(part)
    dim, runs = cuts[0]
    return torch.cat([_gather(part.narrow(dim, run.start, len(run)), cuts[1:]) for run in runs], dim)
