"""How C4.5 scores the tests of a node, and chooses one.

Rows and histograms are both given as `SortedCells`, so exact and binned growth score alike.

Checks that a test is better than chance, where C4.5's own penalties are too weak.

Without them, noise gives a node hundreds of branches, or peels a few rows off it at each of
thousands of levels.
"""

import math
from typing import NamedTuple

import numpy as np

from dask_reduce.core.jit import kernel
from dask_reduce.stats.entropy import xlog2x

#: Weights that differ by less than this are equal.
SMALL = 1e-6
#: A `Score`: whether there is a test, its gain in bits a case, its gain ratio, and
#: for a threshold the codes on either side of it.
USABLE, GAIN, RATIO, BELOW, ABOVE = range(5)
#: For categories the last two are instead Pearson's statistic and its degrees of freedom.
CHI_SQUARE, FREEDOM = BELOW, ABOVE
POSITION = (1 << 32) - 1
#: A box has two corners to the power of the classes, so it saves work only for a few.
_MOST_BOXED = 5
_NO_TABLE = np.zeros(1)
_NO_TEST = 0.0, 0.0, 0.0, 0.0, 0.0

Score = tuple[float, float, float, float, float]


class SortedCells(NamedTuple):
    """A column's known values in ascending order. A cell is a row, or an entry of a histogram."""

    #: The value's code in the high half, and a `POSITION` in the next two arrays in the low half.
    keys: np.ndarray
    classes: np.ndarray
    weights: np.ndarray
    n_classes: int

    @classmethod
    def of(cls, counts: np.ndarray) -> "SortedCells":
        """Of a histogram, `counts[code, class]`."""
        codes, classes = np.nonzero(counts)
        keys, weights = codes << 32 | np.arange(len(codes)), counts[codes, classes]
        return cls(keys, classes.astype(np.int32), weights.astype(np.float64), counts.shape[1])


def score_counts(counts: np.ndarray, ordered: bool, total: float, min_cases: float) -> Score:
    """The score of a histogram, `counts[code, class]`."""
    cells, score = SortedCells.of(counts), score_threshold if ordered else score_branches
    return score(cells, float(total), float(min_cases), _NO_TABLE) if len(cells.keys) else _NO_TEST


@kernel()
def _tie(total: float) -> float:
    """Gains this close are equal. It shrinks for large nodes, whose real gains can be tiny."""
    return min(SMALL, 0.01 / total)


@kernel()
def _scored(
    gain: float, sizes: float, known: float, total: float, table: np.ndarray
) -> tuple[float, float]:
    """Gain a case, and gain ratio. The cases without a value count as one more branch."""
    spread = xlog2x(total, table) - sizes - xlog2x(total - known, table)
    return gain / total, gain / spread if spread > SMALL else 0.0


@kernel()
def _entropy_after(marks: np.ndarray, last: int, run: int, corner: int, table: np.ndarray) -> float:
    """Of a cut that has each class's cases up to the end of `run`, or else up to its start.

    Bit c of `corner` chooses the start for class c.
    """
    left = right = purity = 0.0
    for class_ in range(marks.shape[1]):
        own = marks[run - (corner & 1), class_]
        others, corner = marks[last, class_] - own, corner >> 1
        purity += xlog2x(own, table) + xlog2x(others, table)
        left, right = left + own, right + others
    return xlog2x(left, table) + xlog2x(right, table) - purity


