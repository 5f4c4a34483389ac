"""Subgroup discovery: groups of rows in which outliers are far commoner than elsewhere.

A category, a code or a time explains the unusual targets of such a group, so its rows are scored
against each other. `find_groups` searches for the groups, and `Subgroups` applies them.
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
from dask_reduce.core.arrays import values_and_mask
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import Kind, kind_of, tick_nanoseconds
from dask_reduce.core.grouping import Tally
from dask_reduce.core.params import check_choice
from dask_reduce.outliers.reference import NORMAL_MAD, Residuals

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
_MIN_ODDS_RATIO = 3
_MAX_CONDITIONS = 3
#: The maximum numbers of searches of the whole sample, and of searches within a group.
_MAX_ROUNDS, _MAX_REFINED = 20, 200


class GroupCondition(NamedTuple):
    """A test that one `part` of a column, such as its value or its weekday, matches `value`."""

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
        """Scores relative to the group's own centre and spread."""
        if self.spread is None:
            return np.zeros(len(residuals.values))
        return residuals.scores(self.centre, self.spread)


class ConditionMatcher:
    """Evaluates conditions on a batch. Each part of a column is computed once."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.codes = functools.cache(self._codes)
        self.seconds = functools.cache(self._seconds)

    def _codes(self, column: str, part: str) -> tuple[dict[Any, int], np.ndarray]:
        """A code for each distinct label of a column's part, and the code of each row."""
        values = self.batch[column]
        if part == MISSING:
            values = pc.is_null(values, nan_is_null=True)
        elif part != VALUE:
            values = CALENDAR[part](_as_timestamps(values))
        tally = Tally.of([values])
        return {label: code for code, label in enumerate(json_labels(tally.keys[0]))}, tally.codes

    def _seconds(self, column: str) -> np.ndarray:
        """A time column in seconds, with NaN for nulls."""
        times = self.batch[column]
        if pa.types.is_null(times.type):
            return np.full(len(times), np.nan)
        ticks, valid = values_and_mask(times)
        return np.where(
            valid if len(valid) else True, ticks * (tick_nanoseconds(times.type) / 1e9), np.nan
        )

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
    #: For each category column in a condition, the values that occurred in the fit.
    known: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @property
    def conditions(self) -> list[GroupCondition]:
        return [condition for group in self.groups for condition in group.conditions]

    def scores(self, batch: Batch, residuals: Residuals) -> np.ndarray:
        """Each row's lowest score, overall or in any of its groups. NaN for an unseen category."""
        parts, scores, every = (
            ConditionMatcher(batch),
            residuals.scores(),
            np.arange(batch.num_rows),
        )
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
                        column,
                        check_choice("part", part, (VALUE, MISSING, PERIOD, *CALENDAR)),
                        value,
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
    """Find the groups that the columns `names` define, in a sample whose rows all have a score.

    If outliers were oversampled, `outlier_weight` is their sampling weight relative to other rows.
    """
    search = _Search(batch, names, residuals, threshold, classes, outlier_weight)
    for _ in range(_MAX_ROUNDS):
        n_before = len(search.groups)
        search.explain((), np.arange(batch.num_rows))
        if len(search.groups) == n_before:
            break
    known = {}
    for name in dict.fromkeys(c.column for c in Subgroups(search.groups).conditions):
        if kind_of(batch.schema.field(name)) is Kind.CATEGORY:
            labels, codes = search.parts.codes(name, VALUE)
            # In a column like an identifier, most later rows would have an unknown value.
            if np.count_nonzero(np.bincount(codes) == 1) < batch.num_rows / 2:
                known[name] = list(labels)
    return Subgroups(search.groups, known)


def _testable_parts(batch: Batch, name: str) -> list[str]:
    """The parts of a column that a condition may test."""
    field = batch.schema.field(name)
    if kind_of(field) is Kind.NUMBER and has_fractions(batch[name]):
        return [MISSING]
    if kind_of(field) is not Kind.TIME:
        return [VALUE]
    dated = pa.types.is_timestamp(field.type) or pa.types.is_date(field.type)
    return [PERIOD, *CALENDAR] if dated else [PERIOD]


