"""Scores that compare rows with each other, and so work on a bounded sample.

`relief` is ReliefF and `regression_relief` is RReliefF (Robnik-Sikonja and Kononenko).
`entropy_ranking` ranks features without a target. All three measure distances with `Differences`.
`neighbour_agreement` is the nearest-neighbour vote of `separability`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.base.target import encode_classes
from dask_reduce.core.arrays import scales_for_magnitudes
from dask_reduce.core.batch import one_chunk
from dask_reduce.core.dtypes import ORDERED, kind_of
from dask_reduce.core.grouping import Tally
from dask_reduce.core.jit import kernel
from dask_reduce.core.matrix import one_blas_thread
from dask_reduce.core.params import check_integer
from dask_reduce.errors import DataError, LimitError
from dask_reduce.sampling.bottom_k_in_memory import BottomK
from dask_reduce.sampling.random_keys import RandomKeys
from dask_reduce.selection.information import BINS
from dask_reduce.stats.entropy import total_binary_entropy
from dask_reduce.summaries.target_sums import offsets_from_origin

MAX_ENTROPY_COLUMNS = 1000
_MAX_SAMPLE_CELLS = 1 << 26
_NEIGHBOURS = 10
#: The most rows whose neighbours ReliefF looks up. These rows are called anchors.
_MAX_ANCHORS = 1000
#: Two columns with at least this correlation are near duplicates.
_DUPLICATE_CORRELATION = 0.99
#: The most discrete columns that get neighbours of their own. With more, neighbours differ in them
#: anyway.
_MAX_DISCRETE_COLUMNS = 16
_JITTER = 1e-9
#: The most pairs of rows that the entropy is summed over.
_MAX_PAIRS = 1 << 15
#: Above this many columns, the entropy ranking removes a tenth in each round, and not just one.
_MAX_REMOVED_SINGLY = 64
_BLOCK_CELLS = 1 << 20
_TILE_ROWS, _TILE_COLUMNS = 512, 32
#: Values are clipped at 1.5 times the range of the central 90% beyond that range.
_TAIL_PARTS, _REACH = 20, 1.5


def empty_sample(
    schema: pa.Schema, names: Sequence[str], target: str | None, size: Any, random_state: Any
) -> BottomK:
    """An empty bottom-k sample of `size` rows. Raises LimitError if it would be too large."""
    if check_integer("sample_rows", size, 2) * len(names) > _MAX_SAMPLE_CELLS:
        raise LimitError(
            f"A sample of {size:,} rows and {len(names):,} columns is too large to hold. "
            f"Give a sample_rows of at most {_MAX_SAMPLE_CELLS // len(names):,}."
        )
    return BottomK(names, size, RandomKeys.of(schema, random_state, "bounded"), target, hashed=True)


def require_varied_target(target: str, values: np.ndarray) -> None:
    """Raise DataError if the sampled target has only one value."""
    if len(np.unique(values)) < 2:
        raise DataError(
            f"The target {target!r} has only one value in a sample of {len(values):,} rows. "
            "Raise sample_rows, or draw a stratified sample first."
        )


def column_as_floats(sample: pa.Table, name: str) -> np.ndarray:
    """A column as floats, measured from an origin near its values, with NaN where missing."""
    return offsets_from_origin(one_chunk(sample[name]))[1]


def _winsorize(values: np.ndarray) -> np.ndarray:
    """Clip extreme values. After range scaling, a code such as 999999 would flatten the rest."""
    if not len(known := np.sort(values[values == values])):
        return values
    low, high = known[len(known) // _TAIL_PARTS], known[-1 - len(known) // _TAIL_PARTS]
    reach = _REACH * (high - low) or np.inf
    return values.clip(low - reach, high + reach)


class Differences:
    """Relief's diff function: how much two rows differ in each column, from 0 to 1.

    Numbers are scaled by their range. A missing number differs from any value by the column's mean
    difference, so it is no evidence either way. Categories, null among them, differ by 0 or 1.
    """

    def __init__(self, sample: pa.Table, names: Sequence[str]) -> None:
        self.ordered = np.array([kind_of(sample.schema.field(n)) in ORDERED for n in names])
        self.values, self.mean_difference = (
            np.empty((len(names), len(sample))),
            np.zeros(len(names)),
        )
        #: Categories, and numbers with only two values.
        self.discrete = ~self.ordered
        for i, name in enumerate(names):
            if not self.ordered[i]:
                self.values[i] = Tally.of([one_chunk(sample[name])]).codes
                continue
            self.values[i] = values = _winsorize(column_as_floats(sample, name))
            if size := len(known := np.sort(values[values == values])):
                span = known[-1] - known[0] or 1.0
                self.values[i] /= span
                self.discrete[i] = np.count_nonzero(np.diff(known)) == 1
                self.mean_difference[i] = (
                    2 * (known / span) @ (2 * np.arange(size) - size + 1) / size**2
                )

    def between(self, column: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """One column's differences between the rows `first[i]` and `second[i]`."""
        out = np.empty(len(first))
        _fill_differences(self.values[column], self.mean_difference[column], first, second, out)
        return out

    def originals(self) -> np.ndarray:
        """For each column, the first of the same kind that it nearly duplicates, or itself."""
        standardized = np.zeros(self.values.shape, np.float32)
        for row, values, ordered in zip(standardized, self.values, self.ordered, strict=True):
            values = values if ordered else pd.factorize(values)[0]
            if (known := values == values).any():
                row[known] = values[known] - values[known].mean()
                row /= np.linalg.norm(row) or 1
        kinds, originals = self.ordered + 2 * self.discrete, np.arange(len(standardized))
        with one_blas_thread():
            for block in _blocks(np.arange(len(standardized)), len(standardized)):
                correlations = np.abs(standardized[block] @ standardized[: block[-1] + 1].T)
                for i, row in zip(block, correlations, strict=True):
                    copies = (row[:i] >= _DUPLICATE_CORRELATION) & (kinds[:i] == kinds[i])
                    originals[i] = originals[copies.argmax()] if copies.any() else i
        return originals

    def distances_from(self, anchors: np.ndarray, columns: Any = slice(None)) -> np.ndarray:
        """Manhattan distances over `columns`, by (anchor, row)."""
        distances = np.zeros((len(anchors), self.values.shape[1]))
        _add_differences(self.values[columns], self.mean_difference[columns], anchors, distances)
        return distances


