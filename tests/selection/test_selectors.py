import itertools
import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import ROOT, computed, mixed_frame, no_compute, partitioned

import dask_reduce as dr

SELECTORS = [dr.FeatureFilter("anova", 2), dr.SubsetSelector(2), dr.RedundancyFilter(0.6)]
EXACT = ["scatter", "wilks", "correlation", "bhattacharyya", "divergence"]
SEARCHES = ["forward", "backward", "floating", "exhaustive", "mrmr"]
each_selector = pytest.mark.parametrize("selector", SELECTORS, ids=lambda s: type(s).__name__)


def planted(rows=3000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 6)), columns=["n0", "a", "n1", "b", "c", "n2"])
    amount = frame["a"] + 0.8 * frame["b"] - 0.7 * frame["c"] + 0.3 * rng.normal(size=rows)
    return frame.assign(copy=1 - 3 * frame["a"], one=7.0), amount


def three_classes(seed):
    rng = np.random.default_rng(seed)
    label = rng.choice(3, 300, p=[0.5, 0.3, 0.2])
    values = rng.normal(size=(300, 6)) * rng.uniform(0.7, 1.4, (3, 6))[label]
    values = (values + rng.normal(size=(3, 6))[label] / 2) @ rng.normal(size=(6, 6))
    return pd.DataFrame(values), label


def by_definition(criterion, values, label):
    groups = [values[label == k] for k in np.unique(label)]
    within = sum(np.atleast_2d(np.cov(g.T)) * (len(g) - 1) for g in groups)
    total = np.atleast_2d(np.cov(values.T)) * (len(values) - 1)
    inv, det = np.linalg.inv, np.linalg.det
    if criterion == "scatter":
        return np.trace(inv(within) @ (total - within))
    if criterion == "wilks":
        return -np.log(det(within) / det(total))
    if criterion == "correlation":
        return np.sqrt(np.trace(inv(total) @ (total - within)) / (len(groups) - 1))
    distances, weights = [], []
    for first, second in itertools.combinations(groups, 2):
        a, b = np.atleast_2d(np.cov(first.T)), np.atleast_2d(np.cov(second.T))
        gap, mixed = first.mean(axis=0) - second.mean(axis=0), (a + b) / 2
        if criterion == "bhattacharyya":
            unlike = np.log(det(mixed) / np.sqrt(det(a) * det(b)))
            distances.append(gap @ inv(mixed) @ gap / 8 + unlike / 2)
        else:
            unlike = np.trace(inv(a) @ b + inv(b) @ a) - 2 * len(a)
            distances.append((gap @ (inv(a) + inv(b)) @ gap + unlike) / 2)
        weights.append(len(first) * len(second))
    return np.average(distances, weights=weights)


@parametrize_with_checks([dr.FeatureFilter(), dr.SubsetSelector(), dr.RedundancyFilter()])
def test_scikit_learns_contract(estimator, check):
    check(estimator)


@each_selector
def test_each_kind_of_input_gives_the_same(selector, as_input):
    frame = mixed_frame()
    fitted = clone(selector).fit(data := as_input(frame), "label")
    assert fitted.selected_ == clone(selector).fit(frame, "label").selected_
    assert 0 < len(fitted.selected_) < 4
    assert list(computed(fitted.transform(data))) == [*fitted.selected_, "city", "label"]
    assert list(fitted.get_feature_names_out()) == [*fitted.selected_, "city"]


@each_selector
def test_plans_and_laziness(selector, tmp_path):
    frame = mixed_frame()
    lazy = dd.from_pandas(frame, npartitions=2)
    fitted = clone(selector).fit(lazy.drop(columns="label"), lazy["label"])
    fitted.save(tmp_path / "plan.json")
    (table,) = {"scores_", "path_", "dropped_"} & set(vars(fitted))
    for path in (
        tmp_path / "plan.json",
        ROOT / f"tests/base/format_1/{type(fitted).__name__}.json",
    ):
        loaded = dr.load(path)
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(fitted, table))
        with no_compute():
            result = loaded.transform(lazy)
        assert list(result.columns) == [*fitted.selected_, "city", "label"]
    with pytest.raises(dr.ColumnError):
        fitted.transform(frame.drop(columns=fitted.selected_[0]))
    plan = json.loads((tmp_path / "plan.json").read_text())
    plan["fitted"]["selected"] = ["stranger"]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(dr.PlanError):
        dr.load(tmp_path / "plan.json")


