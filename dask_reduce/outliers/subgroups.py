"""Subgroup discovery: finding the groups in which outliers are far commoner than elsewhere.

Groups of rows whose unusual target is explained by a category, a code or a time.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import bdtrc

from dask_reduce.base.target import has_fractions, json_labels
from dask_reduce.core.arrays import on_axis
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import Kind, kind_of, tick
from dask_reduce.core.grouping import Tally
from dask_reduce.core.params import one_of
from dask_reduce.outliers.reference import NORMAL_MEDIAN, Residuals

#: The parts of a column that a condition can test: its value, whether it has none, a range of
#: times, or the calendar.
VALUE, MISSING, PERIOD = "value", "missing", "period"
CALENDAR: dict[str, Callable[[pa.Array], pa.Array]] = {
    "date": lambda times: times.cast(pa.date32()),
    "weekday": pc.day_of_week,
    "hour": pc.hour,
    "day": pc.day,
    "month": pc.month,
}


_FALSE_DISCOVERY_RATE = 0.01
_LEAST_ODDS_RATIO = 3
_MOST_CONDITIONS = 3
#: These bound the time: how often the whole sample is searched, and how many groups are.
_MOST_ROUNDS, _MOST_REFINED = 20, 200


class GroupCondition(NamedTuple):
    column: str
    part: str
    #: A label. For a period, its exclusive ends in seconds, with None for an open end.
    value: Any


class Group(NamedTuple):
    """The rows that meet all `conditions`, and the median and robust spread of their residuals.

    Where classes are compared, `spread` is None, and no row of the group is an outlier.
    """

    conditions: tuple[GroupCondition, ...]
    centre: float
    spread: float | None

    def scores(self, residuals: Residuals) -> np.ndarray:
        if self.spread is None:
            return np.zeros(len(residuals.values))
        return residuals.scores(self.centre, self.spread)


class Parts:
    """Evaluates conditions on a batch. Each part of a column is computed once."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.codes = functools.cache(self._codes)
        self.seconds = functools.cache(self._seconds)

    def _codes(self, column: str, part: str) -> tuple[dict[Any, int], np.ndarray]:
        """The code of each label, and of each row."""
        values = self.batch[column]
        if part == MISSING:
            values = pc.is_null(values, nan_is_null=True)
        elif part != VALUE:
            values = CALENDAR[part](_as_timestamps(values))
        tally = Tally.of([values])
        return {label: code for code, label in enumerate(json_labels(tally.keys[0]))}, tally.codes

    def _seconds(self, column: str) -> np.ndarray:
        times = self.batch[column]
        if pa.types.is_null(times.type):
            return np.full(len(times), np.nan)
        ticks, valid = on_axis(times)
        return np.where(valid if len(valid) else True, ticks * (tick(times.type) / 1e9), np.nan)

    def matching(self, conditions: Sequence[GroupCondition], rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that meet every condition."""
        for column, part, value in conditions:
            if part == PERIOD:
                seconds, (start, stop) = self.seconds(column)[rows], value
                after = seconds > (-math.inf if start is None else start)
                rows = rows[after & (seconds < (math.inf if stop is None else stop))]
            else:
                known, codes = self.codes(column, part)
                rows = rows[codes[rows] == known[value]] if value in known else rows[:0]
        return rows


def _as_timestamps(times: pa.Array) -> pa.Array:
    return times if pa.types.is_timestamp(times.type) else times.cast(pa.timestamp("ms"))


@dataclass(frozen=True)
class Subgroups:
    groups: Sequence[Group] = ()
    #: The values that the fit saw of each category column that explains a group.
    known: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @property
    def conditions(self) -> list[GroupCondition]:
        return [condition for group in self.groups for condition in group.conditions]

    def scores(self, batch: Batch, residuals: Residuals) -> np.ndarray:
        """Each row's least score, overall or in any of its groups. NaN for an unknown value."""
        parts, scores, every = Parts(batch), residuals.scores(), np.arange(batch.num_rows)
        for group in self.groups:
            rows = parts.matching(group.conditions, every)
            scores[rows] = np.minimum(scores[rows], group.scores(residuals.take(rows)))
        for column, values in self.known.items():
            labels, codes = parts.codes(column, VALUE)
            unknown = [labels[label] for label in labels.keys() - set(values)]
            scores[np.isin(codes, unknown)] = np.nan
        return scores

    def to_plan(self) -> dict[str, Any]:
        return {"groups": [group._asdict() for group in self.groups], "known": self.known}

    @classmethod
    def from_plan(cls, plan: Mapping[str, Any]) -> Self:
        groups = [
            Group(
                tuple(
                    GroupCondition(
                        column, one_of("part", part, (VALUE, MISSING, PERIOD, *CALENDAR)), value
                    )
                    for column, part, value in saved["conditions"]
                ),
                float(saved["centre"]),
                None if saved["spread"] is None else float(saved["spread"]),
            )
            for saved in plan["groups"]
        ]
        return cls(groups, dict(plan["known"]))


def find_groups(
    batch: Batch,
    names: Sequence[str],
    residuals: Residuals,
    threshold: float,
    classes: bool,
    outlier_weight: float = 1.0,
) -> Subgroups:
    """The groups that the columns `names` define, in a sample whose rows all have a score.

    Outliers may be oversampled. Each then stands for `outlier_weight` of the other sampled rows.
    """
    search = _Search(batch, names, residuals, threshold, classes, outlier_weight)
    for _ in range(_MOST_ROUNDS):
        found = len(search.groups)
        search.explain((), np.arange(batch.num_rows))
        if len(search.groups) == found:
            break
    known = {}
    for name in dict.fromkeys(c.column for c in Subgroups(search.groups).conditions):
        if kind_of(batch.schema.field(name)) is Kind.CATEGORY:
            labels, codes = search.parts.codes(name, VALUE)
            # In a column like an identifier, most later rows would have an unknown value.
            if np.count_nonzero(np.bincount(codes) == 1) < batch.num_rows / 2:
                known[name] = list(labels)
    return Subgroups(search.groups, known)


def _parts_of(batch: Batch, name: str) -> list[str]:
    field = batch.schema.field(name)
    if kind_of(field) is Kind.NUMBER and has_fractions(batch[name]):
        return [MISSING]
    if kind_of(field) is not Kind.TIME:
        return [VALUE]
    dated = pa.types.is_timestamp(field.type) or pa.types.is_date(field.type)
    return [PERIOD, *CALENDAR] if dated else [PERIOD]


class _Search:
    def __init__(
        self,
        batch: Batch,
        names: Sequence[str],
        residuals: Residuals,
        threshold: float,
        classes: bool,
        outlier_weight: float,
    ) -> None:
        self.parts, self.residuals = Parts(batch), residuals
        self.threshold, self.classes = threshold, classes
        self.keys = [(name, part) for name in names for part in _parts_of(batch, name)]
        #: The outliers that no group has explained yet.
        self.outliers = residuals.scores() >= threshold
        self.weights = np.where(self.outliers, outlier_weight, 1.0)
        self.groups: list[Group] = []
        self.refined = 0

    def explain(self, conditions: tuple[GroupCondition, ...], rows: np.ndarray) -> None:
        """Add the groups among `rows`, which are those that meet `conditions`."""
        candidates, level = self._candidates(rows)
        for condition in candidates:
            members, narrower = self.parts.matching([condition], rows), (*conditions, condition)
            # An earlier group may have explained the same rows.
            if self._enrichment(members, rows)[0] > level:
                continue
            if len(narrower) < _MOST_CONDITIONS and self.refined < _MOST_REFINED:
                self.refined += 1
                self.explain(narrower, members)
            p_value, strong = self._enrichment(members, rows)
            if p_value <= level and strong:
                self._add(narrower, members)

    def _enrichment(self, members: np.ndarray, rows: np.ndarray) -> tuple[float, bool]:
        """The binomial p-value of the members' outliers, and whether their odds ratio is high."""
        inside, total = (np.count_nonzero(self.outliers[each]) for each in (members, rows))
        outside, others = total - inside, len(rows) - len(members)
        inliers = len(members) - inside
        strong = inside * (others - outside) >= _LEAST_ODDS_RATIO * outside * inliers
        return float(bdtrc(inside - 1, len(members), total / len(rows))), bool(strong)

    def _candidates(self, rows: np.ndarray) -> tuple[list[GroupCondition], float]:
        """The significant conditions by Benjamini and Hochberg, best first, and their level."""
        outliers = self.outliers[rows]
        if not 1 < np.count_nonzero(outliers) < len(rows):
            return [], 0.0
        tests = 0
        found: list[tuple[float, int, GroupCondition]] = []
        for column, part in self.keys:
            if part == PERIOD:
                tests += 1
                found += self._period(column, rows)
                continue
            labels, codes = self.parts.codes(column, part)
            sizes = np.bincount(codes[rows], minlength=len(labels))
            hits = np.bincount(codes[rows[outliers]], minlength=len(labels))
            tests += int(np.count_nonzero(sizes > 1))
            some = np.flatnonzero(hits > 1)
            p_values, values = bdtrc(hits[some] - 1, sizes[some], outliers.mean()), list(labels)
            found += [
                (p_value, -hits[code], GroupCondition(column, part, values[code]))
                for code, p_value in zip(some, p_values, strict=True)
                if p_value <= _FALSE_DISCOVERY_RATE
            ]
        # Codes follow the order of appearance, which does not depend on the partitioning.
        found.sort(key=lambda each: each[:2])
        step = _FALSE_DISCOVERY_RATE / max(tests, 1)
        count = max((i for i, each in enumerate(found, 1) if each[0] <= i * step), default=0)
        return [each[2] for each in found[:count]], count * step

    def _period(self, column: str, rows: np.ndarray) -> Iterator[tuple[float, int, GroupCondition]]:
        """The range of times with the greatest excess of outliers: a maximum subarray."""
        seconds = self.parts.seconds(column)
        share, rows = self.outliers[rows].mean(), rows[~np.isnan(seconds[rows])]
        times, places = np.unique(seconds[rows], return_inverse=True)
        sizes = np.bincount(places)
        hits = np.bincount(places[self.outliers[rows]], minlength=len(times))
        running = np.r_[0, np.cumsum(hits - sizes * np.sqrt(share))]
        stop = int((running - np.minimum.accumulate(running)).argmax())
        if stop:
            start = int(running[:stop].argmin())
            inside, ends = int(hits[start:stop].sum()), [None, *times.tolist(), None]
            # Any two outliers could have been its ends.
            p_value = bdtrc(inside - 1, sizes[start:stop].sum(), share) * hits.sum() ** 2
            yield p_value, -inside, GroupCondition(column, PERIOD, [ends[start], ends[stop + 1]])

    def _add(self, conditions: tuple[GroupCondition, ...], members: np.ndarray) -> None:
        residuals, weights = self.residuals.take(members), self.weights[members]
        group = Group(conditions, 0.0, None)
        if not self.classes:
            centre = _median(residuals.values, weights)
            spread = _median(np.abs(residuals.values - centre), weights) / NORMAL_MEDIAN
            group = Group(conditions, centre, spread)
        explained = members[self.outliers[members] & (group.scores(residuals) < self.threshold)]
        if len(explained):
            self.groups.append(group)
            self.outliers[explained] = False


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
