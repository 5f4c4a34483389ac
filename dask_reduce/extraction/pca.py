"""`PCA`, followed by the passes that it makes over the data.

The exact solver decomposes the matrix from `scan_covariance`. The randomized solver, in `krylov`,
needs only the products from `covariance_times`.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import dask
import numpy as np
import pandas as pd

from dask_reduce.base.estimator import Transformer
from dask_reduce.base.plan import Field, Fields, array
from dask_reduce.base.plots import COLOURS, INK, axes, escape_label
from dask_reduce.core.arrays import scales_for_magnitudes
from dask_reduce.core.batch import ReadRequest
from dask_reduce.core.matrix import MAX_COLUMNS_AT_ONCE, STRIP_COLUMNS, Centres
from dask_reduce.core.params import (
    check_choice,
    check_fraction,
    check_integer,
    check_real,
    require_rows,
)
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize, summarize_bound
from dask_reduce.engine.step import Step
from dask_reduce.errors import DataError, LimitError, SourceChangedError
from dask_reduce.extraction.krylov import max_components, randomized_spectrum
from dask_reduce.extraction.new_columns import Affine
from dask_reduce.sampling.random_keys import resolve_seed
from dask_reduce.stats.eigen import Spectrum, count_for_share, exact_spectrum
from dask_reduce.summaries.covariance import (
    MAX_COLUMNS,
    CrossProducts,
    ScatterBlock,
    ScatterSum,
    ScatterTimes,
)
from dask_reduce.summaries.moments import Moments
from dask_reduce.typing import Columns, Data, Seed, TargetLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: A scree plot of more components has no markers.
_MAX_MARKERS = 40
_BLOCK_COLUMNS = 1536
#: The range of standard deviations whose squares, and sums of squares, fit a float.
_MIN_STD, _MAX_STD = 1e-150, 1e150


class PCA(Transformer):
    """Replace number columns by their leading principal components, named pca0, pca1, ...

    Up to 6,000 columns it is exact up to rounding, however far the data lies from zero, and
    memory grows with the square of the columns. That takes one pass; beyond 2,048 columns, one
    for the means and then separate tasks for each block of the covariance. Wider tables get a
    randomized solver, which takes a few passes, and memory for columns times components.
    Variances divide by n - 1. A null, NaN or infinite value is filled with its column's mean,
    in `fit` and in `transform`.

    Parameters
    ----------
    n_components : int or float, default=None
        How many to keep; or, from 0 to 1, the share of the variance to reach. By default, all.
    standardize : bool, default=False
        Scale each column to unit variance first.
    whiten : bool, default=False
        Scale each component to unit variance. Components without variance are dropped.
    columns : column label or list of them, default=None
        By default, every number column. Other columns pass through.
    solver : {"auto", "exact", "randomized"}, default="auto"
        ``"exact"``, ``"randomized"``, or ``"auto"``: exact wherever that is possible.
    tol : float, default=0.001
        The randomized solver stops when each `error_bound_` is within this share of its
        variance. If 100 passes do not bring it there, that is an error.
    random_state : int or None, default=0
        The seed of the randomized solver.

    Attributes
    ----------
    components_, explained_variance_, explained_variance_ratio_, singular_values_, mean_, \
