"""The eigenvalues and eigenvectors of a covariance matrix that is held in memory."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from dask_reduce.core.matrix import one_blas_thread

#: An eigenvalue below this share of the largest is rounding noise.
EIGENVALUE_NOISE = 1e-12
#: A direct decomposition gives about nine digits of an eigenvalue above this share of the largest.
_MIN_ACCURATE = 1e-7
#: Up to this many columns, the accurate method is fast enough, and BLAS threads only slow it.
_FEW_COLUMNS = 200


@dataclass(frozen=True)
class Spectrum:
    """The leading eigenvalues of a covariance matrix, and their eigenvectors as rows of `axes`.

    `variances` descend, and are exactly 0 beyond the matrix's rank.
    """

    variances: np.ndarray
    axes: np.ndarray
    #: A bound on each variance's distance from a true eigenvalue.
    errors: np.ndarray
    #: The variance along all other axes.
    rest: float = 0.0
    #: The passes over the data that an iterative solver took.
    passes: int = 0


def count_for_share(shares: np.ndarray, wanted: float) -> int:
    """How many leading shares it takes to reach `wanted`; `len(shares) + 1` if they never do."""
    return int(np.cumsum(shares).searchsorted(wanted - EIGENVALUE_NOISE)) + 1


def exact_spectrum(
    covariance: np.ndarray, scale: np.ndarray, rows: int, wanted: int | float | None
) -> Spectrum:
    """The spectrum of the columns after each is divided by its `scale`.

    `wanted` is a number of components, a share of the variance, or None for all. At least that many
    components are returned. `rows` is the table's row count, which limits the rank.
    """
    if len(scale) > _FEW_COLUMNS and (direct := _direct_spectrum(covariance, scale, rows, wanted)):
        return direct
    with one_blas_thread() if len(scale) <= _FEW_COLUMNS else nullcontext():
        variances, axes = _via_correlation(covariance, scale)
    return Spectrum(variances[:rows], axes[:rows], np.zeros(min(rows, len(scale))))


def _direct_spectrum(
    covariance: np.ndarray, scale: np.ndarray, rows: int, wanted: int | float | None
) -> Spectrum | None:
    """Decompose the matrix directly. None if a needed eigenvalue is too small to be accurate."""
    matrix, width = covariance / scale / scale[:, None], len(scale)
    total = matrix.trace()
    if isinstance(wanted, int) and wanted <= width // 8:
        leading = (width - wanted, width - 1)
        with one_blas_thread():  # memory-bound, and many times slower with competing threads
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
    if values[kept - 1] <= _MIN_ACCURATE * values[0] or (
        kept < width and rest <= _MIN_ACCURATE * total
    ):
        return None
    return Spectrum(values[:kept], axes[:kept], np.zeros(kept), rest)


def correlation_axes(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The standard deviations, and the eigenvalues and eigenvectors of the correlation matrix.

    Unlike the covariance, that matrix separates real components from rounding noise whatever the
    columns' units. Eigenvalues that are noise become 0.
    """
    std = np.sqrt(np.maximum(covariance.diagonal(), 0))
    unit = np.where(std > 0, std, 1.0)
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    values, axes = values[::-1], vectors.T[::-1]
    return std, np.where(values > EIGENVALUE_NOISE * values[0], values, 0.0), axes


def _via_correlation(covariance: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors that stay accurate when the columns' scales differ widely.

    They come from the SVD of a square root of the correlation matrix, rescaled to the columns.
    """
    std, values, axes = correlation_axes(covariance)
    if np.any(np.where(std > 0, std, 1.0) != scale):
        _, roots, axes = np.linalg.svd(np.sqrt(values)[:, None] * axes * (std / scale))
        values = np.where(values > 0, roots**2, 0.0)
    return values, axes
