"""Temporary disk space is given back, and is named when it runs out."""

import errno
import gc
import os
import shutil
from types import SimpleNamespace

import dask
import numpy as np
import psutil
import pyarrow as pa
import pytest
from distributed import LocalCluster
from distributed.shuffle._disk import DiskShardsBuffer
from processes import room_for

import dask_reduce as dr
from dask_reduce.engine import shuffle
from dask_reduce.engine.graph import Partitioned
from dask_reduce.io.temporary import remove_temporary_folders, temporary_folder

VALUES = np.random.default_rng(0).random(6000)


@pytest.fixture(autouse=True)
def spilling(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_BUFFERED_BYTES", 1)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        yield


def dealt(values):
    return [(bucket, pa.table({"x": values[bucket::2]})) for bucket in range(2)]


def shuffled(receive=lambda table: table):
    senders = Partitioned(np.split(VALUES, 3)).map(dealt)
    return shuffle.shuffle(senders, 3).run("get", receive).compute()


def test_a_shuffle_leaves_nothing_whenever_it_ends(tmp_path):
    def spill_files():
        return [f for f in psutil.Process().open_files() if f.path.startswith(str(tmp_path))]

    listings = []
    even, odd, empty = shuffled(lambda table: listings.append(os.listdir(tmp_path)) or table)
    assert listings == [[]] * 3  # so even SIGKILL leaves nothing
    assert sorted(even["x"].to_numpy()) == sorted(VALUES[::2])
    assert (sorted(odd["x"].to_numpy()), empty) == (sorted(VALUES[1::2]), None)
    gc.collect()
    assert spill_files() == []


def test_one_shuffle_after_another():
    first = shuffle.shuffle(Partitioned([VALUES]).map(dealt), 2)
    second = shuffle.shuffle(first.map(lambda table: [(0, table)]), 1)
    assert second.run("count", len).compute() == (len(VALUES),)


def test_dealing_keeps_the_order_and_drops_negative_buckets():
    def hands(*arrays):
        pairs = shuffle.split_by_bucket(pa.table({"x": list("abcd")}), *map(np.array, arrays))
        return {bucket: "".join(table["x"].to_pylist()) for bucket, table in pairs}

    assert hands([2, -1, 0, 2]) == {0: "c", 2: "ad"}
    assert hands([1, 0, 1], [3, 3, 0]) == {0: "d", 1: "da"}
    assert hands([]) == hands([-1] * 4) == {}


def test_a_full_disk_in_a_shuffle(tmp_path):
    advice = f"temporary folder {tmp_path} cannot be written .*DASK_TEMPORARY_DIRECTORY"
    with room_for(1000), pytest.raises(dr.OutputError, match=advice):
        shuffled()


def test_a_full_disk_in_a_clusters_shuffle(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(DiskShardsBuffer, "_write_frames", full)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with (
        LocalCluster(n_workers=1, processes=False, **options) as cluster,
        dr.connect(cluster.scheduler_address),
        pytest.raises(dr.OutputError, match=f"temporary folder {tmp_path}.*No space"),
    ):
        shuffled()


def test_a_missing_temporary_folder(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path / "gone")}):
        for use in (shuffled, dr.local_cluster(1, "1GiB").__enter__):
            with pytest.raises(dr.OutputError, match=f"temporary folder {tmp_path}/gone"):
                use()


def test_no_room_for_a_training_out_of_core(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_reduce.reducer.evaluation.trials.Trials.run", run_out_of_core)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    table = pa.table({"x": VALUES[:600], "y": VALUES[:600] > 0.5})
    with pytest.raises(dr.OutputError, match=f"temporary folder {tmp_path} .*No space"):
        dr.Reducer().fit(table, "y")
    assert os.listdir(tmp_path) == []


def run_out_of_core(trials, recipes, learners, folds):
    trials._train_out_of_core(trials._task(*trials._key(recipes[0], learners[0], folds[0])))


def test_folders_in_use_are_removed_at_exit_and_other_errors_pass(tmp_path):
    with pytest.raises(FileNotFoundError), temporary_folder(str(tmp_path)) as folder:  # noqa: PT012
        remove_temporary_folders()
        os.listdir(folder)
