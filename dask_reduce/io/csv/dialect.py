"""The dialect of a CSV file: its separator, its header, and where its rows of data start.

Whatever the user's `CsvOptions` leave open is worked out from the file's first rows. A line that
shows a sign of being data is never taken for a header or a title: the error then names the option
that decides.
"""

import csv
import dataclasses
import io
import itertools
import re
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TextIO

from dask_reduce.core.frames import require_distinct
from dask_reduce.core.params import one_of, whole_number
from dask_reduce.errors import ParameterError, SourceError
from dask_reduce.io.csv.formats import MARKS, MISSING, UNNAMED, checked_formats, is_value
from dask_reduce.io.listing import File
from dask_reduce.io.stores import retried

_HEAD_CHARACTERS = 1 << 20
_HEAD_ROWS = 200
_DELIMITERS = "\t;|,"  # ties go to the first: a comma may also be a decimal mark
_MOST_TITLES = 10
_CELLS_COMPARED = 20
#: Text whose kind shows whatever its length.
_KINDS = re.compile(
    r"(?P<email>\S+@\S+\.\w+)|(?P<link>(\w+://|www\.|/|\w:\\)\S+)"
    r"|(?P<hash>(?=.*\d)[-:\da-f]{12,})|(?P<flag>true|false|yes|no)",
    re.IGNORECASE,
)
#: Usual column names that look like the codes below them.
_SHORT_NAMES = ("ID", "ISO", "KEY", "SKU", "ST")


@dataclass(frozen=True)
class CsvOptions:
    """Whatever is None is worked out from the files."""

    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_rows: int | None = None
    names: Sequence[str] | None = None
    totals: str | None = None
    blank_rows: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    formats: Mapping[str, str] = dataclasses.field(default_factory=dict)
    missing: Sequence[str] = ()
    as_text: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> Self:
        for name in given or ():
            one_of("A CSV option", name, [field.name for field in dataclasses.fields(cls)])
        options = cls(**(given or {}))
        if options.skip_rows is not None:
            whole_number("skip_rows", options.skip_rows)
        for name in ("totals", "blank_rows"):
            if getattr(options, name) is not None:
                one_of(name, getattr(options, name), ("skip", "keep"))
        if options.decimal is not None:
            one_of("decimal", options.decimal, MARKS)
        if options.names is not None:
            _require_texts("names", options.names)
            require_distinct(options.names, "The CSV option names")
        _require_texts("missing", options.missing)
        if isinstance(options.as_text, str):
            raise ParameterError(f"as_text must be True or False, not {options.as_text!r}.")
        delimiter = "," if options.delimiter is None else options.delimiter
        if not isinstance(delimiter, str) or len(delimiter.encode()) != 1:
            raise ParameterError(f"delimiter must be one character, not {options.delimiter!r}.")
        return dataclasses.replace(options, formats=checked_formats(options.formats))


def _require_texts(option: str, given: Any) -> None:
    if not isinstance(given, (list, tuple)) or not all(isinstance(item, str) for item in given):
        raise ParameterError(f"{option} must be a list of texts, not {given!r}.")


class Row(NamedTuple):
    #: How many lines are above the row, and up to its end. A quoted cell may span lines.
    start: int
    end: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    """Everything that decides which cells a file yields."""

    options: CsvOptions
    delimiter: str
    lines_before_data: int
    names: tuple[str, ...]
    has_rows: bool
    #: Whether a space follows each separator.
    padded: bool
    #: If the first row of data has only words, as a second header would: its `start` and `end`.
    worded_row: tuple[int, int] | None

    @classmethod
    def of(cls, file: File, options: CsvOptions) -> Self:
        skipped = options.skip_rows or 0
        lines = _read_text(file, options.encoding, lambda text: _head(text, skipped))
        head = "".join(lines)
        candidates = options.delimiter or [d for d in _DELIMITERS if d in head or d == ","]
        readings = {d: _rows(lines, d, skipped) for d in candidates}
        splitting = [d for d in readings if _usual_width(readings[d]) > 1]
        default = options.delimiter or ","
        delimiter = max(splitting, key=lambda d: _regularity(readings[d]), default=default)
        rows = readings[delimiter]
        if len(head) < _HEAD_CHARACTERS - 1 and head.count('"') % 2:
            with suppress(csv.Error):  # Arrow would take the rest of the file for one cell
                if [*csv.reader([*lines, "end"], delimiter=delimiter)][-1] != ["end"]:
                    raise _never_closed(file)
        if options.names:
            header = Row(skipped, skipped, list(options.names))
        elif not rows:
            raise SourceError(f"{file.path} has no header and no rows.")
        else:
            header = _find_header(file.path, rows) if options.skip_rows is None else rows[0]
        below = [row for row in rows if row.end > header.end]
        return cls(
            options,
            delimiter,
            header.end,
            _column_names(header, below),
            has_rows=skipped + len(lines) > header.end or len(head) >= _HEAD_CHARACTERS,
            padded=len(header.cells) > 1 and all(c.startswith(" ") for c in header.cells[1:]),
            worded_row=(below[0].start, below[0].end)
            if below and not _has_values(below[0])
            else None,
        )


