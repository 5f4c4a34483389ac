"""Type inference for CSV columns.

A `ColumnInference` sees every cell of one column, and keeps the parsers that fit them all. No other
column affects the choice.
"""

import bisect
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.errors import SourceError
from dask_reduce.io.csv.dialect import CsvOptions
from dask_reduce.io.csv.formats import (
    CURRENCY,
    DECIMAL_MARKS,
    SHAPES,
    TEXT,
    UNNAMED_PREFIX,
    CellParser,
    DateParser,
    NumberParser,
    candidate_parsers,
    cell_shape,
    clean_cells,
    fully_matching,
)

_ANY_SHAPE = rf"\s*({'|'.join(SHAPES.values())})\s*"
_OCTET = r"(25[0-5]|2[0-4]\d|[01]?\d\d?)"
#: Identifiers that are written in groups of digits, as numbers with thousands marks are.
_GROUPED_IDENTIFIERS = {
    "addresses": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "phones": r"(\+\d{1,3}[. ])?\d{3}([. ]\d{3}){2}",
    "versions": r"\d+(\.\d+){2,}",
}
#: Digits that form an identifier: they have a leading zero, or are too many for an integer.
_CODE = r"[-+]?(0\d+|\d{19,})|\+\d{10,}"
_INTEGER = r"-?(0|[1-9]\d{0,14})"
#: A column with more than this share of numbers, or of dates, is not taken for text.
_MAJORITY_SHARE = 0.75


def _plain_number_parsers(cells: pa.Array, zero_padded: bool) -> list[CellParser]:
    """Return the parsers that fit non-null cells if all are plain numbers, or else an empty list.

    Most columns are of this kind, and one regular expression is enough to check them.
    """
    start, decimal = cells[:20].to_pylist(), rf"{_INTEGER}(\.\d+)?(e[-+]?\d\d?)?"
    if not all(re.fullmatch(decimal, cell) for cell in start):
        return []
    pattern, parsers = _INTEGER, candidate_parsers("0", zero_padded)
    # A point that cannot be a thousands mark leaves only one parser.
    if any("." in cell and not re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell) for cell in start):
        pattern, parsers = decimal, [NumberParser(pa.float64(), ".", zero_padded)]
    return [] if fully_matching(cells, pattern).false_count else parsers


class RowLocation(NamedTuple):
    """The location of a row, for error messages. Row 0 is the file's first row of data."""

    path: str
    row: int
    #: `delimiter` and `possible_header` are copied from the file's `CsvDialect`.
    delimiter: str
    possible_header: tuple[int, int] | None


class _Cell(NamedTuple):
    text: str
    location: RowLocation

    def __str__(self) -> str:
        return f"{self.text[:60]!r} in row {self.location.row + 1:,} of {self.location.path}"


