"""Row filters: pyarrow's lists of `(column, operator, value)`, or an Arrow expression.

Finding and replacing the comparisons inside an Arrow expression.

Arrow has no interface for walking an expression. Its pickled form is an IPC file whose schema
metadata lists the nodes in prefix order, and whose columns hold the literals and the options.

Skipping the row groups that a filter cannot match, from folder names and footer statistics.
"""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from dask_reduce.core.dtypes import FLAT, is_text, is_untyped, kind_of, require, subset
from dask_reduce.core.grouping import canonical
from dask_reduce.core.literals import compared_type, exactly, is_missing, neighbours, those_held
from dask_reduce.errors import ParameterError, ReduceError, first_line
from dask_reduce.io.listing import File
from dask_reduce.io.schema import NUMERAL_TYPE, check_comparison, is_numeral

#: A node's kind, and its name or else the array of its one value.
_Token = tuple[str, Any]
#: From a column's path, an operator and a value: the expression to use, or None for no change.
Rewrite = Callable[[tuple[str, ...], str, Any], pc.Expression | None]

_KINDS = "call|end|field_ref|nested_field_ref|literal|options"
_LINE = re.compile(rf"\n({_KINDS}): '(.*?)'(?=\n(?:{_KINDS}): '|\Z)", re.DOTALL)
_VALUED = ("literal", "options")
#: Each function's operator, and the operator if its two arguments change places.
_FUNCTION_OPERATORS = {
    "equal": ("==", "=="),
    "not_equal": ("!=", "!="),
    "less": ("<", ">"),
    "less_equal": ("<=", ">="),
    "greater": (">", "<"),
    "greater_equal": (">=", "<="),
}
#: The `null_matching_behavior` with which a null in the set matches the null rows.
_MATCH_NULLS = 0


def columns_of(expression: pc.Expression) -> list[str]:
    """The top-level columns that an expression reads."""
    return list(dict.fromkeys(path[0] for kind, path in _tokens(expression) if kind == "path"))


def with_comparisons(expression: pc.Expression, rewrite: Rewrite) -> pc.Expression:
    """The expression after `rewrite` of each comparison of a column with a literal or a set."""
    tokens: list[_Token] = []
    for token in _tokens(expression):
        tokens.append(token)
        term = _parsed_comparison(tokens[-4:])
        if term and (replacement := rewrite(*term)) is not None:
            tokens[-4:] = _tokens(replacement)
    return _joined(tokens)


def _parsed_comparison(tokens: list[_Token]) -> tuple[tuple[str, ...], str, Any] | None:
    match tokens:
        case [("call", name), ("path", path), ("literal", value), ("end", _)] if (
            name in _FUNCTION_OPERATORS
        ):
            return path, _FUNCTION_OPERATORS[name][0], value[0]
        case [("call", name), ("literal", value), ("path", path), ("end", _)] if (
            name in _FUNCTION_OPERATORS
        ):
            return path, _FUNCTION_OPERATORS[name][1], value[0]
        case [("call", "is_in"), ("path", path), ("options", options), ("end", _)]:
            values = options[0]["value_set"].values
            matches_nulls = options[0]["null_matching_behavior"].as_py() == _MATCH_NULLS
            return path, "in", list(values if matches_nulls else values.drop_null())
    return None


def _tokens(expression: pc.Expression) -> list[_Token]:
    stored = pa.ipc.open_file(expression.__reduce__()[1][0]).get_batch(0)
    # `Schema.metadata` is a dict, which keeps only the first node of each kind.
    text = stored.schema.to_string(truncate_metadata=False)
    lines = iter(_LINE.findall(text.partition("-- schema metadata --")[2]))
    tokens: list[_Token] = []
    for kind, name in lines:
        if kind == "nested_field_ref":
            tokens.append(("path", tuple(next(lines)[1] for _ in range(int(name)))))
        elif kind == "field_ref":
            tokens.append(("path", (name,)))
        else:
            tokens.append((kind, stored.column(int(name)) if kind in _VALUED else name))
    return tokens


def _joined(tokens: list[_Token]) -> pc.Expression:
    values: list[pa.Array] = []
    lines = []
    for kind, content in tokens:
        if kind == "path":
            if len(content) > 1:
                lines.append(("nested_field_ref", str(len(content))))
            lines += [("field_ref", name) for name in content]
        elif kind in _VALUED:
            lines.append((kind, str(len(values))))
            values.append(content)
        else:
            lines.append((kind, content))
    values = values or [pa.nulls(1)]  # the batch must have one row
    schema = pa.schema([("", array.type) for array in values], pa.KeyValueMetadata(lines))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema) as writer:
        writer.write(pa.record_batch(values, schema))
    unpickle: Any = pc.scalar(True).__reduce__()[0]
    return unpickle(sink.getvalue())


