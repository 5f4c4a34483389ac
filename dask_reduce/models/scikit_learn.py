"""Rows as what a scikit-learn estimator learns from.

Ready-made scikit-learn models, for the sampling commands that take a model by name.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn import ensemble, linear_model, tree
from sklearn.base import clone, is_classifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

from dask_reduce.base.target import Target, require_classes, with_target_and_weights
from dask_reduce.core.arrays import on_axis
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.dtypes import FLAT, NUMBERS, Kind, choose, kind_of, label_of, require
from dask_reduce.core.frames import to_pandas
from dask_reduce.core.grouping import By, canonical
from dask_reduce.core.matrix import one_blas_thread
from dask_reduce.core.params import require_rows
from dask_reduce.engine.casts import settled
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.sources import is_array, read
from dask_reduce.errors import DataError, InputTypeError, LimitError, first_line
from dask_reduce.sampling.bottom_k_out_of_core import StratumCounts, stratum_counts

_ENCODERS = {"ColumnTransformer", "OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
_controller = functools.cache(ThreadpoolController)


@dataclass(frozen=True)
class _HasTarget(By):
    """One stratum for the rows whose target is a finite number, and null for the others."""

    def arrays(self, batch: Batch) -> list[pa.Array]:
        missing = ~np.isfinite(_feature(canonical(batch.stored(self.columns[0]))))
        return [pa.array(np.zeros(batch.num_rows, np.int8), mask=missing)]


@dataclass(frozen=True)
class TrainingTable:
    """A table's features and target, counted by class."""

    #: The table as it was given, and with its target as a column of one type.
    source: Dataset
    dataset: Dataset
    features: list[str]
    target: str
    counts: StratumCounts
    #: For each stratum of `counts`, the rows that can be learnt from.
    sizes: np.ndarray

    @classmethod
    def of(cls, data: Any, y: Any, estimator: Any, columns: Any) -> Self:
        """Takes a pass over the target."""
        if isinstance(estimator, type) or not hasattr(estimator, "__sklearn_tags__"):
            raise InputTypeError(
                f"{estimator!r} is not a scikit-learn estimator. Give an instance of one."
            )
        source = read(data)
        dataset, target, _ = with_target_and_weights(data, source, y)
        require_rows(dataset.num_rows)
        if columns is None:
            columns = _usable(dataset.schema, estimator)
            if is_array(data) and {*source.schema.names} - {*columns, target}:
                raise InputTypeError(
                    "An array argument must be all numbers: no string, or other object, among the "
                    "numbers. Give a frame, or choose columns."
                )
        if not (features := choose(dataset.schema, columns, tuple(Kind), without=[target])):
            raise DataError("There is no number column to learn from. Choose some with columns.")
        dataset = settled(dataset, [target])
        classes = is_classifier(estimator)
        require(dataset.schema, target, FLAT if classes else NUMBERS)
        counts = stratum_counts(dataset, (By if classes else _HasTarget)((target,))).compute()
        strata = counts.strata
        require_rows(strata.rows.sum())
        if classes:
            labels = Target.of_groups(strata)
            labels.require_variation()
            labels.require_discrete()
        sizes = strata.rows * strata.keys[0].is_valid().to_numpy(zero_copy_only=False)
        if not sizes.any():
            require_classes(target, 0)
        return cls(source, dataset, features, target, counts, sizes)

    @property
    def labels(self) -> dict[str, Any]:
        """What the user calls each feature."""
        return {name: label_of(self.dataset.schema.field(name)) for name in self.features}


def _usable(schema: pa.Schema, estimator: Any) -> list[str]:
    """Numbers and flags, or every column for a pipeline that encodes or picks its own."""
    if _ENCODERS & {type(part).__name__ for part in estimator.get_params().values()}:
        return schema.names
    return [f.name for f in schema if kind_of(f) in NUMBERS or pa.types.is_boolean(f.type)]


def features_of(table: pa.Table, labels: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(
        {label: _feature(one_chunk(table.column(name))) for name, label in labels.items()},
        copy=False,
    )


def _feature(array: pa.Array) -> Any:
    """Estimators know NaN, but not infinities, decimals or pandas' nullable types."""
    types, type_ = pa.types, array.type
    inexact = types.is_floating(type_) or types.is_decimal(type_) or types.is_null(type_)
    whole = types.is_integer(type_) or types.is_boolean(type_)
    if not (inexact or (whole and array.null_count)):
        return to_pandas(array)
    values, valid = on_axis(array)
    return np.where(np.isfinite(values) & (valid if len(valid) else True), values, np.nan)


def target_of(table: pa.Table, name: str) -> np.ndarray:
    return np.asarray(_feature(canonical(one_chunk(table.column(name)))))


def seeded(estimator: Any, seed: Sequence[int]) -> Any:
    """An unfitted copy, in which every `random_state` that was left open follows from `seed`."""
    open_ = [
        name
        for name, value in estimator.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    states = np.random.SeedSequence(seed).generate_state(len(open_)) >> 1
    return clone(estimator).set_params(**dict(zip(open_, states.tolist(), strict=True)))


@contextmanager
def running(model: Any) -> Iterator[None]:
    """A model's complaint about its data becomes one of our errors."""
    try:
        yield
    except ValueError as error:
        raise DataError(
            f"{type(model).__name__} failed: {first_line(error)}. "
            "Choose other columns, or a model or pipeline that takes these."
        ) from error


@contextmanager
def one_thread() -> Iterator[None]:
    """Inside a task. Unlike that of BLAS, OpenMP's limit belongs to the calling thread."""
    with one_blas_thread(), _controller().select(user_api="openmp").limit(limits=1):
        yield


#: Each name's regressor and classifier.
MODELS = {
    "boosting": (ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier),
    "forest": (ensemble.RandomForestRegressor, ensemble.RandomForestClassifier),
    "tree": (tree.DecisionTreeRegressor, tree.DecisionTreeClassifier),
    "linear": (linear_model.Ridge, linear_model.LogisticRegression),
}


def model_for(name: str, dataset: Dataset, target: str) -> Any:
    """A classifier or a regressor, as the target calls for. All of them take nulls."""
    regressor, classifier = MODELS[name]
    model = classifier() if _has_classes(dataset, target) else regressor()
    if name == "boosting":
        return model.set_params(early_stopping=False)  # its own split fails on a class of one row
    if name == "linear":
        return make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), model)
    return model.set_params(min_samples_leaf=5)


def _has_classes(dataset: Dataset, target: str) -> bool:
    """This takes a pass over the target."""
    require(dataset.schema, target, FLAT)
    try:
        return Target.of_groups(stratum_counts(dataset, By((target,))).compute().strata).has_classes
    except LimitError:
        return kind_of(dataset.schema.field(target)) not in NUMBERS
