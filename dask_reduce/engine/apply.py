"""Applying a step to any input, and returning the result in the input's container type.

Start with `apply_step`. A pandas frame keeps its index, and the columns that the step does not
write are never converted to Arrow.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.batch import Batch, ReadRequest
from dask_reduce.core.dtypes import label_of
from dask_reduce.core.frames import to_pandas
from dask_reduce.engine.dataset import Mapped
from dask_reduce.engine.sources import as_table, is_array, is_instance, named_table, read
from dask_reduce.engine.step import Step, iter_edits
from dask_reduce.engine.tasks import Graph


class BatchChange(NamedTuple):
    """The kept rows (None for all) and the written columns of a batch of `num_rows` rows."""

    num_rows: int
    rows: np.ndarray | None
    written: dict[str, pa.Array]


def collect_changes(
    step: Step, batches: Iterable[Batch], part: int, starts: np.ndarray | None, state: Any
) -> list[BatchChange]:
    """Run a step on one partition, and return its change to each batch."""
    changes = []
    for batch, (rows, column, _) in iter_edits(step, batches, part, starts, state):
        written = {name: column(name) for name in step.writes} if column else {}
        changes.append(BatchChange(batch.num_rows, rows, written))
    return changes


def apply_changes(
    frame: pd.DataFrame,
    step: Step,
    schema: pa.Schema,
    changes: Sequence[BatchChange],
    nullable: bool,
) -> pd.DataFrame:
    """Return `frame` with the changes, which cover its rows in order. `schema` is the output's."""
    labels = {field.name: label_of(field) for field in schema}
    labels |= {str(label): label for label in frame.columns}
    frame = select_columns(
        frame, [labels[name] for name in schema.names if name not in step.writes]
    )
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
    return select_columns(joined, [labels[name] for name in schema.names])


def select_columns(frame: pd.DataFrame, labels: list[Any]) -> pd.DataFrame:
    """Return a new frame of the given columns, without pandas' slow lookup if none moves."""
    return frame.copy(deep=False) if list(frame.columns) == labels else frame[labels]


def apply_step(
    data: Any, step: Step, labels: Sequence[Any] | None = None, state: Any = None
) -> Any:
    """Return `data` after a step, in the same container type. `labels` name an array's columns."""
    table = named_table(data, labels or ())
    return _in_input_container(data, table, Mapped(read(table), step, state=state))


def as_input_container(data: Any, mapped: Mapped) -> Any:
    """Return `mapped`, which is one step on `read(data)`, in the container type of `data`.

    Files and datasets give a dataset, and Dask collections stay lazy. In-memory input is computed
    now.
    """
    return _in_input_container(data, as_table(data), mapped)


def _in_input_container(data: Any, table: Any, mapped: Mapped) -> Any:
    if isinstance(table, (pa.Table, pa.RecordBatch)):
        return mapped.to_arrow()
    if isinstance(table, pd.DataFrame):
        result = _apply_to_pandas(table, mapped)
    elif is_instance(table, "dask.dataframe", "DataFrame"):
        from dask_reduce.engine.apply_dask import apply_to_dask_frame  # slow to import

        result = apply_to_dask_frame(table, mapped)
    else:
        return mapped
    if is_array(data):
        return as_array(result, data, mapped.step.keeps_rows)
    return result[result.columns[0]] if data.ndim == len(result.columns) == 1 else result


def as_array(frame: Any, like: Any, same_rows: bool) -> Any:
    """Convert a pandas or Dask frame to an array. Nullable integers become floats, with NaN.

    If `same_rows`, a Dask array gets the row chunks of the array `like`.
    """
    nullable = {
        label: np.float64
        for label, dtype in frame.dtypes.items()
        if not isinstance(dtype, np.dtype) and dtype.kind in "iub"
    }
    frame = frame.astype(nullable) if nullable else frame
    if isinstance(frame, pd.DataFrame):
        return frame.to_numpy(copy=True)
    has_known_chunks = same_rows and not np.isnan(like.shape[0])
    return frame.to_dask_array(lengths=like.chunks[0] if has_known_chunks else None)


def _apply_to_pandas(frame: pd.DataFrame, mapped: Mapped) -> pd.DataFrame:
    graph, step = Graph(), mapped.step
    starts, state = graph.refer(mapped.part_starts), graph.refer(mapped.state)
    parts = [
        graph.add("apply", collect_changes, step, reader, part, starts, state)
        for part, reader in enumerate(mapped.parent.readers(graph, ReadRequest.whole(step.reads)))
    ]
    changes = graph.concat_lists(parts).compute()
    return apply_changes(frame, step, mapped.schema, changes, nullable=False)
