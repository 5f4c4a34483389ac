"""Where a file fits two readings, the error names the cause, and its advice loses no row."""

import datetime
import json
import random
import re

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

import dask_reduce as dr


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.csv").write_bytes(content.encode())
        return dr.read(tmp_path / "a.csv", csv=options).to_arrow().to_pydict()

    return read


@pytest.fixture
def refusal(read):
    def refusal(content, **options):
        with pytest.raises(dr.SourceError) as caught:
            read(content, **options)
        return str(caught.value)

    return refusal


@pytest.fixture(params=[64, 1 << 24], ids=["small blocks", "one block"])
def blocks(request, monkeypatch):
    monkeypatch.setattr("dask_reduce.io.csv.reader._BLOCK_BYTES", request.param)
    monkeypatch.setattr("dask_reduce.io.csv.reader._MAX_CACHED_BYTES", request.param)


def advised_skips(message):
    return [int(lines) for lines in re.findall(r"skip_rows=(\d+)", message)]


def advised_formats(message):
    return [{"formats": json.loads(given)} for given in re.findall(r"formats=({.*?})", message)]


def column(cells):
    return "x;y\n" + "".join(f"{cell};1\n" for cell in cells)


def test_a_point_between_commas_is_a_decimal_point(read):
    assert read('x,y\n1.250,"1,2"\n2.375,"3,4"\n') == {"x": [1.25, 2.375], "y": [1.2, 3.4]}


@pytest.mark.parametrize(
    ("content", "format_", "value"),
    [
        ("x;y\n1.250;1,5\n", ".", 1.25),
        ("x\ty\n1,250\t1.5\n", ",", 1.25),
        ('x,y\n"1,250",1.250\n', ",", 1.25),
        ("x,y\n1.250 €,1.5\n", ",", 1250),
        ("x,y\n01/02/2024,13/02/2024\n", "%m/%d/%Y", datetime.date(2024, 1, 2)),
    ],
)
def test_no_column_decides_for_another(read, refusal, content, format_, value):
    assert "Column 'x' can be read in two ways" in refusal(content)
    found = read(content, formats={"x": format_})
    assert found["x"] == [value]
    assert found["y"] == read(content, formats={"x": "text"})["y"]


def test_a_date_format_sets_the_order_and_leaves_other_dates_alone(read, refusal):
    found = read("a,b,c\n01/02/2024,01/02/2024 08:00,1 Feb 2024\n", date_format="%m/%d/%Y")
    assert [value.month for (value,) in found.values()] == [1, 1, 2]
    assert "does not fit the date format" in refusal("a\n01/13/2024\n", date_format="%d/%m/%Y")


@pytest.mark.parametrize(
    ("short", "row"), [(50, "a,b,c,d,e,f"), (2, "1,2,3,4,5,6"), (300, "a,b,c")]
)
def test_short_rows_are_not_titles(refusal, short, row):
    assert advised_skips(refusal("x,y\n" + "a,b\n" * short + f"{row}\n" * 3000)) == []


@pytest.mark.parametrize("rows", [["a,b,c", "d,e,f"], ["a,,", "d,e,f"], ["a,1,2", "d,3,4"]])
def test_a_header_with_one_name_is_not_a_title(read, refusal, rows):
    content = "\n".join(["name,,", *rows])
    assert read(content, skip_rows=advised_skips(refusal(content))[0])["name"] == ["a", "d"]


@pytest.mark.parametrize("title", ["Cities\n\n", "Cities,\n", "# a\n# b\n", '"Two\nlines"\n'])
def test_a_title_above_text_is_asked_about(read, refusal, title):
    content = f"{title}city,land\nBonn,DE\nLyon,FR\nRome,IT\n"
    expected = {"city": ["Bonn", "Lyon", "Rome"], "land": ["DE", "FR", "IT"]}
    assert read(content, skip_rows=advised_skips(refusal(content))[-1]) == expected
    assert read(f"{title}city,n\n" + "Bonn,1\n" * 5) == {"city": ["Bonn"] * 5, "n": [1] * 5}


@pytest.mark.parametrize(
    "content",
    [
        *("ann,30\nbob,25\n", "ann,2024-01-13\nbob,2024-01-14\n", "ann,$5\nbob,$6\n"),
        *("ann,NA\nbob,25\n", "ann,\nbob,25\n", "y,n\ny,y\n", "0,1\n1,0\n", "a,1e5\nb,2e5\n"),
        *("a,inf\nb,1\n", "a,\uff11\uff0e5\nb,1\n"),
        *("007,a\n008,b\n", "a,08:00\nb,09:00\n", "A1,5\n12,6\n", "1 2 3,a\n4 5 6,b\n"),
    ],
)
def test_a_row_of_data_is_not_a_header(read, refusal, content):
    assert re.search("Line 1 .* data.* names", refusal(content))
    assert len(read(content, names=["x", "y"])["x"]) == 2