noise_variance_, n_components_, n_samples_
        As in scikit-learn, over `columns_`.
    columns_ : list
        The columns that were used. `feature_names_in_` also has those that pass through.
    scale_ : numpy.ndarray
        What each column is divided by: its standard deviation, or 1.
    missing_share_ : numpy.ndarray
        The share of each column that was filled with its mean.
    solver_ : str
        ``"exact"`` or ``"randomized"``.
    error_bound_ : numpy.ndarray
        An exact eigenvalue lies this close to each `explained_variance_`, rounding aside.
    n_iter_ : int
        The passes that the randomized solver took after the one for the means; 0 if exact.

    See Also
    --------
    RedundancyFilter : Drop columns that are correlated with another.
    covariance : The covariance matrix of the columns.

    Notes
    -----
    The randomized solver is Musco and Musco's block Krylov method.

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

    _saved: ClassVar[Fields] = {
        "components": array("components", "columns"),
        "explained_variance": array("components"),
        "explained_variance_ratio": array("components"),
        "mean": array("columns"),
        "scale": array("columns"),
        "missing_share": array("columns"),
        "noise_variance": Field(float),
        "n_samples": Field(int),
        # Plans from before there was a choice of solver lack these.
        "solver": Field(str, default="exact"),
        "error_bound": array("components", finite=False, default=0),
        "n_iter": Field(int, default=0),
    }

    def __init__(
        self,
        n_components: float | None = None,
        standardize: bool = False,
        whiten: bool = False,
        *,
        columns: Columns | None = None,
        solver: str = "auto",
        tol: float = 1e-3,
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.standardize = standardize
        self.whiten = whiten
        self.columns = columns
        self.solver = solver
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Data, y: TargetLike | None = None) -> Self:
        """Find the components. A column named as `y` is left alone."""
        dataset, names = self._open(X, y)
        wanted, solver = self._check_parameters(len(names))
        if solver == "exact":
            statistics, covariance = scan_covariance(dataset, names)
            scale = statistics.scale(self.standardize)
            with np.errstate(over="ignore"):  # such a column has no share of the variance
                in_units = scale / statistics.units
            spectrum = exact_spectrum(covariance, in_units, statistics.rows, wanted)
        else:
            rng = np.random.default_rng(resolve_seed(self.random_state))
            statistics, centres = column_statistics(dataset, names)
            scale = statistics.scale(self.standardize)
            spectrum = randomized_spectrum(
                lambda vectors: covariance_times(dataset, centres, statistics.rows, scale, vectors),
                np.square(statistics.std / scale),
                statistics.rows,
                wanted,
                self.tol,
                rng,
            )
        self._set_components(spectrum, min(statistics.rows, len(names)))
        self.mean_, self.scale_, self.solver_ = statistics.mean, scale, solver
        self.missing_share_, self.n_samples_ = (
            1 - statistics.counts / statistics.rows,
            statistics.rows,
        )
        self._mark_fitted(dataset.schema, y, names)
        return self

    def _check_parameters(self, width: int) -> tuple[Any, str]:
        """Validate the parameters before any row is read. Returns `n_components` and the solver."""
        wanted = self.n_components
        solver = check_choice("solver", self.solver, ("auto", "exact", "randomized"))
        if width == 0:
            raise DataError("There is no number column to work on.")
        if isinstance(wanted, Integral):
            wanted = check_integer("n_components", wanted, 1, width)
        elif wanted is not None:
            check_real("n_components, as a share,", wanted, above=0, most=1)
        check_fraction("tol", self.tol)
        if solver != "randomized" and width <= MAX_COLUMNS:
            return wanted, "exact"
        if solver == "exact":
            raise LimitError(
                f"The covariance of {width:,} columns is too large to hold; the limit is "
                f"{MAX_COLUMNS:,}. Use the randomized solver, or choose fewer columns."
            )
        if (width if wanted is None else wanted) > max_components(width):
            raise LimitError(
                f"The randomized solver finds at most {max_components(width):,} components of "
                f"{width:,} columns. Set n_components to that or fewer."
            )
        return wanted, "randomized"

    def _set_components(self, spectrum: Spectrum, possible: int) -> None:
        """Set the fitted attributes. `possible` is the most components that the data can have."""
        variances = spectrum.variances
        shares = variances / (variances.sum() + spectrum.rest or 1)
        kept = self._count_to_keep(shares)
        # scikit-learn's sign: the largest entry of each axis is positive.
        leading = spectrum.axes[:kept]
        largest = np.take_along_axis(leading, np.abs(leading).argmax(axis=1)[:, None], axis=1)
        self.components_ = leading * np.sign(largest)
        self.explained_variance_, self.explained_variance_ratio_ = variances[:kept], shares[:kept]
        discarded = variances[kept:].sum() + spectrum.rest
        self.noise_variance_ = float(discarded / (possible - kept)) if kept < possible else 0.0
        self.error_bound_, self.n_iter_ = spectrum.errors[:kept], spectrum.passes

    def _count_to_keep(self, shares: np.ndarray) -> int:
        """The number of components to keep, given each one's share of the variance."""
        wanted, nonzero = self.n_components, int(np.count_nonzero(shares))
        if nonzero == 0 and self.whiten:
            raise DataError("Every column is constant, so there is no component to whiten.")
        if wanted is None:
            kept = len(shares)
        elif isinstance(wanted, Integral):
            if wanted > len(shares):
                raise DataError(f"{len(shares)} rows cannot give {wanted} components.")
            kept = int(wanted)
        else:
            kept = min(count_for_share(shares, wanted), max(nonzero, 1))
        return min(kept, nonzero) if self.whiten else kept

    @property
    def n_components_(self) -> int:
        return len(self.components_)

    @property
    def singular_values_(self) -> np.ndarray:
        return np.sqrt(self.explained_variance_ * (self.n_samples_ - 1))

    @property
    def variances_(self) -> pd.DataFrame:
        """A row for each component: its variance, share, running total and error bound."""
        shares = self.explained_variance_ratio_
        table = {"variance": self.explained_variance_, "share": shares, "total": shares.cumsum()}
        index = pd.Index(self._component_names(), name="component")
        return pd.DataFrame(table | {"error_bound": self.error_bound_}, index)

    @property
    def loadings_(self) -> pd.DataFrame:
        """`components_` with labels: a row for each column, and a column for each component."""
        return pd.DataFrame(self.components_.T, self._labels, self._component_names())

    def inverse_transform(self, X: Data) -> Any:
        """Reconstruct the original columns from the components. Lazy input stays lazy."""
        self._require_fitted()
        return self._apply(X, self.inverse_step(), list(self.get_feature_names_out()))

    def inverse_step(self) -> Affine:
        """The step that `inverse_transform` applies."""
        matrix = (self.components_ * self._whitening_scale()[:, None] * self.scale_).T
        zeros = np.zeros(self.n_components_)
        return Affine(
            self._component_names(), zeros, matrix, self.mean_, self._labels, self._input_labels
        )

    def plot_scree(self, ax: "Axes | None" = None) -> "Axes":
        """Each kept component's share of the variance, and the running total. Returns the axes."""
        self._require_fitted()
        title = "Explained variance"
        if self.solver_ != "exact":
            title += " (randomized solver)"
        ax = axes(ax, title, "Component", "Share of the variance")
        positions, shares = np.arange(self.n_components_), self.explained_variance_ratio_
        ax.bar(positions, shares, color=COLOURS[0], label="each")
        marker = "o" if len(shares) <= _MAX_MARKERS else None
        ax.plot(positions, shares.cumsum(), color=COLOURS[1], marker=marker, label="running total")
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.yaxis.set_major_formatter("{x:.0%}")
        ax.legend(frameon=False)
        return ax

    def plot_loadings(
        self, ax: "Axes | None" = None, n_components: int = 3, n_columns: int = 15
    ) -> "Axes":
        """The first components' weights, for the columns that weigh most. Returns the axes."""
        self._require_fitted()
        weights = self.components_[: check_integer("n_components", n_components, 1, len(COLOURS))]
        heaviest = np.argsort(-np.abs(weights).max(axis=0), kind="stable")
        shown = np.sort(heaviest[: check_integer("n_columns", n_columns, 1)])
        title = "Loadings"
        if len(shown) < len(heaviest):
            title += f": {len(shown)} of {len(heaviest):,} columns"
        ax = axes(ax, title, "Weight", size=(7, 1.5 + 0.35 * len(shown)))
        positions, height = np.arange(len(shown)), 0.8 / len(weights)
        for i, (name, row) in enumerate(zip(self._component_names(), weights, strict=False)):
            ax.barh(positions - 0.4 + i * height, row[shown], height, align="edge", label=name)
        ax.axvline(0, color=INK, linewidth=0.8)
        ax.set_yticks(positions, [escape_label(self._labels[i]) for i in shown])
        ax.yaxis.set_inverted(True)
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        return ax

    def _component_names(self) -> list[str]:
        return [f"pca{i}" for i in range(self.n_components_)]

    def _whitening_scale(self) -> np.ndarray:
        """What each component is divided by: its standard deviation if whitening, and else 1."""
        if not self.whiten:
            return np.ones(self.n_components_)
        return np.sqrt(np.where(self.explained_variance_ > 0, self.explained_variance_, 1))

    def step(self) -> Step:
        matrix = self.components_ / self._whitening_scale()[:, None] / self.scale_
        names, zeros = [str(label) for label in self._labels], np.zeros(self.n_components_)
        return Affine(names, self.mean_, matrix, zeros, self._component_names())


