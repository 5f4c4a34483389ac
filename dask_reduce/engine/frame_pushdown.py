"""A Dask frame that only picks columns of files or of a dataset is read from there directly.

That skips Dask's reader and the conversion to pandas.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dask_reduce._compat.dask_expr import ParquetRead, parquet_read, trace_columns
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import is_text, is_untyped
from dask_reduce.engine.dask_frames import FrameSource, dataset_behind
from dask_reduce.engine.dataset import Dataset, Mapped, Stored, running_total
from dask_reduce.engine.step import Edit, Step
from dask_reduce.errors import ReduceError
from dask_reduce.io.files import open_files
from dask_reduce.io.layout import Layout
from dask_reduce.io.stores import Url

#: A file's name, and the row groups of it that are read, or None for all.
_Piece = tuple[str, Sequence[int] | None]
_DICTIONARY_TEXT = pa.dictionary(pa.int32(), pa.large_string())


class FrameFiles(Stored):
    """The Parquet files that a frame reads, in the frame's row order.

    The partitions are the engine's own, and the column types are those of the files.
    """

    def __init__(self, layout: Layout, read: ParquetRead, partition_rows: Sequence[int]) -> None:
        super().__init__(layout)
        self.frame = read.frame
        #: Where each partition of the frame starts, then the row count.
        self.partition_starts = running_total(*partition_rows)
        #: Without an index, each partition's rows are numbered from 0.
        self.has_index = read.has_index
        joined = any(len(pieces) > 1 for pieces in read.partitions)
        #: The columns that Dask must read with the index. Without the hive keys, it guesses their
        #: types anew for each file. With no column at all, it loses the rows of `joined` pieces.
        self.columns_read_with_index = [
            label
            for i, label in enumerate(self.frame.columns)
            if label in layout.origin.hive_keys or (joined and i == 0)
        ]


def _open_frame_files(expression: Any) -> FrameFiles | None:
    """Open the expression's files. Return None unless it only reads files of one schema."""
    if (read := parquet_read(expression)) is None:
        return None
    urls = [Url(read.fs, path) for path in read.paths]
    partitions = [
        [(str(Url(read.fs, path)), groups) for path, groups in pieces] for pieces in read.partitions
    ]
    try:
        layout, _ = open_files(urls, None, None, None)
        rows = None if layout.origin.repairs else _partition_rows(layout, partitions)
    except ReduceError:  # Dask may still read files that `open_files` refuses
        return None
    return None if rows is None else FrameFiles(layout, read, rows)


def _partition_rows(layout: Layout, partitions: Sequence[Sequence[_Piece]]) -> list[int] | None:
    """Return each partition's row count, or None if the row groups differ from the layout's."""
    pieces_by_path: dict[str, list[Any]] = {}
    for part in layout.parts:
        for piece in getattr(part, "pieces", ()):
            pieces_by_path.setdefault(piece.file.path, []).append(piece)
    cuts_by_file = [
        (path, [groups for _, groups in group])
        for path, group in itertools.groupby(itertools.chain(*partitions), lambda piece: piece[0])
    ]
    # A file without rows is listed, but has no piece.
    listed = set(layout.origin.paths)
    if [path for path, _ in cuts_by_file if path in pieces_by_path or path not in listed] != list(
        pieces_by_path
    ):
        return None
    counts: list[int] = []
    for path, cuts in cuts_by_file:
        if path not in pieces_by_path:
            counts += [0] * len(cuts)
        elif cuts == [None]:
            counts.append(sum(piece.rows for piece in pieces_by_path[path]))
        else:
            metadata = pieces_by_path[path][0].file.inspect(pq.read_metadata)
            chosen = [cut for cut in cuts if cut is not None]
            all_groups = list(range(metadata.num_row_groups))
            if len(chosen) < len(cuts) or list(itertools.chain(*chosen)) != all_groups:
                return None
            counts += [sum(metadata.row_group(i).num_rows for i in cut) for cut in chosen]
    remaining = iter(counts)
    return [sum(itertools.islice(remaining, len(pieces))) for pieces in partitions]


