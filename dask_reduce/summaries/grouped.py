"""Any summary, once for each group of rows."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import FLAT, require
from dask_reduce.core.groups import By
from dask_reduce.summaries.base import Groups, Summary


class PerGroup(Summary):
    """`parts[slot]` is a copy of `empty` that has seen the rows of one group."""

    def __init__(self, by: Sequence[str], empty: Summary, max_groups: int) -> None:
        self.groups = Groups(By(tuple(by)), max_groups)
        self.empty = empty
        self.parts: list[Any] = []

    def bind(self, schema: pa.Schema) -> None:
        self.empty.bind(schema)
        by = require(schema, self.groups.by.columns, FLAT)
        self.columns = list(dict.fromkeys([*by, *self.empty.columns]))

    def update(self, batch: Batch) -> None:
        tally = self.groups.by.tally(batch)
        for i, part in enumerate(self._parts_at(self.groups.add(tally.keys, tally.counts))):
            rows = tally.order[tally.bounds[i] : tally.bounds[i + 1]]
            part.update(batch.take(rows) if len(rows) else batch)

    def merge(self, other: Self) -> None:
        slots = self.groups.add(other.groups.keys, other.groups.rows)
        for part, theirs in zip(self._parts_at(slots), other.parts, strict=False):
            part.merge(theirs)

    def _parts_at(self, slots: np.ndarray) -> list[Any]:
        self.parts += [copy.deepcopy(self.empty) for _ in range(len(self.parts), len(self.groups))]
        return [self.parts[slot] for slot in slots]
