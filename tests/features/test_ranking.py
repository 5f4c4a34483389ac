import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import mutual_info_score
from support import mixed_frame, no_compute, partitioned

import dask_reduce as dr

each_method = pytest.mark.parametrize("method", ["t_test", "mutual_info"])


@pytest.mark.parametrize("parts", [1, 2, 6])
def test_the_worked_example(parts):
    columns = {"X": [0.3, 0.6, 0.5, 0.2, 0.7, 0.4], "Y": [0.7, 0.6, 0.5, 0.9, 0.7, 0.9]}
    ranked = dr.rank_features(partitioned({**columns, "c": list("AAABBB")}, parts), "c", "t_test")
    assert ranked.compute()["score"].round(4).to_dict() == {"Y": 2.6458, "X": 0.1961}


def test_t_test_takes_the_best_pair(as_input):
    frame = mixed_frame()
    data = as_input(frame)
    with no_compute():
        graph = dr.rank_features(data, "city", "t_test")
    for name, row in graph.compute().iterrows():
        a, b, c = (rows.dropna() for _, rows in frame.groupby("city")[name])
        tests = [stats.ttest_ind(*pair, equal_var=False) for pair in ((a, b), (a, c), (b, c))]
        best = max(tests, key=lambda test: abs(test.statistic))
        assert row.tolist() == pytest.approx([abs(best.statistic), best.pvalue])


def test_a_shift_changes_no_score():
    frame = mixed_frame()[["x", "label"]]
    frame["x"] = (frame["x"] * 256).round().astype("float32") / 256
    ranked = dr.rank_features(
        frame.assign(far=frame["x"] + np.float32(1e4)), "label", "t_test"
    ).compute()
    assert ranked.loc["far", "score"] == pytest.approx(ranked.loc["x", "score"], rel=1e-12)


def test_mutual_information_equals_scikit_learn(as_input):
    frame = mixed_frame(1000)
    ranked = dr.rank_features(as_input(frame), "label").compute()
    scores = ranked["information"]
    assert ranked["score"].is_monotonic_decreasing
    binned = {
        "n": frame["n"],
        "city": frame["city"].fillna("none"),
        "x": pd.qcut(frame["x"], 32, labels=False),
    }
    for name, values in binned.items():
        assert scores[name] == pytest.approx(mutual_info_score(frame["label"], values))


def test_mutual_information_on_many_rows():
    frame = mixed_frame(200_000)
    score = dr.rank_features(partitioned(frame, 3), "label").compute().loc["x", "score"]
    assert score == pytest.approx(
        mutual_info_score(frame["label"], pd.qcut(frame["x"], 32)), rel=0.005
    )


@each_method
def test_a_constant_scores_nothing(method):
    frame = pd.DataFrame({"c": 0.1, "none": np.nan, "label": [0] * 198 + [1] * 2})
    assert dr.rank_features(frame, "label", method).compute()["score"].tolist() == pytest.approx(
        [0, 0], abs=1e-15
    )


def test_a_class_told_by_a_middle_code():
    frame = pd.DataFrame({"code": [1] * 100 + [0, 2] * 50, "label": ["A"] * 100 + ["B"] * 100})
    assert dr.rank_features(frame, "label").compute()["score"].item() == pytest.approx(np.log(2))


@pytest.mark.parametrize("rows", [2000, 30_000])
def test_many_categories_do_not_win(rows):
    frame = mixed_frame(rows)
    frame = frame.assign(id=frame["row"].astype(str), noise=(frame["row"] // 8).astype(str))
    scores = dr.rank_features(partitioned(frame, 3), "label").compute()["score"]
    assert scores["id"] == pytest.approx(0, abs=1e-12)
    assert scores["noise"] < scores["x"] / 5


@each_method
def test_the_target_may_be_an_array(method, as_input):
    frame = mixed_frame()
    expected = dr.rank_features(frame, "label", method).compute()
    data = as_input(frame.drop(columns="label"))
    pd.testing.assert_frame_equal(
        dr.rank_features(data, frame["label"], method).compute(), expected
    )
    with pytest.raises(dr.DataError, match="599 values"):
        dr.rank_features(data, frame["label"].to_numpy()[1:], method).compute()


def test_the_target_may_be_a_dask_series():
    lazy = dd.from_pandas(mixed_frame(), npartitions=3)
    ranked = dr.rank_features(lazy[["x", "n"]], lazy["label"]).compute()
    pd.testing.assert_frame_equal(
        ranked, dr.rank_features(lazy, "label", columns=["x", "n"]).compute()
    )


@each_method
def test_rows_without_a_target_are_left_out(method):
    frame = mixed_frame()
    ranked = dr.rank_features(frame, "city", method).compute()
    pd.testing.assert_frame_equal(
        ranked, dr.rank_features(frame.dropna(subset="city"), "city", method).compute()
    )


@each_method
@pytest.mark.parametrize(
    ("rows", "target", "message"),
    [
        (6, "x", "continuous"),
        (600, "x", "continuous"),
        (5000, "x", "too many"),
        (9, "one", "one class"),
        (9, "none", "No row has"),
        (0, "label", "no rows"),
    ],
)
def test_targets_that_are_not_classes(method, rows, target, message):
    frame = mixed_frame(rows).assign(one="a", none=np.nan)
    with pytest.raises(dr.DataError, match=message):
        dr.rank_features(frame, target, method).compute()


@pytest.mark.parametrize("classes", [10, 100])
def test_noise_in_many_bins_does_not_beat_a_real_flag(classes):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 5))).assign(flag=rng.random(3000) < 0.5)
    label = pd.qcut(0.8 * frame["flag"] + rng.normal(size=3000), classes)
    assert dr.rank_features(frame.assign(label=label), "label").compute().index[0] == "flag"
