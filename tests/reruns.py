"""Calls that a second run must repeat, and the checks of them that every device shares."""

import torch

import dispatchdbg
from dispatchdbg.ops.generators import random_state
from tests.judging import assert_right, judge

aten = torch.ops.aten


def cancelling(device, dtype=torch.float32):
    """Each column sums to zero, as the gradients of attention's keys do."""
    terms = torch.randn(260, 256, device=device)
    return (terms - terms.mean(0)).to(dtype)


def _calls(device, dtype):
    empty, made = torch.empty(33, 70, device=device, dtype=dtype), {"device": torch.device(device), "dtype": dtype}
    shares = torch.rand_like(empty) / 2 + 0.25
    wide = shares.float()
    return {
        "a mask": (aten.bernoulli_.float, [empty, 0.9], {}),
        "a transposed mask": (aten.bernoulli_.float, [empty.T, 0.9], {}),
        "a mask with gaps": (aten.bernoulli_.float, [empty[1:, 1::3], 0.9], {}),
        "a mask by a tensor": (aten.bernoulli_.Tensor, [empty, shares], {}),
        "a new mask": (aten.bernoulli.default, [shares.T], {}),
        "dropout": (aten.native_dropout.default, [shares, 0.1, True], {}),
        "misaligned dropout": (aten.native_dropout.default, [shares.flatten()[1:], 0.1, True], {}),
        "normal": (aten.normal_.default, [empty], {}),
        "misaligned normal": (aten.normal_.default, [empty.flatten()[1:]], {}),
        "normal with gaps": (aten.normal_.default, [empty[:, ::2]], {}),
        "normal by tensors": (aten.normal.Tensor_Tensor, [shares, shares], {}),
        "an own generator": (aten.uniform_.default, [empty], {"generator": torch.Generator(device).manual_seed(1)}),
        "rand": (aten.rand.default, [[33, 70]], made),
        "randn": (aten.randn.default, [[33, 70]], made),
        "randn_like": (aten.randn_like.default, [empty.T], {}),
        "a resized out": (aten.randn.out, [[33, 70]], {"out": empty.new_empty(0)}),
        "randint": (aten.randint.low, [3, 100, [33, 70]], made),
        "randperm": (aten.randperm.default, [999], {"device": torch.device(device)}),
        "exponential": (aten.exponential_.default, [empty], {}),
        "cauchy": (aten.cauchy_.default, [empty], {}),
        "log_normal": (aten.log_normal_.default, [empty], {}),
        "geometric": (aten.geometric_.default, [empty, 0.1], {}),
        "poisson": (aten.poisson.default, [wide * 9], {}),
        "binomial": (aten.binomial.default, [torch.full_like(wide, 50), wide], {}),
        "gamma": (aten._standard_gamma.default, [wide + 1], {}),
        "dirichlet": (aten._sample_dirichlet.default, [wide + 1], {}),
        "multinomial": (aten.multinomial.default, [wide, 20], {}),
    }


DRAWS = list(_calls("cpu", torch.float32))


def swap_two(outputs):
    """Two neighbours that differ, in the first output. No range and no moment changes."""
    row = next(iter(outputs.values()))
    row = row[1] if row.dim() > 1 else row
    at = int((row[:-1] != row[1:]).nonzero()[0])
    row[at : at + 2] = row[at : at + 2].flip(0)


def assert_draw_is_held(name, device, dtype):
    def run(**options):
        torch.manual_seed(0)
        func, args, kwargs = _calls(device, dtype)[name]
        judgement, own = judge(func, *args, **kwargs, **options), kwargs.get("generator")
        return judgement, [random_state(torch.device(device)), *([own.get_state()] if own else [])]

    def drop_another(outputs):
        result, mask = (tensor.view(-1) for tensor in outputs.values())
        at = int(mask.nonzero()[0])
        result[at], mask[at] = 0, False

    spoil = drop_another if "dropout" in name else swap_two
    (healthy, states), (spoiled, later), (unseen, plain) = (
        run(reruns=True),
        run(reruns=True, spoil=spoil),
        run(spoil=spoil),
    )
    assert_right(healthy)
    assert_right(unseen)
    assert spoiled.mismatch.evidence["rerun"]
    assert spoiled.mismatch.evidence["wrong"] <= 2
    assert all(map(torch.equal, states + later, plain * 2))


def assert_cancelling_sum_is_held(device):
    torch.manual_seed(0)
    terms = cancelling(device)
    for func in (aten.sum.dim_IntList, aten.mean.dim):
        assert_right(judge(func, terms, [0], reruns=True))
        assert_right(judge(func, terms, [0], spoil=swap_two))
        assert judge(func, terms, [0], spoil=swap_two, reruns=True).mismatch.evidence["rerun"]


def shadow_findings(path, work):
    with dispatchdbg.trace(path, shadow=True):
        result = work()
    return dispatchdbg.load(path).info.shadow.findings, result
