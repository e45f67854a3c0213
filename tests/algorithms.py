"""Healthy algorithms that a GPU library uses and the CPU does not, in the dtype of their input."""

import torch
from torch.nn import functional as F


def winograd(images, weight):
    """A 3 x 3 convolution by tiles of 4 x 4 outputs: interpolation at 0, 1, -1, 2, -2 and infinity."""
    points = torch.tensor([0, 1, -1, 2, -2], dtype=torch.float64)

    def evaluation(terms):
        return torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms)[-1:]])

    into, filters, back = (m.to(images) for m in (evaluation(6).inverse().T, evaluation(3), evaluation(4).T))
    tiles = into @ images.unfold(2, 6, 4).unfold(3, 6, 4) @ into.T
    result = back @ torch.einsum("ncyxij,kcij->nkyxij", tiles, filters @ weight @ filters.T) @ back.T
    return result.transpose(3, 4).flatten(4).flatten(2, 3)


def running_totals(rows):
    """Added one row at a time. torch's `cumsum` keeps its total in float64 on the CPU."""
    return torch.from_numpy(rows.numpy().cumsum(0))


def welford(rows):
    """The variance and mean of each column, in one pass."""
    mean = squares = torch.zeros_like(rows[0])
    for count, row in enumerate(rows, 1):
        step = row - mean
        mean = mean + step / count
        squares = squares + step * (row - mean)
    return squares / (len(rows) - 1), mean


def jacobi_svd(matrix, sweeps=10):
    """One-sided, on disjoint pairs of columns at a time. The matrix is square, and of even size."""
    size = len(matrix)
    columns = torch.cat([matrix, torch.eye(size, dtype=matrix.dtype)]).T
    shuffle = torch.tensor([0, size // 2, *range(1, size // 2 - 1), *range(size // 2 + 1, size), size // 2 - 1])
    for _ in range(sweeps * (size - 1)):
        left, right = columns.chunk(2)
        one, other = left[:, :size], right[:, :size]
        ratio = (other.square().sum(1) - one.square().sum(1)) / (2 * (one * other).sum(1))
        tangent = (ratio.sign() / (ratio.abs() + (1 + ratio**2).sqrt())).nan_to_num(0.0)[:, None]
        cosine = (1 + tangent**2).rsqrt()
        sine = cosine * tangent
        columns = torch.cat([cosine * left - sine * right, sine * left + cosine * right])[shuffle]
    values, order = columns[:, :size].norm(dim=1).sort(descending=True)
    return F.normalize(columns[order, :size]).T, values, columns[order, size:]


def block_sums(terms):
    """Each channel's sum of float32 terms by a block of 512 threads, whose partial sums travel in bfloat16."""
    terms = terms.flatten(2).transpose(0, 1)
    columns = min(max(1 << (terms.shape[2] - 1).bit_length(), 32), 512)
    rows = 512 // columns
    terms = F.pad(terms, (0, -terms.shape[2] % columns, 0, -terms.shape[1] % rows))
    partial = terms.unflatten(2, (-1, columns)).unflatten(1, (-1, rows)).sum((1, 3)).reshape(-1, 16, 32)
    for dim in (2, 1):  # within each warp, and then among the warps
        while partial.shape[dim] > 1:
            kept, sent = partial.chunk(2, dim)
            partial = kept + sent.bfloat16()
    return partial.flatten()


SMOOTH_GRADIENTS = {
    "by sample": ((64, 64, 7, 7), (0,)),
    "by position": ((512, 4, 8, 8), (2, 3)),
    "by row": ((32, 4, 64, 8), (2,)),
    "by column": ((1, 4, 512, 64), (3,)),
}


def batch_norm_call(shape, varied, device="cpu"):
    """Backward, in bfloat16. The gradient varies along some dimensions only, and nearly cancels in each channel."""
    torch.manual_seed(0)
    x = torch.randn(shape, device=device).bfloat16()
    gradient = torch.randn([size if dim in (1, *varied) else 1 for dim, size in enumerate(shape)], device=device)
    gradient = (gradient - gradient.mean((0, 2, 3), keepdim=True)) * (1 + torch.randn(shape, device=device) / 10)
    variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
    statistics = (torch.ones_like(mean), None, None, mean, variance.rsqrt())
    return torch.ops.aten.native_batch_norm_backward.default, gradient.bfloat16(), x, *statistics, True, 0.0, [True] * 3


def batch_norm_backward(gradient, x, mean, inverse):
    """With a weight of 1, from `block_sums`."""
    gradient, inverse = gradient.float(), inverse[:, None, None]
    centred, count = x - mean[:, None, None], x.numel() / len(mean)
    plain, weighted = (block_sums(terms.bfloat16().float())[:, None, None] for terms in (gradient, gradient * centred))
    by_input = (gradient - (plain + centred * inverse**2 * weighted) / count) * inverse
    return by_input.bfloat16(), (weighted * inverse).flatten(), plain.flatten()
