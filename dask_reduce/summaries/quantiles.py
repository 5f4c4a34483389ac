"""Quantiles from a distribution, laid out as pandas lays them out."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.columns import Kind, kind_of
from dask_reduce.core.frames import printable, to_pandas
from dask_reduce.core.numbers import EXACT_IN_FLOAT, as_times, plain_numbers
from dask_reduce.errors import ParameterError
from dask_reduce.summaries.distribution import Distributions


def as_column(positions: list[Any], field: pa.Field, keep_zone: bool = False) -> Any:
    """Positions on a column's axis, as the values that a user would expect to see.

    Times that pandas cannot print in their own zone are in UTC, unless `keep_zone`.
    """
    if kind_of(field) is Kind.TIME:
        ticks = [None if position is None else round(position) for position in positions]
        times = as_times(ticks, field.type)
        return to_pandas(times if keep_zone else printable(times))
    if pa.types.is_floating(field.type):
        return np.array(positions, np.float64)
    return plain_numbers(
        [
            (float(position) if abs(position) <= EXACT_IN_FLOAT else round(position))
            if type(position) is Fraction
            else position
            for position in positions
        ]
    )


class Quantiles(Distributions):
    """The summary behind :func:`quantiles`, for use in :func:`scan`."""

    def __init__(self, q: Any, columns: Any = None, by: Any = None) -> None:
        super().__init__(columns, by)
        given = np.asarray(q)
        numeric = given.dtype.kind in "iuf" and given.ndim <= 1 and given.size > 0
        if not numeric or not np.all((given >= 0) & (given <= 1)):
            raise ParameterError(f"q must be a number from 0 to 1, or a list of them, not {q!r}.")
        self.q = np.atleast_1d(given).astype(np.float64)
        self.scalar = given.ndim == 0

    def result(self) -> Any:
        return self.laid_out(self.quantiles)

    def quantiles(self, name: str, slot: int) -> list[Any]:
        return self.state(name).points(slot).quantiles(self.q)

    def laid_out(self, quantiles_of: Callable[[str, int], list[Any]]) -> Any:
        slots = self.groups.order().tolist()
        columns = {
            label: as_column(
                [value for slot in slots for value in quantiles_of(name, slot)],
                self.schema.field(name),
            )
            for label, name in zip(self.labels(), self.names, strict=True)
        }
        index = self.groups.index(self.schema, None if self.scalar else pd.Index(self.q))
        frame = pd.DataFrame(columns, index)
        if self.scalar and not self.groups.by.columns:
            return frame.iloc[0].rename(self.q[0])
        return frame
