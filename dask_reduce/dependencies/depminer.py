"""Dep-Miner: the all-pairs method, with each intermediate result on show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.hitting_sets import Candidates, Refutations
from dask_reduce.dependencies.lattice import Bounds, unrefuted
from dask_reduce.dependencies.partitions import Partition, all_agree_sets
from dask_reduce.dependencies.relation import Relation
from dask_reduce.errors import LimitError

MAX_ROWS = 5000


@dataclass(frozen=True, repr=False)
class DepMinerSteps:
    """Rows are known by their position in the table, and column sets are tuples of names."""

    #: For each column, its groups of equal rows, without the groups of one.
    stripped_partitions: dict[Any, list[tuple[int, ...]]]
    #: Those groups that no other group, of any column, contains.
    maximal_classes: list[tuple[int, ...]]
    #: Each set of columns on which exactly some two rows agree.
    agree_sets: list[tuple[Any, ...]]
    #: For each column, the largest agree sets without it.
    maximal_sets: dict[Any, list[tuple[Any, ...]]]

    def __repr__(self) -> str:
        classes, sets = len(self.maximal_classes), len(self.agree_sets)
        return f"DepMinerSteps({classes:,} maximal classes, {sets:,} agree sets)"


def depminer(
    relation: Relation, labels: Sequence[Any], bounds: Bounds
) -> tuple[Candidates, DepMinerSteps]:
    if relation.rows > MAX_ROWS:
        raise LimitError(
            f"algorithm='depminer' compares every two rows, and takes at most {MAX_ROWS:,}; "
            f"this table has {relation.rows:,}. Use the default algorithm."
        )
    codes = relation.on_all_rows(np.asarray)
    # Rows that share no maximal class agree on nothing, so all pairs give the same agree sets.
    agree_sets = bitsets.distinct(all_agree_sets(codes))
    refutations = Refutations(relation.width, bounds.max_lhs, compared=len(agree_sets))
    refutations.add(agree_sets)
    found = unrefuted(refutations, bounds)

    def named(sets: np.ndarray) -> list[tuple[Any, ...]]:
        return [tuple(labels[i] for i in one) for one in sorted(map(bitsets.members, sets))]

    partitions = [_groups(Partition.of(codes, [column])) for column in range(relation.width)]
    return found, DepMinerSteps(
        dict(zip(labels, partitions, strict=True)),
        _maximal_classes(codes, partitions),
        named(agree_sets),
        {label: named(refutations.maximal_sets(i)) for i, label in enumerate(labels)},
    )


def _groups(partition: Partition) -> list[tuple[int, ...]]:
    groups = np.split(partition.rows, partition.starts[1:])[:-1]
    return sorted(tuple(group.tolist()) for group in groups)


def _maximal_classes(
    codes: np.ndarray, partitions: Sequence[Sequence[tuple[int, ...]]]
) -> list[tuple[int, ...]]:
    maximal = []
    for group in sorted({group for partition in partitions for group in partition}):
        shared = codes[(codes[:, group] == codes[:, group[:1]]).all(axis=1)]
        if (shared == shared[:, group[:1]]).sum(axis=1).max() == len(group):
            maximal.append(group)
    return maximal
