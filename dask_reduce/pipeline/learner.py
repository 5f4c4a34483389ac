"""The model whose score measures a table: scikit-learn's boosted trees, or the user's."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from dask_reduce.cases.training import one_thread, running, seeded

#: The most categories, or values, that the boosted trees tell apart.
_NATIVE_VALUES = 255
#: The trees cannot split on a column with fewer values, and fail if they are left with none.
_LEAF_ROWS = 20
_FOLDS, _PRIOR_ROWS, _ENCODED_CLASSES = 5, 20, 8
MANY_CLASSES = 20
#: With many classes the default trees overshoot from the first round, and learn next to nothing.
_FOR_MANY_CLASSES = {
    "l2_regularization": 10,
    "max_leaf_nodes": 4,
    "max_features": 0.3,
    "learning_rate": 0.2,
    "max_iter": 50,
    "n_iter_no_change": 4,
}
_WORTH_THREADS = 200_000  # values

#: Names with their values, made one at a time so that only the matrix holds them all.
Columns = Iterable[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class Learner:
    """`classes` is 0 for a number target. `categories` gives each category column's size."""

    given: Any
    classes: int
    categories: Mapping[str, int]
    seed: int

    def fit(
        self, names: Sequence[str], columns: Columns, target: np.ndarray, weights: np.ndarray | None
    ) -> "Model":
        native, least = (_NATIVE_VALUES, _LEAF_ROWS) if self.given is None else (0, 1)
        encoded = {name for name in names if self.categories.get(name, 0) > native}
        widths = [self._encoded_width if name in encoded else 1 for name in names]
        places = dict(zip(names, np.cumsum([0, *widths]).tolist(), strict=False))
        flags = np.repeat(
            [name in self.categories and name not in encoded for name in names], widths
        )
        rates, matrix = {}, np.empty((len(target), sum(widths)), order="F")
        for (name, values), width in zip(columns, widths, strict=True):
            if name in encoded:
                rates[name], values = self._rates(values, self.categories[name], target)
            elif np.count_nonzero(~np.isnan(values)) < least:
                values = np.zeros(len(values))
            matrix[:, places[name] : places[name] + width] = values.reshape(len(target), -1)
        if self.given is None and weights is not None:
            for place in np.flatnonzero(~flags):
                _coarsen(matrix[:, place], weights)
        estimator = self._estimator(flags, target)
        argument = None if weights is None else _weight_argument(estimator)
        with running(estimator), _threads(matrix):
            estimator.fit(matrix, target, **{argument: weights} if argument else {})
        return Model(estimator, self.classes, rates, places, sum(widths))

    @property
    def _encoded_width(self) -> int:
        """The target means that stand for a category."""
        return min(self.classes - 1, _ENCODED_CLASSES) if self.classes else 1

    def _estimator(self, categorical: np.ndarray, target: np.ndarray) -> Any:
        if self.given is not None:
            return seeded(self.given, [self.seed])
        kind = HistGradientBoostingClassifier if self.classes else HistGradientBoostingRegressor
        estimator = kind(categorical_features=categorical if categorical.any() else None)
        if self.classes > MANY_CLASSES:
            enough = len(target) >= _LEAF_ROWS * self.classes
            estimator.set_params(**_FOR_MANY_CLASSES, early_stopping=enough)
        if self.classes and 1 in np.bincount(target):  # its own split would fail
            estimator.set_params(early_stopping=False)
        return seeded(estimator, [self.seed])

    def _rates(
        self, codes: np.ndarray, size: int, target: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each category's mean target, null last; and for each row, that in the other folds."""
        goals = target[:, None]
        if self.classes:
            commonest = np.argsort(-np.bincount(target, minlength=self.classes), kind="stable")
            goals = goals == commonest[: self._encoded_width]
        goals, codes = goals - goals.mean(axis=0), np.nan_to_num(codes, nan=size).astype(np.int64)
        folds = np.random.default_rng(self.seed).integers(0, _FOLDS, len(codes))
        cells, shape = folds * (size + 1) + codes, (_FOLDS, size + 1, -1)
        counts = np.bincount(cells, minlength=_FOLDS * (size + 1)).reshape(shape)
        sums = np.stack([np.bincount(cells, g, counts.size) for g in goals.T], 1).reshape(shape)
        rows = counts.sum(axis=0) + _PRIOR_ROWS
        return sums.sum(axis=0) / rows, ((sums.sum(axis=0) - sums) / (rows - counts))[folds, codes]


@dataclass(frozen=True)
class Model:
    estimator: Any
    classes: int
    rates: Mapping[str, np.ndarray]
    #: Where each column starts in a matrix.
    places: Mapping[str, int]
    width: int

    def matrix(self, columns: Columns, rows: int) -> np.ndarray:
        matrix = np.empty((rows, self.width))
        for name, values in columns:
            self.put(matrix, name, values)
        return matrix

    def put(self, matrix: np.ndarray, name: str, values: np.ndarray) -> None:
        block = values[:, None]
        if name in self.rates:
            block = self.rates[name][np.nan_to_num(values, nan=-1).astype(np.int64)]
        matrix[:, self.places[name] : self.places[name] + block.shape[1]] = block

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        """A column of predictions, or one of scores for each class."""
        estimator = self.estimator
        with running(estimator), _threads(matrix):
            if not self.classes:
                return estimator.predict(matrix).reshape(-1, 1)
            scores = (getattr(estimator, "predict_proba", None) or estimator.decision_function)(
                matrix
            )
        every = np.zeros((len(matrix), self.classes))
        every[:, estimator.classes_] = scores if scores.ndim > 1 else np.outer(scores, [-1, 1])
        return every


def _coarsen(values: np.ndarray, weights: np.ndarray) -> None:
    """Move each value to the nearest of as many weighted quantiles as the trees have bins.

    They then cut midway between those, so the model takes raw values too. Left to itself,
    scikit-learn sorts a weighted column once for each of its bins.
    """
    order = values.argsort()[: np.count_nonzero(~np.isnan(values))]
    ascending = values[order]
    if np.count_nonzero(np.diff(ascending)) >= _NATIVE_VALUES:
        running_weight, shares = weights[order].cumsum(), np.arange(0.5, _NATIVE_VALUES)
        centres = ascending[running_weight.searchsorted(shares / len(shares) * running_weight[-1])]
        centres = _with_neighbours(centres, ascending)
        middles = centres[:-1] / 2 + centres[1:] / 2
        sizes = np.diff(ascending.searchsorted(middles, "right"), prepend=0, append=len(order))
        values[order] = centres.repeat(sizes)


def _with_neighbours(centres: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """A value that takes several centres gives its spare ones to the values next to it.

    Otherwise the zeros of a sparse column would swallow its other values.
    """
    centres, repeats = np.unique(centres, return_counts=True)
    above = ascending.searchsorted(centres[repeats > 1], "right")
    below = ascending.searchsorted(centres[repeats > 2]) - 1
    return np.union1d(centres, ascending.take(np.r_[above, below], mode="clip"))


def described(given: Any) -> str:
    if given is None:
        return "histogram gradient boosting"
    return type(given).__name__ + ("" if _weight_argument(given) else ", which takes no weights")


def _weight_argument(estimator: Any) -> str | None:
    """What `fit` calls the rows' weights, if it takes any."""
    if isinstance(estimator, Pipeline):
        step, last = estimator.steps[-1]
        return (inner := _weight_argument(last)) and f"{step}__{inner}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def _threads(matrix: np.ndarray) -> Any:
    return one_thread() if matrix.size < _WORTH_THREADS else contextlib.nullcontext()
