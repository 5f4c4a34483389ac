"""Groups of rows that are equal on some columns, and how well they tell the classes."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_reduce.core.hashing import mix
from dask_reduce.core.jit import frozen, kernel, leading_zeros


@dataclass(frozen=True, repr=False)
class Consistency:
    """How well groups of equal rows determine the class.

    Attributes
    ----------
    rows, groups
        The rows that have a class, and the groups that they form.
    outvoted, decided, alone
        The rows outside their group's majority class; in a group of one class; in a group of
        one row.
    """

    rows: int = 0
    groups: int = 0
    outvoted: int = 0
    decided: int = 0
    alone: int = 0

    @property
    def inconsistency(self) -> float:
        """The share of the rows that are outside their group's majority class."""
        return self.outvoted / self.rows

    @property
    def dependency(self) -> float:
        """The dependency degree: the share of the rows whose group has a single class."""
        return self.decided / self.rows

    @property
    def singletons(self) -> float:
        """The share of the rows that equal no other. These look consistent even if all is noise."""
        return self.alone / self.rows

    def __add__(self, other: Self) -> "Consistency":
        """The totals of two sets of rows that share no group."""
        return Consistency(*map(int.__add__, vars(self).values(), vars(other).values()))

    def __repr__(self) -> str:
        return (
            f"Consistency(inconsistency={self.inconsistency:.4g}, "
            f"dependency={self.dependency:.4g}, singletons={self.singletons:.4g}, "
            f"groups={self.groups}, rows={self.rows})"
        )


class Granules:
    """Rows in memory, by group. `labels` numbers the groups from 0, and `firsts` has a row of each.

    Rows are equal if their `words` are. A row may stand for several: its weight.
    """

    def __init__(
        self, words: np.ndarray, classes: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        self.labels, self.firsts = _numbered(frozen(words.astype(np.uint64, copy=False)))
        self.classes, self.weights = classes, weights

    @classmethod
    def of(cls, codes: Iterable[np.ndarray], classes: np.ndarray) -> "Granules":
        """Codes and classes are 32-bit integers."""
        return functools.reduce(cls.refined, codes, cls(np.zeros(len(classes), np.uint64), classes))

    def refined(self, codes: np.ndarray) -> "Granules":
        """The groups of rows that are equal on one more column too."""
        return Granules(_paired(self.labels, codes), self.classes, self.weights)

    @functools.cached_property
    def cells(self) -> "Granules":
        """The groups, split by class."""
        return self.refined(self.classes)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        sizes = np.zeros(len(self.firsts), np.int64)
        _add_rows(self.labels, frozen(sizes[:0] if self.weights is None else self.weights), sizes)
        return sizes

    @functools.cached_property
    def undecided(self) -> np.ndarray:
        """Whether each row's group has several classes."""
        mixed = np.zeros(len(self.firsts), np.bool_)
        mixed[self.labels[self.classes != self.classes.take(self.firsts).take(self.labels)]] = True
        return mixed.take(self.labels)

    @functools.cached_property
    def consistency(self) -> Consistency:
        # Only the groups of several classes need to be split by class.
        (rows,) = np.nonzero(self.undecided)
        groups, weights = self.labels[rows], None if self.weights is None else self.weights[rows]
        cells = Granules(_paired(groups, self.classes[rows]), self.classes[rows], weights)
        majorities = np.zeros(len(self.firsts), np.int64)
        np.maximum.at(majorities, groups[cells.firsts], cells.sizes)
        total, undecided = int(self.sizes.sum()), int(cells.sizes.sum())
        outvoted, alone = undecided - int(majorities.sum()), int(np.count_nonzero(self.sizes == 1))
        return Consistency(total, len(self.firsts), outvoted, total - undecided, alone)

    @property
    def inconsistency(self) -> float:
        return self.consistency.inconsistency

    @property
    def dependency(self) -> float:
        return self.consistency.dependency

    @property
    def singletons(self) -> float:
        return self.consistency.singletons

    @property
    def entropy(self) -> float:
        """The entropy of the class given the group, in nats."""
        # Not a dot product, which would wake BLAS's threads.
        groups, cells = ((sizes * np.log(sizes)).sum() for sizes in (self.sizes, self.cells.sizes))
        return float(groups - cells) / self.sizes.sum()


def _paired(labels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return labels.astype(np.uint64) << np.uint64(32) | codes.astype(np.uint32)


@kernel()
def _add_rows(labels: np.ndarray, weights: np.ndarray, sizes: np.ndarray) -> None:
    """Empty `weights` means one row each."""
    for i in range(len(labels)):
        sizes[np.uint32(labels[i])] += weights[i] if len(weights) else 1


@kernel()
def _numbered(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each word, from 0 in order of appearance, and where each first occurs."""
    last = np.uint64((2 << (64 - leading_zeros(len(words)))) - 1)
    table = np.zeros(last + np.uint64(1), np.uint32)  # a word's first row, plus one
    labels, firsts = np.empty(len(words), np.int32), np.empty(len(words), np.int32)
    found = 0
    for i in range(len(words)):
        slot = mix(words[i]) & last
        while table[slot] and words[table[slot] - np.uint32(1)] != words[i]:
            slot = (slot + np.uint64(1)) & last
        if table[slot]:
            labels[i] = labels[table[slot] - np.uint32(1)]
        else:
            table[slot], labels[i], firsts[found] = i + 1, found, i
            found += 1
    return labels, firsts[:found]