@each_selector
def test_arrays_in_a_pipeline_and_no_rows(selector):
    frame, amount = planted()
    model = make_pipeline(clone(selector), LogisticRegression()).fit(frame.to_numpy(), amount > 0)
    assert model.score(frame.to_numpy(), amount > 0) > 0.7
    assert model[0].get_support(indices=True).tolist() == model[0].selected_
    with pytest.raises(dr.DataError, match="no rows"):
        clone(selector).fit(partitioned(mixed_frame(0), 2), "label")


def test_filtering_by_count_and_threshold(tmp_path):
    frame, amount = planted()
    frame = frame.drop(columns="copy").assign(perfect=(amount > 0) * 1.0)

    def kept(*options):
        return dr.FeatureFilter("t_test", *options).fit(frame, amount > 0)

    assert kept().selected_ == kept(None, 5).selected_ == ["a", "b", "c", "perfect"]
    assert kept(2, 5).selected_ == ["a", "perfect"]
    kept().save(tmp_path / "plan.json")
    assert dr.load(tmp_path / "plan.json").scores_["score"].iloc[0] == np.inf
    assert len(dr.FeatureFilter("entropy", 3).fit(frame).selected_) == 3
    with pytest.raises(dr.DataError, match="No feature reaches"):
        dr.FeatureFilter(threshold=9).fit(frame, amount)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("criterion", EXACT)
def test_searches_equal_their_definitions(criterion, seed):
    frame, label = three_classes(seed)
    data = partitioned((frame + 1e6).assign(y=label), 1 + 2 * seed)

    def score(subset):
        return by_definition(criterion, frame[list(subset)].to_numpy(), label)

    def path(search, size):
        return dr.SubsetSelector(size, search, criterion).fit(data, "y").path_

    best, forward, backward = path("exhaustive", None), path("forward", 6), path("backward", 1)
    grown, shrunk = [], list(range(6))
    for size in range(1, 7):
        winner = max(itertools.combinations(range(6), size), key=score)
        assert best.loc[size].tolist() == [pytest.approx(score(winner), rel=1e-5), winner]
        grown = max(([*grown, i] for i in range(6) if i not in grown), key=score)
        assert forward.loc[size].tolist() == [pytest.approx(score(grown), rel=1e-5), tuple(grown)]
        assert backward.loc[7 - size, "features"] == tuple(shrunk)
        if size < 6:
            shrunk = max(itertools.combinations(shrunk, 6 - size), key=score)


def test_floating_undoes_a_greedy_choice():
    frame, _ = planted()
    amount = frame["a"] + frame["b"]
    frame = frame[["a", "b", "n0"]].assign(near=amount + frame["n1"] / 2)
    assert "near" in dr.SubsetSelector(2, "forward").fit(frame, amount).selected_
    assert dr.SubsetSelector(2, "floating").fit(frame, amount).selected_ == ["a", "b"]


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("criterion", [*EXACT, "inconsistency"])
def test_informative_redundant_and_noise_columns_are_told_apart(criterion, search):
    frame, amount = planted()
    selector = dr.SubsetSelector(None, search, criterion).fit(frame, amount > 0)
    assert {"a" if name == "copy" else name for name in selector.selected_} == {"a", "b", "c"}
    assert len(selector.selected_) == 3


@pytest.mark.parametrize("criterion", ["scatter", "wilks", "correlation", LinearRegression()])
def test_a_measured_target(criterion):
    frame, amount = planted(600)
    selector = dr.SubsetSelector(criterion=criterion).fit(partitioned(frame, 3), amount)
    assert selector.selected_ == ["a", "b", "c"]
    share = LinearRegression().fit(kept := frame[["a", "b", "c"]], amount).score(kept, amount)
    exact = {"scatter": share / (1 - share), "wilks": -np.log(1 - share), "correlation": share**0.5}
    tolerance = 1e-6 if criterion in exact else 0.01
    assert selector.score_ == pytest.approx(exact.get(criterion, share), rel=tolerance)


