"""Applying a step to any input, and giving back the same kind.

A pandas frame keeps its index, and the columns that the step does not write.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.batch import Batch, Request
from dask_reduce.core.dtypes import label_of
from dask_reduce.core.frames import to_pandas
from dask_reduce.engine.dataset import Mapped
from dask_reduce.engine.sources import as_table, is_array, is_instance, named_table, read
from dask_reduce.engine.step import Step, edits
from dask_reduce.engine.tasks import Graph


class Change(NamedTuple):
    """What a step did to `num_rows` consecutive rows."""

    num_rows: int
    rows: np.ndarray | None
    written: dict[str, pa.Array]


def changes_of(step: Step, batches: Iterable[Batch], *place: Any) -> list[Change]:
    return [
        Change(batch.num_rows, rows, {name: column(name) for name in step.writes} if column else {})
        for batch, (rows, column, _) in edits(step, batches, *place)
    ]


def changed_frame(
    frame: pd.DataFrame, step: Step, schema: pa.Schema, changes: Sequence[Change], nullable: bool
) -> pd.DataFrame:
    """`frame` after the changes, which cover its rows in order. `schema` is the output's."""
    labels = {field.name: label_of(field) for field in schema}
    labels |= {str(label): label for label in frame.columns}
    frame = with_columns(frame, [labels[name] for name in schema.names if name not in step.writes])
    if not step.keeps_rows:
        starts = np.cumsum([0, *(change.num_rows for change in changes)])
        rows = [
            start + (np.arange(change.num_rows) if change.rows is None else change.rows)
            for change, start in zip(changes, starts, strict=False)
        ]
        frame = frame.take(np.concatenate([np.empty(0, np.int64), *rows]))
    if not step.writes:
        return frame
    written = {
        labels[name]: to_pandas(
            pa.chunked_array([change.written[name] for change in changes], schema.field(name).type),
            nullable,
        )
        for name in step.writes
    }
    joined = pd.concat([frame, pd.DataFrame(written, frame.index, copy=False)], axis=1)
    return with_columns(joined, [labels[name] for name in schema.names])


def with_columns(frame: pd.DataFrame, labels: list[Any]) -> pd.DataFrame:
    """A new frame of the given columns. Looking them up is slow, and seldom needed."""
    return frame.copy(deep=False) if list(frame.columns) == labels else frame[labels]


def apply_step(
    data: Any, step: Step, labels: Sequence[Any] | None = None, state: Any = None
) -> Any:
    """`data` after a step. The columns of an array are taken to be `labels`."""
    table = named_table(data, labels or ())
    return _restored(data, table, Mapped(read(table), step, state=state))


def same_kind(data: Any, mapped: Mapped) -> Any:
    """`mapped`, which is one step on `read(data)`, as the kind of thing that `data` is.

    Files and datasets give a dataset, and Dask collections stay lazy. What was in memory is
    computed now.
    """
    return _restored(data, as_table(data), mapped)


def _restored(data: Any, table: Any, mapped: Mapped) -> Any:
    if isinstance(table, (pa.Table, pa.RecordBatch)):
        return mapped.to_arrow()
    if isinstance(table, pd.DataFrame):
        result = _mapped_frame(table, mapped)
    elif is_instance(table, "dask.dataframe", "DataFrame"):
        from dask_reduce.engine.apply_dask import mapped_dask_frame  # slow to import

        result = mapped_dask_frame(table, mapped)
    else:
        return mapped
    if is_array(data):
        return as_array(result, data, mapped.step.keeps_rows)
    return result[result.columns[0]] if data.ndim == len(result.columns) == 1 else result


def as_array(frame: Any, like: Any, same_rows: bool) -> Any:
    """A pandas or Dask frame as an array. Nullable integers become floats, with NaN for null."""
    nullable = {
        label: np.float64
        for label, dtype in frame.dtypes.items()
        if not isinstance(dtype, np.dtype) and dtype.kind in "iub"
    }
    frame = frame.astype(nullable) if nullable else frame
    if isinstance(frame, pd.DataFrame):
        return frame.to_numpy(copy=True)
    known = same_rows and not np.isnan(like.shape[0])
    return frame.to_dask_array(lengths=like.chunks[0] if known else None)


def _mapped_frame(frame: pd.DataFrame, mapped: Mapped) -> pd.DataFrame:
    graph, step = Graph(), mapped.step
    place = graph.refer(mapped.part_starts), graph.refer(mapped.state)
    parts = [
        graph.add("apply", changes_of, step, reader, part, *place)
        for part, reader in enumerate(mapped.parent.readers(graph, Request.whole(step.reads)))
    ]
    changes = graph.joined(parts).compute()
    return changed_frame(frame, step, mapped.schema, changes, nullable=False)