def test_headers_of_numbers(read, refusal):
    content = "\nland,2020,2021\nDE,1,2\n"
    (skip,) = advised_skips(refusal(content))
    assert read(content, skip_rows=skip) == {"land": ["DE"], "2020": [1], "2021": [2]}
    frame = pd.DataFrame([[0.5, 1.5, 2.5]])
    assert read(frame.to_csv(index=False)) == {"0": [0.5], "1": [1.5], "2": [2.5]}
    assert list(read(frame.to_csv())) == ["unnamed_1", "0", "1", "2"]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(("header_end", "row_end"), [("", ","), (",", ""), ("", ",,"), ("", ", ")])
def test_lines_that_end_in_a_separator(read, separator, header_end, row_end):
    rows = f"a,b{row_end}\nc,d{row_end}\n".replace(",", separator)
    content = f"x,y{header_end}\n".replace(",", separator) + rows
    for found in (read(content), read(content, skip_rows=0), read(rows, names=["x", "y"])):
        assert found == {"x": ["a", "c"], "y": ["b", "d"]}


def test_row_names_without_a_header_cell(read, refusal):
    content = '"x","y"\n"r1",1,2\n"r2",3,4\n'  # as R's write.table saves it
    message = refusal(content)
    (skip,) = advised_skips(message)
    assert "names, with 3 names" in message
    assert read(content, names=["row", "x", "y"], skip_rows=skip)["x"] == [1, 3]


def test_one_column_of_decimal_commas(read, refusal):
    assert "set delimiter" in refusal("x\n1,5\n2,5\n")
    assert read("x\n1,5\n2,5\n", delimiter=";") == {"x": [1.5, 2.5]}


@pytest.mark.parametrize("end", ["Total,45", "GRAND TOTAL:,45\n\n,", "Sum,45\nAverage,4.5"])
def test_a_total(read, refusal, blocks, end):
    content = "name,n\nTotal,0\n" + "".join(f"row {i},{i}\n" for i in range(1, 10)) + end
    assert "totals=skip" in refusal(content)
    assert read(content, totals="skip")["n"] == [*range(10)]
    assert read(content, totals="keep")["n"][:11] == [*range(10), 45]


def test_skipping_totals_takes_no_row_from_a_file_without_one(tmp_path):
    (tmp_path / "1.csv").write_text("id,n\n1,5\n2,6\nTotal,11\n")
    (tmp_path / "2.csv").write_text("id,n\n3,7\n4,8\n")
    found = dr.read(tmp_path, csv={"totals": "skip"})
    assert (found.num_rows, found.to_arrow()["id"].to_pylist()) == (4, [1, 2, 3, 4])


def test_a_label_on_every_row_is_no_total(read):
    assert read("what,n\n" + "Total population,1\n" * 9)["n"] == [1] * 9


@pytest.mark.parametrize("units", ["kg,1/s", ",%", "-,-", "[m],(°C)"])
def test_units(read, refusal, units):
    content = f"x,y\n{units}\n1,2\n3,4\n"
    skip = advised_skips(refusal(content))[0]
    assert read(content, names=["x", "y"], skip_rows=skip) == {"x": [1, 3], "y": [2, 4]}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("usual", "stray"),
    [
        *(("0.5", "<0.01"), ("12", "about 12"), ("0.5", "0.5 kg"), ("0,5", "n.d.")),
        *(("2024-01-13", "0000-00-00"), ("13/01/2024", "soon"), ("2024-01-13 08:00", "45304")),
    ],
)
def test_a_stray_cell_is_named(read, refusal, blocks, usual, stray, seed):
    cells, row = [usual] * 30, seed and random.Random(usual).randrange(1, 30)
    cells[row] = stray
    message = refusal(column(cells))
    assert f"{stray!r} in row {row + 1} " in message
    assert advised_skips(message) == []
    assert read(column(cells), **advised_formats(message)[0])["x"] == cells
    clean = read(column(cell.replace(stray, "") for cell in cells))
    assert read(column(cells), missing=[stray]) == clean


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["0.5", "1.5", "2,5"], "'2,5' in row 3"),
        (["<0.01", "<0.02", "0.5"], "'<0.01' in row 1"),
        (["12.5%", "50%"], "no unit"),
        (["$5", "€5"], "mixes the currencies $ and €"),
        (["2024-01-13", "14/01/2024"], "'14/01/2024' in row 2"),
        (["2024-05-01 08:00:00 UTC", "2024-05-01 08:00:00"], "in row 2"),
        (["2024-05-01 08:00:00 CST"], "date_format"),
    ],
)
def test_cells_that_do_not_go_together(read, refusal, cells, cause):
    message = refusal(column(cells))
    assert cause in message
    assert read(column(cells), **advised_formats(message)[0])["x"] == cells


