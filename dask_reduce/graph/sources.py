"""Every kind of input as a `Dataset`."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.columns import require
from dask_reduce.errors import DataError, InputTypeError, ParameterError
from dask_reduce.graph.dataset import Dataset, Mapped, Stored
from dask_reduce.graph.steps import Select, Where
from dask_reduce.io.files import open_files
from dask_reduce.io.filters import Filter
from dask_reduce.io.memory import arrow_dataset_layout, frame_layout, table_layout
from dask_reduce.io.stores import Url


def read(
    data: Any,
    columns: Any = None,
    filters: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    csv: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open a table lazily.

    Of Parquet, only the footers are read. CSV has no footer, so it is read once here, as a
    stream, to settle the type of each column.

    Parameters
    ----------
    data
        A path, glob or URL, or a list of them; a Dask DataFrame or array; a pandas frame; an
        Arrow table or dataset; or a NumPy array.
    columns
        The columns to keep. By default, all.
    filters
        Rows to keep: ``[("month", ">", 6), ...]`` joined by and, a list of such lists joined by
        or, or an Arrow expression. Each value is read in its column's type, so ``0.35`` matches a
        decimal and ``"2024-01-31"`` a date. Files and row groups that cannot match are not read.
    storage_options
        Passed to the fsspec file system of a URL.
    csv
        Any of ``delimiter``, ``encoding``, ``skip_rows``, ``names``, ``totals``, ``blank_rows``,
        ``decimal``, ``date_format``, ``formats``, ``missing`` and ``as_text``. Needed only when an
        error asks for one.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [1, 2, 3], "y": [4, 5, 6]})
    >>> dr.read(frame, columns=["y"], filters=[("x", ">", 1)]).compute()
       y
    0  5
    1  6
    """
    if isinstance(filters, (list, tuple)) and not filters:
        filters = None
    if is_files(data):
        paths = data if isinstance(data, (list, tuple)) else [data]
        layout, wanted = open_files(paths, filters, storage_options, csv)
        dataset: Dataset = Stored(layout)
    elif storage_options or csv:
        raise ParameterError("storage_options and csv apply only to paths and URLs.")
    else:
        dataset = _from_object(data)
        keys = dataset.origin.ordered_keys
        wanted = None if filters is None else Filter.of(filters, dataset.schema, keys)
    if wanted:
        dataset = Mapped(dataset, Where(wanted))
    if columns is not None:
        dataset = Mapped(dataset, Select(require(dataset.schema, columns)))
    return dataset


def is_files(data: Any) -> bool:
    items = data if isinstance(data, (list, tuple)) else [data]
    return bool(items) and all(isinstance(item, (str, os.PathLike, Url)) for item in items)


def is_instance(data: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a slow module that the user has not."""
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], name, ()))


def is_array(data: Any) -> bool:
    """Whether `data` has no column names of its own."""
    tables = (Dataset, pd.DataFrame, pd.Series, pa.Table, pa.RecordBatch)
    return not (
        isinstance(data, tables)
        or is_files(data)
        or is_instance(data, "pyarrow.dataset", "Dataset")
        or is_instance(data, "dask.dataframe", "DataFrame")
        or is_instance(data, "dask.dataframe", "Series")
    )


def as_table(data: Any) -> Any:
    """Arrays and series as frames, in memory or lazy as they were. Tables pass."""
    if isinstance(data, pd.Series) or is_instance(data, "dask.dataframe", "Series"):
        return data.to_frame()
    if not is_array(data):
        return data
    if is_instance(data, "dask.array", "Array"):
        _check_shape(data)
        return data.to_dask_dataframe()
    if hasattr(data, "toarray"):
        raise InputTypeError("A sparse matrix is not supported as a table. Make it dense first.")
    if hasattr(data, "columns") or not (
        isinstance(data, (list, tuple)) or hasattr(data, "__array__")
    ):
        raise InputTypeError(
            f"A {type(data).__module__}.{type(data).__name__} is not a table that can be read. "
            "Give paths, a pandas or Dask frame, an Arrow table or dataset, or an array."
        )
    array = np.asanyarray(data)
    _check_shape(array)
    return pd.DataFrame(array, copy=False)


def _check_shape(array: Any) -> None:
    # scikit-learn's users, and its checks, know these phrases.
    if array.ndim != 2:
        raise DataError(
            f"An array must have rows and columns, but this one has shape {array.shape}. "
            "Reshape your data, with array.reshape(-1, 1) if it is one column."
        )
    if array.shape[1] == 0:
        raise DataError(
            f"The array has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
        )
    if array.dtype.kind == "c":
        raise InputTypeError("Complex data not supported. Give the real and imaginary parts.")


def _from_object(data: Any) -> Dataset:
    data = as_table(data)
    if isinstance(data, Dataset):
        return data
    if isinstance(data, pd.DataFrame):
        return Stored(frame_layout(data))
    if isinstance(data, (pa.Table, pa.RecordBatch)):
        return Stored(table_layout(pa.table(data)))
    if is_instance(data, "pyarrow.dataset", "Dataset"):
        return Stored(arrow_dataset_layout(data))
    from dask_reduce.graph.frame_columns import frame_dataset  # slow to import

    return frame_dataset(data)
