"""The summary that the main job is fitted from."""

import pyarrow as pa

from dask_reduce.core.columns import FLAT, Kind, kind_of
from dask_reduce.summaries.base import ColumnSummary
from dask_reduce.summaries.profile import ColumnProfile


def may_identify(field: pa.Field) -> bool:
    """Measurements and times are often all distinct without being identifiers."""
    type_ = field.type
    whole = pa.types.is_integer(type_) or (pa.types.is_decimal(type_) and type_.scale <= 0)
    return whole or kind_of(field) is Kind.CATEGORY


class Survey(ColumnSummary[ColumnProfile]):
    """A profile without the parts that the main job does not use."""

    kinds = FLAT
    needs_columns = False

    def new_state(self, field: pa.Field) -> ColumnProfile:
        return ColumnProfile(field, moments=False, distinct=may_identify(field))
