"""Computing what an op should give: in float64, from contiguous inputs, on the CPU or on the op's own accelerator."""

import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from dispatchdbg.model import machine, traits
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Access, extent
from dispatchdbg.ops import sparse
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.precision import is_inexact, widened
from dispatchdbg.ops.registry import Claim, Claims, NoReference, claims_of, rule_for
from dispatchdbg.torch_compat import decomposition_table

MOST_WHOLE = 1 << 27  # elements of a tensor that is held whole in float64 without asking for the free memory
LARGE_TABLE = 1 << 20  # elements. An op that touches few rows of such a table is checked on those alone
MOST_SHARE = 1 / 8  # of a table's rows or positions, that still counts as few
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)


def fits_on_host(size: int) -> bool:
    """Whether so many bytes leave room for a few copies of them, and for the program."""
    return 4 * size <= machine.share_of_free_memory()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values on the CPU. Moving its raw bytes needs no kernel and no memory on the device."""
    if sparse.is_sparse(tensor):
        pieces = [to_host(piece) for piece in sparse.parts(tensor.detach()).values()]
        return sparse.assemble(tensor.layout, list(tensor.shape), pieces, sparse.is_coalesced(tensor))
    if not tensor.is_cpu:
        start, stop = extent(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), 1)
        if stop - start > 4 * tensor.numel() or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
            return tensor.detach().to(CPU).resolve_conj().resolve_neg()
        return tensor.detach().as_strided((stop - start,), (1,)).to(CPU).as_strided(tensor.shape, tensor.stride())
    return tensor.detach().resolve_conj().resolve_neg()


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor's values on a device. Many ops want a number on the CPU to stay there."""
    if device == CPU:
        return to_host(tensor)
    values = tensor.detach().resolve_conj().resolve_neg()
    return values.to(device) if values.device != device and values.dim() else values


def snapshot(call: Call, device: torch.device = CPU) -> Call:
    """The call on contiguous tensors. On the CPU they are copies, which the op itself cannot change."""
    rule = rule_for(call.op)

    def copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if sparse.is_sparse(tensor):
            return to_host(tensor).clone()
        if rule.own_layout:
            storage = tensor.untyped_storage()
            whole = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(
                storage.clone() if tensor.is_cpu else storage.cpu()
            )
            return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if call.access(name) in (Access.NONE, Access.WRITE):
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
        there = moved(tensor, device)
        return there.clone(memory_format=torch.contiguous_format) if tensor.is_cpu else there.contiguous()

    own = replace(call, autocast=None).map(copy)
    own = own.map(lambda *_: device, torch.device).map(lambda *_: None, torch.Generator)
    if own.part and isinstance(own.part.scale, torch.Tensor):
        own = replace(own, part=replace(own.part, scale=moved(own.part.scale, device)))
    own = own.with_arguments(pin_memory=False) if own.get("pin_memory") else own
    return rule.prepare(own) if rule.prepare else own


def widen(call: Call, outputs: Outputs) -> Call:
    narrow = rule_for(call.op).narrow
    wide = call.map(lambda name, tensor: tensor if name in narrow else tensor.to(widened(tensor.dtype)))
    wide = wide.map(lambda _, dtype: widened(dtype), torch.dtype)
    first = next(iter(outputs.values()), None)
    is_factory = "dtype" in call.op.parameters and "layout" in call.op.parameters and call["dtype"] is None
    if is_factory and first is not None and is_inexact(first.dtype):
        return wide.with_arguments(dtype=widened(first.dtype))
    return wide.with_arguments(half_to_float=False) if call.get("half_to_float") else wide


def decomposed(call: Call) -> Call | None:
    """The same call, made through torch's Python decomposition of the op and not through its kernel."""
    function = decomposition_table.get(call.op.func)
    if function is None or call.op.random or any(sparse.is_sparse(tensor) for _, tensor in call.tensors()):
        return None
    return replace(call, through=function)


