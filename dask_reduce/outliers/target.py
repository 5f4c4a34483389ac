"""The target's classes, as labels that a plan can hold and as codes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.base.targets import MAX_CLASSES, class_slots, is_continuous
from dask_reduce.core.columns import Kind, kind_of
from dask_reduce.core.groups import By, Tally
from dask_reduce.summaries.base import Groups

_FEW_VALUES = 20
#: The code of a class that the reference sample lacks.
_UNSEEN = -1


def holds_classes(values: pa.Array) -> bool:
    """Whether a target without nulls holds categories, or a few numbers that repeat."""
    if kind_of(pa.field("", values.type)) is not Kind.NUMBER:
        return True
    (distinct,) = Tally.of([values]).keys
    few = len(distinct) <= min(_FEW_VALUES, len(values) // 2)
    return few and not is_continuous(distinct, len(values))


def may_be_codes(values: pa.Array) -> bool:
    """Whether numbers repeat enough to be the names of classes, though they are many."""
    (distinct,) = Tally.of([values]).keys
    return len(distinct) <= MAX_CLASSES and not is_continuous(distinct, len(values))


def classes_of(values: pa.Array, name: str) -> list[Any]:
    """The classes in order. There may be one only, since a sample can miss a rare class."""
    tally, groups = Tally.of([values]), Groups(By((name,)))
    groups.add(tally.keys, tally.counts)
    return _labels(groups.keys[0].take(class_slots(groups, allow_one=True)))


def _labels(values: pa.Array) -> list[Any]:
    """Classes as values that JSON holds exactly: numbers, flags or text."""
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.string())
    labels = values.to_pylist()
    if pa.types.is_decimal(values.type):
        return [x if x is None else int(x) if x == int(x) else float(x) for x in labels]
    return [x if _fits_json(x) else str(x) for x in labels]


def _fits_json(value: Any) -> bool:
    return value is None or (
        isinstance(value, (int, float, str)) and value not in (np.inf, -np.inf)
    )


def class_codes(values: pa.Array, classes: Sequence[Any]) -> np.ndarray:
    """Each value's position in `classes`, as a float; NaN for null."""
    tally = Tally.of([values])
    known = {label: code for code, label in enumerate(classes)} | {None: np.nan}
    codes = [known.get(label, _UNSEEN) for label in _labels(tally.keys[0])]
    return np.array(codes, float)[tally.codes]
