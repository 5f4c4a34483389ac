"""Stratified sampling."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.dtypes import NUMBERS, as_names, require
from dask_reduce.core.grouping import unite
from dask_reduce.core.params import one_of, whole_number
from dask_reduce.engine.apply import same_kind
from dask_reduce.engine.graph import call
from dask_reduce.engine.sources import read
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.sampling.allocation import Size, allocate, count_strata, counts_of, typed
from dask_reduce.sampling.bottom_k_out_of_core import KeepBottomK, OutOfCoreBottomK, first
from dask_reduce.sampling.random_keys import RandomKeys
from dask_reduce.summaries.summary import Groups


def stratified_sample(
    data: Any,
    by: Any,
    n: int | None = None,
    allocation: str | Mapping[Any, int] = "proportional",
    min_per_stratum: int | None = None,
    *,
    frac: float | None = None,
    bins: Any = None,
    variable: Any = None,
    random_state: int | None = None,
    key: Any = None,
    output_weight: str | None = None,
    weights: Any = None,
) -> Any:
    """Sample exactly `n` rows without replacement, each stratum on its own, in their order.

    The same seed gives the same rows whatever the partitioning, columns or scheduler, and a
    larger sample contains a smaller one. Takes two passes over the `by` columns (up to four for
    millions of rows from very many strata), and one over the rest. Memory grows only with the
    strata; the sample stays lazy.

    Parameters
    ----------
    data
        Anything that :func:`read` takes. The result is of the same kind.
    by
        One or more columns. Null is a stratum. At most 250,000 strata.
    n, frac
        The sample's size, as a count or as a share of the rows. Give one, unless `allocation`
        holds counts.
    allocation
        "proportional" to the strata's sizes; "equal", as far as their sizes allow; "neyman", in
        proportion to size times the standard deviation of `variable`, but at least one row each;
        or a mapping from strata to counts. There a stratum is a value, None, a bin's number or a
        tuple of those, and one that is left out gets no rows.
    min_per_stratum
        Take at least this many rows of each stratum, or all of a smaller one. By default 0; but 1
        with `output_weight` and no mapping, since no weight can stand for a stratum without rows.
    bins
        For a number or time column of `by`: how many bins of equal count to use in place of its
        values, which takes two more passes over it, or their ascending inner cut points. For
        several such columns, a mapping from each to either.
    variable
        For "neyman", the column whose mean is to be estimated best. Its nulls are skipped.
    random_state
        The seed. By default, one is drawn now.
    key
        Columns that identify a row. They replace its position as the source of its random key, so
        that reordering the table changes nothing.
    output_weight
        A column to add, holding the stratum's size divided by the number drawn from it.
    weights
        A column of existing weights, which `output_weight` is multiplied by.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"label": ["a"] * 90 + ["b"] * 10})
    >>> sample = dr.stratified_sample(frame, "label", n=20, random_state=0, output_weight="w")
    >>> sample.groupby("label")["w"].agg(["size", "sum"])
           size   sum
    label
    a        18  90.0
    b         2  10.0
    """
    if not as_names(by):
        raise ParameterError("by must name at least one column.")
    least = 0 if min_per_stratum is None else whole_number("min_per_stratum", min_per_stratum)
    dataset = read(data)
    keys = RandomKeys.of(dataset.schema, random_state, "sample", key)
    quotas: Any
    if isinstance(allocation, (Mapping, pd.Series)):
        quotas = _Counts(counts_of("allocation", allocation, 0), least, dataset.schema)
        quotas.check(as_names(by), n, frac)
        method, most_rows = "counts", None if least else sum(quotas.counts.values())
    else:
        method = one_of("allocation", allocation, ("proportional", "equal", "neyman"))
        weighted = output_weight is not None and min_per_stratum is None
        quotas = _Shares(Size.of(n, frac), method == "equal", least, int(keys.salt[0]), weighted)
        most_rows = quotas.size.known(dataset.num_rows)
    variables = require(dataset.schema, variable, NUMBERS)
    if len(variables) != (1 if method == "neyman" else 0):
        raise ParameterError(
            "allocation='neyman' and variable, the one column whose spread decides, go together."
        )
    strata, counted = count_strata(dataset, by, bins, *variables)
    bottom_k = OutOfCoreBottomK(
        dataset, KeepBottomK(strata, keys, output_weight, weights), first(counted)
    )
    if variables:
        quotas = call("allocate", _neyman, quotas, counted)
    return same_kind(data, bottom_k.sample(bottom_k.thresholds(quotas, most_rows), most_rows))


@dataclass(frozen=True)
class _Shares:
    size: Size
    equal: bool
    least: int
    lot: int
    #: Whether weights are to stand for every stratum, so that each needs a row.
    weighted: bool
    spreads: np.ndarray | None = None

    def __call__(self, strata: Groups) -> np.ndarray:
        total = self.size.total(strata.rows.sum())
        least = max(self.least, 1) if self.weighted and total > 0 else self.least
        count = np.count_nonzero(strata.rows)
        if self.weighted and 0 < total < count:
            raise DataError(
                f"A sample of {total:,} rows cannot have weights that stand for all {count:,} "
                "strata. Ask for more rows, or give min_per_stratum=0 to leave some strata out."
            )
        return quotas_for(strata, strata.rows, total, least, self.equal, self.spreads, self.lot)


def _neyman(shares: _Shares, counted: Sequence[Any]) -> _Shares:
    counts, moments = counted
    (name,) = moments.names
    statistics = moments.state(name).statistics(counts.strata.rows)
    if len(counts.strata) and not statistics["count"].any():
        raise DataError(f"The variable {name!r} has no finite values. Choose another.")
    spreads = np.nan_to_num(statistics["std"])
    # The last digits depend on the partitioning, and must not decide a tie.
    spreads = (spreads / (spreads.max(initial=0) or 1)).astype(np.float32).astype(np.float64)
    # A stratum without spread still has to be seen once.
    return dataclasses.replace(shares, spreads=spreads, least=max(1, shares.least))


@dataclass(frozen=True)
class _Counts:
    counts: Mapping[Any, int]
    least: int
    schema: pa.Schema

    def check(self, names: Sequence[str], n: int | None, frac: float | None) -> None:
        if frac is not None or n not in (None, sum(self.counts.values())):
            raise ParameterError("The counts in allocation set the size. Leave out n and frac.")
        for stratum in self.counts:
            if (len(stratum) if isinstance(stratum, tuple) else 1) != len(names):
                raise ParameterError(
                    f"allocation names {stratum!r}, but a stratum has a value for each of {names}."
                )

    def __call__(self, strata: Groups) -> np.ndarray:
        wanted, slots = np.array([*self.counts.values()]), self._slots(strata)
        if len(np.unique(slots)) < len(slots):
            raise ParameterError("allocation names a stratum twice. None and NaN are the same.")
        exist = np.append(strata.rows, np.zeros_like(wanted))[slots]
        if (short := np.flatnonzero(wanted > exist)).size:
            raise DataError(
                f"{wanted[short[0]]:,} rows of the stratum {[*self.counts][short[0]]!r} were "
                f"asked for, but there are only {exist[short[0]]:,}."
            )
        quotas = np.minimum(strata.rows, self.least)
        np.maximum.at(quotas, slots[wanted > 0], wanted[wanted > 0])
        return quotas

    def _slots(self, strata: Groups) -> np.ndarray:
        """Where each named stratum is. Those that do not occur come after the others."""
        if not strata.keys:
            return np.arange(len(self.counts))
        named = (s if isinstance(s, tuple) else (s,) for s in self.counts)
        given = []
        for name, known, values in zip(
            strata.by.columns, strata.keys, zip(*named, strict=True), strict=True
        ):
            # Keys are float64, but 0.1 must find the 0.1 of a narrower column.
            stored = self.schema.field(name).type
            narrow = pa.types.is_floating(stored) and pa.types.is_floating(known.type)
            given.append(typed(name, values, stored if narrow else known.type))
        return unite(strata.keys, tuple(given))[1]


def quotas_for(
    strata: Groups,
    sizes: np.ndarray,
    total: int,
    least: int,
    equal: bool = False,
    spreads: np.ndarray | None = None,
    lot: int | None = None,
) -> np.ndarray:
    """Each stratum's quota. Ties follow the strata's values, not the order they were met in.

    Given a seed as `lot`, they are drawn: else, of many small strata, only the first get rows.
    """
    order = strata.order()
    if lot is not None:
        order = order[np.random.PCG64(lot).random_raw(len(order)).argsort()]
    shares = np.ones(len(order)) if equal else sizes[order]
    if spreads is not None:
        shares = shares * spreads[order]
    quotas = np.zeros(len(order), np.int64)
    quotas[order] = allocate(sizes[order], shares, total, least)
    return quotas
