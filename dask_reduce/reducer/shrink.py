"""The main job's step: components, then fewer columns, then fewer values."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import require, subset
from dask_reduce.graph.steps import Edit, Select, Step, edited
from dask_reduce.reducer.compatibility import require_sorts


class Shrink(Step):
    """Keeps `columns`, of which the `optional` ones may be absent, and bins some of them.

    Some of the columns may come from an earlier step, `first`. `types` are those of the fit. If
    `known` is given, this is a storage job, and columns that are not in it pass through.
    """

    def __init__(
        self,
        columns: Sequence[str],
        optional: set[str],
        types: Mapping[str, str],
        binning: Step,
        first: Step | None,
        known: Collection[str] | None,
    ) -> None:
        self.known, self.is_storage = known, known is not None
        self.columns, self.optional, self.binning = columns, optional, binning
        self.types, self.first = types, first or Select(())
        made = [name for name in self.first.writes if name in columns]
        self.writes = dict.fromkeys([*made, *binning.writes])
        self.reads = self.needs(list(self.writes))[0]

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        return self.first.needs(wanted)

    def _middle(self, schema: pa.Schema) -> pa.Schema:
        return self.first.output(schema) if self.first.writes else schema

    def output(self, schema: pa.Schema) -> pa.Schema:
        require_sorts(self.types, schema)
        schema = self._middle(schema)
        absent = self.optional - set(schema.names)
        names = require(schema, [name for name in self.columns if name not in absent])
        if self.known is not None:
            names += [n for n in schema.names if n not in self.known and n not in self.optional]
        return self.binning.output(subset(schema, names))

    def edit(self, batch: Batch, state: Any) -> Edit:
        if self.first.writes:
            batch = edited(
                self.first, self._middle(batch.schema), batch, self.first.edit(batch, None)
            )
        binned = self.binning.edit(batch, None).column
        assert binned is not None

        def column(name: str) -> pa.Array:
            if name not in self.binning.writes:
                return batch[name]
            return _with_nan(batch[name], binned(name)) if self.is_storage else binned(name)

        return Edit(column=column)


def _with_nan(before: pa.Array, after: pa.Array) -> pa.Array:
    """Binning makes a null of NaN, but SQL engines tell the two apart."""
    floats = pa.types.is_floating(before.type) and pa.types.is_floating(after.type)
    if not floats or after.null_count == before.null_count:
        return after
    return pc.if_else(pc.is_nan(before), before.cast(after.type), after)
