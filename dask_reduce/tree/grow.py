"""Growing a tree on data of any size. Start at `grow`.

Nodes too large for one task are split level by level, from class histograms that take one pass per
level (`_grow_top`). The rows of each remaining leaf are then sent to a task, which grows that
leaf's subtree exactly.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import non_missing_mask, values_and_mask
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.jit import as_readonly, kernel
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.graph import broadcast
from dask_reduce.engine.runtime import trim_heaps
from dask_reduce.engine.scan import summarize_bound
from dask_reduce.engine.shuffle import shuffle, shuffle_in_memory, split_by_bucket
from dask_reduce.errors import LimitError, SourceChangedError
from dask_reduce.summaries.summary import Summary
from dask_reduce.tree.nodes import LEAF, Router, Tree
from dask_reduce.tree.prune import TreeSettings, may_split, prune_by_counts
from dask_reduce.tree.split import BELOW, choose_test, drop_chance_tests, score_counts
from dask_reduce.tree.subtree import Workspace, grow_subtree
from dask_reduce.tree.training import CLASS, WEIGHT, Training

_MAX_BINS, _MIN_BINS = 1024, 32
#: The target size of all the histograms of one pass, and the limit for one node's, in counts.
_PASS_CELLS, _MAX_NODE_CELLS = 1 << 22, 1 << 24


class OpenLeaf(NamedTuple):
    """A leaf that may yet be split. `rows` counts each row that reaches it, even in part."""

    node: int
    depth: int
    rows: int


class _LeafHistograms(Summary):
    """The class histograms of some leaves of a tree, as `counts[leaf, bin, class]`.

    The bins of all columns are concatenated, and a column's first bin is for missing values. The
    last entry on the class axis counts rows, not weight.
    """

    def __init__(
        self, training: Training, edges: Sequence[np.ndarray], tree: Tree, leaves: Sequence[int]
    ) -> None:
        self.training, self.edges, self.columns = training, edges, training.columns
        self.router = Router(tree, training.attributes)
        self.slots = np.full(tree.size, -1, np.int32)
        self.slots[leaves] = np.arange(len(leaves))
        self.starts = _column_starts(edges)
        self.shape = len(leaves), self.starts[-1], len(training.classes) + 1
        self.counts: Any = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = copy.copy(self)  # only `counts` is ever mutated
        clone.counts = copy.copy(self.counts)
        return clone

    def update(self, batch: Batch) -> None:
        if np.isscalar(self.counts):
            self.counts = np.zeros(self.shape)
        cases = self.training.cases(batch)
        if not cases.num_rows:
            return
        classes, weights = cases.pop(CLASS).to_numpy(), cases.pop(WEIGHT).to_numpy()
        for rows, nodes, shares in self.router.route(lambda i: cases.stored(str(i)), len(classes)):
            wanted = np.flatnonzero(self.slots[nodes] >= 0)
            if not len(wanted):
                continue
            rows, slots = rows[wanted], self.slots[nodes[wanted]]
            entries = rows, slots, classes[rows], weights[rows] * shares[wanted]
            for column, attribute in enumerate(self.training.attributes):
                codes = as_readonly(attribute.codes(cases.pop(str(column)), self.edges[column]))
                if not attribute.ordered and codes.max() >= len(attribute.categories or ()):
                    raise SourceChangedError.on_second_read()
                _add_counts(codes, *entries, self.starts[column] + 1, self.counts)

    def merge(self, other: Self) -> None:
        self.counts += other.counts


@kernel()
def _add_counts(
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


def _column_starts(edges: Sequence[np.ndarray]) -> np.ndarray:
    """Return where each column's bins start in a histogram, and where the last ends."""
    return np.cumsum([0, *(len(column) + 2 for column in edges)])


def _bin_edges(training: Training, sample: pa.Table) -> list[np.ndarray]:
    """Return each attribute's upper bin edges: the thresholds to try, or its category codes."""
    share = _PASS_CELLS // 16 // (len(training.attributes) * (len(training.classes) + 1))
    bins, edges = min(max(share, _MIN_BINS), _MAX_BINS), []
    for column, attribute in enumerate(training.attributes):
        if attribute.categories is not None:
            edges.append(np.arange(len(attribute.categories)))
            continue
        values, valid = values_and_mask(one_chunk(sample.column(column)))
        known = non_missing_mask(values, valid)
        values = np.sort(values[known] if len(known) else values)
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


