"""Giving back to a table that is written what the reader left out of its Parquet files.

Steps never see these additions: they travel beside the columns that the steps know.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import unused_name
from dask_reduce.errors import DataError
from dask_reduce.graph.dataset import Dataset, Mapped, Stored, unwrapped
from dask_reduce.graph.steps import Edit, Step
from dask_reduce.graph.tasks import Graph
from dask_reduce.io.copies import Originals
from dask_reduce.io.output import PartStyle
from dask_reduce.io.parquet import ParquetPart
from dask_reduce.io.schemas import Unified, in_nanoseconds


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
