import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.metrics import mutual_info_score
from support import SHAPES, by_groups, mixed_frame, partitioned
from weka import weka

import dask_reduce as dr
from dask_reduce.engine.scan import summarize
from dask_reduce.summaries.histograms import ClassPoints

BY_COLUMN = [dr.MDLPBinner(), dr.GainRatioBinner(), dr.ChiMergeBinner(), dr.CAIMBinner()]
WHOLE_TABLE = [dr.BMICBinner(), dr.FishSwarmBinner()]
each_binner = pytest.mark.parametrize("binner", BY_COLUMN + WHOLE_TABLE, ids=repr)
labelled_columns = st.lists(
    st.tuples(st.integers(0, 12), st.integers(0, 3)), min_size=1, max_size=50
)


def planted(rows, noise_columns=0, flipped=0.0):
    rng = np.random.default_rng(rows)
    frame = pd.DataFrame(rng.normal(size=(rows, noise_columns))).add_prefix("noise")
    x = rng.random(rows)
    label = np.digitize(x, [0.3, 0.55])
    return frame.assign(
        x=x, label=np.where(rng.random(rows) < flipped, rng.integers(0, 3, rows), label)
    )


def in_steps(pairs):
    """Long enough runs of a class for cuts to pay."""
    x, label = np.array(pairs * 3).T
    return x, np.where(label == 3, x // 5, label * (x % 2))


def counts_of(x, label):
    table = pd.crosstab(x, label)
    return table.to_numpy(), (table.index[1:] + table.index[:-1]).to_numpy() / 2


@each_binner
@pytest.mark.parametrize("noise_columns", [0, 30])
@pytest.mark.parametrize(("rows", "parts"), [(1500, 1), (1500, 5), (60_000, 3)])
def test_planted_cuts_are_found(binner, noise_columns, rows, parts):
    fitted = clone(binner).fit(partitioned(planted(rows, noise_columns), parts), "label")
    cuts = fitted.cuts_["x"]
    if isinstance(binner, dr.FishSwarmBinner) and rows > 8192:
        # Its spare cut fences off a cell with both classes, which would spoil a whole bin's degree.
        cuts = cuts[np.diff(cuts, prepend=0) > 0.002]
    np.testing.assert_allclose(cuts, [0.3, 0.55], atol=0.003)


@each_binner
@pytest.mark.parametrize("noise_columns", [0, 30])
def test_planted_cuts_are_found_under_wrong_labels(binner, noise_columns):
    cuts = clone(binner).fit(planted(3000, noise_columns, 0.1), "label").cuts_["x"]
    assert np.abs(cuts[:, None] - [0.3, 0.55]).min(axis=0).max() < 0.01
    assert len(cuts) <= 3 or isinstance(binner, dr.BMICBinner)


@pytest.mark.parametrize("binner", BY_COLUMN[:3], ids=repr)
@pytest.mark.parametrize("share", [0.5, 0.01])
def test_the_summarys_error_is_not_taken_for_a_signal(binner, share):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: shape(rng, 400_000) for name, shape in SHAPES.items()})
    fitted = clone(binner).fit(frame, rng.random(400_000) < share)
    assert sum(map(len, fitted.cuts_.values())) <= 1


@pytest.mark.parametrize("binner", BY_COLUMN[:3], ids=repr)
@pytest.mark.parametrize("order", ["label", "x"])
def test_files_of_unlike_class_shares_make_no_cuts_and_hide_none(binner, order):
    rng = np.random.default_rng(0)
    x, noise, luck = rng.random((3, 1_000_000))
    label = np.where((x > 0.5) & (x < 0.502), 3, np.floor(luck * np.where(x > 0.8, 3, 2)))
    frame = pd.DataFrame({"x": x, "noise": noise, "label": label}).sort_values(order)
    cuts = clone(binner).fit(partitioned(frame, 4), "label").cuts_
    assert np.abs(cuts["x"][:, None] - [0.5, 0.502, 0.8]).min(axis=0).max() < 0.001
    assert len(cuts["x"]) <= 4  # a few rows of the band may be pooled past its edge
    assert len(cuts["noise"]) == 0


