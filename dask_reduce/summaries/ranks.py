"""Products of ranks, for Spearman's correlation.

`Ranks` divides a column into narrow cells, and the values of a cell share its midrank.
`RankProducts` multiplies those ranks. `IncompletePairs` takes another pass for the pairs of columns
with missing values, which must be ranked on their complete rows alone.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import cached_values_and_mask
from dask_reduce.core.batch import Batch
from dask_reduce.core.grouping import count_codes
from dask_reduce.core.jit import REORDER, as_readonly, kernel
from dask_reduce.errors import LimitError
from dask_reduce.summaries.bin_totals import bin_codes
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.summary import MAX_BYTES, Summary
from dask_reduce.summaries.weighted_points import EXACT_VALUES, WeightedPoints

_CELLS = 2048
_BLOCK = 1 << 16  # rows


def _midranks(counts: np.ndarray) -> np.ndarray:
    """The midrank of each cell minus the mean rank, along the last axis."""
    return counts.cumsum(axis=-1) - (counts + counts.sum(axis=-1, keepdims=True)) / 2


@dataclass(frozen=True)
class Ranks:
    """One column's cells and their midranks. An extra last cell takes the missing values."""

    name: str
    cuts: np.ndarray
    #: Each cell's midrank minus the mean rank, and NaN for the missing values.
    midranks: np.ndarray
    count: int

    @classmethod
    def of(cls, name: str, points: WeightedPoints) -> Self:
        """A cell for each distinct value if they are few, and else cells of equal frequency."""
        cuts = points.values[1:]
        if not points.exact or len(points.values) > EXACT_VALUES:
            cuts = points.at_ranks(np.arange(1, _CELLS) * points.count // _CELLS)
            # A very frequent value gets a cell to itself, which ends just above that value.
            ties = points.values[:-1][points.weights[:-1] * _CELLS * 2 > points.count]
            after = np.nextafter(ties, np.inf) if ties.dtype.kind == "f" else ties + 1
            cuts = np.unique(np.concatenate([cuts, ties, after, points.values[-1:]]))
        counts = np.bincount(bin_codes(points.values, cuts), points.weights, len(cuts) + 1)
        return cls(name, cuts, np.append(_midranks(counts), np.nan), points.count)

    def cells(self, batch: Batch) -> np.ndarray:
        """Each row's cell. Releases the column from the batch."""
        values, valid, finite = cached_values_and_mask(batch, self.name)
        cells = bin_codes(values, self.cuts)
        if not finite:
            valid = np.isfinite(values) & (valid if len(valid) else True)
        batch.release(self.name)
        if len(valid):  # faster than `np.where`, which branches on each row
            np.maximum(cells, ~valid * np.int16(len(self.cuts) + 1), out=cells)
        return as_readonly(cells)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class RankProducts(Summary):
    """The cross products of whole columns' ranks, and the counts that `IncompletePairs` needs."""

    def __init__(self, empty: CrossProducts, ranks: Sequence[Ranks], rows: int) -> None:
        self.products, self.ranks, self.columns = copy.deepcopy(empty), ranks, empty.columns
        self.incomplete = [i for i, column in enumerate(ranks) if column.count < rows]
        if (
            8 * len(self.incomplete) * sum(len(column.midranks) for column in ranks)
            > MAX_BYTES // 4
        ):
            raise LimitError(
                f"Ranking each pair of {len(ranks):,} columns on its own rows takes too much "
                f"memory, as {len(self.incomplete):,} have gaps. Choose fewer columns, or fill "
                "the gaps."
            )
        #: For each column, counts by cell: a row for the rows that are missing in each incomplete
        #: column, and a last row for all rows.
        self.counts = [
            np.zeros((len(self.incomplete) + 1, len(c.midranks)), np.int64) for c in ranks
        ]

    def update(self, batch: Batch) -> None:
        cells = [column.cells(batch) for column in self.ranks]
        schema = pa.schema(dict.fromkeys(self.columns, pa.float64()))
        for start in range(0, batch.num_rows, _BLOCK):
            arrays = [
                _lookup(column.midranks, column_cells[start : start + _BLOCK])
                for column, column_cells in zip(self.ranks, cells, strict=True)
            ]
            self.products.update(Batch.of(pa.record_batch(arrays, schema), schema))
        if self.incomplete:
            missing = [np.flatnonzero(cells[j] > len(self.ranks[j].cuts)) for j in self.incomplete]
            for column_cells, counts in zip(cells, self.counts, strict=True):
                for row, subset in zip(
                    counts, [*map(column_cells.take, missing), column_cells], strict=True
                ):
                    row += count_codes(as_readonly(subset), len(row), 0)

    def merge(self, other: Self) -> None:
        self.products.merge(other.products)
        for mine, theirs in zip(self.counts, other.counts, strict=True):
            mine += theirs


@kernel()
def _lookup(table: np.ndarray, cells: np.ndarray) -> np.ndarray:
    out = np.empty(len(cells))
    for i in range(len(cells)):
        out[i] = table[np.uint16(cells[i])]
    return out


class IncompletePairs(Summary):
    """Rank products for the pairs with missing values, ranked on the rows that have both values."""

    def __init__(self, whole: RankProducts) -> None:
        self.ranks, self.columns, size = whole.ranks, whole.columns, len(whole.ranks)
        # A complete column removes no rows from a pair, so it uses the last table.
        self.table_of = np.full(size, -1)
        self.table_of[whole.incomplete] = np.arange(len(whole.incomplete))
        self.pairs = [
            (i, j) for j in whole.incomplete for i in range(size) if self.table_of[i] < 0 or i < j
        ]
        #: For each column, its midranks and their sum of squares, on each partner's complete rows.
        self.tables: list[np.ndarray] = []
        self.squares: list[np.ndarray] = []
        self.sums = np.zeros(len(self.pairs))
        if not self.pairs:
            return
        for counts in whole.counts:
            shared = np.vstack([counts[-1] - counts[:-1], counts[-1]])[:, :-1]
            midranks = _midranks(shared)
            self.tables.append(np.pad(midranks, [(0, 0), (0, 1)]))  # a missing value adds 0
            self.squares.append((shared * np.square(midranks)).sum(axis=1))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = copy.copy(self)  # only the sums ever change
        clone.sums = self.sums.copy()
        return clone

    @property
    def finished(self) -> bool:
        return not self.pairs

    def update(self, batch: Batch) -> None:
        cells = [column.cells(batch) for column in self.ranks]
        for pair, (i, j) in enumerate(self.pairs):
            first, second = self.tables[i][self.table_of[j]], self.tables[j][self.table_of[i]]
            self.sums[pair] += _sum_rank_products(first, cells[i], second, cells[j])

    def merge(self, other: Self) -> None:
        self.sums += other.sums

    def correct(self, matrix: np.ndarray) -> None:
        """Overwrite these pairs' entries in a correlation matrix."""
        for (i, j), total in zip(self.pairs, self.sums, strict=True):
            spread = np.sqrt(self.squares[i][self.table_of[j]] * self.squares[j][self.table_of[i]])
            matrix[i, j] = matrix[j, i] = np.clip(total / spread, -1, 1) if spread else np.nan


@kernel(REORDER)
def _sum_rank_products(
    first: np.ndarray, a: np.ndarray, second: np.ndarray, b: np.ndarray
) -> float:
    total = 0.0
    for i in range(len(a)):
        total += first[np.uint16(a[i])] * second[np.uint16(b[i])]
    return total
