"""Rules keep the rare classes that the tree finds."""

import numpy as np
import pandas as pd
import pytest

import dask_reduce as dr


def table(rows):
    frame = pd.DataFrame(np.random.default_rng(0).random((rows, 3)), columns=list("abc"))
    return frame.assign(label=np.where(frame["a"] > 0.5, "high", "low"))


RARE = {
    "tail": lambda frame: frame["b"].rank() <= 19,
    "corner": lambda frame: (frame["b"] < 0.04) & (frame["c"] < 0.04),
    "many leaves": lambda frame: frame["shop"] != "main",
}


@pytest.mark.parametrize("kind", RARE)
def test_a_class_that_the_sample_barely_sees(kind, monkeypatch):
    monkeypatch.setattr("dask_reduce.tree.c45.SAMPLE_ROWS", 1000)
    frame = table(15_000).assign(shop="main")
    if kind == "many leaves":
        frame.loc[:119, "shop"] = [f"s{i % 12}" for i in range(120)]
    frame.loc[RARE[kind](frame), "label"] = "rare"
    tree = dr.C45Classifier().fit(frame, "label")
    by_tree = tree.predict(frame) == "rare"
    assert tree.rules_.sampled
    assert by_tree.sum() >= 15
    assert ((tree.rules_.predict(frame) == "rare") == by_tree).all()


def test_simplifying_costs_a_class_no_more_than_its_share():
    random = np.random.default_rng(24)
    frame = pd.DataFrame(random.normal(size=(1000, 3)), columns=list("abc"))
    rare = (frame["a"] + frame["b"] + 0.5 * random.normal(size=1000) > 2.3).to_numpy()
    tree = dr.C45Classifier().fit(frame, rare)
    lost = tree.predict(frame) & ~tree.rules_.predict(frame)
    assert lost[rare].mean() <= rare.mean() < 0.1


def test_minimal_rules_cover_a_rare_class():
    frame = pd.DataFrame({"x": np.arange(20_000) % 2})
    frame.loc[:2, "x"] = 2
    found = dr.minimal_rules(frame.assign(label=frame["x"]), "label", sample_rows=100)
    assert found.rules.set_index("then")["rows"].to_dict() == {0: 9998, 1: 9999, 2: 3}
    assert found.sample_rows == 100
