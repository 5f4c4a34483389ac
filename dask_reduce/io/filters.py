"""Row filters: pyarrow's lists of `(column, operator, value)`, or an Arrow expression."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dask_reduce.core.columns import require
from dask_reduce.core.groups import canonical
from dask_reduce.errors import ParameterError, ReduceError, first_line


@dataclass(frozen=True)
class Filter:
    expression: pc.Expression
    columns: tuple[str, ...]

    @classmethod
    def of(cls, filters: Any, schema: pa.Schema) -> Self:
        try:
            expression = pq.filters_to_expression(filters)
            if isinstance(filters, pc.Expression):
                # Arrow cannot list an expression's columns, but does say when one is missing.
                named = [name for name in schema.names if name in str(expression)]
                names = [name for name in named if _needs(expression, schema, name)]
            else:
                groups = [filters] if isinstance(filters[0][0], str) else filters
                terms = [term for group in groups for term in group]
                names = require(schema, dict.fromkeys(term[0] for term in terms))
            made = cls(expression, tuple(names))
            made.rows({name: pa.nulls(1, schema.field(name).type) for name in names}, 1)
        except ReduceError:
            raise
        except (pa.ArrowException, TypeError, ValueError, LookupError) as error:
            raise ParameterError(
                f"filters={filters!r} cannot be applied ({first_line(error)}). "
                "Give (column, operator, value) tuples, each value of its column's type."
            ) from error
        return made

    def rows(self, columns: Mapping[str, pa.Array], num_rows: int) -> np.ndarray:
        """The numbers of the rows that pass. NaN counts as null."""
        arrays = [
            canonical(array).cast(array.type) if pa.types.is_floating(array.type) else array
            for array in (columns[name] for name in self.columns)
        ]
        table = pa.table([*arrays, np.arange(num_rows)], names=[*self.columns, "\0row"])
        return np.sort(table.filter(self.expression).column("\0row").to_numpy())


def _needs(expression: pc.Expression, schema: pa.Schema, name: str) -> bool:
    try:
        schema.remove(schema.get_field_index(name)).empty_table().filter(expression)
    except pa.ArrowInvalid:
        return True
    return False
