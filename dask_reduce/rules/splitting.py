"""How C4.5 scores the tests of a node, and chooses one.

A column's known values come as *cells* in ascending order. A cell's key holds the value's code in
its high half, and in its low half a position in the arrays of classes and weights. A cell may be
one row or one entry of a histogram, so exact and binned growth score alike, at a cost that does
not depend on the number of classes.
"""

import math

import numpy as np

from dask_reduce.core.jit import kernel

#: Weights that differ by less than this are equal.
SMALL = 1e-6
#: What `score_test` gives: whether there is a test, its gain in bits a case, its gain ratio, and
#: for a threshold the codes on either side of it.
USABLE, GAIN, RATIO, BELOW, ABOVE = range(5)
POSITION = (1 << 32) - 1
#: A table for `score_test` that spares no logarithm.
NO_TABLE = np.zeros(1)

Score = tuple[float, float, float, float, float]


def best_threshold(
    counts: np.ndarray, min_cases: float, missing: float = 0.0
) -> tuple[int, float, float]:
    """C4.5's threshold for `counts[value, class]`, whose values ascend.

    Gives the first value of the right side (0 if no split is worthwhile), the gain after release
    8's penalty, and the gain ratio. `missing` is the weight of the cases without a value.

    >>> best_threshold(np.array([[4.0, 0], [4, 0], [0, 8]]), 2)
    (2, 0.9375, 0.9375)
    """
    score = score_counts(counts, True, counts.sum() + missing, min_cases)
    return int(score[ABOVE]), score[GAIN], score[RATIO]


def score_counts(counts: np.ndarray, ordered: bool, total: float, min_cases: float) -> Score:
    """`score_test` of a histogram, `counts[code, class]`."""
    codes, classes = np.nonzero(counts)
    keys = codes << 32 | np.arange(len(codes))
    cells = keys, classes.astype(np.int32), counts[codes, classes].astype(np.float64)
    scratch = np.empty((3, counts.shape[1]))
    return score_test(*cells, ordered, float(total), float(min_cases), NO_TABLE, scratch)


def xlogx_table(size: int) -> np.ndarray:
    """x log2(x) for the whole numbers up to `size`."""
    numbers = np.arange(size + 1.0)
    return numbers * np.log2(np.maximum(numbers, 1))


@kernel()
def _xlogx(x: float, table: np.ndarray) -> float:
    if x <= 0:
        return 0.0
    if x < len(table) and int(x) == x:
        return table[np.uint64(x)]
    return x * math.log2(x)


@kernel()
def _tie(total: float) -> float:
    """Gains this close are equal. It shrinks for large nodes, whose real gains can be tiny."""
    return min(SMALL, 0.01 / total)


@kernel()
def score_test(
    keys: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    ordered: bool,
    total: float,
    min_cases: float,
    table: np.ndarray,
    scratch: np.ndarray,
) -> Score:
    """The best threshold of an `ordered` column, or else the test with a branch for each code.

    `total` includes the cases without a value. `scratch` has three numbers for each class.
    """
    left, right, terms = scratch[0], scratch[1], scratch[2]
    for class_ in range(len(left)):
        left[class_] = right[class_] = 0.0
    known = 0.0
    for key in keys:
        cell = np.uint64(key & POSITION)
        right[np.uint32(classes[cell])] += weights[cell]
        known += weights[cell]
    # Entropies are in bits for all cases together. `purity` is the sum of x log x over the cells
    # of the table of branches by classes, and `sizes` that over the branches.
    purity = 0.0
    for class_ in range(len(left)):
        terms[class_] = _xlogx(right[class_], table)
        purity += terms[class_]
    before = _xlogx(known, table) - purity
    gain = sizes = size = 0.0
    below = above = choices = 0
    if ordered:
        least = 0.1 * known / len(left)
        least = (min_cases if least <= min_cases else max(min(least, 25.0), min_cases)) - SMALL
        margin = _tie(total) * total
        for i in range(len(keys) - 1):
            cell = np.uint64(keys[i] & POSITION)
            moved, weight = np.uint32(classes[cell]), weights[cell]
            left[moved] += weight
            right[moved] -= weight
            size += weight
            term = _xlogx(left[moved], table) + _xlogx(right[moved], table)
            purity += term - terms[moved]
            terms[moved] = term
            if keys[i] >> 32 != keys[i + 1] >> 32 and size >= least and known - size >= least:
                choices += 1
                both = _xlogx(size, table) + _xlogx(known - size, table)
                if before - (both - purity) > gain + margin:
                    gain, sizes = before - (both - purity), both
                    below, above = keys[i] >> 32, keys[i + 1] >> 32
        gain -= math.log2(max(choices, 1))
        if gain <= margin:
            return 0.0, 0.0, 0.0, 0.0, 0.0
    else:
        purity, first = 0.0, 0
        for i in range(len(keys)):
            cell = np.uint64(keys[i] & POSITION)
            left[classes[cell]] += weights[cell]
            size += weights[cell]
            if i + 1 == len(keys) or keys[i] >> 32 != keys[i + 1] >> 32:
                for j in range(first, i + 1):
                    class_ = classes[keys[j] & POSITION]
                    purity += _xlogx(left[class_], table)
                    left[class_] = 0.0
                sizes += _xlogx(size, table)
                choices += size >= min_cases - SMALL
                size, first = 0.0, i + 1
        if choices < 2:
            return 0.0, 0.0, 0.0, 0.0, 0.0
        gain = max(before - (sizes - purity), 0.0)
    spread = _xlogx(total, table) - sizes - _xlogx(total - known, table)
    return 1.0, gain / total, gain / spread if spread > SMALL else 0.0, float(below), float(above)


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
