"""Under default settings, weights stand for the whole table, and a flat start is no plateau."""

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import dask_reduce as dr


def test_weights_stand_for_small_strata_too():
    frame = pd.DataFrame({"s": [0] * 900 + [*range(1, 51)] * 2})
    sample = dr.stratified_sample(frame, "s", 100, output_weight="w", random_state=0)
    assert len(sample) == 100
    assert sample.groupby("s")["w"].sum().to_dict() == pytest.approx(
        dict(frame["s"].value_counts())
    )
    with pytest.raises(dr.DataError, match="all 51 strata.*min_per_stratum=0"):
        dr.stratified_sample(frame, "s", 20, output_weight="w")
    assert len(dr.stratified_sample(frame, "s", 20, min_per_stratum=0, output_weight="w")) == 20


@pytest.mark.parametrize("seed", range(3))
def test_inverse_weights_give_haldanes_estimate(seed):
    frame = pd.DataFrame({"rare": np.arange(1000) % 20 == 7})
    sample = dr.inverse_sample(frame, "rare", {True: 3}, random_state=seed, output_weight="w")
    assert sample["w"].sum() == pytest.approx(1000)
    assert sample["w"][sample["rare"]].sum() == pytest.approx(1000 * 2 / (len(sample) - 1))


def test_a_curve_that_starts_flat_is_followed():
    x = np.random.default_rng(0).normal(size=4000)
    tree = DecisionTreeClassifier(min_samples_leaf=300)  # it cannot split the first four samples
    found = dr.incremental_sample(
        pd.DataFrame({"x": x, "y": x > 0}), "y", tree, start=50, random_state=0
    )
    assert found.score > 0.95
