"""Defining strata, counting their rows, and allocating a sample among them.

`sainte_lague` turns a sample size into a quota for each stratum. `count_strata` builds the pass
that counts the strata, which are the values or the bins of some columns.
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

from dask_reduce.core.arrays import axis_dtype, values_and_mask
from dask_reduce.core.batch import Batch, ReadRequest
from dask_reduce.core.dtypes import FLAT, ORDERED, Kind, kind_of, require_columns
from dask_reduce.core.grouping import GroupBy, canonicalize
from dask_reduce.core.literals import array_of
from dask_reduce.core.params import check_integer, check_real
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.graph import call
from dask_reduce.engine.scan import summarize_bound
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.sampling.bottom_k_out_of_core import StratumCounts
from dask_reduce.stats.quantiles import quantiles
from dask_reduce.summaries.bin_totals import ByBins
from dask_reduce.summaries.moments import Moments


@dataclass(frozen=True)
class Size:
    """A sample size, as a count `n` or as a fraction of the rows."""

    n: int | None
    frac: float = 0

    @classmethod
    def from_arguments(cls, n: Any, frac: Any, replace: bool = False) -> Self:
        """Validate the user's `n` and `frac`, of which exactly one must be given."""
        if (n is None) == (frac is None):
            raise ParameterError("Give the sample's size as either n or frac.")
        if n is not None:
            return cls(check_integer("n", n))
        check_real("frac", frac, least=0, most=2**53 if replace else 1)
        return cls(None, float(frac))

    def total(self, rows: int) -> int:
        """The number of rows to draw from a table of `rows` rows."""
        return math.floor(self.frac * rows + 0.5) if self.n is None else self.n

    def total_if_known(self, rows: int | None, replace: bool = False) -> int | None:
        """The number of rows to draw, or None if that depends on an unknown row count.

        Raises at once if the table is known to be too small.
        """
        if rows is None:
            return self.n
        if not replace or rows == 0:
            require_enough_rows(self.total(rows), rows)
        return self.total(rows)


def require_enough_rows(total: int, rows: int) -> None:
    if total > rows:
        raise DataError(f"A sample of {total:,} rows was asked for, but there are only {rows:,}.")


def sainte_lague(sizes: np.ndarray, shares: np.ndarray, total: int, least: int) -> np.ndarray:
    """Split `total` into integer quotas in proportion to `shares` (the Sainte-Laguë method).

    Each quota is at least `least`, but at most its stratum's size. No quota shrinks as `total`
    grows, so samples are nested. Ties go to the earlier stratum.
    """
    minimums = np.minimum(sizes, least)
    require_enough_rows(total, sizes.sum())
    if total < minimums.sum():
        raise DataError(
            f"Taking at least {least:,} from each of {np.count_nonzero(sizes):,} strata needs "
            f"{minimums.sum():,} rows, but only {total:,} were asked for. Ask for more."
        )
    capacity = np.where(shares > 0, sizes, minimums)
    if total > capacity.sum():
        # Strata without a share take what is left once the others are used up.
        return capacity + sainte_lague(
            sizes - capacity, sizes - capacity, total - capacity.sum(), 0
        )

    def quotas(scale: float) -> np.ndarray:
        return np.clip(np.floor(shares * scale + 0.5), minimums, sizes).astype(np.int64)

    low, high = 0.0, float(np.max(sizes / np.where(shares > 0, shares, 1), initial=0)) + 1
    while low < (middle := (low + high) / 2) < high:
        allocated = quotas(middle).sum()
        if allocated == total:
            return quotas(middle)
        low, high = (middle, high) if allocated < total else (low, middle)
    result = quotas(low)
    tied = np.flatnonzero(quotas(high) > result)
    result[tied[: total - result.sum()]] += 1
    return result


_MAX_BINS = 1000
_QUANTILE_GRID = 64  # about this many quantiles are computed, to reveal heavily tied values


@dataclass(frozen=True)
class _ByBinsAndValues(GroupBy):
    """Groups by the bin numbers of some columns, and the values of the others."""

    binned: tuple[ByBins, ...] = ()

    def arrays(self, batch: Batch) -> list[pa.Array]:
        codes = {by.columns[0]: by.arrays(batch)[0] for by in self.binned}
        return [codes[name] if name in codes else batch.stored(name) for name in self.columns]


