"""A group whose target a category, a code or a time explains is kept."""

import numpy as np
import pandas as pd
import pytest
from support import partitioned

import dask_reduce as dr

ROWS = 3000


def table():
    """A frame with columns that could define groups, and which of its rows get a wrong target."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": random.normal(size=ROWS),
            "id": np.arange(ROWS).astype(str),
            "shop": pd.array(random.choice([*"abcdefghijklmnopqrs", None], ROWS), "str"),
            "size": pd.Categorical(random.choice(list("SML"), ROWS)),
            "code": random.integers(0, 20, ROWS),
            "at": pd.date_range("2024-01-01", periods=ROWS, freq="53min", tz="Asia/Tokyo"),
            "y": 0.3 * random.normal(size=ROWS),
        }
    )
    return frame, np.arange(ROWS) % 97 == 0


GROUPS = {
    "text": lambda f: f["shop"] == "a",
    "null": lambda f: f["shop"].isna(),
    "code": lambda f: f["code"] == 7,
    "pair": lambda f: (f["shop"] == "a") & (f["size"] == "M"),
    "period": lambda f: f["at"].between("2024-02-01 11:00", "2024-02-06 17:00"),
    "hour": lambda f: f["at"].dt.hour == 3,
    "a third": lambda f: f["size"] == "L",
}


@pytest.mark.parametrize(
    ("kind", "method"),
    [*((kind, "regression") for kind in GROUPS), ("text", "auto"), ("a third", "knn_target")],
)
def test_the_group_stays_and_its_outliers_go(kind, method):
    frame, wrong = table()
    member = GROUPS[kind](frame).to_numpy()
    frame["y"] += 2 * frame["x"] + 40 * member - 20 * wrong
    fitted = dr.OutlierFilter(method, sample_rows=600, flag=True)
    found = fitted.fit_transform(frame, "y")["outlier"]
    assert found[member & ~wrong].sum() <= 1
    assert found[~wrong].mean() < 0.002
    assert found[wrong].all()


def test_a_group_with_its_own_classes_stays():
    frame, _ = table()
    frame = frame.assign(y=(frame["x"] > 0) ^ (frame["shop"] == "a"))[["x", "shop", "y"]]
    kept = dr.OutlierFilter().fit_transform(frame, "y")
    assert (kept["shop"] == "a").sum() == (frame["shop"] == "a").sum()


def test_object_columns_define_groups_unless_their_types_are_mixed():
    frame = table()[0][["x", "shop", "y"]].astype({"shop": object})
    frame["y"] += 40 * (frame["shop"] == "a")
    frame["mixed"] = pd.Series([1, "a"] * (ROWS // 2), dtype=object)
    for data in (frame, partitioned(frame, 2)):
        fitted = dr.OutlierFilter("regression").fit(data, "y")
        assert (fitted.columns_, len(fitted.groups_)) == (["x", "shop"], 1)


def test_columns_that_explain_nothing_change_nothing():
    frame, wrong = table()
    frame["y"] += frame["x"] + 20 * wrong
    fitted = dr.OutlierFilter("regression", sample_rows=600).fit(frame, "y")
    assert fitted.groups_.empty
    assert len(fitted.transform(frame[["x", "code", "y"]])) == np.count_nonzero(~wrong)


def test_a_group_that_the_reference_lacks_in_any_partitioning_and_a_plan(tmp_path):
    frame = table()[0][["x", "shop", "y"]]
    frame.loc[:5, ["shop", "y"]] = ["tiny", 50]
    fitted = dr.OutlierFilter("regression", sample_rows=60, output_score="s").fit(frame, "y")
    assert fitted.groups_["conditions"].tolist() == [[("shop", "value", "tiny")]]
    assert fitted.groups_["offset"].item() == pytest.approx(50, abs=1)
    expected, groups = fitted.transform(frame), fitted.groups_
    pd.testing.assert_frame_equal(fitted.fit(partitioned(frame, 4), "y").groups_, groups)
    fitted.save(tmp_path / "plan.json")
    loaded = dr.load(tmp_path / "plan.json")
    pd.testing.assert_frame_equal(loaded.transform(frame), expected)
    later = loaded.transform(pd.DataFrame({"x": 0.0, "shop": ["a", "tiny", "new"], "y": 50.0}))
    assert later["shop"].tolist() == ["tiny", "new"]
    assert later["s"].isna().tolist() == [False, True]


def test_a_group_that_lacks_a_measurement_stays():
    x, gappy, luck = np.random.default_rng(0).normal(size=(3, ROWS))
    member = np.arange(ROWS) % 20 == 0
    frame = pd.DataFrame({"x": x, "gappy": np.where(member, np.nan, gappy)})
    frame["y"] = x + 30 * member + 0.3 * luck
    kept = dr.OutlierFilter("regression").fit_transform(frame, "y")
    assert kept["gappy"].isna().sum() > 0.95 * member.sum()
