"""Intervals for the means and quantiles of summaries, from how their partitions differ.

How far a mean over some partitions may be from the mean over all of them.

Rows of one partition may be alike, so the partitions are the sample, never the rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from dask_reduce.core.arrays import plain_numbers
from dask_reduce.core.dtypes import Kind, kind_of
from dask_reduce.core.grouping import unite
from dask_reduce.io.parts import Extents
from dask_reduce.summaries.moments import Moments
from dask_reduce.summaries.profile import POSITIONS, Profile
from dask_reduce.summaries.quantile_sketch import Quantiles, as_column
from dask_reduce.summaries.summary import ColumnSummary, Summary
from dask_reduce.summaries.weighted_points import Points

#: Standard errors by which a mean of independent rows is seldom off.
_CHANCE = 2
#: Partitions are dealt into this many units, whose differences give the intervals.
UNITS = 32
#: Unmet kinds of partition are allowed for until any as common as this would have been met.
COMMON = 0.1
#: The same, for the intervals that end a reading: nothing later can correct those.
COMMON_TO_STOP = 0.05


@dataclass(frozen=True)
class Design:
    """What is known of a random sample of partitions, apart from its values."""

    confidence: float
    common: float
    partitions_read: int
    #: The share of the partitions that was read, and of the rows where that is known.
    partition_share: float
    row_share: float
    #: Each unread partition's share of the table's rows, if that is known.
    unread_shares: np.ndarray | None
    unread_rows: int | None
    #: What the footers tell, and the partitions that are still unread.
    extents: Extents | None
    unread: Sequence[int]

    def unmet(self, units: np.ndarray | int) -> np.ndarray:
        """The share of the rows that may be unlike any in so many `units` with values.

        However well the partitions read agree, they say nothing of a kind that they all missed.
        """
        met = np.where(np.less(units, UNITS), units, self.partitions_read)
        missed = self.missable * self.partition_share / np.maximum(met, 1)
        largest = 0 if self.unread_shares is None else self.unread_shares.max()
        room = np.where(missed > self.common, -np.expm1(-missed), 0)
        return np.maximum(room, largest if largest > self.common else 0)

    def reach(self, name: str) -> tuple[float, float]:
        """The least and greatest mean that an unread partition can have."""
        if self.extents is None:
            return -np.inf, np.inf
        ends = self.extents.of(name)[self.unread][self.extents.rows[self.unread] > 0]
        if ends.size == 0 or np.isnan(ends).any():
            return -np.inf, np.inf
        return ends.min(), ends.max()

    def strays(self, name: str, least: np.ndarray, most: np.ndarray) -> np.ndarray:
        """The unread partitions that lie wholly below `least`, and those wholly above `most`.

        For each side and statistic: their share of the table's rows, and the sum of each one's
        share times its far end.
        """
        if self.extents is None or not self.extents.rows.any():
            return np.zeros((2, 2, len(least)))
        shares = self.extents.rows[self.unread] / self.extents.rows.sum()
        low, high = self.extents.of(name)[self.unread].T
        sides = (low, high[:, None] < least), (high, low[:, None] > most)
        return np.array([[shares, shares * np.nan_to_num(far)] @ beyond for far, beyond in sides])

    @property
    def unread_units(self) -> float | None:
        """How many equal units would vary as the unread partitions do, if their sizes are known."""
        if (shares := self.unread_shares) is None:
            return None
        return float(shares.sum() ** 2 / (shares @ shares) * min(UNITS / self.partitions_read, 1))

    @property
    def missable(self) -> float:
        """So many partitions can all have been missed, as often as the confidence allows."""
        return math.log((1 - self.confidence) / 2) / math.log1p(-self.partition_share)

    @property
    def deviations(self) -> float:
        """The margin of a normal estimate, in standard errors."""
        return NormalDist().inv_cdf((1 + self.confidence) / 2)


def least_units(confidence: float) -> int:
    """Fewer could, too often, all come from one half of the table."""
    return math.ceil(math.log2(2 / (1 - confidence)))


def independent_units(design: Design, sizes: np.ndarray) -> float:
    """How many independent rows the units are worth if all the rows within each are alike."""
    effective, share = sizes.sum() ** 2 / (sizes @ sizes), design.partition_share
    if design.unread_units is not None:
        effective = min(effective, design.unread_units * share / (1 - share))
    return float(effective * -math.log1p(-share) / share)


def margins(
    design: Design, sizes: np.ndarray, means: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far the truth may lie below and above the pooled mean; infinite if nothing is known.

    `sizes` and `means` have a row for each unit, which is one or more partitions that were read,
    and a column for each statistic; `spread` is the rows' standard deviation.

    The margin is Student's, from the jackknife, plus room for
    unread partitions that lie beyond all that were read. Without that room, sorted or skewed data
    falls outside a 95% interval one time in six.
    """
    from scipy.special import stdtrit

    tail, unread = (1 - design.confidence) / 2, 1 - design.row_share
    units, total = np.count_nonzero(sizes, axis=0), sizes.sum(axis=0)
    with np.errstate(all="ignore"):
        shares, means = sizes / total, np.where(sizes > 0, means, 0)
        offsets = means - (shares * means).sum(axis=0)
        pulls = offsets * shares / (1 - shares)
        effective = 1 / (shares * shares).sum(axis=0)
        odds = 1 / design.partition_share - 1
        others = effective * odds if design.unread_units is None else design.unread_units
        variance = (units - 1) / units * (pulls * pulls).sum(axis=0) * (1 + effective / others)
        student = stdtrit(np.maximum(effective - 1, 1), 1 - tail) * unread * np.sqrt(variance)

        hidden = np.minimum(max(design.missable, 1) / (units * odds), 1) * unread
        # A small unit has little pull, but shows how far a large one may lie, chance aside.
        chance = np.where(sizes > 0, _CHANCE * spread / np.sqrt(sizes), np.inf)
        down, up = (
            np.maximum(side * pulls * (units - 1), side * offsets - chance).max(axis=0)
            for side in (-1, 1)
        )
        # A longer tail on one side is taken to go on as it began.
        skew = np.nan_to_num(np.clip(up / down, 1 / units, units), nan=1)
        below = student + hidden * down * np.maximum(1 / skew, 1)
        above = student + hidden * up * np.maximum(skew, 1)
    known = (units >= least_units(design.confidence)) & np.isfinite(below + above)
    return np.where(known, below, np.inf), np.where(known, above, np.inf)


