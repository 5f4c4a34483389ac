"""How C4.5 scores the tests of a node, and chooses one.

Both rows and histograms are scored as `SortedCells`, so exact and binned growth agree.
`drop_chance_tests` adds significance checks where C4.5's own penalties are too weak. Without them,
noise gives a node hundreds of branches, or splits off a few rows at each of thousands of levels.
"""

import math
from typing import NamedTuple

import numpy as np

from dask_reduce.core.jit import kernel
from dask_reduce.stats.entropy import xlog2x

#: Weights that differ by less than this are equal.
EPSILON = 1e-6
#: The fields of a `Score`: whether there is a test, its gain in bits per case, its gain ratio, and
#: for a threshold the codes on either side of it.
USABLE, GAIN, RATIO, BELOW, ABOVE = range(5)
#: For categories the last two are instead Pearson's statistic and its degrees of freedom.
CHI_SQUARE, FREEDOM = BELOW, ABOVE
#: The mask for the low half of a key in `SortedCells`.
POSITION = (1 << 32) - 1
#: The bound in `score_threshold` checks 2**classes corners, so it pays only up to this many
#: classes.
_MAX_BOUNDED_CLASSES = 5
_NO_TABLE = np.zeros(1)
_NO_TEST = 0.0, 0.0, 0.0, 0.0, 0.0

Score = tuple[float, float, float, float, float]


class SortedCells(NamedTuple):
    """A column's known values in ascending order. A cell is a row, or an entry of a histogram."""

    #: The value's code in the high 32 bits, and an index into the next two arrays in the low 32.
    keys: np.ndarray
    classes: np.ndarray
    weights: np.ndarray
    n_classes: int

    @classmethod
    def from_counts(cls, counts: np.ndarray) -> "SortedCells":
        """Return the non-zero cells of a histogram, `counts[code, class]`."""
        codes, classes = np.nonzero(counts)
        keys, weights = codes << 32 | np.arange(len(codes)), counts[codes, classes]
        return cls(keys, classes.astype(np.int32), weights.astype(np.float64), counts.shape[1])


def score_counts(counts: np.ndarray, ordered: bool, total: float, min_cases: float) -> Score:
    """Score the best test on one column from its histogram, `counts[code, class]`."""
    cells, score = SortedCells.from_counts(counts), score_threshold if ordered else score_branches
    return score(cells, float(total), float(min_cases), _NO_TABLE) if len(cells.keys) else _NO_TEST


@kernel()
def _gain_tolerance(total: float) -> float:
    """Return the tolerance for equal gains. It shrinks for large nodes, whose gains are tiny."""
    return min(EPSILON, 0.01 / total)


@kernel()
def _gain_and_ratio(
    gain: float, sizes: float, known: float, total: float, xlogx: np.ndarray
) -> tuple[float, float]:
    """Return the gain per case and the gain ratio. Missing values count as one more branch."""
    split_info = xlog2x(total, xlogx) - sizes - xlog2x(total - known, xlogx)
    return gain / total, gain / split_info if split_info > EPSILON else 0.0


@kernel()
def _entropy_after(
    prefix_counts: np.ndarray, last: int, run: int, corner: int, xlogx: np.ndarray
) -> float:
    """Return the total entropy after a cut at one corner of a run's box of class counts.

    The left side has each class's cases up to the end of `run`, or up to its start if that class's
    bit is set in `corner`.
    """
    left = right = purity = 0.0
    for class_ in range(prefix_counts.shape[1]):
        own = prefix_counts[run - (corner & 1), class_]
        others, corner = prefix_counts[last, class_] - own, corner >> 1
        purity += xlog2x(own, xlogx) + xlog2x(others, xlogx)
        left, right = left + own, right + others
    return xlog2x(left, xlogx) + xlog2x(right, xlogx) - purity


