import numpy as np
import pandas as pd
import pytest
from support import arrow, mixed_frame, partitioned

import dask_reduce as dr
from dask_reduce.core.batch import Batch
from dask_reduce.sampling.bottom_k_in_memory import BottomK, bounded_sample
from dask_reduce.sampling.random_keys import RandomKeys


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


@pytest.mark.parametrize("size", [300, 1500])
@pytest.mark.parametrize(
    ("labelled", "reads"),
    [(lambda row: row >= 0, 1), (lambda row: row % 5 == 0, 1), (lambda row: row < 1000, 2)],
)
def test_partitions_offer_only_their_part_unless_that_misses_rows(
    labelled, reads, size, monkeypatch
):
    frame = pd.DataFrame({"row": range(20_000)})
    frame["y"] = frame["row"].where(labelled)
    batch = Batch.of(table := arrow(frame), table.schema)
    keys = pd.Series(RandomKeys.of(batch.schema, 0, "bounded").of_rows(batch))
    expected = sorted(keys[frame["y"].notna()].sort_values().index[:size])
    held, update = [], BottomK.update

    def counted(sample, batch):
        update(sample, batch)
        held.append(sample.result().num_rows)

    monkeypatch.setattr(BottomK, "update", counted)
    assert rows_of(partitioned(frame, 10), size, "y") == expected
    assert len(held) == 10 * reads
    assert sum(held[:10]) < 4 * size