class ColumnInference:
    """Infers one column's type. Call `add` with each batch of cells, and then `choose_parser`."""

    def __init__(self, name: str, options: CsvOptions, fitted: str | None) -> None:
        """`fitted` is the column's format in a plan, which any option overrides."""
        self.name, self.user_format = name, options.formats.get(name)
        user, saved = self.user_format or "", fitted or ""
        self.is_text = user == TEXT if user else options.as_text or saved == TEXT
        self.mark = user if user in DECIMAL_MARKS else options.decimal
        if not self.mark and saved in DECIMAL_MARKS:
            self.mark = saved
        self.date_format = user if "%" in user else options.date_format
        if not self.date_format and "%" in saved:
            self.date_format = saved
        self.is_number = (user or saved) in DECIMAL_MARKS
        #: Whether the column has any cell that is not empty.
        self.filled = False
        self.missing = options.missing
        #: The parsers that fit all cells so far, best first.
        self.candidates: list[CellParser] = []
        #: The first cell that is not missing.
        self.first: _Cell | None = None
        #: The cell that ruled out the last parser.
        self.conflict: _Cell | None = None
        #: How many non-null cells match each pattern of `SHAPES` and `_GROUPED_IDENTIFIERS`.
        self.shape_counts: Counter[str] = Counter()
        self.count = 0
        self.currencies: set[str] = set()
        self.has_marks = self.has_codes = False
        #: The comma-delimited files of plain numbers with a point, which can only be a decimal
        #: point.
        self.decimal_point_files: set[str] = set()
        #: The files with any other numbers, in which a point might be a thousands mark.
        self.ambiguous_mark_files: set[str] = set()

    def add(self, cells: pa.Array, location: RowLocation) -> None:
        """Update the candidate parsers with a batch of cells, whose first row is at `location`."""
        if cells.null_count == len(cells):
            return
        # An unnamed column of only spaces comes from a trailing delimiter, and counts as empty.
        self.filled |= (
            not self.name.startswith(UNNAMED_PREFIX) or fully_matching(cells, " *").false_count > 0
        )
        if self.is_text or self._add_plain_numbers(cells, location):
            return
        if self.conflict and not fully_matching(cells, _ANY_SHAPE).true_count:
            self.count += len(cells) - cells.null_count
            return
        values, counts = cells.value_counts().flatten()
        values = clean_cells(values, self.missing)
        values, counts = values.drop_null(), counts.filter(values.is_valid())
        if not len(values):
            return

        def cell(index: int) -> _Cell:
            row = location.row + pc.index(pc.utf8_trim_whitespace(cells), values[index]).as_py()
            return _Cell(values[index].as_py(), location._replace(row=row))

        previous = self.candidates
        if not self.first:
            self.first = cell(0)
            previous = [DateParser(self.date_format)] if self.date_format else []
            previous += candidate_parsers(self.first.text, self.is_number)
        self.candidates = [parser for parser in previous if parser.fits(values)]
        if not self.candidates and not self.conflict:
            self.conflict = cell(_first_misfit(previous, values))
        count = pc.sum(counts).as_py()
        self.count += count
        if self.candidates:
            self.shape_counts[self.candidates[0].shape] += count
            numbers = values if self.candidates[0].shape == "numbers" else values[:0]
        elif not pc.match_substring_regex(values, r"\d").true_count:
            return
        else:
            self.shape_counts.update(
                {k: _count_matches(counts, values, p) for k, p in SHAPES.items()}
            )
            numbers = values.filter(fully_matching(values, SHAPES["numbers"]))
            self.has_codes |= fully_matching(values, _CODE).true_count > 0
        if len(numbers):
            self._record_marks(numbers, location)
            if pc.match_substring_regex(numbers, r"\d[. ]\d+[. ]\d").true_count:
                self.shape_counts.update(
                    {k: _count_matches(counts, values, p) for k, p in _GROUPED_IDENTIFIERS.items()}
                )

    def _add_plain_numbers(self, cells: pa.Array, location: RowLocation) -> bool:
        """Try the fast path of `add`, for plain numbers. Return whether it applied."""
        if self.missing or self.conflict or (self.date_format and not self.first):
            return False
        filled = cells.drop_null()
        plain = _plain_number_parsers(filled, self.is_number)
        has_points = not any(pa.types.is_integer(parser.type) for parser in plain)
        if self.first:
            plain = [parser for parser in plain if parser in self.candidates]
        if not plain or any(isinstance(parser, DateParser) for parser in self.candidates):
            return False
        if not self.first:
            row = location.row + (pc.index(cells, filled[0]).as_py() if cells.null_count else 0)
            self.first = _Cell(filled[0].as_py(), location._replace(row=row))
        self.candidates = plain
        self.count += len(filled)
        self.shape_counts["numbers"] += len(filled)
        self.has_marks |= has_points
        if location.delimiter != ",":
            self.ambiguous_mark_files.add(location.path)
        return True

    def _record_marks(self, values: pa.Array, location: RowLocation) -> None:
        """Record the decimal marks and currency signs in cells that look like numbers."""
        self.has_marks |= pc.match_substring_regex(values, "[.,]").true_count > 0
        decorated = values.filter(pc.match_substring_regex(values, r"[^-+.\deE]"))
        if location.delimiter != "," or len(decorated):
            self.ambiguous_mark_files.add(location.path)
        elif pc.match_substring(values, ".").true_count:
            self.decimal_point_files.add(location.path)
        if len(decorated):
            signs = pc.extract_regex(decorated, f"(?P<sign>{CURRENCY})").drop_null().field(0)
            self.currencies.update(signs.unique().to_pylist())

    def _holds_identifiers(self) -> bool:
        """Whether the column has IP addresses, telephone numbers or versions, and so is text."""
        if (
            self.is_number
            or not self.count
            or any(isinstance(s, DateParser) for s in self.candidates)
        ):
            return False
        if self._mostly("addresses") or self.shape_counts["phones"] == self.count:
            return True
        versions = self.shape_counts["versions"]
        if not versions or self.shape_counts["dates"] or (self.candidates and self.mark == ","):
            return False
        # In a comma-delimited file, 1.100.200 is a version. In other files, it is a number if the
        # column also holds cells such as 950 or 1,5.
        only_versions = versions == self.count
        if self.candidates and only_versions == bool(self.ambiguous_mark_files):
            raise SourceError(
                f"Column {self.name!r} can be read in two ways (see {self.first}). Set the CSV "
                f"option {self._formats_option(TEXT)}; or, if the points mark thousands, "
                "decimal to ','."
            )
        return only_versions

    def _mostly(self, shape: str) -> bool:
        count = self.shape_counts[shape]
        return count > _MAJORITY_SHARE * self.count or 1 < count == self.count - 1

    def choose_parser(self) -> tuple[CellParser | None, str | None]:
        """Return the column's parser (None for text) and its format (None if undetermined).

        Raises `SourceError` if the cells can be read in two ways, or if a few do not fit the rest.
        """
        if self._holds_identifiers():
            return None, TEXT
        if not self.candidates:
            self._refuse_stray_cell()
            return None, TEXT if self.is_text or self.first else None
        best = self.candidates[0]
        if isinstance(best, DateParser):
            chosen = self._choose_date_parser(
                [s for s in self.candidates if isinstance(s, DateParser)]
            )
            return chosen, chosen.format
        if len(self.currencies) > 1:
            raise SourceError(
                f"Column {self.name!r} mixes the currencies {' and '.join(sorted(self.currencies))}"
                f" (see {self.first}). Convert them, or set the CSV option "
                f"{self._formats_option(TEXT)}."
            )
        if not self.has_marks:  # both decimal marks give the same values
            return best, self.mark if best.shape == "numbers" else None
        by_mark = {s.mark: s for s in reversed(self.candidates) if isinstance(s, NumberParser)}
        mark = min(by_mark) if len(by_mark) == 1 else self.mark
        if mark is None and self.ambiguous_mark_files:
            raise self._ambiguity_error("decimal", DECIMAL_MARKS)
        if (
            mark == ","
            and self.mark is None
            and (others := self.decimal_point_files - self.ambiguous_mark_files)
        ):
            raise SourceError(
                f"Column {self.name!r} has decimal commas in {min(self.ambiguous_mark_files)}, but "
                f"seems to have decimal points in {min(others)}. Read them apart; or, if those "
                "points mark thousands, set the CSV option decimal to ','."
            )
        return by_mark[mark or "."], mark or "."

    def _choose_date_parser(self, candidates: Sequence[DateParser]) -> DateParser:
        if candidates[0].format == self.date_format:
            return candidates[0]
        # A format that starts with the day rules out those that start with the month.
        opposite = {"%d": "%m", "%m": "%d"}.get((self.date_format or "")[:2])
        # May is both a short and a long month name, and a named month is never in doubt.
        formats = {s.format.replace("%B", "%b"): s for s in reversed(candidates)}
        remaining = [
            s for format_, s in formats.items() if format_[:2] != opposite or "%b" in format_
        ]
        if not remaining:
            raise SourceError(
                f"Column {self.name!r} does not fit the date format {self.date_format!r} (see "
                f"{self.first}). Correct it, or set the CSV option "
                f"{self._formats_option(candidates[0].format)}."
            )
        if len(remaining) > 1:
            raise self._ambiguity_error("date_format", sorted(s.format for s in remaining))
        return remaining[0]

    def _ambiguity_error(self, option: str, formats: Sequence[str]) -> SourceError:
        return SourceError(
            f"Column {self.name!r} can be read in two ways (see {self.first}). Set the CSV option "
            f"{option} to {' or '.join(map(repr, formats))}; or for this column alone, as in "
            f"{self._formats_option(formats[0])}."
        )

    def _refuse_stray_cell(self) -> None:
        """Raise if only a few cells keep a column of numbers or dates from being parsed."""
        shape = max(SHAPES, key=self.shape_counts.__getitem__)
        mostly = self._mostly(shape)
        codes = shape == "numbers" and self.has_codes and not self.has_marks
        if not (self.first and self.conflict and (self.user_format or (mostly and not codes))):
            return
        cell = self.first if mostly and cell_shape(self.first.text) != shape else self.conflict
        advice = ""
        if cell.location.row == 0 and cell.location.possible_header:
            start, end = cell.location.possible_header
            advice = (
                f" If that row is a second header, such as units, set names and skip_rows={end}; "
                f"if it is the only header, skip_rows={start}."
            )
        elif shape == "dates":
            advice = " For dates in another format, set date_format."
        elif re.fullmatch(_CODE, cell.text):
            advice = (
                f" If leading zeros are only padding, set {self._formats_option(self.mark or '.')}."
            )
        elif cell_shape(cell.text) == "numbers":
            advice = " Numbers must have one decimal mark throughout, and no unit."
        holds = f"holds mostly {shape}" if mostly else f"has the format {self.user_format!r}"
        raise SourceError(
            f"Column {self.name!r} {holds}, but {cell} does not fit. Correct it, name it in the "
            f"CSV option missing to read it as null, or set {self._formats_option(TEXT)}.{advice}"
        )

    def _formats_option(self, format_: str) -> str:
        return f"formats={json.dumps({self.name: format_})}"


def _count_matches(counts: pa.Array, values: pa.Array, pattern: str) -> int:
    """Return how many cells match `pattern`, given the `counts` of the distinct `values`."""
    return int(pc.sum(counts.filter(fully_matching(values, pattern)), min_count=0).as_py())


def _first_misfit(previous: Sequence[CellParser], values: pa.Array) -> int:
    """Return the index of the first value at which no parser fits all the values so far."""

    def misfits(index: int) -> bool:
        return not any(parser.fits(values[: index + 1]) for parser in previous)

    previous = [parser for parser in previous if parser.fits(values[:1])]
    return bisect.bisect_left(range(len(values)), True, key=misfits) if previous else 0
