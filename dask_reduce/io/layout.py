"""What a source is before any graph exists: a schema, and parts that can be read apart."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from dask_reduce.core.batch import (
    MAX_CELLS,
    WIDE_BYTES,
    Batch,
    Request,
    rows_per_batch,
    wide_bytes,
    wide_names,
)

_LEAST_PART_CELLS = 1 << 20
_LEAST_PART_ROWS = 1 << 15
_PARTS_WANTED = 16


class Part(Protocol):
    """Consecutive rows that one task reads. It is small and picklable."""

    @property
    def rows(self) -> int | None:
        """The row count, if it is known without reading."""

    def read(self, request: Request) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class Origin:
    """Where a table's rows come from."""

    #: The files and folders that are read, which an output must not replace or join.
    paths: tuple[str, ...] = ()
    #: Columns that come from `key=value` folder names.
    hive_keys: tuple[str, ...] = ()
    #: The size of the files, if all of them are known.
    stored_bytes: int | None = None
    #: What it took to give the files one schema, in words.
    repairs: tuple[str, ...] = ()
    #: For each hive key that is text but has an order, such as `month=01`: its values in order.
    ordered_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Date keys as text, and int96 times without a zone: the types in plans of formats 1 and 2.
    literal_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    #: The int96 columns that may hold nanoseconds, which only writing keeps.
    int96: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Layout:
    schema: pa.Schema
    parts: Sequence[Part]
    origin: Origin = Origin()
    #: Equal for two layouts only if they have the same rows in the same parts.
    fingerprint: str | None = None


def rows_per_part(rows: int, columns: int) -> int:
    """How large a task should be.

    This depends on the data alone, so that no result depends on the machine that computes it.
    """
    columns = max(columns, 1)
    least = _LEAST_PART_CELLS * min(-(-columns // 8), 4)  # each column has a fixed cost in a task
    cells = min(max(rows * columns // _PARTS_WANTED, least), MAX_CELLS)
    return max(-(-cells // columns), min(_LEAST_PART_ROWS, MAX_CELLS // columns))


def enough_rows(request: Request) -> int:
    """From this size on, a batch gains little from being joined to others."""
    return rows_per_batch(len(request.columns)) // 4


def rebatched(
    tables: Iterable[pa.Table | pa.RecordBatch], schema: pa.Schema, request: Request
) -> Iterator[Batch]:
    """Join small tables into full batches, which spreads the fixed costs of a batch."""
    enough, wide = enough_rows(request), wide_names(schema, request.columns)
    waiting: list[pa.Table] = []
    rows = size = 0

    def joined() -> Batch:
        table = pa.concat_tables(waiting) if request.columns else pa.table({"": pa.nulls(rows)})
        waiting.clear()
        return Batch.of(table, schema)

    for table in tables:
        waiting.append(pa.table(table))
        rows, size = rows + table.num_rows, size + (wide_bytes(table.select(wide)) if wide else 0)
        if rows >= enough or size >= WIDE_BYTES:
            yield joined()
            rows = size = 0
    if rows:
        yield joined()
