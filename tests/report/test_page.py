import dataclasses
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import mixed_frame, write_files, write_lake

import dask_reduce as dr
from dask_reduce.engine.write import Written
from dask_reduce.reducer.jobs import REPORT_MARK, run_job
from dask_reduce.report.page import reporter


class Page(HTMLParser):
    """Each section's text, and its table rows as lists of cells."""

    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.attributes = source, set(), set()
        self.text, self.rows, self._id, self._cells = {}, {}, None, None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        if name := dict(attributes).get("id"):
            self._id, self.text[name], self.rows[name] = name, "", []
        if tag == "tr":
            self.rows[self._id].append(cells := [])
            self._cells = cells
        elif tag in ("td", "th"):
            self._cells.append("")

    def handle_endtag(self, tag):
        self._cells = None if tag == "table" else self._cells

    def handle_data(self, data):
        if self._id:
            self.text[self._id] += data.replace("\n", " ")
        if self._cells:
            self._cells[-1] += data.strip("\n")


def number(cell):
    return float(cell.replace(",", "").rstrip("%"))


@pytest.fixture
def report(tmp_path):
    def make(data, target=None, **settings):
        lake = dr.read(
            write_lake(tmp_path / "lake", data, 2) if data is not None else tmp_path / "lake"
        )
        reducer = dr.Reducer(**{"max_loss": None} | settings)
        run_job(reducer, lake, target, tmp_path / "out", True, reporter(reducer, lake))
        page = Page((tmp_path / "out/report.html").read_text("utf-8"))
        assert "failed" not in page.text
        assert not re.search(r"\b(nan|None)\b", page.source)
        return page

    return make


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    x, noise, luck = np.random.default_rng(0).normal(size=(3, 5000))
    frame = pd.DataFrame({"x": x, "twice": 2 * x, "noise": noise, "label": x > luck + 1})
    lake, reducer = dr.read(write_lake(folder / "lake", frame, 2)), dr.Reducer(max_loss=0.05)
    written = run_job(reducer, lake, "label", folder / "out", False)
    output = dr.read(folder / "out/data")
    return reducer, frame, output.compute(), lambda: reporter(reducer, lake)(output, written), lake


def test_a_search(searched):
    reducer, frame, small, render, lake = searched
    page, quality = Page(render()), reducer.quality_
    assert list(page.text) == [
        *("verdict", "sizes", "frontier", "loss", "comparison", "columns", "distributions"),
        *("strata", "dependencies", "tree", "provenance"),
    ]
    assert REPORT_MARK in page.source.split("</head>")[0]
    assert quality.headline in page.text["verdict"]
    assert f"5,000 → {len(small):,}" in page.text["sizes"]
    totals = [number(row[2]) for row in page.rows["loss"][1:]]
    assert totals == pytest.approx(quality.steps["total"].tolist(), abs=1e-4)
    assert "Learning curve" in page.text["loss"]
    compared = {row[0]: row for row in page.rows["comparison"]}
    assert len(quality.comparison) >= 7
    for measure, (before, after) in quality.comparison.iterrows():
        shown = [*map(number, compared[measure][1:3])]
        assert shown == pytest.approx([before, after], rel=0.01, abs=0.01)
    fates = {row[0]: row for row in page.rows["columns"]}
    assert all(fates[name][1] == fate for name, fate in reducer.fates_["action"].items())
    assert {fates["twice"][3], fates["x"][3]} & {"x", "twice"}
    for label, before, _, after, weight in page.rows["strata"][1:]:
        weights = small["sample_weight"][small["label"] == (label == "True")]
        assert number(before) == (frame["label"] == (label == "True")).sum()
        assert (number(after), number(weight)) == (len(weights), round(weights.mean(), 2))
    assert lake.fingerprint in page.text["provenance"]
    assert lake.origin.paths[0] not in page.source
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert not page.attributes & {"src", "href"}


