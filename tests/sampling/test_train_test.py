import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import computed, mixed_frame, no_compute, partitioned

import dask_reduce as dr

WAYS = [{}, {"stratify": ["label", "city"]}, {"group": ["n", "city"]}, {"key": "row"}]


def split(data, size=0.25, **options):
    options.setdefault("random_state", 3)
    return [computed(part) for part in dr.train_test_split(data, size, **options)]


def held_out(data, size=0.25, **options):
    return set(split(data, size, **options)[1]["row"])


@pytest.fixture(scope="module")
def expected():
    return [held_out(mixed_frame(), **way) for way in WAYS]


@pytest.mark.usefixtures("small_tasks")
def test_every_kind_gives_the_same_two_parts(as_input, expected):
    data = as_input(mixed_frame())
    for way, rows in zip(WAYS, expected, strict=True):
        train, test = split(data, **way)
        assert sorted([*train["row"], *test["row"]]) == list(range(600))
        assert set(test["row"]) == rows


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_lazy_and_nested(way):
    with no_compute():
        dr.train_test_split(partitioned(mixed_frame(), 3), **way)
    assert held_out(mixed_frame(), 0.1, **way) < held_out(mixed_frame(), 0.5, **way)


def test_sizes_are_exact():
    frame = mixed_frame()
    assert [len(held_out(frame, size)) for size in (0.25, 7, 1e-9, 1 - 1e-9)] == [150, 7, 1, 599]
    counts = split(frame, stratify="city")[1].groupby("city", dropna=False).size()
    assert (counts - frame.groupby("city", dropna=False).size() / 4).abs().max() < 1
    test = split(frame, 0.2, stratify="row", bins=10)[1]
    assert np.bincount(test["row"] // 60).tolist() == [12] * 10


def test_many_small_strata_are_all_as_likely_to_be_tested():
    frame = pd.DataFrame({"row": range(2000), "day": np.arange(2000) // 2})
    test = split(frame, 0.2, stratify="day")[1]
    assert len(test) == test["day"].nunique() == 400
    assert stats.chisquare(np.bincount(test["day"] // 100, minlength=10)).pvalue > 0.01


def test_it_is_independent_of_a_sample_with_the_same_seed():
    frame = mixed_frame(4000)
    sample = set(dr.random_sample(frame, 1000, random_state=3)["row"])
    assert stats.binomtest(len(sample & held_out(frame)), 1000, 0.25).pvalue > 0.01


@pytest.mark.parametrize("groups", [5, 40, 300_000])
def test_groups_stay_together_and_the_size_is_near(groups):
    group = np.random.default_rng(0).integers(0, groups, 400_000).astype(float)
    frame = pd.DataFrame({"group": np.where(group == 0, np.nan, group)})
    train, test = split(frame, group="group")
    assert not test["group"].isin(train["group"]).any()
    assert abs(len(test) - 100_000) <= max(frame.value_counts(dropna=False).max() / 2 + 1, 10)


def test_neither_part_is_left_without_a_group():
    for size in (0.001, 0.999):
        assert [p["label"].nunique() for p in split(mixed_frame(), size, group="label")] == [1, 1]


@pytest.mark.parametrize("way", [{}, {"stratify": "label"}, {"group": "customer"}], ids=str)
@pytest.mark.parametrize("seed", [None, 5])
def test_a_rows_fate_survives_appends_and_reordering(way, seed):
    later = mixed_frame(6000).assign(customer=lambda f: (f["row"] % 1500).astype(str))
    options = {"key": "row", "random_state": seed, **way}
    before = held_out(later[:2000], **options)
    train, test = split(partitioned(later.sample(frac=1, random_state=0), 3), **options)
    assert {row for row in test["row"] if row < 2000} == before
    assert len(test) == pytest.approx(1500, rel=0.12)
    assert "group" not in way or not set(train["customer"]) & set(test["customer"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "test_size must"),
        ({"size": 1.0}, "test_size must"),
        ({"size": -3}, "test_size must"),
        ({"size": 600}, "none to train on"),
        ({"size": 10, "key": "row"}, "give a share"),
        ({"stratify": "label", "group": "n"}, "either stratify or group"),
        ({"group": "same"}, "one group"),
        ({"stratify": np.arange(600) % 2}, "not their values"),
        ({"group": partitioned(mixed_frame(), 2)["n"]}, "not their values"),
        ({"size": np.zeros(600)}, "Make the target a column"),
        ({"bins": 4}, "only with stratify"),
        ({"key": "city"}, "has nulls"),
        ({"stratify": "lable", "key": "row"}, "Did you mean"),
    ],
)
def test_impossible_requests(options, message):
    with pytest.raises(dr.ReduceError, match=message):
        split(mixed_frame().assign(same=1), **options)
