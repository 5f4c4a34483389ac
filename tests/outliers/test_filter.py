import decimal
import json
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.base import clone
from sklearn.neighbors import NearestNeighbors
from support import ROOT, computed, mixed_frame, no_compute, partitioned, write_lake

import dask_reduce as dr

NUMERIC = ["regression", "pca_regression", "knn_target"]
METHODS = [*NUMERIC, "knn_class"]


def planted(method, rows=1500, share=0.02, seed=0):
    """A frame whose target `y` is wrong in some rows, and which those are."""
    rng = np.random.default_rng(seed)
    x, wrong = rng.normal(size=(rows, 3)), rng.random(rows) < share
    if method == "knn_class":
        classes = rng.integers(0, 3, rows)
        x += 6 * np.eye(3)[classes]
        y = np.array(["a", "b", "c"])[(classes + wrong) % 3]
    else:
        y = x @ [1, -2, 0.5] + 0.3 * rng.normal(size=rows) + wrong * rng.choice([-15, 15], rows)
    return pd.DataFrame(x * [1, 1e3, 1e-3], columns=["u", "v", "w"]).assign(y=y), wrong


def flags(frame, method="auto", **options):
    flagged = dr.OutlierFilter(method, flag=True, **options).fit_transform(frame, "y")
    return computed(flagged)["outlier"].to_numpy(bool)


@pytest.mark.parametrize("size", [None, 400])
@pytest.mark.parametrize("method", METHODS)
def test_planted_outliers_are_found_in_and_beyond_the_reference(method, size):
    frame, wrong = planted(method, 4000)
    found = flags(frame, method, sample_rows=size)
    assert found[wrong].mean() > 0.97
    assert found[~wrong].mean() < 0.005


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("method", ["regression", "knn_class"])
def test_every_kind_of_input_gives_the_same_rows(as_input, method):
    frame, _ = planted(method, 600)
    frame["note"] = "kept"
    expected = frame[~flags(frame, method, sample_rows=200)].reset_index(drop=True)
    data = as_input(frame)
    fitted = dr.OutlierFilter(method, sample_rows=200).fit(data, "y")
    result = computed(fitted.transform(data)).reset_index(drop=True)
    assert len(result) < len(frame)
    pd.testing.assert_frame_equal(result, expected, check_dtype=False)


def test_lazy_input_stays_lazy(tmp_path):
    frame, _ = planted("knn_target")
    fitted = dr.OutlierFilter("knn_target").fit(frame, "y")
    with no_compute():
        assert isinstance(fitted.transform(write_lake(tmp_path, frame, 3)), dr.Dataset)
        assert isinstance(fitted.transform(partitioned(frame, 3)), dd.DataFrame)


@pytest.mark.parametrize("method", ["knn_class", "knn_target"])
def test_scores_equal_scikit_learns_leave_one_out_neighbours(method):
    rng = np.random.default_rng(1)
    # Columns with the same values have the same spread, however that is measured.
    x = np.column_stack([*map(rng.permutation, [rng.normal(size=500)] * 4)])
    y = rng.integers(0, 3, 500) if method == "knn_class" else x[:, 0] + rng.normal(size=500)
    near = y[NearestNeighbors(n_neighbors=7).fit(x).kneighbors(return_distance=False)]
    fitted = dr.OutlierFilter(method, n_neighbors=7, flag=True, output_score="s")
    scores = fitted.fit_transform(pd.DataFrame(x), y)["s"]
    if method == "knn_class":
        expected = np.max([(near == c).mean(axis=1) * (y != c) for c in range(3)], axis=0)
    else:
        middle = np.median(near, axis=1)
        local = np.median(np.abs(near - middle[:, None]), axis=1)
        expected = 0.67449 * np.abs(y - middle) / np.maximum(local, np.median(np.abs(y - middle)))
    np.testing.assert_allclose(scores, expected, rtol=1e-5)


def test_a_reference_row_is_not_its_own_neighbour():
    frame = pd.DataFrame({"x": [0.0, 1, 2, 3, 9, 20, 21, 22], "y": list("aaaabbbb")})
    assert np.flatnonzero(flags(frame, n_neighbors=1)).tolist() == [4]


