"""Steps that make new columns out of number columns."""

import functools
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import NUMBERED, NUMBERS, require
from dask_reduce.core.matrix import STRIP_HELD, WIDE, Centres, one_blas_thread
from dask_reduce.engine.step import Edit, Step
from dask_reduce.errors import DataError


def with_new_columns(
    schema: pa.Schema, made: Sequence[pa.Field], without: Collection[str]
) -> list[pa.Field]:
    """The fields that pass through, then those that are made. None is overwritten."""
    passed = [field for field in schema if field.name not in without]
    names = {field.name for field in made}
    for field in passed:
        if field.name in names:
            raise DataError(f"The input already has a column {field.name!r}. Rename it.")
    return [*passed, *made]


class Replace(Step):
    """Replaces the columns `reads` by the rows of a matrix.

    The new columns come last, unless `order` gives them a place.
    """

    def __init__(
        self, reads: Sequence[str], labels: Sequence[Any], order: Sequence[Any] = ()
    ) -> None:
        self.reads, self.labels = reads, labels
        #: How many of `reads` are held at once. All of the new columns are.
        self.decoded = len(reads)
        self.order = {str(label): i for i, label in enumerate(order)}
        self.writes: dict[str, int] = {str(label): i for i, label in enumerate(labels)}

    @abstractmethod
    def fill(self, batch: Batch, out: np.ndarray) -> None:
        """Write a row of `out` for each new column."""

    def output(self, schema: pa.Schema) -> pa.Schema:
        made = [
            pa.field(
                str(label),
                pa.float64(),
                metadata=None if isinstance(label, str) else {NUMBERED: b""},
            )
            for label in self.labels
        ]
        fields = with_new_columns(schema, made, set(require(schema, self.reads, NUMBERS)))
        return pa.schema(sorted(fields, key=lambda f: self.order.get(f.name, len(self.order))))

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        columns, reads = super().needs(wanted)
        return columns, self.decoded + len(self.labels) if reads else 0

    def edit(self, batch: Batch, state: Any) -> Edit:
        @functools.cache
        def matrix() -> np.ndarray:
            result = np.empty((len(self.labels), batch.num_rows))
            with one_blas_thread():
                self.fill(batch, result)
            return result

        return Edit(column=lambda name: pa.array(matrix()[self.writes[name]]))


class Affine(Replace):
    """`matrix @ (reads - centre) + shift`. Gaps take the centre."""

    def __init__(
        self,
        reads: Sequence[str],
        centre: np.ndarray,
        matrix: np.ndarray,
        shift: np.ndarray,
        labels: Sequence[Any],
        order: Sequence[Any] = (),
    ) -> None:
        super().__init__(reads, labels, order)
        self.centres = Centres(reads, list(centre), np.zeros(len(reads)))
        self.matrix, self.shift = matrix, shift
        if len(reads) > WIDE:
            self.decoded = STRIP_HELD

    def fill(self, batch: Batch, out: np.ndarray) -> None:
        if len(self.reads) > WIDE:
            out[:] = 0
            for columns, strip in self.centres.strips(batch):
                out += self.matrix[:, columns] @ strip
        else:
            for rows, block in self.centres.blocks(batch):
                np.matmul(self.matrix, block, out=out[:, rows])
        if self.shift.any():
            out += self.shift[:, None]
