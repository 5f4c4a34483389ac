"""Criteria for a subset search that need the rows themselves, and so use a bounded sample.

`Inconsistency` is a filter criterion, and `CrossValidation` wraps a scikit-learn estimator.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils import get_tags

from dask_reduce.base.target import encode_classes
from dask_reduce.binning.representatives import equal_count_cuts
from dask_reduce.core.batch import one_chunk
from dask_reduce.core.dtypes import ORDERED, kind_of
from dask_reduce.core.grouping import Tally
from dask_reduce.errors import DataError
from dask_reduce.roughsets.consistency import Granules
from dask_reduce.selection import information
from dask_reduce.selection.criteria import Criterion
from dask_reduce.selection.relief import column_as_floats, require_varied_target
from dask_reduce.summaries.bin_totals import bin_codes
from dask_reduce.summaries.target_sums import offsets_from_origin
from dask_reduce.summaries.weighted_points import WeightedPoints

_FOLDS = 3


def _codes(sample: pa.Table, name: str, bins: int) -> np.ndarray:
    """A column as small integers: its equal-count bins or its categories.

    Code 0 holds missing numbers, or the pooled rare categories.
    """
    if kind_of(sample.schema.field(name)) not in ORDERED:
        tally = Tally.of([one_chunk(sample[name])])
        unpooled = information.frequent_categories(tally.counts, 2)
        return (unpooled.cumsum() * unpooled)[tally.codes]
    values = column_as_floats(sample, name)
    points = WeightedPoints.of(values[values == values])
    if information.has_few_values(points):
        bins = information.BINS
    return np.where(values == values, 1 + bin_codes(values, equal_count_cuts(points, bins)), 0)


class _SampleCriterion(Criterion):
    """A criterion on a sample. The features, and a numeric target, are binned into codes."""

    max_subsets = 1 << 12
    # Codes are folded into this many, to bound the contingency table of two features.
    _MAX_CODES = 256

    def __init__(
        self, sample: pa.Table, names: Sequence[str], target: str, numeric: bool, bins: int
    ) -> None:
        if numeric:
            sample = sample.filter(np.isfinite(column_as_floats(sample, target)))
        self.sample, self.codes = sample, [_codes(sample, name, bins) for name in names]
        self.classes = (
            _codes(sample, target, bins) if numeric else encode_classes(sample[target])[0]
        )
        require_varied_target(target, self.classes)
        self.relevance = np.array(
            [information.table_from_codes(c, self.classes).score for c in self.codes]
        )

    def redundancy(self, feature: int) -> np.ndarray:
        given = self.codes[feature] % self._MAX_CODES
        return np.array([information.table_from_codes(codes, given).score for codes in self.codes])

    def details(self, subset: Sequence[int]) -> dict[str, float]:
        return {"sample_rows": len(self.classes)}


class Inconsistency(_SampleCriterion):
    """The share of the majority-class errors that a leave-one-out vote avoids.

    Rows that are equal in the subset's columns vote on each other's class. The plain inconsistency
    rate would fall to 0 on any columns that make these groups small, noise included.
    """

    def __init__(
        self, sample: pa.Table, names: Sequence[str], target: str, numeric: bool, bins: int
    ) -> None:
        super().__init__(sample, names, target, numeric, bins)
        sizes = np.bincount(self.classes)
        # Numbered from rare to common, so that the commoner class wins a tied vote.
        self.classes, self.n_classes = (
            sizes.argsort(kind="stable").argsort()[self.classes],
            len(sizes),
        )
        self.minority = len(self.classes) - int(sizes.max())

    def _granules(self, subset: Any) -> Granules:
        return Granules.of([self.codes[i] for i in subset], self.classes)

    def _score(self, granules: Granules) -> float:
        cells, commonest = granules.cells, self.n_classes - 1
        groups, classes = granules.labels[cells.firsts], self.classes[cells.firsts]
        # A (group, class) cell's key orders by its rows, and then by its class.
        votes = cells.sizes * self.n_classes + classes
        winner, runner_up = np.zeros((2, len(granules.firsts)), np.int64)
        np.maximum.at(winner, groups, votes)
        leads = votes == winner[groups]
        np.maximum.at(runner_up, groups[~leads], votes[~leads])
        wrong = ~leads | (votes - self.n_classes < np.maximum(runner_up[groups], commonest))
        # A vote against the commonest class is sometimes right by chance. Allow two standard
        # deviations for that.
        by_chance = 2 * math.sqrt(2 * cells.sizes[wrong & (classes == commonest)].sum())
        return max(1 - (cells.sizes[wrong].sum() + by_chance) / self.minority, 0.0)

    def scores(self, subsets: np.ndarray) -> np.ndarray:
        return np.array([self._score(self._granules(subset)) for subset in subsets])

    def scores_with(self, subset: Sequence[int], candidates: np.ndarray) -> np.ndarray:
        granules = self._granules(subset)
        return np.array([self._score(granules.refined(self.codes[i])) for i in candidates])

    def penalized(self, path: np.ndarray) -> np.ndarray:
        return path - np.cumsum((1 - path) / math.sqrt(self.minority))

    def details(self, subset: Sequence[int]) -> dict[str, float]:
        granules = self._granules(subset)
        shares = {"inconsistency": granules.inconsistency, "singletons": granules.singletons}
        return shares | super().details(subset)


class CrossValidation(_SampleCriterion):
    """A scikit-learn estimator's mean score over three folds, the same for every subset."""

    def __init__(
        self,
        model: Any,
        scoring: Any,
        seed: int,
        sample: pa.Table,
        names: Sequence[str],
        target: str,
        numeric: bool,
        bins: int,
    ) -> None:
        super().__init__(sample, names, target, numeric, bins)
        self.model, self.scoring, rows = model, scoring, len(self.classes)
        if rows < 2 * _FOLDS:
            raise DataError(f"Cross-validation needs {2 * _FOLDS} rows, but there are only {rows}.")
        self.features = np.column_stack([self._floats(name) for name in names])
        self.constant = (self.features == self.features[0]).all(axis=0)
        self.target = self._floats(target) if numeric else self.classes
        # Stratified folds: shuffle within each class, and assign rows to the folds in turn.
        order = np.lexsort([np.random.default_rng(seed).permutation(rows), self.classes])
        fold = order.argsort() % _FOLDS
        self.folds = [(np.flatnonzero(fold != i), np.flatnonzero(fold == i)) for i in range(_FOLDS)]
        self._score = functools.cache(self._cross_validate)

    def _floats(self, name: str) -> np.ndarray:
        """A column as floats. Missing values take the mean, unless the estimator accepts NaN."""
        origin, values = offsets_from_origin(one_chunk(self.sample[name]))
        known = values == values
        if not (known.any() and get_tags(self.model).input_tags.allow_nan):
            values[~known] = values[known].sum() / max(known.sum(), 1)
        return origin + values

    def _cross_validate(self, subset: tuple[int, ...]) -> float:
        from sklearn.model_selection import cross_val_score  # slow to import

        if self.constant[list(subset)].all():
            return -math.inf  # some estimators would divide by zero
        options = {"cv": self.folds, "scoring": self.scoring, "error_score": "raise"}
        score = cross_val_score(self.model, self.features[:, subset], self.target, **options).mean()
        if not np.isfinite(score):
            raise DataError(
                f"The estimator's score is {score} on a sample of {len(self.target):,} rows. "
                "Raise sample_rows, or choose another scoring."
            )
        return float(score)

    def scores(self, subsets: np.ndarray) -> np.ndarray:
        return np.array([self._score(tuple(sorted(subset))) for subset in subsets.tolist()])

    def penalized(self, path: np.ndarray) -> np.ndarray:
        return path  # held-out scores gain little by chance