def test_leading_zeros(read, refusal):
    codes = [*map(str, range(10_000, 10_020)), "00501", "N1 9GU"]
    assert read(column(codes))["x"] == codes
    content = column(["0.5", "12", "7", "03"])
    assert read(content, **advised_formats(refusal(content))[-1])["x"] == [0.5, 12, 7, 3]


def test_a_format_that_does_not_apply_is_an_error(read, refusal):
    assert "'a' in row 1" in refusal(column("ab"), formats={"x": "."})
    with pytest.raises(dr.ColumnError, match="no column 'z'"):
        read(column("ab"), formats={"z": "text"})


@pytest.mark.parametrize(
    "cells",
    [
        ["$1234.50", "-$5", "$-5", "($5.00)", "$(5.00)", "$ 1,000.00"],
        ["1.234,50 €", "-5\u00a0€", "-5€", "(5 €)", "€-5", "€ 1 000"],
        ["R$ 1234,5", "-R$ 5", "R$ -5", "-5", "R$ 5-", "R$ 1.000"],
    ],
)
def test_amounts_of_money(read, cells):
    assert read(column(cells))["x"] == [1234.5, -5, -5, -5, -5, 1000]
    assert read(column(["1$2", "$"]))["x"] == ["1$2", "$"]


def test_times_with_a_zone(read):
    clocks = ["08:00:00 UTC", "08:00:00.000 GMT", "08:00Z", "10:00:00 +0200", "03:00:00-05"]
    clocks += ["10:00:00 UTC+02:00", "08:00:00 +0000 UTC"]
    instant = datetime.datetime(2024, 5, 1, 8, tzinfo=datetime.UTC)
    assert read(column(f"2024-05-01 {clock}" for clock in clocks))["x"] == [instant] * 7
    assert read(column(["1/5/2024 08:00 UTC"]), date_format="%d/%m/%Y %H:%M %Z")["x"] == [instant]


def test_repeated_names_get_a_suffix(read):
    assert read("x,x,x_2,x \n1,2,3,4\n") == {"x": [1], "x_3": [2], "x_2": [3], "x_4": [4]}


@pytest.mark.parametrize(
    "values", [[None, 1.5, None, None, 2.5, None] * 9, ["a", None, "b"], [None]]
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_nulls_in_one_column_as_pandas_writes_them(read, blocks, values, end):
    content = pd.DataFrame({"x": values}).to_csv(index=False, lineterminator=end)
    assert read(content) == read(content + end * 2) == {"x": values}


def test_blank_lines_in_one_column(read, refusal, blocks):
    table, sink = pa.table({"x": [None, 1, *[None] * 200, 2, None]}), pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, sink)
    content = sink.getvalue().to_pybytes().decode()
    assert "blank_rows=keep" in refusal(content)
    assert read(content, blank_rows="keep") == table.to_pydict()
    assert read(content + ' \n""\n', blank_rows="skip") == {"x": [1, 2, None]}


def test_rows_of_nulls_can_be_kept(read):
    assert read("x,y\n,\n1,2\n\n,\n", blank_rows="keep")["x"] == [None, 1, None]


@pytest.mark.parametrize("title", ["Sales\n\n", "# a\n# b\n"])
def test_a_title_above_one_column(read, refusal, title):
    content = f"{title}x\n1\n2\n"
    assert read(content, skip_rows=advised_skips(refusal(content))[-1]) == {"x": [1, 2]}


def test_one_file_does_not_decide_the_mark_of_another(tmp_path):
    (tmp_path / "a.csv").write_text("k;p\na;1,5\nb;2,5\n")
    (tmp_path / "b.csv").write_text("k,p\na,1.250\nb,2.375\n")
    with pytest.raises(dr.SourceError, match=r"decimal points in .*b\.csv"):
        dr.read(tmp_path)
    assert dr.read(tmp_path, csv={"decimal": ","}).compute()["p"].tolist() == [1.5, 2.5, 1250, 2375]


def test_a_telephone_number_keeps_its_plus(tmp_path):
    (tmp_path / "a.csv").write_text("phone,change\n+491701234567,+5\n+12025550123,-3\n")
    assert dr.read(tmp_path).compute().iloc[0].tolist() == ["+491701234567", 5]


