"""Paths, globs and URLs as a list of data files in natural order."""

import fnmatch
import functools
import itertools
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import fsspec
import pyarrow as pa
from fsspec.utils import infer_compression

from dask_reduce._compat.fsspec_helpers import decompressed, glob_matcher
from dask_reduce.errors import (
    ReduceError,
    SourceChangedError,
    SourceError,
    SourceNotFoundError,
    first_line,
)
from dask_reduce.io.commit.local import set_aside
from dask_reduce.io.commit.store import uncommitted
from dask_reduce.io.schema import split_keys
from dask_reduce.io.stores import (
    PathLike,
    RemoteFile,
    Url,
    for_each,
    is_transient,
    name_of,
    retried,
    shown,
    url_of,
)
from dask_reduce.io.tables import (
    STREAM_LOG,
    TABLE_MARKERS,
    TRANSACTION_IN_NAME,
    TRANSACTION_MARKER,
    outside_stream_log,
    outside_transactions,
    refuse_hive_transactions,
    refuse_table_format,
    refuse_table_formats,
)

_PARQUET = (".parquet", ".parq", ".pq")
_CSV = (".csv", ".tsv")
#: Names of files that hold no rows: documents, code, checksums, and what describes a dataset.
_NOT_DATA = re.compile(
    r".*\.(md|rst|html?|pdf|docx?|png|jpe?g|gif|svg|py|ipynb|r|sh|sql|ya?ml|toml|ini|cfg|avsc"
    r"|log|lock|crc|md5|sha(1|256|512))"
    r"|(readme|licen[cs]e|notice|changelog|notes?)(\.txt)?|citation\.(cff|bib)|thumbs\.db"
    r"|Icon\r|.*:Zone\.Identifier|(md5|sha(1|256|512))sums(\.txt)?|.*manifest(\.json)?"
    r"|(plan|.*\.models|schema|metadata|dataset[-_](infos?|metadata)|datapackage)\.json",
    re.IGNORECASE,
)
#: Endings of a backup, or of a file that its writer has not yet renamed.
_SPARE = re.compile(
    r"(~|\.(bak|backup|old|orig|te?mp|part|partial|filepart|crdownload|inprogress))$",
    re.IGNORECASE,
)
#: Hadoop's names for a file that is still being copied, and for a folder on S3.
_HIDDEN_ENDINGS = ("._COPYING_", "_$folder$")
_WILDCARD = re.compile(r"[*?\[]")
_STREAM_BYTES = 1 << 23
T = TypeVar("T")
Entry = dict[str, Any]


def list_files(
    paths: Sequence[PathLike], storage_options: Mapping[str, Any] | None
) -> tuple[list["File"], list[str]]:
    """The data files under `paths`, and the folders that are read as a table."""
    listed: dict[str, tuple[Url, Entry]] = {}
    folders, roots = [], []
    checked: set[str] = set()
    contents: dict[str, Collection[str]] = {}
    for given in paths:
        if not name_of(given):
            raise SourceNotFoundError("The path is empty. Name a file or a folder.")
        try:
            url = url_of(given, storage_options)
            matches, root = url.ask(functools.partial(_matches, url))
            places = ((Url(url.fs, entry["name"]), _is_folder(entry)) for entry in matches)
            refuse_table_formats((at if folder else at.parent for at, folder in places), checked)
            found = _data_files(url, matches, contents) if matches else []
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
        if keys:
            folders.append(table)
        files.append(File(url, str(url), entry["size"], _version(entry), keys))
    return files, list(dict.fromkeys(folders))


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
            with decompressed(stored, compression) as stream:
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


