import pickle
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import mixed_frame, no_compute, partitioned

import dask_reduce as dr

LAWS = {"normal": stats.norm, "lognormal": stats.lognorm, "exponential": stats.expon}
LAWS["gamma"] = stats.gamma
TEST = ["chi2", "df", "p_value"]


def fitted(data, *args, **options):
    return dr.fit_distributions(data, *args, **options).compute()


def assert_like_scipy(row, values, family, intervals):
    parameters = LAWS[family].fit(values, **({} if family == "normal" else {"floc": 0}))
    law, free = LAWS[family](*parameters), 1 if family == "exponential" else 2
    np.testing.assert_allclose(row[["shape", "loc", "scale"]].dropna().tolist(), parameters, 1e-7)
    assert row["log_likelihood"] == pytest.approx(law.logpdf(values).sum())
    assert row["aic"] == pytest.approx(2 * free - 2 * law.logpdf(values).sum())
    cuts = law.ppf(np.arange(1, intervals) / intervals)
    test = stats.chisquare(np.bincount(np.digitize(values, cuts), minlength=intervals), ddof=free)
    df = intervals - free - 1
    np.testing.assert_allclose(row[TEST].tolist(), [test.statistic, df, test.pvalue], 1e-7)
    assert row["effect_size"] ** 2 == pytest.approx(max(test.statistic - df, 0) / len(values))


@pytest.mark.usefixtures("small_tasks")
def test_equals_scipy_in_each_class(as_input):
    frame = mixed_frame().assign(y=lambda f: f["y"].abs())
    data = as_input(frame)
    with no_compute():
        graph = dr.fit_distributions(data, ["x", "y"], "label", n_bins=10, confidence=0.9)
    found = graph.compute()
    for label, rows in frame.groupby("label"):
        y, limits = rows["y"].dropna(), found.moments.loc[label, "y"]
        for family in LAWS:
            assert_like_scipy(found.fits.loc[label, "y", family], y, family, 10)
        mean = stats.ttest_1samp(y, 0).confidence_interval(0.9)
        np.testing.assert_allclose(limits[["mean_low", "mean_high"]].tolist(), mean)
        variance = (len(y) - 1) * y.var() / stats.chi2.ppf([0.95, 0.05], len(y) - 1)
        np.testing.assert_allclose(limits[["normal_var_low", "normal_var_high"]].tolist(), variance)
        complete = rows[["x", "y"]].dropna()
        mean, covariance = stats.multivariate_normal.fit(complete)
        np.testing.assert_allclose(found.mean[label], mean)
        np.testing.assert_allclose(found.covariance.loc[label], covariance)
        np.testing.assert_allclose(found.correlation.loc[label], complete.corr())
        joint, centred, n = found.multivariate.loc[label], complete.to_numpy() - mean, len(complete)
        density = stats.multivariate_normal(mean, covariance).logpdf(complete)
        assert joint["log_likelihood"] == pytest.approx(density.sum())
        distances = (centred @ np.linalg.inv(covariance) * centred).sum(axis=1)
        shares = stats.beta(1, (n - 3) / 2).cdf(distances / (n - 1))
        test = stats.chisquare(np.histogram(shares, 10, (0, 1))[0], ddof=1)
        np.testing.assert_allclose(joint[TEST].tolist(), [test.statistic, 8, test.pvalue])


@settings(max_examples=20)
@given(st.integers(0, 999), st.floats(-1.3, 4), st.floats(-20, 5), st.integers(1, 4))
def test_any_shape_and_scale(seed, log_shape, log_scale, parts):
    values = np.random.default_rng(seed).gamma(10**log_shape, size=200) * 10**log_scale
    fits = fitted(partitioned({"x": values}, parts), n_bins=8).fits
    for family in LAWS:
        assert_like_scipy(fits.loc["x", family], values, family, 8)


def test_the_planted_family_wins_and_the_effect_does_not_grow():
    rng, n = np.random.default_rng(0), 200_000
    frame = pd.DataFrame(
        {
            "normal": rng.normal(9, 1, n),
            "lognormal": rng.lognormal(size=n),
            "gamma": rng.gamma(3, 1, n),
        }
    )
    frame["exponential"] = np.r_[0, rng.exponential(size=n - 1)]
    whole, tenth = fitted(frame), fitted(frame[:20_000])
    assert whole.best["family"].tolist() == list(frame)
    assert whole.best["effect_size"].max() < 0.02
    assert_like_scipy(whole.fits.loc["gamma", "gamma"], frame["gamma"], "gamma", 64)
    wrong = [found.fits.loc["gamma", "lognormal"] for found in (whole, tenth)]
    assert wrong[0]["p_value"] == 0
    assert wrong[0]["effect_size"] == pytest.approx(wrong[1]["effect_size"], rel=0.1)
    assert whole.multivariate["effect_size"].item() > 0.3
    assert "lognormal" in repr(whole)


