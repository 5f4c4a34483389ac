"""`Detector`, which scores rows and decides which are outliers.

`fit_detector` chooses a model and a threshold from the reference sample. `MarkOutliers` is the step
that drops or flags rows by a detector.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import betaincinv

from dask_reduce.base.target import Target, class_codes, json_labels
from dask_reduce.core.arrays import cached_values_and_mask
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.dtypes import FLAT, NUMBERS, Kind, is_text, kind_of, require_columns
from dask_reduce.engine.step import Edit, Step
from dask_reduce.errors import DataError, InputTypeError, ParameterError
from dask_reduce.outliers.knn import Neighbours
from dask_reduce.outliers.reference import ReferenceColumns, Residuals, offsets
from dask_reduce.outliers.regression import RobustRegression
from dask_reduce.outliers.subgroups import MISSING, VALUE, Subgroups

#: The default threshold for a numeric target, in robust standard deviations.
_DEFAULT_THRESHOLD = 4.0
_CONFIDENCE = 0.95
#: Ranges of scores that are rare among both clean rows and outliers: in standard deviations, and in
#: shares of the neighbours.
_AMBIGUOUS_DEVIATIONS, _AMBIGUOUS_SHARES = (3, 6), (0.4, 0.6)


@dataclass(frozen=True)
class Detector:
    """A fitted model with its threshold, and the classes and subgroups that are exceptions."""

    model: RobustRegression | Neighbours
    threshold: float
    #: What a numeric target is measured from. None if the model compares classes.
    origin: Any
    #: The target's classes, if it has any.
    classes: Sequence[Any]
    #: The codes of the classes whose rows may be outliers. None means all classes.
    unprotected: Sequence[int] | None = None
    groups: Subgroups = field(default_factory=Subgroups)

    def target_values(self, batch: Batch, target: str) -> np.ndarray:
        """The target as class codes or as offsets from `origin`, with NaN where it is missing."""
        if self.origin is None:
            return class_codes(batch.stored(target), self.classes)
        return offsets(batch, [target], [self.origin])[0]

    def residuals(self, batch: Batch, target: str) -> Residuals:
        values = self.target_values(batch, target)
        residuals = self.model.residuals(batch, values)
        residuals.values[np.isnan(values)] = np.nan
        return residuals

    def detect(self, batch: Batch, target: str) -> tuple[np.ndarray, np.ndarray]:
        """Each row's score, NaN where it cannot be scored, and whether the row is an outlier."""
        residuals = self.residuals(batch, target)
        scores = residuals.scores()
        if self.groups.groups and len(rows := np.flatnonzero(scores >= self.threshold)):
            scores[rows] = self.groups.scores(batch.take(rows), residuals.take(rows))
        if self.origin is not None:
            numbers, valid, finite = cached_values_and_mask(batch, target)
            if not finite:
                scores[np.isinf(numbers) & (valid if len(valid) else True)] = np.inf
        outliers = scores >= self.threshold
        if self.unprotected is not None and len(rows := np.flatnonzero(outliers)):
            codes = class_codes(batch.stored(target).take(rows), self.classes)
            outliers[rows] = np.isin(codes, self.unprotected)
        return scores, outliers


class DetectorSettings(NamedTuple):
    """The parameters of `OutlierFilter` that choose and fit the model."""

    method: str
    threshold: float | None
    n_neighbors: int
    n_components: float


