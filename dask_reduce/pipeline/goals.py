"""What a search's learner is to predict, and how much each row counts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from dask_reduce.core.columns import ORDERED, Kind, kind_of
from dask_reduce.core.numbers import on_axis
from dask_reduce.errors import DataError
from dask_reduce.pipeline.choosing import Job
from dask_reduce.pipeline.recipes import RAW, VERY_LARGE, Features

_MOST_NUMBERED_CLASSES = 20


def rows_by_class(job: Job) -> Mapping[Any, int]:
    """The rows of each class, or nothing if the target is a number."""
    settings, counts = job.settings, job.found.target_counts
    if job.target is None:
        return {}
    ordered = kind_of(field := job.dataset.schema.field(job.target)) in ORDERED
    if settings.learner is not None or settings.metric is not None:
        classes = settings.metric == "auc" if settings.metric else is_classifier(settings.learner)
    else:
        few = 0 < len(counts) <= _MOST_NUMBERED_CLASSES and kind_of(field) is Kind.NUMBER
        classes = not ordered or (few and (len(counts) == 2 or all(v % 1 == 0 for v in counts)))
    if classes and not counts:
        raise DataError(f"The target {job.target!r} looks continuous, so it has no AUC.")
    if not classes and not ordered:
        raise DataError(f"The target {job.target!r} holds {field.type}, so it has no R2.")
    return counts if classes else {}


def goal_of(features: Features, target: str, class_rows: Mapping[Any, int]) -> np.ndarray:
    if class_rows:
        return features.tally(target)[0].astype(np.int64)
    values = features.floats(target, on_axis(features.sample.column(target))[0])
    if not np.isfinite(values).all():
        raise DataError(f"The target {target!r} has infinite values, so it has no R2. Filter them.")
    # In its own spread, since the trees stop early at a gain that does not scale with it.
    values = values - np.median(values)
    values = values / (np.abs(values).max() or 1)
    return values / (values.std() or 1)


def weights_of(features: Features, name: Any) -> np.ndarray:
    rows = np.arange(len(features.sample.keys))
    weights = np.ones(len(rows)) if name is None else features.numbers(str(name), RAW, rows)
    if not (np.all((weights >= 0) & (weights < VERY_LARGE)) and weights.any()):
        raise DataError(f"The weights {name!r} must not be null, negative, infinite or all zero.")
    return weights
