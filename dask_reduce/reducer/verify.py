"""`verify`: check a reduction again, on labelled rows that its fit never saw."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.base.plan import load, reporting_damage
from dask_reduce.base.target import KeepWeighted
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import require_columns
from dask_reduce.core.params import require_rows
from dask_reduce.engine.dataset import Mapped
from dask_reduce.engine.sources import read
from dask_reduce.errors import DataError, InputTypeError, ParameterError
from dask_reduce.models.inputs import Examples
from dask_reduce.models.metrics import METRICS, Score, Truth
from dask_reduce.reducer.evaluation.evaluator import can_score, score_of
from dask_reduce.reducer.evaluation.holdout import row_hashes
from dask_reduce.reducer.evaluation.saved_models import SavedEvaluator
from dask_reduce.reducer.fates import COMPONENTS, MODEL_INPUTS
from dask_reduce.reducer.quality import Check
from dask_reduce.reducer.reducer import Reducer
from dask_reduce.reducer.transform_step import cast_to_fitted_types, require_same_families
from dask_reduce.sampling.bottom_k_in_memory import SAMPLE_BYTES, bounded_sample
from dask_reduce.terminal import printable
from dask_reduce.typing import Data

_MAX_ROWS, _MAX_CELLS = 500_000, 20_000_000
_MAX_NEW_CLASS_SHARE = 0.05


@dataclass(frozen=True, repr=False)
class Verification:
    """The outcome of :func:`verify`.

    Attributes
    ----------
    passed : bool
        False if a loss is clearly exceeded, or the score has clearly fallen since the fit.
    exceeded, fallen : bool
        Whether a loss is clearly exceeded, and whether the score has clearly fallen.
    checks : pandas.DataFrame
        For each of the fit's limits, both models' scores and the loss, with its 95% interval.
    change : Check
        The reduced table's model at the fit (`before`) and now (`after`).
    rows, sample_rows : int
        The labelled rows, and those of them that were drawn.
    new_class_share : float
        The share of rows of a class that the fit never met. No model can predict those, so they
        are not scored, and beyond 5% the score counts as fallen.

    See Also
    --------
    verify : Returns this, and has an example.
    Quality : The same losses, as measured in the fit.
    """

    limits: tuple[Check, ...]
    change: Check
    rows: int
    sample_rows: int
    new_class_share: float

    @property
    def exceeded(self) -> bool:
        return any(check.low > check.allowed for check in self.limits)

    @property
    def fallen(self) -> bool:
        return self.change.low > self.change.allowed or self.new_class_share > _MAX_NEW_CLASS_SHARE

    @property
    def passed(self) -> bool:
        return not (self.exceeded or self.fallen)

    @property
    def checks(self) -> pd.DataFrame:
        return pd.DataFrame(map(dataclasses.asdict, self.limits))

    @property
    def headline(self) -> str:
        """The outcome, in two or three sentences."""
        worst, change = max(self.limits, key=lambda c: c.high / c.allowed), self.change
        if self.exceeded:
            worst = max(self.limits, key=lambda check: check.low / check.allowed)
        state = "Within" if worst.high <= worst.allowed else "Not clearly beyond"
        sampled = "" if self.sample_rows == self.rows else f", drawn from {self.rows:,}"
        loss = (
            f"{'Beyond' if self.exceeded else state} the allowed loss of {worst.allowed_text}: "
            f"{worst.subject} lost {worst.loss_text}, on {self.sample_rows:,} rows{sampled}."
        )
        score = (
            f"The {change.metric} was {change.before:.4f} at the fit and is {change.after:.4f} now"
        )
        worse = change.low > change.allowed
        text = f"{score}, which is clearly worse. {loss}" if worse else f"{loss} {score}."
        new = f"{self.new_class_share:.2%} of the rows are of new classes, and were not scored. "
        return new + text if self.new_class_share else text

    def __repr__(self) -> str:
        return printable(self.headline)


def verify(reduction: Reducer | str | os.PathLike[str], data: Data) -> Verification:
    """Score the two models of a fit on new labelled rows: that of all the input, and the output's.

    Nothing is trained. One pass draws a uniform sample of up to 500,000 labelled rows, and fewer
    beyond 40 columns; only that is held in memory. Rows of a class that the fit did not score are
    left out. Rows that the fit trained on would favour the first model, so give only new ones.

    Parameters
    ----------
    reduction : Reducer or path
        The output folder of ``dask-reduce run``, a saved plan, or a fitted :class:`Reducer`.
    data : table
        Anything that :func:`read` takes, with the input's columns and its target.

    Returns
    -------
    Verification

    See Also
    --------
    drift : Compares each column with the fit, and needs no labels.
    Reducer : Trains the models that are scored here.

    Examples
    --------
    >>> import numpy as np, pandas as pd, dask_reduce as dr
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 8000))
    >>> frame = pd.DataFrame({"x": x, "late": x > noise})
    >>> reducer = dr.Reducer(max_loss=0.03).fit(frame[:4000], "late")
    >>> dr.verify(reducer, frame[4000:]).passed
    True
    >>> dr.verify(reducer, frame[4000:].assign(x=lambda rows: -rows["x"])).fallen
    True
    """
    reducer = load_reducer(reduction)
    document = reducer.models_.document()
    if reducer.target_ is None:
        raise ParameterError(
            "This reducer was fitted to a target array, so it cannot tell the target of a row. "
            "Fit it with a column's name."
        )
    with reporting_damage("The file of models"):
        saved = SavedEvaluator.from_json(document)
    labels = saved.labels
    needed = {key.column for key in saved.raw_inputs} | {*labels.columns}
    fates = reducer.fates_[~reducer.fates_["reason"].isin(COMPONENTS)]
    fates = fates[fates.index.isin(needed) | fates["reason"].isin(MODEL_INPUTS)]
    dataset = cast_to_fitted_types(fates.assign(action="kept"), read(reducer.as_in_fit(data)))
    names = require_columns(dataset.schema, list(dict.fromkeys([*labels.columns, *fates.index])))
    types = fates["type"].drop(labels.name) if labels.classes else fates["type"]
    require_same_families(dict(types), dataset.schema)
    require_rows(dataset.num_rows)
    if labels.weights is not None:
        dataset = Mapped(dataset, KeepWeighted(labels.weights, labels.name))
    size = min(_MAX_ROWS, _MAX_CELLS // max(len(names), labels.classes))
    sample = bounded_sample(
        dataset, names, size, reducer.seed_, labels.name, max_bytes=2 * SAMPLE_BYTES
    )
    return _score_models(saved, reducer, sample.result().combine_chunks(), sample.rows)


def load_reducer(reduction: Any) -> Reducer:
    """Return a fitted reducer, given one, its plan, or the output folder of a run."""
    if isinstance(reduction, (str, os.PathLike)):
        path = os.fspath(reduction)
        reduction = load(path if path.endswith(".json") else f"{path.rstrip('/')}/plan.json")
    if not isinstance(reduction, Reducer):
        raise InputTypeError(
            f"verify needs a reduction and then the data, not {type(reduction).__name__}."
        )
    reduction._require_fitted()  # noqa: SLF001
    return reduction


def _score_models(
    saved: SavedEvaluator, reducer: Reducer, table: pa.Table, labelled: int
) -> Verification:
    """Score the saved models on `table`, a sample of the `labelled` rows."""
    labels, batch = saved.labels, Batch.of(table, table.schema)
    target, weights = labels.read(batch, strata := labels.strata(batch))
    usable = np.flatnonzero(target >= 0) if labels.classes else np.arange(len(target))
    columns = {key: key.read(batch) for key in saved.raw_inputs}
    units = row_hashes(saved.identity, columns, 0) if saved.identity else np.arange(len(target))
    raw = Examples(columns, target, weights, units).take(usable)
    if not can_score(truth := Truth.of(raw.target, raw.weights, raw.units)):
        raise DataError(
            f"The {len(raw):,} labelled rows of known classes are too few, or too alike, to score."
        )
    reduced = reducer.transform_features(table)
    batch, predictions = Batch.of(reduced, reduced.schema), {}
    for name, models in saved.models.items():
        small = Examples(
            {key: key.read(batch) for key in models[-1].inputs}, target, weights, units
        )
        predictions[name] = models[0].predict(raw), models[-1].predict(small.take(usable))
    checks, scores = [], []
    for limit in saved.limits:
        metric, subgroup = METRICS[limit.metric], limit.subgroup
        before, after = (
            score_of(metric, subgroup, raw, truth, p) for p in predictions[limit.learner]
        )
        if before and after:
            rows = subgroup.name if subgroup else None
            checks.append(
                Check.from_scores(limit.learner, metric, rows, limit.allowed, before, after)
            )
            scores.append(after)
    first = saved.limits[0]
    then_and_now = _as_independent_scores(*saved.score, scores[0])
    change = Check.from_scores(
        first.learner, METRICS[first.metric], None, first.allowed, *then_and_now
    )
    return Verification(tuple(checks), change, labelled, len(target), float(np.mean(strata < 0)))


def _as_independent_scores(value: float, error: float, now: Score) -> tuple[Score, Score]:
    """Put an earlier score and a new one on disjoint units, so that their variances add."""
    units = max(len(now.influence), 2)
    earlier = np.resize([1.0, -1.0], units) * error / math.sqrt(units)
    return (
        Score(value, np.r_[earlier, np.zeros(len(now.influence))]),
        Score(now.value, np.r_[np.zeros(units), now.influence]),
    )