@pytest.mark.parametrize("criterion", ["scatter", "divergence"])
def test_gaps_take_the_mean_and_rows_without_a_target_go(criterion, small_tasks):
    frame, label = three_classes(0)
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.1)
    frame.loc[(label == 2) & (frame.index < 200), 0] = np.nan
    target = pd.Series(label).mask(frame.index % 7 == 0)
    known = frame[target.notna()]
    expected = by_definition(criterion, known.fillna(known.mean()).to_numpy(), target.dropna())
    data = partitioned(frame.assign(y=target), 4)
    assert dr.SubsetSelector(6, criterion=criterion).fit(data, "y").score_ == pytest.approx(
        expected
    )


def test_a_column_constant_in_one_class_does_not_outweigh_the_others():
    frame, amount = planted()
    frame["stray"] = (frame.index == amount.idxmax()) * 1.0
    assert dr.SubsetSelector(1, criterion="divergence").fit(frame, amount > 0).selected_ == ["a"]


def test_inconsistency_finds_an_interaction_and_no_identifier():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.choice(["u", "v"], (2000, 4)), columns=list("abcd"))
    frame = frame.assign(id=frame.index.astype(str), many=(frame.index // 6).astype(str))
    selector = dr.SubsetSelector(None, "exhaustive", "inconsistency", sample_rows=1500)
    selector.fit(partitioned(frame, 3), frame["b"] == frame["d"])
    assert selector.path_.loc[2].tolist() == [1, ("b", "d"), 0, 0, 1500]
    assert selector.selected_ == ["b", "d"]


def test_inconsistency_with_a_rare_class_takes_no_noise():
    frame, amount = planted(6000)
    frame["many"] = np.random.default_rng(1).integers(0, 200, 6000).astype(str)
    selector = dr.SubsetSelector(criterion="inconsistency").fit(frame, amount > 1.5)
    assert selector.selected_ == ["a", "b", "c"]
    cells = frame[["a", "b", "c"]].apply(pd.qcut, q=5, labels=False).assign(y=amount > 1.5)
    majorities = cells.value_counts().groupby(["a", "b", "c"]).max().sum()
    assert selector.path_.loc[3, "inconsistency"] == pytest.approx(1 - majorities / 6000)


def test_an_estimator_as_the_criterion(tmp_path, ax):
    frame, amount = planted(900)
    frame.loc[::50, "b"] = np.nan
    selector = dr.SubsetSelector(3, criterion=GaussianNB(), scoring="roc_auc", sample_rows=600)
    assert selector.fit(frame, amount > 0).selected_ == ["a", "b", "c"]
    assert set(selector.path_["sample_rows"]) == {600}
    assert selector.plot_path(ax).lines[1].get_xydata().tolist() == [[3, selector.score_]]
    with pytest.raises(dr.PlanError, match="your own estimator"):
        selector.save(tmp_path / "plan.json")


def test_a_search_reads_once():
    (frame, amount), reads = planted(), []
    frame["y"] = (amount > 0).astype(int)
    data = dd.from_map(lambda i: reads.append(i) or frame[i::2], range(2), meta=frame[:0])
    dr.SubsetSelector(4, "floating").fit(data, "y")
    assert sorted(reads) == [0, 1]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (dr.SubsetSelector(search="exhaustive"), "1,048,576 subsets"),
        (dr.SubsetSelector(search="backward", criterion="wilks"), "at most 128"),
        (dr.SubsetSelector(500), "only 200"),
        (dr.SubsetSelector(search="random"), "search must be"),
        (dr.SubsetSelector(criterion="trace"), "must be one of"),
        (dr.SubsetSelector(tolerance=2), "tolerance"),
        (dr.FeatureFilter(threshold="high"), "threshold"),
        (dr.RedundancyFilter(0), "threshold"),
    ],
)
def test_refusals_come_before_any_read(selector, message):
    with no_compute(), pytest.raises(dr.ReduceError, match=message):
        selector.fit(np.eye(200), np.arange(200) % 2)


