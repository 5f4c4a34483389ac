"""Targets that are given as arrays."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier

import dask_reduce as dr


@pytest.mark.parametrize("container", [list, tuple])
def test_nan_among_text_labels_is_no_class(container):
    X, y = np.arange(21.0)[:, None], container([np.nan, *"ab" * 10])
    assert dr.C45Classifier().fit(X, y).classes_.tolist() == ["a", "b"]
    sampler = dr.AverageSampler(DecisionTreeClassifier(), 2, random_state=0)
    assert sampler.fit(X, y).classes_.tolist() == ["a", "b"]