@pytest.mark.parametrize("binner", WHOLE_TABLE, ids=repr)
def test_files_sorted_by_class_give_whole_table_methods_no_false_cuts(binner):
    binner = clone(binner).set_params(sample_rows=1)  # so that only the class counts decide
    x, noise, luck = np.random.default_rng(0).random((3, 1_000_000))
    frame = pd.DataFrame({"x": x, "noise": noise, "label": luck < np.where(x > 0.8, 0.9, 0.2)})
    cuts = binner.fit(partitioned(frame.sort_values("label"), 4), "label").cuts_
    np.testing.assert_allclose(cuts["x"], [0.8], atol=0.002)
    assert len(cuts["noise"]) == 0


def test_caim_has_a_bin_for_each_class_beyond_the_exact_values():
    rng = np.random.default_rng(0)
    cuts = dr.CAIMBinner().fit(rng.random((50_000, 1)), rng.integers(0, 40, 50_000)).cuts_[0]
    assert len(cuts) >= 39


def test_a_narrow_band_of_a_rare_class_keeps_its_bin():
    x = np.random.default_rng(0).random(300_000)
    cuts = dr.MDLPBinner().fit(x[:, None], (x > 0.5) & (x < 0.502)).cuts_[0]
    np.testing.assert_allclose(cuts[[0, -1]], [0.5, 0.502], atol=0.001)


