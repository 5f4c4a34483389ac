"""What every binner can do, whatever its rule for choosing cuts."""

import datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.preprocessing import KBinsDiscretizer
from support import BINNERS, arrow, computed, mixed_frame, no_compute, partitioned, rank_error

import dask_reduce as dr

OUTPUTS = ("code", "interval", "mean", "median", "mode", "boundary")
each_binner = pytest.mark.parametrize("binner", BINNERS, ids=lambda b: type(b).__name__)
each_output = pytest.mark.parametrize("output", OUTPUTS)


def like(binner, **parameters):
    return clone(binner).set_params(**parameters)


def frame_of(rows=600):
    return mixed_frame(rows)[["x", "y", "n", "label"]]


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("mode", [1, 1, 1, 3, 3, 3, 5, 5, 5, 5]),
        ("median", [1, 1, 1, 3, 3, 3, 5, 5, 5, 5]),
        ("mean", [4 / 3] * 3 + [3] * 3 + [5.25] * 4),
        ("boundary", [1, 1, 2, 3, 3, 3, 4, 4, 4, 7]),
    ],
)
def test_the_smoothing_example(output, expected, parts):
    data = partitioned({"x": [1, 1, 2, 3, 3, 3, 4, 5, 5, 7]}, parts)
    np.testing.assert_allclose(
        dr.QuantileBinner(3, output).fit_transform(data).compute()["x"], expected
    )


def smoothed(values, codes, output):
    groups = values.groupby(codes)
    if output in ("mean", "median"):
        return groups.transform(output)
    low, high = groups.transform("min"), groups.transform("max")
    return high.where(values - low > high - values, low)


@each_binner
@pytest.mark.parametrize("output", ["mean", "median", "boundary"])
def test_smoothing_equals_pandas(binner, output):
    frame = frame_of()
    fitted = like(binner, output=output).fit(partitioned(frame, 3), "label")
    result = fitted.transform(frame)
    for name, cuts in fitted.cuts_.items():
        codes = pd.cut(frame[name], [-np.inf, *cuts, np.inf], right=False, labels=False)
        np.testing.assert_allclose(result[name], smoothed(frame[name], codes, output), atol=1e-12)


@pytest.mark.parametrize("binner", [dr.EqualWidthBinner(5), dr.QuantileBinner(5)])
def test_smoothing_many_values(binner):
    x = pd.Series(np.random.default_rng(0).normal(size=60_000), name="x")
    x[::50] = 0.125
    data = partitioned({"x": x}, 3)
    fitted = {o: like(binner, output=o).fit(data) for o in ("boundary", "median", "mode")}
    codes = fitted["boundary"].cuts_["x"].searchsorted(x, "right")
    result = fitted["boundary"].transform(x)
    np.testing.assert_array_equal(result, smoothed(x, codes, "boundary"))
    medians = x.groupby(fitted["median"].cuts_["x"].searchsorted(x, "right")).median()
    ranks = np.sort(x).searchsorted(medians) / len(x)
    assert rank_error(x, fitted["median"].representatives_["x"], ranks).max() <= 0.002
    assert 0.125 in fitted["mode"].representatives_["x"]


@each_binner
def test_every_kind_of_input_gives_intervals_that_invert(binner, as_input):
    frame = frame_of()
    data = as_input(frame)
    fitted = like(binner, output="interval").fit(data, "label")
    result = computed(binned := fitted.transform(data))
    restored = computed(fitted.inverse_transform(binned))
    for name, cuts in like(binner, output="code").fit(frame, "label").cuts_.items():
        np.testing.assert_allclose(fitted.cuts_[name], cuts)
        known, codes = frame[name].notna(), cuts.searchsorted(frame[name], "right")
        assert result[name].cat.ordered
        np.testing.assert_array_equal(result[name].cat.codes, np.where(known, codes, -1))
        expected = np.where(known, fitted.representatives_[name][codes], np.nan)
        np.testing.assert_array_equal(restored[name], expected)


