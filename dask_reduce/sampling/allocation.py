"""Sharing a sample out among strata.

Strata that are bins of a number, and strata that a user names by their values.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.core.arrays import axis_of, on_axis
from dask_reduce.core.batch import Batch, Request
from dask_reduce.core.dtypes import FLAT, ORDERED, Kind, kind_of, require
from dask_reduce.core.grouping import By, canonical
from dask_reduce.core.literals import array_of
from dask_reduce.core.params import real_number, whole_number
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.graph import call
from dask_reduce.engine.scan import summarize_later
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.sampling.bottom_k_out_of_core import StratumCounts
from dask_reduce.stats.quantiles import quantiles
from dask_reduce.summaries.bin_totals import ByBins
from dask_reduce.summaries.moments import Moments


@dataclass(frozen=True)
class Size:
    """A sample's size, as a count or as a share of the rows."""

    n: int | None
    frac: float = 0

    @classmethod
    def of(cls, n: Any, frac: Any, replace: bool = False) -> Self:
        if (n is None) == (frac is None):
            raise ParameterError("Give the sample's size as either n or frac.")
        if n is not None:
            return cls(whole_number("n", n))
        real_number("frac", frac, least=0, most=2**53 if replace else 1)
        return cls(None, float(frac))

    def total(self, rows: int) -> int:
        return math.floor(self.frac * rows + 0.5) if self.n is None else self.n

    def known(self, rows: int | None, replace: bool = False) -> int | None:
        """The count, if no read is needed to tell. Raises at once if it cannot be met."""
        if rows is None:
            return self.n
        if not replace or rows == 0:
            require_enough(self.total(rows), rows)
        return self.total(rows)


def require_enough(total: int, rows: int) -> None:
    if total > rows:
        raise DataError(f"A sample of {total:,} rows was asked for, but there are only {rows:,}.")


def allocate(sizes: np.ndarray, shares: np.ndarray, total: int, least: int) -> np.ndarray:
    """Whole quotas in proportion to `shares`, by the Sainte-Laguë method.

    Each is at least `least`, but no more than its stratum's size. No quota shrinks as `total`
    grows, so samples are nested. Ties go to the earlier stratum.
    """
    floor = np.minimum(sizes, least)
    require_enough(total, sizes.sum())
    if total < floor.sum():
        raise DataError(
            f"Taking at least {least:,} from each of {np.count_nonzero(sizes):,} strata needs "
            f"{floor.sum():,} rows, but only {total:,} were asked for. Ask for more."
        )
    reach = np.where(shares > 0, sizes, floor)
    if total > reach.sum():
        # Strata without a share take what is left once the others are used up.
        return reach + allocate(sizes - reach, sizes - reach, total - reach.sum(), 0)

    def quotas(scale: float) -> np.ndarray:
        return np.clip(np.floor(shares * scale + 0.5), floor, sizes).astype(np.int64)

    low, high = 0.0, float(np.max(sizes / np.where(shares > 0, shares, 1), initial=0)) + 1
    while low < (middle := (low + high) / 2) < high:
        given = quotas(middle).sum()
        if given == total:
            return quotas(middle)
        low, high = (middle, high) if given < total else (low, middle)
    fewer = quotas(low)
    tied = np.flatnonzero(quotas(high) > fewer)
    fewer[tied[: total - fewer.sum()]] += 1
    return fewer


_MOST_BINS = 1000
_GRID = 64  # about so many quantiles show where the ties are


@dataclass(frozen=True)
class _Binned(By):
    """Groups by the bin numbers of some columns, and the values of the others."""

    binned: tuple[ByBins, ...] = ()

    def arrays(self, batch: Batch) -> list[pa.Array]:
        codes = {by.columns[0]: by.arrays(batch)[0] for by in self.binned}
        return [codes[name] if name in codes else batch.stored(name) for name in self.columns]


def count_strata(
    dataset: Dataset, by: Any, bins: Any, variable: str | None = None
) -> tuple[By, Delayed]:
    """The strata's grouping; and their `StratumCounts`, then the `Moments` of any `variable`."""
    names = require(dataset.schema, by, FLAT)
    binned = [
        _bins_of(dataset, dataset.schema.field(name), wanted)
        for name, wanted in _bins_by_column(dataset.schema, names, bins).items()
    ]
    empty = call("bin", functools.partial(_summaries, dataset.schema, names, variable), *binned)
    request = Request.whole(dict.fromkeys(names if variable is None else [*names, variable]))
    return By(tuple(names)), summarize_later(dataset, request, empty, "count")


