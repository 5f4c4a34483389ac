"""Text that stands for a missing value."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import is_text
from dask_reduce.graph.steps import Edit, Step


class Blank(Step):
    """Makes null of some texts, in every text column of `schema`."""

    def __init__(self, schema: pa.Schema, texts: Sequence[str]) -> None:
        self.texts = pa.array(texts, pa.string())
        self.writes = [
            field.name
            for field in schema
            if is_text(field.type.value_type if pa.types.is_dictionary(field.type) else field.type)
        ]

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        return list(wanted), 0

    def output(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        def blanked(name: str) -> pa.Array:
            array = batch.pop(name)
            return pc.if_else(pc.is_in(array, self.texts), None, array)

        return Edit(column=blanked)
