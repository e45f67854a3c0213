"""`grid_sample`, its gradients, and `affine_grid`."""

import math
from functools import partial

import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.reference import direct_claims
from dispatchdbg.ops.registry import Axis, Claim, Claims, Split, declare, provides
from dispatchdbg.ops.rules.ranges import told
from dispatchdbg.ops.slices import largest_slice

_NEAREST, _BICUBIC = 1, 2


def _range_of(inputs: dict[str, int], piece: Call, run: range) -> Call:
    narrowed = {name: piece[name].detach().narrow(dim, run.start, len(run)) for name, dim in inputs.items()}
    return piece.with_arguments(**narrowed)


@provides(
    "splits",
    """grid_sampler_2d grid_sampler_3d cudnn_grid_sampler grid_sampler_2d_backward grid_sampler_3d_backward
    cudnn_grid_sampler_backward""",
)
def _by_sample_channel_and_point(call: Call) -> list[Split]:
    """Each range of points reads the whole image, and each channel the whole grid. So samples come first."""
    image, grid, results = "input" if "input" in call.op.parameters else "self", call["grid"], call.result_names()
    gradient = ["grad_output"] * ("grad_output" in call.op.parameters)
    samples = Axis(len(grid), dict.fromkeys([image, "grid", *gradient, *results], 0))

    def ranges(size: int, inputs: dict[str, int], outputs: dict[str, int]) -> Axis:
        return Axis(size, inputs | outputs, cut=partial(_range_of, inputs))

    channels = ranges(call[image].shape[1], dict.fromkeys([image, *gradient], 1), {results[0]: 1})
    points = [  # in an image's layout they come after the channels
        ranges(grid.shape[dim], {"grid": dim} | dict.fromkeys(gradient, dim + 1), {results[-1]: dim + (not gradient)})
        for dim in range(1, grid.dim() - 1)
    ]
    if not gradient:
        return [Split([samples, channels, *points])]
    if max(tensor.numel() for _, tensor in call.tensors()) <= len(grid) * largest_slice():
        return [Split([samples])]
    by_grid = Split([samples, *points], frozenset("1"), {"output_mask": [False, True]} if image == "input" else {})
    return [by_grid, *[Split([samples, channels], frozenset("0"))] * call.get("output_mask", [True])[0]]


@provides(
    "wide_scale",
    """grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler_backward
    _grid_sampler_2d_cpu_fallback_backward""",
)
def _sampling_terms(call: Call) -> float:
    """At a border, the weights' derivatives multiply one pixel and sum to zero."""
    image, gradient = call.get("input", call.get("self")), call["grad_output"]
    return (
        float(image.abs().max() * gradient.abs().max() * max(image.shape))
        if image.numel() and gradient.numel()
        else 0.0
    )


declare(
    """grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler
    cudnn_grid_sampler_backward _grid_sampler_2d_cpu_fallback _grid_sampler_2d_cpu_fallback_backward""",
    coordinates=("grid",),
)


@provides("longest", "grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler_backward")
def _points_of_one_image(call: Call) -> int:
    """All of them may fall on one pixel, as those beyond a border do."""
    return math.prod(call["grid"].shape[1:-1])


def _brightest(call: Call) -> torch.Tensor:
    image: torch.Tensor = call["input"]
    return image.abs().amax((2, 3), keepdim=True)


@provides("scale", "grid_sampler_2d")
def _cubic_weights(call: Call) -> torch.Tensor | float:
    """A cubic weight is a polynomial, in the image's own dtype, whose constant term of 3 cancels."""
    return 3 * _brightest(call) if call["interpolation_mode"] == _BICUBIC else 0.0


@provides("claims", "grid_sampler_2d grid_sampler_3d")
def _nearest_pixels(call: Call, outputs: Outputs) -> Claims:
    """Rounding may choose a neighbouring pixel, or the padding, but no value between two pixels."""
    claims = direct_claims(call, outputs)
    ((actual, expected, *_),) = claims.values()
    if call["interpolation_mode"] == _NEAREST and actual.shape == expected.shape:
        foreign = (actual != expected) & (actual != 0) & actual.isfinite()
        if foreign.any():
            foreign &= ~torch.isin(actual, call["input"])
        claims["values that are in no pixel"] = Claim(foreign, torch.zeros_like(foreign))
    return claims


@provides("claims", "grid_sampler_2d_backward")
def _cubic_slopes(call: Call, outputs: Outputs) -> Claims:
    """The weights' slopes cancel a constant term of 6, and the grid spans the image in 2 units."""
    claims, grid = direct_claims(call, outputs), call.result_names()[1]
    if call["interpolation_mode"] != _BICUBIC or grid not in claims:
        return claims
    terms = torch.linalg.vector_norm(call["grad_output"] * _brightest(call), dim=1)[..., None]
    sides = torch.tensor(call["input"].shape[:1:-1], device=call.device)
    return claims | {grid: claims[grid]._replace(scale=6 * terms * sides / 2)}


@provides("splits", "affine_grid_generator")
def _by_sample_and_point(call: Call) -> list[Split]:
    (count, _, *sides), result = call["size"], call.result_names()[0]
    samples = Axis(count, {"theta": 0, result: 0}, lambda piece, kept: _with_size(piece, 0, kept))
    ranges = (Axis(side, {result: 1 + at}, cut=partial(_smaller_grid, at)) for at, side in enumerate(sides))
    return [Split([samples, *ranges])]


@provides("scale", "affine_grid_generator")
def _map_terms(call: Call) -> torch.Tensor:
    """Base coordinates are -1 or 1 plus some steps, so even one near 0 has an error of about one rounding of 1."""
    theta: torch.Tensor = call["theta"]
    return theta.abs().sum(-1).view(len(theta), *[1] * theta.shape[1], theta.shape[1])


def _with_size(call: Call, dim: int, size: int) -> Call:
    return call.with_arguments(size=[*call["size"][:dim], size, *call["size"][dim + 1 :]])


def _smaller_grid(at: int, piece: Call, run: range) -> Call:
    """The call for a range of one side: a smaller grid, whose `theta` first scales and shifts that coordinate."""
    assert piece.part
    theta, side = piece["theta"].detach().to(torch.float64, copy=True), piece["size"][2 + at]
    rank, corners = theta.shape[1], int(piece["align_corners"])
    if not piece.part.terms:  # the shift may cancel terms that the kernel has rounded
        piece = told(piece, scale=_map_terms(piece.with_arguments(theta=theta)), terms=rank + 1)
    column = theta[..., rank - 1 - at]  # the last side comes first
    theta[..., -1] += column * ((2 * run.start + len(run) - corners) / (side - corners) - 1)
    column *= (len(run) - corners) / (side - corners)
    return _with_size(piece.with_arguments(theta=theta), 2 + at, len(run))