def test_inverse_transform():
    array = mixed_frame()[["x", "n"]].to_numpy()
    peer = KBinsDiscretizer(5, strategy="uniform", encode="ordinal").fit(array)
    binner = dr.EqualWidthBinner(5).fit(array)
    codes = binner.transform(array)
    np.testing.assert_allclose(binner.inverse_transform(codes), peer.inverse_transform(codes))
    by_count = dr.QuantileBinner(5).fit(array)
    np.testing.assert_allclose(
        by_count.inverse_transform(by_count.transform(array)),
        dr.QuantileBinner(5, "mean").fit_transform(array),
    )
    for stray in (5, -1, 0.5):
        with pytest.raises(dr.DataError, match="none of its bins"):
            binner.inverse_transform(np.array([[stray, 0]]))


def test_labels_tell_close_cuts_apart():
    frame = pd.DataFrame({"x": [1e9 + 0.001, 1e9 + 0.002, 1e9 + 0.003], "n": [1234567, 1234568, 0]})
    result = dr.QuantileBinner(3, "interval").fit_transform(frame)
    assert result["x"][1] == "[1000000000.0015, 1000000000.0025)"
    assert result["n"][1] == "[1234567.5, inf)"


def test_bins_for_each_column_and_the_smallest_codes():
    frame = mixed_frame()[["row", "x", "y"]]
    result = dr.QuantileBinner({"row": 129, "x": 128}).fit_transform(frame)
    assert result.nunique().tolist() == [129, 128, 16]
    assert result.dtypes.tolist() == [np.int16, np.int8, pd.Int8Dtype()]
    with pytest.raises(dr.ColumnError, match="Did you mean 'row'"):
        dr.QuantileBinner({"rows": 3}).fit(frame)


@each_binner
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_special_values_stay_apart(binner, dtype):
    frame = frame_of().astype({"x": dtype})
    marked = frame.copy()
    marked.loc[::7, "x"], marked.loc[1::7, "x"], marked.loc[::5, "n"] = -999, 99.9, -999
    gaps = marked.mask(marked.isin([-999, np.array(99.9, dtype).item()]))
    fitted = like(binner, special=[-999, 99.9], output="mean").fit(partitioned(marked, 2), "label")
    if not hasattr(fitted, "consistency_"):  # for these, a special value differs from a null
        np.testing.assert_equal(fitted.cuts_["x"], clone(binner).fit(gaps, "label").cuts_["x"])
    assert abs(fitted.means_["x"]).max() < 5
    special = gaps["x"].isna()
    assert fitted.transform(marked)["x"][special].equals(marked["x"][special])
    codes = fitted.set_params(output="code").transform(marked)
    assert (codes["x"][:2].tolist(), codes["n"][0]) == ([-1, -2], -1)
    assert fitted.inverse_transform(codes)["x"][:2].tolist() == [-999, 99.9]
    assert fitted.set_params(output="interval").transform(marked)["x"][:2].tolist() == [
        "-999",
        "99.9",
    ]


TIMES = [
    pa.timestamp("ns"),
    pa.timestamp("us", "Asia/Kolkata"),
    pa.date32(),
    pa.duration("ms"),
    pa.time32("s"),
]


def time_table(type_):
    ticks = np.random.default_rng(0).integers(0, 20_000, 400)
    label = np.where(ticks < 7000, "early", "late")
    ticks = ticks + 1_700_000_000_000_000_000 * (type_ == pa.timestamp("ns"))
    stored = pa.array(ticks, pa.type_for_alias(f"int{type_.bit_width}"), mask=ticks % 17 == 0)
    return pa.table({"t": stored.view(type_), "ticks": stored, "label": label})


@pytest.mark.parametrize("type_", TIMES, ids=str)
@pytest.mark.parametrize(
    "binner", [b for b in BINNERS if not isinstance(b, (dr.FixedBinner, dr.Rounder))], ids=repr
)
def test_times_are_binned_as_their_ticks(binner, type_):
    table = time_table(type_)
    times, ticks = (like(binner, columns=[n]).fit(table, "label") for n in ("t", "ticks"))
    assert times.cuts_["t"].dtype.kind in "mM"
    assert len(times.cuts_["t"]) > 0
    assert times.transform(table)["t"].equals(ticks.transform(table)["ticks"])


