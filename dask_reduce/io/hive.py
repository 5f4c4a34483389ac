"""Columns that are stored in `key=value` folder names."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from dask_reduce.core.literals import array_of
from dask_reduce.errors import ParameterError

#: Holds every key that `is_numeral` accepts.
NUMERAL_TYPE = pa.decimal128(38, 18)
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_NUMERAL = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,18})?")
#: A year and then smaller units, as in 2024-01, 2024-W05, 2024Q1 and 2024-01-31 23:00:00.
_PERIOD = re.compile(r"[0-9]{4}([-_/.:T ]?[HMQW]?[0-9])+Z?")


def split_keys(path: str, root: str) -> tuple[str, dict[str, str | None]]:
    """The folder above a file's keys; and the keys below `root`, or that `root` ends with."""
    folders = path.split("/")[:-1]
    start = min(len(root.rstrip("/").split("/")), len(folders))
    while start and "=" in folders[start - 1]:
        start -= 1
    keyed = [i for i in range(start, len(folders)) if "=" in folders[i]]
    pairs = (folders[i].split("=", 1) for i in keyed)
    keys = {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}
    return "/".join(folders[: min(keyed, default=len(folders))]), keys


def key_texts(keys: Sequence[Mapping[str, str | None]]) -> dict[str, pa.Array]:
    """Each key's text for each file."""
    names = dict.fromkeys(name for of_file in keys for name in of_file)
    return {name: pa.array([of_file.get(name) for of_file in keys], pa.string()) for name in names}


def converted(texts: pa.Array, type_: pa.DataType) -> pa.Array:
    """A key in the given type. Raises `ValueError` if that cannot hold one of its values."""
    encoded = texts.dictionary_encode()
    return array_of(encoded.dictionary.to_pylist(), type_).take(encoded.indices)


def inferred(texts: pa.Array) -> pa.Array:
    """A key as integers or dates if all of its values read back the same, so 007 stays text."""
    for pattern, type_ in ((_INTEGER, pa.int64()), (_DATE, pa.date32())):
        if all(map(pattern.fullmatch, _distinct(texts))):
            with suppress(ValueError):  # 2024-02-30
                return converted(texts, type_)
    return texts


def is_numeral(text: str) -> bool:
    return bool(_NUMERAL.fullmatch(text))


def in_order(texts: pa.Array) -> tuple[str, ...] | None:
    """A text key's values from first to last, if they are numbers or periods of one form."""
    values = _distinct(texts)
    if all(map(is_numeral, values)):
        return tuple(sorted(values, key=Decimal))
    forms = {re.sub("[0-9]+", "0", value) for value in values}
    if len(forms) > 1 or not all(map(_PERIOD.fullmatch, values)):
        return None
    return tuple(sorted(values, key=_numbers_in))


def check_comparison(
    name: str, keys: Sequence[str], compare: Callable[[Any, Any], bool], texts: set[str]
) -> None:
    """Raise if a text picks other folders as text than as the number or period that it spells.

    `keys` come from `in_order`. Either reading may be meant: "2" is above "10" as the start of a
    postcode, but not as a month. A text that is one of the keys equals only that key.
    """
    numerals = all(map(is_numeral, keys))
    meaning: Callable[[str], Any] = Decimal if numerals else _numbers_in
    meanings = {key: meaning(key) for key in keys}
    if compare is operator.eq:
        texts = texts - set(keys)
    for text in sorted(filter((_NUMERAL if numerals else _PERIOD).fullmatch, texts)):
        meant = meaning(text)
        for key in (k for k in keys if compare(k, text) != compare(meanings[k], meant)):
            remedy = f"the number {meant}" if numerals else "text as the folders write it"
            raise ParameterError(
                f"The folder key {name!r} is text, and {key!r} compares with {text!r} one way as "
                f"text and another as a {'number' if numerals else 'period'}. "
                f"Filter with {remedy}, or list the folders' own values with 'in'."
            )


def _numbers_in(period: str) -> list[int]:
    return [*map(int, re.findall("[0-9]+", period))]


def _distinct(texts: pa.Array) -> list[str]:
    return texts.drop_null().unique().to_pylist()
