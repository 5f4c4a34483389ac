"""A decision tree as flat arrays (`Tree`), routing rows down it, and classifying with it.

Nothing here recurses, so a tree may have any depth.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.jit import kernel
from dask_reduce.models.predict import Predictor
from dask_reduce.stats.entropy import total_entropies_in_bits
from dask_reduce.tree.attributes import MISSING, Attribute, Coder, positions_in

LEAF = -1


class Tree(NamedTuple):
    """Parallel arrays with one element per node. The root is first; parents precede children."""

    parent: np.ndarray
    #: The outcome that leads here: a category's code, or 0 up to a threshold and 1 above it.
    branch: np.ndarray
    #: The number of the attribute that the node tests, or `LEAF`.
    column: np.ndarray
    #: A threshold's 64 bits.
    threshold: np.ndarray
    #: The weight of training cases, by node and class.
    counts: np.ndarray

    @classmethod
    def leaves(cls, parent: int, branches: np.ndarray, counts: np.ndarray) -> "Tree":
        """Return new leaves under `parent`, one for each of `branches`."""
        size = len(counts)
        columns = np.full(size, parent), branches, np.full(size, LEAF), np.zeros(size)
        parents, branch, column, threshold = (array.astype(np.int64) for array in columns)
        return cls(parents, branch, column, threshold, counts)

    @classmethod
    def joined(cls, parts: Sequence["Tree"]) -> "Tree":
        """Concatenate the nodes of parts whose `parent` already indexes the concatenation."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        return len(self.parent)

    @property
    def totals(self) -> np.ndarray:
        return self.counts.sum(axis=1)

    @property
    def errors(self) -> np.ndarray:
        return self.totals - self.counts.max(axis=1)

    def children(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `starts` and `nodes`: node i's children are `nodes[starts[i]:starts[i + 1]]`."""
        order = np.lexsort((self.branch, self.parent))
        return self.parent[order].searchsorted(np.arange(self.size + 1)), order

    def walk(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes reachable from the root, in preorder, and their depths."""
        return _preorder(*self.children(), self.column)

    def compacted(self) -> "Tree":
        """Return the tree without unreachable nodes, renumbered in preorder."""
        order, _ = self.walk()
        place = np.full(self.size + 1, -1)
        place[order] = np.arange(len(order))
        tree = Tree(*(array[order] for array in self))
        tree.threshold[tree.column == LEAF] = 0
        return tree._replace(parent=place[tree.parent])

    def grafted(self, subtrees: Sequence[tuple[int, "Tree"]]) -> "Tree":
        """Return the tree with each (leaf, subtree) pair's leaf replaced by its subtree."""
        top = self._replace(column=self.column.copy(), threshold=self.threshold.copy())
        parts, size = [top], top.size
        for leaf, subtree in subtrees:
            top.column[leaf], top.threshold[leaf] = subtree.column[0], subtree.threshold[0]
            rest = Tree(*(array[1:] for array in subtree))
            parts.append(rest._replace(parent=np.where(rest.parent, rest.parent + size - 1, leaf)))
            size += rest.size
        return Tree.joined(parts)

    def gains(self, columns: int) -> np.ndarray:
        """Return each column's information gain, summed over the nodes that test it."""
        entropy = total_entropies_in_bits(self.counts)
        gain = entropy - np.bincount(self.parent[1:], entropy[1:], self.size)
        tests = self.column != LEAF
        return np.bincount(self.column[tests], np.maximum(gain[tests], 0), columns)


@kernel()
def _preorder(
    starts: np.ndarray, children: np.ndarray, column: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    order, depths = np.empty(len(column), np.int64), np.empty(len(column), np.int64)
    stack = np.zeros((len(column), 2), np.int64)
    top, size = 1, 0
    while top:
        top -= 1
        node, depth = stack[top, 0], stack[top, 1]
        order[size], depths[size] = node, depth
        size += 1
        if column[node] != LEAF:
            for i in range(starts[node + 1] - 1, starts[node] - 1, -1):
                stack[top, 0], stack[top, 1] = children[i], depth + 1
                top += 1
    return order[:size], depths[:size]


class RoutedRows(NamedTuple):
    """Parallel arrays: `shares[i]` of row `rows[i]` ends at `nodes[i]`. The rows ascend."""

    rows: np.ndarray
    nodes: np.ndarray
    shares: np.ndarray


class Router:
    """Sends rows to the leaves. A row stops early at a node that has no branch for its category."""

    def __init__(self, tree: Tree, attributes: Sequence[Attribute]) -> None:
        self.coder = Coder(attributes, tree.column, tree.threshold)
        starts, children = tree.children()
        ordered = np.array([*(attribute.ordered for attribute in attributes), False])[tree.column]
        cuts = np.where(ordered, self.coder.cuts, -1)
        self._tests = np.stack([self.coder.slots, cuts, starts[:-1], starts[1:]], 1).astype(
            np.int32
        )
        totals = tree.totals
        shares = totals / totals[tree.parent]
        self._branches = children, tree.branch[children], shares[children]

    def route(self, encoded: Callable[[int], pa.Array], rows: int) -> Iterator[RoutedRows]:
        """Yield where the rows end, in bounded pieces: a missing value takes every branch."""
        codes, row = self.coder.codes(encoded, rows), 0
        capacity = rows + len(self._tests)
        while row < rows:
            out = RoutedRows(
                np.empty(capacity, np.int32), np.empty(capacity, np.int32), np.empty(capacity)
            )
            size, row = _route(codes, row, self._tests, *self._branches, out)
            yield RoutedRows(*(array[:size] for array in out))


@kernel()
def _route(
    codes: np.ndarray,
    row: int,
    tests: np.ndarray,
    children: np.ndarray,
    branches: np.ndarray,
    shares: np.ndarray,
    out: RoutedRows,
) -> tuple[int, int]:
    """Route rows from `row` on until `out` is full. Return the entries filled and the next row."""
    stack, parts = np.empty(len(tests), np.int64), np.empty(len(tests))
    size = 0
    while row < codes.shape[1] and size + len(tests) <= len(out.rows):
        node, share, top = np.uint64(0), 1.0, 0
        while True:
            slot, cut, first, last = tests[node, 0], tests[node, 1], tests[node, 2], tests[node, 3]
            code = 0 if slot < 0 else codes[np.uint32(slot), np.uint64(row)]
            if code == MISSING:
                for i in range(first, last):
                    stack[top], parts[top] = children[i], share * shares[i]
                    top += 1
            elif cut >= 0:
                node = np.uint64(children[np.uint64(first + (code > cut))])
                continue
            else:
                while last - first > 1:
                    middle = (first + last) >> 1
                    first, last = (middle, last) if branches[middle] <= code else (first, middle)
                if slot >= 0 and branches[first] == code:
                    node = np.uint64(children[first])
                    continue
                out.rows[size], out.nodes[size], out.shares[size] = row, node, share
                size += 1
            if top == 0:
                break
            top -= 1
            node, share = np.uint64(stack[top]), parts[top]
        row += 1
    return size, row


class CodedClassifier(Predictor):
    """The base of the tree and rule-list predictors, which both test attribute codes."""

    classes: pa.Array

    def __init__(self, coder: Coder, classes: pa.Array) -> None:
        self.coder, self.classes = coder, classes
        self.reads = [attribute.name for attribute in coder.used.values()]

    def truth_and_prediction(self, batch: Batch, target: str) -> tuple[np.ndarray, np.ndarray]:
        truth = positions_in(self.classes, batch.stored(target), target)
        return truth.to_numpy(), self.predict(batch)

    def encoded(self, batch: Batch) -> Callable[[int], pa.Array]:
        """Return a function that loads and encodes an attribute of `batch`, given its number."""
        used = self.coder.used
        return lambda column: used[column].encoded(batch.stored(used[column].name))


class TreeClassifier(CodedClassifier):
    """Predicts with a tree, averaging the class shares of the leaves that a row reaches."""

    def __init__(self, tree: Tree, attributes: Sequence[Attribute], classes: pa.Array) -> None:
        self.router = Router(tree, attributes)
        self.shares = tree.counts / tree.totals[:, None]
        super().__init__(self.router.coder, classes)

    def predict(self, batch: Batch) -> np.ndarray:
        return self._classify(batch, np.empty((len(self.classes), 0)))

    def probabilities(self, batch: Batch) -> np.ndarray:
        table = np.empty((len(self.classes), batch.num_rows))
        self._classify(batch, table)
        return table

    def _classify(self, batch: Batch, table: np.ndarray) -> np.ndarray:
        codes = np.empty(batch.num_rows, np.int32)
        for arrivals in self.router.route(self.encoded(batch), batch.num_rows):
            _average_leaves(*arrivals, self.shares, codes, table)
        return codes


@kernel()
def _average_leaves(
    rows: np.ndarray,
    nodes: np.ndarray,
    parts: np.ndarray,
    shares: np.ndarray,
    codes: np.ndarray,
    table: np.ndarray,
) -> None:
    """Fill `codes` with each row's likeliest class, and a non-empty `table` with probabilities."""
    mixed = np.zeros(shares.shape[1])
    for i in range(len(rows)):
        for class_ in range(len(mixed)):
            mixed[class_] += parts[i] * shares[nodes[i], class_]
        if i + 1 == len(rows) or rows[i + 1] != rows[i]:
            best, largest = 0, -1.0
            for class_ in range(len(mixed)):
                if mixed[class_] > largest:
                    best, largest = class_, mixed[class_]
                if table.shape[1]:
                    table[class_, rows[i]] = min(mixed[class_], 1.0)
                mixed[class_] = 0.0
            codes[rows[i]] = best
