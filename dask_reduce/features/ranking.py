"""Ranking features by how well each, alone, tells the classes apart."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.base.targets import (
    MAX_CLASSES,
    class_slots,
    with_target,
)
from dask_reduce.core.checks import one_of
from dask_reduce.core.columns import FLAT, NUMBERS, ORDERED, choose, kind_of, label_of
from dask_reduce.core.jit import offset
from dask_reduce.errors import DataError
from dask_reduce.features import information
from dask_reduce.graph.scanning import summarize
from dask_reduce.graph.sources import read
from dask_reduce.graph.tasks import call
from dask_reduce.summaries.base import Summary
from dask_reduce.summaries.bins import bin_codes
from dask_reduce.summaries.counts import Counts
from dask_reduce.summaries.distribution import ColumnDistribution, Distributions
from dask_reduce.summaries.moments import ColumnMoments, Moments
from dask_reduce.summaries.points import Points

_MOST_POOLED = 1 << 16  # points


def rank_features(
    data: Any, target: Any, method: str = "mutual_info", columns: Any = None
) -> Delayed:
    """Score each feature against a class target, in one pass over all rows.

    Rows without a target are left out. Memory grows with the features times the classes, of
    which there may be 1,000.

    Parameters
    ----------
    data
        Anything that :func:`read` takes.
    target
        A column's name, or an array.
    method
        "t_test": the difference of two classes' means over its standard error, for the best
        pair of classes, with that pair's Welch ``p_value``. Exact; takes number columns, and
        skips nulls. "mutual_info": in nats, less what chance alone would give; the plain value is
        in ``information``. Takes number, time and category columns. Numbers go into at most 32
        equal-count bins, whose counts are within 0.2% of each class. Missing is a value of its own.
    columns
        By default, every column that the method takes.

    Returns
    -------
    dask.delayed.Delayed
        Computes to a frame with a row for each feature, best first, and a ``score`` column.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [0.3, 0.6, 0.5, 0.2, 0.7, 0.4],
    ...                       "y": [0.7, 0.6, 0.5, 0.9, 0.7, 0.9], "class": list("AAABBB")})
    >>> dr.rank_features(frame, "class", "t_test").compute()["score"].round(4).to_dict()
    {'y': 2.6458, 'x': 0.1961}
    """
    one_of("method", method, ("mutual_info", "t_test"))
    dataset, name = with_target(data, read(data), target)
    schema, kinds = dataset.schema, NUMBERS if method == "t_test" else FLAT
    names = choose(schema, columns, kinds, without=[name])
    if not names:
        raise DataError(f"There is no column that {method} can score.")
    limit = MAX_CLASSES + 1  # rows without a target are a group too
    if method == "t_test":
        return call("rank", _by_t_test, summarize(dataset, Moments(names, name, limit)))
    ordered = [n for n in names if kind_of(schema.field(n)) in ORDERED]
    others = [n for n in names if kind_of(schema.field(n)) not in ORDERED]
    summaries: list[Summary] = [Counts(others, name, limit)]
    if ordered:
        summaries.append(Distributions(ordered, name, limit))
    return call("rank", functools.partial(_by_information, names), summarize(dataset, *summaries))


def _ranked(schema: pa.Schema, names: Sequence[str], **columns: Any) -> pd.DataFrame:
    index = pd.Index([label_of(schema.field(name)) for name in names], name="feature")
    return pd.DataFrame(columns, index).sort_values("score", ascending=False, kind="stable")


def _by_t_test(summaries: Sequence[Moments]) -> pd.DataFrame:
    from scipy.special import stdtr  # slow to import

    (moments,) = summaries
    classes = class_slots(moments.groups)
    pairs = [_best_pair(moments.state(name), classes) for name in moments.names]
    scores, freedom = np.array(pairs).T
    return _ranked(moments.schema, moments.names, score=scores, p_value=2 * stdtr(freedom, -scores))


def _best_pair(column: ColumnMoments, classes: np.ndarray) -> tuple[float, float]:
    """The greatest Welch statistic, and its degrees of freedom."""
    column.reserve(classes.max() + 1)
    classes = classes[column.sums[classes, 0] > 1]
    if len(classes) < 2:
        return 0.0, 1.0
    origins, (counts, means, squares) = column.marks[classes, 0], column.sums[classes, :3].T
    means = means + [offset(origin, origins[0]) for origin in origins]
    errors = squares / (counts - 1) / counts
    gaps = np.abs(means - means[:, None])
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = np.where(gaps > 0, gaps / np.sqrt(errors + errors[:, None]), 0.0)
        pair = list(np.unravel_index(scores.argmax(), scores.shape))
        shares = errors[pair] / errors[pair].sum()
        freedom = 1 / (shares**2 / (counts[pair] - 1)).sum()
    return scores.max(), np.nan_to_num(freedom, nan=1.0)


def _by_information(names: Sequence[str], summaries: Sequence[Any]) -> pd.DataFrame:
    counts, *distributions = summaries
    classes, rows = class_slots(counts.groups), counts.groups.rows
    scores = {n: information.of_categories(counts.state(n), rows, classes) for n in counts.names}
    for summary in distributions:  # it met the classes in the same order, so its slots agree
        for name in summary.names:
            scores[name] = information.of_bins(_binned(summary.state(name), classes), rows[classes])
    score, plain = np.array([scores[name] for name in names]).T
    return _ranked(counts.schema, names, score=score, information=plain)


def _binned(column: ColumnDistribution, classes: np.ndarray) -> np.ndarray:
    """Counts by (bin, class)."""
    by_class = [column.sketch(slot).runs for slot in classes.tolist()]
    pooled = [run for runs in by_class for run in runs]
    if sum(len(run.values) for run in pooled) > _MOST_POOLED:
        # Merging every point of many classes is slow, and the cuts need no such precision.
        pooled = [run.coarsened(run.count // (4 * information.BINS), 0) for run in pooled]
    cuts = information.ranking_cuts(Points.merged(pooled), len(classes))
    counts = np.zeros((len(cuts) + 1, len(classes)))
    for i, runs in enumerate(by_class):
        if runs:
            codes = bin_codes(np.concatenate([run.values for run in runs]), cuts)
            counts[:, i] = np.bincount(
                codes, np.concatenate([r.weights for r in runs]), len(counts)
            )
    return counts