def frame_dataset(frame: dd.DataFrame) -> Dataset:
    """Return a frame as a dataset, reading its source directly if that gives the same values."""
    computed = FrameSource(frame)
    root, sources = trace_columns(frame)
    dataset = dataset_behind(root) or _open_frame_files(root)
    if dataset is None:
        return computed
    step = _AsFrame.create(dataset, computed, sources)
    return computed if step is None else _ProjectedFrame(dataset, step, computed)


class _ProjectedFrame(Mapped):
    """A frame's columns, read directly from the files or the dataset that it selects them from."""

    def __init__(self, parent: Dataset, step: Step, computed: FrameSource) -> None:
        super().__init__(parent, step)
        self.frame, self.origin = computed.frame, computed.origin
        self.fingerprint = parent.fingerprint and f"{parent.fingerprint}-{computed.fingerprint}"


class _AsFrame(Step):
    """Gives columns the names and the types that a frame has for them."""

    def __init__(self, schema: pa.Schema, sources: Mapping[str, str]) -> None:
        self.schema, self.sources = schema, sources
        #: The type that each written column is cast to, or None for no cast.
        self.writes: dict[str, pa.DataType | None] = {}
        #: The categories of each hive key, which Dask reads as a categorical.
        self.categories: dict[str, pa.Array] = {}

    @classmethod
    def create(
        cls, dataset: Dataset, frame: FrameSource, sources: Mapping[Any, Any]
    ) -> "_AsFrame | None":
        """Return the step, or None if converting a column to pandas could change its values."""
        step = cls(frame.schema, {str(label): str(source) for label, source in sources.items()})
        fields = dict(zip(dataset.schema.names, dataset.schema, strict=True))
        keys = dataset.origin.hive_keys if isinstance(dataset, FrameFiles) else ()
        for field, dtype in zip(frame.schema, frame.meta.dtypes, strict=True):
            source = step.sources[field.name]
            if (stored := fields.get(source)) is None:
                return None
            if source in keys:
                if (categories := _key_categories(dataset, source, dtype)) is None:
                    return None
                step.categories[field.name], step.writes[field.name] = categories, stored.type
            elif is_untyped(stored):  # so it has been through this step before
                step.writes[field.name] = None
            elif (wanted := _type_in_frame(stored.type, field)) is None:
                return None
            elif wanted != stored.type or source != field.name or is_untyped(field):
                step.writes[field.name] = wanted
        return step

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        return list(dict.fromkeys(self.sources[name] for name in wanted)), 0

    def output(self, schema: pa.Schema) -> pa.Schema:
        return self.schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        def column(name: str) -> pa.Array:
            array, wanted = batch.pop(self.sources[name]), self.writes[name]
            if wanted is None:
                return array
            if name in self.categories:
                categories = self.categories[name]
                codes = pc.index_in(array.cast(wanted).cast(categories.type), categories)
                return pa.DictionaryArray.from_arrays(codes, categories)
            encoded = pa.types.is_dictionary(array.type) and is_text(self.schema.field(name).type)
            return array.cast(_DICTIONARY_TEXT if encoded else wanted)

        return Edit(column=column)


def _type_in_frame(stored: pa.DataType, field: pa.Field) -> pa.DataType | None:
    """Return a stored column's type after conversion to pandas, or None if values could change."""
    if isinstance(stored, pa.BaseExtensionType):
        return None
    if pa.types.is_dictionary(stored) or pa.types.is_dictionary(field.type):
        if not (pa.types.is_dictionary(stored) and pa.types.is_dictionary(field.type)):
            return None
        values = pa.large_string() if is_text(stored.value_type) else stored.value_type
        return pa.dictionary(pa.int32(), values, stored.ordered)
    wanted = pa.large_string() if is_text(stored) else stored
    return wanted if is_untyped(field) or wanted == field.type else None


def _key_categories(files: Any, name: str, dtype: Any) -> pa.Array | None:
    """Return the frame's categories for a hive key, if they cover every file's value."""
    is_in_files = pa.types.is_dictionary(files.schema.field(name).type)
    if is_in_files or not isinstance(dtype, pd.CategoricalDtype):
        return None
    categories = pa.array(dtype.categories)
    values = [piece.keys[name] for part in files.parts for piece in part.pieces]
    try:
        is_known = pc.is_in(pa.array(values).cast(categories.type), categories, skip_nulls=True)
    except pa.ArrowException:
        return None
    return None if is_known.false_count else categories
