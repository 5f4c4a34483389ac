"""Checking a `Reducer`'s settings, and what they settle before a row is read."""

from numbers import Real
from typing import Any

from sklearn.base import is_classifier, is_regressor

from dask_reduce.cases.drawing import check_weight_column
from dask_reduce.core.checks import one_of, whole_number
from dask_reduce.core.columns import FLAT, NUMBERS, ORDERED, Kind, kind_of, require
from dask_reduce.errors import ParameterError
from dask_reduce.graph.dataset import Dataset
from dask_reduce.pipeline.fates import Fate, matching
from dask_reduce.values.binner import MAX_BINS, require_binner


def check_settings(settings: Any, y: Any) -> None:
    searching = settings.max_loss is not None
    if searching and not (isinstance(settings.max_loss, Real) and 0 < float(settings.max_loss) < 1):
        raise ParameterError(
            f"max_loss must be between 0 and 1, or None, not {settings.max_loss!r}."
        )
    for name in ("group", "time", "learner", "metric"):
        if getattr(settings, name) is not None and not searching:
            raise ParameterError(f"{name} is for measuring the loss, so max_loss must be set.")
    if settings.group is not None and settings.time is not None:
        raise ParameterError("Hold out by either group or time, not both.")
    _check_scoring(settings.learner, settings.metric, y)
    whole_number("baseline_rows", settings.baseline_rows, 100)
    if settings.n_bins is not None:
        whole_number("n_bins", settings.n_bins, 1, MAX_BINS)
    if settings.binner is not None:
        require_binner("binner", settings.binner)._check_for(y)
        if settings.n_bins is not None:
            raise ParameterError("Give either n_bins or binner, which has its own number of bins.")
    if settings.n_rows is not None:
        whole_number("n_rows", settings.n_rows, 1)
    if settings.n_features is not None:
        whole_number("n_features", settings.n_features, 1)
        if y is None:
            raise ParameterError("Choosing the best features needs a target. Give one.")


def _check_scoring(learner: Any, metric: Any, y: Any) -> None:
    if metric is not None:
        one_of("metric", metric, ("auc", "r2"))
    if y is None and (learner is not None or metric is not None):
        raise ParameterError("A learner or a metric needs a target. Give one.")
    if learner is None:
        return
    is_estimator = hasattr(learner, "__sklearn_tags__") and not isinstance(learner, type)
    if not (is_estimator and (is_classifier(learner) or is_regressor(learner))):
        raise ParameterError(f"learner must be a classifier or regressor, not {learner!r}.")
    if metric not in (None, "auc" if is_classifier(learner) else "r2"):
        raise ParameterError(
            f"{type(learner).__name__} cannot be scored by {metric}. "
            "Give a classifier for auc, or a regressor for r2."
        )


def settled_fates(
    settings: Any, source: Dataset, target: str | None, weight: str
) -> dict[str, Fate]:
    """The fates that need no look at the rows. Later rules override earlier ones.

    `weight` names the column that a sample would add.
    """
    schema = source.schema
    chosen = schema.names if settings.columns is None else require(schema, settings.columns)
    fates = {f.name: Fate("kept", "not analysed") for f in schema if kind_of(f) is Kind.OTHER}
    fates |= dict.fromkeys(set(schema.names) - set(chosen), Fate("kept", "keep"))
    fates |= {n: Fate("kept", "hive key") for n in source.origin.hive_keys if n in schema.names}
    fates |= dict.fromkeys(require(schema, settings.group, FLAT), Fate("kept", "group"))
    fates |= dict.fromkeys(require(schema, settings.time, ORDERED), Fate("kept", "time"))
    fates |= dict.fromkeys(matching(schema, settings.exclude), Fate("dropped", "excluded"))
    fates |= dict.fromkeys(matching(schema, settings.keep), Fate("kept", "keep"))
    fates |= dict.fromkeys(require(schema, settings.weights, NUMBERS), Fate("kept", "weights"))
    may_sample = settings.n_rows is not None or (
        settings.max_loss is not None and target is not None
    )
    if may_sample or weight not in fates:
        check_weight_column(schema, weight, settings.weights)
    return fates if target is None else fates | {target: Fate("kept", "target")}
