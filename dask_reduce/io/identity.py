"""Which rows of which files a part holds, and whether those files are still the same."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_reduce.core.batch import Batch, Request, rows_per_batch
from dask_reduce.io.csv_reader import CsvPart
from dask_reduce.io.layout import Part
from dask_reduce.io.listing import File
from dask_reduce.io.parquet import ParquetPart
from dask_reduce.io.splitting import split

#: How a `File.version` ends if the store gives neither an ETag nor a generation.
_UNMARKED = "None, None, None]"
_SECOND = 10**9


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
