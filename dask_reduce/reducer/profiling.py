"""The first pass of a fit: each column's distribution, and the correlations of number columns.

Read `profile_table` first. For a wide table, all pairwise correlations would cost too much, so it
keeps a row sample instead, and `possibly_redundant` picks from that the columns worth comparing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.base.target import Labelled
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import FLAT, Kind, kind_of
from dask_reduce.core.grouping import GroupBy
from dask_reduce.core.matrix import NumericColumns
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
_SAMPLE_ROWS = 1000
#: Far below the correlation of a redundant pair, to allow for sampling error.
_MIN_CORRELATION = 0.9
#: With fewer sampled values that differ from its median, a column's correlations are unreliable.
_MIN_EVIDENCE = 30
_BLOCK = 500  # columns


def may_identify(field: pa.Field) -> bool:
    """Whether a column's type allows an identifier. Floats and times are distinct by nature."""
    type_ = field.type
    whole = pa.types.is_integer(type_) or (pa.types.is_decimal(type_) and type_.scale <= 0)
    return whole or kind_of(field) is Kind.CATEGORY


class _ColumnProfiles(ColumnSummary[ColumnProfile]):
    """Profile columns without the moments, and count distinct values only for identifiers."""

    kinds = FLAT
    needs_columns = False

    def new_state(self, field: pa.Field) -> ColumnProfile:
        return ColumnProfile(field, moments=False, distinct=may_identify(field))


@dataclass(frozen=True)
class TableProfile:
    """The result of the first pass. All but `starts` describes only the rows with a target."""

    starts: np.ndarray
    labelled: int
    profiles: dict[str, ColumnProfile]
    #: A narrow table has the cross products of its number columns, and a wide one a row sample.
    products: CrossProducts | None = None
    row_sample: pa.Table | None = None


def number_columns(schema: pa.Schema, names: Sequence[str]) -> list[str]:
    return [name for name in names if kind_of(schema.field(name)) is Kind.NUMBER]


def is_wide(dataset: Dataset, candidates: Sequence[str]) -> bool:
    """Whether to profile in strips of columns. That needs the same row order in every read."""
    return dataset.stable_order and len(number_columns(dataset.schema, candidates)) > _WIDE


def profile_table(dataset: Dataset, target: str | None, candidates: Sequence[str]) -> TableProfile:
    """Profile the candidates and the target, in one pass."""
    names = [*candidates] if target is None else [*candidates, target]
    if is_wide(dataset, candidates):
        return _profile_in_strips(dataset, target, names)
    numbers = number_columns(dataset.schema, candidates)
    summaries: list[Summary] = [_ColumnProfiles(names)]
    if len(numbers) > 1:
        summaries.append(CrossProducts(numbers))
    labelled, stratum_counts = summarize(
        dataset, Labelled(target, *summaries), StratumCounts(GroupBy()), label="survey"
    ).compute()
    summary, *products = labelled.summaries
    profiles = {name: summary.state(name) for name in names}
    return TableProfile(
        stratum_counts.starts(), int(summary.groups.rows.sum()), profiles, *products
    )


def _profile_in_strips(dataset: Dataset, target: str | None, names: Sequence[str]) -> TableProfile:
    """Profile a wide table a few hundred columns at a time, and keep a sample of its rows."""
    (starts,) = dask.compute(dataset.starts())
    rows = Mapped(dataset, Select(dataset.schema.names), starts)
    keys = RandomKeys.of(dataset.schema, 0, "glance")  # this text salts the keys: keep it

    def summaries_of(strip: Sequence[str]) -> list[Summary]:
        sample = BottomK(number_columns(dataset.schema, strip), _SAMPLE_ROWS, keys, target)
        # The sample comes first, since profiling releases each column after reading it.
        return [sample, Labelled(target, _ColumnProfiles(strip))]

    strips = summarize_in_strips(rows, names, _STRIP, summaries_of, _profiles_and_sample, "survey")
    profiles: dict[str, ColumnProfile] = {}
    columns: dict[str, pa.ChunkedArray] = {}
    for summary, table in dask.compute(*strips):
        profiles |= {name: summary.state(name) for name in summary.names}
        columns |= dict(zip(table.column_names, table.columns, strict=True))
    return TableProfile(
        starts, int(summary.groups.rows.sum()), profiles, row_sample=pa.table(columns)
    )


def _profiles_and_sample(sample: BottomK, labelled: Any) -> tuple[_ColumnProfiles, pa.Table]:
    return labelled.summaries[0], sample.result()


def possibly_redundant(row_sample: pa.Table, names: Sequence[str]) -> list[str]:
    """Return the number columns that correlate with another in a sample, or hardly vary there.

    Both correlations are checked: one outlier can hide a pair from Pearson's, and noise on tied
    values can hide it from Spearman's.
    """
    if len(names) < 2 or row_sample.num_rows < _MIN_EVIDENCE:
        return list(names)
    columns = NumericColumns(Batch.of(row_sample, row_sample.schema), names)
    values = np.empty((len(names), row_sample.num_rows))
    columns.centre(slice(None), columns.typical_values(), None, values)
    flagged = np.count_nonzero(values, axis=1) < _MIN_EVIDENCE
    for form in (np.nan_to_num(values), pd.DataFrame(values.T).rank().to_numpy().T):
        units = _unit_vectors(form)
        for start in range(0, len(units), _BLOCK):
            products = np.triu(units[start : start + _BLOCK] @ units[start:].T, 1)
            close = np.abs(products) >= _MIN_CORRELATION
            flagged[start : start + _BLOCK] |= close.any(axis=1)
            flagged[start:] |= close.any(axis=0)
    return [name for name, chosen in zip(names, flagged, strict=True) if chosen]


def _unit_vectors(rows: np.ndarray) -> np.ndarray:
    """Centre each row and scale it to length 1, so that dot products are correlations."""
    tiny = np.finfo(float).tiny
    rows = (rows / np.abs(rows).max(axis=1, keepdims=True, initial=tiny)).astype(np.float32)
    rows -= rows.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)
