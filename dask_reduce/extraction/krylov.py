"""The leading eigenvectors of a covariance matrix that is known only through its products.

This is a block Krylov method from a random start. Each pass over the data multiplies one block
of vectors, and the estimates come from all blocks so far. Their residuals cost no further pass,
bound their errors, and are the next block.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_reduce.errors import DataError, LimitError
from dask_reduce.stats.eigen import NOISE, Spectrum, count_for_share

MAX_PASSES = 100
_COMPONENT_CELLS = 10_000_000
#: Decoding costs far more than multiplying, so spare vectors are a cheap way to save passes.
_SPARE = 64
_BLOCKS_KEPT = 4
_ROUNDING = 1e-14
_UNEXPLAINED = 0.01


def most_components(width: int) -> int:
    return min(width, max(_COMPONENT_CELLS // width, 1))


def randomized_spectrum(
    times: Callable[[np.ndarray], np.ndarray],
    diagonal: np.ndarray,
    rows: int,
    wanted: Any,
    tol: float,
    random: np.random.Generator,
) -> Spectrum:
    """`times(vectors)` is `vectors @ matrix`. `wanted` is a count, a share, or None for all."""
    width, total = len(diagonal), float(diagonal.sum())
    most = min(most_components(width), rows)
    by_share = not (wanted is None or isinstance(wanted, int))
    count = min(_SPARE if by_share else wanted or width, most)
    basis = images = residuals = np.empty((0, width))
    passes = 0
    while True:
        block = _next_block(basis, residuals, min(count + _SPARE, width - len(basis)), random)
        basis, images = np.vstack([basis, block]), np.vstack([images, times(block)])
        passes += 1
        values, turn = np.linalg.eigh(images @ basis.T)
        leading = slice(None, -_BLOCKS_KEPT * (count + _SPARE) - 1, -1)
        values, basis, images = values[leading], turn.T[leading] @ basis, turn.T[leading] @ images
        reached = True
        if by_share and total:
            needed = count_for_share(values / total, wanted)
            reached, count = needed <= min(len(values), most), min(needed, len(values), most)
        first = slice(count + _SPARE)
        residuals = images[first] - values[first, None] * basis[first]
        errors = np.linalg.norm(residuals[:count] / (total or 1), axis=1) * total
        settled = np.all(errors <= tol * values[:count] + _ROUNDING * total)
        if not reached and count == most < min(width, rows):
            hopeless = passes > 2 and (values[:count] + errors).sum() < wanted * total
            if hopeless or settled or passes == MAX_PASSES:
                raise LimitError(
                    f"{most:,} components, the most for {width:,} columns, explain about "
                    f"{values[:count].sum() / total:.0%} of the variance. Ask for less."
                )
        if (settled and reached) or len(basis) == width:
            break
        if passes == MAX_PASSES:
            worst = (errors / np.maximum(values[:count], NOISE * total)).max()
            raise LimitError(
                f"After {MAX_PASSES} passes the randomized solver's relative error is {worst:.2g}, "
                f"and tol is {tol}. Raise tol, or ask for fewer components."
            )
    values = np.where(values[:count] > NOISE * values[0], values[:count], 0.0)
    if not values.all():
        _require_explained(diagonal, values @ np.square(basis[:count]))
    rest = total - values.sum()
    return Spectrum(values, basis[:count], errors, rest if rest > NOISE * total else 0.0, passes)


def _require_explained(diagonal: np.ndarray, explained: np.ndarray) -> None:
    """A component has no variance only if those before it leave none in any column."""
    if np.any((diagonal > 0) & (explained < (1 - _UNEXPLAINED) * diagonal)):
        raise DataError(
            "The columns' units differ too much for the randomized solver: some components are "
            "lost in the rounding of the first. Standardize, or leave out the largest columns."
        )


def _next_block(
    basis: np.ndarray, residuals: np.ndarray, size: int, random: np.random.Generator
) -> np.ndarray:
    """`size` orthonormal rows at right angles to `basis`: the residuals, then random ones."""
    block = random.standard_normal((size, basis.shape[1]))
    lengths = np.abs(residuals[:size]).max(axis=1, keepdims=True)
    # A trace of the random start stays, so that residuals that coincide still span a full block.
    block[: len(lengths)] *= 1e-10
    block[: len(lengths)] += residuals[:size] / np.where(lengths > 0, lengths, 1)
    for _ in range(2):  # once leaves too much of the basis in a direction that nearly cancelled
        block -= block @ basis.T @ basis
        block = np.linalg.qr(block.T)[0].T
    return block
