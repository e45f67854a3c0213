"""A sparse tensor as the dense tensors that it is made of."""

from collections.abc import Callable
from typing import cast

import torch

from dispatchdbg import torch_compat

_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)
LAYOUTS = (torch.sparse_coo, *_COMPRESSED_ROWS, torch.sparse_csc, torch.sparse_bsc)


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in LAYOUTS


def has_parts(tensor: torch.Tensor) -> bool:
    return tensor.layout in LAYOUTS and type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def with_parts(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """A tensor as an event lists it: itself and then, if it is sparse, its parts."""
    inner = parts(tensor).items() if has_parts(tensor) else ()
    return [(name, tensor), *((f"{name}.{part}", piece) for part, piece in inner)]


def parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The values come last."""
    if tensor.layout == torch.sparse_coo:
        return dict(zip(("indices", "values"), torch_compat.coo_parts(tensor), strict=True))
    if tensor.layout in _COMPRESSED_ROWS:
        return {"crow_indices": tensor.crow_indices(), "col_indices": tensor.col_indices(), "values": tensor.values()}
    return {"ccol_indices": tensor.ccol_indices(), "row_indices": tensor.row_indices(), "values": tensor.values()}


def assemble(layout: torch.layout, size: list[int], pieces: list[torch.Tensor], coalesced: bool) -> torch.Tensor:
    """It shares their memory. The public constructors would warn that invariants go unchecked, even if told so."""
    aten, values = torch.ops.aten, pieces[-1]
    options = {"dtype": values.dtype, "layout": layout, "device": values.device}
    if layout == torch.sparse_coo:
        dims = (len(pieces[0]), values.dim() - 1)
        made = aten._sparse_coo_tensor_with_dims_and_tensors(*dims, size, *pieces, **options, is_coalesced=coalesced)
    else:
        made = aten._sparse_compressed_tensor_unsafe(*pieces, size, **options)
    return cast(torch.Tensor, made)


def is_coalesced(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.sparse_coo and tensor.is_coalesced()


def map_values(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Change a dense tensor, or the stored values of a sparse one."""
    if not is_sparse(tensor):
        return change(tensor)
    *indices, values = parts(tensor).values()
    return assemble(tensor.layout, list(tensor.shape), [*indices, change(values)], is_coalesced(tensor))


def have_the_same_duplicates(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether both may store a position twice, and store the same ones in the same order."""
    may_repeat = all(one.layout == torch.sparse_coo and not one.is_coalesced() for one in (left, right))
    return may_repeat and torch.equal(parts(left)["indices"], parts(right)["indices"])


def aligned_values(left: torch.Tensor, right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of each, in row-major order, at the positions that either stores."""
    (left_indices, left_values), (right_indices, right_values) = (
        torch_compat.coo_parts(tensor.to_sparse_coo()) for tensor in (left, right)
    )
    indices = torch.cat([left_indices, right_indices], 1)

    def summed(*values: torch.Tensor) -> torch.Tensor:
        return values_of(assemble(torch.sparse_coo, list(left.shape), [indices, torch.cat(values)], False).coalesce())

    return summed(left_values, torch.zeros_like(right_values)), summed(torch.zeros_like(left_values), right_values)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    return parts(tensor)["values"] if is_sparse(tensor) else tensor
