"""Large row groups of an Arrow dataset are streamed, and give the rows that its scanner gives."""

import datetime

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as pe
import pytest

import dask_reduce as dr
from dask_reduce.core.batch import ReadRequest

ROWS = 600
TABLE = pa.table(
    {
        "row": pa.array(range(ROWS), pa.int32()),
        "text": [None if i % 7 == 0 else "long text " * (i % 30) for i in range(ROWS)],
        "kind": pa.array(["a", "b", "c"] * (ROWS // 3)).dictionary_encode(),
        "nested": [{"a": i, "b": [str(i)]} for i in range(ROWS)],
        "nested.a": np.arange(ROWS) / 2,
        "time": pa.array(np.arange(ROWS) * 1001, pa.timestamp("ns")),
    }
)


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    for module in ("core.batch", "io.layout"):
        monkeypatch.setattr(f"dask_reduce.{module}.WIDE_BYTES", 1000)
    monkeypatch.setattr("dask_reduce.io.in_memory._STREAMED_BATCHES", 3)


def batches_of(dataset, names):
    parts = dr.read(dataset).parts
    return (
        batch.to_arrow(names) for part in parts for batch in part.read(ReadRequest.whole(names))
    )


def assert_as_scanned(dataset, names=None):
    names = names or dataset.schema.names
    read = [row for batch in batches_of(dataset, names) for row in batch.to_pylist()]
    assert read == dataset.to_table().select(names).to_pylist()


@pytest.mark.parametrize("group_rows", [ROWS, 595])
@pytest.mark.parametrize("names", [None, ["nested.a", "row"], ["year"], ["added", "text"]])
def test_keys_absent_columns_and_wider_types(names, group_rows, tmp_path):
    for year in ("2020", "__HIVE_DEFAULT_PARTITION__"):
        (folder := tmp_path / f"year={year}").mkdir()
        pq.write_table(TABLE, folder / "a.parquet", group_rows)
    schema = TABLE.schema.set(0, pa.field("row", pa.int64()))
    schema = pa.schema([*schema, ("year", pa.int16()), ("added", pa.string())])
    assert_as_scanned(ds.dataset(tmp_path, schema, partitioning="hive"), names)


def test_chosen_row_groups_and_a_key_that_is_also_stored(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet", 200)
    whole = ds.dataset(tmp_path)
    fragments = [
        whole.format.make_fragment(whole.files[0], whole.filesystem, ds.field("row") == 5, groups)
        for groups in ([0, 2], [])
    ]
    assert_as_scanned(ds.FileSystemDataset(fragments, whole.schema, whole.format, whole.filesystem))


def test_the_unit_of_int96_times_is_the_datasets(tmp_path):
    table = pa.table({"time": [datetime.datetime(9999, 1, 1)] * ROWS})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    options = ds.ParquetReadOptions(coerce_int96_timestamp_unit="ms")
    assert_as_scanned(ds.dataset(tmp_path, format=ds.ParquetFileFormat(options)))


class _Kms(pe.KmsClient):
    def wrap_key(self, key, name):
        return key.hex()

    def unwrap_key(self, wrapped, name):
        return bytes.fromhex(wrapped)


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encrypted_files(plaintext_footer, tmp_path):
    factory, kms = pe.CryptoFactory(lambda _: _Kms()), pe.KmsConnectionConfig()
    config = pe.EncryptionConfiguration(
        "footer", column_keys={"column": ["text"]}, plaintext_footer=plaintext_footer
    )
    properties = factory.file_encryption_properties(kms, config)
    pq.write_table(TABLE, tmp_path / "a.parquet", encryption_properties=properties)
    decryption = ds.ParquetDecryptionConfig(factory, kms, pe.DecryptionConfiguration())
    options = ds.ParquetFragmentScanOptions(decryption_config=decryption)
    format_ = ds.ParquetFileFormat(default_fragment_scan_options=options)
    assert_as_scanned(ds.dataset(tmp_path, format=format_))


def test_a_row_group_is_not_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_reduce.core.batch.WIDE_BYTES", 100_000)
    table = pa.table({"text": pa.repeat("a" * 10_000, 2000)})
    pq.write_table(table, tmp_path / "a.parquet")
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() for _ in batches_of(ds.dataset(tmp_path), ["text"])]
    assert max(held) - before < table.nbytes / 10


def test_a_delta_table_with_statistics_and_a_new_column(tmp_path):
    table = TABLE.select(["row", "text", "nested"]).append_column("day", [[1, None] * (ROWS // 2)])
    deltalake.write_deltalake(tmp_path, table, partition_by=["day"])
    table = table.append_column("same", [["a"] * ROWS])
    deltalake.write_deltalake(tmp_path, table, mode="append", schema_mode="merge")
    assert_as_scanned(deltalake.DeltaTable(tmp_path).to_pyarrow_dataset())