def fit_detector(
    rows: pa.Table, names: Sequence[str], target: str, settings: DetectorSettings
) -> tuple[str, Detector]:
    """Fit a detector to the reference rows. Also returns the method, with "auto" resolved."""
    column, method = one_chunk(rows[target]), settings.method
    distinct = Target.of_column(target, column)
    discrete = method == "knn_class" or distinct.has_classes
    if method == "auto" and not discrete and distinct.is_discrete:
        discrete = _acts_as_codes(
            ReferenceColumns.of(rows, names).without_constants(), column, settings.n_neighbors
        )
    classes = []
    if discrete:
        distinct.require_discrete()  # one class is allowed, since a sample can miss a rare class
        classes = json_labels(distinct.values)
    if discrete and method in ("auto", "knn_class"):
        return "knn_class", _fit_class_detector(rows, names, target, classes, settings)
    numbers = ReferenceColumns.of(rows, [target])
    finite = ~np.isnan(numbers.values[:, 0])
    if not finite.any():
        raise DataError(f"The target {target!r} has no finite value. Choose another target.")
    rows, values = rows.filter(finite), numbers.values[finite, 0]
    features = ReferenceColumns.of(rows, names).without_constants()
    model: RobustRegression | Neighbours
    if method == "auto":
        model = _choose_model(features, values, Batch.of(rows, rows.schema), settings.n_neighbors)
        method = "regression" if isinstance(model, RobustRegression) else "knn_target"
    elif method == "knn_target":
        model = Neighbours.fit(features, values, settings.n_neighbors, classes=False)
    else:
        kept = settings.n_components if method == "pca_regression" else None
        model = RobustRegression.fit(features, values, kept)
    threshold = float(settings.threshold or _DEFAULT_THRESHOLD)
    return method, Detector(model, threshold, numbers.origins[0], classes)


def _acts_as_codes(features: ReferenceColumns, target: pa.Array, count: int) -> bool:
    """Whether a numeric target behaves like class codes.

    It does if neighbours often have the same target, but an unequal one is hardly closer than
    chance.
    """
    ranks = pc.rank(target, tiebreaker="dense").to_numpy().astype(float)
    model = Neighbours.fit(features, ranks, count, classes=True)
    near = np.abs(model.search.targets_near(model.places.T, ranks, count) - ranks[:, None])
    shuffled = np.abs(ranks - np.random.default_rng(0).permutation(ranks))
    if np.mean(near == 0) < max(2 * np.mean(shuffled == 0), 0.25):
        return False
    return not near.any() or np.median(near[near > 0]) > np.median(shuffled[shuffled > 0]) / 2


def _fit_class_detector(
    rows: pa.Table,
    names: Sequence[str],
    target: str,
    classes: list[Any],
    settings: DetectorSettings,
) -> Detector:
    """Fit the "knn_class" detector. The default threshold rises with the overlap of the classes."""
    threshold = settings.threshold
    if threshold is not None and threshold > 1:
        raise ParameterError(
            f"For classes, threshold is a share of the neighbours, at most 1, not {threshold!r}."
        )
    codes = class_codes(one_chunk(rows[target]), classes)
    features = ReferenceColumns.of(rows, names).without_constants()
    model = Neighbours.fit(features, codes, settings.n_neighbors, classes=True)
    if threshold is None:
        # Where classes overlap, correct rows also lie among other classes, so more neighbours must
        # disagree.
        scores = model.residuals(Batch.of(rows, rows.schema), codes).scores()
        low, high = _AMBIGUOUS_SHARES
        sizes = np.bincount(codes.astype(int))
        ambiguous = np.bincount(codes.astype(int), (scores >= low) & (scores <= high)) / sizes
        overlap = np.average(ambiguous, weights=np.minimum(sizes, 10 * model.count))
        threshold = min(round(0.65 + 2.5 * overlap, 2), 1)
    return Detector(model, float(threshold), None, classes)


def _choose_model(
    features: ReferenceColumns, target: np.ndarray, rows: Batch, count: int
) -> RobustRegression | Neighbours:
    """Fit both models and return the regression, unless it predicts worse or has heavy-tailed
    noise.
    """
    if len(target) <= count:
        return RobustRegression.fit(features, target, None)
    neighbours = Neighbours.fit(features, target, count, classes=False)
    try:
        linear = RobustRegression.fit(features, target, None)
    except DataError:  # too few rows for the columns
        return neighbours
    scores, (low, high) = linear.residuals(rows, target).scores(), _AMBIGUOUS_DEVIATIONS
    n_ambiguous = np.count_nonzero((scores >= low) & (scores < high))
    close = neighbours.scale is not None and linear.scale <= 1.2 * neighbours.scale
    return linear if close and n_ambiguous <= 2 + 0.02 * len(target) else neighbours


