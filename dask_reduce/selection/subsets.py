"""`SubsetSelector`, and the searches that it runs over subsets of the features.

A search takes a `Criterion` and a subset size, or None to choose the size. It returns the best
subset that it found of each size that it tried.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier, is_regressor

from dask_reduce.base import plots
from dask_reduce.base.plan import Fields, table
from dask_reduce.base.target import with_target
from dask_reduce.core.dtypes import FLAT, NUMBERS, label_of
from dask_reduce.core.matrix import one_blas_thread
from dask_reduce.core.params import check_choice, check_integer, check_real
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize
from dask_reduce.errors import LimitError, ParameterError, PlanError
from dask_reduce.sampling.bottom_k_in_memory import with_row_offsets
from dask_reduce.sampling.random_keys import resolve_seed
from dask_reduce.selection import criteria
from dask_reduce.selection.by_target import MAX_TARGET_GROUPS, for_any_target, possible_types
from dask_reduce.selection.criteria import Criterion
from dask_reduce.selection.information import BINS
from dask_reduce.selection.relief import empty_sample
from dask_reduce.selection.sample_criteria import CrossValidation, Inconsistency
from dask_reduce.selection.scatter import (
    ClassProducts,
    class_kurtoses,
    class_scatter,
    scatter_matrices,
    scatter_summary,
)
from dask_reduce.selection.selector import Selector, check_n_features
from dask_reduce.summaries.moments import Moments
from dask_reduce.typing import Columns, Data, Seed, TargetLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: For each size, a subset and its score.
SubsetPath = dict[int, tuple[list[int], float]]

_CRITERIA: dict[str, Any] = {
    **criteria.SCATTER_CRITERIA,
    **criteria.DENSITY_CRITERIA,
    "inconsistency": Inconsistency,
}
_SAMPLE_ROWS = {Inconsistency: 50_000, CrossValidation: 5000}
#: Relative differences below this are rounding, which depends on the partitioning.
_TIE_TOLERANCE = 1e-9
#: How many sizes a search tries beyond the best one so far.
_PATIENCE = 5
#: How far the floating search grows beyond the wanted size, so that it can step back to it.
_OVERSHOOT = 2
#: How many subsets are scored at once.
_BLOCK_SUBSETS = 1 << 15


class SubsetSelector(Selector):
    """Search for the subset of features that is best together.

    One pass; the search then runs on the merged summary. Memory grows with the square of the
    columns, of which there may be 6,000. Rows without a target are left out. A missing or
    infinite number takes its column's mean, but is a value of its own for "inconsistency".

    Parameters
    ----------
    n_features : int, default=None
        How many to keep. By default, the fewest whose score is within `tolerance` of the best,
        once what noise columns could add is taken off.
    search : str, default="forward"
        "forward"; "backward" (from at most 1,000 columns for "scatter" and "correlation", else
        128); "floating", which may undo earlier choices; "exhaustive" (at most 1,048,576 subsets,
        or 4,096 on a sample); or "mrmr", which orders by relevance less redundancy.
    criterion : str or estimator, default="scatter"
        Exact, on all rows: "scatter" is tr(Sw^-1 Sb); "wilks" is -ln(det Sw / det St);
        "correlation" is the multiple correlation; "bhattacharyya" and "divergence" also see
        differences in spread, between at most 100 classes, but count them less in a column whose
        kurtosis is above 9. On a sample: "inconsistency", which takes categories too; or a
        scikit-learn estimator, cross-validated in three folds.
    columns : column label or list of them, default=None
        By default, every column that the criterion takes. Other columns pass through.
    tolerance : float, default=0.01
        The share of the best score that may be traded for fewer features.
    target_type : {"auto", "classes", "numbers"}, default="auto"
        As in :func:`rank_features`. A classifier or a regressor as `criterion` overrides it.
    scoring : str or callable, default=None
        For an estimator, as in scikit-learn.
    n_bins : int, default=5
        On a sample, the equal-count bins for each number column.
    sample_rows : int, default=None
        The size of the sample: by default 50,000, or 5,000 for an estimator.
    random_state : int or None, default=0
        The seed of the sample and of the folds.

    Attributes
    ----------
    selected_ : list
        The features that are kept, in the table's order.
    score_ : float
        Their score.
    path_ : pandas.DataFrame
        For each size that was tried, the best ``score`` and its ``features``, in the order that
        they were added. With a sample, also ``sample_rows``.

    See Also
    --------
    FeatureFilter : Keep the features that score highest on their own.
    best_combinations : Score every pair or triple of features.
    separability : Measure how well all features together separate the classes.

    Notes
    -----
    The floating search is Pudil, Novovicova and Kittler's SFFS, and mRMR is by Peng, Long and Ding.

    Examples
    --------
    >>> import numpy as np, pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 4)), columns=list("abcd"))
    >>> frame = frame.assign(copy=2 * frame["b"], label=frame["b"] + frame["d"] > 0)
    >>> dr.SubsetSelector().fit(frame, "label").selected_
    ['b', 'd']
    """

    path_: pd.DataFrame
    _saved: ClassVar[Fields] = {"path": table("size", floats=["score"], tuples=["features"])}

    def __init__(
        self,
        n_features: int | None = None,
        search: str = "forward",
        criterion: str | BaseEstimator = "scatter",
        *,
        columns: Columns | None = None,
        tolerance: float = 0.01,
        target_type: str = "auto",
        scoring: str | Callable[..., float] | None = None,
        n_bins: int = 5,
        sample_rows: int | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.n_features = n_features
        self.search = search
        self.criterion = criterion
        self.columns = columns
        self.tolerance = tolerance
        self.target_type = target_type
        self.scoring = scoring
        self.n_bins = n_bins
        self.sample_rows = sample_rows
        self.random_state = random_state

    @property
    def _kinds(self) -> Any:  # type: ignore[override]
        return FLAT if self._criterion_type() is Inconsistency else NUMBERS

    def _criterion_type(self) -> Any:
        if hasattr(self.criterion, "fit"):
            return CrossValidation
        return _CRITERIA[check_choice("criterion, if not an estimator,", self.criterion, _CRITERIA)]

    def fit(self, X: Data, y: TargetLike | None = None) -> Self:
        """Search for the best subset against `y`, which is a column's name or an array."""
        search = SEARCHES[check_choice("search", self.search, SEARCHES)]
        check_real("tolerance", self.tolerance, least=0, below=1)
        source, names = self._candidates(X, y)
        size = None if self.n_features is None else check_n_features(self.n_features, names)
        self._check_search_size(len(names), size)
        criterion = self._fit_criterion(*with_target(X, source, y), names)
        with one_blas_thread():  # the matrices are small, and threads would only wait
            path = search(criterion, size)
        size = size or best_size(criterion, path, self.tolerance)
        labels = [label_of(source.schema.field(name)) for name in names]
        self.path_ = pd.DataFrame(
            {"size": n, "score": score, "features": tuple(labels[i] for i in subset)}
            | criterion.details(subset)
            for n, (subset, score) in sorted(path.items())
        ).set_index("size")
        self._select(source.schema, y, names, {names[i] for i in path[size][0]})
        return self

    def _check_search_size(self, features: int, size: int | None) -> None:
        """Refuse a search that would take too long, before any row is read."""
        criterion_type = self._criterion_type()
        subsets = 2**features - 1 if size is None else math.comb(features, size)
        if self.search == "exhaustive" and subsets > criterion_type.max_subsets:
            raise LimitError(
                f"An exhaustive search of {features:,} columns would try more than "
                f"{criterion_type.max_subsets:,} subsets. Use search='floating', or fewer columns."
            )
        if self.search == "backward" and features > criterion_type.max_backward_features:
            raise LimitError(
                f"A backward search by this criterion takes at most "
                f"{criterion_type.max_backward_features:,} columns, not {features:,}. "
                "Use search='floating', or fewer columns."
            )

    def _fit_criterion(self, dataset: Dataset, target: str, names: Sequence[str]) -> Criterion:
        """Read the data once, and build the criterion from it."""
        criterion_type, schema = self._criterion_type(), dataset.schema
        if criterion_type in _SAMPLE_ROWS:
            return self._fit_on_sample(dataset, target, names)
        if self.criterion in criteria.DENSITY_CRITERIA:
            if not possible_types(schema, target, self.target_type)[0]:
                raise ParameterError(f"{self.criterion} needs classes. Use 'correlation'.")
            summaries = ClassProducts(names, target), Moments(names, target, MAX_TARGET_GROUPS)
            products, moments = summarize(dataset, *summaries).compute()
            return criterion_type(class_scatter(products), class_kurtoses(moments))
        ordered = criterion_type is criteria.MultipleCorrelation
        summary = scatter_summary(schema, names, target, self.target_type, ordered)
        (filled,) = summary.summarize(dataset).compute()
        return criterion_type(scatter_matrices(filled, ordered))

    def _fit_on_sample(self, dataset: Dataset, target: str, names: Sequence[str]) -> Criterion:
        criterion_type, seed, target_type = (
            self._criterion_type(),
            resolve_seed(self.random_state),
            self.target_type,
        )
        if criterion_type is CrossValidation and is_classifier(self.criterion):
            target_type = "classes"
        elif criterion_type is CrossValidation and is_regressor(self.criterion):
            target_type = "numbers"
        size = _SAMPLE_ROWS[criterion_type] if self.sample_rows is None else self.sample_rows
        bins = check_integer("n_bins", self.n_bins, 2, BINS)
        types = possible_types(dataset.schema, target, target_type)
        sample = {"sample": empty_sample(dataset.schema, names, target, size, seed)}
        (filled,) = (
            for_any_target(types, target, sample).summarize(with_row_offsets(dataset)).compute()
        )
        numeric = filled.is_numeric()
        rows = filled.either["sample"].result()
        if criterion_type is Inconsistency:
            return Inconsistency(rows, names, target, numeric, bins)
        return CrossValidation(
            self.criterion, self.scoring, seed, rows, names, target, numeric, bins
        )

    @property
    def score_(self) -> float:
        return float(self.path_["score"][len(self.selected_)])

    def plot_path(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the score of each size, with the chosen one marked, and return the axes."""
        from matplotlib.ticker import MaxNLocator

        self._require_fitted()
        name = self.criterion if isinstance(self.criterion, str) else type(self.criterion).__name__
        ax = plots.axes(ax, f"Best subset of each size, by {self.search} search", "Features", name)
        ax.plot(self.path_["score"], marker="o", markersize=4)
        ax.plot(len(self.selected_), self.score_, "o", markersize=10, label="chosen")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.legend(frameon=False, loc="lower right")
        return ax

    def _fitted_state(self) -> dict[str, Any]:
        if not isinstance(self.criterion, str) or callable(self.scoring):
            raise PlanError(
                "A selector that holds your own estimator or scorer cannot be saved as JSON. "
                "Keep its selected_ list, or pickle it."
            )
        return super()._fitted_state()


def all_subsets(features: int, size: int) -> Iterator[np.ndarray]:
    """Yield every subset of one size, in lexicographic order, as the rows of small arrays."""
    subsets = itertools.combinations(range(features), size)
    for _ in range(0, math.comb(features, size), _BLOCK_SUBSETS):
        block = itertools.chain.from_iterable(itertools.islice(subsets, _BLOCK_SUBSETS))
        yield np.fromiter(block, np.intp).reshape(-1, size)


def _argmax(scores: np.ndarray, preference: np.ndarray) -> int:
    """The position of the highest score. Ties go to the highest `preference`, then to the first."""
    tied = scores >= scores.max() - _TIE_TOLERANCE * abs(scores.max())
    return int(np.where(tied, preference.round(9), -np.inf).argmax())


def _unselected(criterion: Criterion, subset: Sequence[int]) -> np.ndarray:
    return np.delete(np.arange(len(criterion.relevance)), list(subset))


def _add_best(criterion: Criterion, subset: list[int]) -> tuple[list[int], float]:
    """Add the feature that gives the best score. Returns the new subset and its score."""
    candidates = _unselected(criterion, subset)
    scores = criterion.scores_with(subset, candidates)
    best = _argmax(scores, criterion.relevance[candidates])
    return [*subset, int(candidates[best])], float(scores[best])


def _remove_worst(criterion: Criterion, subset: list[int]) -> tuple[list[int], float]:
    """Remove the feature whose removal costs least. Returns the new subset and its score."""
    scores = criterion.scores_without(subset)
    worst = len(subset) - 1 - _argmax(scores[::-1], -criterion.relevance[subset[::-1]])
    return _with_score(criterion, subset[:worst] + subset[worst + 1 :])


def _with_score(criterion: Criterion, subset: list[int]) -> tuple[list[int], float]:
    return subset, float(criterion.scores(np.array([subset]))[0])


def _penalized_scores(criterion: Criterion, path: SubsetPath) -> np.ndarray:
    return criterion.penalized(np.array([path[size][1] for size in sorted(path)]))


def _should_stop(criterion: Criterion, path: SubsetPath, size: int | None) -> bool:
    """Whether to stop growing: at `size`, or else `_PATIENCE` features past the best size."""
    if len(path) == len(criterion.relevance):
        return True
    if size is not None:
        return len(path) >= size
    return (
        len(path) > _PATIENCE
        and int(_penalized_scores(criterion, path).argmax()) < len(path) - _PATIENCE
    )


def best_size(criterion: Criterion, path: SubsetPath, tolerance: float) -> int:
    """The fewest features whose penalized score is within a share `tolerance` of the best."""
    penalized = _penalized_scores(criterion, path)
    return 1 + int((penalized >= penalized.max() - tolerance * abs(penalized.max())).argmax())


def forward(criterion: Criterion, size: int | None) -> SubsetPath:
    """Sequential forward selection."""
    path = {1: _add_best(criterion, [])}
    while not _should_stop(criterion, path, size):
        path[len(path) + 1] = _add_best(criterion, path[len(path)][0])
    return path


def backward(criterion: Criterion, size: int | None) -> SubsetPath:
    """Sequential backward elimination."""
    features = len(criterion.relevance)
    path = {features: _with_score(criterion, list(range(features)))}
    for current_size in range(features, size or 1, -1):
        path[current_size - 1] = _remove_worst(criterion, path[current_size][0])
    return path


def floating(criterion: Criterion, size: int | None) -> SubsetPath:
    """Sequential floating forward selection (Pudil, Novovicova and Kittler).

    After each addition, remove features for as long as that beats the best subset of that size.
    """
    path: SubsetPath = {}

    def record(subset: list[int], score: float) -> bool:
        known = path.get(len(subset))
        if better := known is None or score > known[1] + _TIE_TOLERANCE * abs(known[1]):
            path[len(subset)] = subset, score
        return better

    current_size, max_size = 0, None if size is None else size + _OVERSHOOT
    while current_size < max(len(path), 1) or not _should_stop(criterion, path, max_size):
        record(*_add_best(criterion, path[current_size][0] if current_size else []))
        current_size += 1
        while current_size > 2 and record(*_remove_worst(criterion, path[current_size][0])):
            current_size -= 1
    return path


def exhaustive(criterion: Criterion, size: int | None) -> SubsetPath:
    features, path = len(criterion.relevance), {}
    for current_size in range(1, features + 1) if size is None else [size]:
        blocks = list(all_subsets(features, current_size))
        scores = np.concatenate([criterion.scores(block) for block in blocks])
        best = _argmax(scores, np.concatenate([criterion.relevance[b].sum(axis=1) for b in blocks]))
        path[current_size] = (
            blocks[best // _BLOCK_SUBSETS][best % _BLOCK_SUBSETS].tolist(),
            float(scores[best]),
        )
    return path


def mrmr(criterion: Criterion, size: int | None) -> SubsetPath:
    """Minimum redundancy, maximum relevance (Peng, Long and Ding).

    Add the feature with the highest relevance less its mean redundancy with those already chosen.
    """
    path: SubsetPath = {}
    subset: list[int] = []
    redundancy = np.zeros(len(criterion.relevance))
    while not (path and _should_stop(criterion, path, size)):
        candidates = _unselected(criterion, subset)
        relevance = criterion.relevance[candidates]
        gains = relevance - redundancy[candidates] / max(len(subset), 1)
        # A constant has no redundancy, but must not come before an informative column.
        best = _argmax(np.where(relevance > 0, gains, -np.inf), relevance)
        subset = [*subset, int(candidates[best])]
        path[len(subset)] = _with_score(criterion, subset)
        redundancy += criterion.redundancy(subset[-1])
    return path


SEARCHES: dict[str, Callable[[Criterion, int | None], SubsetPath]] = {
    search.__name__: search for search in (forward, backward, floating, exhaustive, mrmr)
}
