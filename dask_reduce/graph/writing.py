"""Writing a table as Parquet, all or nothing."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa

from dask_reduce.core.batch import Batch, Request, rows_per_batch
from dask_reduce.core.sizes import rows_within
from dask_reduce.errors import DataError
from dask_reduce.graph.copying import as_stored
from dask_reduce.graph.dataset import Dataset, collect, estimated_width
from dask_reduce.graph.sources import as_table, is_instance, read
from dask_reduce.graph.tasks import Graph, temporary_directory
from dask_reduce.io.output import Output, PartStyle, is_our_subfolder, part_sizes, write_part
from dask_reduce.io.stores import PathLike, Place

_LEAST_JOINED = 5
_PLAIN = PartStyle()


@dataclass(frozen=True)
class Written:
    """The size of what was written."""

    rows: int
    columns: int
    files: int
    bytes: int


def write_parquet(
    data: Any,
    path: PathLike,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Written:
    """Write a table to a folder of Zstandard Parquet files, in one pass, keeping the row order.

    The files are written to a hidden folder, and take the place of the earlier output only once
    all are complete. A named index is written as columns.

    Parameters
    ----------
    data
        Anything that :func:`read` takes.
    path
        A folder that the client and all workers can reach, or a URL such as ``s3://bucket/out``.
    overwrite
        Whether to replace an earlier output. Even so, a folder that holds the input, or anything
        but a table that this library wrote on its own, is never replaced.
    storage_options
        Passed to the fsspec file system of `path`. Those of the input are not reused.

    Examples
    --------
    >>> import tempfile, pandas as pd, dask_reduce as dr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dr.write_parquet(pd.DataFrame({"x": [1, 2]}), f"{folder}/out").rows
    2
    """
    dataset = read(_with_index(as_table(data)))
    output = Output(path, overwrite, dataset.origin.paths, storage_options=storage_options)
    with output.staged() as folder:
        return write_into(dataset, folder)


def write_folders(
    datasets: Mapping[str, Dataset], path: PathLike, overwrite: bool
) -> dict[str, Written]:
    """Write each table to the subfolder of its name. They appear together or not at all."""

    def is_ours(entry: Place) -> bool:
        return entry.name in datasets and is_our_subfolder(entry)

    inputs = {source for dataset in datasets.values() for source in dataset.origin.paths}
    with Output(path, overwrite, inputs, is_ours).staged() as folder:
        for name in datasets:
            (folder / name).mkdir()
        return {
            name: write_into(data, folder / name, PartStyle(nested=True))
            for name, data in datasets.items()
        }


def _with_index(table: Any) -> Any:
    """A frame with its named index levels as columns. Other tables pass."""
    if isinstance(table, pd.DataFrame):
        skipped = (None, "__null_dask_index__", *table.columns)
        levels = [name for name in table.index.names if name not in skipped]
        return table.reset_index(levels) if levels else table
    if is_instance(table, "dask.dataframe", "DataFrame"):
        meta = _with_index(sys.modules["dask.dataframe"].utils.make_meta(table))
        if len(meta.columns) > len(table.columns):
            return table.map_partitions(_with_index, meta=meta, clear_divisions=True)
    return table


def write_into(dataset: Dataset, folder: Place, style: PartStyle = _PLAIN) -> Written:
    """Fill a staging folder, or a subfolder of one."""
    if not dataset.schema.names:
        raise DataError("There are no columns to write.")
    dataset, style = as_stored(dataset, style)
    schema, graph = dataset.schema, Graph()
    readers = dataset.readers(graph, Request.whole(schema.names))
    # A sample takes a few rows from each partition; a file for each would be mostly overhead.
    files = len(readers)
    if dataset.most_rows is not None:
        fitting = rows_within(estimated_width(dataset, schema.names))
        files = max(1, math.ceil(dataset.most_rows / min(rows_per_batch(len(schema)), fitting)))
    together = math.ceil(len(readers) / files)
    if together < _LEAST_JOINED and files > 1:
        together = 1  # such files are large enough, and joined partitions wait in memory
    digits = max(5, len(str(len(readers))))
    counts = []
    for number, first in enumerate(range(0, len(readers), together)):
        path = folder / f"part-{number:0{digits}}.parquet"
        if together == 1:
            counts.append(graph.add("write", _write_batches, path, style, schema, readers[first]))
        else:
            tables = [
                graph.add("read", collect, schema, r) for r in readers[first : first + together]
            ]
            counts.append(graph.add("write", _write_tables, path, style, *tables))
    rows = graph.delayed(graph.add("finish", _total, *counts)).compute()
    if rows == 0:
        first_part = folder / f"part-{0:0{digits}}.parquet"
        write_part(first_part, [schema.empty_table()], style, temporary_directory())
    sizes = part_sizes(folder)
    return Written(rows, len(schema), len(sizes), sum(sizes))


def _write_batches(
    path: Place, style: PartStyle, schema: pa.Schema, batches: Iterable[Batch]
) -> int:
    tables = (batch.to_arrow(schema.names) for batch in batches)
    return write_part(path, tables, style, temporary_directory())


def _write_tables(path: Place, style: PartStyle, *tables: pa.Table) -> int:
    return write_part(path, (t for t in tables if t.num_rows), style, temporary_directory())


def _total(*counts: int) -> int:
    return sum(counts)
