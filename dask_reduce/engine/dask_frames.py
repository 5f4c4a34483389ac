"""Dask DataFrames as sources, and our own tasks as Dask DataFrames."""

import dataclasses
import functools
import uuid
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import dask
import dask.dataframe as dd
import fsspec
import pandas as pd
import pyarrow as pa
from dask.task_spec import Task, TaskRef

from dask_reduce._compat.dask_dataframe import (
    call_of,
    fuse_partitions,
    may_shuffle_on_disk,
    with_unknown_categories,
)
from dask_reduce._compat.dask_expr import has_stable_order, inputs_of, layer_of
from dask_reduce.core.arrays import cast_times
from dask_reduce.core.batch import Batch, Request, one_chunk
from dask_reduce.core.frames import FAR_DATES, schema_of, to_frame
from dask_reduce.engine.dataset import Dataset, Stored, collect, unwrapped
from dask_reduce.engine.tasks import Graph
from dask_reduce.io.in_memory import FramePart
from dask_reduce.io.layout import Origin
from dask_reduce.io.parts import far_dates
from dask_reduce.io.stores import shown


class FrameSource(Dataset):
    """A dataset whose partitions Dask computes as pandas frames."""

    def __init__(self, frame: dd.DataFrame) -> None:
        self.frame = frame.copy()  # assigning a column changes a frame in place
        self.meta = dd.utils.make_meta(frame)
        self.schema = schema_of(self.meta, has_rows=False)
        self.origin = _origin_of(frame)
        self.fingerprint = dask.base.tokenize(frame)
        self.steady = has_stable_order(frame)

    @functools.cached_property
    def part_rows(self) -> list[None]:  # type: ignore[override]
        return [None] * _optimized(self.frame).npartitions

    def readers(self, graph: Graph, request: Request) -> list[Task]:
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
    schema: pa.Schema, request: Request, fused: FusedPartition, *inputs: Any
) -> Iterator[Batch]:
    yield from FramePart(fused(*inputs), schema).read(request)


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
    layers, input_paths = inputs_of(frame, _TaskLayer)
    origin = layers[-1].origin if layers else Origin()
    paths = [path for layer in layers for path in layer.origin.paths]
    for path in input_paths:
        if "://" in (path := path.removeprefix("file://")):
            paths.append(shown(path))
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
    readers = dataset.readers(graph, Request.whole(schema.names))
    # Every partition must have the same types, so only the footers can call for `FAR_DATES`.
    source, _ = unwrapped(dataset)
    dates = [field.name for field in schema if pa.types.is_date(field.type)]
    far_columns = far_dates(source.parts if isinstance(source, Stored) else (), dates)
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
