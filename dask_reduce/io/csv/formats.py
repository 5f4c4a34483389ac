"""The formats in which a CSV column can spell its values, and the conversion of its cells.

A `Spelling` is one way to write values, such as numbers with a decimal comma.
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

#: A column's format is this, a decimal mark, or a `strptime` format.
TEXT = "text"
MARKS = (".", ",")
#: The start of the name given to a column whose header cell is empty.
UNNAMED = "unnamed_"
#: Missing in a column that is otherwise not text. In text, only an empty cell is missing.
MISSING = (
    *("", "na", "n/a", "nan", "null", "none", "?", "-", "\\n"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)
CURRENCY = "(?:[A-Z]{0,2}[$]|[\u00a2-\u00a5\u20a0-\u20bf])"
_SPACES = " \u00a0\u202f"
_SIGNS = f"([-+\u2212(){_SPACES}]|{CURRENCY}){{0,4}}"
#: What a cell of each kind looks like, in any spelling. Both `re` and Arrow's RE2 take these.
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
_DAYS = (
    *("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y"),
    *("%m/%d/%y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_VALUE = re.compile("|".join([*SHAPES.values(), r"\d\d?:\d\d[\d:.]*"]), re.IGNORECASE)


def checked_formats(formats: Any) -> dict[str, str]:
    if not isinstance(formats, Mapping) or not all(
        isinstance(format_, str) and (format_ in (TEXT, *MARKS) or "%" in format_)
        for format_ in formats.values()
    ):
        raise ParameterError(
            f"formats must map column names to 'text', '.', ',' or a date format, not {formats!r}."
        )
    return dict(formats)


class Spelling(ABC):
    """One way to write the values of a type."""

    type: pa.DataType
    #: Whether a cell that fits, and that Arrow's own cast takes too, has the same value.
    casts_directly = False

    @abstractmethod
    def parse(self, cells: pa.Array) -> pa.Array:
        """The values of cleaned cells. Raises ValueError if one does not fit."""

    @property
    def shape(self) -> str:
        if pa.types.is_boolean(self.type):
            return "flags"
        return "dates" if pa.types.is_temporal(self.type) else "numbers"

    def read(self, cells: pa.Array, missing: Sequence[str]) -> pa.Array:
        """The values of cells, as they stand in the file, that are known to fit."""
        if self.casts_directly and not missing:
            with suppress(pa.ArrowInvalid):
                cells[:100].cast(self.type)  # a cast does not stop at its first error
                values = cells.cast(self.type)
                if not pa.types.is_floating(self.type) or not pc.is_nan(values).true_count:
                    return values
        encoded = cells.dictionary_encode()
        return self.parse(cleaned_cells(encoded.dictionary, missing)).take(encoded.indices)

    def fits(self, cells: pa.Array) -> bool:
        try:
            if len(cells) > 1:
                self.parse(cells[:1])  # most spellings fail at once
            self.parse(cells)
        except ValueError:
            return False
        return True


@dataclass(frozen=True)
class Standard(Spelling):
    """A spelling that Arrow reads, where the cells also match `pattern`."""

    type: pa.DataType
    pattern: str
    casts_directly = True

    def parse(self, cells: pa.Array) -> pa.Array:
        _require(cells, self.pattern)
        if getattr(self.type, "tz", None):
            # Arrow takes only Z or an offset, and no space before either.
            offset = r" ?(?:UTC|GMT)?([-+]\d\d:?\d\d)(?: [A-Z]{3,5})?$"
            cells = pc.replace_substring_regex(cells, offset, r"\1")
            cells = pc.replace_substring_regex(cells, " ?(UTC|GMT|Z)$", "Z")
        return pc.utf8_ltrim(cells, "+").cast(self.type)


@dataclass(frozen=True)
class Number(Spelling):
    """Numbers with the given decimal mark, and perhaps thousands marks and a currency sign."""

    type: pa.DataType
    mark: str
    #: Whether 007 is a number. That is only so in a column that is known to hold numbers.
    zero_padded: bool = False

    @property
    def casts_directly(self) -> bool:  # type: ignore[override]
        return self.mark == "."

    def parse(self, cells: pa.Array) -> pa.Array:
        between = "[%s ']" % ("," if self.mark == "." else ".")
        # Leading zeros mark a code. Whole numbers that a float would round are codes too.
        digits = rf"0|[1-9]\d{{0,14}}|[1-9]\d{{0,2}}({between}\d{{3}}){{1,4}}"
        if pa.types.is_floating(self.type):
            fraction = rf"({digits}|[1-9]\d*)[{self.mark}]\d*|[{self.mark}]\d+"
            digits = rf"({digits}|{fraction})(e[-+]?\d+)?|inf|infinity"
        padded = rf"|0\d{{1,14}}([{self.mark}]\d*)?" if self.zero_padded else ""
        plain = rf"-?({digits}{padded})"
        if fully_matching(cells, plain).false_count:
            _require(cells, r"\PN*(\p{Nd}\PN*)*")  # the next step would make 102 of 10²
            if fully_matching(cells, r"\+\d{10,}").true_count:
                raise ValueError("telephone numbers are codes")
            sign = f"^([-+\u2212(]?){CURRENCY}[{_SPACES}]*|[{_SPACES}]*{CURRENCY}([)]?)$"
            cells = pc.replace_substring_regex(cells, sign, r"\1\2")
            cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
            cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
            cells = pc.replace_substring_regex(cells, r"^\+", "")
            _require(cells, plain)
        if pc.match_substring_regex(cells, between).true_count:
            cells = pc.replace_substring_regex(cells, between, "")
        if self.mark == ",":
            cells = pc.replace_substring(cells, ",", ".")
        return cells.cast(self.type)


@dataclass(frozen=True)
class Dated(Spelling):
    """Dates or times in a `strptime` format."""

    format: str

    @property
    def type(self) -> pa.DataType:
        if "%z" in self.format.lower():
            return pa.timestamp("us", "UTC")
        return pa.timestamp("us") if re.search("%[HIMSfXc]", self.format) else pa.date32()

    def parse(self, cells: pa.Array) -> pa.Array:
        # pandas would take "today" for a date in any format, and 2020111 for one in this.
        _require(cells, r"\d{8}" if self.format == "%Y%m%d" else r".*\d.*")
        # Arrow's strptime would turn 31 February into March.
        zoned = "%z" in self.format.lower()
        times = pa.array(pd.to_datetime(cells.to_pandas(), format=self.format, utc=zoned))
        return times.cast(self.type)


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number, a date or a time, or like several between spaces."""
    cell = unicodedata.normalize("NFKC", cell)
    return bool(_VALUE.fullmatch(cell) or (cell and all(map(_VALUE.fullmatch, cell.split()))))