def count_strata(
    dataset: Dataset, by: Any, bins: Any, variable: str | None = None
) -> tuple[GroupBy, Delayed]:
    """The grouping that defines the strata, and the lazy pass that counts them.

    The pass gives a tuple: the `StratumCounts`, then the `Moments` of `variable` if there is one.
    """
    names = require_columns(dataset.schema, by, FLAT)
    binned = [
        _column_bins(dataset, dataset.schema.field(name), wanted)
        for name, wanted in _bins_by_column(dataset.schema, names, bins).items()
    ]
    empty = call(
        "bin", functools.partial(_empty_summaries, dataset.schema, names, variable), *binned
    )
    request = ReadRequest.whole(dict.fromkeys(names if variable is None else [*names, variable]))
    return GroupBy(tuple(names)), summarize_bound(dataset, request, empty, "count")


def _empty_summaries(
    schema: pa.Schema, names: Sequence[str], variable: str | None, *binned: ByBins
) -> tuple[Any, ...]:
    by = _ByBinsAndValues(tuple(names), binned)
    if variable is None:
        return (StratumCounts(by),)
    (moments := Moments([variable], by)).bind(schema)
    return StratumCounts(by), moments


def _bins_by_column(schema: pa.Schema, names: Sequence[str], bins: Any) -> dict[str, Any]:
    """The user's `bins` as a mapping from column names to bin counts or cut points."""
    if bins is None:
        return {}
    if isinstance(bins, Mapping):
        given = dict(zip(require_columns(schema, list(bins), ORDERED), bins.values(), strict=True))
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


def _column_bins(dataset: Dataset, field: pa.Field, bins: Any) -> ByBins | Delayed:
    """One column's bins. Equal-frequency bins are lazy, since they need its quantiles."""
    if isinstance(bins, Integral):
        count = check_integer("bins", bins, 1, _MAX_BINS)
        steps = count * math.ceil(_QUANTILE_GRID / count)
        # Estimated quantiles would depend on the partitioning, and then so would the sample.
        grid = quantiles(dataset, np.arange(steps + 1) / steps, field.name, exact=True)
        return call("bin", _equal_frequency_bins, field, count, grid)
    try:
        cuts = _on_axis(field, list(bins))
        usable = all(map(math.isfinite, cuts)) and all(map(operator.lt, cuts, cuts[1:]))
        if not usable or len(cuts) >= _MAX_BINS or isinstance(bins, str):
            raise ValueError("no cut points")
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise ParameterError(
            f"The bins of {field.name!r} must be a count, or up to {_MAX_BINS - 1} ascending "
            f"inner cut points of its type, not {bins!r}. The end bins are unbounded already."
        ) from error
    return ByBins((field.name,), tuple(cuts))


def _on_axis(field: pa.Field, values: Sequence[Any]) -> list[Any]:
    if kind_of(field) is Kind.TIME:
        return values_and_mask(array_of(values, field.type))[0].tolist()
    return [int(value) if isinstance(value, Integral) else float(value) for value in values]


def _equal_frequency_bins(field: pa.Field, bins: int, table: pd.DataFrame) -> ByBins:
    """Equal-frequency bins, from a table of evenly spaced quantiles.

    A value frequent enough to fill a bin gets its own, and the later bins share the rows above it.
    """
    grid = np.array(_on_axis(field, table.iloc[:, 0].dropna().tolist()))
    is_integer = axis_dtype(field.type).kind != "f"
    cuts, first = [], 0
    for remaining in range(bins, 1, -1):
        if first >= len(grid) or grid[first] == grid[-1]:
            break
        cut = grid[first + math.ceil((len(grid) - 1 - first) / remaining)].item()
        if cut == grid[first]:
            cut = math.floor(cut) + 1 if is_integer else math.nextafter(cut, math.inf)
        cuts.append(cut)
        first = int(grid.searchsorted(cut))
    return ByBins((field.name,), tuple(cuts))


def as_group_keys(name: str, values: Sequence[Any], type_: pa.DataType) -> pa.Array:
    """Convert a user's values to the canonical form of a column's group keys."""
    type_ = getattr(type_, "value_type", type_)
    try:
        array = array_of(values, type_)
    except ValueError as error:
        raise ParameterError(
            f"Column {name!r} holds {type_}, so 0 rows have one of the values "
            f"{list(values[:10])!r}. Give values of that type."
        ) from error
    return canonicalize(array)


def check_counts(name: str, counts: Any, minimum: int) -> dict[Any, int]:
    """Validate a user's mapping from values to row counts."""
    if not isinstance(counts, (Mapping, pd.Series)) or len(counts) == 0:
        raise ParameterError(f"{name} must map at least one value to a count, not {counts!r}.")
    return {
        value: check_integer(f"The count of {value!r}", count, minimum)
        for value, count in counts.items()
    }
