"""The bounded sample that a search works on, and its training, validation and test rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.base.labelled import labelled_rows
from dask_reduce.cases.keys import RandomKeys, key_at
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.columns import subset
from dask_reduce.core.groups import By, Tally
from dask_reduce.core.numbers import on_axis, present
from dask_reduce.errors import DataError
from dask_reduce.graph.dataset import concatenate
from dask_reduce.pipeline.learner import MANY_CLASSES
from dask_reduce.summaries.base import Summary

#: The most values that the baseline trains on: 400 MB of them.
MAX_CELLS = 50_000_000
#: The share for validation, and the same again for the test; less if the baseline is then full.
_HELD_OUT = 0.2
#: The sample's size, as a multiple of the baseline's.
_BESIDE = 1.3
_RARE_SHARE = 0.05
_TIME_BLOCKS = 20
LEAST_HELD_OUT = 100


def least_per_class(rows: int, classes: int) -> int:
    """The floor for each class in a sample. Together the floors are a twentieth of it."""
    return max(1, int(_RARE_SHARE * rows / max(classes - 1, 1)))


class WorkingSample(Summary):
    """Each row that has a target, with its class's chance. It needs a `numbered` dataset.

    `asked` is the most rows that a model may train on, and `width` counts the features.
    """

    def __init__(
        self,
        columns: Sequence[str],
        target: str | None,
        keys: RandomKeys,
        asked: int,
        width: int,
        rows: int,
        class_rows: Mapping[Any, int],
    ) -> None:
        self.columns, self.target, self.keys = list(dict.fromkeys(columns)), target, keys
        self.baseline_rows = _baseline_size(asked, width, len(class_rows))
        # Very many classes shrink the baseline, but need the held-out rows no less.
        roomy = _baseline_size(asked, width, min(len(class_rows), MANY_CLASSES))
        wanted = min(roomy, 4 * self.baseline_rows) * _BESIDE
        least = least_per_class(int(wanted), len(class_rows))
        self.chance = min(wanted / rows, 1.0)
        self.rare = {
            c: min(least / n, 1.0) for c, n in class_rows.items() if least > n * self.chance
        }
        self.runs: list[tuple[pa.Table, np.ndarray, np.ndarray]] = []

    def bind(self, schema: pa.Schema) -> None:
        self.schema = subset(schema, self.columns)

    def update(self, batch: Batch) -> None:
        keys, chances, codes = self.keys.of_rows(batch), np.array([self.chance]), np.zeros(1, int)
        if self.rare and self.target is not None:
            tally = By((self.target,)).tally(batch)
            chances = np.array([self.rare.get(c, self.chance) for c in tally.keys[0].to_pylist()])
            codes = tally.codes
        rows = np.flatnonzero(keys <= key_at(chances)[codes])
        if (labelled := labelled_rows(batch, self.target)) is not None:
            rows = np.intersect1d(rows, labelled, assume_unique=True)
        if len(rows):
            weights = 1 / np.broadcast_to(chances[codes], len(keys))[rows]
            self.runs.append((batch.take(rows).to_arrow(self.columns), keys[rows], weights))

    def merge(self, other: Self) -> None:
        self.runs = [*self.runs, *other.runs]

    def result(self) -> "Working":
        """This empties the summary, so that each column's pieces are freed once they are joined."""
        keys, weights = (np.concatenate([run[i] for run in self.runs] or [[]]) for i in (1, 2))
        pieces = concatenate(self.schema, *(run[0] for run in self.runs)).columns[::-1]
        self.runs = []
        columns = [one_chunk(pieces.pop()) for _ in self.columns]
        return Working(pa.table(columns, self.columns), keys, weights, self.baseline_rows)


@dataclass(frozen=True)
class Working:
    """Rows in the table's order, each with its key in the output's sample, and its weight."""

    table: pa.Table
    keys: np.ndarray
    weights: np.ndarray
    baseline_rows: int

    def column(self, name: str) -> pa.Array:
        return one_chunk(self.table.column(name))


@dataclass(frozen=True)
class Held:
    """Some held-out rows. If they are not independent, `units` numbers the groups that are."""

    rows: np.ndarray
    units: np.ndarray | None = None


@dataclass(frozen=True)
class Holdout:
    training: np.ndarray
    validation: Held
    test: Held
    described: str

    @property
    def shortage(self) -> str:
        """Why these rows are too few to measure a loss, if they are."""
        sizes = len(self.training), len(self.validation.rows), len(self.test.rows)
        if min(sizes) >= LEAST_HELD_OUT:
            return ""
        return (
            "the rows are too few to hold some out ({:,} to train, {:,} to validate and {:,} to "
            "test, where each needs {})".format(*sizes, LEAST_HELD_OUT)
        )

    @classmethod
    def of(
        cls, sample: Working, strata: np.ndarray, group: str | None, time: str | None, seed: int
    ) -> Self:
        """Each row gets a place from 0 to 1. The last ones test, and those before validate."""
        rows, rng = len(strata), np.random.default_rng([seed, 1])
        spare = (1 - sample.baseline_rows / max(rows, 1)) / 2
        share = _HELD_OUT if spare < _HELD_OUT / 2 else min(spare * 0.99, _HELD_OUT)
        units, described = None, "rows at random"
        if group is not None:
            tally = Tally.of([sample.column(group)])
            firsts = np.unique(tally.codes, return_index=True)[1]  # the same for any encoding
            units = rng.permutation(len(firsts))[firsts.argsort().argsort()][tally.codes]
            places, described = _places(units), f"whole groups of {group}, at random"
        elif time is not None:
            values, valid = on_axis(sample.column(time))
            known = given if len(given := present(values, valid)) else np.ones(rows, np.bool_)
            places, described = np.zeros(rows), f"the latest rows by {time}"
            places[known] = _places(values[known])
            units = (places * _TIME_BLOCKS / share).astype(np.int64)
        else:
            places = np.empty(rows)
            for members in np.split(strata.argsort(kind="stable"), np.bincount(strata).cumsum()):
                places[rng.permutation(members)] = _places(members)
        parts = np.digitize(places, [1 - 2 * share, 1 - share])
        training, *held = (np.flatnonzero(parts == part) for part in range(3))
        if units is not None and rows > LEAST_HELD_OUT and not all(map(len, held)):
            raise DataError(
                f"Column {group or time!r} has too few values to hold some out. Choose another."
            )
        validation, test = (
            Held(r, None if units is None else np.unique(units[r], return_inverse=True)[1])
            for r in held
        )
        return cls(training, validation, test, described)


def _places(values: np.ndarray) -> np.ndarray:
    """The share of the values below the middle of each one's ties."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / max(len(values), 1))[codes]


def _baseline_size(asked: int, columns: int, classes: int) -> int:
    """Fewer rows than `asked` for very wide tables; and for many classes, as each has trees."""
    return max(min(asked, MAX_CELLS // max(columns, 1), math.ceil(5 * asked / max(classes, 1))), 1)
