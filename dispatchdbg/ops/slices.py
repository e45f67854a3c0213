"""Choosing slices of a large call: first, last, both sides of 2**16, 2**31 and 2**32, and seeded random ones."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops import sparse
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.pieces import Piece, Runs, Shapes, work_of
from dispatchdbg.ops.registry import Axis, Split, is_elementwise, rule_for

MOST_WHOLE = 1 << 22  # elements of work that are checked whole
PIECE = 1 << 20  # what is checked of anything larger
_MOST_TOGETHER = 1 << 24  # where slices are so large that a sample outgrows this, they are checked one at a time
GLANCE = 1 << 16  # what the CPU checks of a call whose every element an accelerator has screened
_MOST_APART = 1 << 26  # in all, unless the first and the last alone are more
_FEWEST_SAMPLED = 8  # of each axis
_RANDOM_RUNS = 4
_MOST_MARKED = 64  # slices of one axis. More than that show in a sample of the whole
_BOUNDARIES = (2**16, 2**31, 2**32)


def splits_of(call: Call) -> list[Split]:
    if any(sparse.is_sparse(tensor) for _, tensor in call.tensors()):
        return []
    try:
        if rule := rule_for(call.op).splits:
            splits = rule(call)
            # These name their outputs by position, so they would check nothing of an `out=` form.
            return [] if any(split.outputs for split in splits) and any(call.tensors(Access.WRITE)) else splits
        if not is_elementwise(call.op) or _is_short_list(call):
            return []
        return [Split(elementwise_axes(call), members=len(call.first) if isinstance(call.first, list | tuple) else 0)]
    except (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError, StopIteration):  # empty, or malformed
        return []


def largest_slice() -> int:
    """Elements of work. Above this, a slice is worth cutting up by halos, offsets or partial results."""
    return 4 * MOST_WHOLE


def without_needless_cuts(split: Split, shapes: Shapes, most: int) -> Split:
    """Only the independent axes, if one slice along those is no more work than `most`."""
    plain = replace(split, axes=[axis for axis in split.axes if not axis.cut])
    if len(plain.axes) == len(split.axes):
        return split
    sizes = _smallest_piece(plain).sizes(shapes)
    return split if any(work_of(axis, sizes) > most for axis in split.axes) else plain


def _is_short_list(call: Call) -> bool:
    """Slicing treats every tensor of a list as if it were the largest, which overstates the work of the whole."""
    return isinstance(call.first, list | tuple) and sum(tensor.numel() for tensor in call.first) <= MOST_WHOLE


def reach(call: Call, name: str, marked: torch.Tensor) -> torch.Tensor:
    """The elements of an output that are computed together with a marked one."""
    splits = (split for split in splits_of(call) if split.outputs is None or name in split.outputs)
    apart = {axis.dims[name] for split in splits for axis in split.axes if name in axis.dims and not axis.cut}
    for dim in range(marked.dim()):
        if not apart & {dim, dim - marked.dim()}:
            marked = marked.any(dim, keepdim=True)
    return marked


def around(call: Call, marked: Mapping[str, torch.Tensor]) -> Iterator[Call]:
    """The call, cut down to the slices that compute the marked elements of its outputs, where those are few."""
    for split in splits_of(call):
        wanted = {name: marks for name, marks in marked.items() if split.outputs is None or name in split.outputs}
        chosen = []
        for axis in (axis for axis in split.axes if not axis.cut):
            lines = [marks.movedim(axis.dims[name], 0) for name, marks in wanted.items() if name in axis.dims]
            indices = {at for line in lines for at in line.reshape(len(line), -1).any(1).nonzero()[:, 0].tolist()}
            if 0 < len(indices) <= min(_MOST_MARKED, axis.size - 1):
                chosen.append((axis, _merged([range(at, at + 1) for at in indices])))
        if chosen:
            yield Piece(split, chosen).call(call)


def elementwise_axes(call: Call) -> list[Axis]:
    """Every dimension of the broadcast shape; for an op on lists, of each position in them."""
    groups: dict[str, dict[str, torch.Size]] = {}
    for name, tensor in call.tensors():
        groups.setdefault(name[name.find("[") :] if "[" in name else "", {})[name] = tensor.shape
    axes = []
    for suffix, shapes in groups.items():
        out = [name for name, _ in call.tensors(Access.WRITE) if name in shapes and not shapes[name].numel()]
        shape = np.broadcast_shapes(*(shape for name, shape in shapes.items() if name not in out))  # torch's is slow
        results = [*out, *(name + suffix for name in call.result_names() if name.isdigit())]
        for back, size in zip(range(-len(shape), 0), shape, strict=True):
            dims = {name: back for name, own in shapes.items() if len(own) >= -back and own[back] == size}
            axes.append(Axis(size, dims | dict.fromkeys(results, back), cost=len(groups)))
    return axes


def work(split: Split, shapes: Shapes) -> float:
    sizes = {name: shape.numel() for name, shape in shapes.items()}
    return max((work_of(axis, sizes) for axis in split.axes), default=0)


def work_in_full(split: Split, shapes: Shapes) -> float:
    """Each piece also reads what no axis divides. `work` takes each tensor of a list for its largest."""
    if split.members:
        return sum(shape.numel() for shape in shapes.values())
    total = work(split, shapes)
    pieces = min(total / PIECE, math.prod(axis.size for axis in split.axes))
    return max(total, pieces * _smallest_piece(split).largest(shapes))


def _smallest_piece(split: Split) -> Piece:
    return Piece(split, [(axis, [range(1)]) for axis in split.axes if axis.size])


def _counts(split: Split, shapes: Shapes, least: int, most: int) -> Iterator[tuple[Axis, int]]:
    """How much of each axis to keep, so that no tensor is much above `most` elements."""
    sizes = {name: float(shape.numel()) for name, shape in shapes.items()}
    for axis in split.axes:
        fewest = 1 if axis.cut else least if axis.cost == 1 else min(least, 2)
        count = max(math.ceil(axis.size * most / max(work_of(axis, sizes), 1)), fewest)
        if count < axis.size:
            yield axis, count
            sizes |= {name: sizes[name] * count / axis.size for name in axis.dims if name in sizes}


def glance(split: Split, tensors: Mapping[str, torch.Tensor]) -> list[Piece]:
    """A small sample, for a fault that a float64 kernel may share."""
    split = without_needless_cuts(split, {name: tensor.shape for name, tensor in tensors.items()}, MOST_WHOLE)
    return _sample(split, tensors, {}, 2, min(GLANCE, PIECE))


def sample(split: Split, tensors: Mapping[str, torch.Tensor], outputs: Outputs) -> list[Piece]:
    return _sample(split, tensors, outputs, _FEWEST_SAMPLED, PIECE)


def _sample(split: Split, tensors: Mapping[str, torch.Tensor], outputs: Outputs, least: int, most: int) -> list[Piece]:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    chooser, chosen = random.Random(repr(sorted(shapes.items()))), []
    named = {name for axis in split.axes for name in axis.dims}
    spots = {name: spot for name in outputs if name in named and (spot := _non_finite(outputs[name]))}
    for axis, count in _counts(split, shapes, least, most):
        length = max(count // (2 + _RANDOM_RUNS), 1)
        drawn = (chooser.randrange(axis.size - length + 1) for _ in range(min(count - 2, _RANDOM_RUNS)))
        runs = [range(start, start + length) for start in (0, axis.size - length, *drawn)]
        runs += [range(max(edge - 1, 0), min(edge + 2, axis.size)) for edge in _edges(axis, tensors)]
        runs += [range(at, at + 1) for at in _along(axis, spots)]
        chosen.append((axis, _merged(runs)))
    together = Piece(split, chosen)
    if together.largest(shapes) <= _MOST_TOGETHER and not any(axis.cut for axis, _ in chosen):
        return [together]
    return _apart(split, tensors, spots, chooser, most)


def _apart(
    split: Split, tensors: Mapping[str, torch.Tensor], spots: Mapping[str, list[int]], chooser: random.Random, most: int
) -> list[Piece]:
    """As many single places as can be afforded, the likeliest to be wrong first."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    counts = list(_counts(split, shapes, 1, most))
    axes = [axis for axis, _ in counts]
    last = [axis.size - 1 for axis in axes]
    places = [[next(iter(_along(axis, spots)), 0) for axis in axes]] * bool(spots) + [last, [0] * len(axes)]
    # The boundary of an offset has an index along every axis; that of one long axis has the others' last.
    for edges in itertools.zip_longest(*(_edges(axis, tensors) for axis in axes)):
        at = [end if edge is None else edge for edge, end in zip(edges, last, strict=True)]
        places += [[*at[:-1], min(max(at[-1] + step, 0), last[-1])] for step in (0, 1, -1)]
    places += [[chooser.randrange(axis.size) for axis in axes] for _ in range(_RANDOM_RUNS)]
    starts = dict.fromkeys(
        tuple(min(at, axis.size - count) for at, (axis, count) in zip(place, counts, strict=True)) for place in places
    )
    pieces = [
        Piece(split, [(axis, [range(at, at + count)]) for at, (axis, count) in zip(start, counts, strict=True)])
        for start in starts
    ]
    return pieces[: max(int(_MOST_APART * most / PIECE / max(pieces[0].largest(shapes), 1)), 2 + bool(spots))]


