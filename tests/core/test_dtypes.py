"""The names of types in plans, and whether a column's type suits the fit."""

import pyarrow as pa
import pytest

import dask_reduce as dr
from dask_reduce.core.dtypes import require_same_family, type_family, type_from_name, type_name

#: As saved plans hold them.
SIMPLE = [
    (pa.null(), "null", ""),
    (pa.bool_(), "bool", "numbers"),
    (pa.uint16(), "uint16", "numbers"),
    (pa.float16(), "halffloat", "numbers"),
    (pa.float32(), "float", "numbers"),
    (pa.float64(), "double", "numbers"),
    (pa.large_string(), "large_string", "text"),
    (pa.binary(), "binary", "text"),
    (pa.date32(), "date32[day]", "times without a zone"),
    (pa.timestamp("ms"), "timestamp[ms]", "times without a zone"),
    (pa.timestamp("ns", "+02:00"), "timestamp[ns, tz=+02:00]", "times with a zone"),
    (pa.time64("us"), "time64[us]", "times of day"),
    (pa.duration("s"), "duration[s]", "durations"),
]
COMPOSED = [
    (pa.decimal128(9, 2), "decimal128(9, 2)", "numbers"),
    (pa.binary(3), "fixed_size_binary[3]", "text"),
    (pa.uuid(), "extension<arrow.uuid>", "text"),
    (
        pa.dictionary(pa.int32(), pa.string(), True),
        "dictionary<values=string, indices=int32, ordered=1>",
        "text",
    ),
    (pa.list_(pa.field("e", pa.int8(), False)), "list<e: int8 not null>", "nested values"),
    (pa.list_(pa.float32(), 2), "fixed_size_list<item: float>[2]", "nested values"),
    (pa.struct({"a": pa.int8(), "b": pa.null()}), "struct<a: int8, b: null>", "nested values"),
    (
        pa.map_(pa.field("k", pa.string(), False), pa.int8(), True),
        "map<string ('k'), int8, keys_sorted>",
        "nested values",
    ),
]


@pytest.mark.parametrize(("type_", "name", "expected"), SIMPLE + COMPOSED)
def test_names_and_families(type_, name, expected):
    assert type_name(type_) == name
    assert type_family(type_) == type_family(name) == expected


def test_only_simple_names_are_read_back():
    assert [type_from_name(name) for _, name, _ in SIMPLE] == [type_ for type_, _, _ in SIMPLE]
    for _, name, _ in COMPOSED:
        with pytest.raises(ValueError, match="simple type"):
            type_from_name(name)


def test_a_column_may_change_its_type_only_within_its_family():
    require_same_family("x", pa.int8(), "double")
    require_same_family("x", pa.null(), pa.date32())
    with pytest.raises(dr.InputTypeError, match="'x' holds string, but held numbers in fit"):
        require_same_family("x", pa.string(), "double")
