"""A step's result as a lazy Dask DataFrame, with the partitions and the index of its input.

This is apart from `apply` because `dask.dataframe` is slow to import.
"""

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
from dask_reduce.core.batch import Batch, ReadRequest
from dask_reduce.core.frames import to_pandas
from dask_reduce.engine.apply import apply_changes, collect_changes, select_columns
from dask_reduce.engine.dask_frames import (
    FrameFiles,
    FrameSource,
    FusedPartition,
    PerPassTask,
    frame_from_tasks,
)
from dask_reduce.engine.dataset import (
    Mapped,
    concatenate,
    running_total,
    source_and_layers,
    with_source,
)
from dask_reduce.engine.step import Edit, Step
from dask_reduce.engine.tasks import Graph
from dask_reduce.errors import SourceChangedError
from dask_reduce.io.in_memory import FramePart

_POSITION = "\0position"


def apply_to_dask_frame(frame: dd.DataFrame, mapped: Mapped) -> dd.DataFrame:
    """Return `mapped`, which is one step on `read(frame)`, as a Dask DataFrame."""
    graph, (source, _) = Graph(), source_and_layers(mapped)
    meta = apply_changes(dd.utils.make_meta(frame), mapped.step, mapped.schema, [], nullable=True)
    written = [label for label in meta.columns if str(label) in mapped.step.writes]
    meta = with_unknown_categories(meta, written)
    if isinstance(source, FrameFiles):
        parts, dataset = _from_files(graph, source, mapped, meta), mapped
    else:
        assert isinstance(source, FrameSource)
        parts, dataset = _from_partitions(graph, source, mapped), None
    divisions = source.frame.divisions
    if len(divisions) != len(parts) + 1:
        divisions = None
    return frame_from_tasks(graph, parts, meta, mapped.origin, divisions, dataset)


def _from_partitions(graph: Graph, source: FrameSource, mapped: Mapped) -> list[TaskRef]:
    """Add a task for each of the frame's partitions, which computes it and applies the step."""
    starts, state = graph.refer(mapped.part_starts), graph.refer(mapped.state)
    needed = set(mapped.step.needs(mapped.schema.names)[0])
    labels = [label for label in source.frame.columns if str(label) in needed]
    change = functools.partial(_apply_to_partition, mapped.step, source.schema, mapped.schema)
    return [
        graph.add("apply", change, part, starts, state, fused, *fused.references)
        for part, fused in enumerate(
            source.fused_partitions(graph, labels, mapped.part_starts is not None)
        )
    ]


def _apply_to_partition(
    step: Step,
    before: pa.Schema,
    after: pa.Schema,
    part: int,
    starts: Any,
    state: Any,
    fused: FusedPartition,
    *inputs: Any,
) -> pd.DataFrame:
    frame = fused(*inputs)
    batches = FramePart(frame, before).read(ReadRequest.whole(step.reads))
    changes = collect_changes(step, batches, part, starts, state)
    return apply_changes(frame, step, after, changes, nullable=True)


def _from_files(
    graph: Graph, files: FrameFiles, mapped: Mapped, meta: pd.DataFrame
) -> list[TaskRef]:
    """Add tasks that read the files directly and apply the steps, then cut the frame's partitions.

    The engine partitions the files differently from Dask. Each row's position in the table
    identifies its partition in the frame.
    """
    starts, partition_starts = running_total(*files.part_rows), files.partition_starts.tolist()
    numbered = with_source(mapped, Mapped(files, _AddPosition(), starts))
    convert = PerPassTask(_positioned_frame, meta, mapped.schema)
    readers = numbered.readers(graph, ReadRequest.whole(mapped.schema.names))
    parts = [graph.add("apply", convert, reader) for reader in readers]
    indexes: Sequence[Any] = [None] * (len(partition_starts) - 1)
    if files.has_index:
        fused_partitions = FrameSource(files.frame).fused_partitions(
            graph, files.columns_read_with_index, ordered=False
        )
        indexes = [Task(None, fused, *fused.references) for fused in fused_partitions]
    firsts = starts[:-1].searchsorted(partition_starts[:-1], "right") - 1
    stops = np.maximum(starts.searchsorted(partition_starts[1:]), firsts + 1)
    cut = functools.partial(_cut_partition, _non_nullable_dtypes(meta))
    return [
        graph.add(
            "cut", cut, partition_starts[i], partition_starts[i + 1], index, *parts[first:stop]
        )
        for i, (index, first, stop) in enumerate(zip(indexes, firsts, stops, strict=True))
    ]


