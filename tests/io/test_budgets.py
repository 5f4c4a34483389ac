"""Batches, samples and summaries are bounded in decoded bytes, however the text is stored."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import dask_reduce as dr
from dask_reduce.core.batch import ReadRequest, value_bytes
from dask_reduce.reducer.config import Config
from dask_reduce.reducer.fit import fit
from dask_reduce.sampling.bottom_k_in_memory import bounded_sample

BUDGET = 100_000
ROWS = 2000
LONG = "long text " * 50


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    for module in ("core.batch", "io.layout", "io.writer"):
        monkeypatch.setattr(f"dask_reduce.{module}.WIDE_BYTES", BUDGET)
    monkeypatch.setattr("dask_reduce.io.parquet._SMALL_ROWS", 500)
    monkeypatch.setattr("dask_reduce.io.parquet._MIN_STEP_ROWS", 16)


def size(value):
    if isinstance(value, (list, tuple)):
        return sum(map(size, value))
    if isinstance(value, dict):
        return size(list(value.values()))
    return 0 if value is None else len(value) if isinstance(value, (str, bytes)) else 8


def largest_batch(data):
    """The bytes in the largest batch of column x, and all its values."""
    batches = [
        batch["x"].to_pylist()
        for part in dr.read(data).parts
        for batch in part.read(ReadRequest.whole(["x"]))
    ]
    return max(map(size, batches)), [value for batch in batches for value in batch]


def late(value, early):
    return [early] * (ROWS // 2) + [value] * (ROWS // 2)


COLUMNS = {
    "repeated": pa.array([LONG] * ROWS),
    "distinct": pa.array([f"{i}{LONG}" for i in range(ROWS)]),
    "after short ones": pa.array(late(LONG, "a")),
    "after nulls": pa.array(late(LONG, None), pa.large_string()),
    "bytes": pa.array(late(LONG.encode(), b"")),
    "fixed size": pa.array([LONG.encode()] * ROWS, pa.binary(len(LONG))),
    "categories": pa.array(late(LONG, "a")).dictionary_encode(),
    "views": pa.array(late(LONG, "a"), pa.string_view()),
    "json": pa.array(late(f'"{LONG}"', "1"), pa.json_()),
    "lists of text": pa.array(late([LONG, "a"], [])),
    "lists of numbers": pa.array([[0.0] * 64] * ROWS),
    "structs": pa.array(late({"a": 1, "b": LONG}, None)),
    "maps": pa.array(late([("k", LONG)], None), pa.map_(pa.string(), pa.string())),
}


@pytest.mark.parametrize("group_rows", [ROWS, 300])
@pytest.mark.parametrize("kind", COLUMNS)
def test_parquet_batches_fit(kind, group_rows, tmp_path):
    pq.write_table(pa.table({"x": COLUMNS[kind]}), tmp_path / "a.parquet", group_rows)
    largest, values = largest_batch(tmp_path)
    assert largest <= BUDGET
    assert values == COLUMNS[kind].to_pylist()


@pytest.mark.parametrize("text", [LONG, "a"])
def test_shared_prefixes_are_read_within_the_budget(text, tmp_path):
    table, encoding = pa.table({"x": [text] * ROWS}), {"x": "DELTA_BYTE_ARRAY"}
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, column_encoding=encoding)
    largest, values = largest_batch(tmp_path)
    assert largest <= BUDGET
    assert values == [text] * ROWS


def test_other_sources_come_in_batches_that_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_reduce.io.in_memory._SCANNED_ROWS", 50)
    table = pa.table({"x": COLUMNS["repeated"]})
    ds.write_dataset(
        table, tmp_path, format="parquet", max_rows_per_file=400, max_rows_per_group=400
    )
    frames = [table.to_pandas().astype(dtype) for dtype in ("str", object, "category")]
    for data in (table, *frames, tmp_path, ds.dataset(tmp_path)):
        largest, values = largest_batch(data)
        assert largest <= 2 * BUDGET
        assert values == [LONG] * ROWS


@pytest.mark.parametrize("kind", [kind for kind in COLUMNS if kind != "structs"])
def test_value_bytes_of_a_slice(kind):
    array = COLUMNS[kind][ROWS // 2 - 3 : ROWS // 2 + 3]
    assert value_bytes(array).tolist() == list(map(size, array.to_pylist()))


def test_outputs_have_row_groups_and_partitions_that_fit(tmp_path):
    table = pa.table({"x": COLUMNS["repeated"]})
    pq.write_table(table, tmp_path / "a.parquet", 200)
    repeated = dr.random_sample(dr.read(table[:10]), ROWS, replace=True)
    for data in (tmp_path / "a.parquet", repeated):
        assert dr.write_parquet(data, tmp_path / "out", overwrite=True).rows == ROWS
        groups = [g for f in ds.dataset(tmp_path / "out").get_fragments() for g in f.row_groups]
        assert max(group.num_rows for group in groups) * len(LONG) <= 2 * BUDGET
    lengths = dr.read(tmp_path / "a.parquet").to_dask().map_partitions(len).compute()
    assert lengths.sum() == ROWS
    assert lengths.max() * len(LONG) <= 8 * BUDGET


def test_a_sample_ends_at_its_budget_whatever_the_partitions(request):
    texts = ["a" * length for length in late(1000, 10)]
    table = pa.table({"row": np.arange(ROWS), "x": texts})

    def drawn(rows, **budget):
        return bounded_sample(dr.read(table), table.column_names, rows, 0, **budget).result()

    sample = drawn(1500, max_bytes=200_000)
    assert sample.equals(drawn(len(sample)))
    assert size(drawn(len(sample) - 1)["x"].to_pylist()) <= 200_000 < size(sample["x"].to_pylist())
    request.getfixturevalue("small_tasks")
    assert drawn(1500, max_bytes=200_000).equals(sample)


def test_the_reducers_pilot_sample_fits(monkeypatch):
    monkeypatch.setattr("dask_reduce.reducer.fit_state.SAMPLE_BYTES", 2 * BUDGET)
    frame = pd.DataFrame({"x": COLUMNS["distinct"].to_pylist(), "y": np.linspace(0, 1, ROWS)})
    data = dr.read(frame)
    job, _ = fit(data, Config.from_params(dr.Reducer().get_params(), data, None))
    assert 256 <= job.pilot.num_rows <= 2 * BUDGET // len(LONG) + 1


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_long_texts_give_the_results_of_short_ones(dtype, monkeypatch):
    monkeypatch.setattr("dask_reduce.tree.c45.SAMPLE_ROWS", 100)
    rng = np.random.default_rng(0)
    short = pd.DataFrame({name: rng.choice([*"abc", None], 300) for name in "uvw"}, dtype="str")
    long = (LONG + short).astype(dtype)
    y = ((short["u"] == "a") ^ (short["v"] == "b")).to_numpy()
    assert set(dr.find_reduct(long, y).columns) == {"u", "v"}
    relief = [dr.rank_features(frame, y, "relief").compute()["score"] for frame in (short, long)]
    pd.testing.assert_series_equal(*relief)
    trees = [dr.C45Classifier().fit(frame, y).predict(frame) for frame in (short, long)]
    np.testing.assert_array_equal(*trees)
    kept = bounded_sample(dr.read(long.astype("str")), ["u"], 300, 0, hashed=True).result()["u"]
    assert max(map(size, kept.to_pylist())) < 100
    assert (pd.factorize(kept.to_pandas())[0] == pd.factorize(short["u"])[0]).all()


def test_counts_of_long_texts_forget_the_rare(monkeypatch, small_tasks):
    monkeypatch.setattr("dask_reduce.summaries.counts.EXACT_BYTES", 4 * BUDGET)
    monkeypatch.setattr("dask_reduce.summaries.counts._INEXACT_BYTES", BUDGET)
    texts = [LONG if i % 4 == 0 else f"{i}{LONG}" for i in range(ROWS)]
    row = dr.profile(pa.table({"x": texts})).compute().loc["x"]
    assert not row["exact"]
    assert row["distinct"] == pytest.approx(1501, rel=0.03)
    assert row["top"][0] == (LONG, pytest.approx(500, abs=ROWS / 512))


def test_groups_with_too_much_text_are_refused(monkeypatch):
    monkeypatch.setattr("dask_reduce.summaries.summary.MAX_KEY_BYTES", BUDGET)
    with pytest.raises(dr.LimitError, match="distinct values of 'x' take more"):
        dr.moments(pa.table({"x": COLUMNS["distinct"], "y": range(ROWS)}), by="x").compute()


def test_a_large_row_group_of_numbers_is_streamed_in_a_share_of_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_reduce.core.batch.MAX_CELLS", 8000)
    table = pa.table({name: np.arange(5000.0) for name in "abcd"})
    pq.write_table(table, tmp_path / "a.parquet")
    read = dr.read(tmp_path).to_arrow()
    assert read.equals(table)
    assert max(map(len, read.to_batches())) == 500


def test_an_arrow_dataset_keeps_its_folder_keys_across_row_groups(tmp_path):
    table = pa.table({"x": list("abcdef"), "key": list("uuuvvv")})
    options = {"partitioning": ["key"], "partitioning_flavor": "hive", "max_rows_per_group": 2}
    ds.write_dataset(table, tmp_path, format="parquet", preserve_order=True, **options)
    assert dr.read(ds.dataset(tmp_path, partitioning="hive")).to_arrow().equals(table)
