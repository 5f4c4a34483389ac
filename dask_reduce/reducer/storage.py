"""Reduce a table without a target, by rounding its floats. Read `round_floats` first.

No model can show that a column or a row is unneeded, and the original may be deleted, so only
floats change. They are rounded and not binned, because rounding has the same error on later rows of
any range.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from dask_reduce.binning.base import LABEL_OUTPUTS
from dask_reduce.binning.bins import Bins
from dask_reduce.binning.methods.rounder import MAX_PLACES, Rounder
from dask_reduce.binning.transform import Unbin
from dask_reduce.core.arrays import values_and_mask
from dask_reduce.core.batch import Batch
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.step import Step, apply_edit
from dask_reduce.io.footers import UNNAMED_INDEX
from dask_reduce.reducer.evaluation.features import looks_like_time
from dask_reduce.reducer.fit_state import FitContext, Reduction
from dask_reduce.reducer.quality import Quality
from dask_reduce.summaries.summary import Summary
from dask_reduce.summaries.weighted_points import WeightedPoints

_MIN_VALUES = 100
_WIDE_FLOATS = pa.float32(), pa.float64()
#: A normal distribution's interquartile range, in standard deviations.
_QUARTILE_RANGE = 1.349


def round_floats(context: FitContext, reduction: Reduction) -> None:
    """Choose each column's rounding from its sketch, then measure the errors on all rows.

    A column whose error is too large gets one more digit, and the pass is repeated.
    """
    config = context.config
    assert config.max_loss is not None
    chosen = reduction.features if config.n_bins is None and config.binner is None else []
    exponents = {
        name: exponent
        for name in chosen
        if (exponent := _rounding_exponent(context, name)) is not None
    }
    while True:
        tried = _with_rounding(context, reduction, exponents)
        errors = _measure_errors(context, tried)
        # Values that lie halfway between two multiples err more than the sketch predicts.
        too_coarse = [name for name in exponents if not _is_allowed(context, name, *errors[name])]
        if not too_coarse:
            break
        exponents |= {name: exponents[name] - 1 for name in too_coarse}
        exponents = {
            name: exponent for name, exponent in exponents.items() if exponent >= -MAX_PLACES
        }
    final = _with_rounding(
        context, reduction, {name: exponents[name] for name in exponents if errors[name][1]}
    )
    reduction.fates, reduction.binner = final.fates, final.binner
    changed = {name: pair for name, pair in errors.items() if pair[1]}
    loss = max((changed[name][0] for name in changed if name not in config.tolerance), default=0.0)
    reduction.quality = Quality(
        "within" if loss <= config.max_loss else "missed",
        "variance explained",
        config.max_loss,
        learner="",
        holdout="none",
        baseline_rows=context.screening.rows,
        validation_rows=0,
        test_rows=context.screening.rows,
        settings=config.fixed,
        baseline=1.0,
        loss=loss,
        interval=(loss, loss),
        input_rows=context.screening.rows,
        column_errors=tuple((name, *pair) for name, pair in changed.items()),
    )


def _rounding_exponent(context: FitContext, name: str) -> int | None:
    """The power of ten to round a column to, or None to leave it unchanged."""
    config, points = context.config, context.screening.features.get(name)
    if not (points and points.count and config.may_bin(name)):
        return None
    if name in config.tolerance:
        step = 2 * config.tolerance[name]
    elif is_measurement(context, name):
        # The squared error of rounding averages a twelfth of the step's square.
        step = math.sqrt(12 * (config.max_loss or 0)) * _robust_deviation(points)
    else:
        return None
    if not 10.0**-MAX_PLACES <= step < math.inf:
        return None
    return min(math.floor(math.log10(step)), MAX_PLACES)


def is_measurement(context: FitContext, name: str) -> bool:
    """Whether a float column may be rounded without a tolerance from the user.

    Whole floats are often keys or counts, and the spread of times does not show what precision they
    need, so neither counts as a measurement.
    """
    points, type_ = context.screening.features.get(name), context.dataset.schema.field(name).type
    if not points or type_ not in _WIDE_FLOATS or UNNAMED_INDEX.fullmatch(name):
        return False
    is_fractional = bool((points.values % 1).any())
    return (
        points.count >= _MIN_VALUES and is_fractional and not looks_like_time(name, points.values)
    )


def _robust_deviation(points: WeightedPoints) -> float:
    """The smaller of the standard deviation and its estimate from the interquartile range.

    A few outliers would otherwise inflate it until all ordinary values round to the same one.
    """
    unit = np.abs(points.values).max()
    scaled = points.values / unit
    deviation = math.sqrt(np.cov(scaled, aweights=points.weights, bias=True)) * unit
    # One very common value, such as zero, would hide the spread of the others.
    others = np.where(points.weights > points.count / 4, 0, points.weights).cumsum()
    first, third = points.values[others.searchsorted(others[-1] * np.array([0.25, 0.75]))]
    return float(min(deviation, (third - first) / _QUARTILE_RANGE))


def _is_allowed(context: FitContext, name: str, share: float, worst: float) -> bool:
    """Whether a column's worst error is within its tolerance or, without one, `max_loss` holds."""
    tolerance = context.config.tolerance.get(name)
    return share <= (context.config.max_loss or 0) if tolerance is None else worst <= tolerance


