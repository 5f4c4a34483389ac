import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import computed, mixed_frame, no_compute, partitioned

import dask_reduce as dr


@pytest.mark.usefixtures("small_tasks")
def test_every_kind_gives_the_same_rows(as_input):
    frame = mixed_frame()
    expected = dr.inverse_sample(frame, "label", {"late": 20}, random_state=1)
    sample = computed(dr.inverse_sample(as_input(frame), "label", {"late": 20}, random_state=1))
    assert sample["row"].tolist() == expected["row"].tolist()
    assert (sample["label"] == "late").sum() == 20


@pytest.mark.parametrize("counts", [{"Oslo": 9}, {"Oslo": 3, "Rome": 12, None: 2}])
def test_it_stops_at_the_row_that_completes_the_counts(counts):
    frame = mixed_frame(80).assign(all=0)
    # With one stratum, growing samples reveal the order in which rows are drawn.
    for size in range(1, 81):
        drawn = dr.stratified_sample(frame, "all", size, random_state=3)
        seen = drawn["city"].astype(object).where(drawn["city"].notna(), None).tolist()
        if all(seen.count(value) >= count for value, count in counts.items()):
            break
    with no_compute():
        lazy = dr.inverse_sample(partitioned(frame, 6), "city", counts, random_state=3)
    assert lazy.compute()["row"].tolist() == drawn["row"].tolist()


@pytest.mark.usefixtures("no_threads")
def test_the_share_estimate_is_unbiased():
    frame = pd.DataFrame({"fraud": np.arange(2000) < 100})
    sizes = np.array(
        [len(dr.inverse_sample(frame, "fraud", {True: 5}, random_state=s)) for s in range(300)]
    )
    estimates = 4 / (sizes - 1)
    assert abs(estimates.mean() - 0.05) < 3 * estimates.std() / np.sqrt(len(sizes))


def test_every_rare_row_does_not_mean_every_row():
    frame = pd.DataFrame({"fraud": np.arange(5000) == 7})
    sample = dr.inverse_sample(frame, "fraud", {True: 1}, random_state=0, output_weight="w")
    assert sample["fraud"].sum() == 1
    assert len(sample) < 5000
    assert sample["w"].sum() == pytest.approx(5000)


def test_an_unreachable_count_says_how_many_exist():
    frame = mixed_frame()
    with pytest.raises(dr.DataError, match=f"only {(frame['label'] == 'late').sum()}"):
        dr.inverse_sample(frame, "label", {"late": 500})
    with pytest.raises(dr.DataError, match="only 0"):
        dr.inverse_sample(frame, "label", {"early": 1})
    with pytest.raises(dr.ParameterError, match="holds int64"):
        dr.inverse_sample(frame, "n", {"many": 1})


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (np.float32([0.1, 0.2]), 0.1),
        ([None, "a"], np.nan),
        (np.uint64([2**63 + 1, 1]), 2**63 + 1),
        ([True, False], 1),
    ],
)
def test_values_are_read_as_the_columns_type(column, value):
    assert 0 in dr.inverse_sample(pd.DataFrame({"c": column}), "c", {value: 1}).index


@pytest.mark.usefixtures("small_tasks")
def test_a_condition_is_a_flag_that_is_not_stored(as_input):
    frame = mixed_frame()
    flagged = frame.assign(flag=(frame["y"] > 2) & (frame["city"] == "Oslo"))
    expected = dr.inverse_sample(flagged, "flag", {True: 9}, random_state=1)
    goal = {"where": [("y", ">", 2), ("city", "==", "Oslo")], "n": 9}
    sample = dr.inverse_sample(as_input(frame), **goal, random_state=1)
    assert computed(sample)["row"].tolist() == expected["row"].tolist()
    assert dr.estimate_share(sample, **goal)["share"].tolist() == [8 / (len(expected) - 1)]


@pytest.mark.parametrize("counts", [{"a": 1}, {"a": 2}, {"a": 1, "b": 2}, {"a": 2, "b": 2}])
def test_the_estimate_has_no_bias_over_every_order(counts):
    def drawn(order):
        stops = (n for n in range(8) if all(order[:n].count(v) >= r for v, r in counts.items()))
        return tuple(sorted(order[: next(stops)]))

    samples = Counter(map(drawn, itertools.permutations("aabbbcc")))
    mean = sum(
        times / samples.total() * dr.estimate_share(pd.DataFrame({"v": rows}), "v", counts)["share"]
        for rows, times in samples.items()
    )
    np.testing.assert_allclose(mean, [{"a": 2 / 7, "b": 3 / 7}[value] for value in counts])


def test_the_interval_inverts_the_negative_binomial():
    sample = pd.DataFrame({"v": [1] * 7 + [0] * 200})
    low, high = dr.estimate_share(sample, "v", {1: 7}, confidence=0.9).loc[1, ["low", "high"]]
    assert stats.nbinom.cdf(200, 7, low) == pytest.approx(0.05)
    assert stats.nbinom.sf(199, 7, high) == pytest.approx(0.05)


@pytest.mark.usefixtures("no_threads")
def test_the_intervals_of_several_values_cover():
    frame = pd.DataFrame({"v": np.repeat([0, 1, 2], [400, 1000, 18_600])})
    counts, truth = {0: 5, 1: 10}, np.array([0.02, 0.05])
    tables = [
        dr.estimate_share(
            dr.inverse_sample(frame, "v", counts, random_state=seed), "v", counts, confidence=0.8
        )
        for seed in range(120)
    ]
    covered = np.mean([(t["low"] <= truth) & (truth <= t["high"]) for t in tables], axis=0)
    assert ((covered >= 0.78) & (covered < 0.97)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "label", "counts": {"late": 3}}, "not an inverse sample"),
        ({"by": "label", "counts": "late"}, "counts must map"),
        ({"by": "label", "counts": {"late": 3}, "n": 3}, "either by and counts"),
        ({"where": [("x", ">", 1)]}, "n must"),
        ({"n": 3}, "where must"),
        ({"where": [("x", ">", 1)], "n": 3, "confidence": 95}, "confidence must"),
    ],
)
def test_impossible_estimates(options, message):
    with pytest.raises(dr.ReduceError, match=message):
        dr.estimate_share(mixed_frame(), **options)
