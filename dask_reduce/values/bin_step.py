"""Replacing values by their bins."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import NUMBERS, require
from dask_reduce.core.numbers import on_axis, present
from dask_reduce.graph.steps import Edit, Step
from dask_reduce.summaries.bins import bin_codes


class Bin(Step):
    """Values become bin codes or, given `means`, bin means. Null and NaN become null."""

    def __init__(
        self, cuts: Mapping[str, np.ndarray], means: Mapping[str, np.ndarray] | None
    ) -> None:
        self.cuts, self.means = cuts, means
        self.writes, self.reads = cuts, list(cuts)

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        return list(wanted), 0

    def output(self, schema: pa.Schema) -> pa.Schema:
        require(schema, self.reads, NUMBERS)
        return pa.schema(
            field.with_type(self._type_of(field)) if field.name in self.cuts else field
            for field in schema
        )

    def _type_of(self, field: pa.Field) -> pa.DataType:
        if self.means is None:
            return pa.int8() if len(self.cuts[field.name]) < 128 else pa.int16()
        return pa.float32() if field.type in (pa.float16(), pa.float32()) else pa.float64()

    def edit(self, batch: Batch, state: Any) -> Edit:
        def binned(name: str) -> pa.Array:
            values, valid = on_axis(batch.pop(name))
            result = bin_codes(values, self.cuts[name])
            if self.means is not None:
                # A column that was empty in fit has no mean to offer, so its values stay.
                result = values if np.isnan(self.means[name][0]) else self.means[name].take(result)
            dtype = self._type_of(batch.schema.field(name)).to_pandas_dtype()
            given = present(values, valid)
            return pa.array(result.astype(dtype, copy=False), mask=~given if len(given) else None)

        return Edit(column=binned)
