"""Exact order statistics: each further read narrows a bracket around the wanted ranks."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.jit import frozen, kernel
from dask_reduce.errors import SourceChangedError
from dask_reduce.summaries.bucketing import Grid
from dask_reduce.summaries.quantile_sketch import Quantiles, Sketch
from dask_reduce.summaries.summary import Cells, ColumnSummary
from dask_reduce.summaries.weighted_points import RANK_ERROR, Points, interpolated, quantile_ranks

_EXACT_VALUES = 1 << 15
_MOST_PIECES = 64
_SORT_BELOW = 1 << 13  # values; under this, sorting all is cheaper than picking some


def rounds_needed(rows: int | None) -> int:
    """The most reads, after the first, that exact quantiles of `rows` rows can take."""
    inside, rounds = (rows or 10**12) * 4 * RANK_ERROR, 1
    while inside > _EXACT_VALUES:
        inside, rounds = inside * 4 * RANK_ERROR, rounds + 1
    return rounds


@dataclass(frozen=True)
class QuantileSearch:
    """One group's quantiles. Each lies its share of the way from its rank to the next.

    Both those ranks' values are within `lows` and `highs`, and equal them unless still `open`.
    """

    ranks: np.ndarray
    shares: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    open: np.ndarray

    @classmethod
    def within(cls, points: Points, q: np.ndarray) -> Self:
        ranks, shares = quantile_ranks(points.count, q if points.count else q[:0])
        lows, highs = _ends(points, ranks)
        return cls(ranks, shares, lows, highs, np.flatnonzero((lows < highs) & (points.error > 0)))

    @functools.cached_property
    def brackets(self) -> np.ndarray:
        """The lows of the open quantiles, and below them their highs."""
        return frozen(np.array([self.lows[self.open], self.highs[self.open]]))


def _ends(points: Points, ranks: Any) -> np.ndarray:
    return points.at_ranks(np.array([ranks - points.error, ranks + 1 + points.error]))


class Findings:
    """What one read learns of a search's brackets.

    Their ends are counted apart, or a heavy tie at one of them would keep it wide. The values
    between are held as they are while they are few, and then in a sketch for each bracket.
    """

    def __init__(self, search: QuantileSearch) -> None:
        self.search = search
        #: The rows below, and then those at or below, each low and high.
        self.counts = np.zeros((2, 2, len(search.open)), np.int64)
        self.held: list[np.ndarray] = []
        self.sketches: dict[int, Sketch] = {}

    @property
    def nbytes(self) -> int:
        return sum(v.nbytes for v in self.held) + sum(s.nbytes for s in self.sketches.values())

    def add(self, values: np.ndarray) -> None:
        ends = self.search.brackets
        nearby, skipped = _near(values, ends) if len(values) > _SORT_BELOW else (values, 0)
        nearby = np.sort(nearby)
        places = np.array([nearby.searchsorted(ends, side) for side in ("left", "right")])
        self.counts += places + skipped
        self._hold(nearby[_covered(places[1, 0], places[0, 1], len(nearby))])

    def merge(self, other: Self) -> None:
        self.counts += other.counts
        for i, sketch in other.sketches.items():
            self._sketch(i).merge(sketch)
        for values in other.held:
            self._hold(values)

    def _sketch(self, i: int) -> Sketch:
        return self.sketches.setdefault(i, Sketch(self.search.lows.dtype, 0, _EXACT_VALUES))

    def _hold(self, values: np.ndarray) -> None:
        self.held.append(values)
        if sum(map(len, self.held)) > _EXACT_VALUES * len(self.search.open):
            held, starts, stops = self._sorted()
            self.held = []
            for i, (start, stop) in enumerate(zip(starts, stops, strict=True)):
                self._sketch(i).add(held[start:stop])
        elif len(self.held) > _MOST_PIECES:
            self.held = [np.concatenate(self.held)]

    def _sorted(self) -> tuple[np.ndarray, Any, Any]:
        """The values held, and where those inside each bracket start and stop."""
        lows, highs = self.search.brackets
        held = np.concatenate([lows[:0], *self.held])
        held.sort()
        return held, held.searchsorted(lows, "right"), held.searchsorted(highs, "left")

    def narrowed(self) -> QuantileSearch:
        search, (held, starts, stops) = self.search, self._sorted()
        (below, _), at_ends = self.counts[0], self.counts[1] - self.counts[0]
        ranks, ends = search.ranks[search.open] - below, search.brackets
        exact = np.ones(len(ranks), np.bool_)
        if self.sketches:
            found = np.empty_like(ends)
            for i, sketch in self.sketches.items():
                own = Points(ends[:, i].copy(), at_ends[:, i].copy(), int(at_ends[:, i].sum()))
                runs = [own, Points.of_sorted(held[starts[i] : stops[i]]), *sketch.runs]
                points = Points.merged(runs)
                found[:, i], exact[i] = _ends(points, ranks[i]), points.error == 0
        else:
            places = starts + np.array([ranks, ranks + 1]) - at_ends[0]
            inside = held.take(places, mode="clip") + 0 if len(held) else ends[0]  # not -0.0
            found = np.where(places < starts, ends[0], np.where(places < stops, inside, ends[1]))
        lows, highs = search.lows.copy(), search.highs.copy()
        lows[search.open], highs[search.open] = found
        still = search.open[~exact & (found[0] < found[1])]
        return replace(search, lows=lows, highs=highs, open=still)


def _near(values: np.ndarray, brackets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values in the buckets that the brackets touch, and how many others are below each."""
    grid = Grid.around(np.sort(brackets, axis=None))
    firsts, lasts = grid.buckets(brackets.ravel()).reshape(2, -1).astype(np.int64)
    wanted, counts = _covered(firsts, lasts + 1, grid.size), np.zeros(grid.size, np.uint32)
    nearby = np.empty_like(values)
    size = _split(values, grid.buckets(values), wanted, counts, nearby)
    counts[wanted] = 0
    return nearby[:size], counts.cumsum(dtype=np.int64)[firsts]


