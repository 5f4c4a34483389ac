"""Putting a finished folder in the place of another, on a local or shared disk.

Where it can, the whole folder is renamed. A mount point cannot be, so its entries are replaced.
"""

import ctypes
import errno
import glob
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dask_reduce.io.commit.store import GUARD_TEXT, STAGED, guard_name, is_fixture

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
#: Why a folder cannot be renamed: a mount point, an image's lower layer, a sticky parent.
_IMMOVABLE = (errno.EBUSY, errno.EXDEV, errno.EPERM, errno.EACCES)
_JOURNAL = ".dask_reduce.swap"


def _sibling(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}-{uuid.uuid4().hex}")


def _inside(folder: Path) -> Path:
    return folder / f".dask_reduce.new-{uuid.uuid4().hex}"


def is_working_folder(name: str) -> bool:
    """Whether this entry of an output folder is where a run, live or killed, does its work."""
    return name == _JOURNAL or bool(re.fullmatch(r"\.dask_reduce\.new-[0-9a-f]{32}", name))


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder on the mount of `folder`. Whatever has its name at the end is deleted."""
    made = [parent for parent in folder.parents if not parent.exists()]
    staging = None
    try:
        staging = _new_staging(folder)
        yield staging
    finally:
        if staging:
            trash = _inside(folder) if staging.parent == folder else _sibling(folder, "new")
            _discard(staging, trash)
        for parent in made:
            with suppress(OSError):
                parent.rmdir()


def _new_staging(folder: Path) -> Path:
    inner, sibling = _inside(folder), _sibling(folder, "new")
    try:
        inner.mkdir()
    except OSError:
        if folder.is_mount():
            raise
        sibling.mkdir(parents=True)
        return sibling
    try:
        # Only trying tells: `is_mount` misses a bind mount from the same device.
        return inner.rename(sibling)
    except OSError:
        inner.mkdir(exist_ok=True)  # another run may just have replaced the folder
        return inner


def swap(staging: Path, folder: Path, check: Callable[[], bool]) -> None:
    """`check` raises if `folder` must stay, and tells whether it holds an output."""
    for leftover in staging.rglob(".*"):  # of a worker that died while writing
        leftover.unlink()
    stays = staging.parent == folder or any(is_fixture(e.name) for e in folder.glob("*"))
    if stays or not _swap_folders(staging, folder, check):
        _swap_entries(staging, folder, check)


def _rename_parts(folder: Path, old_suffix: str, new_suffix: str) -> None:
    for part in list(folder.rglob(f"*.parquet{old_suffix}")):
        with suppress(FileNotFoundError):
            part.rename(part.with_name(part.name.removesuffix(old_suffix) + new_suffix))


def _swap_folders(staging: Path, folder: Path, check: Callable[[], bool]) -> bool:
    """Returns False, with nothing changed, if `folder` cannot be moved or removed."""
    filled = check()
    with suppress(FileNotFoundError):
        shutil.copymode(folder, staging)  # a private folder stays private
    _rename_parts(staging, STAGED, "")
    if not filled:
        try:
            with suppress(FileNotFoundError):
                folder.rmdir()
            staging.rename(folder)  # neither works if another run has just filled it
            return True
        except OSError:
            if not folder.is_dir():
                raise
            filled = check()
    if filled and (_exchange(staging, folder) or _rename_twice(staging, folder)):
        return True
    _rename_parts(staging, "", STAGED)
    return False


def _rename_twice(staging: Path, folder: Path) -> bool:
    try:
        try:
            folder.rename(_sibling(folder, "old"))
        except OSError as error:
            if error.errno in _IMMOVABLE:
                return False
            raise
        staging.rename(folder)
    finally:
        recover(folder)
    return True


def _swap_entries(staging: Path, folder: Path, check: Callable[[], bool]) -> None:
    """Replace what is in `folder`, by way of a journal that any later run can finish.

    The journal is a folder that only one run at a time can rename into place. It holds one folder,
    `RUN.PHASE`, which is renamed from phase to phase. Every move starts or ends in that folder, so
    a slow process cannot repeat a step of a phase that is over.
    """
    run, draft = uuid.uuid4().hex, _inside(folder)
    try:
        (draft / f"{run}.held/old").mkdir(parents=True)
        (draft / f"{run}.held/guard").write_text(GUARD_TEXT)
        staging.rename(draft / f"{run}.held/new")
        _finish_journal(folder)
        held = draft.rename(folder / _JOURNAL) / f"{run}.held"
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    try:
        names = [n for n in os.listdir(folder) if not (is_fixture(n) or is_working_folder(n))]
        check()
        (held / "leaving.json").write_text(json.dumps(names))
        held.rename(held.with_suffix(".leaving"))
    finally:
        _finish_journal(folder)


def _finish_journal(folder: Path) -> None:
    """Complete a swap of entries that has begun, and cancel one that has not."""
    for found in list((folder / _JOURNAL).glob("*")):
        held, leaving, entering, done = map(
            found.with_suffix, (".held", ".leaving", ".entering", ".done")
        )
        guard = folder / guard_name(found.stem)
        _move(held, done)
        with suppress(FileNotFoundError):
            _move(leaving / "guard", guard)
            for name in json.loads((leaving / "leaving.json").read_text()):
                _move(folder / name, leaving / "old" / os.path.basename(name))
            leaving.rename(entering)
        if guard.exists():  # or else the user has emptied the folder, and some parts are gone
            with suppress(FileNotFoundError):
                _rename_parts(entering / "new", STAGED, "")
                for name in os.listdir(entering / "new"):
                    _move(entering / "new" / name, folder / name)
                shutil.rmtree(entering / "old", ignore_errors=True)
                guard.unlink()
        _move(entering, done)
        shutil.rmtree(done, ignore_errors=True)
    with suppress(OSError):
        (folder / _JOURNAL).rmdir()


def _move(source: Path, target: Path) -> None:
    with suppress(FileNotFoundError):  # it has been done
        source.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. Linux can, on its local file systems but not on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    return (
        rename(_CURRENT_FOLDER, os.fsencode(first), _CURRENT_FOLDER, os.fsencode(second), _EXCHANGE)
        == 0
    )


def set_aside(folder: Path) -> list[Path]:
    """Earlier outputs, each whole, of runs that are or were between their two renames."""
    return [*folder.parent.glob(f".{glob.escape(folder.name)}.old-{'[0-9a-f]' * 32}")]


def recover(folder: Path) -> None:
    """Put back an output that was set aside, unless a newer one has taken its place."""
    _finish_journal(folder)
    for old in set_aside(folder):
        if not folder.exists() or not any(folder.iterdir()):
            with suppress(OSError):
                old.rename(folder)
        else:
            _discard(old, _sibling(folder, "new"))


def _discard(unwanted: Path, trash: Path) -> None:
    # Once it has moved, running tasks can add nothing to it, and nobody recovers half of it.
    with suppress(OSError):
        shutil.rmtree(unwanted.rename(trash))
