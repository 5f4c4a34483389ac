"""`FittedTree`: a fitted tree and its rules, saved as JSON values and validated on loading."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core import dtypes
from dask_reduce.core.arrays import as_times, axis_dtype, values_and_mask
from dask_reduce.core.dtypes import is_bytes
from dask_reduce.tree.attributes import Attribute
from dask_reduce.tree.nodes import LEAF, Tree
from dask_reduce.tree.rules import ABOVE, AT_MOST, EQUALS, Clause, Test


class FittedTree(NamedTuple):
    """Everything that a fitted `C45Classifier` needs, and that its plan stores."""

    attributes: list[Attribute]
    classes: pa.Array
    tree: Tree
    clauses: list[Clause]
    #: The number of training rows, and of those on which the rules were evaluated.
    rows: int
    rule_rows: int

    def to_plan(self) -> dict[str, Any]:
        tree = self.tree
        thresholds = map(self._saved_operand, tree.column.tolist(), tree.threshold.tolist())
        return {
            "attributes": [
                {
                    "name": a.name,
                    "type": _saved_type(a.type),
                    "categories": _saved_values(a.categories),
                }
                for a in self.attributes
            ],
            "classes": {
                "type": _saved_type(self.classes.type),
                "values": _saved_values(self.classes),
            },
            "tree": {
                **{name: getattr(tree, name).tolist() for name in ("parent", "branch", "column")},
                "threshold": list(thresholds),
                "counts": tree.counts.T.tolist(),
            },
            "rules": [
                {
                    "tests": [[c, sign, self._saved_operand(c, bits)] for c, sign, bits in tests],
                    "class": class_,
                    "cases": cases,
                    "errors": errors,
                }
                for tests, class_, cases, errors in self.clauses
            ],
            "rows": self.rows,
            "rule_rows": self.rule_rows,
        }

    def _saved_operand(self, column: int, operand: int) -> Any:
        if column == LEAF or not self.attributes[column].ordered:
            return operand
        return _saved_number(
            np.int64(operand).view(axis_dtype(self.attributes[column].type)).item()
        )

    @classmethod
    def from_plan(cls, plan: Mapping[str, Any]) -> Self:
        attributes = []
        for saved in plan["attributes"]:
            type_ = _loaded_type(saved["type"])
            attributes.append(
                Attribute(saved["name"], type_, _loaded_values(saved["categories"], type_))
            )
        classes = _loaded_values(plan["classes"]["values"], _loaded_type(plan["classes"]["type"]))

        def operand(column: int, saved: Any) -> int:
            if column == LEAF or not attributes[column].ordered:
                return saved
            return int(np.array(saved, axis_dtype(attributes[column].type)).view(np.int64))

        nodes = plan["tree"]
        thresholds = [
            operand(*pair) for pair in zip(nodes["column"], nodes["threshold"], strict=True)
        ]
        parent, branch, column, threshold = np.array(
            [nodes["parent"], nodes["branch"], nodes["column"], thresholds], np.int64
        )
        counts = np.array(nodes["counts"], np.float64).reshape(len(classes), len(parent)).T.copy()
        tree = Tree(parent, branch, column, threshold, counts)
        clauses = [
            Clause(
                tuple(Test(c, sign, operand(c, saved)) for c, sign, saved in rule["tests"]),
                int(rule["class"]),
                float(rule["cases"]),
                float(rule["errors"]),
            )
            for rule in plan["rules"]
        ]
        _check_tree(tree, attributes)
        _check_rules(clauses, attributes, len(classes))
        return cls(attributes, classes, tree.compacted(), clauses, plan["rows"], plan["rule_rows"])


def _check_tree(tree: Tree, attributes: Sequence[Attribute]) -> None:
    """Raise ValueError for a malformed tree. The kernels index these arrays without checks."""
    parent, branch = tree.parent[1:], tree.branch[1:]
    if tree.parent[0] != -1 or ((parent < 0) | (parent > np.arange(len(parent)))).any():
        raise ValueError("a node must come after its parent")
    if not (np.isfinite(tree.counts).all() and tree.counts.min() >= 0 and tree.totals.min() > 0):
        raise ValueError("a node must have cases")
    outcomes = np.array([*(2 if a.ordered else len(a.categories or ()) for a in attributes), 0])
    distinct = np.unique(parent << 32 | branch) >> 32
    children = np.bincount(distinct, minlength=tree.size)
    if (
        tree.column.min() < LEAF
        or tree.column.max() >= len(attributes)
        or ((branch < 0) | (branch >= outcomes[tree.column[parent]])).any()
        or len(distinct) < len(parent)
        or (children[tree.column != LEAF] < 2).any()
    ):
        raise ValueError("a node's branches must suit its test")


def _check_rules(clauses: Sequence[Clause], attributes: Sequence[Attribute], classes: int) -> None:
    if not clauses:
        raise ValueError("the rules must end with a default class")
    for clause in clauses:
        valid = 0 <= clause.class_ < classes and bool(clause.tests) != (clause is clauses[-1])
        for column, operator, operand in clause.tests:
            categories = attributes[column].categories
            if categories is None:
                valid &= column >= 0 and operator in (AT_MOST, ABOVE)
            else:
                valid &= column >= 0 and operator == EQUALS and 0 <= operand < len(categories)
        if not valid:
            raise ValueError("a rule must suit the columns and classes")


def _saved_type(type_: pa.DataType) -> Any:
    if pa.types.is_temporal(type_):
        return dtypes.saved_type(type_)
    if pa.types.is_decimal(type_):
        return [f"decimal{type_.bit_width}", type_.precision, type_.scale]
    return dtypes.type_name(type_)


def _loaded_type(saved: Any) -> pa.DataType:
    if isinstance(saved, str):
        return dtypes.type_from_name(saved)
    decimals = {"decimal128": pa.decimal128, "decimal256": pa.decimal256}
    return decimals[saved[0]](*saved[1:]) if saved[0] in decimals else dtypes.loaded_type(saved)


def _saved_number(number: Any) -> Any:
    """Strict JSON has no infinity."""
    return str(number) if number in (np.inf, -np.inf) else number


def _saved_values(values: pa.Array | None) -> list[Any] | None:
    """Return categories or classes as JSON values."""
    if values is None:
        return None
    if pa.types.is_temporal(values.type):
        return values_and_mask(values)[0].tolist()
    if is_bytes(values.type):
        return [value.hex() for value in values.to_pylist()]
    return [*map(str if pa.types.is_decimal(values.type) else _saved_number, values.to_pylist())]


def _loaded_values(saved: list[Any] | None, type_: pa.DataType) -> Any:
    if saved is None:
        return None
    if pa.types.is_temporal(type_):
        return as_times(saved, type_)
    if is_bytes(type_):
        saved = [*map(bytes.fromhex, saved)]
    elif pa.types.is_floating(type_):
        saved = [*map(float, saved)]
    elif pa.types.is_decimal(type_):
        return pa.array(saved, pa.string()).cast(type_)
    return pa.array(saved, type_)
