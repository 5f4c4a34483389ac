"""Inverse sampling: draw until the rare values have appeared often enough."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.cases.drawing import Draw, Drawing, Thresholds
from dask_reduce.cases.keys import RandomKeys
from dask_reduce.core.batch import Batch
from dask_reduce.core.checks import whole_number
from dask_reduce.core.columns import FLAT, is_untyped, require
from dask_reduce.core.groups import By, Tally, canonical
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.graph.applying import same_kind
from dask_reduce.graph.sources import read
from dask_reduce.graph.tasks import call
from dask_reduce.summaries.base import Groups


def inverse_sample(
    data: Any,
    by: Any,
    counts: Mapping[Any, int],
    *,
    random_state: int | None = None,
    key: Any = None,
    output_weight: str | None = None,
    weights: Any = None,
) -> Any:
    """Draw rows in random order until each named value has appeared its number of times.

    The sample is every row drawn, in the table's order. The value that is completed last appears
    exactly its number of times. For one value, drawn r times among N rows, (r - 1) / (N - 1)
    estimates its share without bias. Passes, memory and the other arguments are those of
    :func:`stratified_sample`; `output_weight` takes one more pass over `by`.

    Parameters
    ----------
    data
        Anything that :func:`read` takes. The result is of the same kind.
    by
        The column that holds the values.
    counts
        How often each value must appear. None stands for null.
    output_weight
        A column to add, holding the table's rows divided by the sample's.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"label": ["ok"] * 950 + ["fraud"] * 50})
    >>> sample = dr.inverse_sample(frame, "label", {"fraud": 5}, random_state=0)
    >>> int((sample["label"] == "fraud").sum())
    5
    """
    if not isinstance(counts, Mapping) or not counts:
        raise ParameterError(f"counts must map at least one value to a count, not {counts!r}.")
    wanted = [whole_number(f"The count of {value!r}", counts[value], 1) for value in counts]
    dataset = read(data)
    names = require(dataset.schema, by, FLAT)
    if len(names) != 1:
        raise ParameterError(f"by must name one column, not {by!r}.")
    named = _Named(tuple(names), tuple(counts))
    if not is_untyped(field := dataset.schema.field(names[0])):
        named.typed(field.type)
    keys = RandomKeys.of(dataset.schema, random_state, "sample", key)
    drawing = Drawing(dataset, Draw(named, keys, output_weight, weights))
    last = call("threshold", _last, drawing.thresholds(functools.partial(_quotas, named, wanted)))
    if output_weight is not None:
        last = call("weigh", _weighted, last, drawing.starts, drawing.sample(last).starts())
    return same_kind(data, drawing.sample(last))


@dataclass(frozen=True)
class _Named(By):
    """A stratum for each named value, keyed by its index, and stratum -1 for all other rows."""

    values: tuple[Any, ...] = ()

    def typed(self, type_: pa.DataType) -> pa.Array:
        type_ = getattr(type_, "value_type", type_)
        flags = pa.types.is_boolean(type_)
        given = [bool(v) if flags and not pd.isna(v) and v in (0, 1) else v for v in self.values]
        try:
            values = pa.array(given, type_, from_pandas=True)
            if pa.types.is_integer(type_) and any(v % 1 for v in given if not pd.isna(v)):
                raise TypeError("a fraction")
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise ParameterError(
                f"Column {self.columns[0]!r} holds {type_}, so 0 rows have one of the values "
                f"{list(self.values)!r}. Give values of that type."
            ) from error
        return canonical(values)

    def arrays(self, batch: Batch) -> list[pa.Array]:
        (column,) = super().arrays(batch)
        tally = Tally.of([column])
        (found,) = tally.keys
        if pa.types.is_null(found.type):
            indices = pa.array([self.values.index(None) if None in self.values else None], "int32")
        else:
            indices = pc.index_in(found, self.typed(column.type))
        return [indices.fill_null(-1).take(tally.codes)]


def _quotas(named: _Named, wanted: Sequence[int], strata: Groups) -> np.ndarray:
    indices = strata.keys[0].to_pylist() if strata.keys else []
    exist = dict(zip(indices, strata.rows.tolist(), strict=True))
    for index, (value, count) in enumerate(zip(named.values, wanted, strict=True)):
        if count > exist.get(index, 0):
            raise DataError(
                f"{count:,} rows with {named.columns[0]} = {value!r} were asked for, "
                f"but there are only {exist.get(index, 0):,}."
            )
    return np.array([wanted[index] if index >= 0 else 0 for index in indices])


def _last(each: Thresholds) -> Thresholds:
    """Every stratum is drawn until the last of them is complete."""
    key, position = max(zip(each.keys, each.positions, strict=True))
    return dataclasses.replace(
        each, keys=np.full_like(each.keys, key), positions=np.full_like(each.positions, position)
    )


def _weighted(last: Thresholds, table: np.ndarray, sample: np.ndarray) -> Thresholds:
    return dataclasses.replace(last, weights=np.full_like(last.weights, table[-1] / sample[-1]))