def test_tests_and_intervals_keep_their_level():
    rng, groups, n = np.random.default_rng(0), 400, 500
    frame = pd.DataFrame(rng.normal(size=(groups * n, 3)) @ rng.normal(size=(3, 3)))
    frame["group"] = np.arange(groups * n) % groups
    found = fitted(frame, by="group", families=["normal", "multivariate_normal"])
    for table in (found.fits, found.multivariate):
        assert 0.025 < (table["p_value"] < 0.05).mean() < 0.085
    frame = pd.DataFrame({"group": np.arange(10**6) % 1000, "x": rng.exponential(size=10**6)})
    limits = fitted(frame, by="group", families="exponential").moments
    covered = {
        name: ((limits[f"{name}_low"] < 1) & (limits[f"{name}_high"] > 1)).mean()
        for name in ("mean", "var", "normal_var")
    }
    assert min(covered["mean"], covered["var"]) > 0.91
    assert covered["normal_var"] < 0.8


def test_far_from_zero():
    values = (np.random.default_rng(1).normal(size=(5000, 2)) + 1e9) - 1e9
    near, far = fitted(values), fitted(partitioned(pd.DataFrame(values + 1e9), 3))
    measures = ["log_likelihood", "chi2"]
    for family in ("normal", "lognormal", "gamma"):  # which are all but equal out there
        np.testing.assert_allclose(
            far.fits.loc[(0, family), measures].tolist(),
            near.fits.loc[(0, "normal"), measures].tolist(),
            1e-5,
        )
    assert far.fits.loc[(0, "gamma"), "shape"] == pytest.approx(1e18 / values[:, 0].var())
    np.testing.assert_allclose(far.multivariate[measures], near.multivariate[measures])


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_rounding_to_whole_numbers_is_no_misfit(dtype):
    values = np.random.default_rng(0).normal(40, 4, 20_000).round().astype(dtype)
    row = fitted(pd.DataFrame({"x": values}), families="normal").fits.iloc[0]
    assert row["p_value"] > 0.01
    assert row["df"] > 10


@pytest.mark.parametrize(
    ("start", "step", "type_"),
    [
        (20, "0.1", pa.float64()),
        (20, "0.1", pa.float32()),
        (20, "0.01", pa.decimal128(9, 2)),
        (32, "0.18", pa.float64()),
        (-3, "50", pa.int32()),
        (10**9, "0.25", pa.float64()),
        (10**6, "0.0625", pa.float32()),
    ],
)
def test_any_even_rounding_is_tested_as_whole_steps_are(start, step, type_, tmp_path, ax):
    steps = np.sort(np.random.default_rng(0).normal(0, 5, 5000).round().astype(int))
    values = pa.array([str(start + Decimal(step) * n) for n in steps.tolist()]).cast(type_)
    for i, (low, high) in enumerate([(0, 1), (1, 2500), (2500, 2510), (2510, 5000)]):
        pq.write_table(pa.table({"x": values[low:high]}), tmp_path / f"{i}.parquet")
    found, whole = (fitted(data, families="normal") for data in (tmp_path, steps[:, None]))
    np.testing.assert_allclose(found.fits[TEST], whole.fits[TEST], 1e-4)
    assert found.fits["p_value"].item() > 0.01
    heights, edges, _ = found.plot_fit(ax=ax).patches[0].get_data()
    stored = values.cast(pa.float64())
    np.testing.assert_allclose(heights, np.histogram(stored, edges, density=True)[0])


@pytest.mark.parametrize("name", [0, 1, 2, "family", "column"])
def test_any_name_for_the_groups(name, ax):
    x = np.random.default_rng(0).normal(size=200)
    found = fitted(pd.DataFrame({name: [5, 7] * 100, "x": x}), by=name)
    assert found.fits.index.names == [name, "column", "family"]
    assert found.fits.index[0] == (5, "x", "normal")
    assert found.best.index.names == [name, "column"]
    assert found.best.index.tolist() == [(5, "x"), (7, "x")]
    np.testing.assert_allclose(found.best["loc"], [x[::2].mean(), x[1::2].mean()])
    assert found.plot_fit("x", 7, ax).get_title() == f"{name} = 7"


