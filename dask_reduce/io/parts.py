"""Which rows of which files a part holds, and whether those files are still the same.

Smaller parts of a source that has few.

Between what values each part's number columns lie, by the Parquet footers.
"""

import functools
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from dask_reduce.core.batch import Batch, Request, rows_per_batch
from dask_reduce.io.csv.reader import CsvPart
from dask_reduce.io.footers import Footer
from dask_reduce.io.in_memory import FramePart, TablePart
from dask_reduce.io.layout import Part
from dask_reduce.io.listing import File
from dask_reduce.io.parquet import ParquetPart, Piece
from dask_reduce.io.stores import for_each

_LEAST_ROWS = 1 << 12

#: How a `File.version` ends if the store gives neither an ETag nor a generation.
_UNMARKED = "None, None, None]"
_SECOND = 10**9
#: Past either of these, the footers would take longer than a quick answer should.
_MOST_FILES, _MOST_CHUNKS = 2000, 100_000
_FIRST_DAY, _LAST_DAY = np.array(["0001-01-01", "9999-12-31"], "M8[D]").astype(int)


def split(part: Part, most: int) -> Sequence[Part]:
    """At most `most` parts with the same rows in the same order. A row group stays whole."""
    if most > 1 and isinstance(part, ParquetPart) and part.pieces:
        pieces = part.pieces
        if len(pieces) < most:
            pieces = tuple(itertools.chain(*(_split_piece(p, most // len(pieces)) for p in pieces)))
        return [replace(part, pieces=pieces[run]) for run in _runs(len(pieces), most)]
    if isinstance(part, (FramePart, TablePart)):
        runs = _runs(part.rows, min(most, part.rows // _LEAST_ROWS))
        if isinstance(part, FramePart):
            return [replace(part, frame=part.frame.iloc[run]) for run in runs]
        return [replace(part, table=part.table[run]) for run in runs]
    return [part]


def _split_piece(piece: Piece, most: int) -> list[Piece]:
    if min(most, len(piece.groups)) == 1:
        return [piece]
    piece.file.check_unchanged()
    sizes = Footer.of(piece.file).group_rows
    runs = [piece.groups[run] for run in _runs(len(piece.groups), most)]
    return [replace(piece, groups=run, rows=sum(sizes[i] for i in run)) for run in runs]


def _runs(size: int, most: int) -> list[slice]:
    count = max(1, min(size, most))
    return [slice(i * size // count, (i + 1) * size // count) for i in range(count)]


@dataclass(frozen=True)
class Stretch:
    """The `index`-th of `count` runs of the row groups of a part that is read from files."""

    part: ParquetPart | CsvPart
    index: int = 0
    count: int = 1

    @property
    def rows(self) -> int | None:
        return self.part.rows if self.count == 1 else None

    @property
    def files(self) -> list[File]:
        if isinstance(self.part, CsvPart):
            return [self.part.sheet.file]
        return [piece.file for piece in self.part.pieces]

    def read(self, request: Request) -> Iterator[Batch]:
        yield from split(self.part, self.count)[self.index].read(request)

    def description(self) -> list[Any]:
        """With the schema and the files' `stamp`, this settles the rows."""
        how: list[Any]
        if isinstance(self.part, CsvPart):
            sheet = self.part.sheet
            how = [sheet.dialect, sheet.spelling, self.part.keys]
        else:
            how = [(piece.groups, piece.rows, piece.keys) for piece in self.part.pieces]
        return [[file.path for file in self.files], how, self.index, self.count]


def by_part(parts: Sequence[Part]) -> list[Stretch]:
    """A stretch for each part, or none at all unless every part is read from files."""
    stretches = []
    for part in parts:
        if type(part) is CsvPart:
            # Cells that were parsed earlier may be older than the stamp.
            stretches.append(Stretch(replace(part, sheet=replace(part.sheet, cells=()))))
        elif type(part) is ParquetPart:
            stretches.append(Stretch(part))
        else:
            return []
    return stretches


def by_file(stretches: Sequence[Stretch]) -> list[Stretch]:
    """The same rows, cut where each file alone decides, so that no other file moves a cut."""
    parts = [s.part for s in stretches if isinstance(s.part, ParquetPart)]
    pieces = (piece for part in parts for piece in part.pieces)
    cut = []
    for _, run in itertools.groupby(pieces, lambda piece: piece.file):
        same = list(run)
        groups = tuple(group for piece in same for group in piece.groups)
        whole = replace(same[0], groups=groups, rows=sum(piece.rows for piece in same))
        part = replace(parts[0], pieces=(whole,))
        count = min(len(groups), -(-whole.rows // rows_per_batch(len(part.unified.schema))))
        cut += [Stretch(part, index, count) for index in range(count)]
    return cut or list(stretches)


def stamp(file: File) -> str | None:
    """What any rewrite of the file changes, or None if its store has no such thing."""
    file.check_unchanged()
    if not file.url.is_local:
        # A web server's ETag may be no more than the size and the time, to the second.
        weak = file.version.endswith(_UNMARKED) or "http" in file.fs.protocol
        return None if weak else repr([file.fs.protocol, file.version])
    # Copying tools restore the time of modification, but cannot set the time of change.
    status = os.stat(file.path)
    changed = status.st_ctime_ns
    if changed % _SECOND == 0 and time.time_ns() - changed < 2 * _SECOND:
        return None  # a clock this coarse would give the next write the same time
    return repr([status.st_size, status.st_mtime_ns, changed, status.st_ino])


class Extents:
    """The footers are read when first asked for. Other sources have unknown extents, NaN."""

    def __init__(self, parts: Sequence[Part], names: Sequence[str]) -> None:
        self._parts = [part.pieces if isinstance(part, ParquetPart) else () for part in parts]
        self._names = {name: i for i, name in enumerate(names)}
        #: Each part's stored rows.
        self.rows = np.array([sum(piece.rows for piece in pieces) for pieces in self._parts])

    def of(self, name: str) -> np.ndarray:
        """For each part, its row groups' least and greatest value, averaged by their rows."""
        if name not in self._names:
            return np.full((len(self.rows), 2), np.nan)
        return self._table[:, self._names[name]]

    @functools.cached_property
    def _table(self) -> np.ndarray:
        table = np.full((len(self._parts), len(self._names), 2), np.nan)
        pieces = list(itertools.chain(*self._parts))
        chunks = len(self._names) * sum(len(piece.groups) for piece in pieces)
        if 0 < len(pieces) <= _MOST_FILES and chunks <= _MOST_CHUNKS:
            sums = iter(for_each(pieces[0].file.fs, self._summed, pieces))
            for i, own in enumerate(self._parts):
                table[i] = sum(itertools.islice(sums, len(own))) / self.rows[i]
        return table

    def _summed(self, piece: Piece) -> np.ndarray:
        piece.file.check_unchanged()
        metadata = piece.file.inspect(pq.read_metadata)
        stored = _leaf_numbers(metadata)
        groups = [metadata.row_group(i) for i in piece.groups]
        sums = np.full((len(self._names), 2), np.nan)
        for name, at in self._names.items():
            if name in stored:
                ends = [_ends(group.column(stored[name]).statistics) for group in groups]
                sums[at] = np.array([group.num_rows for group in groups]) @ np.array(ends)
            elif name in piece.keys:
                sums[at] = piece.rows * _number(piece.keys[name].as_py())
        return sums


def far_dates(parts: Sequence[Part], names: Sequence[str]) -> set[str]:
    """The date columns among `names` whose footers show a date outside the years 1 to 9999."""

    def in_file(piece: Piece) -> set[str]:
        metadata = piece.file.inspect(pq.read_metadata)
        stored = _leaf_numbers(metadata)
        return {
            name
            for name, group in itertools.product(stored.keys() & set(names), piece.groups)
            if (days := metadata.row_group(group).column(stored[name]).statistics) is not None
            and days.logical_type.type == "DATE"
            and days.has_min_max
            and (days.min_raw < _FIRST_DAY or days.max_raw > _LAST_DAY)
        }

    pieces = [piece for part in parts if isinstance(part, ParquetPart) for piece in part.pieces]
    if not (names and pieces):
        return set()
    return set().union(*for_each(pieces[0].file.fs, in_file, pieces))


def _leaf_numbers(metadata: pq.FileMetaData) -> dict[str, int]:
    return {metadata.schema.column(i).path: i for i in range(metadata.num_columns)}


def _ends(statistics: Any) -> tuple[float, float]:
    if statistics is None or not statistics.has_min_max:
        return np.nan, np.nan
    return _number(statistics.min), _number(statistics.max)


def _number(value: Any) -> float:
    """Values so large that sums of them could overflow are as good as unknown."""
    usable = isinstance(value, (int, float, Decimal)) and abs(float(value)) < 1e290
    return float(value) if usable else np.nan
