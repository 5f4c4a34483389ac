"""Splitting a table into a part to train on and a part to test on."""

import functools
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Self

import dask
import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import FLAT, require
from dask_reduce.core.grouping import By
from dask_reduce.core.params import require_rows
from dask_reduce.engine.apply import same_kind
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.graph import call
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.sources import read
from dask_reduce.engine.step import Edit, Step
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.sampling.allocation import Size, count_strata
from dask_reduce.sampling.bottom_k_out_of_core import (
    KeepBottomK,
    OutOfCoreBottomK,
    SamplingStep,
    first,
    one_stratum,
)
from dask_reduce.sampling.random_keys import Order, RandomKeys, key_at
from dask_reduce.sampling.stratified import quotas_for
from dask_reduce.summaries.summary import Groups, Summary

_BUCKET_BITS = 16


def train_test_split(
    data: Any,
    test_size: float = 0.25,
    *,
    stratify: Any = None,
    bins: Any = None,
    group: Any = None,
    random_state: int | None = None,
    key: Any = None,
) -> tuple[Any, Any]:
    """Put each row in one of two parts, and return (train, test), each in the table's order.

    Partitioning, columns and scheduler change nothing, a larger test part contains a smaller one,
    and the split is independent of a sample with the same seed. Each part takes one pass, after
    two over `stratify` or one over `group`. Memory is a batch; the parts stay lazy. A Dask frame
    whose order changes between reads is an error, unless `group` or `key` is given.

    Parameters
    ----------
    data
        Anything that :func:`read` takes. The parts are of the same kind.
    test_size
        A share of the rows, or their count. It is met exactly, unless `group` or `key` is given.
    stratify, bins
        Columns whose strata are each split in that proportion: `by` and `bins` of
        :func:`stratified_sample`.
    group
        Columns whose equal rows stay together, however many groups there are. Null is a group.
        The size is met to within about half a group, or 0.001% of the rows.
    random_state
        The seed. By default one is drawn now; with `key`, it is 0.
    key
        Columns that identify a row. Its part then depends on nothing but them (or its `group`),
        the seed and `test_size`, so it survives appends, deletions and reordering. No exact size
        can survive those: the table, and each stratum, get `test_size` only on average. Equal
        numbers or times are the same key, whatever their type or unit.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"label": ["a"] * 90 + ["b"] * 10})
    >>> train, test = dr.train_test_split(frame, 0.2, stratify="label")
    >>> len(train), test["label"].value_counts().to_dict()
    (80, {'a': 18, 'b': 2})
    """
    size, dataset = size_of_test(test_size), read(data)
    by = _columns(dataset.schema, "stratify", stratify)
    together = _columns(dataset.schema, "group", group)
    identity = _columns(dataset.schema, "key", key)
    if by and together:
        raise ParameterError("A group may span strata, so give either stratify or group.")
    if bins is not None and not by:
        raise ParameterError("bins is used only with stratify. Give that too.")
    if identity and size.n is not None:
        raise ParameterError("A count of rows cannot survive appends. With key, give a share.")
    seed = 0 if identity and random_state is None else random_state
    keys = RandomKeys.of(dataset.schema, seed, "split", together or identity, bool(together))
    if identity:
        train, test = _both(Mapped(dataset, _Below(keys), state=key_at(size.frac)))
    elif together:
        counted = summarize(dataset, _GroupRows(keys), label="count")
        limit = call("threshold", _between_groups, size, counted)
        train, test = _both(Mapped(dataset, _Below(keys), state=limit))
    else:
        train, test = _exact(dataset, size, keys, by, bins)
    return same_kind(data, train), same_kind(data, test)


def _columns(schema: pa.Schema, argument: str, given: Any) -> list[str]:
    """scikit-learn's function takes the values themselves, so users will give those."""
    if dask.is_dask_collection(given) or (np.ndim(given) and len(given) > len(schema)):
        raise ParameterError(
            f"{argument} takes the names of columns, not their values. Add those to the table."
        )
    return require(schema, given, FLAT)


