"""Choosing the features that are best together.

Ways through the subsets. Each gives the best subset that it finds of each size.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor

from dask_reduce.base import plots
from dask_reduce.base.plan import Fields, table
from dask_reduce.base.target import with_target
from dask_reduce.core.dtypes import FLAT, NUMBERS, label_of
from dask_reduce.core.matrix import one_blas_thread
from dask_reduce.core.params import one_of, real_number, whole_number
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize
from dask_reduce.errors import LimitError, ParameterError, PlanError
from dask_reduce.sampling.bottom_k_in_memory import numbered
from dask_reduce.sampling.random_keys import seed_of
from dask_reduce.selection import criteria
from dask_reduce.selection.by_target import MOST_GROUPS, possible_types, settling
from dask_reduce.selection.criteria import Criterion
from dask_reduce.selection.information import BINS
from dask_reduce.selection.relief import sample_of
from dask_reduce.selection.sample_criteria import CrossValidation, Inconsistency
from dask_reduce.selection.scatter import (
    ClassProducts,
    class_scatter_of,
    kurtoses_of,
    scatter_of,
    scatter_summary,
)
from dask_reduce.selection.selector import Selector, how_many
from dask_reduce.summaries.moments import Moments

#: For each size, a subset and its score.
Path = dict[int, tuple[list[int], float]]

_CRITERIA: dict[str, Any] = {
    **criteria.OF_SCATTER,
    **criteria.OF_DENSITIES,
    "inconsistency": Inconsistency,
}
_SAMPLE_ROWS = {Inconsistency: 50_000, CrossValidation: 5000}
_TIED = 1e-9  # scores this close differ by rounding, which depends on the partitions
_PATIENCE = 5  # sizes past the best one
_OVERSHOOT = 2
_BLOCK = 1 << 15  # subsets


class SubsetSelector(Selector):
    """Search for the subset of features that is best together.

    One pass; the search then runs on the merged summary. Memory grows with the square of the
    columns, of which there may be 6,000. Rows without a target are left out. A missing or
    infinite number takes its column's mean, but is a value of its own for "inconsistency".

    Parameters
    ----------
    n_features
        How many to keep. By default, the fewest whose score is within `tolerance` of the best,
        once what noise columns could add is taken off.
    search
        "forward"; "backward" (from at most 1,000 columns for "scatter" and "correlation", else
        128); "floating", which may undo earlier choices; "exhaustive" (at most 1,048,576 subsets,
        or 4,096 on a sample); or "mrmr", which orders by relevance less redundancy.
    criterion
        Exact, on all rows: "scatter" is tr(Sw^-1 Sb); "wilks" is -ln(det Sw / det St);
        "correlation" is the multiple correlation; "bhattacharyya" and "divergence" also see
        differences in spread, between at most 100 classes, but count them less in a column whose
        kurtosis is above 9. On a sample: "inconsistency", which takes categories too; or a
        scikit-learn estimator, cross-validated in three folds.
    columns
        By default, every column that the criterion takes. Other columns pass through.
    tolerance
        The share of the best score that may be given up for fewer features.
    target_type
        As in :func:`rank_features`. A classifier or a regressor settles it.
    scoring
        For an estimator, as in scikit-learn.
    n_bins
        On a sample, the equal-count bins for each number column.
    sample_rows, random_state
        The sample's most rows, by default 50,000 or for an estimator 5,000; and its seed.

    Attributes
    ----------
    selected_ : list
        The features that are kept, in the table's order.
    score_ : float
        Their score.
    path_ : pandas.DataFrame
        For each size that was tried, the best ``score`` and its ``features``, in the order that
        they were added. With a sample, also ``sample_rows``.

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
        criterion: Any = "scatter",
        *,
        columns: Any = None,
        tolerance: float = 0.01,
        target_type: str = "auto",
        scoring: Any = None,
        n_bins: int = 5,
        sample_rows: int | None = None,
        random_state: int | None = 0,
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
        return FLAT if self._judge() is Inconsistency else NUMBERS

    def _judge(self) -> Any:
        if hasattr(self.criterion, "fit"):
            return CrossValidation
        return _CRITERIA[one_of("criterion, if not an estimator,", self.criterion, _CRITERIA)]

    def fit(self, X: Any, y: Any = None) -> Self:
        """Search for the best subset against `y`, which is a column's name or an array."""
        search = SEARCHES[one_of("search", self.search, SEARCHES)]
        real_number("tolerance", self.tolerance, least=0, below=1)
        source, names = self._candidates(X, y)
        size = None if self.n_features is None else how_many(self.n_features, names)
        self._check_work(len(names), size)
        criterion = self._measure(*with_target(X, source, y), names)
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

    def _check_work(self, features: int, size: int | None) -> None:
        judge = self._judge()
        subsets = 2**features - 1 if size is None else math.comb(features, size)
        if self.search == "exhaustive" and subsets > judge.most_subsets:
            raise LimitError(
                f"An exhaustive search of {features:,} columns would try more than "
                f"{judge.most_subsets:,} subsets. Use search='floating', or fewer columns."
            )
        if self.search == "backward" and features > judge.most_backward:
            raise LimitError(
                f"A backward search by this criterion takes at most {judge.most_backward:,} "
                f"columns, not {features:,}. Use search='floating', or fewer columns."
            )

    def _measure(self, dataset: Dataset, target: str, names: Sequence[str]) -> Criterion:
        judge, schema = self._judge(), dataset.schema
        if judge in _SAMPLE_ROWS:
            return self._on_sample(dataset, target, names)
        if self.criterion in criteria.OF_DENSITIES:
            if not possible_types(schema, target, self.target_type)[0]:
                raise ParameterError(f"{self.criterion} needs classes. Use 'correlation'.")
            summaries = ClassProducts(names, target), Moments(names, target, MOST_GROUPS)
            products, moments = summarize(dataset, *summaries).compute()
            return judge(class_scatter_of(products), kurtoses_of(moments))
        ordered = judge is criteria.MultipleCorrelation
        summary = scatter_summary(schema, names, target, self.target_type, ordered)
        (seen,) = summary.summarize(dataset).compute()
        return judge(scatter_of(seen, ordered))

    def _on_sample(self, dataset: Dataset, target: str, names: Sequence[str]) -> Criterion:
        judge, seed, target_type = self._judge(), seed_of(self.random_state), self.target_type
        if judge is CrossValidation and is_classifier(self.criterion):
            target_type = "classes"
        elif judge is CrossValidation and is_regressor(self.criterion):
            target_type = "numbers"
        size = _SAMPLE_ROWS[judge] if self.sample_rows is None else self.sample_rows
        bins = whole_number("n_bins", self.n_bins, 2, BINS)
        types = possible_types(dataset.schema, target, target_type)
        sample = {"sample": sample_of(dataset.schema, names, target, size, seed)}
        (seen,) = settling(types, target, sample).summarize(numbered(dataset)).compute()
        measured = seen.is_measured()
        rows = seen.either["sample"].result()
        if judge is Inconsistency:
            return Inconsistency(rows, names, target, measured, bins)
        return CrossValidation(
            self.criterion, self.scoring, seed, rows, names, target, measured, bins
        )

    @property
    def score_(self) -> float:
        return float(self.path_["score"][len(self.selected_)])

    def plot_path(self, ax: Any = None) -> Any:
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
    """Every subset of one size, in lexical order, some thousands at a time."""
    subsets = itertools.combinations(range(features), size)
    for _ in range(0, math.comb(features, size), _BLOCK):
        block = itertools.chain.from_iterable(itertools.islice(subsets, _BLOCK))
        yield np.fromiter(block, np.intp).reshape(-1, size)


