"""The rows of one node, when they are in memory: ordering them, and finding their best test."""

from typing import Any, NamedTuple

import numpy as np

from dask_reduce.core.jit import kernel, leading_zeros
from dask_reduce.rules.chance import drop_chance_tests
from dask_reduce.rules.pruning import Settings
from dask_reduce.rules.splitting import (
    ABOVE,
    BELOW,
    Cells,
    choose_test,
    score_branches,
    score_threshold,
)

CATEGORY, WHOLE, FLOAT = range(3)
_MOST_BITS = 11
_FEW = 24


class Ranked(NamedTuple):
    """A table whose ordered values are replaced by their ranks."""

    #: By column and row.
    codes: np.ndarray
    #: The bits of the value that each rank stands for, by column and rank.
    values: np.ndarray
    kinds: np.ndarray
    typical: np.ndarray
    checks: np.ndarray
    row_weight: float
    classes: np.ndarray
    n_classes: int
    xlogx: np.ndarray


class Space(NamedTuple):
    """Working memory that all nodes of a subtree share."""

    keys: np.ndarray
    spare: np.ndarray
    counters: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    #: The node's weight by class.
    tally: np.ndarray

    @classmethod
    def of(cls, table: Ranked) -> "Space":
        columns, rows = table.codes.shape
        return cls(
            np.empty(rows, np.int64),
            np.empty(rows, np.int64),
            np.empty(1 << _MOST_BITS, np.uint32),
            np.empty(rows, np.int32),
            np.empty((columns, 5)),
            np.empty(table.n_classes),
        )


@kernel()
def cells_in_order(codes: np.ndarray, cut: int, rows: np.ndarray, space: Space) -> np.ndarray:
    """The keys of the rows that have a value, by code; or given a `cut`, by their side of it.

    Sorting ranks at each node is nearly as fast as keeping each column sorted, in far less memory.
    """
    keys, spare, counters = space.keys, space.spare, space.counters
    size, low, high = 0, 1 << 31, 0
    for i in range(len(rows)):
        code: Any = np.int64(codes[np.uint32(rows[i])])
        known = code >= 0
        code = np.int64(code > cut) if cut >= 0 else code
        keys[np.uint64(size)] = code << 32 | i
        size += known
        low, high = min(low, code if known else low), max(high, code)
    if size <= _FEW:
        for i in range(1, size):
            key, j = keys[i], i
            while j and keys[j - 1] > key:
                keys[j] = keys[j - 1]
                j -= 1
            keys[j] = key
    elif low < high:
        bits = 64 - leading_zeros(np.uint64(high - low))
        passes = -(-bits // min(_MOST_BITS, 65 - leading_zeros(np.uint64(size))))
        width = -(-bits // passes)
        mask, least = (1 << width) - 1, low << 32
        for shift in range(32, 32 + bits, width):
            for digit in range(mask + 1):
                counters[digit] = 0
            for i in range(size):
                counters[np.uint64((keys[i] - least) >> shift & mask)] += 1
            free = 0
            for digit in range(mask + 1):
                counters[digit], free = free, free + counters[digit]
            for i in range(size):
                place = np.uint64((keys[i] - least) >> shift & mask)
                spare[counters[place]] = keys[i]
                counters[place] += 1
            keys, spare = spare, keys
    return keys[:size]


@kernel()
def best_test(
    table: Ranked,
    rows: np.ndarray,
    weights: np.ndarray,
    total: float,
    settings: Settings,
    space: Space,
) -> tuple[int, int]:
    """The column to test or -1, and the rank of its threshold or -1."""
    min_cases = settings.min_cases
    for i in range(len(rows)):
        space.classes[i] = table.classes[rows[i]]
    for column in range(len(table.codes)):
        keys = cells_in_order(table.codes[column], np.int64(-1), rows, space)
        cells = Cells(keys, space.classes, weights, table.n_classes)
        if table.kinds[column] == CATEGORY:
            score = score_branches(cells, total, min_cases, table.xlogx)
        else:
            score = score_threshold(cells, total, min_cases, table.xlogx)
        for i in range(len(score)):
            space.scores[column, i] = score[i]
    if settings.chance_check:
        drop_chance_tests(space.scores, table.checks, space.tally, table.row_weight)
    column = choose_test(space.scores, table.typical, total)
    if column < 0 or table.kinds[column] == CATEGORY:
        return column, -1
    # The threshold is the table's greatest value that is not past the middle of the gap.
    below, above = int(space.scores[column, BELOW]), int(space.scores[column, ABOVE])
    whole = table.values[column]
    half = np.uint64(whole[above] - whole[below]) >> np.uint64(1)
    low, high = np.int64(whole[below]).view(np.float64), np.int64(whole[above]).view(np.float64)
    middle = low + (high / 2 - low / 2) * (1 + 1e-9)
    first = below
    while above - below > 1:
        rank = (below + above) >> 1
        if table.kinds[column] == WHOLE:
            inside = np.uint64(whole[rank] - whole[first]) <= half
        else:
            inside = np.int64(whole[rank]).view(np.float64) <= middle
        below, above = (rank, above) if inside else (below, rank)
    return column, below
