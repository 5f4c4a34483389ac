"""Growing and pruning a subtree whose rows are in memory. Start at `grow_subtree`.

Growth is depth first, on an explicit stack. A node's rows are a range of one array, which is
reordered in place. Rows that lack the tested value follow the branch being visited, with their
weights scaled, and then move on to the next branch.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dask_reduce.core.jit import kernel, leading_zeros
from dask_reduce.tree.attributes import MISSING
from dask_reduce.tree.nodes import LEAF, Tree
from dask_reduce.tree.prune import (
    CUT,
    RAISE,
    TreeSettings,
    expected_errors,
    may_split,
    pruning_decision,
)
from dask_reduce.tree.split import (
    ABOVE,
    BELOW,
    EPSILON,
    MANY_CATEGORIES,
    POSITION,
    SortedCells,
    choose_test,
    drop_chance_tests,
    score_branches,
    score_threshold,
)

#: The kinds of column in a `Ranked` table.
CATEGORY, INTEGER, FLOAT = range(3)
#: The widest digit of the radix sort, and the most keys that insertion sort takes instead.
_MAX_RADIX_BITS, _MAX_INSERTION_SORT = 11, 24


class Ranked(NamedTuple):
    """A table whose ordered values are replaced by their ranks."""

    #: `codes[column, row]` is a rank or a category's code, or `MISSING`.
    codes: np.ndarray
    #: `values[column, rank]` holds the 64 bits of the value that has that rank.
    values: np.ndarray
    kinds: np.ndarray
    #: The next three fields copy the `Training` properties of the same names.
    typical: np.ndarray
    checks: np.ndarray
    row_weight: float
    classes: np.ndarray
    n_classes: int
    xlogx: np.ndarray


class Workspace(NamedTuple):
    """Scratch arrays that all nodes of a subtree share."""

    keys: np.ndarray
    spare: np.ndarray
    counters: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    #: The node's weight by class.
    tally: np.ndarray

    @classmethod
    def for_table(cls, table: Ranked) -> "Workspace":
        columns, rows = table.codes.shape
        return cls(
            np.empty(rows, np.int64),
            np.empty(rows, np.int64),
            np.empty(1 << _MAX_RADIX_BITS, np.uint32),
            np.empty(rows, np.int32),
            np.empty((columns, 5)),
            np.empty(table.n_classes),
        )


@kernel()
def _sorted_keys(codes: np.ndarray, cut: int, rows: np.ndarray, space: Workspace) -> np.ndarray:
    """Return `SortedCells` keys for the rows that have a value.

    They are sorted by code, or if `cut` is not negative, by their side of it. A radix sort at each
    node is nearly as fast as keeping every column sorted, and takes far less memory.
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
    if size <= _MAX_INSERTION_SORT:
        for i in range(1, size):
            key, j = keys[i], i
            while j and keys[j - 1] > key:
                keys[j] = keys[j - 1]
                j -= 1
            keys[j] = key
    elif low < high:
        bits = 64 - leading_zeros(np.uint64(high - low))
        passes = -(-bits // min(_MAX_RADIX_BITS, 65 - leading_zeros(np.uint64(size))))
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
def _best_test(
    table: Ranked,
    rows: np.ndarray,
    weights: np.ndarray,
    total: float,
    settings: TreeSettings,
    space: Workspace,
) -> tuple[int, int]:
    """Return the column to test (or -1), and the rank of its threshold (or -1)."""
    min_cases = settings.min_cases
    for i in range(len(rows)):
        space.classes[i] = table.classes[rows[i]]
    for column in range(len(table.codes)):
        keys = _sorted_keys(table.codes[column], np.int64(-1), rows, space)
        cells = SortedCells(keys, space.classes, weights, table.n_classes)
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
        if table.kinds[column] == INTEGER:
            inside = np.uint64(whole[rank] - whole[first]) <= half
        else:
            inside = np.int64(whole[rank]).view(np.float64) <= middle
        below, above = (rank, above) if inside else (below, rank)
    return column, below


def _record_dtype(whole: str, real: str) -> np.dtype:
    fields = [(name, np.int64) for name in whole.split()]
    return np.dtype(fields + [(name, np.float64) for name in real.split()])


#: A node's children form a linked list, in descending order of branch. The root is nobody's child,
#: so 0 ends a list. `cut` is a threshold's rank, and `expected` the pessimistic errors.
_NODE = _record_dtype("parent branch column cut child sibling rows", "total expected")
#: A stack frame. `start:end` are the node's rows, and `cursor:stop` the rows with a value in the
#: branch being visited. `errors` and `made` are training errors as a leaf and as a subtree.
#: `as_leaf`, `as_is` and `as_branch` are the pessimistic errors that `pruning_decision` compares.
_VISIT = _record_dtype(
    "node start end purpose stage cursor stop missing aside previous largest nodes_before",
    "known most errors made as_leaf as_is as_branch",
)
#: The purpose of a visit. `_GROW` grows a new node. `_REFILL` recounts a raised branch with its new
#: rows. `_TRY` estimates the errors of raising a branch, and changes nothing.
_GROW, _REFILL, _TRY = range(3)
#: The stages of a visit: count the rows and choose a test, visit each branch, prune, and return.
_ENTER, _BRANCHES, _DECIDE, _LEAVE = range(4)


class _Work(NamedTuple):
    """The state of `_grow`, which returns when an array is full and resumes with longer ones."""

    nodes: np.ndarray
    counts: np.ndarray
    visits: np.ndarray
    #: A stack of the rows that lack an open visit's tested value, with their unscaled weights.
    aside: np.ndarray
    aside_weights: np.ndarray

    def with_room(self, size: int, top: int, rows: int) -> "_Work":
        aside = self.visits["aside"][top] + rows
        lengths = size + 1, size + 1, top + 2, aside, aside
        return _Work(*map(_extended, self, lengths))


def _extended(array: np.ndarray, length: int) -> np.ndarray:
    if len(array) >= length:
        return array
    longer = np.zeros((max(2 * length, 256), *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


def grow_subtree(
    table: Ranked, rows: np.ndarray, weights: np.ndarray, settings: TreeSettings, space: Workspace
) -> Tree:
    """Return the pruned tree for some rows of a table. Reorders `rows` and `weights` in place."""
    root, visit = np.zeros(1, _NODE), np.zeros(1, _VISIT)
    root["parent"] = root["column"] = root["cut"] = -1
    visit["end"] = len(rows)
    work = _Work(root, np.zeros((1, table.n_classes)), visit, rows[:0], weights[:0])
    size, top = 1, 0
    while top >= 0:
        work = work.with_room(size, top, len(rows))
        size, top = _grow(table, rows, weights, settings, space, work, size, top)
    nodes = work.nodes[:size]
    column = nodes["column"].copy()
    threshold = np.where(nodes["cut"] >= 0, table.values[column, nodes["cut"]], 0)
    return Tree(nodes["parent"], nodes["branch"], column, threshold, work.counts[:size]).compacted()


@kernel()
def _grow(
    table: Ranked,
    rows: np.ndarray,
    weights: np.ndarray,
    settings: TreeSettings,
    space: Workspace,
    work: _Work,
    size: int,
    top: int,
) -> tuple[int, int]:
    """Run visits until the tree is done or `work` is full.

    Returns the number of nodes, and the top of the stack, which is -1 once the tree is done.
    """
    (nodes, counts, visits, aside, aside_weights), tally = work, space.tally
    while top >= 0 and size < len(nodes) and top + 1 < len(visits):
        if visits[top].aside + len(rows) > len(aside):
            break
        visit = visits[top]
        node = nodes[visit.node]
        own, own_weights = rows[visit.start : visit.end], weights[visit.start : visit.end]
        spare, spare_weights = aside[visit.aside :], aside_weights[visit.aside :]
        below, start, end, purpose = -1, visit.start, visit.end, visit.purpose

        if visit.stage == _ENTER:
            total, errors = _count_classes(table.classes, own, own_weights, tally)
            visit.errors, visit.as_is, visit.as_branch = errors, 0.0, math.inf
            visit.as_leaf = expected_errors(total, errors, settings)
            visit.stage, visit.nodes_before = _LEAVE, size
            # In a `_TRY` visit, node 0 marks a branch that does not exist.
            exists = visit.node > 0 or top == 0
            # A node only ever gains rows, so the same number means the same rows.
            if exists and node.rows == len(own) and abs(node.total - total) < 1e-9:
                visit.as_is = node.expected
                continue
            if purpose != _TRY:
                node.rows, node.total = len(own), total
                for class_ in range(len(tally)):
                    counts[visit.node, class_] = tally[class_]
            if purpose == _GROW and may_split(total, errors, top, settings):
                test = _best_test(table, own, own_weights, total, settings, space)
                node.column, node.cut = test
            if not exists or node.column == LEAF:
                visit.as_is = visit.as_leaf
                visit.made = errors
                continue
            codes = table.codes[node.column]
            keys = _sorted_keys(codes, node.cut, own, space)
            known = len(keys)
            visit.known = _sort_rows(codes, keys, own, own_weights, spare, spare_weights)
            visit.cursor = visit.stop = start + known
            visit.missing, visit.previous, visit.most = len(own) - known, 0, -1.0
            visit.stage = _BRANCHES

        elif visit.stage == _BRANCHES:
            codes = table.codes[node.column]
            if visit.missing and visit.cursor < visit.stop:
                stop = visit.stop + visit.missing
                _restore_missing(codes, rows, weights, visit.cursor, stop, spare, spare_weights)
            visit.stop = visit.cursor
            if visit.cursor == start:
                visit.stage = _LEAVE if purpose == _TRY else _DECIDE
                if purpose != _TRY and settings.raising and nodes[visit.largest].column != LEAF:
                    below, purpose = visit.largest, _TRY
            else:
                branch, visit.cursor, weight = _last_branch(
                    codes, node.cut, rows, weights, start, visit.stop
                )
                start, end = visit.cursor, visit.stop + visit.missing
                for i in range(visit.stop, end):
                    weights[i] *= weight / visit.known
                below = nodes[visit.previous].sibling if visit.previous else node.child
                if below and nodes[below].branch == branch:
                    visit.previous = below
                elif purpose == _TRY:
                    below = 0
                    # Raising must not fit branches that no check against chance has seen.
                    if settings.chance_check and table.checks[node.column] == MANY_CATEGORIES:
                        visit.as_is = math.inf
                else:
                    new = nodes[size]
                    new.branch, new.sibling, new.column, new.cut = branch, below, LEAF, -1
                    new.child = new.rows = 0
                    if visit.previous:
                        nodes[visit.previous].sibling = size
                    else:
                        node.child = size
                    visit.previous = below = size
                    size += 1
                if purpose != _TRY:
                    nodes[below].parent = visit.node
                if weight > visit.most + EPSILON:
                    visit.largest, visit.most = below, weight

        elif visit.stage == _DECIDE:
            saved = visit.errors - visit.made if purpose == _GROW else math.inf
            outcome = pruning_decision(saved, visit.as_leaf, visit.as_is, visit.as_branch, settings)
            visit.stage = _LEAVE
            if outcome == CUT:
                node.column, node.cut, node.child = LEAF, -1, 0
                visit.as_is, size = visit.as_leaf, visit.nodes_before
            elif outcome == RAISE:
                while node.child:
                    nodes[node.child].parent, node.child = -1, nodes[node.child].sibling
                raised = nodes[visit.largest]
                node.column, node.cut, node.child = raised.column, raised.cut, raised.child
                node.rows, visit.purpose, visit.stage = 0, _REFILL, _ENTER

        else:
            if purpose != _TRY:
                node.expected = visit.as_is
            top -= 1
            if top >= 0 and visits[top].stage == _DECIDE:
                visits[top].as_branch = visit.as_is
            elif top >= 0:
                visits[top].as_is += visit.as_is
                if visits[top].purpose == _GROW:
                    visits[top].made += visit.made

        if below >= 0:
            top += 1
            visits[top].aside = visit.aside + visit.missing
            visit = visits[top]
            visit.node, visit.start, visit.end, visit.purpose = below, start, end, purpose
            visit.stage, visit.made = _ENTER, 0.0
    return size, top


@kernel()
def _count_classes(
    classes: np.ndarray, rows: np.ndarray, weights: np.ndarray, tally: np.ndarray
) -> tuple[float, float]:
    """Fill `tally` with each class's weight. Return the total and the errors as a leaf."""
    for class_ in range(len(tally)):
        tally[class_] = 0.0
    for i in range(len(rows)):
        tally[np.uint32(classes[np.uint32(rows[i])])] += weights[i]
    total = most = 0.0
    for weight in tally:
        total, most = total + weight, max(most, weight)
    return total, total - most


@kernel()
def _sort_rows(
    codes: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    aside: np.ndarray,
    aside_weights: np.ndarray,
) -> float:
    """Reorder rows by their `keys`, and return the weight of the rows that have one.

    Rows without a value go last, and are also copied to `aside`.
    """
    for i in range(len(rows)):
        aside[i], aside_weights[i] = rows[i], weights[i]
    known, missing = 0.0, 0
    for i in range(len(keys)):
        old = np.uint64(keys[i] & POSITION)
        rows[i], weights[i] = aside[old], aside_weights[old]
        known += weights[i]
    for i in range(len(rows) if len(keys) < len(rows) else 0):
        if codes[aside[i]] == MISSING:
            rows[len(keys) + missing] = aside[missing] = aside[i]
            weights[len(keys) + missing] = aside_weights[missing] = aside_weights[i]
            missing += 1
    return known


@kernel()
def _last_branch(
    codes: np.ndarray, cut: int, rows: np.ndarray, weights: np.ndarray, start: int, stop: int
) -> tuple[int, int, float]:
    """Return the last branch in sorted rows `start:stop`, its first index, and its weight."""
    code = np.int64(codes[rows[stop - 1]])
    branch = code if cut < 0 else np.int64(code > cut)
    lowest, weight = code if cut < 0 else branch * (cut + 1), 0.0
    while stop > start and codes[np.uint32(rows[np.uint64(stop - 1)])] >= lowest:
        stop -= 1
        weight += weights[np.uint64(stop)]
    return int(branch), stop, weight


@kernel()
def _restore_missing(
    codes: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    aside: np.ndarray,
    aside_weights: np.ndarray,
) -> None:
    """Move the rows without a value to the front of a finished branch, at their former weight."""
    free = stop
    for i in range(stop - 1, start - 1, -1):
        if codes[rows[i]] != MISSING:
            free -= 1
            rows[free], weights[free] = rows[i], weights[i]
    for i in range(free - start):
        rows[start + i], weights[start + i] = aside[i], aside_weights[i]