class _AddPosition(Step):
    """Adds each row's position. The column is in no schema, so later steps pass it through."""

    writes = (_POSITION,)

    def output(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit(column=lambda name: pa.array(batch.start + np.arange(batch.num_rows)))


def _positioned_frame(
    meta: pd.DataFrame, schema: pa.Schema, batches: Iterable[Batch]
) -> pd.DataFrame:
    """Return the rows as a frame with the dtypes of `meta`, indexed by position in the table."""
    tables, positions = [], []
    for batch in batches:
        tables.append(batch.to_arrow(schema.names))
        positions.append(batch.stored(_POSITION).to_numpy())
    if not tables:
        return meta.set_axis(pd.Index([], np.int64))
    table, index = concatenate(schema, *tables), pd.Index(np.concatenate(positions))
    extension_arrays = {
        name: values
        for name, dtype in zip(schema.names, meta.dtypes, strict=True)
        if (values := _extension_array(table.column(name), dtype)) is not None
    }
    # Arrow puts the other columns of one type in one block, which is faster to cut and to join.
    frame = pd.DataFrame(extension_arrays, index, copy=False)
    if plain := [name for name in schema.names if name not in extension_arrays]:
        blocks = table.select(plain).to_pandas(use_threads=False).set_axis(index)
        frame = pd.concat([blocks, frame], axis=1) if extension_arrays else blocks
    return select_columns(frame, schema.names).set_axis(meta.columns, axis=1)


def _extension_array(column: pa.ChunkedArray, dtype: Any) -> Any:
    """Convert a column to a pandas extension array, or return None if `to_pandas` of Arrow will do.

    Arrow turns integers with nulls into floats, which is accepted only if no value is rounded.
    """
    if isinstance(dtype, (pd.CategoricalDtype, pd.DatetimeTZDtype)):
        return to_pandas(column)
    if not isinstance(dtype, np.dtype):
        return dtype.__from_arrow__(column)
    if dtype.kind in "iu" and 0 < column.null_count < len(column):
        extremes = pc.min_max(column).as_py().values()
        return to_pandas(column) if max(map(abs, extremes)) > EXACT_IN_FLOAT else None
    return None


def _non_nullable_dtypes(meta: pd.DataFrame) -> dict[Any, np.dtype]:
    """Return the dtype of each column that cannot hold a null."""
    return {
        label: dtype
        for label, dtype in meta.dtypes.items()
        if isinstance(dtype, np.dtype) and dtype.kind in "biu"
    }


def _restore_dtypes(frame: pd.DataFrame, dtypes: Mapping[Any, np.dtype]) -> pd.DataFrame:
    """Cast back to `dtypes` the columns that were widened for nulls in rows outside `frame`."""
    widened = (label for label, dtype in frame.dtypes.items() if dtypes.get(label, dtype) != dtype)
    restorable = {label: dtypes[label] for label in widened if not frame[label].hasnans}
    return frame.astype(restorable) if restorable else frame


def _cut_partition(
    dtypes: Mapping[Any, np.dtype],
    start: int,
    stop: int,
    indexed: pd.DataFrame | None,
    *frames: pd.DataFrame,
) -> pd.DataFrame:
    """Return the rows of `frames` at positions `start` to `stop`, with the index of `indexed`."""
    index = pd.RangeIndex(stop - start) if indexed is None else indexed.index
    if len(index) != stop - start:
        raise SourceChangedError.on_second_read()
    pieces = [frame.iloc[slice(*frame.index.searchsorted([start, stop]))] for frame in frames]
    nonempty = [piece for piece in pieces if len(piece)]
    pieces = [_restore_dtypes(piece, dtypes) for piece in nonempty or pieces[:1]]
    frame = pieces[0] if len(pieces) == 1 else concat(pieces)
    rows = frame.index.to_numpy() - start
    unchanged = len(rows) == len(index) and (rows == np.arange(len(rows))).all()
    frame.index = index if unchanged else index.take(rows)
    return frame
