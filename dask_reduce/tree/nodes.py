"""A decision tree as flat arrays, and sending rows down it. Nothing here recurses.

The columns that a tree tests, and their values as small integer codes.

Classifying a batch of rows with a fitted tree.
"""

import decimal
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.arrays import as_times, axis_of, is_infinite, on_axis, present
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import changed_type, family, is_text, tick
from dask_reduce.core.grouping import Tally, canonical
from dask_reduce.core.jit import kernel
from dask_reduce.models.predict import Predictor
from dask_reduce.stats.entropy import total_entropies_in_bits
from dask_reduce.summaries.bin_totals import bin_codes

MISSING = -1
#: `bin_codes` gives 16 bits, and its table pays only for many values.
_MOST_CUTS, _FEWEST_VALUES = 30_000, 4096


@dataclass(frozen=True, eq=False)
class Attribute:
    """A column with its `categories` in order, or an ordered one if it has none.

    A test's *operand* is 64 bits: a category's code, or a threshold on the column's axis.
    """

    name: str
    type: pa.DataType
    categories: pa.Array | None = None

    @property
    def ordered(self) -> bool:
        return self.categories is None

    def encoded(self, array: pa.Array) -> pa.Array:
        """Categories as their codes, with one more code for all unseen ones. Others pass."""
        if self.categories is not None:
            return positions_in(self.categories, array, self.name)
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if _comparable(array.type, self.type):
            return array
        if canonical(array).null_count == len(array):
            return pa.nulls(len(array), self.type)
        raise changed_type(self.name, array.type, self.type)

    def codes(self, encoded: pa.Array, thresholds: np.ndarray) -> np.ndarray:
        """Category codes, or how many of the ascending `thresholds` are below each value."""
        if not self.ordered:
            return encoded.fill_null(MISSING).to_numpy()
        values, valid = on_axis(encoded)
        below = 0
        if encoded.type != self.type:
            below, thresholds = _converted(thresholds, self.type, encoded.type)
        with np.errstate(over="ignore"):
            cuts = np.nextafter(thresholds, np.inf) if values.dtype.kind == "f" else thresholds + 1
        quick = len(values) >= _FEWEST_VALUES and len(cuts) <= _MOST_CUTS
        if quick and np.isfinite(cuts).all() and (cuts > thresholds).all():
            codes = bin_codes(values, cuts).astype(np.int32)
        else:
            codes = thresholds.searchsorted(values).astype(np.int32)
        if below:
            codes += below
        if len(known := present(values, valid)):
            codes = np.where(known, codes, MISSING)
        return codes

    def value(self, operand: int) -> Any:
        """An operand as the user knows it."""
        if self.categories is not None:
            return self.categories[operand].as_py()
        number = np.int64(operand).view(axis_of(self.type)).item()
        if pa.types.is_temporal(self.type):
            if is_infinite(np.array(number), self.type):  # Python has no such date
                return "infinity" if number > 0 else "-infinity"
            return as_times([number], self.type)[0].as_py()
        return _as_decimal(number) if pa.types.is_decimal(self.type) else number + 0


def _as_decimal(number: float) -> decimal.Decimal:
    """The shortest decimal that has this float."""
    return decimal.Decimal(repr(number).removesuffix(".0"))


def positions_in(known: pa.Array, array: pa.Array, name: str) -> pa.Array:
    """Where each value is in `known`: null if it is missing, and `len(known)` if it is absent."""
    tally = Tally.of([array])
    (values,) = tally.keys
    missing = values.is_null().to_numpy(zero_copy_only=False)
    found = np.full(len(values), len(known), np.int32)
    if len(known) and not missing.all():
        if not _comparable(values.type, known.type):
            raise changed_type(name, values.type, known.type)
        if values.type == known.type:
            found = pc.index_in(values, known).fill_null(len(known)).to_numpy()
        else:  # Python compares numbers of any two types exactly
            places = {value: i for i, value in enumerate(known.to_pylist())}
            found[:] = [places.get(value, len(known)) for value in values.to_pylist()]
    return pa.array(found, mask=missing).take(tally.codes)


def _comparable(first: pa.DataType, second: pa.DataType) -> bool:
    """Bytes are in the family of text, but no category of bytes equals one of text."""
    if family(first) == "text":
        return first == second or (is_text(first) and is_text(second))
    return family(first) == family(second)