def _read_text(file: File, encoding: str, read: Callable[[TextIO], list[str]]) -> list[str]:
    def attempt() -> list[str]:
        if file.path.lower().endswith(".zip"):
            with file.open() as source, zipfile.ZipFile(source) as files:
                if len(files.namelist()) > 1:
                    raise SourceError(f"{file.path} holds more than one file. Unpack it.")
        with file.unpacked() as source, io.TextIOWrapper(source, encoding, newline="") as text:
            return read(text)

    try:
        with file.reading("CSV"):
            return retried(attempt)
    except (UnicodeError, LookupError) as error:
        raise SourceError(
            f"{file.path} is not {encoding} text. Set the CSV option encoding, "
            "for example to cp1252 or utf-16."
        ) from error


def _head(text: TextIO, skipped: int) -> list[str]:
    """The first lines after the `skipped` ones."""
    first = [line.removeprefix("\ufeff") for line in itertools.islice(text, skipped + 1)]
    return first[skipped:] + text.readlines(_HEAD_CHARACTERS)


def refuse_open_end(file: File, dialect: Dialect, last_cell: str | None) -> None:
    """Refuse a quote that is never closed, which Arrow reads as a last cell of several lines."""
    if last_cell and (breaks := len(re.findall("\r\n?|\n", last_cell))):
        before = dialect.delimiter if len(dialect.names) > 1 else "\n"
        end = _read_text(file, dialect.options.encoding, lambda text: [*deque(text, breaks + 2)])
        if "".join(end).endswith(before + '"' + last_cell.replace('"', '""')):
            raise _never_closed(file)


def _never_closed(file: File) -> SourceError:
    return SourceError(f"{file.path} has a quote that is never closed. Close it.")


def _rows(lines: Sequence[str], delimiter: str, skipped: int) -> list[Row]:
    """The first rows that hold anything."""
    reader, rows, end = csv.reader(lines, delimiter=delimiter), [], skipped
    with suppress(csv.Error):  # a cell too long for this module: the rows before it are enough
        for cells in reader:
            start, end = end, skipped + reader.line_num
            if any(map(str.strip, cells)):
                rows.append(Row(start, end, cells))
            if len(rows) == _HEAD_ROWS:
                break
    return rows


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regularity(rows: Sequence[Row]) -> float:
    """The share of rows that have the usual width."""
    return max(Counter(len(row.cells) for row in rows).values()) / len(rows)


def _has_values(row: Row) -> bool:
    return any(is_value(cell.strip()) for cell in row.cells)


def _column_names(header: Row, below: Sequence[Row]) -> tuple[str, ...]:
    """Distinct names. The header, the rows or both may end in a separator."""
    cells, width = [cell.strip() for cell in header.cells], _usual_width(below)
    extra = (cell for row in below for cell in row.cells[len(cells) :])
    if below and not any(cells[width:]) and not any(cell.strip() for cell in extra):
        cells = (cells + [""] * width)[:width]
    names: dict[str, None] = {}
    written = set(cells)
    for position, cell in enumerate(cells, 1):
        name = stem = cell or f"{UNNAMED}{position}"
        suffixes = itertools.count(2)
        while name in names or (name != cell and name in written):
            name = f"{stem}_{next(suffixes)}"
        names[name] = None
    return tuple(names)


def _find_header(path: str, rows: Sequence[Row]) -> Row:
    """The first row, or the first below lines that are clearly titles."""
    titles = next((i for i, row in enumerate(rows) if "".join(row.cells[1:]).strip()), 0)
    if 0 < titles <= _MOST_TITLES and _are_titles(rows[:titles], rows[titles:]):
        rows, titles = rows[titles:], 0
    if _usual_width(rows) == 1:  # a title then differs from a row only by standing above the name
        words = next((i for i, row in enumerate(rows) if _has_values(row)), 0)
        titles = words - 1 if 1 < words <= _MOST_TITLES and _is_header(rows[words - 1 :]) else 0
    first, *below = rows
    count = len(_column_names(first, below))
    width = _usual_width([first._replace(cells=[""] * count), *below])
    if count != width:
        raise _uneven(path, rows, width)
    if titles:
        raise SourceError(
            f"Line {first.end} of {path} has only {first.cells[0][:60]!r}. If it is the header, "
            f"set the CSV option skip_rows={first.start}; if it is data, set names."
            f"{_title_advice(rows, titles)}"
        )
    if _is_header(rows) is False:
        raise SourceError(
            f"Line {first.end} of {path} looks like data, not a header. Set the CSV option "
            f"names; or, if it is the header, skip_rows={first.start}."
        )
    if below and {cell.strip() for cell in below[0].cells} - {""} == {"-"}:
        raise SourceError(
            f"Line {below[0].end} of {path} has only '-', like a row of units. If it is one, set "
            f"the CSV options names and skip_rows={below[0].end}; if it is data, "
            f"skip_rows={first.start}."
        )
    return first


