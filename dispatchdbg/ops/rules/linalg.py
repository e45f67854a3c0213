"""Decompositions: signs, phases and bases are free, so they are checked by residual and orthogonality."""

import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.reference import direct_claims, expected_outputs
from dispatchdbg.ops.registry import Claim, Claims, declare, provides

declare(
    """linalg_inv_ex _linalg_solve_ex linalg_cholesky_ex cholesky cholesky_solve cholesky_inverse
    linalg_solve_triangular triangular_solve linalg_lu_solve linalg_pinv linalg_matrix_exp
    linalg_householder_product ormqr""",
    normwise=True,
)


def _size(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.abs().square().sum((-2, -1), keepdim=True).sqrt()


def _growth(matrix: torch.Tensor) -> float:
    """How the error of a Jacobi solver, which a GPU uses, grows in roundings of the largest singular value.

    Each sweep rotates a column once for every other column, and those roundings do not cancel: the growth is linear.
    The dot products that choose the angles add their square root, and a few sweeps are needed at any size.
    """
    return float(min(matrix.shape[-2:]) + max(matrix.shape[-2:]) ** 0.5 + 8)


def _largest(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(values.abs(), (0, 1)).amax(-1, keepdim=True)  # there may be none


def _orthonormal(columns: torch.Tensor, scale: float | None = None) -> Claim:
    product = columns.mH @ columns
    identity = torch.eye(product.shape[-1], dtype=product.dtype, device="cpu").expand(product.shape)
    return Claim(product, identity, scale=scale or columns.shape[-2] ** 0.5)


@provides("claims", "_linalg_eigh", terms=lambda call: 0)
def _eigh(call: Call, outputs: Outputs) -> Claims:
    values, vectors = call.result_names()
    half = call["A"].tril() if call["UPLO"].upper() == "L" else call["A"].triu().mH
    matrix = half.tril(-1) + half.tril(-1).mH + half.diagonal(0, -2, -1).real.diag_embed()
    expected = expected_outputs(call.with_arguments(compute_v=False))[values]
    size = _largest(expected) * _growth(matrix)
    claims = {values: Claim(outputs[values], expected, scale=size)}
    if call["compute_v"]:
        basis = outputs[vectors]
        claims["V diag(L) V^H"] = Claim(basis * outputs[values][..., None, :] @ basis.mH, matrix, size[..., None])
        claims["V^H V"] = _orthonormal(basis, _growth(matrix))
    return claims


@provides("claims", "_linalg_svd", terms=lambda call: 0)
def _svd(call: Call, outputs: Outputs) -> Claims:
    left, values, right = call.result_names()
    matrix, rank = call["A"], min(call["A"].shape[-2:])
    expected = expected_outputs(call.with_arguments(compute_uv=False, driver=None))[values]
    size = _largest(expected) * _growth(matrix)
    claims = {values: Claim(outputs[values], expected, scale=size)}
    if call["compute_uv"]:
        product = outputs[left][..., :rank] * outputs[values][..., None, :] @ outputs[right][..., :rank, :]
        claims["U diag(S) Vh"] = Claim(product, matrix, size[..., None])
        claims["U^H U"] = _orthonormal(outputs[left], _growth(matrix))
        claims["Vh Vh^H"] = _orthonormal(outputs[right].mH, _growth(matrix))
    return claims


@provides("claims", "linalg_eig _linalg_eigvals linalg_eigvals")
def _eig(call: Call, outputs: Outputs) -> Claims:
    """Eigenvalues come in any order, so each is compared with the nearest of the reference's, and the other way."""
    values, *vectors = (outputs[name] for name in call.result_names())
    matrix = call.first.to(values.dtype)
    if not matrix.numel():
        return direct_claims(call, outputs)
    expected, size = torch.linalg.eigvals(matrix), _size(matrix)
    distances = (values[..., None] - expected[..., None, :]).abs()
    claims = {
        "eigenvalues": Claim(values, expected.gather(-1, distances.argmin(-1)), size[..., 0]),
        "eigenvalues found": Claim(values.gather(-1, distances.argmin(-2)), expected, size[..., 0]),
    }
    for basis in vectors:
        lengths = basis.abs().square().sum(-2)
        claims["A V"] = Claim(basis * values[..., None, :], matrix @ basis, size)
        claims["length of the eigenvectors"] = Claim(lengths, torch.ones_like(lengths))
    return claims


@provides("claims", "linalg_qr")
def _qr(call: Call, outputs: Outputs) -> Claims:
    (q, r), matrix = (outputs[name] for name in call.result_names()), call["A"]
    claims = {"R below its diagonal": Claim(r, r.triu(), slack=0.0)}
    if call["mode"] == "r":
        return claims | {"R^H R": Claim(r.mH @ r, matrix.mH @ matrix, _size(matrix) ** 2)}
    return claims | {"Q R": Claim(q @ r, matrix, _size(matrix)), "Q^H Q": _orthonormal(q)}


@provides("claims", "linalg_polar", terms=lambda call: 0)
def _polar(call: Call, outputs: Outputs) -> Claims:
    """It comes from an SVD or an iteration. Where the matrix is singular, the unitary factor is not unique."""
    (unitary, positive), matrix = (outputs[name] for name in call.result_names()), call["A"]
    size = _size(matrix) * _growth(matrix)
    spectrum = torch.linalg.eigvalsh(positive.nan_to_num(0.0, 0.0, 0.0))
    return {
        "U H": Claim(unitary @ positive, matrix, size),
        "U^H U": _orthonormal(unitary, _growth(matrix)),
        "H^H": Claim(positive.mH, positive, size),
        "eigenvalues of H": Claim(spectrum, spectrum.clamp_min(0), size[..., 0]),
    }


@provides("claims", "geqrf")
def _reflectors(call: Call, outputs: Outputs) -> Claims:
    packed, factors = (outputs[name] for name in call.result_names())
    rank = factors.shape[-1]
    q = torch.linalg.householder_product(packed[..., :rank], factors)
    return {"Q R": Claim(q @ packed[..., :rank, :].triu(), call.first, _size(call.first)), "Q^H Q": _orthonormal(q)}


def _permuted_product(matrix: torch.Tensor, p: torch.Tensor, lower: torch.Tensor, upper: torch.Tensor) -> Claim:
    """Rounding may pick another pivot among near equals. The error of any choice follows the size of its factors."""
    product, sizes = lower @ upper, lower.abs() @ upper.abs()
    return Claim(p @ product, matrix, p.abs() @ sizes) if p.numel() else Claim(product, matrix, sizes)


def _factored(matrix: torch.Tensor, packed: torch.Tensor, pivots: torch.Tensor) -> Claims:
    valid = pivots.clamp(1, max(matrix.shape[-2], 1))
    return {
        "pivots in range": Claim(pivots, valid),
        "P L U": _permuted_product(matrix, *torch.lu_unpack(packed, valid)),
    }


@provides("claims", "linalg_lu")
def _lu(call: Call, outputs: Outputs) -> Claims:
    p, lower, upper = (outputs[name] for name in call.result_names())
    claims = {"L above its diagonal": Claim(lower, lower.tril()), "U below its diagonal": Claim(upper, upper.triu())}
    return claims | (
        {"P L U": _permuted_product(call["A"], p, lower, upper)} if lower.isfinite().all() or call["pivot"] else {}
    )


@provides("claims", "linalg_lu_factor_ex")
def _lu_factor(call: Call, outputs: Outputs) -> Claims:
    packed, pivots, _ = (outputs[name] for name in call.result_names())
    return _factored(call["A"], packed, pivots) if packed.isfinite().all() or call["pivot"] else {}


# These also return an LU factorization for their backward, of the matrix or of its transpose as suits the back end.
declare("_linalg_slogdet", scale=lambda call: 1.0)


@provides("claims", "linalg_cholesky_ex")
def _cholesky(call: Call, outputs: Outputs) -> Claims:
    """The factor of a matrix that is not positive definite is unspecified."""
    claims, (factor, info) = direct_claims(call, outputs), call.result_names()
    failed = (outputs[info] != 0) | (claims[info].expected != 0)
    return claims | {factor: claims[factor]._replace(slack=torch.where(failed, torch.inf, 0.0)[..., None, None])}


@provides("claims", "linalg_lstsq")
def _least_squares(call: Call, outputs: Outputs) -> Claims:
    """Which of the other results it fills depends on the driver, and a GPU has only one."""
    name = call.result_names()[0]
    return {name: Claim(outputs[name], expected_outputs(call.with_arguments(driver="gelsd"))[name])}


@provides("prepare", "linalg_lstsq linalg_pinv", normwise=True)
def _pin_cutoff(call: Call) -> Call:
    """Singular values below a multiple of the dtype's epsilon count as zero."""
    cutoff = torch.finfo(call.first.dtype).eps * max(call.first.shape[-2:])
    if "rcond" in call.op.parameters:
        return call.with_arguments(rcond=call.get("rcond", cutoff))
    if call.get("rtol") is not None or call.get("atol") is not None:
        return call
    return call.with_arguments(rtol=torch.tensor(cutoff, device="cpu") if "tensor" in call.op.name else cutoff)
