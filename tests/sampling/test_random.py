import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import arrow, computed, mixed_frame, no_compute, partitioned, write_lake

import dask_reduce as dr
from dask_reduce.core.batch import Batch
from dask_reduce.sampling.random_keys import RandomKeys

WAYS = [{}, {"replace": True}, {"weights": "n"}, {"weights": "n", "replace": True}]
each_way = pytest.mark.parametrize("way", WAYS, ids=lambda way: "+".join(way) or "plain")


def rows_of(data, n=60, **options):
    options.setdefault("random_state", 7)
    return computed(dr.random_sample(data, n, **options))["row"].tolist()


def each_sample(data):
    options = {"random_state": 1, "output_weight": "w"}
    return [computed(dr.random_sample(data, 900, **options, **way)) for way in WAYS]


@pytest.fixture(scope="module")
def in_memory():
    return each_sample(mixed_frame(3000))


@pytest.mark.usefixtures("small_tasks")
def test_every_kind_gives_the_same_rows(as_input, in_memory):
    for sample, expected in zip(each_sample(as_input(mixed_frame(3000))), in_memory, strict=True):
        assert len(sample) == 900
        assert sample["row"].tolist() == expected["row"].tolist() == sorted(expected.index)
        np.testing.assert_allclose(sample["w"], expected["w"], rtol=1e-12)


def test_it_is_the_rows_with_the_smallest_keys():
    frame = mixed_frame(5000)
    batch = Batch.of(table := arrow(frame), table.schema)
    keys = RandomKeys.of(batch.schema, 7, "sample").of_rows(batch)
    assert rows_of(partitioned(frame, 7), 2000) == sorted(np.argsort(keys)[:2000])


@each_way
def test_lazy_and_exact_in_many_small_partitions(way):
    frame = mixed_frame(200)
    with no_compute():
        lazy = dr.random_sample(partitioned(frame, 20), frac=0.03, random_state=7, **way)
    assert lazy.compute()["row"].tolist() == rows_of(frame, 6, **way)


@each_way
def test_samples_are_nested(way):
    samples = [Counter(rows_of(mixed_frame(), n, **way)) for n in (0, 1, 17, 18, 500)]
    assert [sample.total() for sample in samples] == [0, 1, 17, 18, 500]
    assert all(small < large for small, large in itertools.pairwise(samples))


@each_way
def test_a_key_survives_reordering(way):
    frame = mixed_frame()
    shuffled = partitioned(frame.sample(frac=1, random_state=0), 4)
    assert sorted(rows_of(shuffled, key="row", **way)) == rows_of(frame, key="row", **way)


@pytest.mark.parametrize("weights", [None, "w"])
def test_draws_with_replacement_are_multinomial(weights):
    frame = pd.DataFrame({"row": range(2000), "w": np.arange(2000) % 4 + 1.0})
    counts = np.bincount(rows_of(frame, 100_000, replace=True, weights=weights), minlength=2000)
    shares = frame["w"] / frame["w"].sum() if weights else np.full(2000, 1 / 2000)
    assert 0.005 < stats.chisquare(counts, 100_000 * shares).pvalue < 0.995


@pytest.mark.usefixtures("no_threads")
def test_weighted_draws_are_successive_and_their_weights_unbiased():
    w = np.array([1.0, 2, 3, 10])
    frame = pd.DataFrame({"w": w})
    samples = [
        dr.random_sample(frame, 2, weights="w", random_state=seed, output_weight="stands")
        for seed in range(300)
    ]
    pairs, seen = [*itertools.combinations(range(4), 2)], Counter(tuple(s.index) for s in samples)
    chances = [w[i] * w[j] / 16 * (1 / (16 - w[i]) + 1 / (16 - w[j])) for i, j in pairs]
    assert stats.chisquare([seen[pair] for pair in pairs], 300 * np.array(chances)).pvalue > 0.01
    stands = np.array([s["stands"].reindex(range(4), fill_value=0) for s in samples])
    assert (stats.ttest_1samp(stands, 1).pvalue > 0.002).all()


