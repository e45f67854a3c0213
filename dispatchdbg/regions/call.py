"""One call of a region, forward or backward, and running it through any implementation of its graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.graph import OF_BASE, OF_INPUT, Graph, input_name, position_in, result_name
from dispatchdbg.ops.call import Outputs
from dispatchdbg.ops.generators import drawing_from
from dispatchdbg.regions import settings
from dispatchdbg.regions.interpreter import Program


class _Computed(torch.autograd.Function):
    """The same memory as a tensor that is no leaf, and so may be changed in place."""

    @staticmethod
    def forward(_: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(_: Any, gradient: Any) -> Any:
        return gradient


def with_autograd(tensor: torch.Tensor, requires_grad: bool, is_leaf: bool) -> torch.Tensor:
    with torch.enable_grad():
        tensor.requires_grad_(requires_grad)
        return tensor if is_leaf else _Computed.apply(tensor)  # type: ignore[no-untyped-call]


def copies(
    values: Sequence[Any], dtype_for: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
    made: dict[Any, torch.Tensor] | None = None,
) -> list[Any]:  # fmt: skip
    """With the same strides. Tensors that share a storage share its copy, also with earlier calls that had `made`."""
    flat = {} if made is None else made

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if (key := (tensor.untyped_storage(), tensor.dtype)) not in flat:
            whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(key[0])
            flat[key] = whole.to(dtype_for(tensor.dtype), copy=True)
        return flat[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data

    return [copy(value) if torch.is_tensor(value) else value for value in values]


@dataclass(frozen=True)
class RegionCall:
    """`inputs` are as they were before the forward, and nothing changes them. With `tangents`, it is the backward."""

    program: Program
    device: torch.device
    inputs: list[Any]
    generator: torch.Tensor | None = None
    tangents: dict[str, torch.Tensor] | None = None

    @property
    def graph(self) -> Graph:
        return self.program.graph

    def run(
        self,
        function: Callable[[list[Any]], Sequence[Any]],
        dtype_for: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
        changed: Mapping[str, Any] | None = None,
    ) -> Outputs:
        """Of a forward, its results and all its inputs as it left them. Of a backward, the gradients."""
        leaves, given = self._prepared(dtype_for)
        # The backward runs under autocast too, since that is how AOT autograd traces it.
        with (
            settings.applied({**self.graph.settings, **(changed or {})}),
            torch.cuda.device(self.device if self.device.type == "cuda" else -1),
            drawing_from(self.device, self.generator),
            torch.autograd.set_multithreading_enabled(False),
        ):
            results = function(list(given))
            if self.tangents is not None:
                return self._gradients(leaves, given, results, dtype_for)
        outputs = {input_name(at): value.detach() for at, value in enumerate(given) if torch.is_tensor(value)}
        for at, value in enumerate(results):
            if value is not None:
                outputs[result_name(at)] = value.detach() if torch.is_tensor(value) else torch.tensor(value)
        return outputs

    def _prepared(self, dtype_for: Callable[[torch.dtype], torch.dtype]) -> tuple[dict[int, torch.Tensor], list[Any]]:
        leaves, given = {}, copies(self.inputs, dtype_for)
        for at, item in enumerate(self.graph.inputs):
            if item.requires_grad:
                leaves[at] = given[at].requires_grad_()
                given[at] = with_autograd(given[at], True, item.is_leaf)
        return leaves, given

    def _gradients(
        self, leaves: dict[int, torch.Tensor], given: list[Any], results: Sequence[Any],
        dtype_for: Callable[[torch.dtype], torch.dtype],
    ) -> Outputs:  # fmt: skip
        pairs = []
        for name, tangent in (self.tangents or {}).items():
            target = (given if name.startswith(OF_INPUT) else results)[position_in(name)]
            target = torch_compat.base_of(target) if name.startswith(OF_BASE) else target
            if target.requires_grad:
                pairs.append((target, tangent.to(dtype_for(tangent.dtype), copy=True).reshape(target.shape)))
        if not (pairs and leaves):
            return {}
        targets, tangents = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(targets, list(leaves.values()), tangents, materialize_grads=True)
        return {result_name(at): gradient.detach() for at, gradient in zip(leaves, gradients, strict=True)}
