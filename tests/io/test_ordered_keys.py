"""Filters on folder keys that are text, but spell numbers or periods."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dask_reduce as dr

MONTHS, PERIODS = ["01", "02", "03", "10"], ["2024-01", "2024-03", "2024-10"]


def lake(folder, keys):
    for key in keys:
        (folder / f"k={key}").mkdir()
        pq.write_table(pa.table({"x": [1]}), folder / f"k={key}" / "a.parquet")
    return folder


def picked(data, filters):
    return dr.read(data, filters=filters).to_arrow()["k"].to_pylist()


@pytest.mark.parametrize(
    ("keys", "filters"),
    [
        (MONTHS, [("k", ">", "2")]),
        (MONTHS, [("k", "=", "2")]),
        (MONTHS, [("k", "not in", ["01", "2"])]),
        (MONTHS, pc.field("k") <= "2"),
        (["0.5", "2.5", "10.5"], [("k", "<", "2.5")]),
        (PERIODS, [("k", ">", "2024-2")]),
        (["2024-01-31 08:00", "2024-01-31 23:00"], [("k", ">", "2024-01-31T12:00")]),
    ],
)
def test_text_with_two_readings_is_refused(tmp_path, keys, filters):
    for data in (lake(tmp_path, keys), dr.read(tmp_path)):
        with pytest.raises(dr.ParameterError, match="folder key 'k' is text"):
            dr.read(data, filters=filters)


def test_values_with_one_reading_pick_their_folders(tmp_path):
    for data in (lake(tmp_path, [*MONTHS, "001"]), dr.read(tmp_path)):
        assert picked(data, [("k", ">", 2)]) == picked(data, [("k", ">", "02")]) == ["03", "10"]
        assert picked(data, [("k", "=", "001")]) == ["001"]
        assert picked(data, [("k", "=", "7")]) == []
    assert len(dr.inverse_sample(tmp_path, where=[("k", ">", 0)], n=2).compute()) == 2


def test_the_start_of_a_period_bounds_it(tmp_path):
    filters = [("k", ">", "2024-02"), ("k", "<", "2025")]
    assert picked(lake(tmp_path, PERIODS), filters) == PERIODS[1:]
