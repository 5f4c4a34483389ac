"""Temporary folders that are always removed, and errors that say which disk is full."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from dask_reduce.errors import OutputError, ReduceError, first_line

_DISK_FULL_MESSAGES = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
_in_use: set[str] = set()


def disk_full_message(error: BaseException | None) -> str | None:
    """Return the system's message for a full disk if `error` contains one, or else None.

    The text is searched because not every library's error has an errno.
    """
    return next((message for message in _DISK_FULL_MESSAGES if message in str(error)), None)


def temporary_disk_error(folder: str | None, cause: str) -> OutputError:
    """Return the error for an unwritable `temporary-directory`. None means the system's default."""
    return OutputError(
        f"The temporary folder {folder or tempfile.tempdir or 'of this system'} cannot be written "
        f"({cause}). Free space there, or set DASK_TEMPORARY_DIRECTORY to another folder wherever "
        "the tasks run. Its default is TMPDIR."
    )


@contextmanager
def using_temporary_disk(parent: str | None) -> Iterator[None]:
    """Report any `OSError` in the block as a failure to write to the temporary folder `parent`."""
    try:
        yield
    except OSError as error:
        raise temporary_disk_error(parent, error.strerror or first_line(error)) from error


@contextmanager
def temporary_folder(parent: str | None) -> Iterator[str]:
    """Create a private folder in `parent`, and remove it when the block ends.

    A full disk in the block is raised as `OutputError`. Other errors pass through unchanged.
    """
    with using_temporary_disk(parent):
        folder = tempfile.mkdtemp(prefix="dask-reduce-", dir=parent)
    _in_use.add(folder)
    try:
        yield folder
    except ReduceError:
        raise
    except Exception as error:
        if cause := disk_full_message(error):
            raise temporary_disk_error(parent, cause) from error
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _in_use.discard(folder)


def require_free_space(folder: str, size: int) -> None:
    """Raise ENOSPC unless `size` bytes are free. Call it before a write that cannot report that."""
    if shutil.disk_usage(folder).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder)


def remove_temporary_folders() -> None:
    """Remove all folders still in use, before the process exits without joining its threads."""
    for folder in _in_use.copy():
        shutil.rmtree(folder, ignore_errors=True)
