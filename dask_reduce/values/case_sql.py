"""Bins as a SQL CASE expression."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from dask_reduce.base import sql
from dask_reduce.values.bins import Bins


def case(name: str, bins: Bins, output: str) -> str:
    """Null, and NaN, pass none of the tests, and so give null."""
    column = sql.name(name)
    results = _results(column, bins, output)
    tests = [is_special(column, bins, value) for value in bins.special[::-1]]
    tests += [f"{column} < {cut}" for cut in _literals(bins, bins.cuts.tolist())]
    # Databases put NaN above infinity.
    tests.append(f"{column} IS NOT NULL" if bins.time else f"{column} <= {sql.literal(math.inf)}")
    branches = (f"WHEN {test} THEN {result}" for test, result in zip(tests, results, strict=True))
    return f"CASE {' '.join(branches)} END"


def is_special(column: str, bins: Bins, value: Any) -> str:
    # A plain decimal takes the column's type, as 99.9 must to match a 32-bit float.
    (plain,) = bins.plain([value])
    return f"{column} = {sql.literal(Decimal(repr(plain)) if isinstance(plain, float) else plain)}"


def _results(column: str, bins: Bins, output: str) -> list[str]:
    if output == "code":
        return list(map(str, bins.codes))
    if output == "interval":
        return list(map(sql.literal, bins.labels()))
    assert bins.values is not None
    unchanged = [column] * len(bins.special)
    if bins.empty:
        return unchanged + [column] * len(bins.values)
    if output != "boundary":
        return unchanged + _literals(bins, bins.values.tolist())
    assert bins.ends is not None
    whole, results = bins.ends.dtype.kind != "f", unchanged
    for low, high in bins.ends.tolist():
        middle = math.floor(Fraction(low + high, 2)) if whole else low / 2 + high / 2
        above, upper, lower = _literals(bins, [middle, high, low])
        results.append(f"CASE WHEN {column} > {above} THEN {upper} ELSE {lower} END")
    return results


def _literals(bins: Bins, positions: Sequence[Any]) -> list[str]:
    return list(map(sql.literal, bins.plain(positions)))