def _best(scores: np.ndarray, preference: np.ndarray) -> int:
    """The highest score. Of tied ones, the most preferred, and then the first."""
    tied = scores >= scores.max() - _TIED * abs(scores.max())
    return int(np.where(tied, preference.round(9), -np.inf).argmax())


def _others(criterion: Criterion, subset: Sequence[int]) -> np.ndarray:
    return np.delete(np.arange(len(criterion.relevance)), list(subset))


def _grown(criterion: Criterion, subset: list[int]) -> tuple[list[int], float]:
    candidates = _others(criterion, subset)
    scores = criterion.added(subset, candidates)
    best = _best(scores, criterion.relevance[candidates])
    return [*subset, int(candidates[best])], float(scores[best])


def _shrunk(criterion: Criterion, subset: list[int]) -> tuple[list[int], float]:
    scores = criterion.removed(subset)
    worst = len(subset) - 1 - _best(scores[::-1], -criterion.relevance[subset[::-1]])
    return _scored(criterion, subset[:worst] + subset[worst + 1 :])


def _scored(criterion: Criterion, subset: list[int]) -> tuple[list[int], float]:
    return subset, float(criterion.scores(np.array([subset]))[0])


def _merits(criterion: Criterion, path: Path) -> np.ndarray:
    return criterion.merits(np.array([path[size][1] for size in sorted(path)]))


