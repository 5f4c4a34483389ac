"""The search on worker processes."""

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import get_task_stream
from learning import table
from processes import deadline
from support import computed, write_lake

import dask_reduce as dr
from dask_reduce.reducer.evaluation import trials


@pytest.fixture(scope="module")
def cluster():
    with dr.local_cluster(2, "2GiB", threads=1) as client:
        yield client


@pytest.fixture(autouse=True)
def limited(cluster):
    with deadline():
        yield


@pytest.mark.parametrize("kind", ["files", "persisted"])
def test_trials_run_on_the_workers_and_give_what_threads_give(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "CACHED_CELLS", 1)  # the larger trainings are then out of core
    data = write_lake(tmp_path, frame := table(24_000), 4)
    if kind == "persisted":
        data = dd.from_pandas(frame, npartitions=4)
    with dask.config.set(scheduler="threads"):
        expected = dr.Reducer(max_loss=0.03).fit(data, "label")
    if kind == "persisted":
        data = data.persist()
    with get_task_stream() as stream:
        reducer = dr.Reducer(max_loss=0.03).fit(data, "label")
    workers = {task["worker"] for task in stream.data if "trial" in str(task["key"])}
    assert (len(workers), reducer.quality_.baseline_rows) == (2, 16_800)
    assert reducer.quality_.headline == expected.quality_.headline
    small = computed(reducer.reduce(data)).reset_index(drop=True)
    pd.testing.assert_frame_equal(small, expected.reduce(frame).reset_index(drop=True))
    assert len(small) < len(frame) / 2


def test_the_time_budget_frees_the_workers(cluster):
    def never_end(patience):
        from dask_reduce.models import boosting

        before = boosting._PATIENCE, boosting._MAX_ROUNDS
        boosting._PATIENCE, boosting._MAX_ROUNDS = patience
        return before

    before = cluster.run(never_end, ((10**9, 10**9), 10**9))
    try:
        assert (
            dr.Reducer(time_budget=1.5).fit(table(2000), "label").quality_.stopped == "time_budget"
        )
        for worker in before:
            assert cluster.submit(abs, -1, workers=[worker], pure=False).result(30) == 1
    finally:
        cluster.run(never_end, next(iter(before.values())))
