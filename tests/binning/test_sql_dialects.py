"""The SQL of bins and rules, in each dialect."""

import datetime
import decimal
import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot
from sqlglot import exp

import dask_reduce as dr

DIALECTS = "duckdb postgres sqlite spark databricks mysql trino snowflake bigquery"
NAME = 'the "town" `of` birth'
TOWNS = ["O'Hare", "back\\", "oslo", "Oslo", "a\nb"]


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    town, x = random.integers(0, 5, 400), random.normal(size=400).astype("float32")
    label = np.where(x > 0.5, "it's", np.array(["a", "b\\", "c"])[town % 3])
    x[::20], x[1::20], x[2], x[3] = 99.9, np.nan, np.inf, -np.inf
    return pd.DataFrame({NAME: np.array(TOWNS)[town], "x": x, "label": label})


@pytest.fixture(scope="module")
def rules(frame):
    return dr.C45Classifier().fit(frame, "label").rules_


def run(engine, frame, expression):
    if engine == "sqlite":
        with closing(sqlite3.connect(":memory:")) as database:
            frame.to_sql("t", database, index=False)
            rows = database.execute(f"SELECT {expression} FROM t").fetchall()
    else:
        rows = duckdb.from_df(frame).query("t", f"SELECT {expression} FROM t").fetchall()
    return [value for (value,) in rows]


@pytest.mark.parametrize("dialect", [None, "duckdb", "postgres", "sqlite"])
def test_the_database_gives_what_the_estimator_does(frame, rules, dialect, tmp_path):
    assert run(dialect, frame, rules.to_sql(dialect)) == rules.predict(frame).tolist()
    binner = dr.QuantileBinner(4, special=[99.9]).fit(frame)
    expected = [None if pd.isna(code) else code for code in binner.transform(frame)["x"]]
    assert expected[0] == -1
    binner.save(tmp_path / "plan.json")
    for each in (binner, dr.load(tmp_path / "plan.json")):
        assert run(dialect, frame, each.to_sql("x", dialect)) == expected


@pytest.mark.parametrize("dialect", DIALECTS.split())
def test_names_stay_names_and_text_stays_text(rules, dialect):
    parsed = sqlglot.parse_one(rules.to_sql(dialect), dialect)
    assert {column.name for column in parsed.find_all(exp.Column)} == {NAME, "x"}
    texts = {value.this for value in parsed.find_all(exp.Literal) if value.is_string}
    assert texts - {"Infinity"} == {*TOWNS, "it's", "a", "b\\", "c"}


def test_a_special_value_takes_the_type_of_the_databases_column():
    frame = pd.DataFrame({"x": [1.0, 2.0, 99.9, 1e9, 999_999_999]})
    sql = dr.FixedBinner([2], special=[99.9, 999_999_999]).fit(frame).to_sql("x")
    assert run("duckdb", frame, sql) == [0, 1, -1, 1, -2]
    assert run("duckdb", frame[:3].astype("float32"), sql) == [0, 1, -1]


def test_what_a_dialect_cannot_say_is_refused(frame, rules):
    clock = pd.DataFrame({"t": [datetime.time(1), datetime.time(2)]})
    for dialect in ("sqlite", "spark"):
        with pytest.raises(dr.DataError, match="exactly"):
            dr.QuantileBinner(2, columns="t").fit(clock).to_sql(dialect=dialect)
    with pytest.raises(dr.ParameterError, match="rounding"):
        dr.Rounder(1).fit(frame).to_sql(dialect="sqlite")
    with pytest.raises(dr.DataError, match="variable"):
        dr.QuantileBinner().fit(pd.DataFrame({"${x}": [1, 2]})).to_sql(dialect="spark")
    with pytest.raises(dr.ParameterError, match="must be one of"):
        rules.to_sql("excel")
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        run("sqlite", frame[["x"]], rules.to_sql("sqlite"))


def test_the_command_line_takes_a_dialect(cli):
    assert cli("bin lake --column x --sql --dialect spark")[1].startswith("CASE WHEN `x` <")
    assert "`x`" in cli("tree lake --target label --column x --sql --dialect mysql")[1]
    assert "needs --sql" in cli("bin lake --dialect spark")[0]


@pytest.mark.parametrize("dialect", [None, "duckdb"])
@pytest.mark.parametrize(("start", "scale"), [(1234, 18), (-2, 30), (10**20, 0)])
def test_decimals_with_more_digits_than_a_float(dialect, start, scale, tmp_path):
    step = np.arange(240) % 12
    unit = 10**scale if scale else 10**9
    digits = [decimal.Decimal(f"{start * 10**scale + int(i) * unit // 7}e-{scale}") for i in step]
    table = pa.table({"x": pa.array(digits, pa.decimal128(38, scale))})
    labels = (step // 2 % 3).tolist()
    rules = dr.C45Classifier().fit(table, np.array(labels)).rules_
    found = duckdb.from_arrow(table).query("t", f"SELECT {rules.to_sql(dialect)} FROM t").fetchall()
    assert [label for (label,) in found] == rules.predict(table).tolist() == labels

    # PostgreSQL reads a cut as a decimal, and would put a value below its own float.
    dr.QuantileBinner(3).fit(table).save(tmp_path / "plan.json")
    parsed = sqlglot.parse_one(dr.load(tmp_path / "plan.json").to_sql("x", "postgres"), "postgres")
    assert all(column.parent.is_type("double") for column in parsed.find_all(exp.Column))
