"""Bins, Neyman allocation, explicit counts, and very many strata."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from support import arrow, computed, mixed_frame, no_compute, partitioned, write_lake

import dask_reduce as dr
from dask_reduce.core.batch import Batch
from dask_reduce.sampling.random_keys import RandomKeys
from dask_reduce.sampling.thresholds import WindowHistogram


def binned_neyman(data):
    options = {"bins": {"y": 3}, "variable": "x", "random_state": 0}
    return dr.stratified_sample(data, ["city", "y"], 99, "neyman", **options)


@pytest.fixture(scope="module")
def expected():
    return binned_neyman(mixed_frame(2000))["row"].tolist()


@pytest.mark.usefixtures("small_tasks")
def test_every_kind_gives_the_same_rows(as_input, expected):
    assert computed(binned_neyman(as_input(mixed_frame(2000))))["row"].tolist() == expected


def test_bins_and_spreads_are_found_lazily():
    with no_compute():
        lazy = binned_neyman(partitioned(mixed_frame(), 2))
    assert len(lazy.compute()) == 99


@pytest.mark.parametrize(
    "convert",
    [
        np.exp,
        lambda ranks: ranks + 2**60,
        lambda ranks: pd.to_datetime(ranks, unit="D", utc=True),
        lambda ranks: pd.to_datetime(ranks, unit="D").date,
        lambda ranks: pd.to_timedelta(ranks, unit="h"),
        lambda ranks: [Decimal(int(rank)) / 100 for rank in ranks],
    ],
)
def test_bins_of_equal_count(convert):
    ranks = np.random.default_rng(0).permutation(600)
    frame = pd.DataFrame({"rank": ranks, "value": convert(ranks)})
    sample = dr.stratified_sample(frame, "value", 300, bins=6, output_weight="w")
    assert np.bincount(sample["rank"] // 100) == pytest.approx([50] * 6, abs=1)
    cut = frame["value"][ranks == 10].iloc[0]
    sample = dr.stratified_sample(frame, "value", allocation={0: 10}, bins=[cut])
    assert sorted(sample["rank"]) == list(range(10))


@pytest.mark.parametrize("dtype", [int, float])
def test_a_common_value_is_a_bin_of_its_own(dtype):
    frame = pd.DataFrame({"x": np.array([0] * 900 + list(range(1, 101)), dtype)})
    sample = dr.stratified_sample(frame, "x", 4, "equal", bins=4, output_weight="w")
    assert sample["w"].iloc[0] == 900
    assert sample["w"].iloc[1:].between(15, 50).all()


def test_null_is_a_bin_and_infinities_are_in_the_end_bins():
    frame = pd.DataFrame({"x": [-np.inf, 1, 2, 3, 4, np.inf, np.nan], "none": np.nan})
    sample = dr.stratified_sample(frame, "x", 3, "equal", bins=2, output_weight="w")
    assert sample["w"].tolist() == [3, 3, 1]
    assert len(dr.stratified_sample(frame, "none", 3, bins=2)) == 3


def test_neyman_follows_size_times_spread():
    signs = np.resize([-1.0, 1.0], 7000)
    spread = np.repeat([1.0, 10, 0, 100], [4000, 1000, 1980, 20])
    frame = pd.DataFrame({"s": spread, "v": 1e9 + signs * spread})

    def sizes(n):
        sample = dr.stratified_sample(frame, "s", n, "neyman", variable="v", output_weight="w")
        assert sample["w"].sum() == pytest.approx(7000)
        return sample.groupby("s").size().tolist()

    assert sizes(33) == [1, 8, 20, 4]
    assert sizes(721) == [1, 200, 500, 20]
    assert sizes(6000) == [980, 4000, 1000, 20]


def test_explicit_counts(as_input):
    frame = mixed_frame().assign(f=lambda f: np.float32(f["row"] % 2 / 10))
    data = as_input(frame)
    counts = {("Oslo", 0.1): 5, (None, 0): 7, ("Paris", 0): 0}
    sample = computed(dr.stratified_sample(data, ["city", "f"], allocation=counts))
    found = sample.groupby([sample["city"].fillna("-"), sample["f"] > 0]).size()
    assert found.to_dict() == {("Oslo", True): 5, ("-", False): 7}
    sample = computed(dr.stratified_sample(data, "label", None, pd.Series({"late": 9}), 2))
    assert sample["label"].value_counts().to_dict() == {"late": 9, "fine": 2}


def test_the_intervals_of_pandas_name_strata():
    frame = pd.DataFrame({"band": pd.cut(np.arange(1, 31), [0, 10, 30])})
    counts = {pd.Interval(0, 10): 10}
    assert dr.stratified_sample(frame, "band", allocation=counts).index.tolist() == [*range(10)]
    assert {*range(10)} <= {*dr.inverse_sample(frame, "band", counts).index}


@pytest.mark.parametrize("by", [["id"], ["name"], ["city", "tenth"]])
@pytest.mark.parametrize("key", [None, "thirds"])
def test_narrowing_finds_each_strata_smallest_keys(by, key, monkeypatch, tmp_path):
    frame = mixed_frame(120_000).eval("id = row * 7 % 2500\nthirds = row // 3")
    frame = frame.assign(name=frame["id"].astype(str), tenth=frame["id"] % 700 / 10)
    batch = Batch.of(table := arrow(frame), table.schema)
    keys = pd.Series(RandomKeys.of(batch.schema, 1, "sample", key).of_rows(batch))
    groups = frame.groupby(by, dropna=False).ngroup()
    expected = keys.sort_values(kind="stable").groupby(groups).head(3).index.sort_values()

    def drawn(data):
        sample = dr.stratified_sample(data, by, len(expected), "equal", random_state=1, key=key)
        return computed(sample)["row"].tolist()

    monkeypatch.setattr("dask_reduce.sampling.thresholds.MAX_HELD_KEYS", 100)
    assert drawn(partitioned(frame, 9)) == expected.tolist()  # held keys are only trimmed
    rounds, narrowed = [], WindowHistogram.narrowed
    monkeypatch.setattr(
        WindowHistogram, "narrowed", lambda b: rounds.append(b.finished) or narrowed(b)
    )
    monkeypatch.setattr("dask_reduce.sampling.bottom_k_out_of_core.MAX_HELD_KEYS", 100)
    assert drawn(write_lake(tmp_path, frame, 2)) == expected.tolist()
    assert rounds == [False, False]


@pytest.mark.parametrize("key", [None, "row"])
def test_few_rows_of_large_strata_are_their_smallest_keys(key, tmp_path):
    frame, by = mixed_frame(60_000), ["city", "label"]
    batch = Batch.of(table := arrow(frame), table.schema)
    keys = pd.Series(RandomKeys.of(batch.schema, 1, "sample", key).of_rows(batch))
    groups = frame.groupby(by, dropna=False).ngroup()
    expected = sorted(keys.sort_values().groupby(groups).head(4).index)
    for data in (frame, partitioned(frame, 7), write_lake(tmp_path, frame, 3)):
        sample = dr.stratified_sample(data, by, len(expected), "equal", random_state=1, key=key)
        assert computed(sample)["row"].tolist() == expected


@pytest.mark.parametrize("replace", [False, True])
def test_narrowing_changes_no_weighted_sample(replace, monkeypatch):
    options = {"weights": "n", "replace": replace, "random_state": 0}
    expected = dr.random_sample(mixed_frame(), 400, **options)
    for module in ("thresholds", "bottom_k_out_of_core"):
        monkeypatch.setattr(f"dask_reduce.sampling.{module}.MAX_HELD_KEYS", 4)
    assert dr.random_sample(mixed_frame(), 400, **options).equals(expected)


def test_a_hundred_thousand_strata():
    frame = pd.DataFrame({"id": np.arange(400_000) % 100_000 * 10**9})
    sample = dr.stratified_sample(partitioned(frame, 3), "id", 200_000, output_weight="w").compute()
    assert set(sample["id"].value_counts()) == set(sample["w"]) == {2}


@pytest.mark.parametrize("strata", [3, 3000])
def test_a_stratum_that_appears_later_is_an_error(strata):
    shifts, data = iter(range(10**6)), partitioned({"id": np.arange(6000) % strata}, 1)
    data = data.map_partitions(lambda part: part + next(shifts), meta=data)
    with pytest.raises(dr.SourceChangedError):
        dr.stratified_sample(data, "id", 100).compute()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 9, "allocation": "neyman"}, "go together"),
        ({"n": 9, "variable": "x"}, "go together"),
        ({"n": 9, "allocation": "neyman", "variable": "none"}, "no finite values"),
        ({"allocation": {"late": 500}}, "stratum 'late' were asked for, but there are only 1"),
        ({"allocation": {"early": 1}}, "only 0"),
        ({"allocation": {"late": -1}}, "count of 'late'"),
        ({"allocation": {1: 1}}, "values of that type"),
        ({"allocation": {("late", 1): 1}}, "a value for each"),
        ({"allocation": {"late": 1}, "n": 2}, "Leave out n"),
        ({"n": 9, "bins": 3}, "Say which"),
        ({"n": 9, "bins": {"x": 3}}, "not a column of the strata"),
        ({"n": 9, "by": "x", "bins": [2, 1]}, "ascending"),
        ({"n": 9, "by": "x", "bins": 2.5}, "must be a count"),
        ({"n": 9, "by": "n", "bins": [-np.inf, 2]}, "unbounded already"),
        ({"n": 9, "by": "x", "bins": 0}, "bins must"),
    ],
)
def test_impossible_requests(options, message):
    with pytest.raises(dr.ReduceError, match=message):
        dr.stratified_sample(mixed_frame().assign(none=np.nan), **{"by": "label", **options})
