"""Decoded sizes of wide columns: text, bytes, lists and all else that may take over 8 bytes a row.

The budget of values in `core.batch` bounds the other columns. A dictionary-encoded column counts as
its decoded values, because any consumer may decode it.

A run of rows whose columns are decoded on demand.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.dtypes import is_untyped

#: The most that a batch's wide columns take, unless one row alone is larger.
WIDE_BYTES = 1 << 24

TEXT_AND_BYTES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())

Rows: TypeAlias = pa.Table | pa.RecordBatch


def is_wide(type_: pa.DataType) -> bool:
    if pa.types.is_dictionary(type_):
        return is_wide(type_.value_type)
    return not pa.types.is_null(type_) and not (
        pa.types.is_primitive(type_) and type_.bit_width <= 64
    )


def wide_names(schema: pa.Schema, names: Iterable[str]) -> list[str]:
    return [name for name in names if is_wide(schema.field(name).type)]


def rows_within(width: float, batches: float = 1) -> int:
    """How many rows of `width` bytes fill the wide columns of so many batches. At least one."""
    return max(1, int(batches * WIDE_BYTES / max(width, 1e-6)))


def value_bytes(array: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The decoded size of each value, without offsets and validity bits."""
    type_, types = array.type, pa.types
    if len(array) == 0:
        return np.zeros(0, np.int64)
    if isinstance(array, pa.ChunkedArray):
        return np.concatenate([value_bytes(chunk) for chunk in array.chunks])
    if isinstance(array, pa.ExtensionArray):
        return value_bytes(array.storage)
    if types.is_dictionary(type_):
        sizes = pa.array(value_bytes(array.dictionary)).take(array.indices)
        return sizes.fill_null(0).to_numpy()
    if type_ in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_binary())
    if array.type in TEXT_AND_BYTES:
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    if types.is_struct(type_):
        return sum(map(value_bytes, array.flatten()), np.zeros(len(array), np.int64))
    if isinstance(array, (pa.ListArray, pa.LargeListArray)):  # a map is a list, too
        offsets = array.offsets.to_numpy()
        items = array.values[offsets[0] : offsets[-1]]
        if not is_wide(items.type):
            return np.diff(offsets).astype(np.int64) * items.nbytes // max(len(items), 1)
        return np.diff(np.append(0, value_bytes(items).cumsum())[offsets - offsets[0]])
    return np.full(len(array), array.nbytes // len(array))


def row_bytes(rows: Rows) -> np.ndarray:
    """The decoded size of each row's wide columns."""
    wide = (column for column in rows.columns if is_wide(column.type))
    return sum(map(value_bytes, wide), np.zeros(rows.num_rows, np.int64))


def wide_bytes(rows: Rows) -> int:
    """The decoded size of the wide columns. Only dictionaries need a look at each row."""
    return sum(
        int(value_bytes(column).sum()) if _has_dictionary(column.type) else column.nbytes
        for column in rows.columns
        if is_wide(column.type)
    )


def _has_dictionary(type_: pa.DataType) -> bool:
    children = (type_.field(i).type for i in range(type_.num_fields))
    return pa.types.is_dictionary(type_) or any(map(_has_dictionary, children))


def runs_within(sizes: np.ndarray) -> Iterator[slice]:
    """Consecutive runs of rows with these sizes, each within `WIDE_BYTES` or of one row."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        room = ends[start] - sizes[start] + WIDE_BYTES
        stop = max(start + 1, int(ends.searchsorted(room, "right")))
        yield slice(start, stop)
        start = stop


def regrouped(stream: Iterable[Rows], most_rows: int) -> Iterator[pa.Table]:
    """The same rows, cut to fit `WIDE_BYTES`, and joined while they fit that and `most_rows`."""
    waiting: list[pa.Table] = []
    rows = size = 0
    for table, own in (piece for whole in stream for piece in _cut(pa.table(whole))):
        if waiting and (rows + len(table) > most_rows or size + own > WIDE_BYTES):
            yield pa.concat_tables(waiting)
            waiting, rows, size = [], 0, 0
        waiting.append(table)
        rows, size = rows + len(table), size + own
        if rows >= most_rows:
            yield pa.concat_tables(waiting)
            waiting, rows, size = [], 0, 0
    if waiting:
        yield pa.concat_tables(waiting)


def _cut(table: pa.Table) -> list[tuple[pa.Table, int]]:
    if (size := wide_bytes(table)) <= WIDE_BYTES:
        return [(table, size)]
    sizes = row_bytes(table)
    return [(table[run], int(sizes[run].sum())) for run in runs_within(sizes)]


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
