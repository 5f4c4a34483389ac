"""Dask still has the DataFrame internals that are used, and results hold without them."""

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from dask.task_spec import Task

from dask_reduce._compat import dask_dataframe as compat

ROWS = pd.DataFrame({"bucket": [1, 0, 1, 0], "x": [1, 2, 3, 4]})


def test_partitions_are_fused_or_else_left_in_the_graph(monkeypatch):
    frame = dd.from_pandas(ROWS, 2).map_partitions(abs).optimize()
    _, shared = compat.fuse_partitions(frame)
    assert not set(frame.__dask_keys__()) & set(shared)
    assert compat.call_of(Task("key", abs, -1)) == (abs, -1)
    monkeypatch.setattr(Task, "fuse", None)
    monkeypatch.setattr(dd.DataFrame, "__dask_graph__", lambda self: graph)
    graph = {key: Task(key, ROWS.copy) for key in frame.__dask_keys__()}
    ((function, keys), _), shared = compat.fuse_partitions(frame)
    assert shared == graph
    assert function({key: dask.get(shared, key) for key in keys}).equals(ROWS)


class Store(dict):
    def append(self, frames, fsync):
        for bucket, frame in frames.items():
            self[bucket] = pd.concat([self.get(bucket), frame])


@pytest.mark.parametrize("recognized", [True, False])
def test_a_shuffle_never_uses_partd(monkeypatch, recognized):
    monkeypatch.setattr("partd.File", None)
    if not recognized:
        monkeypatch.setattr(compat, "call_of", lambda task: (None,))
    store = Store()
    with dask.config.set({"dataframe.shuffle.method": "disk"}):
        tasks, keys = compat.set_index_tasks(
            dd.from_pandas(ROWS, 2), "bucket", [0, 1, 2], lambda: store
        )
    assert [sorted(part["x"]) for part in dask.get(tasks, keys)] == [[2, 4], [1, 3]]
    assert bool(store) == recognized


def test_an_unknown_shuffle_is_taken_to_reorder_rows(monkeypatch):
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        assert not compat.may_shuffle_on_disk()
        monkeypatch.delattr(dask.utils, "get_default_shuffle_method")
        assert compat.may_shuffle_on_disk()


def test_categories_without_dasks_helpers(monkeypatch):
    frames = [pd.DataFrame({"c": pd.Categorical([value]), "x": 1}) for value in "ab"]
    unknown, joined = (
        compat.with_unknown_categories(frames[0][:0], ["c", "x"]),
        compat.concat(frames),
    )
    monkeypatch.delattr(dd.utils, "clear_known_categories")
    monkeypatch.delattr(dd.dispatch, "concat")
    found = compat.with_unknown_categories(frames[0][:0], ["c", "x"])
    assert list(found["c"].cat.categories) == list(unknown["c"].cat.categories) != ["a"]
    pd.testing.assert_frame_equal(compat.concat(frames), joined)
