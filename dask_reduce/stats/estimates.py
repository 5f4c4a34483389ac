"""What the partitions that were read so far say about the whole table."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from dask_reduce.core.batch import Batch
from dask_reduce.graph.scanning import merged
from dask_reduce.io.extents import Extents
from dask_reduce.stats.intervals import WITH_INTERVALS, interval_table
from dask_reduce.stats.margins import COMMON, UNITS, Design
from dask_reduce.summaries.base import Summary
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.profile import Profile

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
