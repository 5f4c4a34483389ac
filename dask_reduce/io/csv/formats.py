"""Parsers that convert a CSV column's cells to numbers, dates or booleans.

Each `CellParser` reads one format, such as numbers with a decimal comma. `candidate_parsers` lists
those to try for a column.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.errors import ParameterError

#: A column's format is `TEXT`, a decimal mark from `DECIMAL_MARKS`, or a `strptime` format.
TEXT = "text"
DECIMAL_MARKS = (".", ",")
#: The start of the name given to a column whose header cell is empty.
UNNAMED_PREFIX = "unnamed_"
#: Cells that mean null in a column that is not text. In a text column, only an empty cell is null.
NULL_MARKERS = (
    *("", "na", "n/a", "nan", "null", "none", "?", "-", "\\n"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)
CURRENCY = "(?:[A-Z]{0,2}[$]|[\u00a2-\u00a5\u20a0-\u20bf])"
_SPACES = " \u00a0\u202f"
_SIGNS = f"([-+\u2212(){_SPACES}]|{CURRENCY}){{0,4}}"
#: Patterns for numbers and for dates in any format. They are valid in both `re` and Arrow's RE2.
SHAPES = {
    "numbers": (
        rf"{_SIGNS}(\d+([.,]\d*)?|[.,]\d+|\d{{1,3}}([,'{_SPACES}]\d{{3}})+(\.\d*)?"
        rf"|\d{{1,3}}([.'{_SPACES}]\d{{3}})+(,\d*)?)(e[-+]?\d+)?{_SIGNS}"
        "( ?%| [a-z\u00b5\u00b0/\u00b2\u00b3]{1,3})?"
        r"|[<>]=? ?\d*[.,]\d+|[-+]?inf(inity)?"
    ),
    "dates": (
        r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
        r"|\d\d?[- ][a-z]{3,9}[- ]\d{4}|\d\d?-[a-z]{3}-\d\d|[a-z]{3,9} \d\d?, \d{4})"
        r"([ T]\d\d?:\d\d[-+:.\d]*( ?[-+:/_\w]+){0,2})?"
    ),
}
_DATE_FORMATS = (
    *("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y"),
    *("%m/%d/%y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_VALUE = re.compile("|".join([*SHAPES.values(), r"\d\d?:\d\d[\d:.]*"]), re.IGNORECASE)


def validate_formats(formats: Any) -> dict[str, str]:
    """Validate a mapping from column names to formats, and return it as a dict."""
    if not isinstance(formats, Mapping) or not all(
        isinstance(format_, str) and (format_ in (TEXT, *DECIMAL_MARKS) or "%" in format_)
        for format_ in formats.values()
    ):
        raise ParameterError(
            f"formats must map column names to 'text', '.', ',' or a date format, not {formats!r}."
        )
    return dict(formats)


class CellParser(ABC):
    """Converts cells that are written in one format to values of the Arrow type `type`."""

    type: pa.DataType
    #: Whether Arrow's own cast, where it succeeds, gives the same values as `parse`.
    casts_directly = False

    @abstractmethod
    def parse(self, cells: pa.Array) -> pa.Array:
        """Convert the result of `clean_cells`. Raises `ValueError` if a cell does not fit."""

    @property
    def shape(self) -> str:
        """The kind of values that this parser reads: "flags", "dates" or "numbers"."""
        if pa.types.is_boolean(self.type):
            return "flags"
        return "dates" if pa.types.is_temporal(self.type) else "numbers"

    def read(self, cells: pa.Array, missing: Sequence[str]) -> pa.Array:
        """Convert raw cells that are known to fit. `missing` lists the user's null markers."""
        if self.casts_directly and not missing:
            with suppress(pa.ArrowInvalid):
                # A cast does not stop at its first error, so a few cells are tried first.
                cells[:100].cast(self.type)
                values = cells.cast(self.type)
                if not pa.types.is_floating(self.type) or not pc.is_nan(values).true_count:
                    return values
        encoded = cells.dictionary_encode()
        return self.parse(clean_cells(encoded.dictionary, missing)).take(encoded.indices)

    def fits(self, cells: pa.Array) -> bool:
        """Whether all the cleaned cells can be parsed."""
        try:
            if len(cells) > 1:
                self.parse(cells[:1])  # most parsers fail at once
            self.parse(cells)
        except ValueError:
            return False
        return True


@dataclass(frozen=True)
class CastParser(CellParser):
    """Parses cells that match `pattern` with Arrow's own cast."""

    type: pa.DataType
    pattern: str
    casts_directly = True

    def parse(self, cells: pa.Array) -> pa.Array:
        _require_match(cells, self.pattern)
        if getattr(self.type, "tz", None):
            # Arrow takes only Z or an offset, and no space before either.
            offset = r" ?(?:UTC|GMT)?([-+]\d\d:?\d\d)(?: [A-Z]{3,5})?$"
            cells = pc.replace_substring_regex(cells, offset, r"\1")
            cells = pc.replace_substring_regex(cells, " ?(UTC|GMT|Z)$", "Z")
        return pc.utf8_ltrim(cells, "+").cast(self.type)


