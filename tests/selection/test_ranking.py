import itertools
import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import mutual_info_score
from support import mixed_frame, no_compute, partitioned, write_lake
from typer.testing import CliRunner

import dask_reduce as dr
from dask_reduce.cli.main import app

CLASS_METHODS = ["t_test", "anova", "chi2"]
ANY_TARGET = ["mutual_info", "gain_ratio", "correlation", "relief"]
each_method = pytest.mark.parametrize("method", CLASS_METHODS + ANY_TARGET)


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


def test_the_target_may_be_an_array(as_input):
    frame, method = mixed_frame(), CLASS_METHODS + ANY_TARGET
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


@pytest.mark.parametrize("method", CLASS_METHODS)
@pytest.mark.parametrize(
    ("rows", "message"), [(6, "continuous"), (600, "continuous"), (5000, "too many")]
)
def test_a_class_method_refuses_a_measurement(method, rows, message):
    with pytest.raises(dr.DataError, match=message):
        dr.rank_features(mixed_frame(rows), "x", method).compute()


@each_method
@pytest.mark.parametrize(
    ("rows", "target", "message"),
    [
        (9, "one", "one class"),
        (9, "none", "No row has"),
        (0, "label", "no rows"),
    ],
)
def test_targets_that_nothing_predicts(method, rows, target, message):
    frame = mixed_frame(rows).assign(one="a", none=np.nan)
    with pytest.raises(dr.DataError, match=message):
        dr.rank_features(frame, target, method).compute()


@pytest.mark.parametrize("classes", [10, 100])
def test_noise_in_many_bins_does_not_beat_a_real_flag(classes):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 5))).assign(flag=rng.random(3000) < 0.5)
    label = pd.qcut(0.8 * frame["flag"] + rng.normal(size=3000), classes)
    assert dr.rank_features(frame.assign(label=label), "label").compute().index[0] == "flag"


def test_anova_equals_scipy(as_input):
    frame = mixed_frame()
    shifted = frame.assign(n=frame["n"] + 2**60)
    for name, row in dr.rank_features(as_input(shifted), "city", "anova").compute().iterrows():
        test = stats.f_oneway(*(rows.dropna() for _, rows in frame.groupby("city")[name]))
        assert row.tolist() == pytest.approx([test.statistic, test.pvalue])


@pytest.mark.parametrize("parts", [1, 7])
def test_chi_square_is_a_contingency_test(parts):
    frame = pd.DataFrame({"code": [1] * 100 + [0, 2] * 50, "label": ["A"] * 100 + ["B"] * 100})
    ranked = dr.rank_features(partitioned(frame, parts), "label", "chi2").compute()
    assert ranked["score"].item() == pytest.approx(200)
    frame = mixed_frame()
    ranked = dr.rank_features(partitioned(frame, parts), "label", "chi2").compute()
    for name in ("city", "n"):
        table = pd.crosstab(frame[name].astype(object).fillna("none"), frame["label"])
        test = stats.chi2_contingency(table, correction=False)
        assert ranked.loc[name].tolist() == pytest.approx([test.statistic] * 2 + [test.pvalue])


@pytest.mark.parametrize("classes", [2, 20])
def test_approximate_bins_do_not_make_noise_significant(classes):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(10**6, 4))).assign(y=rng.integers(0, classes, 10**6))
    frame["weak"] = frame[0] + 0.05 * (frame["y"] % 2)
    p_values = dr.rank_features(partitioned(frame, 1), "y", "chi2").compute()["p_value"]
    assert p_values.pop("weak") < 1e-6
    assert p_values.min() > 0.01


def test_gain_ratios_of_quinlans_weather():
    columns = {"outlook": "ssorrrossrsoor", "temperature": "hhhmcccmcmmmhm"}
    columns |= {"humidity": "hhhhnnnhnnnhnh", "windy": "ftfffttfffttft", "play": "nnyyynynyyyyyn"}
    data = partitioned({name: list(values) for name, values in columns.items()}, 3)
    scores = dr.rank_features(data, "play", "gain_ratio").compute()["score"].round(3)
    assert scores.to_dict() == {
        "outlook": 0.156,
        "humidity": 0.152,
        "windy": 0.049,
        "temperature": 0.019,
    }


def test_one_stray_row_has_no_high_gain_ratio():
    frame = mixed_frame(5000)[["x", "label"]]
    frame["stray"] = frame.index == (frame["label"] == "late").idxmax()
    ranked = dr.rank_features(frame, "label", "gain_ratio").compute()
    assert ranked["ratio"].idxmax() == "stray"
    assert ranked.index[0] == "x"


