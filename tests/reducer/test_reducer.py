"""The main job without a search."""

import collections
import functools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone
from support import (
    BINNERS,
    arrow,
    computed,
    mixed_frame,
    no_compute,
    partitioned,
    write_files,
    write_lake,
)

import dask_reduce as dr
from dask_reduce.io.parquet import ParquetPart
from dask_reduce.reducer import profiling

as_given = functools.partial(dr.Reducer, max_loss=None)


def planted(rows=2000):
    frame = mixed_frame(rows)
    rng = np.random.default_rng(5)
    return frame.assign(
        leak=frame["label"],
        constant=7.5,
        empty=np.nan,
        flag=np.where(rng.random(rows) < 0.5, 1.0, np.nan),
        uuid=[f"{i:08x}" for i in rng.permutation(rows)],
        when=pd.date_range("2024", periods=rows, freq="s"),
        celsius=(frame["x"] - 32) / 1.8,
        single=rng.normal(size=rows).astype("float32"),
    )


def reasons(reducer):
    return reducer.fates_["reason"].to_dict()


@pytest.mark.usefixtures("small_tasks")
def test_the_main_job(as_input):
    frame = planted()
    data = as_input(frame)
    reducer = as_given(exclude=["le*"], keep=["row"], n_rows=200).fit(data, "label")
    dropped = reducer.fates_.query("action == 'dropped'")
    assert dropped["reason"].to_dict() == {
        "leak": "excluded",
        "constant": "constant",
        "empty": "constant",
        "uuid": "identifier",
        "celsius": "redundant",
    }
    assert dropped.loc["celsius", "substitute"] == "x"
    assert reducer.fates_["score"].idxmax() == "x"

    small = computed(reducer.reduce(data))
    assert list(small) == [*frame.columns.drop(dropped.index), "sample_weight"]
    assert len(small) == 200
    np.testing.assert_allclose(
        small.groupby("label")["sample_weight"].sum(), frame.groupby("label").size()
    )
    same = ["row", "n", "city", "label", "flag", "when"]
    expected = frame.loc[small["row"], same].reset_index(drop=True)
    pd.testing.assert_frame_equal(small[same].reset_index(drop=True), expected, check_dtype=False)
    means = frame["x"].groupby(pd.qcut(frame["x"], 32), observed=True).transform("mean")
    np.testing.assert_allclose(small["x"], means[small["row"]])
    assert small["single"].dtype == np.float32
    in_memory = as_given(keep=["row"], n_rows=200).fit(frame, "label").reduce(frame)
    assert small["row"].tolist() == in_memory["row"].tolist()


def test_transform_keeps_every_row_and_needs_no_target():
    frame = planted()
    reducer = as_given(n_rows=10).fit(frame, "label")
    other = frame.drop(columns=["label", "uuid"]).assign(city="Lima", new=1)
    with no_compute():
        lazy = reducer.transform(partitioned(other, 3))
    result = lazy.compute()
    assert list(result) == [
        name for name in reducer.reduce(frame) if name not in ("label", "sample_weight")
    ]
    assert result["city"].tolist() == ["Lima"] * len(frame)
    with pytest.raises(dr.ColumnError, match="no column 'n'"):
        reducer.transform(other.drop(columns="n"))


def test_an_excluded_column_is_no_substitute():
    assert reasons(as_given(exclude="x").fit(planted(), "label"))["celsius"] == "feature"


def test_columns_that_matter_only_together_stay_unless_asked():
    rng = np.random.default_rng(0)
    a, b, weak = rng.integers(0, 2, (3, 4000))
    frame = pd.DataFrame({"a": a, "b": b, "hint": np.where(weak, a ^ b, 2), "label": a ^ b})
    assert list(as_given().fit(frame, "label").reduce(frame)) == list(frame)
    best = as_given(n_features=1).fit(frame, "label")
    assert list(best.reduce(frame)) == ["hint", "label"]
    assert reasons(best)["a"] == "low rank"