def _summaries(
    schema: pa.Schema, names: Sequence[str], variable: str | None, *binned: ByBins
) -> tuple[Any, ...]:
    by = _Binned(tuple(names), binned)
    if variable is None:
        return (StratumCounts(by),)
    (moments := Moments([variable], by)).bind(schema)
    return StratumCounts(by), moments


def _bins_by_column(schema: pa.Schema, names: Sequence[str], bins: Any) -> dict[str, Any]:
    if bins is None:
        return {}
    if isinstance(bins, Mapping):
        given = dict(zip(require(schema, list(bins), ORDERED), bins.values(), strict=True))
        if others := [name for name in given if name not in names]:
            raise ParameterError(f"bins names {others[0]!r}, which is not a column of the strata.")
        return given
    ordered = [name for name in names if kind_of(schema.field(name)) in ORDERED]
    if len(ordered) != 1:
        raise ParameterError(
            f"bins is for one number or time column, but {list(names)} has {len(ordered)}. "
            "Say which, as bins={column: ...}."
        )
    return {ordered[0]: bins}


def _bins_of(dataset: Dataset, field: pa.Field, wanted: Any) -> ByBins | Delayed:
    if isinstance(wanted, Integral):
        count = whole_number("bins", wanted, 1, _MOST_BINS)
        steps = count * math.ceil(_GRID / count)
        # Estimated quantiles would depend on the partitioning, and then so would the sample.
        grid = quantiles(dataset, np.arange(steps + 1) / steps, field.name, exact=True)
        return call("bin", _equal_counts, field, count, grid)
    try:
        cuts = _on_axis(field, list(wanted))
        usable = all(map(math.isfinite, cuts)) and all(map(operator.lt, cuts, cuts[1:]))
        if not usable or len(cuts) >= _MOST_BINS or isinstance(wanted, str):
            raise ValueError("no cut points")
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise ParameterError(
            f"The bins of {field.name!r} must be a count, or up to {_MOST_BINS - 1} ascending "
            f"inner cut points of its type, not {wanted!r}. The end bins are unbounded already."
        ) from error
    return ByBins((field.name,), tuple(cuts))


def _on_axis(field: pa.Field, values: Sequence[Any]) -> list[Any]:
    if kind_of(field) is Kind.TIME:
        return on_axis(array_of(values, field.type))[0].tolist()
    return [int(value) if isinstance(value, Integral) else float(value) for value in values]


def _equal_counts(field: pa.Field, bins: int, table: pd.DataFrame) -> ByBins:
    """A value that fills a bin keeps it to itself, and later bins share the rows above it."""
    grid = np.array(_on_axis(field, table.iloc[:, 0].dropna().tolist()))
    whole = axis_of(field.type).kind != "f"
    cuts, first = [], 0
    for left in range(bins, 1, -1):
        if first >= len(grid) or grid[first] == grid[-1]:
            break
        cut = grid[first + math.ceil((len(grid) - 1 - first) / left)].item()
        if cut == grid[first]:
            cut = math.floor(cut) + 1 if whole else math.nextafter(cut, math.inf)
        cuts.append(cut)
        first = int(grid.searchsorted(cut))
    return ByBins((field.name,), tuple(cuts))


def typed(name: str, values: Sequence[Any], type_: pa.DataType) -> pa.Array:
    """A user's values, spelled as the keys of a column's groups are."""
    type_ = getattr(type_, "value_type", type_)
    try:
        array = array_of(values, type_)
    except ValueError as error:
        raise ParameterError(
            f"Column {name!r} holds {type_}, so 0 rows have one of the values "
            f"{list(values[:10])!r}. Give values of that type."
        ) from error
    return canonical(array)


def counts_of(name: str, counts: Any, least: int) -> dict[Any, int]:
    """A user's mapping from values to row counts, checked."""
    if not isinstance(counts, (Mapping, pd.Series)) or len(counts) == 0:
        raise ParameterError(f"{name} must map at least one value to a count, not {counts!r}.")
    return {
        value: whole_number(f"The count of {value!r}", count, least)
        for value, count in counts.items()
    }
