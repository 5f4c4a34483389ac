"""Answers at any time: summaries of the partitions, read in random order."""

import datetime
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from dask_reduce.core.checks import whole_number
from dask_reduce.errors import ParameterError
from dask_reduce.graph.feeding import Feed, extents_of, finer
from dask_reduce.graph.scanning import bound
from dask_reduce.graph.sources import read
from dask_reduce.stats.estimates import Estimate, Reading, RowCount
from dask_reduce.stats.intervals import WITH_INTERVALS
from dask_reduce.stats.margins import COMMON_TO_STOP, least_units
from dask_reduce.summaries.base import Summary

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
    if not _is_number(confidence) or not 0.5 <= confidence < 1:
        raise ParameterError(f"confidence must be from 0.5 to below 1, not {confidence!r}.")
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
            if not _is_number(value) or not 0 < value < math.inf:
                raise ParameterError(f"{name} must be a positive number, not {value!r}.")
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


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, (bool, np.timedelta64))


def seconds_of(name: str, duration: Any) -> float:
    """A duration in seconds, or an error that names the argument."""
    seconds = duration
    if isinstance(duration, (datetime.timedelta, np.timedelta64)):
        seconds = pd.Timedelta(duration).total_seconds()
    elif isinstance(duration, str):
        found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|s|min|m|h|)", duration.strip())
        seconds = found and float(found[1]) * _SECONDS[found[2]]
    if not _is_number(seconds) or not seconds >= 0:
        raise ParameterError(
            f"{name} must be a duration such as 10s, 500ms, 2m or 1h, not {duration!r}."
        )
    return float(seconds)
