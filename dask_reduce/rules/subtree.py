"""Growing and pruning a subtree whose rows are in memory, depth first on a stack of our own.

A node's rows are a range of one list, which is reordered in place. Rows that lack the tested
value lie after the branch being visited, with their weights scaled, and then move on to the next.
"""

import math

import numpy as np

from dask_reduce.core.jit import kernel
from dask_reduce.rules.attributes import MISSING
from dask_reduce.rules.chance import MANY_CATEGORIES
from dask_reduce.rules.node_rows import Ranked, Space, best_test, cells_in_order
from dask_reduce.rules.pruning import CUT, RAISE, Settings, expected_errors, may_split, verdict
from dask_reduce.rules.splitting import POSITION, SMALL
from dask_reduce.rules.tree import LEAF, Tree


def _record(whole: str, real: str) -> np.dtype:
    fields = [(name, np.int64) for name in whole.split()]
    return np.dtype(fields + [(name, np.float64) for name in real.split()])


#: Children are linked in descending order of branch. The root is nobody's child, so 0 is none.
_NODE = _record("parent branch column cut child sibling rows", "total expected")
#: One visit to a node. `cursor` to `stop` are the known rows of the branch being visited.
_VISIT = _record(
    "node start end purpose stage cursor stop missing previous largest nodes_before",
    "known most errors made as_leaf as_is as_branch",
)
#: Why a node is visited: it is new; it has more rows since a branch was raised; or to find what
#: raising it would cost, which changes nothing.
_GROW, _REFILL, _TRY = range(3)
_ENTER, _BRANCHES, _DECIDE, _LEAVE = range(4)


def grow_subtree(
    table: Ranked, rows: np.ndarray, weights: np.ndarray, settings: Settings, space: Space
) -> Tree:
    """The pruned tree for some rows of a table. `rows` and `weights` are reordered."""
    nodes, counts = _grow(table, rows, weights, settings, space)
    column = nodes["column"].copy()
    threshold = np.where(nodes["cut"] >= 0, table.values[column, nodes["cut"]], 0)
    return Tree(nodes["parent"], nodes["branch"], column, threshold, counts).tidied()


@kernel()
def _grow(
    table: Ranked, rows: np.ndarray, weights: np.ndarray, settings: Settings, space: Space
) -> tuple[np.ndarray, np.ndarray]:
    width = table.n_classes
    nodes, visits, counts = np.zeros(64, _NODE), np.zeros(64, _VISIT), np.zeros(64 * width)
    tally = np.zeros(width)
    aside = [(rows[:0].copy(), weights[:0].copy())]
    nodes[0].parent = nodes[0].column = nodes[0].cut = -1
    visits[0].end = len(rows)
    size, top = 1, 0
    while top >= 0:
        if size == len(nodes):
            nodes, counts = np.concatenate((nodes, nodes)), np.concatenate((counts, counts))
        if top + 1 == len(visits):
            visits = np.concatenate((visits, visits))
        visit = visits[top]
        node = nodes[visit.node]
        own, own_weights = rows[visit.start : visit.end], weights[visit.start : visit.end]
        below, start, end, purpose = -1, visit.start, visit.end, visit.purpose

        if visit.stage == _ENTER:
            total, errors = _tally(table.classes, own, own_weights, tally)
            visit.errors, visit.as_is, visit.as_branch = errors, 0.0, math.inf
            visit.as_leaf = expected_errors(total, errors, settings)
            visit.stage, visit.nodes_before = _LEAVE, size
            # Node 0 stands for a branch that does not exist, in a trial.
            exists = visit.node > 0 or top == 0
            # A node only ever gains rows, so the same number means the same rows.
            if exists and node.rows == len(own) and abs(node.total - total) < 1e-9:
                visit.as_is = node.expected
                continue
            if purpose != _TRY:
                node.rows, node.total = len(own), total
                for class_ in range(width):
                    counts[visit.node * width + class_] = tally[class_]
            if purpose == _GROW and may_split(total, errors, top, settings):
                test = best_test(table, own, own_weights, tally, total, settings, space)
                node.column, node.cut = test
            if not exists or node.column == LEAF:
                visit.as_is = visit.as_leaf
                visit.made = errors
                continue
            known, visit.known = _arrange(
                table.codes[node.column], node.cut, own, own_weights, space
            )
            aside.append((own[known:].copy(), own_weights[known:].copy()))
            visit.cursor = visit.stop = start + known
            visit.missing, visit.previous, visit.most = len(own) - known, 0, -1.0
            visit.stage = _BRANCHES

        elif visit.stage == _BRANCHES:
            codes = table.codes[node.column]
            if visit.missing and visit.cursor < visit.stop:
                span = slice(visit.cursor, visit.stop + visit.missing)
                _take_back(codes, rows[span], weights[span], *aside[-1])
            visit.stop = visit.cursor
            if visit.cursor == start:
                aside.pop()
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
                if weight > visit.most + SMALL:
                    visit.largest, visit.most = below, weight

        elif visit.stage == _DECIDE:
            saved = visit.errors - visit.made if purpose == _GROW else math.inf
            outcome = verdict(saved, visit.as_leaf, visit.as_is, visit.as_branch, settings)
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
            visit = visits[top]
            visit.node, visit.start, visit.end, visit.purpose = below, start, end, purpose
            visit.stage, visit.made = _ENTER, 0.0
    return nodes[:size], counts[: size * width].reshape(size, width)


