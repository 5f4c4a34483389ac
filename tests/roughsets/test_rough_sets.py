import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import by_groups, mixed_frame, partitioned, public_data

import dask_reduce as dr
from dask_reduce.engine import shuffle

tables = st.lists(st.tuples(*[st.sampled_from([0, 1, 2, None])] * 4, st.integers(0, 2)), min_size=1)


def frame_of(rows):
    return pd.DataFrame(rows, columns=[*"abcd", "label"], dtype="Int64")


def coarse(rows=600):
    return mixed_frame(rows).drop(columns="row").round()


def test_every_kind_of_input(as_input):
    assert dr.consistency(as_input(coarse()), "label") == by_groups(coarse(), "label")


@given(tables)
def test_consistency_equals_a_group_by(rows):
    assert dr.consistency(frame_of(rows), "label") == by_groups(frame_of(rows), "label")


@pytest.mark.parametrize("columns", [["n"], ["x", "y", "n", "city"]])
def test_counts_that_outgrow_a_task_are_shuffled(columns, monkeypatch, small_tasks):
    monkeypatch.setattr("dask_reduce.roughsets.consistency.BUCKET_ROWS", 700)
    stores, spill = [], shuffle._SpillFile
    monkeypatch.setattr(shuffle, "_BUFFERED_BYTES", 1)
    monkeypatch.setattr(shuffle, "_SpillFile", lambda: stores.append(spill()) or stores[-1])
    frame = coarse(3000)
    frame.loc[::7, "label"] = None
    expected = by_groups(frame[[*columns, "label"]], "label")
    assert dr.consistency(frame, "label", columns) == expected
    assert [store._file._rolled for store in stores] == [True]


def test_a_few_buckets_of_counts_need_no_shuffle(monkeypatch, small_tasks):
    monkeypatch.setattr("dask_reduce.roughsets.consistency.BUCKET_ROWS", 200)
    monkeypatch.delattr("dask_reduce.roughsets.consistency.shuffle")
    assert dr.consistency(coarse(), "label") == by_groups(coarse(), "label")


def test_which_values_are_equal():
    label = [0, 1, 0, 1]
    for column, groups in [
        (pa.array([0.0, -0.0, np.nan, None]), 2),
        (pa.array(["", None, "NULL", "null"]), 4),
        (pa.array([2**62, 2**62 + 1, 0, None]), 4),
        (pa.array(["u", "v", "u", None]).dictionary_encode(), 3),
    ]:
        assert dr.consistency(pa.table({"x": column}), label).groups == groups


def assert_is_reduct(frame, reduct):
    def decided(columns):
        return by_groups(frame[[*columns, "label"]], "label").decided

    assert reduct.consistency == by_groups(frame[[*reduct.columns, "label"]], "label")
    assert decided(reduct.columns) == by_groups(frame, "label").decided
    for name in reduct.columns:
        assert decided(set(reduct.columns) - {name}) < decided(reduct.columns)


@given(tables)
def test_a_reduct_keeps_the_degree_and_is_minimal(rows):
    assert_is_reduct(frame_of(rows), dr.find_reduct(frame_of(rows), "label"))


@pytest.mark.parametrize("parts", [1, 3])
def test_a_reduct_holds_on_rows_that_its_sample_missed(parts):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (4000, 7)), columns=[*"abcdefg"])
    frame["rare"] = np.arange(4000) == 1234
    frame["label"] = frame["b"] ^ frame["e"] ^ frame["rare"]
    reduct = dr.find_reduct(partitioned(frame, parts), "label", sample_rows=50)
    assert (set(reduct.columns), reduct.sample_rows) == ({"b", "e", "rare"}, 50)
    assert_is_reduct(frame, reduct)


def meeting(frame, conditions):
    rows = np.ones(len(frame), bool)
    for name, value in conditions.items():
        rows &= frame[name].isna() if value is None else (frame[name] == value).fillna(False)
    return rows.astype(bool)


def assert_are_minimal_rules(frame, rules):
    covered = np.zeros(len(frame), bool)
    for conditions, then, rows, confidence in rules.itertuples(index=False):
        covered |= (met := meeting(frame, conditions))
        assert (set(frame["label"][met]), rows, confidence) == ({then}, met.sum(), 1)
        for name in conditions:
            fewer = {other: value for other, value in conditions.items() if other != name}
            assert frame["label"][meeting(frame, fewer)].nunique() > 1
    assert covered.sum() == by_groups(frame, "label").decided


@given(tables.map(lambda rows: rows[:12]))
def test_rules_are_minimal_and_cover_what_is_decided(rows):
    assert_are_minimal_rules(frame_of(rows), dr.minimal_rules(frame_of(rows), "label").rules)


def test_the_rules_of_contact_lenses():
    frame = pd.read_csv(public_data("tables/contact-lenses.csv"))
    frame = frame.rename(columns={frame.columns[-1]: "label"})
    rules = dr.minimal_rules(partitioned(frame, 3), "label").rules
    assert rules.iloc[0].tolist() == [{"tear-prod-rate": "reduced"}, "none", 12, 1]
    assert_are_minimal_rules(frame, rules)


def test_rules_from_a_sample_are_measured_on_all_rows():
    frame = coarse(9000)
    frame.loc[::7, "label"] = None
    found = dr.minimal_rules(partitioned(frame, 2), "label", sample_rows=100)
    frame = frame.dropna(subset="label")
    assert (found.rows, found.sample_rows) == (len(frame), 100)
    assert found.rules["confidence"].min() < 1
    for conditions, then, rows, confidence in found.rules.itertuples(index=False):
        labels = frame["label"][meeting(frame, conditions)]
        assert (rows, confidence) == (len(labels), (labels == then).mean())


@pytest.mark.parametrize("function", [dr.consistency, dr.find_reduct, dr.minimal_rules])
def test_bad_targets(function):
    with pytest.raises(dr.DataError, match="No row has a value"):
        function(coarse().assign(label=np.nan), "label")
    with pytest.raises(dr.DataError, match="looks continuous"):
        function(mixed_frame(), "x")


def test_many_classes_in_a_small_sample_are_still_classes():
    frame = pd.DataFrame({"a": np.arange(3000) % 100, "b": 0, "label": np.arange(3000) % 100})
    assert dr.find_reduct(frame, "label", sample_rows=80).columns == ("a",)
    assert set(dr.minimal_rules(frame, "label", sample_rows=80).rules["rows"]) == {30}


@pytest.mark.parametrize("columns", [["city"], ["x", "y", "n", "city"]])
def test_a_bucket_is_measured_in_parts(columns, monkeypatch, small_tasks):
    monkeypatch.setattr("dask_reduce.roughsets.consistency._SLICE_ROWS", 5)
    expected = by_groups(coarse()[[*columns, "label"]], "label")
    assert dr.consistency(coarse(), "label", columns) == expected
