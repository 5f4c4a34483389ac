import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import mixed_frame, partitioned

import dask_reduce as dr


def test_equals_pandas(as_input):
    frame = mixed_frame()
    data, numbers = as_input(frame), frame.select_dtypes("number")
    pd.testing.assert_frame_equal(dr.covariance(data).compute(), numbers.cov(), rtol=1e-10)
    pd.testing.assert_frame_equal(dr.correlation(data).compute(), numbers.corr(), rtol=1e-10)


@given(st.integers(0, 1000), st.integers(1, 9), st.floats(0, 0.9))
def test_complete_pairs_far_from_zero(seed, parts, missing):
    rng = np.random.default_rng(seed)
    values = rng.integers(-5, 5, (30, 4)).astype(float)
    values[rng.random((30, 4)) < [0, missing, missing, missing]] = np.nan
    frame = pd.DataFrame(values)
    cov, corr = dr.scan(
        partitioned(frame + 1e12, parts), dr.Covariance(), dr.Correlation()
    ).compute()
    np.testing.assert_allclose(cov, frame.cov(), atol=1e-10)
    np.testing.assert_allclose(corr, frame.corr(), atol=1e-10)


def test_a_pair_far_from_the_columns_bulk():
    rng = np.random.default_rng(0)
    shared = rng.integers(0, 100, (50, 2)).astype(float)
    frame = pd.DataFrame(
        {"x": np.r_[[1e12] * 200, shared[:, 0]], "y": np.r_[[np.nan] * 200, shared[:, 1]]}
    )
    assert dr.correlation(frame).compute().loc["x", "y"] == pytest.approx(
        np.corrcoef(shared.T)[0, 1]
    )


def test_large_integers_and_infinity():
    frame = pd.DataFrame({"big": 2**62 + np.array([0, 1, 2, 7]), "x": [0, 2, 4, np.inf]})
    assert dr.covariance(frame).compute().loc["big", "x"] == pytest.approx(2)


def test_a_constant_has_no_correlation():
    frame = pd.DataFrame({"c": [0.1] * 7, "x": range(7)})
    assert dr.correlation(partitioned(frame, 3)).compute()["c"].isna().all()


def test_refusals():
    with pytest.raises(dr.ParameterError, match="'pearson'"):
        dr.correlation(mixed_frame(), method="kendall")
    with pytest.raises(dr.LimitError, match="6,000"):
        dr.covariance(np.zeros((2, 6001)))


@pytest.mark.parametrize("width", [1, 7, 30, 60])
def test_many_rows(width):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(21_001, width)))
    frame.loc[::3, 0] = np.nan
    np.testing.assert_allclose(dr.covariance(frame).compute(), frame.cov(), atol=1e-12)


@pytest.mark.parametrize("parts", [1, 3])
def test_float32_is_summed_as_float64(parts):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 3)) + 1e4, dtype="float32")
    frame.iloc[::4, 1], frame.iloc[5, 2] = np.nan, np.inf
    expected = frame.astype(float).replace(np.inf, np.nan).cov()
    for data in (partitioned(frame, parts), pa.table(dict(frame.rename(columns=str)))):
        np.testing.assert_allclose(dr.covariance(data).compute(), expected, atol=1e-10)
