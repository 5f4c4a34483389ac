"""Paths, globs and URLs as a list of data files in natural order."""

import functools
import itertools
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import fsspec
import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import glob_translate, infer_compression

from dask_reduce.errors import (
    ReduceError,
    SourceChangedError,
    SourceError,
    SourceNotFoundError,
    first_line,
)
from dask_reduce.io.commits import uncommitted
from dask_reduce.io.hive import split_keys
from dask_reduce.io.ranges import RemoteFile
from dask_reduce.io.retrying import is_transient, retried
from dask_reduce.io.secrets import shown
from dask_reduce.io.stores import PathLike, Url, for_each, name_of, url_of
from dask_reduce.io.swapping import set_aside
from dask_reduce.io.table_formats import TABLE_MARKERS, refuse_table_format, refuse_table_formats

_PARQUET = (".parquet", ".parq", ".pq")
_CSV = (".csv", ".tsv")
_WILDCARD = re.compile(r"[*?\[]")
_STREAM_BYTES = 1 << 23
T = TypeVar("T")
Entry = dict[str, Any]


@dataclass(frozen=True)
class File:
    """A data file as it was when it was listed."""

    url: Url
    #: Its name for people and for records, which holds no secret.
    path: str
    size: int
    version: str
    keys: Mapping[str, str | None]

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        return self.url.fs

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
            if is_transient(error) or isinstance(error, PermissionError):
                raise self._unreachable(error) from error
            self.check_unchanged()
            raise SourceError(
                f"{self.path} cannot be read as {as_format} ({first_line(error)}). "
                "Repair it, or move it out of the input."
            ) from error

    def inspect(self, look: Callable[[Any], T]) -> T:
        """What `look` finds in the open Parquet file, tried again after a transient error."""

        def once() -> T:
            with self.open() as source:
                return look(source)

        with self.reading("Parquet"):
            return retried(once)

    def _unreachable(self, error: BaseException) -> SourceError:
        return SourceError(
            f"{self.path} cannot be read ({first_line(error)}). Check the access to it."
        )

    def open(self, block_size: int | None = None) -> Any:
        if self.url.is_local:
            return pa.OSFile(self.path)  # reads without the GIL
        return RemoteFile(self.url, self.size, block_size)

    @contextmanager
    def unpacked(self) -> Iterator[Any]:
        """The content as a stream, without the compression that the name shows."""
        with open(self.path, "rb") if self.url.is_local else self.open(_STREAM_BYTES) as stored:
            compression = infer_compression(self.path.lower())
            with compr[compression](stored, mode="r") as stream:
                yield stream

    def check_unchanged(self) -> None:
        if self.url.is_local:
            with suppress(OSError):  # ten times as fast as fsspec, which explains any trouble below
                status = os.stat(self.path)
                if _version({"size": status.st_size, "mtime": status.st_mtime}) == self.version:
                    return
        try:
            entry = self.url.info()
        except OSError as error:
            raise self._unreachable(error) from error
        if entry is None or _version(entry) != self.version:
            raise SourceChangedError(
                f"{self.path} was changed or removed after it was listed. "
                "Run again once nothing is writing to it."
            )


def list_files(
    paths: Sequence[PathLike], storage_options: Mapping[str, Any] | None
) -> tuple[list[File], list[str]]:
    """The data files under `paths`, and the folders that are read as a table."""
    listed: dict[str, tuple[Url, Entry]] = {}
    folders, roots = [], []
    checked: set[str] = set()
    for given in paths:
        if not name_of(given):
            raise SourceNotFoundError("The path is empty. Name a file or a folder.")
        try:
            url = url_of(given, storage_options)
            matches, root = url.ask(functools.partial(_matches, url))
            found = _data_files(url, matches) if matches else []
            places = ((Url(url.fs, entry["name"]), _is_folder(entry)) for entry in matches)
            refuse_table_formats((at if folder else at.parent for at, folder in places), checked)
        except ReduceError:
            raise
        except (OSError, ImportError, ValueError) as error:
            raise SourceError(
                f"{name_of(given)} cannot be listed ({first_line(error)})."
            ) from error
        if not matches:
            raise SourceNotFoundError(f"{name_of(given)} does not exist. {_advice(url)}")
        if not found:
            raise SourceNotFoundError(f"{name_of(given)} holds no Parquet or CSV file.")
        folders += [str(Url(url.fs, entry["name"])) for entry in matches if _is_folder(entry)]
        listed |= {entry["name"]: (Url(url.fs, entry["name"]), entry) for entry in found}
        roots.append(str(Url(url.fs, root)))
    root = posixpath.dirname(posixpath.commonprefix([f"{root}/" for root in roots]))
    files = []
    for url, entry in sorted(listed.values(), key=lambda pair: _natural(str(pair[0]))):
        table, keys = split_keys(str(url), root)
        folders += [table] * bool(keys)
        files.append(File(url, str(url), entry["size"], _version(entry), keys))
    return files, list(dict.fromkeys(folders))


