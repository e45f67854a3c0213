"""Random ops, which are checked given their mask, or by range and moments. The shadow also draws them again."""

import math
from collections.abc import Callable

import torch

from dispatchdbg.model import traits
from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.registry import Claim, Claims, NoReference, declare, provides
from dispatchdbg.ops.rules.selection import distinct, in_range

_LOG_ODDS = math.log(2e12)  # a healthy draw fails one of these claims less than once in 10**12
# The ops whose results depend on their arguments and their generator's state, and on nothing else.
DRAWS = f"""uniform rand rand_like normal normal_functional randn randn_like _standard_gamma _sample_dirichlet binomial
    exponential bernoulli randint randint_like random randperm multinomial native_dropout cauchy log_normal geometric
    poisson {traits.ATTENTION}"""

declare(DRAWS, rerun=lambda call: call.result_names() if call.draws else [])
# Attention's other results have padding that it leaves unwritten. Its backward draws the forward's mask again.
declare(traits.ATTENTION, rerun=lambda call: ["0"] if call.get("dropout_p") else [])
declare(traits.ATTENTION_BACKWARD, rerun=lambda call: ["0", "1", "2"] if call.get("dropout_p") else [])


def _drawn(call: Call, outputs: Outputs) -> torch.Tensor:
    return outputs[call.result_names()[0]]


def _sampling_error(count: int) -> float:
    """How far off the mean of independent values can be, if each lies in a range of 1 (Hoeffding's bound)."""
    return math.sqrt(_LOG_ODDS / (2 * max(count, 1)))


def _bounded_mean(deviations: torch.Tensor) -> Claim:
    """For independent values that each lie in a range of 1 and have mean 0."""
    mean = deviations.double().sum() / max(deviations.numel(), 1)
    return Claim(mean, torch.zeros_like(mean), scale=1.0, slack=_sampling_error(deviations.numel()))


def _follows(drawn: torch.Tensor, cdf: Callable[[torch.Tensor], torch.Tensor], low: float, high: float) -> Claims:
    """Through its own distribution function, any continuous draw is uniform."""
    uniform = cdf(drawn).clamp(0, 1)
    return {
        "values in range": Claim(drawn, drawn.nan_to_num(0.0).clamp(low, high)),
        "centre of the distribution": _bounded_mean(uniform - 0.5),
        "spread of the distribution": _bounded_mean((2 * uniform - 1).abs() - 0.5),
    }