def test_scores_are_those_of_rank_features():
    frame = mixed_frame()
    scores = as_given(n_bins=5).fit(frame, "label").fates_["score"].dropna()
    np.testing.assert_allclose(
        scores, dr.rank_features(frame, "label").compute()["score"][scores.index]
    )


@pytest.mark.parametrize("share", [0.001, 0.03, 0.4, 0.9])
@pytest.mark.parametrize("make", [np.asarray, np.sign])
def test_a_shared_code_is_no_redundancy(share, make):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((3000, 1)) < share, -99999, make(rng.normal(size=(3000, 2))))
    assert set(reasons(as_given().fit(values, np.arange(3000) % 2)).values()) == {"feature"}


def test_a_copy_with_its_own_gaps_stays():
    frame = mixed_frame()[["x", "label"]]
    frame["gaps"] = frame["x"].where(frame["label"] == "late")
    assert reasons(as_given().fit(frame, "label"))["gaps"] == "feature"


def test_a_time_as_the_target_may_change_its_unit():
    frame = planted()[["x", "when"]]
    reducer = as_given(n_rows=50).fit(frame, "when")
    finer = frame.astype({"when": "M8[ns]"})
    assert reducer.reduce(finer).index.equals(reducer.reduce(frame).index)


def test_hive_keys_and_nested_columns_pass_through(tmp_path):
    table = arrow(mixed_frame(100)).append_column("tags", pa.array([[1.5, None]] * 100))
    write_files(tmp_path / "year=2024/k=007", table)
    reducer = as_given().fit(tmp_path, "label")
    assert [reasons(reducer)[name] for name in ("year", "k", "tags")] == [
        "hive key",
        "hive key",
        "not analysed",
    ]
    row = reducer.reduce(tmp_path).to_arrow().select(["year", "k", "tags"]).to_pylist()[0]
    assert row == {"year": 2024, "k": "007", "tags": [1.5, None]}


@pytest.mark.parametrize("n_rows", [None, 100, 10**6])
def test_rows_without_a_target_are_counted_and_left_out(n_rows, as_input):
    frame = mixed_frame().assign(late=lambda f: (f["y"] > 1).where(f["y"].notna()).astype(float))
    frame["cancelled"] = frame["late"].isna()
    data = as_input(frame)
    reducer = as_given(n_rows=n_rows).fit(data, "late")
    small = computed(reducer.reduce(data))
    assert reducer.n_rows_without_target_ == frame["cancelled"].sum() > 0
    assert reasons(reducer)["cancelled"] == "constant"
    assert len(small) == min(n_rows or 600, frame["late"].count())
    assert small["late"].notna().all()


def test_a_rare_class_survives():
    frame = mixed_frame().assign(label=["rare"] + ["common"] * 599)
    small = as_given(n_rows=10).fit(frame, "label").reduce(frame)
    assert small.groupby("label")["sample_weight"].sum().tolist() == pytest.approx([599, 1])


def test_a_number_as_the_target(tmp_path):
    frame = mixed_frame(2000)
    as_given(keep="row", n_rows=100).fit(frame, "y").save(tmp_path / "plan.json")
    small = dr.load(tmp_path / "plan.json").reduce(frame)
    assert small["y"].tolist() == frame.loc[small["row"], "y"].tolist()
    assert set(pd.qcut(frame["y"], 10)[small["row"]].value_counts()) == {10}


def test_existing_weights_must_be_declared():
    frame = mixed_frame().assign(sample_weight=lambda f: 1 + f["row"] / 7)
    with pytest.raises(dr.ParameterError, match="Declare it"):
        as_given(n_rows=60).fit(frame, "label")
    small = as_given(n_rows=60, weights="sample_weight").fit(frame, "label").reduce(frame)
    ours = as_given(n_rows=60).fit(mixed_frame(), "label").reduce(mixed_frame())["sample_weight"]
    np.testing.assert_allclose(
        small["sample_weight"], ours * frame.loc[ours.index, "sample_weight"]
    )


