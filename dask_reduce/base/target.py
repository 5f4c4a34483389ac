"""The target: a column's name or an array, and whether it holds classes or numbers.

Leaving out the rows that have no target, or no weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.delayed import Delayed

from dask_reduce.core.arrays import on_axis
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.dtypes import FLAT, ORDERED, kind_of, require, unused_name
from dask_reduce.core.frames import plain_type
from dask_reduce.core.grouping import Tally, canonical, sort_order
from dask_reduce.core.params import require_rows
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.graph import call
from dask_reduce.engine.sources import as_table, is_instance, read
from dask_reduce.engine.step import Attach, Edit, Step
from dask_reduce.errors import DataError, InputTypeError, LimitError
from dask_reduce.summaries.summary import Groups, Summary, update_together

MAX_CLASSES = 1000
#: Up to this many whole numbers are taken for the names of classes.
FEW_CLASSES = 20


@dataclass(frozen=True)
class Target:
    """A target's distinct values, and what follows from them. Every method decides by this class.

    Rows without a value are unlabelled, and are not counted here.
    """

    name: str
    #: Ascending and without null. Of a column with very many values, these may be only some.
    values: pa.Array
    #: The rows that have each value.
    counts: np.ndarray
    #: False if the values are only a sketch of very many.
    complete: bool = True

    @classmethod
    def of(cls, name: str, values: pa.Array, counts: np.ndarray) -> Self:
        """From distinct values in any order, one of which may be null."""
        order = sort_order((values,))[: len(values) - values.null_count]
        return cls(name, values.take(order), counts[order].astype(np.int64))

    @classmethod
    def of_column(cls, name: str, column: pa.Array) -> Self:
        tally = Tally.of([column])
        return cls.of(name, tally.keys[0], tally.counts)

    @classmethod
    def of_groups(cls, groups: Groups) -> Self:
        require_rows(groups.rows.sum())
        return cls.of(groups.by.columns[0], groups.keys[0], groups.rows)

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    @property
    def is_ordered(self) -> bool:
        return kind_of(pa.field("", self.values.type)) in ORDERED

    @property
    def has_classes(self) -> bool:
        """Whether a model should classify it, rather than regress on it.

        Numbers are classes if they repeat, and have two values or up to 20 whole ones.
        """
        if not self.is_ordered:
            return True
        few = self.complete and len(self.values) <= min(FEW_CLASSES, self.rows // 2)
        return few and (len(self.values) <= 2 or not _has_fractions(self.values))

    @property
    def is_discrete(self) -> bool:
        """Whether its values repeat enough to serve as classes, for a method that needs classes."""
        distinct = len(self.values)
        if not self.complete or (_has_fractions(self.values) and distinct == self.rows):
            return False
        return not never_discrete(self.values) and distinct <= max(FEW_CLASSES, self.rows // 2)

    def require_variation(self) -> None:
        if self.complete:
            require_classes(self.name, len(self.values))

    def require_discrete(self) -> None:
        if (len(self.values) > MAX_CLASSES or not self.complete) and not self.is_ordered:
            raise LimitError(
                f"The target {self.name!r} has more than {MAX_CLASSES:,} distinct values, too many "
                "for classes. Choose another target."
            )
        if not self.is_discrete:
            advice = "Bin it first." if self.is_ordered else "Choose another target."
            raise DataError(
                f"The target {self.name!r} has {len(self.values):,} distinct values in "
                f"{self.rows:,} rows, too many for classes: it looks continuous. {advice}"
            )


def never_discrete(values: pa.Array) -> bool:
    """Whether these distinct values rule classes out, whatever rows are still to be read."""
    return len(values) > (FEW_CLASSES if _has_fractions(values) else MAX_CLASSES)


def _has_fractions(values: pa.Array) -> bool:
    inexact = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
    return inexact and bool(np.any(np.modf(on_axis(values)[0])[0]))


def target_name(y: Any) -> str | None:
    """The column that `y` names, or None if `y` is absent or an array."""
    return str(y) if isinstance(y, (str, int, np.integer)) else None


def with_target(data: Any, dataset: Dataset, y: Any) -> tuple[Dataset, str]:
    """`dataset`, which is `read(data)`, with the target as a column; and that column's name."""
    if (name := target_name(y)) is not None:
        return dataset, require(dataset.schema, name, FLAT)[0]
    name = unused_name(dataset.schema, "target")
    if dask.is_dask_collection(y):
        frame = as_table(data)
        if not is_instance(frame, "dask.dataframe", "DataFrame"):
            raise InputTypeError("A Dask target needs Dask data. Otherwise, name a column.")
        if hasattr(y, "chunks") and hasattr(data, "chunks") and not np.isnan(data.shape[0]):
            y = y.rechunk(data.chunks[:1])
        return read(frame.assign(**{name: y})), name
    if not hasattr(y, "__len__"):
        y = np.asarray(y)
    if np.ndim(y) != 1:
        raise InputTypeError("The target must be a column's name, or an array of one dimension.")
    values = one_chunk(y if isinstance(y, (pa.Array, pa.ChunkedArray)) else pa.array(pd.Series(y)))
    starts = dataset.starts()
    if isinstance(starts, Delayed):
        starts = call("check", _of_length, starts, len(values))
    else:
        _of_length(starts, len(values))
    return Mapped(dataset, Attach(name, values.cast(plain_type(values.type))), starts), name


def _of_length(starts: np.ndarray, length: int) -> np.ndarray:
    if starts[-1] != length:
        raise DataError(f"The target has {length:,} values, but the data has {starts[-1]:,} rows.")
    return starts


def require_classes(name: str, classes: int) -> None:
    if classes == 0:
        raise DataError(f"No row has a value for the target {name!r}. Choose another target.")
    if classes == 1:
        raise DataError(
            f"The target {name!r} has only one class, so nothing can predict it. "
            "Choose another target, or check any filters."
        )


def class_slots(groups: Groups, allow_one: bool = False) -> np.ndarray:
    """The slots of the classes, in the order of their values."""
    target = Target.of_groups(groups)
    if len(target.values) != 1 or not allow_one:
        target.require_variation()
    target.require_discrete()
    return groups.order()[: len(target.values)]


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


class KeepWeighted(Step):
    """Leaves out the rows of weight 0, which no model learns from."""

    keeps_rows = False

    def __init__(self, weights: str, target: str) -> None:
        self.reads = [weights, target]

    def output(self, schema: pa.Schema) -> pa.Schema:
        require(schema, self.reads)
        return schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        name, target = self.reads
        weights, valid = on_axis(batch[name])
        weights = np.where(valid, weights, np.nan) if len(valid) else weights
        labelled = labelled_rows(batch, target)
        checked = weights if labelled is None else weights[labelled]
        if not np.all((checked >= 0) & np.isfinite(checked)):
            raise DataError(f"The weights {name!r} must not be null, negative or infinite.")
        return Edit(np.flatnonzero(weights != 0) if (weights == 0).any() else None)


class KeepLabelled(Step):
    keeps_rows = False

    def __init__(self, target: str) -> None:
        self.reads = [target]

    def output(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit(labelled_rows(batch, self.reads[0]))
