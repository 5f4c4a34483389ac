"""An output folder that appears whole or not at all, and replaces only what we wrote."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce.core.batch import rows_per_batch
from dask_reduce.errors import DataError, OutputError, OutputExistsError, ReduceError, first_line

_MARK = b"dask_reduce.file"


def write_part(path: Path, tables: Iterable[pa.Table]) -> int:
    """Write one file, unless there are no tables, and return its row count."""
    attempt = path.with_name(f".{uuid.uuid4().hex}")  # a retried task must not share a name
    writer, rows = None, 0
    try:
        for table in _row_groups(tables):
            writer = writer or pq.ParquetWriter(attempt, table.schema, compression="zstd")
            writer.write_table(table.cast(writer.schema))
            rows += table.num_rows
        if writer:
            writer.add_key_value_metadata({_MARK: _mark(path, rows)})
    except ReduceError:
        raise
    except OSError as error:
        raise OutputError(f"{path} cannot be written ({first_line(error)}).") from error
    except pa.ArrowException as error:
        raise DataError(f"The data cannot be stored as Parquet ({first_line(error)}).") from error
    finally:
        if writer:
            writer.close()
    if writer:
        attempt.replace(path)
    return rows


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    rows = 0
    for table in tables:
        waiting.append(table)
        rows += table.num_rows
        if rows >= rows_per_batch(table.num_columns) // 4:
            yield pa.concat_tables(waiting, promote_options="permissive")
            waiting, rows = [], 0
    if waiting:
        yield pa.concat_tables(waiting, promote_options="permissive")


def _mark(path: Path, rows: int) -> bytes:
    # Other tools copy a footer's metadata along, so the mark names the file that it is for.
    return json.dumps({"name": path.name, "rows": rows}).encode()


def is_our_part(path: Path) -> bool:
    with suppress(OSError, pa.ArrowException):
        footer = pq.read_metadata(path)
        return (footer.metadata or {}).get(_MARK) == _mark(path, footer.num_rows)
    return False


class Output:
    """A folder to write, checked when this is made and again just before it is replaced.

    `is_ours` tells whether an entry at the top of the folder is one that this kind of job writes.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        overwrite: bool,
        inputs: Iterable[str],
        is_ours: Callable[[Path], bool] = is_our_part,
    ) -> None:
        given = os.fspath(path).removeprefix("file://")
        if "://" in given:
            raise OutputError("The output must be a folder on a local or shared disk, not a URL.")
        self.folder = Path(os.path.expanduser(given)).resolve()
        if self.folder == Path.cwd():
            raise OutputError("The output replaces its folder, so it cannot be the current one.")
        self.overwrite = overwrite
        self.is_ours = is_ours
        for source in (Path(source).resolve() for source in inputs):
            if source.is_relative_to(self.folder):
                raise OutputExistsError(f"{self.folder} holds the input. Write to another folder.")
            if self.folder.is_relative_to(source):
                raise OutputError(
                    f"{self.folder} is inside the input, and would be read as part of it. "
                    "Write to another folder."
                )
        with self._writing():
            self._check()

    def _check(self) -> None:
        folder = self.folder
        if folder.exists() and not folder.is_dir():
            raise OutputExistsError(f"{folder} is a file. The output must be a folder.")
        entries = sorted(folder.iterdir()) if folder.exists() else []
        if entries and not self.overwrite:
            raise OutputExistsError(
                f"{folder} already exists. Write to another folder, or ask to overwrite it."
            )
        for entry in entries:
            if entry.is_symlink() or not self.is_ours(entry):
                raise OutputExistsError(
                    f"{folder} holds {entry.name}, which this job did not write, so it is not "
                    "replaced. Write to another folder."
                )

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A hidden sibling folder to fill. It becomes the output only if all goes well."""
        folder = self.folder
        staging = folder.with_name(f".{folder.name}.new-{uuid.uuid4().hex}")
        made = [parent for parent in folder.parents if not parent.exists()]
        try:
            with self._writing():
                staging.mkdir(parents=True)
            yield staging
            for leftover in staging.rglob(".*"):  # of a worker that died while writing
                leftover.unlink()
            self._check()
            with self._writing():
                self._swap(staging)
        except BaseException:
            _discard(staging)
            for parent in made:
                with suppress(OSError):
                    parent.rmdir()
            raise

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except ReduceError:
            raise
        except OSError as error:
            raise OutputError(f"{self.folder} cannot be written ({first_line(error)}).") from error

    def _swap(self, staging: Path) -> None:
        folder = self.folder
        old = folder.with_name(f".{folder.name}.old-{uuid.uuid4().hex}")
        try:
            if folder.exists():
                shutil.copymode(folder, staging)  # a private folder stays private
                folder.rename(old)
            staging.rename(folder)
        except BaseException:
            if old.exists():
                old.rename(folder)
            raise
        shutil.rmtree(old, ignore_errors=True)


def _discard(staging: Path) -> None:
    # Other tasks may still be running. Once the folder has moved, they can add nothing to it.
    with suppress(OSError):
        shutil.rmtree(staging.rename(staging.with_name(f"{staging.name}-failed")))
