"""Between what values each part's number columns lie, by the Parquet footers."""

import functools
import itertools
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from dask_reduce.io.layout import Part
from dask_reduce.io.parquet import ParquetPart, Piece
from dask_reduce.io.stores import for_each

#: Past either of these, the footers would take longer than a quick answer should.
_MOST_FILES, _MOST_CHUNKS = 2000, 100_000
_FIRST_DAY, _LAST_DAY = np.array(["0001-01-01", "9999-12-31"], "M8[D]").astype(int)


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
        stored = {metadata.schema.column(i).path: i for i in range(metadata.num_columns)}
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
        stored = {metadata.schema.column(i).path: i for i in range(metadata.num_columns)}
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


def _ends(statistics: Any) -> tuple[float, float]:
    if statistics is None or not statistics.has_min_max:
        return np.nan, np.nan
    return _number(statistics.min), _number(statistics.max)


def _number(value: Any) -> float:
    """Values so large that sums of them could overflow are as good as unknown."""
    usable = isinstance(value, (int, float, Decimal)) and abs(float(value)) < 1e290
    return float(value) if usable else np.nan
