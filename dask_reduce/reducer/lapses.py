"""Whether the reasons for which a fit dropped some columns still hold in other data."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import FLAT, NUMBERS, ORDERED, kind_of
from dask_reduce.core.groups import canonical
from dask_reduce.core.numbers import is_infinite, on_axis
from dask_reduce.core.times import tick
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.scanning import summarize
from dask_reduce.models.inputs import spelled
from dask_reduce.reducer.compatibility import sort_of
from dask_reduce.reducer.portraits import names_of
from dask_reduce.reducer.screen.twins import Twins
from dask_reduce.summaries.base import Summary
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.profile import ColumnProfile

#: The reasons that rest on the values. Only plans of format 2 have "rebuildable".
ASSUMED = ("constant", "equivalent", "redundant", "rebuildable")
#: The share of a column's variance, and of its rows, that what stands in for it must still explain.
_LEAST_EXPLAINED = 0.97
_DIGEST_LENGTH = 16


def constant_value(column: ColumnProfile) -> str | None:
    """The one value of a constant column, as text; or None if it is all null."""
    if column.counts and column.counts.keys:
        return next(iter(_some_values(column.counts.keys[0])), None)
    values = column.distribution.points().values if column.distribution else np.empty(0)
    return _number_text(values[0], column.field.type) if len(values) else None


def lapses(
    dataset: Dataset, fates: pd.DataFrame, constants: Mapping[str, str | None]
) -> dict[str, str]:
    """Each dropped column whose reason has lapsed, with what has changed. It takes up to a pass."""
    needed = {*fates.index[fates["reason"].isin(ASSUMED) | (fates["action"] != "dropped")]}
    kinds = {field.name: kind_of(field) for field in dataset.schema if field.name in needed}
    present = fates[[kinds.get(name) in FLAT for name in fates.index]]
    reasons, substitutes = present["reason"].to_dict(), present["substitute"].dropna().to_dict()
    numbers = [name for name in reasons if kinds[name] in NUMBERS]
    kept = [name for name in numbers if present.at[name, "action"] != "dropped"]
    stand_ins = {
        name: [substitutes[name]] if reasons[name] == "redundant" else kept
        for name in numbers
        if reasons[name] == "rebuildable"
        or (reasons[name] == "redundant" and substitutes.get(name) in numbers)
    }
    twins = {n: s for n, s in substitutes.items() if reasons[n] == "equivalent" and s in reasons}
    classes = [[s, *(n for n in twins if twins[n] == s)] for s in dict.fromkeys(twins.values())]
    related = list(dict.fromkeys(n for name in stand_ins for n in (name, *stand_ins[name])))
    checks: list[Summary] = [
        _Values([n for n in reasons if reasons[n] == "constant"]),
        Twins(classes),
    ]
    checks += [CrossProducts(related)] if related else []
    found = _retyped(fates, dataset.schema)
    if not any(check.columns for check in checks):
        return found
    values, still, *products = summarize(dataset, *checks, label="measure").compute()

    for name, seen in values.seen.items():
        types = (fates.at[name, "type"], str(dataset.schema.field(name).type))
        if len(seen) > 1:
            found[name] = "was constant, and now varies"
        elif name in constants and not all(_is_same(constants[name], s, types) for s in seen):
            found[name] = "was another constant"
    holding = {name: fate.substitute for name, fate in still.fates().items()}
    found |= {n: f"no longer one to one with {s}" for n, s in twins.items() if holding.get(n) != s}
    for name, others in stand_ins.items():
        matrix = pd.DataFrame(products[0].correlation(), related, related)
        orphaned = reasons[name] == "redundant" and _outlasts(products[0], name, others[0])
        if orphaned or _explained(matrix, name, others) < _LEAST_EXPLAINED:
            found[name] = f"no longer follows from {substitutes.get(name, 'the other columns')}"
    return found


def _retyped(fates: pd.DataFrame, schema: pa.Schema) -> dict[str, str]:
    """The dropped columns that now hold a sort of value for which their reason cannot hold."""
    assumed, found = fates[fates["reason"].isin(ASSUMED)], {}
    for field in schema:
        if field.name in assumed.index:
            before, now = sort_of(assumed.at[field.name, "type"]), sort_of(str(field.type))
            linear = assumed.at[field.name, "reason"] in ("redundant", "rebuildable")
            if now and now != before and (linear or pa.types.is_nested(field.type)):
                found[field.name] = f"now holds {now}"
    return found


def _is_same(saved: str | None, seen: str | None, types: Sequence[str]) -> bool:
    """Whether a constant is the plan's. `types` are its column's, in the fit and now.

    Older plans hold only six digits of a fraction, and only the start of a long text.
    """
    if saved is None or seen is None or saved == seen:
        return saved == seen
    if sort_of(types[1]) != "numbers":
        return saved.endswith("~") and saved == seen[:-_DIGEST_LENGTH]
    with suppress(ValueError), np.errstate(over="ignore"):
        narrow = "float" in types and np.float32(saved) == np.float32(seen)
        return bool(narrow) or saved == f"{float(seen):.6g}"
    return False


def _outlasts(products: CrossProducts, name: str, substitute: str) -> bool:
    """Whether a column has many values where its substitute has none, which a correlation skips."""
    own, other = map(products.columns.index, (name, substitute))
    counts = products.expanded().counts
    return bool(counts[own, other] < _LEAST_EXPLAINED * counts[own, own])


def _explained(correlation: pd.DataFrame, name: str, others: Sequence[str]) -> float:
    """The R2 of a linear regression. A column that does not vary has nothing to explain."""
    if np.isnan(correlation.at[name, name]):
        return 1.0
    among, with_it = correlation.loc[others, others].fillna(0), correlation[name][others].fillna(0)
    return float(with_it @ np.linalg.pinv(among) @ with_it)


def _some_values(array: pa.Array) -> set[str | None]:
    """Up to two, with None for null and for infinity."""
    values = canonical(array).unique()[:2]
    known = values.drop_null()
    if kind_of(pa.field("", known.type)) not in ORDERED:
        texts = [  # a name that was cut short ends in a tilde
            name + hashlib.sha256(whole).hexdigest()[:_DIGEST_LENGTH] if name[-1:] == "~" else name
            for name, whole in zip(names_of(known), spelled(known).to_pylist(), strict=True)
        ]
    else:
        numbers = on_axis(known)[0]
        texts = [_number_text(n, known.type) for n in numbers[~is_infinite(numbers, known.type)]]
    return {*texts, *([None] if len(texts) < len(values) else [])}


def _number_text(position: Any, type_: pa.DataType) -> str:
    """The same for any type of a number, and for any unit of a time."""
    if pa.types.is_temporal(type_):
        return str(int(position) * tick(type_))
    return str(int(position)) if position == int(position) else repr(float(position))


class _Values(Summary):
    """Enough of each column's values to tell whether it is constant."""

    def __init__(self, names: Sequence[str]) -> None:
        self.columns = list(names)
        self.seen: dict[str, set[str | None]] = {name: set() for name in names}

    def update(self, batch: Batch) -> None:
        for name, seen in self.seen.items():
            seen |= _some_values(batch[name]) if len(seen) < 2 else set()

    def merge(self, other: Self) -> None:
        for name, seen in self.seen.items():
            seen |= other.seen[name] if len(seen) < 2 else set()
