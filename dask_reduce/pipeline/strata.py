"""How the main job groups rows by their target, and shares its sample among the groups."""

import numpy as np
import pyarrow as pa

from dask_reduce.base.targets import MAX_CLASSES, is_continuous, require_classes
from dask_reduce.cases.stratified import quotas_for
from dask_reduce.core.groups import By
from dask_reduce.errors import LimitError
from dask_reduce.features.target import target_bins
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


def labelled_quotas(n_rows: int, least: int, strata: Groups) -> np.ndarray:
    """Proportional quotas that lose no class, and none for the rows without a target."""
    sizes = strata.rows.copy()
    if strata.keys:
        sizes[strata.keys[0].is_null().to_numpy(zero_copy_only=False)] = 0
    return quotas_for(strata, sizes, min(n_rows, sizes.sum()), least)
