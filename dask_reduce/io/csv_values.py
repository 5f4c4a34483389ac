"""The ways that a CSV column can spell its values. A column takes the first that fits all."""

import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

#: Missing in a column that is otherwise not text. In text, only an empty cell is missing.
_MISSING = pa.array(
    [
        *("", "na", "n/a", "nan", "null", "none", "?", "-", "\\n"),
        *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
    ]
)
_DAYS = (
    *("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y"),
    *("%m/%d/%y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class Spelling(ABC):
    type: pa.DataType

    @abstractmethod
    def parse(self, cells: pa.Array) -> pa.Array:
        """The values of cleaned cells. Raises ValueError if one does not fit."""

    @property
    def is_arrows(self) -> bool:
        """Whether a cell that fits, and that Arrow's own cast takes too, has the same value."""
        return False

    def read(self, cells: pa.Array) -> pa.Array:
        """The values of cells, as they stand in the file, that are known to fit."""
        if self.is_arrows:
            with suppress(pa.ArrowInvalid):
                cells[:100].cast(self.type)  # a cast does not stop at its first error
                values = cells.cast(self.type)
                if not pa.types.is_floating(self.type) or not pc.is_nan(values).true_count:
                    return values
        encoded = cells.dictionary_encode()
        return self.parse(cleaned(encoded.dictionary)).take(encoded.indices)

    def fits(self, cells: pa.Array) -> bool:
        try:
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
    is_arrows = True

    def parse(self, cells: pa.Array) -> pa.Array:
        _require(cells, self.pattern)
        return pc.utf8_ltrim(cells, "+").cast(self.type)


@dataclass(frozen=True)
class Number(Spelling):
    """Numbers with the given decimal mark, and perhaps separators between the thousands."""

    type: pa.DataType
    mark: str

    @property
    def is_arrows(self) -> bool:
        return self.mark == "."

    def parse(self, cells: pa.Array) -> pa.Array:
        between = "[%s ']" % ("," if self.mark == "." else ".")
        # Leading zeros mark a code. Whole numbers that a float would round are codes too.
        digits = rf"0|[1-9]\d{{0,14}}|[1-9]\d{{0,2}}({between}\d{{3}}){{1,4}}"
        if pa.types.is_floating(self.type):
            fraction = rf"({digits}|[1-9]\d*)[{self.mark}]\d*|[{self.mark}]\d+"
            digits = rf"({digits}|{fraction})(e[-+]?\d+)?|inf|infinity"
        plain = rf"-?({digits})"
        if not _match(cells, plain):
            _require(cells, r"\PN*(\p{Nd}\PN*)*")  # the next step would make 102 of 10²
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
        if "%z" in self.format:
            return pa.timestamp("us", "UTC")
        return pa.timestamp("us") if re.search("%[HIMSfXc]", self.format) else pa.date32()

    def parse(self, cells: pa.Array) -> pa.Array:
        # pandas would take "today" for a date in any format, and 2020111 for one in this.
        _require(cells, r"\d{8}" if self.format == "%Y%m%d" else r".*\d.*")
        # Arrow's strptime would turn 31 February into March.
        times = pa.array(
            pd.to_datetime(cells.to_pandas(), format=self.format, utc="%z" in self.format)
        )
        return times.cast(self.type)


def spellings(date_format: str | None) -> list[Spelling]:
    iso = r"\d{4}-\d\d-\d\d.*"
    formats = [date_format] if date_format else [day + clock for day in _DAYS for clock in _CLOCKS]
    return [
        *([Dated(date_format)] if date_format else []),
        Standard(pa.int64(), r"[-+]?(0|[1-9]\d*)"),
        *(Number(type_, mark) for type_ in (pa.int64(), pa.float64()) for mark in ".,"),
        Standard(pa.bool_(), "true|false"),
        Standard(pa.date32(), iso),
        *(Standard(pa.timestamp(unit, tz), iso) for unit in ("us", "ns") for tz in (None, "UTC")),
        *([] if date_format else map(Dated, formats)),
    ]


def cleaned(cells: pa.Array) -> pa.Array:
    """Cells without surrounding space, and with null for the usual signs of a missing value."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), _MISSING), None, cells)


def _match(cells: pa.Array, pattern: str) -> bool:
    return not pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True).false_count


def _require(cells: pa.Array, pattern: str) -> None:
    if not _match(cells, pattern):
        raise ValueError(pattern)
