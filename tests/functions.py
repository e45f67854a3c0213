"""Custom autograd functions as libraries write them. Each takes `bug`, the name of a fault to plant, or None."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable


class Gelu(torch.autograd.Function):
    BUGS = ("no product rule", "sign", "density unscaled", "gradient unused")

    @staticmethod
    def forward(ctx, x, bug):
        ctx.bug = bug
        ctx.save_for_backward(x)
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        density = torch.exp(-x * x / 2) / (1 if ctx.bug == "density unscaled" else math.sqrt(2 * math.pi))
        slope = 0.5 * (1 + torch.erf(x / math.sqrt(2))) + (0 if ctx.bug == "no product rule" else x * density)
        return {"sign": -grad * slope, "gradient unused": slope}.get(ctx.bug, grad * slope), None


class LayerNorm(torch.autograd.Function):
    BUGS = ("no mean term", "no variance term", "weight unused", "weight averaged", "bias from weighted", "n - 1")

    @staticmethod
    def forward(ctx, x, weight, bias, bug):
        centred = x - x.mean(-1, keepdim=True)
        rstd = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        ctx.bug = bug
        ctx.save_for_backward(normed := centred * rstd, weight, rstd)
        return normed * weight + bias

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        normed, weight, rstd = ctx.saved_tensors
        scaled = grad if ctx.bug == "weight unused" else grad * weight
        mean = 0 if ctx.bug == "no mean term" else scaled.mean(-1, keepdim=True)
        along = 0 if ctx.bug == "no variance term" else (scaled * normed).mean(-1, keepdim=True)
        size = normed.shape[-1]
        by_x = (scaled - mean - normed * along) * rstd * (math.sqrt(size / (size - 1)) if ctx.bug == "n - 1" else 1)
        by_weight = (grad * normed).mean(0) if ctx.bug == "weight averaged" else (grad * normed).sum(0)
        return by_x, by_weight, (scaled if ctx.bug == "bias from weighted" else grad).sum(0), None


class Linear(torch.autograd.Function):
    BUGS = ("not transposed", "weight transposed", "last row dropped", "bias averaged")

    @staticmethod
    def forward(x, weight, bias, bug):
        return torch.addmm(bias, x, weight.t(), out=x.new_empty(len(x), len(weight)))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.bug = inputs[3]

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rows = slice(-1) if ctx.bug == "last row dropped" else slice(None)
        by_x, by_weight = grad @ (weight.t() if ctx.bug == "not transposed" else weight), grad[rows].t() @ x[rows]
        by_bias = grad.mean(0) if ctx.bug == "bias averaged" else grad.sum(0)
        return by_x, by_weight.t() if ctx.bug == "weight transposed" else by_weight, by_bias, None


class ChunkedCrossEntropy(torch.autograd.Function):
    """It works out its gradients in the forward, a few rows at a time."""

    BUGS = ("gradient unused", "chunk mean", "weight overwritten", "ignored rows count", "weight unscaled")

    @staticmethod
    def forward(ctx, x, weight, bug):
        labels = torch.arange(len(x), device=x.device) % len(weight)
        labels[1] = -100
        count, loss = (labels != -100).sum().item(), x.new_zeros((), dtype=torch.float32)
        by_x, by_weight = torch.empty_like(x), torch.zeros_like(weight)
        for start in range(0, len(x), 4):
            rows, wanted = x[start : start + 4], labels[start : start + 4]
            logits = (rows @ weight.t()).float()
            loss += F.cross_entropy(logits, wanted, reduction="sum") / count
            slope = logits.softmax(1) - F.one_hot(wanted.clamp(min=0), len(weight))
            slope = slope if bug == "ignored rows count" else slope * (wanted != -100)[:, None]
            slope = (slope / (len(rows) if bug == "chunk mean" else count)).to(x.dtype)
            by_x[start : start + 4] = slope @ weight
            by_weight.addmm_(slope.t(), rows, beta=0 if bug == "weight overwritten" else 1)
        ctx.bug = bug
        ctx.save_for_backward(by_x, by_weight)
        return loss

    @staticmethod
    def backward(ctx, grad):
        by_x, by_weight = ctx.saved_tensors
        if ctx.bug == "gradient unused":
            return by_x, by_weight, None
        return by_x * grad, by_weight if ctx.bug == "weight unscaled" else by_weight * grad, None


class Attention(torch.autograd.Function):
    """It keeps the logsumexp and recomputes the weights."""

    BUGS = ("no scale", "no mask", "no delta", "swapped", "second output unused")

    @staticmethod
    def _scores(query, key, masked=True):
        scores = query @ key.t() / math.sqrt(query.shape[1])
        return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf) if masked else scores

    @staticmethod
    def forward(ctx, query, key, value, bug):
        scores = Attention._scores(query, key)
        total = scores.logsumexp(1, keepdim=True)
        ctx.bug = bug
        ctx.save_for_backward(query, key, value, out := (scores - total).exp() @ value, total)
        return out, total

    @staticmethod
    def backward(ctx, grad, by_total):
        query, key, value, out, total = ctx.saved_tensors
        weights = (Attention._scores(query, key, ctx.bug != "no mask") - total).exp()
        delta = 0 if ctx.bug == "no delta" else (grad * out).sum(1, keepdim=True)
        by_scores = weights * (grad @ value.t() - delta + (0 if ctx.bug == "second output unused" else by_total))
        by_scores = by_scores / (1 if ctx.bug == "no scale" else math.sqrt(query.shape[1]))
        pair = (by_scores @ key, by_scores.t() @ query)
        return *(pair[::-1] if ctx.bug == "swapped" else pair), weights.t() @ grad, None


class Rotary(torch.autograd.Function):
    BUGS = ("not inverted", "halves swapped")

    @staticmethod
    def _turn(x, sign):
        angles = torch.arange(len(x), device=x.device)[:, None] * torch.logspace(
            0, -2, x.shape[1] // 2, device=x.device
        )
        turned = torch.view_as_complex(x.float().reshape(len(x), -1, 2)) * torch.polar(
            torch.ones_like(angles), sign * angles
        )
        return torch.view_as_real(turned).flatten(1).to(x.dtype)

    @staticmethod
    def forward(ctx, x, bug):
        ctx.bug = bug
        return Rotary._turn(x, 1)

    @staticmethod
    def backward(ctx, grad):
        turned = Rotary._turn(grad.contiguous(), 1 if ctx.bug == "not inverted" else -1)
        return turned.roll(grad.shape[1] // 2, 1) if ctx.bug == "halves swapped" else turned, None


class Dropout(torch.autograd.Function):
    BUGS = ("no scale", "new mask", "mask inverted")

    @staticmethod
    def forward(ctx, x, bug):
        ctx.bug, ctx.mask = bug, torch.rand_like(x) > 0.25
        return x * ctx.mask / 0.75

    @staticmethod
    def backward(ctx, grad):
        mask = torch.rand_like(grad) > 0.25 if ctx.bug == "new mask" else ctx.mask ^ (ctx.bug == "mask inverted")
        return grad * mask / (1 if ctx.bug == "no scale" else 0.75), None


class LeakyReluInPlace(torch.autograd.Function):
    BUGS = ("no leak", "sides swapped")

    @staticmethod
    def forward(ctx, x, bug):
        ctx.mark_dirty(x)
        ctx.bug = bug
        ctx.save_for_backward(x.mul_(torch.where(x > 0, 1.0, 0.2)))
        return x

    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        above = out < 0 if ctx.bug == "sides swapped" else out >= 0
        return torch.where(above, grad, grad * (0 if ctx.bug == "no leak" else 0.2)), None


class Lookup(torch.autograd.Function):
    BUGS = ("repeats overwrite", "not inverted", "repeats averaged")

    @staticmethod
    def forward(ctx, table, bug):
        ctx.bug, ctx.rows = bug, (torch.arange(len(table), device=table.device) ** 2 + 1) % len(table)
        return table[ctx.rows]

    @staticmethod
    def backward(ctx, grad):
        if ctx.bug == "not inverted":
            return grad[ctx.rows], None
        total = torch.zeros_like(grad).index_put_((ctx.rows,), grad, accumulate=ctx.bug != "repeats overwrite")
        counts = ctx.rows.bincount(minlength=len(grad)).clamp(min=1)[:, None]
        return total / counts if ctx.bug == "repeats averaged" else total, None


class Scan(torch.autograd.Function):
    BUGS = ("runs forward", "decay off by one", "state off by one")

    @staticmethod
    def forward(ctx, decay, x, bug):
        states = torch.zeros(len(x) + 1, x.shape[1], dtype=x.dtype, device=x.device)
        for at in range(len(x)):
            states[at + 1] = decay[at] * states[at] + x[at]
        ctx.bug = bug
        ctx.save_for_backward(decay, states)
        return states[1:].clone()

    @staticmethod
    def backward(ctx, grad):
        decay, states = ctx.saved_tensors
        by_x, following = grad.clone(), int(ctx.bug != "decay off by one")
        for at in range(len(grad) - 1) if ctx.bug == "runs forward" else reversed(range(len(grad) - 1)):
            by_x[at] += decay[at + following] * by_x[at + 1]
        return by_x * (states[1:] if ctx.bug == "state off by one" else states[:-1]), by_x, None


class SwiGlu(torch.autograd.Function):
    """Its two inputs are halves of one tensor."""

    BUGS = ("swapped", "sigmoid for its slope", "read as contiguous")

    @staticmethod
    def forward(ctx, gate, up, bug):
        ctx.bug = bug
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        grad = grad.as_strided(grad.shape, (grad.shape[1], 1)) if ctx.bug == "read as contiguous" else grad
        slope = gate.sigmoid() * (1 if ctx.bug == "sigmoid for its slope" else 1 + gate * (1 - gate.sigmoid()))
        pair = (grad * up * slope, grad * F.silu(gate))
        return *(pair[::-1] if ctx.bug == "swapped" else pair), None


class Solve(torch.autograd.Function):
    BUGS = ("sign", "not transposed")

    @staticmethod
    def forward(ctx, matrix, right, bug):
        matrix = matrix.float() + 8 * torch.eye(len(matrix), device=matrix.device)
        ctx.bug = bug
        ctx.save_for_backward(matrix, solution := torch.linalg.solve(matrix, right.float()))
        return solution

    @staticmethod
    def backward(ctx, grad):
        matrix, solution = ctx.saved_tensors
        by_right = torch.linalg.solve(matrix if ctx.bug == "not transposed" else matrix.t(), grad)
        return by_right @ solution.t() * (1 if ctx.bug == "sign" else -1), by_right, None


class Use(NamedTuple):
    function: type
    shapes: list

    def run(self, bug, dtype=torch.float32, device="cpu", seed=0):
        """One forward and backward. The incoming gradient is a strided slice, and not 1."""
        torch.manual_seed(seed)
        inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) * 1 for shape in self.shapes]
        inputs = inputs[0].chunk(2, 1) if self.function is SwiGlu else inputs
        outputs = self.function.apply(*inputs, bug)
        outputs = [torch.atleast_2d(one) for one in (outputs if isinstance(outputs, tuple) else (outputs,))]
        joined = torch.cat([*outputs, torch.ones_like(outputs[0])], 1)
        (joined * torch.randn_like(joined)).sum().backward()


_ROWS = (12, 16)
USES = [
    Use(Gelu, [_ROWS]),
    Use(LayerNorm, [_ROWS, (16,), (16,)]),
    Use(Linear, [_ROWS, (16, 16), (16,)]),
    Use(ChunkedCrossEntropy, [_ROWS, (5, 16)]),
    Use(Attention, [_ROWS] * 3),
    Use(Rotary, [_ROWS]),
    Use(Dropout, [_ROWS]),
    Use(LeakyReluInPlace, [_ROWS]),
    Use(Lookup, [_ROWS]),
    Use(Scan, [(6, 16)] * 2),
    Use(SwiGlu, [_ROWS]),
    Use(Solve, [(8, 8), (8, 4)]),
]