@dataclass(frozen=True)
class ColumnStatistics:
    """Each column's count of finite values, mean, and standard deviation after mean imputation."""

    names: Sequence[str]
    rows: int
    counts: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    #: What each column is divided by in the covariance.
    units: np.ndarray

    def scale(self, standardize: bool) -> np.ndarray:
        """What each column is divided by before PCA: its standard deviation, or 1."""
        widest = int(self.std.argmax())
        if not standardize and self.std.any() and not _MIN_STD < self.std[widest] < _MAX_STD:
            raise DataError(
                f"The variance of column {self.names[widest]!r} overflows or underflows "
                "a float. Standardize the columns, or rescale them."
            )
        return np.where((self.std > 0) & bool(standardize), self.std, 1.0)


def column_statistics(dataset: Dataset, names: Sequence[str]) -> tuple[ColumnStatistics, Centres]:
    """The column statistics, and the means to centre by, from one pass over a column at a time."""
    (moments,) = summarize(dataset, Moments(names)).compute()
    rows = _require_two_rows(int(moments.groups.rows.sum()))
    states = [moments.state(name) for name in names]
    origins = [state.marks[0, 0] for state in states]
    counts, shifts, squares = np.array([state.scaled[0, :3] for state in states]).T
    units = scales_for_magnitudes(
        np.array([np.abs(state.marks[0], dtype=float).max() for state in states])
    )
    shifts, std = shifts * units, np.sqrt(squares / (rows - 1)) * units
    mean = np.array(origins, np.float64) + shifts
    return ColumnStatistics(names, rows, counts, mean, std, units), Centres(names, origins, shifts)


