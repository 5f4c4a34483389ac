import json

import numpy as np
import pandas as pd
import pytest

import dask_reduce as dr
from dask_reduce.base.plan import Field, array, load_fields, save_fields, save_plan, table

STATE = {"weights": [[1, 2], [3, 4], [5, 6]], "norms": [1, 2, 3]}


class Fitted:
    _saved = {"weights": array("units", "columns"), "norms": array("units")}  # noqa: RUF012


class Extended(Fitted):
    _saved = {  # noqa: RUF012
        "errors": array("units", default=0),
        "notes": Field(list, attribute="_notes", default=(), omit_empty=True),
    }


def test_a_subclass_adds_fields_and_absent_keys_get_their_defaults():
    load_fields(fitted := Extended(), STATE, 2)
    assert fitted.weights_.tolist() == STATE["weights"]
    assert (fitted.errors_.tolist(), fitted._notes) == ([0, 0, 0], [])
    assert list(save_fields(fitted)) == ["weights", "norms", "errors"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [({"norms": [1, 2]}, "size"), ({"weights": [[1]] * 3}, "size"), ({"norms": [None] * 3}, "NaN")],
)
def test_arrays_must_be_finite_and_agree_in_shape(damage, message):
    with pytest.raises(ValueError, match=message):
        load_fields(Fitted(), STATE | damage, 2)


def test_a_table_keeps_what_json_lacks(tmp_path):
    field = table("size", floats=["score"], tuples=["names"])
    frame = pd.DataFrame({"size": [1, 2], "score": [np.nan, np.inf], "names": [("a",), ("a", "b")]})
    save_plan({"table": field.save(frame := frame.set_index("size"))}, tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())["table"]
    pd.testing.assert_frame_equal(field.load(saved), frame)


def test_a_class_that_lists_no_fields_is_not_saved_empty():
    with pytest.raises(dr.PlanError, match="_saved"):
        save_fields(object())