def test_the_more_useful_of_correlated_columns_survives():
    frame, _ = planted()
    frame = frame.drop(columns="copy").assign(better=-frame["a"] - frame["b"] / 5)
    data = partitioned(frame.assign(y=frame["a"] + frame["b"] > 0), 3)
    r = pytest.approx(frame["a"].corr(frame["better"]))
    assert dr.RedundancyFilter().fit(data, "y").dropped_.to_records().tolist() == [
        ("a", "better", r)
    ]
    assert dr.RedundancyFilter().fit(frame).dropped_.to_records().tolist() == [("better", "a", r)]


def test_what_is_not_redundant():
    frame, _ = planted()
    a, b, code = frame["a"], frame["b"], 999_999 * (frame.index % 100 == 0)
    chain = pd.DataFrame({"first": a, "middle": a + b / 4, "last": a + b / 2})
    assert dr.RedundancyFilter().fit(chain).selected_ == ["first", "last"]
    assert dr.RedundancyFilter().fit(pd.DataFrame({"a": a + code, "b": b + code})).dropped_.empty
    gaps = pd.DataFrame({"early": a[:2000], "late": a[1000:], "less": a[:1500]})
    assert dr.RedundancyFilter(1).fit(gaps).dropped_["survivor"].to_dict() == {"less": "early"}


def test_separability_equals_its_definition(as_input):
    frame, label = three_classes(0)
    frame.columns = list("abcdef")
    data = as_input(frame.assign(y=label))
    with no_compute():
        graph = dr.separability(data, "y")
    found, groups = graph.compute(), frame.assign(y=label).groupby("y")
    pd.testing.assert_frame_equal(found.means, groups.mean())
    pd.testing.assert_frame_equal(found.covariances, groups.cov())
    pd.testing.assert_frame_equal(found.total, frame.cov(ddof=0))
    pd.testing.assert_frame_equal(found.between, groups.transform("mean").cov(ddof=0))
    pd.testing.assert_frame_equal(found.within + found.between, found.total)
    expected = {name: by_definition(name, frame.to_numpy(), label) for name in EXACT}
    expected |= {"trace_within": np.trace(found.within), "trace_between": np.trace(found.between)}
    expected |= {"det_within": np.linalg.det(found.within), "det_between": 0}
    expected["det_ratio"] = expected["det_within"] / np.linalg.det(found.total)
    assert found.criteria.to_dict() == pytest.approx(expected, rel=1e-5)
    two = by_definition("divergence", frame[label != 1].to_numpy(), label[label != 1])
    assert found.pairs.loc[(0, 2), "divergence"] == pytest.approx(two, rel=1e-5)
    near = NearestNeighbors().fit(frame / frame.std()).kneighbors(return_distance=False)
    agree = pd.Series((label[near] == label[:, None]).sum(axis=1) >= 3)
    assert found.neighbour_agreement == agree.mean()
    assert found.classes["neighbour_agreement"].tolist() == agree.groupby(label).mean().tolist()
    assert (found.rank, found.rows_per_feature, found.sample_rows) == (6, 50, 300)
    assert "is enough" in repr(found)


def test_singular_scatter_matrices():
    frame, label = three_classes(1)
    plain = dr.separability(frame, label).compute()
    found = dr.separability(frame.assign(sum=frame[0] + frame[1], one=1), label).compute()
    assert found.criteria[EXACT].tolist() == pytest.approx(plain.criteria[EXACT], rel=1e-4)
    assert (found.rank, found.criteria["det_within"]) == (6, 0)
    assert "singular" in found.advice
    few = dr.separability(frame[:6], ["a", "a", "b", "b", "c", None]).compute()
    assert np.isfinite(few.criteria).all()
    assert few.classes["rows"].to_dict() == {"a": 2, "b": 2, "c": 1}
    assert "too few" in few.advice


