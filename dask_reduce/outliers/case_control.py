"""Drawing the sample in which `OutlierFilter.fit` looks for subgroups.

A small table is searched whole, by `groups_in_sample`. From a larger one, `groups_in_dataset` draws
a case-control sample, which keeps outliers (the cases) at a far higher rate than other rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.base.target import has_fractions
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import Kind, kind_of, subschema
from dask_reduce.core.grouping import Tally
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.step import Edit, Step
from dask_reduce.outliers.detector import Detector
from dask_reduce.outliers.knn import Neighbours
from dask_reduce.outliers.subgroups import ConditionMatcher, Subgroups, find_groups
from dask_reduce.sampling.random_keys import RandomKeys, key_at

#: The most rows that are scored while the case-control sample is drawn.
_MAX_SCORED_ROWS = 1_000_000
#: Limits on the expected size of the cases, and of the controls.
_SAMPLE_ROWS, _SAMPLE_BYTES = 50_000, 1 << 25


def grouping_columns(reference: pa.Table, names: Sequence[str]) -> list[str]:
    """The columns that can define a subgroup.

    These are times, fractional numbers that have nulls, and categories or whole numbers in which a
    value repeats.
    """
    batch, columns = Batch.of(reference, reference.schema), []
    for name in names:
        field = reference.schema.field(name)
        (values,) = Tally.of([batch.stored(name)]).keys
        if kind_of(field) is Kind.NUMBER and has_fractions(values):
            if values.null_count:
                columns.append(name)
        elif kind_of(field) is Kind.TIME or 1 < len(values) < len(reference):
            columns.append(name)
    return columns


def groups_in_sample(
    rows: pa.Table,
    names: Sequence[str],
    detector: Detector,
    target: str,
    outlier_weight: float = 1.0,
) -> Subgroups:
    """Score `rows`, and find the subgroups among those that have a finite residual."""
    residuals = detector.residuals(Batch.of(rows, rows.schema), target)
    scored = np.flatnonzero(np.isfinite(residuals.values))
    batch, classes = Batch.of(rows, rows.schema).take(scored), detector.origin is None
    return find_groups(
        batch, names, residuals.take(scored), detector.threshold, classes, outlier_weight
    )


def remove_group_offsets(
    reference: pa.Table, names: Sequence[str], detector: Detector, target: str
) -> Detector:
    """Subtract each subgroup's offset from the reference targets of a nearest-neighbour model.

    Otherwise a row outside a large subgroup is an outlier when most of its neighbours are inside.
    """
    model = detector.model
    if not isinstance(model, Neighbours) or model.scale is None:
        return detector
    batch = Batch.of(reference, reference.schema)
    parts, offsets = ConditionMatcher(batch), np.zeros(len(reference))
    for group in reversed(groups_in_sample(reference, names, detector, target).groups):
        if abs(group.centre) > detector.threshold * model.scale:
            offsets[parts.matching(group.conditions, np.arange(len(reference)))] = group.centre
    offsets = offsets[~np.isnan(detector.target_values(batch, target))]
    return replace(detector, model=replace(model, targets=model.targets - offsets))


def groups_in_dataset(
    dataset: Dataset,
    starts: np.ndarray,
    labelled_rows: int,
    reference: pa.Table,
    names: Sequence[str],
    detector: Detector,
    target: str,
    random_state: Any,
) -> Subgroups:
    """Find the subgroups in a case-control sample of `dataset`, which takes one pass.

    The sample reveals subgroups that are too small to show in `reference`.
    """
    columns = list(dict.fromkeys([*detector.model.names, *names, target]))
    row_bytes = reference.select(columns).nbytes / len(reference)
    size = max(min(_SAMPLE_ROWS, _SAMPLE_BYTES // row_bytes), len(reference))
    outliers = np.count_nonzero(detector.detect(Batch.of(reference, reference.schema), target)[1])
    # An upper estimate of the outlier share. The 3 keeps it positive if the reference has none.
    max_outlier_share = min((outliers + 3) / len(reference), 1)
    controls = min(size / labelled_rows, 1)
    cases = max(
        min(controls / max_outlier_share / 2, _MAX_SCORED_ROWS / labelled_rows, 1), controls
    )
    keys = RandomKeys.of(dataset.schema, random_state, "groups")
    step = _CaseControl(detector, target, columns, keys, cases, controls)
    return groups_in_sample(
        Mapped(dataset, step, starts).to_arrow(), names, detector, target, controls / cases
    )


class _CaseControl(Step):
    """Samples the outliers at the rate `cases`, and the other scored rows at `controls`."""

    keeps_rows = False

    def __init__(
        self,
        detector: Detector,
        target: str,
        columns: Sequence[str],
        keys: RandomKeys,
        cases: float,
        controls: float,
    ) -> None:
        self.detector, self.target, self.columns, self.keys = detector, target, columns, keys
        self.cases, self.controls = key_at(cases), key_at(controls)
        self.reads = [*detector.model.names, target]

    def output(self, schema: pa.Schema) -> pa.Schema:
        return subschema(schema, self.columns)

    def edit(self, batch: Batch, state: Any) -> Edit:
        keys = self.keys.of_rows(batch)
        rows = np.flatnonzero(keys <= self.cases)
        if len(rows) == 0:
            return Edit(rows)
        scores, outliers = self.detector.detect(batch.take(rows), self.target)
        return Edit(rows[np.isfinite(scores) & (outliers | (keys[rows] <= self.controls))])
