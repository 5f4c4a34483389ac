"""Folders whose log, not their files, says what the table holds."""

import os
from collections.abc import Iterable
from contextlib import suppress

from fsspec.implementations.local import LocalFileSystem

from dask_reduce.errors import SourceError
from dask_reduce.io.stores import Url, for_each

_OWN_LIBRARY = "Open it with its own library, and pass that as an Arrow dataset or table."
TABLE_MARKERS = {
    "_delta_log": ("a Delta", "Pass deltalake.DeltaTable(path).to_pyarrow_dataset() instead."),
    "metadata": ("an Iceberg", _OWN_LIBRARY),
    ".hoodie": ("a Hudi", _OWN_LIBRARY),
}


def refuse_table_formats(folders: Iterable[Url], checked: set[str]) -> None:
    """Look above `folders` too: a partition of such a table is no safer to read than the whole."""
    unchecked = []
    given = dict.fromkeys(folders)
    local = (folder for folder in given if isinstance(folder.fs, LocalFileSystem))
    # A link hides the folders above its target.
    for folder in (*given, *(Url(f.fs, os.path.realpath(f.location)) for f in local)):
        while folder.location.strip("/") and not folder.is_web and str(folder) not in checked:
            checked.add(str(folder))
            unchecked.append(folder)
            folder = folder.parent
    if unchecked:
        for_each(unchecked[0].fs, refuse_table_format, unchecked)


def refuse_table_format(folder: Url) -> None:
    for marker, (name, advice) in TABLE_MARKERS.items():
        found = False
        with suppress(PermissionError):
            found = (folder / marker).is_dir()
            if found and marker == "metadata":
                found = any(".metadata.json" in e.name for e in (folder / marker).iterdir())
        if found:
            raise SourceError(
                f"{folder} is {name} table; read as plain Parquet, it would bring back deleted "
                f"rows. {advice}"
            )
