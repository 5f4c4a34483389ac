"""`compact=True` changes the rows' order and number, but no value and no total weight."""

import collections
import datetime
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import no_compute, partitioned, write_files, write_lake

import dask_reduce as dr
from dask_reduce.io.parquet import ParquetPart
from dask_reduce.reducer import compact

AWKWARD = {
    "float": pa.array([0.0, -0.0, float("nan"), None, -1.5]),
    "text": pa.array(["", None, "a", "ab"]),
    "decimal": pa.array([Decimal("1.10"), Decimal("-1.10"), None]),
    "huge": pa.array([2**64 - 1, 2**64 - 2, None], pa.uint64()),
    "day": pa.array([datetime.date(2024, 1, 1), datetime.date(2024, 1, 2), None]),
    "level": pa.array(["u", "v", None]).dictionary_encode(),
    "list": pa.array([["a", "b"], ["ab"], ["ab", ""], [], [None], None]),
    "struct": pa.array([{"a": None, "b": [1.0]}, {"a": 1, "b": []}, {"a": None, "b": None}, None]),
    "map": pa.array([[("a", 1)], [("a", 2)], [], None], pa.map_(pa.string(), pa.int8())),
    "pair": pa.array([[1, 2], [2, 1]], pa.list_(pa.int8(), 2)),
}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "many": rng.integers(0, 4, 1500).astype("int8"),
            "city": pd.Categorical(rng.choice(["b", "a", "c"], 1500), ["c", "b", "a", "unused"]),
            "w": rng.choice([0, 0.1, 3], 1500, p=[0.1, 0.8, 0.1]),
            "y": rng.random(1500) < 0.3,
        }
    )


def totals(table, weight):
    """The weights of each distinct row. `repr` tells NaN, null and the two zeros apart."""
    found = collections.defaultdict(list)
    for row in pa.table(table).to_pylist():
        value = row.get(weight, 1)
        row.pop("sample_weight", None)
        found[repr(row)].append(value)
    return found


def assert_same_information(merged, plain, weight="sample_weight"):
    after, before = totals(merged, "sample_weight"), totals(plain, weight)
    assert {row: len(w) for row, w in after.items()} == {
        row: min(len(w), 20) for row, w in before.items()
    }
    assert {row: sum(w) for row, w in after.items()} == pytest.approx(
        {row: sum(w) for row, w in before.items()}, rel=1e-12
    )


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"weights": "w", "n_rows": 900}])
def test_weights_add_up_and_rows_are_sorted(frame, options, tmp_path):
    reducer = dr.Reducer(max_loss=None, compact=True, **options).fit(frame, "y")
    reducer.save(tmp_path / "plan.json")
    merged = dr.load(tmp_path / "plan.json").reduce(frame)
    assert len(reducer.transform(frame)) == len(frame)
    plain = reducer.set_params(compact=False).reduce(frame).reset_index(drop=True)
    assert_same_information(merged, plain, "w" if options == {"weights": "w"} else "sample_weight")
    assert len(merged) < len(plain)
    assert merged.dtypes[plain.columns].equals(plain.dtypes)
    assert merged["y"].is_monotonic_increasing or merged["w"].is_monotonic_increasing


def test_only_equal_values_merge(tmp_path):
    rows = [dict.fromkeys(AWKWARD, 0) | {n: i} for n, a in AWKWARD.items() for i in range(len(a))]
    table = pa.table({n: a.take([row[n] for row in rows] * 22) for n, a in AWKWARD.items()})
    table = table.append_column("y", pa.array(np.arange(len(table)) < len(rows)))
    lake = dr.read(write_lake(tmp_path, table, 3))
    reducer = dr.Reducer(keep=list(AWKWARD), max_loss=None, compact=True).fit(lake, "y")
    assert_same_information(reducer.reduce(lake).to_arrow(), lake.to_arrow())


def test_blocks_give_the_same_rows_for_any_partitioning(frame, monkeypatch):
    monkeypatch.setattr(compact, "_BLOCK_BYTES", 12_000)
    reducer = dr.Reducer(max_loss=None, compact=True).fit(frame, "y")
    expected = reducer.reduce(frame)
    assert_same_information(expected, frame)
    assert not expected["y"].is_monotonic_increasing
    for parts in (1, 3):  # their sizes are unknown, so each has as many tasks
        with no_compute():
            lazy = reducer.reduce(partitioned(frame, parts))
        assert isinstance(lazy, dd.DataFrame)
        assert lazy.compute().to_numpy().tolist() == expected.to_numpy().tolist()


def test_a_shuffle_makes_the_listed_passes(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(compact, "_BLOCK_BYTES", 30_000)
    lake = write_lake(tmp_path, frame, 1)
    reads, read = [], ParquetPart.read
    monkeypatch.setattr(ParquetPart, "read", lambda *args: reads.append(1) or read(*args))
    reducer = dr.Reducer(max_loss=None, compact=True)
    reducer.fit(lake, "y").reduce(lake).to_arrow()
    assert len(reads) == len(reducer.passes(lake, "y"))


def test_int96_times_keep_their_nanoseconds(tmp_path):
    table = pa.table({"at": pa.array([1, 2] * 30, pa.timestamp("ns")), "y": [0, 1, 1] * 20})
    lake = write_files(tmp_path / "in", table, use_deprecated_int96_timestamps=True)
    reducer = dr.Reducer(keep="at", max_loss=None, compact=True).fit(lake, "y")
    dr.write_parquet(reducer.reduce(lake), tmp_path / "out")
    assert set(pq.read_table(tmp_path / "out")["at"].cast(pa.int64()).to_pylist()) == {1, 2}


def test_a_pandas_frame_keeps_its_own_values(frame):
    frame["band"] = pd.cut(frame["many"], 2)
    merged = dr.Reducer(keep="band", max_loss=None, compact=True).fit(frame, "y").reduce(frame)
    assert merged["band"].equals(pd.cut(merged["many"], 2))


def test_refusals(frame):
    with pytest.raises(dr.ParameterError, match="compact needs a target"):
        dr.Reducer(compact=True).fit(frame)
    with pytest.raises(dr.ParameterError, match="already has a column 'sample_weight'"):
        dr.Reducer(keep="sample_weight", max_loss=None, compact=True).fit(
            frame.assign(sample_weight=2), "y"
        )