def test_correlation_with_a_measurement(as_input):
    frame = mixed_frame()
    frame.loc[:3, "x"], frame.loc[5, "y"] = np.inf, -np.inf
    data = as_input(frame.assign(n=frame["n"] + 2**60, y=frame["y"] + 1e6))
    ranked = dr.rank_features(data, "y", "correlation").compute()
    frame = frame.replace([np.inf, -np.inf], np.nan).dropna(subset="y")
    for name in ("row", "x", "n"):
        r, p_value = stats.pearsonr(*frame[[name, "y"]].dropna().to_numpy().T)
        assert ranked.loc[name].tolist() == pytest.approx([abs(r), r, p_value])
    for name in ("city", "label"):
        groups = frame.groupby(name, dropna=False)["y"]
        ratio = groups.transform("mean").std() / frame["y"].std()
        p_value = stats.f_oneway(*(rows for _, rows in groups)).pvalue
        assert ranked.loc[name].tolist() == pytest.approx([ratio, ratio, p_value])


def test_correlation_with_classes():
    frame = mixed_frame()
    ranked = dr.rank_features(partitioned(frame, 4), "label", "correlation").compute()
    r, p_value = stats.pearsonr(-frame["x"], frame["label"] == "fine")
    assert ranked.loc["x"].tolist() == pytest.approx([r, r, p_value])
    table = pd.crosstab(frame["city"].fillna("none"), frame["label"])
    assert ranked.loc["city", "score"] == pytest.approx(stats.contingency.association(table))


def test_whole_numbers_are_classes_if_they_are_few():
    frame = pd.DataFrame({"code": np.arange(900) % 3, "age": np.arange(900) % 50})
    frame["x"] = (frame["code"] == 1) + frame["age"] / 500

    def score(target, **options):
        ranked = dr.rank_features(partitioned(frame, 60), target, "correlation", "x", **options)
        return ranked.compute()["score"].item()

    assert score("code") > 0.99
    assert score("code", target_type="numbers") < 0.01
    assert score("age") == pytest.approx(frame["x"].corr(frame["age"]))


