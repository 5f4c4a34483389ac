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
_ENCODED = pa.dictionary(pa.int32(), pa.large_string())


class FrameFiles(Stored):
    """The frame's rows in the frame's order, though in other partitions and the files' types."""

    def __init__(self, layout: Layout, read: ParquetRead, partition_rows: Sequence[int]) -> None:
        super().__init__(layout)
        self.frame = read.frame
        #: Where each partition of the frame starts, then the row count.
        self.edges = running_total(*partition_rows)
        #: Otherwise each partition's rows are numbered from 0.
        self.has_index = read.has_index
        joined = any(len(pieces) > 1 for pieces in read.partitions)
        #: What Dask must read beside the index. Without the hive keys it guesses their types anew
        #: for each file, and it loses the rows of pieces that are `joined` with no column.
        self.index_companions = [
            label
            for i, label in enumerate(self.frame.columns)
            if label in layout.origin.hive_keys or (joined and i == 0)
        ]


def _files_of(expression: Any) -> FrameFiles | None:
    """None unless the expression only reads files that all have one schema."""
    if (read := parquet_read(expression)) is None:
        return None
    urls = [Url(read.fs, path) for path in read.paths]
    partitions = [
        [(str(Url(read.fs, path)), groups) for path, groups in pieces] for pieces in read.partitions
    ]
    try:
        layout, _ = open_files(urls, None, None, None)
        rows = None if layout.origin.repairs else _partition_rows(layout, partitions)
    except ReduceError:  # what we refuse as a path, Dask may still read
        return None
    return None if rows is None else FrameFiles(layout, read, rows)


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


def frame_dataset(frame: dd.DataFrame) -> Dataset:
    """The frame's rows, with the frame's schema, by the fastest way that gives the same values."""
    computed = FrameSource(frame)
    root, sources = trace_columns(frame)
    dataset = dataset_behind(root) or _files_of(root)
    step = dataset and _AsFrame.of(dataset, computed, sources)
    return _Picked(dataset, step, computed) if dataset and step else computed


class _Picked(Mapped):
    def __init__(self, parent: Dataset, step: Step, computed: FrameSource) -> None:
        super().__init__(parent, step)
        self.frame, self.origin = computed.frame, computed.origin
        self.fingerprint = parent.fingerprint and f"{parent.fingerprint}-{computed.fingerprint}"


class _AsFrame(Step):
    """Gives columns the names and the types that a frame has for them."""

    def __init__(self, schema: pa.Schema, sources: Mapping[str, str]) -> None:
        self.schema, self.sources = schema, sources
        #: The type that each is cast to, if any.
        self.writes: dict[str, pa.DataType | None] = {}
        #: Dask makes categories of hive keys.
        self.categories: dict[str, pa.Array] = {}

    @classmethod
    def of(
        cls, dataset: Dataset, frame: FrameSource, sources: Mapping[Any, Any]
    ) -> "_AsFrame | None":
        """None if pandas could change the values of a column on their way into the frame."""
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
            return array.cast(_ENCODED if encoded else wanted)

        return Edit(column=column)


def _type_in_frame(stored: pa.DataType, field: pa.Field) -> pa.DataType | None:
    """The type of a stored column once it has been through pandas, if it keeps its values."""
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
    """The frame's categories for a hive key, if each file's value is among them."""
    stored = pa.types.is_dictionary(files.schema.field(name).type)  # then the files have it too
    if stored or not isinstance(dtype, pd.CategoricalDtype):
        return None
    categories = pa.array(dtype.categories)
    values = [piece.keys[name] for part in files.parts for piece in part.pieces]
    try:
        found = pc.is_in(pa.array(values).cast(categories.type), categories, skip_nulls=True)
    except pa.ArrowException:
        return None
    return None if found.false_count else categories
