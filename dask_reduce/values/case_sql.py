"""Bins as a SQL CASE expression."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import pyarrow as pa

from dask_reduce.base.sql import Dialect
from dask_reduce.values.bins import Bins, as_stored


def case(sql: Dialect, column: str, bins: Bins, output: str, float32: bool) -> str:
    """`column` is SQL. Null, and NaN, pass none of the tests, and so give null."""
    results = _results(sql, column, bins, output)
    tests = [is_special(sql, column, bins, value, float32) for value in bins.special[::-1]]
    tests += [f"{column} < {cut}" for cut in _literals(sql, bins, bins.cuts.tolist())]
    tests.append(f"{column} IS NOT NULL" if bins.time else sql.is_number(column))
    branches = (f"WHEN {test} THEN {result}" for test, result in zip(tests, results, strict=True))
    return f"CASE {' '.join(branches)} END"


def is_special(sql: Dialect, column: str, bins: Bins, value: Any, float32: bool) -> str:
    """`float32` is whether the column had that type in the fit. Its 99.9 is 99.90000152587891."""
    (plain,) = bins.plain([value])
    test = sql.comparison(column, "=", plain)
    narrow = plain if bins.time else float(as_stored(float(plain), pa.float32()))
    if narrow == plain:
        return test
    if float32:
        return f"({test} OR {sql.comparison(column, '=', narrow)})"
    if sql.dialect in ("duckdb", "postgres") and 0 < abs(narrow) < math.inf:
        # COALESCE casts a decimal to the column's type, which may be `real` in the database.
        return f"{column} = COALESCE({sql.literal(Decimal(str(plain)))}, {column})"
    return test


def _results(sql: Dialect, column: str, bins: Bins, output: str) -> list[str]:
    if output == "code":
        return list(map(str, bins.codes))
    if output == "interval":
        return list(map(sql.literal, bins.labels()))
    assert bins.values is not None
    unchanged = [column] * len(bins.special)
    if bins.empty:
        return unchanged + [column] * len(bins.values)
    if output != "boundary":
        return unchanged + _literals(sql, bins, bins.values.tolist())
    assert bins.ends is not None
    whole, results = bins.ends.dtype.kind != "f", unchanged
    for low, high in bins.ends.tolist():
        middle = math.floor(Fraction(low + high, 2)) if whole else low / 2 + high / 2
        above, upper, lower = _literals(sql, bins, [middle, high, low])
        results.append(f"CASE WHEN {column} > {above} THEN {upper} ELSE {lower} END")
    return results


def _literals(sql: Dialect, bins: Bins, positions: Sequence[Any]) -> list[str]:
    return list(map(sql.literal, bins.plain(positions)))
