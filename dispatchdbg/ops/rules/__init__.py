"""The entries of the registry, a file per family. An op with no entry gets the general rule, unproven."""

from dispatchdbg.ops.rules import (
    attention,
    axes,
    binning,
    certificates,
    comparisons,
    formulas,
    fourier,
    fused_layers,
    general,
    grid_sampling,
    linalg,
    losses,
    movement,
    normalization,
    optimizers,
    partials,
    products,
    quantization,
    random,
    ranges,
    recurrent,
    selection,
    sparse_rows,
    sums,
)

__all__ = [
    "attention", "axes", "binning", "certificates", "comparisons", "formulas", "fourier", "fused_layers",
    "general", "grid_sampling", "linalg", "losses", "movement", "normalization", "optimizers", "partials", "products",
    "quantization", "random", "ranges", "recurrent", "selection", "sparse_rows", "sums",
]  # fmt: skip
