"""From the bytes of a tensor's extent back to the tensor."""

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import SPARSE, TensorRef
from dispatchdbg.ops import sparse
from dispatchdbg.ops.arguments import DTYPES


def tensor_over(ref: TensorRef, data: torch.Tensor) -> torch.Tensor:
    """With its recorded dtype, shape and strides, and no offset."""
    tensor = torch.empty(0, dtype=DTYPES[ref.dtype], device="cpu").set_(
        data.untyped_storage(), 0, ref.shape, ref.stride
    )
    traits = ref.traits.split()
    torch_compat.set_lazy_bits(tensor, conj="conj" in traits, neg="neg" in traits)
    return tensor


def with_sparse(refs: list[TensorRef], dense: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """In the order of `refs`, with each sparse tensor put together from its parts."""
    tensors = {}
    for ref in refs:
        names = [one.name for one in refs if one.name.startswith(f"{ref.name}.")] if ref.traits == SPARSE else []
        if ref.name in dense:
            tensors[ref.name] = dense[ref.name]
        elif names and all(name in dense for name in names):
            pieces = [dense[name] for name in names]
            tensors[ref.name] = sparse.assemble(_layout(ref, names, pieces), list(ref.shape), pieces, coalesced=False)
    return tensors


def _layout(ref: TensorRef, names: list[str], pieces: list[torch.Tensor]) -> torch.layout:
    if len(pieces) == 2:
        return torch.sparse_coo
    has_blocks = pieces[-1].dim() > len(ref.shape)  # a matrix of blocks has one dimension more than it shows
    if names[0].endswith("crow_indices"):
        return torch.sparse_bsr if has_blocks else torch.sparse_csr
    return torch.sparse_bsc if has_blocks else torch.sparse_csc
