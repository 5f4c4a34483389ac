"""Without a target, and plans on later data."""

import json
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from support import computed, write_lake

import dask_reduce as dr
from dask_reduce.base.plan import from_plan

ROWS = 5000
MEASURED = ["ms", "skewed", "mostly zero", "gappy", "far", "tiny"]


def orders(seed=0):
    rng = np.random.default_rng(seed)
    x, ids = rng.normal(size=(3, ROWS)), np.arange(ROWS)
    return pd.DataFrame(
        {
            "order_id": ids + seed * ROWS,
            "email": [f"user{i}@example.com" for i in ids],
            "currency": "EUR",
            "status": rng.choice([200, 404, 500], ROWS),
            "customer": np.where(x[0] > 2, np.nan, rng.integers(0, 3000, ROWS)),
            "price": [Decimal(int(cents)) / 100 for cents in rng.integers(1, 9999, ROWS)],
            "sparse": np.where(ids < 8, x[1], np.nan),
            "when": 1.7e9 + rng.random(ROWS) * 1e7,
            "ms": (100 + 20 * x[0]).astype("float32"),
            "skewed": np.r_[1e9, rng.lognormal(size=ROWS - 1)],
            "mostly zero": np.where(x[1] > 1.5, x[2], 0),
            "gappy": np.where(x[0] > 1, np.nan, x[1]),
            "far": np.r_[np.inf, x[2, 1:]],
            "tiny": x[2] * 1e-12,
        }
    )


def errors(before, after):
    finite = before.astype(float).replace(np.inf, np.nan)
    unit, wrong = finite.abs().max(), (after.astype(float) - finite).abs()
    return ((wrong / unit) ** 2).mean() / (finite / unit).var(ddof=0), wrong.max()


def test_only_measurements_change_and_their_errors_are_exact(as_input):
    frame = orders().drop(columns="price")
    reducer = dr.Reducer().fit(data := as_input(frame))
    small, quality = computed(reducer.reduce(data)).reset_index(drop=True), reducer.quality_
    assert (list(small), list(quality.errors.index)) == (list(frame), MEASURED)
    pd.testing.assert_frame_equal(small.isna(), frame.isna())
    same = frame.columns.drop(MEASURED)
    pd.testing.assert_frame_equal(small[same], frame[same], check_dtype=False)
    lost, worst = errors(frame[MEASURED], small[MEASURED])
    np.testing.assert_allclose(quality.errors, np.c_[lost, worst], rtol=1e-6)
    assert (quality.verdict, quality.loss) == ("within", pytest.approx(lost.max()))
    assert (lost.max() <= 0.01, worst["skewed"] < 0.2, small["ms"].nunique() < 200) == (True,) * 3


def test_later_rows_of_another_range_err_no_more_and_new_columns_pass(tmp_path):
    dr.Reducer(exclude="email").fit(orders()).save(tmp_path / "plan.json")
    later = orders(1).assign(ms=lambda rows: rows["ms"] * 50, currency="USD", note="new")
    result = dr.load(tmp_path / "plan.json").transform(later)
    assert list(result) == list(later.drop(columns="email"))
    assert (result["ms"] - later["ms"]).abs().max() <= 0.5


@pytest.mark.parametrize("seed", range(5))
def test_a_tolerance_holds_for_every_value(seed):
    rng = np.random.default_rng(seed)
    scale, tolerance = 10.0 ** rng.integers(-6, 6), float(rng.choice([0.005, 0.05, 0.3, 2]))
    frame = pd.DataFrame({"a": rng.normal(size=300).round(3) * scale, "b": rng.normal(size=300)})
    result = dr.Reducer(max_loss=0, tolerance={"a*": tolerance}).fit_transform(frame)
    assert (result["a"] - frame["a"]).abs().max() <= tolerance
    assert result["b"].equals(frame["b"])


def test_values_halfway_between_steps_get_a_finer_one():
    frame = pd.DataFrame({"x": np.random.default_rng(0).integers(0, 11, 2000) + 0.5})
    lost, _ = errors(frame, dr.Reducer().fit_transform(frame))
    assert lost["x"] <= 0.01


@pytest.mark.parametrize(
    "options", [{"n_bins": 4}, {"binner": dr.QuantileBinner(4, "interval")}, {"pca": ["a", "b"]}]
)
def test_the_users_own_settings_are_measured(options):
    a, b = np.random.default_rng(0).random((2, 4000))
    quality = dr.Reducer(**options).fit(pd.DataFrame({"a": a, "b": a + b / 100})).quality_
    verdict, loss = ("within", 0) if "pca" in options else ("missed", 1 / 16)
    assert (quality.verdict, quality.loss) == (verdict, pytest.approx(loss, abs=0.004))


