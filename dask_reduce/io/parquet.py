"""Reading Parquet row groups as batches, and packing row groups into parts."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dask_reduce._compat.arrow import leaf_columns
from dask_reduce.core.batch import (
    MAX_ROWS,
    Batch,
    Request,
    is_wide,
    one_chunk,
    regrouped,
    rows_per_batch,
    rows_within,
    wide_bytes,
)
from dask_reduce.core.dtypes import is_text, subset, tick
from dask_reduce.io.footers import (
    UNNAMED_INDEX,
    Width,
    is_repetitive,
    open_parquet,
    range_indexes,
    widths_of,
)
from dask_reduce.io.layout import enough_rows, rebatched, rows_per_part
from dask_reduce.io.listing import File
from dask_reduce.io.schema import Unified
from dask_reduce.io.stores import RemoteFile, resumed, retried

T = TypeVar("T")

_FILES_PER_PART = 128
_SMALL_ROWS = 1 << 15
#: More readers than this at once do not fit in the processor's cache.
_COLUMNS_AT_ONCE = 32
#: A stream holds a batch while it decodes the next, and pages of every column. So its batches
#: get only this share of the budget of values.
_STREAMED_SHARE = 4
#: Short text that is decoded a column at a time gets the budget of this many batches, which makes
#: it about as large as the budget of values.
_SHORT_BATCHES = 6
#: A column of more than `_LONG` bytes a row is decoded in many steps for each batch, since its
#: longest values may lie together.
_LONG, _STEPS = 64, 16
#: One long text in a dictionary does not make the steps shorter than this.
_LEAST_STEP = 256
_BUFFER_BYTES, _ALL_BUFFERS_BYTES = 1 << 20, 1 << 27

_TIMESTAMP = pa.timestamp("us").id
_DAY = 86_400_000_000
_JULIAN_START = -2_440_588 * _DAY
_UNSIGNED_EXCESS = (2**32 * _DAY + 2**64 // 1000 + 2**63) % 2**64 - 2**63


@dataclass(frozen=True)
class Piece:
    """Some row groups of one file."""

    file: File
    groups: tuple[int, ...]
    rows: int
    keys: Mapping[str, pa.Scalar]


@dataclass(frozen=True)
class ParquetPart:
    pieces: tuple[Piece, ...]
    unified: Unified

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def read(self, request: Request) -> Iterator[Batch]:
        enough = min(_SMALL_ROWS, enough_rows(request))
        for small, pieces in itertools.groupby(self.pieces, lambda piece: piece.rows < enough):
            if small and len(self.pieces) > 1 and request.columns:
                wanted = subset(self.unified.schema, request.columns)
                read = functools.partial(_Reader.tables, wanted=wanted)
                tables = (table for piece in pieces for table in self._read(piece, request, read))
                yield from rebatched(tables, self.unified.schema, request)
            else:
                for piece in pieces:
                    yield from self._read(piece, request, _Reader.batches)

    def width(self, names: Sequence[str]) -> float:
        """An estimate of the decoded bytes a row in these wide columns, from the first piece."""
        request = Request.whole(names)
        estimates = (self._read(piece, request, _Reader.width) for piece in self.pieces[:1])
        return sum(itertools.chain(*estimates))

    def time_extents(self, names: Sequence[str]) -> tuple[set[str], set[str]]:
        """The columns with digits below a microsecond, and those that nanoseconds cannot hold."""
        fine, far = set(), set()
        for piece in self.pieces:
            for name, is_fine, is_far in self._read(piece, Request.whole(names), _Reader.extents):
                if is_fine:
                    fine.add(name)
                if is_far:
                    far.add(name)
        return fine, far

    def _read(
        self, piece: Piece, request: Request, read: Callable[["_Reader"], Iterator[T]]
    ) -> Iterator[T]:
        def start() -> Iterator[T]:
            piece.file.check_unchanged()
            with piece.file.open() as source:
                yield from read(_Reader(source, piece, self.unified, request))

        with piece.file.reading("Parquet"):
            yield from resumed(start)
        piece.file.check_unchanged()


class _Reader:
    def __init__(self, source: object, piece: Piece, unified: Unified, request: Request) -> None:
        self.piece, self.unified, self.request = piece, unified, request
        self.source = source
        self.parquet = open_parquet(source)
        self.metadata = self.parquet.metadata
        self.stored = self.parquet.schema_arrow
        stored = set(self.stored.names)
        self.names = [name for name in request.columns if name in stored]
        #: For each column that is read in nanoseconds: its stream, a row, and the rows from there.
        self._cursors: dict[str, tuple[Iterator[pa.Array], int, list[pa.Array]]] = {}
        if isinstance(source, RemoteFile):
            source.expect(self._byte_ranges())

    def _byte_ranges(self) -> Iterator[tuple[int, int]]:
        names = set(self.names)
        leaves = [i for i, name in enumerate(leaf_columns(self.parquet)) if name in names]
        for group in map(self.metadata.row_group, self.piece.groups):
            for chunk in map(group.column, leaves):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                yield start, start + chunk.total_compressed_size

    def _opened(self, **options: Any) -> pq.ParquetFile:
        return open_parquet(self.source, metadata=self.metadata, **options)

    def _reopen(self, streaming: bool) -> None:
        if self._encoded or streaming:
            # Without a buffer, Arrow loads each column chunk whole.
            buffer = min(_BUFFER_BYTES, _ALL_BUFFERS_BYTES // len(self.names)) if streaming else 0
            self.parquet = self._opened(read_dictionary=self._encoded, buffer_size=buffer)

    @functools.cached_property
    def _encoded(self) -> list[str]:
        """Text columns with few distinct values: cheaper to leave encoded."""
        if self.piece.rows < _SMALL_ROWS:
            return []
        text = {name for name in self._widths if is_text(self.unified.schema.field(name).type)}
        groups = [self.metadata.row_group(i) for i in self.piece.groups]
        return [
            name
            for leaf, name in enumerate(leaf_columns(self.parquet) if text else ())
            if name in text
            and groups[0].column(leaf).physical_type == "BYTE_ARRAY"
            and is_repetitive([group.column(leaf) for group in groups], self._widths[name])
        ]

    @functools.cached_property
    def _widths(self) -> dict[str, Width]:
        wide = [name for name in self.names if is_wide(self.stored.field(name).type)]
        return widths_of(self.parquet, self.piece.groups, wide, self._opened)

    def _fits(self, held: int) -> bool:
        """Whether all rows of the `held` widest columns, and of any long ones, fit in a batch."""
        widths = sorted((width.most for width in self._widths.values()), reverse=True)
        long, short = sum(width for width in widths if width > _LONG), sum(widths[:held])
        return self.piece.rows <= min(rows_within(long), rows_within(short, _SHORT_BATCHES))

    def _step(self, rows: int) -> int:
        """How many of a batch's `rows` can be decoded before their size is known."""
        widths = [width for name, width in self._widths.items() if name not in self._encoded]
        stored, most = sum(w.stored for w in widths), sum(w.most for w in widths)
        share = 1 / _STEPS if any(width.stored > _LONG for width in widths) else 0.9
        return min(rows, rows_within(stored, share), max(_LEAST_STEP, rows_within(most, 0.9)))

    def _stream(self, step: int) -> Iterator[pa.RecordBatch]:
        self._reopen(streaming=True)
        return self.parquet.iter_batches(step, self.piece.groups, self.names, use_threads=False)

    def width(self) -> Iterator[float]:
        """The mean size of the first rows, or what the footer shows if that is more."""
        if self.names:
            first = next(self._stream(self._step(_LEAST_STEP)))
            stored = sum(width.stored for width in self._widths.values())
            yield max(stored, wide_bytes(first) / first.num_rows)

    def _column_stream(self, name: str, unit: str) -> Iterator[pa.Array]:
        parquet = self._opened(unit=unit, buffer_size=_BUFFER_BYTES)
        step = _LEAST_STEP if self.stored.field(name).type.num_fields else _SMALL_ROWS
        batches = parquet.iter_batches(step, self.piece.groups, [name], use_threads=False)
        return (batch.column(name) for batch in batches)

    def extents(self) -> Iterator[tuple[str, bool, bool]]:
        """For runs of each column: whether they need nanoseconds, and whether they exceed them."""
        for name in self.names:
            streams = self._column_stream(name, "us"), self._column_stream(name, "ns")
            for runs in zip(*streams, strict=True):
                for coarse, fine in zip(*map(_timestamps, runs), strict=True):
                    ticks, exact = (times.view(pa.int64()).to_numpy() for times in (coarse, fine))
                    most = (2**63 - 1) // tick(coarse.type) - 1
                    # Out of range, both sides wrap around alike.
                    differs = ticks * (tick(coarse.type) // tick(fine.type)) != exact
                    yield name, differs.any(), ((ticks > most) | (ticks < -most)).any()

    def _in_nanoseconds(self, name: str, start: int, num_rows: int) -> pa.Array:
        """Some rows of a column. Arrow takes one int96 unit for a file, so this opens it again."""
        stream, first, held = self._cursors.get(name) or (self._column_stream(name, "ns"), 0, [])
        end = first + sum(map(len, held))
        with self.piece.file.reading("Parquet"):
            while end < start + num_rows:
                if end <= start:
                    first, held = end, []
                held.append(next(stream))
                end += len(held[-1])
        rest = pa.chunked_array(held)[start - first :]
        self._cursors[name] = stream, start, rest.chunks
        return one_chunk(rest[:num_rows])

    def batches(self) -> Iterator[Batch]:
        return itertools.starmap(self._batch, self._runs())

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        """The same rows, all decoded. A file that needs no mending is passed on whole."""
        for start, num_rows, decoded in self._runs():
            if decoded is not None and decoded.schema.equals(wanted) and not self._int96:
                yield decoded
            else:
                yield self._batch(start, num_rows, decoded).to_arrow(wanted.names)

    def _runs(self) -> Iterator[tuple[int, int, pa.Table | None]]:
        """Each batch's first row and size, and its columns unless they are decoded on demand."""
        rows, held = self.piece.rows, self.request.held
        at_once = rows_per_batch(max(len(self.names), held))
        if not self.names:
            for start in range(0, rows, MAX_ROWS):
                yield start, min(MAX_ROWS, rows - start), None
        elif min(_SMALL_ROWS, at_once) <= rows <= rows_per_batch(held) and self._fits(held):
            self._reopen(streaming=False)
            yield 0, rows, None
        else:
            start = 0
            for decoded in self._decoded(at_once):
                yield start, decoded.num_rows, decoded
                start += decoded.num_rows

    def _decoded(self, at_once: int) -> Iterator[pa.Table]:
        rows = self.piece.rows
        # A stream holds a page of every column twice over, and here a page is the whole chunk.
        small = rows <= at_once or (rows < _SMALL_ROWS and len(self.piece.groups) == 1)
        if small and self._fits(len(self.names)):
            whole, size = self._by_columns(), _evenly(rows, at_once)
            return (whole.slice(first, size) for first in range(0, rows, size))
        shared = rows_per_batch(_STREAMED_SHARE * len(self.names))
        size = _evenly(rows, min(at_once, max(shared, _SMALL_ROWS)))
        return regrouped(self._stream(self._step(size)), size)

    def _by_columns(self) -> pa.Table:
        columns = []
        for first in range(0, len(self.names), _COLUMNS_AT_ONCE):
            names = self.names[first : first + _COLUMNS_AT_ONCE]
            table = self.parquet.read_row_groups(self.piece.groups, names, use_threads=False)
            columns += [one_chunk(table.column(name)) for name in names]
        return pa.Table.from_arrays(columns, self.names)

    def _batch(self, start: int, num_rows: int, decoded: pa.Table | None) -> Batch:
        """A batch of rows already decoded or, if none are, of the whole piece on demand."""
        piece, stored = self.piece, set(self.names)

        def load(name: str) -> pa.Array:
            if name not in stored:
                if (twin := self.unified.twins.get(name)) and twin in self.stored.names:
                    times = self._in_nanoseconds(twin, start, num_rows)
                    return self.unified.conform(times, name, piece.file.path)
                if name in self._ranges:
                    index = self._index(self._ranges[name], start, num_rows)
                    return self.unified.conform(index, name, piece.file.path)
                return constant_column(piece.keys, self.unified.schema.field(name), num_rows)
            if decoded is not None:
                array = one_chunk(decoded.column(name))
            else:
                with piece.file.reading("Parquet"):
                    read = self.parquet.read_row_groups
                    table = retried(lambda: read(piece.groups, [name], use_threads=False))
                array = one_chunk(table.column(name))
            return self.unified.conform(self._repaired(array, name), name, piece.file.path)

        return Batch(self.unified.schema, num_rows, load)

    @functools.cached_property
    def _ranges(self) -> dict[str, range]:
        """Row numbers do not stand in for another file's index of times or text."""
        numbers = {field.name for field in self.unified.schema if pa.types.is_integer(field.type)}
        found = range_indexes(self.stored, self.metadata.num_rows).items()
        return {n: span for n, span in found if n in numbers or not UNNAMED_INDEX.fullmatch(n)}

    def _index(self, values: range, start: int, num_rows: int) -> pa.Array:
        sizes = np.array(
            [self.metadata.row_group(i).num_rows for i in range(self.metadata.num_row_groups)]
        )
        skipped = np.where(np.isin(np.arange(len(sizes)), self.piece.groups), 0, sizes)
        rows = np.arange(start, start + num_rows)
        rows += np.cumsum(skipped)[np.cumsum(sizes - skipped).searchsorted(rows, "right")]
        return pa.array(values.start + values.step * rows)

    @functools.cached_property
    def _int96(self) -> set[str]:
        if all(type_.id != _TIMESTAMP for type_ in self.stored.types):
            return set()
        leaves = map(self.metadata.schema.column, range(self.metadata.num_columns))
        return {leaf.path for leaf in leaves if leaf.physical_type == "INT96"}

    def _repaired(self, array: pa.Array, name: str) -> pa.Array:
        """Arrow reads int96 days as unsigned, but Spark's wrap around after the year 287,000."""
        if array.type.id != _TIMESTAMP or name not in self._int96:
            return array
        ticks = array.view(pa.int64())
        wrapped = pc.less(ticks, _JULIAN_START)
        return pc.if_else(wrapped, pc.subtract(ticks, _UNSIGNED_EXCESS), ticks).view(array.type)


def _timestamps(array: pa.Array) -> Iterator[pa.Array]:
    """The timestamps of a column, at any depth, without the nulls."""
    type_ = array.type
    if pa.types.is_timestamp(type_):
        yield array.drop_null()
    elif pa.types.is_struct(type_):
        for child in array.flatten():
            yield from _timestamps(child)
    elif type_.num_fields:
        yield from _timestamps(array.values)


def _evenly(rows: int, most: int) -> int:
    """The size of the fewest equal runs of at most `most` rows."""
    return math.ceil(rows / math.ceil(rows / most))


def constant_column(keys: Mapping[str, pa.Scalar], field: pa.Field, rows: int) -> pa.Array:
    """A column that a file lacks: its hive key's value, or else nulls."""
    key = keys.get(field.name)
    if key is None or not key.is_valid:
        return pa.nulls(rows, field.type)
    if is_text(field.type):
        return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), pa.repeat(key, 1))
    return pa.repeat(key, rows)


def pack(
    files: Iterable[tuple[File, Mapping[str, pa.Scalar], Sequence[tuple[int, int]]]],
    unified: Unified,
) -> list[ParquetPart]:
    """Parts of about equal size, from each file's keys and its (row group, row count) pairs."""
    files = list(files)
    total = sum(rows for _, _, groups in files for _, rows in groups)
    target = rows_per_part(total, len(unified.schema))
    parts: list[list[Piece]] = [[]]
    filled = 0
    for file, keys, groups in files:
        for group, rows in groups:
            if rows == 0:
                continue
            if filled and (filled + rows > 1.25 * target or len(parts[-1]) >= _FILES_PER_PART):
                parts.append([])
                filled = 0
            filled += rows
            pieces = parts[-1]
            if pieces and pieces[-1].file is file and pieces[-1].rows + rows <= MAX_ROWS:
                last = pieces.pop()
                pieces.append(Piece(file, (*last.groups, group), last.rows + rows, keys))
            else:
                pieces.append(Piece(file, (group,), rows, keys))
    return [ParquetPart(tuple(pieces), unified) for pieces in parts]
