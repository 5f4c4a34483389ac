"""Keeping the features that rank best."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

import dask

from dask_reduce.core.checks import one_of
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.features.ranking import METHODS, rank_features
from dask_reduce.features.selector import Selector, how_many, saved_table, table_from


class FeatureFilter(Selector):
    """Keep the features that :func:`rank_features` scores highest, by count or by threshold.

    Passes, memory, error and the rules for nulls are those of the ranking. Columns that the
    method does not take pass through.

    Parameters
    ----------
    method
        One method of :func:`rank_features`.
    n_features
        Keep at most this many.
    threshold
        Drop those that score below this. With neither limit, the better half is kept.
    columns, target_type, sample_rows, random_state
        As in :func:`rank_features`.

    Attributes
    ----------
    selected_ : list
        The features that are kept, in the table's order.
    scores_ : pandas.DataFrame
        The ranking of all features.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [0.3, 0.6, 0.5, 0.2, 0.7, 0.4],
    ...                       "y": [0.7, 0.6, 0.5, 0.9, 0.7, 0.9], "class": list("AAABBB")})
    >>> list(dr.FeatureFilter("t_test", threshold=0.5).fit_transform(frame, "class"))
    ['y', 'class']
    """

    def __init__(
        self,
        method: str = "mutual_info",
        n_features: int | None = None,
        threshold: float | None = None,
        *,
        columns: Any = None,
        target_type: str = "auto",
        sample_rows: int = 10_000,
        random_state: int | None = 0,
    ) -> None:
        self.method = method
        self.n_features = n_features
        self.threshold = threshold
        self.columns = columns
        self.target_type = target_type
        self.sample_rows = sample_rows
        self.random_state = random_state

    @property
    def _kinds(self) -> Any:  # type: ignore[override]
        return METHODS[one_of("method", self.method, METHODS)]

    def _needs_target(self) -> bool:
        return self.method != "entropy"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Rank the features against `y`, which is a column's name or an array."""
        dataset, names = self._candidates(X, y)
        threshold = self.threshold
        if threshold is not None and not (isinstance(threshold, Real) and threshold == threshold):
            raise ParameterError(f"threshold must be a number, not {threshold!r}.")
        count = -(-len(names) // 2) if threshold is None else len(names)
        if self.n_features is not None:
            count = how_many(self.n_features, names)
        # Reading files again would repeat the pass that types a CSV; a Dask target needs its frame.
        data = X if dask.is_dask_collection(y) else dataset
        scores = rank_features(
            data,
            y,
            self.method,
            names,
            target_type=self.target_type,
            sample_rows=self.sample_rows,
            random_state=self.random_state,
        ).compute()
        best = scores["score"][:count]
        if threshold is not None and best.iloc[0] < threshold:
            raise DataError(
                f"No feature reaches the threshold {threshold}: the best is {best.index[0]!r}, "
                f"with {best.iloc[0]:.4g}. Lower the threshold."
            )
        kept = best.index if threshold is None else best.index[best >= threshold]
        self.scores_ = scores
        self._select(dataset.schema, y, names, set(map(str, kept)))
        return self

    def _fitted_state(self) -> dict[str, Any]:
        return super()._fitted_state() | {"scores": saved_table(self.scores_)}

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        floats = set(state["scores"]) - {"feature", "sample_rows"}
        self.scores_ = table_from(state["scores"], "feature", dict.fromkeys(floats, float))
