"""How a CSV file is laid out: its separator, and where its header is."""

import csv
import dataclasses
import io
import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from dask_reduce.core.checks import one_of, whole_number
from dask_reduce.core.frames import require_distinct
from dask_reduce.errors import ParameterError, SourceError
from dask_reduce.io.csv_values import cleaned
from dask_reduce.io.listing import File
from dask_reduce.io.retrying import retried

#: The start of the name given to a column whose header cell is empty.
UNNAMED = "unnamed_"
_HEAD_CHARACTERS = 1 << 20
_HEAD_ROWS = 200
_DELIMITERS = "\t;|,"  # ties go to the first: a comma may also be a decimal mark
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")
_FRACTION = re.compile(r"\s*[-+]?\d*[.,]\d+\s*")


@dataclass(frozen=True)
class CsvOptions:
    """What the user says of the files. Whatever is None is worked out from them."""

    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_rows: int | None = None
    names: Sequence[str] | None = None
    decimal: str | None = None
    date_format: str | None = None
    as_text: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> Self:
        for name in given or ():
            one_of("A CSV option", name, [field.name for field in dataclasses.fields(cls)])
        options = cls(**(given or {}))
        if options.skip_rows is not None:
            whole_number("skip_rows", options.skip_rows)
        if options.decimal is not None:
            one_of("decimal", options.decimal, (".", ","))
        if isinstance(options.names, str):
            raise ParameterError(f"names must be a list of names, not {options.names!r}.")
        if isinstance(options.as_text, str):
            raise ParameterError(f"as_text must be True or False, not {options.as_text!r}.")
        delimiter = "," if options.delimiter is None else options.delimiter
        if not isinstance(delimiter, str) or len(delimiter.encode()) != 1:
            raise ParameterError(f"delimiter must be one character, not {options.delimiter!r}.")
        return options


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    encoding: str
    lines_before_data: int
    names: tuple[str, ...]
    has_rows: bool = True
    #: Whether a space follows each separator.
    padded: bool = False

    @classmethod
    def of(cls, file: File, options: CsvOptions) -> Self:
        head = _head(file, options.encoding)
        skipped = options.skip_rows or 0
        readings = {d: _rows(head, d, skipped) for d in options.delimiter or _DELIMITERS}
        delimiter = max(readings, key=lambda d: _regularity(readings[d]))
        rows = readings[delimiter]
        if not options.delimiter and _width(rows) <= 1:
            delimiter, rows = ",", readings[","]
        _refuse_open_quote(file, head, delimiter)
        if options.names:
            require_distinct(options.names, "The CSV option names")
            return cls(delimiter, options.encoding, skipped, tuple(options.names))
        if not rows:
            raise SourceError(f"{file.path} has no header and no rows.")
        line, header = rows[0] if options.skip_rows is not None else _header(file, rows)
        names = tuple(cell.strip() or f"{UNNAMED}{i + 1}" for i, cell in enumerate(header))
        require_distinct(names, file.path)
        padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        has_rows = any(itertools.islice(_lines(head), line, None))
        return cls(delimiter, options.encoding, line, names, has_rows, padded)


@contextmanager
def _text(file: File, encoding: str) -> Iterator[io.TextIOWrapper]:
    with file.unpacked() as source, io.TextIOWrapper(source, encoding, newline="") as text:
        yield text


def _head(file: File, encoding: str) -> str:
    if file.path.lower().endswith(".zip"):
        with (
            file.reading("CSV"),
            file.open() as source,
            zipfile.ZipFile(source) as files,
        ):
            if len(files.namelist()) > 1:
                raise SourceError(f"{file.path} holds more than one file. Unpack it.")

    def start() -> str:
        with _text(file, encoding) as text:
            return text.read(_HEAD_CHARACTERS)

    try:
        with file.reading("CSV"):
            head = retried(start)
    except (UnicodeError, LookupError) as error:
        raise SourceError(
            f"{file.path} is not {encoding} text. Set the CSV option encoding, "
            "for example to cp1252 or utf-16."
        ) from error
    return head.removeprefix("\ufeff")


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"[^\r\n]*(\r\n?|\n)|[^\r\n]+", text))


