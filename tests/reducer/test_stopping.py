"""A search that is cut short gives only what it has proven."""

import time

import pandas as pd
import pytest
from learning import loss_by_other_code, table

import dask_reduce as dr
from dask_reduce.models import boosting
from dask_reduce.reducer.search import stages


def test_no_time_leaves_the_table_unreduced():
    reducer = dr.Reducer(time_budget=0).fit(table(2000), "label")
    assert (reducer.quality_.verdict, reducer.quality_.stopped) == ("undecided", "time_budget")
    assert "the time ran out" in reducer.quality_.headline
    pd.testing.assert_frame_equal(reducer.reduce(table(2000)), table(2000))


def test_the_budget_ends_a_training_that_would_never_end(monkeypatch):
    monkeypatch.setattr(boosting, "_PATIENCE", (10**9, 10**9))
    monkeypatch.setattr(boosting, "_MAX_ROUNDS", 10**9)
    assert dr.Reducer(time_budget="1s").fit(table(2000), "label").quality_.stopped == "time_budget"
    time.sleep(0.2)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.15  # no task trains on


@pytest.mark.parametrize(
    ("step", "verdict"), [("measure_importances", "undecided"), ("choose_and_test", "within")]
)
def test_ctrl_c_gives_the_best_result_so_far(step, verdict, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(stages, step, interrupt)
    reducer = dr.Reducer(max_loss=0.03).fit(table(), "label")
    assert (reducer.quality_.verdict, reducer.quality_.stopped) == (verdict, "interrupt")
    assert (len(reducer.reduce(table())) < 12_000) == (verdict == "within")
    assert loss_by_other_code(reducer, table(), table(seed=1)) <= 0.03
