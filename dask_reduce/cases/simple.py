"""Simple random sampling: with or without replacement, and weighted or not."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.delayed import Delayed

from dask_reduce.cases.allocation import Size, require_enough
from dask_reduce.cases.arrivals import Arrivals, WeightCensus, as_time, rates_of
from dask_reduce.cases.drawing import Census, Draw, Drawing, first, one_stratum
from dask_reduce.cases.finding import Found, Strata
from dask_reduce.cases.keys import RandomKeys
from dask_reduce.cases.order import Order
from dask_reduce.cases.thresholds import Thresholds, Window, likely_ranks
from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import NUMBERS, require
from dask_reduce.core.groups import By
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.graph.applying import same_kind
from dask_reduce.graph.dataset import Dataset, Mapped
from dask_reduce.graph.scanning import summarize
from dask_reduce.graph.sources import read
from dask_reduce.graph.tasks import call
from dask_reduce.summaries.base import Groups

_LEAST_TOTAL, _MOST_TOTAL = 1e-290, 1e290  # beyond these, the times of the draws are not floats


def random_sample(
    data: Any,
    n: int | None = None,
    frac: float | None = None,
    replace: bool = False,
    weights: Any = None,
    *,
    random_state: int | None = None,
    key: Any = None,
    output_weight: str | None = None,
) -> Any:
    """Sample exactly `n` rows, in their order.

    The same seed gives the same rows whatever the partitioning, columns or scheduler, and a
    larger sample contains a smaller one. Takes one pass, after two over any `weights` and one
    over any `key`. Memory is a batch and the numbers of the rows drawn from it; the sample stays
    lazy.

    Parameters
    ----------
    data
        Anything that :func:`read` takes. The result is of the same kind.
    n, frac
        The sample's size, as a count or as a share of the rows. Give one.
    replace
        Whether a row may be drawn again. Its copies are then adjacent. At most 2**26 draws may
        fall on one batch, which has up to a million rows.
    weights
        A column. Each draw picks a row with a chance in proportion to it, among the rows that are
        left. Null counts as 0; a negative or infinite weight is an error.
    random_state, key
        As in :func:`stratified_sample`.
    output_weight
        A column to add, holding how many rows each stands for, so that weighted sums estimate the
        table's without bias. If it names the `weights` column, that is multiplied by it.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(200), "odd": [0, 1] * 100})
    >>> len(dr.random_sample(frame, frac=0.03))
    6
    >>> int(dr.random_sample(frame, 500, replace=True, weights="odd")["odd"].sum())
    500
    """
    if not isinstance(replace, (bool, np.bool_)):
        raise ParameterError(f"replace must be True or False, not {replace!r}.")
    if not (weights is None or isinstance(weights, (str, int, np.integer))):
        raise ParameterError("weights must be a column's name. Add the weights to the table first.")
    size, dataset = Size.of(n, frac, replace), read(data)
    keys = RandomKeys.of(dataset.schema, random_state, "sample", key)
    if weights is not None:
        (weights,) = require(dataset.schema, weights, NUMBERS)
    draw = functools.partial(
        _sample, dataset, size, Arrivals(keys, weights, bool(replace)), output_weight
    )
    if weights is not None:
        sample = draw(first(summarize(dataset, WeightCensus(weights), label="count")))
    elif keys.columns:
        sample = draw(one_stratum(dataset.starts()))
    else:
        order = Order(dataset)
        sample = order.checked(draw(one_stratum(order.starts())))
    return same_kind(data, sample)


def _sample(
    dataset: Dataset, size: Size, arrivals: Arrivals, output_weight: str | None, census: Delayed
) -> Mapped:
    replace = arrivals.replace
    most_rows = size.known(dataset.num_rows, replace)
    if arrivals.weights is None and not replace:
        drawing = Drawing(dataset, Draw(By(), arrivals.keys, output_weight), census)
        last = drawing.thresholds(functools.partial(_quota, size), most_rows)
    else:
        drawing = Drawing(dataset, _DrawArrivals(arrivals, output_weight), census)
        window, finish = (_window_with, _last_with) if replace else (_window_without, _last_without)
        found = drawing.search(call("allocate", window, arrivals, size, census), most_rows)
        last = call("weigh", finish, found, size, census)
    return drawing.sample(last, most_rows)


def _quota(size: Size, strata: Groups) -> np.ndarray:
    require_enough(total := size.total(strata.rows[0]), strata.rows[0])
    return np.array([total])


def _count(size: Size, census: Census) -> int:
    return size.total(census.strata.rows[0])


def _rate(census: Census) -> float:
    """How many draws are expected in a unit of time."""
    return census.total if isinstance(census, WeightCensus) else float(census.strata.rows[0])


def _require_usable(census: Census, count: int) -> None:
    if count and census.strata.rows[0] == 0:
        require_enough(count, 0)
    if count and not _LEAST_TOTAL < _rate(census) < _MOST_TOTAL:
        raise DataError(
            f"The weights in {census.columns[0]!r} add up to {_rate(census):g}, so no row can be "
            "drawn. Give positive weights of an ordinary size."
        )


def _window_with(arrivals: Arrivals, size: Size, census: Census) -> tuple[Window]:
    _require_usable(census, count := _count(size, census))
    quotas = np.array([count])
    fewest, most = likely_ranks(quotas, arrivals)
    low, high = (
        (np.maximum(rank, 0) / (_rate(census) if count else np.inf)).view(np.uint64)
        for rank in (fewest, most)
    )
    return (Window(Strata(census.strata), arrivals, quotas, low, high, (most - fewest).sum()),)


def _last_with(found: Sequence[Thresholds], size: Size, census: Census) -> Thresholds:
    weight = _rate(census) / max(1, _count(size, census))
    return dataclasses.replace(found[0], weights=np.array([weight]))


def _window_without(arrivals: Arrivals, size: Size, census: WeightCensus) -> tuple[Window]:
    """It looks for the first row that is left out, whose time the weights depend on."""
    count, positive = _count(size, census), census.counts.sum()
    require_enough(count, census.strata.rows[0])
    if count > positive:
        raise DataError(
            f"A sample of {count:,} rows was asked for, but only {positive:,} have a positive "
            f"weight in {arrivals.weights!r}. Ask for fewer, or draw with replacement."
        )
    _require_usable(census, count)
    quotas = np.array([min(count + 1, positive)])
    fewest, most = likely_ranks(quotas, arrivals)
    *limits, inside = census.span(fewest[0], most[0])
    low, high = (np.array([limit], np.uint64) for limit in limits)
    return (Window(Strata(census.strata), arrivals, quotas, low, high, inside),)


def _last_without(found: Sequence[Thresholds], size: Size, census: WeightCensus) -> Thresholds:
    (last,) = found
    if _count(size, census) == census.counts.sum():
        return dataclasses.replace(last, weights=np.array([np.inf]))
    return dataclasses.replace(last, positions=last.positions - 1, weights=as_time(last.keys))


class _DrawArrivals(Draw):
    """Its state's weight is that of a draw of rate 1 or, without replacement, when drawing ends."""

    def __init__(self, arrivals: Arrivals, output_weight: str | None) -> None:
        multiplied = arrivals.weights if arrivals.weights == output_weight else None
        super().__init__(By(), arrivals, output_weight, multiplied)
        self.arrivals = arrivals

    def factors(self, batch: Batch, found: Found, last: Thresholds) -> np.ndarray:
        name = self.arrivals.weights
        rates = np.ones(len(found.rows)) if name is None else rates_of(batch, name)[found.rows]
        with np.errstate(over="ignore"):
            if self.arrivals.replace:
                return last.weights[0] / rates
            # Given the other rows' times, this is one over the row's chance of being drawn.
            return -1 / np.expm1(-rates * last.weights[0])
