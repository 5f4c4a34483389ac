"""Exact order statistics: each further read narrows a bracket around the wanted ranks."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.jit import frozen, kernel
from dask_reduce.core.numbers import between
from dask_reduce.errors import SourceChangedError
from dask_reduce.summaries.base import ColumnSummary, Groups
from dask_reduce.summaries.bins import bin_codes
from dask_reduce.summaries.cells import Cells
from dask_reduce.summaries.distribution import Sketch
from dask_reduce.summaries.points import RANK_ERROR, Points, quantile_ranks
from dask_reduce.summaries.quantiles import Quantiles

_EXACT_VALUES = 1 << 15
_MOST_CUTS = 1 << 14


def rounds_needed(rows: int | None) -> int:
    """The most reads, after the first, that exact quantiles of `rows` rows can take."""
    inside, rounds = (rows or 10**12) * 4 * RANK_ERROR, 1
    while inside > _EXACT_VALUES:
        inside, rounds = inside * 4 * RANK_ERROR, rounds + 1
    return rounds


@dataclass(frozen=True)
class Search:
    """One quantile of one group: it lies `share` of the way from `rank` to the next rank."""

    rank: int
    share: float
    low: Any
    high: Any
    found: bool

    @classmethod
    def within(cls, points: Points, below: int, rank: int, share: float) -> Self:
        """The search, given points for the values that follow the `below` smallest."""
        ranks = np.array([rank - below - points.error, rank + 1 - below + points.error])
        low, high = points.at_ranks(ranks)
        return cls(rank, share, low, high, found=points.error == 0 or low == high)


class Bracket:
    """What one read learns of a search's bracket.

    The ends are counted apart, or a heavy tie at one of them would keep the bracket wide.
    """

    def __init__(self, search: Search) -> None:
        self.search = search
        self.counts = np.zeros(3, np.int64)  # below the bracket, at its low end, at its high end
        self.inside = Sketch(search.low.dtype, exact_values=_EXACT_VALUES)

    def add(self, nearby: np.ndarray, skipped_below: int) -> None:
        ends = [self.search.low, self.search.high]
        (a, c), (b, d) = nearby.searchsorted(ends, "left"), nearby.searchsorted(ends, "right")
        self.counts += (skipped_below + a, b - a, d - c)
        self.inside.add(frozen(nearby[b:c]))

    def narrowed(self) -> Search:
        search, at_ends = self.search, self.counts[1:]
        ends = Points(np.array([search.low, search.high]), at_ends, int(at_ends.sum()))
        points = Points.merged([ends, self.inside.points()])
        return Search.within(points, int(self.counts[0]), search.rank, search.share)


class ColumnBrackets:
    def __init__(self, searches: list[list[Search]]) -> None:
        self.brackets = [
            {i: Bracket(search) for i, search in enumerate(group) if not search.found}
            for group in searches
        ]

    @property
    def nbytes(self) -> int:
        return sum(bracket.inside.nbytes for group in self.brackets for bracket in group.values())

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        for group, slot in enumerate(slots.tolist()):
            if slot < len(self.brackets) and self.brackets[slot]:
                _fill(list(self.brackets[slot].values()), cells.finite.of_group(group))

    def merge(self, other: Self, slots: np.ndarray) -> None:
        for mine, theirs in zip(self.brackets, other.brackets, strict=True):
            for i, bracket in theirs.items():
                mine[i].counts += bracket.counts
                mine[i].inside.merge(bracket.inside)


class Brackets(ColumnSummary[ColumnBrackets]):
    """One narrowing read for every quantile that is not yet exact."""

    def __init__(self, first: Quantiles, searches: dict[str, list[list[Search]]]) -> None:
        unsolved = [
            name
            for name, groups in searches.items()
            if not all(search.found for group in groups for search in group)
        ]
        super().__init__(unsolved)
        # Every task starts from the first read's groups, so all agree on the slots.
        self.groups = Groups(first.groups.by)
        self.groups.add(first.groups.keys, np.zeros_like(first.groups.rows))
        self.schema = first.schema
        self.columns = [*first.groups.by.columns, *unsolved] if unsolved else []
        self.searches = searches
        self.wanted = len(first.q)

    @classmethod
    def after(cls, first: Quantiles) -> Self:
        def searches(points: Points) -> list[Search]:
            ranks, shares = quantile_ranks(points.count, first.q)
            wanted = zip(ranks, shares, strict=True) if points.count else []
            return [Search.within(points, 0, rank, share) for rank, share in wanted]

        slots = range(len(first.groups))
        return cls(
            first,
            {name: [searches(first.state(name).points(s)) for s in slots] for name in first.names},
        )

    @property
    def finished(self) -> bool:
        return not self.names

    def new_state(self, field: pa.Field) -> ColumnBrackets:
        return ColumnBrackets(self.searches[field.name])

    def narrowed(self, first: Quantiles) -> "Brackets":
        if self.names and not np.array_equal(self.groups.rows, first.groups.rows):
            raise SourceChangedError.on_second_read()
        searches = dict(self.searches)
        for name in self.names:
            searches[name] = [
                [open_[i].narrowed() if i in open_ else old for i, old in enumerate(group)]
                for group, open_ in zip(searches[name], self.state(name).brackets, strict=True)
            ]
        return Brackets(first, searches)

    def quantiles(self, name: str, slot: int) -> list[Any]:
        searches = self.searches[name][slot]
        assert all(search.found for search in searches), "rounds_needed is an upper bound"
        return [between(s.low, s.high, s.share) for s in searches] or [None] * self.wanted


def _fill(brackets: list[Bracket], values: np.ndarray) -> None:
    """Sort only the values near some bracket, and count the rest."""
    lows = np.array([bracket.search.low for bracket in brackets])
    highs = np.array([bracket.search.high for bracket in brackets])
    # A cut just above a high end keeps that end with its bracket. It wraps at the axis' limit.
    with np.errstate(over="ignore"):
        above = np.nextafter(highs, np.inf) if highs.dtype.kind == "f" else highs + 1
    cuts = np.unique(np.concatenate([lows, above]))[:_MOST_CUTS]
    firsts, lasts = cuts.searchsorted(lows, "right"), cuts.searchsorted(highs, "right")
    wanted = np.zeros(len(cuts) + 1, np.bool_)
    for first, last in zip(firsts, lasts, strict=True):
        wanted[first : last + 1] = True
    nearby, counts = _split(values, bin_codes(values, cuts), wanted)
    nearby = np.sort(nearby)
    skipped = np.cumsum(np.where(wanted, 0, counts))
    for bracket, first in zip(brackets, firsts, strict=True):
        bracket.add(nearby, skipped[first])


@kernel()
def _split(
    values: np.ndarray, codes: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    out, counts = np.empty(len(values), values.dtype), np.zeros(len(wanted), np.int64)
    kept = np.uint64(0)
    for i in range(len(values)):
        code = np.uint16(codes[i])
        counts[code] += 1
        out[kept] = values[i]
        kept += np.uint64(wanted[code])
    return out[:kept], counts
