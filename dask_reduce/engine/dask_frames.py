"""Converting between Dask DataFrames and datasets.

`frame_dataset` opens a frame. In general Dask computes its partitions (`FrameSource`). A frame that
only selects columns of Parquet files or of a dataset is read from there directly (`FrameFiles`),
which skips Dask's reader and the conversion to pandas.

`as_dask_frame` and `frame_from_tasks` convert the other way.
"""

import dataclasses
import functools
import itertools
import uuid
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import dask
import dask.dataframe as dd
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from dask.task_spec import Task, TaskRef

from dask_reduce._compat.dask_dataframe import (
    call_of,
    fuse_partitions,
    may_shuffle_on_disk,
    with_unknown_categories,
)
from dask_reduce._compat.dask_expr import (
    ParquetRead,
    frame_inputs,
    has_stable_order,
    layer_of,
    parquet_read,
    trace_columns,
)
from dask_reduce.core.arrays import cast_times
from dask_reduce.core.batch import Batch, ReadRequest, one_chunk
from dask_reduce.core.dtypes import is_text, is_untyped
from dask_reduce.core.frames import FAR_DATES, schema_of, to_frame
from dask_reduce.engine.dataset import (
    Dataset,
    Mapped,
    Stored,
    collect,
    running_total,
    source_and_layers,
)
from dask_reduce.engine.step import Edit, Step
from dask_reduce.engine.tasks import Graph
from dask_reduce.errors import ReduceError
from dask_reduce.io.files import open_files
from dask_reduce.io.in_memory import FramePart
from dask_reduce.io.layout import Layout, Origin
from dask_reduce.io.parts import out_of_range_dates
from dask_reduce.io.stores import Url, redact_url

#: A file's name, and the row groups of it that are read, or None for all.
_Piece = tuple[str, Sequence[int] | None]
_DICTIONARY_TEXT = pa.dictionary(pa.int32(), pa.large_string())


def frame_dataset(frame: dd.DataFrame) -> Dataset:
    """Return a frame as a dataset, reading its source directly if that gives the same values."""
    computed = FrameSource(frame)
    root, sources = trace_columns(frame)
    dataset = dataset_behind(root) or _open_frame_files(root)
    if dataset is None:
        return computed
    step = _AsFrame.create(dataset, computed, sources)
    return computed if step is None else _ProjectedFrame(dataset, step, computed)


class FrameSource(Dataset):
    """A dataset whose partitions Dask computes as pandas frames."""

    def __init__(self, frame: dd.DataFrame) -> None:
        self.frame = frame.copy()  # assigning a column changes a frame in place
        self.meta = dd.utils.make_meta(frame)
        self.schema = schema_of(self.meta, has_rows=False)
        self.origin = _origin_of(frame)
        self.fingerprint = dask.base.tokenize(frame)
        self.stable_order = has_stable_order(frame)

    @functools.cached_property
    def part_rows(self) -> list[None]:  # type: ignore[override]
        return [None] * _optimized(self.frame).npartitions

    def readers(self, graph: Graph, request: ReadRequest) -> list[Task]:
        wanted = set(request.columns or self.schema.names[:1])
        labels = [label for label in self.frame.columns if str(label) in wanted]
        return [
            Task(None, _read_partition, self.schema, request, fused, *fused.references)
            for fused in self.fused_partitions(graph, labels, request.ordered)
        ]

    def fused_partitions(
        self, graph: Graph, labels: Sequence[Any], ordered: bool
    ) -> list["FusedPartition"]:
        """Return the fused tasks of each partition, which give at least the given columns."""
        frame = _optimized(self.frame[list(labels)], ordered)
        if frame.npartitions != self.npartitions:
            frame = _optimized(self.frame, ordered)
        partitions, shared = fuse_partitions(frame)
        copies = {}
        for key, task in shared.items():
            function, *arguments = call_of(task)
            if type(function) is PerPassTask:
                copies[key] = graph.add("apply", function, *arguments)
        graph.tasks.update(shared)
        return [
            FusedPartition(function, keys, [copies.get(key, TaskRef(key)) for key in keys])
            for function, keys in partitions
        ]


class PerPassTask(functools.partial):
    """Marks an engine task that feeds several partitions. Each pass runs its own copy of it."""


