"""Type inference for CSV columns.

A `ColumnSurvey` sees every cell of one column and keeps the spellings that fit them all. No other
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
    MARKS,
    SHAPES,
    TEXT,
    UNNAMED,
    Dated,
    Number,
    Spelling,
    cleaned_cells,
    fully_matching,
    shape_of,
    spellings_to_try,
)

_ANY_SHAPE = rf"\s*({'|'.join(SHAPES.values())})\s*"
_OCTET = r"(25[0-5]|2[0-4]\d|[01]?\d\d?)"
#: Identifiers that are written in groups of digits, as numbers with thousands marks are.
_GROUPED = {
    "addresses": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "phones": r"(\+\d{1,3}[. ])?\d{3}([. ]\d{3}){2}",
    "versions": r"\d+(\.\d+){2,}",
}
#: Digits that are no number: they have a leading zero, or are too many for an integer.
_CODE = r"[-+]?(0\d+|\d{19,})|\+\d{10,}"
_WHOLE = r"-?(0|[1-9]\d{0,14})"
#: A column with more than this share of numbers, or of dates, is not taken for text.
_MOSTLY = 0.75


def _plain_spellings(cells: pa.Array, zero_padded: bool) -> list[Spelling]:
    """The spellings that fit cells without nulls, if all are numbers as programs write them.

    Most columns are of this kind, and one regular expression is enough for them.
    """
    start, decimal = cells[:20].to_pylist(), rf"{_WHOLE}(\.\d+)?(e[-+]?\d\d?)?"
    if not all(re.fullmatch(decimal, cell) for cell in start):
        return []
    pattern, spellings = _WHOLE, spellings_to_try("0", zero_padded)
    # A point that cannot mark thousands leaves one spelling.
    if any("." in cell and not re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell) for cell in start):
        pattern, spellings = decimal, [Number(pa.float64(), ".", zero_padded)]
    return [] if fully_matching(cells, pattern).false_count else spellings


class Place(NamedTuple):
    """A row of a file, counted from 0 for the first row of data."""

    path: str
    row: int
    #: These two are as in the file's `Dialect`.
    delimiter: str
    worded_row: tuple[int, int] | None


class _Cell(NamedTuple):
    text: str
    place: Place

    def __str__(self) -> str:
        return f"{self.text[:60]!r} in row {self.place.row + 1:,} of {self.place.path}"


class ColumnSurvey:
    """The spellings that fit all cells of a column so far, and what stood in the way of others."""

    def __init__(self, name: str, options: CsvOptions, fitted: str | None) -> None:
        """`fitted` is the column's format in a plan, which any option overrides."""
        self.name, self.given = name, options.formats.get(name)
        own, plan = self.given or "", fitted or ""
        self.is_text = own == TEXT if own else options.as_text or plan == TEXT
        self.mark = own if own in MARKS else options.decimal
        if not self.mark and plan in MARKS:
            self.mark = plan
        self.date_format = own if "%" in own else options.date_format
        if not self.date_format and "%" in plan:
            self.date_format = plan
        self.is_number = (own or plan) in MARKS
        self.filled = False
        self.missing = options.missing
        self.fitting: list[Spelling] = []
        #: The first cell that is not missing.
        self.first: _Cell | None = None
        #: The cell that ruled out the last spelling.
        self.conflict: _Cell | None = None
        #: How many of the `count` cells that are not missing match each of `SHAPES`, `_GROUPED`.
        self.shaped: Counter[str] = Counter()
        self.count = 0
        self.currencies: set[str] = set()
        self.has_marks = self.has_codes = False
        #: Among bare numbers between commas, a point is a decimal point. These are the files with
        #: a point in such cells, and those with any other cells.
        self.pointed: set[str] = set()
        self.marked: set[str] = set()

    def add(self, cells: pa.Array, place: Place) -> None:
        """Take in a batch, whose first row is at `place`."""
        if cells.null_count == len(cells):
            return
        # Spaces after each line's last separator are no column.
        self.filled |= (
            not self.name.startswith(UNNAMED) or fully_matching(cells, " *").false_count > 0
        )
        if self.is_text or self._add_plain_numbers(cells, place):
            return
        if self.conflict and not fully_matching(cells, _ANY_SHAPE).true_count:
            self.count += len(cells) - cells.null_count
            return
        values, counts = cells.value_counts().flatten()
        values = cleaned_cells(values, self.missing)
        values, counts = values.drop_null(), counts.filter(values.is_valid())
        if not len(values):
            return

        def cell(index: int) -> _Cell:
            row = place.row + pc.index(pc.utf8_trim_whitespace(cells), values[index]).as_py()
            return _Cell(values[index].as_py(), place._replace(row=row))

        known = self.fitting
        if not self.first:
            self.first = cell(0)
            known = [Dated(self.date_format)] if self.date_format else []
            known += spellings_to_try(self.first.text, self.is_number)
        self.fitting = [spelling for spelling in known if spelling.fits(values)]
        if not self.fitting and not self.conflict:
            self.conflict = cell(_first_misfit(known, values))
        count = pc.sum(counts).as_py()
        self.count += count
        if self.fitting:
            self.shaped[self.fitting[0].shape] += count
            numbers = values if self.fitting[0].shape == "numbers" else values[:0]
        elif not pc.match_substring_regex(values, r"\d").true_count:
            return
        else:
            self.shaped.update({k: _total(counts, values, p) for k, p in SHAPES.items()})
            numbers = values.filter(fully_matching(values, SHAPES["numbers"]))
            self.has_codes |= fully_matching(values, _CODE).true_count > 0
        if len(numbers):
            self._note_marks(numbers, place)
            if pc.match_substring_regex(numbers, r"\d[. ]\d+[. ]\d").true_count:
                self.shaped.update({k: _total(counts, values, p) for k, p in _GROUPED.items()})

    def _add_plain_numbers(self, cells: pa.Array, place: Place) -> bool:
        """The fast path of `add`. Returns whether it applied."""
        if self.missing or self.conflict or (self.date_format and not self.first):
            return False
        filled = cells.drop_null()
        plain = _plain_spellings(filled, self.is_number)
        has_points = not any(pa.types.is_integer(spelling.type) for spelling in plain)
        if self.first:
            plain = [spelling for spelling in plain if spelling in self.fitting]
        if not plain or any(isinstance(spelling, Dated) for spelling in self.fitting):
            return False
        if not self.first:
            row = place.row + (pc.index(cells, filled[0]).as_py() if cells.null_count else 0)
            self.first = _Cell(filled[0].as_py(), place._replace(row=row))
        self.fitting = plain
        self.count += len(filled)
        self.shaped["numbers"] += len(filled)
        self.has_marks |= has_points
        if place.delimiter != ",":
            self.marked.add(place.path)
        return True

    def _note_marks(self, values: pa.Array, place: Place) -> None:
        self.has_marks |= pc.match_substring_regex(values, "[.,]").true_count > 0
        odd = values.filter(pc.match_substring_regex(values, r"[^-+.\deE]"))
        if place.delimiter != "," or len(odd):
            self.marked.add(place.path)
        elif pc.match_substring(values, ".").true_count:
            self.pointed.add(place.path)
        if len(odd):
            signs = pc.extract_regex(odd, f"(?P<sign>{CURRENCY})").drop_null().field(0)
            self.currencies.update(signs.unique().to_pylist())

    def _holds_identifiers(self) -> bool:
        """Whether the column has IP addresses, telephone numbers or versions, and so is text."""
        if self.is_number or not self.count or any(isinstance(s, Dated) for s in self.fitting):
            return False
        if self._mostly("addresses") or self.shaped["phones"] == self.count:
            return True
        versions = self.shaped["versions"]
        if not versions or self.shaped["dates"] or (self.fitting and self.mark == ","):
            return False
        # 1.100.200 is a version between commas. Elsewhere, it is a number beside 950 or 1,5.
        only_versions = versions == self.count
        if self.fitting and only_versions == bool(self.marked):
            raise SourceError(
                f"Column {self.name!r} can be read in two ways (see {self.first}). Set the CSV "
                f"option {self._option(TEXT)}; or, if the points mark thousands, decimal to ','."
            )
        return only_versions

    def _mostly(self, shape: str) -> bool:
        count = self.shaped[shape]
        return count > _MOSTLY * self.count or 1 < count == self.count - 1

    def reading(self) -> tuple[Spelling | None, str | None]:
        """The column's spelling, or None for text; and its format, if that is known."""
        if self._holds_identifiers():
            return None, TEXT
        if not self.fitting:
            self._refuse_stray_cell()
            return None, TEXT if self.is_text or self.first else None
        best = self.fitting[0]
        if isinstance(best, Dated):
            chosen = self._date_spelling([s for s in self.fitting if isinstance(s, Dated)])
            return chosen, chosen.format
        if len(self.currencies) > 1:
            raise SourceError(
                f"Column {self.name!r} mixes the currencies {' and '.join(sorted(self.currencies))}"
                f" (see {self.first}). Convert them, or set the CSV option {self._option(TEXT)}."
            )
        if not self.has_marks:  # both decimal marks give the same values
            return best, self.mark if best.shape == "numbers" else None
        by_mark = {s.mark: s for s in reversed(self.fitting) if isinstance(s, Number)}
        mark = min(by_mark) if len(by_mark) == 1 else self.mark
        if mark is None and self.marked:
            raise self._ambiguous("decimal", MARKS)
        if mark == "," and self.mark is None and (others := self.pointed - self.marked):
            raise SourceError(
                f"Column {self.name!r} has decimal commas in {min(self.marked)}, but seems to have "
                f"decimal points in {min(others)}. Read them apart; or, if those points mark "
                "thousands, set the CSV option decimal to ','."
            )
        return by_mark[mark or "."], mark or "."

    def _date_spelling(self, fitting: Sequence[Dated]) -> Dated:
        if fitting[0].format == self.date_format:
            return fitting[0]
        # A format that starts with the day rules out those that start with the month.
        opposite = {"%d": "%m", "%m": "%d"}.get((self.date_format or "")[:2])
        # May is both a short and a long month name, and a named month is never in doubt.
        formats = {s.format.replace("%B", "%b"): s for s in reversed(fitting)}
        left = [s for format_, s in formats.items() if format_[:2] != opposite or "%b" in format_]
        if not left:
            raise SourceError(
                f"Column {self.name!r} does not fit the date format {self.date_format!r} (see "
                f"{self.first}). Correct it, or set the CSV option "
                f"{self._option(fitting[0].format)}."
            )
        if len(left) > 1:
            raise self._ambiguous("date_format", sorted(s.format for s in left))
        return left[0]

    def _ambiguous(self, option: str, formats: Sequence[str]) -> SourceError:
        return SourceError(
            f"Column {self.name!r} can be read in two ways (see {self.first}). Set the CSV option "
            f"{option} to {' or '.join(map(repr, formats))}; or for this column alone, as in "
            f"{self._option(formats[0])}."
        )

    def _refuse_stray_cell(self) -> None:
        """A few cells must not turn a column of numbers or dates into text."""
        shape = max(SHAPES, key=self.shaped.__getitem__)
        mostly = self._mostly(shape)
        codes = shape == "numbers" and self.has_codes and not self.has_marks
        if not (self.first and self.conflict and (self.given or (mostly and not codes))):
            return
        cell = self.first if mostly and shape_of(self.first.text) != shape else self.conflict
        advice = ""
        if cell.place.row == 0 and cell.place.worded_row:
            start, end = cell.place.worded_row
            advice = (
                f" If that row is a second header, such as units, set names and skip_rows={end}; "
                f"if it is the only header, skip_rows={start}."
            )
        elif shape == "dates":
            advice = " For dates in another format, set date_format."
        elif re.fullmatch(_CODE, cell.text):
            advice = f" If leading zeros are only padding, set {self._option(self.mark or '.')}."
        elif shape_of(cell.text) == "numbers":
            advice = " Numbers must have one decimal mark throughout, and no unit."
        holds = f"holds mostly {shape}" if mostly else f"has the format {self.given!r}"
        raise SourceError(
            f"Column {self.name!r} {holds}, but {cell} does not fit. Correct it, name it in the "
            f"CSV option missing to read it as null, or set {self._option(TEXT)}.{advice}"
        )

    def _option(self, format_: str) -> str:
        return f"formats={json.dumps({self.name: format_})}"


def _total(counts: pa.Array, values: pa.Array, pattern: str) -> int:
    """How many cells match, given how often each of `values` occurs."""
    return int(pc.sum(counts.filter(fully_matching(values, pattern)), min_count=0).as_py())


def _first_misfit(known: Sequence[Spelling], values: pa.Array) -> int:
    """The index of the first value that no spelling fits together with those before it."""

    def misfits(index: int) -> bool:
        return not any(spelling.fits(values[: index + 1]) for spelling in known)

    known = [spelling for spelling in known if spelling.fits(values[:1])]
    return bisect.bisect_left(range(len(values)), True, key=misfits) if known else 0
