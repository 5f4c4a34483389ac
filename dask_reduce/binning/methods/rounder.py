"""Rounding, with halves away from zero.

Times rounded as their own clock shows them.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.base.sql import Dialect
from dask_reduce.binning.base import (
    MAX_BINS,
    NAMES,
    SMOOTHING,
    Binner,
    Fitting,
    for_each,
    named_by,
    range_summary,
)
from dask_reduce.binning.bins import Bins, as_stored, is_number, is_special
from dask_reduce.binning.splits import as_cuts, evenly
from dask_reduce.binning.transform import ColumnStep, float_type, masked
from dask_reduce.core.dtypes import DAY, Kind, kind_of, tick
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.errors import DataError, LimitError, ParameterError
from dask_reduce.summaries.summary import ColumnSummary
from dask_reduce.summaries.weighted_points import Points


def rounded_ticks(ticks: pa.Array, length: int, type_: pa.DataType) -> pa.Array:
    """The int64 ticks of a time column, to multiples of `length`. Halves go to the later time.

    A duration's go away from zero, and a time of day can round up to midnight.
    """
    if pa.types.is_duration(type_):
        return _to_multiple(ticks, length, "half_towards_infinity")
    if getattr(type_, "tz", None) not in (None, "UTC"):
        return _in_zone(ticks, length, type_)
    rounded = _to_multiple(ticks, length)
    if pa.types.is_time(type_):
        return pc.if_else(pc.less(rounded, DAY // tick(type_)), rounded, 0)
    return rounded


def _to_multiple(ticks: pa.Array, length: int, mode: str = "half_up") -> pa.Array:
    return pc.round_to_multiple(ticks, pa.scalar(length, pa.int64()), mode)


def _in_zone(ticks: pa.Array, length: int, type_: pa.DataType) -> pa.Array:
    def shown(instants: pa.Array) -> pa.Array:
        return pc.local_timestamp(instants.view(type_)).view(pa.int64())

    local = shown(ticks)
    wanted = _to_multiple(local, length)
    # Keeping a time's own offset tells apart the two hours that the clock shows twice.
    near = pc.add_checked(ticks, pc.subtract(wanted, local))
    named = pc.assume_timezone(
        wanted.view(pa.timestamp(type_.unit)), type_.tz, ambiguous="earliest", nonexistent="latest"
    )
    reached = shown(near)
    return pc.if_else(pc.equal(reached, _to_multiple(reached, length)), near, named.cast("int64"))


def turning_ticks(low: int, high: int, length: int, type_: pa.DataType) -> np.ndarray:
    """The ticks above `low`, up to `high`, that round otherwise than the tick before.

    Days differ in length where clocks change, so each is found by bisection.
    """

    def rounded(ticks: np.ndarray) -> np.ndarray:
        return rounded_ticks(pa.array(ticks), length, type_).to_numpy()

    marks = np.array([*range(low, high, max(length // 4, 1)), high], np.int64)
    (turns,) = np.nonzero(np.diff(rounded(marks)))
    before, after, left = marks[turns], marks[turns + 1], rounded(marks[turns])
    while np.any(after - before > 1):
        middle = before + (after - before) // 2
        same = rounded(middle) == left
        before, after = np.where(same, middle, before), np.where(same, after, middle)
    return after


MOST_PLACES = 18


class Rounder(Binner):
    """Round to a multiple of a power of ten, with halves away from zero.

    A float counts as the decimal that it prints as, so 2.675 rounds to 2.68. An integer column
    whose largest value could overflow gets a wider type. `fit` takes one pass.

    Parameters
    ----------
    places
        How many digits left of the point become zero: 2 rounds to hundreds, and -2 to
        hundredths. For a time column, a length of time such as "15min", on the clock of the
        column's zone. A mapping from columns to either also chooses the columns.
    output
        "rounded" rounds any value. The outputs of :class:`EqualWidthBinner` take the fitted
        values that round alike as a bin; so do `cuts_`, `table` and `plot`. For these, a column
        may span 1,024 multiples; `cuts_` leaves out one that spans more.

    The other parameters and the rules for nulls are those of :class:`EqualWidthBinner`.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [1450, -250]})
    >>> [dr.Rounder(places).fit_transform(frame)["x"].tolist() for places in (1, 2, 3)]
    [[1450, -250], [1500, -300], [1000, 0]]
    """

    _outputs = ("rounded", *NAMES, *SMOOTHING)

    def __init__(
        self, places: Any = 0, output: str = "rounded", *, columns: Any = None, special: Any = None
    ) -> None:
        self.places = places
        self.output = output
        self.columns = columns
        self.special = special

    @property
    def _named(self) -> Any:
        return named_by(self.places, self.columns)

    def _choose(self, schema: pa.Schema, target: Sequence[str]) -> list[str]:
        names = super()._choose(schema, target)
        for name, places in for_each(self.places, schema, names, None).items():
            field = schema.field(name)
            _multiple(name, places, field.type if kind_of(field) is Kind.TIME else None)
        return names

    def _places(self, name: str) -> Any:
        if isinstance(self.places, Mapping):
            return {str(label): places for label, places in self.places.items()}.get(name)
        return self.places

    def summary_for(self, fitting: Fitting) -> ColumnSummary:
        return range_summary(fitting, self.output)

    def _cuts(
        self, fitting: Fitting, summary: ColumnSummary, points: Mapping[str, Points]
    ) -> dict[str, np.ndarray]:
        cuts = {}
        for name, blank in fitting.blank.items():
            multiple = _multiple(name, self._places(name), blank.time)
            with _overflow_named(name):
                halves = _halves(points[name], multiple, fitting.schema.field(name).type)
            if halves is None and self.output != "rounded":
                raise _too_many(name)
            cuts[name] = np.empty(0) if halves is None else as_cuts(halves, points[name])
        return cuts

    def _represented(self, field: pa.Field, bins: Bins, points: Points) -> Bins:
        if self.output != "rounded" or not points.count:
            return super()._represented(field, bins, points)
        multiple = _multiple(field.name, self._places(field.name), bins.time)
        steps = _steps(points, multiple, field.type)
        if steps is None:
            return bins  # without values, since these are not its real bins
        if bins.time is not None:
            firsts = pa.array([points.values[0], *bins.cuts], pa.int64())
            values = rounded_ticks(firsts, math.ceil(multiple), bins.time).to_numpy()
        else:
            multiple = _on_axis(multiple, points)
            values = np.array(evenly(steps[0] * multiple, multiple, len(bins.cuts) + 1))
        return replace(bins, values=values)

    def _shown(self, part: str) -> dict[Any, np.ndarray]:
        shown = super()._shown(part)
        return {c: shown[c] for c in shown if self.bins_[str(c)].values is not None}

    def complete_bins(self) -> dict[str, Bins]:
        for name, bins in super().complete_bins().items():
            if bins.values is None:
                raise _too_many(name)
        return self.bins_

    def describe(self, name: str) -> str:
        if self.bins_[name].time is not None:
            return f"rounded to {self._places(name)}"
        return f"rounded to {Decimal(1).scaleb(int(self._places(name))):f}"

    def step(self) -> ColumnStep:
        if self.output != "rounded":
            return super().step()
        return _Round(self.bins_, {name: self._places(name) for name in self.bins_})

    def _sql(self, sql: Dialect, name: str) -> str:
        if self.output != "rounded":
            return super()._sql(sql, name)
        bins, column = self.bins_[name], sql.name(name)
        if bins.time is not None:
            raise ParameterError("SQL has no standard way to round times. Use output='code'.")
        exact = sql.exact_decimal(column)
        tests = (is_special(sql, column, bins, v, name in self._float32) for v in bins.special)
        kept = "".join(f"WHEN {test} THEN {column} " for test in tests)
        return (
            f"CASE {kept}WHEN {column} BETWEEN -1e19 AND 1e19 "
            f"THEN ROUND({exact}, {-int(self._places(name))}) + 0 * {column} "
            f"WHEN {sql.is_number(column)} THEN {column} END"
        )


def _too_many(name: str) -> LimitError:
    return LimitError(
        f"Column {name!r} spans more than {MAX_BINS:,} rounded values, too many for bins. "
        "Round to more places."
    )


def _multiple(name: str, places: Any, time: pa.DataType | None) -> Fraction:
    """What the column's values become multiples of, on its axis."""
    if time is None:
        whole = isinstance(places, Integral) and not isinstance(places, (bool, np.timedelta64))
        if whole and abs(places) <= MOST_PLACES:
            return Fraction(10) ** int(places)
        wanted = f"a whole number from {-MOST_PLACES} to {MOST_PLACES}"
    else:
        length = pd.NaT if is_number(places) else pd.to_timedelta(places, errors="coerce")
        if isinstance(length, pd.Timedelta) and length.value > 0:
            ticks = Fraction(length.value, tick(time))
            if ticks.denominator == 1 or ticks.numerator == 1:
                return ticks
        wanted = "a length of time in whole ticks of the column, such as '15min'"
    raise ParameterError(f"places for column {name!r} must be {wanted}, not {places!r}.")


