"""Products of ranks. Values are put in narrow cells, and all of a cell share its middle rank."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import numbers_of
from dask_reduce.core.batch import Batch
from dask_reduce.core.grouping import count_codes
from dask_reduce.core.jit import REORDER, frozen, kernel
from dask_reduce.errors import LimitError
from dask_reduce.summaries.bin_totals import bin_codes
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.summary import MAX_BYTES, Summary
from dask_reduce.summaries.weighted_points import EXACT_VALUES, Points

_CELLS = 2048
_BLOCK = 1 << 16  # rows


def _middles(counts: np.ndarray) -> np.ndarray:
    """The middle rank of each cell, measured from the mean rank, along the last axis."""
    return counts.cumsum(axis=-1) - (counts + counts.sum(axis=-1, keepdims=True)) / 2


@dataclass(frozen=True)
class Ranks:
    """One column's cells. After the last comes one more, for the gaps."""

    name: str
    cuts: np.ndarray
    #: NaN for the gaps.
    middles: np.ndarray
    count: int

    @classmethod
    def of(cls, name: str, points: Points) -> Self:
        cuts = points.values[1:]
        if not points.exact or len(points.values) > EXACT_VALUES:
            cuts = points.at_ranks(np.arange(1, _CELLS) * points.count // _CELLS)
            # A large tie gets a cell to itself, which ends just above it.
            ties = points.values[:-1][points.weights[:-1] * _CELLS * 2 > points.count]
            after = np.nextafter(ties, np.inf) if ties.dtype.kind == "f" else ties + 1
            cuts = np.unique(np.concatenate([cuts, ties, after, points.values[-1:]]))
        counts = np.bincount(bin_codes(points.values, cuts), points.weights, len(cuts) + 1)
        return cls(name, cuts, np.append(_middles(counts), np.nan), points.count)

    def cells(self, batch: Batch) -> np.ndarray:
        values, valid, finite = numbers_of(batch, self.name)
        cells = bin_codes(values, self.cuts)
        if not finite:
            valid = np.isfinite(values) & (valid if len(valid) else True)
        batch.release(self.name)
        if len(valid):  # without a branch for each row, as `np.where` has
            np.maximum(cells, ~valid * np.int16(len(self.cuts) + 1), out=cells)
        return frozen(cells)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class RankProducts(Summary):
    """The cross products of whole columns' ranks, and the counts that rank pairs with gaps."""

    def __init__(self, empty: CrossProducts, ranks: Sequence[Ranks], rows: int) -> None:
        self.products, self.ranks, self.columns = copy.deepcopy(empty), ranks, empty.columns
        self.gappy = [i for i, column in enumerate(ranks) if column.count < rows]
        if 8 * len(self.gappy) * sum(len(column.middles) for column in ranks) > MAX_BYTES // 4:
            raise LimitError(
                f"Ranking each pair of {len(ranks):,} columns on its own rows takes too much "
                f"memory, as {len(self.gappy):,} have gaps. Choose fewer columns, or fill the gaps."
            )
        #: For each column, counts by cell: of the rows that each gappy column lacks, then of all.
        self.counts = [np.zeros((len(self.gappy) + 1, len(c.middles)), np.int64) for c in ranks]

    def update(self, batch: Batch) -> None:
        cells = [column.cells(batch) for column in self.ranks]
        schema = pa.schema(dict.fromkeys(self.columns, pa.float64()))
        for start in range(0, batch.num_rows, _BLOCK):
            arrays = [
                _looked_up(column.middles, own[start : start + _BLOCK])
                for column, own in zip(self.ranks, cells, strict=True)
            ]
            self.products.update(Batch.of(pa.record_batch(arrays, schema), schema))
        if self.gappy:
            gaps = [np.flatnonzero(cells[j] > len(self.ranks[j].cuts)) for j in self.gappy]
            for own, counts in zip(cells, self.counts, strict=True):
                for row, some in zip(counts, [*map(own.take, gaps), own], strict=True):
                    row += count_codes(frozen(some), len(row), 0)

    def merge(self, other: Self) -> None:
        self.products.merge(other.products)
        for mine, theirs in zip(self.counts, other.counts, strict=True):
            mine += theirs


@kernel()
def _looked_up(table: np.ndarray, cells: np.ndarray) -> np.ndarray:
    out = np.empty(len(cells))
    for i in range(len(cells)):
        out[i] = table[np.uint16(cells[i])]
    return out


class GappyPairs(Summary):
    """The product of ranks for each pair with gaps, ranked on the rows that have both values."""

    def __init__(self, seen: RankProducts) -> None:
        self.ranks, self.columns, size = seen.ranks, seen.columns, len(seen.ranks)
        # A column without gaps removes no rows, and so takes the last table.
        self.table_of = np.full(size, -1)
        self.table_of[seen.gappy] = np.arange(len(seen.gappy))
        self.pairs = [
            (i, j) for j in seen.gappy for i in range(size) if self.table_of[i] < 0 or i < j
        ]
        self.tables, self.squares = [], []
        for counts in seen.counts if self.pairs else ():
            shared = np.vstack([counts[-1] - counts[:-1], counts[-1]])[:, :-1]
            middles = _middles(shared)
            self.tables.append(np.pad(middles, [(0, 0), (0, 1)]))  # a gap adds nothing
            self.squares.append((shared * np.square(middles)).sum(axis=1))
        self.sums = np.zeros(len(self.pairs))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)  # only the sums ever change
        twin.sums = self.sums.copy()
        return twin

    @property
    def finished(self) -> bool:
        return not self.pairs

    def update(self, batch: Batch) -> None:
        cells = [column.cells(batch) for column in self.ranks]
        for pair, (i, j) in enumerate(self.pairs):
            first, second = self.tables[i][self.table_of[j]], self.tables[j][self.table_of[i]]
            self.sums[pair] += _product(first, cells[i], second, cells[j])

    def merge(self, other: Self) -> None:
        self.sums += other.sums

    def correct(self, matrix: np.ndarray) -> None:
        """Put these pairs' correlations into `matrix`."""
        for (i, j), total in zip(self.pairs, self.sums, strict=True):
            spread = np.sqrt(self.squares[i][self.table_of[j]] * self.squares[j][self.table_of[i]])
            matrix[i, j] = matrix[j, i] = np.clip(total / spread, -1, 1) if spread else np.nan


@kernel(REORDER)
def _product(first: np.ndarray, a: np.ndarray, second: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += first[np.uint16(a[i])] * second[np.uint16(b[i])]
    return total
