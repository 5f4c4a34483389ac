"""Detecting a CSV file's dialect: its delimiter, its header, and where its data starts.

`CsvDialect.detect` infers from the first rows whatever the user's `CsvOptions` leave open. A line
that looks like data is never taken for a header or a title. The error then names the option to set.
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
from dask_reduce.core.params import check_choice, check_integer
from dask_reduce.errors import ParameterError, SourceError
from dask_reduce.io.csv.formats import (
    DECIMAL_MARKS,
    NULL_MARKERS,
    UNNAMED_PREFIX,
    is_number_or_date,
    validate_formats,
)
from dask_reduce.io.listing import File
from dask_reduce.io.stores import with_retries

_HEAD_CHARACTERS = 1 << 20
_HEAD_ROWS = 200
_DELIMITERS = "\t;|,"  # ties go to the first: a comma may also be a decimal mark
_MAX_TITLES = 10
_CELLS_COMPARED = 20
#: Kinds of text that are recognized by their form, whatever their length.
_TEXT_KINDS = re.compile(
    r"(?P<email>\S+@\S+\.\w+)|(?P<link>(\w+://|www\.|/|\w:\\)\S+)"
    r"|(?P<hash>(?=.*\d)[-:\da-f]{12,})|(?P<flag>true|false|yes|no)",
    re.IGNORECASE,
)
#: Common column names that look like the codes in their columns.
_SHORT_NAMES = ("ID", "ISO", "KEY", "SKU", "ST")


@dataclass(frozen=True)
class CsvOptions:
    """The user's options for reading CSV. An option that is None is inferred from the files."""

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
    def from_mapping(cls, given: Mapping[str, Any] | None) -> Self:
        """Validate the user's options. Raises `ParameterError` for a bad name or value."""
        for name in given or ():
            check_choice("A CSV option", name, [field.name for field in dataclasses.fields(cls)])
        options = cls(**(given or {}))
        if options.skip_rows is not None:
            check_integer("skip_rows", options.skip_rows)
        for name in ("totals", "blank_rows"):
            if getattr(options, name) is not None:
                check_choice(name, getattr(options, name), ("skip", "keep"))
        if options.decimal is not None:
            check_choice("decimal", options.decimal, DECIMAL_MARKS)
        if options.names is not None:
            _require_texts("names", options.names)
            require_distinct(options.names, "The CSV option names")
        _require_texts("missing", options.missing)
        if isinstance(options.as_text, str):
            raise ParameterError(f"as_text must be True or False, not {options.as_text!r}.")
        delimiter = "," if options.delimiter is None else options.delimiter
        if not isinstance(delimiter, str) or len(delimiter.encode()) != 1:
            raise ParameterError(f"delimiter must be one character, not {options.delimiter!r}.")
        return dataclasses.replace(options, formats=validate_formats(options.formats))


def _require_texts(option: str, given: Any) -> None:
    if not isinstance(given, (list, tuple)) or not all(isinstance(item, str) for item in given):
        raise ParameterError(f"{option} must be a list of texts, not {given!r}.")


class CsvRow(NamedTuple):
    """One parsed row of the start of a file."""

    #: The row covers the lines `start` to `end`, as in a slice. A quoted cell may span lines.
    start: int
    end: int
    cells: list[str]


@dataclass(frozen=True)
class CsvDialect:
    """Everything that determines how a file is split into rows and cells."""

    options: CsvOptions
    delimiter: str
    lines_before_data: int
    names: tuple[str, ...]
    has_rows: bool
    #: Whether a space follows each separator.
    padded: bool
    #: The `start` and `end` of the first data row if it has only words, as a second header would.
    possible_header: tuple[int, int] | None

    @classmethod
    def detect(cls, file: File, options: CsvOptions) -> Self:
        """Detect the dialect from the first rows. Raises `SourceError` if it is ambiguous."""
        skipped = options.skip_rows or 0
        lines = _read_text(file, options.encoding, lambda text: _read_head(text, skipped))
        head = "".join(lines)
        candidates = options.delimiter or [d for d in _DELIMITERS if d in head or d == ","]
        rows_by_delimiter = {d: _parse_rows(lines, d, skipped) for d in candidates}
        splitting = [d for d in rows_by_delimiter if _usual_width(rows_by_delimiter[d]) > 1]
        default = options.delimiter or ","
        delimiter = max(splitting, key=lambda d: _regularity(rows_by_delimiter[d]), default=default)
        rows = rows_by_delimiter[delimiter]
        if len(head) < _HEAD_CHARACTERS - 1 and head.count('"') % 2:
            with suppress(csv.Error):  # Arrow would take the rest of the file for one cell
                if [*csv.reader([*lines, "end"], delimiter=delimiter)][-1] != ["end"]:
                    raise _unclosed_quote_error(file)
        if options.names:
            header = CsvRow(skipped, skipped, list(options.names))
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
            possible_header=(below[0].start, below[0].end)
            if below and not _has_values(below[0])
            else None,
        )


