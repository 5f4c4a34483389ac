"""The read that the main job is fitted from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pyarrow as pa

from dask_reduce.base.target import Labelled
from dask_reduce.core.dtypes import FLAT, Kind, kind_of
from dask_reduce.core.grouping import By
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.scan import summarize, summarize_in_strips
from dask_reduce.engine.step import Select
from dask_reduce.sampling.bottom_k_in_memory import BottomK
from dask_reduce.sampling.bottom_k_out_of_core import StratumCounts
from dask_reduce.sampling.random_keys import RandomKeys
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.profile import ColumnProfile
from dask_reduce.summaries.summary import ColumnSummary, Summary

#: Beyond this many number columns, the correlations of all pairs cost more than all the rest.
_WIDE = 1000
_STRIP = 250  # columns
_GLANCED_ROWS = 1000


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


@dataclass(frozen=True)
class Surveyed:
    """All but `starts` is of the rows that have a target."""

    starts: np.ndarray
    labelled: int
    profiles: dict[str, ColumnProfile]
    #: Of all number columns; or, for a wide table, a sample of its rows instead.
    products: CrossProducts | None = None
    glance: pa.Table | None = None


def numbers_among(schema: pa.Schema, names: Sequence[str]) -> list[str]:
    return [name for name in names if kind_of(schema.field(name)) is Kind.NUMBER]


def is_wide(dataset: Dataset, candidates: Sequence[str]) -> bool:
    """Strips of columns are read apart, so their rows must come in one order."""
    return dataset.steady and len(numbers_among(dataset.schema, candidates)) > _WIDE


def survey(dataset: Dataset, target: str | None, candidates: Sequence[str]) -> Surveyed:
    names = [*candidates] if target is None else [*candidates, target]
    if is_wide(dataset, candidates):
        return _in_strips(dataset, target, names)
    numbers = numbers_among(dataset.schema, candidates)
    summaries: list[Summary] = [Survey(names), *[CrossProducts(numbers)] * (len(numbers) > 1)]
    seen, census = summarize(
        dataset, Labelled(target, *summaries), StratumCounts(By()), label="survey"
    ).compute()
    found, *products = seen.summaries
    profiles = {name: found.state(name) for name in names}
    return Surveyed(census.starts(), int(found.groups.rows.sum()), profiles, *products)


def _in_strips(dataset: Dataset, target: str | None, names: Sequence[str]) -> Surveyed:
    (starts,) = dask.compute(dataset.starts())
    rows = Mapped(dataset, Select(dataset.schema.names), starts)
    keys = RandomKeys.of(dataset.schema, 0, "glance")

    def summaries_of(strip: Sequence[str]) -> list[Summary]:
        sample = BottomK(numbers_among(dataset.schema, strip), _GLANCED_ROWS, keys, target)
        # The sample comes first, since the survey lets go of each column that it has seen.
        return [sample, Labelled(target, Survey(strip))]

    strips = summarize_in_strips(rows, names, _STRIP, summaries_of, _survey_and_rows, "survey")
    profiles: dict[str, ColumnProfile] = {}
    columns: dict[str, pa.ChunkedArray] = {}
    for found, table in dask.compute(*strips):
        profiles |= {name: found.state(name) for name in found.names}
        columns |= dict(zip(table.column_names, table.columns, strict=True))
    return Surveyed(starts, int(found.groups.rows.sum()), profiles, glance=pa.table(columns))


def _survey_and_rows(sample: BottomK, seen: Any) -> tuple[Survey, pa.Table]:
    return seen.summaries[0], sample.result()
