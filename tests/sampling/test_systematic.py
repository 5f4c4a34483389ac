import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import computed, mixed_frame, no_compute, partitioned, write_lake

import dask_reduce as dr


@pytest.mark.usefixtures("small_tasks")
def test_every_kind_gives_every_kth_row(as_input):
    frame = mixed_frame(3000)
    sample = computed(dr.systematic_sample(as_input(frame), 7, start=300, output_weight="w"))
    assert sample["row"].tolist() == list(range(300, 3000, 7))
    assert set(sample["w"]) == {7}


@settings(max_examples=25)
@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 50), st.integers(0, 50))
def test_it_is_a_slice(rows, parts, step, start):
    frame = pd.DataFrame({"row": range(rows)})
    with no_compute():
        lazy = dr.systematic_sample(partitioned(frame, parts), step, start=start)
    assert lazy.compute()["row"].tolist() == list(range(rows))[start::step]


@pytest.mark.usefixtures("small_tasks")
def test_files_know_their_sample_size_without_a_read(tmp_path):
    lake = write_lake(tmp_path, mixed_frame(), 7)
    with no_compute():
        half = dr.systematic_sample(lake)
        assert half.num_rows == 300
    assert dr.systematic_sample(half, 3).compute()["row"].tolist() == list(range(0, 600, 6))


@pytest.mark.usefixtures("no_threads")
def test_a_random_start_is_uniform():
    table = np.arange(10).reshape(-1, 1)
    starts = [dr.systematic_sample(table, 5, random_state=seed)[0, 0] for seed in range(100)]
    assert stats.chisquare(np.bincount(starts, minlength=5)).pvalue > 0.01


@pytest.mark.parametrize(
    "options", [{"step": 0}, {"step": 1.5}, {"start": -1}, {"start": 1, "random_state": 1}]
)
def test_impossible_requests(options):
    with pytest.raises(dr.ParameterError, match=next(iter(options))):
        dr.systematic_sample(mixed_frame(), **options)