def test_the_frontier_has_a_logarithmic_axis_and_the_limit(searched):
    reducer, _, _, render, _ = searched
    page, points = Page(render()), reducer.quality_.frontier
    assert "validation rows that guided the search" in page.text["frontier"]
    assert [number(row[1]) for row in page.rows["frontier"][1:]] == points["rows"].tolist()
    chart = page.source.split('id="frontier"')[1].split("</section>")[0]
    x, y = np.array(re.findall(r'<circle cx="(.*?)%" cy="(.*?)%"', chart), float).T
    points = points.sort_values("chosen", kind="stable")
    assert np.corrcoef(x, np.log(points["bytes"]))[0, 1] > 0.9999
    limit = float(re.search(r'y2="([\d.]*)%" class="limit"', chart)[1])
    assert np.polyval(np.polyfit(y, points["loss"], 1), limit) == pytest.approx(0.05, rel=0.03)


def test_the_size_ratio_leaves_out_excluded_columns(report):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 10))).add_prefix("x")
    text = report(frame, exclude="x[1-9]", max_loss=0).text["sizes"]
    assert "Columns 1 → 1 no change" in text
    assert "Excluded columns, not counted: 9" in text
    assert all(float(times) < 3 for times in re.findall(r"([\d.]+)\u00d7 smaller", text))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"verdict": "missed", "fell_back": True}, "by the table that was given up"),
        ({"verdict": "missed", "settings": ("n_rows",)}, "Your n_rows missed"),
        ({"near_perfect": True, "leaks": ("<b>",)}, "Possible leak"),
        ({"loss": 0.0, "interval": (0.0, 0.0), "curve": ((9, 0.5),)}, "loss 0.0000"),
    ],
)
def test_other_verdicts(searched, monkeypatch, change, words):
    reducer, _, _, render, _ = searched
    monkeypatch.setattr(reducer, "quality_", dataclasses.replace(reducer.quality_, **change))
    page = Page(render())
    assert words in "".join(page.text.values())
    assert next(iter(page.text)) == ("leak" if "leaks" in change else "verdict")
    assert "failed" not in page.text


def test_without_a_measured_loss(report):
    assert "not measured" in report(mixed_frame(), "label").text["verdict"]
    assert "Cannot tell" in report(mixed_frame(80), "label", max_loss=0.01).text["verdict"]


def test_no_target(report):
    page = report(mixed_frame(2000), max_loss=0.05)
    assert "variance explained" in page.text["verdict"]
    assert not {"tree", "strata"} & set(page.text)
    page = report(mixed_frame(), n_rows=60)
    assert page.rows["strata"][1] == ["all rows", "600", "100.0%", "60", "10.00"]


def test_a_number_target(report):
    frame = mixed_frame(2000)
    page = report(frame, "y", n_rows=500)
    assert [row[3] for row in page.rows["strata"][1:]] == ["50"] * 10
    assert page.rows["strata"][1][0].startswith("(-inf, ")
    assert page.rows["tree"][1][2].startswith("above ")
    assert f"no target or weight: {frame['y'].isna().sum()}" in page.text["sizes"]


def test_the_tree_gives_the_real_shares_of_a_rare_class(report):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": rng.choice(["a", "b"], 6000), "n": rng.poisson(2, 6000)})
    frame["fraud"] = rng.random(6000) < np.where(frame["kind"] == "a", 0.1, 0.005)
    frame["w"] = np.where(frame["fraud"], 1, 3)
    rows = {row[0]: row for row in report(frame, "fraud", weights="w").rows["tree"]}
    for test, part in {"All rows": frame, "kind = a": frame[frame["kind"] == "a"]}.items():
        assert rows[test][2] == "True"
        assert number(rows[test][1]) == round(100 * part["w"].sum() / frame["w"].sum(), 1)
        assert number(rows[test][3]) == round(100 * np.average(part["fraud"], weights=part["w"]), 1)


def test_dependencies_come_from_a_bounded_sample(report, small_tasks, monkeypatch):
    monkeypatch.setattr("dask_reduce.report.page._ROWS", 300)
    monkeypatch.setattr("dask_reduce.report.page._MAX_READ", 5000)
    frame = mixed_frame(2000)
    page = report(frame.assign(many=frame["n"] > 3), "label")
    assert ["n", "many"] in [row[:2] for row in page.rows["dependencies"]]
    assert "sample of 300 of the output's 2,000 rows, drawn from" in page.text["dependencies"]


