"""Dask DataFrames as sources, and our own tasks as Dask DataFrames."""

import dataclasses
import functools
import os
import uuid
from collections import Counter, UserDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import dask
import dask.dataframe as dd
import fsspec
import pandas as pd
import pyarrow as pa
from dask.dataframe.utils import clear_known_categories
from dask.task_spec import Alias, DataNode, Task, TaskRef

from dask_reduce.core.arrays import cast_times
from dask_reduce.core.batch import Batch, Request, one_chunk
from dask_reduce.core.frames import FAR_DATES, schema_of, to_frame
from dask_reduce.engine.dataset import Dataset, Stored, collect, unwrapped
from dask_reduce.engine.tasks import Graph
from dask_reduce.io.in_memory import FramePart
from dask_reduce.io.layout import Origin
from dask_reduce.io.parts import far_dates
from dask_reduce.io.stores import shown

#: Expressions that give the same rows in the same order each time. Files can be rewritten.
_STEADY = {
    *("FromPandas", "FromArray", "Partitions", "Filter", "Projection", "Drop", "Assign"),
    *("RenameFrame", "ToFrame", "AsType", "ArrowStringConversion", "Add", "Sub", "Mul", "Div"),
    *("LT", "LE", "GT", "GE", "EQ", "NE", "And", "Or", "Invert", "IsNa", "NotNull"),
}


class FrameSource(Dataset):
    def __init__(self, frame: dd.DataFrame) -> None:
        self.frame = frame.copy()  # assigning a column changes a frame in place
        self.meta = dd.utils.make_meta(frame)
        self.schema = schema_of(self.meta, has_rows=False)
        self.origin = _origin_of(frame)
        self.fingerprint = dask.base.tokenize(frame)
        self.steady = all(type(step).__name__ in _STEADY for step in frame.expr.walk())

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
        nodes, keys = dict(frame.__dask_graph__()), frame.__dask_keys__()
        # Shuffles and futures live on the scheduler, so such graphs must stay as they are.
        plain = all(type(node) in (Task, Alias, DataNode) for node in nodes.values())
        uses = Counter(keys)
        for node in nodes.values() if plain else ():
            uses.update(node.dependencies)
        recipes, renamed = [], {}
        for key in keys:
            own, pending = [], [key]
            while plain and pending:
                step = pending.pop()
                if uses[step] == 1 and step in nodes and type(nodes[step]) is not DataNode:
                    node = nodes.pop(step)
                    # from_delayed makes aliases that do not know their own key.
                    own.append(Alias(step, node.target) if type(node) is Alias else node)
                    pending.extend(own[-1].dependencies)
            recipes.append(Recipe(Task.fuse(*own) if own else Alias(key)))
        for key in [key for key, node in nodes.items() if type(getattr(node, "func", 0)) is Rows]:
            renamed[key] = graph.add("apply", nodes[key].func, *nodes[key].args)
        for recipe in recipes:
            recipe.references = [renamed.get(ref.key, ref) for ref in recipe.references]
        graph.tasks.update(nodes)
        return recipes


class Rows(functools.partial):
    """Marks a task of ours that makes the rows of several partitions. Each pass runs its own."""


class Recipe:
    """The tasks that only one partition needs, run inside the task that uses it.

    Were they left in the graph, two passes would share them, and Dask would hold the whole
    frame in memory from the first pass to the last.
    """

    def __init__(self, node: Any) -> None:
        self.node = node
        self.keys = list(node.dependencies)
        self.references = [TaskRef(key) for key in self.keys]

    def __call__(self, *inputs: Any) -> pd.DataFrame:
        return self.node(dict(zip(self.keys, inputs, strict=True)))


def _optimized(frame: dd.DataFrame, ordered: bool = False) -> dd.DataFrame:
    # Tuning joins partitions after a projection. Passes over different columns must agree.
    settings: dict[str, Any] = {"optimization.tune.active": False}
    # Dask's disk shuffle, its default without a cluster, orders the rows differently each time.
    if ordered and dask.utils.get_default_shuffle_method() == "disk":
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
    layers = (operand for operand in expression.operands if isinstance(operand, _Layer))
    return next((layer.dataset for layer in layers), None)


def _origin_of(frame: dd.DataFrame) -> Origin:
    """The files behind a frame, as far as its expression tells."""
    origin = Origin()
    paths: list[str] = []
    for expression in frame.expr.walk():
        for operand in expression.operands:
            if isinstance(operand, _Layer):
                origin = operand.origin
                paths += origin.paths
        if "ReadParquet" in type(expression).__name__:
            given = expression.path
            for path in [given] if isinstance(given, (str, os.PathLike)) else given:
                if "://" not in (path := os.fspath(path).removeprefix("file://")):
                    paths += fsspec.filesystem("file").glob(path) if "*" in path else [path]
                else:
                    paths.append(shown(path))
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
    return frame_from_tasks(graph, parts, clear_known_categories(convert(())), dataset.origin)


def _as_frame(schema: pa.Schema, far: set[str], batches: Iterable[Batch]) -> pd.DataFrame:
    table = collect(schema, batches)
    for name in far:
        times = cast_times(one_chunk(table[name]), FAR_DATES)
        table = table.set_column(schema.get_field_index(name), name, times)
    return to_frame(table, schema, nullable=True)
