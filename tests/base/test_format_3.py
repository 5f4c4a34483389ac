"""Plans that release 0.4.0 saved. The figures are those that the same release gave."""

import pytest
from learning import table
from support import ROOT

import dask_reduce as dr

PLANS = ROOT / "tests/base/format_3"


@pytest.mark.parametrize(
    ("name", "total", "losses"),
    [("trees", 26.097372, [0.008111, 0.006559]), ("linear", 39.277093, [0.01625])],
)
def test_a_searched_plan_reduces_and_verifies_as_it_did(name, total, losses):
    loaded = dr.load(PLANS / f"Reducer.{name}.json")
    small = loaded.reduce(table(2000))
    assert list(small) == ["a", "b", "kind", "label", "sample_weight"]
    assert (len(small), small.index.to_numpy().sum()) == (1000, 993_671)
    assert small["a"].sum() == pytest.approx(total)
    checks = dr.verify(loaded, table(3000, seed=1)).checks
    assert checks["loss"].tolist() == pytest.approx(losses, abs=1e-5)


def test_a_storage_plan_rounds_as_it_did():
    rounded = dr.load(PLANS / "Reducer.storage.json").transform(table(2000))
    assert list(rounded) == list(table(1))
    assert (rounded["a"].nunique(), rounded["a"].sum()) == (59, pytest.approx(21.3))
