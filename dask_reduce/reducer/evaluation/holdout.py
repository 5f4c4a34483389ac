"""Split rows into training, validation and test rows, without coordination between tasks.

Each row gets a position from 0 to 1: its hash position, or the quantile of its time. A fold is a
range of positions. Rows that are not independent form one unit and share a position: the rows of a
group, or the duplicates of a row. Read `Holdout.locate` first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dask_reduce.core.hashing import hash_combine
from dask_reduce.core.jit import as_readonly
from dask_reduce.errors import DataError
from dask_reduce.models.inputs import Examples, Input, InputArrays

FOLDS = 5
#: The search takes enough folds to have this many rows, and this many outside the largest class.
_SEARCH_ROWS, _SEARCH_MINORITY = 18_000, 500
#: A mean over many classes varies less, so fewer rows suffice if each class has this many.
_FEW_CLASSES, _SEARCH_CLASS_ROWS = 4, 100
#: In a single split, the validation set and the test set each have about this many rows.
SCORED_ROWS = 200_000
_MIN_SHARE, _MAX_SHARE = 0.05, 0.15
_TIME_BLOCKS, _TIME_STEPS = 20, 4000
#: Equal rows beyond this share of a table are a common combination of values, not duplicates.
_COMMON_SHARE, _MIN_COMMON = 0.005, 30
_MIN_PAIRS = 30
#: Duplicates may differ in this many inputs. If more than this share of the rows repeat, the equal
#: rows are not taken for duplicates.
_MAX_BOOKKEEPING, _MAX_COPIED = 3, 0.95

Range = tuple[float, float]


@dataclass(frozen=True)
class Fold:
    """One split of the rows, as ranges of positions."""

    #: The positions of the rows that are scored, and of those that models must not train on.
    scored: Range
    withheld: Range


def inside(positions: np.ndarray, limits: Range) -> np.ndarray:
    """Whether each position lies in a half-open range."""
    return (positions >= limits[0]) & (positions < limits[1])


@dataclass(frozen=True)
class Folds:
    #: The folds that guide the search.
    validation: tuple[Fold, ...]
    #: The folds that test the chosen recipe, added one at a time. A small table has none.
    test: tuple[Fold, ...]

    @classmethod
    def cross_validation(cls, counts: np.ndarray) -> Self:
        """Five folds, of which the search takes as many as it needs. The others are for the test.

        `counts` has the rows of each class, or those of the table for a number target.
        """
        rows, classes = counts.sum(), len(counts)
        ranges = [(i / FOLDS, (i + 1) / FOLDS) for i in range(FOLDS)]
        folds = tuple(Fold(each, each) for each in ranges)
        needed = max(_SEARCH_ROWS / max(classes / _FEW_CLASSES, 1), _SEARCH_CLASS_ROWS * classes)
        minority = rows - counts.max() if classes > 1 else rows
        wanted = FOLDS * max(needed / rows, _SEARCH_MINORITY / minority)
        searched = int(np.ceil(wanted)) if wanted <= 2 else FOLDS
        return cls(folds[:searched], folds[searched:])

    @classmethod
    def single_split(cls, rows: int) -> Self:
        """One training set. The last positions test, and those before them validate."""
        share = float(np.clip(SCORED_ROWS / rows, _MIN_SHARE, _MAX_SHARE))
        first, second = 1 - 2 * share, 1 - share
        return cls((Fold((first, second), (first, 1)),), (Fold((second, 1), (first, 1)),))

    @property
    def is_cross_validation(self) -> bool:
        return self.validation[0].scored == self.validation[0].withheld

    @property
    def training_share(self) -> float:
        """The share of the rows that a model trains on."""
        low, high = self.validation[0].withheld
        return 1 - (high - low)


def share_of(folds: Sequence[Fold]) -> float:
    """The share of the rows that these folds score."""
    return sum(fold.scored[1] - fold.scored[0] for fold in folds)


@dataclass(frozen=True)
class Holdout:
    """The rule that gives each row its unit and its position."""

    #: Rows that are equal on these inputs are one unit. With no inputs, each row is a unit.
    identity: tuple[Input, ...]
    seed: int
    #: The hashes of combinations so common that their rows are units of their own.
    common: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    #: With a time column: that input, some ascending values, and the share of rows before each.
    time: tuple[Input, np.ndarray, np.ndarray] | None = None

    #: The column whose groups are the units.
    group: str | None = None

    @classmethod
    def by_group(cls, group: Input, sample: Examples, seed: int) -> Self:
        """Keep the rows of each group together."""
        _require_values(group, len(np.unique(sample.columns[group])))
        return cls((group,), seed, group=group.column)

    @classmethod
    def by_rows(cls, identity: Sequence[Input], sample: Examples, rows: int, seed: int) -> Self:
        """Keep duplicate rows together, unless unrelated rows are often equal too.

        In such a table, holding out whole combinations of values would make the test harder than
        real use. `sample` is a uniform sample of the table's `rows`.
        """
        independent_rows = cls((), seed)
        if not identity:
            return independent_rows
        identity = _without_bookkeeping(identity, sample, seed)
        hashes = row_hashes(identity, sample.columns, seed)
        distinct, counts = np.unique(hashes, return_counts=True)
        common = distinct[counts >= max(_COMMON_SHARE * len(sample), _MIN_COMMON)]
        rest = np.flatnonzero(~np.isin(hashes, common))
        first, second = _equal_pairs(hashes[rest])
        # The expected number of pairs in the sample, if every row of the table had one duplicate.
        many = len(rest) * len(sample) / rows / 2
        if len(first) >= max(_MIN_PAIRS, many) and not _labels_agree(
            sample.target[rest], first, second
        ):
            return independent_rows
        return cls(tuple(identity), seed, common)

    def by_time(self, time: Input, sample: Examples) -> Self:
        """Position the same units by their time. Rows without a time are always training rows."""
        values = sample.columns[time]
        values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        _require_values(time, len(values))
        every = slice(None, None, len(values) // _TIME_STEPS + 1)
        before = (counts.cumsum() - counts / 2) / counts.sum()
        return replace(self, time=(time, values[every], before[every]))

    @property
    def description(self) -> str:
        if self.time is not None:
            return f"the latest rows by {self.time[0].column}"
        if self.group is not None:
            return f"whole groups of {self.group}, at random"
        return "rows at random, each with its copies" if self.identity else "rows at random"

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (*self.identity, self.time[0]) if self.time else self.identity

    def locate(self, columns: InputArrays, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's unit and position. `keys` has a distinct random key for each row."""
        hashes = np.full(len(keys), self.seed, np.uint64)
        hash_combine(hashes, as_readonly(keys))
        if self.identity:
            shared = row_hashes(self.identity, columns, self.seed)
            hashes = np.where(np.isin(shared, self.common), hashes, shared)
        units = hashes.astype(np.uint32)
        if self.time is None:
            return units, (hashes >> np.uint64(40)).astype(np.float32) / 2**24
        time, values, before = self.time
        steps = np.maximum(values.searchsorted(columns[time], "right") - 1, 0)
        return units, np.where(np.isnan(columns[time]), 0, before[steps]).astype(np.float32)

    def independent_groups(self, units: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The clusters for an interval: blocks of time if there are enough, or the units."""
        if self.time is None or len(np.unique(positions)) < _TIME_BLOCKS:
            return units
        return (
            (positions - positions.min()) / (np.ptp(positions) or 1) * (_TIME_BLOCKS - 0.01)
        ).astype(int)


def _equal_pairs(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row whose hash occurs again, and the row of its next occurrence."""
    order = hashes.argsort(kind="stable")
    equal = np.flatnonzero(hashes[order[1:]] == hashes[order[:-1]])
    return order[equal], order[equal + 1]


def _labels_agree(target: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether pairs of rows share their label far more often than chance, as duplicates do."""
    by_chance = np.mean(target != np.random.default_rng(0).permutation(target))
    return bool(np.mean(target[first] != target[second]) <= by_chance / 4)


def _without_bookkeeping(inputs: Sequence[Input], sample: Examples, seed: int) -> Sequence[Input]:
    """Leave out the few inputs in which duplicates differ, such as the time of loading.

    By the pigeonhole principle, one of several disjoint subsets has no such input. The rows that
    are equal on that subset then show which inputs differ.
    """
    subsets = _MAX_BOOKKEEPING + 1
    most = min(_MAX_BOOKKEEPING, (len(inputs) - 1) // 2)
    for start in range(subsets) if most else ():
        if not (subset := inputs[start::subsets]):
            break
        first, second = _equal_pairs(row_hashes(subset, sample.columns, seed))
        if not _MIN_PAIRS <= len(first) <= _MAX_COPIED * len(sample):
            continue
        words = (sample.columns[key].view(np.uint32) for key in inputs)
        differs = np.array([each[first] != each[second] for each in words])
        near = differs.sum(axis=0) <= most
        varying = differs[:, near].sum(axis=1) > near.sum() / 10
        are_copies = near.mean() > 0.5 and _labels_agree(sample.target, first[near], second[near])
        if are_copies and 0 < varying.sum() <= most:
            return [key for key, varies in zip(inputs, varying, strict=True) if not varies]
    return inputs


def row_hashes(inputs: Sequence[Input], columns: InputArrays, seed: int) -> np.ndarray:
    """Hash each row's values of these inputs to 64 bits."""
    hashes = np.full(len(columns[inputs[0]]), seed, np.uint64)
    for key in inputs:
        values = columns[key]
        hash_combine(
            hashes, as_readonly((values + values.dtype.type(0)).view(np.uint32))
        )  # -0.0 is 0.0
    return hashes


def _require_values(key: Input, distinct: int) -> None:
    if distinct < 3:
        raise DataError(
            f"Column {key.column!r} has too few values to hold some out. Choose another."
        )