@kernel()
def score_threshold(cells: SortedCells, total: float, min_cases: float, xlogx: np.ndarray) -> Score:
    """Score the threshold of greatest gain. `total` includes the cases without a value.

    Logarithms dominate the time, so the cells are first only counted, in runs. The class counts at
    the two ends of a run span a box. Entropy is concave in those counts, so no cut inside the run
    beats the box's best corner. That bound skips most runs, and the result is still exact.
    """
    keys, classes, weights, n_classes = cells
    span = len(keys) + 1
    if n_classes <= _MAX_BOUNDED_CLASSES:
        span = int(4 + math.sqrt(len(keys)) / 12) << n_classes
    # At the end of each run: the class counts so far; its last cell, and its number of values.
    prefix_counts = np.zeros((len(keys) // span + 2, n_classes))
    ends, sizes = np.zeros((len(prefix_counts), 2), np.int64), np.zeros(len(prefix_counts))
    left, terms = np.zeros(n_classes), np.zeros(n_classes)
    runs, values, ends_only = np.int64(0), 0, np.int64(0)
    final = len(keys) - 1
    run_end = min(span - 1, final)
    for i in range(len(keys)):
        cell = np.uint64(keys[i] & POSITION)
        left[np.uint32(classes[cell])] += weights[cell]
        last = (keys[i] >> 32 != keys[np.uint64(min(i + 1, final))] >> 32) | (i == final)
        values += last
        if i >= run_end and last:
            runs += 1
            for class_ in range(n_classes):
                prefix_counts[runs, class_] = left[class_]
                sizes[runs] += left[class_]
            ends[runs, 0], ends[runs, 1] = i + 1, values
            values, run_end = 0, min(i + span, final)
    known, margin = sizes[runs], _gain_tolerance(total) * total
    min_side = max(min(0.1 * known / n_classes, 25.0), min_cases) - EPSILON
    # Entropies are in bits for all cases together.
    before = best = reachable = _entropy_after(prefix_counts, runs, runs, ends_only, xlogx)
    for run in range(1, runs):
        if min_side <= sizes[run] <= known - min_side:
            reachable = min(reachable, _entropy_after(prefix_counts, runs, run, ends_only, xlogx))
    choices, chosen, on_left = 0, 0, 0.0
    for run in range(1, runs + 1):
        start, stop, size = ends[run - 1, 0], ends[run, 0], sizes[run - 1]
        if ends[run, 1] == 1:
            if run < runs and min_side <= sizes[run] <= known - min_side:
                choices += 1
                after = _entropy_after(prefix_counts, runs, run, ends_only, xlogx)
                if after < best - margin:
                    best, chosen, on_left = after, stop, sizes[run]
            continue
        if run < runs and min_side <= size and sizes[run] <= known - min_side:
            bound, corner = min(best - margin, reachable + 4 * margin), ends_only
            while (
                corner < 1 << n_classes
                and _entropy_after(prefix_counts, runs, run, corner, xlogx) >= bound
            ):
                corner += 1
            if corner == 1 << n_classes:
                choices += ends[run, 1]
                continue
        purity = 0.0
        for class_ in range(n_classes):
            own = left[class_] = prefix_counts[run - 1, class_]
            terms[class_] = xlog2x(own, xlogx) + xlog2x(prefix_counts[runs, class_] - own, xlogx)
            purity += terms[class_]
        for i in range(start, min(stop, final)):
            cell = np.uint64(keys[i] & POSITION)
            moved = np.uint32(classes[cell])
            left[moved] += weights[cell]
            size += weights[cell]
            term = xlog2x(left[moved], xlogx) + xlog2x(
                prefix_counts[runs, moved] - left[moved], xlogx
            )
            purity += term - terms[moved]
            terms[moved] = term
            if keys[i] >> 32 != keys[i + 1] >> 32 and min_side <= size <= known - min_side:
                choices += 1
                after = xlog2x(size, xlogx) + xlog2x(known - size, xlogx) - purity
                if after < best - margin:
                    best, chosen, on_left = after, i + 1, size
    # Release 8 charges log2 of the number of thresholds that could have been chosen.
    gain = before - best - math.log2(max(choices, 1))
    if gain <= margin:
        return _NO_TEST
    both = xlog2x(on_left, xlogx) + xlog2x(known - on_left, xlogx)
    gain, ratio = _gain_and_ratio(gain, both, known, total, xlogx)
    return 1.0, gain, ratio, float(keys[chosen - 1] >> 32), float(keys[chosen] >> 32)


@kernel()
def score_branches(cells: SortedCells, total: float, min_cases: float, xlogx: np.ndarray) -> Score:
    """Score the multiway test that has a branch for each category."""
    keys, classes, weights, n_classes = cells
    totals, own = np.zeros(n_classes), np.zeros(n_classes)
    for key in keys:
        totals[classes[key & POSITION]] += weights[key & POSITION]
    known = purity = sizes = size = squares = 0.0
    branches = large = first = present = 0
    for weight in totals:
        known += weight
        purity -= xlog2x(weight, xlogx)
        present += int(weight > 0)
    for i in range(len(keys)):
        cell = np.uint64(keys[i] & POSITION)
        own[classes[cell]] += weights[cell]
        size += weights[cell]
        if i + 1 == len(keys) or keys[i] >> 32 != keys[i + 1] >> 32:
            for j in range(first, i + 1):
                class_ = classes[keys[j] & POSITION]
                if own[class_] > 0:
                    purity += xlog2x(own[class_], xlogx)
                    squares += own[class_] / size * own[class_] / totals[class_]
                    own[class_] = 0.0
            sizes += xlog2x(size, xlogx)
            branches, large = branches + 1, large + (size >= min_cases - EPSILON)
            size, first = 0.0, i + 1
    if large < 2:
        return _NO_TEST
    gain = max(xlog2x(known, xlogx) - sizes + purity, 0.0)
    gain, ratio = _gain_and_ratio(gain, sizes, known, total, xlogx)
    return 1.0, gain, ratio, known * (squares - 1), (branches - 1.0) * (present - 1)


@kernel()
def choose_test(scores: np.ndarray, typical: np.ndarray, total: float) -> int:
    """Return the column of highest gain ratio among those of at least average gain, or -1.

    Only `typical` columns count in the average. One with very many categories would inflate it.
    """
    gains, tests = 0.0, 0
    for column in range(len(scores)):
        if scores[column, USABLE] and typical[column]:
            gains += scores[column, GAIN]
            tests += 1
    best, ratio = -1, 0.0
    for column in range(len(scores) if tests else 0):
        enough = scores[column, GAIN] >= gains / tests - 1e-3
        if enough and scores[column, RATIO] > ratio + _gain_tolerance(total):
            best, ratio = column, scores[column, RATIO]
    return best


#: The kinds of column for `drop_chance_tests`. A column of few categories is not checked.
FEW_CATEGORIES, MANY_CATEGORIES, ORDERED = range(3)
MAX_UNCHECKED_CATEGORIES = 20
_MAX_UNCHECKED_ROWS = 1000
_DEVIATIONS = 4


@kernel()
def drop_chance_tests(
    scores: np.ndarray, checks: np.ndarray, counts: np.ndarray, row_weight: float
) -> None:
    """Zero the gain ratio, in place, of each test that is no better than chance.

    `counts` is the node's weight by class, and `row_weight` the weight of the average case's row. A
    heavy row is no more evidence than a light one, so a large node's statistics count rows.
    """
    total, classes = 0.0, 0
    for weight in counts:
        total, classes = total + weight, classes + (weight > 0)
    large = total / row_weight > _MAX_UNCHECKED_ROWS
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
