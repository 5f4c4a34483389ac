"""Reading CSV files with the formats that their columns had in a fit.

One day's file may not show what the fit's files did: whether 1,250 has a decimal comma, whether
01/02/2024 starts with the day, or that a column of digits holds codes.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dask_reduce.errors import DataError
from dask_reduce.graph.dataset import Dataset, Mapped, Stored, unwrapped
from dask_reduce.graph.sources import is_files
from dask_reduce.io.csv_reader import CsvPart, survey
from dask_reduce.io.files import open_files
from dask_reduce.io.layout import Layout


def csv_formats(dataset: Dataset) -> dict[str, str]:
    """Each column's format, as the CSV option `formats` has it. Empty for other input."""
    parts = _csv_parts(unwrapped(dataset)[0])
    return dict(parts[0].sheet.formats) if parts else {}


def with_formats(
    data: Any, formats: Mapping[str, str], csv: Mapping[str, Any] | None = None
) -> Any:
    """Paths and datasets as a dataset whose CSV files are read with `formats`. Other data passes.

    `csv` has the options for paths. What a user's options say overrides `formats`.
    """
    if is_files(data):
        paths = data if isinstance(data, (list, tuple)) else [data]
        return Stored(open_files(paths, None, None, csv, formats)[0])
    if not isinstance(data, Dataset) or not (parts := _csv_parts(source := unwrapped(data)[0])):
        return data
    old = parts[0].sheet
    settled = {**old.formats, **old.fitted}
    if all(settled.get(name) == formats[name] for name in formats.keys() & source.schema.names):
        return data
    sheets, unified = survey([part.sheet.file for part in parts], old.dialect.options, formats)
    new = sheets[0]
    changed = {
        name: new.formats[name]
        for name in formats.keys() & new.formats.keys() & set(source.schema.names)
        if new.spelling.get(name) != old.spelling.get(name)
    }
    if not changed:
        return data
    schema = pa.schema(
        unified.schema.field(f.name) if f.name in changed else f for f in source.schema
    )
    spelling = {name: how for name, how in old.spelling.items() if name not in changed}
    spelling |= {name: how for name, how in new.spelling.items() if name in changed}
    parts = [
        replace(part, sheet=replace(sheet, spelling=spelling), schema=schema)
        for part, sheet in zip(parts, sheets, strict=True)
    ]
    return _on_source(data, Stored(Layout(schema, parts, source.origin)), changed)


def _csv_parts(source: Dataset) -> list[CsvPart]:
    parts = source.parts if isinstance(source, Stored) else ()
    return [part for part in parts if isinstance(part, CsvPart)]


def _on_source(dataset: Dataset, source: Dataset, changed: Mapping[str, str]) -> Dataset:
    """The same steps on a source in which the `changed` columns are read in another way."""
    if not isinstance(dataset, Mapped):
        return source
    if used := {name: changed[name] for name in dataset.step.reads if name in changed}:
        raise DataError(
            f"Column {min(used)!r} had another format in fit, and a filter or step already uses "
            f"it. Open the files with the CSV option formats={json.dumps(used)}."
        )
    twin = copy.copy(dataset)
    twin.parent = _on_source(dataset.parent, source, changed)
    twin.schema = twin.step.output(twin.parent.schema)
    return twin