def _refuse_open_quote(file: File, head: str, delimiter: str) -> None:
    """Arrow would take the rest of the file for one cell."""
    if len(head) < _HEAD_CHARACTERS - 1 and head.count('"') % 2:
        with suppress(csv.Error):
            *_, last = csv.reader(_lines(f"{head}\nend"), delimiter=delimiter)
            if last != ["end"]:
                raise _never_closed(file)


def refuse_open_end(file: File, dialect: Dialect, last_cell: str | None) -> None:
    """Past the head, such a quote shows as a last cell of several lines that ends the file."""
    if not re.search("[\r\n]", last_cell or ""):
        return
    before = dialect.delimiter if len(dialect.names) > 1 else "\n"
    unclosed = before + '"' + str(last_cell).replace('"', '""')

    def end() -> str:
        kept = ""
        with _text(file, dialect.encoding) as text:
            while more := text.read(_HEAD_CHARACTERS):
                kept = (kept + more)[-len(unclosed) :]
        return kept

    with file.reading("CSV"):
        if retried(end) == unclosed:
            raise _never_closed(file)


def _never_closed(file: File) -> SourceError:
    return SourceError(f"{file.path} has a quote that is never closed. Close it.")


def _rows(head: str, delimiter: str, skipped: int) -> list[tuple[int, list[str]]]:
    """The first rows that hold anything, each with the number of the line that it ends on."""
    reader = csv.reader(itertools.islice(_lines(head), skipped, None), delimiter=delimiter)
    rows = []
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((skipped + reader.line_num, cells))
            if len(rows) == _HEAD_ROWS:
                break
    except csv.Error:  # a cell too long for this module: the rows before it are enough
        pass
    return rows


def _width(rows: list[tuple[int, list[str]]]) -> int:
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regularity(rows: list[tuple[int, list[str]]]) -> float:
    width = _width(rows)
    return sum(len(cells) == width for _, cells in rows) / len(rows) if width > 1 else 0


def _header(file: File, rows: list[tuple[int, list[str]]]) -> tuple[int, list[str]]:
    width = _width(rows)
    for line, cells in rows:
        filled = [bool(cell.strip()) for cell in cells]
        only_first = not any(filled[1:]) and (width > 2 or len(cells) < width)
        if only_first or len(cells) <= width // 2 - 1:
            continue  # a title
        if len(cells) != width:
            raise SourceError(
                f"Line {line} of {file.path} has {len(cells)} cells, but most lines have {width}. "
                f"If it is a title, set the CSV option skip_rows={line}."
            )
        counting = cells == [str(i) for i in range(width)]  # pandas writes such headers
        if any(map(_FRACTION.fullmatch, cells)) or (
            all(map(_NUMBER.fullmatch, cells)) and not counting
        ):
            raise SourceError(
                f"Line {line} of {file.path} holds numbers, not a header. Set the CSV option "
                f"names; or, if it is the header, skip_rows={line - 1}."
            )
        _refuse_second_header(file, [row for row in rows if row[0] > line and len(row[1]) == width])
        return line, cells
    return rows[0]


def _refuse_second_header(file: File, rows: list[tuple[int, list[str]]]) -> None:
    """A row of units under the header would turn every number column into text."""
    if len(rows) < 3 or any(re.search(r"^\W*\d", cell) for cell in rows[0][1]):
        return
    for first, *below in zip(*(cells for _, cells in rows), strict=True):
        numbers = [_NUMBER.fullmatch(cell) for cell in below if cell.strip()]
        if cleaned(pa.array([first])).null_count == 0 and len(numbers) > 1 and all(numbers):
            raise SourceError(
                f"Line {rows[0][0]} of {file.path} has {first!r} above a column of numbers, like "
                f"a second header. If it is one, set the CSV options names and "
                f"skip_rows={rows[0][0]}; if it is data, skip_rows to the lines above the header."
            )
