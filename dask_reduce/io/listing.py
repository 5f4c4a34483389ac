"""Paths, globs and URLs as a list of data files in natural order."""

import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from dask_reduce.errors import (
    ReduceError,
    SourceChangedError,
    SourceError,
    SourceNotFoundError,
    first_line,
)
from dask_reduce.io.hive import split_keys

_PARQUET = (".parquet", ".parq", ".pq")
_CSV = (".csv", ".tsv")
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class File:
    """A data file as it was when it was listed."""

    fs: fsspec.AbstractFileSystem = field(repr=False)
    path: str
    size: int
    version: str
    keys: Mapping[str, str | None]

    @property
    def is_csv(self) -> bool:
        return _suffix(self.path) in (*_CSV, ".txt")

    @contextmanager
    def reading(self, as_format: str) -> Iterator[None]:
        """Name this file in whatever goes wrong inside."""
        try:
            yield
        except ReduceError:
            raise
        except (OSError, EOFError, pa.ArrowException, zlib.error, zipfile.BadZipFile) as error:
            self.check_unchanged()
            raise SourceError(
                f"{self.path} cannot be read as {as_format} ({first_line(error)}). "
                "Repair it, or move it out of the input."
            ) from error

    def open(self) -> Any:
        if isinstance(self.fs, LocalFileSystem):
            return pa.OSFile(self.path)  # reads without the GIL
        return self.fs.open(self.path, "rb")

    def check_unchanged(self) -> None:
        self.fs.invalidate_cache(self.path)
        with suppress(FileNotFoundError):
            if _version(self.fs.info(self.path)) == self.version:
                return
        raise SourceChangedError(
            f"{self.path} was changed or removed after it was listed. "
            "Run again once nothing is writing to it."
        )


def list_files(
    paths: Sequence[str | os.PathLike[str]], storage_options: Mapping[str, Any] | None
) -> tuple[list[File], list[str]]:
    """The data files under `paths`, and the folders that are read as a table."""
    listed: dict[str, tuple[fsspec.AbstractFileSystem, dict[str, Any]]] = {}
    folders, roots = [], []
    checked: set[str] = set()
    for given in (os.fspath(path) for path in paths):
        if not given:
            raise SourceNotFoundError("The path is empty. Name a file or a folder.")
        try:
            fs, path = fsspec.url_to_fs(given, **(storage_options or {}))
            matches, root = _matches(fs, path)
            found = [entry for match in matches for entry in _walk(fs, match, set())]
            if found != matches or _WILDCARD.search(path):
                found = [entry for entry in found if _is_data(fs, entry)]
        except ReduceError:
            raise
        except (OSError, ImportError, ValueError) as error:
            raise SourceError(f"{_shown(given)} cannot be listed ({first_line(error)}).") from error
        if not matches:
            raise SourceNotFoundError(f"{_shown(given)} does not exist. Check the path.")
        for entry in matches:
            _refuse_table_formats(fs, entry["name"], entry["type"] == "directory", checked)
            folders += [entry["name"]] * (entry["type"] == "directory")
        if not found:
            raise SourceNotFoundError(f"{_shown(given)} holds no Parquet or CSV file.")
        listed |= {entry["name"]: (fs, entry) for entry in found}
        roots.append(root)
    root = posixpath.dirname(posixpath.commonprefix([f"{root}/" for root in roots]))
    files = []
    for name in sorted(listed, key=_natural):
        fs, entry = listed[name]
        table, keys = split_keys(name, root)
        folders += [table] * bool(keys)
        files.append(File(fs, name, entry["size"], _version(entry), keys))
    return files, list(dict.fromkeys(folders))


def _shown(url: str) -> str:
    """A URL without the parts that may hold a secret."""
    return re.sub(r"(?<=://)[^/]*@|(?<=[^/])\?[^/]*=.*", "", url) if "://" in url else url


def _matches(fs: fsspec.AbstractFileSystem, path: str) -> tuple[list[dict[str, Any]], str]:
    """What `path` names, and the folder that all of it lies in."""
    fs.invalidate_cache()
    if fs.exists(path):
        entry = fs.info(path)
        return [entry], path if entry["type"] == "directory" else posixpath.dirname(path)
    root = posixpath.dirname(_WILDCARD.split(path)[0])
    names = [
        name
        for name in (fs.glob(path) if _WILDCARD.search(path) else [])
        if not any(map(_is_hidden, name[len(root) :].split("/")))
    ]
    return [fs.info(name) for name in names], root


def _walk(fs: fsspec.AbstractFileSystem, entry: dict[str, Any], seen: set[Any]) -> Iterator[Any]:
    if entry.get("islink"):
        entry = fs.info(entry["name"])  # of what the link points to
    if entry["type"] != "directory":
        yield entry
    elif (identity := entry.get("ino", entry["name"])) not in seen:
        children = fs.ls(entry["name"], detail=True)
        names = {posixpath.basename(child["name"].rstrip("/")): child for child in children}
        if names.keys() & _TABLE_MARKERS.keys():
            _refuse_table_format(fs, entry["name"])
        for name, child in names.items():
            if not _is_hidden(name):
                yield from _walk(fs, child, seen | {identity})


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _suffix(path: str) -> str:
    stem, suffix = posixpath.splitext(path.lower())
    return posixpath.splitext(stem)[1] or suffix if infer_compression(path.lower()) else suffix


def _is_data(fs: fsspec.AbstractFileSystem, entry: dict[str, Any]) -> bool:
    if _suffix(entry["name"]) in _PARQUET + _CSV:
        return True
    # Writers use many other suffixes, and Hive none at all.
    return entry["size"] > 0 and fs.cat_file(entry["name"], 0, 4) == b"PAR1"


def _version(entry: Mapping[str, Any]) -> str:
    """What stores report, alike in a listing and for one file, that a rewrite would change."""
    return repr([entry.get(mark) for mark in ("size", "mtime", "ETag", "etag", "generation")])


def _natural(path: str) -> tuple[list[Any], str]:
    """part-2 sorts before part-10."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path


_TABLE_MARKERS = {"_delta_log": "a Delta", "metadata": "an Iceberg", ".hoodie": "a Hudi"}


def _refuse_table_formats(
    fs: fsspec.AbstractFileSystem, path: str, is_folder: bool, checked: set[str]
) -> None:
    """Look above `path` too: a partition of such a table is no safer to read than the whole."""
    folder = path if is_folder else posixpath.dirname(path)
    while folder.strip("/") and folder not in checked:
        checked.add(folder)
        _refuse_table_format(fs, folder)
        folder = posixpath.dirname(folder)


def _refuse_table_format(fs: fsspec.AbstractFileSystem, folder: str) -> None:
    for marker, name in _TABLE_MARKERS.items():
        found = False
        with suppress(PermissionError):
            found = fs.isdir(f"{folder}/{marker}")
            if found and marker == "metadata":
                listed = fs.ls(f"{folder}/{marker}", detail=False)
                found = any(".metadata.json" in entry for entry in listed)
        if found:
            raise SourceError(
                f"{folder} is {name} table; read as plain Parquet, it would bring back deleted "
                "rows. Open it with its own library, and pass that as an Arrow dataset or table."
            )
