"""The lazy Arrow table that every input becomes."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed
from dask.task_spec import Task

from dask_reduce.core.batch import MAX_ROWS, Batch, Request, rows_per_batch
from dask_reduce.core.columns import label_of
from dask_reduce.core.frames import to_frame
from dask_reduce.graph.steps import Step, edited, edits
from dask_reduce.graph.tasks import Graph
from dask_reduce.io.layout import Layout, Origin, Part

if TYPE_CHECKING:
    import dask.dataframe as dd


class Dataset(ABC):
    """A lazy Arrow table, from :func:`read` or from a step applied to files.

    Attributes
    ----------
    schema : pyarrow.Schema
    """

    schema: pa.Schema
    origin: Origin
    #: Each partition's row count, or None where only reading can tell.
    part_rows: Sequence[int | None]
    #: Equal for two datasets only if they have the same rows in the same partitions.
    fingerprint: str | None = None
    #: An upper bound on the rows of a sample, if one is known.
    most_rows: int | None = None
    #: Whether every read is sure to give the rows in the same order.
    steady = False

    @abstractmethod
    def readers(self, graph: Graph, request: Request) -> list[Task]:
        """For each partition, a task to nest in another, which gives an iterator of batches."""

    @property
    def columns(self) -> list[Any]:
        """The column names."""
        return [label_of(field) for field in self.schema]

    @property
    def npartitions(self) -> int:
        """How many tasks one read takes."""
        return len(self.part_rows)

    @property
    def num_rows(self) -> int | None:
        """The row count, or None if only reading can tell."""
        known = [rows for rows in self.part_rows if rows is not None]
        return sum(known) if len(known) == self.npartitions else None

    def __repr__(self) -> str:
        rows = "unknown" if self.num_rows is None else f"{self.num_rows:,}"
        return f"Dataset({rows} rows, {len(self.schema)} columns, {self.npartitions} partitions)"

    def to_arrow(self) -> pa.Table:
        """Read everything into one ``pyarrow.Table``, which must fit in memory."""
        graph = Graph()
        readers = self.readers(graph, Request.whole(self.schema.names))
        parts = [graph.add("read", collect, self.schema, reader) for reader in readers]
        return graph.delayed(graph.add("collect", concatenate, self.schema, *parts)).compute()

    def compute(self) -> pd.DataFrame:
        """Read everything into one pandas frame, which must fit in memory.

        Integers and flags with nulls get pandas' nullable types, so no value changes.
        """
        return to_frame(self.to_arrow(), self.schema)

    def to_dask(self) -> "dd.DataFrame":
        """The same table as a lazy Dask DataFrame. Integers and flags get nullable types."""
        from dask_reduce.graph.dask_frames import as_dask_frame  # slow to import

        return as_dask_frame(self)

    def starts(self) -> np.ndarray | Delayed:
        """Where each partition starts, then the row count. Unknown counts take a read."""
        if self.num_rows is not None:
            return running_total(*self.part_rows)
        graph = Graph()
        counts = [graph.add("count", _count, r) for r in self.readers(graph, Request.whole(()))]
        return graph.delayed(graph.add("starts", running_total, *counts))


class Stored(Dataset):
    """A dataset whose partitions are read directly."""

    steady = True

    def __init__(self, layout: Layout) -> None:
        self.schema, self.origin, self.fingerprint = (
            layout.schema,
            layout.origin,
            layout.fingerprint,
        )
        self.parts = layout.parts
        self.part_rows = [part.rows for part in layout.parts]

    def readers(self, graph: Graph, request: Request) -> list[Task]:
        return [Task(None, _read, part, request) for part in self.parts]


class Mapped(Dataset):
    """A dataset with a step applied.

    Given `starts`, each batch knows its position. `starts` and the step's `state` may be Delayed.
    """

    def __init__(
        self,
        parent: Dataset,
        step: Step,
        starts: np.ndarray | Delayed | None = None,
        state: Any = None,
        most_rows: int | None = None,
    ) -> None:
        self.parent, self.step, self.part_starts, self.state = parent, step, starts, state
        self.schema, self.origin = step.output(parent.schema), parent.origin
        self.part_rows = parent.part_rows if step.keeps_rows else [None] * parent.npartitions
        self.most_rows = parent.most_rows if most_rows is None else most_rows
        self.steady = parent.steady

    def readers(self, graph: Graph, request: Request) -> list[Task]:
        columns, held = self.step.needs(request.columns)
        # Of a small sample, all columns together weigh no more than one of the parent's.
        few = self.most_rows is not None and self.most_rows < rows_per_batch(request.held)
        after = 1 if few and not self.step.keeps_rows else request.held
        held = min(max(len(columns), after) + len(self.step.writes), after + held)
        ordered = request.ordered or self.part_starts is not None
        starts, state = graph.refer(self.part_starts), graph.refer(self.state)
        apply = functools.partial(_apply, self.step, self.schema)
        return [
            Task(None, apply, reader, part, starts, state)
            for part, reader in enumerate(
                self.parent.readers(graph, Request(tuple(columns), held, ordered))
            )
        ]


class Positions(Dataset):
    """The rows of another dataset without their columns, so that nothing is read."""

    def __init__(self, like: Dataset, starts: np.ndarray | Delayed) -> None:
        self.schema, self.origin, self.part_rows = pa.schema([]), like.origin, like.part_rows
        self.part_starts = starts

    def readers(self, graph: Graph, request: Request) -> list[Task]:
        starts = graph.refer(self.part_starts)
        return [Task(None, _positions, part, starts) for part in range(self.npartitions)]


def unwrapped(dataset: Dataset) -> tuple[Dataset, list[Mapped]]:
    """The dataset below all steps, and those with a step, the last applied first."""
    layers = []
    while isinstance(dataset, Mapped):
        layers.append(dataset)
        dataset = dataset.parent
    return dataset, layers


def with_source(dataset: Dataset, source: Dataset) -> Dataset:
    """The same steps on another source, which must have the same rows."""
    if not isinstance(dataset, Mapped):
        return source
    twin = copy.copy(dataset)
    twin.parent = with_source(dataset.parent, source)
    return twin


def _positions(part: int, starts: np.ndarray) -> Iterator[Batch]:
    for start in range(starts[part], starts[part + 1], MAX_ROWS):
        rows = min(MAX_ROWS, int(starts[part + 1]) - start)
        batch = Batch.of(pa.table({"": pa.nulls(rows)}), pa.schema([]))
        batch.start = start
        yield batch


def _read(part: Part, request: Request) -> Iterator[Batch]:
    return part.read(request)


def _apply(step: Step, schema: pa.Schema, *source: Any) -> Iterator[Batch]:
    for batch, edit in edits(step, *source):
        # A step that repeats rows must not make a batch too large to hold.
        for piece in edit.pieces(max(batch.num_rows, rows_per_batch(len(schema)))):
            yield edited(step, schema, batch, piece)


def _count(batches: Iterable[Batch]) -> int:
    return sum(batch.num_rows for batch in batches)


def running_total(*counts: Any) -> np.ndarray:
    return np.cumsum([0, *counts])


def collect(schema: pa.Schema, batches: Iterable[Batch]) -> pa.Table:
    return concatenate(schema, *(batch.to_arrow(schema.names) for batch in batches))


def concatenate(schema: pa.Schema, *tables: pa.Table) -> pa.Table:
    filled = [table for table in tables if table.num_rows] or [schema.empty_table()]
    return pa.concat_tables(filled, promote_options="permissive").replace_schema_metadata()
