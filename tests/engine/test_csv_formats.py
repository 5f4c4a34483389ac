"""A plan reads CSV files as its fit did. The oracle is the same plan on a typed table."""

import datetime
import json

import pyarrow as pa
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import dask_reduce as dr

LATER = 'x,z,day,code,label\n"1,250",1.250,01/02/2024,1.50,a\n"9,750",2.375,03/02/2024,2,b\n'
MEANT = pa.table(
    {
        "x": [1.25, 9.75],
        "z": [1250, 2375],
        "day": [datetime.date(2024, 2, 1), datetime.date(2024, 2, 3)],
        "code": ["1.50", "2"],
        "label": ["a", "b"],
    }
)


@pytest.fixture
def first(tmp_path):
    rows = (
        f"{i // 4},{i % 7};1.{i * 37 % 900 + 100},5;{i % 20 + 1}/01/2024;C{i % 3};{'ab'[i > 19]}\n"
        for i in range(40)
    )
    (tmp_path / "first.csv").write_text("x;z;day;code;label\n" + "".join(rows))
    return tmp_path / "first.csv"


@pytest.fixture
def later(tmp_path):
    (tmp_path / "later.csv").write_text(LATER)
    return tmp_path / "later.csv"


@pytest.mark.parametrize(
    "estimator",
    [
        *(dr.EqualWidthBinner(4), dr.MDLPBinner(), dr.Rounder(-1), dr.PCA(1), dr.FeatureFilter()),
        *(dr.RedundancyFilter(), dr.Reducer(max_loss=None, keep=["code", "day", "z"])),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_transform_keeps_the_formats(estimator, first, later, tmp_path):
    estimator.fit(first, "label").save(tmp_path / "plan.json")
    for fitted in (estimator, dr.load(tmp_path / "plan.json")):
        assert fitted.transform(later).to_arrow() == estimator.transform(MEANT)


def test_predictions_keep_the_formats(first, later):
    for model in (dr.C45Classifier(), dr.AverageSampler(LogisticRegression(), 2, columns=["x"])):
        model.fit(first, "label")
        assert model.predict(later).to_arrow()[0].to_pylist() == ["a", "b"]
        assert model.score(later, "label") == 1


def test_a_filter_of_rows_keeps_the_formats(first, later):
    model = dr.OutlierFilter(columns=["x", "z"]).fit(first, "label")
    for y in (None, ["a", "b"]):
        assert model.transform(later, y).to_arrow() == model.transform(MEANT, y)


def test_other_uses_keep_the_formats(first, later):
    binner = dr.EqualWidthBinner(2, columns=["x"]).fit(first)
    assert binner.table(later)["count"].tolist() == [1, 1]
    pipeline = make_pipeline(dr.Rounder(-1), dr.PCA(1)).fit(first)
    assert pipeline.transform(later).to_arrow() == pipeline.transform(MEANT)
    reducer = dr.Reducer(max_loss=None).fit(first, "label")
    assert dr.drift(later, reducer).equals(dr.drift(MEANT, reducer))


def test_files_that_are_already_open(first, later):
    rounder = dr.Rounder(-3, columns=["x"]).fit(first)
    told = {"formats": {"x": ","}, "date_format": "%d/%m/%Y"}
    for opened in (
        dr.read(later, csv=told),
        dr.read(later, columns=MEANT.schema.names, filters=[("x", ">", 0)], csv=told),
    ):
        assert rounder.transform(opened).to_arrow() == MEANT
    with pytest.raises(dr.DataError, match='formats={"z": ","}'):
        rounder.transform(dr.read(later, filters=[("z", ">", 2)], csv=told))


def test_a_file_that_is_clear_is_read_as_it_is(first, later):
    later.write_text("x,z,day,code,label\n1.5,2.25,2024-01-02,A,a\n")
    (row,) = dr.Rounder(-3).fit(first).transform(later).to_arrow().to_pylist()
    assert (row["x"], row["z"], row["day"]) == (1.5, 2.25, datetime.date(2024, 1, 2))


def test_a_later_fit_forgets_the_formats(first):
    assert "csv_formats" not in dr.Rounder(-3).fit(first).fit(MEANT).to_plan()


def test_the_command_line(cli, first, later, tmp_path):
    dr.Rounder(-3).fit(first).save("plan.json")
    assert cli("apply plan.json later.csv -o out")[0] is None
    assert dr.read("out").to_arrow() == MEANT
    options = '--csv decimal=. --csv formats={"z":","} --csv missing=2.375 --csv missing=n.d.'
    assert cli(f"apply plan.json later.csv -o told {options}")[0] is None
    found = dr.read("told").to_arrow().to_pydict()
    assert (found["x"], found["z"]) == ([1250, 9750], [1250, None])

    plan = json.loads((tmp_path / "plan.json").read_text())
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"csv_formats": {"x": 1}}))
    assert "damaged" in cli("apply plan.json later.csv -o bad")[0]
