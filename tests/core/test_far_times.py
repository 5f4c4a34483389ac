"""Times that are infinite or beyond the year 9999 print, or are refused by name."""

import dask.dataframe as dd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dask_reduce as dr


def table_of(type_, far=None):
    end = far or 2 ** (type_.bit_width - 1) - 1
    times = pa.array([0, None, end, -end], f"int{type_.bit_width}").view(type_)
    return pa.table({"t": times, "x": [1.0, 2.0, 3.0, 4.0], "g": [1] * 4})


@pytest.mark.parametrize("type_", [pa.date32(), pa.timestamp("us", "UTC")])
def test_frames_print_whichever_partition_is_infinite(tmp_path, type_):
    table = table_of(type_)
    for i in range(2):
        pq.write_table(table.slice(2 * i, 2), tmp_path / f"{i}.parquet")
    lazy = dr.read(tmp_path).to_dask()
    for frame in (lazy.compute(), dr.read(tmp_path).compute()):
        assert "1970-01-01" in repr(frame)
        assert frame["t"].dtype == lazy["t"].dtype
        assert dr.profile(frame).compute().loc["t", "infinite"] == 2


def test_a_step_on_a_parquet_frame_prints(tmp_path):
    pq.write_table(table_of(pa.timestamp("us", "UTC")), tmp_path / "a.parquet")
    binned = dr.QuantileBinner(2, columns="x").fit_transform(dd.read_parquet(tmp_path))
    assert "1970-01-01" in repr(binned.compute())


def test_what_pandas_cannot_show_is_refused():
    zoned, dates = table_of(pa.timestamp("us", "Asia/Tokyo")), table_of(pa.date32())
    for frame in (dr.read(zoned), dr.read(zoned).to_dask(), dr.read(dates).to_dask()):
        with pytest.raises(dr.DataError, match="Column 't'.*to_arrow"):
            frame.compute()
    far = table_of(pa.date32(), 4_000_000)
    with pytest.raises(dr.DataError, match="years 1 to 9999"):
        dr.QuantileBinner(2, columns="t").fit(far).table(far)


def test_statistics_show_far_times_in_utc():
    table = table_of(pa.timestamp("s", "Asia/Tokyo"), 10**12)
    assert "1970-01-01 00:00:00+00:00" in repr(dr.moments(table, "x", by="t").compute())
    assert "33658-09-27" in repr(dr.quantiles(table, [1.0], "t").compute())
    assert "+00:00" in repr(dr.check_dependency(table.slice(2), "g", "t").examples)