def _attempt(compute: Callable[[], Any]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return compute()
    except NotImplementedError:
        raise NoReference(Reason.NO_REFERENCE) from None
    except _REFUSALS as error:
        raise NoReference(Reason.REFUSED) from error


def expected_outputs(call: Call) -> Outputs:
    """Raises NoReference where nothing on the CPU can compute the call."""
    if call.part and call.part.claims:  # its arguments no longer fit each other, and a kernel may read out of bounds
        raise NoReference(Reason.NO_REFERENCE)
    reference = rule_for(call.op).reference
    try:
        outputs: Outputs = _attempt(lambda: reference(call) if reference else call.run_on_copies())
    except NoReference:
        other = None if reference or call.through else decomposed(call)
        if other is None:
            raise
        outputs = _attempt(other.run_on_copies)
    return outputs


def named(call: Call, *results: torch.Tensor | None) -> Outputs:
    """For a rule's reference: results in the op's order, with None for those that it has nothing to say about."""
    return {name: result for name, result in zip(call.result_names(), results, strict=False) if result is not None}


def gradients(
    function: Callable[..., Any], inputs: list[torch.Tensor], upstream: list[torch.Tensor | None]
) -> list[torch.Tensor]:
    """By autograd, on a thread of its own: the program's modes, hooks and grad state are all per thread."""

    def differentiate() -> list[torch.Tensor]:
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        pairs = [
            (result, weight) for result, weight in zip(function(*leaves), upstream, strict=False) if weight is not None
        ]
        total = torch.stack([(result * weight.clone().reshape(result.shape)).sum() for result, weight in pairs]).sum()
        return list(torch.autograd.grad(total, leaves, materialize_grads=True))

    with ThreadPoolExecutor(1, "dispatchdbg") as pool:
        return pool.submit(differentiate).result()


def uses_finfo(call: Call) -> bool:
    """Whether an op's Python body asks for the limits of a dtype. If so, it means something else in float64."""
    names: set[str] = set()

    def on_call(frame: FrameType, *_: object) -> None:
        names.update(frame.f_code.co_names)

    # A profiler belongs to a thread, and the program's own must stay in place.
    with ThreadPoolExecutor(1, "dispatchdbg", sys.setprofile, (on_call,)) as pool:
        pool.submit(call.run_on_copies).exception()
    return "finfo" in names


def stand_in(call: Call, dtypes: dict[str, torch.dtype]) -> Outputs:
    """The reference's results in the op's own dtypes, for an op that cannot run here. Empty if there are none."""
    try:
        expected = expected_outputs(widen(snapshot(call), {}))
    except NoReference:
        return {}
    return {name: expected[name].to(dtype) for name, dtype in dtypes.items() if name in expected}


def scratch_names(call: Call) -> set[str]:
    names, rule = dict(enumerate(call.result_names())), rule_for(call.op)
    entries = (*traits.scratch(call.op.name), *(rule.unwritten(call) if rule.unwritten else ()))
    return {entry if isinstance(entry, str) else names.get(entry, "") for entry in entries}


def stores_little(tensor: torch.Tensor) -> bool:
    """Whether it is sparse, and would cost far more as a dense tensor."""
    if not sparse.is_sparse(tensor):
        return False
    return tensor.numel() > min(max(LARGE_TABLE, sparse.values_of(tensor).numel() / MOST_SHARE), MOST_WHOLE)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    if sparse.is_sparse(tensor) and tensor.numel() > MOST_WHOLE:
        raise NoReference(Reason.TOO_LARGE)
    return tensor.to_dense() if sparse.is_sparse(tensor) else tensor


def equality(call: Call, actual: torch.Tensor, expected: torch.Tensor) -> Claim:
    if sparse.is_sparse(actual) and sparse.is_sparse(expected) and actual.shape == expected.shape:
        # The sum of two duplicates is no value of their dtype, so it cannot be held to an exact copy.
        if rule_for(call.op).exact and sparse.have_the_same_duplicates(actual, expected):
            return Claim(sparse.values_of(actual), sparse.values_of(expected))
        if stores_little(actual):
            return Claim(*sparse.aligned_values(actual, expected))
    return Claim(dense(actual), dense(expected))


def direct_claims(call: Call, outputs: Outputs) -> Claims:
    """Each output equals the reference's. An output that the reference leaves out is not claimed."""
    expected, scratch = expected_outputs(call), scratch_names(call)
    return {
        name: equality(call, outputs[name], expected[name])
        for name in outputs
        if name in expected and name not in scratch
    }


def claims_for(call: Call, outputs: Outputs) -> Claims:
    claims = claims_of(call)
    if claims is None and call.draws and rule_for(call.op).reference is None:
        raise NoReference(Reason.RANDOM)
    found: Claims = _attempt(lambda: (claims or direct_claims)(call, outputs))
    return found
