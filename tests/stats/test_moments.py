from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import mixed_frame, no_compute, partitioned

import dask_reduce as dr

STATISTICS = ["count", "mean", "var", "std", "skew", "kurt", "min", "max"]


def test_equals_pandas(as_input):
    frame = mixed_frame()
    data = as_input(frame)
    with no_compute():
        graph = dr.moments(data)
    result = graph.compute()
    expected = frame.select_dtypes("number").agg(STATISTICS).T.rename(columns={"kurt": "kurtosis"})
    assert list(result.index) == ["row", "x", "y", "n"]
    np.testing.assert_allclose(result[expected.columns], expected, rtol=1e-10, atol=1e-12)
    assert result["nulls"].tolist() == [0, 0, frame["y"].isna().sum(), 0]


@pytest.mark.parametrize("by", ["city", ["label", "city"], "n"])
def test_groups_equal_pandas(as_input, by):
    frame = mixed_frame()
    result = dr.moments(as_input(frame), ["x", "y"], by=by).compute()
    for name in ("x", "y"):
        expected = frame.groupby(by, dropna=False)[name].agg(
            ["count", "mean", "var", "min", "skew"]
        )
        mine = result.xs(name, level="column")
        assert list(map(str, mine.index)) == list(map(str, expected.index))
        np.testing.assert_allclose(mine[expected.columns], expected, rtol=1e-9)


@pytest.mark.parametrize("parts", [1, 5])
def test_large_offsets_cost_nothing(parts):
    cycling = partitioned({"g": 0, "x": 1e9 + np.arange(12) % 3}, parts)
    assert dr.moments(cycling, by="g").compute()["var"].item() == pytest.approx(8 / 11, rel=1e-12)
    large = partitioned({"g": 0, "x": np.array([4, 5, 6, 7]) * 10**9}, parts)
    assert dr.moments(large, by="g").compute()["std"].item() == pytest.approx(1.2909944487e9)


@pytest.mark.parametrize(("type_", "base"), [(pa.int64(), 2**62), (pa.uint64(), 2**63 + 2**62)])
def test_large_integers_stay_exact(type_, base):
    row = dr.moments(pa.table({"x": pa.array([base + 1, None, base + 3], type_)})).compute().iloc[0]
    assert (row["min"], row["max"], row["var"], row["nulls"]) == (base + 1, base + 3, 2, 1)


def test_infinity_is_counted_apart():
    table = pa.table({"x": [1.0, np.inf, None, np.nan, -np.inf, 3.0]})
    row = dr.moments(table).compute().loc["x"]
    assert row[["count", "nulls", "infinite", "mean", "max"]].tolist() == [2, 2, 2, 2, 3]


def test_decimals_are_numbers():
    table = pa.table({"price": [Decimal("1.10"), Decimal("2.20"), None]})
    assert dr.moments(table).compute().loc["price", "mean"] == pytest.approx(1.65)


def test_groups_match_on_values():
    frame = pd.DataFrame({"g": [0.0, -0.0, np.nan, None], "t": [None, "NULL", "NULL", ""], "x": 1})
    assert dr.moments(partitioned(frame, 4), "x", by="g").compute()["count"].tolist() == [2, 2]
    assert dr.moments(partitioned(frame, 4), "x", by="t").compute()["count"].tolist() == [1, 2, 1]


def test_no_rows():
    empty = mixed_frame().iloc[:0]
    assert dr.moments(empty).compute()["count"].tolist() == [0] * 4
    assert dr.moments(empty, by="label").compute().empty


def test_too_many_groups_are_refused():
    with pytest.raises(dr.LimitError, match="'g' has more than 250,000"):
        dr.moments(pd.DataFrame({"g": np.arange(300_000), "x": 1.0}), by="g").compute()


def test_bad_columns():
    with pytest.raises(KeyError, match="Did you mean 'label'"):
        dr.moments(mixed_frame(), by="lable")
    with pytest.raises(TypeError, match="'city' holds"):
        dr.moments(mixed_frame(), ["city"])


def test_arrays_keep_their_column_numbers():
    array = np.arange(12.0).reshape(4, 3)
    assert dr.moments(array, columns=[2]).compute()["mean"].to_dict() == {2: 6.5}


@given(st.lists(st.integers(-1000, 1000) | st.none(), min_size=1, max_size=40), st.integers(1, 9))
def test_any_partitioning(values, parts):
    series = pd.Series(values, dtype="Int64")
    row = dr.moments(partitioned({"x": series + 10**15}, parts)).compute().iloc[0]
    assert row["count"] == series.count()
    np.testing.assert_allclose(row["var"], series.astype(float).var(), rtol=1e-9, atol=1e-9)


def test_the_largest_float_does_not_overflow_the_mean():
    values = np.array([1.7e308] + [1.0] * 98)
    assert dr.moments(values[:, None]).compute()["mean"].item() == pytest.approx(values.mean())
