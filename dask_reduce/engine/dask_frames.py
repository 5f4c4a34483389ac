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
            Task(None, _batches, self.schema, request, recipe, *recipe.references)
            for recipe in self.recipes(graph, labels, request.ordered)
        ]

    def recipes(self, graph: Graph, labels: Sequence[Any], ordered: bool) -> list["Recipe"]:
        """How to make each partition, with at least the given columns."""
        frame = _optimized(self.frame[list(labels)], ordered)
        if frame.npartitions != self.npartitions:
            frame = _optimized(self.frame, ordered)
        partitions, shared = fuse_partitions(frame)
        copies = {}
        for key, task in shared.items():
            function, *arguments = call_of(task)
            if type(function) is Rows:
                copies[key] = graph.add("apply", function, *arguments)
        graph.tasks.update(shared)
        return [
            Recipe(function, keys, [copies.get(key, TaskRef(key)) for key in keys])
            for function, keys in partitions
        ]


class Rows(functools.partial):
    """Marks a task of ours that makes the rows of several partitions. Each pass runs its own."""


class Recipe:
    """The tasks that only one partition needs, run inside the task that uses it.

    Were they left in the graph, two passes would share them, and Dask would hold the whole
    frame in memory from the first pass to the last.
    """

    def __init__(
        self, function: Callable[..., pd.DataFrame], keys: list[Any], references: list[TaskRef]
    ) -> None:
        self.function, self.keys, self.references = function, keys, references

    def __call__(self, *inputs: Any) -> pd.DataFrame:
        return self.function(dict(zip(self.keys, inputs, strict=True)))


def _optimized(frame: dd.DataFrame, ordered: bool = False) -> dd.DataFrame:
    # Tuning joins partitions after a projection. Passes over different columns must agree.
    settings: dict[str, Any] = {"optimization.tune.active": False}
    # Dask's disk shuffle, its default without a cluster, orders the rows differently each time.
    if ordered and may_shuffle_on_disk():
        settings["dataframe.shuffle.method"] = "tasks"
    with dask.config.set(settings):
        return frame.optimize()


def _batches(schema: pa.Schema, request: Request, recipe: Recipe, *inputs: Any) -> Iterator[Batch]:
    yield from FramePart(recipe(*inputs), schema).read(request)


class _Layer(UserDict):
    """The tasks of a frame that we made, and where its rows come from.

    It is no real dict, or Dask would pickle every task to name the frame.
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
    """The dataset with the same rows, if the expression is that of a frame that we made of one."""
    layer = layer_of(expression, _Layer)
    return None if layer is None else layer.dataset


def _origin_of(frame: dd.DataFrame) -> Origin:
    """The files behind a frame, as far as its expression tells."""
    layers, given = inputs_of(frame, _Layer)
    origin = layers[-1].origin if layers else Origin()
    paths = [path for layer in layers for path in layer.origin.paths]
    for path in given:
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
    layer, keys = _Layer(graph.tasks, origin, dataset), [part.key for part in parts]
    return dd.from_graph(layer, meta, divisions or (None,) * (len(keys) + 1), keys, "reduced")


def as_dask_frame(dataset: Dataset) -> dd.DataFrame:
    graph, schema = Graph(), dataset.schema
    readers = dataset.readers(graph, Request.whole(schema.names))
    # Every partition must have the same types, so only the footers can call for `FAR_DATES`.
    source, _ = unwrapped(dataset)
    dates = [field.name for field in schema if pa.types.is_date(field.type)]
    far = far_dates(source.parts if isinstance(source, Stored) else (), dates)
    convert = functools.partial(_as_frame, schema, far)
    parts = [graph.add("read", convert, reader) for reader in readers]
    meta = with_unknown_categories(empty := convert(()), list(empty.columns))
    return frame_from_tasks(graph, parts, meta, dataset.origin)


def _as_frame(schema: pa.Schema, far: set[str], batches: Iterable[Batch]) -> pd.DataFrame:
    table = collect(schema, batches)
    for name in far:
        times = cast_times(one_chunk(table[name]), FAR_DATES)
        table = table.set_column(schema.get_field_index(name), name, times)
    return to_frame(table, schema, nullable=True)
