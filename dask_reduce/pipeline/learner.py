"""The model whose score measures a table: scikit-learn's boosted trees, or the user's."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.utils.validation import has_fit_parameter

from dask_reduce.cases.training import one_thread, running, seeded

#: The most categories that the boosted trees take as such.
_NATIVE_CATEGORIES = 255
_FOLDS, _PRIOR_ROWS, _ENCODED_CLASSES = 5, 20, 8
_WORTH_THREADS = 200_000  # values


@dataclass(frozen=True)
class Learner:
    """`classes` is 0 for a number target. `categories` gives each category column's size."""

    given: Any
    classes: int
    categories: Mapping[str, int]
    seed: int

    def __str__(self) -> str:
        return "histogram gradient boosting" if self.given is None else type(self.given).__name__

    def fit(
        self, columns: Mapping[str, np.ndarray], target: np.ndarray, weights: np.ndarray | None
    ) -> "Model":
        native = _NATIVE_CATEGORIES if self.given is None else 0
        rates, blocks = {}, []
        for name, values in columns.items():
            if self.categories.get(name, 0) > native:
                rates[name], values = self._rates(values, self.categories[name], target)
            blocks.append(values.reshape(len(target), -1))
        widths = [block.shape[1] for block in blocks]
        flags = np.repeat(
            [name in self.categories and name not in rates for name in columns], widths
        )
        estimator = self._estimator(flags, target)
        weighted = weights is not None and has_fit_parameter(estimator, "sample_weight")
        matrix = np.concatenate([block.T for block in blocks]).T
        with running(estimator), _threads(matrix):
            estimator.fit(matrix, target, **{"sample_weight": weights} if weighted else {})
        places = dict(zip(columns, np.cumsum([0, *widths]).tolist(), strict=False))
        return Model(estimator, self.classes, rates, places, sum(widths))

    def _estimator(self, categorical: np.ndarray, target: np.ndarray) -> Any:
        if self.given is not None:
            return seeded(self.given, [self.seed])
        kind = HistGradientBoostingClassifier if self.classes else HistGradientBoostingRegressor
        estimator = kind(categorical_features=categorical if categorical.any() else None)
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
            goals = goals == commonest[: min(self.classes - 1, _ENCODED_CLASSES)]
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

    def matrix(self, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        matrix = np.empty((len(next(iter(columns.values()))), self.width))
        for name, values in columns.items():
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


def _threads(matrix: np.ndarray) -> Any:
    return one_thread() if matrix.size < _WORTH_THREADS else contextlib.nullcontext()
