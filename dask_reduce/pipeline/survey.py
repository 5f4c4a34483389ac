"""The summaries that the main job is fitted from."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import FLAT, Kind, kind_of
from dask_reduce.core.groups import canonical
from dask_reduce.graph.steps import Edit, Step
from dask_reduce.summaries.base import ColumnSummary, Summary, update_together
from dask_reduce.summaries.profile import ColumnProfile


def may_identify(field: pa.Field) -> bool:
    """Measurements and times are often all distinct without being identifiers."""
    type_ = field.type
    whole = pa.types.is_integer(type_) or (pa.types.is_decimal(type_) and type_.scale <= 0)
    return whole or kind_of(field) is Kind.CATEGORY


class Survey(ColumnSummary[ColumnProfile]):
    """A profile without the parts that the main job does not use."""

    kinds = FLAT
    needs_columns = False

    def new_state(self, field: pa.Field) -> ColumnProfile:
        return ColumnProfile(field, moments=False, distinct=may_identify(field))


def labelled_rows(batch: Batch, target: str | None) -> np.ndarray | None:
    """The rows that have a target, or None if all do."""
    if target is None:
        return None
    values = batch.stored(target)
    if pa.types.is_floating(values.type):
        values = canonical(values)
    missing = pc.is_null(values)
    return np.flatnonzero(~missing.to_numpy(zero_copy_only=False)) if missing.true_count else None


class Labelled(Summary):
    """Other summaries, of only the rows that have a target."""

    def __init__(self, target: str | None, *summaries: Summary) -> None:
        self.target = target
        self.summaries: Sequence[Any] = summaries
        self.rows = 0

    def bind(self, schema: pa.Schema) -> None:
        for summary in self.summaries:
            summary.bind(schema)
        names = [name for summary in self.summaries for name in summary.columns]
        self.columns = list(dict.fromkeys(names if self.target is None else [self.target, *names]))

    def update(self, batch: Batch) -> None:
        self.rows += batch.num_rows
        rows = labelled_rows(batch, self.target)
        batch = batch if rows is None else batch.take(rows)
        if batch.num_rows:
            update_together(self.summaries, batch)

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        for mine, theirs in zip(self.summaries, other.summaries, strict=True):
            mine.merge(theirs)


class KeepLabelled(Step):
    keeps_rows = False

    def __init__(self, target: str) -> None:
        self.reads = [target]

    def output(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit(labelled_rows(batch, self.reads[0]))
