"""A seeded sample that is small enough to hold, for methods that compare rows with each other."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.base.labelled import labelled_rows
from dask_reduce.cases.keys import RandomKeys
from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import require, subset
from dask_reduce.graph.dataset import Dataset, Mapped, concatenate
from dask_reduce.graph.scanning import summarize
from dask_reduce.graph.steps import Select
from dask_reduce.summaries.base import Summary


class Sample(Summary):
    """The `size` rows with the smallest keys, among those that have a `target`.

    It can share a read with other summaries, of a dataset that is `numbered`.
    """

    def __init__(
        self, columns: Sequence[str], size: int, keys: RandomKeys, target: str | None = None
    ) -> None:
        self.columns = list(dict.fromkeys([*columns, *([] if target is None else [target])]))
        self.size, self.keys, self.target = size, keys, target
        #: How many rows it was drawn from.
        self.rows = 0
        self._runs: list[tuple[np.ndarray, pa.Table]] = []
        self._limit = np.iinfo(np.uint64).max

    def bind(self, schema: pa.Schema) -> None:
        self.schema = subset(schema, require(schema, self.columns))

    def update(self, batch: Batch) -> None:
        keys, rows = self.keys.of_rows(batch), labelled_rows(batch, self.target)
        eligible = keys if rows is None else keys[rows]
        self.rows += len(eligible)
        chosen = self._smallest(eligible)
        chosen = chosen if rows is None else rows[chosen]
        if len(chosen):
            self._include([(keys[chosen], batch.take(chosen).to_arrow(self.columns))])

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        self._include(other._runs)

    def result(self) -> pa.Table:
        """The rows, in the table's order."""
        self._trim()
        return concatenate(self.schema, *(table for _, table in self._runs))

    def _smallest(self, keys: np.ndarray) -> np.ndarray:
        if np.count_nonzero(keys <= self._limit) > self.size:
            self._limit = np.partition(keys, self.size - 1)[self.size - 1]
        return np.flatnonzero(keys <= self._limit)

    def _include(self, runs: Sequence[tuple[np.ndarray, pa.Table]]) -> None:
        self._runs = [*self._runs, *runs]
        if sum(len(keys) for keys, _ in self._runs) > 2 * self.size:
            self._trim()

    def _trim(self) -> None:
        if self._runs:
            self._smallest(np.concatenate([keys for keys, _ in self._runs]))
            kept = [(keys, table, keys <= self._limit) for keys, table in self._runs]
            self._runs = [(k[mask], table.filter(mask)) for k, table, mask in kept if mask.any()]


def numbered(dataset: Dataset) -> Dataset:
    """The same rows, in batches that know their position. Unknown row counts take a read."""
    return Mapped(dataset, Select(dataset.schema.names), dataset.starts())


def bounded_sample(
    dataset: Dataset,
    columns: Sequence[str],
    size: int,
    random_state: Any,
    target: str | None = None,
) -> Sample:
    """Draw a `Sample` now, in a read of its own."""
    sample = Sample(columns, size, RandomKeys.of(dataset.schema, random_state, "bounded"), target)
    return summarize(numbered(dataset), sample, label="sample").compute()[0]
