"""Incremental sampling: train on growing samples until more rows stop helping.

Held-out rows and nested samples from one read, and how models trained on those compare.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import stdtrit
from sklearn.metrics import check_scoring

from dask_reduce.base.plots import INK, axes
from dask_reduce.core.batch import Batch, rows_within
from dask_reduce.core.dtypes import subset, unused_name
from dask_reduce.core.grouping import By
from dask_reduce.core.params import real_number, whole_number
from dask_reduce.engine.apply import same_kind
from dask_reduce.engine.dataset import Mapped, estimated_width
from dask_reduce.engine.step import Edit
from dask_reduce.errors import DataError, ParameterError, first_line
from dask_reduce.models.scikit_learn import TrainingTable, features_of, running, seeded, target_of
from dask_reduce.sampling.allocation import Size
from dask_reduce.sampling.bottom_k_in_memory import ranks_within
from dask_reduce.sampling.bottom_k_out_of_core import KeepBottomK, OutOfCoreBottomK, SamplingStep
from dask_reduce.sampling.random_keys import Order, RandomKeys, seed_of
from dask_reduce.sampling.stratified import quotas_for
from dask_reduce.sampling.thresholds import Thresholds
from dask_reduce.sampling.train_test import rows_to_test, size_of_test

_MOST_ROWS, _MOST_CELLS = 1_000_000, 1 << 24
_MOST_HELD_OUT, _HELD_OUT_SHARE = 50_000, 0.2
_START, _LEAST_START, _START_SHARE = 1000, 50, 32
_FOLDS, _LEAST_FOLD = 20, 5
_CONFIDENCE = 0.95
#: In standard errors. The test is repeated at each size, so it is stricter than `_CONFIDENCE`.
_CLEAR_ERRORS = 4


@dataclass(frozen=True)
class CurvePoint:
    rows: int
    model: Any
    score: float
    folds: np.ndarray

    def against(self, best: "CurvePoint | None", tolerance: float) -> dict[str, Any]:
        """Its row of the curve. Scores on the same folds share much noise, which cancels."""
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


class NestedSamples:
    """In each stratum's random order, the first rows are held out, and the next are trained on."""

    def __init__(
        self, examples: TrainingTable, keys: RandomKeys, test: Size | None, most: int | None
    ) -> None:
        self.strata, self.shares = examples.counts.strata, examples.sizes
        rows, width = int(self.shares.sum()), len(examples.features) + 1
        fitting = max(_START, rows_within(estimated_width(examples.dataset, examples.features), 2))
        test = test or Size(min(_MOST_HELD_OUT, fitting, max(1, round(_HELD_OUT_SHARE * rows))))
        # Each class keeps a row to train on, and is tested if it has another.
        spare = np.maximum(self.shares - 1, 0)
        tested = int(np.clip(rows_to_test(test, rows), np.count_nonzero(spare), spare.sum()))
        if tested < 2:
            raise DataError(f"{rows:,} rows are too few to hold some out for a score.")
        self.held_out = quotas_for(self.strata, spare, tested, least=1)
        if most is None:
            most = max(_START, min(_MOST_ROWS, _MOST_CELLS // width, 2 * fitting))
        self.most = int(min(whole_number("max_rows", most, 1), rows - tested))
        self._fetch(examples, keys, self.held_out + self._quotas(self.most))
        self.test = self._examples(self.ranks < self.held_out[self.slots])
        self.folds = self._folds()

    def _quotas(self, rows: int) -> np.ndarray:
        return quotas_for(self.strata, self.shares - self.held_out, rows, least=1)

    def _fetch(self, examples: TrainingTable, keys: RandomKeys, quotas: np.ndarray) -> None:
        columns = [*examples.features, examples.target]
        step = _KeepWithKeys(self.strata.by, keys, columns, examples.dataset.schema)
        bottom_k = OutOfCoreBottomK(examples.dataset, step, examples.counts)
        rows = int(quotas.sum())
        table = bottom_k.sample(bottom_k.thresholds(lambda strata: quotas, rows)).to_arrow()
        self.slots, drawn, self.positions = (table.column(name).to_numpy() for name in step.writes)
        self.ranks = ranks_within(self.slots, drawn)
        self.table, self.labels, self.target = table, examples.labels, examples.target

    def _examples(self, chosen: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        table = self.table.filter(chosen)
        return features_of(table, self.labels), target_of(table, self.target)

    def _folds(self) -> list[tuple[pd.DataFrame, np.ndarray]]:
        """A class too rare to divide is in every fold, since some scores need every class."""
        count = int(np.clip(self.held_out.max() // _LEAST_FOLD, 1, _FOLDS))
        held = self.ranks < self.held_out[self.slots]
        fold, rare = self.ranks[held] % count, self.held_out[self.slots[held]] < count
        features, target = self.test
        masks = (rare | (fold == i) for i in range(count))
        return [(features[mask], target[mask]) for mask in masks]

    def sizes(self, start: int | None, growth: float) -> Iterator[int]:
        if start is None:
            start = max(_LEAST_START, min(_START, self.most // _START_SHARE))
            start = max(start, 2 * int(np.count_nonzero(self.shares)))
        rows = min(whole_number("start", start, 1), self.most)
        while rows < self.most:
            yield rows
            rows = max(rows + 1, round(rows * growth))
            if rows * math.sqrt(growth) > self.most:
                break  # a small last step would gain little, and so look like a level curve
        yield self.most

    def training(self, rows: int) -> np.ndarray:
        """Which of the pool's rows are in the sample of a size."""
        ranks = self.ranks - self.held_out[self.slots]
        return (ranks >= 0) & (ranks < self._quotas(rows)[self.slots])

    def trial(self, rows: int, model: Any, scorer: Any) -> CurvePoint:
        examples = self._examples(self.training(rows))
        with running(model):
            model.fit(*examples)
            score, *folds = (float(scorer(model, *held)) for held in (self.test, *self.folds))
        if not math.isfinite(score):
            raise DataError(f"The score after {rows:,} rows is {score}. Choose another scoring.")
        return CurvePoint(rows, model, score, np.array(folds))

    def beats_chance(self, trial: CurvePoint, scorer: Any) -> bool:
        """Whether a model clearly scores better on the folds than with their targets shuffled."""
        shuffled = np.random.default_rng(0).permutation
        with running(trial.model):
            gains = trial.folds - [scorer(trial.model, X, shuffled(y)) for X, y in self.folds]
        return bool(gains.mean() > _CLEAR_ERRORS * np.nan_to_num(_standard_error(gains)))


class _KeepWithKeys(KeepBottomK):
    """Gives some columns of the rows drawn, then each one's stratum, key and position."""

    def __init__(self, by: By, keys: RandomKeys, columns: Sequence[str], schema: pa.Schema) -> None:
        super().__init__(by, keys)
        self.columns = columns
        types = {"stratum": "int64", "key": "uint64", "position": "int64"}
        self.added = pa.schema((unused_name(schema, stem), type_) for stem, type_ in types.items())
        self.writes = self.added.names

    def output(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema([*subset(schema, self.columns), *self.added])

    def edit(self, batch: Batch, last: Thresholds) -> Edit:
        slots, keys, rows = self.drawn(batch, last)
        added = dict(zip(self.writes, (slots, keys, rows + batch.start), strict=True))
        return Edit(rows, lambda name: pa.array(added[name]), self.checksum(batch, last))


@dataclass(frozen=True)
class LearningCurve:
    """What :func:`incremental_sample` found.

    Attributes
    ----------
    n_rows, score
        The size chosen, and its score on the held-out rows.
    converged
        Whether the score levelled off. If not, `n_rows` is the largest size tried.
    n_held_out
        The rows that every score is from. No sample contains them.
    curve
        For each size tried: the `score` and its standard `error`; the `gain` over the last size
        that improved, and its standard error `gain_error`; and whether this one `improved`.
    estimator
        The model trained on the chosen sample.
    sample
        That sample with all its columns, of the same kind as the data and as lazy.
    """

    n_rows: int
    score: float
    converged: bool
    n_held_out: int
    curve: pd.DataFrame = field(repr=False)
    estimator: Any = field(repr=False)
    sample: Any = field(repr=False)

    def plot_curve(self, ax: Any = None) -> Any:
        """The score against the sample's size, with two standard errors on either side."""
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
    data: Any,
    target: Any,
    estimator: Any,
    *,
    columns: Any = None,
    scoring: Any = None,
    start: int | None = None,
    growth: float = 2,
    max_rows: int | None = None,
    test_size: float | None = None,
    tolerance: float = 0.002,
    patience: int = 2,
    random_state: int | None = None,
    key: Any = None,
) -> LearningCurve:
    """Train on nested, growing random samples, and stop when the held-out score stops improving.

    A size improves on the last one that did if its gain is above both `tolerance` and what noise
    explains, by a one-sided t test at 95% over 20 folds of the held-out rows. A classifier's
    samples are stratified, and hold every class. Rows without a target are left out. Takes two
    passes over the target and one over the features, and holds the held-out rows and `max_rows`.

    Parameters
    ----------
    data
        Anything that :func:`read` takes.
    target
        A column's name, or an array.
    estimator, columns, random_state, key
        As in :class:`AverageSampler`.
    scoring
        A scikit-learn scorer, or its name. By default, the estimator's ``score``.
    start, growth
        The first size, by default 1,000 or less for a small table; and the factor to the next.
    max_rows
        The largest size. By default a million rows, or 2**24 values if that is fewer.
    test_size
        The rows to hold out, as a share or a count. By default a fifth, but at most 50,000.
    tolerance
        The least gain that matters, as a share of the score.
    patience
        Stop after this many sizes in a row without an improvement, once the model beats chance.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> from sklearn.linear_model import LinearRegression
    >>> frame = pd.DataFrame({"x": range(5000), "y": range(0, 10000, 2)})
    >>> dr.incremental_sample(frame, "y", LinearRegression(), start=100)
    LearningCurve(n_rows=100, score=1.0, converged=True, n_held_out=1000)
    """
    real_number("growth", growth, above=1)
    real_number("tolerance", tolerance, least=0)
    patience, seed = whole_number("patience", patience, 1), seed_of(random_state)
    size = None if test_size is None else size_of_test(test_size)
    examples = TrainingTable.of(data, target, estimator, columns)
    try:
        scorer = check_scoring(estimator, scoring)
    except (TypeError, ValueError) as error:
        raise ParameterError(f"scoring cannot be used ({first_line(error)}).") from error
    pool = NestedSamples(
        examples, RandomKeys.of(examples.dataset.schema, seed, "sample", key), size, max_rows
    )
    trials: list[dict[str, Any]] = []
    best: CurvePoint | None = None
    waited = 0
    for rows in pool.sizes(start, growth):
        trial = pool.trial(rows, seeded(estimator, (seed,)), scorer)
        trials.append(trial.against(best, tolerance))
        best, waited = (trial, 0) if trials[-1]["improved"] else (best, waited + 1)
        # A curve can be flat because the model has yet to learn anything.
        if waited >= patience and pool.beats_chance(trial, scorer):
            break
    chosen = best if best and waited >= patience else trial
    picked = _Pick(pool.positions[pool.training(chosen.rows)])
    sample = Mapped(examples.source, picked, examples.counts.starts(), None, chosen.rows)
    return LearningCurve(
        chosen.rows,
        chosen.score,
        waited >= patience,
        int(pool.held_out.sum()),
        pd.DataFrame(trials).set_index("rows"),
        chosen.model,
        same_kind(data, Order(examples.source).checked(sample)),
    )


class _Pick(SamplingStep):
    """Keeps the rows at some ascending positions."""

    def __init__(self, positions: np.ndarray) -> None:
        super().__init__(())
        self.positions = positions

    def edit(self, batch: Batch, state: Any) -> Edit:
        first, end = self.positions.searchsorted([batch.start, batch.start + batch.num_rows])
        return Edit(self.positions[first:end] - batch.start)