@kernel()
def _difference(first: float, second: float, if_missing: float) -> float:
    difference = abs(first - second)
    return if_missing if difference != difference else (difference if difference < 1.0 else 1.0)


@kernel()
def _fill_differences(
    values: np.ndarray, if_missing: float, first: np.ndarray, second: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(out)):
        out[i] = _difference(values[np.uint64(first[i])], values[np.uint64(second[i])], if_missing)


@kernel()
def _add_differences(
    values: np.ndarray, mean_difference: np.ndarray, anchors: np.ndarray, distances: np.ndarray
) -> None:
    """Add each column's differences to `distances`, in tiles that stay in the CPU cache."""
    for start in range(0, values.shape[1], _TILE_ROWS):
        for strip in range(0, len(values), _TILE_COLUMNS):
            for a in range(len(anchors)):
                total = distances[a, start : start + _TILE_ROWS]
                for column in range(strip, min(strip + _TILE_COLUMNS, len(values))):
                    run = values[column, start : start + _TILE_ROWS]
                    own = values[column, anchors[a]]
                    if_missing = mean_difference[column]
                    for i in range(len(total)):
                        total[i] += _difference(run[i], own, if_missing)


def _blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    """Split `rows` so that a matrix of one block by `width` has about `_BLOCK_CELLS` cells."""
    return np.array_split(rows, min(len(rows), len(rows) * width // _BLOCK_CELLS + 1))


def _nearest(distances: np.ndarray, count: int) -> np.ndarray:
    count = min(count, distances.shape[1])
    return distances.argpartition(count - 1, axis=1)[:, :count]


def _relief(
    differences: Differences,
    groups: np.ndarray,
    weigh: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Sum each column's weighted differences between anchors and their neighbours in each group.

    `weigh(first, second)` gives the weight of each (anchor, neighbour) pair.

    With few columns, neighbours always agree on a category or boolean, however informative it is.
    Each such column is therefore scored on the neighbours by the other columns. Near duplicates
    count once in the distance, or neighbours would agree on them so well that they would score
    below noise.
    """
    order = groups.argsort(kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    anchors = order[
        np.linspace(0, len(order) - 1, min(len(order), _MAX_ANCHORS)).round().astype(int)
    ]
    originals = differences.originals()
    distinct = np.unique(originals)
    distance_columns = distinct if len(distinct) < len(originals) else slice(None)
    discrete = distinct[differences.discrete[distinct]]
    left_out_columns = discrete if len(discrete) <= _MAX_DISCRETE_COLUMNS else discrete[:0]
    pairs: list[list[np.ndarray]] = [[] for _ in range(1 + len(left_out_columns))]
    rng = np.random.default_rng(0)
    for block in _blocks(anchors, len(groups)):
        distances = differences.distances_from(block, distance_columns)
        # Break ties at random, or all anchors would pick the same few among equal rows.
        distances += _JITTER * rng.random(distances.shape)
        distances[np.arange(len(block)), block] = np.inf
        own = (differences.distances_from(block, slice(i, i + 1)) for i in left_out_columns)
        for collected, left_out in zip(pairs, itertools.chain([0], own), strict=True):
            rest = distances - left_out
            near = np.hstack([m[_nearest(rest.take(m, axis=1), _NEIGHBOURS)] for m in members])
            first = np.broadcast_to(block[:, None], near.shape)
            collected.append(np.stack([first, near])[:, first != near])
    scores = np.empty(len(differences.values))
    scored_columns = [
        np.arange(len(scores)),
        *(np.flatnonzero(originals == i) for i in left_out_columns),
    ]
    for collected, columns in zip(pairs, scored_columns, strict=True):
        first, second = np.ascontiguousarray(np.hstack(collected))
        weights = weigh(first, second)
        scores[columns] = [
            weights @ differences.between(i, first, second) for i in columns.tolist()
        ]
    # Categories differ by a full 1. Scale their scores down so that they do not outweigh numbers.
    mean_difference = differences.mean_difference[distinct]
    scores[~differences.ordered] *= (
        mean_difference[mean_difference > 0].mean() if mean_difference.any() else 1
    )
    return scores


def relief(sample: pa.Table, names: Sequence[str], target: str) -> np.ndarray:
    """ReliefF: how much more a column differs at the nearest misses than at the nearest hits.

    The classes must be of similar size in the sample. The rows of a smaller class lie further
    apart, even in noise columns.
    """
    classes = encode_classes(sample[target])[0]
    sizes = np.bincount(classes)

    def weigh(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        own, other = classes[first], classes[second]
        weights = np.where(own == other, -1, sizes[other] / (len(classes) - sizes[own]))
        return weights / np.minimum(_NEIGHBOURS, sizes[other] - (own == other))

    return _relief(Differences(sample, names), classes, weigh) / min(len(classes), _MAX_ANCHORS)


def regression_relief(sample: pa.Table, names: Sequence[str], target: str) -> np.ndarray:
    """RReliefF: a neighbour counts as a miss to the degree that its numeric target differs."""
    sample = sample.filter(np.isfinite(column_as_floats(sample, target)))
    values = _winsorize(column_as_floats(sample, target))
    require_varied_target(target, values)

    def weigh(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        misses = np.abs(values[first] - values[second]) / np.ptp(values)
        return misses / (misses.sum() or 1) - (1 - misses) / ((1 - misses).sum() or 1)

    return _relief(Differences(sample, names), np.zeros(len(values), np.int64), weigh)


def _row_pairs(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """All pairs of rows if there are few, and otherwise `_MAX_PAIRS` random pairs."""
    if rows * (rows - 1) <= 2 * _MAX_PAIRS:
        first, second = np.triu_indices(rows, 1)
        return first, second
    rng = np.random.default_rng(0)  # the sample itself is drawn by the user's seed
    first = np.arange(_MAX_PAIRS) * rows // _MAX_PAIRS
    return first, (first + rng.integers(1, rows, _MAX_PAIRS)) % rows


def _entropy(mismatches: Any, squares: Any, categories: int, numbers: int) -> float:
    """The total binary entropy of the similarities of pairs of rows.

    For each pair, `mismatches` counts the unequal categories and `squares` sums the squared
    differences of the numbers. `categories` and `numbers` count the columns of each kind. `squares`
    is overwritten, because allocating an array costs more than the logarithms do.
    """
    similarity = np.sqrt(np.maximum(squares, 0, out=squares), out=squares)
    similarity *= -1 / (similarity.mean() or 1)
    np.exp2(similarity, out=similarity)
    if categories:
        similarity *= numbers
        similarity += categories - mismatches
        similarity /= categories + numbers
    return total_binary_entropy(similarity)


def entropy_ranking(sample: pa.Table, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Rank columns by backward elimination, removing the one that changes the entropy least.

    Returns each column's position in the order of removal, and the change that its removal made.
    """
    if len(sample) < 2:
        raise DataError("The entropy ranking needs at least 2 rows, but there is only 1 sample.")
    differences, pairs = Differences(sample, names), _row_pairs(len(sample))
    squares = [np.square(differences.between(i, *pairs)) for i in range(len(names))]
    # Remove first the columns in which no rows differ, or nearly all do, as in an identifier.
    uninformative = [not s.any() or s.mean() > 1 - 1 / BINS for s in squares]
    removed, remaining = (
        np.flatnonzero(uninformative).tolist(),
        np.flatnonzero(np.logical_not(uninformative)).tolist(),
    )
    changes = np.where(uninformative, 0.0, np.nan)
    while len(remaining) > 1:
        sums, numbers = np.zeros((2, len(squares[0]))), int(differences.ordered[remaining].sum())
        for i in remaining:
            sums[int(differences.ordered[i])] += squares[i]
        categories = len(remaining) - numbers
        without = [
            _entropy(sums[0], sums[1] - squares[i], categories, numbers - 1)
            if differences.ordered[i]
            else _entropy(sums[0] - squares[i], sums[1].copy(), categories - 1, numbers)
            for i in remaining
        ]
        whole = _entropy(sums[0], sums[1], categories, numbers)
        change = np.abs(np.array(without) - whole) / sums.shape[1]
        weakest = change.argsort(kind="stable")[
            : len(remaining) // 10 if len(remaining) > _MAX_REMOVED_SINGLY else 1
        ]
        changes[np.take(remaining, weakest)] = change[weakest]
        removed += np.take(remaining, weakest).tolist()
        remaining = np.delete(remaining, weakest).tolist()
    return np.argsort(removed + remaining) + 1.0, changes


def neighbour_agreement(
    sample: pa.Table, names: Sequence[str], classes: np.ndarray, neighbours: int
) -> np.ndarray:
    """For each row, whether most of its nearest neighbours, by standardized columns, share its
    class.
    """
    points = np.stack([column_as_floats(sample, name) for name in names], axis=1)
    known = points == points
    points = np.where(
        known, points - np.nansum(points, axis=0) / np.maximum(known.sum(axis=0), 1), 0
    )
    points /= scales_for_magnitudes(np.abs(points).max(axis=0))
    points /= np.where(points.any(axis=0), points.std(axis=0), 1)
    half_norms, agree = np.square(points).sum(axis=1) / 2, np.empty(len(points), np.bool_)
    with one_blas_thread():
        for block in _blocks(np.arange(len(points)), len(points)):
            distances = points[block] @ points.T
            np.subtract(half_norms, distances, out=distances)
            distances[np.arange(len(block)), block] = np.inf
            near = _nearest(distances, min(neighbours, len(points) - 1))
            agree[block] = (classes[near] == classes[block, None]).mean(axis=1) > 0.5
    return agree
