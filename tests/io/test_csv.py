import csv
import datetime
import gzip
import io
import random

import pytest

import dask_reduce as dr

CLEAN = "code,day,price,n,note\n007,2024-01-13,1234.5,1,NA\n012,2024-02-01,,2,\n"
EXPECTED = {
    "code": ["007", "012"],
    "day": [datetime.date(2024, 1, 13), datetime.date(2024, 2, 1)],
    "price": [1234.5, None],
    "n": [1, 2],
    "note": ["NA", None],
}


def read(tmp_path, content, name="a.csv", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return dr.read(tmp_path / name, csv=options).to_arrow().to_pydict()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n") + ",,,,\n  \n",
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("1234.5", "1.234,5"),
        CLEAN.replace("1234.5", '"1,234.5"').replace(",,2", ",N/A, 2 "),
        CLEAN.replace("2024-01-13", "13/01/2024").replace("2024-02-01", "01/02/2024"),
        CLEAN.replace("2024-01-13", "1/13/2024").replace("2024-02-01", "2/1/2024"),
        CLEAN.replace(",", ", ").replace(", \n", ",\n"),
        CLEAN.replace("\n", ",\n").replace(",,2", ",#DIV/0!,2"),
        "Sales report\n\n" + CLEAN,
        "Sales report,,,,\n,,,,\n" + CLEAN,
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    "cell", ["-1200", "(1200)", "1200-", "\u22121200", "-1\u00a0200", "-$1200"]
)
def test_whole_numbers_as_people_write_them(tmp_path, cell):
    column = read(tmp_path, f"x,y\n{cell},1\n+5,2\n")["x"]
    assert (column, type(column[0])) == ([-1200, 5], int)


def test_a_row_of_units_is_pointed_out(tmp_path):
    content = "x,y\nkg,m\n1,2\n3,4\n"
    with pytest.raises(dr.SourceError, match="second header"):
        read(tmp_path, content)
    assert read(tmp_path, content, names=["x", "y"], skip_rows=2) == {"x": [1, 3], "y": [2, 4]}


