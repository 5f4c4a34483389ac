"""The files behind a plain `dd.read_parquet`, read without Dask's reader or pandas."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import dask.dataframe as dd
import pyarrow.parquet as pq

from dask_reduce.errors import ReduceError
from dask_reduce.graph.dataset import Stored, running_total
from dask_reduce.io.files import open_files
from dask_reduce.io.layout import Layout
from dask_reduce.io.stores import Url

#: A file's name, and the row groups of it that are read, or None for all.
_Piece = tuple[str, Sequence[int] | None]


class FrameFiles(Stored):
    """The frame's rows in the frame's order, though in other partitions and the files' types."""

    def __init__(
        self, layout: Layout, frame: dd.DataFrame, partition_rows: Sequence[int], joined: bool
    ) -> None:
        super().__init__(layout)
        self.frame = frame
        #: Where each partition of the frame starts, then the row count.
        self.edges = running_total(*partition_rows)
        #: Otherwise each partition's rows are numbered from 0.
        self.has_index = bool(frame.expr._dataset_info["index"])
        #: What Dask must read beside the index. Without the hive keys it guesses their types anew
        #: for each file, and it loses the rows of pieces that are `joined` with no column.
        self.index_companions = [
            label
            for i, label in enumerate(frame.columns)
            if label in layout.origin.hive_keys or (joined and i == 0)
        ]


def files_of(expression: Any) -> FrameFiles | None:
    """None unless the expression only reads files that all have one schema."""
    try:
        if not _is_plain(expression):
            return None
        fs, given = expression._dataset_info["fs"], expression.path
        partitions = [_pieces(fs, part) for part in expression._plan["parts"]]
        paths = [given] if isinstance(given, (str, os.PathLike)) else given
        urls = [Url(fs, fs._strip_protocol(path)) for path in paths]
    except (AttributeError, LookupError, TypeError):  # none of this is Dask's public interface
        return None
    try:
        layout, _ = open_files(urls, None, None, None)
        rows = None if layout.origin.repairs else _partition_rows(layout, partitions)
    except ReduceError:  # what we refuse as a path, Dask may still read
        return None
    if rows is None:
        return None
    joined = any(len(pieces) > 1 for pieces in partitions)
    return FrameFiles(layout, dd.dask_expr.new_collection(expression), rows, joined)


def _is_plain(expression: Any) -> bool:
    return (
        type(expression).__name__ == "ReadParquetFSSpec"
        and getattr(expression.engine, "__module__", "").startswith("dask.")
        and expression.kwargs.keys() <= {"dtype_backend"}
        and expression.ndim == 2
        and all(expression.operand(o) is None for o in ("filters", "categories", "_partitions"))
    )


def _pieces(fs: Any, partition: Any) -> list[_Piece]:
    parts = partition if isinstance(partition, list) else [partition]
    pieces = [part["piece"] for part in parts]
    return [
        (str(Url(fs, path)), None if groups == [None] else groups) for path, groups, _ in pieces
    ]


def _partition_rows(layout: Layout, partitions: Sequence[Sequence[_Piece]]) -> list[int] | None:
    """None unless the partitions hold just the layout's row groups, in the same order."""
    own: dict[str, list[Any]] = {}
    for part in layout.parts:
        for piece in getattr(part, "pieces", ()):
            own.setdefault(piece.file.path, []).append(piece)
    runs = [
        (path, [groups for _, groups in run])
        for path, run in itertools.groupby(itertools.chain(*partitions), lambda piece: piece[0])
    ]
    # A file without rows is listed, but has no piece.
    listed = set(layout.origin.paths)
    if [path for path, _ in runs if path in own or path not in listed] != list(own):
        return None
    counts: list[int] = []
    for path, cuts in runs:
        if path not in own:
            counts += [0] * len(cuts)
        elif cuts == [None]:
            counts.append(sum(piece.rows for piece in own[path]))
        else:
            metadata = own[path][0].file.inspect(pq.read_metadata)
            chosen = [cut for cut in cuts if cut is not None]
            every = list(range(metadata.num_row_groups))
            if len(chosen) < len(cuts) or list(itertools.chain(*chosen)) != every:
                return None
            counts += [sum(metadata.row_group(i).num_rows for i in cut) for cut in chosen]
    remaining = iter(counts)
    return [sum(itertools.islice(remaining, len(pieces))) for pieces in partitions]
