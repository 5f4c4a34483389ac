"""Principal component analysis, from the covariance of one pass."""

import functools
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.base.estimator import Transformer
from dask_reduce.core.batch import Batch
from dask_reduce.core.blas import one_blas_thread
from dask_reduce.core.checks import require_rows, whole_number
from dask_reduce.core.columns import NUMBERED, NUMBERS, require
from dask_reduce.core.matrix import Columns
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.graph.scanning import summarize
from dask_reduce.graph.steps import Edit, Step
from dask_reduce.summaries.covariance import CrossProducts

#: An eigenvalue of the correlation matrix this far below the largest is rounding noise.
_NOISE = 1e-12
_ARRAYS = ("components", "explained_variance", "explained_variance_ratio", "mean", "scale")


class PCA(Transformer):
    """Replace number columns by their leading principal components, named pca0, pca1, ...

    One pass, exact up to rounding, however far the data lies from zero. Memory grows with the
    square of the columns, of which there may be 6,000. Variances divide by n - 1. A null, NaN
    or infinite value is filled with its column's mean, in `fit` and in `transform`.

    Parameters
    ----------
    n_components
        How many to keep; or, from 0 to 1, the share of the variance to reach. By default, all.
    standardize
        Scale each column to unit variance first.
    whiten
        Scale each component to unit variance. Components without variance are dropped.
    columns
        By default, every number column. Other columns pass through.

    Attributes
    ----------
    components_, explained_variance_, explained_variance_ratio_, singular_values_, mean_, \
noise_variance_, n_components_, n_samples_, n_features_in_, feature_names_in_
        As in scikit-learn, over the columns that were used.
    scale_ : numpy.ndarray
        What each column is divided by: its standard deviation, or 1.
    missing_share_ : numpy.ndarray
        The share of each column that was filled with its mean.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"id": list("abc"), "x": [0.0, 3, 6], "y": [0.0, 4, 8]})
    >>> dr.PCA(n_components=0.99).fit_transform(frame).round(6)
      id  pca0
    0  a  -5.0
    1  b   0.0
    2  c   5.0
    """

    def __init__(
        self,
        n_components: float | None = None,
        standardize: bool = False,
        whiten: bool = False,
        *,
        columns: Any = None,
    ) -> None:
        self.n_components = n_components
        self.standardize = standardize
        self.whiten = whiten
        self.columns = columns

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components in one pass. A column named as `y` is left alone."""
        dataset, names = self._open(X, y)
        wanted = self.n_components
        if isinstance(wanted, Integral) and names:
            whole_number("n_components", wanted, 1, len(names))
        elif wanted is not None and not (isinstance(wanted, Real) and 0 < wanted <= 1):
            raise ParameterError(
                f"n_components must be a count, or a share from 0 to 1, not {wanted!r}."
            )
        (products,) = summarize(dataset, CrossProducts(names)).compute()
        self._solve(products)
        self._mark_fitted(dataset.schema, y, names)
        return self

    def _solve(self, products: CrossProducts) -> None:
        rows = products.rows
        require_rows(rows)
        if rows == 1:
            raise DataError("PCA needs at least 2 rows, but the input has only 1 sample.")
        mean, covariance = products.mean_filled()
        spread = np.sqrt(np.maximum(covariance.diagonal(), 0))
        if not np.isfinite(spread).all():
            name = products.columns[np.isfinite(spread).argmin()]
            raise DataError(f"The variance of column {name!r} overflows a float. Scale it down.")
        scale = np.where(spread > 0, spread, 1.0) if self.standardize else np.ones(len(spread))
        variances, axes = _principal_axes(covariance, spread, scale)
        variances, axes = variances[:rows], axes[:rows]
        shares = variances / (variances.sum() or 1)
        kept = self._how_many(shares)
        self.mean_, self.scale_, self.components_ = mean, scale, axes[:kept]
        self.explained_variance_, self.explained_variance_ratio_ = variances[:kept], shares[:kept]
        self.noise_variance_ = float(variances[kept:].mean()) if kept < len(variances) else 0.0
        self.missing_share_ = 1 - products.expanded().counts.diagonal() / rows
        self.n_samples_ = rows

    def _how_many(self, shares: np.ndarray) -> int:
        wanted, real = self.n_components, int(np.count_nonzero(shares))
        if real == 0 and self.whiten:
            raise DataError("Every column is constant, so there is no component to whiten.")
        if wanted is None:
            kept = len(shares)
        elif isinstance(wanted, Integral):
            if wanted > len(shares):
                raise DataError(f"{len(shares)} rows cannot give {wanted} components.")
            kept = int(wanted)
        else:
            kept = min(int(np.cumsum(shares).searchsorted(wanted - _NOISE)) + 1, max(real, 1))
        return min(kept, real) if self.whiten else kept

    @property
    def n_components_(self) -> int:
        return len(self.components_)

    @property
    def singular_values_(self) -> np.ndarray:
        return np.sqrt(self.explained_variance_ * (self.n_samples_ - 1))

    def inverse_transform(self, X: Any) -> Any:
        """Replace the components by the columns that they stand for. Lazy for lazy input."""
        self._require_fitted()
        matrix = (self.components_ * self._spreads()[:, None] * self.scale_).T
        zeros = np.zeros(self.n_components_)
        step = Affine(self._names(), zeros, matrix, self.mean_, self._labels, self._input_labels)
        return self._apply(X, step, list(self.get_feature_names_out()))

    def _names(self) -> list[str]:
        return [f"pca{i}" for i in range(self.n_components_)]

    def _spreads(self) -> np.ndarray:
        whitened = self.explained_variance_ * bool(self.whiten)
        return np.sqrt(np.where(whitened > 0, whitened, 1))

    def _step(self) -> Step:
        matrix = self.components_ / self._spreads()[:, None] / self.scale_
        names, zeros = [str(label) for label in self._labels], np.zeros(self.n_components_)
        return Affine(names, self.mean_, matrix, zeros, self._names())

    def _fitted_state(self) -> dict[str, Any]:
        names = (*_ARRAYS, "missing_share", "noise_variance", "n_samples")
        return {name: getattr(self, f"{name}_") for name in names}

    def _restore(self, state: Mapping[str, Any]) -> None:
        kept, used = len(state["components"]), self.n_features_in_
        shapes = ((kept, used), kept, kept, used, used, used)
        for name, shape in zip((*_ARRAYS, "missing_share"), shapes, strict=True):
            values = np.asarray_chkfinite(state[name], np.float64)
            setattr(self, f"{name}_", values.reshape(shape))
        self.noise_variance_ = float(state["noise_variance"])
        self.n_samples_ = int(state["n_samples"])


def _principal_axes(
    covariance: np.ndarray, spread: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Variances, descending and exactly 0 where there is none, and their axes as rows.

    The correlation matrix tells real components from rounding noise whatever the columns' units.
    Its square root then takes the units back, which keeps small variances beside huge ones.
    """
    unit = np.where(spread > 0, spread, 1.0)
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    values, axes = values[::-1], vectors.T[::-1]
    real = values > _NOISE * values[0]
    values = np.where(real, values, 0.0)
    if np.any(unit != scale):
        _, roots, axes = np.linalg.svd(np.sqrt(values)[:, None] * axes * (spread / scale))
        values = np.where(real, roots**2, 0.0)
    # scikit-learn's sign: the largest entry of each axis is positive.
    largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1)
    return values, axes * np.sign(largest)


