"""Places on a local disk or in a store that fsspec reaches.

Trying again after an error that may pass.

Keeping credentials out of names and errors.

A file in a store, read by byte ranges.
"""

import bisect
import errno
import io
import itertools
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dask_reduce.errors import ParameterError, ReduceError, first_line

S = TypeVar("S")
T = TypeVar("T")

#: Seconds before each further try.
_WAITS = (0.2, 1.0, 4.0)
_PASSING = (errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE)  # as network disks give them

#: A secret key may hold a slash. Digits before one are a port, but a bucket has none.
_USER = r"(?<=://)(?:[^/]*|[^/:@]*:(?!\d+/)[^@]*|(?:(?<=s3://)|(?<=s3a://))[^/:@]*:[^@]*)@"
_QUERY = r"(?<=[^/])\?[^/]*=.*"  # elsewhere than on the web, a bare ? is a wildcard
_URL = re.compile(r"\w+://\S+")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|user|credential|auth|header|sas|connection_str")
_LASTING = (ValueError, TypeError, LookupError, ImportError, NotImplementedError, IsADirectoryError)
_PARALLEL_REQUESTS = 16
#: One of fsspec's chained URLs: a protocol follows a `::`, or an archive or a cache comes first.
_CHAIN = re.compile(r".*::\w+://|(zip|tar|libarchive|(simple|file|block)cache|cached)(://.*)?::")
#: Fetching a gap this small is quicker than another request.
_GAP_BYTES = 1 << 13
_REQUEST_BYTES = 1 << 23
_HELD_BYTES = 1 << 27


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ReduceError) or not isinstance(error, OSError):
        return False
    return isinstance(error, (ConnectionError, TimeoutError)) or error.errno in _PASSING


def resumed(start: Callable[[], Iterable[T]]) -> Iterator[T]:
    """Each item of `start()` once. After a transient error it starts again, and skips ahead."""
    given, waits = 0, iter(_WAITS)
    while True:
        try:
            for item in itertools.islice(start(), given, None):
                given, waits = given + 1, iter(_WAITS)
                yield item
            return
        except OSError as error:
            if not is_transient(error) or (wait := next(waits, None)) is None:
                raise
        time.sleep(wait)


def retried(work: Callable[[], T]) -> T:
    [result] = resumed(lambda: [work()])
    return result


def shown(url: str) -> str:
    """A URL without the parts that may hold a secret. A local path is left as it is."""
    if url.startswith(("http://", "https://")):
        url = url.partition("?")[0]
    return re.sub(_USER, "", re.sub(_QUERY, "", url)) if "://" in url else url