def class_losses(
    codes: np.ndarray, outliers: np.ndarray, max_loss: float, sampled: bool
) -> dict[str, np.ndarray]:
    """Each class's rows, its share of outliers, and whether it might lose more than `max_loss`.

    If the rows are a sample, an upper confidence bound on the share decides.
    """
    rows = np.bincount(codes)
    upper_bound = share = np.bincount(codes, outliers) / rows
    if sampled:  # Clopper and Pearson's upper bound
        upper_bound = np.nan_to_num(
            betaincinv(share * rows + 1, (1 - share) * rows, _CONFIDENCE), nan=1
        )
    return {"rows": rows, "share": share, "protected": upper_bound > max_loss}


@dataclass
class MarkOutliers(Step):
    """Drops the outliers, or marks them in the column `flag`; and writes the column `score`."""

    detector: Detector
    target: str
    flag: str | None
    score: str | None
    #: Whether the target column was added only for this step, which then removes it.
    drop_target: bool = False
    #: The target values of the whole table, if the target is an array and not a column.
    attached: pa.Array | None = None

    def __post_init__(self) -> None:
        names = [*self.detector.model.names, *(c.column for c in self.detector.groups.conditions)]
        if self.attached is None:
            names.append(self.target)
        self.reads = list(dict.fromkeys(names))
        self.writes = [name for name in (self.flag, self.score) if name is not None]
        self.keeps_rows = self.flag is not None

    def output(self, schema: pa.Schema) -> pa.Schema:
        require_columns(schema, self.detector.model.names, NUMBERS)
        for column, part, _ in self.detector.groups.conditions:
            require_columns(
                schema, column, tuple(Kind) if part in (VALUE, MISSING) else (Kind.TIME,)
            )
        labelled = schema
        if self.attached is not None:
            labelled = pa.schema([(self.target, self.attached.type)])
        require_columns(labelled, self.target, FLAT if self.detector.origin is None else NUMBERS)
        self._check_classes(labelled.field(self.target))
        if self.drop_target:
            schema = schema.remove(schema.get_field_index(self.target))
        for name, type_ in ((self.flag, pa.bool_()), (self.score, pa.float64())):
            if name in schema.names:
                raise DataError(f"There is already a column {name!r}. Choose another name.")
            if name is not None:
                schema = schema.append(pa.field(name, type_))
        return schema

    def _check_classes(self, field: pa.Field) -> None:
        """Refuse a target of another type than in fit. All of its classes would count as unseen."""
        texts = {isinstance(label, str) for label in self.detector.classes}
        number = kind_of(field) is Kind.NUMBER
        if (is_text(field.type) and texts == {False}) or (number and texts == {True}):
            raise InputTypeError(
                f"The target holds {field.type}, but in fit it had classes such as "
                f"{self.detector.classes[0]!r}. Give it the same type."
            )

    def edit(self, batch: Batch, state: Any) -> Edit:
        detect = functools.cache(lambda: self.detector.detect(self._labelled(batch), self.target))
        kept = None if self.keeps_rows else np.flatnonzero(~detect()[1])
        return Edit(kept, functools.partial(self._column, detect, kept))

    def _labelled(self, batch: Batch) -> Batch:
        """The batch, with its slice of `attached` as the target column."""
        if self.attached is None:
            return batch
        values = self.attached.slice(batch.start, batch.num_rows)
        return Batch(
            batch.schema,
            batch.num_rows,
            lambda name: values if name == self.target else batch.stored(name),
        )

    def _column(self, detect: Callable[[], Any], kept: np.ndarray | None, name: str) -> pa.Array:
        scores, outliers = detect()
        if name == self.flag:
            return pa.array(outliers)
        return pa.array(scores if kept is None else scores[kept], from_pandas=True)