@pytest.mark.parametrize("type_", TIMES, ids=str)
@each_output
def test_times_keep_their_type_and_save(type_, output, tmp_path):
    table = time_table(type_)
    sentinel = table["t"].drop_null()[0].as_py()
    binner = dr.QuantileBinner(4, output, columns=["t"], special=[sentinel]).fit(table)
    binner.save(tmp_path / "plan.json")
    loaded = dr.load(tmp_path / "plan.json")
    result = loaded.inverse_transform(loaded.transform(table))["t"]
    assert result.equals(binner.inverse_transform(binner.transform(table))["t"])
    assert (result.type, result.null_count) == (type_, table["t"].null_count)
    assert result.drop_null()[0].as_py() == sentinel
    assert len(result.drop_null().unique()) == (9 if output == "boundary" else 5)
    assert clone(loaded).fit(table).transform(table).equals(binner.transform(table))
    assert binner.table(table)["count"].sum() == 400


def test_times_may_change_unit_but_not_meaning():
    days = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=4, unit="s")})
    binner = dr.FixedBinner({"t": ["2024-01-03"]}, "mean").fit(days)
    assert binner.cuts_["t"].tolist() == [datetime.datetime(2024, 1, 3)]
    assert binner.transform(days.astype("M8[ns]")).equals(binner.transform(days).astype("M8[ns]"))
    for other in (days["t"].dt.tz_localize("UTC"), days["t"].astype("int64")):
        with pytest.raises(dr.InputTypeError, match="held times without a zone"):
            binner.transform(other.to_frame())
    assert dr.QuantileBinner().fit(days.assign(x=1.0)).cuts_.keys() == {"x"}


@each_binner
@each_output
def test_degenerate_columns(binner, output, tmp_path):
    frame = pd.DataFrame(
        {"same": 3.0, "none": np.nan, "two": [0, 10] * 10, "i": [-np.inf, 1, 2, np.inf] * 5}
    ).assign(label=[0, 1] * 10)
    fitted = like(binner, output=output).fit(partitioned(frame, 2), "label")
    fitted.save(tmp_path / "plan.json")
    result = dr.load(tmp_path / "plan.json").transform(frame)
    pd.testing.assert_frame_equal(result, fitted.transform(frame))
    assert result[["same", "none", "two"]].nunique().tolist() == [1, 0, 2]
    assert result["i"].notna().all()
    if output not in ("code", "interval"):
        assert result[["same", "two"]].eq(frame[["same", "two"]]).all(axis=None)
    assert fitted.table(frame, "label").groupby("column")["count"].sum().eq(20).all()


def test_mode_and_boundary_keep_integers_exact():
    table = pa.table({"x": [2**62 + 1] * 2 + [2**62 + 2, 2**62 + 9, None], "s": np.int8([1] * 5)})
    for output, expected in (("mode", [1, 1, 1, 1]), ("boundary", [1, 1, 1, 9])):
        result = dr.QuantileBinner(1, output).fit_transform(table)
        assert result["x"].to_pylist() == [*(2**62 + i for i in expected), None]
        assert result.schema == table.schema


@each_binner
def test_the_table(binner):
    frame = frame_of()
    frame.loc[::9, "y"], frame.loc[::11, "label"] = -999, None
    fitted = like(binner, special={"y": -999}, output="interval").fit(frame, "label")
    table = fitted.table(partitioned(frame, 4), "label").loc["y"]
    intervals = fitted.transform(frame)["y"].astype(object).fillna("null")
    used = table[table["count"] > 0]
    assert used["count"].to_dict() == intervals.value_counts().to_dict()
    shares = pd.crosstab(intervals, frame["label"], normalize="index")
    np.testing.assert_allclose(used.loc[shares.index, ["label=fine", "label=late"]], shares)
    assert table["low"][:-1].tolist() == [-999, -np.inf, *fitted.cuts_["y"]]
    assert table["high"][:-1].tolist() == [-999, *fitted.cuts_["y"], np.inf]
    assert table["representative"][1:-1].tolist() == [*fitted.representatives_["y"]]


@pytest.mark.parametrize("target", [None, "$la_bel^{$"])
def test_the_plot(ax, target):
    frame = frame_of().rename(columns={"x": "$x_^$", "label": "$la_bel^{$"})
    binner = dr.KMeansBinner(5).fit(frame)
    assert binner.plot(frame, "$x_^$", target, ax) is ax
    assert [line.get_xdata()[0] for line in ax.lines] == [*binner.cuts_["$x_^$"]]
    assert 595 <= ax.patches[-1].get_data().values.sum() <= 600
    assert len(ax.patches) == (2 if target else 1)


def test_a_plot_of_times(ax):
    table = time_table(pa.date32())
    dr.MDLPBinner(columns="t").fit(table, "label").plot(table, "t", "label", ax)
    assert len(ax.lines) == 1


