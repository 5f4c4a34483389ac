"""Time columns for binners, which count them in ticks of their own unit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import as_times
from dask_reduce.core.dtypes import DAY, tick, unit


def clipped(ticks: Sequence[int]) -> np.ndarray:
    return np.array([min(max(count, -(2**63)), 2**63 - 1) for count in ticks], np.int64)


def ceiled(positions: Sequence[Any], type_: pa.DataType) -> np.ndarray:
    """Up to ticks that the column can hold. A date64 counts milliseconds, but holds whole days."""
    step = DAY // tick(type_) if pa.types.is_date(type_) else 1
    return clipped([-(-math.ceil(position) // step) * step for position in positions])


def array(positions: Sequence[Any], type_: pa.DataType) -> pa.Array:
    return as_times([None if p is None else round(p) for p in positions], type_)


def as_numpy(ticks: np.ndarray, type_: pa.DataType) -> np.ndarray:
    """Instants in UTC, or lengths of time."""
    kind = "M" if pa.types.is_timestamp(type_) or pa.types.is_date(type_) else "m"
    with np.errstate(invalid="ignore"):
        return (ticks.round() if ticks.dtype.kind == "f" else ticks).astype(
            f"{kind}8[{unit(type_)}]"
        )
