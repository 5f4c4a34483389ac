"""A tree's paths as a short, ordered list of if-then rules.

`simplified_rules` derives the list, as `Clause` tuples of codes, from a sample of the cases.
`RuleList` is what users see: it prints, predicts and writes SQL.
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

from dask_reduce.base.sql import SqlWriter
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.jit import kernel, trailing_zeros
from dask_reduce.tree.attributes import Attribute, Coder
from dask_reduce.tree.export import format_cases, format_value
from dask_reduce.tree.nodes import LEAF, CodedClassifier, Tree
from dask_reduce.tree.prune import TreeSettings, expected_errors
from dask_reduce.tree.split import EPSILON
from dask_reduce.tree.training import CLASS, WEIGHT, Training
from dask_reduce.typing import Data, TargetLike

AT_MOST, ABOVE, EQUALS = "<=", ">", "="
#: The most tests whose results are cached. A result takes one bit per case.
_CACHED_TESTS = 4096
#: If more than this share of a class lies in undersampled leaves, their paths are not simplified.
_MAX_UNDERSAMPLED_SHARE = 0.05
#: A leaf with fewer rows in the sample is undersampled: too few to show which tests it needs.
_MIN_LEAF_ROWS = 30


class Test(NamedTuple):
    """One condition: an attribute's number, an operator, and an operand (see `Attribute`)."""

    column: int
    operator: str
    operand: int


class Clause(NamedTuple):
    """A rule in codes, with the weight of the cases that it decides and of its errors."""

    tests: tuple[Test, ...]
    class_: int
    cases: float = 0.0
    errors: float = 0.0


class RuleMatcher:
    """Evaluates tests on coded rows. No test holds for a missing value."""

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