WITH_INTERVALS = (Moments, Quantiles, Profile)
_KEYS = ["by", "group", "column", "statistic"]
_FIELDS = ["estimate", "low", "high"]
_TRIED = 1 / (1 + np.exp(np.linspace(-7, 7, 57)))
_PROFILE_Q = np.array([q for q in POSITIONS.values() if 0 < q < 1])


def interval_table(
    totals: Sequence[Summary], units: Sequence[Sequence[Summary]], design: Design | None
) -> pd.DataFrame:
    """A row for each mean and quantile of the `totals`, which the `units` add up to.

    No `design` means that all was read.
    """
    tables = [
        table
        for i, total in enumerate(totals)
        if isinstance(total, WITH_INTERVALS)
        for table in _tables(total, [unit[i] for unit in units], design)
    ]
    table = pd.concat(tables or [pd.DataFrame(columns=[*_KEYS, *_FIELDS])])
    groupings = len(set(table["by"]) - {""})
    keys = _KEYS[max(2 - groupings, 0) :]
    table = table.drop_duplicates(keys)
    # pandas wants an index sorted by its codes. Those follow the order of the summaries.
    codes, levels = zip(*(pd.factorize(table[key].to_numpy()) for key in keys), strict=True)
    index = pd.MultiIndex(levels, codes, names=keys)
    values = {name: plain_numbers(table[name].tolist()) for name in _FIELDS}
    return pd.DataFrame(values, index).iloc[np.lexsort(codes[::-1])]


