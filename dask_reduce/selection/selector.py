"""`Selector`, the base of the estimators that drop columns, and `FeatureFilter`, the simplest."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

import dask
import numpy as np
import pyarrow as pa

from dask_reduce.base.estimator import Transformer
from dask_reduce.base.plan import Field, Fields, table
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import require_columns, subschema
from dask_reduce.core.params import check_choice, check_integer, check_real
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.step import Edit, Step
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.selection.ranking import METHODS, rank_features
from dask_reduce.typing import Columns, Data, Seed, TargetLike


class Selector(Transformer):
    """A transformer that drops the candidate columns not in `selected_`. Others pass through."""

    selected_: list[Any]
    _saved: ClassVar[Fields] = {"selected": Field(list)}

    def _needs_target(self) -> bool:
        return True

    def _candidates(self, X: Any, y: Any) -> tuple[Dataset, list[str]]:
        """Open the input, and return it with the names of the columns to choose from."""
        if y is None and self._needs_target():
            raise ParameterError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. "
                "Give a column's name, or an array."
            )
        dataset, names = self._open(X, y)
        if not names:
            kinds = " or ".join(kind.value for kind in self._kinds)
            raise DataError(f"There is no {kinds} column to choose from.")
        return dataset, names

    def _select(
        self, schema: pa.Schema, y: Any, names: Sequence[str], kept: Collection[str]
    ) -> None:
        """Finish a fit that keeps the columns `kept` out of the candidates `names`."""
        self._mark_fitted(schema, y, names)
        self.selected_ = [label for label in self._labels if str(label) in kept]

    def get_support(self, indices: bool = False) -> np.ndarray:
        """Which of `feature_names_in_` are in the output: a mask, or their positions."""
        self._require_fitted()
        dropped = set(self._labels) - set(self.selected_)
        mask = np.array([label not in dropped for label in self._input_labels])
        return np.flatnonzero(mask) if indices else mask

    def step(self) -> Step:
        kept = [str(label) for label in self.selected_]
        return Drop({str(label) for label in self._labels}.difference(kept), kept)

    def _check_loaded(self) -> None:
        if not set(self.selected_) <= set(self._labels):
            raise ValueError("a selected column is not among those used")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self._needs_target()
        return tags


class FeatureFilter(Selector):
    """Keep the features that :func:`rank_features` scores highest, by count or by threshold.

    Passes, memory, error and the rules for nulls are those of the ranking. Columns that the
    method does not take pass through.

    Parameters
    ----------
    method : str, default="mutual_info"
        One method of :func:`rank_features`.
    n_features : int, default=None
        Keep at most this many.
    threshold : float, default=None
        Drop those that score below this. With neither limit, the better half is kept.
    columns : column label or list of them, default=None
        By default, every column that the method takes.
    target_type : {"auto", "classes", "numbers"}, default="auto"
        As in :func:`rank_features`.
    sample_rows : int, default=10000
        The most rows in the sample of "relief" and "entropy".
    random_state : int or None, default=0
        The seed of the sample.

    Attributes
    ----------
    selected_ : list
        The features that are kept, in the table's order.
    scores_ : pandas.DataFrame
        The ranking of all features.

    See Also
    --------
    rank_features : Score each feature on its own.
    RedundancyFilter : Drop columns that are correlated with another.
    SubsetSelector : Search for the features that are best together.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [0.3, 0.6, 0.5, 0.2, 0.7, 0.4],
    ...                       "y": [0.7, 0.6, 0.5, 0.9, 0.7, 0.9], "class": list("AAABBB")})
    >>> list(dr.FeatureFilter("t_test", threshold=0.5).fit_transform(frame, "class"))
    ['y', 'class']
    """

    _saved: ClassVar[Fields] = {
        "scores": table("feature", floats=lambda name: name != "sample_rows")
    }

    def __init__(
        self,
        method: str = "mutual_info",
        n_features: int | None = None,
        threshold: float | None = None,
        *,
        columns: Columns | None = None,
        target_type: str = "auto",
        sample_rows: int = 10_000,
        random_state: Seed = 0,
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
        return METHODS[check_choice("method", self.method, METHODS)]

    def _needs_target(self) -> bool:
        return self.method != "entropy"

    def fit(self, X: Data, y: TargetLike | None = None) -> Self:
        """Rank the features against `y`, which is a column's name or an array."""
        dataset, names = self._candidates(X, y)
        threshold = self.threshold
        if threshold is not None:
            check_real("threshold", threshold, least=-np.inf, most=np.inf)
        count = (len(names) + 1) // 2 if threshold is None else len(names)
        if self.n_features is not None:
            count = check_n_features(self.n_features, names)
        # Reuse the dataset, since opening a CSV again repeats the pass that infers its types. A
        # Dask target needs the original frame.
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


def check_n_features(n_features: Any, names: Sequence[str]) -> int:
    """Return `n_features`, after checking it against the number of candidates."""
    if check_integer("n_features", n_features, 1) > len(names):
        raise ParameterError(
            f"n_features is {n_features}, but there are only {len(names)} feature(s). Lower it."
        )
    return int(n_features)


class Drop(Step):
    """Removes the `dropped` columns if they are present, and requires the `kept` columns."""

    def __init__(self, dropped: Collection[str], kept: Sequence[str]) -> None:
        self.dropped, self.kept = dropped, kept

    def output(self, schema: pa.Schema) -> pa.Schema:
        require_columns(schema, self.kept)
        return subschema(schema, (name for name in schema.names if name not in self.dropped))

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit()
