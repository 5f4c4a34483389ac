"""The eigenvalues and eigenvectors of a covariance matrix that is held in memory."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from dask_reduce.core.matrix import one_blas_thread

#: An eigenvalue this far below the largest is rounding noise.
NOISE = 1e-12
#: An eigenvalue above this share of the largest keeps about nine digits in a plain solution.
_CLEAR = 1e-7
#: Up to this many columns, the careful solution takes no time worth saving, and threads only wait.
_FEW_COLUMNS = 200


@dataclass(frozen=True)
class Spectrum:
    """The leading variances, descending and exactly 0 where there is none; their axes as rows."""

    variances: np.ndarray
    axes: np.ndarray
    #: How far each variance may be from an eigenvalue.
    errors: np.ndarray
    #: The variance along all other axes.
    rest: float = 0.0
    passes: int = 0


def count_for_share(shares: np.ndarray, wanted: float) -> int:
    """How many shares add up to `wanted`; one more than there are, if they never do."""
    return int(np.cumsum(shares).searchsorted(wanted - NOISE)) + 1


def exact_spectrum(covariance: np.ndarray, scale: np.ndarray, rows: int, wanted: Any) -> Spectrum:
    """At least the `wanted` components (a count, a share or None) of the columns over `scale`."""
    if len(scale) > _FEW_COLUMNS and (plain := _plain(covariance, scale, rows, wanted)):
        return plain
    with one_blas_thread() if len(scale) <= _FEW_COLUMNS else nullcontext():
        variances, axes = _careful(covariance, scale)
    return Spectrum(variances[:rows], axes[:rows], np.zeros(min(rows, len(scale))))


def _plain(covariance: np.ndarray, scale: np.ndarray, rows: int, wanted: Any) -> Spectrum | None:
    """One decomposition, unless a variance that matters is too small to be trusted from it."""
    matrix, width = covariance / scale / scale[:, None], len(scale)
    total = matrix.trace()
    if isinstance(wanted, int) and wanted <= width // 8:
        leading = (width - wanted, width - 1)
        with one_blas_thread():  # bound by memory, and many times slower if threads must wait
            values, vectors = scipy.linalg.eigh(matrix.T, subset_by_index=leading, overwrite_a=True)
    else:
        values, vectors = np.linalg.eigh(matrix)
    values, axes = values[::-1], vectors.T[::-1]
    if wanted is None or isinstance(wanted, int):
        kept = wanted or width
    else:
        kept = count_for_share(values / (total or 1), wanted)
    if kept > min(len(values), rows - 1):
        return None
    rest = total - values[:kept].sum() if kept < width else 0.0
    if values[kept - 1] <= _CLEAR * values[0] or (kept < width and rest <= _CLEAR * total):
        return None
    return Spectrum(values[:kept], axes[:kept], np.zeros(kept), rest)


def correlation_axes(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns' spreads, then the variances and axes of their correlation matrix.

    That matrix tells real components from rounding noise whatever the columns' units.
    """
    spread = np.sqrt(np.maximum(covariance.diagonal(), 0))
    unit = np.where(spread > 0, spread, 1.0)
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    values, axes = values[::-1], vectors.T[::-1]
    return spread, np.where(values > NOISE * values[0], values, 0.0), axes


def _careful(covariance: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The correlation's square root takes the units back, which keeps small variances whole."""
    spread, values, axes = correlation_axes(covariance)
    if np.any(np.where(spread > 0, spread, 1.0) != scale):
        _, roots, axes = np.linalg.svd(np.sqrt(values)[:, None] * axes * (spread / scale))
        values = np.where(values > 0, roots**2, 0.0)
    return values, axes