def _far_enough(criterion: Criterion, path: Path, size: int | None) -> bool:
    """Without a size, growing stops a few features after the merit has stopped rising."""
    if len(path) == len(criterion.relevance):
        return True
    if size is not None:
        return len(path) >= size
    return len(path) > _PATIENCE and int(_merits(criterion, path).argmax()) < len(path) - _PATIENCE


def best_size(criterion: Criterion, path: Path, tolerance: float) -> int:
    """The fewest features whose merit is within a share `tolerance` of the best."""
    merits = _merits(criterion, path)
    return 1 + int((merits >= merits.max() - tolerance * abs(merits.max())).argmax())


def forward(criterion: Criterion, size: int | None) -> Path:
    path = {1: _grown(criterion, [])}
    while not _far_enough(criterion, path, size):
        path[len(path) + 1] = _grown(criterion, path[len(path)][0])
    return path


def backward(criterion: Criterion, size: int | None) -> Path:
    features = len(criterion.relevance)
    path = {features: _scored(criterion, list(range(features)))}
    for now in range(features, size or 1, -1):
        path[now - 1] = _shrunk(criterion, path[now][0])
    return path


def floating(criterion: Criterion, size: int | None) -> Path:
    """Pudil's search: after each step forward, step back for as long as that sets a record."""
    path: Path = {}

    def record(subset: list[int], score: float) -> bool:
        known = path.get(len(subset))
        if better := known is None or score > known[1] + _TIED * abs(known[1]):
            path[len(subset)] = subset, score
        return better

    now, max_size = 0, None if size is None else size + _OVERSHOOT
    while now < max(len(path), 1) or not _far_enough(criterion, path, max_size):
        record(*_grown(criterion, path[now][0] if now else []))
        now += 1
        while now > 2 and record(*_shrunk(criterion, path[now][0])):
            now -= 1
    return path


def exhaustive(criterion: Criterion, size: int | None) -> Path:
    features, path = len(criterion.relevance), {}
    for now in range(1, features + 1) if size is None else [size]:
        blocks = list(all_subsets(features, now))
        scores = np.concatenate([criterion.scores(block) for block in blocks])
        best = _best(scores, np.concatenate([criterion.relevance[b].sum(axis=1) for b in blocks]))
        path[now] = blocks[best // _BLOCK][best % _BLOCK].tolist(), float(scores[best])
    return path


def mrmr(criterion: Criterion, size: int | None) -> Path:
    """Peng's order: the most relevance, less the mean redundancy with those already chosen."""
    path: Path = {}
    subset: list[int] = []
    redundancy = np.zeros(len(criterion.relevance))
    while not (path and _far_enough(criterion, path, size)):
        candidates = _others(criterion, subset)
        relevance = criterion.relevance[candidates]
        gains = relevance - redundancy[candidates] / max(len(subset), 1)
        # A constant is redundant with nothing, but must not come before a column that tells.
        best = _best(np.where(relevance > 0, gains, -np.inf), relevance)
        subset = [*subset, int(candidates[best])]
        path[len(subset)] = _scored(criterion, subset)
        redundancy += criterion.redundancy(subset[-1])
    return path


SEARCHES: dict[str, Callable[[Criterion, int | None], Path]] = {
    search.__name__: search for search in (forward, backward, floating, exhaustive, mrmr)
}
