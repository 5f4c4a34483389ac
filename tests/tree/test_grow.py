"""The trees that C4.5 grows, in a task and level by level."""

import sys

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_c45 import PlainC45, information, noisy_table, outline
from scipy.special import xlogy
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from support import mixed_frame, partitioned
from weka import weka

import dask_reduce as dr
from dask_reduce.cluster.progress import OnProgress
from dask_reduce.tree.split import ABOVE, GAIN, RATIO, score_counts


def fit(data, y="label", weights=None, **options):
    return dr.C45Classifier(**options).fit(data, y, weights)


def best_threshold(counts, min_cases):
    score = score_counts(counts, True, counts.sum(), min_cases)
    return score[ABOVE], score[GAIN], score[RATIO]


def paths(lines):
    """Each line with its ancestors. Weka lists categories as declared, and we in order."""
    found, above = set(), []
    for line in lines:
        above[line.count("|") :] = [line.lower()]
        found.add(tuple(above))
    return found


@pytest.mark.parametrize("name", ["contact-lenses", "weather", "iris", "wine", "vote"])
def test_the_same_tree_as_j48(name, tmp_path):
    frame, j48 = weka(name)
    frame.to_csv(tmp_path / "table.csv", index=False)
    for data in (frame, partitioned(frame, 3), tmp_path / "table.csv"):
        tree = fit(data, frame.columns[-1])
        assert paths(tree.to_text().split("\n")) == paths(j48["tree"])
        assert (tree.n_leaves_, tree.n_nodes_) == (j48["leaves"], j48["size"])
        assert round(tree.score(data, frame.columns[-1]) * len(frame)) == j48["training_correct"]


@pytest.mark.parametrize("name", ["iris", "wine", "vote"])
def test_cross_validated_accuracy_is_near_j48(name):
    frame, j48 = weka(name)
    X, y, wanted = frame.iloc[:, :-1], frame.iloc[:, -1], j48["cv10_accuracy_mean"]
    folds = RepeatedStratifiedKFold(n_splits=10, n_repeats=5, random_state=0)
    scores = cross_val_score(dr.C45Classifier(), X, y, cv=folds, error_score="raise")
    assert 100 * scores.mean() == pytest.approx(wanted, abs=2)


def assert_same(tree, plain):
    assert outline(tree) == list(plain.outline())
    others = noisy_table(999, 60, 0.25).replace({"d": {"y": "unseen"}})
    expected = [plain.probabilities(row) for row in others.to_dict("records")]
    np.testing.assert_allclose(tree.predict_proba(others), expected, atol=1e-9)


@pytest.mark.parametrize("missing", [0, 0.15])
def test_against_a_plain_implementation(missing):
    raised = 0
    for seed in range(12):
        frame = noisy_table(seed, 250, missing, classes=2 + seed % 2)
        weights = 1 + np.random.default_rng(seed).random(250) if seed % 3 == 0 else None
        plain = PlainC45(frame, "label", weights)
        assert_same(fit(frame, weights=weights), plain)
        raised += plain.raised
    assert raised >= 3


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(12, 70), st.sampled_from([0, 0.3]), st.integers(1, 4))
def test_small_tables_and_other_settings(seed, rows, missing, min_cases):
    frame, prune = noisy_table(seed, rows, missing), seed % 2 == 0
    plain = PlainC45(frame, "label", min_cases=min_cases, prune=prune)
    assert_same(fit(frame, min_cases=min_cases, prune=prune), plain)


@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize("signal", [0.01, 0.1, 1])
def test_skipping_runs_misses_no_threshold(classes, signal):
    def entropy(counts):
        return xlogy(counts.sum(-1), counts.sum(-1)) - xlogy(counts, counts).sum(-1)

    for seed in range(20):
        rng = np.random.default_rng(seed)
        counts = np.eye(classes)[rng.integers(0, classes, 3000)] * rng.uniform(1, 40, (3000, 1))
        counts[:, 0] *= 1 + signal * np.sin(np.arange(3000) / 200) / 2
        counts[rng.integers(0, 3000, 20)] += 9
        left, total = counts.cumsum(0)[:-1], counts.sum(0)
        gains = (entropy(total) - entropy(left) - entropy(np.abs(total - left))) / np.log(2)
        allowed = np.minimum(left.sum(1), total.sum() - left.sum(1)) >= 25
        first, gain, _ = best_threshold(counts, 2)
        assert first == np.argmax(gains * allowed) + 1
        assert gain * total.sum() == pytest.approx(gains[int(first) - 1] - np.log2(allowed.sum()))