def test_best_combinations_equal_brute_force(as_input):
    frame, amount = planted(400)
    frame = frame.drop(columns=["copy", "one"])
    data = as_input(frame.assign(y=amount))
    with no_compute():
        graph = dr.best_combinations(data, "y", top=3)

    def score(names):
        return LinearRegression().fit(x := frame[list(names)], amount).score(x, amount) ** 0.5

    for size, found in graph.compute().groupby("size"):
        best = sorted(itertools.combinations(frame, size), key=score, reverse=True)[:3]
        assert found["features"].tolist() == best
        assert found["score"].tolist() == pytest.approx([*map(score, best)])
        gain = score(best[0]) - max(map(score, itertools.combinations(best[0], size - 1)))
        assert found["gain"].iloc[0] == pytest.approx(gain)


@pytest.mark.parametrize("target", ["y", "label", "city"])
def test_single_columns_agree_with_the_ranking(target):
    frame = mixed_frame()
    found = dr.best_combinations(frame, target, 1, ["row", "n"]).compute()
    ranked = dr.rank_features(frame, target, "correlation", ["row", "n"]).compute()
    assert found["p_value"].tolist() == pytest.approx(ranked["p_value"].tolist())


@pytest.mark.parametrize("measured", [False, True])
def test_combinations_within_subgroups(measured):
    frame, _ = planted()
    frame["shop"] = np.array(["north", "south", None, "closed"])[frame.index % 4]
    amount = np.where(frame["shop"] == "north", frame["n0"] + frame["b"], frame["c"] - frame["n2"])
    amount[frame["shop"] == "closed"] = 0
    frame["y"] = amount if measured else amount > 0
    found = dr.best_combinations(partitioned(frame, 5), "y", 2, by="shop", top=1).compute()
    assert found.index.fillna("none").tolist() == ["north", "south", "none"]
    assert found["features"].tolist() == [("n0", "b"), ("c", "n2"), ("c", "n2")]
    alone = dr.best_combinations(frame[frame["shop"] == "south"], "y", 2, top=1).compute()
    assert found.loc["south", "score"] == pytest.approx(alone["score"].item())


def test_too_many_combinations_are_refused():
    with pytest.raises(dr.LimitError, match="combinations"):
        dr.best_combinations(np.eye(400), np.arange(400))


@pytest.mark.parametrize("criterion", ["bhattacharyya", "divergence"])
def test_sparse_and_wild_noise_does_not_win_by_its_spread(criterion):
    rng = np.random.default_rng(0)
    label = rng.random(5000) < 0.5
    wild = rng.lognormal(0, 2, (5000, 6))
    frame = pd.DataFrame(wild * (rng.random(wild.shape) < [0.002] * 4 + [1, 1])).add_prefix("n")
    frame["shifted"] = rng.normal(size=5000) + 0.7 * label
    frame["wider"] = rng.standard_t(4, 5000) * (1 + 2 * label)
    frame = frame.assign(copy=2 * frame["n0"], one=1)
    selector = dr.SubsetSelector(criterion=criterion).fit(partitioned(frame, 3), label)
    assert selector.selected_ == ["shifted", "wider"]
    alone = dr.SubsetSelector(1, criterion=criterion, columns=["shifted", "n0", "n4", "copy"])
    assert alone.fit(frame, label).score_ == pytest.approx(
        by_definition(criterion, frame[["shifted"]].to_numpy(), label)
    )


def test_the_automatic_size_keeps_weak_features():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2000, 30))
    label = 0.15 * values[:, :10].sum(axis=1) + rng.normal(size=2000) > 0
    selected = dr.SubsetSelector().fit(values, label).selected_
    assert len(selected) >= 9
    assert max(selected) < 10


def test_mrmr_takes_a_constant_last():
    frame, amount = planted()
    frame = frame[["one", "a"]].assign(near=frame["a"] + frame["n0"] / 2)
    assert dr.SubsetSelector(2, "mrmr").fit(frame, amount).selected_ == ["a", "near"]


def test_huge_integers_can_be_redundant():
    frame, _ = planted()
    near = (100 * frame["a"] + frame["b"]).astype(int) + 2**62
    assert dr.RedundancyFilter().fit(frame[["a"]].assign(near=near)).selected_ == ["a"]
