"""A step's result as a lazy Dask frame, with the partitions and the index of its input."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import Task, TaskRef

from dask_reduce._compat.dask_dataframe import concat, with_unknown_categories
from dask_reduce.core.arrays import EXACT_IN_FLOAT
from dask_reduce.core.batch import Batch, Request
from dask_reduce.core.frames import to_pandas
from dask_reduce.engine.apply import changed_frame, changes_of, with_columns
from dask_reduce.engine.dask_frames import FrameSource, Recipe, Rows, frame_from_tasks
from dask_reduce.engine.dataset import Mapped, concatenate, running_total, unwrapped, with_source
from dask_reduce.engine.frame_pushdown import FrameFiles
from dask_reduce.engine.step import Edit, Step
from dask_reduce.engine.tasks import Graph
from dask_reduce.errors import SourceChangedError
from dask_reduce.io.in_memory import FramePart

_POSITION = "\0position"


def mapped_dask_frame(frame: dd.DataFrame, mapped: Mapped) -> dd.DataFrame:
    """`mapped`, which is one step on `read(frame)`."""
    graph, (source, _) = Graph(), unwrapped(mapped)
    meta = changed_frame(dd.utils.make_meta(frame), mapped.step, mapped.schema, [], nullable=True)
    written = [label for label in meta.columns if str(label) in mapped.step.writes]
    meta = with_unknown_categories(meta, written)
    if isinstance(source, FrameFiles):
        parts, behind = _from_files(graph, source, mapped, meta), mapped
    else:
        assert isinstance(source, FrameSource)
        parts, behind = _from_partitions(graph, source, mapped), None
    divisions = source.frame.divisions
    if len(divisions) != len(parts) + 1:
        divisions = None
    return frame_from_tasks(graph, parts, meta, mapped.origin, divisions, behind)


def _from_partitions(graph: Graph, source: FrameSource, mapped: Mapped) -> list[TaskRef]:
    place = graph.refer(mapped.part_starts), graph.refer(mapped.state)
    needed = set(mapped.step.needs(mapped.schema.names)[0])
    labels = [label for label in source.frame.columns if str(label) in needed]
    change = functools.partial(_changed_partition, mapped.step, source.schema, mapped.schema)
    return [
        graph.add("apply", change, part, *place, recipe, *recipe.references)
        for part, recipe in enumerate(source.recipes(graph, labels, mapped.part_starts is not None))
    ]


def _changed_partition(
    step: Step,
    before: pa.Schema,
    after: pa.Schema,
    part: int,
    starts: Any,
    state: Any,
    recipe: Recipe,
    *inputs: Any,
) -> pd.DataFrame:
    frame = recipe(*inputs)
    batches = FramePart(frame, before).read(Request.whole(step.reads))
    changes = changes_of(step, batches, part, starts, state)
    return changed_frame(frame, step, after, changes, nullable=True)


def _from_files(
    graph: Graph, files: FrameFiles, mapped: Mapped, meta: pd.DataFrame
) -> list[TaskRef]:
    """The steps run on our own partitions. Each row's position then tells its partition."""
    starts, edges = running_total(*files.part_rows), files.edges.tolist()
    numbered = with_source(mapped, Mapped(files, _Number(), starts))
    convert = Rows(_positioned_frame, meta, mapped.schema)
    readers = numbered.readers(graph, Request.whole(mapped.schema.names))
    parts = [graph.add("apply", convert, reader) for reader in readers]
    indexes: Sequence[Any] = [None] * (len(edges) - 1)
    if files.has_index:
        recipes = FrameSource(files.frame).recipes(graph, files.index_companions, ordered=False)
        indexes = [Task(None, recipe, *recipe.references) for recipe in recipes]
    firsts = starts[:-1].searchsorted(edges[:-1], "right") - 1
    stops = np.maximum(starts.searchsorted(edges[1:]), firsts + 1)
    cut = functools.partial(_partition, _without_nulls(meta))
    return [
        graph.add("cut", cut, edges[i], edges[i + 1], index, *parts[first:stop])
        for i, (index, first, stop) in enumerate(zip(indexes, firsts, stops, strict=True))
    ]


class _Number(Step):
    """Adds each row's position. It is in no schema, so later steps pass it on unseen."""

    writes = (_POSITION,)

    def output(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit(column=lambda name: pa.array(batch.start + np.arange(batch.num_rows)))


def _positioned_frame(
    meta: pd.DataFrame, schema: pa.Schema, batches: Iterable[Batch]
) -> pd.DataFrame:
    """The rows with the types of `meta`, and their positions as the index."""
    tables, positions = [], []
    for batch in batches:
        tables.append(batch.to_arrow(schema.names))
        positions.append(batch.stored(_POSITION).to_numpy())
    if not tables:
        return meta.set_axis(pd.Index([], np.int64))
    table, index = concatenate(schema, *tables), pd.Index(np.concatenate(positions))
    special = {
        name: values
        for name, dtype in zip(schema.names, meta.dtypes, strict=True)
        if (values := _extension_array(table.column(name), dtype)) is not None
    }
    # Arrow puts the other columns of one type in one block, which is faster to cut and to join.
    frame = pd.DataFrame(special, index, copy=False)
    if plain := [name for name in schema.names if name not in special]:
        blocks = table.select(plain).to_pandas(use_threads=False).set_axis(index)
        frame = pd.concat([blocks, frame], axis=1) if special else blocks
    return with_columns(frame, schema.names).set_axis(meta.columns, axis=1)


def _extension_array(column: pa.ChunkedArray, dtype: Any) -> Any:
    """None where Arrow's own conversion serves, which makes floats of integers with nulls."""
    if isinstance(dtype, (pd.CategoricalDtype, pd.DatetimeTZDtype)):
        return to_pandas(column)
    if not isinstance(dtype, np.dtype):
        return dtype.__from_arrow__(column)
    if dtype.kind in "iu" and 0 < column.null_count < len(column):
        ends = pc.min_max(column).as_py().values()
        return to_pandas(column) if max(map(abs, ends)) > EXACT_IN_FLOAT else None
    return None


def _without_nulls(meta: pd.DataFrame) -> dict[Any, np.dtype]:
    """The columns whose types cannot hold a null."""
    return {
        label: dtype
        for label, dtype in meta.dtypes.items()
        if isinstance(dtype, np.dtype) and dtype.kind in "biu"
    }


def _narrowed(frame: pd.DataFrame, dtypes: Mapping[Any, np.dtype]) -> pd.DataFrame:
    """Columns that were widened for the nulls of other rows get their `dtypes` back."""
    widened = (label for label, own in frame.dtypes.items() if dtypes.get(label, own) != own)
    whole = {label: dtypes[label] for label in widened if not frame[label].hasnans}
    return frame.astype(whole) if whole else frame


def _partition(
    dtypes: Mapping[Any, np.dtype],
    start: int,
    stop: int,
    indexed: pd.DataFrame | None,
    *frames: pd.DataFrame,
) -> pd.DataFrame:
    index = pd.RangeIndex(stop - start) if indexed is None else indexed.index
    if len(index) != stop - start:
        raise SourceChangedError.on_second_read()
    runs = [frame.iloc[slice(*frame.index.searchsorted([start, stop]))] for frame in frames]
    runs = [_narrowed(run, dtypes) for run in [run for run in runs if len(run)] or runs[:1]]
    frame = runs[0] if len(runs) == 1 else concat(runs)
    rows = frame.index.to_numpy() - start
    unchanged = len(rows) == len(index) and (rows == np.arange(len(rows))).all()
    frame.index = index if unchanged else index.take(rows)
    return frame
