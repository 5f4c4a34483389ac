"""Applying a step to any input, and giving back the same kind."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.batch import Request
from dask_reduce.graph.dataset import Mapped
from dask_reduce.graph.frame_edits import changed_frame, changes_of
from dask_reduce.graph.naming import named_table
from dask_reduce.graph.sources import as_table, is_array, is_instance, read
from dask_reduce.graph.steps import Step
from dask_reduce.graph.tasks import Graph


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
        from dask_reduce.graph.frame_results import mapped_dask_frame  # slow to import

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
