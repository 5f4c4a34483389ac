"""Columns that are stored in `key=value` folder names."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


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


def key_columns(keys: Sequence[Mapping[str, str | None]]) -> dict[str, pa.Array]:
    """Each key's value for each file: integers if all read back the same, so 007 stays text."""
    columns = {}
    for name in dict.fromkeys(name for of_file in keys for name in of_file):
        values = [of_file.get(name) for of_file in keys]
        column = pa.array(values, pa.string())
        whole = all(value is None or _INTEGER.fullmatch(value) for value in values)
        columns[name] = column.cast(pa.int64()) if whole else column
    return columns
