"""From the paths of a tree to a short, ordered list of rules, judged on some cases.

A tree's if-then rules, which predict by themselves.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dask_reduce.base.sql import Dialect
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.jit import kernel, trailing_zeros
from dask_reduce.tree.export import cases, shown
from dask_reduce.tree.nodes import LEAF, Attribute, CodedClassifier, Coder, Tree
from dask_reduce.tree.prune import TreeSettings, expected_errors
from dask_reduce.tree.split import SMALL
from dask_reduce.tree.training import CLASS, WEIGHT, Training

AT_MOST, ABOVE, EQUALS = "<=", ">", "="
#: Each takes a bit for each case.
_CACHED_TESTS = 4096
#: The share of a class that may lie in leaves that the sample barely saw, and be left to chance.
_MOST_UNSEEN = 0.05
#: A sample with fewer rows of a leaf cannot tell which of its tests are needed.
_FEWEST_ROWS = 30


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


class RuleMatcher:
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


class _Cases:
    """The sample that rules are judged on. A set of its rows is an array of bits."""

    def __init__(self, training: Training, sample: pa.Table, paths: Sequence[Clause]) -> None:
        judge = RuleMatcher(training.attributes, [test for path in paths for test in path.tests])
        codes = judge.coder.codes(lambda column: one_chunk(sample.column(column)), sample.num_rows)
        self.classes, self.weights = np.array(sample[CLASS], np.int32), np.array(sample[WEIGHT])
        self.width, words = len(training.classes), -(-sample.num_rows // 64)
        self.every = np.full(words, np.iinfo(np.uint64).max, "<u8")

        @functools.lru_cache(_CACHED_TESTS)
        def bits(test: Test) -> np.ndarray:
            packed = np.packbits(judge.holds(test, codes), bitorder="little")
            return np.concatenate([packed, np.zeros(8 * words - len(packed), np.uint8)]).view("<u8")

        self.bits = bits

    def covered(self, rule: Clause, among: np.ndarray) -> np.ndarray:
        return functools.reduce(np.bitwise_and, map(self.bits, rule.tests), among)

    def rows(self, bits: np.ndarray) -> np.ndarray:
        flags = np.unpackbits(bits.view(np.uint8), count=len(self.classes), bitorder="little")
        return np.flatnonzero(flags.view(bool))

    def counts(self, bits: np.ndarray) -> np.ndarray:
        """The weight of each class."""
        rows = self.rows(bits)
        return np.bincount(self.classes[rows], self.weights[rows], self.width)


def simplified_rules(
    tree: Tree, training: Training, sample: pa.Table, settings: TreeSettings, most: int | None
) -> list[Clause]:
    """The rules in the order in which they are tried. The last has no test.

    Simplifying trades a few errors for fewer tests, but a few errors can be all of a rare class.
    If a class would lose too much, the paths to the leaves at stake come first, unsimplified.
    """
    leaves = _largest_leaves(tree, most) if tree.size > 1 else np.empty(0, np.intp)
    paths = list(_paths(tree, training, leaves.tolist()))
    cases = _Cases(training, sample, paths)
    simplified = []
    for path in paths:
        holding = np.stack([*map(cases.bits, path.tests)])
        kept, rate = _drop_tests(holding, cases.classes, cases.weights, path.class_, settings)
        simplified.append((Clause(tuple(itertools.compress(path.tests, kept)), path.class_), rate))

    share = sample.num_rows / training.rows
    members = [cases.rows(cases.covered(path, cases.every)) for path in paths]
    labels = np.array([path.class_ for path in paths], np.intp)
    sizes = tree.counts[0] * share
    # The rarer a class, the smaller the share of it that may be lost.
    allowed = sizes * sizes / sizes.sum()
    right = tree.counts[leaves, labels] * share
    # What the rules do with a leaf that the sample barely saw is unknown, so all of it is at stake.
    unseen = np.array([share < 1 and len(rows) < _FEWEST_ROWS for rows in members], bool)
    whole = (
        unseen & (np.bincount(labels, right * unseen, cases.width) > _MOST_UNSEEN * sizes)[labels]
    )
    while True:
        first = []
        for i in np.flatnonzero(whole):
            counts = np.bincount(cases.classes[members[i]], cases.weights[members[i]], cases.width)
            counts = tree.counts[leaves[i]] * share if unseen[i] else counts
            total = counts.sum()
            first.append(paths[i]._replace(cases=total, errors=total - counts[labels[i]]))
        rates = dict(itertools.compress(simplified, ~whole))
        rules, given = _ordered(first, rates, cases, tree.counts[0], settings)
        missed = cases.weights * (given != cases.classes)
        lost = [missed[r] @ (cases.classes[r] == c) for r, c in zip(members, labels, strict=True)]
        stake = np.where(unseen, right, lost) * ~whole
        more = (stake > 0) & (np.bincount(labels, stake, cases.width) > allowed)[labels]
        if not more.any():
            return rules
        whole |= more


def _ordered(
    first: Sequence[Clause],
    rates: Mapping[Clause, float],
    cases: _Cases,
    priors: np.ndarray,
    settings: TreeSettings,
) -> tuple[list[Clause], np.ndarray]:
    """`first`, the useful ones of the other rules, and the default; and each case's class by them.

    Next comes the rule that is surest on the cases still left, if its class leads among them.
    """
    rules, left, given = [], cases.every.copy(), np.empty_like(cases.classes)

    def add(rule: Clause) -> None:
        covered = cases.covered(rule, left)
        given[cases.rows(covered)] = rule.class_
        left[:] &= ~covered
        rules.append(rule)

    for rule in first:
        add(rule)
    waiting = sorted((rate, i, rule) for i, (rule, rate) in enumerate(rates.items()))
    while waiting:
        _, i, rule = heapq.heappop(waiting)
        counts = cases.counts(cases.covered(rule, left))
        total, right = counts.sum(), counts[rule.class_]
        if right <= np.delete(counts, rule.class_).max() + SMALL:
            continue
        rate = expected_errors(total, total - right, settings) / total
        if waiting and rate > waiting[0][0]:
            heapq.heappush(waiting, (rate, i, rule))
        else:
            add(rule._replace(cases=total, errors=total - right))
    counts = cases.counts(left)
    default = int(np.lexsort((priors, counts))[-1])
    add(Clause((), default, counts.sum(), counts.sum() - counts[default]))
    return rules, given


def _largest_leaves(tree: Tree, most: int | None) -> np.ndarray:
    """The classes take turns, so that a rare one has rules too."""
    leaves = np.flatnonzero(tree.column == LEAF)
    classes = tree.counts[leaves].argmax(axis=1)
    order = np.lexsort((-tree.totals[leaves], classes))
    turns = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    return np.sort(leaves[order[np.argsort(turns, kind="stable")[:most]]])


def _paths(tree: Tree, training: Training, leaves: Iterable[int]) -> Iterator[Clause]:
    """Equal tests are one object, since most of them lie on many paths."""
    known: dict[Test, Test] = {}
    for leaf in leaves:
        path = _path(tree, training, leaf)
        yield path._replace(tests=tuple(known.setdefault(test, test) for test in path.tests))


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
    holding: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    class_: int,
    settings: TreeSettings,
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


#: Rows to try all rules on at a time, so that their codes stay in the processor's cache.
_BLOCK = 1 << 16


@dataclass(frozen=True)
class RuleCondition:
    """``column operator value``, where the operator is ``<=``, ``>`` or ``=``."""

    column: str
    operator: str
    value: Any
    type: pa.DataType = field(repr=False, compare=False)

    def __str__(self) -> str:
        return f"{shown(self.column)} {self.operator} {shown(self.value, self.type)}"


@dataclass(frozen=True)
class TreeRule:
    """Rows that meet all `conditions` get `label`.

    `cases` is the weight of the rows for which this was the first rule to hold, and `errors` that
    of the ones among them that were of another class.
    """

    conditions: tuple[RuleCondition, ...]
    label: Any
    cases: float
    errors: float

    def __str__(self) -> str:
        tests = " and ".join(map(str, self.conditions))
        start = f"if {tests} then" if tests else "otherwise"
        return f"{start} {shown(self.label)} {cases(self.cases, self.errors)}"

    def _sql(self, sql: Dialect) -> str:
        bounded = {c.column for c in self.conditions if c.operator == AT_MOST}
        parts = []
        for c in self.conditions:
            value = sql.threshold(c.value, c.type) if c.operator in (AT_MOST, ABOVE) else c.value
            parts.append(sql.comparison(sql.name(c.column), c.operator, value))
            if c.operator == ABOVE and pa.types.is_floating(c.type) and c.column not in bounded:
                parts.append(sql.is_number(sql.name(c.column)))
        return f"WHEN {' AND '.join(parts)} THEN {sql.literal(self.label)}"


class RuleClass(CodedClassifier):
    def __init__(
        self, clauses: Sequence[Clause], attributes: Sequence[Attribute], classes: pa.Array
    ) -> None:
        self.clauses = clauses
        self.judge = RuleMatcher(attributes, [test for clause in clauses for test in clause.tests])
        super().__init__(self.judge.coder, classes)

    def predict(self, batch: Batch) -> np.ndarray:
        codes = self.coder.codes(self.encoded(batch), batch.num_rows)
        found = np.full(batch.num_rows, self.clauses[-1].class_, np.int32)
        for start in range(0, batch.num_rows, _BLOCK):
            block, out = codes[:, start : start + _BLOCK], found[start : start + _BLOCK]
            for (first, *rest), class_, *_ in reversed(self.clauses[:-1]):
                holds = self.judge.holds(first, block)
                for test in rest:
                    holds &= self.judge.holds(test, block)
                out[holds] = class_
        return found


class RuleList:
    """Rules in order: the first that holds decides, and otherwise the class is `default`.

    No condition holds for a missing value. Iterate over the list for its rules.

    Attributes
    ----------
    default
        The class of the rows that no rule covers.
    rows : int
        How many rows the rules were simplified and counted on.
    sampled : bool
        Whether those were a sample of the training rows.
    """

    def __init__(
        self,
        step: RuleClass,
        rows: int,
        sampled: bool,
        predict: Callable[[CodedClassifier, Any], Any],
        score: Callable[[CodedClassifier, Any, Any, Any], float],
    ) -> None:
        self._step, self._predict, self._score = step, predict, score
        self.rows, self.sampled = rows, sampled
        *self._rules, self._otherwise = map(self._readable, step.clauses)
        self.default = self._otherwise.label

    def _readable(self, clause: Clause) -> TreeRule:
        conditions = []
        for column, operator, operand in clause.tests:
            known = self._step.coder.used[column]
            conditions.append(RuleCondition(known.name, operator, known.value(operand), known.type))
        label = self._step.classes[clause.class_].as_py()
        return TreeRule(tuple(conditions), label, float(clause.cases), float(clause.errors))

    def __len__(self) -> int:
        return len(self._rules)

    def __iter__(self) -> Iterator[TreeRule]:
        return iter(self._rules)

    def __getitem__(self, index: int) -> TreeRule:
        return self._rules[index]

    def __repr__(self) -> str:
        note = [f"(counted on a sample of {self.rows:,} rows)"] * self.sampled
        return "\n".join([*map(str, self._rules), str(self._otherwise), *note])

    def predict(self, X: Any) -> Any:
        """Each row's class by these rules, in the form that the classifier's `predict` gives."""
        return self._predict(self._step, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of these rules, in one pass."""
        return self._score(self._step, X, y, sample_weight)

    def to_sql(self, dialect: str | None = None) -> str:
        """One SQL expression that gives what `predict` does.

        `dialect` is as for :meth:`QuantileBinner.to_sql`. The default is standard SQL, for DuckDB
        and PostgreSQL. Spark and MySQL would read its quoted names as text, so name those.
        """
        sql = Dialect(dialect)
        if not self._rules:
            return sql.literal(self.default)
        lines = [*(rule._sql(sql) for rule in self._rules), f"ELSE {sql.literal(self.default)}"]
        return "\n  ".join(["CASE", *lines]) + "\nEND"
