"""The target: a column's name or an array, and the classes that it holds."""

from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.core.batch import one_chunk
from dask_reduce.core.checks import require_rows
from dask_reduce.core.columns import FLAT, require, unused_name
from dask_reduce.core.frames import plain_type
from dask_reduce.core.numbers import on_axis
from dask_reduce.errors import DataError, InputTypeError
from dask_reduce.graph.dataset import Dataset, Mapped
from dask_reduce.graph.sources import as_table, is_instance, read
from dask_reduce.graph.steps import Attach
from dask_reduce.graph.tasks import call
from dask_reduce.summaries.base import Groups

MAX_CLASSES = 1000
_FEW = 20


def target_name(y: Any) -> str | None:
    """The column that `y` names, or None if `y` is absent or an array."""
    return str(y) if isinstance(y, (str, int, np.integer)) else None


def with_target(data: Any, dataset: Dataset, y: Any) -> tuple[Dataset, str]:
    """`dataset`, which is `read(data)`, with the target as a column; and that column's name."""
    if (name := target_name(y)) is not None:
        return dataset, require(dataset.schema, name, FLAT)[0]
    name = unused_name(dataset.schema, "target")
    if dask.is_dask_collection(y):
        frame = as_table(data)
        if not is_instance(frame, "dask.dataframe", "DataFrame"):
            raise InputTypeError("A Dask target needs Dask data. Otherwise, name a column.")
        if hasattr(y, "chunks") and hasattr(data, "chunks") and not np.isnan(data.shape[0]):
            y = y.rechunk(data.chunks[:1])
        return read(frame.assign(**{name: y})), name
    if not hasattr(y, "__len__"):
        y = np.asarray(y)
    if np.ndim(y) != 1:
        raise InputTypeError("The target must be a column's name, or an array of one dimension.")
    values = one_chunk(y if isinstance(y, (pa.Array, pa.ChunkedArray)) else pa.array(pd.Series(y)))
    starts = dataset.starts()
    if isinstance(starts, Delayed):
        starts = call("check", _of_length, starts, len(values))
    else:
        _of_length(starts, len(values))
    return Mapped(dataset, Attach(name, values.cast(plain_type(values.type))), starts), name


def _of_length(starts: np.ndarray, length: int) -> np.ndarray:
    if starts[-1] != length:
        raise DataError(f"The target has {length:,} values, but the data has {starts[-1]:,} rows.")
    return starts


def is_continuous(values: pa.Array, rows: int) -> bool:
    """Whether `rows` rows with these distinct values are measurements rather than classes."""
    inexact = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
    if inexact and np.any(np.modf(on_axis(values)[0])[0]):
        return len(values) > _FEW or len(values) == rows
    return len(values) > _FEW and 2 * len(values) > rows


def require_classes(name: str, classes: int) -> None:
    if classes == 0:
        raise DataError(f"No row has a value for the target {name!r}. Choose another target.")
    if classes == 1:
        raise DataError(
            f"The target {name!r} has only one class, so nothing can predict it. "
            "Choose another target, or check any filters."
        )


def class_slots(groups: Groups, allow_one: bool = False) -> np.ndarray:
    """The slots of the classes, in the order of their values."""
    require_rows(groups.rows.sum())
    (name,), (values,) = groups.by.columns, groups.keys
    classes = groups.order()[: len(values) - values.null_count]
    if len(classes) != 1 or not allow_one:
        require_classes(name, len(classes))
    if is_continuous(values.drop_null(), groups.rows[classes].sum()):
        raise DataError(
            f"The target {name!r} has {len(classes):,} distinct values in "
            f"{groups.rows[classes].sum():,} rows, so it looks continuous, but this method needs "
            "classes. Bin it first."
        )
    return classes
