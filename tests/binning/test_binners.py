import itertools

import ckwrap
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHAPES, computed, mixed_frame, no_compute, partitioned, rank_error

import dask_reduce as dr

each_binner = pytest.mark.parametrize(
    "binner", [dr.EqualWidthBinner, dr.QuantileBinner, dr.KMeansBinner]
)


def squared_error(values, codes):
    series = pd.Series(values)
    centred = series - series.groupby(codes).transform("first")
    return ((centred - centred.groupby(codes).transform("mean")) ** 2).sum()


def error_of(values, cuts):
    return squared_error(values, cuts.searchsorted(values, "right"))


@each_binner
def test_every_kind_of_input(binner, as_input):
    frame = mixed_frame()
    data = as_input(frame)
    fitted = binner(5).fit(data, "row")
    result = computed(fitted.transform(data))
    assert list(fitted.cuts_) == ["x", "y", "n"]
    for name, cuts in fitted.cuts_.items():
        np.testing.assert_allclose(cuts, binner(5).fit(frame).cuts_[name])
        expected = pd.cut(frame[name], [-np.inf, *cuts, np.inf], right=False, labels=False)
        np.testing.assert_array_equal(result[name].astype(float), expected)
    others = ["row", "city", "label"]
    pd.testing.assert_frame_equal(result[others], frame[others], check_dtype=False)


@each_binner
@pytest.mark.parametrize("rows", [600, 60_000])
def test_means_are_exact(binner, rows):
    frame = mixed_frame(rows)[["x", "y", "n"]]
    smoothed = binner(8, "mean").fit(partitioned(frame, 3)).transform(frame)
    for name in frame:
        assert smoothed[name].nunique() <= 8
        np.testing.assert_allclose(
            smoothed[name], frame[name].groupby(smoothed[name]).transform("mean"), rtol=1e-10
        )


@each_binner
def test_null_constant_and_infinite_values(binner):
    frame = pd.DataFrame(
        {"x": [1, 2, np.nan, 4], "c": 3.0, "none": np.nan, "i": [-np.inf, 0, 1, np.inf]}
    )
    codes = binner(2).fit_transform(frame)
    assert codes["x"].isna().tolist() == [False, False, True, False]
    assert codes["c"].tolist() == [0] * 4
    assert codes["none"].isna().all()
    assert codes["i"].tolist() == [0, 0, 1, 1]
    assert binner(2, "mean").fit_transform(frame)["c"].tolist() == [3.0] * 4


@each_binner
@pytest.mark.parametrize("base", [2**62, 2**63 + 2**62])
def test_large_integers_stay_apart(binner, base, tmp_path):
    table = pa.table(
        {
            "x": pa.array(
                [base + i for i in range(4)] + [None], pa.uint64() if base >> 63 else pa.int64()
            )
        }
    )
    binner(4).fit(table).save(tmp_path / "plan.json")
    assert dr.load(tmp_path / "plan.json").transform(table)["x"].to_pylist() == [0, 1, 2, 3, None]


@each_binner
def test_neighbouring_and_extreme_floats(binner):
    frame = pd.DataFrame({"near": [1.0, np.nextafter(1, 2)], "far": [-1.7e308, 1.7e308]})
    assert binner(8).fit_transform(frame).nunique().tolist() == [2, 2]


def test_the_kind_that_goes_in_comes_out():
    frame = (
        mixed_frame()
        .set_index("row")
        .assign(odd=[{"a": 1}, 2] * 300, kind=lambda f: f["label"].astype("category"))
    )
    binner = dr.QuantileBinner(4).fit(frame)
    result = binner.transform(frame)
    assert result.dtypes[["x", "y"]].tolist() == [np.int8, pd.Int8Dtype()]
    pd.testing.assert_frame_equal(result[["odd", "kind"]], frame[["odd", "kind"]])
    array = frame[["x", "y"]].to_numpy()
    of_array = dr.QuantileBinner(4).fit(array)
    with no_compute():
        lazy_frame = binner.transform(dd.from_pandas(frame.drop(columns="odd"), npartitions=3))
        lazy_array = of_array.transform(da.from_array(array, chunks=(100, 1)))
    assert lazy_frame.known_divisions
    assert lazy_frame.compute().dtypes.equals(lazy_frame.dtypes)
    assert lazy_array.shape == array.shape
    np.testing.assert_array_equal(lazy_array.compute(), result[["x", "y"]].astype(float))
    np.testing.assert_array_equal(of_array.transform(array), lazy_array.compute())


