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
