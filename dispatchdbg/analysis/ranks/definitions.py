"""What a copy or a reduction must give, in terms of digests."""

import math
from typing import NamedTuple

from dispatchdbg.model.digest import Digest

# The largest number, the relative error of one rounding, and the smallest normal number, which may be flushed.
_FLOATS = {
    "float64": (1.79e308, 2.0**-53, 2.0**-1022),
    "float32": (3.4e38, 2.0**-24, 2.0**-126),
    "bfloat16": (3.38e38, 2.0**-8, 2.0**-126),
    "float16": (65504.0, 2.0**-11, 2.0**-14),
}
_INTEGERS = {"int64": 2.0**53, "int32": 2.0**31 - 1, "int16": 2.0**15 - 1, "int8": 127.0, "uint8": 255.0}
_SIGMAS = 8  # by Hoeffding's inequality, a sum with random signs goes further once in 10**13 times
_GPU_DIGEST = 256 * 2.0**-24  # a GPU adds a few dozen elements in float32 before it goes on in float64
_HOST_DIGEST = 2.0**-38


class Payload(NamedTuple):
    """One tensor, or one peer's piece of it, as a probe saw it."""

    dtype: str
    numel: int
    on_host: bool
    stride: tuple[int, ...]
    digest: Digest


class Expected(NamedTuple):
    """The range in which each field of the result's digest must lie."""

    ranges: dict[str, tuple[float, float]]
    is_complete: bool  # whether they say enough of every element to count as a check

    def violation(self, got: Digest) -> str | None:
        for name, (low, high) in self.ranges.items():
            if not low <= (value := getattr(got, name)) <= high:
                middle = f"{low:.9g}" if low == high else f"from {low:.9g} to {high:.9g}"
                return f"its {_NAMES.get(name, name)} is {value:.9g}, and must be {middle}"
        return None


_NAMES = {
    "nan": "count of NaN",
    "inf": "count of Inf",
    "probe_a": "sum with weights by position",
    "probe_b": "sum with weights by position",
}


def reduced(reduction: str | None, sent: list[Payload]) -> Expected | None:
    """None where digests cannot say, as when a value is not finite or the sum may overflow."""
    dtype, digests = sent[0].dtype, [one.digest for one in sent]
    if not sent[0].numel:
        return Expected({}, True)
    if not all(digest.finite for digest in digests):
        return None
    if dtype == "bool":
        reduction = {"sum": "max", "bor": "max", "product": "min", "band": "min"}.get(reduction or "", reduction)
    if reduction in ("max", "min"):
        return _extreme(reduction, digests, sent[0].numel)
    if reduction == "sum" or (reduction == "avg" and dtype in _FLOATS):
        return _sum(sent, 1 / len(sent) if reduction == "avg" else 1.0)
    return None


def _extreme(reduction: str, digests: list[Digest], numel: int) -> Expected:
    pick = max if reduction == "max" else min
    low, high = pick(digest.min for digest in digests), pick(digest.max for digest in digests)
    ranges = {"min": (low, high), "max": (low, high)} | {reduction: (high, high) if pick is max else (low, low)}
    return Expected({"nan": (0, 0), "inf": (0, 0), **ranges}, numel == 1 or low == high)


def _sum(sent: list[Payload], scale: float) -> Expected | None:
    """The sums and the probes are linear, so the result's follow from the inputs', but for rounding."""
    dtype, numel, digests = sent[0].dtype, sent[0].numel, [one.digest for one in sent]
    if dtype not in _FLOATS and dtype not in _INTEGERS:
        return None
    largest, rounding, tiny = _FLOATS.get(dtype) or (_INTEGERS[dtype], 0.0, 0.0)
    peak, mass = sum(max(-one.min, one.max) for one in digests), sum(one.abs_sum for one in digests)
    each = (
        len(sent) + (scale != 1)
    ) * rounding  # of an element, in any order of adding, relative to its terms' magnitudes
    if not (peak * (1 + each) <= largest and mass < 1e300):
        return None
    by_digests = mass * (_HOST_DIGEST if all(one.on_host for one in sent) or dtype == "float64" else _GPU_DIGEST)
    floor = by_digests + 2 * len(sent) * numel * tiny * (rounding if dtype == "float16" else 1)
    # A probe's weights have pseudo-random signs, so its roundings mostly cancel. The plain sum's need not.
    cancelling = min(mass, _SIGMAS * math.sqrt(peak) * math.sqrt(mass))
    ranges: dict[str, tuple[float, float]] = {"nan": (0, 0), "inf": (0, 0)}
    for name, spread in (("sum", mass), ("probe_a", cancelling), ("probe_b", cancelling)):
        middle, slack = scale * sum(getattr(one, name) for one in digests), scale * each * spread + floor
        ranges[name] = (middle - slack, middle + slack)
    return Expected(ranges, True)
