"""`InputSize`: the size of an input without its excluded columns, to compare with the output."""

import functools
from dataclasses import dataclass
from typing import Any, Self

from rich import filesize

from dask_reduce.engine.dataset import Dataset, Stored, source_and_layers
from dask_reduce.io.footers import column_bytes
from dask_reduce.io.parquet import ParquetPart
from dask_reduce.io.stores import map_requests


@dataclass(frozen=True)
class InputSize:
    """The columns that the user did not exclude, and their bytes."""

    columns: int
    #: None for a frame, and for CSV files with excluded columns.
    bytes: int | None
    #: The number of excluded columns, and the size of the files with them.
    excluded: int
    stored_bytes: int | None

    @classmethod
    def of(cls, lake: Dataset, fitted: Any) -> Self:
        """Leave out what the estimator `fitted` excludes. If any, the footers are read again."""
        names, stored = set(), lake.origin.stored_bytes
        if (fates := getattr(fitted, "fates_", None)) is not None:
            names = set(fates.index[fates["reason"] == "excluded"]) & set(lake.schema.names)
        size = None if names else stored
        source, _ = source_and_layers(lake)
        if names and stored is not None and isinstance(source, Stored):
            parts = (part for part in source.parts if isinstance(part, ParquetPart))
            pieces = (piece for part in parts for piece in part.pieces)
            if files := list({piece.file.path: piece.file for piece in pieces}.values()):
                count = functools.partial(column_bytes, names=names)
                size = stored - sum(map_requests(files[0].fs, count, files))
        return cls(len(lake.schema) - len(names), size, len(names), stored)

    @property
    def text(self) -> str:
        """The bytes for people. Where only the size of the whole files is known, it is that."""
        size = self.stored_bytes if self.bytes is None else self.bytes
        return "unknown" if size is None else filesize.decimal(size)

    @property
    def note(self) -> str:
        """What the figures leave out, or an empty string."""
        if not self.excluded:
            return ""
        note = f"Excluded columns, not counted: {self.excluded:,}"
        if self.stored_bytes is None:
            return f"{note}."
        if self.bytes is None:
            return f"{note}. Their bytes are not known, so the size before includes them."
        return f"{note} ({filesize.decimal(self.stored_bytes - self.bytes)})."
