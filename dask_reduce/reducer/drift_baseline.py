"""A few numbers on how each column looked in fit, kept in the plan.

Whether the reasons for which a fit dropped some columns still hold in other data.
"""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.binning.methods.quantile import QuantileBinner
from dask_reduce.core.arrays import is_infinite, on_axis
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import (
    FLAT,
    NUMBERS,
    ORDERED,
    Kind,
    family,
    kind_of,
    loaded_type,
    saved_type,
    tick,
    type_name,
)
from dask_reduce.core.grouping import canonical
from dask_reduce.core.params import whole_number
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize
from dask_reduce.models.inputs import category_hashes, spelled
from dask_reduce.reducer.decisions import Reason
from dask_reduce.reducer.screen import Twins
from dask_reduce.summaries.bin_totals import bin_codes
from dask_reduce.summaries.counts import ColumnCounts
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.profile import ColumnProfile
from dask_reduce.summaries.summary import Summary
from dask_reduce.summaries.weighted_points import Points

_CELLS, _BARS = 10, 32
_TAIL = 0.005  # the share at each end that the histogram leaves out
_MOST_COUNTED, _LEAST_SHARE = 50, 0.002
_MOST_NAMED, _LONGEST_NAME = 6, 40
_MARK = np.dtype("<u4")


@dataclass(frozen=True)
class Portrait:
    """A number or time column has `ends`, unless it had no value; a category column has `marks`."""

    rows: int
    nulls: int
    infinite: int = 0
    #: The rows between `cuts`; or those of each of the commonest categories, then of all others.
    counts: tuple[int, ...] = (0,)

    #: The least and the greatest value. Times are in ticks of the type `time`.
    ends: tuple[Any, ...] = ()
    cuts: tuple[Any, ...] = ()
    time: pa.DataType | None = None
    #: A histogram: the rows in equal parts of `span`.
    span: tuple[float, ...] = ()
    bars: tuple[int, ...] = ()

    #: The `category_hashes` of the categories, commonest first, and whether that is all of them.
    marks: bytes | None = None
    complete: bool = True
    #: The first few categories, for display.
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, column: ColumnProfile, points: Points | None, rows: int) -> Self:
        sizes = column.sizes(rows, points)
        portrait = cls(rows, sizes["nulls"], sizes["infinite"])
        if points is None:
            assert column.counts
            return replace(portrait, **_categories(column.counts, sizes["count"]))
        time = column.field.type if kind_of(column.field) is Kind.TIME else None
        return replace(portrait, time=time, **(_ordered(points) if points.count else {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # every task copies its summaries, and a portrait never changes

    @property
    def known(self) -> np.ndarray:
        return np.frombuffer(self.marks or b"", _MARK)

    def to_plan(self) -> dict[str, Any]:
        saved = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}
        if self.marks is not None:
            saved["marks"] = base64.b64encode(self.marks).decode()
        return saved | ({} if self.time is None else {"time": saved_type(self.time)})

    @classmethod
    def from_plan(cls, saved: Mapping[str, Any]) -> Self:
        given: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in saved.items()}
        if "marks" in saved:
            given["marks"] = base64.b64decode(saved["marks"], validate=True)
        portrait = cls(**given | {"time": loaded_type(saved["time"]) if "time" in saved else None})
        portrait._check()
        return portrait

    def _check(self) -> None:
        counts = [self.nulls, self.infinite, *self.counts]
        total = sum(whole_number("a portrait's count", count) for count in counts)
        inner = len(self.counts) - 1
        if not (
            0 < total == self.rows
            and (len(self.cuts) == inner if self.marks is None else len(self.known) >= inner)
            and len(self.ends) in (0, 2)
            and all(map(math.isfinite, [*self.ends, *self.cuts]))
            and sorted(self.cuts) == list(self.cuts)
        ):
            raise ValueError("a column's portrait does not add up")


def names_of(values: pa.Array) -> list[str]:
    """Categories as short text."""
    if pa.types.is_boolean(values.type):
        return [*map(str, values.to_pylist())]
    texts = [value.decode("utf-8", "backslashreplace") for value in spelled(values).to_pylist()]
    return [text[:_LONGEST_NAME] + "~" * (len(text) > _LONGEST_NAME) for text in texts]


def _categories(seen: ColumnCounts, count: int) -> dict[str, Any]:
    if not seen.keys or not len(seen.keys[0]):
        return {"marks": b"", "complete": seen.exact, "counts": (count,)}
    marks, counts = category_hashes(seen.keys[0]), seen.counts[:, 0]
    order = np.lexsort((marks, -counts))
    counted = np.count_nonzero(counts >= _LEAST_SHARE * count)
    common = counts[order[: min(counted, _MOST_COUNTED)]].tolist()
    return {
        "counts": (*common, count - sum(common)),
        "marks": marks[order if seen.exact else order[: len(common)]].tobytes(),
        "complete": seen.exact,
        "names": tuple(names_of(seen.keys[0].take(order[: min(len(common), _MOST_NAMED)]))),
    }


def _ordered(points: Points) -> dict[str, Any]:
    def rows_by(cuts: np.ndarray) -> tuple[int, ...]:
        sums = np.bincount(bin_codes(points.values, cuts), points.weights, len(cuts) + 1)
        return tuple(sums.astype(np.int64).tolist())

    cuts, edges = QuantileBinner(_CELLS).cuts_for(points), _bar_edges(points)
    return {
        "ends": tuple(points.values[[0, -1]].tolist()),
        "cuts": tuple(cuts.tolist()),
        "counts": rows_by(cuts),
        "span": tuple(edges[[0, -1]].tolist()),
        "bars": rows_by(np.r_[edges[:-1], np.nextafter(edges[-1], np.finfo(float).max)])[1:-1],
    }


def _bar_edges(points: Points) -> np.ndarray:
    tail = int(_TAIL * points.count)
    low, high = points.at_ranks(np.array([tail, points.count - 1 - tail])).astype(float).tolist()
    if low == high:
        low, high = points.values[[0, -1]].astype(float).tolist()
    if max(abs(low), abs(high)) < 2**50 and not (points.values % 1).any():
        # Each bar takes equally many whole numbers, or the histogram would be jagged.
        width = math.ceil((high - low + 1) / _BARS)
        return low - 0.5 + width * np.arange(math.ceil((high - low + 1) / width) + 1.0)
    shares = np.linspace(0, 1, _BARS + 1)
    return np.maximum.accumulate(low * (1 - shares) + high * shares)


#: The reasons that rest on the values. Only plans of format 2 have "rebuildable".
ASSUMED: tuple[Reason, ...] = ("constant", "equivalent", "redundant", "rebuildable")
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
        types = (fates.at[name, "type"], type_name(dataset.schema.field(name).type))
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
            before, now = family(assumed.at[field.name, "type"]), family(field.type)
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
    if family(types[1]) != "numbers":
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
