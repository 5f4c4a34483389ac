"""The columns that a tree tests (`Attribute`), and their values as small integer codes."""

import decimal
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.arrays import (
    as_times,
    axis_dtype,
    is_infinite,
    non_missing_mask,
    values_and_mask,
)
from dask_reduce.core.dtypes import changed_type_error, is_text, tick_nanoseconds, type_family
from dask_reduce.core.grouping import Tally, canonicalize
from dask_reduce.summaries.bin_totals import bin_codes

MISSING = -1
#: `bin_codes` returns 16-bit codes, and its lookup table only pays for long arrays.
_MAX_CUTS, _MIN_VALUES = 30_000, 4096


@dataclass(frozen=True, eq=False)
class Attribute:
    """An input column: categorical with sorted `categories`, or ordered if that is None.

    The *operand* of a test on it is 64 bits: a category's code, or the bits of a threshold.
    """

    name: str
    type: pa.DataType
    categories: pa.Array | None = None

    @property
    def ordered(self) -> bool:
        return self.categories is None

    def encoded(self, array: pa.Array) -> pa.Array:
        """Return categories as codes, with one extra code for unseen ones. Numbers pass through."""
        if self.categories is not None:
            return positions_in(self.categories, array, self.name)
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if _comparable(array.type, self.type):
            return array
        if canonicalize(array).null_count == len(array):
            return pa.nulls(len(array), self.type)
        raise changed_type_error(self.name, array.type, self.type)

    def codes(self, encoded: pa.Array, thresholds: np.ndarray) -> np.ndarray:
        """Return category codes, or the number of ascending `thresholds` below each value.

        A missing value gets `MISSING`.
        """
        if not self.ordered:
            return encoded.fill_null(MISSING).to_numpy()
        values, valid = values_and_mask(encoded)
        below = 0
        if encoded.type != self.type:
            below, thresholds = _convert_thresholds(thresholds, self.type, encoded.type)
        with np.errstate(over="ignore"):
            cuts = np.nextafter(thresholds, np.inf) if values.dtype.kind == "f" else thresholds + 1
        quick = len(values) >= _MIN_VALUES and len(cuts) <= _MAX_CUTS
        if quick and np.isfinite(cuts).all() and (cuts > thresholds).all():
            codes = bin_codes(values, cuts).astype(np.int32)
        else:
            codes = thresholds.searchsorted(values).astype(np.int32)
        if below:
            codes += below
        if len(known := non_missing_mask(values, valid)):
            codes = np.where(known, codes, MISSING)
        return codes

    def value(self, operand: int) -> Any:
        """Return an operand as a Python category, number or time."""
        if self.categories is not None:
            return self.categories[operand].as_py()
        number = np.int64(operand).view(axis_dtype(self.type)).item()
        if pa.types.is_temporal(self.type):
            if is_infinite(np.array(number), self.type):  # Python has no such date
                return "infinity" if number > 0 else "-infinity"
            return as_times([number], self.type)[0].as_py()
        return _as_decimal(number) if pa.types.is_decimal(self.type) else number + 0


def _as_decimal(number: float) -> decimal.Decimal:
    """Return the shortest decimal that converts to this float."""
    return decimal.Decimal(repr(number).removesuffix(".0"))


def positions_in(known: pa.Array, array: pa.Array, name: str) -> pa.Array:
    """Return each value's index in `known`: null if it is missing, `len(known)` if absent."""
    tally = Tally.of([array])
    (values,) = tally.keys
    missing = values.is_null().to_numpy(zero_copy_only=False)
    indices = np.full(len(values), len(known), np.int32)
    if len(known) and not missing.all():
        if not _comparable(values.type, known.type):
            raise changed_type_error(name, values.type, known.type)
        if values.type == known.type:
            indices = pc.index_in(values, known).fill_null(len(known)).to_numpy()
        else:  # Python compares numbers of any two types exactly
            index_of = {value: i for i, value in enumerate(known.to_pylist())}
            indices[:] = [index_of.get(value, len(known)) for value in values.to_pylist()]
    return pa.array(indices, mask=missing).take(tally.codes)


def _comparable(first: pa.DataType, second: pa.DataType) -> bool:
    """Whether values of two types can be equal. Bytes and text, though of one family, cannot."""
    if type_family(first) == "text":
        return first == second or (is_text(first) and is_text(second))
    return type_family(first) == type_family(second)


def _convert_thresholds(
    thresholds: np.ndarray, fitted: pa.DataType, given: pa.DataType
) -> tuple[int, np.ndarray]:
    """Convert thresholds from the `fitted` type to the `given` type, keeping every comparison.

    Returns the number that lie below all values of the `given` type, and the remaining thresholds.
    """
    axis = axis_dtype(given)
    factor = (
        Fraction(tick_nanoseconds(fitted), tick_nanoseconds(given))
        if pa.types.is_temporal(given)
        else 1
    )
    if axis == thresholds.dtype and factor == 1:
        return 0, thresholds
    exact = thresholds.tolist()
    if axis.kind == "f":
        return 0, np.array(
            [float(t) if float(t) <= t else math.nextafter(t, -math.inf) for t in exact]
        )
    limits = np.iinfo(axis)
    whole = [t if math.isinf(t) else math.floor(Fraction(t) * factor) for t in exact]
    inside = [min(t, limits.max) for t in whole if t >= limits.min]
    return len(whole) - len(inside), np.array(inside, axis)


class Coder:
    """Turns the columns that some tests use into codes just fine enough to decide those tests.

    Test i reads row `slots[i]` of the codes. It holds for the code `cuts[i]`, and if its operand is
    a threshold, also for lower codes that are not `MISSING`.
    """

    def __init__(
        self, attributes: Sequence[Attribute], columns: np.ndarray, operands: np.ndarray
    ) -> None:
        self.used = {int(column): attributes[column] for column in np.unique(columns[columns >= 0])}
        self.slots = np.full(len(columns), -1, np.int32)
        self.cuts = np.zeros(len(columns), np.int32)
        self._thresholds = []
        for slot, (column, attribute) in enumerate(self.used.items()):
            tests = np.flatnonzero(columns == column)
            thresholds = cuts = operands[tests]
            if attribute.ordered:
                thresholds, cuts = np.unique(
                    cuts.view(axis_dtype(attribute.type)), return_inverse=True
                )
            self.slots[tests], self.cuts[tests] = slot, cuts
            self._thresholds.append(thresholds)

    def codes(self, encoded: Callable[[int], pa.Array], rows: int) -> np.ndarray:
        """Return `codes[slot, row]`. `encoded(i)` gives attribute i's encoded column."""
        codes = np.empty((len(self.used), rows), np.int32)
        for slot, (column, attribute) in enumerate(self.used.items()):
            codes[slot] = attribute.codes(encoded(column), self._thresholds[slot])
        return codes
