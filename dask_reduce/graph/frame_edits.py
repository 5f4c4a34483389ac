"""A step applied to a pandas frame, so that its index and untouched columns stay as they are."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import label_of
from dask_reduce.core.frames import to_pandas
from dask_reduce.graph.steps import Step, edits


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