@kernel()
def _tally(
    classes: np.ndarray, rows: np.ndarray, weights: np.ndarray, tally: np.ndarray
) -> tuple[float, float]:
    """Fill `tally` by class, and give its total and the part outside the largest class."""
    for class_ in range(len(tally)):
        tally[class_] = 0.0
    for i in range(len(rows)):
        tally[np.uint32(classes[np.uint32(rows[i])])] += weights[i]
    total = most = 0.0
    for weight in tally:
        total, most = total + weight, max(most, weight)
    return total, total - most


@kernel()
def _arrange(
    codes: np.ndarray, cut: int, rows: np.ndarray, weights: np.ndarray, space: Space
) -> tuple[int, float]:
    """Order rows by branch, those without a value last. Gives the others' number and weight."""
    keys = cells_in_order(codes, cut, rows, space)
    old_rows, old_weights = rows.copy(), weights.copy()
    known, free = 0.0, len(keys)
    for i in range(len(keys)):
        old = np.uint64(keys[i] & POSITION)
        rows[i], weights[i] = old_rows[old], old_weights[old]
        known += old_weights[old]
    for i in range(len(rows) if free < len(rows) else 0):
        if codes[old_rows[i]] == MISSING:
            rows[free], weights[free] = old_rows[i], old_weights[i]
            free += 1
    return len(keys), known


@kernel()
def _last_branch(
    codes: np.ndarray, cut: int, rows: np.ndarray, weights: np.ndarray, start: int, stop: int
) -> tuple[int, int, float]:
    """The branch of the last of some arranged rows, where its rows start, and their weight."""
    code = np.int64(codes[rows[stop - 1]])
    branch = code if cut < 0 else np.int64(code > cut)
    lowest, weight = code if cut < 0 else branch * (cut + 1), 0.0
    while stop > start and codes[np.uint32(rows[np.uint64(stop - 1)])] >= lowest:
        stop -= 1
        weight += weights[np.uint64(stop)]
    return int(branch), stop, weight


@kernel()
def _take_back(
    codes: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    missing: np.ndarray,
    missing_weights: np.ndarray,
) -> None:
    """Move the rows without a value to the front of a finished branch, at their former weight."""
    free = len(rows)
    for i in range(len(rows) - 1, -1, -1):
        if codes[rows[i]] != MISSING:
            free -= 1
            rows[free], weights[free] = rows[i], weights[i]
    for i in range(len(missing)):
        rows[i], weights[i] = missing[i], missing_weights[i]
