import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import computed, mixed_frame, no_compute, partitioned, write_lake

import dask_reduce as dr
from dask_reduce.sampling.allocation import sainte_lague


def rows_of(data, n=60, by="label", **options):
    options.setdefault("random_state", 7)
    return computed(dr.stratified_sample(data, by, n, **options))["row"].tolist()


@pytest.mark.usefixtures("small_tasks")
def test_every_kind_gives_the_same_rows(as_input):
    frame = mixed_frame(6000)
    expected = dr.stratified_sample(frame, ["label", "city"], 600, random_state=7)
    sample = computed(dr.stratified_sample(as_input(frame), ["label", "city"], 600, random_state=7))
    pd.testing.assert_frame_equal(
        sample.reset_index(drop=True), expected.reset_index(drop=True), check_dtype=False
    )
    pd.testing.assert_frame_equal(expected, frame.loc[expected.index])
    shares = [f.groupby(["label", "city"], dropna=False).size() for f in (sample, frame)]
    assert len(sample) == 600
    assert (shares[0] - shares[1] / 10).abs().max() < 1


def test_partitioning_and_columns_change_nothing(tmp_path):
    frame = mixed_frame()
    expected = rows_of(frame)
    for parts in (2, 4, 70):
        assert rows_of(partitioned(frame, parts)) == expected
    assert rows_of(partitioned(frame[:12], 15), 5) == rows_of(frame[:12], 5)  # some are empty
    lake = write_lake(tmp_path, frame, 10)
    assert rows_of(dr.read(lake, columns=["row", "label"])) == expected
    assert rows_of(dr.read(lake, filters=[("n", ">", 1)])) == rows_of(frame[frame["n"] > 1])
    with no_compute():
        lazy = dr.stratified_sample(dd.read_parquet(lake), "label", 60, random_state=7)
    assert isinstance(lazy, dd.DataFrame)
    assert lazy["row"].compute().tolist() == expected  # a projection makes Dask fuse partitions
    assert lazy.compute()["row"].tolist() == expected


def test_the_seed_gives_these_rows_in_every_version():
    assert rows_of(mixed_frame(), n=5) == [8, 348, 548, 569, 576]


def test_a_share_of_many_small_partitions():
    assert len(rows_of(partitioned(mixed_frame(200), 20), None, frac=0.03)) == 6


def test_without_a_seed_one_is_drawn_when_the_graph_is_built():
    data = partitioned(mixed_frame(), 3)
    first, second = (dr.stratified_sample(data, "label", 60) for _ in range(2))
    assert first.compute().equals(first.compute())
    assert not first.compute().equals(second.compute())


def test_samples_are_nested():
    samples = [set(rows_of(mixed_frame(), n, by="n")) for n in (0, 1, 17, 18, 300, 600)]
    assert all(small < large for small, large in itertools.pairwise(samples))


@pytest.mark.usefixtures("no_threads")
def test_each_row_is_equally_likely():
    frame = pd.DataFrame({"row": range(40), "label": [0] * 30 + [1] * 10})
    drawn = np.bincount(np.concatenate([rows_of(frame, 8, random_state=s) for s in range(300)]))
    assert stats.chisquare(drawn).pvalue > 0.01