@pytest.mark.parametrize(
    ("above", "rows"),
    [
        *(("name,,\n", 1), ("Name,,\n", 3), ("full name,,\n", 1), ("name\n", 1)),
        *(("name,,\ncy,,\n", 9), ("name\ncy\ndi\n", 9), ("full name\ncy lee\ndi ray\n", 9)),
        ("name\ncy\n\n", 9),
    ],
)
def test_lines_of_one_cell_that_may_be_no_titles(read, refusal, above, rows):
    content = f"{above}ann,x,y\n" + "bob,1,2\n" * rows
    skip = advised_skips(refusal(content))[-1]
    assert read(content, skip_rows=skip) == {
        "ann": ["bob"] * rows,
        "x": [1] * rows,
        "y": [2] * rows,
    }


@pytest.mark.parametrize(
    "title", ["Sales,\n,\n", "Sales by town\nSource: tills\n", "Sales\nAll our shops\n\n"]
)
def test_lines_that_are_clearly_titles(read, title):
    assert read(f"{title}city,n\nBonn,1\nLyon,2\n") == {"city": ["Bonn", "Lyon"], "n": [1, 2]}


def test_a_title_that_is_set_apart_from_a_table_of_text(read):
    assert read("Our shops,\n,\ncity,land\nBonn,DE\n") == {"city": ["Bonn"], "land": ["DE"]}


@pytest.mark.parametrize(
    "cells",
    [
        ("ann@a.org", "b.ray@mail.example.com", "c@d.de"),
        ("https://a.org", "http://b.com/x?y=1", "www.c.de"),
        ("AB-12", "XY-345", "CD-6"),
        ("u1", "u22", "u3"),
        ("10.0.0.1", "192.168.1.20", "8.8.8.8"),
        ("(555) 123-4567", "(555) 987-6543", "(212) 555-0100"),
        ("12 Main St", "7 Old Mill Road", "221 Broadway"),
        ("9f86d081884c7d65", "a665a45920422f9d", "2c26b46b68ffc68f"),
        ("2024-Q1", "2024-Q2", "2023-Q4"),
        ("DE", "FR", "IT"),
        ("true", "false", "false"),
    ],
)
def test_a_first_row_with_the_pattern_of_its_column_is_data(read, refusal, cells):
    content = "".join(f"{name},{cell}\n" for name, cell in zip("abc", cells, strict=True))
    assert re.search("Line 1 .* data.* names", refusal(content))
    assert read(content, names=["k", "x"], as_text=True)["x"] == [*cells]
    assert read(f"k,x\n{content}", as_text=True)["x"] == [*cells]


@pytest.mark.parametrize(
    "content",
    [
        *("col1,col2\nval1,val2\nval3,val4\n", "Q1,Q2\nA1,B2\nC3,D4\n", "ID,ISO\nAB,DEU\nCD,FRA\n"),
        *("word,n\nthe,9\nword,1\n", "name,ICD10\nflu,J11\ncold,J00\n", "a,0-14\nb,5\nc,6\n"),
    ],
)
def test_headers_that_resemble_their_columns(read, content):
    assert ",".join(read(content)) == content.split()[0]


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
@pytest.mark.parametrize(
    "cells",
    [
        ["192.168.100.200", "172.217.160.142"],
        ["192.168.100.200"] * 9 + ["10.0.0.1", "unknown"],
        ["1.100.200"] * 9 + ["1.2.3"],
        ["612.345.678", "698.765.432"],
        ["+34 612 345 678", "698 765 432"],
        ["555.123.4567", "212.555.0100"],
    ],
)
def test_addresses_versions_and_phones_stay_text(read, blocks, cells, options, separator):
    assert read(column(cells).replace(";", separator), **options)["x"] == cells


def test_versions_or_millions(read, refusal):
    cells = ["1.100.200", "12.345.678"]
    assert read(column(cells).replace(";", ","))["x"] == cells
    assert read(column(cells), **advised_formats(refusal(column(cells)))[0])["x"] == cells
    assert read(column(cells), decimal=",")["x"] == [1100200, 12345678]
    assert "two ways" in refusal(column([*cells, "1.100"]).replace(";", ","))
    assert read(column([*cells, "950"]))["x"] == [1100200, 12345678, 950]
    assert read(column(["612.345.678"]), formats={"x": ","})["x"] == [612345678]


def test_rows_below_more_than_a_megabyte_of_skipped_lines(read):
    assert read(f"{'-' * 999}\n" * 1100 + "1,2\n", names=["x", "y"], skip_rows=1100)["x"] == [1]
