"""Bins do not depend on a column's unit, and times are read as filters read them."""

import itertools

import numpy as np
import pandas as pd
import pytest

import dask_reduce as dr

SCALES = [2.0**1023, 2.0**1000, 2.0**530, 2.0**-565, 2.0**-1000]


def error_of(values, codes, power):
    centre = np.mean if power == 2 else np.median
    return sum(
        (abs(values[codes == k] - centre(values[codes == k])) ** power).sum() for k in set(codes)
    )


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(("binner", "power"), [(dr.KMeansBinner, 2), (dr.OptimalBinner, 1)])
def test_the_least_error_at_any_magnitude(binner, power, scale):
    values = np.sort(np.random.default_rng(0).uniform(-1.9, 1.9, 14))
    splits = itertools.combinations(values[1:], 2)
    least = min(error_of(values, np.searchsorted(cuts, values, "right"), power) for cuts in splits)
    codes = binner(3).fit_transform(pd.DataFrame({"x": values * scale}))["x"].to_numpy()
    assert error_of(values, codes, power) == pytest.approx(least)


@pytest.mark.parametrize("scale", SCALES[1:])
def test_thinning_keeps_the_tails_at_any_magnitude(scale):
    values = np.random.default_rng(0).standard_t(1.5, 40_000)
    codes = (dr.KMeansBinner(32).fit_transform(values[:, None] * s)[:, 0] for s in (1, scale))
    ordinary, scaled = (error_of(values, each, 2) for each in codes)
    assert scaled == pytest.approx(ordinary, rel=0.01)


def test_small_clusters_beside_huge_values():
    frame = pd.DataFrame({"x": [1e-170, 2e-170, 8e-170, 9e-170, 1e200, 1e250, 1e301]})
    assert dr.KMeansBinner(5).fit_transform(frame)["x"].tolist() == [0, 0, 1, 1, 2, 3, 4]


@pytest.mark.parametrize("cut", ["2024-01-02", "2024-01-01 23:00 UTC", np.datetime64("2024-01-02")])
def test_a_time_cut_parts_the_rows_as_a_filter_does(cut):
    frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=48, freq="h", tz="Europe/Rome")})
    above = dr.FixedBinner({"t": [cut]}).fit_transform(frame)["t"].sum()
    assert above == len(dr.read(frame, filters=[("t", ">=", cut)]).compute()) == 24


@pytest.mark.parametrize("text", ["01/02/2024", "now", "infinity"])
def test_a_time_that_is_not_iso_8601_is_refused(text):
    frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=3)})
    for binner in (dr.FixedBinner({"t": [text]}), dr.QuantileBinner(columns="t", special=[text])):
        with pytest.raises(dr.ParameterError, match="column 't'.*2024-12-31"):
            binner.fit(frame)