def test_a_large_sample_is_exact():
    frame = pd.DataFrame({"row": np.arange(1_500_000)}).assign(label=lambda f: f["row"] % 3 // 2)
    sample = dr.stratified_sample(frame, "label", 600_000, random_state=0)
    assert sample["label"].value_counts().to_dict() == {0: 400_000, 1: 200_000}
    assert stats.kstest(sample["row"] / len(frame), "uniform").pvalue > 0.01


def test_many_strata():
    frame = pd.DataFrame({"row": np.arange(400_000)}).assign(label=lambda f: f["row"] % 20_000)
    sample = dr.stratified_sample(partitioned(frame, 3), "label", 40_000).compute()
    assert set(sample["label"].value_counts()) == {2}


def test_allocations():
    frame = pd.DataFrame({"label": ["a"] * 900 + ["b"] * 97 + [None] * 3})

    def sizes(**options):
        sample = dr.stratified_sample(frame, "label", 50, **options)
        return sample.groupby("label", dropna=False).size().tolist()

    assert sizes() == [45, 5]
    assert sizes(min_per_stratum=6) == [41, 6, 3]
    assert sizes(allocation="equal") in ([24, 23, 3], [23, 24, 3])


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(0, 3), st.floats(0, 1))
def test_allocation_is_sainte_lague(sizes, least, share):
    seats = [min(size, least) for size in sizes]
    total = sum(seats) + int(share * (sum(sizes) - sum(seats)))
    while sum(seats) < total:
        open_ = [i for i, size in enumerate(sizes) if seats[i] < size]
        seats[max(open_, key=lambda i: sizes[i] / (2 * seats[i] + 1))] += 1
    assert sainte_lague(np.array(sizes), np.array(sizes), total, least).tolist() == seats


def test_weights_restore_the_totals():
    frame = mixed_frame().assign(w=2.0)
    sample = dr.stratified_sample(frame, "label", 50, output_weight="mine")
    totals = frame.groupby("label").size()
    np.testing.assert_allclose(sample.groupby("label")["mine"].sum(), totals)
    with pytest.raises(dr.ParameterError, match="already has a column 'w'"):
        dr.stratified_sample(frame, "label", 50, output_weight="w")
    sample = dr.stratified_sample(frame, "label", 50, output_weight="w", weights="w")
    np.testing.assert_allclose(sample.groupby("label")["w"].sum(), 2 * totals)


@pytest.mark.parametrize("key", ["row", "name", ["n", "x"]])
def test_a_key_survives_reordering(key):
    frame = mixed_frame().assign(name=lambda f: "customer " + f["row"].astype(str))
    shuffled = partitioned(frame.sample(frac=1, random_state=0), 4)
    assert sorted(rows_of(shuffled, key=key)) == rows_of(frame, key=key)


def test_a_key_that_repeats_still_gives_the_exact_size():
    assert len(rows_of(mixed_frame(), key="n")) == 60
    with pytest.raises(dr.DataError, match="'city' has nulls"):
        rows_of(mixed_frame(), key="city")


def test_an_input_that_changes_between_passes_is_an_error():
    sizes = iter(range(10, 100))
    data = dd.from_map(
        lambda i: pd.DataFrame({"label": [0] * next(sizes)}), [0], meta={"label": int}
    )
    with pytest.raises(dr.SourceChangedError):
        dr.stratified_sample(data, "label", 5).compute()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 601}, "only 600"),
        ({"n": -1}, "n must"),
        ({"n": 1.5}, "n must"),
        ({"n": None}, "either n or frac"),
        ({"n": 5, "min_per_stratum": 3}, "needs 6 rows"),
        ({"allocation": "best"}, "allocation must"),
    ],
)
def test_impossible_requests(options, message):
    with pytest.raises(ValueError, match=message):
        rows_of(mixed_frame(), **options)


def test_a_shuffled_or_joined_frame_gives_the_exact_size():
    lazy = dd.from_pandas(mixed_frame(3000), npartitions=5)
    for data in (lazy.shuffle("n"), lazy.merge(lazy[["row"]], on="row"), lazy.sort_values("n")):
        assert len(rows_of(data, 100)) == 100  # in another order, the checksum would raise


def test_rows_that_come_in_another_order_are_an_error():
    seeds = iter(range(100))
    data = partitioned(mixed_frame(), 2)
    data = data.map_partitions(
        lambda part: part.sample(frac=1, random_state=next(seeds)), meta=data
    )
    with pytest.raises(dr.SourceChangedError, match="another order"):
        rows_of(data)


def test_equal_strata_draw_lots_for_too_few_rows():
    frame = pd.DataFrame({"day": np.arange(3000) // 3})
    days = dr.stratified_sample(frame, "day", 100, random_state=0)["day"]
    assert days.is_unique
    assert 400 < days.mean() < 600
