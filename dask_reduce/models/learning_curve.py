"""Incremental (progressive) sampling: train on growing samples until more rows stop helping.

`incremental_sample` is the loop. `_NestedSamples` fetches the held-out rows and the largest sample
in one pass, and cuts each smaller sample from those. `_CurvePoint` compares two sizes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import stdtrit
from sklearn.base import BaseEstimator
from sklearn.metrics import check_scoring

from dask_reduce.base.plots import INK, axes
from dask_reduce.core.batch import Batch, rows_within_budget
from dask_reduce.core.dtypes import subschema, unused_name
from dask_reduce.core.grouping import GroupBy
from dask_reduce.core.params import check_integer, check_real
from dask_reduce.engine.apply import as_input_container
from dask_reduce.engine.dataset import Mapped, estimated_width
from dask_reduce.engine.step import Edit
from dask_reduce.errors import DataError, ParameterError, first_line
from dask_reduce.models.scikit_learn import (
    TrainingTable,
    as_data_errors,
    features_of,
    seeded_clone,
    target_of,
)
from dask_reduce.sampling.allocation import Size
from dask_reduce.sampling.bottom_k_in_memory import ranks_within
from dask_reduce.sampling.bottom_k_out_of_core import KeepBottomK, OutOfCoreBottomK, SamplingStep
from dask_reduce.sampling.random_keys import RandomKeys, resolve_seed
from dask_reduce.sampling.row_order import RowOrder
from dask_reduce.sampling.stratified import stratum_quotas
from dask_reduce.sampling.thresholds import Thresholds
from dask_reduce.sampling.train_test import count_test_rows, parse_test_size
from dask_reduce.typing import Columns, Data, Seed, TargetLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ROWS, _MAX_CELLS = 1_000_000, 1 << 24
_MAX_HELD_OUT, _HELD_OUT_SHARE = 50_000, 0.2
_START, _MIN_START, _START_DIVISOR = 1000, 50, 32
_FOLDS, _MIN_FOLD_ROWS = 20, 5
_CONFIDENCE = 0.95
#: The margin for beating chance, in standard errors. This test is repeated at each size, so it is
#: stricter than `_CONFIDENCE`.
_CHANCE_MARGIN = 4


@dataclass(frozen=True)
class LearningCurve:
    """The result of :func:`incremental_sample`.

    Attributes
    ----------
    n_rows : int
        The chosen sample size.
    score : float
        The held-out score at that size.
    converged : bool
        Whether the score levelled off. If not, `n_rows` is the largest size tried.
    n_held_out : int
        The number of rows that every score is measured on. No sample contains them.
    curve : pandas.DataFrame
        For each size tried: the `score` and its standard `error`; the `gain` over the last size
        that improved, and its standard error `gain_error`; and whether this size `improved`.
    estimator : scikit-learn estimator
        The model trained on the chosen sample.
    sample : same kind as the data
        The chosen sample, with all its columns. Lazy input stays lazy.

    See Also
    --------
    incremental_sample : Computes the curve.
    AverageSampler : Combines the models of many samples.
    """

    n_rows: int
    score: float
    converged: bool
    n_held_out: int
    curve: pd.DataFrame = field(repr=False)
    estimator: BaseEstimator = field(repr=False)
    sample: Any = field(repr=False)

    def plot_curve(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the score against the sample size, with a band of two standard errors each way."""
        title = "Learning curve" if self.converged else "Learning curve, not yet level"
        ax = axes(ax, title, "Rows trained on", f"Score on {self.n_held_out:,} held-out rows")
        sizes, score, error = self.curve.index, self.curve["score"], self.curve["error"]
        ax.plot(sizes, score, marker="o")
        ax.fill_between(sizes, score - 2 * error, score + 2 * error, alpha=0.2, linewidth=0)
        ax.axvline(self.n_rows, color=INK, linestyle=":", label=f"Chosen: {self.n_rows:,} rows")
        ax.set_xscale("log")
        ticks = sizes[:: math.ceil(len(sizes) / 8)]
        ax.set_xticks(ticks, [f"{size:,}" for size in ticks])
        ax.minorticks_off()
        ax.legend(frameon=False, loc="lower right")
        return ax


