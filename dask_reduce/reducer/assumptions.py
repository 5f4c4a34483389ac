"""Check whether the reasons for dropping columns still hold in other data.

A column that was constant, or a copy of another, need not stay so. Read `broken_assumptions` first.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.arrays import is_infinite, values_and_mask
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import (
    FLAT,
    NUMBERS,
    ORDERED,
    kind_of,
    tick_nanoseconds,
    type_family,
    type_name,
)
from dask_reduce.core.grouping import canonicalize
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize
from dask_reduce.models.inputs import canonical_bytes
from dask_reduce.reducer.drift_baseline import category_labels
from dask_reduce.reducer.fates import Reason
from dask_reduce.reducer.one_to_one import OneToOneColumns
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.profile import ColumnProfile
from dask_reduce.summaries.summary import Summary

#: The reasons for dropping that depend on the values. Only plans of format 2 have "rebuildable".
DATA_DEPENDENT: tuple[Reason, ...] = ("constant", "equivalent", "redundant", "rebuildable")
#: The share of a dropped column's variance, and of its rows, that its substitute must explain.
_MIN_EXPLAINED = 0.97
_DIGEST_LENGTH = 16


def constant_value(column: ColumnProfile) -> str | None:
    """The value of a constant column as text, or None if the column is all null."""
    if column.counts and column.counts.keys:
        return next(iter(_distinct_values(column.counts.keys[0])), None)
    values = column.distribution.points().values if column.distribution else np.empty(0)
    return _number_text(values[0], column.field.type) if len(values) else None


def broken_assumptions(
    dataset: Dataset, fates: pd.DataFrame, constants: Mapping[str, str | None]
) -> dict[str, str]:
    """Map each dropped column whose reason fails in `dataset` to the change. It may take a pass."""
    needed = {*fates.index[fates["reason"].isin(DATA_DEPENDENT) | (fates["action"] != "dropped")]}
    kinds = {field.name: kind_of(field) for field in dataset.schema if field.name in needed}
    present = fates[[kinds.get(name) in FLAT for name in fates.index]]
    reasons, substitutes = present["reason"].to_dict(), present["substitute"].dropna().to_dict()
    numbers = [name for name in reasons if kinds[name] in NUMBERS]
    kept = [name for name in numbers if present.at[name, "action"] != "dropped"]
    predictors = {
        name: [substitutes[name]] if reasons[name] == "redundant" else kept
        for name in numbers
        if reasons[name] == "rebuildable"
        or (reasons[name] == "redundant" and substitutes.get(name) in numbers)
    }
    one_to_one = {
        n: s for n, s in substitutes.items() if reasons[n] == "equivalent" and s in reasons
    }
    classes = [
        [s, *(n for n in one_to_one if one_to_one[n] == s)]
        for s in dict.fromkeys(one_to_one.values())
    ]
    related = list(dict.fromkeys(n for name in predictors for n in (name, *predictors[name])))
    checks: list[Summary] = [
        _DistinctValues([n for n in reasons if reasons[n] == "constant"]),
        OneToOneColumns(classes),
    ]
    if related:
        checks.append(CrossProducts(related))
    changes = _type_changes(fates, dataset.schema)
    if not any(check.columns for check in checks):
        return changes
    values, one_to_one_now, *products = summarize(dataset, *checks, label="measure").compute()

    for name, distinct in values.distinct.items():
        types = (fates.at[name, "type"], type_name(dataset.schema.field(name).type))
        if len(distinct) > 1:
            changes[name] = "was constant, and now varies"
        elif name in constants and not all(
            _is_same_constant(constants[name], s, types) for s in distinct
        ):
            changes[name] = "was another constant"
    substitutes_now = {name: fate.substitute for name, fate in one_to_one_now.fates().items()}
    changes |= {
        n: f"no longer one to one with {s}"
        for n, s in one_to_one.items()
        if substitutes_now.get(n) != s
    }
    for name, others in predictors.items():
        matrix = pd.DataFrame(products[0].correlation(), related, related)
        orphaned = reasons[name] == "redundant" and _has_unmatched_values(
            products[0], name, others[0]
        )
        if orphaned or _r_squared(matrix, name, others) < _MIN_EXPLAINED:
            changes[name] = f"no longer follows from {substitutes.get(name, 'the other columns')}"
    return changes


def _type_changes(fates: pd.DataFrame, schema: pa.Schema) -> dict[str, str]:
    """The dropped columns whose new type contradicts the reason for dropping them."""
    assumed, changes = fates[fates["reason"].isin(DATA_DEPENDENT)], {}
    for field in schema:
        if field.name in assumed.index:
            before, now = type_family(assumed.at[field.name, "type"]), type_family(field.type)
            linear = assumed.at[field.name, "reason"] in ("redundant", "rebuildable")
            if now and now != before and (linear or pa.types.is_nested(field.type)):
                changes[field.name] = f"now holds {now}"
    return changes


def _is_same_constant(saved: str | None, distinct: str | None, types: Sequence[str]) -> bool:
    """Whether a constant equals the plan's. `types` are its column's type in the fit, and now.

    Older plans hold only six digits of a fraction, and only the start of a long text.
    """
    if saved is None or distinct is None or saved == distinct:
        return saved == distinct
    if type_family(types[1]) != "numbers":
        return saved.endswith("~") and saved == distinct[:-_DIGEST_LENGTH]
    with suppress(ValueError), np.errstate(over="ignore"):
        narrow = "float" in types and np.float32(saved) == np.float32(distinct)
        return bool(narrow) or saved == f"{float(distinct):.6g}"
    return False


def _has_unmatched_values(products: CrossProducts, name: str, substitute: str) -> bool:
    """Whether a column often has a value where its substitute is null. Correlation ignores that."""
    own, other = map(products.columns.index, (name, substitute))
    counts = products.expanded().counts
    return bool(counts[own, other] < _MIN_EXPLAINED * counts[own, own])


def _r_squared(correlation: pd.DataFrame, name: str, others: Sequence[str]) -> float:
    """The R2 of a linear regression of a column on `others`, or 1 for a constant column."""
    if np.isnan(correlation.at[name, name]):
        return 1.0
    among, with_it = correlation.loc[others, others].fillna(0), correlation[name][others].fillna(0)
    return float(with_it @ np.linalg.pinv(among) @ with_it)


def _distinct_values(array: pa.Array) -> set[str | None]:
    """Up to two distinct values as text, with None for null and for infinity."""
    values = canonicalize(array).unique()[:2]
    known = values.drop_null()
    if kind_of(pa.field("", known.type)) not in ORDERED:
        texts = [  # a name that was cut short ends in a tilde
            name + hashlib.sha256(whole).hexdigest()[:_DIGEST_LENGTH] if name[-1:] == "~" else name
            for name, whole in zip(
                category_labels(known), canonical_bytes(known).to_pylist(), strict=True
            )
        ]
    else:
        numbers = values_and_mask(known)[0]
        texts = [_number_text(n, known.type) for n in numbers[~is_infinite(numbers, known.type)]]
    return {*texts, *([None] if len(texts) < len(values) else [])}


def _number_text(position: Any, type_: pa.DataType) -> str:
    """A number or time as text that does not depend on its type or unit."""
    if pa.types.is_temporal(type_):
        return str(int(position) * tick_nanoseconds(type_))
    return str(int(position)) if position == int(position) else repr(float(position))


class _DistinctValues(Summary):
    """Collects each column's distinct values until it has two, and so is not constant."""

    def __init__(self, names: Sequence[str]) -> None:
        self.columns = list(names)
        self.distinct: dict[str, set[str | None]] = {name: set() for name in names}

    def update(self, batch: Batch) -> None:
        for name, distinct in self.distinct.items():
            if len(distinct) < 2:
                distinct |= _distinct_values(batch[name])

    def merge(self, other: Self) -> None:
        for name, distinct in self.distinct.items():
            if len(distinct) < 2:
                distinct |= other.distinct[name]