def planted(rows=4000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["x", "noise", "other"])
    frame["kind"] = rng.choice(["a", "b", None], rows)
    frame["many"] = rng.integers(0, rows // 8, rows).astype(str)
    frame["id"] = np.arange(rows).astype(str)
    frame["amount"] = frame["x"] + 2 * frame["kind"].isna() + rng.normal(size=rows)
    return frame


@pytest.mark.parametrize("form", ["float", "whole", "time", "classes"])
def test_planted_columns_come_first(form):
    frame = planted()
    whole = (frame["amount"] * 1e6).astype(int)
    forms = {"whole": whole, "time": pd.to_datetime(whole), "classes": whole > 0}
    frame["amount"] = forms.get(form, frame["amount"]).mask(frame.index < 10)
    methods = ANY_TARGET + ["chi2"] * (form == "classes")
    ranked = dr.rank_features(partitioned(frame, 3), "amount", methods).compute()
    for method in methods:
        assert set(ranked[method]["score"].nlargest(2).index) == {"x", "kind"}, method


def test_information_on_a_measurement_uses_its_deciles(as_input):
    frame = planted()
    ranked = dr.rank_features(as_input(frame), "amount").compute()
    expected = mutual_info_score(pd.qcut(frame["amount"], 10), pd.qcut(frame["x"], 32))
    assert ranked.loc["x", "information"] == pytest.approx(expected)


def test_more_categories_than_are_counted_do_not_correlate():
    frame = planted(80_000)
    ranked = dr.rank_features(partitioned(frame, 4), "amount", "correlation").compute()
    assert ranked.loc[["many", "id"], "score"].max() < 0.05


def test_several_methods_share_one_pass():
    frame, reads = mixed_frame(), []
    frame["label"] = (frame["label"] == "late").astype(int)
    data = dd.from_map(lambda i: reads.append(i) or frame[i::2], range(2), meta=frame[:0])
    methods = [*CLASS_METHODS, "mutual_info", "gain_ratio", "correlation"]
    ranked = dr.rank_features(data, "label", methods).compute()
    assert sorted(reads) == [0, 1]
    assert ranked["t_test"]["score"].dropna().is_monotonic_decreasing
    for method in methods:
        alone = dr.rank_features(frame, "label", method).compute()
        pd.testing.assert_frame_equal(ranked[method].dropna(), alone, check_like=True)


def differences(frame):
    scaled = (frame / (frame.max() - frame.min())).to_numpy()
    return np.abs(scaled[:, None] - scaled)


@pytest.mark.parametrize(("seed", "width"), [(0, 3), (1, 3), (2, 3), (3, 70)])
def test_relief_equals_its_definition(seed, width):
    rng = np.random.default_rng(seed)
    frame, label = pd.DataFrame(rng.normal(size=(60, width))), rng.permutation(60) // 23
    gaps, weights = differences(frame), np.zeros(width)
    for i, other in itertools.product(range(60), range(3)):
        rows = [j for j in gaps[i].sum(axis=1).argsort() if j != i and label[j] == other][:10]
        share = -1 if other == label[i] else (label == other).sum() / (label != label[i]).sum()
        weights += share * gaps[i, rows].mean(axis=0) / 60
    ranked = dr.rank_features(partitioned(frame, 4), label, "relief").compute()
    assert ranked["score"].sort_index().tolist() == pytest.approx(weights)


@pytest.mark.parametrize("measured", [False, True])
def test_relief_finds_features_that_matter_together(measured):
    frame = planted(3000).drop(columns="amount")
    target = frame["x"] * frame["other"]
    frame = frame.assign(y=target if measured else target > 0)
    frame.loc[::9, "x"] = np.nan
    a, b, c = (
        dr.rank_features(partitioned(frame, n), "y", "relief", sample_rows=900, random_state=seed)
        for n, seed in ((1, 0), (5, 0), (1, 1))
    )
    assert set(a.compute().index[:2]) == {"x", "other"}
    assert set(a.compute()["sample_rows"]) == {900}
    pd.testing.assert_frame_equal(a.compute(), b.compute())
    assert not a.compute().equals(c.compute())


@pytest.mark.parametrize("text", [False, True])
def test_entropy_equals_its_definition(text):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(40, 5)) + [0, 9, 0, 5, 0] * rng.integers(0, 2, (40, 1)))
    frame = (frame // 2).astype(str) if text else frame
    first, second = np.triu_indices(40, 1)

    def entropy(columns):
        if text:
            values = frame[columns].to_numpy()
            similarity = (values[first] == values[second]).mean(axis=1)
        else:
            distances = np.linalg.norm(differences(frame[columns])[first, second], axis=1)
            similarity = np.exp(np.log(0.5) / distances.mean() * distances)
        return stats.entropy([similarity, 1 - similarity]).sum()

    left, gone = list(frame), []
    while len(left) > 1:
        gone += [min(left, key=lambda n: abs(entropy([c for c in left if c != n]) - entropy(left)))]
        left.remove(gone[-1])
    ranked = dr.rank_features(partitioned(frame, 3), method="entropy").compute()
    assert list(ranked.index) == left + gone[::-1]


def test_entropy_puts_constants_and_identifiers_last():
    ranked = dr.rank_features(planted().assign(one=1), method="entropy").compute()
    assert set(ranked.index[-3:]) == {"many", "id", "one"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "anova"}, "needs a target"),
        ({"target": "label", "method": []}, "method must be"),
        ({"target": "label", "target_type": "text"}, "target_type must be"),
        ({"target": "label", "target_type": "numbers"}, "column is needed"),
        ({"target": "n", "method": "chi2", "target_type": "numbers"}, "needs classes"),
        ({"method": "entropy", "sample_rows": 10**9}, "too large"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(dr.ReduceError, match=message):
        dr.rank_features(mixed_frame(), **options)


def test_the_command(tmp_path):
    frame = mixed_frame().rename(columns={"x": "[bold]x"})
    rank = ["rank", str(write_lake(tmp_path, frame, 2)), "--target", "label"]
    lines = CliRunner().invoke(app, [*rank, "--top", "2"]).stdout.splitlines()
    assert [line.split()[0] for line in lines[2:]] == ["[bold]x", "y"]
    printed = CliRunner().invoke(app, [*rank, "--method", "anova", "--method", "chi2", "--json"])
    rows = json.loads(printed.stdout)
    expected = dr.rank_features(frame, "label", "anova").compute()
    assert [row["anova"] for row in rows] == pytest.approx([*expected["score"], None])
    assert rows[-1]["feature"] == "city"
    assert 0 < rows[-1]["chi2_p_value"] < 1


@pytest.mark.parametrize("parts", [1, 12])
def test_many_classes_that_arrive_a_few_at_a_time(parts):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": np.arange(6400) // 160})
    frame["x"] = (frame["y"] + 9 * rng.normal(size=6400)).mask(frame.index % 50 == 0)
    ranked = dr.rank_features(partitioned(frame, parts), "y").compute()
    expected = mutual_info_score(frame["y"], pd.qcut(frame["x"], 31, labels=False).fillna(-1))
    assert ranked["information"].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("target", "method"), [("label", "t_test"), ("y", "correlation"), ("x", "correlation")]
)
def test_a_column_whose_squares_overflow_keeps_its_score(target, method):
    frame = mixed_frame()
    found = dr.rank_features(frame.assign(x=frame["x"] * 1e300), target, method).compute()
    pd.testing.assert_frame_equal(found, dr.rank_features(frame, target, method).compute())


