"""Methods that compare rows with each other, and so work on a bounded sample."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.base.target import encode_classes
from dask_reduce.core.arrays import units_of
from dask_reduce.core.batch import one_chunk
from dask_reduce.core.dtypes import ORDERED, kind_of
from dask_reduce.core.grouping import Tally
from dask_reduce.core.jit import kernel
from dask_reduce.core.matrix import one_blas_thread
from dask_reduce.core.params import whole_number
from dask_reduce.errors import DataError, LimitError
from dask_reduce.sampling.bottom_k_in_memory import BottomK
from dask_reduce.sampling.random_keys import RandomKeys
from dask_reduce.selection.information import BINS
from dask_reduce.stats.entropy import total_binary_entropy
from dask_reduce.summaries.target_sums import from_origin

MOST_ENTROPY_COLUMNS = 1000
_MOST_CELLS = 1 << 26
_NEIGHBOURS = 10
_ANCHORS = 1000
_COPY = 0.99  # a correlation
_MOST_COARSE = 16  # columns; among more, near rows differ in them anyway
_TIE = 1e-9
_PAIRS = 1 << 15
_ONE_BY_ONE = 64  # columns; of more, a tenth goes in each round
_BLOCK_CELLS = 1 << 20
_TILE_ROWS, _TILE_COLUMNS = 512, 32
_TAIL_PARTS, _REACH = 20, 1.5


def sample_of(
    schema: pa.Schema, names: Sequence[str], target: str | None, size: Any, random_state: Any
) -> BottomK:
    if whole_number("sample_rows", size, 2) * len(names) > _MOST_CELLS:
        raise LimitError(
            f"A sample of {size:,} rows and {len(names):,} columns is too large to hold. "
            f"Give a sample_rows of at most {_MOST_CELLS // len(names):,}."
        )
    return BottomK(names, size, RandomKeys.of(schema, random_state, "bounded"), target, hashed=True)


def require_variety(target: str, values: np.ndarray) -> None:
    if len(np.unique(values)) < 2:
        raise DataError(
            f"The target {target!r} has only one value in a sample of {len(values):,} rows. "
            "Raise sample_rows, or draw a stratified sample first."
        )


def numbers_in(sample: pa.Table, name: str) -> np.ndarray:
    """A column as floats from an origin of its own, with NaN in the gaps."""
    return from_origin(one_chunk(sample[name]))[1]


def _tamed(values: np.ndarray) -> np.ndarray:
    """Wild values drawn in. One code such as 999999 would make all the others look equal."""
    if not len(known := np.sort(values[values == values])):
        return values
    low, high = known[len(known) // _TAIL_PARTS], known[-1 - len(known) // _TAIL_PARTS]
    reach = _REACH * (high - low) or np.inf
    return values.clip(low - reach, high + reach)


class Differences:
    """How much two rows differ in each column, from 0 to 1.

    Numbers are scaled by their range. A gap differs from anything as much as two rows do on
    average, so it is evidence for nothing. Categories, null among them, are equal or not.
    """

    def __init__(self, sample: pa.Table, names: Sequence[str]) -> None:
        self.ordered = np.array([kind_of(sample.schema.field(n)) in ORDERED for n in names])
        self.values, self.usual = np.empty((len(names), len(sample))), np.zeros(len(names))
        #: Categories, and numbers with only two values.
        self.coarse = ~self.ordered
        for i, name in enumerate(names):
            if not self.ordered[i]:
                self.values[i] = Tally.of([one_chunk(sample[name])]).codes
                continue
            self.values[i] = values = _tamed(numbers_in(sample, name))
            if size := len(known := np.sort(values[values == values])):
                span = known[-1] - known[0] or 1.0
                self.values[i] /= span
                self.coarse[i] = np.count_nonzero(np.diff(known)) == 1
                self.usual[i] = 2 * (known / span) @ (2 * np.arange(size) - size + 1) / size**2

    def between(self, column: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """One column's differences, for some pairs of rows."""
        gaps = np.empty(len(first))
        _fill_gaps(self.values[column], self.usual[column], first, second, gaps)
        return gaps

    def originals(self) -> np.ndarray:
        """For each column, the first of its kind that it is a near copy of, or else itself."""
        scores = np.zeros(self.values.shape, np.float32)
        for row, values, ordered in zip(scores, self.values, self.ordered, strict=True):
            values = values if ordered else pd.factorize(values)[0]
            if (known := values == values).any():
                row[known] = values[known] - values[known].mean()
                row /= np.linalg.norm(row) or 1
        kinds, found = self.ordered + 2 * self.coarse, np.arange(len(scores))
        with one_blas_thread():
            for block in _blocks(np.arange(len(scores)), len(scores)):
                correlations = np.abs(scores[block] @ scores[: block[-1] + 1].T)
                for i, row in zip(block, correlations, strict=True):
                    copies = (row[:i] >= _COPY) & (kinds[:i] == kinds[i])
                    found[i] = found[copies.argmax()] if copies.any() else i
        return found

    def from_each(self, anchors: np.ndarray, columns: Any = slice(None)) -> np.ndarray:
        """The summed differences of each anchor from every row."""
        distances = np.zeros((len(anchors), self.values.shape[1]))
        _add_gaps(self.values[columns], self.usual[columns], anchors, distances)
        return distances


