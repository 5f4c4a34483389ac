"""The options that a user can give for CSV files, and their validation."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dask_reduce.core.frames import require_distinct
from dask_reduce.core.params import one_of, whole_number
from dask_reduce.errors import ParameterError

#: A column's format is this, a decimal mark, or a `strptime` format.
TEXT = "text"
MARKS = (".", ",")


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


def checked_formats(formats: Any) -> dict[str, str]:
    if not isinstance(formats, Mapping) or not all(
        isinstance(format_, str) and (format_ in (TEXT, *MARKS) or "%" in format_)
        for format_ in formats.values()
    ):
        raise ParameterError(
            f"formats must map column names to 'text', '.', ',' or a date format, not {formats!r}."
        )
    return dict(formats)


def _require_texts(option: str, given: Any) -> None:
    if not isinstance(given, (list, tuple)) or not all(isinstance(item, str) for item in given):
        raise ParameterError(f"{option} must be a list of texts, not {given!r}.")