def test_sparse_categories_do_not_beat_a_weak_number():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=60_000), "many": rng.integers(0, 4000, 60_000)})
    amount = 0.2 * frame["x"] + rng.normal(size=60_000)
    scores = dr.rank_features(frame.astype({"many": str}), amount).compute()["score"]
    assert scores["many"] < scores["x"] / 10
    scores = dr.rank_features(frame.astype({"many": str}), frame["many"] % 2).compute()["score"]
    assert scores["many"] == pytest.approx(np.log(2), rel=0.01)


def rare_class(rows, members):
    rng = np.random.default_rng(0)
    label = rng.permutation(rows) < members
    columns = {"x": rng.normal(size=rows) + 1.5 * label, "flat": rng.random(rows)}
    columns["humps"] = 6 * rng.integers(0, 2, rows) + rng.normal(size=rows)
    return pd.DataFrame(columns).assign(y=label)


@pytest.mark.parametrize("members", [40, 600])
def test_relief_sees_a_rare_class_and_gives_noise_little(members):
    frame = rare_class(30_000, members)
    frame["y"] = frame["y"].astype("boolean").mask(~frame["y"] & (frame.index % 3 == 0))
    whole, split = (
        dr.rank_features(partitioned(frame, n), "y", "relief", sample_rows=500).compute()
        for n in (1, 9)
    )
    pd.testing.assert_frame_equal(whole, split)
    assert set(whole["sample_rows"]) == {min(2 * members, 500)}
    assert whole["score"].drop("x").max() < whole.loc["x", "score"] / 4


def test_a_stray_label_does_not_shrink_the_sample_of_relief():
    frame = rare_class(600, 300).astype({"y": int})
    frame.loc[0, "y"] = 2
    ranked = dr.rank_features(frame, "y", ["relief", "entropy"]).compute()["relief"]
    assert (ranked.index[0], ranked["sample_rows"].iloc[0]) == ("x", 600)


def test_a_wild_value_does_not_hide_a_column_from_relief():
    frame = rare_class(1000, 500)
    frame.loc[0, "x"] = 999_999
    scores = dr.rank_features(frame, "y", "relief").compute()["score"]
    assert scores["x"] > 3 * scores.drop("x").abs().max()


def test_a_rare_class_without_a_columns_rare_values_is_no_evidence():
    frame = rare_class(20_000, 40)
    frame["sparse"] = 1.0 * (~frame["y"] & (frame.index % 50 == 0))
    ranked = dr.rank_features(partitioned(frame, 3), "y", "t_test").compute()
    assert ranked.index[0] == "x"
    student = stats.ttest_ind(*(rows for _, rows in frame.groupby("y")["sparse"]))
    assert ranked.loc["sparse", "score"] == pytest.approx(abs(student.statistic), rel=0.01)


@pytest.mark.parametrize(
    ("target", "method"),
    [("y", "t_test"), ("y", "anova"), ("y", "correlation"), ("amount", "correlation")],
)
def test_a_few_values_that_fit_by_chance_do_not_win(target, method):
    frame = rare_class(1000, 500)
    frame["amount"] = frame["y"] + frame["flat"] / 100
    frame["few"] = frame.groupby("y").head(2)["y"].astype(float)
    ranked = dr.rank_features(frame, target, method, ["few", "x"]).compute()
    assert ranked.loc["few", "score"] < ranked.loc["x", "score"] / 5
    if method == "correlation":
        assert ranked.loc["few", "correlation"] == pytest.approx(frame["few"].corr(frame[target]))


def test_files_sorted_by_class_do_not_make_noise_significant():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(2_000_000, 4))).add_prefix("x")
    data = partitioned(frame.assign(label=frame.index >= 1_500_000), 4)
    assert dr.rank_features(data, "label", "chi2").compute()["p_value"].min() > 0.05


def test_relief_scores_copies_as_it_would_one_of_them():
    x, noise, luck = np.random.default_rng(0).normal(size=(3, 400))
    frame = pd.DataFrame({"x": x, "up": x > 0.5, "noise": noise, "label": x + luck > 0})
    copies = frame.assign(down=~frame["up"], **{f"x{i}": i - i * x for i in range(1, 6)})
    alone, found = (
        dr.rank_features(f, "label", "relief").compute()["score"] for f in (frame, copies)
    )
    np.testing.assert_allclose(found[["x5", "down", "noise"]], alone[["x", "up", "noise"]])
