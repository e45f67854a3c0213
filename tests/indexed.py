"""Indexed writes, each with the torch code that reads back the elements that it indexed, in the digest's order."""

import pytest
import torch

import dispatchdbg
from dispatchdbg.record.core import indexed
from tests.tensors import digest

SHAPE = (400, 300, 6)


@pytest.fixture(autouse=True)
def _small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(indexed, "LEAST_BYTES_TO_DIGEST_IN_PART", dict.fromkeys(("cpu", "cuda"), 1 << 16))


def buffer(device="cpu", dtype=torch.float32):
    values = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)) * 20
    if dtype.is_complex:
        return torch.complex(values, values.flip(0)).to(device, dtype)
    return (values if dtype.is_floating_point else values.long()).to(dtype).to(device)


def at(x, *numbers, dtype=torch.int64):
    return torch.tensor(numbers, dtype=dtype, device=x.device)


def values(x, *shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) * 9).to(x.dtype).to(x.device)


def put_rows(x):
    x[at(x, 3, -1, 3, -400, 77)] = values(x, 300, 6)
    return x[at(x, 3, 399, 3, 0, 77)]


def put_by_host_indices(x):
    rows, columns = torch.tensor([9, 5, 1, -2, 7])[1::2], torch.tensor([[4], [-3], [0]], dtype=torch.int32)
    x[rows, columns] = values(x, 3, 2, 6)
    return x[rows, columns]


def put_by_indices_apart(x):
    rows, last = at(x, 0, 8, 0, 30)[1:, None], at(x, 5, -6, dtype=torch.int32)
    x.index_put_((rows, torch.arange(300, device=x.device)[:, None, None], last), values(x, 1), accumulate=True)
    return x[rows, :, last].permute(2, 0, 1)


def put_in_a_cache(x):
    x[:, at(x, 17, 18)] = values(x, 400, 2, 6)
    return x[:, 17:19].transpose(0, 1)


def put_nothing(x):
    x[at(x)] = values(x, 0, 300, 6)
    return x[:0]


def put_in_a_view(x):
    view = x.permute(1, 2, 0)[10:, :, 1::2]
    view[at(x, 4, -1)] = values(x, 2, 6, 200)
    return view[at(x, 4, 289)]


def put_impl(x):
    torch.ops.aten._index_put_impl_(x, [at(x, 1, 1), None, at(x, 2, 2)], values(x, 2, 300), True)
    return x[at(x, 1, 1), :, 2]


def index_copy(x):
    return x.index_copy_(-2, at(x, 299, 0), values(x, 400, 2, 6))[:, at(x, 299, 0)].transpose(0, 1)


def index_add(x):
    return x.index_add_(0, at(x, 5, 5, 9, dtype=torch.int32), values(x, 3, 300, 6), alpha=0.5)[at(x, 5, 5, 9)]


def index_fill(x):
    return x.index_fill_(0, torch.tensor(-2, device=x.device), 1.5)[398]


def index_reduce(x):
    return x.index_reduce_(0, at(x, 2, 2, 6), values(x, 3, 300, 6), "amax")[at(x, 2, 2, 6)]


def scatter(x):
    index = at(x, 7, 250).view(1, 2, 1).expand(390, 2, 5)
    return x.scatter_(1, index, values(x, 400, 3, 6)).gather(1, index)


def scatter_a_number(x):
    index = at(x, 7, 7, 399, 1).view(2, 1, 2)
    return x.scatter_(0, index, 2.5).gather(0, index)


def scatter_add(x):
    index = at(x, 1, 1, 5, 0).view(1, 2, 2)
    return x.scatter_add_(-1, index, values(x, 1, 2, 2)).gather(2, index)


def scatter_reduce(x):
    index = at(x, 1, 1, 5, 0).view(4, 1, 1).expand(4, 300, 6)
    return x.scatter_reduce_(0, index, values(x, 4, 300, 6), "amin", include_self=False).gather(0, index)


def put_flat(x):
    index = at(x, 5, -1, 70_000, 8).view(2, 2).T
    return x.put_(index, values(x, 2, 2)).take(index)


def renorm(x):
    table = x.view(400, -1)
    return torch.embedding_renorm_(table, at(x, 3, 3, 8, 1).view(2, 2), 1.0, 2.0)[at(x, 3, 3, 8, 1)]


WRITES = [
    put_rows, put_by_host_indices, put_by_indices_apart, put_in_a_cache, put_nothing, put_in_a_view, put_impl,
    index_copy, index_add, index_fill, index_reduce, scatter, scatter_a_number, scatter_add, scatter_reduce, put_flat,
    renorm,
]  # fmt: skip
each_write = pytest.mark.parametrize("write", WRITES, ids=lambda write: write.__name__)


def written(path):
    """The outputs of a trace's in-place ops."""
    return [ref for event in dispatchdbg.load(path).events() for ref in event.outputs if ref.access == "update"]


def recorded_part(path, write, x):
    """Record a write, and require its digest to be that of the elements that torch reads back."""
    with dispatchdbg.trace(path):
        expected = write(x)
    (ref,), wanted = written(path), digest(expected.cpu().contiguous())
    assert (ref.digest, ref.part.numel) == (None, expected.numel())
    assert ref.part.digest[1:5] == wanted[1:5]
    assert ref.part.digest[5:] == pytest.approx(wanted[5:], abs=1e-6 * wanted.abs_sum)
    return ref.part