def _real(drawn: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(drawn) if drawn.is_complex() else drawn


def _resolved(drawn: torch.Tensor, centre: torch.Tensor | float, width: torch.Tensor | float) -> bool:
    """Whether even a narrow type has enough values within the distribution for its shape to show."""
    return bool(torch.as_tensor(width > torch.as_tensor(centre).abs() / 8 + 1e-4).all()) and drawn.numel() > 0


@provides("claims", "uniform rand rand_like")
def _uniform(call: Call, outputs: Outputs) -> Claims:
    drawn = _real(_drawn(call, outputs))
    low, high = call.get("from", call.get("low", 0.0)), call.get("to", call.get("high", 1.0))
    claims = _follows(drawn, lambda x: (x - low) / (high - low), low, high)
    return claims if _resolved(drawn, low, high - low) else {"values in range": claims["values in range"]}


@provides("claims", "normal normal_functional randn randn_like")
def _normal(call: Call, outputs: Outputs) -> Claims:
    drawn, mean, std = _drawn(call, outputs), call.get("mean", 0.0), call.get("std", 1.0)
    if drawn.is_complex():
        if torch.is_tensor(mean) or mean:
            raise NoReference(Reason.RANDOM)
        drawn, std = _real(drawn), std / math.sqrt(2)
    near = mean + ((drawn - mean) / std).nan_to_num(0.0).clamp(-12, 12) * std
    claims = _follows(drawn, lambda x: torch.special.ndtr((x - mean) / std), -math.inf, math.inf)
    overflowed = bool(drawn.isinf().any())  # that bends the shape; the range says whether it may happen
    return {
        **(claims if _resolved(drawn, mean, std) and not overflowed else {}),
        "values in range": Claim(drawn, near, scale=abs(mean) + std),
    }


@provides("claims", "_philox_uniform _philox_normal")
def _from_keys(call: Call, outputs: Outputs) -> Claims:
    """Several keys may be equal, and then their draws are not independent."""
    claims = (_uniform if "low" in call.op.parameters else _normal)(call, outputs)
    return claims if call["key"].dim() == 1 else {"values in range": claims["values in range"]}


declare("_philox_key_split _philox_key_fold_in", exact=True)


@provides("claims", "_standard_gamma")
def _gamma(call: Call, outputs: Outputs) -> Claims:
    """With a small shape, most draws underflow to the dtype's least value, which bends the distribution."""
    drawn, shape = _drawn(call, outputs), call.first
    claims = _follows(drawn, lambda x: torch.special.gammainc(shape, x), 0, math.inf)
    resolved = bool(((shape > 0.5) & (shape < 64)).all())
    return claims if resolved else {"values in range": claims["values in range"]}


@provides("claims", "_sample_dirichlet")
def _dirichlet(call: Call, outputs: Outputs) -> Claims:
    drawn, concentration = _drawn(call, outputs), call.first
    claims = {"values in range": Claim(drawn, drawn.nan_to_num(0.0).clamp(0, 1))}
    if drawn.dim() and drawn.numel() and bool((concentration > 0.5).all()):
        claims["sum of the shares"] = Claim(drawn.sum(-1), torch.ones_like(drawn[..., 0]))
        claims["mean of the first share"] = _bounded_mean((drawn - concentration / concentration.sum(-1, True))[..., 0])
    return claims


@provides("claims", "binomial")
def _binomial(call: Call, outputs: Outputs) -> Claims:
    drawn, count = _drawn(call, outputs), call["count"].ceil().clamp_min(0)
    shares = (drawn - count * call["prob"].clamp(0, 1)) / count.clamp_min(1)
    return {
        "values in range": Claim(drawn, drawn.round().clamp_min(0).minimum(count)),
        "share of successes": _bounded_mean(shares.where(count == call["count"], 0)),
    }


@provides("claims", "exponential")
def _exponential(call: Call, outputs: Outputs) -> Claims:
    drawn, rate = _drawn(call, outputs), call["lambd"]
    claims = _follows(drawn, lambda x: -torch.expm1(-rate * x), 0, math.inf)
    return claims if 1e-3 < rate < 1e3 else {"values in range": claims["values in range"]}


@provides("claims", "bernoulli")
def _bernoulli(call: Call, outputs: Outputs) -> Claims:
    drawn = _drawn(call, outputs).double()
    return {
        "values in range": Claim(drawn, (drawn > 0.5).double()),
        "share of ones": _bounded_mean(drawn - call.get("p", call.first)),
    }


@provides("claims", "randint randint_like random")
def _integers(call: Call, outputs: Outputs) -> Claims:
    drawn = _drawn(call, outputs).double()
    low, high = call.get("low", call.get("from", 0)), call.get("high", call.get("to"))
    claims = {
        "values in range": Claim(drawn, drawn.round().clamp(float(low), math.inf if high is None else float(high) - 1))
    }
    if high is not None and low + 1 < high and max(abs(low), abs(high)) <= 2**24:
        claims["centre of the distribution"] = _bounded_mean((drawn - low) / (high - 1 - low) - 0.5)
    return claims


@provides("claims", "randperm")
def _permutation(call: Call, outputs: Outputs) -> Claims:
    drawn = _drawn(call, outputs)
    return {"sorted values": Claim(drawn.sort().values, torch.arange(call["n"], device=drawn.device).to(drawn.dtype))}


@provides("claims", "multinomial")
def _multinomial(call: Call, outputs: Outputs) -> Claims:
    drawn, weights = _drawn(call, outputs), call.first
    claims = {"indices in range": in_range(drawn, weights.shape[-1])}
    possible = weights.gather(-1, claims["indices in range"].expected) > 0
    if not call["replacement"]:
        claims["repeated indices"] = distinct(drawn, -1)
        possible |= (weights > 0).sum(-1, keepdim=True) < drawn.shape[-1]  # it must then take impossible ones
    return claims | {"drawn with a weight above zero": Claim(possible, torch.ones_like(possible))}


@provides("rerun", "multinomial")
def _repeatable_choices(call: Call) -> list[str]:
    """With replacement, a GPU searches a running total whose last bits differ from call to call."""
    return [] if call["replacement"] and not call.first.is_cpu else call.result_names()


@provides("claims", "native_dropout")
def _dropout(call: Call, outputs: Outputs) -> Claims:
    result, mask = call.result_names()
    keep = 1 - call["p"] if call.get("train", True) else 1.0
    expected = call.first * outputs[mask] * (1 / keep if keep else 0.0)
    return {result: Claim(outputs[result], expected), "share kept": _bounded_mean(outputs[mask].double() - keep)}


def _quantile(drawn: torch.Tensor, median: float, low: float) -> Claims:
    """For heavy tails, which may overflow the dtype. The claim is of a value, so that it is allowed its rounding."""
    claims = {"values in range": Claim(drawn, drawn.masked_fill(drawn.isnan(), low).clamp(min=low))}
    count = drawn.numel()
    rank = math.floor(count * (0.5 - _sampling_error(count)))
    if rank > 0:
        least, most = (drawn.flatten().kthvalue(k).values for k in (rank, count + 1 - rank))
        expected = drawn.new_tensor(median)
        claims["closest plausible median"] = Claim(expected.clamp(least, most), expected)
    return claims


@provides("claims", "cauchy")
def _cauchy(call: Call, outputs: Outputs) -> Claims:
    return _quantile(_drawn(call, outputs), call["median"], -math.inf)


@provides("claims", "log_normal")
def _log_normal(call: Call, outputs: Outputs) -> Claims:
    drawn = _drawn(call, outputs)
    return _quantile(drawn, float(drawn.new_tensor(call["mean"]).exp()), 0)  # math.exp raises on overflow


@provides("claims", "geometric")
def _geometric(call: Call, outputs: Outputs) -> Claims:
    drawn = _drawn(call, outputs).double()
    return {
        "values in range": Claim(drawn, drawn.round().clamp(min=0)),
        "share of ones": _bounded_mean((drawn == 1).double() - call["p"]),
    }


@provides("claims", "poisson")
def _poisson(call: Call, outputs: Outputs) -> Claims:
    drawn, rate = _drawn(call, outputs), call.first
    reach = 12 * rate.sqrt() + 40
    return {
        "values in range": Claim(drawn, drawn.round().clamp((rate - reach).clamp(min=0), rate + reach)),
        "share of zeros": _bounded_mean((drawn == 0).double() - (-rate).exp()),
    }


@provides("claims", "rrelu_with_noise rrelu_with_noise_functional")
def _random_slope(call: Call, outputs: Outputs) -> Claims:
    x, name = call.first, call.result_names()[0]
    low, high = (call["lower"], call["upper"]) if call["training"] else [(call["lower"] + call["upper"]) / 2] * 2
    ends = (x * low, x * high)
    return {
        "values in range": Claim(
            outputs[name], x.where(x > 0, outputs[name].clamp(torch.minimum(*ends), torch.maximum(*ends)))
        )
    }
