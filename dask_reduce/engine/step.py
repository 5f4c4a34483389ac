"""A step changes the rows or the columns of one batch at a time.

Text that stands for a missing value.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import is_text, subset
from dask_reduce.errors import SourceChangedError
from dask_reduce.io.filters import Filter


class Edit(NamedTuple):
    """What a step does to a batch."""

    #: The rows to keep, ascending and perhaps repeated; None keeps all.
    rows: np.ndarray | None = None
    #: Gives a column that the step writes, for the kept rows.
    column: Callable[[str], pa.Array] | None = None
    #: Summed over a partition, and given to the step's `verify`.
    checksum: int = 0

    def pieces(self, most: int) -> Iterator["Edit"]:
        """The same edit in runs of at most so many kept rows, none of them empty."""
        if self.rows is None or 0 < len(self.rows) <= most:
            yield self
            return
        whole = self.column and functools.cache(self.column)
        for start in range(0, len(self.rows), most):
            run = slice(start, start + most)
            yield Edit(self.rows[run], whole and functools.partial(_run_of, whole, run))


def _run_of(column: Callable[[str], pa.Array], run: slice, name: str) -> pa.Array:
    return column(name)[run]


class Step(ABC):
    """Each step is written once, on Arrow batches, and applied to every kind of input."""

    #: The columns that the step adds or replaces.
    writes: Collection[str] = ()
    #: The input columns that it needs, all at once.
    reads: Sequence[str] = ()
    keeps_rows = True
    #: Whether this is a storage job's step, whose output may replace the input files.
    is_storage = False

    @abstractmethod
    def output(self, schema: pa.Schema) -> pa.Schema:
        """The output's schema. Raises if the input does not suit the step."""

    @abstractmethod
    def edit(self, batch: Batch, state: Any) -> Edit:
        """`state` is what an earlier pass found, if the step was given any."""

    def verify(self, part: int, checksum: int, state: Any) -> bool:
        """Whether a partition, now fully edited, was the same as in an earlier pass."""
        return checksum == 0

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        """The input columns that give the `wanted` output, and how many the step holds."""
        passed = [name for name in wanted if name not in self.writes]
        reads = self.reads if len(passed) < len(wanted) or not self.keeps_rows else ()
        return list(dict.fromkeys([*passed, *reads])), len(reads)


def edits(
    step: Step, batches: Iterable[Batch], part: int, starts: np.ndarray | None, state: Any
) -> Iterator[tuple[Batch, Edit]]:
    """Each batch of one part, with the step's edit of it."""
    position = 0 if starts is None else int(starts[part])
    checksum = 0
    for batch in batches:
        batch.start = position
        edit = step.edit(batch, state)
        yield batch, edit
        position, checksum = position + batch.num_rows, checksum + edit.checksum
    if starts is not None and not (
        position == starts[part + 1] and step.verify(part, checksum, state)
    ):
        raise SourceChangedError.on_second_read()


def edited(step: Step, schema: pa.Schema, batch: Batch, edit: Edit) -> Batch:
    """The batch that results from an edit. Its columns are still made on demand."""
    if edit.rows is None:
        return _SameRows(step, schema, batch, edit)
    kept = batch.take(edit.rows)

    def load(name: str) -> pa.Array:
        if edit.column and name in step.writes:
            return edit.column(name)
        array = kept.pop(name)
        if name not in step.reads:
            batch.release(name)
        return array

    result = Batch(schema, kept.num_rows, load)
    result.start = batch.start
    return result


class _SameRows(Batch):
    """Rows of untouched columns are taken from the source, which may decode only those."""

    def __init__(self, step: Step, schema: pa.Schema, source: Batch, edit: Edit) -> None:
        self._source = source
        self._writes = writes = step.writes if edit.column else ()

        def load(name: str) -> pa.Array:
            return edit.column(name) if edit.column and name in writes else source.stored(name)

        super().__init__(schema, source.num_rows, load)
        self.start = source.start

    def release(self, name: str) -> None:
        super().release(name)
        if name not in self._writes:
            self._source.release(name)

    def take(self, rows: np.ndarray) -> Batch:
        written, passed = super().take(rows), self._source.take(rows)
        return Batch(
            self.schema,
            len(rows),
            lambda name: (written if name in self._writes else passed).pop(name),
        )


class Select(Step):
    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns

    def output(self, schema: pa.Schema) -> pa.Schema:
        return subset(schema, self.columns)

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit()


class InColumnOrder(Step):
    """Another step, which sees the columns named in `order` in that order.

    They are permuted among their own positions, so any other column stays where it is.
    """

    def __init__(self, step: Step, order: Sequence[str]) -> None:
        self.step, self.order = step, order
        self.writes, self.reads, self.keeps_rows = step.writes, step.reads, step.keeps_rows
        self.is_storage = step.is_storage

    def output(self, schema: pa.Schema) -> pa.Schema:
        fields, named = {field.name: field for field in schema}, set(self.order)
        ordered = (fields[name] for name in self.order if name in fields)
        permuted = [next(ordered) if field.name in named else field for field in schema]
        return self.step.output(pa.schema(permuted, schema.metadata))

    def edit(self, batch: Batch, state: Any) -> Edit:
        return self.step.edit(batch, state)

    def verify(self, part: int, checksum: int, state: Any) -> bool:
        return self.step.verify(part, checksum, state)

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        return self.step.needs(wanted)


class Where(Step):
    keeps_rows = False

    def __init__(self, wanted: Filter) -> None:
        self.wanted = wanted
        self.reads = wanted.columns

    def output(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit(self.wanted.rows({name: batch[name] for name in self.reads}, batch.num_rows))


class Attach(Step):
    """Adds an array, which has a value for each row of the whole table, as a column."""

    def __init__(self, name: str, values: pa.Array) -> None:
        self.name, self.values = name, values
        self.writes = (name,)

    def output(self, schema: pa.Schema) -> pa.Schema:
        return schema.append(pa.field(self.name, self.values.type))

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit(column=lambda name: self.values.slice(batch.start, batch.num_rows))


class Blank(Step):
    """Makes null of some texts, in every text column of `schema`."""

    def __init__(self, schema: pa.Schema, texts: Sequence[str]) -> None:
        self.texts = pa.array(texts, pa.string())
        self.writes = [
            field.name
            for field in schema
            if is_text(field.type.value_type if pa.types.is_dictionary(field.type) else field.type)
        ]

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        return list(wanted), 0

    def output(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        def blanked(name: str) -> pa.Array:
            array = batch.pop(name)
            return pc.if_else(pc.is_in(array, self.texts), None, array)

        return Edit(column=blanked)