def _edges(axis: Axis, tensors: Mapping[str, torch.Tensor]) -> list[int]:
    """Where an offset in elements or in bytes outgrows 32 bits (within its outer slice), or the index a boundary."""
    edges = []
    for name in sorted(axis.dims.keys() & tensors.keys()):
        tensor, dim = tensors[name], axis.dims[name]
        if not -tensor.dim() <= dim < tensor.dim():  # an output that was not asked for
            continue
        offsets = [boundary // unit for boundary in _BOUNDARIES[1:] for unit in (1, tensor.itemsize)]
        for step in (tensor.stride(dim), math.prod(tensor.shape[dim % tensor.dim() + 1 :])):
            edges += [offset // max(step, 1) % axis.size for offset in offsets if offset < tensor.numel()]
    return edges + [boundary for boundary in _BOUNDARIES if boundary < axis.size]


def _along(axis: Axis, spots: Mapping[str, list[int]]) -> list[int]:
    return [min(spot[axis.dims[name]], axis.size - 1) for name, spot in spots.items() if name in axis.dims]


def _non_finite(output: torch.Tensor) -> list[int] | None:
    """A NaN, or else an Inf, is worth a look wherever it is. Halving finds one with no copy of the tensor."""
    if not output.is_floating_point() or output.itemsize == 1 or not output.numel():
        return None
    part = output.detach()
    for extreme in (torch.amax, torch.amin):
        if not math.isfinite(sought := float(extreme(part))):
            break
    else:
        return None
    spot = [0] * part.dim()
    for dim in range(part.dim()):
        while part.shape[dim] > 1:
            front, back = part.tensor_split(2, dim)
            found = float(extreme(front))
            if found == sought or math.isnan(found):
                part = front
            else:
                part, spot[dim] = back, spot[dim] + front.shape[dim]
    return spot


def _merged(runs: Runs) -> Runs:
    merged: Runs = []
    for run in sorted(runs, key=lambda run: run.start):
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
        else:
            merged.append(run)
    return merged
