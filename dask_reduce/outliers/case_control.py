"""The samples in which `OutlierFilter.fit` looks for subgroups that its model would wrongly drop.

A small table is searched whole. From a larger one, a case-control sample is drawn, in which
outliers are far more likely to be kept than other rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.base.target import has_fractions
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import Kind, kind_of, subset
from dask_reduce.core.grouping import Tally
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.step import Edit, Step
from dask_reduce.outliers.detector import Detector
from dask_reduce.outliers.knn import Neighbours
from dask_reduce.outliers.subgroups import Parts, Subgroups, find_groups
from dask_reduce.sampling.random_keys import RandomKeys, key_at

_MOST_JUDGED = 1_000_000
#: The most outliers, and the most other rows, that the second sample is expected to hold.
_SAMPLE_ROWS, _SAMPLE_BYTES = 50_000, 1 << 25


def grouping_columns(reference: pa.Table, names: Sequence[str]) -> list[str]:
    """Times, measurements with gaps, and categories and whole numbers of which a value repeats."""
    batch, found = Batch.of(reference, reference.schema), []
    for name in names:
        field = reference.schema.field(name)
        (values,) = Tally.of([batch.stored(name)]).keys
        if kind_of(field) is Kind.NUMBER and has_fractions(values):
            if values.null_count:
                found.append(name)
        elif kind_of(field) is Kind.TIME or 1 < len(values) < len(reference):
            found.append(name)
    return found


def groups_in(
    rows: pa.Table, names: Sequence[str], judge: Detector, target: str, outlier_weight: float = 1.0
) -> Subgroups:
    residuals = judge.residuals(Batch.of(rows, rows.schema), target)
    scored = np.flatnonzero(np.isfinite(residuals.values))
    batch, classes = Batch.of(rows, rows.schema).take(scored), judge.origin is None
    return find_groups(
        batch, names, residuals.take(scored), judge.threshold, classes, outlier_weight
    )


def levelled(reference: pa.Table, names: Sequence[str], judge: Detector, target: str) -> Detector:
    """The judge with each group's offset taken out of the neighbours' targets.

    Otherwise a row outside a large group is an outlier when most of its neighbours are inside.
    """
    model = judge.model
    if not isinstance(model, Neighbours) or model.scale is None:
        return judge
    batch = Batch.of(reference, reference.schema)
    parts, offsets = Parts(batch), np.zeros(len(reference))
    for group in reversed(groups_in(reference, names, judge, target).groups):
        if abs(group.centre) > judge.threshold * model.scale:
            offsets[parts.matching(group.conditions, np.arange(len(reference)))] = group.centre
    offsets = offsets[~np.isnan(judge.target_values(batch, target))]
    return replace(judge, model=replace(model, targets=model.targets - offsets))


def groups_of_table(
    dataset: Dataset,
    starts: np.ndarray,
    labelled_rows: int,
    reference: pa.Table,
    names: Sequence[str],
    judge: Detector,
    target: str,
    random_state: Any,
) -> Subgroups:
    """One pass draws a case-control sample, in which a group too small for `reference` shows."""
    columns = list(dict.fromkeys([*judge.model.names, *names, target]))
    row_bytes = reference.select(columns).nbytes / len(reference)
    size = max(min(_SAMPLE_ROWS, _SAMPLE_BYTES // row_bytes), len(reference))
    outliers = np.count_nonzero(judge.verdict(Batch.of(reference, reference.schema), target)[1])
    most_outliers = min((outliers + 3) / len(reference), 1)
    controls = min(size / labelled_rows, 1)
    cases = max(min(controls / most_outliers / 2, _MOST_JUDGED / labelled_rows, 1), controls)
    keys = RandomKeys.of(dataset.schema, random_state, "groups")
    step = _CaseControl(judge, target, columns, keys, cases, controls)
    return groups_in(
        Mapped(dataset, step, starts).to_arrow(), names, judge, target, controls / cases
    )


class _CaseControl(Step):
    """Keeps the share `cases` of the outliers, and `controls` of the other rows with a score."""

    keeps_rows = False

    def __init__(
        self,
        judge: Detector,
        target: str,
        columns: Sequence[str],
        keys: RandomKeys,
        cases: float,
        controls: float,
    ) -> None:
        self.judge, self.target, self.columns, self.keys = judge, target, columns, keys
        self.cases, self.controls = key_at(cases), key_at(controls)
        self.reads = [*judge.model.names, target]

    def output(self, schema: pa.Schema) -> pa.Schema:
        return subset(schema, self.columns)

    def edit(self, batch: Batch, state: Any) -> Edit:
        keys = self.keys.of_rows(batch)
        rows = np.flatnonzero(keys <= self.cases)
        if len(rows) == 0:
            return Edit(rows)
        scores, outliers = self.judge.verdict(batch.take(rows), self.target)
        return Edit(rows[np.isfinite(scores) & (outliers | (keys[rows] <= self.controls))])