def test_what_cannot_be_fitted_says_why():
    x = np.random.default_rng(0).normal(size=100)
    frame = pd.DataFrame({"x": x, "zero": x.clip(0), "same": 0.1, "big": 2**62 + np.arange(100)})
    frame["twice"], frame.loc[0, "x"], frame["huge"] = 2 * x, np.inf, x * 1e200
    found = fitted(frame, frame.columns[:5])
    notes = found.fits["note"]
    assert notes["x"].tolist()[:3] == ["", "has values of 0 or less", "has negative values"]
    assert (notes["zero", "exponential"], found.fits.loc["x", "count"].max()) == ("", 99)
    assert "distinct" in notes["same", "normal"]
    assert "far from zero" in notes["big", "normal"]
    assert found.fits.loc[("big", "normal"), "scale"] == pytest.approx(np.arange(100).std())
    assert list(found.best.index) == ["x", "zero", "big", "twice"]
    joint = found.multivariate.iloc[0]
    assert (joint["count"], joint["rank"], joint["note"][:8]) == (99, 3, "singular")
    found = fitted(frame, ["x", "huge"])
    assert found.fits.loc[("huge", "normal"), "scale"] == pytest.approx(x.std() * 1e200)
    assert found.multivariate["rank"].item() == 1


def test_groups_that_are_null_tiny_or_empty():
    frame = mixed_frame()
    frame.loc[:2, "city"], frame.loc[frame["city"] == "Rome", "y"] = ["A", "B", "B"], np.nan
    frame = frame.sort_values("city", ascending=False)
    found = fitted(partitioned(frame, 5), ["x", "y"], ["city", "label"])
    groups = frame.groupby(["city", "label"], dropna=False)
    assert found.multivariate["count"].tolist() == groups["y"].count().tolist()
    normal = found.fits.xs(("x", "normal"), level=["column", "family"])
    np.testing.assert_allclose(normal["loc"], groups["x"].mean().where(groups.size() > 1))
    assert normal["p_value"].notna().tolist() == (groups.size() >= 20).tolist()


def test_the_plot_shows_the_data(ax):
    frame = mixed_frame().rename(columns={"x": "$\\bad$"})
    found = pickle.loads(pickle.dumps(fitted(frame, ["$\\bad$", "n"], "city")))
    for column, group in (("n", "Oslo"), ("$\\bad$", None)):
        ax.clear()
        assert found.plot_fit(column, group, ax) is ax
        heights, edges, _ = ax.patches[0].get_data()
        values = frame.loc[frame["city"].fillna("") == (group or ""), column]
        np.testing.assert_allclose(heights, np.histogram(values, edges, density=True)[0])
    np.testing.assert_allclose(
        ax.lines[0].get_ydata(),
        stats.norm(*stats.norm.fit(values)).pdf(ax.lines[0].get_xdata()),
        1e-3,
    )
    for given_, message in ((("n", "Bern"), "no group"), (("m",), "no column"), ((), "Name the")):
        with pytest.raises(dr.ReduceError, match=message):
            found.plot_fit(*given_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": "weibull"}, "'gamma'"),
        ({"families": []}, "empty"),
        ({"confidence": 95}, "confidence"),
        ({"n_bins": 3}, "n_bins"),
        ({"columns": "city"}, "'city'"),
        ({"by": "row"}, "more than 1,000"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(dr.ReduceError, match=message):
        fitted(mixed_frame(1100), **options)


def test_no_rows_and_rows_that_change():
    for empty in (mixed_frame(0), partitioned(mixed_frame(0), 2)):
        with pytest.raises(dr.DataError, match="no rows"):
            fitted(empty)
    sizes = iter([100, 90])
    changing = dd.from_map(lambda i: mixed_frame(next(sizes)), [0], meta=mixed_frame(0))
    with pytest.raises(dr.SourceChangedError):
        fitted(changing, "x")


def test_a_cluster_gives_what_threads_give():
    data = dd.from_pandas(mixed_frame(), 3)
    expected = fitted(data, by="label")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster):
        found = fitted(data, by="label")
    pd.testing.assert_frame_equal(found.fits, expected.fits)
    pd.testing.assert_frame_equal(found.multivariate, expected.multivariate)