def _advice(missing: Url) -> str:
    if missing.is_local:
        for folder in (Path(missing.location), Path(missing.location).parent):
            if backups := set_aside(folder):
                return f"A run was killed as it replaced {folder}. Rename {backups[0]} back to it."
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
    if not _WILDCARD.search(plain):
        return [], root
    below = path[len(root) :].lstrip("/").split("/")
    found = dict.fromkeys(_expanded(root, below)) if url.is_local else fs.glob(path)
    names = [name for name in found if not any(map(_is_hidden, name[len(root) :].split("/")))]
    return for_each(fs, fs.info, names), root


def _expanded(folder: str, pattern: Sequence[str], above: Collection[int] = ()) -> Iterator[str]:
    """The local paths that match. fsspec's glob skips linked folders and unreadable ones."""
    first, *rest = pattern
    if first == "**" and not rest:
        first = "*"  # a folder that matches stands for all that is below it
    if os.path.lexists(literal := posixpath.join(folder, first)):
        paths = [literal]
    elif os.path.isdir(folder) and _WILDCARD.search(first):
        names = fnmatch.filter(sorted(os.listdir(folder)), first)
        paths = [posixpath.join(folder, name) for name in names if not _is_hidden(name)]
    else:
        return
    if not rest:
        yield from paths
    elif first != "**":
        for path in filter(os.path.isdir, paths):
            yield from _expanded(path, rest)
    elif (identity := os.stat(folder).st_ino) not in above:
        yield from _expanded(folder, rest)
        for path in filter(os.path.isdir, paths):
            yield from _expanded(path, pattern, {*above, identity})


def _data_files(
    url: Url, matches: list[Entry], contents: dict[str, Collection[str]]
) -> list[Entry]:
    """The files to read. `contents` keeps the names in each folder that has been listed."""
    found = _walk(url, matches, contents)
    named = [entry["name"] for entry in matches] == [url.location]
    if named and not _is_folder(matches[0]):
        data, unknown = found, []
    else:
        verdicts = for_each(url.fs, lambda entry: _is_data(url, entry), found)
        data = list(itertools.compress(found, verdicts))
        unknown = [entry for entry, verdict in zip(found, verdicts, strict=True) if verdict is None]
    names = [entry["name"] for entry in (*data, *unknown)]
    stale = set() if url.is_web else _uncommitted(url, named, names, contents)
    if stranger := next((entry for entry in unknown if entry["name"] not in stale), None):
        if _SPARE.search(stranger["name"]):
            raise SourceError(
                f"{Url(url.fs, stranger['name'])} is named as a backup or an unfinished file, so "
                "its rows may be there twice. Rename it, move it out of the input, or choose the "
                "files with a pattern such as '**/*.parquet'."
            )
        what = "is neither Parquet nor named as CSV" if stranger["size"] else "is empty"
        raise SourceError(
            f"{Url(url.fs, stranger['name'])} {what}, so rows may be missing. Repair it, move it "
            "out of the input, or choose the files with a pattern such as '**/*.parquet'."
        )
    if data and all(entry["name"] in stale for entry in data):
        raise SourceNotFoundError(f"{url} holds no rows that their writer has committed.")
    return [entry for entry in data if entry["name"] not in stale]


def _uncommitted(
    url: Url, named: bool, names: list[str], contents: dict[str, Collection[str]]
) -> set[str]:
    """Those of the files that a commit log, ours or Spark's, leaves out of their table."""
    matches = url.location.__eq__ if named else glob_matcher(url.location)

    def is_wanted(name: str) -> bool:
        return any(matches(str(p)) for p in (name, *PurePosixPath(name).parents))

    by_folder: dict[str, list[str]] = {}
    for name in names:
        by_folder.setdefault(posixpath.dirname(name), []).append(name)
    # A file that was named is worth a listing of its folder only if Databricks wrote it.
    unlisted = [
        folder
        for folder, own in by_folder.items()
        if folder not in contents and (not named or TRANSACTION_IN_NAME.search(own[0]))
    ]
    listings = for_each(url.fs, Url.iterdir, [Url(url.fs, folder) for folder in unlisted])
    for folder, entries in zip(unlisted, listings, strict=True):
        contents[folder] = {entry.name for entry in entries}

    stale = uncommitted(url, names, is_wanted)
    for folder, own in by_folder.items():
        if markers := [*filter(TRANSACTION_MARKER.fullmatch, contents.get(folder, ()))]:
            stale |= outside_transactions(Url(url.fs, folder), markers, own, is_wanted)
    for table in _tables_of(url, by_folder):
        if _has_stream_log(table, contents):
            stale |= outside_stream_log(table, names, is_wanted)
    return stale