def _covered(starts: np.ndarray, stops: np.ndarray, size: int) -> np.ndarray:
    """Which of `size` places lie in any of some spans."""
    covered = np.zeros(size, np.bool_)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        covered[start:stop] = True
    return covered


@kernel()
def _split(
    values: np.ndarray, buckets: np.ndarray, wanted: np.ndarray, counts: np.ndarray, out: np.ndarray
) -> int:
    kept = np.uint64(0)
    for i in range(len(values)):
        bucket = buckets[i]
        counts[bucket] += 1
        out[kept] = values[i]
        kept += np.uint64(wanted[bucket])
    return int(kept)


class ColumnBrackets:
    def __init__(self, searches: list[QuantileSearch]) -> None:
        self.findings = {slot: Findings(s) for slot, s in enumerate(searches) if len(s.open)}

    @property
    def nbytes(self) -> int:
        return sum(findings.nbytes for findings in self.findings.values())

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        for group, slot in enumerate(slots.tolist()):
            if slot in self.findings:
                self.findings[slot].add(cells.finite.of_group(group))

    def merge(self, other: Self, slots: np.ndarray) -> None:
        for slot, findings in other.findings.items():
            self.findings[slot].merge(findings)


class Brackets(ColumnSummary[ColumnBrackets]):
    """One narrowing read for every quantile that is not yet exact."""

    shared = (*ColumnSummary.shared, "searches")

    def __init__(self, first: Quantiles, searches: dict[str, list[QuantileSearch]]) -> None:
        unsolved = [name for name, own in searches.items() if any(len(s.open) for s in own)]
        super().__init__(unsolved)
        self.groups, self.schema = first.groups.emptied(), first.schema
        self.columns = [*first.groups.by.columns, *unsolved] if unsolved else []
        self.searches = searches
        self.wanted = len(first.q)

    @classmethod
    def after(cls, first: Quantiles) -> Self:
        def searches(name: str) -> list[QuantileSearch]:
            points = map(first.state(name).points, range(len(first.groups)))
            return [QuantileSearch.within(own, first.q) for own in points]

        return cls(first, {name: searches(name) for name in first.names})

    @property
    def finished(self) -> bool:
        return not self.names

    def new_state(self, field: pa.Field) -> ColumnBrackets:
        return ColumnBrackets(self.searches[field.name])

    def narrowed(self, first: Quantiles) -> "Brackets":
        if self.names and not np.array_equal(self.groups.rows, first.groups.rows):
            raise SourceChangedError.on_second_read()
        searches = {name: list(own) for name, own in self.searches.items()}
        for name in self.names:
            for slot, findings in self.state(name).findings.items():
                searches[name][slot] = findings.narrowed()
        return Brackets(first, searches)

    def quantiles(self, name: str, slot: int) -> list[Any]:
        search = self.searches[name][slot]
        assert len(search.open) == 0, "rounds_needed is an upper bound"
        return interpolated(search.lows, search.highs, search.shares) or [None] * self.wanted
