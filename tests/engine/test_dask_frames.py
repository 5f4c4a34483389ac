"""Frames that are read from their files must give what Dask's own reader gives."""

import datetime
import decimal
import gc
import weakref

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine
from support import mixed_frame, no_compute, write_files, write_lake

import dask_reduce as dr
from dask_reduce.engine import apply_dask

ROWS = 240


@pytest.fixture(autouse=True)
def in_one_thread(small_tasks):
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture
def dask_reads(monkeypatch):
    """The columns of each partition that Dask's reader is asked for."""
    reads, read = [], ArrowDatasetEngine.read_partition

    def noted(fs, pieces, columns, *args, **options):
        reads.extend(columns)
        return read(fs, pieces, columns, *args, **options)

    monkeypatch.setattr(ArrowDatasetEngine, "read_partition", noted)
    return reads


def typed_table():
    row = np.arange(ROWS)
    return pa.table(
        {
            "row": row,
            "x": np.where(row % 7, np.sin(row), np.nan),
            "small": pa.array(row, pa.float32(), mask=row % 5 == 0),
            "gaps": pa.array(row, pa.int32(), mask=row % 2 == 0),
            "flag": row % 3 == 0,
            "text": pa.array([None, "a", "b"] * (ROWS // 3)),
            "kind": pa.array(["u", "v"] * (ROWS // 2)).dictionary_encode(),
            "price": pa.array([decimal.Decimal(int(i)) / 4 for i in row], pa.decimal128(9, 2)),
            "day": [datetime.date(2020, 1, 1 + i % 28) for i in row],
            "at": pa.array(row, pa.timestamp("ms", "Europe/Oslo")),
            "tags": [[i] for i in row],
            "raw": [bytes([i]) for i in row],
        }
    )


def by_pandas(folder, frame):
    for i, rows in enumerate(np.array_split(np.arange(len(frame)), 3)):
        frame.iloc[rows[0] : rows[-1] + 1].to_parquet(folder / f"{i}.parquet")
    return folder


def by_dask(folder, frame, **options):
    dd.from_pandas(frame, npartitions=3).to_parquet(folder, **options)
    return folder


def hive(folder):
    for i, key in enumerate(["007", "10", "2"]):
        write_files(folder / f"k={key}" / f"c={'aba'[i]}", mixed_frame(80, i))
    return folder


def assigned(folder):
    frame = dd.read_parquet(write_lake(folder, mixed_frame(ROWS), 3))
    return frame.drop(columns="y").assign(x=frame["y"], z=frame["x"]).rename(columns={"n": 0})


FRAMES = {
    "types": lambda at: dd.read_parquet(write_lake(at, typed_table(), 3)),
    "arrow types": lambda at: dd.read_parquet(
        write_lake(at, typed_table().drop_columns("kind"), 2), dtype_backend="pyarrow"
    ),
    "many files": lambda at: dd.read_parquet(f"{write_lake(at, mixed_frame(ROWS), 40)}/*"),
    "empty files": lambda at: dd.read_parquet(
        write_files(at, *(mixed_frame(ROWS)[:n].iloc[:, :4] for n in (0, 90, 0, 150, 0)))
    ),
    "one file": lambda at: dd.read_parquet(write_lake(at, mixed_frame(ROWS), 1, row_group_size=9)),
    "row groups": lambda at: dd.read_parquet(
        write_lake(at, mixed_frame(ROWS), 2, row_group_size=25), split_row_groups=2
    ),
    "ranges": lambda at: dd.read_parquet(by_pandas(at, mixed_frame(ROWS).astype({"n": "Int8"}))),
    "stored index": lambda at: dd.read_parquet(by_dask(at, mixed_frame(ROWS))),
    "named index": lambda at: dd.read_parquet(
        by_dask(at, mixed_frame(ROWS).set_index("row")), calculate_divisions=True
    ),
    "chosen index": lambda at: dd.read_parquet(
        write_lake(at, mixed_frame(ROWS), 3), ["x", "n"], index="label"
    ),
    "hive": lambda at: dd.read_parquet(hive(at)),
    "picked": assigned,
}


def partitions(frame):
    return dask.compute(*frame.to_delayed())


@pytest.mark.parametrize("name", FRAMES)
def test_the_files_give_what_the_frame_holds(name, tmp_path, dask_reads):
    frame = FRAMES[name](tmp_path)
    parts = partitions(frame)
    whole = pd.concat(parts, ignore_index=True)
    with dask.config.set({"dataframe.convert-string": False}):
        opaque = dr.read(dd.from_map(lambda i: parts[i], range(len(parts)), meta=frame._meta))
    dask_reads.clear()
    assert dr.read(frame).schema.equals(opaque.schema, check_metadata=True)
    pd.testing.assert_frame_equal(dr.read(frame).compute(), opaque.compute())

    with no_compute():
        sample = dr.systematic_sample(frame, 3)
        again = dr.systematic_sample(sample.drop(columns="x"), 2, output_weight="weight")
    assert dr.moments(again, ["weight"]).compute()["count"].item() == len(whole[::6])
    assert (sample.divisions, again.npartitions) == (frame.divisions, frame.npartitions)
    start = 0
    for part, third, sixth in zip(parts, partitions(sample), partitions(again), strict=True):
        expected = part.iloc[-start % 6 :: 6].drop(columns="x").assign(weight=2.0)
        pd.testing.assert_frame_equal(sixth, expected, check_dtype=bool(len(sixth)))
        pd.testing.assert_frame_equal(third, part.iloc[-start % 3 :: 3])
        start += len(part)
    assert dask_reads == []


def test_results_line_up_with_their_input(tmp_path):
    frame = dd.read_parquet(by_pandas(tmp_path, mixed_frame(ROWS)))
    binned = dr.FixedBinner([0], columns=["x"]).fit(frame).transform(frame)
    both = frame.assign(code=binned["x"]).compute()
    assert both["code"].tolist() == (both["x"] >= 0).astype(int).tolist()
    drawn = dr.random_sample(frame, 500, replace=True, random_state=0).compute()
    pd.testing.assert_frame_equal(drawn, both.drop(columns="code").loc[drawn["row"]])


def test_a_result_is_written_from_the_files(tmp_path, dask_reads):
    rows = mixed_frame(ROWS)
    frame = dd.read_parquet(by_dask(tmp_path / "lake", rows))
    dr.write_parquet(dr.systematic_sample(frame, 4)[["row", "y"]], tmp_path / "out")
    expected = rows.loc[::4, ["row", "y"]].reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), expected)
    assert dask_reads == []


def test_a_target_from_the_same_files(tmp_path, dask_reads):
    rows = mixed_frame(ROWS)
    frame = dd.read_parquet(write_lake(tmp_path, rows, 3))
    trees = [
        dr.C45Classifier().fit(data[["x", "y"]], data["label"], sample_weight=data["n"])
        for data in (frame, rows)
    ]
    assert trees[0].to_plan() == trees[1].to_plan()
    assert dask_reads == []


def test_checkpoints_tell_apart_frames_of_the_same_files(tmp_path, monkeypatch):
    rows = mixed_frame(ROWS)
    frame = dd.read_parquet(write_lake(tmp_path / "lake", rows, 2))
    with dr.checkpoint(tmp_path / "kept"):
        for _ in range(2):
            for name in ("n", "row"):
                found = dr.moments(frame.assign(z=frame[name]), ["z"]).compute()
                assert found["max"].item() == rows[name].max()
            monkeypatch.setattr("dask_reduce.engine.scan.update_together", None)


def test_large_integers_beside_nulls_are_not_rounded(tmp_path):
    ids = [2**53 + 1, None, 2**53 + 3]
    frame = dd.read_parquet(write_files(tmp_path, {"id": ids}))
    assert dr.read(frame).to_arrow()["id"].to_pylist() == ids
    assert dr.systematic_sample(frame, 1).compute()["id"].dropna().tolist() == ids[::2]


def test_a_null_changes_the_types_of_its_own_partition_only(tmp_path):
    files = [
        {"n": [1, n], "id": [2**53 + 1, n], "flag": [True, None if n is None else False]}
        for n in [2, None, *range(38)]
    ]
    frame = dd.read_parquet(write_files(tmp_path, *files))
    assert dr.read(frame).npartitions < frame.npartitions
    found, expected = partitions(dr.systematic_sample(frame, 1)), partitions(frame)
    for part, own in zip(found, expected, strict=True):
        if own["n"].notna().all():
            pd.testing.assert_frame_equal(part, own, check_exact=True)


def test_the_index_of_joined_files_and_of_mixed_hive_keys(tmp_path):
    rows = mixed_frame(ROWS)
    for folder in ("plain", "hive/shop=1", "hive/shop=a"):
        (tmp_path / folder).mkdir(parents=True)
        by_pandas(tmp_path / folder, rows)
    for frame in (
        dd.read_parquet(tmp_path / "plain", aggregate_files=True, split_row_groups=2),
        dd.read_parquet(tmp_path / "hive"),
    ):
        pd.testing.assert_frame_equal(
            dr.systematic_sample(frame, 2).compute(), frame.compute()[::2]
        )


def test_a_later_assignment_does_not_reach_what_was_read():
    frame = dd.from_pandas(pd.DataFrame({"x": [1, 2]}), npartitions=2)
    dataset = dr.read(frame)
    frame["x"] = 5
    assert dataset.compute()["x"].tolist() == [1, 2]


def test_other_frames_are_computed_by_dask(tmp_path):
    rows = mixed_frame(ROWS)
    lake = write_lake(tmp_path / "lake", rows, 3)
    frame, files = dd.read_parquet(lake), sorted(lake.iterdir())
    other = dd.read_parquet(write_lake(tmp_path / "other", rows.assign(row=-1), 3))
    changed = dr.systematic_sample(frame, 2)
    changed["row"] += 1
    spark = write_files(
        tmp_path / "spark",
        {"row": pa.array([1, 1001], pa.timestamp("ns"))},
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    frames = [
        frame[frame["x"] > 0],
        frame.partitions[1:],
        frame.assign(row=other["row"]),
        changed,
        dd.read_parquet(lake, filters=[("n", ">", 2)]),
        dd.read_parquet([files[0], files[0]]),
        dd.read_parquet(spark),
    ]
    pq.write_table(pq.read_table(files[0]), lake / "part-1b.parquet")  # which `frame` has not
    for data in [*frames, frame]:
        assert dr.read(data).compute()["row"].tolist() == data.compute()["row"].tolist()


def test_a_changed_result_is_not_held_between_passes(tmp_path, monkeypatch):
    alive, most, convert = [], [0], apply_dask._positioned_frame

    def watched(*args):
        gc.collect(0)
        alive.append(weakref.ref(frame := convert(*args)))
        most[0] = max(most[0], sum(ref() is not None for ref in alive))
        return frame

    monkeypatch.setattr(apply_dask, "_positioned_frame", watched)
    half = dr.systematic_sample(dd.read_parquet(write_lake(tmp_path, mixed_frame(480), 48)), 2)
    assert len(dr.stratified_sample(half[half["n"] > 0], "label", 10).compute()) == 10
    assert len(alive) >= 32
    assert most[0] <= 4
