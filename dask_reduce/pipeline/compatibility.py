"""Whether other data holds the same sorts of value as the data that a reducer was fitted to."""

import re

import pandas as pd
import pyarrow as pa

from dask_reduce.errors import InputTypeError
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.settling import retyped

#: A plan keeps each type as Arrow prints it. The first pattern that matches its start decides.
_SORTS = {
    r"u?int\d|halffloat|float|double|decimal|bool": "numbers",
    r"(large_|fixed_size_)?(string|binary)": "text",
    r"timestamp.*tz=": "times with a zone",
    r"timestamp|date": "times without a zone",
    r"time": "times of day",
    r"duration": "durations",
    r"(large_|fixed_size_)?list|struct|map": "nested values",
}


def require_compatible(fates: pd.DataFrame, schema: pa.Schema) -> None:
    """Refuse a column that the plan uses and that has changed its sort. Absent ones pass."""
    used = (fates["action"] != "dropped") & ~fates["reason"].isin(["target", "component"])
    for name, fitted in fates["type"][used].items():
        if schema.get_field_index(name) >= 0:
            given = schema.field(name).type
            before, now = _sort(fitted), _sort(str(given))
            if before and now and before != now:
                raise InputTypeError(
                    f"Column {name!r} holds {given}, but held {before} in fit. "
                    "Convert it, or fit again."
                )


def with_fitted_keys(fates: pd.DataFrame, lake: Dataset) -> Dataset:
    """Folder names have no type: month=09 alone is read as text, and month=10 as a number."""
    types = {}
    for name in set(lake.origin.hive_keys) & set(fates.index[fates["action"] != "dropped"]):
        fitted, given = fates["type"][name], str(lake.schema.field(name).type)
        if {fitted, given} in ({"int64", "string"}, {"int64", "large_string"}):
            types[name] = pa.type_for_alias(fitted)
    return retyped(lake, types, "the plan")


def _sort(type_: str) -> str | None:
    """None for a column of nulls, which may be anything."""
    values = type_.removeprefix("dictionary<values=")
    return next((sort for pattern, sort in _SORTS.items() if re.match(pattern, values)), None)
