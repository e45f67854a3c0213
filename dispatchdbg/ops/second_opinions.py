"""Judging results on the CPU, where the float64 kernel is not the only witness, since it can be the faulty one.

The others are torch's decomposition of the op, and its CPU kernel in the op's own dtype.
"""

import torch

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Role
from dispatchdbg.ops import reference, repetition, stock
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.comparison import Comparison, Judgement
from dispatchdbg.ops.precision import widened
from dispatchdbg.ops.registry import Claims, NoReference, claims_of, is_classified, rule_for
from dispatchdbg.ops.results import Results
from dispatchdbg.ops.tolerance import SHORT_SUM

_GROSS = 0.01  # of the largest value. No rounding inside a float32 custom op explains so much
_NARROWED = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def judge(results: Results) -> tuple[Comparison, Judgement]:
    """Gives the comparison that decided, and its judgement."""
    own, (call, outputs) = results.own, results.for_the_reference()
    if _needs_another_path(results) and (found := _by_decomposition(results, call, outputs)):
        return found
    try:
        comparison = Comparison(results, call, outputs)
    except NoReference as refusal:
        if call is own or results.on_cpu or not (claims := _own_claims(results)):
            return Comparison(results, call, outputs, {}), Judgement(unchecked=refusal.reason)
        comparison = Comparison(results, own, results.outputs, claims)
    if not (mismatch := (judgement := comparison.judge()).mismatch):
        return comparison, judgement
    if "wrong" in mismatch.evidence and (excuse := _excuse(comparison)):
        return comparison, Judgement(divergence=1.0, note=excuse)
    if is_classified(own.op) or rule_for(own.op).reference or _is_corroborated(comparison):
        return comparison, judgement
    difference = "; ".join(" ".join(line.split()) for line in mismatch.details[-2:])
    note = f"differs from its float64 result ({difference or mismatch.headline})"
    return comparison, Judgement(unchecked=Reason.UNCLASSIFIED, note=note)


def _needs_another_path(results: Results) -> bool:
    """Whether the CPU's float64 kernel is the very one under test."""
    own, rule = results.own, rule_for(results.own.op)
    if not results.on_cpu or rule.reference or claims_of(own) or rule.own_dtype or stock.restores(own.op):
        return False
    dtypes = [*results.dtypes.values(), *(tensor.dtype for _, tensor in own.tensors())]
    return own.op.is_replaced or all(dtype == widened(dtype) for dtype in dtypes)


def _by_decomposition(results: Results, call: Call, outputs: Outputs) -> tuple[Comparison, Judgement] | None:
    """None to go on with the kernel. Decompositions are written for float32, so they are held to no more."""
    if (decomposed := reference.decomposed(call)) is None:
        return None
    try:
        comparison = Comparison(results._replace(precision=results.precision.at_most_float32()), decomposed, outputs)
    except NoReference:
        return None
    if not (judgement := comparison.judge()).mismatch:
        return None
    # A decomposition can be the faulty one. Blame needs a kernel that is not torch's, or float32 to side with it.
    in_float32 = results.own.map(lambda _, tensor: tensor.to(_NARROWED.get(tensor.dtype, tensor.dtype)))
    is_upheld = results.own.op.is_replaced or comparison.tolerance.admits_result_of(in_float32)
    return (comparison, judgement) if is_upheld else None


def _own_claims(results: Results) -> Claims:
    try:
        return reference.claims_for(results.own, results.outputs)
    except NoReference:
        return {}


def _cpu_agrees(comparison: Comparison) -> bool:
    """In the op's own dtype. Two kernels that both sum in half precision prove nothing."""
    own, tolerance = comparison.results.own, comparison.tolerance
    if claims_of(own) or rule_for(own.op).reference or tolerance.sums_in_half:
        return False
    return tolerance.all_hold(_own_claims(comparison.results))


def _excuse(comparison: Comparison) -> str | None:
    """For values that differ from float64's, but not from those of torch's CPU kernel in the op's own dtype."""
    results, tolerance = comparison.results, comparison.tolerance
    if comparison.call is results.own:
        return None
    if not results.on_cpu:
        agrees = _cpu_agrees(comparison)
        return "differs from float64, but the CPU gives the same result in its dtype" if agrees else None
    if tolerance.longest <= SHORT_SUM or results.own.op.is_replaced:
        return None
    # That kernel is the one under test, so it is held to the worst case.
    if tolerance.holds_at_worst() and _cpu_agrees(comparison):
        return "is off by no more than its sums can be if every addition rounds one way. The kernel is not blamed"
    return None


def _is_corroborated(comparison: Comparison) -> bool:
    """Whether more than the general tolerance speaks against an op that has no rule."""
    results, tolerance = comparison.results, comparison.tolerance
    if results.on_cpu and tolerance.admits_result_of(results.own):
        return True  # in its own dtype, on contiguous copies or through torch's own kernel, it is right
    if results.own.op.role != Role.OPAQUE:
        return False
    # The user imported this op to have it checked.
    gross = max(_GROSS, 32 * max(tolerance.units.values(), default=0.0))
    alike = (claim for claim in comparison.claims.values() if claim.actual.shape == claim.expected.shape)
    is_gross = any(not repetition.relative_error(claim) <= gross for claim in alike if claim.actual.numel())
    return is_gross and not reference.uses_finfo(comparison.call)
