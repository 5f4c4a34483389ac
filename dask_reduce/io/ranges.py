"""A file in a store, read by byte ranges."""

import bisect
import io
from collections.abc import Iterable
from typing import Any

from dask_reduce.io.secrets import guarded
from dask_reduce.io.stores import Url, for_each

#: Fetching a gap this small is quicker than another request.
_GAP_BYTES = 1 << 13
_REQUEST_BYTES = 1 << 23
_HELD_BYTES = 1 << 27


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
