"""What the main job does with each column, and why."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.core.columns import as_names, unknown_column
from dask_reduce.core.jit import frozen
from dask_reduce.pipeline.survey import may_identify
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.points import Points, water_level
from dask_reduce.summaries.profile import ColumnProfile

_IDENTIFIER_SHARE = 0.95
_LEAST_EVIDENCE = 20  # rows; fewer can be all distinct, or in line, by chance
_LEAST_CORRELATION = 0.995
_LEAST_COVERAGE = 0.99
_TIE_PARTS = 50  # no one value counts for more than this part of a column


@dataclass(frozen=True)
class Fate:
    #: "dropped", "binned" or "kept".
    action: str
    #: A fixed word or two, for programs.
    reason: str
    #: The evidence, for people.
    detail: str = ""
    #: The column that stands in for a redundant one.
    substitute: str | None = None


def matching(schema: pa.Schema, patterns: Any) -> set[str]:
    """The columns that names or glob patterns stand for. One that matches nothing is a typo."""
    found = set()
    for pattern in as_names(patterns):
        names = (
            [pattern]
            if pattern in schema.names
            else [name for name in schema.names if fnmatch.fnmatchcase(name, pattern)]
        )
        if not names:
            raise unknown_column(pattern, schema.names)
        found.update(names)
    return found


def uninformative(column: ColumnProfile, points: Points | None, rows: int) -> Fate | None:
    """The fate of a constant or identifier-like column."""
    sizes = column.sizes(rows, points)
    count, distinct = sizes["count"], sizes["distinct"]
    if sizes["nulls"] == rows:
        return Fate("dropped", "constant", "all null")
    # One value beside nulls is a flag, and so not constant.
    if distinct == 1 and count == rows:
        return Fate("dropped", "constant", "one value")
    if (
        may_identify(column.field)
        and count >= _LEAST_EVIDENCE
        and distinct >= _IDENTIFIER_SHARE * count
    ):
        about = "" if sizes["exact"] else "about "
        return Fate("dropped", "identifier", f"{about}{distinct:,} distinct in {count:,} values")
    return None


def redundant(
    products: CrossProducts, names: Sequence[str], points: Mapping[str, Points]
) -> dict[str, Fate]:
    """Those of `names` that an earlier or more complete one of them predicts almost exactly."""
    position = {name: i for i, name in enumerate(products.columns)}
    pairs, correlation = products.expanded(), products.correlation()
    counts = pairs.counts.diagonal()
    survivors = np.zeros(len(counts), np.bool_)
    fates = {}
    for name in sorted(filter(position.__contains__, names), key=lambda n: -counts[position[n]]):
        i = position[name]
        shared = pairs.counts[i]
        strength = np.nan_to_num(np.abs(correlation[i]))
        # Where only one of the two is null, that gap may itself tell something.
        covers = shared >= np.maximum(_LEAST_EVIDENCE, _LEAST_COVERAGE * counts)
        candidates = survivors & covers & (strength >= _LEAST_CORRELATION)
        if candidates.any():
            j = np.where(candidates, strength, 0).argmax()
            unexplained = (1 - strength[j] ** 2) * pairs.squares[i, j] / shared[j]
            if unexplained <= (1 - _LEAST_CORRELATION**2) * _bulk_spread(points[name]) ** 2:
                other = products.columns[j]
                detail = f"correlation {correlation[i, j]:.4f} with {other}"
                fates[name] = Fate("dropped", "redundant", detail, other)
                continue
        survivors[i] = True
    return fates


def _bulk_spread(points: Points) -> float:
    """A generous spread that extreme values cannot inflate, however often one of them occurs.

    Two unrelated columns that share a code such as 999999 correlate almost perfectly. Beside
    this spread, what one leaves unexplained of the other is still large.
    """
    values, weights = points.values.astype(np.float64), points.weights.astype(np.float64)
    if len(values) < 2:
        return 0.0
    level = water_level(frozen(weights), _TIE_PARTS) if len(values) > _TIE_PARTS else 1
    running = np.cumsum(np.minimum(weights, level))
    # The shortest range that holds half of the weight, and at least two values.
    ends = running.searchsorted(np.r_[0, running[:-1]] + running[-1] / 2)
    ends = np.maximum(ends, np.arange(len(ends)) + 1)
    starts = np.flatnonzero(ends < len(values))
    return min(2 * float((values[ends[starts]] - values[starts]).min()), 1e150)