def test_a_column_may_change_type_after_fit():
    binner = dr.EqualWidthBinner(4).fit(pd.DataFrame({"x": [0, 10]}))
    assert binner.transform(pd.DataFrame({"x": [2.4, 2.5, 99.0]}))["x"].tolist() == [0, 1, 3]
    assert binner.transform(pd.DataFrame({"x": np.uint8([2, 3, 5])}))["x"].tolist() == [0, 1, 2]
    with pytest.raises(dr.InputTypeError, match="'x' holds"):
        binner.transform(pd.DataFrame({"x": ["a"]}))
    with pytest.raises(dr.ColumnError, match="no column 'x'"):
        binner.transform(pd.DataFrame({"y": [1]}))


def test_equal_width_cuts():
    frame = mixed_frame()
    cuts = dr.EqualWidthBinner(7).fit(partitioned(frame, 4)).cuts_["y"]
    np.testing.assert_allclose(cuts, np.histogram_bin_edges(frame["y"].dropna(), 7)[1:-1])


def test_quantile_cuts_are_quantiles():
    values, q = np.random.default_rng(0).lognormal(size=100_000), np.arange(1, 16) / 16
    small = dr.QuantileBinner().fit(values[:999, None]).cuts_[0]
    np.testing.assert_array_equal(small, np.quantile(values[:999], q))
    large = dr.QuantileBinner().fit(partitioned({"x": values}, 9)).cuts_["x"]
    assert rank_error(values, large, q).max() <= 0.001


@pytest.mark.parametrize("parts", [1, 7])
def test_ties_do_not_collapse_bins(parts):
    data = partitioned({"x": [0] * 90 + list(range(1, 11))}, parts)
    sizes = np.bincount(dr.QuantileBinner(4).fit_transform(data).compute()["x"])
    assert sizes[0] == 90
    assert sorted(sizes[1:]) == [3, 3, 4]


def test_a_tie_in_the_middle_gets_its_own_bin():
    values = SHAPES["tie in the middle"](np.random.default_rng(0), 100_000)
    codes = dr.QuantileBinner(9).fit_transform(values[:, None])[:, 0]
    assert set(values[codes == 4]) == {0}
    np.testing.assert_allclose(
        np.delete(np.bincount(codes), 4), np.count_nonzero(values) / 8, rtol=0.06
    )


@given(st.lists(st.integers(0, 12), min_size=1, max_size=40), st.integers(1, 8))
def test_no_quantile_bin_is_empty(values, bins):
    codes = dr.QuantileBinner(bins).fit_transform(np.array(values)[:, None])
    assert set(codes[:, 0]) == set(range(min(bins, len(set(values)))))


@given(
    st.lists(st.integers(-30, 30), min_size=1, max_size=12), st.integers(1, 5), st.integers(1, 4)
)
def test_kmeans_equals_brute_force(values, bins, parts):
    values, distinct = np.array(values, float), sorted(set(values))
    choices = itertools.combinations(distinct[1:], min(bins, len(distinct)) - 1)
    best = min(
        sum(
            part.var() * len(part)
            for part in np.split(np.sort(values), np.sort(values).searchsorted(cuts))
        )
        for cuts in choices
    )
    cuts = dr.KMeansBinner(bins).fit(partitioned({"x": values}, parts)).cuts_["x"]
    assert error_of(values, cuts) == pytest.approx(best)


def least_error(values, bins):
    """ckwrap's optimum. Its prefix sums fail on far clusters, so wide gaps are narrowed first."""
    ordered = np.sort(values)
    gaps = np.diff(ordered)
    wide = gaps > 1e4 * np.quantile(gaps[gaps > 0], 0.9999)
    if 0 < wide.sum() < bins:
        pieces = np.split(ordered, np.flatnonzero(wide) + 1)
        reach = 1e3 * max(np.ptp(piece) for piece in pieces)
        narrowed = np.r_[0, np.cumsum(np.minimum(gaps, reach))]
        return min(
            squared_error(ordered, ckwrap.ckmeans(x, bins).labels) for x in (ordered, narrowed)
        )
    return squared_error(ordered, ckwrap.ckmeans(ordered, bins).labels)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("bins", [3, 16, 100])
