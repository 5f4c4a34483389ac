import re
import runpy
import shlex

import pandas as pd
import pytest
from support import ROOT
from typer.main import get_command

from dask_reduce.cli.main import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    runpy.run_path(str(ROOT / "examples/flights_lake.py"))["write_lake"](folder / "demo/flights")
    for file in (folder / "demo/flights").glob("*/*.parquet"):
        (month := folder / "fewer" / file.parent.name).mkdir(parents=True)
        pd.read_parquet(file).iloc[::20].to_parquet(month / file.name, index=False)
    return folder


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, demo, monkeypatch):
    monkeypatch.chdir(demo)
    names = {"__name__": "page"}
    exec(code_of(page), names)
    assert "dr" in names


COMMANDS = [
    " ".join(shlex.split(re.sub(r"[\[\]]", "", line), comments=True))
    for page in PAGES
    for line in re.findall(r"^(?:\w+=\w+ )?dask-reduce ([a-z].*)", page.read_text("utf-8"), re.M)
]


@pytest.mark.parametrize("line", COMMANDS)
def test_the_commands_run(line, demo, cli):
    """Those that name other data than the flights, or a cluster, are only parsed.

    Sampling methods that train many models get every 20th flight, to save time.
    """
    name, *words = line.split()
    if words[0] in ("demo/flights", "DATA"):
        lake = "fewer" if name == "sample" and "--target" in words else "demo/flights"
        error, printed = cli(" ".join([name, str(demo / lake), *words[1:]]))
        assert (error, bool(printed)) == (None, True)
    else:
        assert get_command(app).commands[name].make_context(name, words).params


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_some_test_runs_each_example(script):
    tests = (path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert any(f"examples/{script.name}" in test for test in tests)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/.]*)`", page)
    assert len(paths) > 40
    missing = [
        p for p in paths if not (ROOT / p).exists() and not (ROOT / "dask_reduce" / p).exists()
    ]
    assert missing == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