def _tables(
    total: ColumnSummary, units: Sequence[Any], design: Design | None
) -> Iterator[pd.DataFrame]:
    """Values are kept as objects, since one column's may be times and another's large integers."""
    if not total.groups.rows.any():
        return
    order = total.groups.order()
    groups = total.groups.index(total.schema).tolist() if total.groups.by.columns else [()]
    units = [unit for unit in units if unit.groups.rows.any()] if design else []
    slots = [unite(total.groups.keys, unit.groups.keys)[1] for unit in units]
    for name, label in zip(total.names, total.labels(), strict=True):
        field, rows = total.schema.field(name), []
        whole, parts = total.state(name), [unit.state(name) for unit in units]
        moments = [getattr(state, "moments", state) for state in (whole, *parts)]
        if not isinstance(total, Quantiles) and moments[0]:
            ends = _means(name, moments, slots, design)[order].tolist()
            rows += [(group, "mean", *end) for group, end in zip(groups, ends, strict=True)]
        spreads = [getattr(state, "distribution", state) for state in (whole, *parts)]
        if not isinstance(total, Moments) and spreads[0]:
            q = total.q if isinstance(total, Quantiles) else _PROFILE_Q
            for group, points, pieces in zip(groups, *_points(spreads, slots, order), strict=True):
                found = _quantiles(name, points, pieces, q, design)
                rows += [
                    (group, f"{100 * share:.10g}%", *_shown(ends, field))
                    for share, ends in zip(q, found, strict=True)
                ]
        if rows:
            columns = ["group", "statistic", *_FIELDS]
            by = ", ".join(total.groups.by.columns)
            yield pd.DataFrame(rows, columns=columns, dtype=object).assign(by=by, column=label)


def _means(
    name: str, states: Sequence[Any], slots: Sequence[np.ndarray], design: Design | None
) -> np.ndarray:
    """The estimate and its interval for each slot. The first state is the sum of the others."""
    whole, *parts = states
    mean = np.where(whole.sums[:, 0] > 0, whole.marks[:, 0] + whole.sums[:, 1], np.nan)
    if design is None:
        return np.column_stack([mean] * 3)
    sizes, means = np.zeros((2, len(parts), len(mean)))
    for i, (part, at) in enumerate(zip(parts, slots, strict=True)):
        sizes[i, at], means[i, at] = part.sums[:, 0], part.marks[:, 0] + part.sums[:, 1]
    with np.errstate(all="ignore"):
        count, units = whole.scaled[:, 0], whole.units
        spread = np.sqrt(whole.scaled[:, 2] / count)
        below, above = margins(design, sizes, (means - mean) / units, spread)
        below, above, spread = below * units, above * units, spread * units
        # Units that happen to agree are no more telling than rows drawn one by one.
        least = design.deviations * spread * np.sqrt((1 - design.row_share) / count)
        low, high = mean - np.maximum(below, least), mean + np.maximum(above, least)
        least, most = (np.where(sizes > 0, means, fill) for fill in (np.inf, -np.inf))
        under, over = design.strays(name, least.min(axis=0), most.max(axis=0))
        low, high = low + under[1] - under[0] * mean, high + over[1] - over[0] * mean
        unmet, (floor, ceiling) = design.unmet(np.count_nonzero(sizes, axis=0)), design.reach(name)
        low -= np.where(unmet > 0, unmet * np.maximum(low - floor, 0), 0)
        high += np.where(unmet > 0, unmet * np.maximum(ceiling - high, 0), 0)
    # Equal values say nothing of how large the first other one will be.
    known = (whole.marks[:, 1] < whole.marks[:, 2]) & np.isfinite(high - low)
    return np.column_stack([mean, np.where(known, low, -np.inf), np.where(known, high, np.inf)])


def _points(
    states: Sequence[Any], slots: Sequence[np.ndarray], order: np.ndarray
) -> tuple[list[Points], list[list[Points]]]:
    """For each group in order: its points, and those of each unit that has some."""
    whole, *parts = states
    pieces: dict[int, list[Points]] = {slot: [] for slot in order.tolist()}
    for part, at in zip(parts, slots, strict=True):
        for group, sketch in part.sketches.items():
            if (points := sketch.points()).count:
                pieces[at[group]].append(points)
    return [whole.points(slot) for slot in pieces], list(pieces.values())


