import numpy as np
import pytest
from support import mixed_frame, partitioned

import dask_reduce as dr
from dask_reduce.cases.bounded import bounded_sample


def rows_of(data, size, target=None):
    return bounded_sample(dr.read(data), ["row"], size, 0, target).result()["row"].to_pylist()


@pytest.mark.parametrize("parts", [3, 40])
def test_samples_are_nested_ordered_and_blind_to_partitions(parts):
    frame = mixed_frame()
    rows = rows_of(partitioned(frame, parts), 50)
    assert rows == rows_of(frame, 50) == sorted(set(rows))
    assert len(rows) == 50
    assert set(rows) < set(rows_of(frame, 51))
    assert rows_of(partitioned(frame, parts), 1000) == list(range(600))


def test_rows_without_a_target_are_not_drawn():
    frame = mixed_frame()
    rows = rows_of(partitioned(frame, 7), 500, "y")
    assert len(rows) == 500
    assert np.isfinite(frame["y"][rows]).all()