_Keys = Mapping[str, Sequence[str]]
_OPERATORS = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class Filter:
    #: Each value in it is of the `compared_type` of its column.
    expression: pc.Expression
    columns: tuple[str, ...]
    #: The user's filters, kept if the type of a column is known only once its rows are read.
    untyped: Any = None

    @classmethod
    def of(cls, filters: Any, schema: pa.Schema, ordered_keys: _Keys) -> Self:
        """`ordered_keys` has the values of the text columns from folders such as `month=01`."""
        try:
            compare = functools.partial(_comparison, schema, ordered_keys)
            if isinstance(filters, pc.Expression):
                names = require(schema, columns_of(filters))
                expression = with_comparisons(filters, compare)
            else:
                groups = filters if isinstance(filters[0][0], (list, tuple)) else [filters]
                names = require(schema, dict.fromkeys(str(t[0]) for g in groups for t in g))
                terms = ([compare((str(n),), *rest) for n, *rest in group] for group in groups)
                each = (functools.reduce(operator.and_, group) for group in terms)
                expression = functools.reduce(operator.or_, each)
            made = cls(expression, tuple(names))
            made.rows({name: pa.nulls(1, schema.field(name).type) for name in names}, 1)
        except ReduceError:
            raise
        except (pa.ArrowException, TypeError, ValueError, LookupError) as error:
            raise ParameterError(
                f"filters={filters!r} cannot be applied ({first_line(error)}). "
                "Give (column, operator, value) tuples, each value of its column's type."
            ) from error
        untyped = any(map(is_untyped, subset(schema, names)))
        return cls(expression, made.columns, filters) if untyped else made

    def rows(self, columns: Mapping[str, pa.Array], num_rows: int) -> np.ndarray:
        """The numbers of the rows that pass. NaN counts as null."""
        if self.untyped is not None:
            schema = pa.schema((name, columns[name].type) for name in self.columns)
            return self.of(self.untyped, schema, {}).rows(columns, num_rows)
        arrays = [_comparable(columns[name]) for name in self.columns]
        table = pa.table([*arrays, np.arange(num_rows)], names=[*self.columns, "\0row"])
        return np.sort(table.filter(self.expression).column("\0row").to_numpy())


def _comparable(array: pa.Array) -> pa.Array:
    wanted = compared_type(array.type)
    as_it_is = array.type == wanted and not pa.types.is_floating(wanted)
    return array if as_it_is else canonical(array).cast(wanted)


def _comparison(
    schema: pa.Schema, ordered_keys: _Keys, path: tuple[str, ...], how: str, value: Any
) -> pc.Expression:
    """One term, with its value in the column's own type. It is null where the column is null."""
    if how == "not in":
        return ~_comparison(schema, ordered_keys, path, "in", value)
    if how != "in" and how not in _OPERATORS:
        raise ValueError(f"{how!r} is not one of {', '.join(_OPERATORS)}, in and not in")
    if how == "in" and (isinstance(value, (str, bytes)) or not isinstance(value, Iterable)):
        raise ValueError(f"'in' and 'not in' take a list, not {value!r}")
    values = list(value) if how == "in" else [value]
    column, type_ = pc.field(*path), schema.field(path[0]).type
    for step in path[1:]:
        type_ = type_.field(step).type
    if (keys := ordered_keys.get(path[0])) and is_text(type_):
        plain = [each.as_py() if isinstance(each, pa.Scalar) else each for each in values]
        if any(map(_is_number, plain)) and all(map(is_numeral, keys)):
            column, type_ = column.cast(NUMERAL_TYPE), NUMERAL_TYPE
        else:
            compare = operator.eq if how in ("in", "!=") else _OPERATORS[how]
            check_comparison(path[0], keys, compare, {v for v in plain if isinstance(v, str)})
    if pa.types.is_null(type_):
        if how == "in":
            return column.is_null() if any(map(is_missing, values)) else column.is_valid()
        return column.cast(pa.bool_())
    if kind_of(pa.field("", type_)) not in FLAT:
        return column.isin(values) if how == "in" else _OPERATORS[how](column, value)
    if how == "in":
        return column.isin(those_held(values, type_))
    if (same := exactly(value, type_)) is not None:
        return _OPERATORS[how](column, same)
    # No row equals the value, so an inequality holds from the value's neighbour on.
    below, above = neighbours(value, type_)
    if how in ("<", "<=") and below is not None:
        return column <= below
    if how in (">", ">=") and above is not None:
        return column >= above
    return column == column if how == "!=" else column != column


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) and not is_missing(value)


def possible_groups(
    file: File, stored: pa.Schema, keys: Mapping[str, pa.Scalar], schema: pa.Schema, wanted: Filter
) -> set[int] | None:
    """The row groups that may hold a matching row, or None if the statistics cannot be trusted."""
    text = str(wanted.expression)
    for name in wanted.columns:
        type_ = (stored if name in stored.names else schema).field(name).type
        # Statistics leave NaN out, and do not count it as a null.
        hides_nan = pa.types.is_floating(getattr(type_, "value_type", type_)) and any(
            f in text for f in ("is_null", "is_in", "invert")
        )
        converted = compared_type(type_) != getattr(type_, "value_type", type_)
        if hides_nan or converted or type_ != schema.field(name).type:
            return None
    facts = [
        pc.field(name) == key if key.is_valid else pc.field(name).is_null()
        for name, key in keys.items()
        if name not in stored.names and name in wanted.columns
    ]
    parquet = ds.ParquetFileFormat(ds.ParquetReadOptions(coerce_int96_timestamp_unit="us"))
    known = functools.reduce(operator.and_, facts, pc.scalar(True))

    def groups(source: object) -> set[int] | None:
        fragment = parquet.make_fragment(source, partition_expression=known)
        try:
            return {group.id for group in fragment.subset(wanted.expression, schema).row_groups}
        except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
            return None  # the filter's values are not of the statistics' type

    return file.inspect(groups)