class _RuleSample:
    """The sample on which rules are evaluated. Sets of its rows are bitsets."""

    def __init__(self, training: Training, sample: pa.Table, paths: Sequence[Clause]) -> None:
        matcher = RuleMatcher(training.attributes, [test for path in paths for test in path.tests])
        codes = matcher.coder.codes(
            lambda column: one_chunk(sample.column(column)), sample.num_rows
        )
        self.classes, self.weights = np.array(sample[CLASS], np.int32), np.array(sample[WEIGHT])
        self.n_classes, words = len(training.classes), -(-sample.num_rows // 64)
        self.all_rows = np.full(words, np.iinfo(np.uint64).max, "<u8")

        @functools.lru_cache(_CACHED_TESTS)
        def bits(test: Test) -> np.ndarray:
            packed = np.packbits(matcher.holds(test, codes), bitorder="little")
            return np.concatenate([packed, np.zeros(8 * words - len(packed), np.uint8)]).view("<u8")

        self.bits = bits

    def covered(self, rule: Clause, among: np.ndarray) -> np.ndarray:
        """Return the bitset of the rows in `among` that pass all of the rule's tests."""
        return functools.reduce(np.bitwise_and, map(self.bits, rule.tests), among)

    def rows(self, bits: np.ndarray) -> np.ndarray:
        flags = np.unpackbits(bits.view(np.uint8), count=len(self.classes), bitorder="little")
        return np.flatnonzero(flags.view(bool))

    def counts(self, bits: np.ndarray) -> np.ndarray:
        """The weight of each class."""
        rows = self.rows(bits)
        return np.bincount(self.classes[rows], self.weights[rows], self.n_classes)


def simplified_rules(
    tree: Tree, training: Training, sample: pa.Table, settings: TreeSettings, max_rules: int | None
) -> list[Clause]:
    """Return the rules in the order in which they are tried. The last, the default, has no test.

    Simplifying trades a few errors for fewer tests, but a few errors can be all of a rare class. If
    a class would lose too many cases, the paths to its affected leaves come first, unsimplified.
    """
    leaves = _largest_leaves(tree, max_rules) if tree.size > 1 else np.empty(0, np.intp)
    paths = list(_paths(tree, training, leaves.tolist()))
    cases = _RuleSample(training, sample, paths)
    simplified = []
    for path in paths:
        holding = np.stack([*map(cases.bits, path.tests)])
        kept, rate = _drop_tests(holding, cases.classes, cases.weights, path.class_, settings)
        simplified.append((Clause(tuple(itertools.compress(path.tests, kept)), path.class_), rate))

    share = sample.num_rows / training.rows
    members = [cases.rows(cases.covered(path, cases.all_rows)) for path in paths]
    labels = np.array([path.class_ for path in paths], np.intp)
    sizes = tree.counts[0] * share
    # The rarer a class, the smaller the share of it that may be lost.
    allowed = sizes * sizes / sizes.sum()
    correct = tree.counts[leaves, labels] * share
    # How the rules treat an undersampled leaf is unknown, so all its cases count as at risk.
    undersampled = np.array([share < 1 and len(rows) < _MIN_LEAF_ROWS for rows in members], bool)
    verbatim = (
        undersampled
        & (
            np.bincount(labels, correct * undersampled, cases.n_classes)
            > _MAX_UNDERSAMPLED_SHARE * sizes
        )[labels]
    )
    while True:
        first = []
        for i in np.flatnonzero(verbatim):
            counts = np.bincount(
                cases.classes[members[i]], cases.weights[members[i]], cases.n_classes
            )
            counts = tree.counts[leaves[i]] * share if undersampled[i] else counts
            total = counts.sum()
            first.append(paths[i]._replace(cases=total, errors=total - counts[labels[i]]))
        rates = dict(itertools.compress(simplified, ~verbatim))
        rules, predicted = _order_rules(first, rates, cases, tree.counts[0], settings)
        missed = cases.weights * (predicted != cases.classes)
        lost = [missed[r] @ (cases.classes[r] == c) for r, c in zip(members, labels, strict=True)]
        at_risk = np.where(undersampled, correct, lost) * ~verbatim
        more = (at_risk > 0) & (np.bincount(labels, at_risk, cases.n_classes) > allowed)[labels]
        if not more.any():
            return rules
        verbatim |= more


def _order_rules(
    first: Sequence[Clause],
    rates: Mapping[Clause, float],
    cases: _RuleSample,
    priors: np.ndarray,
    settings: TreeSettings,
) -> tuple[list[Clause], np.ndarray]:
    """Return `first`, the useful rules of `rates` and a default; and each case's predicted class.

    The next rule is always the one of lowest pessimistic error rate on the cases still uncovered. A
    rule is dropped if its class is not the majority of those that it covers.
    """
    rules, uncovered, predicted = [], cases.all_rows.copy(), np.empty_like(cases.classes)

    def add(rule: Clause) -> None:
        covered = cases.covered(rule, uncovered)
        predicted[cases.rows(covered)] = rule.class_
        uncovered[:] &= ~covered
        rules.append(rule)

    for rule in first:
        add(rule)
    heap = sorted((rate, i, rule) for i, (rule, rate) in enumerate(rates.items()))
    while heap:
        _, i, rule = heapq.heappop(heap)
        counts = cases.counts(cases.covered(rule, uncovered))
        total, correct = counts.sum(), counts[rule.class_]
        if correct <= np.delete(counts, rule.class_).max() + EPSILON:
            continue
        rate = expected_errors(total, total - correct, settings) / total
        if heap and rate > heap[0][0]:
            heapq.heappush(heap, (rate, i, rule))
        else:
            add(rule._replace(cases=total, errors=total - correct))
    counts = cases.counts(uncovered)
    default = int(np.lexsort((priors, counts))[-1])
    add(Clause((), default, counts.sum(), counts.sum() - counts[default]))
    return rules, predicted


def _largest_leaves(tree: Tree, max_rules: int | None) -> np.ndarray:
    """Return up to `max_rules` leaves. Classes take turns, so that a rare one has rules too."""
    leaves = np.flatnonzero(tree.column == LEAF)
    classes = tree.counts[leaves].argmax(axis=1)
    order = np.lexsort((-tree.totals[leaves], classes))
    turns = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    return np.sort(leaves[order[np.argsort(turns, kind="stable")[:max_rules]]])


def _paths(tree: Tree, training: Training, leaves: Iterable[int]) -> Iterator[Clause]:
    """Yield each leaf's path as a rule. Equal tests are interned, since paths share most."""
    known: dict[Test, Test] = {}
    for leaf in leaves:
        path = _path(tree, training, leaf)
        yield path._replace(tests=tuple(known.setdefault(test, test) for test in path.tests))


def _path(tree: Tree, training: Training, leaf: int) -> Clause:
    """Return the tests that lead to a leaf, without those that a deeper one implies."""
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
    """Generalize a rule. Return a mask of the tests kept, and its pessimistic error rate.

    `holding[test]` is the bitset of the cases that pass a test. The test whose removal gives the
    lowest rate is dropped repeatedly, while the rate does not rise.
    """
    tests, words = holding.shape
    kept = np.ones(tests, np.bool_)
    # The weight and errors of the cases that fail only test i; in the last row, of those that fail
    # none.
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
        rate = expected_errors(total, errors, settings) / total if total > EPSILON else 1.0
        best, least = -1, math.inf
        for test in range(tests if remaining > 1 else 0):
            wider = total + sums[test, 0]
            if kept[test]:
                expected = expected_errors(wider, errors + sums[test, 1], settings)
                without = expected / wider if wider > EPSILON else 1.0
                if without <= least:
                    best, least = test, without
        if least > rate + 1e-12:
            break
        kept[best] = False
    return kept, rate


#: All rules are tried on this many rows at a time, so that the codes stay in the CPU cache.
_BLOCK_ROWS = 1 << 16


@dataclass(frozen=True)
class RuleCondition:
    """``column operator value``, where the operator is ``<=``, ``>`` or ``=``."""

    column: str
    operator: str
    value: Any
    type: pa.DataType = field(repr=False, compare=False)

    def __str__(self) -> str:
        return f"{format_value(self.column)} {self.operator} {format_value(self.value, self.type)}"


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
        return f"{start} {format_value(self.label)} {format_cases(self.cases, self.errors)}"

    def _sql(self, sql: SqlWriter) -> str:
        bounded = {c.column for c in self.conditions if c.operator == AT_MOST}
        parts = []
        for c in self.conditions:
            value = sql.threshold(c.value, c.type) if c.operator in (AT_MOST, ABOVE) else c.value
            parts.append(sql.comparison(sql.name(c.column), c.operator, value))
            if c.operator == ABOVE and pa.types.is_floating(c.type) and c.column not in bounded:
                parts.append(sql.is_number(sql.name(c.column)))
        return f"WHEN {' AND '.join(parts)} THEN {sql.literal(self.label)}"


class RuleClassifier(CodedClassifier):
    """Predicts the class of the first rule that holds."""

    def __init__(
        self, clauses: Sequence[Clause], attributes: Sequence[Attribute], classes: pa.Array
    ) -> None:
        self.clauses = clauses
        self.matcher = RuleMatcher(
            attributes, [test for clause in clauses for test in clause.tests]
        )
        super().__init__(self.matcher.coder, classes)

    def predict(self, batch: Batch) -> np.ndarray:
        codes = self.coder.codes(self.encoded(batch), batch.num_rows)
        predicted = np.full(batch.num_rows, self.clauses[-1].class_, np.int32)
        for start in range(0, batch.num_rows, _BLOCK_ROWS):
            block, out = (
                codes[:, start : start + _BLOCK_ROWS],
                predicted[start : start + _BLOCK_ROWS],
            )
            for (first, *rest), class_, *_ in reversed(self.clauses[:-1]):
                holds = self.matcher.holds(first, block)
                for test in rest:
                    holds &= self.matcher.holds(test, block)
                out[holds] = class_
        return predicted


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

    See Also
    --------
    C45Classifier : Its `rules_` is a rule list.
    minimal_rules : Rough-set rules, which have no order.
    """

    def __init__(
        self,
        step: RuleClassifier,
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
            attribute = self._step.coder.used[column]
            conditions.append(
                RuleCondition(attribute.name, operator, attribute.value(operand), attribute.type)
            )
        label = self._step.classes[clause.class_].as_py()
        return TreeRule(tuple(conditions), label, float(clause.cases), float(clause.errors))

    def __len__(self) -> int:
        return len(self._rules)

    def __iter__(self) -> Iterator[TreeRule]:
        return iter(self._rules)

    def __getitem__(self, index: int) -> TreeRule:
        return self._rules[index]

    def __repr__(self) -> str:
        lines = [*map(str, self._rules), str(self._otherwise)]
        if self.sampled:
            lines.append(f"(counted on a sample of {self.rows:,} rows)")
        return "\n".join(lines)

    def predict(self, X: Data) -> Any:
        """Each row's class by these rules, in the form that the classifier's `predict` gives."""
        return self._predict(self._step, X)

    def score(self, X: Data, y: TargetLike, sample_weight: TargetLike | None = None) -> float:
        """The accuracy of these rules, in one pass."""
        return self._score(self._step, X, y, sample_weight)

    def to_sql(self, dialect: str | None = None) -> str:
        """One SQL expression that gives what `predict` does.

        `dialect` is as for :meth:`QuantileBinner.to_sql`. The default is standard SQL, for DuckDB
        and PostgreSQL. Spark and MySQL would read its quoted names as text, so name those.
        """
        sql = SqlWriter(dialect)
        if not self._rules:
            return sql.literal(self.default)
        lines = [*(rule._sql(sql) for rule in self._rules), f"ELSE {sql.literal(self.default)}"]
        return "\n  ".join(["CASE", *lines]) + "\nEND"
