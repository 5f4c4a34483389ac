"""The evenly spaced values, such as tenths or multiples of 5, that a column was rounded to."""

import math
from fractions import Fraction
from typing import Self

import numpy as np
import pyarrow as pa

_MOST_PLACES = 9
_PILOT = 64
#: A float's error must be this small a share of a decimal place, for that place to be read.
_LEGIBLE = 1 / 16


class Rounding:
    """Every value so far has `places` decimals, and is `anchor` plus a multiple of `step`."""

    def __init__(self, type_: pa.DataType) -> None:
        self.narrow = type_ == pa.float32()
        #: The relative error of a decimal that was stored, or computed, as this type.
        self.error = 2.0**-23 if self.narrow else 2.0**-50
        self.places = 0
        self.largest = 0.0
        self.anchor: Fraction | None = None
        self.step = Fraction(0)

    @property
    def _possible(self) -> bool:
        if self.places == 0:
            return self.largest <= 2**53
        blur = self.largest * self.error * 10**self.places
        return self.places <= _MOST_PLACES and blur <= _LEGIBLE

    def add(self, values: np.ndarray) -> None:
        """Take in finite values."""
        if len(values) == 0 or not self._possible:
            return
        units = self._units(values) if values.dtype.kind == "f" or self.places else values
        if units is None:
            return
        unit, least = Fraction(1, 10**self.places), units.min()
        for part in (units[:_PILOT], units):
            if self.step != unit:  # which it soon is, and no step can be finer
                spans = (part - least).view(np.uint64)  # right even where the difference wraps
                self._include(int(least) * unit, int(np.gcd.reduce(spans)) * unit)

    def _units(self, values: np.ndarray) -> np.ndarray | None:
        """The values as counts of their last decimal place, if they have one."""
        self.largest = max(self.largest, -float(values.min()), float(values.max()))
        while self._possible:
            if self._whole(values[:_PILOT]) is not None:
                units = self._whole(values)
                if units is not None:
                    return units
            self.places += 1
        return None

    def _whole(self, values: np.ndarray) -> np.ndarray | None:
        scaled, slack = values * 10.0**self.places, self.error if self.places else 0
        units = np.rint(scaled)
        near = np.abs(scaled - units) <= slack * np.abs(units)
        return units.astype(np.int64) if near.all() else None

    def merge(self, other: Self) -> None:
        self.places = max(self.places, other.places)
        self.largest = max(self.largest, other.largest)
        if other.anchor is not None:
            self._include(other.anchor, other.step)

    def _include(self, anchor: Fraction, step: Fraction) -> None:
        if self.anchor is None:
            self.anchor = anchor
        spans = (self.step, step, anchor - self.anchor)
        parts = 10**_MOST_PLACES
        self.step = Fraction(math.gcd(*(int(span * parts) for span in spans)), parts)

    @property
    def spacing(self) -> float:
        """The step, or 0 if the values are not rounded."""
        return float(self.step) if self._possible else 0.0

    def halfway(self, points: np.ndarray) -> np.ndarray:
        """The nearest points that lie halfway between two values that the column can hold."""
        if self.anchor is not None and (step := self.spacing):
            start = float(self.anchor % self.step)
            return start + (np.floor((points - start) / step) + 0.5) * step
        if not self.narrow:
            return points
        with np.errstate(over="ignore"):
            stored = points.astype(np.float32)
            beyond = np.nextafter(stored, np.where(points < stored, -np.inf, np.inf).astype("f4"))
        return (stored.astype(np.float64) + beyond) / 2