def test_regression_scores_are_residuals_in_standard_deviations():
    frame, _ = planted("regression", 5000, share=0)
    design = np.column_stack([np.ones(5000), frame[["u", "v", "w"]]])
    residuals = frame["y"] - design @ np.linalg.lstsq(design, frame["y"])[0]
    scores = dr.OutlierFilter("regression", flag=True, output_score="s").fit_transform(frame, "y")
    np.testing.assert_allclose(scores["s"], residuals.abs() / residuals.std(), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("width", [2, 25])
@pytest.mark.parametrize("method", ["regression", "pca_regression"])
def test_far_features_and_many_outliers_do_not_steer_the_fit(method, width):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(2000, width))
    y, wrong = 3 * x[:, 0] + 0.3 * rng.normal(size=2000), rng.random(2000)
    moved = pd.DataFrame(x + np.outer(wrong < 0.15, 40 * np.eye(width)[0])).assign(y=y)
    shifted = pd.DataFrame(x).assign(y=y + 30 * (wrong < 0.35))
    for frame, share in ((moved, 0.15), (shifted, 0.35)):
        assert (flags(frame, method, n_components=width) == (wrong < share)).mean() > 0.995


def test_pca_serves_more_columns_than_rows():
    rng = np.random.default_rng(3)
    factors = rng.normal(size=(120, 3))
    frame = pd.DataFrame(factors @ rng.normal(size=(3, 200)) + 0.1 * rng.normal(size=(120, 200)))
    frame = frame.assign(
        y=factors.sum(axis=1) + 0.1 * rng.normal(size=120) + 4 * (frame.index == 9)
    )
    assert np.flatnonzero(flags(frame, "pca_regression")).tolist() == [9]
    with pytest.raises(dr.DataError, match="pca_regression"):
        flags(frame, "regression")


CLEAN = {
    "linear": lambda x, e: x[:, 0] + e,
    "exact": lambda x, e: x @ [0.1, 0.2, 0.3],
    "curved": lambda x, e: np.sin(2 * x[:, 0]) + 0.05 * e,
    "uneven noise": lambda x, e: x[:, 1] + np.exp(x[:, 0]) * e,
    "mostly zero": lambda x, e: np.exp(x[:, 0]) * (e > 1.5),
    "counts": lambda x, e: np.rint(np.exp(2 + 0.4 * x[:, 0] + 0.2 * e)),
    "overlapping classes": lambda x, e: x[:, 0] + e > 1,
    "random classes": lambda x, e: e > 0,
    "constant": lambda x, e: 0 * e,
}