def _converted(
    thresholds: np.ndarray, fitted: pa.DataType, given: pa.DataType
) -> tuple[int, np.ndarray]:
    """How many thresholds are below all values of type `given`, and the rest on its axis."""
    axis = axis_of(given)
    factor = Fraction(tick(fitted), tick(given)) if pa.types.is_temporal(given) else 1
    if axis == thresholds.dtype and factor == 1:
        return 0, thresholds
    exact = thresholds.tolist()
    if axis.kind == "f":
        return 0, np.array(
            [float(t) if float(t) <= t else math.nextafter(t, -math.inf) for t in exact]
        )
    limits = np.iinfo(axis)
    whole = [t if math.isinf(t) else math.floor(Fraction(t) * factor) for t in exact]
    inside = [min(t, limits.max) for t in whole if t >= limits.min]
    return len(whole) - len(inside), np.array(inside, axis)


class Coder:
    """Codes the columns that some tests use, just finely enough to decide those tests.

    Test i is on row `slots[i]` of the codes. It holds for the code `cuts[i]`, and if its operand
    is a threshold, also for lower codes that are not `MISSING`.
    """

    def __init__(
        self, attributes: Sequence[Attribute], columns: np.ndarray, operands: np.ndarray
    ) -> None:
        self.used = {int(column): attributes[column] for column in np.unique(columns[columns >= 0])}
        self.slots = np.full(len(columns), -1, np.int32)
        self.cuts = np.zeros(len(columns), np.int32)
        self._thresholds = []
        for slot, (column, attribute) in enumerate(self.used.items()):
            tests = np.flatnonzero(columns == column)
            thresholds = cuts = operands[tests]
            if attribute.ordered:
                thresholds, cuts = np.unique(
                    cuts.view(axis_of(attribute.type)), return_inverse=True
                )
            self.slots[tests], self.cuts[tests] = slot, cuts
            self._thresholds.append(thresholds)

    def codes(self, encoded: Callable[[int], pa.Array], rows: int) -> np.ndarray:
        """`encoded` gives a column by its number."""
        codes = np.empty((len(self.used), rows), np.int32)
        for slot, (column, attribute) in enumerate(self.used.items()):
            codes[slot] = attribute.codes(encoded(column), self._thresholds[slot])
        return codes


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
        entropy = total_entropies_in_bits(self.counts)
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


class RoutedRows(NamedTuple):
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

    def route(self, encoded: Callable[[int], pa.Array], rows: int) -> Iterator[RoutedRows]:
        """In pieces of bounded size, since a missing value sends a row down every branch."""
        codes, row = self.coder.codes(encoded, rows), 0
        room = rows + len(self._tests)
        while row < rows:
            out = RoutedRows(np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room))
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


class CodedClassifier(Predictor):
    """A tree or a rule list, which both test the codes of a tree's attributes."""

    classes: pa.Array

    def __init__(self, coder: Coder, classes: pa.Array) -> None:
        self.coder, self.classes = coder, classes
        self.reads = [attribute.name for attribute in coder.used.values()]

    def truth_and_prediction(self, batch: Batch, target: str) -> tuple[np.ndarray, np.ndarray]:
        truth = positions_in(self.classes, batch.stored(target), target)
        return truth.to_numpy(), self.predict(batch)

    def encoded(self, batch: Batch) -> Callable[[int], pa.Array]:
        used = self.coder.used
        return lambda column: used[column].encoded(batch.stored(used[column].name))


class TreeClassifier(CodedClassifier):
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
            _mix(*arrivals, self.shares, codes, table)
        return codes


@kernel()
def _mix(
    rows: np.ndarray,
    nodes: np.ndarray,
    parts: np.ndarray,
    shares: np.ndarray,
    codes: np.ndarray,
    table: np.ndarray,
) -> None:
    """Each row's likeliest class, and its probabilities if `table` has room for them."""
    mixed = np.zeros(shares.shape[1])
    for i in range(len(rows)):
        for class_ in range(len(mixed)):
            mixed[class_] += parts[i] * shares[nodes[i], class_]
        if i + 1 == len(rows) or rows[i + 1] != rows[i]:
            best, most = 0, -1.0
            for class_ in range(len(mixed)):
                if mixed[class_] > most:
                    best, most = class_, mixed[class_]
                if table.shape[1]:
                    table[class_, rows[i]] = min(mixed[class_], 1.0)
                mixed[class_] = 0.0
            codes[rows[i]] = best
