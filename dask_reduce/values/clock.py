"""Times rounded as their own clock shows them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.times import DAY, tick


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
