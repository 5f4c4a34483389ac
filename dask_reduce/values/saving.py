"""Fitted bins in a plan: for each part, a list with an entry for each column."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dask_reduce.core.times import loaded_type, saved_type
from dask_reduce.values.bins import Bins
from dask_reduce.values.settings import is_number


def saved(columns: Sequence[Bins], output: str) -> dict[str, Any]:
    return {
        "output": output,
        "cuts": [bins.cuts for bins in columns],
        "means" if output == "mean" else "values": [bins.values for bins in columns],
        "ends": [bins.ends for bins in columns],
        "special": [bins.special for bins in columns],
        "times": [bins.time and saved_type(bins.time) for bins in columns],
    }


def loaded(state: Mapping[str, Any]) -> tuple[list[Bins], str]:
    """The bins, and the output that they were fitted for. Only "cuts" must be there."""
    absent = [None] * len(state["cuts"])
    means = state.get("means")
    parts = [state.get(part) or absent for part in ("ends", "special", "times")]
    columns = []
    for cuts, values, ends, special, time in zip(
        map(_numbers, state["cuts"]), means or state.get("values") or absent, *parts, strict=True
    ):
        if cuts.ndim != 1 or not np.all(np.isfinite(cuts)) or not np.all(cuts[1:] > cuts[:-1]):
            raise ValueError("cuts must be ascending numbers")
        if not all(map(is_number, special or ())):
            raise ValueError("special values must be numbers")
        size = len(cuts) + 1
        values = None if values is None else _numbers(values).reshape(size)
        ends = None if ends is None else _numbers(sum(ends, [])).reshape(size, 2)  # noqa: RUF017
        type_ = None if time is None else loaded_type(time)
        columns.append(Bins(cuts, values, ends, tuple(special or ()), type_))
    output = state.get("output", "code" if means is None else "mean")
    for bins in columns:
        needed = bins.ends if output == "boundary" and not bins.empty else bins.values
        if needed is None and output not in ("code", "rounded"):
            raise ValueError(f"no values for the output {output!r}")
    return columns, output


def _numbers(listed: list[Any]) -> np.ndarray:
    if not listed or not all(isinstance(number, int) for number in listed):
        if any(isinstance(number, str) for number in listed):
            raise ValueError("cuts and values must be numbers")
        return np.array(listed, np.float64)
    return np.array(listed, np.uint64 if max(listed) >= 2**63 else np.int64)
