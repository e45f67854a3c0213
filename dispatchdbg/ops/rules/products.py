"""Matrix products and convolutions, with the variants that only a GPU has."""

import math
from itertools import pairwise

import torch
from torch.nn import functional

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Access
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.reference import direct_claims, gradients, named
from dispatchdbg.ops.registry import Claim, Claims, NoReference, declare, provides

aten = torch.ops.aten
_WINOGRAD_GAIN = 8  # the largest coefficient in the transforms of a 4 x 4 tile
_LONG_PRODUCT = 512  # terms, of which a quarter are still typical of all
_ALWAYS_BY_PRODUCT, _MOST_DIRECT_ROWS = 1, 25  # cdist's compute_mode, and where its default turns to a product

declare("mv dot vdot addmv addbmm addr _foreach_mm", products=True)


@provides("reference", "mm bmm addmm baddbmm", products=True)
def _any_output_dtype(call: Call) -> Outputs:
    """The overloads with `out_dtype` have no CPU kernel."""
    if "out_dtype" not in call.op.parameters:
        return call.run_on_copies()
    plain = {name: value for name, value in call.arguments.items() if name not in ("out_dtype", "out")}
    return named(call, getattr(aten, call.op.base).default(**plain))


@provides("thinned", "mm bmm addmm baddbmm", lean=True)
def _every_fourth_term(call: Call) -> Call:
    *_, (first, left), (second, right) = call.tensors(Access.READ, Access.UPDATE)
    if left.shape[-1] < _LONG_PRODUCT:
        return call
    return call.with_arguments(**{first: left[..., ::4], second: right[..., ::4, :]})


@provides("terms", "convolution _convolution convolution_backward", products=True)
def _convolution_terms(call: Call) -> int:
    weight, gradient = call["weight"], call.get("grad_output")
    per_channel = weight.numel() // max(min(weight.shape[:2]), 1)
    return int(per_channel if gradient is None else max(per_channel, gradient.shape[0] * math.prod(gradient.shape[2:])))


@provides("spread", "convolution _convolution convolution_backward cudnn_convolution cudnn_convolution_transpose")
def _fast_convolution(call: Call, squares: torch.Tensor, unit: float) -> torch.Tensor:
    """FFT and Winograd algorithms spread their error over a whole plane.

    Winograd's, which serves small filters at stride 1, also magnifies its terms before they cancel. That shows
    against a rounding of float32; it stays below a rounding of the narrower types.
    """
    if squares.dim() <= 2 or not squares.numel():
        return squares
    squares = torch.maximum(squares, squares.mean(tuple(range(2, squares.dim())), keepdim=True))
    winograd = set(call["stride"]) == {1} and tuple(call["weight"].shape[2:]) in ((3, 3), (5, 5))
    return squares * _WINOGRAD_GAIN**2 if winograd and unit <= 2.0**-24 else squares


@provides(
    "reference", "cudnn_convolution cudnn_convolution_transpose _conv_depthwise2d conv_depthwise3d", products=True
)
def _convolution(call: Call) -> Outputs:
    x, geometry = call["self"], (call[name] for name in ("stride", "padding", "dilation"))
    transposed = "output_padding" in call.op.parameters
    rest = (transposed, call.get("output_padding", [0]), call.get("groups", x.shape[1]))
    return named(call, aten.convolution(x, call["weight"], call.get("bias"), *geometry, *rest))


@provides("reference", "cudnn_convolution_relu cudnn_convolution_add_relu")
def _convolution_relu(call: Call) -> Outputs:
    return named(call, (_convolution(call)["0"] + call.get("z", 0) * call.get("alpha", 1)).relu())


@provides("reference", "cudnn_grid_sampler")
def _grid_sampler(call: Call) -> Outputs:
    return named(call, functional.grid_sample(call["self"], call["grid"], align_corners=True))


@provides("reference", "cudnn_grid_sampler_backward", unrepeatable=True)
def _grid_sampler_backward(call: Call) -> Outputs:
    return named(
        call, *aten.grid_sampler_2d_backward(call["grad_output"], call["self"], call["grid"], 0, 0, True, [True, True])
    )


def _affine_grid(call: Call, theta: torch.Tensor) -> torch.Tensor:
    return functional.affine_grid(theta, [call[name] for name in "NCHW"], align_corners=True)


@provides("reference", "cudnn_affine_grid_generator", normwise=True)
def _grid_generator(call: Call) -> Outputs:
    return named(call, _affine_grid(call, call["theta"]))


@provides("reference", "cudnn_affine_grid_generator_backward")
def _grid_generator_backward(call: Call) -> Outputs:
    return named(
        call,
        *gradients(
            lambda theta: [_affine_grid(call, theta)], [call["grad"].new_zeros(call["N"], 2, 3)], [call["grad"]]
        ),
    )