@kernel()
def _gap(first: float, second: float, unknown: float) -> float:
    gap = abs(first - second)
    return unknown if gap != gap else (gap if gap < 1.0 else 1.0)


@kernel()
def _fill_gaps(
    values: np.ndarray, unknown: float, first: np.ndarray, second: np.ndarray, gaps: np.ndarray
) -> None:
    for i in range(len(gaps)):
        gaps[i] = _gap(values[np.uint64(first[i])], values[np.uint64(second[i])], unknown)


@kernel()
def _add_gaps(
    values: np.ndarray, usual: np.ndarray, anchors: np.ndarray, distances: np.ndarray
) -> None:
    """A tile of rows and columns stays in the processor's cache while all anchors use it."""
    for start in range(0, values.shape[1], _TILE_ROWS):
        for strip in range(0, len(values), _TILE_COLUMNS):
            for a in range(len(anchors)):
                total = distances[a, start : start + _TILE_ROWS]
                for column in range(strip, min(strip + _TILE_COLUMNS, len(values))):
                    run = values[column, start : start + _TILE_ROWS]
                    own = values[column, anchors[a]]
                    unknown = usual[column]
                    for i in range(len(total)):
                        total[i] += _gap(run[i], own, unknown)


def _blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    return np.array_split(rows, min(len(rows), len(rows) * width // _BLOCK_CELLS + 1))


def _nearest(distances: np.ndarray, count: int) -> np.ndarray:
    count = min(count, distances.shape[1])
    return distances.argpartition(count - 1, axis=1)[:, :count]


def _relief(
    rows: Differences, groups: np.ndarray, weigh: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Each column's weighted differences of some anchors from their nearest rows of every group.

    Among few columns, near rows always agree on a category or flag, however much it tells. So
    each of those is judged on the rows that are nearest in the other columns. Near copies count
    once in the distance, or near rows would agree so well on them that they scored below noise.
    """
    order = groups.argsort(kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    anchors = order[np.linspace(0, len(order) - 1, min(len(order), _ANCHORS)).round().astype(int)]
    originals = rows.originals()
    distinct = np.unique(originals)
    counted = distinct if len(distinct) < len(originals) else slice(None)
    coarse = distinct[rows.coarse[distinct]]
    apart = coarse if len(coarse) <= _MOST_COARSE else coarse[:0]
    pairs: list[list[np.ndarray]] = [[] for _ in range(1 + len(apart))]
    rng = np.random.default_rng(0)
    for block in _blocks(anchors, len(groups)):
        distances = rows.from_each(block, counted)
        distances += _TIE * rng.random(distances.shape)  # or all would pick the same of equal rows
        distances[np.arange(len(block)), block] = np.inf
        own = (rows.from_each(block, slice(i, i + 1)) for i in apart)
        for found, left_out in zip(pairs, itertools.chain([0], own), strict=True):
            rest = distances - left_out
            near = np.hstack([m[_nearest(rest.take(m, axis=1), _NEIGHBOURS)] for m in members])
            first = np.broadcast_to(block[:, None], near.shape)
            found.append(np.stack([first, near])[:, first != near])
    scores = np.empty(len(rows.values))
    judged = [np.arange(len(scores)), *(np.flatnonzero(originals == i) for i in apart)]
    for found, columns in zip(pairs, judged, strict=True):
        first, second = np.ascontiguousarray(np.hstack(found))
        weights = weigh(first, second)
        scores[columns] = [weights @ rows.between(i, first, second) for i in columns.tolist()]
    # Or any category, by differing in full, would outweigh every number.
    usual = rows.usual[distinct]
    scores[~rows.ordered] *= usual[usual > 0].mean() if usual.any() else 1
    return scores


def relief(sample: pa.Table, names: Sequence[str], target: str) -> np.ndarray:
    """ReliefF: how much more near rows of other classes differ than near rows of the same one.

    The classes must be of like size. A smaller one's rows lie further apart, in noise too.
    """
    classes = encode_classes(sample[target])[0]
    sizes = np.bincount(classes)

    def weigh(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        own, other = classes[first], classes[second]
        weights = np.where(own == other, -1, sizes[other] / (len(classes) - sizes[own]))
        return weights / np.minimum(_NEIGHBOURS, sizes[other] - (own == other))

    return _relief(Differences(sample, names), classes, weigh) / min(len(classes), _ANCHORS)


def regression_relief(sample: pa.Table, names: Sequence[str], target: str) -> np.ndarray:
    """RReliefF: the same, with each near row a miss as far as its target differs."""
    sample = sample.filter(np.isfinite(numbers_in(sample, target)))
    values = _tamed(numbers_in(sample, target))
    require_variety(target, values)

    def weigh(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        misses = np.abs(values[first] - values[second]) / np.ptp(values)
        return misses / (misses.sum() or 1) - (1 - misses) / ((1 - misses).sum() or 1)

    return _relief(Differences(sample, names), np.zeros(len(values), np.int64), weigh)


def _some_pairs(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a few rows. Of more, pairs that lie at all distances in the table's order."""
    if rows * (rows - 1) <= 2 * _PAIRS:
        first, second = np.triu_indices(rows, 1)
        return first, second
    rng = np.random.default_rng(0)  # the sample itself is drawn by the user's seed
    first = np.arange(_PAIRS) * rows // _PAIRS
    return first, (first + rng.integers(1, rows, _PAIRS)) % rows


def _entropy(mismatches: Any, squares: Any, categories: int, numbers: int) -> float:
    """Given how much each pair differs in the categories and in the numbers, and how many each are.

    `squares` is overwritten. Fresh arrays of this size cost more than the logarithms do.
    """
    share = np.sqrt(np.maximum(squares, 0, out=squares), out=squares)
    share *= -1 / (share.mean() or 1)
    np.exp2(share, out=share)
    if categories:
        share *= numbers
        share += categories - mismatches
        share /= categories + numbers
    return total_binary_entropy(share)


def entropy(sample: pa.Table, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each column's place in the order of removal, and how much its removal changed the entropy."""
    if len(sample) < 2:
        raise DataError("The entropy ranking needs at least 2 rows, but there is only 1 sample.")
    rows, pairs = Differences(sample, names), _some_pairs(len(sample))
    squares = [np.square(rows.between(i, *pairs)) for i in range(len(names))]
    # A constant tells no rows apart, and a column of very many categories tells all apart.
    idle = [not s.any() or s.mean() > 1 - 1 / BINS for s in squares]
    gone, left = np.flatnonzero(idle).tolist(), np.flatnonzero(np.logical_not(idle)).tolist()
    changes = np.where(idle, 0.0, np.nan)
    while len(left) > 1:
        sums, numbers = np.zeros((2, len(squares[0]))), int(rows.ordered[left].sum())
        for i in left:
            sums[int(rows.ordered[i])] += squares[i]
        categories = len(left) - numbers
        without = [
            _entropy(sums[0], sums[1] - squares[i], categories, numbers - 1)
            if rows.ordered[i]
            else _entropy(sums[0] - squares[i], sums[1].copy(), categories - 1, numbers)
            for i in left
        ]
        whole = _entropy(sums[0], sums[1], categories, numbers)
        change = np.abs(np.array(without) - whole) / sums.shape[1]
        least = change.argsort(kind="stable")[: len(left) // 10 if len(left) > _ONE_BY_ONE else 1]
        changes[np.take(left, least)] = change[least]
        gone += np.take(left, least).tolist()
        left = np.delete(left, least).tolist()
    return np.argsort(gone + left) + 1.0, changes


def agreement(
    sample: pa.Table, names: Sequence[str], classes: np.ndarray, neighbours: int
) -> np.ndarray:
    """For each row, whether most of its nearest rows, in standard scores, are of its class."""
    points = np.stack([numbers_in(sample, name) for name in names], axis=1)
    known = points == points
    points = np.where(
        known, points - np.nansum(points, axis=0) / np.maximum(known.sum(axis=0), 1), 0
    )
    points /= units_of(np.abs(points).max(axis=0))
    points /= np.where(points.any(axis=0), points.std(axis=0), 1)
    halves, agree = np.square(points).sum(axis=1) / 2, np.empty(len(points), np.bool_)
    with one_blas_thread():
        for block in _blocks(np.arange(len(points)), len(points)):
            distances = points[block] @ points.T
            np.subtract(halves, distances, out=distances)
            distances[np.arange(len(block)), block] = np.inf
            near = _nearest(distances, min(neighbours, len(points) - 1))
            agree[block] = (classes[near] == classes[block, None]).mean(axis=1) > 0.5
    return agree
