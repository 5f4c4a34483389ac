import random
from decimal import Context, Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dask_reduce as dr
from dask_reduce.core.arrays import values_and_mask


@pytest.mark.parametrize(
    "type_",
    [
        *(pa.decimal128(*digits) for digits in [(15, 2), (18, 4), (20, 2), (38, 0), (38, 18)]),
        *(pa.decimal128(38, 37), pa.decimal128(10, -3), pa.decimal256(60, 30)),
    ],
)
def test_a_decimal_becomes_the_nearest_float(type_):
    rng, exact = random.Random(0), Context(prec=80)
    units = [rng.randrange(10 ** rng.randint(1, type_.precision)) for _ in range(3000)]
    ties = [(2**53 + odd) * 10 ** max(type_.scale, 0) + by for odd in (1, 3) for by in (-1, 0, 1)]
    units += [0, 35, *(tie for tie in ties if tie < 10**type_.precision)]
    decimals = [Decimal(sign * n).scaleb(-type_.scale, exact) for n in units for sign in (1, -1)]
    values, valid = values_and_mask(pa.array([0, None, *decimals], type_)[1:])
    assert values[1:].tolist() == [float(decimal) for decimal in decimals]
    assert valid.tolist() == [False] + [True] * len(decimals)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_with_nulls_go_to_pandas_and_back(dtype):
    values = np.array([1.5, np.nan, -0.0, np.inf, np.nan, 2] * 3, dtype)
    table = dr.read(pd.DataFrame({"x": values})).to_arrow()
    assert table["x"].to_pylist() == [None if np.isnan(value) else value for value in values]
    pieces = pa.concat_tables([table[:1], table[1:11], table[11:]])
    np.testing.assert_array_equal(dr.read(pieces).compute()["x"], values, strict=True)