def _read_text(file: File, encoding: str, read: Callable[[TextIO], list[str]]) -> list[str]:
    def attempt() -> list[str]:
        if file.path.lower().endswith(".zip"):
            with file.open() as source, zipfile.ZipFile(source) as files:
                if len(files.namelist()) > 1:
                    raise SourceError(f"{file.path} holds more than one file. Unpack it.")
        with (
            file.open_decompressed() as source,
            io.TextIOWrapper(source, encoding, newline="") as text,
        ):
            return read(text)

    try:
        with file.reading("CSV"):
            return with_retries(attempt)
    except (UnicodeError, LookupError) as error:
        raise SourceError(
            f"{file.path} is not {encoding} text. Set the CSV option encoding, "
            "for example to cp1252 or utf-16."
        ) from error


def _read_head(text: TextIO, skipped: int) -> list[str]:
    """Return the lines of about the first `_HEAD_CHARACTERS`, after `skipped` lines."""
    first = [line.removeprefix("\ufeff") for line in itertools.islice(text, skipped + 1)]
    return first[skipped:] + text.readlines(_HEAD_CHARACTERS)


def refuse_unclosed_quote(file: File, dialect: CsvDialect, last_cell: str | None) -> None:
    """Raise if a quote is never closed, which Arrow reads as a last cell of several lines."""
    if last_cell and (breaks := len(re.findall("\r\n?|\n", last_cell))):
        before = dialect.delimiter if len(dialect.names) > 1 else "\n"
        end = _read_text(file, dialect.options.encoding, lambda text: [*deque(text, breaks + 2)])
        if "".join(end).endswith(before + '"' + last_cell.replace('"', '""')):
            raise _unclosed_quote_error(file)


def _unclosed_quote_error(file: File) -> SourceError:
    return SourceError(f"{file.path} has a quote that is never closed. Close it.")


def _parse_rows(lines: Sequence[str], delimiter: str, skipped: int) -> list[CsvRow]:
    """Parse the first rows that are not blank."""
    reader, rows, end = csv.reader(lines, delimiter=delimiter), [], skipped
    with suppress(csv.Error):  # a cell too long for this module: the rows before it are enough
        for cells in reader:
            start, end = end, skipped + reader.line_num
            if any(map(str.strip, cells)):
                rows.append(CsvRow(start, end, cells))
            if len(rows) == _HEAD_ROWS:
                break
    return rows


