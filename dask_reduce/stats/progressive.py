"""Answers at any time: summaries of the partitions, read in random order.

What the partitions that were read so far say about the whole table.
"""

import datetime
import functools
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from dask_reduce.core.batch import Batch
from dask_reduce.core.params import is_real, real_number, whole_number
from dask_reduce.engine.scan import Feed, bound, extents_of, finer, merged
from dask_reduce.engine.sources import read
from dask_reduce.errors import ParameterError
from dask_reduce.io.parts import Extents
from dask_reduce.stats.intervals import (
    COMMON,
    COMMON_TO_STOP,
    UNITS,
    WITH_INTERVALS,
    Design,
    interval_table,
    least_units,
)
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.profile import Profile
from dask_reduce.summaries.summary import Summary

#: These give the same result, within their bounds, in whatever order they merge.
_ORDER_FREE = (*WITH_INTERVALS, CrossProducts)


class RowCount(Summary):
    columns = ()
    rows = 0

    def update(self, batch: Batch) -> None:
        self.rows += batch.num_rows

    def merge(self, other: Self) -> None:
        self.rows += other.rows


@dataclass(frozen=True, eq=False)
class Reading:
    """The summaries of the first `turns` partitions of `order`. It never changes.

    So an estimate stays valid as the reading goes on, and Ctrl-C cannot leave one half merged.
    """

    empty: Sequence[Summary]
    order: Sequence[int]
    #: The row counts, in that order, if all are known.
    sizes: np.ndarray | None
    extents: Extents | None = None
    turns: int = 0
    rows: int = 0
    units: tuple[Sequence[Summary], ...] = ()
    #: The other summaries must merge in row order. By (first, last + 1) of adjacent partitions.
    runs: Mapping[tuple[int, int], Sequence[Summary]] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return self.turns == len(self.order)

    @property
    def share(self) -> float:
        if self.sizes is not None and (total := int(self.sizes.sum())):
            return self.rows / total
        return self.turns / len(self.order)

    def intervals(self, confidence: float, common: float = COMMON) -> pd.DataFrame:
        """They allow for unmet kinds of partition, until one that `common` would have been met."""
        design, shares, rows = None, None, None
        if self.share < 1:
            if self.sizes is not None:
                sizes = self.sizes[self.turns :]
                shares, rows = sizes / self.sizes.sum(), int(sizes.sum())
            read = self.turns, self.turns / len(self.order), self.share
            unread = self.order[self.turns :]
            design = Design(confidence, common, *read, shares, rows, self.extents, unread)
        return interval_table(self.pooled, self.units, design)

    def _parted(self, summaries: Sequence[Summary]) -> tuple[list[Summary], list[Summary]]:
        free: list[Summary] = [summary for summary in summaries if isinstance(summary, _ORDER_FREE)]
        return free, [summary for summary in summaries if not isinstance(summary, _ORDER_FREE)]

    def plus(self, summaries: Sequence[Summary], rows: int) -> "Reading":
        """With the next partition."""
        (free, ordered), (no_free, no_ordered) = self._parted(summaries), self._parted(self.empty)
        at, units = self.turns % UNITS, list(self.units)
        units[at : at + 1] = [merged(no_free, units[at], free) if at < len(units) else free]
        runs = dict(self.runs)
        if ordered:
            part = self.order[self.turns]
            runs[part, part + 1] = ordered
            spans = sorted(span for span in runs if span[0] <= part + 1 and span[1] >= part)
            runs[spans[0][0], spans[-1][1]] = merged(no_ordered, *map(runs.pop, spans))
        return replace(
            self, turns=self.turns + 1, rows=self.rows + rows, units=tuple(units), runs=runs
        )

    @functools.cached_property
    def pooled(self) -> Sequence[Summary]:
        """The order-free summaries of all that was read."""
        in_order = np.argsort(self.order[: len(self.units)])
        return merged(self._parted(self.empty)[0], *(self.units[i] for i in in_order))

    def totals(self) -> list[Summary]:
        ordered = merged(self._parted(self.empty)[1], *(self.runs[s] for s in sorted(self.runs)))
        free, others = iter(self.pooled), iter(ordered)
        return [next(free if isinstance(s, _ORDER_FREE) else others) for s in self.empty]


@dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """The answer so far of :func:`progressive`. Results and intervals are made when asked for.

    Attributes
    ----------
    stopped : str or None
        Why the reading ended here: "complete", "time_budget", "precision" or "interrupt".
    confidence : float
    """

    reading: Reading
    confidence: float
    stopped: str | None = None

    @property
    def complete(self) -> bool:
        """Whether everything was read, so that this is the full result."""
        return self.reading.complete

    @property
    def rows_read(self) -> int:
        return self.reading.rows

    @property
    def partitions_read(self) -> int:
        return self.reading.turns

    @property
    def partitions(self) -> int:
        return len(self.reading.order)

    @property
    def total_rows(self) -> int | None:
        """The rows of the whole table, or None while only reading can tell."""
        if self.reading.sizes is None:
            return self.rows_read if self.complete else None
        return int(self.reading.sizes.sum())

    @property
    def share(self) -> float:
        """The share of the rows that was read; or of the partitions, if rows are not known."""
        return self.reading.share

    @functools.cached_property
    def results(self) -> tuple[Any, ...]:
        """What :func:`scan` would give for the rows that were read. Counts are not scaled up."""
        return tuple(map(self._result_of, self.reading.totals()))

    @property
    def result(self) -> Any:
        """The result of the only summary, or else `results`."""
        return self.results[0] if len(self.results) == 1 else self.results

    @functools.cached_property
    def intervals(self) -> pd.DataFrame:
        """``estimate``, ``low`` and ``high`` of each mean and quantile of the whole table.

        The index is (column, statistic), after ``group`` if a summary has groups, and after
        ``by`` if summaries group in different ways.
        """
        return self.reading.intervals(self.confidence)

    def _result_of(self, summary: Summary) -> Any:
        result = summary.result()
        if type(summary) is Profile and not self.complete:
            result["exact"] = False
        return result

    def __repr__(self) -> str:
        return (
            f"Estimate({self.share:.1%} read: {self.rows_read:,} rows, {self.partitions_read:,} "
            f"of {self.partitions:,} partitions, stopped={self.stopped!r})"
        )


_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
#: The precision is tested each time that the partitions read have grown by this factor.
_GROWTH = 1.1


def progressive(
    data: Any,
    *summaries: Summary,
    time_budget: Any = None,
    precision: float | None = None,
    tolerance: float | None = None,
    confidence: float = 0.95,
    random_state: int | None = None,
) -> "Progressive":
    """Run summaries over the partitions in random order, with an answer after each.

    Iterate for each :class:`Estimate`, or call ``compute()`` for the last. Ctrl-C stops either
    and keeps the answer. Doing so again resumes, and at most one pass is read in all. Memory is
    that of 32 copies of the summaries; one of your own is kept for each run of adjacent
    partitions. Nulls are treated as each summary treats them.

    Means and quantiles have intervals that come from how the partitions differ, so sorted and
    clustered files widen them. Until a kind of partition that makes up a tenth of them would have
    been met, which takes 22 of 32 partitions and at most 37, they allow for one: a mean is then
    bounded only by Parquet footers. A stop at a precision waits likewise for a twentieth, which
    takes 29 of 32 and at most 74. A rarer kind is allowed for only if its footers show it.

    Parameters
    ----------
    data
        Anything that :func:`read` takes.
    *summaries
        Empty summaries, as for :func:`scan`.
    time_budget
        Stop after this long: seconds, a timedelta, or text such as "10s", "2m" or "500ms".
        Each time, at least one more partition with rows is awaited.
    precision, tolerance
        Stop once both ends of every interval of a number column are within
        ``precision * abs(estimate) + tolerance`` of the estimate.
    confidence
        How often each interval is to hold the whole table's value.
    random_state
        The seed of the order. It gives the same estimates on any scheduler.

    Examples
    --------
    >>> import numpy as np, pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": np.random.default_rng(0).normal(10, 1, 400_000)})
    >>> run = dr.progressive(frame, dr.Moments(), precision=0.01, random_state=0)
    >>> estimate = run.compute()
    >>> estimate.stopped, estimate.complete, estimate.result["mean"].round(1).item()
    ('precision', False, 10.0)
    >>> run.resume().compute()
    Estimate(100.0% read: 400,000 rows, 32 of 32 partitions, stopped='complete')
    """
    if not summaries:
        raise ParameterError("Give at least one summary, such as dask_reduce.Moments().")
    real_number("confidence", confidence, least=0.5, below=1)
    seed = None if random_state is None else whole_number("random_state", random_state)
    run = Progressive(data, summaries, confidence, seed)
    return run.resume(time_budget=time_budget, precision=precision, tolerance=tolerance)


@dataclass(frozen=True)
class _Limits:
    seconds: float = math.inf
    precision: float = 0
    tolerance: float = 0


