"""How the main job groups rows by their target, and shares its sample among the groups."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dask_reduce.base.targets import MAX_CLASSES, is_continuous, require_classes
from dask_reduce.cases.drawing import Census
from dask_reduce.cases.stratified import quotas_for
from dask_reduce.core.groups import By
from dask_reduce.errors import LimitError
from dask_reduce.features.target import target_bins
from dask_reduce.graph.dataset import Dataset
from dask_reduce.summaries.base import Groups
from dask_reduce.summaries.profile import ColumnProfile

_MOST_NUMBERED_CLASSES = 256


def strata_of(target: ColumnProfile, rows: int) -> tuple[By, int]:
    """The target's classes or, if it is a measurement, its deciles; and how many there are."""
    name = target.field.name
    points = target.distribution.points() if target.distribution else None
    distinct = target.sizes(rows, points)["distinct"]
    require_classes(name, distinct)
    if points is None:
        assert target.counts
        if distinct > MAX_CLASSES or is_continuous(target.counts.keys[0], rows):
            raise LimitError(
                f"The target {name!r} has {distinct:,} distinct values in {rows:,} rows, too many "
                "for classes. Choose another target."
            )
    elif distinct > _MOST_NUMBERED_CLASSES or is_continuous(pa.array(points.values), rows):
        bins = target_bins(target.field, points)
        return bins, len(bins.cuts) + 1
    return By((name,)), distinct


@dataclass(frozen=True)
class Strata:
    """What a fitted reducer keeps of its strata."""

    #: None after a fit to a target array, since other rows then have no known target.
    by: By | None
    #: The floor for each stratum in a sample.
    least: int
    #: The fitted table's rows, and its fingerprint. A plan holds neither.
    census: Census | None = None
    fingerprint: str | None = None

    def quotas(self, n_rows: int) -> Callable[[Groups], np.ndarray]:
        return functools.partial(_labelled_quotas, n_rows, self.least)

    def census_of(self, dataset: Dataset) -> Census | None:
        """The fit's census, if it is of this very table."""
        same = self.fingerprint is not None and self.fingerprint == dataset.fingerprint
        return self.census if same else None


def _labelled_quotas(n_rows: int, least: int, strata: Groups) -> np.ndarray:
    """Proportional quotas that lose no class, and none for the rows without a target."""
    sizes = strata.rows.copy()
    if strata.keys:
        sizes[strata.keys[0].is_null().to_numpy(zero_copy_only=False)] = 0
    return quotas_for(strata, sizes, min(n_rows, sizes.sum()), least)