class Affine(Step):
    """Replaces the columns `reads` by `matrix @ (reads - centre) + shift`. Gaps take the centre.

    The new columns come last, unless `order` gives them a place.
    """

    def __init__(
        self,
        reads: Sequence[str],
        centre: np.ndarray,
        matrix: np.ndarray,
        shift: np.ndarray,
        labels: Sequence[Any],
        order: Sequence[Any] = (),
    ) -> None:
        self.reads, self.centre, self.matrix, self.shift = reads, centre, matrix, shift
        self.labels = labels
        self.order = {str(label): i for i, label in enumerate(order)}
        self.writes: dict[str, int] = {str(label): i for i, label in enumerate(labels)}

    def output(self, schema: pa.Schema) -> pa.Schema:
        replaced = set(require(schema, self.reads, NUMBERS))
        passed = [field for field in schema if field.name not in replaced]
        for field in passed:
            if field.name in self.writes:
                raise DataError(f"The input already has a column {field.name!r}. Rename it.")
        made = [
            pa.field(
                str(label),
                pa.float64(),
                metadata=None if isinstance(label, str) else {NUMBERED: b""},
            )
            for label in self.labels
        ]
        return pa.schema(
            sorted(passed + made, key=lambda f: self.order.get(f.name, len(self.order)))
        )

    def edit(self, batch: Batch, state: Any) -> Edit:
        @functools.cache
        def product() -> np.ndarray:
            columns = Columns(batch, self.reads)
            result = np.empty((len(self.matrix), batch.num_rows))
            with one_blas_thread():
                for rows, block in columns.centred_blocks(list(self.centre)):
                    np.matmul(self.matrix, block, out=result[:, rows])
            if self.shift.any():
                result += self.shift[:, None]
            return result

        return Edit(column=lambda name: pa.array(product()[self.writes[name]]))
