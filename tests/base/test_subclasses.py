"""A user's own estimators, written with the exported classes."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dask_reduce as dr
from dask_reduce.base.plan import Field

FRAME = pd.DataFrame({"x": np.arange(100) / 4, "label": ["a"] * 30 + ["b"] * 70})


class MidrangeBinner(dr.Binner):
    def _positions(self, points: dr.WeightedPoints, n_bins):
        return [(points.values[0] + points.values[-1]) / 2]


class ClassChangeBinner(dr.SupervisedBinner):
    def _splits(self, counts, most_bins):
        return np.flatnonzero(np.diff(counts.argmax(axis=1))) + 1


class Constant(dr.Step):
    writes = ("count",)

    def __init__(self, value):
        self.value = value

    def output(self, schema):
        return schema.append(pa.field("count", pa.int64()))

    def edit(self, batch, state):
        return dr.Edit(column=lambda name: pa.repeat(self.value, batch.num_rows))


class ColumnCounter(dr.Transformer):
    _saved = {"count": Field(int)}  # noqa: RUF012

    def __init__(self, columns=None):
        self.columns = columns

    def fit(self, X, y=None):
        dataset, names = self._open(X, y)
        self.count_ = len(names)
        self._mark_fitted(dataset.schema, y, names)
        return self

    def step(self):
        return Constant(self.count_)


def reloaded(fitted, folder):
    fitted.save(folder / "plan.json")
    return dr.load(folder / "plan.json")


@pytest.mark.parametrize(("kind", "first"), [(MidrangeBinner, 50), (ClassChangeBinner, 30)])
def test_a_binner_works_alone_and_in_a_reducer(kind, first, tmp_path):
    for estimator in (kind(), dr.Reducer(max_loss=None, binner=kind())):
        fitted = estimator.fit(FRAME, "label")
        for each in (fitted, reloaded(fitted, tmp_path)):
            assert each.transform(FRAME)["x"].tolist() == [0] * first + [1] * (100 - first)


def test_binners_can_be_compared():
    table = dr.compare_binners(FRAME, [MidrangeBinner(), ClassChangeBinner()], "label")
    assert table["inconsistency"].tolist() == pytest.approx([0.2, 0])


def test_a_transformer_is_saved_with_its_fields(tmp_path):
    loaded = reloaded(ColumnCounter().fit(FRAME), tmp_path)
    pd.testing.assert_frame_equal(loaded.transform(FRAME), FRAME.assign(count=1))


def test_a_class_that_is_not_imported_or_is_ambiguous(tmp_path):
    MidrangeBinner().fit(FRAME).save(path := tmp_path / "plan.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"estimator": "Twin"}))
    with pytest.raises(dr.PlanError, match=r"^The plan names .*'Twin'.* import it"):
        dr.load(path)
    twins = [type(dr.Binner)("Twin", (dr.Binner,), {"__module__": name}) for name in "ab"]
    with pytest.raises(dr.PlanError, match=r"each of \['a', 'b'\]"):
        dr.load(path)
    assert type(twins[0].from_plan(json.loads(path.read_text()))) is twins[0]


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    class QuantileBinner(MidrangeBinner):
        pass

    class RuleBinner(MidrangeBinner):
        def __init__(self, rule=max):
            super().__init__()
            self.rule = rule

    for binner, message in ((QuantileBinner(), "Rename it"), (RuleBinner(), "Pickle")):
        with pytest.raises(dr.PlanError, match=message):
            binner.fit(FRAME).save(tmp_path / "plan.json")
