import json

import pandas as pd
import pytest
from support import mixed_frame

import dask_reduce as dr
from dask_reduce.cli.options import BINNERS


@pytest.mark.parametrize("method", BINNERS)
def test_each_method_writes_what_the_library_gives(cli, method):
    error, printed = cli(f"bin lake --method {method} --target label --column x --output out")
    assert error is None
    assert "label=late" in printed
    expected = getattr(dr, BINNERS[method])(columns=["x"]).fit_transform(mixed_frame(), "label")
    pd.testing.assert_frame_equal(dr.read("out/data").compute(), expected)
    assert cli("apply out/plan.json lake --output again")[0] is None
    pd.testing.assert_frame_equal(dr.read("again").compute(), expected)


def test_options_json_and_sql(cli):
    command = "bin lake --method fixed --option cuts=[2,5] --column n --special 0 --values mean"
    rows, n = json.loads(cli(f"{command} --json")[1]), mixed_frame()["n"]
    assert [row["interval"] for row in rows] == ["0", "(-inf, 2)", "[2, 5)", "[5, inf)"]
    assert rows[3]["count"] == (n >= 5).sum()
    assert rows[3]["representative"] == pytest.approx(n[n >= 5].mean())
    assert cli(f"{command} --sql")[1].startswith('CASE WHEN "n" = 0 THEN "n" WHEN "n" < 2')
    assert json.loads(cli("bin lake --column y --bins 2 --json")[1])[-1]["code"] is None


def test_comparing_methods(cli):
    command = "bin lake --method kmeans --method mdlp --method round --bins 3 --target label"
    assert "Information lost" in cli(command)[1]
    rows = json.loads(cli(f"{command} --json")[1])
    assert [row["method"] for row in rows] == ["kmeans", "mdlp", "round"]
    assert rows[0]["intervals"] == 12
    assert cli(f"{command} --option places=0")[0] is None
    assert "takes no plaices" in cli(f"{command} --option plaices=0")[0]


def test_a_numeric_target_is_left_alone(cli):
    rows = json.loads(cli("bin lake --target y --json")[1])
    assert {row["column"] for row in rows} == {"row", "x", "n"}


def test_a_target_with_too_many_values_for_classes(cli):
    pd.DataFrame({"x": range(3000), "price": range(3000)}).to_parquet("prices.parquet")
    rows = json.loads(cli("bin prices.parquet --target price --bins 2 --json")[1])
    assert [row["count"] for row in rows] == [1500, 1500]


@pytest.mark.parametrize("columns", ["", "--column wide"])
def test_rounding_a_column_too_wide_to_show(cli, columns):
    pd.DataFrame({"wide": [0.5, 1e6], "narrow": [0.5, 2]}).to_parquet("spans.parquet")
    error, printed = cli(f"bin spans.parquet --method round {columns} --output out")
    assert error is None
    assert "span over 1,024 values: 1" in printed
    assert ("narrow" in printed) == (not columns)
    assert pd.read_parquet("out/data")["wide"].tolist() == [1, 1e6]


def test_any_binner_in_the_main_job(cli):
    assert (
        cli("run lake --target label --max-loss none --binner mdlp --bins 2 --output out")[0]
        is None
    )
    small, frame = pd.read_parquet("out/data"), mixed_frame()
    assert small["x"].nunique() == 2
    pd.testing.assert_series_equal(small["x"], frame["x"].groupby(small["x"]).transform("mean"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method mdlp", "class column"),
        ("--method mdlp --target x", "looks continuous"),
        ("--method fixed", "needs its cuts"),
        ("--method nothing", "must be one of"),
        ("--option alpha=0.1", "takes no alpha"),
        ("--bins many", "n_bins must be"),
        ("--method kmeans --method caim", "single --method"),
    ],
)
def test_errors_leave_nothing(cli, tmp_path, arguments, message):
    error, _ = cli(f"bin lake {arguments} --output out")
    assert message in error
    assert [path.name for path in tmp_path.iterdir()] == ["lake"]