def test_kmeans_is_within_one_percent_of_the_optimum(shape, bins):
    values = SHAPES[shape](np.random.default_rng(0), 120_000)
    best = least_error(values, bins)
    for parts in (1, 20):
        cuts = dr.KMeansBinner(bins).fit(partitioned({"x": values}, parts)).cuts_["x"]
        assert error_of(values, cuts) <= 1.01 * best


@pytest.mark.parametrize("shape", ["sorted", "lognormal", "nested clusters"])
def test_partial_fit(shape):
    values = SHAPES[shape](np.random.default_rng(0), 100_000)
    binner = dr.KMeansBinner(16)
    for batch in np.split(values, 50):
        binner.partial_fit(batch[:, None])
    assert error_of(values, binner.cuts_[0]) <= 1.01 * least_error(values, 16)


def test_partial_fit_goes_on_from_fit_and_across_types():
    binner = dr.KMeansBinner(2, "mean").fit(pd.DataFrame({"x": [1, 3]}))
    binner.partial_fit(pd.DataFrame({"x": [10.5, np.nan]})).partial_fit(pd.DataFrame({"x": [12]}))
    assert binner.means_["x"].tolist() == [2, 11.25]
    assert binner.fit(pd.DataFrame({"x": [1, 3]})).means_["x"].tolist() == [1, 3]


def test_a_named_column_that_began_as_none_keeps_large_integers():
    binner, large = dr.KMeansBinner(2, columns=["x"]), 2**62 + np.array([0, 1, 8, 9])
    for x in ([None], large[:2], [None], large[2:]):
        binner.partial_fit(pd.DataFrame({"x": x}))
    assert binner.transform(pd.DataFrame({"x": large}))["x"].tolist() == [0, 0, 1, 1]


def test_many_values_whose_squares_overflow_are_binned():
    x = np.random.default_rng(0).normal(size=700_000) * 1e200
    (cut,) = dr.KMeansBinner(2).fit(pd.DataFrame({"x": x})).cuts_["x"]
    assert abs(cut) < 0.02e200


def test_partial_fit_bins_a_column_that_began_as_none():
    binner, big = dr.KMeansBinner(2), 2**60
    for late in ([None, None], [None, None], [big, big + 1], [None, None], [big + 9, big + 10]):
        frame = pd.DataFrame({"late": late, "x": [1, 2], "never": None, "y": late})
        binner.partial_fit(frame, "y")
    assert {name: cuts.tolist() for name, cuts in binner.cuts_.items()} == {
        "late": [big + 5],
        "x": [1.5],
    }


def test_the_mean_of_a_bin_wider_than_the_largest_float():
    frame = pd.DataFrame({"x": [-1.5e308, 1.5e308, 1.2e308]})
    assert dr.QuantileBinner(1, "mean").fit(frame).means_["x"] == pytest.approx([4e307])


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize("bins", [1, 2])
def test_exact_means_near_the_largest_float(bins, parts):
    x = np.linspace(-1.7, 1.2, 1000)
    binner = dr.EqualWidthBinner(bins, "mean").fit(partitioned({"x": x * 1e308}, parts))
    np.testing.assert_allclose(binner.means_["x"] / 1e308, x.reshape(bins, -1).mean(axis=1))


def test_kmeans_is_deterministic():
    data = partitioned(mixed_frame(50_000), 11)
    first, second = (dr.KMeansBinner().fit(data).cuts_ for _ in range(2))
    np.testing.assert_equal(first, second)


@each_binner
@pytest.mark.parametrize(
    "options", [{"n_bins": 0}, {"n_bins": 2.5}, {"n_bins": 10**6}, {"output": "x"}]
)
def test_bad_parameters(binner, options):
    with pytest.raises(dr.ParameterError, match=next(iter(options))):
        binner(**options).fit(mixed_frame())


def test_kmeans_beside_the_largest_float():
    values = np.r_[
        np.repeat([0, 50, 100], 300) + np.random.default_rng(0).normal(size=900), 1.7e308
    ]
    cuts = dr.KMeansBinner(4).fit(values[:, None]).cuts_[0]
    np.testing.assert_allclose(cuts[:2], [25, 75], atol=1)
