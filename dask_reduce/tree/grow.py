"""Growing a whole tree: the top from histograms, then each small node's subtree in one task.

The top of a tree whose rows do not fit in a task: one pass a level, over class histograms.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import on_axis, present
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.graph import broadcast
from dask_reduce.engine.runtime import trim_heaps
from dask_reduce.engine.scan import summarize_later
from dask_reduce.engine.shuffle import deal, shuffle, shuffle_in_memory
from dask_reduce.errors import LimitError, SourceChangedError
from dask_reduce.summaries.summary import Summary
from dask_reduce.tree.nodes import LEAF, Router, Tree
from dask_reduce.tree.prune import TreeSettings, cut_nodes, may_split
from dask_reduce.tree.split import BELOW, choose_test, drop_chance_tests, score_counts
from dask_reduce.tree.subtree import Space, grow_subtree
from dask_reduce.tree.training import CLASS, WEIGHT, Training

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
    dataset: Dataset, training: Training, sample: pa.Table, settings: TreeSettings, task_rows: int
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
    settings: TreeSettings,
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


#: The values that one task holds, at about 24 bytes each.
_TASK_CELLS = 1 << 23
#: Up to this many values go straight from task to task, and more through a shuffle.
_DIRECT_CELLS = 1 << 24
#: A narrower row counts as so many values, since each row also has its place, node and weight.
_LEAST_WIDTH = 14
#: A shuffle holds what each partition sends, so one pass sends only this fraction of the rows.
_PASSES = 4
_FEWEST_TASKS = 16
_ORDER = "order"


def rows_per_task(columns: int) -> int:
    return max(1000, _TASK_CELLS // max(columns + 2, _LEAST_WIDTH))


def grow(
    dataset: Dataset, training: Training, sample: pa.Table, settings: TreeSettings, task_rows: int
) -> Tree:
    """The pruned tree. If the sample holds every case, the data is not read again."""
    top = Tree.leaves(-1, np.zeros(1), np.ones((1, len(training.classes))))
    leaves = [Open(0, 0, training.rows)]
    if training.rows > task_rows:
        top, leaves = grow_top(dataset, training, sample, settings, task_rows)
    elif training.rows == sample.num_rows:
        ranked, rows = training.ranked(sample), np.arange(training.rows, dtype=np.int32)
        weights = sample[WEIGHT].to_numpy().copy()
        return grow_subtree(ranked, rows, weights, settings, Space.of(ranked))
    subtrees = []
    pass_rows = max(
        training.rows // _PASSES, _DIRECT_CELLS // max(len(training.columns), _LEAST_WIDTH)
    )
    for buckets in _passes(leaves, task_rows, pass_rows):
        trim_heaps()
        subtrees += _finished(dataset, _Finish.of(training, settings, top, buckets))
    trim_heaps()
    if top.size == 1 and subtrees:
        return subtrees[0][1]
    tree = top.grafted(subtrees)
    tree.column[cut_nodes(tree.parent, tree.totals, tree.errors, settings)] = LEAF
    return tree.tidied()


def _passes(leaves: Sequence[Open], task_rows: int, pass_rows: int) -> Iterator[list[list[Open]]]:
    """Leaves packed into tasks, and tasks into passes."""
    room = min(task_rows, sum(leaf.rows for leaf in leaves) // _FEWEST_TASKS)
    buckets: list[list[Open]] = []
    filled = sent = 0
    for leaf in sorted(leaves, key=lambda leaf: -leaf.rows):
        if not buckets or filled + leaf.rows > room:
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
class _Finish:
    """Deals rows to the tasks that own their leaves, and grows the subtrees there."""

    training: Training
    settings: TreeSettings
    router: Router
    buckets: Sequence[Sequence[Open]]
    bucket_of: np.ndarray

    @classmethod
    def of(
        cls,
        training: Training,
        settings: TreeSettings,
        top: Tree,
        buckets: Sequence[Sequence[Open]],
    ) -> "_Finish":
        bucket_of = np.full(top.size, -1)
        for bucket, leaves in enumerate(buckets):
            bucket_of[[leaf.node for leaf in leaves]] = bucket
        return cls(training, settings, Router(top, training.attributes), buckets, bucket_of)

    def dealt(self, part: int, batches: Iterable[Batch]) -> Iterator[tuple[int, pa.Table]]:
        """A row goes to a task once, however many of its leaves it reaches."""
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
                yield from deal(table, pairs >> 32, pairs.astype(np.int32))

    def subtrees(self, bucket: int, table: pa.Table | None) -> list[tuple[int, Tree]]:
        if table is None:
            raise SourceChangedError.on_second_read()
        rows, nodes, weights = self._by_leaf(bucket, table)
        ranked = self.training.ranked(table)
        trim_heaps()
        space, subtrees = Space.of(ranked), []
        for node, depth, size in self.buckets[bucket]:
            own = slice(*nodes.searchsorted(np.array([node, node + 1], nodes.dtype)))
            if own.stop - own.start != size:
                raise SourceChangedError.on_second_read()
            settings = self.settings._replace(max_depth=self.settings.max_depth - depth)
            subtrees.append((node, grow_subtree(ranked, rows[own], weights[own], settings, space)))
        return subtrees

    def _by_leaf(self, bucket: int, table: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows that reach each of a bucket's leaves, with that leaf and their weight there."""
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


def _finished(dataset: Dataset, finish: _Finish) -> list[tuple[int, Tree]]:
    columns, buckets, shared = finish.training.columns, len(finish.buckets), broadcast(finish)
    senders = dataset.batches(finish.training.request).map_with_index(_Finish.dealt, shared)
    rows = sum(leaf.rows for leaves in finish.buckets for leaf in leaves)
    if buckets == 1 or rows * len(columns) <= _DIRECT_CELLS:
        tables = shuffle_in_memory(senders, buckets, "send")
    else:
        tables = shuffle(senders, buckets)
    return tables.map_with_index(_Finish.subtrees, shared).run("grow", list).chained().compute()
