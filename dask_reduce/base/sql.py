"""Quoting identifiers and writing literals for a SQL dialect, so that no data can inject SQL."""

import datetime
import decimal
import math
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import axis_dtype
from dask_reduce.core.params import check_choice
from dask_reduce.errors import DataError, ParameterError

_DATES = (datetime.date,)
_TIMESTAMPS = (*_DATES, datetime.datetime, datetime.timedelta)
#: The supported dialects, each with the temporal types that sqlglot writes for it without loss. For
#: example, it gives Spark a timestamp for a time of day, and MySQL a cast that rounds to seconds.
_TIME_TYPES: dict[str, tuple[type, ...]] = {
    "duckdb": (*_TIMESTAMPS, datetime.time),
    "postgres": (*_TIMESTAMPS, datetime.time),
    "spark": _TIMESTAMPS,
    "databricks": _TIMESTAMPS,
    "sqlite": (),
    "mysql": _DATES,
    "trino": _DATES,
    "snowflake": _DATES,
    "bigquery": _DATES,
}
_SPARK = ("spark", "databricks")


class SqlWriter:
    """Writes the parts of an expression. The default is standard SQL, for DuckDB and PostgreSQL."""

    def __init__(self, dialect: str | None = None) -> None:
        self.dialect = (
            "postgres" if dialect is None else check_choice("dialect", dialect, _TIME_TYPES)
        )
        self._standard = dialect is None

    def name(self, label: Any) -> str:
        """Return a column's label as a quoted identifier."""
        from sqlglot import to_identifier  # slow to import

        text = _require_no_nul(str(label))
        if self.dialect in _SPARK and "${" in text:
            raise DataError(f"Spark would read a variable in the name {text!r}. Rename the column.")
        # SQLite takes an unknown name in double quotes for text, but refuses one in backticks.
        quoting = "mysql" if self.dialect == "sqlite" else self.dialect
        return to_identifier(text, quoted=True).sql(quoting)

    def literal(self, value: Any) -> str:
        """Return a value as an exact literal. None and NaN become NULL."""
        value = value.item() if isinstance(value, (np.number, np.bool_)) else value
        if value is None or value != value:
            return "NULL"
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, float):
            if math.isinf(value):
                return self._infinity("-" if value < 0 else "")
            # Without an exponent it would be read as a decimal, and rounded a second time.
            text = repr(value)
            return text if "e" in text else f"{text}e0"
        if isinstance(value, (int, decimal.Decimal)):
            return format(decimal.Decimal(value), "f")
        if isinstance(value, str):
            return self._text(value)
        return self._time(value)

    def comparison(self, column: str, operator: str, value: Any) -> str:
        """Return the comparison of an already quoted column with a value."""
        if self.dialect == "mysql" and isinstance(value, str):  # its collations ignore case
            return f"{column} {operator} CAST({self.literal(value)} AS BINARY)"
        return f"{column} {operator} {self.literal(value)}"

    def threshold(self, value: Any, type_: pa.DataType) -> Any:
        """Return the threshold that splits a column in SQL as the float `value` did in the fit.

        Several wide decimals round to one float. The database compares decimals exactly, so the
        threshold is the greatest decimal that rounds to `value`.
        """
        if not is_wide_decimal(type_) or self.dialect == "sqlite":  # SQLite stores them as floats
            return value
        number, step = float(value), Fraction(10) ** -type_.scale
        steps = (Fraction(number) + Fraction(math.nextafter(number, math.inf))) / 2 // step
        if float(steps * step) > number:  # a tie, which rounds up
            steps -= 1
        return decimal.Decimal(f"{steps}e{-type_.scale}")

    def as_float(self, column: str) -> str:
        """Cast a column to a float for PostgreSQL, which would compare a decimal exactly."""
        return f"CAST({column} AS DOUBLE PRECISION)" if self.dialect == "postgres" else column

    def is_number(self, column: str) -> str:
        """Return a test that null and NaN fail. Most databases with NaN sort it above infinity."""
        if self.dialect in ("sqlite", "mysql"):
            return f"{column} IS NOT NULL"
        return f"{column} <= {self.literal(math.inf)}"

    def exact_decimal(self, column: str) -> str:
        """Return an expression for a number below 1e19 as the decimal that it prints as."""
        if self.dialect not in ("duckdb", "postgres", *_SPARK):
            raise ParameterError(
                f"Exact rounding cannot be written for {self.dialect}. Use output='code'."
            )
        text = "STRING" if self.dialect in _SPARK else "VARCHAR"
        return f"CAST(CAST({column} AS {text}) AS DECIMAL(38, 18))"

    def _text(self, value: str) -> str:
        from sqlglot import exp  # slow to import

        text = exp.Literal.string(_require_no_nul(value)).sql(self.dialect)
        # Spark substitutes variables before it parses, even inside quotes.
        return text.replace("${", r"$\{") if self.dialect in _SPARK else text

    def _infinity(self, sign: str) -> str:
        if self.dialect == "mysql":
            raise DataError("MySQL has no infinity. Replace it before the fit.")
        if self.dialect == "sqlite":  # it casts the text 'Infinity' to 0
            return f"{sign}9e999"
        return self._transpile(f"CAST('{sign}Infinity' AS DOUBLE PRECISION)")

    def _time(self, value: Any) -> str:
        kind: type
        if isinstance(value, datetime.datetime):
            kind, zone = datetime.datetime, " WITH TIME ZONE" if value.tzinfo else ""
            text = f"TIMESTAMP{zone} '{value.isoformat(' ')}'"
            if getattr(value, "nanosecond", 0) and not zone and self.dialect not in _SPARK:
                text = f"CAST('{value.isoformat(' ')}' AS TIMESTAMP(9))"
        elif isinstance(value, datetime.date):
            kind, text = datetime.date, f"DATE '{value.isoformat()}'"
        elif isinstance(value, datetime.time):
            kind, text = datetime.time, f"TIME '{value.isoformat()}'"
        elif isinstance(value, datetime.timedelta):
            seconds = decimal.Decimal(value // datetime.timedelta(microseconds=1)).scaleb(-6)
            kind, text = datetime.timedelta, f"INTERVAL '{seconds:f}' SECOND"
        else:
            raise DataError(f"SQL has no standard way to write {value!r}.")
        if kind not in _TIME_TYPES[self.dialect]:
            raise DataError(
                f"The time {value} cannot be written exactly for {self.dialect}. "
                "Leave its column out, or make it a number."
            )
        return self._transpile(text)

    def _transpile(self, standard: str) -> str:
        """Translate standard SQL, which must contain no user's text, to the dialect."""
        from sqlglot import transpile  # slow to import

        return standard if self._standard else transpile(standard, "duckdb", self.dialect)[0]


def is_wide_decimal(type_: pa.DataType) -> bool:
    """Whether this decimal type is compared as floats, but has more digits than a float keeps."""
    return pa.types.is_decimal(type_) and type_.precision > 15 and axis_dtype(type_).kind == "f"


def _require_no_nul(text: str) -> str:
    if "\0" in text:
        raise DataError(f"SQL cannot hold the null character in {text!r}.")
    return text
