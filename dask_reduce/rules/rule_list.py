"""A tree's if-then rules, which predict by themselves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.base.sql import Dialect
from dask_reduce.core.batch import Batch
from dask_reduce.rules.attributes import Attribute
from dask_reduce.rules.prediction import Predict
from dask_reduce.rules.simplifying import ABOVE, AT_MOST, Clause, Judge
from dask_reduce.rules.tree_views import cases, shown

#: Rows to try all rules on at a time, so that their codes stay in the processor's cache.
_BLOCK = 1 << 16


@dataclass(frozen=True)
class Condition:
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

    conditions: tuple[Condition, ...]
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


class RuleClass(Predict):
    def __init__(
        self, clauses: Sequence[Clause], attributes: Sequence[Attribute], classes: pa.Array
    ) -> None:
        self.clauses = clauses
        self.judge = Judge(attributes, [test for clause in clauses for test in clause.tests])
        super().__init__(self.judge.coder, classes)

    def class_codes(self, batch: Batch) -> np.ndarray:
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
        predict: Callable[[Predict, Any], Any],
        score: Callable[[Predict, Any, Any, Any], float],
    ) -> None:
        self._step, self._predict, self._score = step, predict, score
        self.rows, self.sampled = rows, sampled
        *self._rules, self._otherwise = map(self._readable, step.clauses)
        self.default = self._otherwise.label

    def _readable(self, clause: Clause) -> TreeRule:
        conditions = []
        for column, operator, operand in clause.tests:
            known = self._step.coder.used[column]
            conditions.append(Condition(known.name, operator, known.value(operand), known.type))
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