def test_histograms_and_cuts(report):
    values = np.repeat(np.arange(4.0), [100, 200, 400, 100])
    page = report(pd.DataFrame({"x": values}), binner=dr.FixedBinner([1.5]))
    cuts, bars = re.findall(r' d="([^"]*)"', page.source)
    heights = 100 - np.array(re.findall(r"V(\d+)H", bars), float)
    assert heights / heights.max() == pytest.approx([0.25, 0.5, 1, 0.25], abs=0.01)
    assert cuts == "M50 0V110"


def test_loadings(report):
    frame = mixed_frame().dropna()
    rows = report(frame, "label", pca=["x", "y", "n"]).rows["components"]
    first = np.linalg.eigh(frame[["x", "y", "n"]].corr())[1][:, -1]
    assert [abs(number(row[1])) for row in rows[1:]] == pytest.approx(abs(first), abs=0.006)


def test_names_and_values_stay_text(report):
    evil = "\"'><script src=x onerror=y>{{ 1 }}\N{RIGHT-TO-LEFT OVERRIDE}"
    frame = mixed_frame().assign(
        city=lambda f: f["label"] + f["city"] + evil, big=lambda f: f["n"] > 3
    )
    frame = frame.assign(label=frame["label"] + evil).add_suffix(evil)
    page = report(frame, f"label{evil}", pca=["x*", "y*"], n_rows=300)
    assert "script" not in page.tags
    assert not page.attributes & {"src", "onerror"}
    assert "\N{RIGHT-TO-LEFT OVERRIDE}" not in page.source
    for section in ("columns", "distributions", "components", "strata", "dependencies", "tree"):
        assert "<script src=x onerror=y>{{ 1 }}" in page.text[section]


@pytest.mark.parametrize("target", ["label", "time", "money", "class"])
def test_awkward_columns(report, target):
    rng = np.random.default_rng(0)
    steps = rng.integers(0, 300, (7, 900))
    table = {
        "label": steps[0] > 100,
        "time": pa.array(steps[1] * 10**9, pa.timestamp("ms", "Europe/Oslo")),
        "day": pa.array(steps[2].astype(np.int32), pa.date32()),
        "wait": pa.array(steps[3], pa.duration("s")),
        "money": pa.array(steps[4] / 4).cast(pa.decimal128(9, 2)),
        "big": steps[5] + 2**62,
        "class": [f"c{i % 30}" for i in steps[6]],
        "huge": rng.choice([-1e300, 1e300, np.inf, 0.5], 900),
        "flag": pa.array([1.5, None] * 450),
        "bytes": [b"\xff", b"a", None] * 300,
        "nested": [[1]] * 900,
    }
    page = report(table, target, n_rows=400)
    assert set(table) < {row[0] for row in page.rows["columns"]}
    assert "1970-01-" in page.text["distributions"]
    assert len(page.rows["strata"]) <= 21


def test_no_feature_is_left(report):
    page = report(pd.DataFrame({"same": 1, "label": [True, False] * 20}), "label")
    assert "constant" in page.text["columns"]


def test_a_thousand_columns(report):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (200, 1000))).add_prefix("column")
    page = report(frame, "column0", exclude="*5")
    assert set(frame) < {row[0] for row in page.rows["columns"]}
    assert len(page.source) < 250_000
    unfolded = re.sub(r"<details>.*?</details>", "", page.source, flags=re.DOTALL)
    assert unfolded.count("<tr>") < 70


def test_schema_repairs(report, tmp_path):
    frame = mixed_frame()
    write_files(tmp_path / "lake", frame, frame.drop(columns="city").astype({"n": "int32"}))
    assert "'city' is absent from 1 of the files" in report(None, "label").text["repairs"]


def test_a_part_that_fails_spares_the_rest(searched, caplog):
    reducer, _, _, _, lake = searched
    source = reporter(reducer, lake)(dr.read(pd.DataFrame({"x": [1]})), Written(1, 1, 1, 1))
    page = Page(source)
    assert "dependencies, tree" in page.text["failed"]
    assert "columns" in page.text
    assert "The report lacks its tree" in caplog.text
