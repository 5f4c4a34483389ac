"""Inverse sampling: draw until the rare values have appeared often enough."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import FLAT, is_untyped, require
from dask_reduce.core.grouping import By
from dask_reduce.core.params import fraction, whole_number
from dask_reduce.engine.apply import same_kind
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.graph import call
from dask_reduce.engine.sources import read
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.io.filters import Filter
from dask_reduce.sampling.allocation import counts_of, typed
from dask_reduce.sampling.bottom_k_out_of_core import (
    KeepBottomK,
    OutOfCoreBottomK,
    StratumCounts,
    stratum_counts,
)
from dask_reduce.sampling.random_keys import RandomKeys
from dask_reduce.sampling.thresholds import Thresholds
from dask_reduce.summaries.summary import Groups


def inverse_sample(
    data: Any,
    by: Any = None,
    counts: Mapping[Any, int] | None = None,
    *,
    where: Any = None,
    n: int | None = None,
    random_state: int | None = None,
    key: Any = None,
    output_weight: str | None = None,
    weights: Any = None,
) -> Any:
    """Draw rows in random order until each named value has appeared its number of times.

    The sample is every row drawn, in the table's order. The value that is completed last appears
    exactly its number of times. :func:`estimate_share` gives the values' shares from it. Passes,
    memory and the other arguments are those of :func:`stratified_sample`; `output_weight` takes
    one more pass over `by`.

    Parameters
    ----------
    data
        Anything that :func:`read` takes. The result is of the same kind.
    by
        The column that holds the values.
    counts
        How often each value must appear. None stands for null.
    where, n
        In place of those two: a condition, written as the `filters` of :func:`read`, and how many
        rows must meet it.
    output_weight
        A column to add, holding how many rows each stands for. A value's weights add up to its
        share by :func:`estimate_share`, times the table's rows.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"label": ["ok"] * 950 + ["fraud"] * 50})
    >>> sample = dr.inverse_sample(frame, "label", {"fraud": 5}, random_state=0)
    >>> int((sample["label"] == "fraud").sum())
    5
    """
    dataset = read(data)
    goal = _goal(dataset, by, counts, where, n)
    keys = RandomKeys.of(dataset.schema, random_state, "sample", key)
    bottom_k = OutOfCoreBottomK(dataset, KeepBottomK(goal.by, keys, output_weight, weights))
    last = call("threshold", _last, bottom_k.thresholds(goal.quotas, sum(goal.counts)))
    if output_weight is not None:
        drawn = stratum_counts(bottom_k.sample(last), goal.by)
        last = call("weigh", goal.weighted, last, bottom_k.counts, drawn)
    return same_kind(data, bottom_k.sample(last))


def estimate_share(
    sample: Any,
    by: Any = None,
    counts: Mapping[Any, int] | None = None,
    *,
    where: Any = None,
    n: int | None = None,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Estimate the share that each value has in the table, from an :func:`inverse_sample` of it.

    A value's plain share of the sample is too high, since drawing stopped on it. For one value,
    drawn r times among N rows, (r - 1) / (N - 1) has no bias. With several, the 1 is divided among
    those that may have come last. The interval is the exact negative binomial one for one value,
    and Clopper and Pearson's for several. It is wider than needed if the sample is much of the
    table. Reads the columns named, once and now, and holds only counts.

    Parameters
    ----------
    sample
        What :func:`inverse_sample` gave, or a copy of it.
    by, counts, where, n
        As they were given to it.
    confidence
        How often the interval is to hold the true share.

    Returns
    -------
    pandas.DataFrame
        A row for each value: `share`, `low`, `high`, and the sample's `count` of it and `rows`.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> sample = pd.DataFrame({"label": ["ok"] * 96 + ["fraud"] * 5})
    >>> dr.estimate_share(sample, "label", {"fraud": 5}).round(3)
           share    low   high  count  rows
    label
    fraud   0.04  0.016  0.099      5   101
    """
    from scipy.special import betaincinv  # slow to import

    fraction("confidence", confidence)
    dataset = read(sample)
    goal = _goal(dataset, by, counts, where, n)
    strata = stratum_counts(dataset, goal.by).compute().strata
    found, rows = goal.found(strata), int(strata.rows.sum())
    if (found < goal.counts).any() or not (found == goal.counts).any():
        raise DataError(
            f"This is not an inverse sample for the counts {list(goal.counts)}: it has "
            f"{found.tolist()} such rows. Give what inverse_sample returned, and its arguments."
        )
    share = goal.shares(found, rows)
    tail = (1 - confidence) / 2
    low = betaincinv(found, rows - found + 1, tail)
    successes = found if len(found) == 1 else found + 1  # negative binomial, or Clopper-Pearson
    high = np.where(found < rows, betaincinv(successes, rows - found, 1 - tail), 1)
    table = {"share": share, "low": low, "high": high, "count": found, "rows": rows}
    return pd.DataFrame(table, goal.labels)


