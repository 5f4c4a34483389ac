"""Folders whose log, not their files, says what the table holds."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from dask_reduce.errors import OutputError, SourceError
from dask_reduce.io.stores import Url, for_each

_OWN_LIBRARY = "Open it with its own library, and pass that as an Arrow dataset or table."
TABLE_MARKERS = {
    "_delta_log": ("a Delta", "Pass deltalake.DeltaTable(path).to_pyarrow_dataset() instead."),
    "metadata": ("an Iceberg", _OWN_LIBRARY),
    ".hoodie": ("a Hudi", _OWN_LIBRARY),
}
#: The folders of a transactional Hive table, which are numbered by write.
_HIVE_WRITE = re.compile(r"(base|(delete_)?delta_[0-9]{7,})_[0-9]{7,}(_[0-9]{4})?(_v[0-9]+)?")


def refuse_hive_transactions(folder: Url, subfolders: Iterable[str]) -> None:
    if any(map(_HIVE_WRITE.fullmatch, subfolders)):
        raise SourceError(
            f"{folder} is a transactional Hive table; read as plain files, it would bring back "
            "replaced and aborted rows. Export it with Hive or Spark."
        )


def refuse_table_formats(folders: Iterable[Url], checked: set[str]) -> None:
    """Look above `folders` too: a partition of such a table is no safer to read than the whole."""
    if unchecked := with_parents(folders, checked):
        for_each(unchecked[0].fs, refuse_table_format, unchecked)


def refuse_table_format(folder: Url) -> None:
    if marker := _marker_in(folder):
        name, advice = TABLE_MARKERS[marker]
        raise SourceError(
            f"{folder} is {name} table; read as plain Parquet, it would bring back deleted "
            f"rows. {advice}"
        )


def refuse_output_in_table(output: Url) -> None:
    folders = with_parents([output.parent], set())
    for folder, marker in zip(folders, for_each(output.fs, _marker_in, folders), strict=True):
        if marker:
            raise OutputError(
                f"{output} is inside {folder}, {TABLE_MARKERS[marker][0]} table, whose cleaning "
                "deletes the files that its log does not list. Write to another folder."
            )


def with_parents(folders: Iterable[Url], checked: set[str]) -> list[Url]:
    """The folders and all above them that are not yet in `checked`, which gains them."""
    unchecked = []
    given = dict.fromkeys(folders)
    local = (folder for folder in given if folder.is_local)
    # A link hides the folders above its target.
    for folder in (*given, *(Url(f.fs, os.path.realpath(f.location)) for f in local)):
        while folder.location.strip("/") and not folder.is_web and str(folder) not in checked:
            checked.add(str(folder))
            unchecked.append(folder)
            folder = folder.parent
    return unchecked


def _marker_in(folder: Url) -> str | None:
    for marker in TABLE_MARKERS:
        with suppress(PermissionError):
            if (log := folder / marker).is_dir() and (
                marker != "metadata" or any(".metadata.json" in e.name for e in log.iterdir())
            ):
                return marker
    return None