def incremental_sample(
    data: Data,
    target: TargetLike,
    estimator: BaseEstimator,
    *,
    columns: Columns | None = None,
    scoring: str | Callable[..., float] | None = None,
    start: int | None = None,
    growth: float = 2,
    max_rows: int | None = None,
    test_size: float | None = None,
    tolerance: float = 0.002,
    patience: int = 2,
    random_state: Seed = None,
    key: Columns | None = None,
) -> LearningCurve:
    """Train on nested, growing random samples, and stop when the held-out score stops improving.

    This is progressive sampling (Provost, Jensen and Oates). A size counts as an improvement if its
    gain over the last improvement exceeds `tolerance` and is significant, by a one-sided paired t
    test at 95% over 20 folds of the held-out rows. A classifier's samples are stratified, and
    contain every class. Rows with a null target are left out. Takes two passes over the target and
    one over the features. Memory holds the held-out rows and `max_rows` rows.

    Parameters
    ----------
    data : table or path
        Anything that :func:`read` takes.
    target : column or array
        The values to predict.
    estimator : scikit-learn estimator
        Any classifier or regressor.
    columns, random_state, key : default=None
        As in :class:`AverageSampler`.
    scoring : str or callable, default=None
        A scikit-learn scorer, or its name. By default the estimator's ``score``.
    start : int, default=None
        The first size. By default 1,000, or less for a small table.
    growth : float, default=2
        The factor from one size to the next.
    max_rows : int, default=None
        The largest size. By default a million rows, or 2**24 values if that is fewer.
    test_size : float or int, default=None
        The rows to hold out, as a fraction or a count. By default a fifth, but at most 50,000.
    tolerance : float, default=0.002
        The smallest gain that matters, as a fraction of the score.
    patience : int, default=2
        Stop after this many consecutive sizes without improvement, once the model beats chance.

    Returns
    -------
    LearningCurve
        The chosen size, its sample and model, and the score at each size.

    See Also
    --------
    AverageSampler : Combines the models of many samples.
    train_test_split : Holds out rows for a test.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> from sklearn.linear_model import LinearRegression
    >>> frame = pd.DataFrame({"x": range(5000), "y": range(0, 10000, 2)})
    >>> dr.incremental_sample(frame, "y", LinearRegression(), start=100)
    LearningCurve(n_rows=100, score=1.0, converged=True, n_held_out=1000)
    """
    check_real("growth", growth, above=1)
    check_real("tolerance", tolerance, least=0)
    patience, seed = check_integer("patience", patience, 1), resolve_seed(random_state)
    size = None if test_size is None else parse_test_size(test_size)
    table = TrainingTable.of(data, target, estimator, columns)
    try:
        scorer = check_scoring(estimator, scoring)
    except (TypeError, ValueError) as error:
        raise ParameterError(f"scoring cannot be used ({first_line(error)}).") from error
    samples = _NestedSamples(
        table, RandomKeys.of(table.dataset.schema, seed, "sample", key), size, max_rows
    )
    trials: list[dict[str, Any]] = []
    best: _CurvePoint | None = None
    stale_sizes = 0
    for rows in samples.sizes(start, growth):
        trial = samples.fit_and_score(rows, seeded_clone(estimator, (seed,)), scorer)
        trials.append(trial.compare_with(best, tolerance))
        best, stale_sizes = (trial, 0) if trials[-1]["improved"] else (best, stale_sizes + 1)
        # A curve can be flat because the model has yet to learn anything.
        if stale_sizes >= patience and samples.beats_chance(trial, scorer):
            break
    chosen = best if best and stale_sizes >= patience else trial
    picked = _KeepPositions(samples.positions[samples.training_mask(chosen.rows)])
    sample = Mapped(table.source, picked, table.counts.starts(), None, chosen.rows)
    return LearningCurve(
        chosen.rows,
        chosen.score,
        stale_sizes >= patience,
        int(samples.held_out.sum()),
        pd.DataFrame(trials).set_index("rows"),
        chosen.model,
        as_input_container(data, RowOrder(table.source).checked(sample)),
    )


