"""Two helpers that fsspec does not promise to keep, each with a fallback."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import fsspec.compression
import fsspec.core
import fsspec.utils


def decompressed(stream: Any, compression: str | None) -> Any:
    """A context manager for the content of an open binary file."""
    if codecs := getattr(fsspec.compression, "compr", None):
        return codecs[compression](stream, mode="r")
    already_open = SimpleNamespace(open=lambda *args, **options: stream)
    return fsspec.core.OpenFile(already_open, "", compression=compression)


def glob_matcher(pattern: str) -> Callable[[str], object]:
    """A test of whether a whole path matches a pattern, by the rules of fsspec's `glob`."""
    if translate := getattr(fsspec.utils, "glob_translate", None):
        return re.compile(translate(pattern)).fullmatch
    return lambda path: _matches(path.split("/"), pattern.split("/"))


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    if not (names and patterns):
        return not (names or patterns)
    first, *rest = patterns
    if first == "**":
        return not rest or any(_matches(names[i:], rest) for i in range(len(names)))
    return fnmatch.fnmatchcase(names[0], first) and _matches(names[1:], rest)