def _quantiles(
    name: str, points: Points, pieces: Sequence[Points], q: np.ndarray, design: Design | None
) -> list[tuple[Any, Any, Any]]:
    """Each estimate and its interval, which is open where it reaches past the values read."""
    estimates = points.quantiles(q)
    if design is None:
        return [(estimate,) * 3 for estimate in estimates]
    if len(pieces) < least_units(design.confidence):
        return [(estimate, -np.inf, np.inf) for estimate in estimates]
    low, high = _rank_interval(name, points, pieces, q, design)
    slack = 2 * points.error / points.count
    first = np.floor((low - slack) * points.count).astype(np.int64) - 1
    last = np.ceil((high + slack) * points.count).astype(np.int64)
    lows, highs = points.at_ranks(np.stack([first, last])).tolist()
    return [
        (estimate, low if start >= 0 else -np.inf, high if end < points.count else np.inf)
        for estimate, low, high, start, end in zip(estimates, lows, highs, first, last, strict=True)
    ]


def _rank_interval(
    name: str, points: Points, pieces: Sequence[Points], q: np.ndarray, design: Design
) -> tuple[np.ndarray, np.ndarray]:
    """Between which shares of the rows read each of the whole table's quantiles lies.

    This is Woodruff's interval, with the widest margin of any value that could be the quantile.
    """
    ranks = np.concatenate([q, _TRIED])
    values = points.at_ranks(np.rint(ranks * (points.count - 1)).astype(np.int64))
    sizes = np.array([piece.count for piece in pieces], float)
    counts = np.array([_counts_below(piece, values) for piece in pieces])
    ranks, shares = np.tile(ranks, 2)[:, None], counts.sum(axis=0) / points.count
    table = np.broadcast_to(sizes[:, None], counts.shape)
    below, above = margins(design, table, counts / table, np.sqrt(shares * (1 - shares)))
    below, above = below[:, None], above[:, None]
    # If more rows lie below a value than it seems, the quantile is lower.
    low = q - np.where((ranks <= q) & (ranks + above >= q), above, 0).max(axis=0)
    high = q + np.where((ranks >= q) & (ranks - below <= q), below, 0).max(axis=0)
    middles = np.array([piece.at_ranks(np.array([piece.count // 2])) for piece in pieces], float)
    under, over = design.strays(name, middles.min(axis=0), middles.max(axis=0))[:, 0]
    unmet = design.unmet(len(pieces))
    low, high = 1 - (1 - low) / (1 - under) / (1 - unmet), high / (1 - over) / (1 - unmet)

    # At best the rows are independent, and at worst each unit is worth one row.
    widest = _binomial(q, independent_units(design, sizes), design)
    if len(points.values) == 1:
        return widest
    narrowest = _binomial(q, points.count / (1 - design.row_share), design)
    low = np.minimum(np.maximum(low, widest[0]), narrowest[0])
    high = np.maximum(np.minimum(high, widest[1]), narrowest[1])
    if design.unread_rows is not None:  # all the unread rows could lie on one side, but no more
        growth = 1 + design.unread_rows / points.count
        low, high = np.maximum(low, 1 - (1 - q) * growth), np.minimum(high, q * growth)
    return low, high


def _binomial(q: np.ndarray, draws: float, design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Between which shares of so many independent draws each quantile lies. 0 and 1 are open."""
    from scipy.special import bdtrik

    tail = (1 - design.confidence) / 2

    def lowest(share: np.ndarray) -> np.ndarray:
        count = np.nan_to_num(bdtrik(tail, draws, share))
        return np.where((1 - share) ** draws > tail, 0, np.minimum(count / draws, share))

    return lowest(q), 1 - lowest(1 - q)


def _counts_below(points: Points, values: np.ndarray) -> np.ndarray:
    """The rows below each value, then the rows at or below each."""
    places = [points.values.searchsorted(values, side) for side in ("left", "right")]
    return np.concatenate([[0], np.cumsum(points.weights)])[np.concatenate(places)]


def _shown(ends: Sequence[Any], field: Any) -> list[Any]:
    """Times have no infinity, so an open end of theirs is null."""
    if kind_of(field) is Kind.TIME:
        ticks = [None if end in (-np.inf, np.inf) else end for end in ends]
        return pd.Series(as_column(ticks, field)).tolist()
    return as_column(list(ends), field).tolist()
