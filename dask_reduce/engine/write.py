"""Writing a table as Parquet, all or nothing.

Giving back to a table that is written what the reader left out of its Parquet files.

Steps never see these additions: they travel beside the columns that the steps know.
"""

import copy
import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pyarrow as pa

from dask_reduce.core.batch import Batch, Request, rows_per_batch, rows_within
from dask_reduce.core.dtypes import unused_name
from dask_reduce.engine.dataset import Dataset, Mapped, Stored, collect, estimated_width, unwrapped
from dask_reduce.engine.runtime import temporary_directory
from dask_reduce.engine.sources import as_table, is_instance, read
from dask_reduce.engine.step import Edit, Step
from dask_reduce.engine.tasks import Graph
from dask_reduce.errors import DataError
from dask_reduce.io.metadata import Originals
from dask_reduce.io.output import Output, is_our_subfolder
from dask_reduce.io.parquet import ParquetPart
from dask_reduce.io.schema import Unified, in_nanoseconds
from dask_reduce.io.stores import PathLike, Place
from dask_reduce.io.writer import PartStyle, part_sizes, write_part


def require_copyable(dataset: Dataset, names: Collection[str]) -> None:
    """Refuse, from the footers alone, columns that a storage job cannot write back."""
    if parts := _parquet_parts(dataset):
        _originals(parts).require_writable(names)


def as_stored(dataset: Dataset, style: PartStyle) -> tuple[Dataset, PartStyle]:
    """The table to write, and how.

    Any output keeps the nanoseconds of int96 times. That of a storage job also keeps pandas'
    unnamed index and the metadata.
    """
    if not (parts := _parquet_parts(dataset)):
        return dataset, style
    source, layers = unwrapped(dataset)
    is_storage = any(layer.step.is_storage for layer in layers)
    written = {name for layer in layers for name in layer.step.writes}
    names = dataset.schema.names
    passed = [name for name in names if name not in written]
    added: list[pa.Field] = []
    if is_storage:
        originals = _originals(parts)
        originals.require_writable(passed)
        added = originals.unread_indexes(source.schema)
        names = originals.with_indexes(names, [field.name for field in added])
    fine = _with_nanoseconds(parts, [n for n in passed if n in source.origin.int96], is_storage)
    twins = {name: unused_name(source.schema, f"{name} in nanoseconds") for name in fine}
    added += [pa.field(twins[n], in_nanoseconds(source.schema.field(n).type)) for n in fine]
    if added:
        dataset = Mapped(_with_columns(dataset, added, twins), _Restore(names, twins))
    if is_storage:
        schema = originals.described(dataset.schema, written)
        style = replace(style, schema=schema, utc_times=originals.has_utc_times(passed))
    return dataset, style


def _parquet_parts(dataset: Dataset) -> list[ParquetPart]:
    source, _ = unwrapped(dataset)
    parts = source.parts if isinstance(source, Stored) else ()
    return [part for part in parts if isinstance(part, ParquetPart) and part.pieces]


def _originals(parts: Sequence[ParquetPart]) -> Originals:
    return Originals([*{p.file.path: p.file for part in parts for p in part.pieces}.values()])


def _with_nanoseconds(parts: Sequence[ParquetPart], names: list[str], strict: bool) -> list[str]:
    """Those of these int96 columns that need nanoseconds and fit in them. This takes a pass."""
    if not names:
        return []
    graph = Graph()
    found = [graph.add("read", ParquetPart.time_extents, part, names) for part in parts]
    fine, far = graph.delayed(graph.add("finish", _united, *found)).compute()
    if strict and fine & far:
        raise DataError(
            f"Column {min(fine & far)!r} has both nanoseconds and dates outside the years 1677 to "
            "2262, and no type that can be written holds both. Exclude it and keep the original, "
            "or first replace those dates."
        )
    return sorted(fine - far)


def _united(*found: tuple[set[str], set[str]]) -> tuple[set[str], set[str]]:
    fine, far = zip(*found, strict=True)
    return set().union(*fine), set().union(*far)


def _with_columns(dataset: Dataset, added: Sequence[pa.Field], twins: Mapping[str, str]) -> Dataset:
    """The same steps on a source with more columns, which pass through all of them."""
    wider: Any = copy.copy(dataset)
    wider.schema, wider.fingerprint = pa.schema([*dataset.schema, *added]), None
    if isinstance(dataset, Mapped):
        wider.parent = _with_columns(dataset.parent, added, twins)
        return wider
    old = wider.parts[0].unified
    sources = {field.name: "the copy" for field in added} | dict(old.sources)
    unified = Unified(wider.schema, sources, {twin: name for name, twin in twins.items()})
    wider.parts = [replace(part, unified=unified) for part in wider.parts]
    return wider


class _Restore(Step):
    """Keeps `columns`, and takes the values of some from their twins in nanoseconds."""

    def __init__(self, columns: Sequence[str], twins: Mapping[str, str]) -> None:
        self.columns, self.twins = columns, twins
        self.writes, self.reads = list(twins), list(twins.values())

    def output(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema(schema.field(self.twins.get(n, n)).with_name(n) for n in self.columns)

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit(column=lambda name: batch[self.twins[name]])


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