def _with_rounding(
    context: FitContext, reduction: Reduction, exponents: Mapping[str, int]
) -> Reduction:
    """A copy of `reduction` that also rounds these columns."""
    result = replace(reduction, fates=dict(reduction.fates))
    if exponents:
        rounder = Rounder(dict(exponents))
        rounder.adopt(context.dataset.schema, None, dict.fromkeys(exponents, Bins()))
        result.set_binner(rounder)
    return result


def _measure_errors(context: FitContext, reduction: Reduction) -> dict[str, tuple[float, float]]:
    """Return each changed column's share of variance lost, and its worst error. It takes a pass."""
    features = context.screening.features
    changed = [
        name for name in features if reduction.fates[name].action in ("binned", "compressed")
    ]
    if not changed:
        return {}
    steps = list(reduction.steps)
    if (
        reduction.binned and reduction.binner.output in LABEL_OUTPUTS
        # A bin's code or label decodes to the bin's mean.
    ):
        steps.append(Unbin(reduction.binner.bins_, reduction.binner.output))
    if reduction.pca is not None:
        steps.append(reduction.pca.inverse_step())
    points = {name: features[name] for name in changed}
    (errors,) = summarize(
        context.dataset, _ReconstructionErrors(points, steps), label="refine"
    ).compute()
    return errors.result()


class _ReconstructionErrors(Summary):
    """The errors of some columns after `steps`, which transform them and then transform back."""

    def __init__(self, points: Mapping[str, WeightedPoints | None], steps: Sequence[Step]) -> None:
        self.columns, self.steps = list(points), steps
        known = [p.values.astype(float) if p and p.count else np.zeros(1) for p in points.values()]
        #: Sums are of `(value - origin) / unit`, so that they neither cancel nor overflow.
        self.origins = np.array([values[len(values) // 2] for values in known])
        self.units = np.array([values[-1] / 2 - values[0] / 2 or 1 for values in known])
        #: For each column: the count, the sum, the sum of squares, and that of squared errors.
        self.sums, self.worst = np.zeros((len(points), 4)), np.zeros(len(points))

    def update(self, batch: Batch) -> None:
        # A step may release the columns of its batch, so they are held here.
        columns = {name: batch[name] for name in self.columns}
        schema = pa.schema(batch.schema.field(name) for name in self.columns)
        after = Batch(schema, batch.num_rows, columns.__getitem__)
        for step in self.steps:
            after = apply_edit(step, step.output(after.schema), after, step.edit(after, None))
        for i, name in enumerate(self.columns):
            before, restored = _as_floats(columns[name]), _as_floats(after[name])
            finite = np.isfinite(before)
            before, restored = before[finite], restored[finite]
            errors = np.abs(np.where(np.isnan(restored), self.origins[i], restored) - before)
            scaled, missed = (before - self.origins[i]) / self.units[i], errors / self.units[i]
            self.sums[i] += len(scaled), scaled.sum(), (scaled**2).sum(), (missed**2).sum()
            self.worst[i] = errors.max(initial=self.worst[i])

    def merge(self, other: Self) -> None:
        self.sums, self.worst = self.sums + other.sums, np.maximum(self.worst, other.worst)

    def result(self) -> dict[str, tuple[float, float]]:
        count, total, squares, lost = self.sums.T
        spread = squares - total**2 / np.maximum(count, 1)
        shares = np.divide(lost, spread, out=(lost > 0) * 1.0, where=spread > 0)
        pairs = zip(shares.tolist(), self.worst.tolist(), strict=True)
        return dict(zip(self.columns, pairs, strict=True))


def _as_floats(array: pa.Array) -> np.ndarray:
    values, valid = values_and_mask(array)
    return np.where(valid, values, np.nan) if len(valid) else values.astype(np.float64)