@each_way
def test_weights_restore_the_totals(way):
    frame = mixed_frame(100_000).assign(n=lambda f: f["n"] + 1)
    sample = dr.random_sample(frame, 40_000, random_state=0, output_weight="w", **way)
    assert sample["w"].sum() == pytest.approx(len(frame), rel=0.012)
    assert sample["w"] @ sample["n"] == pytest.approx(frame["n"].sum(), rel=0.012)


def test_declared_weights_are_multiplied():
    frame = mixed_frame()
    sample = dr.random_sample(frame, 50, replace=True, weights="n", output_weight="n")
    np.testing.assert_allclose(sample["n"], frame["n"].sum() / 50)
    with pytest.raises(dr.ParameterError, match="already has a column 'x'"):
        dr.random_sample(frame, 50, weights="n", output_weight="x")


@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from([0, -0.0, np.nan, 1e-200, 1e-3, 1, 7, 1e200]), min_size=1, max_size=30
    ),
    st.floats(0, 1),
    st.booleans(),
)
def test_only_positive_weights_are_drawn(weights, share, replace):
    frame = pd.DataFrame({"w": np.array(weights, float)})
    n = int(share * (frame["w"] > 0).sum()) * (3 if replace else 1)
    sample = dr.random_sample(frame, n, None, replace, "w", random_state=n, output_weight="s")
    assert len(sample) == n
    assert (sample["w"] > 0).all()
    assert replace or (sample.index.is_unique and (sample["s"] >= 1).all())


def test_a_sample_larger_than_its_table_comes_in_bounded_batches(tmp_path, monkeypatch):
    frame = mixed_frame(50)
    monkeypatch.setattr("dask_reduce.core.batch.MAX_ROWS", 256)
    options = {"frac": 30, "replace": True, "weights": "n", "random_state": 0, "output_weight": "w"}
    table = dr.random_sample(write_lake(tmp_path, frame, 1), **options).to_arrow()
    assert max(len(chunk) for chunk in table["row"].chunks) == 256
    expected = dr.random_sample(frame, **options).reset_index(drop=True)
    pd.testing.assert_frame_equal(table.to_pandas(), expected)


@each_way
def test_no_rows(way):
    for empty in (mixed_frame(0), partitioned(mixed_frame(0), 2)):
        assert rows_of(empty, None, frac=0.5, **way) == []
        with pytest.raises(dr.DataError, match="only 0"):
            rows_of(empty, 1, **way)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 601}, "only 600"),
        ({"n": -1}, "n must"),
        ({"n": 5, "frac": 0.5}, "either n or frac"),
        ({"n": None, "frac": 1.5}, "frac must"),
        ({"n": None, "frac": np.nan, "replace": True}, "frac must"),
        ({"n": 10**13, "replace": True}, "Ask for fewer"),
        ({"replace": "no"}, "replace must"),
        ({"weights": "x"}, "not negative"),
        ({"weights": "huge"}, "include inf"),
        ({"weights": "city"}, "number column"),
        ({"weights": np.ones(600)}, "column's name"),
        ({"weights": "zero", "replace": True}, "add up to 0"),
        ({"n": 600, "weights": "n"}, "have a positive weight"),
    ],
)
def test_impossible_requests(options, message):
    with pytest.raises(dr.ReduceError, match=message):
        rows_of(mixed_frame().assign(huge=np.inf, zero=0), **options)


def test_weights_that_come_in_another_order_are_an_error():
    seeds, data = iter(range(10**6)), partitioned(mixed_frame(), 2)
    data = data.map_partitions(lambda p: p.sample(frac=1, random_state=next(seeds)), meta=data)
    with pytest.raises(dr.SourceChangedError):
        rows_of(data, weights="n")