def test_compression_and_encoding(tmp_path):
    assert read(tmp_path, gzip.compress(CLEAN.encode()), "a.CSV.gz") == EXPECTED
    with pytest.raises(dr.SourceError, match="option encoding"):
        read(tmp_path, CLEAN.encode("utf-16"))
    assert read(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16") == EXPECTED


@pytest.mark.parametrize(
    ("content", "option", "value", "expected"),
    [
        ("x;y\n1,234;1\n", "decimal", ",", 1.234),
        ("x,y\n01/02/2024,1\n", "date_format", "%d/%m/%Y", datetime.date(2024, 2, 1)),
        ('x,y\n"-1,200",1\n', "decimal", ".", -1200),
        ("1.5,2\n3.5,4\n", "names", ["x", "y"], 1.5),
        ("Sales, by day\nx,y,z\n1,2,3\n", "skip_rows", 1, 1),
    ],
)
def test_what_is_ambiguous_names_the_option(tmp_path, content, option, value, expected):
    with pytest.raises(dr.SourceError, match=option):
        read(tmp_path, content)
    assert read(tmp_path, content, **{option: value})["x"][0] == expected


def test_types_follow_every_row_of_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_reduce.io.csv.reader._BLOCK_BYTES", 1024)
    monkeypatch.setattr("dask_reduce.io.csv.reader._MAX_CACHED_BYTES", 1024)
    (tmp_path / "1.csv").write_text("a,b,c\n" + "1,1,1\n" * 2000 + '1.5,"two\nlines",1\n')
    (tmp_path / "2.csv").write_text("c,a\n12345678901234567890,2\n")
    with pytest.raises(dr.SourceError, match=r"'two\\nlines' in row 2,001 of .*1.csv"):
        dr.read(tmp_path)
    table = dr.read(tmp_path, csv={"formats": {"b": "text"}}).to_arrow()
    assert table[-2:].to_pydict() == {
        "a": [1.5, 2.0],
        "b": ["two\nlines", None],
        "c": ["1", "12345678901234567890"],
    }


def test_large_integers_stay_exact(tmp_path):
    assert read(tmp_path, f"x,y\n{2**53 + 1},1\n,2\n")["x"] == [2**53 + 1, None]


def test_a_header_alone_is_an_empty_table(tmp_path):
    assert read(tmp_path, "x,y\n") == read(tmp_path, "x,y") == {"x": [], "y": []}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("1,2\n3,4\n", "not a header"),
        ('x,y\n1,"open\n2,b\n', "never closed"),
        ("x,y\n1,2\n3,4\n5\n", "Expected 2"),
    ],
)
def test_bad_files(tmp_path, content, message):
    with pytest.raises(dr.ReduceError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_habits_gives_the_clean_table(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("dask_reduce.io.csv.reader._BLOCK_BYTES", 2048)
    monkeypatch.setattr("dask_reduce.io.csv.reader._MAX_CACHED_BYTES", 1024)
    rng = random.Random(seed)
    delimiter, mark, end = rng.choice(",;\t"), rng.choice(".,"), rng.choice(["\n", "\r\n"])
    notes = ["plain", "two\nlines", 'a "quote"', "a;b,c\td", "gap\n\nbetween", "Zoë"]
    expected = {
        "zip": [str(10_000 + i) for i in range(499)] + ["00501"],
        "price": [rng.randrange(10_000) / 100 for _ in range(500)],
        "turns float": [*range(499), 0.5],
        "turns text": [*map(str, range(300)), *["unknown"] * 200],
        "note": rng.choices(notes, k=500),
    }
    text = io.StringIO()
    text.write(rng.choice(["", "\ufeff"]) + rng.choice(["", f"Sales report{end}"]))
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end)
    writer.writerow(expected)
    for row in zip(*expected.values(), strict=True):
        writer.writerow(str(cell).replace(".", mark) for cell in row)
        writer.writerows(rng.choice([[], [], [[]], [[""] * 5]]))
    content, name = text.getvalue().encode(), rng.choice(["a.csv", "a.csv.gz"])
    assert read(tmp_path, gzip.compress(content) if "gz" in name else content, name) == expected


def test_a_title_with_a_line_break(tmp_path):
    assert read(tmp_path, '"Sales\nreport",,,,\n' + CLEAN) == EXPECTED


def test_a_cut_off_archive_is_named(tmp_path):
    with pytest.raises(dr.SourceError, match="a.csv.gz cannot be read as CSV"):
        read(tmp_path, gzip.compress(CLEAN.encode())[:-12], "a.csv.gz")


def test_a_quote_left_open_far_down_is_refused(tmp_path):
    content = "x,y\n" + "1,some text\n" * 100_000 + '2,"open\n3,b\n4,c\n'
    with pytest.raises(dr.SourceError, match="never closed"):
        read(tmp_path, content)
    assert read(tmp_path, content + '"\n')["y"][-1] == "open\n3,b\n4,c\n"


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["12", "10\u00b2"], {}, ["12", "10\u00b2"]),
        (["13/01/2024", "today"], {}, ["13/01/2024", "today"]),
        (["now", "today"], {"date_format": "%d/%m/%Y"}, ["now", "today"]),
        (["1/2/24 3PM"], {"date_format": "%d/%m/%y %I%p"}, [datetime.datetime(2024, 2, 1, 15)]),
        (["1e5", "(12)", "1 200"], {}, [1e5, -12, 1200]),
        (["0.25"] * 200 + ["nan"], {}, [0.25] * 200 + [None]),
        (["0.25"] * 200 + ["1,000.5", "NA"], {}, [0.25] * 200 + [1000.5, None]),
        (["1.250"] * 200, {"decimal": ","}, [1250] * 200),
    ],
)
def test_cells_that_look_like_something_else(tmp_path, cells, options, expected):
    content = "x;y\n" + "".join(f"{cell};1\n" for cell in cells)
    assert read(tmp_path, content, **options)["x"] == expected


def test_an_empty_cell_after_a_padded_separator_is_null(tmp_path):
    assert read(tmp_path, "x, y, z\n1, a, 2\n3, , 4\n")["y"] == ["a", None]


@pytest.mark.parametrize(
    "options",
    [
        *({"names": "xy"}, {"as_text": "no"}, {"delimiter": 1}, {"totals": True}),
        *({"missing": "NA"}, {"formats": ["code"]}, {"formats": {"code": "number"}}),
    ],
)
def test_options_of_the_wrong_type(tmp_path, options):
    with pytest.raises(dr.ParameterError, match=next(iter(options))):
        read(tmp_path, CLEAN, **options)
