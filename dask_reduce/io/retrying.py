"""Trying again after an error that may pass."""

import errno
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from dask_reduce.errors import ReduceError

T = TypeVar("T")

#: Seconds before each further try.
_WAITS = (0.2, 1.0, 4.0)
_PASSING = (errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE)  # as network disks give them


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