def scrubbed(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's words, without the secrets of a URL and its storage options."""
    secrets = [*_secret_values(options, False)]
    if "://" in url:
        secrets += [found.strip("?@") for found in re.findall(f"{_USER}|{_QUERY}", url)]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        for spelling in (secret, repr(secret)[1:-1]):
            text = text.replace(spelling, "***")
    return _URL.sub(lambda found: shown(found[0]), text)


def _secret_values(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secret_values(
                item, secret or bool(_SECRET_OPTION.search(f"{name}".lower()))
            )
    elif secret and isinstance(value, str):
        yield value.strip()


@contextmanager
def guarded(fs: fsspec.AbstractFileSystem, url: str) -> Iterator[None]:
    """Whatever a store's client raises becomes a built-in `OSError` that holds no secret.

    It is a `ConnectionError` if another try may work. The original is left out of the traceback.
    """
    try:
        yield
    except Exception as error:
        if isinstance(fs, LocalFileSystem) or isinstance(error, ReduceError):
            raise
        text = scrubbed(str(error), url, fs.storage_options) or type(error).__name__
        raise _kind_of(error)(first_line(Exception(text))) from None


def _kind_of(error: Exception) -> type[OSError]:
    for kind in (FileNotFoundError, FileExistsError, PermissionError):
        if isinstance(error, kind):
            return kind
    # gcsfs reports a 403 as a plain OSError. Azure's and aiohttp's errors carry the status.
    statuses = (getattr(error, name, None) for name in ("status_code", "status"))
    forbidden = str(error).startswith("Forbidden") or 403 in statuses
    if forbidden or "Credential" in type(error).__name__:
        return PermissionError
    lasting = isinstance(error, _LASTING) or getattr(error, "errno", None) == errno.EINVAL
    return OSError if lasting else ConnectionError


@dataclass(frozen=True, repr=False)
class Url:
    """As much of `pathlib.Path` as jobs use, for any store. It prints without its secrets."""

    fs: fsspec.AbstractFileSystem
    #: As `fs` knows it, which for HTTP includes any password or signature.
    location: str

    def __str__(self) -> str:
        return self.location if self.is_local else shown(self.fs.unstrip_protocol(self.location))

    __repr__ = __str__

    def __truediv__(self, name: str) -> Self:
        return replace(self, location=f"{self.location}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.location)

    @property
    def parent(self) -> Self:
        return replace(self, location=posixpath.dirname(self.location))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_web(self) -> bool:
        """A web server has files, but no folders to look around in or write to."""
        return self.location.startswith(("http://", "https://"))

    def ask(self, work: Callable[[], T]) -> T:
        """Make a request of the store: again after a transient error, and with safe errors."""

        def once() -> T:
            with guarded(self.fs, self.location):
                return work()

        return retried(once)

    def info(self) -> dict[str, Any] | None:
        """What the store says now, or None if nothing is there."""
        self.fs.invalidate_cache(self.location)
        self.fs.invalidate_cache(self.parent.location)  # adlfs answers from the parent's listing
        try:
            return self.ask(lambda: self.fs.info(self.location))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_dir(self) -> bool:
        return (self.info() or {}).get("type") == "directory"

    def is_file(self) -> bool:
        return (self.info() or {}).get("type") == "file"

    def iterdir(self) -> list[Self]:
        self.fs.invalidate_cache(self.location)
        try:
            names = self.ask(lambda: self.fs.ls(self.location, detail=False))
        except FileNotFoundError:
            return []
        below = {name.rstrip("/") for name in names} - {self.location}
        return [replace(self, location=name) for name in sorted(below)]

    def sizes(self) -> dict[str, int]:
        """The size of every file below, by its relative name."""
        self.fs.invalidate_cache()
        found = self.ask(lambda: self.fs.find(self.location, detail=True))
        prefix = f"{self.location}/"
        return {
            name.removeprefix(prefix): entry["size"]
            for name, entry in found.items()
            if name.startswith(prefix) and not name.endswith("/")
        }

    def mkdir(self) -> None:
        """An object store's folders exist only through the files in them."""

    def read_bytes(self) -> bytes:
        self.fs.invalidate_cache(self.location)
        return self.ask(lambda: self.fs.cat_file(self.location))

    def write_text(self, text: str, encoding: str = "utf-8", errors: str = "strict") -> None:
        content = text.encode(encoding, errors)
        self.ask(lambda: self.fs.pipe_file(self.location, content))


Place = Path | Url
PathLike = str | os.PathLike[str] | Url


def url_of(path: PathLike, storage_options: Mapping[str, Any] | None) -> Url:
    """Raises `OSError` if the URL's file system cannot be set up."""
    if isinstance(path, Url):
        return path
    given, options = _spelled(path), storage_options or {}
    if re.match(r"s3a?://", given) and shown(given) != given.partition("?versionId=")[0]:
        raise ParameterError(
            f"{shown(given)} was given with credentials or a query, which s3:// does not take. "
            "Put them in storage_options, or in boto's or fsspec's configuration."
        )
    try:
        chained = _CHAIN.match(given)
        if "://" not in given and not chained:  # fsspec would find a protocol in `data:2024`
            given = str(Path(os.path.expanduser(re.sub("^file:(?=/)", "", given))).absolute())
        # fsspec splits any path at `::`, so one that is part of a name is hidden from it.
        masked = given if chained else given.replace("::", "\0")
        fs, location = fsspec.url_to_fs(masked, **options)
        return Url(fs, location if "\0" in given else location.replace("\0", "::"))
    except Exception as error:
        text = scrubbed(str(error), given, options)
        raise OSError(first_line(Exception(text))) from None


def place_of(path: PathLike, storage_options: Mapping[str, Any] | None) -> Place:
    """An absolute local path, or else a `Url`."""
    if isinstance(path, Url):
        return path
    given = _spelled(path).removeprefix("file://")
    if "://" not in given:
        return Path(os.path.expanduser(given)).resolve()
    url = url_of(given, storage_options)
    return Path(url.location).resolve() if url.is_local else url


def name_of(path: PathLike) -> str:
    """What to call a path in a message."""
    return str(path) if isinstance(path, Url) else shown(_spelled(path))


def _spelled(path: str | os.PathLike[str]) -> str:
    """`Path("s3://bucket")` drops a slash, and would be taken for a local folder."""
    text = os.fspath(path)
    scheme = re.match(r"(\w+):/(?!/)", text)
    if scheme and scheme[1] != "file" and scheme[1] in fsspec.available_protocols():
        return text.replace(":/", "://", 1)
    return text


def for_each(fs: fsspec.AbstractFileSystem, work: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """`work` on each item: side by side, unless on a local disk, where there is no wait to hide."""
    if len(items) < 2 or isinstance(fs, LocalFileSystem):
        return [work(item) for item in items]
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return list(pool.map(work, items))


class RemoteFile(io.RawIOBase):
    """Fetches what is asked for and no more, unless `block_size` allows reading ahead."""

    def __init__(self, url: Url, size: int, block_size: int | None = None) -> None:
        self._url, self._size = url, size
        self._options: dict[str, Any] = (
            {"block_size": block_size} if block_size else {"cache_type": "none"}
        )
        if url.fs.async_impl:
            self._options["size"] = size  # saves a request
        self._file: Any = None
        self._position = 0
        self._expected: list[list[int]] = []
        self._held: list[tuple[int, bytes]] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """At the next read, fetch all these at once, near ones joined, if they fit in memory."""
        joined: list[list[int]] = []
        for start, end in sorted(ranges):
            if self._find(start, end) is not None:
                continue
            first, last = joined[-1] if joined else (0, 0)
            if joined and start - last <= _GAP_BYTES and end - first <= _REQUEST_BYTES:
                joined[-1][1] = end
            else:
                joined.append([start, end])
        # Other clients may share one connection, or one position, between their open files.
        if self._url.fs.async_impl and sum(end - start for start, end in joined) <= _HELD_BYTES:
            self._expected = joined

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._size if size < 0 else min(start + size, self._size)
        if start >= end:
            return b""
        if self._expected:
            fetched = for_each(self._url.fs, self._fetch_apart, self._expected)
            self._held, self._expected = sorted(self._held + fetched), []
        if (content := self._find(start, end)) is None:
            self._file = self._file or self._open()
            content = self._fetch(self._file, start, end)
            if not self._held and end == self._size:
                self._held = [(start, content)]  # with its footer comes all of a small file
        self._position = end
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._held = []
        super().close()

    def _find(self, start: int, end: int) -> bytes | None:
        if at := bisect.bisect_right(self._held, start, key=lambda held: held[0]):
            for first, content in self._held[max(at - 2, 0) : at]:  # the tail may overlap another
                if end <= first + len(content):
                    return content[start - first : end - first]
        return None

    def _open(self) -> Any:
        with guarded(self._url.fs, self._url.location):
            return self._url.fs.open(self._url.location, "rb", **self._options)

    def _fetch_apart(self, span: list[int]) -> tuple[int, bytes]:
        with self._open() as file:
            return span[0], self._fetch(file, *span)

    def _fetch(self, file: Any, start: int, end: int) -> bytes:
        with guarded(self._url.fs, self._url.location):
            file.seek(start)
            content = file.read(end - start)
        if len(content) != end - start:
            raise ConnectionError(f"{len(content):,} bytes came instead of {end - start:,}")
        return content
