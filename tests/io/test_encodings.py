"""Each column's encoding suits it, and other tools read every choice."""

import datetime
import functools
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dask_reduce as dr
from dask_reduce.io.footers import estimate_widths, open_parquet
from dask_reduce.reducer.jobs import apply_job

ROWS = 20_000


def table(seed=0):
    rng = np.random.default_rng(seed)
    rising, gaps = rng.integers(1, 9, ROWS).cumsum(), rng.random(ROWS) < 0.1
    return pa.table(
        {
            "id": 10**12 + rising,
            "unsigned": pa.array(np.uint64(2**63 - 999) + rising.astype(np.uint64), mask=gaps),
            "at": pa.array(1_700_000_000_000_000 + rising, pa.timestamp("us")),
            "price": pa.array([Decimal(int(n)) / 100 for n in rising], pa.decimal128(12, 2)),
            "large price": pa.array([Decimal(int(n)) for n in rising], pa.decimal128(30, 2)),
            "day": pa.array(rng.integers(0, 30, ROWS, np.int32), pa.date32()),
            "clock": [datetime.time(int(n) % 24) for n in rising],
            "code": rng.choice(rng.integers(0, 2**60, 50), ROWS),
            "random": rng.integers(0, 2**62, ROWS),
            "float": pa.array(rng.normal(size=ROWS).round(1), mask=gaps),
            "a.b": rng.choice(["Oslo", "Lima", "Pune"], ROWS),
            "key": [f"orders/2024/{n:09}" for n in rising],
            "flag": gaps,
            "list": [[int(n) % 3] for n in rising],
        }
    )


def written(data, folder, how):
    """The one part file of a plain write, or of an exact copy."""
    pq.write_table(data, source := folder / "input.parquet")
    if how == "write":
        dr.write_parquet(source, folder / "out")
    else:
        apply_job(dr.Reducer(max_loss=0).fit(source), dr.read(source), folder / "out", False)
    (part,) = (folder / "out").glob("*.parquet")
    return part


@pytest.mark.parametrize("how", ["write", "copy"])
def test_columns_get_the_encodings_that_suit_them_and_other_tools_read_them(how, tmp_path):
    part, source = written(table(), tmp_path, how), tmp_path / "input.parquet"
    group = pq.read_metadata(part).row_group(0)
    used = {c.path_in_schema: c.encodings for c in map(group.column, range(group.num_columns))}
    assert all("DELTA_BINARY_PACKED" in used[name] for name in ("id", "unsigned", "at", "price"))
    assert all("RLE_DICTIONARY" in used[name] for name in ("code", "a.b", "list.list.element"))
    assert "RLE_DICTIONARY" not in used["random"]
    assert not any("BYTE_STREAM_SPLIT" in each for each in used.values())  # Spark 3 fails on it
    assert pq.read_table(part).equals(pq.read_table(source))
    assert pl.read_parquet(part).equals(pl.read_parquet(source))
    assert duckdb.sql(f"from '{part}'").fetchall() == duckdb.sql(f"from '{source}'").fetchall()


def test_an_exact_copy_is_no_larger_than_duckdbs(tmp_path):
    part, rival = written(table(1), tmp_path, "copy"), tmp_path / "duckdb.parquet"
    options = "compression zstd, parquet_version v2"
    duckdb.sql(f"copy (from '{tmp_path}/input.parquet') to '{rival}' ({options})")
    assert part.stat().st_size <= rival.stat().st_size


@pytest.mark.parametrize("how", ["write", "copy"])
@pytest.mark.parametrize(
    "column",
    [
        pa.nulls(3000),
        pa.nulls(3000, pa.int64()),
        pa.nulls(3000, pa.string()),
        pa.array([[1]] * 3000),
        pa.array([Decimal("1.5")] * 3000, pa.decimal32(4, 1)),
        pa.array(map(Decimal, range(3000)), pa.decimal256(9, 0)),
        pa.array(range(3000), pa.timestamp("s")).cast(pa.timestamp("ms")),
        pa.array([1]),
    ],
    ids=lambda column: str(column.type),
)
def test_odd_columns_come_back(column, how, tmp_path):
    part = written(pa.table({"x": column, "y": np.arange(len(column)) % 2}), tmp_path, how)
    assert pq.read_table(part)["x"].to_pylist() == column.to_pylist()


@pytest.mark.parametrize("how", ["write", "copy"])
def test_a_flat_column_may_have_the_path_of_a_nested_leaf(how, tmp_path):
    rising = np.arange(3000)
    nested = {"a": [[0.5]] * 3000, "s": [{"b": "text"}] * 3000}
    data = pa.table(nested | {"a.list.element": rising, "s.b": rising})
    assert pq.ParquetFile(written(data, tmp_path, how)).read().to_pydict() == data.to_pydict()


@pytest.mark.parametrize("how", ["write", "copy"])
def test_the_reader_knows_the_size_of_long_text_that_shares_prefixes(how, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_reduce.io.encodings._MIN_TRIED_ROWS", 4000)
    monkeypatch.setattr("dask_reduce.io.encodings._CLEARLY_SMALLER", 10)  # so that delta is chosen
    text = [f"{'x' * 2000 if n >= 2000 else ''}key/{n:09}" for n in range(4000)]
    part = written(pa.table({"text": text}), tmp_path, how)
    reopen = functools.partial(open_parquet, part)
    assert "DELTA_BYTE_ARRAY" in reopen().metadata.row_group(0).column(0).encodings
    width = estimate_widths(reopen(), [0], ["text"], reopen)["text"]
    assert width.stored == pytest.approx(np.mean([len(each) for each in text]), rel=0.01)
    (again := tmp_path / "again").mkdir()
    apply_job(dr.Reducer(max_loss=0).fit(part), dr.read(part), again / "out", False)
    assert not pq.read_schema(next(again.glob("out/*.parquet"))).metadata  # no stale widths