@contextlib.contextmanager
def _overflow_named(name: str) -> Iterator[None]:
    try:
        yield
    except pa.ArrowInvalid as error:
        raise DataError(f"Column {name!r} overflows its type when it is rounded.") from error


def _on_axis(multiple: Fraction, points: Points) -> Fraction:
    return multiple if points.values.dtype.kind == "f" else max(multiple, Fraction(1))


def _steps(points: Points, multiple: Fraction, type_: pa.DataType) -> range | None:
    """The multiples that the values span. None if they are too many for bins."""
    ends = points.values[[0, -1]]
    ends = ends.astype(np.float32) if float_type(type_) == pa.float32() else ends
    steps = [Fraction(str(value)) / _on_axis(multiple, points) for value in ends]
    first, last = (math.floor(abs(s) + Fraction(1, 2)) * (1 if s > 0 else -1) for s in steps)
    # A zone's clock can show a multiple more at each end.
    most = MAX_BINS - 2 * bool(getattr(type_, "tz", None))
    return range(first, last + 1) if last - first < most else None


def _halves(points: Points, multiple: Fraction, type_: pa.DataType) -> list[Any] | None:
    """The least value that rounds to each multiple but the first. None if there are too many."""
    if not points.count:
        return []
    if (steps := _steps(points, multiple, type_)) is None:
        return None
    if pa.types.is_temporal(type_):
        low, high = points.values[[0, -1]].tolist()
        return turning_ticks(low, high, math.ceil(multiple), type_).tolist()
    multiple = _on_axis(multiple, points)
    if points.values.dtype.kind != "f":
        doubled = ((2 * step + 1) * int(multiple) for step in steps[:-1])
        return [(twice + 1) // 2 if twice > 0 else twice // 2 + 1 for twice in doubled]
    halves = evenly((steps[0] + Fraction(1, 2)) * multiple, multiple, len(steps) - 1)
    floats = as_stored(np.array(halves, np.float64), type_)
    return np.where(floats > 0, floats, np.nextafter(floats, np.inf)).tolist()


class _Round(ColumnStep):
    def __init__(self, bins: Mapping[str, Bins], places: Mapping[str, Any]) -> None:
        super().__init__(bins)
        self.places = places

    def type_of(self, name: str, type_: pa.DataType) -> pa.DataType:
        if self.bins[name].time is not None:
            return self.bins[name].time if pa.types.is_null(type_) else type_
        if pa.types.is_decimal(type_):
            digits = min(max(type_.precision, type_.scale + self.places[name]) + 1, 76)
            return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, type_.scale)
        if not pa.types.is_integer(type_):
            return float_type(type_)
        multiple, own = 10 ** max(self.places[name], 0), np.dtype(type_.to_pandas_dtype())
        most = (np.iinfo(own).max + multiple // 2) // multiple * multiple
        wider = (f"{own.kind}{size}" for size in (1, 2, 4) if size >= own.itemsize)
        fitting = (dtype for dtype in wider if most <= np.iinfo(dtype).max)
        return pa.from_numpy_dtype(next(fitting, f"{own.kind}8"))

    def replaced(self, name: str, array: pa.Array, type_: pa.DataType) -> pa.Array:
        bins = self.bins[name].for_type(array.type)
        multiple = _multiple(name, self.places[name], bins.time)
        if multiple <= 1 and pa.types.is_integer(type_):
            return array.cast(type_)
        values, codes, given = Bins(special=bins.special).locate(array)
        ordinary = codes == 0 if bins.special else None
        with _overflow_named(name):
            if pa.types.is_floating(type_):
                numbers = frozen(values.astype(type_.to_pandas_dtype(), copy=False))
                rounded = _rounded(numbers, float(multiple.numerator), float(multiple.denominator))
                result = masked(rounded, given, type_)
            elif pa.types.is_decimal(type_):
                result = array.cast(type_)
                result = pc.round(result, -self.places[name], "half_towards_infinity")
            else:
                wanted = given if ordinary is None else ordinary & (given if len(given) else True)
                whole = masked(values, wanted, pa.from_numpy_dtype(values.dtype))
                if bins.time:
                    whole = rounded_ticks(whole, math.ceil(multiple), bins.time)
                else:
                    step = pa.scalar(math.ceil(multiple), whole.type)
                    whole = pc.round_to_multiple(whole, step, "half_towards_infinity")
                result = masked(whole.fill_null(0).to_numpy(), given, type_)
        return result if ordinary is None else pc.if_else(ordinary, result, array.cast(type_))


@kernel()
def _rounded(values: np.ndarray, above: float, below: float) -> np.ndarray:
    """To multiples of `above / below`, of which one is 1. Each step rounds only once."""
    out = np.empty(len(values), values.dtype)
    for i in range(len(values)):
        size = abs(np.float64(values[i]))
        steps = np.floor(size * below / above)
        # Each candidate is rounded as the column would store it.
        up = size >= values.dtype.type((2 * steps + 1) * above / (2 * below))
        kept = (size == values.dtype.type(steps * above / below)) | (not steps < 2.0**51)
        rounded = size if kept else (steps + up) * above / below
        out[i] = math.copysign(rounded, values[i]) + 0.0
    return out