def size_of_test(test_size: Any) -> Size:
    if isinstance(test_size, Integral):
        if int(test_size) > 0 and not isinstance(test_size, bool):
            return Size(int(test_size))
    elif isinstance(test_size, Real) and 0 < float(test_size) < 1:
        return Size(None, float(test_size))
    elif hasattr(test_size, "shape") and not isinstance(test_size, Real):
        raise ParameterError("The second argument is test_size. Make the target a column.")
    raise ParameterError(
        f"test_size must be a share between 0 and 1, or a count of rows, not {test_size!r}."
    )


def rows_to_test(size: Size, rows: int) -> int:
    """Neither part is empty."""
    require_rows(rows)
    if max(1, size.n or 0) >= rows:
        raise DataError(
            f"Testing on {size.n or 1:,} of only {rows:,} rows leaves none to train on."
        )
    return min(max(size.total(rows), 1), rows - 1)


def _both(test: Mapped) -> list[Mapped]:
    return [Mapped(test.parent, _Rest(test.step), test.part_starts, test.state), test]


def _exact(
    dataset: Dataset, size: Size, keys: RandomKeys, by: Sequence[str], bins: Any
) -> list[Mapped]:
    most_rows = size.n if dataset.num_rows is None else rows_to_test(size, dataset.num_rows)
    order = Order(dataset, lasting=True)  # the parts are often computed one after the other
    counts = first(count_strata(dataset, by, bins)[1]) if by else one_stratum(order.starts())
    bottom_k = OutOfCoreBottomK(dataset, KeepBottomK(By(tuple(by)), keys), counts)
    last = bottom_k.thresholds(functools.partial(_quotas, size, int(keys.salt[0])), most_rows)
    return [order.checked(part) for part in _both(bottom_k.sample(last, most_rows))]


def _quotas(size: Size, seed: int, strata: Groups) -> np.ndarray:
    return quotas_for(strata, strata.rows, rows_to_test(size, strata.rows.sum()), 0, lot=seed)


class _GroupRows(Summary):
    """The rows in each range of keys. A group has one key, so no range divides it."""

    def __init__(self, keys: RandomKeys) -> None:
        self.keys, self.columns = keys, keys.columns
        self.counts: Any = 0

    def update(self, batch: Batch) -> None:
        buckets = self.keys.of_rows(batch) >> np.uint64(64 - _BUCKET_BITS)
        self.counts = self.counts + np.bincount(buckets.view(np.int64), None, 1 << _BUCKET_BITS)

    def merge(self, other: Self) -> None:
        self.counts = self.counts + other.counts


def _between_groups(size: Size, counted: Sequence[_GroupRows]) -> np.uint64:
    (summary,) = counted
    wanted, used = rows_to_test(size, np.sum(summary.counts)), np.flatnonzero(summary.counts)
    if len(used) < 2:
        raise DataError(
            f"group={summary.columns} puts all rows in one group, which cannot be split. "
            "Choose other columns."
        )
    nearest = np.abs(np.cumsum(summary.counts[used[:-1]]) - wanted).argmin()
    return np.uint64(used[nearest + 1]) << np.uint64(64 - _BUCKET_BITS)


class _Below(SamplingStep):
    """Keeps the rows whose key is below the state."""

    def __init__(self, keys: RandomKeys) -> None:
        super().__init__(keys.columns)
        self.keys = keys

    def edit(self, batch: Batch, limit: Any) -> Edit:
        return Edit(np.flatnonzero(self.keys.of_rows(batch) < limit))


class _Rest(Step):
    """Keeps the rows that another step drops."""

    keeps_rows = False

    def __init__(self, step: Step) -> None:
        self.step, self.reads = step, step.reads

    def output(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        edit, kept = self.step.edit(batch, state), np.ones(batch.num_rows, np.bool_)
        kept[edit.rows] = False
        return Edit(np.flatnonzero(kept), checksum=edit.checksum)

    def verify(self, part: int, checksum: int, state: Any) -> bool:
        return self.step.verify(part, checksum, state)