@dataclass(frozen=True)
class _Named(By):
    """A stratum for each named value, keyed by its index, and stratum -1 for all other rows."""

    values: tuple[Any, ...] = ()

    def arrays(self, batch: Batch) -> list[pa.Array]:
        column, (codes, (found,)) = batch.stored(self.columns[0]), By(self.columns).codes(batch)
        if pa.types.is_null(found.type):
            indices = pa.array([self.values.index(None) if None in self.values else None], "int32")
        else:
            indices = pc.index_in(found, typed(self.columns[0], self.values, column.type))
        return [pa.DictionaryArray.from_arrays(codes, indices.fill_null(-1), safe=False)]


@dataclass(frozen=True)
class _Meeting(By):
    """Stratum 0 for the rows that meet a condition, and -1 for the others."""

    condition: Any = dataclasses.field(default=None, hash=False)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # every task copies its summaries, and an expression is slow to copy

    def arrays(self, batch: Batch) -> list[pa.Array]:
        indices = np.full(batch.num_rows, -1, np.int32)
        indices[self.condition.rows({c: batch[c] for c in self.columns}, batch.num_rows)] = 0
        return [pa.array(indices)]


@dataclass(frozen=True)
class _Goal:
    """How often the strata of `by` must appear, and what the user calls them."""

    by: By
    counts: tuple[int, ...]
    labels: pd.Index

    def found(self, strata: Groups) -> np.ndarray:
        rows = np.zeros(len(self.counts) + 1, np.int64)
        if strata.keys:
            rows[strata.keys[0].to_numpy()] = strata.rows
        return rows[:-1]

    def shares(self, found: np.ndarray, rows: int) -> np.ndarray:
        """Each value's share of the rows drawn before the last one, which has no bias (Haldane)."""
        maybe_last = found * (found == self.counts)
        return (found - maybe_last / maybe_last.sum()) / (rows - 1) if rows > 1 else found / rows

    def weighted(self, last: Thresholds, table: StratumCounts, sample: StratumCounts) -> Thresholds:
        found, rows = self.found(sample.strata), int(sample.strata.rows.sum())
        each = np.append(self.shares(found, rows) / found, 1 / max(rows - 1, 1))
        weights = table.strata.rows.sum() * each[table.strata.keys[0].to_numpy()]
        return dataclasses.replace(last, weights=weights)

    def quotas(self, strata: Groups) -> np.ndarray:
        for label, count, exist in zip(self.labels, self.counts, self.found(strata), strict=True):
            if count > exist:
                raise DataError(
                    f"{count:,} rows with {self.labels.name} = {label!r} were asked for, "
                    f"but there are only {exist:,}."
                )
        return np.array([*self.counts, 0])[strata.keys[0].to_numpy()]


def _goal(dataset: Dataset, by: Any, counts: Any, where: Any, n: Any) -> _Goal:
    schema, keys = dataset.schema, dataset.origin.ordered_keys
    if (by is None and counts is None) == (where is None and n is None):
        raise ParameterError("Give either by and counts, or where and n.")
    if by is None and counts is None:
        if where is None or not (condition := Filter.of(where, schema, keys)).columns:
            raise ParameterError("where must be a condition on at least one column.")
        label = pd.Index([str(condition.expression)], name="where")
        return _Goal(_Meeting(condition.columns, condition), (whole_number("n", n, 1),), label)
    counts, names = counts_of("counts", counts, 1), require(schema, by, FLAT)
    if len(names) != 1:
        raise ParameterError(f"by must name one column, not {by!r}.")
    if not is_untyped(field := schema.field(names[0])):
        typed(field.name, tuple(counts), field.type)
    labels = pd.Index(list(counts), object, name=field.name)
    return _Goal(_Named(tuple(names), tuple(counts)), tuple(counts.values()), labels)


def _last(each: Thresholds) -> Thresholds:
    """Every stratum is drawn until the last of them is complete."""
    key, position = max(zip(each.keys, each.positions, strict=True))
    return dataclasses.replace(
        each, keys=np.full_like(each.keys, key), positions=np.full_like(each.positions, position)
    )