class _Search:
    """A depth-first search for conjunctions of conditions that are enriched in outliers."""

    def __init__(
        self,
        batch: Batch,
        names: Sequence[str],
        residuals: Residuals,
        threshold: float,
        classes: bool,
        outlier_weight: float,
    ) -> None:
        self.parts, self.residuals = ConditionMatcher(batch), residuals
        self.threshold, self.classes = threshold, classes
        self.keys = [(name, part) for name in names for part in _testable_parts(batch, name)]
        #: The outliers that no group has explained yet.
        self.outliers = residuals.scores() >= threshold
        self.weights = np.where(self.outliers, outlier_weight, 1.0)
        self.groups: list[Group] = []
        self.refined = 0

    def explain(self, conditions: tuple[GroupCondition, ...], rows: np.ndarray) -> None:
        """Add the groups within `rows`, which are the rows that meet `conditions`."""
        candidates, level = self._candidates(rows)
        for condition in candidates:
            members, narrower = self.parts.matching([condition], rows), (*conditions, condition)
            # An earlier group may have explained the same rows.
            if self._enrichment(members, rows)[0] > level:
                continue
            if len(narrower) < _MAX_CONDITIONS and self.refined < _MAX_REFINED:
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
        strong = inside * (others - outside) >= _MIN_ODDS_RATIO * outside * inliers
        return float(bdtrc(inside - 1, len(members), total / len(rows))), bool(strong)

    def _candidates(self, rows: np.ndarray) -> tuple[list[GroupCondition], float]:
        """The conditions that pass the Benjamini-Hochberg procedure, best first, and its cutoff."""
        outliers = self.outliers[rows]
        if not 1 < np.count_nonzero(outliers) < len(rows):
            return [], 0.0
        tests = 0
        tested: list[tuple[float, int, GroupCondition]] = []
        for column, part in self.keys:
            if part == PERIOD:
                tests += 1
                tested += self._period(column, rows)
                continue
            labels, codes = self.parts.codes(column, part)
            sizes = np.bincount(codes[rows], minlength=len(labels))
            n_outliers = np.bincount(codes[rows[outliers]], minlength=len(labels))
            tests += int(np.count_nonzero(sizes > 1))
            testable = np.flatnonzero(n_outliers > 1)
            p_values, values = (
                bdtrc(n_outliers[testable] - 1, sizes[testable], outliers.mean()),
                list(labels),
            )
            tested += [
                (p_value, -n_outliers[code], GroupCondition(column, part, values[code]))
                for code, p_value in zip(testable, p_values, strict=True)
                if p_value <= _FALSE_DISCOVERY_RATE
            ]
        # Codes follow the order of appearance, which does not depend on the partitioning.
        tested.sort(key=lambda each: each[:2])
        step = _FALSE_DISCOVERY_RATE / max(tests, 1)
        count = max((i for i, each in enumerate(tested, 1) if each[0] <= i * step), default=0)
        return [each[2] for each in tested[:count]], count * step

    def _period(self, column: str, rows: np.ndarray) -> Iterator[tuple[float, int, GroupCondition]]:
        """Yield the time range with the greatest excess of outliers: a maximum subarray."""
        seconds = self.parts.seconds(column)
        share, rows = self.outliers[rows].mean(), rows[~np.isnan(seconds[rows])]
        times, time_codes = np.unique(seconds[rows], return_inverse=True)
        sizes = np.bincount(time_codes)
        n_outliers = np.bincount(time_codes[self.outliers[rows]], minlength=len(times))
        running = np.r_[0, np.cumsum(n_outliers - sizes * np.sqrt(share))]
        stop = int((running - np.minimum.accumulate(running)).argmax())
        if stop:
            start = int(running[:stop].argmin())
            inside, ends = int(n_outliers[start:stop].sum()), [None, *times.tolist(), None]
            # A Bonferroni correction: any two outliers could have been the ends of the range.
            p_value = bdtrc(inside - 1, sizes[start:stop].sum(), share) * n_outliers.sum() ** 2
            yield p_value, -inside, GroupCondition(column, PERIOD, [ends[start], ends[stop + 1]])

    def _add(self, conditions: tuple[GroupCondition, ...], members: np.ndarray) -> None:
        """Record the group, if scoring its rows against each other clears any outlier."""
        residuals, weights = self.residuals.take(members), self.weights[members]
        group = Group(conditions, 0.0, None)
        if not self.classes:
            centre = _weighted_median(residuals.values, weights)
            spread = _weighted_median(np.abs(residuals.values - centre), weights) / NORMAL_MAD
            group = Group(conditions, centre, spread)
        explained = members[self.outliers[members] & (group.scores(residuals) < self.threshold)]
        if len(explained):
            self.groups.append(group)
            self.outliers[explained] = False


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
