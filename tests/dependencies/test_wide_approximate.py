import itertools

import numpy as np
import pandas as pd
import pytest

import dask_reduce as dr


def test_a_wide_table_is_refused_before_any_exact_search(monkeypatch):
    monkeypatch.delattr("dask_reduce.dependencies.discover.exact_dependencies")
    frame = pd.DataFrame(np.random.default_rng(0).integers(5, size=(2000, 100)))
    with pytest.raises(dr.LimitError, match="smaller max_lhs"):
        dr.discover_dependencies(frame, max_error=0.01, max_dependencies=100_000)


def test_exact_dependencies_do_not_count_against_an_approximate_search():
    frame = pd.DataFrame(np.random.default_rng(0).integers(200, size=(100, 8)))
    found = dr.discover_dependencies(frame, max_error=0.4, max_dependencies=60)
    assert {(d.lhs, d.rhs) for d in found} == {
        ((a,), b) for a, b in itertools.permutations(frame, 2)
    }
    assert found.keys == dr.discover_dependencies(frame).keys
    with pytest.raises(dr.LimitError):
        dr.discover_dependencies(frame, max_dependencies=60)
