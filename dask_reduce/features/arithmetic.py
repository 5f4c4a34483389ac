"""The value of a parsed expression: exact int64 where it can be, and otherwise float64.

An operand is an Arrow array or scalar of integers, or NumPy floats in which NaN is missing.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.jit import frozen
from dask_reduce.core.numbers import all_finite, axis_of, on_axis
from dask_reduce.features.expressions import UNARY, Term


def _power(base: Any, exponent: Any) -> Any:
    if np.ndim(exponent) == 0 and exponent != 0:
        return base ** float(exponent)  # NumPy has fast paths for a plain 2 or 0.5
    # IEEE 754 makes 1 of NaN ** 0 and of 1 ** NaN.
    return np.where(np.isnan(base) | np.isnan(exponent), np.nan, np.power(base, exponent))


def _without_zeros(divisor: Any) -> Any:
    return pc.if_else(pc.equal(divisor, 0), None, divisor)


def _remainder(dividend: Any, divisor: Any) -> Any:
    """With the sign of the divisor, as in Python."""
    divisor = _without_zeros(divisor)
    divisor = pc.if_else(pc.equal(divisor, -1), 1, divisor)  # the least int64 over -1 overflows
    rest = pc.subtract(dividend, pc.multiply(pc.divide(dividend, divisor), divisor))
    return pc.if_else(_rounded_up(rest, divisor), pc.add(rest, divisor), rest)


def _floor_divide(dividend: Any, divisor: Any) -> Any:
    quotient = pc.divide_checked(dividend, _without_zeros(divisor))
    rest = pc.subtract(dividend, pc.multiply(quotient, divisor))
    return pc.subtract(quotient, _rounded_up(rest, divisor).cast(pa.int64()))


def _rounded_up(rest: Any, divisor: Any) -> Any:
    """Arrow's division rounds toward zero, which is up where the rest has the other sign."""
    return pc.less(pc.multiply(pc.sign(rest), pc.sign(divisor)), 0)


_OF_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in UNARY if name != "float"},
    "float": np.asarray,
    "negate": np.negative,
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.remainder,
    "**": _power,
    "min": np.minimum,
    "max": np.maximum,
}
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "abs": pc.abs_checked,
    "floor": lambda values: values,
    "ceil": lambda values: values,
    "negate": pc.negate_checked,
    "+": pc.add_checked,
    "-": pc.subtract_checked,
    "*": pc.multiply_checked,
    "//": _floor_divide,
    "%": _remainder,
    "min": lambda a, b: pc.min_element_wise(a, b, skip_nulls=False),
    "max": lambda a, b: pc.max_element_wise(a, b, skip_nulls=False),
}


def evaluate(terms: list[Term], columns: Mapping[str, pa.Array]) -> pa.Array:
    """Null where an input is missing or the result undefined. Raises OverflowError."""
    operands = {name: _operand(array) for name, array in columns.items()}
    stack: list[Any] = []
    for kind, value, arity in terms:
        if kind == "column":
            stack.append(operands[value])
        elif kind == "number":
            stack.append(pa.scalar(value) if isinstance(value, int) else np.float64(value))
        else:
            stack[-arity:] = [_apply(kind, stack[-arity:])]
    (result,) = stack
    if _is_whole(result):
        return _apply("floor", [result])
    return pa.array(result, from_pandas=not all_finite(frozen(result)))


def _apply(operation: str, operands: list[Any]) -> Any:
    if operation in _OF_INTEGERS and all(map(_is_whole, operands)):
        try:
            return _OF_INTEGERS[operation](*(operand.cast(pa.int64()) for operand in operands))
        except pa.ArrowInvalid as error:
            raise OverflowError from error
    with np.errstate(all="ignore"):
        return _OF_FLOATS[operation](*map(_floats, operands))


def _is_whole(operand: Any) -> bool:
    return isinstance(operand, (pa.Array, pa.Scalar))


def _operand(array: pa.Array) -> Any:
    if pa.types.is_integer(array.type):
        return array
    whole_decimal = pa.types.is_decimal(array.type) and axis_of(array.type).kind == "i"
    return array.cast(pa.int64()) if whole_decimal or array.type == pa.bool_() else _floats(array)


def _floats(operand: Any) -> Any:
    if isinstance(operand, pa.Scalar):
        return np.float64(operand.as_py() if operand.is_valid else np.nan)
    if not isinstance(operand, pa.Array):
        return operand
    values, valid = on_axis(operand)
    return np.where(valid, values, np.nan) if len(valid) else values.astype(np.float64, copy=False)
