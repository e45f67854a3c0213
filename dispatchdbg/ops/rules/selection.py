"""Ops that choose elements. Among equal elements any index is right, so indices are checked by what they select."""

import numpy as np
import torch

from dispatchdbg.ops.arithmetic import same
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.reference import direct_claims, expected_outputs
from dispatchdbg.ops.registry import Claim, Claims, declare, provides
from dispatchdbg.ops.rules.taps import given_scales


def in_range(indices: torch.Tensor, size: int) -> Claim:
    return Claim(indices, indices.clamp(0, max(size - 1, 0)))


def distinct(indices: torch.Tensor, dim: int) -> Claim:
    repeats = (torch.atleast_1d(indices).sort(dim).values.diff(dim=dim) == 0).long()
    return Claim(repeats, torch.zeros_like(repeats))


@provides("claims", "sort topk kthvalue median nanmedian mode max min cummax cummin", exact=True)
def _values_and_indices(call: Call, outputs: Outputs) -> Claims:
    if len(call.result_names()) != 2 or call.get("stable") or not call.first.numel():
        return direct_claims(call, outputs)
    values, indices = call.result_names()
    source, dim, expected = torch.atleast_1d(call.first), call["dim"], expected_outputs(call)[values]
    actual, chosen = outputs[values], outputs[indices]
    if actual.shape != expected.shape or chosen.shape != expected.shape:
        return direct_claims(call, outputs)
    claims = {values: Claim(actual, expected)}
    if call.op.family == "mode":
        claims = {"occurrences of the value": _as_frequent(source, dim, actual, expected)}
    elif not call.get("sorted", True):
        claims = {"sorted values": Claim(actual.sort(dim).values, expected.sort(dim).values)}
    positions = chosen if chosen.dim() == source.dim() else chosen.unsqueeze(dim)
    claims["indices in range"] = in_range(positions, source.shape[dim])
    selected = source.gather(dim, claims["indices in range"].expected).reshape(actual.shape)
    claims["input at the indices"] = Claim(selected, actual)
    if call.op.base in ("sort", "topk"):
        claims["repeated indices"] = distinct(positions, dim)
    return claims


def _as_frequent(source: torch.Tensor, dim: int, actual: torch.Tensor, expected: torch.Tensor) -> Claim:
    """Any of the most frequent values is a mode. Back ends differ on whether NaNs count as equal."""

    def along(values: torch.Tensor) -> torch.Tensor:
        return values if values.dim() == source.dim() else values.unsqueeze(dim)

    found = same(source, along(actual)).sum(dim)
    return Claim(found, torch.maximum(found, (source == along(expected)).sum(dim)))


@provides("claims", "argmax argmin", exact=True)
def _extreme_position(call: Call, outputs: Outputs) -> Claims:
    name, claims = call.result_names()[0], direct_claims(call, outputs)
    chosen, expected, *_ = claims[name]
    if chosen.shape != expected.shape or torch.equal(chosen, expected):
        return claims
    source = call.first.flatten() if call["dim"] is None else torch.atleast_1d(call.first).movedim(call["dim"], -1)
    inside = in_range(chosen, source.shape[-1])
    selected, extreme = (
        source.gather(-1, indices.reshape(*source.shape[:-1], 1)).reshape(chosen.shape)
        for indices in (inside.expected, expected)
    )
    tied = same(selected, extreme)
    return {name: Claim(chosen, torch.where(tied, inside.expected, expected))}


declare("max_pool1d", exact=True)  # it is composite, but the native front end records it whole


@provides("claims", "fractional_max_pool2d fractional_max_pool3d")  # rounding may move their windows
@provides("claims", "max_pool2d_with_indices max_pool3d_with_indices", exact=True)
@provides("claims", "adaptive_max_pool2d adaptive_max_pool3d", exact=True)
def _pooled_maxima(call: Call, outputs: Outputs) -> Claims:
    (values, indices), claims = call.result_names(), direct_claims(call, outputs)
    if outputs[indices].shape != claims[indices].expected.shape:
        return claims
    first = -3 if "3d" in call.op.base else -2
    planes = call.first.flatten(first)
    inside = in_range(outputs[indices].flatten(first), planes.shape[-1])
    selected = planes.gather(-1, inside.expected).reshape(outputs[indices].shape)
    # A window of nothing but -inf has no index of its own.
    free = torch.where(claims[values].expected == -torch.inf, torch.inf, 0.0)
    nearest = inside.expected.reshape(selected.shape)
    if "fractional" not in call.op.base and not torch.equal(nearest, claims[indices].expected):
        nearest = _into_windows(call, nearest, call.first.shape[first:])
    return {
        values: claims[values],
        "indices in range": Claim(outputs[indices], nearest, slack=free),
        "input at the indices": Claim(selected, claims[values].expected, slack=free),
    }


