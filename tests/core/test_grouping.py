from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from dask_reduce.core.grouping import Tally, factorize_rows, union_keys

KINDS = {
    "narrow": lambda n: pa.array(n.astype(np.uint8)),
    "negative": lambda n: pa.array(n - 1500),
    "wide": lambda n: pa.array(n << 53),
    "unsigned": lambda n: pa.array((n - 1500).astype(np.uint64)),
    "floats": lambda n: pa.array(np.where(n % 9, n % 2 * (n - 1500) / 7, np.nan)),
    "dates": lambda n: pa.array(n.astype(np.int32)).view(pa.date32()),
    "money": lambda n: pa.array(n - 9).cast(pa.decimal128(38, 0)).view(pa.decimal128(15, 2)),
    "ids": lambda n: pa.array([f"{k}{'x' * (k % 19)}" for k in range(len(n))]),
    "text": lambda n: pa.array(["" if i == 1 else "x" * (i % 19) + str(i % 700) for i in n]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("nulls", [0, 0.3])
@pytest.mark.parametrize("size", [50, 6000])
def test_groups_are_those_of_python(kind, nulls, size):
    rng = np.random.default_rng(0)
    rows = pa.array(np.arange(size), mask=rng.random(size) < nulls)
    array = KINDS[kind](rng.integers(3000, size=size)).take(rows)[3:]
    values = [value if value == value else None for value in array.to_pylist()]
    tally = Tally.of([array])
    assert tally.keys[0].take(tally.codes).to_pylist() == values
    assert dict(zip(tally.keys[0].to_pylist(), tally.counts, strict=True)) == Counter(values)
    assert union_keys((), (array,))[0][0].to_pylist() == list(dict.fromkeys(values))


def test_texts_with_one_hash_stay_apart(monkeypatch):
    texts = pa.array([*map(str, range(5000)), "7"])
    assert Tally.of([texts]).codes.tolist() == [*range(5000), 7]
    monkeypatch.setattr("dask_reduce.core.grouping.words_of", lambda a: np.arange(len(a)) // 2)
    assert Tally.of([texts]).codes.tolist() == [*range(5000), 7]


@pytest.mark.parametrize(("width", "colliding"), [(1, False), (3, False), (3, True)])
def test_rows_of_words_are_numbered_as_they_appear(width, colliding, monkeypatch):
    if colliding:
        monkeypatch.setattr("dask_reduce.core.grouping.hash_combine", lambda hashes, words: None)
    matrix = np.random.default_rng(0).integers(0, 4, (200, width), np.uint64) << np.uint64(62)
    rows = list(map(tuple, matrix))
    distinct = list(dict.fromkeys(rows))
    codes, firsts = factorize_rows(matrix)
    assert codes.tolist() == list(map(distinct.index, rows))
    assert firsts.tolist() == list(map(rows.index, distinct))
    assert [len(part) for part in factorize_rows(matrix[:0])] == [0, 0]
