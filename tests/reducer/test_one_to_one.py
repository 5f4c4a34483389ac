import itertools

import numpy as np
import pandas as pd
import pytest

import dask_reduce as dr
from dask_reduce.reducer import one_to_one


@pytest.mark.parametrize("seed", range(4))
def test_classes_equal_those_from_all_pairs(seed, request):
    rng = np.random.default_rng(seed)
    codes = np.sort(rng.integers(6, size=600)) if seed % 2 else rng.integers(6, size=600)
    columns = {}
    for i in range(12):
        labels = np.array([None, *"abcde"], object) if i % 3 else np.arange(6)
        columns[f"c{i}"] = rng.choice(labels, 6, replace=i % 4 == 0)[codes]
    frame = pd.DataFrame(columns)
    frame.loc[599, ["c1", "c2"]] = "other"
    expected = {}
    for first, second in itertools.combinations(frame, 2):
        sizes = {
            len(frame[names].drop_duplicates()) for names in ([first], [second], [first, second])
        }
        if len(sizes) == 1:
            expected.setdefault(second, f"one to one with {first}")
    if seed < 3:
        request.getfixturevalue("small_tasks")
    (found,) = dr.scan(frame, one_to_one.OneToOneColumns([list(frame)])).compute()
    assert expected
    assert {name: fate.detail for name, fate in found.fates().items()} == expected


def test_one_hot_columns_are_each_tallied_once(monkeypatch):
    tallies, factorize = [], one_to_one._factorize
    monkeypatch.setattr(
        one_to_one, "_factorize", lambda array: tallies.append(1) or factorize(array)
    )
    frame = pd.get_dummies(np.arange(1000) % 100).add_prefix("is_")
    reducer = dr.Reducer(max_loss=None).fit(frame.assign(copy=~frame["is_7"]), np.arange(1000) % 3)
    assert reducer.fates_.query("reason == 'equivalent'").index.tolist() == ["copy"]
    assert len(tallies) == 101
