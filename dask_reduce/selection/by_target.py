"""Summaries for a target whose type, classes or numbers, is only known once it has been read.

`ByTarget` fills the summaries for both types in one pass, so that deciding costs no extra pass.
"""

from collections.abc import Mapping
from typing import Any, Self

import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.base.target import MAX_CLASSES, Target, never_discrete
from dask_reduce.binning.representatives import equal_count_cuts
from dask_reduce.core.batch import Batch, ReadRequest
from dask_reduce.core.dtypes import ORDERED, Kind, kind_of, require_columns
from dask_reduce.core.grouping import GroupBy, GroupKeys, Tally
from dask_reduce.core.params import check_choice, require_rows
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize_bound
from dask_reduce.summaries.bin_totals import ByBins
from dask_reduce.summaries.summary import Groups, Summary, retained_columns, update_together
from dask_reduce.summaries.weighted_points import WeightedPoints

TARGET_BINS = 10
#: One group for each class, and one for the rows without a target.
MAX_TARGET_GROUPS = MAX_CLASSES + 1
#: The first rows of a batch are checked alone, since they usually rule out classes cheaply.
_PROBE_ROWS = 4096


def possible_types(
    schema: pa.Schema, name: str, target_type: str, numeric_kinds: tuple[Kind, ...] = ORDERED
) -> tuple[bool, bool]:
    """Whether the target may hold classes, and whether it may be numeric, from its dtype alone."""
    if check_choice("target_type", target_type, ("auto", "classes", "numbers")) == "numbers":
        require_columns(schema, name, numeric_kinds)
        return False, True
    return True, target_type == "auto" and kind_of(schema.field(name)) in numeric_kinds


def target_bins(field: pa.Field, points: WeightedPoints, bins: int = TARGET_BINS) -> ByBins:
    """Equal-count bins of a numeric target, for methods that need classes."""
    cuts = tuple(equal_count_cuts(points, bins).tolist())
    return ByBins((field.name,), cuts, getattr(field.type, "unit", None))


class ByTarget(Summary):
    """Three sets of named summaries: for a class target, for a numeric target, and for either.

    None in place of a set rules out that type of target. Only the values distinguish class codes
    from a numeric target, so both sets are filled. The set for classes is dropped once the target
    has more than `max_classes` distinct values.
    """

    is_wrapper = True

    def __init__(
        self,
        name: str,
        classes: Mapping[str, Any] | None,
        numbers: Mapping[str, Any] | None,
        either: Mapping[str, Any] | None = None,
        max_classes: int = MAX_CLASSES,
    ) -> None:
        self.name, self.max_classes = name, max_classes
        self.classes, self.numbers, self.either = classes, numbers, either or {}
        self.groups = Groups(GroupBy((name,)), MAX_TARGET_GROUPS * (1 if numbers is None else 2))
        self.rows = 0

    def _summaries(self) -> list[Summary]:
        return [
            s for named in (self.classes, self.numbers, self.either) for s in (named or {}).values()
        ]

    def bind(self, schema: pa.Schema) -> None:
        for summary in self._summaries():
            summary.bind(schema)
        names = [name for summary in self._summaries() for name in summary.columns]
        self.columns = list(dict.fromkeys([self.name, *names]))

    def summarize(self, dataset: Dataset) -> Delayed:
        """Lazily fill this summary, as a tuple of one, decoding few columns at a time."""
        self.bind(dataset.schema)
        held = min(len(self.columns), len(retained_columns(self._summaries())) + 1)
        return summarize_bound(
            dataset, ReadRequest(tuple(self.columns), held), (self,), "summarize"
        )

    def update(self, batch: Batch) -> None:
        self.rows += batch.num_rows
        if self.classes is not None and self.numbers is not None:
            self._rule_out_classes(Tally.of([batch.stored(self.name)[:_PROBE_ROWS]]).keys)
        if self.classes is not None:
            tally = self.groups.by.tally(batch)
            self._count_classes(tally.keys, tally.counts)
        update_together(self._summaries(), batch)

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        if other.classes is None:
            self.classes = None
        elif self.classes is not None and other.rows:
            self._count_classes(other.groups.keys, other.groups.rows)
        for mine, theirs in (
            (self.classes, other.classes),
            (self.numbers, other.numbers),
            (self.either, other.either),
        ):
            if mine and theirs:
                for key, summary in mine.items():
                    summary.merge(theirs[key])

    def _count_classes(self, keys: GroupKeys, rows: Any) -> None:
        self._rule_out_classes(keys)
        if self.classes is not None:
            self.groups.add(keys, rows)
            self._rule_out_classes(self.groups.keys)

    def _rule_out_classes(self, keys: GroupKeys) -> None:
        """Drop the summaries for classes if these target values cannot be classes."""
        values = keys[0].drop_null()
        if self.numbers is not None and (len(values) > self.max_classes or never_discrete(values)):
            self.classes = None

    def is_numeric(self, ordered: bool = False) -> bool:
        """Whether to treat the target as numeric, and not as classes.

        `ordered` says that the method can use the target's order, and so prefers numbers.
        """
        require_rows(self.rows)
        if self.classes is None:
            return True
        target = Target.of_groups(self.groups)
        target.require_variation()
        if self.numbers is not None and not (target.has_classes if ordered else target.is_discrete):
            return True
        target.require_discrete()
        return False


def for_any_target(
    types: tuple[bool, bool],
    name: str,
    summaries: Mapping[str, Any],
    max_classes: int = MAX_CLASSES,
) -> ByTarget:
    """A `ByTarget` whose summaries suit any target, and which decides between `possible_types`."""
    classes, numbers = types
    return ByTarget(name, {} if classes else None, {} if numbers else None, summaries, max_classes)
