import numpy as np
import pandas as pd
import pytest
from support import computed, mixed_frame, no_compute, partitioned

import dask_reduce as dr


@pytest.mark.usefixtures("small_tasks")
def test_every_kind_gives_the_same_rows(as_input):
    frame = mixed_frame()
    expected = dr.inverse_sample(frame, "label", {"late": 20}, random_state=1)
    sample = computed(dr.inverse_sample(as_input(frame), "label", {"late": 20}, random_state=1))
    assert sample["row"].tolist() == expected["row"].tolist()
    assert (sample["label"] == "late").sum() == 20


@pytest.mark.parametrize("counts", [{"Oslo": 9}, {"Oslo": 3, "Rome": 12, None: 2}])
def test_it_stops_at_the_row_that_completes_the_counts(counts):
    frame = mixed_frame(80).assign(all=0)
    # With one stratum, growing samples reveal the order in which rows are drawn.
    for size in range(1, 81):
        drawn = dr.stratified_sample(frame, "all", size, random_state=3)
        seen = drawn["city"].astype(object).where(drawn["city"].notna(), None).tolist()
        if all(seen.count(value) >= count for value, count in counts.items()):
            break
    with no_compute():
        lazy = dr.inverse_sample(partitioned(frame, 6), "city", counts, random_state=3)
    assert lazy.compute()["row"].tolist() == drawn["row"].tolist()


def test_the_share_estimate_is_unbiased():
    frame = pd.DataFrame({"fraud": np.arange(2000) < 100})
    sizes = np.array(
        [len(dr.inverse_sample(frame, "fraud", {True: 5}, random_state=s)) for s in range(300)]
    )
    estimates = 4 / (sizes - 1)
    assert abs(estimates.mean() - 0.05) < 3 * estimates.std() / np.sqrt(len(sizes))


def test_every_rare_row_does_not_mean_every_row():
    frame = pd.DataFrame({"fraud": np.arange(5000) == 7})
    sample = dr.inverse_sample(frame, "fraud", {True: 1}, random_state=0, output_weight="w")
    assert sample["fraud"].sum() == 1
    assert len(sample) < 5000
    assert sample["w"].sum() == pytest.approx(5000)


def test_an_unreachable_count_says_how_many_exist():
    frame = mixed_frame()
    with pytest.raises(dr.DataError, match=f"only {(frame['label'] == 'late').sum()}"):
        dr.inverse_sample(frame, "label", {"late": 500})
    with pytest.raises(dr.DataError, match="only 0"):
        dr.inverse_sample(frame, "label", {"early": 1})
    with pytest.raises(dr.ParameterError, match="holds int64"):
        dr.inverse_sample(frame, "n", {"many": 1})


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (np.float32([0.1, 0.2]), 0.1),
        ([None, "a"], np.nan),
        (np.uint64([2**63 + 1, 1]), 2**63 + 1),
        ([True, False], 1),
    ],
)
def test_values_are_read_as_the_columns_type(column, value):
    assert 0 in dr.inverse_sample(pd.DataFrame({"c": column}), "c", {value: 1}).index
