"""Validation of arguments. Each check takes the argument's name, to quote in its error.

The command line imports this module for `--help`, so it must not import NumPy.
"""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from dask_reduce.errors import DataError, ParameterError


def check_integer(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    """`value` as an int from `least` to `most` inclusive, or an error that names the argument."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        span = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise ParameterError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def is_real(value: Any) -> bool:
    """Whether `value` is a real number. A boolean or a NumPy duration does not count."""
    return isinstance(value, Real) and not isinstance(value, bool) and _numpy_kind(value) != "m"


def check_real(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    least: float | None = None,
    below: float = math.inf,
    most: float | None = None,
) -> float:
    """`value` as a float, or an error that names the argument and the interval.

    Each end of the interval is either open (`above`, `below`) or closed (`least`, `most`).
    NaN is always refused, and an infinity is refused unless it is given as a closed end.
    """
    if (
        is_real(value)
        and (value > above if least is None else value >= least)
        and (value < below if most is None else value <= most)
    ):
        return float(value)
    lower = ("above", above) if least is None else ("at least", least)
    upper = ("below", below) if most is None else ("at most", most)
    ends = " and ".join(f"{word} {end:,}" for word, end in (lower, upper) if math.isfinite(end))
    wanted = f"a number that is {ends}" if ends else "a number"
    raise ParameterError(f"{name} must be {wanted}, not {value!r}.")


def check_fraction(name: str, value: Any) -> float:
    """`value` as a float strictly between 0 and 1, or an error that names the argument."""
    return check_real(name, value, above=0, below=1)


def check_flag(name: str, value: Any) -> bool:
    """`value` as a bool, or an error that names the argument."""
    if not isinstance(value, bool) and _numpy_kind(value) != "b":
        raise ParameterError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """`value` if it is among `choices`, or an error that lists them."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ParameterError(f"{name} must be one of {listed}, not {value!r}.")
    return value


def _numpy_kind(value: Any) -> str | None:
    """The `dtype.kind` of a NumPy scalar, or None for any other value."""
    return value.dtype.kind if getattr(value, "shape", None) == () else None


def require_rows(rows: int | None) -> None:
    """Raise if the input has no rows. An unknown count (None) passes."""
    if rows == 0:
        raise DataError("The input has no rows. Check the path and any filters.")