@pytest.mark.parametrize("task_rows", [None, 500])
def test_noise_with_many_categories_is_not_fitted(task_rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": rng.integers(0, 100, 3000).astype(str)})
    beside = frame.assign(flag=rng.random(3000) < 0.5, x=rng.integers(0, 3, 3000))
    weak = rng.random(3000) < 0.4 + 0.2 * beside["flag"]
    assert fit(beside, weak, prune=False, task_rows=task_rows).feature_importances_[0] == 0
    noise, real = rng.random(3000) < 0.5, frame["shop"].astype(int) % 2 == 0
    assert fit(frame, noise, prune=False, task_rows=task_rows).n_leaves_ == 1
    assert fit(frame, noise, prune=False, task_rows=task_rows, chance_check=False).n_leaves_ == 100
    assert fit(frame, real ^ (rng.random(3000) < 0.2), task_rows=task_rows).n_leaves_ == 100


@pytest.mark.parametrize("task_rows", [None, 2000])
@pytest.mark.parametrize(("classes", "weight"), [(12, 1), (2, 80)])
def test_noise_is_not_peeled_off_large_nodes(task_rows, classes, weight):
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(6000, 4)), rng.integers(0, classes, 6000)
    y, weights = np.where(X[:, 2] > 0.5, classes, noise), np.full(6000, weight)
    tree = fit(X, y, weights, task_rows=task_rows, prune=False)
    assert (tree.n_leaves_ < 6, tree.feature_importances_.argmax()) == (True, 2)
    assert fit(X, y, weights, chance_check=False, prune=False).depth_ > 30


def test_large_noisy_tables_are_pruned_harder():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=60_000)
    X = factor[:, None] + 2 * rng.normal(size=(len(factor), 12))
    y = factor + rng.logistic(size=len(factor)) > 1.5
    tree, classic = (
        fit(X[:40_000], y[:40_000], confidence=c, task_rows=20_000) for c in (None, 0.25)
    )
    assert 1 < tree.n_leaves_ < classic.n_leaves_ / 2
    held_out = X[40_000:], y[40_000:]
    assert tree.score(*held_out) > classic.score(*held_out)


def test_harder_pruning_keeps_a_rare_class():
    x = np.arange(50_000)
    assert fit(pd.DataFrame({"k": x < 5}), x < 5).n_leaves_ == 2


def test_the_binner_cuts_no_more_noise_than_the_tree():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2000, (10_000, 1))
    y = rng.integers(0, 50, len(x)) + 50 * (x[:, 0] >= 700)
    assert dr.GainRatioBinner().fit(x, y).cuts_[0].tolist() == [699.5]
    assert fit(x, y, prune=False).n_leaves_ == 2


def test_thresholds_from_counts():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 4, (12, 3)) + 9 * np.eye(3)[np.arange(12) // 4]
    gains = [
        information(counts.sum(0)) - information(counts[:i].sum(0)) - information(counts[i:].sum(0))
        for i in range(1, 12)
    ]
    first, gain = np.argmax(gains) + 1, max(gains) - np.log2(11)
    ratio = gain / information([counts[:first].sum(), counts[first:].sum()])
    assert best_threshold(counts, 2) == pytest.approx((first, gain / counts.sum(), ratio))
    assert best_threshold(np.ones((5, 2)), 2) == best_threshold(np.zeros((0, 2)), 2) == (0, 0, 0)


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("task_rows", [1, 150])
def test_levels_grow_what_a_task_grows(missing, task_rows):
    """With few values the bins are exact, so only raising and a threshold's place can differ."""
    frame = noisy_table(1, 900, missing).assign(w=np.arange(900) % 3 + 1)
    options = {"subtree_raising": False, "weights": "w"}
    whole, levels = (
        fit(frame, **options),
        fit(partitioned(frame, 3), task_rows=task_rows, **options),
    )
    assert whole.n_leaves_ == levels.n_leaves_ > 10
    complete = frame.dropna()
    np.testing.assert_allclose(levels.predict_proba(complete), whole.predict_proba(complete))


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("task_rows", [None, 150])
def test_every_kind_of_input_gives_one_tree(as_input, task_rows, monkeypatch):
    monkeypatch.setattr("dask_reduce.tree.c45.SAMPLE_ROWS", 200)
    frame = mixed_frame()
    frame.loc[::7, "label"] = None
    tree = fit(as_input(frame), task_rows=task_rows)
    expected = fit(partitioned(frame, 1), task_rows=task_rows)
    assert tree.n_leaves_ > 1
    assert (tree.to_text(), str(tree.rules_)) == (expected.to_text(), str(expected.rules_))
    if task_rows is None:
        assert tree.to_text() == fit(frame.dropna(subset="label")).to_text()


def test_a_shuffle_and_a_cluster_change_nothing(monkeypatch):
    data = partitioned(noisy_table(2, 2000, 0.1), 4)
    expected = fit(data, task_rows=700).to_text()
    monkeypatch.setattr("dask_reduce.tree.grow._DIRECT_CELLS", 0)
    assert fit(data, task_rows=700).to_text() == expected
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, processes=False, protocol="tcp://", **options) as cluster,
        Client(cluster),
    ):
        tree = fit(data, task_rows=700)
        assert tree.to_text() == expected
        assert (tree.predict(data).compute() == tree.predict(data.compute())).all()


