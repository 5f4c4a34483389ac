import numpy as np
import pyarrow as pa
import pytest

import dask_reduce as dr


@pytest.mark.parametrize("type_", ["int8", "uint16", "float32", "int64", "float64"])
@pytest.mark.parametrize("offset", [0, 3])
def test_many_rows_with_nulls_are_taken_as_arrow_takes_them(type_, offset):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 100, 20_000).astype(type_)
    column = pa.array(values, mask=rng.random(len(values)) < 0.3)[offset:]
    rows = rng.integers(0, len(column), 9001)
    table = pa.table({"x": column})
    taken = dr.Batch.of(table, table.schema).take(rows)["x"]
    assert taken.equals(column.take(rows))