def _grow_top(
    dataset: Dataset, training: Training, sample: pa.Table, settings: TreeSettings, task_rows: int
) -> tuple[Tree, list[OpenLeaf]]:
    """Split every node of more than `task_rows` rows. Return the tree and its open leaves."""
    edges = _bin_edges(training, sample)
    cells = _column_starts(edges)[-1] * (len(training.classes) + 1)
    if cells > _MAX_NODE_CELLS:
        raise LimitError(
            f"{len(edges):,} columns and {len(training.classes):,} classes need {cells:,} counts "
            f"for each node, and the limit is {_MAX_NODE_CELLS:,}. Choose fewer columns or classes."
        )
    at_once = max(1, _PASS_CELLS // cells)
    tree = Tree.leaves(-1, np.zeros(1), np.ones((1, len(training.classes))))
    large = [OpenLeaf(0, 0, training.rows)]
    small: list[OpenLeaf] = []
    while large:
        leaves, large = large[:at_once], large[at_once:]
        empty = _LeafHistograms(training, edges, tree, [leaf.node for leaf in leaves])
        (histograms,) = summarize_bound(dataset, training.request, [empty], "count").compute()
        parts, size = [tree], tree.size
        for leaf, counts in zip(leaves, histograms.counts, strict=True):
            columns = np.split(counts, histograms.starts[1:-1])
            if columns[0][:, -1].sum() != leaf.rows:
                raise SourceChangedError.on_second_read()
            tree.counts[leaf.node] = columns[0][:, :-1].sum(axis=0)
            if not (test := _choose_node_test(training, edges, columns, leaf.depth, settings)):
                continue
            tree.column[leaf.node], tree.threshold[leaf.node], known = test
            children, rows = _children(leaf.node, known, columns[test[0]][0])
            for i, (total, errors) in enumerate(zip(children.totals, children.errors, strict=True)):
                if may_split(total, errors, leaf.depth + 1, settings):
                    child = OpenLeaf(size + i, leaf.depth + 1, int(rows[i]))
                    (large if child.rows > task_rows else small).append(child)
            parts.append(children)
            size += children.size
        tree = Tree.joined(parts)
    return tree, small


def _choose_node_test(
    training: Training,
    edges: Sequence[np.ndarray],
    columns: Sequence[np.ndarray],
    depth: int,
    settings: TreeSettings,
) -> tuple[int, int, np.ndarray] | None:
    """Choose a node's test from its histograms, or return None if it stays a leaf.

    Returns the column, the threshold's bits, and each branch's counts of cases that have a value.
    """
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
    """Return a node's non-empty children, and the number of rows that reach each.

    Cases that lack the tested value are shared among the children in proportion to their weights.
    """
    branches = np.flatnonzero(known[:, -1])
    counts, rows = known[branches, :-1], known[branches, -1] + missing[-1]
    counts = counts + np.outer(counts.sum(axis=1) / counts.sum(), missing[:-1])
    return Tree.leaves(node, branches, counts), rows


#: The values that one task holds, at about 24 bytes each.
_TASK_CELLS = 1 << 23
#: Up to this many values pass directly between tasks. More go through a shuffle.
_DIRECT_CELLS = 1 << 24
#: A row counts as at least this many values, since it also carries an order, a node and a weight.
_MIN_WIDTH = 14
#: A shuffle holds everything that is sent, so the rows are spread over this many passes.
_PASSES = 4
_MIN_TASKS = 16
_ORDER = "order"


def rows_per_task(columns: int) -> int:
    """Return how many rows of `columns` attributes fit in one task's memory."""
    return max(1000, _TASK_CELLS // max(columns + 2, _MIN_WIDTH))


def grow(
    dataset: Dataset, training: Training, sample: pa.Table, settings: TreeSettings, task_rows: int
) -> Tree:
    """Return the pruned tree. If the sample holds every case, the data is not read again."""
    top = Tree.leaves(-1, np.zeros(1), np.ones((1, len(training.classes))))
    leaves = [OpenLeaf(0, 0, training.rows)]
    if training.rows > task_rows:
        top, leaves = _grow_top(dataset, training, sample, settings, task_rows)
    elif training.rows == sample.num_rows:
        ranked, rows = training.ranked(sample), np.arange(training.rows, dtype=np.int32)
        weights = sample[WEIGHT].to_numpy().copy()
        return grow_subtree(ranked, rows, weights, settings, Workspace.for_table(ranked))
    subtrees = []
    pass_rows = max(
        training.rows // _PASSES, _DIRECT_CELLS // max(len(training.columns), _MIN_WIDTH)
    )
    for buckets in _pack_passes(leaves, task_rows, pass_rows):
        trim_heaps()
        subtrees += _grow_subtrees(
            dataset, _SubtreeGrower.for_buckets(training, settings, top, buckets)
        )
    trim_heaps()
    if top.size == 1 and subtrees:
        return subtrees[0][1]
    tree = top.grafted(subtrees)
    tree.column[prune_by_counts(tree.parent, tree.totals, tree.errors, settings)] = LEAF
    return tree.compacted()


def _pack_passes(
    leaves: Sequence[OpenLeaf], task_rows: int, pass_rows: int
) -> Iterator[list[list[OpenLeaf]]]:
    """Pack leaves into buckets of one task each, and yield the buckets of each pass."""
    capacity = min(task_rows, sum(leaf.rows for leaf in leaves) // _MIN_TASKS)
    buckets: list[list[OpenLeaf]] = []
    filled = sent = 0
    for leaf in sorted(leaves, key=lambda leaf: -leaf.rows):
        if not buckets or filled + leaf.rows > capacity:
            if sent >= pass_rows:
                yield buckets
                buckets, sent = [], 0
            buckets.append([])
            filled = 0
        buckets[-1].append(leaf)
        filled, sent = filled + leaf.rows, sent + leaf.rows
    if buckets:
        yield buckets


@dataclass(frozen=True, eq=False)
class _SubtreeGrower:
    """Sends rows to the tasks that own their leaves, and grows the subtrees there."""

    training: Training
    settings: TreeSettings
    router: Router
    buckets: Sequence[Sequence[OpenLeaf]]
    bucket_of: np.ndarray

    @classmethod
    def for_buckets(
        cls,
        training: Training,
        settings: TreeSettings,
        top: Tree,
        buckets: Sequence[Sequence[OpenLeaf]],
    ) -> "_SubtreeGrower":
        bucket_of = np.full(top.size, -1)
        for bucket, leaves in enumerate(buckets):
            bucket_of[[leaf.node for leaf in leaves]] = bucket
        return cls(training, settings, Router(top, training.attributes), buckets, bucket_of)

    def send_rows(self, part: int, batches: Iterable[Batch]) -> Iterator[tuple[int, pa.Table]]:
        """Yield (bucket, rows) for a partition. A row goes to each bucket at most once."""
        first = part << 40
        for batch in batches:
            cases = self.training.cases(batch)
            if not cases.num_rows:
                continue
            table = self.training.table(cases)
            table = table.append_column(_ORDER, [first + np.arange(table.num_rows)])
            first += table.num_rows
            for rows, nodes, _ in self._route(table):
                pairs = np.sort(self.bucket_of[nodes] << 32 | rows)
                pairs = pairs[np.diff(pairs, prepend=-1) != 0]
                yield from split_by_bucket(table, pairs >> 32, pairs.astype(np.int32))

    def subtrees(self, bucket: int, table: pa.Table | None) -> list[tuple[int, Tree]]:
        """Grow the subtree of each leaf in a bucket, from the rows that were sent to it."""
        if table is None:
            raise SourceChangedError.on_second_read()
        rows, nodes, weights = self._by_leaf(bucket, table)
        ranked = self.training.ranked(table)
        trim_heaps()
        space, subtrees = Workspace.for_table(ranked), []
        for node, depth, size in self.buckets[bucket]:
            own = slice(*nodes.searchsorted(np.array([node, node + 1], nodes.dtype)))
            if own.stop - own.start != size:
                raise SourceChangedError.on_second_read()
            settings = self.settings._replace(max_depth=self.settings.max_depth - depth)
            subtrees.append((node, grow_subtree(ranked, rows[own], weights[own], settings, space)))
        return subtrees

    def _by_leaf(self, bucket: int, table: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows, leaves and weights of a bucket's cases, sorted by leaf."""
        pieces = []
        for piece in self._route(table):
            own = self.bucket_of[piece[1]] == bucket
            pieces.append([array[own] for array in piece])
        rows, nodes, shares = map(np.concatenate, zip(*pieces, strict=True))
        # A shuffle keeps no order, and sums of weights must round alike in every run.
        order = np.lexsort((table[_ORDER].to_numpy()[rows], nodes))
        rows, nodes = rows[order], nodes[order]
        return rows, nodes, table[WEIGHT].to_numpy()[rows] * shares[order]

    def _route(self, table: pa.Table) -> Iterator[Sequence[np.ndarray]]:
        return self.router.route(lambda column: one_chunk(table.column(column)), table.num_rows)


def _grow_subtrees(dataset: Dataset, grower: _SubtreeGrower) -> list[tuple[int, Tree]]:
    """Run one pass, and return (leaf, subtree) for every leaf in its buckets."""
    columns, buckets, shared = grower.training.columns, len(grower.buckets), broadcast(grower)
    senders = dataset.batches(grower.training.request).map_with_index(
        _SubtreeGrower.send_rows, shared
    )
    rows = sum(leaf.rows for leaves in grower.buckets for leaf in leaves)
    if buckets == 1 or rows * len(columns) <= _DIRECT_CELLS:
        tables = shuffle_in_memory(senders, buckets, "send")
    else:
        tables = shuffle(senders, buckets)
    return (
        tables.map_with_index(_SubtreeGrower.subtrees, shared).run("grow", list).chained().compute()
    )