@dataclass(frozen=True)
class NumberParser(CellParser):
    """Parses numbers with a given decimal mark, and optional thousands marks and currency sign."""

    type: pa.DataType
    mark: str
    #: Whether 007 is a number. That is only so in a column that is known to hold numbers.
    zero_padded: bool = False

    @property
    def casts_directly(self) -> bool:  # type: ignore[override]
        return self.mark == "."

    def parse(self, cells: pa.Array) -> pa.Array:
        thousands = "[%s ']" % ("," if self.mark == "." else ".")
        # Digits with a leading zero, or too many for a float to hold exactly, are an identifier.
        digits = rf"0|[1-9]\d{{0,14}}|[1-9]\d{{0,2}}({thousands}\d{{3}}){{1,4}}"
        if pa.types.is_floating(self.type):
            fraction = rf"({digits}|[1-9]\d*)[{self.mark}]\d*|[{self.mark}]\d+"
            digits = rf"({digits}|{fraction})(e[-+]?\d+)?|inf|infinity"
        padded = rf"|0\d{{1,14}}([{self.mark}]\d*)?" if self.zero_padded else ""
        plain = rf"-?({digits}{padded})"
        if fully_matching(cells, plain).false_count:
            _require_match(cells, r"\PN*(\p{Nd}\PN*)*")  # the next step would make 102 of 10²
            if fully_matching(cells, r"\+\d{10,}").true_count:
                raise ValueError("telephone numbers are codes")
            sign = f"^([-+\u2212(]?){CURRENCY}[{_SPACES}]*|[{_SPACES}]*{CURRENCY}([)]?)$"
            cells = pc.replace_substring_regex(cells, sign, r"\1\2")
            cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
            cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
            cells = pc.replace_substring_regex(cells, r"^\+", "")
            _require_match(cells, plain)
        if pc.match_substring_regex(cells, thousands).true_count:
            cells = pc.replace_substring_regex(cells, thousands, "")
        if self.mark == ",":
            cells = pc.replace_substring(cells, ",", ".")
        return cells.cast(self.type)


@dataclass(frozen=True)
class DateParser(CellParser):
    """Parses dates or times in a `strptime` format."""

    format: str

    @property
    def type(self) -> pa.DataType:
        if "%z" in self.format.lower():
            return pa.timestamp("us", "UTC")
        return pa.timestamp("us") if re.search("%[HIMSfXc]", self.format) else pa.date32()

    def parse(self, cells: pa.Array) -> pa.Array:
        # pandas would accept "today" in any format, and the seven digits 2020111 in %Y%m%d.
        _require_match(cells, r"\d{8}" if self.format == "%Y%m%d" else r".*\d.*")
        # Arrow's strptime would turn 31 February into March.
        zoned = "%z" in self.format.lower()
        times = pa.array(pd.to_datetime(cells.to_pandas(), format=self.format, utc=zoned))
        return times.cast(self.type)


def is_number_or_date(cell: str) -> bool:
    """Whether a cell looks like a number, a date or a time, or several separated by spaces."""
    cell = unicodedata.normalize("NFKC", cell)
    return bool(_VALUE.fullmatch(cell) or (cell and all(map(_VALUE.fullmatch, cell.split()))))


def cell_shape(cell: str) -> str | None:
    """Return the key of `SHAPES` whose pattern the cell matches, or None."""
    cell = unicodedata.normalize("NFKC", cell)
    return next((k for k, shape in SHAPES.items() if re.fullmatch(shape, cell, re.I)), None)


def candidate_parsers(first: str, zero_padded: bool) -> list[CellParser]:
    """Return the candidate parsers for a column whose first cell is `first`, best first."""
    iso = r"\d{4}-\d\d-\d\d.*"
    if re.match(iso, first):
        times = (pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC"))
        return [CastParser(type_, iso) for type_ in (pa.date32(), *times)]
    if (shape := cell_shape(first)) == "dates":
        return [DateParser(day + clock) for day in _DATE_FORMATS for clock in _TIME_FORMATS]
    if shape == "numbers":
        return [
            CastParser(pa.int64(), r"-?(0|[1-9]\d*)|\+(0|[1-9]\d{0,8})"),
            *(
                NumberParser(t, mark, zero_padded)
                for t in (pa.int64(), pa.float64())
                for mark in DECIMAL_MARKS
            ),
        ]
    return [CastParser(pa.bool_(), "true|false")] if first.lower() in ("true", "false") else []


def clean_cells(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Trim whitespace, and replace the markers in `NULL_MARKERS` and `missing` by null."""
    cells = pc.utf8_trim_whitespace(cells)
    markers = pc.ascii_lower(pa.array([*NULL_MARKERS, *map(str.strip, missing)], pa.string()))
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), markers), pa.scalar(None, cells.type), cells)


def fully_matching(cells: pa.Array, pattern: str) -> pa.BooleanArray:
    return pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)


def _require_match(cells: pa.Array, pattern: str) -> None:
    if fully_matching(cells, pattern).false_count:
        raise ValueError(pattern)