def _tables_of(url: Url, folders: Collection[str]) -> set[Url]:
    """The folders, and those of which they are `key=value` partitions."""
    tables = set()
    for folder in folders:
        table = Url(url.fs, folder)
        tables.add(table)
        while "=" in table.name:
            table = table.parent
            tables.add(table)
    return tables


def _has_stream_log(table: Url, contents: Mapping[str, Collection[str]]) -> bool:
    if table.location in contents:
        return STREAM_LOG in contents[table.location]
    with suppress(PermissionError):
        return (table / STREAM_LOG).is_dir()
    return False


def _walk(url: Url, matches: list[Entry], contents: dict[str, Collection[str]]) -> list[Entry]:
    """The files in and below `matches`, a level at a time so that a store lists them at once."""
    fs, files = url.fs, []

    def children(folder: Entry) -> list[Entry]:
        listed = url.ask(lambda: fs.ls(folder["name"], detail=True))
        # A store may hold an object and a folder of one name, and lists the folder among its own.
        own = folder["name"].rstrip("/")
        listed = [child for child in listed if child["name"].rstrip("/") != own]
        names = [posixpath.basename(child["name"].rstrip("/")) for child in listed]
        contents[own] = set(names)
        if TABLE_MARKERS.keys() & names:
            refuse_table_format(Url(fs, folder["name"]))
        folders = {name for name, child in zip(names, listed, strict=True) if _is_folder(child)}
        refuse_hive_transactions(Url(fs, folder["name"]), folders)
        return [
            child
            for name, child in zip(names, listed, strict=True)
            if not _is_hidden(name) and (_is_folder(child) or child["size"] or name not in folders)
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
    if name == "lost+found":  # at the top of a volume, and closed to all but root
        return True
    underscored = name.startswith("_") and "=" not in name
    return underscored or name.startswith(".") or name.endswith(_HIDDEN_ENDINGS)


def _suffix(path: str) -> str:
    stem, suffix = posixpath.splitext(path.lower())
    if infer_compression(path.lower()):
        return posixpath.splitext(stem)[1] or suffix
    return suffix


def _is_data(url: Url, entry: Entry) -> bool | None:
    """None for a file that may hold rows, but cannot be read or may repeat another's."""
    name = posixpath.basename(shown(entry["name"]))
    suffix = _suffix(name)
    if suffix in _PARQUET + _CSV or (suffix == ".txt" and _suffix(url.location) == ".txt"):
        return True
    if entry["name"].endswith("/"):  # an object that stands for a folder
        return False
    if _SPARE.search(name) and not (_WILDCARD.search(url.name) and _SPARE.search(url.name)):
        return False if _NOT_DATA.fullmatch(_SPARE.sub("", name)) else None
    # Writers use many other suffixes, and Hive none at all.
    start = functools.partial(url.fs.cat_file, entry["name"], start=0, end=4)
    if entry["size"] != 0 and url.ask(start) == b"PAR1":
        return True
    return False if _NOT_DATA.fullmatch(name) else None


def _version(entry: Mapping[str, Any]) -> str:
    """What stores report, alike in a listing and for one file, that a rewrite would change."""
    return repr([entry.get(mark) for mark in ("size", "mtime", "ETag", "etag", "generation")])


def _natural(path: str) -> tuple[list[Any], str]:
    """part-2 sorts before part-10."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path
