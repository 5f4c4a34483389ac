import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHAPES, mixed_frame, no_compute, partitioned

import dask_reduce as dr


def test_small_data_is_exact(as_input):
    frame = mixed_frame()[["row", "x", "y", "n"]]
    frame = frame.assign(high=frame["n"].where(frame["x"] > 0), one=1.0, none=np.nan)
    data = as_input(frame.assign(n=frame["n"] + 2**60))
    with no_compute():
        graph = dr.correlation(data, method="spearman")
    pd.testing.assert_frame_equal(graph.compute(), frame.corr("spearman"), rtol=1e-10)


values = st.sampled_from([np.nan, np.inf, -1.5, -0.0, 0.0, 1.0, 1e300])


@given(st.lists(st.tuples(values, values, values), min_size=1, max_size=12), st.integers(1, 3))
def test_ties_and_gaps_anywhere(rows, parts):
    frame = pd.DataFrame(rows)
    found = dr.correlation(partitioned(frame, parts), method="spearman").compute()
    expected = frame.replace(np.inf, np.nan).corr("spearman")
    pd.testing.assert_frame_equal(found, expected, check_index_type=False, check_column_type=False)


@pytest.mark.parametrize("gaps", [False, True])
def test_many_rows_of_hard_shapes(gaps):
    rng = np.random.default_rng(0)
    shared = rng.normal(size=60_000)
    frame = pd.DataFrame()
    for name, shape in SHAPES.items():
        ranks = (shared + rng.normal(size=len(shared))).argsort().argsort()
        frame[name] = np.sort(shape(rng, len(shared)))[ranks]
    if gaps:
        frame["normal"] = frame["normal"].where(shared > 0)
    found = dr.correlation(partitioned(frame, 3), method="spearman").compute()
    pd.testing.assert_frame_equal(found, frame.corr("spearman"), rtol=0, atol=2e-4)


def test_too_many_columns_with_gaps_are_refused(monkeypatch):
    monkeypatch.setattr("dask_reduce.summaries.ranks.MAX_BYTES", 1000)
    with pytest.raises(dr.LimitError, match="fill the gaps"):
        dr.correlation(mixed_frame(), method="spearman").compute()