def in_duckdb(binner, table):
    with duckdb.connect() as database:
        database.register("source", table)
        return pa.table(database.sql(f"SELECT {binner.to_sql()} FROM source"))


@each_binner
@each_output
def test_sql_gives_what_transform_gives(binner, output):
    hostile = 'x"; DROP TABLE source; --'
    frame = frame_of().rename(columns={"x": hostile}).astype({"y": "float32"})
    frame.loc[::9, "y"] = np.float32(99.9)
    fitted = like(binner, output=output, special=[99.9, 3]).fit(frame, "label")
    on_cuts = np.r_[fitted.cuts_[hostile], np.inf, -np.inf, np.nan]
    frame.loc[: len(on_cuts) - 1, hostile] = on_cuts
    table = arrow(frame).set_column(0, hostile, pa.array(frame[hostile].to_numpy()))  # keeps NaN
    found, expected = in_duckdb(fitted, table), fitted.transform(table)
    for name in fitted.cuts_:
        assert found[name].cast(expected[name].type).to_pylist() == expected[name].to_pylist()


@pytest.mark.parametrize("type_", TIMES, ids=str)
@pytest.mark.parametrize("output", ["code", "interval"])
def test_sql_for_times(type_, output):
    table = time_table(type_)
    binner = dr.EqualWidthBinner(7, output, columns="t").fit(table)
    assert in_duckdb(binner, table)["t"].to_pylist() == binner.transform(table)["t"].to_pylist()


def test_sql_for_dates_in_milliseconds():
    table = pa.table({"t": pa.array(np.arange(4) * 86_400_000, pa.date64())})
    binner = dr.QuantileBinner(4, columns="t").fit(table)
    assert in_duckdb(binner, table)["t"].to_pylist() == [0, 1, 2, 3]


@pytest.mark.parametrize("output", ["mode", "boundary"])
def test_sql_smooths_nanoseconds_to_times(output):
    table = pa.table({"t": pa.array(17 * 10**17 + np.arange(9) * 250, pa.timestamp("ns"))})
    binner = dr.QuantileBinner(3, output, columns="t").fit(table)
    assert in_duckdb(binner, table)["t"].equals(binner.transform(table)["t"])


def test_sql_for_large_integers_and_decimals():
    table = pa.table(
        {"big": [2**62 + i for i in range(4)], "d": [*map(Decimal, ["0.35", "0.7"] * 2)]}
    )
    binner = dr.QuantileBinner(4).fit(table)
    assert in_duckdb(binner, table).to_pydict() == {"big": [0, 1, 2, 3], "d": [0, 1, 0, 1]}
    assert binner.to_sql("d").startswith('CASE WHEN "d" <')


@each_output
def test_lazy_input_stays_lazy_and_typed(output):
    data = partitioned(frame_of(), 3)
    binner = dr.QuantileBinner(4, output).fit(data)
    with no_compute():
        lazy = binner.transform(data)
        binner.inverse_transform(lazy)
    assert lazy.dtypes.astype(str).equals(lazy.compute().dtypes.astype(str))
    assert len(lazy.groupby("x").size().compute()) == lazy["x"].compute().nunique()


@pytest.mark.parametrize(
    ("binner", "message"),
    [
        (dr.QuantileBinner(special="none"), "must be finite numbers"),
        (dr.QuantileBinner(special=[np.nan]), "must be finite numbers"),
        (dr.QuantileBinner("auto"), "n_bins must be"),
        (dr.QuantileBinner({"x": 0}), "n_bins must be"),
        (dr.FixedBinner([2, 1]), "must ascend"),
        (dr.FixedBinner(iter([1, 2])), "must be finite numbers"),
        (dr.FixedBinner({"x": [0]}, columns=["x", "y"]), "none for column 'y'"),
        (dr.OptimalBinner(centre="mean"), "centre must be"),
        (dr.Rounder(0.5), "places for column"),
        (dr.ChiMergeBinner(alpha=1), "alpha"),
        (dr.BMICBinner(minority=1.5), "minority"),
        (dr.FishSwarmBinner(sight=0), "sight"),
    ],
)
def test_bad_arguments(binner, message):
    with pytest.raises(dr.ParameterError, match=message):
        binner.fit(frame_of(), "label")
