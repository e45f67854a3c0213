"""Fused attention, in every back end, from its definition."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from dispatchdbg.model import traits
from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops import slices
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.registry import Axis, Claim, Claims, NoReference, Split, declare, provides
from dispatchdbg.ops.rules.ranges import told

_UNSUPPORTED = ("seqlen_k", "seqused_k", "alibi_slopes", "block_table", "q_descale", "cu_seqlens_q")
_MASKS = ("attn_mask", "attn_bias", "bias")
_MOST_SCORES = 1 << 22  # held at once on the CPU, and eight times as many elsewhere
_EXPONENT_ERROR = 4 * 2.0**-24  # of a weight, for each unit of its logsumexp: two roundings, and two to change base
_MASKED = -6e4  # a row with no score above this is masked out, and back ends differ on what it gives


def _heads_last(call: Call) -> bool:
    """The inner entry points take (batch, length, heads, features)."""
    return not call.op.base.startswith("_scaled_dot_product")


@dataclass
class _Problem:
    """In the layout (batch, heads, length, features), with a key and a value for each query head."""

    call: Call
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    keep: float

    @classmethod
    def of(cls, call: Call) -> "_Problem":
        packed = call.get("cum_seq_q")
        if (
            call["query"].dim() != 4
            or (packed is not None and packed.numel())
            or any(call.get(name) is not None for name in _UNSUPPORTED)
        ):
            raise NoReference(Reason.ATTENTION_VARIANT)
        query, key, value = (cls.turned(call, call[name]) for name in ("query", "key", "value"))
        if key.shape[1] != query.shape[1] or value.shape[1] != query.shape[1]:
            key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
        return cls(call, query, key, value, call.get("scale", query.shape[-1] ** -0.5), 1 - call.get("dropout_p", 0.0))

    @staticmethod
    def turned(call: Call, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.transpose(1, 2) if _heads_last(call) else tensor

    def _within_whole(self, name: str) -> tuple[int, int]:
        """Where the queries or the keys begin among those of the whole call, and how many those are."""
        own, part = getattr(self, name).shape[2], self.call.part
        whole = part.shapes[name][1 if _heads_last(self.call) else 2] if part else own
        return part.start if part and whole > own else 0, whole

    def has_all(self, name: str) -> bool:
        return bool(self._within_whole(name)[1] == getattr(self, name).shape[2])

    def blocks(self) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor]]:
        """For some queries at a time: their rows, probabilities, log-sum-exp, and which of them are masked out."""
        length, width = self.query.shape[2], self.key.shape[2]
        step = max(_MOST_SCORES * (1 if self.query.is_cpu else 8) // max(self.query.shape[:2].numel() * width, 1), 16)
        mask = next((mask for name in _MASKS if (mask := self.call.get(name)) is not None), None)
        for start in range(0, max(length, 1), step):
            rows = slice(start, min(start + step, length))
            scores = (self.query[:, :, rows] * self.scale) @ self.key.mT
            if mask is not None:
                part = mask.expand(*mask.shape[:-2], length, width)[..., rows, :]
                scores = scores.masked_fill(~part, -math.inf) if part.dtype == torch.bool else scores + part
            if (hidden := self._out_of_window(rows)) is not None:
                scores.masked_fill_(hidden, -math.inf)
            if self.has_all("key"):
                total = scores.logsumexp(-1, keepdim=True)
            else:  # a backward, which is given the total over all the keys
                total = self.call["logsumexp"].flatten(2)[..., rows, None]
            dead = total < _MASKED
            yield rows, scores.sub_(total.masked_fill(dead, math.inf)).exp_(), total.masked_fill(dead, 0), dead

    def _out_of_window(self, rows: slice) -> torch.Tensor | None:
        call, kind = self.call, self.call.get("custom_mask_type", 0)
        left = call.get("window_size_left", call.get("window_size", 0) - 1)
        right = 0 if call.get("is_causal") or kind else call.get("window_size_right", -1)
        if left < 0 and right < 0:
            return None
        (first_query, length), (first_key, width) = map(self._within_whole, ("query", "key"))
        # FlashAttention on CUDA aligns its diagonal with the last key, and the others with the first.
        shift = width - length if kind == 2 or ("flash" in call.op.base and "cpu" not in call.op.base) else 0
        positions = partial(torch.arange, device=self.query.device)
        keys = positions(first_key, first_key + self.key.shape[2])
        own = positions(first_query + shift + rows.start, first_query + shift + rows.stop)[:, None]
        hidden: torch.Tensor = keys > own + right if right >= 0 else keys < own - left
        return hidden | (keys < own - left) if min(left, right) >= 0 else hidden


def _joined(blocks: Sequence[torch.Tensor]) -> torch.Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(list(blocks), 2)


def _free(where: torch.Tensor) -> torch.Tensor:
    return torch.where(where, math.inf, 0.0)


def _within(actual: torch.Tensor, bound: torch.Tensor, slack: torch.Tensor) -> Claim:
    return Claim(actual, actual.nan_to_num(0.0).clamp(-bound, bound), bound, slack)


@provides("claims", traits.ATTENTION)
def _forward(call: Call, outputs: Outputs) -> Claims:
    problem, parts = _Problem.of(call), []
    for _, weights, total, dead in problem.blocks():
        if problem.keep < 1:  # the mask is unknown, so there is only a bound
            result = size = weights @ problem.value.abs() / problem.keep
        else:  # kernels round the weights before this product, so the size of its terms sets the error
            result, size = weights @ problem.value, (weights.square() @ problem.value.square()).sqrt()
        parts.append((result, size, total, dead))
    result, size, total, dead = (_joined(pieces) for pieces in zip(*parts, strict=True))
    result, size, free = (problem.turned(call, tensor) for tensor in (result, size, _free(dead)))
    claims = (
        {"0": Claim(outputs["0"], result, size, free)}
        if problem.keep == 1
        else {"bounded output": _within(outputs["0"], size, free)}
    )
    # Each back end pads or shapes it in its own way, and leaves it empty if no gradient is wanted.
    logs = outputs.get("1")
    if (
        logs is not None
        and logs.dim() >= 3
        and logs.numel() >= total.numel() > 0
        and call.get("compute_log_sumexp", True)
    ):
        logs = logs.transpose(1, 2) if logs.shape[:2] != total.shape[:2] else logs
        claims["logsumexp"] = Claim(logs.flatten(2)[..., : total.shape[2]], total[..., 0], 1.0, _free(dead[..., 0]))
    return claims


@provides("claims", traits.ATTENTION_BACKWARD, unrepeatable=True)
def _backward(call: Call, outputs: Outputs) -> Claims:
    problem = _Problem.of(call)
    query, key, value, dropout = problem.query, problem.key, problem.value, problem.keep < 1
    upstream, result = problem.turned(call, call.first), problem.turned(call, call["out"])
    # With dropout the mask is unknown, so what adds up here are bounds. Without, they are the squares of the terms.
    expected, sizes = ([torch.zeros_like(tensor) for tensor in (query, key, value)] for _ in range(2))
    scaled_key, dead_rows, by_score, totals = key * problem.scale, [], [], []
    for rows, weights, total, dead in problem.blocks():
        # The scores are the large tensors, so factors go on the others.
        gradient, asking = upstream[:, :, rows], query[:, :, rows] * problem.scale
        terms, kept = gradient * result[:, :, rows], gradient / problem.keep
        centre, by_weight = terms.sum(-1, keepdim=True), kept @ value.mT
        if not dropout:
            scores = (by_weight - centre).mul_(weights)
            _add_gradients(expected, rows, scores, weights, asking, scaled_key, gradient)
        spread = by_weight.abs_().add_(centre.abs() + terms.square().sum(-1, keepdim=True).sqrt()).mul_(weights)
        if dropout:
            _add_gradients(sizes, rows, spread, weights, asking.abs(), scaled_key.abs(), kept.abs())
        else:
            _add_gradients(sizes, rows, *map(torch.square, (spread, weights, asking, scaled_key, gradient)))
            by_score += [(scores, spread, dead)] if "3" in outputs else []
        dead_rows.append(dead & (gradient != 0).any(-1, keepdim=True))
        totals.append(total.abs().nan_to_num(0.0, 0.0))
    dead = _joined(dead_rows)
    # A kernel rebuilds each weight as exp(score - logsumexp). Both are rounded to float32, and nothing renormalizes.
    # A score is also no more precise than the products in it, which are larger where they cancel.
    largest_key = torch.nn.functional.pad(key.square(), (0, 0, 0, 1)).amax(2, keepdim=True)
    products = ((query.square() @ largest_key.mT).sqrt() * abs(problem.scale)).nan_to_num(0.0, 0.0)
    by_row = torch.maximum(_joined(totals), products) * _EXPONENT_ERROR
    by_head = torch.nn.functional.pad(by_row, (0, 0, 0, 1)).amax(2, keepdim=True)
    rows_free = [(dead, by_row), *[(dead.any(2, keepdim=True), by_head)] * 2]
    claims, actual = {}, {}
    for name, sums, size, (free, rebuilt) in zip("012", expected, sizes, rows_free, strict=True):
        if name in outputs:
            actual[name] = problem.turned(call, outputs[name])
            reach = size if dropout else torch.maximum(size.sqrt(), sums.abs())  # rows that are alike err alike
            slack = _free(free) + (rebuilt * reach).nan_to_num(0.0)
            sums, size, slack = (_per_key_head(tensor, actual[name].shape[1]) for tensor in (sums, size, slack))
            sums, size, slack = (
                problem.turned(call, tensor) for tensor in (sums, size if dropout else size.sqrt(), slack)
            )
            claims[f"bounded output {name}" if dropout else name] = (
                _within(outputs[name], size, slack) if dropout else Claim(outputs[name], sums, size, slack)
            )
    if dropout:
        provable = len(actual) == 3 and not dead.any()
        return claims | (_identities(call, actual, upstream, result, by_head) if provable else {})
    if by_score and outputs["3"].shape == (*query.shape[:3], key.shape[2]):
        scores, spread, dead = (_joined(pieces) for pieces in zip(*by_score, strict=True))
        claims["3"] = Claim(outputs["3"], scores, spread, _free(dead) + (by_row * spread).nan_to_num(0.0))
    return claims


def _add_gradients(into: list[torch.Tensor], rows: slice, *factors: torch.Tensor) -> None:
    """What some rows add to the gradients of the query, the key and the value."""
    by_score, weights, query, key, upstream = factors
    into[0][:, :, rows] = by_score @ key
    into[1] += by_score.mT @ query
    into[2] += weights.mT @ upstream


def _per_key_head(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    return tensor if tensor.shape[1] == heads else torch.unflatten(tensor, 1, (heads, -1)).sum(2)


def _identities(
    call: Call, gradients: Outputs, upstream: torch.Tensor, result: torch.Tensor, rebuilt: torch.Tensor
) -> Claims:
    """These hold whatever the dropout mask was: dV^T V = dO^T O, and dK^T K = Q^T dQ."""
    query, key, value = (_Problem.turned(call, call[name]) for name in ("query", "key", "value"))

    def equal(left: tuple[torch.Tensor, torch.Tensor], right: tuple[torch.Tensor, torch.Tensor]) -> Claim:
        sums = [_per_key_head(one.mT @ other, key.shape[1]) for one, other in (left, right)]
        squares = [_per_key_head(one.square().mT @ other.square(), key.shape[1]) for one, other in (left, right)]
        size = 4 * (squares[0] + squares[1]).sqrt()
        return Claim(sums[0], sums[1], size, (size * _per_key_head(rebuilt, key.shape[1])).nan_to_num(0.0))

    return {
        "dV^T V": equal((gradients["2"], value), (upstream, result)),
        "dK^T K": equal((gradients["1"], key), (query, gradients["0"])),
    }


def _splits(call: Call) -> list[Split]:
    query, key = call["query"], call["key"]
    if query.dim() != 4:
        return []
    heads, length = (2, 1) if _heads_last(call) else (1, 2)
    names = [
        next(iter(call.op.parameters)),
        "query",
        "key",
        "value",
        "out",
        "0",
        *(["1", "2"] if "out" in call.op.parameters else []),
    ]
    always_first = [
        name for name in ("logsumexp", "1", "3") if name not in names and (name != "3" or "out" in call.op.parameters)
    ]
    masks = [name for name in _MASKS if call.get(name) is not None]
    cost = max(key.shape[length] / max(query.shape[-1], 1), 2)

    def axis(dim: int, usual: int) -> Axis:
        dims = dict.fromkeys(names, dim) | dict.fromkeys(always_first, usual)
        dims |= {name: usual - 4 for name in masks if call[name].dim() >= 4 - usual}
        return Axis(query.shape[dim], dims, cost=cost, costly="query")

    def along(read: list[str], written: list[str], of_scores: int, cost: float) -> Axis:
        """Along the queries or the keys, which are the last two dimensions of the scores."""
        size = call[read[0]].shape[length]
        spanning = [name for name in masks if call[name].dim() >= -of_scores and call[name].shape[of_scores] == size]
        inputs = dict.fromkeys(read, length) | dict.fromkeys(spanning, of_scores)

        def cut(piece: Call, run: range) -> Call:
            narrowed = {name: piece[name].detach().narrow(dim, run.start, len(run)) for name, dim in inputs.items()}
            return told(piece.with_arguments(**narrowed), start=run.start)

        outputs = dict.fromkeys(written, length) | ({"3": of_scores} if is_backward else {"1": 2})
        return Axis(size, inputs | outputs, cost=cost, costly=read[0], cut=cut, padded=None if is_backward else "1")

    # Grouped queries share keys, so their heads are not independent.
    is_grouped, is_backward = query.shape[heads] != key.shape[heads], "out" in call.op.parameters
    independent = [axis(0, 0), *[axis(heads, 1)] * (not is_grouped)]
    if not is_backward:
        return [Split([*independent, along(["query"], ["0"], -2, cost)])]
    scores = query.shape[length] * key.shape[length] * (query.shape[heads] if is_grouped else 1)
    if scores <= slices.largest_slice():
        return [Split(independent)]
    by_query = along(["query", names[0], "out"], ["0"], -2, cost)
    by_key = along(["key", "value"], ["1", "2"], -1, query.numel() * cost / key.numel())
    return [Split([*independent, by_query], frozenset("03")), Split([*independent, by_key], frozenset("12"))]


def _caveat(call: Call) -> str | None:
    if call.get("dropout_p"):
        return "drops weights by a mask that it keeps to itself, so it was checked by bounds and identities only"
    return None


declare(
    f"{traits.ATTENTION} {traits.ATTENTION_BACKWARD}",
    splits=_splits,
    caveat=_caveat,
    compared=("logsumexp",),
    lean=True,
)