@dataclass(frozen=True)
class _CurvePoint:
    """The model trained on `rows` rows, with its score on all held-out rows and on each fold."""

    rows: int
    model: Any
    score: float
    folds: np.ndarray

    def compare_with(self, best: "_CurvePoint | None", tolerance: float) -> dict[str, Any]:
        """This point's row of the curve, with a paired t test against the best point so far."""
        gain = noise = np.nan
        improved = True
        if best:
            gain, noise = self.score - best.score, _standard_error(self.folds - best.folds)
            by_chance = stdtrit(len(self.folds) - 1, _CONFIDENCE) * np.nan_to_num(noise)
            improved = bool(gain > max(tolerance * abs(best.score), by_chance))
        own = {"rows": self.rows, "score": self.score, "error": _standard_error(self.folds)}
        return own | {"gain": gain, "gain_error": noise, "improved": improved}


def _standard_error(folds: np.ndarray) -> float:
    return float(folds.std(ddof=1) / math.sqrt(len(folds))) if len(folds) > 1 else np.nan


class _NestedSamples:
    """A held-out set, and nested training samples of up to `max_rows` rows, all in memory.

    In each stratum's random order, the first rows are held out, and the next are for training.
    """

    def __init__(
        self, source: TrainingTable, keys: RandomKeys, test: Size | None, max_rows: int | None
    ) -> None:
        self.strata, self.stratum_sizes = source.counts.strata, source.sizes
        rows, width = int(self.stratum_sizes.sum()), len(source.features) + 1
        affordable_rows = max(
            _START, rows_within_budget(estimated_width(source.dataset, source.features), 2)
        )
        test = test or Size(
            min(_MAX_HELD_OUT, affordable_rows, max(1, round(_HELD_OUT_SHARE * rows)))
        )
        # Each class keeps a row to train on, and is tested if it has another.
        testable = np.maximum(self.stratum_sizes - 1, 0)
        test_rows = int(
            np.clip(count_test_rows(test, rows), np.count_nonzero(testable), testable.sum())
        )
        if test_rows < 2:
            raise DataError(f"{rows:,} rows are too few to hold some out for a score.")
        self.held_out = stratum_quotas(self.strata, testable, test_rows, least=1)
        if max_rows is None:
            max_rows = max(_START, min(_MAX_ROWS, _MAX_CELLS // width, 2 * affordable_rows))
        self.max_rows = int(min(check_integer("max_rows", max_rows, 1), rows - test_rows))
        self._fetch(source, keys, self.held_out + self._quotas(self.max_rows))
        self.test = self._features_and_target(self.ranks < self.held_out[self.slots])
        self.folds = self._folds()

    def _quotas(self, rows: int) -> np.ndarray:
        return stratum_quotas(self.strata, self.stratum_sizes - self.held_out, rows, least=1)

    def _fetch(self, source: TrainingTable, keys: RandomKeys, quotas: np.ndarray) -> None:
        columns = [*source.features, source.target]
        step = _KeepWithKeys(self.strata.by, keys, columns, source.dataset.schema)
        bottom_k = OutOfCoreBottomK(source.dataset, step, source.counts)
        rows = int(quotas.sum())
        table = bottom_k.sample(bottom_k.thresholds(lambda strata: quotas, rows)).to_arrow()
        self.slots, drawn, self.positions = (table.column(name).to_numpy() for name in step.writes)
        self.ranks = ranks_within(self.slots, drawn)
        self.table, self.labels, self.target = table, source.labels, source.target

    def _features_and_target(self, chosen: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        table = self.table.filter(chosen)
        return features_of(table, self.labels), target_of(table, self.target)

    def _folds(self) -> list[tuple[pd.DataFrame, np.ndarray]]:
        """Split the held-out rows into folds.

        A class that is too rare to divide is in every fold, since some scores need every class.
        """
        count = int(np.clip(self.held_out.max() // _MIN_FOLD_ROWS, 1, _FOLDS))
        held_out = self.ranks < self.held_out[self.slots]
        fold, rare = self.ranks[held_out] % count, self.held_out[self.slots[held_out]] < count
        features, target = self.test
        masks = (rare | (fold == i) for i in range(count))
        return [(features[mask], target[mask]) for mask in masks]

    def sizes(self, start: int | None, growth: float) -> Iterator[int]:
        """The sample sizes to try, in a geometric schedule."""
        if start is None:
            start = max(_MIN_START, min(_START, self.max_rows // _START_DIVISOR))
            start = max(start, 2 * int(np.count_nonzero(self.stratum_sizes)))
        rows = min(check_integer("start", start, 1), self.max_rows)
        while rows < self.max_rows:
            yield rows
            rows = max(rows + 1, round(rows * growth))
            if rows * math.sqrt(growth) > self.max_rows:
                break  # a small last step would gain little, and so look like convergence
        yield self.max_rows

    def training_mask(self, rows: int) -> np.ndarray:
        """A mask of the fetched rows that are in the training sample of this size."""
        ranks = self.ranks - self.held_out[self.slots]
        return (ranks >= 0) & (ranks < self._quotas(rows)[self.slots])

    def fit_and_score(self, rows: int, model: Any, scorer: Any) -> _CurvePoint:
        """Fit `model` on the sample of this size, and score it."""
        source = self._features_and_target(self.training_mask(rows))
        with as_data_errors(model):
            model.fit(*source)
            score, *folds = (
                float(scorer(model, *held_out)) for held_out in (self.test, *self.folds)
            )
        if not math.isfinite(score):
            raise DataError(f"The score after {rows:,} rows is {score}. Choose another scoring.")
        return _CurvePoint(rows, model, score, np.array(folds))

    def beats_chance(self, trial: _CurvePoint, scorer: Any) -> bool:
        """Whether a model clearly scores better on the folds than with their targets shuffled."""
        shuffled = np.random.default_rng(0).permutation
        with as_data_errors(trial.model):
            gains = trial.folds - [scorer(trial.model, X, shuffled(y)) for X, y in self.folds]
        return bool(gains.mean() > _CHANCE_MARGIN * np.nan_to_num(_standard_error(gains)))


class _KeepWithKeys(KeepBottomK):
    """Outputs some columns of the drawn rows, then each row's stratum, random key and position."""

    def __init__(
        self, by: GroupBy, keys: RandomKeys, columns: Sequence[str], schema: pa.Schema
    ) -> None:
        super().__init__(by, keys)
        self.columns = columns
        types = {"stratum": "int64", "key": "uint64", "position": "int64"}
        self.added = pa.schema((unused_name(schema, stem), type_) for stem, type_ in types.items())
        self.writes = self.added.names

    def output(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema([*subschema(schema, self.columns), *self.added])

    def edit(self, batch: Batch, thresholds: Thresholds) -> Edit:
        slots, keys, rows = self.drawn(batch, thresholds)
        added = dict(zip(self.writes, (slots, keys, rows + batch.start), strict=True))
        return Edit(rows, lambda name: pa.array(added[name]), self.checksum(batch, thresholds))


class _KeepPositions(SamplingStep):
    """Keeps the rows at some ascending positions."""

    def __init__(self, positions: np.ndarray) -> None:
        super().__init__(())
        self.positions = positions

    def edit(self, batch: Batch, state: Any) -> Edit:
        first, end = self.positions.searchsorted([batch.start, batch.start + batch.num_rows])
        return Edit(self.positions[first:end] - batch.start)
