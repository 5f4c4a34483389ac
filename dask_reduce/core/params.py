"""Checks of arguments and sizes."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

from dask_reduce.errors import DataError, ParameterError


def whole_number(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    """`value` as an int, or an error that names the argument."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        span = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise ParameterError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """`value` if it is among `choices`, or an error that lists them."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ParameterError(f"{name} must be one of {listed}, not {value!r}.")
    return value


def require_rows(rows: int | None) -> None:
    if rows == 0:
        raise DataError("The input has no rows. Check the path and any filters.")
