"""Comparing a recorded digest with a replayed tensor."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import Event, TensorRef

_SUMMING = 2.0**-18  # the relative error of a digest's own sums
_DRIFT = 0.02


@dataclass
class Digests:
    """The digests of one event's replayed outputs, by name. An output with another shape or dtype has none."""

    replayed: dict[str, Digest]
    matching: list[TensorRef]
    differing: list[TensorRef]

    @classmethod
    def of(cls, event: Event, replayed: dict[str, Digest], scratch: set[str], *, in_part: bool = False) -> Self:
        digests = cls(replayed, [], [])
        for ref in event.outputs:
            recorded, digest = ref.any_digest if in_part else ref.digest, replayed.get(ref.name)
            if recorded and digest and not (scratch and ref.name.partition(".")[0] in scratch):
                (digests.matching if recorded.hash == digest.hash else digests.differing).append(ref)
        return digests


def beyond_rounding(
    recorded: Digest, replayed: Digest, expected: torch.Tensor, allowed: torch.Tensor, allowed_norm: float = math.inf
) -> bool:
    """Whether no tensor within rounding of the expected one could have the recorded digest.

    `allowed_norm` bounds the errors of all elements together, where that is known.
    """
    if (recorded.nan, recorded.inf) != (replayed.nan, replayed.inf):
        # Where the replay overflows too, another order of summing may overflow elsewhere.
        return replayed.finite and bool(allowed.isfinite().all())
    if not expected.numel():
        return False
    limits = limits_of(expected, allowed, allowed_norm)
    return any(abs(getattr(recorded, name) - getattr(replayed, name)) > limit for name, limit in limits.items())


def limits_of(expected: torch.Tensor, allowed: torch.Tensor, allowed_norm: float = math.inf) -> dict[str, float]:
    """By field: how far apart the digests of two tensors can be, if both are within rounding of the expected one."""
    size = expected.to(torch.complex128 if expected.is_complex() else torch.float64).abs().nan_to_num(0.0, 0.0)
    slack = 2 * allowed.double() * (2 if expected.is_complex() else 1)
    summed = slack + _SUMMING * size
    # The probes' weights have random signs, so errors add up in quadrature.
    scale = float(summed.max())
    norm = scale * float((summed / scale).square().sum().sqrt()) if 0 < scale < math.inf else scale
    extreme, total = float(slack.max()), float(summed.sum())
    if norm < math.inf:
        norm = min(norm, 2 * allowed_norm + _SUMMING * float(size.norm()))
    return {"min": extreme, "max": extreme, "sum": total, "abs_sum": total, "probe_a": norm, "probe_b": norm}


def are_close(recorded: Digest, replayed: Digest, count: int, drift: float = _DRIFT) -> bool:
    """Whether two digests agree within a relative drift. For ops that have no reference to give a tolerance."""
    if (recorded.nan, recorded.inf) != (replayed.nan, replayed.inf):
        return False
    drift, total = min(drift, _DRIFT), max(recorded.abs_sum, replayed.abs_sum)
    largest = max(abs(replayed.min), abs(replayed.max)) if replayed.min <= replayed.max else 0.0
    # An estimate of the 2-norm, which lies between these two.
    norm = math.sqrt(total / math.sqrt(max(count, 1)) * math.sqrt(total * largest))
    return (
        abs(recorded.abs_sum - replayed.abs_sum) <= drift * total
        and abs(recorded.probe_a - replayed.probe_a) <= 4 * drift * norm
        and abs(recorded.probe_b - replayed.probe_b) <= 4 * drift * norm
    )
