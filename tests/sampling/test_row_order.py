"""Rows that are chosen by position, from a frame whose order may change between reads."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from support import mixed_frame, partitioned

import dask_reduce as dr

WAYS = {
    "random": lambda data: dr.random_sample(data, 50, random_state=0),
    "replacement": lambda data: dr.random_sample(data, 50, replace=True, random_state=0),
    "systematic": lambda data: dr.systematic_sample(data, 3, output_weight="w"),
    "train": lambda data: dr.train_test_split(data, random_state=0)[0],
    "stratified test": lambda data: dr.train_test_split(data, stratify="year", random_state=0)[1],
    "incremental": lambda data: (
        dr.incremental_sample(
            data, "year", LinearRegression(), columns="x", max_rows=50, random_state=0
        ).sample
    ),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def dated(rows=300):
    """Its first columns show nothing of the order."""
    constant = pd.DataFrame(1, range(rows), ["year", "month", "day", "hour", "minute"])
    return constant.join(mixed_frame(rows))


@each_way
def test_another_order_is_an_error(way):
    seeds, data = iter(range(10**6)), partitioned(dated(), 2)
    data = data.map_partitions(lambda p: p.sample(frac=1, random_state=next(seeds)), meta=data)
    for source in (data, dr.read(data, filters=[("n", ">", 0)])):
        with pytest.raises(dr.SourceChangedError, match="another order"):
            way(source).compute()


@each_way
@pytest.mark.usefixtures("small_tasks")
def test_the_same_order_passes_in_any_batches(way, monkeypatch):
    monkeypatch.setattr("dask_reduce.sampling.row_order._LEADING_ROWS", 100)
    frame = dated(1200)
    data = dd.concat([partitioned(part, 1) for part in (frame[:700], frame[:0], frame[700:])])
    assert way(data).compute()["row"].tolist() == way(frame)["row"].tolist()


def test_parts_that_are_computed_apart_cannot_overlap():
    order, data = np.arange(150), partitioned(dated(), 2)
    train, test = dr.train_test_split(data.map_partitions(lambda p: p.iloc[order], meta=data))
    assert len(train.compute()) == 225
    order[:] = np.roll(order, 1)
    with pytest.raises(dr.SourceChangedError):
        test.compute()


def test_a_shuffled_frame_is_split_without_overlap():
    data = dd.from_pandas(dated(), npartitions=4).shuffle("n")
    train, test = (part["row"].compute() for part in dr.train_test_split(data))
    assert sorted([*train, *test]) == list(range(300))
