import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHAPES, mixed_frame, no_compute, partitioned, rank_error

import dask_reduce as dr

Q = np.linspace(0, 1, 201)


@pytest.fixture(scope="module")
def shapes():
    rng = np.random.default_rng(0)
    return pd.DataFrame({name: make(rng, 300_000) for name, make in SHAPES.items()})


@pytest.mark.parametrize("exact", [False, True])
def test_small_data_equals_pandas(as_input, exact):
    frame = mixed_frame()
    data = as_input(frame)
    with no_compute():
        graph = dr.quantiles(data, Q, exact=exact)
    pd.testing.assert_frame_equal(graph.compute(), frame.quantile(Q, numeric_only=True), rtol=1e-14)


@pytest.mark.parametrize("q", [0.3, [0.1, 0.5]])
def test_layout_is_that_of_pandas(q):
    frame = mixed_frame()[["x", "y", "label"]]
    plain, expected = dr.quantiles(frame, q).compute(), frame.quantile(q, numeric_only=True)
    (pd.testing.assert_series_equal if q == 0.3 else pd.testing.assert_frame_equal)(plain, expected)
    grouped = dr.quantiles(partitioned(frame, 4), q, by="label").compute()
    pd.testing.assert_frame_equal(grouped, frame.groupby("label").quantile(q))


@pytest.mark.parametrize("parts", [1, 7, 100])
def test_rank_error_on_hard_shapes(shapes, parts):
    result = dr.quantiles(partitioned(shapes, parts), Q).compute()
    for name, values in shapes.items():
        assert rank_error(values, result[name], Q).max() <= 0.001, name
        assert (result[name].iloc[0], result[name].iloc[-1]) == (values.min(), values.max())


@pytest.mark.parametrize("parts", [1, 12, 80])
def test_exact_equals_numpy(shapes, parts):
    result = dr.quantiles(partitioned(shapes, parts), Q, exact=True).compute()
    np.testing.assert_array_equal(result, np.quantile(shapes, Q, axis=0))


def test_exact_narrows_more_than_once(shapes, monkeypatch):
    monkeypatch.setattr("dask_reduce.summaries.exact_quantiles._EXACT_VALUES", 4)
    monkeypatch.setattr("dask_reduce.summaries.weighted_points.RANK_ERROR", 0.03)
    monkeypatch.setattr("dask_reduce.summaries.exact_quantiles.RANK_ERROR", 0.03)
    result = dr.quantiles(shapes, Q[::20], exact=True).compute()
    np.testing.assert_array_equal(result, np.quantile(shapes, Q[::20], axis=0))


def test_by_group(shapes):
    frame = shapes[["lognormal", "mostly zero"]].assign(g=np.arange(len(shapes)) % 10 // 7)
    data = partitioned(frame, 4)
    rough = dr.quantiles(data, Q, by="g").compute()
    for group, rows in frame.groupby("g"):
        assert rank_error(rows["lognormal"], rough.loc[group, "lognormal"], Q).max() <= 0.001
    exact = dr.quantiles(data, Q, by="g", exact=True).compute()
    pd.testing.assert_frame_equal(exact, frame.groupby("g").quantile(Q), rtol=1e-12)


def test_the_median_of_many_small_partitions():
    values = np.random.default_rng(0).random(20_000)
    median = dr.quantiles(partitioned({"x": values}, 100), 0.5).compute()["x"]
    assert rank_error(values, median, 0.5) <= 0.001


def test_few_distinct_values_are_exact_at_any_size():
    rng = np.random.default_rng(0)
    values = rng.choice(np.r_[rng.normal(size=4000), 5 + 1e-12 * np.arange(4000)], 400_000)
    for parts in (1, 20):
        result = dr.quantiles(partitioned({"x": values}, parts), Q).compute()
        np.testing.assert_array_equal(result["x"], np.quantile(values, Q))


@pytest.mark.parametrize("exact", [False, True])
def test_nanoseconds_stay_apart(exact):
    rng = np.random.default_rng(0)
    ticks = rng.choice([10**18, 17 * 10**17], 100_001) + rng.integers(0, 30_000, 100_001)
    times = pd.to_datetime(ticks, utc=True).tz_convert("Asia/Tokyo")
    result = dr.quantiles(partitioned({"t": times, "i": ticks}, 3), Q, exact=exact).compute()
    assert result["t"].dtype == times.dtype
    for found in (result["t"].astype("int64"), result["i"].astype("int64")):
        assert rank_error(ticks, found, Q).max() <= (0.00001 if exact else 0.001)


@pytest.mark.parametrize("exact", [False, True])
def test_the_ends_of_each_axis(exact):
    rng = np.random.default_rng(0)
    columns = {
        "int": np.r_[rng.integers(-(2**63), 2**63 - 1, 40_000), -(2**63), 2**63 - 1],
        "uint": np.append(rng.integers(0, 2**64 - 1, 40_001, np.uint64), np.uint64(2**64 - 1)),
        "float": np.r_[rng.uniform(-1, 1, 40_001) * 1.7e308, np.finfo(float).max],
    }
    q = np.r_[Q[:-1], 0.9999, 1]
    result = dr.quantiles(pa.table(columns), q, exact=exact).compute()
    for name, values in columns.items():
        assert rank_error(values, result[name].to_numpy(values.dtype), q).max() <= 0.001


@pytest.mark.parametrize("exact", [False, True])
def test_missing_values_are_left_out(exact):
    table = pa.table({"x": [1.0, None, np.nan, np.inf, 3.0], "none": pa.nulls(5, pa.float64())})
    result = dr.quantiles(table, [0.5], exact=exact).compute()
    np.testing.assert_array_equal(result, [[2, np.nan]])


@pytest.mark.parametrize("q", [1.5, [-0.1], "half", [], np.nan])
def test_bad_q(q):
    with pytest.raises(dr.ParameterError, match="q must"):
        dr.quantiles(mixed_frame(), q)


@given(st.lists(st.floats(-1e150, 1e150), min_size=1, max_size=50), st.integers(1, 12))
def test_any_small_input_equals_numpy(values, parts):
    result = dr.quantiles(partitioned({"x": values}, parts), Q[::10]).compute()
    np.testing.assert_array_equal(result["x"], np.quantile(values, Q[::10]))
