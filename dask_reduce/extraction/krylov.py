"""The leading eigenvectors of a covariance matrix that is known only through its products.

`randomized_spectrum` is a randomized block Krylov method. Each pass over the data multiplies one
block of vectors, and a Rayleigh-Ritz step estimates the eigenpairs from the blocks so far. The
residuals of the estimates cost no further pass. They bound the errors, and form the next block.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_reduce.errors import DataError, LimitError
from dask_reduce.stats.eigen import EIGENVALUE_NOISE, Spectrum, count_for_share

MAX_PASSES = 100
_COMPONENT_CELLS = 10_000_000
#: Extra vectors in each block. Decoding costs far more than multiplying, so they save passes
#: cheaply.
_OVERSAMPLING = 64
#: The basis is truncated to this many blocks of its leading vectors.
_BLOCKS_KEPT = 4
_ROUNDING = 1e-14
_MAX_UNEXPLAINED = 0.01


def max_components(width: int) -> int:
    """The most components of `width` columns that fit the solver's memory limit."""
    return min(width, max(_COMPONENT_CELLS // width, 1))


def randomized_spectrum(
    multiply: Callable[[np.ndarray], np.ndarray],
    diagonal: np.ndarray,
    rows: int,
    wanted: Any,
    tol: float,
    rng: np.random.Generator,
) -> Spectrum:
    """The leading eigenpairs, each with a residual of at most `tol` times its eigenvalue.

    `times(vectors)` returns `vectors @ matrix`, and `diagonal` is the matrix's diagonal. `wanted`
    is a number of components, a share of the variance, or None for all.
    """
    width, total = len(diagonal), float(diagonal.sum())
    max_count = min(max_components(width), rows)
    by_share = not (wanted is None or isinstance(wanted, int))
    count = min(_OVERSAMPLING if by_share else wanted or width, max_count)
    basis = images = residuals = np.empty((0, width))
    passes = 0
    while True:
        block = _next_block(basis, residuals, min(count + _OVERSAMPLING, width - len(basis)), rng)
        basis, images = np.vstack([basis, block]), np.vstack([images, multiply(block)])
        passes += 1
        values, rotation = np.linalg.eigh(images @ basis.T)
        leading = slice(None, -_BLOCKS_KEPT * (count + _OVERSAMPLING) - 1, -1)
        values, basis, images = (
            values[leading],
            rotation.T[leading] @ basis,
            rotation.T[leading] @ images,
        )
        reached = True
        if by_share and total:
            needed = count_for_share(values / total, wanted)
            reached, count = (
                needed <= min(len(values), max_count),
                min(needed, len(values), max_count),
            )
        first = slice(count + _OVERSAMPLING)
        residuals = images[first] - values[first, None] * basis[first]
        errors = np.linalg.norm(residuals[:count] / (total or 1), axis=1) * total
        converged = np.all(errors <= tol * values[:count] + _ROUNDING * total)
        if not reached and count == max_count < min(width, rows):
            unreachable = passes > 2 and (values[:count] + errors).sum() < wanted * total
            if unreachable or converged or passes == MAX_PASSES:
                raise LimitError(
                    f"{max_count:,} components, the most for {width:,} columns, explain about "
                    f"{values[:count].sum() / total:.0%} of the variance. Ask for less."
                )
        if (converged and reached) or len(basis) == width:
            break
        if passes == MAX_PASSES:
            worst = (errors / np.maximum(values[:count], EIGENVALUE_NOISE * total)).max()
            raise LimitError(
                f"After {MAX_PASSES} passes the randomized solver's relative error is {worst:.2g}, "
                f"and tol is {tol}. Raise tol, or ask for fewer components."
            )
    values = np.where(values[:count] > EIGENVALUE_NOISE * values[0], values[:count], 0.0)
    if not values.all():
        _require_explained(diagonal, values @ np.square(basis[:count]))
    rest = total - values.sum()
    return Spectrum(
        values, basis[:count], errors, rest if rest > EIGENVALUE_NOISE * total else 0.0, passes
    )


def _require_explained(diagonal: np.ndarray, explained: np.ndarray) -> None:
    """Raise DataError if the components leave a column's variance unexplained.

    This is called when a component has no variance, which is only right if none is left to explain.
    """
    if np.any((diagonal > 0) & (explained < (1 - _MAX_UNEXPLAINED) * diagonal)):
        raise DataError(
            "The columns' units differ too much for the randomized solver: some components are "
            "lost in the rounding of the first. Standardize, or leave out the largest columns."
        )


def _next_block(
    basis: np.ndarray, residuals: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """`size` orthonormal rows orthogonal to `basis`: the residuals, then random ones."""
    block = rng.standard_normal((size, basis.shape[1]))
    lengths = np.abs(residuals[:size]).max(axis=1, keepdims=True)
    # Keep a little of the random start, so that equal residuals still span a full block.
    block[: len(lengths)] *= 1e-10
    block[: len(lengths)] += residuals[:size] / np.where(lengths > 0, lengths, 1)
    # Orthogonalize twice, since cancellation leaves part of the basis after one round.
    for _ in range(2):
        block -= block @ basis.T @ basis
        block = np.linalg.qr(block.T)[0].T
    return block
