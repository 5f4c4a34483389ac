"""Putting a finished folder in the place of another, on a local or shared disk."""

import ctypes
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE


def _sibling(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}-{uuid.uuid4().hex}")


@contextmanager
def beside(folder: Path) -> Iterator[Path]:
    """A hidden sibling folder. Whatever has its name at the end is deleted."""
    staging = _sibling(folder, "new")
    made = [parent for parent in folder.parents if not parent.exists()]
    try:
        staging.mkdir(parents=True)
        yield staging
    finally:
        _discard(staging, folder)
        for parent in made:
            with suppress(OSError):
                parent.rmdir()


def swap(staging: Path, folder: Path, check: Callable[[], bool]) -> None:
    """`check` raises if `folder` must stay, and tells whether it holds anything."""
    for leftover in staging.rglob(".*"):  # of a worker that died while writing
        leftover.unlink()
    filled = check()
    with suppress(FileNotFoundError):
        shutil.copymode(folder, staging)  # a private folder stays private
    if not filled:
        try:
            with suppress(FileNotFoundError):
                folder.rmdir()
            staging.rename(folder)  # neither works if another run has just filled it
            return
        except OSError:
            if not check():
                raise
    if not _exchange(staging, folder):
        try:
            folder.rename(_sibling(folder, "old"))
            staging.rename(folder)
        finally:
            recover(folder)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. Linux can, on its local file systems but not on NFS."""
    rename = sys.platform == "linux" and getattr(ctypes.CDLL(None), "renameat2", None)
    if not rename:
        return False
    here = _CURRENT_FOLDER
    return rename(here, os.fsencode(first), here, os.fsencode(second), _EXCHANGE) == 0


def set_aside(folder: Path) -> list[Path]:
    """Earlier outputs, each whole, of runs that are or were between their two renames."""
    return [*folder.parent.glob(f".{glob.escape(folder.name)}.old-{'[0-9a-f]' * 32}")]


def recover(folder: Path) -> None:
    """Put back an output that was set aside, unless a newer one has taken its place."""
    for old in set_aside(folder):
        if not folder.exists() or not any(folder.iterdir()):
            with suppress(OSError):
                old.rename(folder)
        else:
            _discard(old, folder)


def _discard(unwanted: Path, folder: Path) -> None:
    # Once it has moved, running tasks can add nothing to it, and nobody recovers half of it.
    with suppress(OSError):
        shutil.rmtree(unwanted.rename(_sibling(folder, "new")))
