"""From the paths of a tree to a short, ordered list of rules, judged on some cases."""

import functools
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import one_chunk
from dask_reduce.core.jit import kernel, trailing_zeros
from dask_reduce.rules.attributes import Attribute, Coder
from dask_reduce.rules.pruning import Settings, expected_errors
from dask_reduce.rules.splitting import SMALL
from dask_reduce.rules.training import CLASS, WEIGHT, Training
from dask_reduce.rules.tree import LEAF, Tree

AT_MOST, ABOVE, EQUALS = "<=", ">", "="
#: Each takes a bit for each case.
_CACHED_TESTS = 4096


class Test(NamedTuple):
    column: int
    operator: str
    operand: int


class Clause(NamedTuple):
    """A rule in codes, with the weight of the cases that it decides and of those it gets wrong."""

    tests: tuple[Test, ...]
    class_: int
    cases: float = 0.0
    errors: float = 0.0


class Judge:
    """Decides some tests on coded rows. No test holds for a missing value."""

    def __init__(self, attributes: Sequence[Attribute], tests: Sequence[Test]) -> None:
        tests = list(dict.fromkeys(tests))
        columns = np.array([test.column for test in tests], np.int64)
        self.coder = Coder(
            attributes, columns, np.array([test.operand for test in tests], np.int64)
        )
        places = zip(self.coder.slots, self.coder.cuts, strict=True)
        self._places = dict(zip(tests, places, strict=True))

    def holds(self, test: Test, codes: np.ndarray) -> np.ndarray:
        slot, cut = self._places[test]
        if test.operator == AT_MOST:
            return codes[slot].view(np.uint32) <= np.uint32(cut)
        return codes[slot] > cut if test.operator == ABOVE else codes[slot] == cut


def simplified_rules(
    tree: Tree, training: Training, sample: pa.Table, settings: Settings, most: int
) -> list[Clause]:
    """The rules in the order in which they are tried. The last has no test."""
    paths = [_path(tree, training, leaf) for leaf in _largest_leaves(tree, most)]
    judge = Judge(training.attributes, [test for path in paths for test in path.tests])
    codes = judge.coder.codes(lambda column: one_chunk(sample.column(column)), sample.num_rows)
    classes, weights = np.array(sample[CLASS], np.int32), np.array(sample[WEIGHT])
    words = -(-sample.num_rows // 64)

    @functools.lru_cache(_CACHED_TESTS)
    def bits(test: Test) -> np.ndarray:
        packed = np.packbits(judge.holds(test, codes), bitorder="little")
        return np.concatenate([packed, np.zeros(8 * words - len(packed), np.uint8)]).view("<u8")

    rates: dict[Clause, float] = {}
    for path in paths:
        if path.tests:
            holding = np.stack([*map(bits, path.tests)])
            kept, rate = _drop_tests(holding, classes, weights, path.class_, settings)
            tests = tuple(test for test, keep in zip(path.tests, kept, strict=True) if keep)
            rates.setdefault(Clause(tests, path.class_), rate)

    # Next comes the rule that is surest on the cases still left, if its class leads among them.
    rules, width = [], len(training.classes)
    left = np.full(words, np.iinfo(np.uint64).max, "<u8")
    waiting = sorted((rate, i, rule) for i, (rule, rate) in enumerate(rates.items()))
    while waiting:
        _, i, rule = heapq.heappop(waiting)
        covered = functools.reduce(np.bitwise_and, map(bits, rule.tests), left)
        rows = _members(covered, len(classes))
        counts = np.bincount(classes[rows], weights[rows], width)
        total, right = counts.sum(), counts[rule.class_]
        if right <= np.delete(counts, rule.class_).max() + SMALL:
            continue
        rate = expected_errors(total, total - right, settings) / total
        if waiting and rate > waiting[0][0]:
            heapq.heappush(waiting, (rate, i, rule))
        else:
            rules.append(rule._replace(cases=total, errors=total - right))
            left &= ~covered
    rows = _members(left, len(classes))
    counts = np.bincount(classes[rows], weights[rows], width)
    default = int(np.lexsort((tree.counts[0], counts))[-1])
    return [*rules, Clause((), default, counts.sum(), counts.sum() - counts[default])]


def _members(bits: np.ndarray, size: int) -> np.ndarray:
    return np.flatnonzero(
        np.unpackbits(bits.view(np.uint8), count=size, bitorder="little").view(bool)
    )


def _largest_leaves(tree: Tree, most: int) -> np.ndarray:
    """The classes take turns, so that a rare one has rules too."""
    leaves = np.flatnonzero(tree.column == LEAF)
    classes = tree.counts[leaves].argmax(axis=1)
    order = np.lexsort((-tree.totals[leaves], classes))
    turns = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    return np.sort(leaves[order[np.argsort(turns, kind="stable")[:most]]])


def _path(tree: Tree, training: Training, leaf: int) -> Clause:
    """The tests that lead to a leaf, without those that a later one implies."""
    tests: dict[tuple[int, str], int] = {}
    node = leaf
    while node:
        parent, branch = tree.parent[node], int(tree.branch[node])
        column = int(tree.column[parent])
        if training.attributes[column].ordered:
            tests.setdefault((column, ABOVE if branch else AT_MOST), int(tree.threshold[parent]))
        else:
            tests[column, EQUALS] = branch
        node = parent
    listed = tuple(Test(*key, operand) for key, operand in reversed(tests.items()))
    return Clause(listed, int(tree.counts[leaf].argmax()))


@kernel()
def _drop_tests(
    holding: np.ndarray, classes: np.ndarray, weights: np.ndarray, class_: int, settings: Settings
) -> tuple[np.ndarray, float]:
    """Which tests stay, and the rule's pessimistic error rate. `holding` has a bit for each case.

    While the rate is no worse without some test, the one that it is best without goes.
    """
    tests, words = holding.shape
    kept = np.ones(tests, np.bool_)
    # The cases that only test i shuts out, and in the last row those that pass all.
    sums = np.empty((tests + 1, 2))
    for remaining in range(tests, 0, -1):
        sums[:] = 0.0
        for word in range(words):
            once = twice = np.uint64(0)
            for test in range(tests):
                if kept[test]:
                    twice |= once & ~holding[test, word]
                    once |= ~holding[test, word]
            for test in range(tests + 1):
                members = ~once
                if test < tests:
                    members = ~holding[test, word] & ~twice if kept[test] else np.uint64(0)
                while members:
                    row = 64 * word + trailing_zeros(members)
                    members &= members - np.uint64(1)
                    if row < len(classes):
                        sums[test, 0] += weights[row]
                        sums[test, 1] += weights[row] * (classes[row] != class_)
        total, errors = sums[tests, 0], sums[tests, 1]
        rate = expected_errors(total, errors, settings) / total if total > SMALL else 1.0
        best, least = -1, math.inf
        for test in range(tests if remaining > 1 else 0):
            wider = total + sums[test, 0]
            if kept[test]:
                expected = expected_errors(wider, errors + sums[test, 1], settings)
                without = expected / wider if wider > SMALL else 1.0
                if without <= least:
                    best, least = test, without
        if least > rate + 1e-12:
            break
        kept[best] = False
    return kept, rate
