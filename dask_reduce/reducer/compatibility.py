"""Whether other data holds the same sorts of value as the data that a reducer was fitted to."""

import functools
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.columns import conflict_of
from dask_reduce.errors import InputTypeError
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.settling import retyped, with_literal_types
from dask_reduce.io.csv_options import TEXT

#: A plan keeps each type as Arrow prints it. The first pattern that matches its start decides.
_SORTS = {
    r"u?int\d|halffloat|float|double|decimal|bool": "numbers",
    r"(large_|fixed_size_)?(string|binary)|extension<arrow.uuid>": "text",
    r"timestamp.*tz=": "times with a zone",
    r"timestamp|date": "times without a zone",
    r"time": "times of day",
    r"duration": "durations",
    r"(large_|fixed_size_)?list|struct|map": "nested values",
}


def used_types(fates: pd.DataFrame) -> dict[str, str]:
    """The fitted type of each input column that the plan needs."""
    listed = (fates[part].tolist() for part in ("type", "action", "reason"))
    return {
        name: type_
        for name, type_, action, reason in zip(fates.index.tolist(), *listed, strict=True)
        if action != "dropped" and reason not in ("target", "component")
    }


def blank_columns(data: Any) -> set[str]:
    """Those of a pandas frame that hold no value, since pandas takes any such column for floats."""
    if not isinstance(data, pd.DataFrame):
        return set()
    maybe = np.flatnonzero(data.head(1).isna().to_numpy().all(axis=0))
    return {str(data.columns[i]) for i in maybe if data.iloc[:, i].isna().all()}


def require_compatible(fates: pd.DataFrame, schema: pa.Schema) -> None:
    require_sorts(used_types(fates), schema)


def require_sorts(types: Mapping[str, str], schema: pa.Schema) -> None:
    """Refuse a column that has changed its sort. Absent ones pass."""
    for field in schema:
        if field.name in types:
            before, now = sort_of(types[field.name]), sort_of(str(field.type))
            if before and now and before != now:
                raise InputTypeError(
                    f"Column {field.name!r} holds {field.type}, but held {before} in fit. "
                    "Convert it, or fit again."
                )


def with_fitted_keys(fates: pd.DataFrame, lake: Dataset) -> Dataset:
    """Folder names and empty columns have no type of their own, so they take the plan's."""
    fitted = dict(fates["type"][fates["action"] != "dropped"].items())
    lake = with_literal_types(lake, [n for n, t in fitted.items() if not re.search("tz=|^date", t)])
    types = {
        name: pa.type_for_alias(fitted[name])
        for name in fitted.keys() & lake.origin.hive_keys & {*lake.schema.names}
        if (pair := {fitted[name], str(lake.schema.field(name).type)}) & {"int64", "date32[day]"}
        and pair & {"string", "large_string"}
    }
    for field in lake.schema:
        if pa.types.is_null(field.type) and field.name in fitted and not conflict_of(field):
            with suppress(ValueError):  # a type that is too complex to be named stays null
                types[field.name] = _type_named(fitted[field.name])
    return retyped(lake, types, "the plan")


def _type_named(name: str) -> pa.DataType:
    if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.*)\]", name):
        return pa.timestamp(*zoned.groups())
    return pa.type_for_alias(name)


def text_formats(fates: pd.DataFrame) -> dict[str, str]:
    """The CSV formats of the columns that were text, whatever kind of input the fit had."""
    return {str(name): TEXT for name, type_ in fates["type"].items() if sort_of(type_) == "text"}


@functools.lru_cache(1024)
def sort_of(type_: str) -> str | None:
    """None for a column of nulls, which may be anything."""
    values = type_.removeprefix("dictionary<values=")
    return next((sort for pattern, sort in _SORTS.items() if re.match(pattern, values)), None)