@provides("reference", "_int_mm")
def _integer_product(call: Call) -> Outputs:
    """float64 holds its sums exactly, and takes pieces of any shape, as a GPU's integer kernel does not."""
    return named(call, (call["self"].double() @ call["mat2"].double()).long().int())


def _descaled(matrix: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """By one number, one for each row or column, or one for each block."""
    if scale.numel() == 1:
        return matrix * scale.reshape(())
    for blocks in (scale, scale.mT) if scale.dim() == 2 else ():
        steps = [
            128 if 1 < count < size else size // count for size, count in zip(matrix.shape, blocks.shape, strict=True)
        ]
        if all(
            step and -(-size // step) == count
            for size, count, step in zip(matrix.shape, blocks.shape, steps, strict=True)
        ):
            return (
                matrix
                * blocks.repeat_interleave(steps[0], 0).repeat_interleave(steps[1], 1)[: len(matrix), : matrix.shape[1]]
            )
    raise NoReference(Reason.SWIZZLED_SCALES)


def _fp8_slack(call: Call, magnitudes: torch.Tensor, terms: int) -> torch.Tensor:
    """Tensor cores add fp8 products with about 13 bits, and with `use_fast_accum` never widen the total."""
    return magnitudes * 2.0**-12 * (max(terms / 512, 2) if call["use_fast_accum"] else 1)


@provides("claims", "_scaled_mm _scaled_mm_v2")
def _scaled_mm(call: Call, outputs: Outputs) -> Claims:
    scales = [scale if torch.is_tensor(scale) else scale[0] for scale in (call["scale_a"], call["scale_b"])]
    if call.get("scale_result") is not None or any(call.get("swizzle_a", ())) or call.get("contraction_dim"):
        raise NoReference(Reason.SWIZZLED_SCALES)
    left, right = _descaled(call["self"], scales[0]), _descaled(call["mat2"], scales[1])
    name, slack = call.result_names()[0], _fp8_slack(call, left.abs() @ right.abs(), len(right))
    return {
        name: Claim(outputs[name], left @ right + call.get("bias", 0), (left.square() @ right.square()).sqrt(), slack)
    }


def _grouped(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor | None, fill: float = 0.0) -> torch.Tensor:
    """A 2-D operand is cut at the offsets. What lies past the last one is never written."""
    if offsets is None:
        return left @ right
    groups = [slice(*bounds) for bounds in pairwise([0, *offsets.tolist()])]
    if left.dim() == right.dim():
        return torch.stack([left[:, group] @ right[group] for group in groups])
    if left.dim() == 3:
        return _grouped(right.mT, left.mT, offsets, fill).mT
    result = left.new_full((len(left), right.shape[-1]), fill)
    for group, matrix in zip(groups, right, strict=True):
        result[group] = left[group] @ matrix
    return result


@provides("claims", "_grouped_mm _scaled_grouped_mm")
def _grouped_mm(call: Call, outputs: Outputs) -> Claims:
    left, right, offsets, factor = call["self"], call["mat2"], call["offs"], 1.0
    if call.get("scale_a") is not None and left.dim() == right.dim() == 2:  # scales for each group's rows and columns
        factor = call["scale_a"].reshape(len(offsets), -1, 1) * call["scale_b"].reshape(len(offsets), 1, -1)
    elif call.get("scale_a") is not None:
        left, right = left * call["scale_a"][..., None], right * call["scale_b"][..., None, :]
    if call["bias"] is not None:
        raise NoReference(Reason.NO_REFERENCE)
    slack = _grouped(left.abs(), right.abs(), offsets, math.inf) * factor
    slack = (
        _fp8_slack(call, slack, left.shape[-1]) if "scale_a" in call.op.parameters else slack.where(slack.isinf(), 0)
    )
    size = _grouped(left.square(), right.square(), offsets).sqrt() * factor
    return {"0": Claim(outputs["0"], _grouped(left, right, offsets) * factor, size, slack)}


@provides("full_precision", "_cdist_forward")
def _subtracts_directly(call: Call) -> bool:
    mode = call.get("compute_mode", 0) if "p" in call.op.parameters else _ALWAYS_BY_PRODUCT
    rows = max((call.part.shapes[name] if call.part else call[name].shape)[-2] for name in ("x1", "x2"))
    return call.get("p", 2) != 2 or not (mode == _ALWAYS_BY_PRODUCT or (mode == 0 and rows > _MOST_DIRECT_ROWS))


@provides("claims", "_euclidean_dist _cdist_forward")
def _distances(call: Call, outputs: Outputs) -> Claims:
    """Through a matrix product, a distance is the root of |x|**2 + |y|**2 - 2 x.y, in which the lengths cancel."""
    claims, x, y = direct_claims(call, outputs), call["x1"], call["x2"]
    if _subtracts_directly(call):
        return claims
    ((actual, expected, *_),) = claims.values()
    lengths = x.square().sum(-1, keepdim=True) + y.square().sum(-1, keepdim=True).mT
    return {"squared distances": Claim(actual * actual.abs(), expected.square(), lengths)}