def test_one_graph_a_level():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2, (4000, 3)), columns=list("abc"))
    frame["label"], graphs = frame @ [1, 2, 4], []
    with OnProgress(lambda labels, tasks: graphs.append(labels), lambda: None):
        assert fit(frame, task_rows=1500).n_leaves_ == 8
    stages = [labels & {"survey", "count", "grow"} for labels in graphs]
    assert stages == [{"survey"}, {"count"}, {"count"}, {"grow"}]


def test_binned_thresholds_are_refined_in_a_task():
    x = np.random.default_rng(0).normal(size=60_000)
    frame = pd.DataFrame({"x": x, "label": x > 0.123})
    assert fit(frame, task_rows=5000).score(frame, "label") > 1 - 3 / len(x)


def test_rare_values_beside_a_common_one(monkeypatch):
    monkeypatch.setattr("dask_reduce.tree.c45.SAMPLE_ROWS", 20)
    x = np.zeros(20_000)
    x[:30], x[-30:] = -5, 5
    frame = pd.DataFrame({"x": x, "label": np.sign(x)})
    assert fit(frame, task_rows=1000).score(frame, "label") == 1


def test_missing_values_under_many_branches():
    rng = np.random.default_rng(0)
    shop, x = rng.integers(0, 40, 6000), rng.integers(0, 4, 6000)
    frame = pd.DataFrame({"shop": np.where(rng.random(6000) < 0.3, np.nan, shop), "x": x})
    frame["label"] = (shop % 2 == 0) & (x > 0)
    options = {"categorical": "shop", "subtree_raising": False}
    levels, whole = fit(frame, task_rows=3000, **options), fit(frame, **options)
    assert levels.n_leaves_ > 40
    np.testing.assert_allclose(levels.predict_proba(frame), whole.predict_proba(frame))


def test_a_deep_tree(tmp_path, ax):
    x = np.arange(25 * 1200)
    frame = pd.DataFrame({"x": x, "label": x // 25 % 2})
    tree = fit(frame)
    assert tree.depth_ > sys.getrecursionlimit()
    tree.save(tmp_path / "tree.json")
    loaded = dr.load(tmp_path / "tree.json")
    assert loaded.score(frame, "label") == 1
    assert loaded.to_text().count("\n") == 2 * 1200 - 3
    np.testing.assert_allclose(loaded.predict_proba(pd.DataFrame({"x": [np.nan]})), 0.5)
    assert loaded.plot_tree(ax).texts


@pytest.mark.parametrize("task_rows", [None, 3000])
def test_identifiers(task_rows):
    frame = noisy_table(0, 10_000)
    named = frame.assign(id=[f"row {i}" for i in range(10_000)])
    tree = fit(partitioned(named, 3), task_rows=task_rows)
    assert tree.skipped_columns_ == ["id"]
    assert tree.to_text() == fit(frame, task_rows=task_rows).to_text()
    few = fit(named[:4000], task_rows=task_rows)
    assert (few.skipped_columns_, few.feature_importances_[-1]) == ([], 0)


@pytest.mark.parametrize("task_rows", [None, 100])
def test_max_depth(task_rows):
    frame = noisy_table(0, 1000)
    depths = [fit(frame, max_depth=d, task_rows=task_rows, prune=False).depth_ for d in (1, 2, 4)]
    assert depths == [1, 2, 4]


@pytest.mark.parametrize("task_rows", [None, 100])
def test_weights_are_repeats(task_rows):
    frame, weights = noisy_table(3, 400), np.random.default_rng(0).integers(0, 4, 400)
    options = {"subtree_raising": False, "task_rows": task_rows}
    expected = fit(frame.loc[frame.index.repeat(weights)], **options).predict_proba(
        frame[weights > 0]
    )
    lazy = partitioned(frame.assign(w=weights), 3)
    for tree in (
        fit(frame, weights=weights, **options),
        fit(lazy, weights="w", **options),
        fit(lazy.drop(columns=["w", "label"]), lazy["label"], lazy["w"], **options),
        fit(lazy.drop(columns=["w", "label"]), frame["label"].tolist(), lazy["w"], **options),
    ):
        np.testing.assert_allclose(tree.predict_proba(frame[weights > 0]), expected)
    assert outline(fit(frame, weights=np.full(400, 1 / 400))) == outline(fit(frame))


def test_importances_are_shares_of_the_gain():
    frame = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "c": 7, "label": list("xxyz")})
    tree = fit(pd.concat([frame] * 10))
    assert tree.feature_importances_ == pytest.approx([2 / 3, 1 / 3, 0])


def test_data_that_changes_between_passes_is_refused():
    calls = iter(range(100))

    def part(_):
        return noisy_table(next(calls), 500)

    data = dask.dataframe.from_map(part, [0], meta=noisy_table(0, 0))
    with pytest.raises(dr.SourceChangedError):
        fit(data, task_rows=50)
