"""Confidence intervals for means and quantiles, from a random sample of partitions.

Read `interval_table` first. This is cluster sampling: the rows of one partition may be alike, so
the sample consists of partitions, never of rows. The partitions that were read are merged into at
most `N_UNITS` *units*, and the variation between units gives the intervals. The intervals are then
widened for unread partitions that may differ from all that were read.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.arrays import lossless_number_array
from dask_reduce.core.dtypes import Kind, kind_of
from dask_reduce.core.grouping import union_keys
from dask_reduce.io.parts import Extents
from dask_reduce.summaries.moments import Moments
from dask_reduce.summaries.profile import POSITIONS, Profile
from dask_reduce.summaries.quantile_sketch import Quantiles, as_column
from dask_reduce.summaries.summary import ColumnSummary, Summary
from dask_reduce.summaries.weighted_points import WeightedPoints

#: A unit's mean within this many standard errors of the overall mean is put down to chance.
_CHANCE_ERRORS = 2
#: The partitions are assigned to this many units in turn.
N_UNITS = 32
#: The intervals allow for a kind of partition that the sample has missed, until any kind with at
#: least this share of the partitions would have been sampled.
RARE_SHARE = 0.1
#: The stricter share for intervals that stop the reading, since no later partition corrects them.
RARE_SHARE_TO_STOP = 0.05
#: The summaries for which there are intervals.
WITH_INTERVALS = (Moments, Quantiles, Profile)
_KEYS = ["by", "group", "column", "statistic"]
_FIELDS = ["estimate", "low", "high"]
#: The quantiles, denser in the tails, at which the margin of the distribution function is computed.
_TRIAL_LEVELS = 1 / (1 + np.exp(np.linspace(-7, 7, 57)))
_PROFILE_Q = np.array([q for q in POSITIONS.values() if 0 < q < 1])


@dataclass(frozen=True)
class SampleDesign:
    """The sampling design: what is known of a sample of partitions, apart from its values."""

    confidence: float
    rare_share: float
    partitions_read: int
    #: The share of the partitions that was read, and of the rows where that is known.
    partition_share: float
    row_share: float
    #: Each unread partition's share of the table's rows, if that is known.
    unread_shares: np.ndarray | None
    unread_rows: int | None
    #: Each partition's minimum and maximum from the Parquet footers, and the unread partitions.
    extents: Extents | None
    unread: Sequence[int]

    def unsampled_share(self, units: np.ndarray | int) -> np.ndarray:
        """The share of rows that may be unlike the sample, given how many `units` have values.

        If a few partitions differ from the rest, a small sample may miss them all, however well the
        partitions in it agree.
        """
        sampled = np.where(np.less(units, N_UNITS), units, self.partitions_read)
        missed = self.max_missed * self.partition_share / np.maximum(sampled, 1)
        largest = 0 if self.unread_shares is None else self.unread_shares.max()
        share = np.where(missed > self.rare_share, -np.expm1(-missed), 0)
        return np.maximum(share, largest if largest > self.rare_share else 0)

    def mean_bounds(self, name: str) -> tuple[float, float]:
        """Bounds on an unread partition's mean, from the footers; infinite if unknown."""
        if self.extents is None:
            return -np.inf, np.inf
        ends = self.extents.of(name)[self.unread][self.extents.rows[self.unread] > 0]
        if ends.size == 0 or np.isnan(ends).any():
            return -np.inf, np.inf
        return ends.min(), ends.max()

    def outlying_partitions(self, name: str, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Totals of the unread partitions whose footers put them below `low` or above `high`.

        The result is indexed by [side, total, statistic]. The first total is those partitions'
        share of the table's rows. The second is the sum of each one's share times its most extreme
        value.
        """
        if self.extents is None or not self.extents.rows.any():
            return np.zeros((2, 2, len(low)))
        shares = self.extents.rows[self.unread] / self.extents.rows.sum()
        minima, maxima = self.extents.of(name)[self.unread].T
        sides = (minima, maxima[:, None] < low), (maxima, minima[:, None] > high)
        return np.array([[shares, shares * np.nan_to_num(far)] @ beyond for far, beyond in sides])

    @property
    def unread_units(self) -> float | None:
        """The effective number of units in the unread partitions, if their sizes are known."""
        if (shares := self.unread_shares) is None:
            return None
        return float(shares.sum() ** 2 / (shares @ shares) * min(N_UNITS / self.partitions_read, 1))

    @property
    def max_missed(self) -> float:
        """The largest number of partitions that the sample may all miss, at this confidence."""
        return math.log((1 - self.confidence) / 2) / math.log1p(-self.partition_share)

    @property
    def z_score(self) -> float:
        """The margin of a normal estimate, in standard errors."""
        return NormalDist().inv_cdf((1 + self.confidence) / 2)


def interval_table(
    totals: Sequence[Summary], units: Sequence[Sequence[Summary]], design: SampleDesign | None
) -> pd.DataFrame:
    """The estimate and interval of each mean and quantile in `totals`, a row for each.

    `units[u][i]` is unit u's part of `totals[i]`. A `design` of None means that all rows were read.
    """
    tables = [
        table
        for i, total in enumerate(totals)
        if isinstance(total, WITH_INTERVALS)
        for table in _column_tables(total, [unit[i] for unit in units], design)
    ]
    table = pd.concat(tables or [pd.DataFrame(columns=[*_KEYS, *_FIELDS])])
    groupings = len(set(table["by"]) - {""})
    keys = _KEYS[max(2 - groupings, 0) :]
    table = table.drop_duplicates(keys)
    # pandas wants an index sorted by its codes. Those follow the order of the summaries.
    codes, levels = zip(*(pd.factorize(table[key].to_numpy()) for key in keys), strict=True)
    index = pd.MultiIndex(levels, codes, names=keys)
    values = {name: lossless_number_array(table[name].tolist()) for name in _FIELDS}
    return pd.DataFrame(values, index).iloc[np.lexsort(codes[::-1])]


def min_units(confidence: float) -> int:
    """The fewest units that give an interval. Fewer may too often all lie in one half."""
    return math.ceil(math.log2(2 / (1 - confidence)))


def _worst_case_sample_size(design: SampleDesign, sizes: np.ndarray) -> float:
    """The effective sample size if all the rows within each unit were identical."""
    effective, share = sizes.sum() ** 2 / (sizes @ sizes), design.partition_share
    if design.unread_units is not None:
        effective = min(effective, design.unread_units * share / (1 - share))
    return float(effective * -math.log1p(-share) / share)


def _margins(
    design: SampleDesign, sizes: np.ndarray, means: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far the true mean may lie below and above the sample's; infinite if unknown.

    `sizes` and `means` have a row for each unit and a column for each statistic. `spread` is the
    rows' standard deviation.

    The margin is Student's t times the jackknife standard error, plus an allowance for unread
    partitions more extreme than all that were read. Without the allowance, a 95% interval for
    sorted or skewed data misses one time in six.
    """
    from scipy.special import stdtrit

    tail, unread = (1 - design.confidence) / 2, 1 - design.row_share
    units, total = np.count_nonzero(sizes, axis=0), sizes.sum(axis=0)
    with np.errstate(all="ignore"):
        shares, means = sizes / total, np.where(sizes > 0, means, 0)
        offsets = means - (shares * means).sum(axis=0)
        influence = offsets * shares / (1 - shares)
        effective = 1 / (shares * shares).sum(axis=0)
        odds = 1 / design.partition_share - 1
        others = effective * odds if design.unread_units is None else design.unread_units
        jackknife = (units - 1) / units * (influence * influence).sum(axis=0)
        variance = jackknife * (1 + effective / others)
        student = stdtrit(np.maximum(effective - 1, 1), 1 - tail) * unread * np.sqrt(variance)

        allowance = np.minimum(max(design.max_missed, 1) / (units * odds), 1) * unread
        # A small unit has little influence, but its offset beyond chance shows how far a large unit
        # may lie.
        chance = np.where(sizes > 0, _CHANCE_ERRORS * spread / np.sqrt(sizes), np.inf)
        down, up = (
            np.maximum(side * influence * (units - 1), side * offsets - chance).max(axis=0)
            for side in (-1, 1)
        )
        # If one tail is longer, the unread partitions are assumed to extend it in proportion.
        skew = np.nan_to_num(np.clip(up / down, 1 / units, units), nan=1)
        below = student + allowance * down * np.maximum(1 / skew, 1)
        above = student + allowance * up * np.maximum(skew, 1)
    known = (units >= min_units(design.confidence)) & np.isfinite(below + above)
    return np.where(known, below, np.inf), np.where(known, above, np.inf)


def _column_tables(
    total: ColumnSummary, units: Sequence[Any], design: SampleDesign | None
) -> Iterator[pd.DataFrame]:
    """Yield one summary's intervals, as a frame for each column.

    The frames have dtype object, since one column may have times and another large integers.
    """
    if not total.groups.rows.any():
        return
    order = total.groups.order()
    groups = total.groups.index(total.schema).tolist() if total.groups.by.columns else [()]
    units = [unit for unit in units if unit.groups.rows.any()] if design else []
    slots = [union_keys(total.groups.keys, unit.groups.keys)[1] for unit in units]
    for name, label in zip(total.names, total.labels(), strict=True):
        field, rows = total.schema.field(name), []
        whole, parts = total.state(name), [unit.state(name) for unit in units]
        moments = [getattr(state, "moments", state) for state in (whole, *parts)]
        if not isinstance(total, Quantiles) and moments[0]:
            ends = _mean_intervals(name, moments, slots, design)[order].tolist()
            rows += [(group, "mean", *end) for group, end in zip(groups, ends, strict=True)]
        distributions = [getattr(state, "distribution", state) for state in (whole, *parts)]
        if not isinstance(total, Moments) and distributions[0]:
            q = total.q if isinstance(total, Quantiles) else _PROFILE_Q
            for group, points, pieces in zip(
                groups, *_group_points(distributions, slots, order), strict=True
            ):
                intervals = _quantile_intervals(name, points, pieces, q, design)
                rows += [
                    (group, f"{100 * share:.10g}%", *_in_column_type(ends, field))
                    for share, ends in zip(q, intervals, strict=True)
                ]
        if rows:
            columns = ["group", "statistic", *_FIELDS]
            by = ", ".join(total.groups.by.columns)
            yield pd.DataFrame(rows, columns=columns, dtype=object).assign(by=by, column=label)


def _mean_intervals(
    name: str, states: Sequence[Any], slots: Sequence[np.ndarray], design: SampleDesign | None
) -> np.ndarray:
    """Each slot's (mean, low, high). `states` has the total's moments, then each unit's."""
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
        below, above = _margins(design, sizes, (means - mean) / units, spread)
        below, above, spread = below * units, above * units, spread * units
        # Units may agree by chance, so the margin is at least that of independent rows.
        min_margin = design.z_score * spread * np.sqrt((1 - design.row_share) / count)
        low, high = mean - np.maximum(below, min_margin), mean + np.maximum(above, min_margin)
        lowest = np.where(sizes > 0, means, np.inf).min(axis=0)
        highest = np.where(sizes > 0, means, -np.inf).max(axis=0)
        under, over = design.outlying_partitions(name, lowest, highest)
        low, high = low + under[1] - under[0] * mean, high + over[1] - over[0] * mean
        unsampled = design.unsampled_share(np.count_nonzero(sizes, axis=0))
        floor, ceiling = design.mean_bounds(name)
        low -= np.where(unsampled > 0, unsampled * np.maximum(low - floor, 0), 0)
        high += np.where(unsampled > 0, unsampled * np.maximum(ceiling - high, 0), 0)
    # If all values so far are equal, nothing bounds the first different one.
    known = (whole.marks[:, 1] < whole.marks[:, 2]) & np.isfinite(high - low)
    return np.column_stack([mean, np.where(known, low, -np.inf), np.where(known, high, np.inf)])


def _group_points(
    states: Sequence[Any], slots: Sequence[np.ndarray], order: np.ndarray
) -> tuple[list[WeightedPoints], list[list[WeightedPoints]]]:
    """For each group in `order`: the total's points, and the points of each non-empty unit."""
    whole, *parts = states
    pieces: dict[int, list[WeightedPoints]] = {slot: [] for slot in order.tolist()}
    for part, at in zip(parts, slots, strict=True):
        for group, sketch in part.sketches.items():
            if (points := sketch.points()).count:
                pieces[at[group]].append(points)
    return [whole.points(slot) for slot in pieces], list(pieces.values())


def _quantile_intervals(
    name: str,
    points: WeightedPoints,
    pieces: Sequence[WeightedPoints],
    q: np.ndarray,
    design: SampleDesign | None,
) -> list[tuple[Any, Any, Any]]:
    """Each quantile's (estimate, low, high). An end beyond the values read is infinite."""
    estimates = points.quantiles(q)
    if design is None:
        return [(estimate,) * 3 for estimate in estimates]
    if len(pieces) < min_units(design.confidence):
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
    name: str,
    points: WeightedPoints,
    pieces: Sequence[WeightedPoints],
    q: np.ndarray,
    design: SampleDesign,
) -> tuple[np.ndarray, np.ndarray]:
    """The two quantile levels of the sample between which each true quantile lies.

    This is Woodruff's interval, with the widest margin of any value that could be the quantile.
    """
    ranks = np.concatenate([q, _TRIAL_LEVELS])
    values = points.at_ranks(np.rint(ranks * (points.count - 1)).astype(np.int64))
    sizes = np.array([piece.count for piece in pieces], float)
    counts = np.array([_counts_below(piece, values) for piece in pieces])
    ranks, shares = np.tile(ranks, 2)[:, None], counts.sum(axis=0) / points.count
    table = np.broadcast_to(sizes[:, None], counts.shape)
    below, above = _margins(design, table, counts / table, np.sqrt(shares * (1 - shares)))
    below, above = below[:, None], above[:, None]
    # If more rows lie below a value than the sample suggests, the quantile is lower.
    low = q - np.where((ranks <= q) & (ranks + above >= q), above, 0).max(axis=0)
    high = q + np.where((ranks >= q) & (ranks - below <= q), below, 0).max(axis=0)
    middles = np.array([piece.at_ranks(np.array([piece.count // 2])) for piece in pieces], float)
    under, over = design.outlying_partitions(name, middles.min(axis=0), middles.max(axis=0))[:, 0]
    unsampled = design.unsampled_share(len(pieces))
    low = 1 - (1 - low) / (1 - under) / (1 - unsampled)
    high = high / (1 - over) / (1 - unsampled)

    # At best the rows are independent, and at worst each unit is worth one row.
    widest = _binomial_interval(q, _worst_case_sample_size(design, sizes), design)
    if len(points.values) == 1:
        return widest
    narrowest = _binomial_interval(q, points.count / (1 - design.row_share), design)
    low = np.minimum(np.maximum(low, widest[0]), narrowest[0])
    high = np.maximum(np.minimum(high, widest[1]), narrowest[1])
    if design.unread_rows is not None:  # at worst, all unread rows lie on one side
        growth = 1 + design.unread_rows / points.count
        low, high = np.maximum(low, 1 - (1 - q) * growth), np.minimum(high, q * growth)
    return low, high


def _binomial_interval(
    q: np.ndarray, draws: float, design: SampleDesign
) -> tuple[np.ndarray, np.ndarray]:
    """The binomial interval of quantile levels for `draws` independent rows. 0 or 1 is open."""
    from scipy.special import bdtrik

    tail = (1 - design.confidence) / 2

    def lowest(share: np.ndarray) -> np.ndarray:
        count = np.nan_to_num(bdtrik(tail, draws, share))
        return np.where((1 - share) ** draws > tail, 0, np.minimum(count / draws, share))

    return lowest(q), 1 - lowest(1 - q)


def _counts_below(points: WeightedPoints, values: np.ndarray) -> np.ndarray:
    """The rows below each value, then the rows at or below each."""
    places = [points.values.searchsorted(values, side) for side in ("left", "right")]
    return np.concatenate([[0], np.cumsum(points.weights)])[np.concatenate(places)]


def _in_column_type(ends: Sequence[Any], field: pa.Field) -> list[Any]:
    """An estimate and its ends in the column's type. An infinite end of a time becomes null."""
    if kind_of(field) is Kind.TIME:
        ticks = [None if end in (-np.inf, np.inf) else end for end in ends]
        return pd.Series(as_column(ticks, field)).tolist()
    return as_column(list(ends), field).tolist()
