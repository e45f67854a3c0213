"""What `ops/chunks.py` asks of huge selections and indexed writes. It takes linear time, so nothing is sorted again."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch

from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops import chunks, slices
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.ops.reference import to_host
from dispatchdbg.ops.registry import Chunk, NoReference, declare, provides


def _counted(name: str, actual: int, expected: int) -> Chunk:
    return Chunk(name, torch.tensor(actual, device=CPU), torch.tensor(expected, device=CPU))


def _compacted(name: str, output: torch.Tensor, kept: Iterable[torch.Tensor]) -> Iterator[Chunk]:
    """The output is all that was kept, end to end."""
    length = 0
    for expected in kept:
        box = [range(length, length := length + len(expected))]
        if length <= len(output):
            yield Chunk(name, chunks.within(output, box), expected, chunks.positions(output, box))
    yield _counted("the number of results", len(output), length)


@provides("chunks", "nonzero")
def _coordinates(call: Call, outputs: Outputs) -> Iterator[Chunk]:
    def found_in(box: chunks.Box) -> torch.Tensor:
        corner = [run.start for run in box] + [0] * (call.first.dim() - len(box))
        return torch.from_numpy(np.argwhere((chunks.within(call.first, box) != 0).numpy()) + corner)

    ((name, output),) = outputs.items()
    return _compacted(name, output, map(found_in, chunks.boxes(call.first.shape)))


@provides("chunks", "masked_select index")
def _masked(call: Call, outputs: Outputs) -> Iterator[Chunk]:
    mask, *others = call.get("indices") or [call["mask"]]
    is_whole_mask = not others and mask.dtype == torch.bool and mask.shape == call.first.shape
    if call.op.base == "index" and not is_whole_mask:
        return chunks.by_the_kernel(call, outputs)
    (source, mask), ((name, output),) = torch.broadcast_tensors(call.first, mask), outputs.items()
    kept = (chunks.within(source, box)[chunks.within(mask, box)] for box in chunks.boxes(source.shape))
    return _compacted(name, output, kept)


@provides("chunks", "index_put _index_put_impl index_copy put scatter")
def _written(call: Call, outputs: Outputs) -> Iterator[Chunk]:
    if is_inexact(call.first.dtype) and (call.get("accumulate") or call.get("reduce")):
        raise NoReference(Reason.TOO_LARGE)
    chunks.require_room(call.first.numel() * torch.int64.itemsize)  # to tell which writes went to one place
    return chunks.by_the_kernel(call, outputs)


declare("_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive", chunks=chunks.by_the_kernel)


def _in_runs(row: torch.Tensor) -> Iterator[torch.Tensor]:
    return map(to_host, row.detach().split(slices.PIECE))


def _distinct_indices(indices: torch.Tensor, size: int) -> Iterator[Chunk]:
    chunks.require_room(size)
    seen = np.zeros(size, np.bool_)  # its pages are allocated as they are written
    for box in chunks.boxes(indices.shape):
        run = chunks.within(indices, box)
        yield Chunk("indices in range", run, run.clamp(0, size - 1), chunks.positions(indices, box))
        seen[run.numpy()] = True
    if len(indices) > 1:
        yield _counted("the number of distinct indices", int(np.count_nonzero(seen)), len(indices))


@provides("chunks", "randperm")
def _permutation(call: Call, outputs: Outputs) -> Iterator[Chunk]:
    (drawn,) = outputs.values()
    if drawn.dtype not in (torch.int32, torch.int64):
        raise NoReference(Reason.TOO_LARGE)
    yield _counted("the number of results", drawn.numel(), call["n"])
    yield from _distinct_indices(drawn, call["n"])


def _precedes(descending: bool, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A NaN sorts as the greatest value."""
    low, high = (right, left) if descending else (left, right)
    return (low < high) | (high.isnan() & ~low.isnan())


@provides("chunks", "sort topk kthvalue median argmax argmin max min")
def _by_rank(call: Call, outputs: Outputs) -> Iterator[Chunk]:
    """One row at a time. There are few, since each is huge."""
    source, dim, base = call.first.detach(), call.get("dim"), call.op.base
    if "other" in call.arguments:
        raise NoReference(Reason.TOO_LARGE)
    size = source.numel() if dim is None else source.shape[dim]
    chunks.require_room(size * source.itemsize)
    rows = to_host(source).reshape(-1) if dim is None else source.movedim(dim, -1)
    count, outer = {"sort": size, "topk": call.get("k")}.get(base, 1), rows.shape[:-1]
    results = []
    for result in (outputs[name].detach() for name in call.result_names()):
        yield _counted("the number of results", result.numel(), outer.numel() * count)
        results.append(result.movedim(dim, -1) if base in ("sort", "topk") else result.reshape(*outer, 1))
    for at in itertools.product(*map(range, outer)):
        row, own = to_host(rows[at]), [result[at] for result in results]
        if base.startswith("arg") or len(own) > 1:
            yield from _distinct_indices(own[-1], size)
            own = [row[to_host(own[0])], *own] if len(own) == 1 else own
            yield from _values_at_their_indices(row, *own)
        yield from _leading(call, row, *own) if base in ("sort", "topk") else _of_its_rank(call, row, to_host(own[0]))


def _values_at_their_indices(row: torch.Tensor, values: torch.Tensor, indices: torch.Tensor) -> Iterator[Chunk]:
    for box in chunks.boxes(values.shape):
        selected = row[chunks.within(indices, box)]
        yield Chunk("input at the indices", selected, chunks.within(values, box), chunks.positions(values, box))


def _of_its_rank(call: Call, row: torch.Tensor, value: torch.Tensor) -> Iterator[Chunk]:
    if call.op.base != "kthvalue" and any(run.isnan().any() for run in _in_runs(row)):  # the others propagate it
        yield Chunk("the value chosen", value, torch.full_like(value, torch.nan))
        return
    precedes = partial(_precedes, "max" in call.op.base)
    before = sum(int(precedes(run, value).sum()) for run in _in_runs(row))
    equal = len(row) - before - sum(int(precedes(value, run).sum()) for run in _in_runs(row))
    rank = (len(row) + 1) // 2 if call.op.base == "median" else call.get("k", 1)
    yield _counted("the occurrences of the value", equal, max(equal, 1))
    yield _counted("the rank of the value", min(max(rank, before + 1), before + equal), rank)


def _leading(call: Call, row: torch.Tensor, values: torch.Tensor, indices: torch.Tensor) -> Iterator[Chunk]:
    """Given that the values are distinct elements of the row: they are its first, in order."""
    descending = call.get("descending", call.get("largest"))
    precedes = partial(_precedes, descending)
    for (run,) in chunks.boxes(values[1:].shape) if call.get("sorted", True) else ():
        pairs = [range(run.start, run.stop + 1)]
        own, places = chunks.within(values, pairs), chunks.within(indices, pairs)
        wrong = precedes(own[1:], own[:-1])
        if call.get("stable"):
            wrong |= ~precedes(own[:-1], own[1:]) & (places[1:] < places[:-1])
        where = chunks.positions(values, [run])
        yield Chunk("values out of order with the next", wrong.long(), torch.zeros_like(wrong).long(), where)
    if 0 < len(values) < len(row):
        ends = torch.stack([run.sort(descending=descending).values[-1] for run in _in_runs(values)])
        last = ends.sort(descending=descending).values[-1]
        given, chosen = (sum(int(precedes(run, last).sum()) for run in _in_runs(one)) for one in (row, values))
        yield _counted("the values left out that rank above a chosen one", given - chosen, 0)
