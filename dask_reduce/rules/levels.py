"""The top of a tree whose rows do not fit in a task: one pass a level, over class histograms."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.core.numbers import on_axis, present
from dask_reduce.errors import LimitError, SourceChangedError
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.scanning import summarize_later
from dask_reduce.rules.chance import drop_chance_tests
from dask_reduce.rules.pruning import Settings, may_split
from dask_reduce.rules.splitting import BELOW, choose_test, score_counts
from dask_reduce.rules.training import CLASS, WEIGHT, Training
from dask_reduce.rules.tree import Router, Tree
from dask_reduce.summaries.base import Summary

MOST_BINS, _FEWEST_BINS = 1024, 32
#: The numbers that the histograms of one pass should hold, and that those of one node may.
_PASS_CELLS, _NODE_CELLS = 1 << 22, 1 << 24


class Open(NamedTuple):
    """A leaf that may yet be split. A row counts in full, however small its share here."""

    node: int
    depth: int
    rows: int


class Histograms(Summary):
    """For some leaves of a tree, `counts[leaf, bin, class]`, the bins of all columns in a row.

    A column's first bin is for missing values. After the classes' weights comes a count of rows.
    """

    def __init__(
        self, training: Training, edges: Sequence[np.ndarray], tree: Tree, leaves: Sequence[int]
    ) -> None:
        self.training, self.edges, self.columns = training, edges, training.columns
        self.router = Router(tree, training.attributes)
        self.slots = np.full(tree.size, -1, np.int32)
        self.slots[leaves] = np.arange(len(leaves))
        self.starts = _starts(edges)
        self.shape = len(leaves), self.starts[-1], len(training.classes) + 1
        self.counts: Any = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)  # nothing else changes
        twin.counts = copy.copy(self.counts)
        return twin

    def update(self, batch: Batch) -> None:
        if np.isscalar(self.counts):
            self.counts = np.zeros(self.shape)
        cases = self.training.cases(batch)
        if not cases.num_rows:
            return
        classes, weights = cases.pop(CLASS).to_numpy(), cases.pop(WEIGHT).to_numpy()
        for rows, nodes, shares in self.router.route(lambda i: cases.stored(str(i)), len(classes)):
            wanted = np.flatnonzero(self.slots[nodes] >= 0)
            rows, slots = rows[wanted], self.slots[nodes[wanted]]
            entries = rows, slots, classes[rows], weights[rows] * shares[wanted]
            for column, attribute in enumerate(self.training.attributes if len(rows) else ()):
                codes = frozen(attribute.codes(cases.pop(str(column)), self.edges[column]))
                if not attribute.ordered and codes.max() >= len(attribute.categories or ()):
                    raise SourceChangedError.on_second_read()
                _count(codes, *entries, self.starts[column] + 1, self.counts)

    def merge(self, other: Self) -> None:
        self.counts += other.counts


@kernel()
def _count(
    codes: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    first: int,
    counts: np.ndarray,
) -> None:
    last = np.uint64(counts.shape[2] - 1)
    for i in range(len(rows)):
        slot, bin_ = np.uint32(slots[i]), np.uint64(first + codes[np.uint32(rows[i])])
        counts[slot, bin_, np.uint32(classes[i])] += weights[i]
        counts[slot, bin_, last] += 1


def _starts(edges: Sequence[np.ndarray]) -> np.ndarray:
    return np.cumsum([0, *(len(column) + 2 for column in edges)])


def _edges(training: Training, sample: pa.Table) -> list[np.ndarray]:
    """For each attribute, the upper ends of its bins: the thresholds to try, or category codes."""
    share = _PASS_CELLS // 16 // (len(training.attributes) * (len(training.classes) + 1))
    bins, edges = min(max(share, _FEWEST_BINS), MOST_BINS), []
    for column, attribute in enumerate(training.attributes):
        if attribute.categories is not None:
            edges.append(np.arange(len(attribute.categories)))
            continue
        values, valid = on_axis(one_chunk(sample.column(column)))
        values = np.sort(values[known] if len(known := present(values, valid)) else values)
        chosen, repeats = np.unique(values, return_counts=True)
        if len(chosen) > bins:
            picks = values[np.linspace(0, len(values) - 1, bins).astype(int)]
            chosen, repeats = np.unique(picks, return_counts=True)
        # A common value gets a bin to itself, or rare ones below it could never be split off.
        common = chosen[repeats * bins > 2 * repeats.sum()]
        with np.errstate(over="ignore"):
            before = np.nextafter(common, -np.inf) if values.dtype.kind == "f" else common - 1
        edges.append(np.union1d(chosen, before[before < common]))
    return edges


def grow_top(
    dataset: Dataset, training: Training, sample: pa.Table, settings: Settings, task_rows: int
) -> tuple[Tree, list[Open]]:
    """Split every node of more than `task_rows` rows. Gives the smaller leaves that are left."""
    edges = _edges(training, sample)
    cells = _starts(edges)[-1] * (len(training.classes) + 1)
    if cells > _NODE_CELLS:
        raise LimitError(
            f"{len(edges):,} columns and {len(training.classes):,} classes need {cells:,} counts "
            f"for each node, and the limit is {_NODE_CELLS:,}. Choose fewer columns or classes."
        )
    at_once = max(1, _PASS_CELLS // cells)
    tree = Tree.leaves(-1, np.zeros(1), np.ones((1, len(training.classes))))
    large = [Open(0, 0, training.rows)]
    small: list[Open] = []
    while large:
        leaves, large = large[:at_once], large[at_once:]
        empty = Histograms(training, edges, tree, [leaf.node for leaf in leaves])
        (found,) = summarize_later(dataset, training.request, [empty], "count").compute()
        parts, size = [tree], tree.size
        for leaf, counts in zip(leaves, found.counts, strict=True):
            columns = np.split(counts, found.starts[1:-1])
            if columns[0][:, -1].sum() != leaf.rows:
                raise SourceChangedError.on_second_read()
            tree.counts[leaf.node] = columns[0][:, :-1].sum(axis=0)
            if not (test := _test(training, edges, columns, leaf.depth, settings)):
                continue
            tree.column[leaf.node], tree.threshold[leaf.node], known = test
            children, rows = _children(leaf.node, known, columns[test[0]][0])
            for i, (total, errors) in enumerate(zip(children.totals, children.errors, strict=True)):
                if may_split(total, errors, leaf.depth + 1, settings):
                    child = Open(size + i, leaf.depth + 1, int(rows[i]))
                    (large if child.rows > task_rows else small).append(child)
            parts.append(children)
            size += children.size
        tree = Tree.joined(parts)
    return tree, small


def _test(
    training: Training,
    edges: Sequence[np.ndarray],
    columns: Sequence[np.ndarray],
    depth: int,
    settings: Settings,
) -> tuple[int, int, np.ndarray] | None:
    """A node's column, threshold and the counts of its known cases by branch; None for a leaf."""
    classes = columns[0][:, :-1].sum(axis=0)
    total = classes.sum()
    if not may_split(total, total - classes.max(), depth, settings):
        return None
    scores = np.array(
        [
            score_counts(counts[1:, :-1], attribute.ordered, total, settings.min_cases)
            for counts, attribute in zip(columns, training.attributes, strict=True)
        ]
    )
    if settings.chance_check:
        drop_chance_tests(scores, training.checks, classes, training.row_weight)
    column = choose_test(scores, training.typical, total)
    if column < 0:
        return None
    if not training.attributes[column].ordered:
        return column, 0, columns[column][1:]
    last = int(scores[column, BELOW])
    sides = np.add.reduceat(columns[column][1:], [0, last + 1])
    return column, edges[column].view(np.int64)[last], sides


def _children(node: int, known: np.ndarray, missing: np.ndarray) -> tuple[Tree, np.ndarray]:
    """The branches that have cases, each with its share of those that lack the value; and rows."""
    branches = np.flatnonzero(known[:, -1])
    counts, rows = known[branches, :-1], known[branches, -1] + missing[-1]
    counts = counts + np.outer(counts.sum(axis=1) / counts.sum(), missing[:-1])
    return Tree.leaves(node, branches, counts), rows
