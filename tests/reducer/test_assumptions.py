"""Changes in a dropped column that are easy to miss."""

import numpy as np
import pandas as pd
import pytest
from support import partitioned

import dask_reduce as dr

URL = "https://example.com/a/path/that/is/longer/than/a/label/v"
X = np.random.default_rng(0).normal(size=200)
FRAME = pd.DataFrame({"x": X, "twice": 2 * X, "rate": 1234567.3, "url": URL + "1", "y": X > 0})


@pytest.fixture(scope="module")
def reducer():
    return dr.Reducer(max_loss=None).fit(FRAME, "y")


def changes(frame, reducer):
    found = dr.drift(frame, reducer)
    return found["change"][found["change"] != ""].to_dict()


@pytest.mark.parametrize(
    ("column", "values", "change"),
    [
        ("rate", [1234567.3] * 100 + [1234567.4] * 100, "was constant, and now varies"),
        ("rate", 1234568.3, "was another constant"),
        ("rate", [[1]] * 200, "now holds nested values"),
        ("url", [URL + "1"] * 100 + [URL + "2"] * 100, "was constant, and now varies"),
        ("url", URL + "2", "was another constant"),
        ("twice", "n/a", "now holds text"),
    ],
)
def test_a_change_is_named(reducer, column, values, change):
    later = FRAME.assign(**{column: values})
    assert changes(later, reducer) == {column: change}
    if "varies" in change:
        assert changes(partitioned(later, 2), reducer) == {column: change}


def test_another_width_and_an_older_plan_are_no_change(reducer, monkeypatch):
    assert changes(FRAME, reducer) == changes(FRAME.astype({"rate": "float32"}), reducer) == {}
    monkeypatch.setattr(reducer, "constants_", {"rate": "1.23457e+06", "url": URL[:40] + "~"})
    assert changes(FRAME, reducer) == {}


def test_a_copy_has_lapsed_where_its_original_is_null(reducer):
    gaps = FRAME.assign(x=FRAME["x"].where(FRAME["y"]))
    assert changes(gaps, reducer) == {"twice": "no longer follows from x"}
    assert changes(gaps.assign(twice=2 * gaps["x"]), reducer) == {}