@pytest.mark.parametrize("shape", [*SHAPES, "few integers"])
@pytest.mark.parametrize("classes", [3, 40])
def test_class_counts_are_within_the_stated_error(shape, classes):
    rng = np.random.default_rng(0)
    x = SHAPES.get(shape, lambda rng, n: rng.poisson(9, n))(rng, 70_000)
    label = (stats.rankdata(x, "ordinal") // 3000 + rng.integers(0, 2, len(x))) % classes
    data = dr.read(partitioned({"x": x, "label": label}, 3))
    (summary,) = summarize(data, ClassPoints(["x"], "label")).compute()
    points = summary.state("x").points()
    np.testing.assert_array_equal(points.classes.sum(axis=1), points.weights)
    for slot, value in enumerate(summary.groups.keys[0].to_pylist()):
        truth = np.sort(x[label == value]).searchsorted(points.values, "right")
        assert np.abs(points.classes[:, slot].cumsum() - truth).max() <= 2 * points.error


@pytest.mark.parametrize("name", ["iris", "wine", "weather"])
@pytest.mark.parametrize("parts", [1, 4])
def test_mdl_cuts_equal_wekas(name, parts):
    frame, expected = weka(name)
    cuts = dr.MDLPBinner().fit(partitioned(frame, parts), frame.columns[-1]).cuts_
    assert {name: found.tolist() for name, found in cuts.items()} == expected["mdl_cut_points"]


def entropy(label):
    return stats.entropy(np.unique(label, return_counts=True)[1], base=2)


def naive_cuts(x, label, accepts, least=lambda label: 1):
    distinct = np.unique(x)
    cuts = [
        c for c in (distinct[1:] + distinct[:-1]) / 2 if min(sum(x < c), sum(x > c)) >= least(label)
    ]
    gains = [mutual_info_score(x < cut, label) / np.log(2) for cut in cuts]
    if not cuts:
        return []
    cut = cuts[np.argmax(np.round(gains, 10))]
    if not accepts(max(gains), len(cuts), label, label[x < cut], label[x > cut]):
        return []
    left, right = (naive_cuts(x[side], label[side], accepts, least) for side in (x < cut, x > cut))
    return [*left, cut, *right]


@given(labelled_columns)
def test_mdlp_follows_its_definition(pairs):
    def pays(gain, cuts, *parts):
        whole, left, right = (len(set(part)) * entropy(part) for part in parts)
        delta = np.log2(3 ** len(set(parts[0])) - 2) - (whole - left - right)
        return gain > 1e-9 and gain > (np.log2(len(parts[0]) - 1) + delta) / len(parts[0])

    x, label = in_steps(pairs)
    assert dr.MDLPBinner().fit(x[:, None], label).cuts_[0].tolist() == naive_cuts(x, label, pays)


@given(labelled_columns)
def test_gain_ratio_follows_its_definition(pairs):
    x, label = in_steps(pairs)
    expected = naive_cuts(
        x,
        label,
        lambda gain, cuts, whole, *halves: gain - np.log2(cuts) / len(whole) > 1e-6,
        lambda part: np.clip(0.1 * len(part) / len(set(label)), 2, 25) - 1e-6,
    )
    assert dr.GainRatioBinner().fit(x[:, None], label).cuts_[0].tolist() == expected


@pytest.mark.parametrize("seed", range(20))
def test_chi_merge_follows_its_definition(seed):
    def chi_square(table):
        expected = stats.contingency.expected_freq(table)
        return ((table - expected) ** 2 / np.maximum(expected, 0.5)).sum().round(9)

    rng = np.random.default_rng(seed)
    x = rng.integers(0, 25, 300)
    label, most = (x // 7 * (rng.random(300) < 0.4) + rng.integers(0, 2, 300)) % 3, 2 + seed
    counts, cuts = map(list, counts_of(x, label))
    while cuts:
        tests = [chi_square(np.array(pair)) for pair in itertools.pairwise(counts)]
        if min(tests) > stats.chi2.isf(0.1, 2) and len(counts) <= most:
            break
        i = np.argmin(tests)
        counts[i : i + 2] = [counts[i] + counts[i + 1]]
        del cuts[i]
    assert dr.ChiMergeBinner(most, alpha=0.1).fit(x[:, None], label).cuts_[0].tolist() == cuts


@given(labelled_columns)
def test_caim_follows_its_definition(pairs):
    def caim(cuts):
        starts = [0, *candidates.searchsorted(sorted(cuts)) + 1] if cuts else [0]
        bins = np.add.reduceat(counts, starts)
        return (bins.max(axis=1) ** 2 / bins.sum(axis=1)).mean().round(9)

    x, label = in_steps(pairs)
    (counts, candidates), cuts = counts_of(x, label), []
    while waiting := [cut for cut in candidates if cut not in cuts]:
        best = max(waiting, key=lambda cut: caim([*cuts, cut]))
        if len(cuts) + 1 >= counts.shape[1] and caim([*cuts, best]) <= caim(cuts):
            break
        cuts.append(best)
    assert caim([*dr.CAIMBinner().fit(x[:, None], label).cuts_[0]]) == caim(cuts)


@pytest.mark.parametrize(
    ("minority", "expected"),
    [(0, [4.5, 6.5, 11.5]), (3, [11.5]), (0.1, [4.5, 6.5, 11.5]), (0.2, [11.5]), (0.3, [])],
)
def test_bmic_merges_labels_and_minorities(minority, expected):
    # Value 9 is critical: it has both classes, and goes with its majority.
    x, label = [*range(16), 9, 9], list("aaaaabbaaaaabbbb" + "ab")
    binner = dr.BMICBinner(minority=minority, tolerance=1).fit(np.array(x)[:, None], label)
    assert binner.cuts_[0].tolist() == expected


@pytest.mark.parametrize("seed", range(8))
def test_bmic_restores_the_cut_that_lowers_inconsistency_most(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(0, 9, (120, 3)), columns=list("abc")).astype(float)
    frame["label"] = (frame["a"] > 5) ^ (frame["b"] > 2) ^ (rng.random(120) < 0.1)
    frame.loc[::13, "a"] = np.nan

    def outvoted(cuts):
        return by_groups(dr.FixedBinner(cuts).fit_transform(frame), "label").outvoted

    before = dr.BMICBinner(tolerance=1).fit(frame, "label")
    excess = before.consistency_.outvoted - by_groups(frame, "label").outvoted
    after = dr.BMICBinner(tolerance=(excess - 0.5) / 120).fit(frame, "label")
    best = min(
        outvoted(before.cuts_ | {name: np.union1d(before.cuts_[name], cut)})
        for name, cut in itertools.product("abc", np.arange(8) + 0.5)
    )
    if best < before.consistency_.outvoted:
        assert after.consistency_.outvoted == outvoted(after.cuts_) == best
    strict = dr.BMICBinner(tolerance=0).fit(partitioned(frame, 3), "label")
    assert strict.raw_consistency_ == by_groups(frame, "label")
    assert outvoted(strict.cuts_) == strict.raw_consistency_.outvoted


@pytest.mark.parametrize("binner", WHOLE_TABLE, ids=repr)
def test_a_search_on_a_sample_is_scored_on_all_rows(binner, tmp_path):
    frame = planted(30_000, 7, 0.2)
    fitted = clone(binner).set_params(sample_rows=3000).fit(partitioned(frame, 3), "label")
    fitted.save(tmp_path / "plan.json")
    loaded = dr.load(tmp_path / "plan.json")
    assert loaded.sample_rows_ == 3000
    assert loaded.consistency_ == by_groups(fitted.transform(frame), "label")
    if isinstance(binner, dr.BMICBinner):
        assert loaded.raw_consistency_.inconsistency == 0
        assert loaded.consistency_.inconsistency <= 0.01


@pytest.mark.parametrize("binner", WHOLE_TABLE, ids=repr)
def test_cuts_that_matter_only_together(binner):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 20, (2000, 2)), columns=["a", "b"])
    fitted = clone(binner).fit(frame, (frame["a"] >= 10) ^ (frame["b"] >= 10))
    assert fitted.consistency_.inconsistency == 0
    assert all(9.5 in cuts for cuts in fitted.cuts_.values())


