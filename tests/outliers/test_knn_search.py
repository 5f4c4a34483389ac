import importlib
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba.extending import models

import dask_reduce
from dask_reduce.outliers.knn_search import NeighbourSearch


def by_brute_force(points, places, count):
    distances = np.nansum((places[:, None] - points) ** 2, axis=2)
    return distances.argsort(axis=1, kind="stable")[:, :count]


@given(
    st.integers(0, 1000),
    st.integers(2, 300),
    st.integers(1, 40),
    st.integers(1, 50),
    st.sampled_from([0, 1e4, 1e11]),
    st.sampled_from([0, 0.3]),
)
def test_neighbours_are_exact(seed, rows, width, count, far, gaps):
    # Far from the origin, float32 cannot tell the points of a cluster apart.
    rng, count = np.random.default_rng(seed), min(count, rows - 1)
    points, places = (
        rng.normal(size=(n, width)) + far * rng.integers(0, 2, (n, 1)) for n in (rows, 20)
    )
    places[rng.random(places.shape) < gaps] = np.nan
    found = NeighbourSearch(points, np.arange(rows) * 1.0).targets_near(
        places.T, np.full(20, -1.0), count
    )
    distances = np.nansum((places[:, None] - points) ** 2, axis=2)
    expected = np.take_along_axis(distances, by_brute_force(points, places, count), 1)
    np.testing.assert_allclose(np.take_along_axis(distances, found.astype(int), 1), expected, 1e-13)
    assert all(len(set(row)) == count for row in found)


def test_a_row_is_left_out_only_once_and_only_with_its_own_target():
    search = NeighbourSearch(np.array([[0.0], [0], [0], [1], [2]]), np.array([7.0, 7, 8, 9, 10]))
    found = search.targets_near(np.array([[0.0, 0, 0, 0.1]]), np.array([7.0, 8, 5, 7]), 3)
    assert found.tolist() == [[7, 8, 9], [7, 7, 9], [7, 7, 8], [7, 7, 8]]


@pytest.mark.parametrize("order", [1, -1])
def test_many_rows_at_one_place_count_in_proportion(order):
    search = NeighbourSearch(np.zeros((1000, 2)), np.repeat([0.0, 1], [200, 800])[::order])
    assert search.targets_near(np.zeros((2, 1)), np.ones(1), 10).sum() == 8


def test_only_the_search_needs_numbas_undocumented_data_model(monkeypatch):
    importlib.import_module("dask_reduce.outliers.detector")  # so that its other imports are kept
    monkeypatch.delattr(models, "PrimitiveModel")
    monkeypatch.delattr(dask_reduce, "outliers")
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith("dask_reduce.outliers")]:
            del sys.modules[name]
        # A second import of the filter itself would register a second class for saved plans.
        importlib.import_module("dask_reduce.outliers.detector")
        with pytest.raises(AttributeError, match="PrimitiveModel"):
            importlib.import_module("dask_reduce.outliers.knn_search")