def test_the_whole_job_takes_four_passes(tmp_path, monkeypatch):
    frame, passes = planted(), collections.Counter()
    read = ParquetPart.read
    monkeypatch.setattr(ParquetPart, "read", lambda *args: passes.update(["files"]) or read(*args))
    lazy = dd.from_map(lambda i: passes.update(["frame"]) or frame, [0], meta=frame.iloc[:0])
    for i, data in enumerate((write_lake(tmp_path / "lake", frame, 1), lazy)):
        small = as_given(n_rows=100).fit(data, "label").reduce(data)
        dr.write_parquet(small, tmp_path / str(i))
    assert passes == {"files": 4, "frame": 4}


def test_other_data_is_counted_afresh(tmp_path):
    reducer = as_given(n_rows=50).fit(write_lake(tmp_path, mixed_frame(), 2), "label")
    small = reducer.reduce(write_lake(tmp_path, mixed_frame(900), 3)).compute()
    assert small["sample_weight"].sum() == pytest.approx(900)


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({"exclude": ["laek"]}, "label", "Did you mean 'leak'"),
        ({"keep": ["arr_*"]}, "label", "no column 'arr_"),
        ({"max_loss": 1}, "label", "max_loss .* at least 0 and below 1, not 1"),
        ({"group": "n"}, "label", "max_loss must be set"),
        ({"n_features": 2}, None, "needs a target"),
        ({"n_bins": 4, "binner": dr.KMeansBinner()}, "label", "either n_bins or binner"),
        ({}, "constant", "only one class"),
        ({}, "empty", "No row has"),
        ({}, "uuid", "too many"),
    ],
)
def test_refusals(options, target, message):
    with pytest.raises(dr.ReduceError, match=message):
        as_given(**options).fit(planted(), target)


@pytest.mark.parametrize(("rows", "values"), [(600, 20), (120_000, 10_000)])
def test_a_code_and_its_name(rows, values):
    rng = np.random.default_rng(0)
    code = rng.permutation(rows) % values
    names = pd.Series([None, *(f"name {i}" for i in rng.permutation(values - 1))], dtype="str")
    frame = pd.DataFrame({"code": code, "name": names[code].array, "other": rng.permutation(code)})
    frame["nearly"] = frame["name"]
    swapped = np.array([np.flatnonzero(code == value)[-1] for value in (1, 2)])
    frame.loc[swapped, "nearly"] = frame["name"][swapped[::-1]].array
    frame["float"] = rng.permutation(values)[code] / 2
    reducer = as_given().fit(partitioned(frame.assign(y=np.arange(rows) % 2), 4), "y")
    dropped = reducer.fates_.query("action == 'dropped'")
    assert dropped[["reason", "substitute"]].to_dict("index") == {
        "name": {"reason": "equivalent", "substitute": "code"}
    }


