"""A closed form of an op's sensitivity stands in for runs on noisy inputs, and must allow no more than they do."""

import pytest
import torch

from dispatchdbg.ops import comparison, reference, sensitivity
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import operator_of

aten = torch.ops.aten


def assert_no_more_than_noise(func, *arguments, least=0):
    """Gives the outputs that have a closed form."""
    call = Call(op := operator_of(func), op.bind(arguments, {}))
    claims = reference.claims_for(call, outputs := call.run_on_copies())
    *_, by_noise = sensitivity.by_noise(call, outputs, claims, dict.fromkeys(call.arguments, 2.0**-8))
    (closed,) = sensitivity.of_norms(call, claims, 2.0**-8)
    assert closed
    for name, size in closed.items():  # the noise is random, so it falls short in a few elements
        ratio = size / by_noise[name]
        assert least <= ratio.median() < 1 and ratio.max() < comparison.MARGIN
    return closed.keys()


@pytest.mark.parametrize("shape", [(32, 6, 14, 14), (64, 4), (2, 3, 8)], ids=str)
@pytest.mark.parametrize("shift", [0, 3])
def test_batch_norms_closed_form_allows_no_more_than_noise(shape, shift):
    torch.manual_seed(0)
    x, upstream = torch.randn(2, *shape).double() + shift
    variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
    arguments = (upstream, x, torch.randn_like(mean), None, None, mean, variance.rsqrt(), True, 0.0, [True] * 3)
    assert assert_no_more_than_noise(aten.native_batch_norm_backward.default, *arguments) == {"0", "1", "2"}


@pytest.mark.parametrize("shape", [(32, 6, 14, 14), (64, 4), (2, 3, 40)], ids=str)
@pytest.mark.parametrize("shift", [0, 3])
@pytest.mark.parametrize("training", [True, False])
def test_a_forward_batch_norms_closed_form_allows_no_more_than_noise(shape, shift, training):
    torch.manual_seed(0)
    x, (weight, bias, mean, variance) = torch.randn(shape).double() + shift, torch.randn(4, shape[1]).double()
    assert_no_more_than_noise(
        aten.native_batch_norm.default, x, weight, bias, mean, variance.abs(), training, 0.1, 1e-5
    )


@pytest.mark.parametrize("shape", [(32, 64), (4, 8, 300)], ids=str)
@pytest.mark.parametrize("shift", [0, 3])
def test_layer_norms_closed_form_allows_no_more_than_noise(shape, shift):
    torch.manual_seed(0)
    (x, upstream), (weight, bias) = torch.randn(2, *shape).double() + shift, torch.randn(2, shape[-1]).double()
    _, mean, rstd = aten.native_layer_norm(x, shape[-1:], weight, bias, 1e-5)
    assert_no_more_than_noise(aten.native_layer_norm.default, x, shape[-1:], weight, bias, 1e-5)
    backward = aten.native_layer_norm_backward.default
    assert_no_more_than_noise(backward, upstream, x, shape[-1:], mean, rstd, weight, bias, [True] * 3)


@pytest.mark.parametrize("normalization", range(3))
@pytest.mark.parametrize("dims", [[2], [0, 2]], ids=str)
def test_an_ffts_closed_form_is_about_what_noise_finds(normalization, dims):
    torch.manual_seed(0)
    x = torch.randn(12, 3, 50).double()
    spectrum = aten._fft_r2c(x, dims, 0, True)
    for func, *arguments in [
        (aten._fft_r2c.default, x, dims, normalization, True),
        (aten._fft_c2c.default, spectrum, dims, normalization, False),
        (aten._fft_c2r.default, spectrum, dims, normalization, 50),
    ]:
        assert_no_more_than_noise(func, *arguments, least=0.5)