class Progressive:
    """A reading that can be stopped and resumed. :func:`progressive` makes it."""

    def __init__(
        self, data: Any, summaries: Sequence[Summary], confidence: float, seed: int | None
    ) -> None:
        self._dataset = dataset = finer(read(data))
        self._request, self._empty = bound(dataset, [*summaries, RowCount()])
        order = np.random.default_rng(seed).permutation(dataset.npartitions)
        sizes = None if dataset.num_rows is None else np.array(dataset.part_rows)[order]
        extents = extents_of(dataset, self._request.columns)
        reading = Reading(self._empty[:-1], order.tolist(), sizes, extents)
        self._latest = Estimate(reading, confidence)
        self._limits = _Limits()
        self._feed: Feed | None = None

    @property
    def estimate(self) -> Estimate | None:
        """The latest answer, or None before the first."""
        return self._latest if self._latest.rows_read or self._latest.complete else None

    def resume(
        self,
        *,
        time_budget: Any = None,
        precision: float | None = None,
        tolerance: float | None = None,
    ) -> Self:
        """Replace all the limits, and return this object. With none, it will read to the end."""
        for name, value in (("precision", precision), ("tolerance", tolerance)):
            if value is None:
                continue
            real_number(name, value, above=0)
            if not any(isinstance(summary, WITH_INTERVALS) for summary in self._empty):
                raise ParameterError(f"{name} needs intervals. Add Moments, Quantiles or Profile.")
        seconds = math.inf if time_budget is None else seconds_of("time_budget", time_budget)
        self._limits = _Limits(seconds, precision or 0, tolerance or 0)
        return self

    def compute(self) -> Estimate:
        """Read until a limit, Ctrl-C or the end, and return the answer."""
        try:
            for _ in self:
                pass
        except KeyboardInterrupt:
            if not self._keep_answer():
                raise
        return self._latest

    def __iter__(self) -> Iterator[Estimate]:
        """An estimate for each partition. The last has `stopped` set, and may repeat the rows."""
        limits, rows_before = self._limits, self._latest.rows_read
        deadline, next_test = time.monotonic() + limits.seconds, 0.0
        try:
            stopped = "complete" if self._latest.complete else None
            if not stopped and self.estimate and self._precise(limits):
                stopped = "precision"
            while not stopped:
                if not self._advance(
                    deadline if self._latest.rows_read > rows_before else math.inf
                ):
                    stopped = "time_budget"
                elif self._latest.complete:
                    stopped = "complete"
                elif self.estimate:
                    if self._latest.partitions_read >= next_test:
                        next_test = _GROWTH * self._latest.partitions_read
                        stopped = "precision" if self._precise(limits) else None
                    if not stopped:
                        yield self._latest
            self._latest = replace(self._latest, stopped=stopped)
        except KeyboardInterrupt:
            if not self._keep_answer():
                raise
        finally:
            if self._latest.complete:
                self._feed = None
            elif self._feed:
                self._feed.pause()
        yield self._latest

    def _advance(self, deadline: float) -> bool:
        reading = self._latest.reading
        if self._feed is None:
            self._feed = Feed(self._dataset, self._request, self._empty, reading.order)
        taken: Any = self._feed.take(reading.turns, deadline)
        if taken is not None:
            self._latest = Estimate(
                reading.plus(taken[:-1], taken[-1].rows), self._latest.confidence
            )
        return taken is not None

    def _precise(self, limits: _Limits) -> bool:
        too_few = self._latest.reading.turns < least_units(self._latest.confidence)
        if too_few or not (limits.precision or limits.tolerance):
            return False
        table = self._latest.reading.intervals(self._latest.confidence, COMMON_TO_STOP)
        numbers = table[[isinstance(value, Real) for value in table["estimate"]]].astype(float)
        middle, low, high = numbers.to_numpy().T
        allowed = limits.precision * np.abs(middle) + limits.tolerance
        return len(numbers) > 0 and bool(np.all(np.maximum(middle - low, high - middle) <= allowed))

    def _keep_answer(self) -> bool:
        """After Ctrl-C: whether there is an answer to stop with."""
        if self.estimate:
            stopped = "complete" if self._latest.complete else "interrupt"
            self._latest = replace(self._latest, stopped=stopped)
        return self.estimate is not None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_feed": None}  # tasks under way belong to this process

    def __repr__(self) -> str:
        return f"Progressive({self.estimate or 'nothing read yet'})"


def seconds_of(name: str, duration: Any) -> float:
    """A duration in seconds, or an error that names the argument."""
    seconds = duration
    if isinstance(duration, (datetime.timedelta, np.timedelta64)):
        seconds = pd.Timedelta(duration).total_seconds()
    elif isinstance(duration, str):
        found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|s|min|m|h|)", duration.strip())
        seconds = found and float(found[1]) * _SECONDS[found[2]]
    if not is_real(seconds) or not seconds >= 0:
        raise ParameterError(
            f"{name} must be a duration such as 10s, 500ms, 2m or 1h, not {duration!r}."
        )
    return float(seconds)
