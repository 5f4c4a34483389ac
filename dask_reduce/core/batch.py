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

    def __init__(self, schema: pa.Schema, num_rows: int, load: Callable[[str], pa.Array]) -> None:
        self.schema = schema
        self.num_rows = num_rows
        #: The first row's position in the whole table, where the reader was given it.
        self.start = 0
        self._load = load
        self._stored: dict[str, pa.Array] = {}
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

        def load(name: str) -> pa.Array:
            if len(rows) == 0:
                return pa.nulls(0, self.schema.field(name).type)
            return _taken(self.stored(name), rows, indices)

        return Batch(self.schema, len(rows), load)


def _taken(array: pa.Array, rows: np.ndarray, indices: pa.Array) -> pa.Array:
    """Arrow branches on each null, which for many rows of numbers is several times slower."""
    numbers = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    if not (numbers and array.null_count and len(rows) > max(4096, len(array) // 16)):
        return array.take(indices)
    (bits, data), end = array.buffers(), array.offset + len(array)
    values = np.frombuffer(data, f"u{array.type.byte_width}", end)[array.offset :].take(rows)
    valid = np.unpackbits(np.frombuffer(bits, np.uint8), count=end, bitorder="little")
    bits = np.packbits(valid[array.offset :].take(rows), bitorder="little")
    return pa.Array.from_buffers(array.type, len(rows), [pa.py_buffer(bits), pa.py_buffer(values)])