@kernel()
def score_threshold(cells: SortedCells, total: float, min_cases: float, table: np.ndarray) -> Score:
    """The threshold of most gain. `total` includes the cases without a value.

    Logarithms are the cost, so the cells are first only counted, in runs. Entropy is concave in
    the class counts, so no cut inside a run beats the best corner of the box between its ends.
    Most runs can be passed over for that reason, and the result is still exact.
    """
    keys, classes, weights, width = cells
    span = len(keys) + 1
    if width <= _MOST_BOXED:
        span = int(4 + math.sqrt(len(keys)) / 12) << width
    # At the end of each run: the class counts so far; its last cell, and its number of values.
    marks = np.zeros((len(keys) // span + 2, width))
    ends, sizes = np.zeros((len(marks), 2), np.int64), np.zeros(len(marks))
    left, terms = np.zeros(width), np.zeros(width)
    runs, values, ends_only = np.int64(0), 0, np.int64(0)
    final = len(keys) - 1
    due = min(span - 1, final)
    for i in range(len(keys)):
        cell = np.uint64(keys[i] & POSITION)
        left[np.uint32(classes[cell])] += weights[cell]
        last = (keys[i] >> 32 != keys[np.uint64(min(i + 1, final))] >> 32) | (i == final)
        values += last
        if i >= due and last:
            runs += 1
            for class_ in range(width):
                marks[runs, class_] = left[class_]
                sizes[runs] += left[class_]
            ends[runs, 0], ends[runs, 1] = i + 1, values
            values, due = 0, min(i + span, final)
    known, margin = sizes[runs], _tie(total) * total
    least = max(min(0.1 * known / width, 25.0), min_cases) - SMALL
    # Entropies are in bits for all cases together.
    before = best = reachable = _entropy_after(marks, runs, runs, ends_only, table)
    for run in range(1, runs):
        if least <= sizes[run] <= known - least:
            reachable = min(reachable, _entropy_after(marks, runs, run, ends_only, table))
    choices, chosen, on_left = 0, 0, 0.0
    for run in range(1, runs + 1):
        start, stop, size = ends[run - 1, 0], ends[run, 0], sizes[run - 1]
        if ends[run, 1] == 1:
            if run < runs and least <= sizes[run] <= known - least:
                choices += 1
                after = _entropy_after(marks, runs, run, ends_only, table)
                if after < best - margin:
                    best, chosen, on_left = after, stop, sizes[run]
            continue
        if run < runs and least <= size and sizes[run] <= known - least:
            bar, corner = min(best - margin, reachable + 4 * margin), ends_only
            while corner < 1 << width and _entropy_after(marks, runs, run, corner, table) >= bar:
                corner += 1
            if corner == 1 << width:
                choices += ends[run, 1]
                continue
        purity = 0.0
        for class_ in range(width):
            own = left[class_] = marks[run - 1, class_]
            terms[class_] = xlog2x(own, table) + xlog2x(marks[runs, class_] - own, table)
            purity += terms[class_]
        for i in range(start, min(stop, final)):
            cell = np.uint64(keys[i] & POSITION)
            moved = np.uint32(classes[cell])
            left[moved] += weights[cell]
            size += weights[cell]
            term = xlog2x(left[moved], table) + xlog2x(marks[runs, moved] - left[moved], table)
            purity += term - terms[moved]
            terms[moved] = term
            if keys[i] >> 32 != keys[i + 1] >> 32 and least <= size <= known - least:
                choices += 1
                after = xlog2x(size, table) + xlog2x(known - size, table) - purity
                if after < best - margin:
                    best, chosen, on_left = after, i + 1, size
    gain = before - best - math.log2(max(choices, 1))
    if gain <= margin:
        return _NO_TEST
    both = xlog2x(on_left, table) + xlog2x(known - on_left, table)
    gain, ratio = _scored(gain, both, known, total, table)
    return 1.0, gain, ratio, float(keys[chosen - 1] >> 32), float(keys[chosen] >> 32)


@kernel()
def score_branches(cells: SortedCells, total: float, min_cases: float, table: np.ndarray) -> Score:
    """The test with a branch for each code."""
    keys, classes, weights, width = cells
    totals, own = np.zeros(width), np.zeros(width)
    for key in keys:
        totals[classes[key & POSITION]] += weights[key & POSITION]
    known = purity = sizes = size = squares = 0.0
    branches = large = first = present = 0
    for weight in totals:
        known, purity, present = (
            known + weight,
            purity - xlog2x(weight, table),
            present + int(weight > 0),
        )
    for i in range(len(keys)):
        cell = np.uint64(keys[i] & POSITION)
        own[classes[cell]] += weights[cell]
        size += weights[cell]
        if i + 1 == len(keys) or keys[i] >> 32 != keys[i + 1] >> 32:
            for j in range(first, i + 1):
                class_ = classes[keys[j] & POSITION]
                if own[class_] > 0:
                    purity += xlog2x(own[class_], table)
                    squares += own[class_] / size * own[class_] / totals[class_]
                    own[class_] = 0.0
            sizes += xlog2x(size, table)
            branches, large = branches + 1, large + (size >= min_cases - SMALL)
            size, first = 0.0, i + 1
    if large < 2:
        return _NO_TEST
    gain = max(xlog2x(known, table) - sizes + purity, 0.0)
    gain, ratio = _scored(gain, sizes, known, total, table)
    return 1.0, gain, ratio, known * (squares - 1), (branches - 1.0) * (present - 1)


@kernel()
def choose_test(scores: np.ndarray, typical: np.ndarray, total: float) -> int:
    """The column of highest gain ratio among those of at least average gain, or -1.

    Only `typical` columns make the average: one with very many categories would inflate it.
    """
    gains, tests = 0.0, 0
    for column in range(len(scores)):
        if scores[column, USABLE] and typical[column]:
            gains += scores[column, GAIN]
            tests += 1
    best, ratio = -1, 0.0
    for column in range(len(scores) if tests else 0):
        enough = scores[column, GAIN] >= gains / tests - 1e-3
        if enough and scores[column, RATIO] > ratio + _tie(total):
            best, ratio = column, scores[column, RATIO]
    return best


#: What a column is checked as.
FEW_CATEGORIES, MANY_CATEGORIES, ORDERED = range(3)
MOST_UNCHECKED_CATEGORIES = 20
_MOST_UNCHECKED_ROWS = 1000
_DEVIATIONS = 4


@kernel()
def drop_chance_tests(
    scores: np.ndarray, checks: np.ndarray, counts: np.ndarray, row_weight: float
) -> None:
    """`counts` are the node's, by class. `row_weight` is the weight of the average case's row.

    Heavy rows are no more evidence than light ones, so a large node is judged by its rows.
    """
    total, classes = 0.0, 0
    for weight in counts:
        total, classes = total + weight, classes + (weight > 0)
    large = total / row_weight > _MOST_UNCHECKED_ROWS
    unit = row_weight if large else 1.0
    for column in range(len(scores)):
        score = scores[column]
        if checks[column] == MANY_CATEGORIES:
            freedom = score[FREEDOM]
            if score[CHI_SQUARE] / unit < freedom + _DEVIATIONS * math.sqrt(2 * freedom):
                score[USABLE] = score[RATIO] = 0.0
        elif checks[column] == ORDERED and large:
            # Laurent and Massart's bound on a chi-square's tail, less what release 8 has charged
            # already. For two classes and unweighted rows, nothing is left.
            freedom, cuts = max(classes - 2.0, 0.0), math.log(total / unit)
            bar = freedom + 2 * math.sqrt(freedom * cuts) + 2 * cuts * (1 - 1 / unit)
            if math.log(4) * score[GAIN] * total / unit < bar:
                score[RATIO] = 0.0  # it still counts in the average gain, as in C4.5