def _usual_width(rows: Sequence[CsvRow]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regularity(rows: Sequence[CsvRow]) -> float:
    """The share of rows that have the usual width."""
    return max(Counter(len(row.cells) for row in rows).values()) / len(rows)


def _has_values(row: CsvRow) -> bool:
    return any(is_number_or_date(cell.strip()) for cell in row.cells)


def _column_names(header: CsvRow, below: Sequence[CsvRow]) -> tuple[str, ...]:
    """Return distinct column names. The header, the rows or both may end in a delimiter."""
    cells, width = [cell.strip() for cell in header.cells], _usual_width(below)
    extra = (cell for row in below for cell in row.cells[len(cells) :])
    if below and not any(cells[width:]) and not any(cell.strip() for cell in extra):
        cells = (cells + [""] * width)[:width]
    names: dict[str, None] = {}
    written = set(cells)
    for position, cell in enumerate(cells, 1):
        name = stem = cell or f"{UNNAMED_PREFIX}{position}"
        suffixes = itertools.count(2)
        while name in names or (name != cell and name in written):
            name = f"{stem}_{next(suffixes)}"
        names[name] = None
    return tuple(names)


def _find_header(path: str, rows: Sequence[CsvRow]) -> CsvRow:
    """Return the first row, or the first below clear title lines. Raise if that is in doubt."""
    titles = next((i for i, row in enumerate(rows) if "".join(row.cells[1:]).strip()), 0)
    if 0 < titles <= _MAX_TITLES and _are_titles(rows[:titles], rows[titles:]):
        rows, titles = rows[titles:], 0
    # In a file of one column, only its position above the header distinguishes a title.
    if _usual_width(rows) == 1:
        words = next((i for i, row in enumerate(rows) if _has_values(row)), 0)
        titles = words - 1 if 1 < words <= _MAX_TITLES and _is_header(rows[words - 1 :]) else 0
    first, *below = rows
    count = len(_column_names(first, below))
    width = _usual_width([first._replace(cells=[""] * count), *below])
    if count != width:
        raise _ragged_rows_error(path, rows, width)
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


def _are_titles(lines: Sequence[CsvRow], table: Sequence[CsvRow]) -> bool:
    """Whether the one-cell `lines` are titles, and not a one-name header followed by short rows."""
    header, *below = table
    first, *others = (line.cells[0].strip() for line in lines)
    is_phrase, is_header = len(first.split()) > 1, _is_header(table)
    set_apart = lines[-1].end < header.start and all(row.start == header.end for row in below[:1])
    # A further line must read as a note ("# ...", "Source: ...", "May 2024") or stand apart.
    note = r"\s" if set_apart else r"^#|:\s|\s\d{4}\b"
    if any(map(_has_values, lines)) or not all(re.search(note, line) for line in others):
        return False
    if set_apart:
        return is_phrase if is_header is None else is_header
    # Words above only a few numbers may be data, under a first line that names one column.
    return bool(is_header) and len(below) >= (2 if is_phrase else 5)


def _is_header(rows: Sequence[CsvRow]) -> bool | None:
    """Whether the first row is a header. None if there is no evidence, as in a table of words."""
    names, *below = (row.cells for row in rows)
    names = [name.strip() for name in names]
    if values := [name for name in names if is_number_or_date(name)]:
        # pandas numbers the columns of an array, after an empty cell if it writes the index.
        numbered = values == [str(i) for i in range(len(values))]
        floats = len(values) > 2 and below and all("." in c for c in below[0][: len(values)])
        return None if numbered and (floats or not names[0]) else False
    width, stems = _usual_width(rows[1:]), Counter(map(_stem, names))
    columns = zip(*(cells for cells in below if len(cells) == width), strict=True)
    # Each column votes. A word above numbers or dates suggests a header. A first cell with the same
    # pattern as its column suggests data. A hint is weaker evidence of data, which may be chance,
    # as when the column "word" holds "word".
    header_votes = data_votes = hints = 0
    for position, (name, column) in enumerate(zip(names, columns, strict=False)):
        filled = (cell for cell in map(str.strip, column) if cell.lower() not in NULL_MARKERS)
        sample = list(itertools.islice(filled, _CELLS_COMPARED))
        has_values = 2 * sum(map(is_number_or_date, sample)) > len(sample)
        if has_values and name.lower() in NULL_MARKERS:
            if name or position > 0:  # pandas writes its index first, without a name
                hints += 1
        elif (pattern := _pattern(name)) and 2 * [*map(_pattern, sample)].count(pattern) > len(
            sample
        ):
            if name.isalpha():
                if name not in _SHORT_NAMES and len(sample) > 1:
                    hints += 1
            elif stems[_stem(name)] == 1 or _stem(name) in map(_stem, sample):  # not col1, col2
                data_votes += 1
        elif has_values:
            header_votes += 1
        elif name and name in map(str.strip, column):
            hints += 1
    if header_votes > data_votes:
        return True
    return False if data_votes or hints else None


def _pattern(cell: str) -> str | None:
    """Return a code's character pattern: AB-12 and XY-345 both give AA-9. None for plain words."""
    if kind := _TEXT_KINDS.fullmatch(cell):
        return kind.lastgroup
    if not re.search(r"\d|^[A-Z]{2,3}$", cell):
        return None
    if " " in cell:  # the words of an address differ in length and number
        cell = re.sub(r"[^\W\d]+( [^\W\d]+)*", "a", cell)
    return re.sub(r"\d+", "9", re.sub("[a-z]", "a", re.sub("[A-Z]", "A", cell)))


def _stem(cell: str) -> str:
    return cell.rstrip("0123456789")


def _ragged_rows_error(path: str, rows: Sequence[CsvRow], width: int) -> SourceError:
    """Return the error for a first row whose cell count differs from the usual `width`."""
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


def _title_advice(rows: Sequence[CsvRow], index: int) -> str:
    """Return advice on making `rows[index]` the header, never with a number that skips data."""
    is_header, row = _is_header(rows[index:]), rows[index]
    if is_header or (is_header is None and index <= _MAX_TITLES):
        return (
            f" If the header is line {row.end}, which starts with {row.cells[0][:60]!r}, and the "
            f"lines above it are titles, set skip_rows={row.start}."
        )
    return " If there are titles above the header, set skip_rows to the number of their lines."
