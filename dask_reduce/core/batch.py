"""A run of rows whose columns are decoded on demand."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from dask_reduce.core.columns import is_untyped

T = TypeVar("T")

#: A batch holds at most this many rows, and at most this many values in memory at once.
MAX_ROWS = 1 << 20
MAX_CELLS = 1 << 24
#: Up to this share of a column's rows, decoding only those is faster than decoding all.
_FEW = 1 / 10


@dataclass(frozen=True)
class Request:
    """Which columns will be asked for, and how many of them are held at the same time."""

    columns: tuple[str, ...]
    held: int
    #: Whether another read must give the rows in the same order.
    ordered: bool = False

    @classmethod
    def whole(cls, columns: Iterable[str]) -> Self:
        names = tuple(columns)
        return cls(names, len(names))


def rows_per_batch(columns: int) -> int:
    return max(256, min(MAX_ROWS, MAX_CELLS // max(1, columns)))


def one_chunk(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.Array):
        return array
    if array.num_chunks > 1 and getattr(array.type, "ordered", False):
        # Categories are ordered as they are first met, so start from the fullest list.
        fullest = max(array.chunks, key=lambda chunk: len(chunk.dictionary))
        return pa.concat_arrays([fullest[:1], *array.chunks])[len(fullest[:1]) :]
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


class Batch:
    """Some consecutive rows of a table. ``batch["x"]`` is a ``pyarrow.Array``.

    Decoding a column, using it and letting it go keeps it in the processor's cache, which is
    faster than decoding whole rows. A batch is valid until the next one is read.
    """

    def __init__(
        self,
        schema: pa.Schema,
        num_rows: int,
        load: Callable[[str], pa.Array],
        pick: Callable[[str, np.ndarray], pa.Array | None] | None = None,
    ) -> None:
        """`pick` gives a few ascending rows of a column, or None if `load` is as cheap."""
        self.schema = schema
        self.num_rows = num_rows
        #: The first row's position in the whole table, where the reader was given it.
        self.start = 0
        self._load, self._pick = load, pick
        self._stored: dict[str, pa.Array] = {}
        self._picked: set[str] = set()
        self._derived: dict[str | None, dict[Hashable, Any]] = {}

    @classmethod
    def of(cls, rows: pa.Table | pa.RecordBatch, schema: pa.Schema) -> Self:
        return cls(schema, rows.num_rows, lambda name: one_chunk(rows.column(name)))

    def __getitem__(self, name: str) -> pa.Array:
        array, field = self.stored(name), self.schema.field(name)
        return array if array.type == field.type or is_untyped(field) else array.cast(field.type)

    def to_arrow(self, columns: Iterable[str]) -> pa.Table:
        """The given columns as a table."""
        return pa.table({name: self[name] for name in columns})

    def stored(self, name: str) -> pa.Array:
        """The column as it was read: text may still be dictionary-encoded."""
        if (array := self._stored.get(name)) is None:
            array = self._stored[name] = self._load(name)
        return array

    def shared(self, name: str | None, key: Hashable, compute: Callable[[], T]) -> T:
        """A value derived from one column (or from none), computed once for all who ask."""
        known = self._derived.setdefault(name, {})
        if (value := known.get(key, known)) is known:
            value = known[key] = compute()
        return value

    def release(self, name: str) -> None:
        """Forget a column, and whatever was derived from it."""
        self._stored.pop(name, None)
        self._derived.pop(name, None)

    def pop(self, name: str) -> pa.Array:
        """The stored column, for its last user."""
        array = self.stored(name)
        self.release(name)
        return array

    def take(self, rows: np.ndarray) -> "Batch":
        """The given rows. With none, no column is decoded."""
        indices = pa.array(rows)
        pick = self._pick if self._pick and self._are_few_and_ascending(rows) else None

        def load(name: str) -> pa.Array:
            if len(rows) == 0:
                return pa.nulls(0, self.schema.field(name).type)
            # Whoever comes back for other rows is better served by the whole column.
            if pick and name not in self._stored and name not in self._picked:
                self._picked.add(name)
                if (picked := pick(name, rows)) is not None:
                    return picked
            return self.stored(name).take(indices)

        return Batch(self.schema, len(rows), load)

    def _are_few_and_ascending(self, rows: np.ndarray) -> bool:
        few = 0 < len(rows) <= _FEW * self.num_rows
        return (
            few and rows[0] >= 0 and rows[-1] < self.num_rows and not (rows[1:] < rows[:-1]).any()
        )
