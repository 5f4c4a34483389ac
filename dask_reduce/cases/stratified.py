"""Stratified sampling."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from dask_reduce.cases.allocation import allocate
from dask_reduce.cases.drawing import Draw, Drawing
from dask_reduce.cases.keys import RandomKeys
from dask_reduce.core.checks import one_of, whole_number
from dask_reduce.core.columns import as_names
from dask_reduce.core.groups import By
from dask_reduce.errors import ParameterError
from dask_reduce.graph.applying import same_kind
from dask_reduce.graph.sources import read
from dask_reduce.summaries.base import Groups


def stratified_sample(
    data: Any,
    by: Any,
    n: int | None = None,
    allocation: str = "proportional",
    min_per_stratum: int = 0,
    *,
    frac: float | None = None,
    random_state: int | None = None,
    key: Any = None,
    output_weight: str | None = None,
    weights: Any = None,
) -> Any:
    """Sample exactly `n` rows without replacement, each stratum on its own, in their order.

    The same seed gives the same rows whatever the partitioning, columns or scheduler, and a
    larger sample contains a smaller one. Takes two passes over the `by` columns and one over
    the rest. Memory grows with the strata and the square root of `n`; the sample stays lazy.

    Parameters
    ----------
    data
        Anything that :func:`read` takes. The result is of the same kind.
    by
        One or more columns. Null is a stratum. At most 250,000 strata.
    n, frac
        The sample's size, as a count or as a share of the rows. Give one.
    allocation
        "proportional" to the strata's sizes, or "equal" as far as their sizes allow.
    min_per_stratum
        Take at least this many rows of each stratum, or all of a smaller one.
    random_state
        The seed. By default, one is drawn now.
    key
        Columns that identify a row. They replace its position as the source of its luck, so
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
    if (n is None) == (frac is None):
        raise ParameterError("Give the sample's size as either n or frac.")
    if frac is not None and not (isinstance(frac, Real) and 0 <= frac <= 1):
        raise ParameterError(f"frac must be a number from 0 to 1, not {frac!r}.")
    if not as_names(by):
        raise ParameterError("by must name at least one column.")
    quotas = _Quotas(
        None if n is None else whole_number("n", n),
        frac or 0,
        one_of("allocation", allocation, ("proportional", "equal")) == "equal",
        whole_number("min_per_stratum", min_per_stratum),
    )
    dataset = read(data)
    keys = RandomKeys.of(dataset.schema, random_state, "sample", key)
    drawing = Drawing(dataset, Draw(By(tuple(as_names(by))), keys, output_weight, weights))
    most_rows = None if dataset.num_rows is None else quotas.total(dataset.num_rows)
    return same_kind(
        data, drawing.sample(drawing.thresholds(quotas), most_rows if n is None else n)
    )


@dataclass(frozen=True)
class _Quotas:
    n: int | None
    frac: float
    equal: bool
    least: int

    def total(self, rows: int) -> int:
        return math.floor(self.frac * rows + 0.5) if self.n is None else self.n

    def __call__(self, strata: Groups) -> np.ndarray:
        return quotas_for(
            strata, strata.rows, self.total(strata.rows.sum()), self.least, self.equal
        )


def quotas_for(
    strata: Groups, sizes: np.ndarray, total: int, least: int, equal: bool = False
) -> np.ndarray:
    """Each stratum's quota. Ties follow the strata's values, not the order they were met in."""
    order = strata.order()
    shares = np.ones(len(order)) if equal else sizes[order]
    quotas = np.zeros(len(order), np.int64)
    quotas[order] = allocate(sizes[order], shares, total, least)
    return quotas