class FusedPartition:
    """The tasks that only one partition needs, fused to run inside the task that uses it.

    If they stayed in the graph, two passes would share them, and Dask would hold the whole frame in
    memory from the first pass to the last.
    """

    def __init__(
        self, function: Callable[..., pd.DataFrame], keys: list[Any], references: list[TaskRef]
    ) -> None:
        self.function, self.keys, self.references = function, keys, references

    def __call__(self, *inputs: Any) -> pd.DataFrame:
        return self.function(dict(zip(self.keys, inputs, strict=True)))


def _optimized(frame: dd.DataFrame, ordered: bool = False) -> dd.DataFrame:
    # Tuning merges partitions after a projection, but passes over different columns must agree.
    settings: dict[str, Any] = {"optimization.tune.active": False}
    # Dask's disk shuffle, its default without a cluster, orders the rows differently each time.
    if ordered and may_shuffle_on_disk():
        settings["dataframe.shuffle.method"] = "tasks"
    with dask.config.set(settings):
        return frame.optimize()


def _read_partition(
    schema: pa.Schema, request: ReadRequest, fused: FusedPartition, *inputs: Any
) -> Iterator[Batch]:
    yield from FramePart(fused(*inputs), schema).read(request)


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
            elif is_untyped(stored):  # the column has already passed through this step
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


class _TaskLayer(UserDict):
    """The tasks of a frame that the engine built, and the origin of its rows.

    It is not a dict, because Dask would pickle every task of a dict to tokenize the frame.
    """

    def __init__(self, tasks: Mapping[Any, Any], origin: Origin, dataset: Dataset | None) -> None:
        super().__init__(tasks)
        self.origin, self.dataset = origin, dataset
        self.token = uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self.token

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"dataset": None}  # a scheduler needs only the tasks


def dataset_behind(expression: Any) -> Dataset | None:
    """Return the dataset that the engine built this frame expression from, or None."""
    layer = layer_of(expression, _TaskLayer)
    return None if layer is None else layer.dataset


def _origin_of(frame: dd.DataFrame) -> Origin:
    """Return the files that a frame reads, as far as its expression shows them."""
    layers, input_paths = frame_inputs(frame, _TaskLayer)
    origin = layers[-1].origin if layers else Origin()
    paths = [path for layer in layers for path in layer.origin.paths]
    for path in input_paths:
        if "://" in (path := path.removeprefix("file://")):
            paths.append(redact_url(path))
        else:
            paths += fsspec.filesystem("file").glob(path) if "*" in path else [path]
    return dataclasses.replace(origin, paths=tuple(paths), stored_bytes=None)


def frame_from_tasks(
    graph: Graph,
    parts: Sequence[TaskRef],
    meta: pd.DataFrame,
    origin: Origin,
    divisions: Any = None,
    dataset: Dataset | None = None,
) -> dd.DataFrame:
    """Return a Dask DataFrame whose partitions are the results of `parts`.

    If `dataset` has the same rows, reading the frame later reads that dataset instead.
    """
    layer, keys = _TaskLayer(graph.tasks, origin, dataset), [part.key for part in parts]
    return dd.from_graph(layer, meta, divisions or (None,) * (len(keys) + 1), keys, "reduced")


def as_dask_frame(dataset: Dataset) -> dd.DataFrame:
    """Return the dataset as a Dask DataFrame with nullable dtypes."""
    graph, schema = Graph(), dataset.schema
    readers = dataset.readers(graph, ReadRequest.whole(schema.names))
    # Every partition must have the same types, so only the footers can call for `FAR_DATES`.
    source, _ = source_and_layers(dataset)
    dates = [field.name for field in schema if pa.types.is_date(field.type)]
    far_columns = out_of_range_dates(source.parts if isinstance(source, Stored) else (), dates)
    convert = functools.partial(_as_frame, schema, far_columns)
    parts = [graph.add("read", convert, reader) for reader in readers]
    empty = convert(())
    meta = with_unknown_categories(empty, list(empty.columns))
    return frame_from_tasks(graph, parts, meta, dataset.origin)


def _as_frame(schema: pa.Schema, far_columns: set[str], batches: Iterable[Batch]) -> pd.DataFrame:
    table = collect(schema, batches)
    for name in far_columns:
        times = cast_times(one_chunk(table[name]), FAR_DATES)
        table = table.set_column(schema.get_field_index(name), name, times)
    return to_frame(table, schema, nullable=True)