def _advice(missing: Url) -> str:
    if missing.is_local:
        for folder in (Path(missing.location), Path(missing.location).parent):
            for old in set_aside(folder):
                return f"A run was killed as it replaced {folder}. Rename {old} back to it."
    return "Check the path."


def _is_folder(entry: Entry) -> bool:
    return entry["type"] == "directory"


def _matches(url: Url) -> tuple[list[Entry], str]:
    """What `path` names, and the folder that all of it lies in."""
    fs, path = url.fs, url.location
    fs.invalidate_cache()
    plain = str(url) if url.is_web else path
    with suppress(FileNotFoundError, NotADirectoryError):
        entry = fs.info(path)
        return [entry], path if _is_folder(entry) else posixpath.dirname(plain)
    root = posixpath.dirname(_WILDCARD.split(plain)[0])
    names = [
        name
        for name in (fs.glob(path) if _WILDCARD.search(plain) else [])
        if not any(map(_is_hidden, name[len(root) :].split("/")))
    ]
    return for_each(fs, fs.info, names), root


def _data_files(url: Url, matches: list[Entry]) -> list[Entry]:
    found = _walk(url, matches)
    named = [entry["name"] for entry in matches] == [url.location]
    if not named or _is_folder(matches[0]):
        found = list(itertools.compress(found, for_each(url.fs, lambda e: _is_data(url, e), found)))
    if url.is_web:
        return found

    def is_wanted(name: str) -> bool:
        pattern = re.escape(url.location) if named else glob_translate(url.location)
        return any(re.fullmatch(pattern, str(p)) for p in (name, *PurePosixPath(name).parents))

    stale = uncommitted(url, [entry["name"] for entry in found], is_wanted)
    return [entry for entry in found if entry["name"] not in stale]


def _walk(url: Url, matches: list[Entry]) -> list[Entry]:
    """The files in and below `matches`, a level at a time so that a store lists them at once."""
    fs, files = url.fs, []

    def children(folder: Entry) -> list[Entry]:
        listed = url.ask(lambda: fs.ls(folder["name"], detail=True))
        names = {posixpath.basename(child["name"].rstrip("/")): child for child in listed}
        if names.keys() & TABLE_MARKERS.keys():
            refuse_table_format(Url(fs, folder["name"]))
        return [
            child
            for name, child in names.items()
            if not _is_hidden(name) and child["name"].rstrip("/") != folder["name"].rstrip("/")
        ]

    level: list[tuple[Entry, set[Any]]] = [(entry, set()) for entry in matches]
    while level:
        folders = []
        for entry, above in level:
            if entry.get("islink"):
                entry = fs.info(entry["name"])  # of what the link points to
                if _is_folder(entry):
                    refuse_table_formats([Url(fs, entry["name"])], set())
            if not _is_folder(entry):
                files.append(entry)
            elif (identity := entry.get("ino", entry["name"])) not in above:
                folders.append((entry, above | {identity}))
        below = for_each(fs, children, [entry for entry, _ in folders])
        level = [(c, above) for (_, above), own in zip(folders, below, strict=True) for c in own]
    return files


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _suffix(path: str) -> str:
    stem, suffix = posixpath.splitext(path.lower())
    return posixpath.splitext(stem)[1] or suffix if infer_compression(path.lower()) else suffix


def _is_data(url: Url, entry: Entry) -> bool:
    if _suffix(shown(entry["name"])) in _PARQUET + _CSV:
        return True
    # Writers use many other suffixes, and Hive none at all.
    start = functools.partial(url.fs.cat_file, entry["name"], start=0, end=4)
    return entry["size"] > 0 and url.ask(start) == b"PAR1"


def _version(entry: Mapping[str, Any]) -> str:
    """What stores report, alike in a listing and for one file, that a rewrite would change."""
    return repr([entry.get(mark) for mark in ("size", "mtime", "ETag", "etag", "generation")])


def _natural(path: str) -> tuple[list[Any], str]:
    """part-2 sorts before part-10."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path
