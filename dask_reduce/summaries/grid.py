"""Numbered buckets that are narrow near a centre and widen with the distance from it.

Finding a value's bucket takes a few vector instructions, and never puts a larger value in an
earlier bucket.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from dask_reduce.core.jit import kernel, offset

#: A bucket's number takes 16 bits.
MAX_BUCKETS = 1 << 16
_BUCKETS_PER_MARK = 256


class Grid(NamedTuple):
    """Bucket `b` holds the values with `key >> shift == first + b`. The end ones are unbounded."""

    centre: Any
    scale: float
    shift: int
    first: int
    size: int

    @classmethod
    def around(cls, marks: np.ndarray) -> Self:
        """A grid on which few buckets hold any of some ascending `marks`."""
        centre, scale = centre_and_scale(marks)
        first, last = key_of(marks[0], centre, scale), key_of(marks[-1], centre, scale)
        most = min(_BUCKETS_PER_MARK * len(marks), MAX_BUCKETS - 4)
        shift = max(2, ((last - first) // most).bit_length())
        first, last = (first >> shift) - 1, (last >> shift) + 1
        return cls(centre, scale, shift, first, last - first + 1)

    def buckets(self, values: np.ndarray) -> np.ndarray:
        """The bucket of each of some frozen values."""
        out = np.empty(len(values), np.uint16)
        locate(values, self, out)
        return out


def centre_and_scale(ascending: np.ndarray) -> tuple[Any, float]:
    low, centre, high = (ascending[i * len(ascending) // 4] for i in (1, 2, 3))
    return centre, min(offset(high, low) / 2, 1e300) or 1.0


@kernel()
def key_of(value: Any, centre: Any, scale: float) -> Any:
    """The bits of a float are linear in it between powers of two, and logarithmic across them."""
    distance = offset(value, centre)
    key = np.float64(abs(distance) + scale).view(np.int64) - np.float64(scale).view(np.int64)
    return key if distance >= 0 else -key


@kernel()
def locate(values: np.ndarray, grid: Grid, out: np.ndarray) -> None:
    for i in range(len(values)):
        bucket = (key_of(values[i], grid.centre, grid.scale) >> grid.shift) - grid.first
        out[i] = min(max(bucket, 0), grid.size - 1)
