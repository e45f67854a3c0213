"""Running one call with its tensors moved against guard pages."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch

from dispatchdbg.devices.base import as_bytes
from dispatchdbg.devices.guards import Guards, Placement, round_up
from dispatchdbg.model.events import Access, extent
from dispatchdbg.ops import sparse
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.mismatch import output_label
from dispatchdbg.ops.registry import rule_for
from dispatchdbg.replay.isolate.case import placed


@dataclass
class Block:
    """One guarded allocation. `address` and `nbytes` are those of the tensor in it."""

    name: str | None  # None for a temporary of the op
    tensor: str
    address: int
    nbytes: int
    is_view: bool = False  # of a larger tensor, in the program


@dataclass
class _Span:
    """Bytes of a storage that move together."""

    start: int
    stop: int
    views: dict[str, torch.Tensor]


class GuardedCall:
    """One run of a call against guard pages. It owns the blocks, numbered in order: arguments, then allocations.

    `guarded` picks, by number, the blocks that get a guard page. The others get padding in its place.
    """

    def __init__(
        self,
        guards: Mapping[str, Guards],
        output_sizes: Collection[int],
        at_end: bool,
        guarded: Callable[[int], bool],
    ) -> None:
        self._guards, self._output_sizes, self._at_end, self._guarded = guards, output_sizes, at_end, guarded
        self.blocks: list[Block] = []
        self.missed_an_output = False

    def _placement(self, alignment: int) -> Placement:
        return Placement(self._at_end, self._guarded(len(self.blocks)), alignment)

    def move(self, call: Call) -> Call:
        """A copy of the call. A view gets only its own bytes, so an access to the rest of its base faults too."""
        moved: dict[str, torch.Tensor] = {}
        for span in _spans(call):
            moved |= self._move(span)

        def rebuild(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if not sparse.has_parts(tensor):
                # An `out` with no elements is about to be resized, which must not reach the next run.
                return moved[name] if name in moved else tensor.clone()
            pieces = [moved.get(part, piece) for part, piece in sparse.with_parts(name, tensor)[1:]]
            return sparse.assemble(tensor.layout, list(tensor.shape), pieces, sparse.is_coalesced(tensor))

        return call.map_leaves(rebuild)

    def _move(self, span: _Span) -> dict[str, torch.Tensor]:
        name, first = next(iter(span.views.items()))
        source, guards = as_bytes(first.untyped_storage()), self._guards[first.device.type]
        # A kernel picks its code path by alignment, so a misaligned view stays misaligned.
        unit = max(guards.alignment, *(view.itemsize for view in span.views.values()))
        start = span.start // unit * unit
        storage = guards.allocate(round_up(span.stop - start, unit), self._placement(unit), first.device)
        as_bytes(storage)[: span.stop - start].copy_(source[start : span.stop])
        nbytes = span.stop - span.start
        address = storage.data_ptr() + span.start - start
        self.blocks.append(Block(name, _described(first), address, nbytes, nbytes < len(source)))
        return {
            name: placed(view, storage, int(view.storage_offset()) - start // view.itemsize)
            for name, view in span.views.items()
        }

    def run(self, device: torch.device, execute: Callable[[], Outputs]) -> Outputs:
        guards, arguments = self._guards[device.type], len(self.blocks)

        def choose(nbytes: int) -> Placement | None:
            # Only the size tells an output from a workspace, which libraries expect to be more strictly aligned.
            alignment = guards.alignment if nbytes in self._output_sizes else guards.scratch_alignment
            if alignment is None:
                return None
            placement = self._placement(alignment)
            self.blocks.append(Block(None, f"{nbytes:,} bytes", 0, nbytes))
            return placement

        with guards.placing(choose, lambda address: setattr(self.blocks[-1], "address", address)):
            outputs = execute()
        made = {block.address: block for block in self.blocks[arguments:]}  # the last to have had each address
        for whole, result in outputs.items():
            for name, tensor in _dense(whole, result) if whole[0].isdigit() else ():
                if block := made.get(tensor.untyped_storage().data_ptr()):
                    block.name, block.tensor = output_label(name, len(outputs) > 1), _described(tensor)
                elif tensor.device == device and tensor.untyped_storage().nbytes() in self._output_sizes:
                    self.missed_an_output = True
        return outputs


def _described(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def _dense(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The tensor, or its parts, where they have memory."""
    return [item for item in sparse.with_parts(name, tensor) if item[1].layout == torch.strided and item[1].numel()]


def _spans(call: Call) -> list[_Span]:
    """Views move together only where they must: if they overlap, and one of them is written."""
    written = {
        tensor.untyped_storage() for item in call.tensors(Access.WRITE, Access.UPDATE) for _, tensor in _dense(*item)
    }
    whole = rule_for(call.op).own_layout
    by_storage: dict[torch.UntypedStorage, list[_Span]] = {}
    for name, tensor in (part for item in call.tensors() for part in _dense(*item)):
        storage = tensor.untyped_storage()
        bounds = extent(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.itemsize)
        start, stop = (0, storage.nbytes()) if whole else bounds
        by_storage.setdefault(storage, []).append(_Span(start, stop, {name: tensor}))
    spans: list[_Span] = []
    for storage, views in by_storage.items():
        first, *others = sorted(views, key=lambda view: (view.start, view.stop))
        spans.append(first)
        for view in others:
            last = spans[-1]
            if (view.start, view.stop) == (last.start, last.stop) or (storage in written and view.start < last.stop):
                last.stop = max(last.stop, view.stop)
                last.views |= view.views
            else:
                spans.append(view)
    return spans