@pytest.mark.parametrize("shape", CLEAN)
def test_clean_data_loses_few_rows(shape):
    rng = np.random.default_rng(4)
    x = rng.normal(size=(3000, 3))
    assert flags(pd.DataFrame(x).assign(y=CLEAN[shape](x, rng.normal(size=3000)))).mean() < 0.03


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
def test_well_known_tables_lose_few_rows(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    assert len(dr.OutlierFilter().fit_transform(x, y)) > 0.97 * len(x)


@pytest.mark.parametrize(("share", "spread"), [(0.003, 0), (0.2, 0), (0.3, 1)])
def test_a_group_that_a_feature_explains_stays(share, spread):
    rng = np.random.default_rng(5)
    group, x, e, blur = rng.random(4000) < share, *rng.normal(size=(3, 4000))
    frame = pd.DataFrame({"x": x, "g": 100 * group + spread * blur, "y": x + 30 * group + e / 10})
    assert flags(frame, "regression")[group].mean() < 0.01


def test_auto_chooses_by_the_target_and_the_relation():
    x, e = np.random.default_rng(6).normal(size=(2, 1000))
    targets = {"regression": x + e / 9, "knn_target": x**2 + e / 9, "knn_class": 1 * (x > 0)}
    for method, y in targets.items():
        assert dr.OutlierFilter().fit(x[:, None], y).method_ == method
    steps = np.clip(8 * x + 24, 0, 47).astype(int)
    codes = np.random.default_rng(0).permutation(48)[steps]
    assert dr.OutlierFilter().fit(x[:, None], steps).method_ == "regression"
    assert dr.OutlierFilter().fit(x[:, None], codes).method_ == "knn_class"


@pytest.mark.parametrize("size", [None, 300])
@pytest.mark.parametrize("method", METHODS)
def test_a_rare_class_is_never_wiped_out(method, size):
    rng = np.random.default_rng(7)
    x = rng.normal(size=3000)
    y = 1 * (x > 0)
    y[:15], y[15] = 50, 90
    frame = pd.DataFrame({"x": x, "y": y})
    fitted = dr.OutlierFilter(method, sample_rows=size).fit(frame, "y")
    assert (fitted.transform(frame)["y"] > 1).sum() == 16
    assert (
        fitted.class_loss_["protected"].to_dict().items()
        <= {0: False, 1: False, 50: True, 90: True}.items()
    )
    assert flags(frame, method, sample_rows=size, max_class_loss=1)[:16].mean() > 0.8


def test_the_reported_share_is_what_goes():
    frame, _ = planted("knn_class")
    fitted = dr.OutlierFilter().fit(frame, "y")
    lost = 1 - fitted.transform(frame)["y"].value_counts() / frame["y"].value_counts()
    assert fitted.class_loss_["share"].to_dict() == pytest.approx(lost.to_dict())
    assert fitted.outlier_share_ == pytest.approx(flags(frame).mean())
    assert (fitted.n_samples_, fitted.n_reference_) == (1500, 1500)


@pytest.mark.parametrize("method", METHODS)
def test_gaps_do_not_count_against_a_row(method):
    frame, wrong = planted(method, 3000)
    rng = np.random.default_rng(8)
    frame["w"] = frame["w"].mask(rng.random(3000) < 0.3)
    frame["v"] = frame["v"].mask(rng.random(3000) < 0.05, np.inf)
    frame = frame.assign(empty=np.nan, constant=1, y=frame["y"].mask(frame.index < 30))
    result = dr.OutlierFilter(method, flag="odd", output_score="s").fit_transform(frame, "y")
    assert result["s"].isna()[:31].tolist() == [True] * 30 + [False]
    assert not result["odd"][:30].any()
    assert result["odd"][~wrong].mean() < 0.01
    assert result["odd"][wrong].mean() > 0.9


@pytest.mark.parametrize("method", NUMERIC)
def test_extreme_values(method):
    frame, wrong = planted(method)
    expected = flags(frame, method)
    big = frame.assign(**{c: (frame[c] * 1e6).astype(int) + 2**62 for c in ("u", "y")})
    assert (flags(big, method) == expected).all()
    assert (flags(frame.assign(u=frame["u"] * 1e-200), method) == expected).all()
    frame.loc[:1, "y"], frame.loc[2, "u"] = [-np.inf, 1.7e308], -1.7e308
    found = flags(frame, method)
    assert found[:2].all()
    assert (found == wrong)[3:].mean() > 0.995


@pytest.mark.parametrize(
    "labels",
    [
        pd.Categorical(["c", "b", "a"]),
        pd.array([2**62, 2**62 + 1, 2**62 + 2]),
        pd.to_datetime(["2020-01-01", "2021-01-01", "2022-01-01"]).tz_localize("UTC"),
        np.array([b"\xff", b"a", b""], object),
        np.array([*map(decimal.Decimal, ["0.5", "1.0", "1.5"])]),
        np.array([0.0, -np.inf, np.inf]),
    ],
)
def test_classes_of_any_type_survive_a_plan(labels, tmp_path):
    frame, _ = planted("knn_class", 400)
    expected = flags(frame)
    frame["y"] = labels[frame["y"].map("abc".index).to_numpy(int)]
    dr.OutlierFilter(flag=True).fit(frame, "y").save(tmp_path / "plan.json")
    assert (dr.load(tmp_path / "plan.json").transform(frame)["outlier"] == expected).all()


@pytest.mark.parametrize("flag", [False, True])
def test_a_target_that_is_an_array(flag, tmp_path):
    frame, _ = planted("regression", 500)
    x, y = frame.drop(columns="y"), frame["y"].to_numpy()
    fitted = dr.OutlierFilter(flag=flag)
    expected = fitted.fit_transform(frame, "y").drop(columns="y").to_numpy(float)
    lazy = dd.from_pandas(frame, npartitions=3)
    for data, target in [
        (x, y),
        (x.to_numpy(), y),
        (write_lake(tmp_path, x, 2), y),
        (lazy[["u", "v", "w"]], y),
        (lazy[["u", "v", "w"]], lazy["y"]),
        (da.from_array(x.to_numpy(), (200, 3)), da.from_array(y, 120)),
    ]:
        result = computed(fitted.fit_transform(data, target))
        np.testing.assert_array_equal(np.asarray(result, float), expected)
    assert fitted.get_feature_names_out().tolist() == ["0", "1", "2", *["outlier"] * flag]
    with pytest.raises(dr.ParameterError, match="needs y"):
        fitted.transform(x)


@pytest.mark.parametrize("method", METHODS)
def test_plans_and_pickles_judge_new_rows_alike(method, tmp_path):
    (frame, _), (later, wrong) = planted(method), planted(method, seed=1)
    fitted = dr.OutlierFilter(method, output_score="s").fit(frame, "y")
    expected = fitted.transform(later)
    assert len(expected) == pytest.approx((~wrong).sum(), abs=3)
    fitted.save(tmp_path / "plan.json")
    for twin in (dr.load(tmp_path / "plan.json"), pickle.loads(pickle.dumps(fitted))):
        assert twin.get_params() == clone(fitted).get_params()
        pd.testing.assert_frame_equal(twin.transform(later), expected, check_exact=True)
        pd.testing.assert_frame_equal(twin.class_loss_, fitted.class_loss_)


def test_a_plan_of_format_1_loads_and_a_damaged_one_does_not(tmp_path):
    path, frame = ROOT / "tests/base/format_1/OutlierFilter.json", mixed_frame()
    loaded = dr.load(path)
    expected = clone(loaded).fit(frame, "label").transform(frame)
    assert len(expected) < len(frame)
    pd.testing.assert_frame_equal(loaded.transform(frame), expected)
    for name in ("places", "targets", "origins", "spreads"):
        plan = json.loads(path.read_text())
        plan["fitted"]["model"][name].pop()
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        with pytest.raises(dr.PlanError, match="damaged"):
            dr.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({}, None, "needs a target"),
        ({"method": "forest"}, "label", "must be one of"),
        ({"method": "regression"}, "label", "number column is needed"),
        ({"method": "knn_class"}, "y", "looks continuous"),
        ({"threshold": 3}, "label", "share of the neighbours"),
        ({"threshold": -1}, "y", "above 0"),
        ({"n_neighbors": 51}, "label", "from 1 to 50"),
        ({"sample_rows": 5}, "label", "Lower n_neighbors"),
        ({"sample_rows": 10**9}, "label", "sample_rows"),
        ({"max_class_loss": 2}, "label", "at most 1"),
        ({"n_components": 2.5}, "y", "n_components"),
        ({"flag": "city"}, "label", "already a column"),
        ({"flag": "s", "output_score": "s"}, "label", "already a column"),
        ({"columns": ["y"]}, "y", "no number column"),
    ],
)
def test_bad_input(options, target, message):
    with pytest.raises(dr.ReduceError, match=message):
        dr.OutlierFilter(**options).fit_transform(mixed_frame(), target)


