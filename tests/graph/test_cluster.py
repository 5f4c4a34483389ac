"""The same graphs on worker processes."""

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from support import computed, mixed_frame, write_lake

import dask_reduce as dr


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


def everything(data):
    reducer = dr.Reducer(n_rows=100).fit(data, "label")
    return [
        dr.profile(data).compute(),
        dr.quantiles(data, [0.3], by="label", exact=True).compute(),
        dr.rank_features(data, "label").compute(),
        computed(dr.PCA(2).fit_transform(data)),
        computed(dr.KMeansBinner(4, "mean").fit_transform(data)),
        computed(dr.inverse_sample(data, "label", {"late": 9}, random_state=1, output_weight="w")),
        computed(reducer.reduce(data)),
    ]


@pytest.mark.usefixtures("small_tasks", "client")
def test_a_cluster_gives_what_threads_give(as_input):
    data = as_input(mixed_frame())
    with dask.config.set(scheduler="threads"):
        expected = everything(data)
    for result, wanted in zip(everything(data), expected, strict=True):
        pd.testing.assert_frame_equal(result, wanted)


@pytest.mark.usefixtures("client")
def test_persisted_and_shuffled_frames():
    frame = mixed_frame()
    lazy = dd.from_pandas(frame, npartitions=4)
    expected = dr.stratified_sample(frame, "label", n=50, random_state=0, key="row")
    for data in (lazy.persist(), lazy.shuffle("n")):
        assert dr.moments(data, ["x"]).compute()["mean"].item() == pytest.approx(frame["x"].mean())
        sample = dr.stratified_sample(data, "label", n=50, random_state=0, key="row").compute()
        assert sorted(sample["row"]) == expected["row"].tolist()


@pytest.mark.usefixtures("small_tasks", "client")
def test_workers_write_and_report_errors(tmp_path):
    lake = dr.read(write_lake(tmp_path / "lake", mixed_frame(), 6))
    assert dr.write_parquet(lake, tmp_path / "out").files == 6
    pd.testing.assert_frame_equal(dr.read(tmp_path / "out").compute(), lake.compute())
    with pytest.raises(dr.DataError, match="only 600"):
        dr.stratified_sample(lake, "label", n=601).compute()


@pytest.mark.usefixtures("client")
def test_dependencies_through_the_clusters_shuffle():
    frame = mixed_frame(2000).assign(code=lambda f: f["n"] % 3, near=lambda f: f["row"].clip(1))
    for options in ({}, {"max_error": 0.01}):
        expected = dr.discover_dependencies(frame, **options).ranked()
        found = dr.discover_dependencies(dd.from_pandas(frame, 3), bucket_rows=500, **options)
        assert list(found.ranked()) == list(expected)
