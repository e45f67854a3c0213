"""Compiled functions whose long sums drift: their terms have one sign, or are all alike."""

import torch
import torch._inductor.config
from torch.nn import functional

import dispatchdbg

TERMS = 3900
# Each gets a weight of shape (3, 3), and a table of shape (TERMS, 3) whose values lie between 0 and 1.
LONG_SUMS = {
    "a bias's gradient": lambda weight, x: functional.linear(x, weight, weight[0]).mean(),
    "a padding token's gradient": lambda weight, x: functional.embedding((x[:, 0] < 0.1).long(), weight).mean(),
    "a mean of alike terms": lambda weight, x: (x * 1e-6 + 0.1).mean(0),
    "a log of a sum near 1": lambda weight, x: (x / 10 - 8.3).logsumexp(0),
    "global pooling": lambda weight, x: functional.adaptive_avg_pool2d(x.clamp_min(0.7).T.unflatten(1, (60, -1)), 1),
}


def verdict_on(name, path, device, factor=1.0):
    """With a `factor`, Inductor's sums are that many times too large."""
    aten = torch.ops.aten

    def scale_sums(graph):
        for node in list(graph.nodes):
            if node.target in (aten.sum.dim_IntList, aten.mean.dim):
                with graph.inserting_after(node):
                    scaled = graph.call_function(aten.mul.Tensor, (node, factor))
                node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)

    torch.compiler.reset()
    torch.manual_seed(0)
    weight = torch.randn(3, 3, device=device, requires_grad=True)
    with (
        torch._inductor.config.patch(post_grad_custom_post_pass=None if factor == 1 else scale_sums),
        dispatchdbg.trace(path, shadow=True) as recording,
    ):
        result = torch.compile(LONG_SUMS[name])(weight, torch.rand(TERMS, 3, device=device))
        if result.requires_grad:
            result.backward()
    return recording.report.verdict
