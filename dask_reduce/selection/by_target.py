"""One read against a target that may turn out to hold classes, or a measurement."""

from collections.abc import Mapping
from typing import Any, Self

import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.base.target import MAX_CLASSES, Target, never_discrete
from dask_reduce.binning.representatives import equal_count_cuts
from dask_reduce.core.batch import Batch, Request
from dask_reduce.core.dtypes import ORDERED, Kind, kind_of, require
from dask_reduce.core.grouping import By, Keys, Tally
from dask_reduce.core.params import one_of, require_rows
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize_later
from dask_reduce.summaries.bin_totals import ByBins
from dask_reduce.summaries.summary import Groups, Summary, held_columns, update_together
from dask_reduce.summaries.weighted_points import Points

TARGET_BINS = 10
#: Rows without a target are a group too.
MOST_GROUPS = MAX_CLASSES + 1
_GLANCE = 4096  # rows; a measurement mostly shows itself in so few


def possible_types(
    schema: pa.Schema, name: str, target_type: str, measured: tuple[Kind, ...] = ORDERED
) -> tuple[bool, bool]:
    """Whether the target may hold classes, and whether it may be a measurement."""
    if one_of("target_type", target_type, ("auto", "classes", "numbers")) == "numbers":
        require(schema, name, measured)
        return False, True
    return True, target_type == "auto" and kind_of(schema.field(name)) in measured


def target_bins(field: pa.Field, points: Points, bins: int = TARGET_BINS) -> ByBins:
    """Bins of equal count, which stand in for the classes of a measurement."""
    cuts = tuple(equal_count_cuts(points, bins).tolist())
    return ByBins((field.name,), cuts, getattr(field.type, "unit", None))


class ByTarget(Summary):
    """Summaries for a target of classes, for a measurement, and for either; None rules one out.

    Only the values tell class numbers from a measurement, so both sets are filled. Those for
    classes are given up once there are more than `most` values.
    """

    is_wrapper = True

    def __init__(
        self,
        name: str,
        classes: Mapping[str, Any] | None,
        numbers: Mapping[str, Any] | None,
        either: Mapping[str, Any] | None = None,
        most: int = MAX_CLASSES,
    ) -> None:
        self.name, self.most = name, most
        self.classes, self.numbers, self.either = classes, numbers, either or {}
        self.groups = Groups(By((name,)), MOST_GROUPS * (1 if numbers is None else 2))
        self.rows = 0

    def _summaries(self) -> list[Summary]:
        return [
            s for set_ in (self.classes, self.numbers, self.either) for s in (set_ or {}).values()
        ]

    def bind(self, schema: pa.Schema) -> None:
        for summary in self._summaries():
            summary.bind(schema)
        names = [name for summary in self._summaries() for name in summary.columns]
        self.columns = list(dict.fromkeys([self.name, *names]))

    def summarize(self, dataset: Dataset) -> Delayed:
        """This summary, filled, as a tuple of one. It holds no more columns than its parts do."""
        self.bind(dataset.schema)
        held = min(len(self.columns), len(held_columns(self._summaries())) + 1)
        return summarize_later(dataset, Request(tuple(self.columns), held), (self,), "summarize")

    def update(self, batch: Batch) -> None:
        self.rows += batch.num_rows
        if self.classes is not None and self.numbers is not None:
            self._check(Tally.of([batch.stored(self.name)[:_GLANCE]]).keys)
        if self.classes is not None:
            tally = self.groups.by.tally(batch)
            self._count(tally.keys, tally.counts)
        update_together(self._summaries(), batch)

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        if other.classes is None:
            self.classes = None
        elif self.classes is not None and other.rows:
            self._count(other.groups.keys, other.groups.rows)
        for mine, theirs in (
            (self.classes, other.classes),
            (self.numbers, other.numbers),
            (self.either, other.either),
        ):
            if mine and theirs:
                for key, summary in mine.items():
                    summary.merge(theirs[key])

    def _count(self, keys: Keys, rows: Any) -> None:
        self._check(keys)
        if self.classes is not None:
            self.groups.add(keys, rows)
            self._check(self.groups.keys)

    def _check(self, keys: Keys) -> None:
        values = keys[0].drop_null()
        if self.numbers is not None and (len(values) > self.most or never_discrete(values)):
            self.classes = None

    def is_measured(self, ordered: bool = False) -> bool:
        """Whether the target is a measurement; `ordered`, to a method that uses its order."""
        require_rows(self.rows)
        if self.classes is None:
            return True
        target = Target.of_groups(self.groups)
        target.require_variation()
        if self.numbers is not None and not (target.has_classes if ordered else target.is_discrete):
            return True
        target.require_discrete()
        return False


def settling(
    types: tuple[bool, bool], name: str, summaries: Mapping[str, Any], most: int = MAX_CLASSES
) -> ByTarget:
    """Summaries that suit any target, in a read that settles among its `possible_types`."""
    return ByTarget(name, {} if types[0] else None, {} if types[1] else None, summaries, most)
