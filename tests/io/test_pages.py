"""Our decoding of pages, against Arrow's reader."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write_files

import dask_reduce as dr
from dask_reduce.io import pages

TYPES = [
    *(pa.int8(), pa.int32(), pa.int64(), pa.uint32(), pa.uint64(), pa.float32(), pa.float64()),
    *(pa.date32(), pa.timestamp("ns", "Asia/Tokyo"), pa.duration("us"), pa.time32("ms")),
    *(pa.decimal128(9, 2), pa.decimal128(18, 5)),
]


def column(type_, rows, distinct, nulls, rng):
    """Random values and nulls, both with long runs too."""
    numbers = rng.integers(distinct, size=rows)
    numbers[rows // 2 : rows // 2 + 99] = 1
    missing = rng.random(rows) < nulls
    missing[:1001], missing[-1203:] = nulls > 0, False
    if pa.types.is_decimal(type_):
        signed = pa.array(numbers - 50, mask=missing)
        return signed.cast(pa.decimal128(38, 0)).view(type_)
    if pa.types.is_temporal(type_):
        return pa.array(numbers.astype(f"i{type_.byte_width}"), mask=missing).view(type_)
    return pa.array((numbers - 50).astype(type_.to_pandas_dtype()), mask=missing)


def decoded(content, at, rows):
    source = pa.BufferReader(content)
    file = pq.ParquetFile(source)
    leaf, type_ = file.schema.column(at), file.schema_arrow.types[at]
    assert pages.can_decode(leaf, type_)
    return pages.decode(source, leaf, file.metadata.row_group(0).column(at), type_, rows)


def written(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, store_decimal_as_integer=True, max_rows_per_page=777, **options)
    return sink.getvalue()


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    "options",
    [
        {"compression": "none"},
        {"compression": "snappy", "use_dictionary": False},
        {"compression": "zstd", "dictionary_pagesize_limit": 2000, "write_page_checksum": True},
        {"compression": "gzip", "write_statistics": False},
    ],
)
def test_any_rows_are_those_that_arrow_reads(version, options):
    rng, size = np.random.default_rng(0), 5003
    kinds = [(1, 0), (3, 0.3), (10**6, 0), (10**6, 0.3), (100, 0.99)]
    columns = [column(type_, size, *kind, rng) for type_ in TYPES for kind in kinds]
    fields = [pa.field(str(i), c.type, c.null_count or i % 2) for i, c in enumerate(columns)]
    content = written(pa.table(columns, pa.schema(fields)), data_page_version=version, **options)
    for at, expected in enumerate(pq.read_table(content).columns):
        assert decoded(content, at, None).equals(expected.combine_chunks())
        for rows in ([0], [size - 1], [776, 777, 777], np.sort(rng.integers(size, size=6000))):
            assert decoded(content, at, np.array(rows)).equals(expected.take(rows).combine_chunks())


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_changed_byte_is_declined_or_changes_nothing(version):
    rng = np.random.default_rng(1)
    expected = column(pa.float64(), 2500, 20, 0.3, rng)
    options = {"data_page_version": version, "compression": "none", "write_page_checksum": True}
    content = written(pa.table({"x": expected}), **options).to_pybytes()
    start, end = pages.span_of(pq.read_metadata(pa.BufferReader(content)).row_group(0).column(0))
    for at in range(start, end, 3):
        damaged = content[:at] + bytes([content[at] ^ 0xFF]) + content[at + 1 :]
        found = decoded(damaged, 0, None)
        assert found is None or found.equals(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": 35_000},
        {"row_group_size": 70_000, "store_decimal_as_integer": True, "compression": "lz4"},
        {"use_dictionary": False, "use_byte_stream_split": ["0", "5"]},
    ],
)
def test_samples_and_columns_with_nulls(tmp_path, options):
    rng, size = np.random.default_rng(2), 70_000
    types = [*TYPES, pa.timestamp("s"), pa.uint8(), pa.float16(), pa.time32("s")]
    columns = {str(i): column(type_, size, 999, i % 2 * 0.3, rng) for i, type_ in enumerate(types)}
    columns["text"] = columns["1"].cast(pa.large_string())
    columns["deep"] = pa.StructArray.from_arrays([columns["2"]], ["2"])
    write_files(tmp_path, columns, **options)
    expected = pq.read_table(tmp_path)
    assert dr.read(tmp_path).to_arrow().equals(expected)
    for step in (50, 69_000):
        sample = dr.systematic_sample(tmp_path, step=step).to_arrow()
        assert sample.equals(dr.systematic_sample(expected, step=step))


def test_damage_under_a_sampled_row_names_the_file(tmp_path):
    options = {"use_dictionary": False, "compression": "none", "write_page_checksum": True}
    path = write_files(tmp_path, {"x": np.arange(40_000)}, **options) / "part-0.parquet"
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(b"\xff")
    with pytest.raises(dr.SourceError, match="part-0.parquet"):
        dr.systematic_sample(tmp_path, step=100).compute()