def _into_windows(call: Call, indices: torch.Tensor, plane: torch.Size) -> torch.Tensor:
    """The nearest indices that lie within their own windows. Pooling each coordinate gives a window's bounds."""
    grid = torch.meshgrid(*(torch.arange(size, device=indices.device).double() for size in plane), indexing="ij")
    nearest, values = torch.zeros_like(indices), call.result_names()[0]
    for size, coordinates, chosen in zip(plane, grid, torch.unravel_index(indices, plane), strict=True):
        low, high = (
            sign * expected_outputs(call.with_arguments(self=(sign * coordinates).expand_as(call.first)))[values]
            for sign in (-1, 1)
        )
        nearest = nearest * size + chosen.clamp(low.long(), high.long())
    return nearest


@provides("claims", "upsample_nearest1d upsample_nearest2d upsample_nearest3d")
@provides("claims", "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")
def _nearest_pixels(call: Call, outputs: Outputs) -> Claims:
    """A kernel works a coordinate out in float32, which can put it across the border of two pixels from float64's."""
    claims, name = direct_claims(call, outputs), call.result_names()[0]
    actual, expected, *_ = claims[name]
    if actual.shape != expected.shape or torch.equal(actual, expected):
        return claims
    image, is_centred = call.first, "exact" in call.op.base
    sides = zip(image.shape[2:], expected.shape[2:], given_scales(call), strict=True)
    for sources in zip(*(_sources_in_float32(*side, is_centred) for side in sides), strict=True):
        other = image
        for dim, source in enumerate(sources, 2):
            other = other.index_select(dim, source.to(image.device))
        expected = other.where(same(other, actual), expected)
    return {name: Claim(actual, expected)}


def _sources_in_float32(inputs: int, outputs: int, scale: float | None, is_centred: bool) -> list[torch.Tensor]:
    """The pixel that each position takes, for each order in which torch's kernels round."""
    step = np.float32(1 / scale) if scale else np.float32(inputs) / np.float32(outputs)
    positions = np.arange(outputs).astype(np.float32) + np.float32(0.5 * is_centred)
    coordinates = [positions * step]
    if is_centred:  # one goes by way of the corner, with or without a fused multiply-add
        corners = coordinates[0] - np.float32(0.5), (positions * np.full(1, step, np.float64) - 0.5).astype(np.float32)
        coordinates += [corner + np.float32(0.5) for corner in corners]
    return [torch.from_numpy(one).long().clamp_(0, inputs - 1) for one in coordinates]


_WRITTEN_VALUES = ("values", "src", "source")


@provides(
    "claims",
    "index_put _index_put_impl _unsafe_index_put index_copy put scatter max_unpool2d max_unpool3d",
    unrepeatable=True,
)
def _last_writer_wins(call: Call, outputs: Outputs) -> Claims:
    """Where an index repeats, any of the values written there may stay."""
    claims, name = direct_claims(call, outputs), call.result_names()[0]
    source = (
        "self" if "unpool" in call.op.base else next((one for one in _WRITTEN_VALUES if one in call.arguments), None)
    )
    actual, expected, *_ = claims[name]
    if (
        source is None
        or call.get("accumulate")
        or call.get("reduce")
        or actual.shape != expected.shape
        or torch.equal(actual, expected)
    ):
        return claims
    places = torch.arange(expected.numel(), device=expected.device).reshape(expected.shape)
    targets, written = _writes(call, places, call[source])
    stayed = same(actual.flatten()[targets], written)
    allowed = expected.new_zeros(expected.numel(), dtype=torch.bool).index_fill(0, targets[stayed], True)
    return {"values written": Claim(actual, torch.where(allowed.reshape(expected.shape), actual, expected))}


def _writes(call: Call, places: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The flat position of each write, by the op's reading counterpart, and the value that it writes."""
    base = call.op.base.removesuffix("_")
    if base == "scatter":
        targets = places.gather(call["dim"], call["index"].long())
        return targets, values[tuple(map(slice, targets.shape))]
    if "index_put" in base:
        targets = torch.ops.aten.index(places, call["indices"])
        return targets, values.reshape(values.shape[max(values.dim() - targets.dim(), 0) :]).expand(targets.shape)
    if "unpool" in base:
        first = -len(call["output_size"])
        targets = places.flatten(first).gather(-1, call["indices"].flatten(first))
    else:
        targets = places.take(call["index"]) if base == "put" else places.index_select(call["dim"], call["index"])
    return targets, values.reshape(targets.shape)


@provides("claims", "_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive", exact=True)
def _unique(call: Call, outputs: Outputs) -> Claims:
    """Results that were not asked for are filled by some back ends and left empty by others."""
    asked = (True, call.get("return_inverse"), call.get("return_counts"))
    claims = direct_claims(call.with_arguments(sorted=True) if "sorted" in call.op.parameters else call, outputs)
    return {name: claims[name] for name, wanted in zip(call.result_names(), asked, strict=False) if wanted}
