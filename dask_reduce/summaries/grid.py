"""Numbered buckets that are narrow near a centre and widen with the distance from it.

Finding a value's bucket takes a few vector instructions, and never puts a larger value in an
earlier bucket.
"""

from typing import Any, NamedTuple

import numpy as np

from dask_reduce.core.jit import kernel, offset

#: Values to locate at a time, so that their bucket numbers stay in the first-level cache.
BLOCK = 1024


class Grid(NamedTuple):
    """Bucket `b` holds the values with `key >> shift == first + b`. The end ones are unbounded."""

    centre: Any
    scale: float
    shift: int
    first: int
    size: int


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
