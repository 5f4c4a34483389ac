"""A decision tree as flat arrays, and sending rows down it. Nothing here recurses."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dask_reduce.core.jit import kernel
from dask_reduce.rules.attributes import MISSING, Attribute, Coder

LEAF = -1


class Tree(NamedTuple):
    """One element for each node. The root is first, and a parent precedes its children."""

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
        size = len(counts)
        columns = np.full(size, parent), branches, np.full(size, LEAF), np.zeros(size)
        parents, branch, column, threshold = (array.astype(np.int64) for array in columns)
        return cls(parents, branch, column, threshold, counts)

    @classmethod
    def joined(cls, parts: Sequence["Tree"]) -> "Tree":
        """The nodes of all parts, whose `parent` already counts from the first part's root."""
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
        """Where each node's children start in a list of them all, and that list."""
        order = np.lexsort((self.branch, self.parent))
        return self.parent[order].searchsorted(np.arange(self.size + 1)), order

    def walk(self) -> tuple[np.ndarray, np.ndarray]:
        """The nodes that the root leads to, in reading order, and their depths."""
        return _walk(*self.children(), self.column)

    def tidied(self) -> "Tree":
        """Only the nodes that the root leads to, in reading order."""
        order, _ = self.walk()
        place = np.full(self.size + 1, -1)
        place[order] = np.arange(len(order))
        tree = Tree(*(array[order] for array in self))
        tree.threshold[tree.column == LEAF] = 0
        return tree._replace(parent=place[tree.parent])

    def grafted(self, subtrees: Sequence[tuple[int, "Tree"]]) -> "Tree":
        """With each subtree in the place of the leaf that it is paired with."""
        top = self._replace(column=self.column.copy(), threshold=self.threshold.copy())
        parts, size = [top], top.size
        for leaf, subtree in subtrees:
            top.column[leaf], top.threshold[leaf] = subtree.column[0], subtree.threshold[0]
            rest = Tree(*(array[1:] for array in subtree))
            parts.append(rest._replace(parent=np.where(rest.parent, rest.parent + size - 1, leaf)))
            size += rest.size
        return Tree.joined(parts)

    def gains(self, columns: int) -> np.ndarray:
        """The information about the class that the tests of each column give, in all."""
        totals = self.totals
        shares = np.where(self.counts > 0, self.counts / totals[:, None], 1)
        entropy = -(self.counts * np.log2(shares)).sum(axis=1)
        gain = entropy - np.bincount(self.parent[1:], entropy[1:], self.size)
        tests = self.column != LEAF
        return np.bincount(self.column[tests], np.maximum(gain[tests], 0), columns)


@kernel()
def _walk(
    starts: np.ndarray, children: np.ndarray, column: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    order, depths = np.empty(len(column), np.int64), np.empty(len(column), np.int64)
    waiting = np.zeros((len(column), 2), np.int64)
    top, size = 1, 0
    while top:
        top -= 1
        node, depth = waiting[top, 0], waiting[top, 1]
        order[size], depths[size] = node, depth
        size += 1
        if column[node] != LEAF:
            for i in range(starts[node + 1] - 1, starts[node] - 1, -1):
                waiting[top, 0], waiting[top, 1] = children[i], depth + 1
                top += 1
    return order[:size], depths[:size]


class Arrivals(NamedTuple):
    """Which share of which row ends at which node. The rows ascend."""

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

    def route(self, encoded: Callable[[int], pa.Array], rows: int) -> Iterator[Arrivals]:
        """In pieces of bounded size, since a missing value sends a row down every branch."""
        codes, row = self.coder.codes(encoded, rows), 0
        room = rows + len(self._tests)
        while row < rows:
            out = Arrivals(np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room))
            size, row = _route(codes, row, self._tests, *self._branches, out)
            yield Arrivals(*(array[:size] for array in out))


@kernel()
def _route(
    codes: np.ndarray,
    row: int,
    tests: np.ndarray,
    children: np.ndarray,
    branches: np.ndarray,
    shares: np.ndarray,
    out: Arrivals,
) -> tuple[int, int]:
    waiting, parts = np.empty(len(tests), np.int64), np.empty(len(tests))
    size = 0
    while row < codes.shape[1] and size + len(tests) <= len(out.rows):
        node, share, top = np.uint64(0), 1.0, 0
        while True:
            slot, cut, first, last = tests[node, 0], tests[node, 1], tests[node, 2], tests[node, 3]
            code = 0 if slot < 0 else codes[np.uint32(slot), np.uint64(row)]
            if code == MISSING:
                for i in range(first, last):
                    waiting[top], parts[top] = children[i], share * shares[i]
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
            node, share = np.uint64(waiting[top]), parts[top]
        row += 1
    return size, row