def test_values_that_hardly_repeat_are_no_twins():
    frame = pd.DataFrame({"a": np.arange(600) // 3, "b": [f"b{i // 3}" for i in range(600)]})
    assert set(reasons(as_given().fit(frame, np.arange(600) % 2)).values()) == {"feature"}


def test_twins_are_checked_on_rows_without_a_target_too():
    frame = mixed_frame()[["n", "label"]].assign(name=lambda f: f["n"].astype(str))
    assert reasons(as_given().fit(frame, "label"))["name"] == "equivalent"
    frame.loc[:9, ["label", "name"]] = None, "3"
    assert reasons(as_given().fit(frame, "label"))["name"] == "feature"


@pytest.mark.parametrize("binner", [*BINNERS, dr.Rounder(-1)], ids=repr)
def test_any_binner(binner, tmp_path):
    frame = mixed_frame()
    frame.loc[::10, "label"] = None
    as_given(binner=binner).fit(frame, "label").save(tmp_path / "plan.json")
    reducer = dr.load(tmp_path / "plan.json")
    assert repr(reducer.binner) == repr(binner)
    alone = clone(binner).set_params(columns=["x", "y"]).fit(frame.dropna(subset="label"), "label")
    expected = alone.transform(frame).drop(columns="row")
    pd.testing.assert_frame_equal(reducer.transform(frame), expected)
    assert reducer.fates_.query("action == 'binned'").index.tolist() == ["x", "y"]


def test_a_binner_with_columns_of_its_own():
    frame, binner = mixed_frame(), dr.FixedBinner({"row": [9], "n": [3], "x": [0]})
    reducer = as_given(keep="x", binner=binner).fit(frame, "label")
    assert list(reducer.binner_.cuts_) == ["n"]
    with pytest.raises(dr.ParameterError, match="Give the class column"):
        as_given(binner=dr.MDLPBinner()).fit(frame)
    with pytest.raises(dr.InputTypeError, match="must be a binner"):
        as_given(binner="mdlp").fit(frame)


def test_a_column_of_another_sort_is_refused(as_input):
    frame = mixed_frame()
    reducer, other = as_given().fit(frame, "label"), as_input(frame.assign(city=1.5))
    for method in (reducer.transform, reducer.reduce):
        with no_compute(), pytest.raises(dr.InputTypeError, match=r"'city' holds double"):
            method(other)


@pytest.mark.parametrize("rows", [1, 50])
def test_a_text_column_that_pandas_holds_as_nan_passes(rows):
    frame = mixed_frame()
    reducer, blank = as_given(n_rows=20).fit(frame, "label"), frame[:rows].assign(city=np.nan)
    expected = reducer.transform(frame[:rows]).assign(city=np.nan)
    pd.testing.assert_frame_equal(reducer.transform(blank), expected)
    assert reducer.reduce(blank)["city"].isna().tolist() == [True] * min(rows, 20)
    with pytest.raises(dr.InputTypeError, match="'city' holds double"):
        reducer.transform(frame[:2].assign(city=[np.nan, 1.5]))


def test_codes_in_a_csv_or_a_folder_name_keep_the_fitted_type(cli, tmp_path):
    for month, codes in (("09", ["1", "1.50", "A"]), ("10", ["1", "1.50", "2"])):
        (folder := tmp_path / f"lake{month}/month={month}").mkdir(parents=True)
        (folder / "a.csv").write_text("\n".join(["code", *codes * 10]))
    reducer, later = as_given().fit(tmp_path / "lake09"), tmp_path / "lake10"
    reducer.save(tmp_path / "plan.json")
    cli("apply plan.json lake10 --output out")
    expected = {"code": ["1", "1.50", "2"] * 10, "month": ["10"] * 30}
    for result in (reducer.transform(later), reducer.reduce(later), dr.read(tmp_path / "out")):
        assert result.to_arrow().to_pydict() == expected
    assert dr.drift(later, reducer).loc["code", "unseen_examples"] == ("2",)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("files", [1, 3])
def test_a_wide_table_has_the_fates_that_all_pairs_would_give(files, tmp_path, monkeypatch):
    frame, rng = planted(6000), np.random.default_rng(1)
    normal, rare, noise = rng.normal(size=6000), rng.random(6000) < 0.002, rng.normal(size=6000)
    coded = np.where(rng.random(6000) < 0.005, -1e6, normal)
    copies = {
        "coded": np.where(coded < -99, np.nan, coded),
        "rare": rare * 2.0,
        "mostly zero": np.maximum(noise - 1.5, 0),
    }
    frame = frame.assign(a=coded, b=rare * 1.0, c=copies["mostly zero"] + normal / 1e6, **copies)
    frame["close"] = frame["single"] + noise / 5
    frame.loc[::7, "label"] = None
    lake = write_lake(tmp_path, frame, files)
    expected = as_given().fit(lake, "label").fates_
    assert set(expected.query("reason == 'redundant'").index) == {"celsius", *copies}
    monkeypatch.setattr(profiling, "_WIDE", 4)
    monkeypatch.setattr(profiling, "_STRIP", 4)
    assert len(as_given().passes(lake, "label")) == 4
    pd.testing.assert_frame_equal(as_given().fit(lake, "label").fates_, expected, atol=0.002)
