"""Growing a whole tree: the top from histograms, then each small node's subtree in one task."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from dask.task_spec import Task

from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.errors import SourceChangedError
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.gathering import gathered
from dask_reduce.graph.tasks import Graph, trim_heaps
from dask_reduce.rules.levels import Open, grow_top
from dask_reduce.rules.node_rows import Space
from dask_reduce.rules.pruning import Settings, cut_nodes
from dask_reduce.rules.subtree import grow_subtree
from dask_reduce.rules.training import WEIGHT, Training
from dask_reduce.rules.tree import LEAF, Router, Tree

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
    dataset: Dataset, training: Training, sample: pa.Table, settings: Settings, task_rows: int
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
    settings: Settings
    router: Router
    buckets: Sequence[Sequence[Open]]
    bucket_of: np.ndarray

    @classmethod
    def of(
        cls, training: Training, settings: Settings, top: Tree, buckets: Sequence[Sequence[Open]]
    ) -> "_Finish":
        bucket_of = np.full(top.size, -1)
        for bucket, leaves in enumerate(buckets):
            bucket_of[[leaf.node for leaf in leaves]] = bucket
        return cls(training, settings, Router(top, training.attributes), buckets, bucket_of)

    def deal(self, part: int, batches: Iterable[Batch]) -> Iterator[tuple[int, pa.Table]]:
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
                bounds = pairs.searchsorted(np.arange(len(self.buckets) + 1) << 32)
                for bucket, (start, stop) in enumerate(itertools.pairwise(bounds)):
                    if start < stop:
                        yield bucket, table.take(pairs[start:stop].astype(np.int32))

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
    graph, columns, buckets = Graph(), finish.training.columns, len(finish.buckets)
    shared = graph.add("start", operator.getitem, [finish], 0)
    readers = dataset.readers(graph, finish.training.request)
    senders = [Task(None, _Finish.deal, shared, i, reader) for i, reader in enumerate(readers)]
    rows = sum(leaf.rows for leaves in finish.buckets for leaf in leaves)
    if buckets == 1 or rows * len(columns) <= _DIRECT_CELLS:
        tables = gathered(graph, senders, buckets, "send")
    else:
        from dask_reduce.graph.shuffling import shuffle  # slow to import

        tables = shuffle(graph, senders, buckets)
        shared = graph.add("start", operator.getitem, [finish], 0)
    grown = [graph.add("grow", _Finish.subtrees, shared, *pair) for pair in enumerate(tables)]
    return graph.joined(grown).compute()