def scan_covariance(dataset: Dataset, names: Sequence[str]) -> tuple[ColumnStatistics, np.ndarray]:
    """The column statistics and the covariance after mean imputation, in their `units`."""
    if len(names) > MAX_COLUMNS_AT_ONCE:
        statistics, centres = column_statistics(dataset, names)
        return statistics, _blockwise_covariance(
            dataset, centres, statistics.units, statistics.rows
        )
    (products,) = summarize(dataset, CrossProducts(names)).compute()
    rows = _require_two_rows(products.rows)
    mean, covariance = products.mean_imputed()
    std = np.sqrt(np.maximum(covariance.diagonal(), 0)) * products.units
    counts = products.expanded().counts.diagonal()
    return ColumnStatistics(names, rows, counts, mean, std, products.units), covariance


def _blockwise_covariance(
    dataset: Dataset, centres: Centres, units: np.ndarray, rows: int
) -> np.ndarray:
    """The covariance of a wide table, with a separate scan for each block of its upper triangle.

    A block's tasks read only that block's columns.
    """
    width = len(centres.names)
    runs = np.array_split(np.arange(width), math.ceil(width / _BLOCK_COLUMNS))
    pairs = list(itertools.combinations_with_replacement(runs, 2))
    blocks = []
    for a, b in pairs:
        both = np.union1d(a, b)
        blocks.append(ScatterBlock(centres.at(both.tolist()), units[both], len(a)))
    results = dask.compute(*(summarize(dataset, block) for block in blocks))
    covariance = np.empty((width, width))
    for (a, b), (block,) in zip(pairs, results, strict=True):
        down, across = slice(a[0], a[-1] + 1), slice(b[0], b[-1] + 1)
        covariance[down, across] = _to_covariance(block, rows)
        covariance[across, down] = covariance[down, across].T
    return covariance


def covariance_times(
    dataset: Dataset, centres: Centres, rows: int, scale: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """`vectors` times the covariance of the columns divided by `scale`, in one pass."""
    empty = ScatterTimes(centres, vectors / scale)
    empty.bind(dataset.schema)
    request = ReadRequest(tuple(centres.names), STRIP_COLUMNS + len(vectors))
    # The graph has to hold the vectors, and holds them once, so silence the large-graph warning.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
        (product,) = summarize_bound(dataset, request, [empty], "summarize").compute()
    return _to_covariance(product, rows) / scale


def _to_covariance(scatter: ScatterSum, rows: int) -> np.ndarray:
    """Divide a scatter matrix by n - 1, after checking that the row count has not changed."""
    if scatter.rows != rows:
        raise SourceChangedError.on_second_read()
    return scatter.total / (rows - 1)


def _require_two_rows(rows: int) -> int:
    require_rows(rows)
    if rows == 1:
        raise DataError("PCA needs at least 2 rows, but the input has only 1 sample.")
    return rows