def shape_of(cell: str) -> str | None:
    cell = unicodedata.normalize("NFKC", cell)
    return next((k for k, shape in SHAPES.items() if re.fullmatch(shape, cell, re.I)), None)


def spellings_to_try(first: str, zero_padded: bool) -> list[Spelling]:
    """The spellings to try for a column that starts with the cell `first`, best first."""
    iso = r"\d{4}-\d\d-\d\d.*"
    if re.match(iso, first):
        times = (pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC"))
        return [Standard(type_, iso) for type_ in (pa.date32(), *times)]
    if (shape := shape_of(first)) == "dates":
        return [Dated(day + clock) for day in _DAYS for clock in _CLOCKS]
    if shape == "numbers":
        return [
            Standard(pa.int64(), r"-?(0|[1-9]\d*)|\+(0|[1-9]\d{0,8})"),
            *(Number(t, mark, zero_padded) for t in (pa.int64(), pa.float64()) for mark in MARKS),
        ]
    return [Standard(pa.bool_(), "true|false")] if first.lower() in ("true", "false") else []


def cleaned_cells(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Cells without surrounding space, and with null for `missing` and the usual such signs."""
    cells = pc.utf8_trim_whitespace(cells)
    signs = pc.ascii_lower(pa.array([*MISSING, *map(str.strip, missing)], pa.string()))
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), signs), pa.scalar(None, cells.type), cells)


def fully_matching(cells: pa.Array, pattern: str) -> pa.BooleanArray:
    return pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)


def _require(cells: pa.Array, pattern: str) -> None:
    if fully_matching(cells, pattern).false_count:
        raise ValueError(pattern)
