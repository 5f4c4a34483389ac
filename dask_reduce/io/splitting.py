"""Smaller parts of a source that has few."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from dask_reduce.io.layout import Part
from dask_reduce.io.memory import FramePart, TablePart
from dask_reduce.io.parquet import Footer, ParquetPart, Piece

_LEAST_ROWS = 1 << 12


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
