"""Incremental sampling: train on growing samples until more rows stop helping."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import check_scoring

from dask_reduce.base.plots import INK, axes
from dask_reduce.cases.drawing import Sampling
from dask_reduce.cases.keys import RandomKeys, seed_of
from dask_reduce.cases.order import Order
from dask_reduce.cases.pool import Pool, Trial
from dask_reduce.cases.splitting import size_of_test
from dask_reduce.cases.training import Examples, seeded
from dask_reduce.core.batch import Batch
from dask_reduce.core.checks import whole_number
from dask_reduce.errors import ParameterError, first_line
from dask_reduce.graph.applying import same_kind
from dask_reduce.graph.dataset import Mapped
from dask_reduce.graph.steps import Edit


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
    if not (isinstance(growth, Real) and 1 < float(growth) < math.inf):
        raise ParameterError(f"growth must be a number above 1, not {growth!r}.")
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise ParameterError(f"tolerance must be a number of at least 0, not {tolerance!r}.")
    patience, seed = whole_number("patience", patience, 1), seed_of(random_state)
    size = None if test_size is None else size_of_test(test_size)
    examples = Examples.of(data, target, estimator, columns)
    try:
        scorer = check_scoring(estimator, scoring)
    except (TypeError, ValueError) as error:
        raise ParameterError(f"scoring cannot be used ({first_line(error)}).") from error
    pool = Pool(
        examples, RandomKeys.of(examples.dataset.schema, seed, "sample", key), size, max_rows
    )
    trials: list[dict[str, Any]] = []
    best: Trial | None = None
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
    sample = Mapped(examples.source, picked, examples.census.starts(), None, chosen.rows)
    return LearningCurve(
        chosen.rows,
        chosen.score,
        waited >= patience,
        int(pool.held_out.sum()),
        pd.DataFrame(trials).set_index("rows"),
        chosen.model,
        same_kind(data, Order(examples.source).checked(sample)),
    )


class _Pick(Sampling):
    """Keeps the rows at some ascending positions."""

    def __init__(self, positions: np.ndarray) -> None:
        super().__init__(())
        self.positions = positions

    def edit(self, batch: Batch, state: Any) -> Edit:
        first, end = self.positions.searchsorted([batch.start, batch.start + batch.num_rows])
        return Edit(self.positions[first:end] - batch.start)