def test_the_command(cli, tmp_path):
    write_lake(tmp_path / "orders", orders(), 1)
    error, printed = cli("run orders --tolerance ms=0.06 --output out")
    assert (error, "ms: the worst error is 0.0" in printed) == (None, True)
    assert "exact copy" in cli("run orders --max-loss 0 --output copy")[1]
    (part,), whole = (tmp_path / "copy/data").glob("*.parquet"), pq.read_table("orders")
    assert pq.read_table(part).equals(whole)
    assert pl.read_parquet(part).equals(pl.from_arrow(whole))
    other = f"from '{part}' except from 'orders/*.parquet'"
    assert duckdb.sql(other).fetchall() == []
    assert part.stat().st_size < dr.write_parquet("orders", "plain").bytes
    assert "DELTA_BINARY_PACKED" in pq.read_metadata(part).row_group(0).column(0).encodings
    assert cli("run orders --max-loss none --output none")[0] is None
    assert list(pd.read_parquet("none/data")) == list(orders())
    for options, message in {
        "--tolerance status=1": "holds no floats",
        "--tolerance ms": "COLUMN=NUMBER",
        "--tolerance ms=-1": "at least 0",
        "--tolerance ms=1 --target status": "give no target",
        "--max-loss 0 --target status": "takes no target",
    }.items():
        assert message in cli(f"run orders {options} --output bad")[0]


def assumed():
    rng = np.random.default_rng(0)
    code, x = rng.integers(0, 5, 600), rng.normal(size=600)
    columns = {"code": code, "name": [*map("n{}".format, code)], "x": x, "twice": 2 * x}
    return pd.DataFrame(columns | {"unit": "kg", "blank": np.nan, "rate": 0.1, "y": x > 0})


def saved_plan(folder):
    dr.Reducer(max_loss=None).fit(assumed(), "y").save(folder / "plan.json")
    return json.loads((folder / "plan.json").read_text())


@pytest.mark.parametrize(
    ("column", "values", "change"),
    [
        ("unit", ["kg", "lb"] * 300, "now varies"),
        ("unit", "lb", "another constant"),
        ("rate", 0.2, "another constant"),
        ("blank", 1.5, "another constant"),
        ("name", "n1", "no longer one to one with code"),
        ("twice", np.arange(600.0), "no longer follows from x"),
        ("extra", 1, "new column"),
    ],
)
def test_a_reason_that_has_lapsed_is_drift(column, values, change, tmp_path):
    plan = saved_plan(tmp_path)
    reducer, later = from_plan(plan), assumed().assign(**{column: values})
    assert not dr.drift(assumed(), reducer)["drifted"].any()
    found = dr.drift(later, reducer).query("drifted")["change"]
    assert (list(found.index), change in found[column]) == ([column], True)
    # Without a target, only formats 1 and 2 dropped such columns.
    plan["fitted"] |= {"target": None, "strata": {"columns": []}}
    stored = from_plan(plan)
    assert set(stored.transform(later)) == {"code", "x", "y", column}
    assert set(stored.transform(assumed())) == {"code", "x", "y"}


def test_apply_names_a_lapse_and_takes_a_day_without_rows(cli, tmp_path):
    dr.Reducer(max_loss=None).fit(assumed(), "y").save("plan.json")
    assumed().assign(unit="lb").to_parquet("changed.parquet")
    printed = cli("apply plan.json changed.parquet --output next")[1]
    assert all(text in printed for text in ("another constant", "Drifted: 1"))
    assumed()[:0].to_parquet("none.parquet")
    error, printed = cli("apply plan.json none.parquet --output none --json")
    assert (error, json.loads(printed)["drift"]) == (None, None)
    pd.testing.assert_frame_equal(pd.read_parquet("none"), pd.read_parquet("next")[:0])


@pytest.mark.parametrize("action", ["keep", "binned", "compressed", None])
def test_an_edited_action_is_refused(action, tmp_path):
    plan = saved_plan(tmp_path)
    plan["fitted"]["columns"][0]["action"] = action
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(dr.PlanError, match="'code'"):
        dr.load(tmp_path / "plan.json")


@pytest.mark.parametrize("values", [[Decimal("19.99"), Decimal("4.25")], [1234, 7]])
def test_a_column_that_no_longer_holds_floats_is_not_rounded(values):
    reducer = dr.Reducer().fit(pd.DataFrame({"p": np.random.default_rng(0).normal(0, 300, 500)}))
    assert reducer.transform(pd.DataFrame({"p": values}))["p"].tolist() == values


def test_a_csv_day_without_rows_gets_the_plans_types(cli, tmp_path):
    (tmp_path / "none.csv").write_text(header := "k,day,at,n\n")
    (tmp_path / "some.csv").write_text(header + "a,2024-01-01,2024-01-01T08:00:00Z,1\n")
    cli("run some.csv --output out")
    cli("apply out/plan.json none.csv --output next")
    assert pq.read_table("next").schema == pq.read_table("out/data").schema


def test_an_excluded_column_may_have_types_in_conflict(cli, tmp_path):
    (tmp_path / "mixed").mkdir()
    for name, bad in (("a", 1), ("b", "one")):
        assumed().assign(bad=bad).to_parquet(f"mixed/{name}.parquet")
    assert cli("run mixed --target y --exclude bad --max-loss 0.1 --output out")[0] is None
    assert cli("apply out/plan.json mixed --output next")[0] is None
    assert len(pd.read_parquet("next")) == 1200
