"""Tables on which a careless judge gives a false verdict."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from learning import features, loss_by_other_code, table
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.metrics import f1_score, make_scorer
from support import arrow, write_lake

import dask_reduce as dr
from dask_reduce.reducer.evaluation import baseline, trials


def labelled(signal, seed=1, **columns):
    luck = np.random.default_rng(seed).logistic(size=len(signal))
    return pd.DataFrame(columns).assign(label=signal + luck > 0)


def fit(frame, max_loss=0.02, **options):
    return dr.Reducer(max_loss=max_loss, **options).fit(frame, "label")


def test_identifiers_numbers_in_text_and_free_text():
    rng, rows = np.random.default_rng(0), 6000
    x, has_coupon = rng.normal(size=rows), rng.random(rows) < 0.3
    words = rng.choice([f"word{i}" for i in range(500)], (rows, 6))
    frame = labelled(
        2 * x + 3 * has_coupon - 1,
        amount=["n/a", *map("{:.5f}".format, x[1:])],
        coupon=np.where(has_coupon, [f"C{i:06}" for i in rng.permutation(rows)], None),
        id=[f"{i:x}-1" for i in rng.permutation(rows)],
        note=[*map(" ".join, words)],
    )
    data = arrow(frame).append_column("tags", pa.array([[1.5]] * rows))
    reducer = fit(data)
    assert features(reducer) == ["amount", "coupon"]
    assert reducer.fates_.loc["id", ["action", "reason"]].tolist() == ["dropped", "identifier"]
    assert reducer.transform(data).column_names == ["amount", "coupon", "note", "label", "tags"]
    assert reducer.quality_.baseline > 0.87
    sizes = dict(reducer.quality_.unread)
    assert (list(sizes), 6 * rows < sizes["note"] < 30 * rows) == (["note", "tags"], True)
    assert "can read them: note (about" in repr(reducer.quality_)


def test_a_number_that_describes_a_category_outlasts_it():
    rng = np.random.default_rng(0)
    city, population = rng.integers(0, 60, 8000), rng.choice(10**5, 60, replace=False) + 10**4
    signal = population[city] / 3e4 - 2 + 2 * rng.normal(size=60)[city]
    reducer = fit(labelled(signal, city=[f"c{i}" for i in city], population=population[city]), 0.05)
    assert "population" in features(reducer)


def test_one_stray_label_changes_nothing_and_keeps_its_row():
    frame, unseen = table(), table(20_000, seed=1)
    spelled = frame.assign(label=["Yes", *np.where(frame["label"][1:], "yes", "no")])
    reducer = fit(spelled)
    assert (reducer.quality_.verdict, reducer.quality_.baseline > 0.88) == ("within", True)
    small = reducer.reduce(spelled)
    assert (len(small) < 6000, small["label"].tolist().count("Yes")) == (True, 1)
    reducer.reduce = lambda _: small.assign(label=small["label"] != "no")
    assert loss_by_other_code(reducer, frame, unseen) <= 0.02


@pytest.mark.parametrize("teller", ["tail", "middle", "category"])
def test_a_class_too_rare_to_score_keeps_its_rows_and_its_column(teller):
    frame, rng = table(8000), np.random.default_rng(2)
    rare = frame.index % 1000 == 0
    own = {"tail": 6.0, "middle": 0.3, "category": "z"}[teller]
    usual = rng.choice(list("abc"), 8000) if teller == "category" else rng.normal(size=8000)
    frame = frame.assign(label=np.where(rare, 2, frame["label"]), teller=np.where(rare, own, usual))
    reducer = fit(frame, 0.04, learner="linear")
    small = reducer.reduce(frame)
    assert (len(small) < 4000, "noise" in small) == (True, False)
    assert small["teller"][small["label"] == 2].tolist() == [own] * 8


@pytest.mark.parametrize("with_ids", [False, True])
def test_copies_of_a_row_stay_on_one_side(with_ids):
    noise = table(1500).assign(label=np.random.default_rng(5).random(1500) < 0.5)
    frame = pd.concat([noise] * 3, ignore_index=True).sample(frac=1, random_state=0)
    quality = fit(frame.assign(id=np.arange(4500)) if with_ids else frame).quality_
    assert (quality.verdict, quality.baseline < 0.56) == ("undecided", True)


def test_equal_rows_of_a_coarse_table_are_not_copies():
    rng = np.random.default_rng(0)
    left, right = rng.integers(0, 18, (2, 15_000))
    signal = 3 * rng.normal(size=(18, 18))[left, right]
    frame = labelled(signal, left=left.astype(str), right=right.astype(str))
    assert fit(frame, 0.05).quality_.baseline > 0.85


def test_rows_of_weight_0_shape_no_bin_and_fill_no_sample(as_input):
    frame = table(4000).assign(w=np.where(np.arange(4000) % 3, 2.0, 0.0))
    frame["a"] = frame["a"].where(frame["w"] > 0, 1e6)
    data = as_input(frame)
    reducer = dr.Reducer(max_loss=None, n_rows=300, weights="w").fit(data, "label")
    small = dr.read(reducer.reduce(data)).compute()
    assert (len(small), small["w"].min(), small["a"].max() < 4) == (300, 2, True)
    assert small["sample_weight"].sum() == pytest.approx(frame["w"].sum())
    assert (reducer.n_rows_in_, reducer.n_rows_without_target_) == (4000, 1334)


@pytest.mark.parametrize("declared", [None, "shop"])
def test_integer_codes_are_never_averaged(declared):
    rng = np.random.default_rng(0)
    shop, x = rng.integers(0, 400, 10_000), rng.normal(size=10_000)
    frame = labelled(2 * rng.normal(size=400)[shop] + x, shop=shop, x=x)
    reducer = fit(frame, categorical=declared, exact="x")
    assert reducer.quality_.baseline > 0.83
    pd.testing.assert_frame_equal(reducer.transform(frame), frame)


@pytest.mark.parametrize("spell", [lambda day: day, lambda day: day.as_unit("s").astype("int64")])
def test_later_times_stay_apart(spell):
    rng = np.random.default_rng(0)
    days = rng.integers(0, 700, 6000)
    dates = pd.Timestamp("2024") + pd.to_timedelta(np.r_[days, 800:900], "D")
    reducer = fit(labelled(days / 100 - 3.5, day=spell(dates[:6000])), 0.05)
    assert reducer.transform(pd.DataFrame({"day": spell(dates[6000:])}))["day"].nunique() == 100
    assert "Times (day) are never binned" in repr(reducer.quality_)


def test_honest_strong_features_raise_no_alarm():
    frame = table(4000)
    priced = frame.assign(label=np.exp(frame["a"] / 2) + frame["b"] / 5 + frame["noise"] / 20)
    quality = fit(priced.drop(columns="noise")).quality_
    assert (quality.baseline > 0.96, quality.warning) == (True, "")


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer])
def test_a_small_table_is_cross_validated_and_told_what_can_be_decided(load):
    frame = load(as_frame=True).frame.rename(columns={"target": "label"})
    quality = fit(frame, 0.002).quality_
    assert (quality.validation_rows, quality.warning) == (len(frame), "")
    if quality.verdict == "undecided":
        assert f"A max_loss of {quality.decidable_loss:g} could be decided" in quality.headline
        quality = fit(frame, quality.decidable_loss).quality_
    assert quality.verdict == "within"


def test_a_linear_model_that_beats_the_trees_is_the_baseline():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 20))
    quality = fit(
        labelled(x.sum(axis=1) / 2, **{f"x{i}": x[:, i] for i in range(20)}), 0.1
    ).quality_
    assert quality.checks["learner"].tolist() == ["a linear model", "gradient boosting"]
    assert quality.baseline == quality.checks["before"].max()


def test_a_minority_class_also_holds_its_average_precision():
    frame = table()
    frame["label"] = frame["a"] + frame["b"] / 2 + frame["noise"] / 2 > 2.1
    checks = fit(frame.drop(columns="noise"), learner="linear").quality_.checks
    assert checks[["metric", "allowed", "relative"]].to_numpy().tolist() == [
        ["AUC", 0.02, False],
        ["average precision", 0.1, True],
    ]
    assert (checks["high"] <= checks["allowed"]).all()


@pytest.mark.parametrize(
    ("metric", "target", "words"),
    [
        ("log_loss", "label", "loss of 5%: log loss rose by"),
        ("average_precision", "label", "loss of 5%: average precision fell by"),
        ("rmse", "a", "loss of 5%: RMSE rose by"),
        ("mae", "a", "loss of 5%: MAE rose by"),
        (make_scorer(f1_score, pos_label=True), "label", "loss of 0.05: your scorer fell by"),
    ],
)
def test_each_metric_says_whether_its_limit_is_relative(metric, target, words, tmp_path):
    reducer = dr.Reducer(max_loss=0.05, metric=metric, learner="linear").fit(table(4000), target)
    assert f"Within the allowed {words}" in reducer.quality_.headline
    assert "noise" not in features(reducer)
    reducer.save(tmp_path / "plan.json")
    assert dr.verify(tmp_path, table(2000, seed=1)).passed


def test_every_learner_must_hold():
    frame = table(6000).drop(columns="more noise")
    frame["label"] ^= frame["noise"].abs() > 1.2
    assert "noise" not in features(fit(frame, 0.06, learner="linear"))
    both = fit(frame, 0.06, learner=["linear", "forest"])
    assert "noise" in features(both)
    assert both.quality_.checks["learner"].tolist() == ["a linear model", "a random forest"]


def test_a_subgroup_is_named_or_held_to_the_limit():
    rng = np.random.default_rng(0)
    x, z, direct = *rng.normal(size=(2, 16_000)), rng.random(16_000) < 0.08
    channel = np.where(direct, "direct", "agent")
    frame = labelled(np.where(direct, 1.2 * z + x, 3 * x), x=x, z=z, channel=channel)
    plain, held = fit(frame, 0.03), fit(frame, 0.03, by="channel")
    assert ("z" in features(plain), "z" in features(held)) == (False, True)
    assert "Where channel = direct, the loss is" in repr(plain.quality_)
    assert set(held.quality_.checks["rows"]) == {"all", "channel = direct", "channel = agent"}
    assert (held.quality_.checks["high"] <= 0.03).all()


def rising(rows, seed=0):
    """Each level's effect needs rows of its own, so the learning curve keeps rising."""
    rng = np.random.default_rng(seed)
    level, idle = rng.integers(0, 2000, rows), rng.normal(size=rows)
    effects = np.random.default_rng(7).normal(size=2000)
    return labelled(effects[level], seed + 1, level=[f"l{i}" for i in level], idle=idle)