def _are_titles(lines: Sequence[Row], table: Sequence[Row]) -> bool:
    """Whether `lines` of one cell are titles, not a header with one name and some short rows."""
    header, *below = table
    first, *others = (line.cells[0].strip() for line in lines)
    is_phrase, verdict = len(first.split()) > 1, _is_header(table)
    set_apart = lines[-1].end < header.start and all(row.start == header.end for row in below[:1])
    # A further line must read as a note ("# ...", "Source: ...", "May 2024") or stand apart.
    note = r"\s" if set_apart else r"^#|:\s|\s\d{4}\b"
    if any(map(_has_values, lines)) or not all(re.search(note, line) for line in others):
        return False
    if set_apart:
        return is_phrase if verdict is None else verdict
    # Words above only a few numbers may be data, under a first line that names one column.
    return bool(verdict) and len(below) >= (2 if is_phrase else 5)


def _is_header(rows: Sequence[Row]) -> bool | None:
    """Whether the first row is a header. None if nothing tells, as in a table of plain words."""
    names, *below = (row.cells for row in rows)
    names = [name.strip() for name in names]
    if values := [name for name in names if is_value(name)]:
        # pandas numbers the columns of an array, after an empty cell if it writes the index.
        numbered = values == [str(i) for i in range(len(values))]
        floats = len(values) > 2 and below and all("." in c for c in below[0][: len(values)])
        return None if numbered and (floats or not names[0]) else False
    width, stems = _usual_width(rows[1:]), Counter(map(_stem, names))
    columns = zip(*(cells for cells in below if len(cells) == width), strict=True)
    # Words above numbers speak for a header, and cells with the pattern of their column for data.
    # A hint at data may be chance, as when the column "word" holds "word".
    above_values = patterned = hints = 0
    for position, (name, column) in enumerate(zip(names, columns, strict=False)):
        filled = (cell for cell in map(str.strip, column) if cell.lower() not in MISSING)
        some = list(itertools.islice(filled, _CELLS_COMPARED))
        has_values = 2 * sum(map(is_value, some)) > len(some)
        if has_values and name.lower() in MISSING:
            if name or position > 0:  # pandas writes its index first, without a name
                hints += 1
        elif (pattern := _pattern(name)) and 2 * [*map(_pattern, some)].count(pattern) > len(some):
            if name.isalpha():
                if name not in _SHORT_NAMES and len(some) > 1:
                    hints += 1
            elif stems[_stem(name)] == 1 or _stem(name) in map(_stem, some):  # not col1, col2
                patterned += 1
        elif has_values:
            above_values += 1
        elif name and name in map(str.strip, column):
            hints += 1
    if above_values > patterned:
        return True
    return False if patterned or hints else None


def _pattern(cell: str) -> str | None:
    """What codes of one kind have in common: AB-12 and XY-345 are AA-9. None for plain words."""
    if kind := _KINDS.fullmatch(cell):
        return kind.lastgroup
    if not re.search(r"\d|^[A-Z]{2,3}$", cell):
        return None
    if " " in cell:  # the words of an address differ in length and number
        cell = re.sub(r"[^\W\d]+( [^\W\d]+)*", "a", cell)
    return re.sub(r"\d+", "9", re.sub("[a-z]", "a", re.sub("[A-Z]", "A", cell)))


def _stem(cell: str) -> str:
    return cell.rstrip("0123456789")


def _uneven(path: str, rows: Sequence[Row], width: int) -> SourceError:
    first = rows[0]
    index = next(i for i, row in enumerate(rows) if len(row.cells) == width)
    advice = "Give every row the same number of cells."
    if index == 1:
        advice = (
            f"If line {first.end} is the header, set the CSV options names, with {width} names, "
            f"and skip_rows={first.end}."
        )
    if len(first.cells) == 1:
        advice += " If the file has one column, set delimiter to a character that it lacks."
    return SourceError(
        f"Lines {first.end} and {rows[index].end} of {path} have {len(first.cells)} and {width} "
        f"cells. {advice}{_title_advice(rows, index)}"
    )


def _title_advice(rows: Sequence[Row], index: int) -> str:
    """How to make `rows[index]` the header. No number is advised that seems to skip data."""
    verdict, row = _is_header(rows[index:]), rows[index]
    if verdict or (verdict is None and index <= _MOST_TITLES):
        return (
            f" If the header is line {row.end}, which starts with {row.cells[0][:60]!r}, and the "
            f"lines above it are titles, set skip_rows={row.start}."
        )
    return " If there are titles above the header, set skip_rows to the number of their lines."