def test_the_swarm_is_seeded_and_keeps_its_history():
    frame = load_iris(as_frame=True).frame
    first, again, other = (
        dr.FishSwarmBinner(random_state=seed).fit(partitioned(frame, parts), "target")
        for seed, parts in ((1, 1), (1, 4), (2, 1))
    )
    np.testing.assert_equal(first.cuts_, again.cuts_)
    for binner in (first, other):
        start = dr.QuantileBinner(4).fit_transform(frame, "target")
        assert binner.history_["score"].is_monotonic_increasing
        assert binner.history_["dependency"].iloc[-1] == binner.consistency_.dependency > 0.97
        assert binner.consistency_.dependency > by_groups(start, "target").dependency
    rules = first.rules(frame, "target").rules
    assert (rules["confidence"] == 1).all()
    assert rules["rows"][0] == 50


@each_binner
def test_a_limit_on_the_bins(binner):
    x = np.arange(600)
    frame = pd.DataFrame({"x": x, "y": x, "label": np.digitize(x, [200, 400, 500, 550])})
    cuts = clone(binner).set_params(n_bins={"x": 3, "y": 1}).fit(frame, "label").cuts_
    assert (cuts["x"].tolist(), cuts["y"].tolist()) == ([199.5, 399.5], [])


@each_binner
def test_targets(binner):
    frame = mixed_frame()[["x", "y", "label"]]
    features, label = frame[["x", "y"]], frame["label"]
    expected = clone(binner).fit(frame, "label").cuts_
    np.testing.assert_equal(clone(binner).fit(features, label.to_numpy()).cuts_, expected)
    unlabelled = pd.concat([frame, (features + 0.001).assign(label=None)])
    np.testing.assert_equal(clone(binner).fit(unlabelled, "label").cuts_, expected)
    assert not any(map(len, clone(binner).fit(frame.assign(label="one"), "label").cuts_.values()))
    with pytest.raises(dr.ParameterError, match="Give the class column"):
        clone(binner).fit(features)
    with pytest.raises(dr.DataError, match="looks continuous"):
        clone(binner).fit(features, "x")
    with pytest.raises(dr.DataError, match="continuous"):
        clone(binner).fit(mixed_frame(5000), "x")
    with pytest.raises(dr.DataError, match="No row has a value"):
        clone(binner).fit(frame.assign(label=np.nan), "label")