@pytest.fixture
def small_memory(monkeypatch):
    """Makes a table of 40,000 rows a lake, whose larger trainings are out of core."""
    monkeypatch.setattr(trials, "CACHED_CELLS", 1)
    monkeypatch.setattr("dask_reduce.reducer.evaluation.row_reader._CHUNK_CELLS", 50_000)


@pytest.mark.usefixtures("small_memory")
def test_a_lake_is_evaluated_against_all_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    frame = rising(40_000)
    reducer = fit(write_lake(tmp_path / "lake", frame, 5))
    quality = reducer.quality_
    assert (quality.verdict, quality.capped, quality.baseline_rows) == ("within", "", 28_000)
    assert (features(reducer), len(reducer.reduce(frame)) > 20_000) == (["level"], True)
    assert (quality.rising, list(scratch.iterdir())) == (True, [])
    assert fit(frame).quality_.loss == pytest.approx(quality.loss, abs=1e-6)


@pytest.mark.usefixtures("small_memory")
def test_a_capped_verdict_says_what_it_is_relative_to(monkeypatch):
    frame = rising(40_000)
    reducer = fit(frame, 0.05, baseline_rows=7000)
    assert "relative to a model on only 7,000 of the 40,000 rows" in reducer.quality_.headline
    assert (reducer.quality_.charged, reducer.n_rows_ <= 10_000) == (0, True)
    monkeypatch.setattr(trials, "largest_task", lambda: (1, (trials._FIXED_BYTES + 500_000) / 0.8))
    reducer = fit(frame)
    assert "10,000 of the 40,000 rows (all that one worker's memory" in reducer.quality_.headline
    assert (reducer.quality_.charged > 0.02, reducer.n_rows_) == (True, None)


@pytest.mark.usefixtures("small_memory")
def test_a_plateau_ends_the_learning_curve_and_is_charged(monkeypatch):
    monkeypatch.setattr(baseline, "_MIN_PLATEAU_ROWS", 1000)
    quality = fit(table(80_000), 0.05, learner="linear").quality_
    assert (quality.verdict, quality.capped, quality.baseline_rows < 20_000) == ("within", "", True)
    assert 0 < quality.charged < 0.01
    stated = quality.limits[0]
    assert quality.loss == pytest.approx(stated.before - stated.after + quality.charged)


def test_the_dropped_columns_costs_follow_their_worth():
    frame = table()
    frame["label"] = (
        2 * frame["a"] + frame["b"] / 2 + np.random.default_rng(3).logistic(size=12_000) > 0
    )
    quality = fit(frame, 0.05, learner="linear").quality_
    costs = quality.costs["loss"]
    assert (costs.index[0], 0.004 < costs["b"] < 0.02, costs["noise"] < 0.001) == ("b", True, True)
    assert costs.sum() == pytest.approx(quality.steps.loc["columns", "loss"])
    assert {"log loss", "calibration error", "model size"} < set(quality.comparison.index)