def test_unfit_data():
    frame = mixed_frame()
    with pytest.raises(dr.NotFittedError):
        dr.OutlierFilter().transform(frame)
    with pytest.raises(dr.DataError, match="no rows"):
        dr.OutlierFilter().fit(partitioned(frame[:0], 2), "label")
    with pytest.raises(dr.DataError, match="varies"):
        dr.OutlierFilter(columns=["x"]).fit(frame.assign(x=1.0), "label")
    with pytest.raises(dr.DataError, match="'y' overflows"):
        dr.OutlierFilter().fit(frame.assign(y=frame["y"] * 1e300), "y")
    with pytest.raises(dr.InputTypeError, match="such as 'fine'"):
        dr.OutlierFilter().fit(frame, "label").transform(frame.assign(label=1))
    with pytest.raises(dr.ColumnError, match="label"):
        dr.OutlierFilter().fit(frame, "label").transform(frame.drop(columns="label"))


@pytest.mark.parametrize("method", ["regression", "knn_target"])
def test_a_group_that_a_boolean_explains_stays(method):
    frame, wrong = planted(method)
    member = (np.arange(len(frame)) % 50 == 0) & ~wrong
    found = flags(frame.assign(y=frame["y"] + 40 * member, member=member), method)
    assert not found[member].any()
    assert found[wrong].mean() > 0.97


def test_the_rounding_of_float32_is_no_outlier():
    price, tax = np.random.default_rng(0).lognormal(size=(2, 2000)).astype("float32")
    frame = pd.DataFrame({"price": price, "tax": tax, "y": price + tax})
    frame.loc[7, "y"] += np.float32(0.01)
    assert np.flatnonzero(flags(frame)).tolist() == [7]
