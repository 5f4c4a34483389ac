import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import write_lake

import dask_reduce as dr
from dask_reduce.io.parquet import ParquetPart
from dask_reduce.summaries.quantile_sketch import ColumnDistribution

Q = [0, 0.3, 0.5, 1]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr("dask_reduce.stats.quantiles._BUCKET_VALUES", 10_000)
    monkeypatch.setattr("dask_reduce.stats.quantiles._MAX_SKETCHES", 20)
    monkeypatch.setattr("dask_reduce.io.parquet._FILES_PER_PART", 1)


def grouped(large):
    """A hundred small groups with gaps in keys and values, and one of `large` rows."""
    rng = np.random.default_rng(0)
    rows = 6000 + large
    keys = np.r_[rng.integers(100, size=6000), np.full(large, 50)]
    frame = pd.DataFrame({"g": keys.astype(str), "h": keys % 2, "x": rng.normal(size=rows)})
    frame = frame.assign(n=rng.integers(10**9, size=rows)).sample(frac=1, random_state=0)
    return frame.assign(
        g=frame["g"].mask(frame["g"] == "7"), x=frame["x"].mask(frame["g"] == "8")
    ).reset_index(drop=True)


@pytest.mark.parametrize(("large", "files", "exact"), [(0, 1, False), (20_000, 3, True)])
def test_small_groups_are_shuffled_and_exact(large, files, exact, tmp_path, monkeypatch):
    frame, slots, sketch = grouped(large), set(), ColumnDistribution.sketch
    monkeypatch.setattr(ColumnDistribution, "sketch", lambda s, i: slots.add(i) or sketch(s, i))
    write_lake(tmp_path / "lake", frame, files)
    found = dr.quantiles(tmp_path / "lake", Q, by=["g", "h"], exact=exact).compute()
    expected = frame.groupby(["g", "h"], dropna=False).quantile(Q)
    np.testing.assert_allclose(found.astype(float), expected, rtol=1e-12)
    assert found.index.to_frame(index=False).equals(expected.index.to_frame(index=False))
    assert len(slots) == (large > 0)


def test_few_groups_take_one_read(tmp_path, monkeypatch):
    frame, reads, read = grouped(0), [], ParquetPart.read

    def counted(part, request):
        reads.append(part)
        yield from read(part, request)

    monkeypatch.setattr(ParquetPart, "read", counted)
    write_lake(tmp_path / "lake", frame, 2)
    found = dr.quantiles(tmp_path / "lake", 0.5, ["x", "n"], by="h").compute()
    np.testing.assert_allclose(found, frame.groupby("h")[["x", "n"]].median(), rtol=1e-12)
    assert len(reads) == 2


def test_times_and_large_integers_stay_exact_through_the_shuffle():
    rows = np.arange(30 * 201)
    table = pa.table({"g": rows % 30, "n": rows + 2**60, "t": pa.array(rows, pa.timestamp("ns"))})
    found = dr.quantiles(table, 0.5, by="g").compute()
    assert found["n"].tolist() == [2**60 + 3000 + g for g in range(30)]
    assert found["t"].astype("int64").tolist() == [3000 + g for g in range(30)]
