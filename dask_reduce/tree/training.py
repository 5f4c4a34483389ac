"""The first pass of a tree's fit (`survey`), and what it learns about the data (`Training`)."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from dask_reduce.base.target import MAX_CLASSES, class_slots, only_weighted, require_classes
from dask_reduce.core.arrays import non_missing_mask, values_and_mask
from dask_reduce.core.batch import Batch, ReadRequest, one_chunk
from dask_reduce.core.dtypes import Kind, kind_of
from dask_reduce.core.grouping import sort_order
from dask_reduce.core.params import require_rows
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize
from dask_reduce.errors import DataError, SourceChangedError
from dask_reduce.sampling.bottom_k_in_memory import BottomK, with_row_offsets
from dask_reduce.sampling.random_keys import RandomKeys
from dask_reduce.stats.entropy import xlog2x_table
from dask_reduce.summaries.counts import Counts
from dask_reduce.summaries.summary import Summary
from dask_reduce.tree.attributes import Attribute, positions_in
from dask_reduce.tree.split import (
    FEW_CATEGORIES,
    MANY_CATEGORIES,
    MAX_UNCHECKED_CATEGORIES,
    ORDERED,
)
from dask_reduce.tree.subtree import CATEGORY, FLOAT, INTEGER, Ranked

#: A table of cases names its attributes "0", "1", ..., and ends with these two columns.
CLASS, WEIGHT = "class", "weight"
#: C4.5 leaves a column out of the average gain if it has this many categories per case.
_ATYPICAL_CATEGORIES = 0.3
_MAX_WEIGHT = 1e100


class _Survey(Summary):
    """Collects the classes, each column's categories, the sums of the weights, and a sample."""

    def __init__(
        self, categories: Counts, sample: BottomK, target: str, weight: str | None
    ) -> None:
        self.categories, self.sample, self.target, self.weight = categories, sample, target, weight
        self.columns = sample.columns
        self.rows, self.sums = 0, np.zeros(2)

    def bind(self, schema: pa.Schema) -> None:
        self.categories.bind(schema)
        self.sample.bind(schema)

    def update(self, batch: Batch) -> None:
        self.rows += batch.num_rows
        self.sample.update(batch)
        batch, weights = only_weighted(batch, self.target, self.weight)
        self.sums += weights.sum(), np.square(np.minimum(weights, _MAX_WEIGHT)).sum()
        if batch.num_rows:
            self.categories.update(batch)

    def merge(self, other: Self) -> None:
        self.rows, self.sums = self.rows + other.rows, self.sums + other.sums
        self.categories.merge(other.categories)
        self.sample.merge(other.sample)


@dataclass(frozen=True, eq=False)
class Training:
    """The attributes, classes and weights of the training data, and how to encode its batches."""

    attributes: list[Attribute]
    classes: pa.Array
    target: str
    weight: str | None
    #: The number of rows with a class and a weight, their total weight, and their squared weights'
    #: sum.
    rows: int
    total: float
    squares: float

    @property
    def columns(self) -> list[str]:
        names = [attribute.name for attribute in self.attributes]
        return [*names, self.target, *([] if self.weight is None else [self.weight])]

    @property
    def request(self) -> ReadRequest:
        """Asks for batches a quarter of the usual size, since their values are coded and copied."""
        return ReadRequest(tuple(self.columns), 4 * len(self.columns))

    @property
    def typical(self) -> np.ndarray:
        """A mask of the attributes that count in the average gain."""
        many = _ATYPICAL_CATEGORIES * max(self.total, self.rows) - 1e-6
        few = np.array([len(a.categories or ()) < many for a in self.attributes], bool)
        return few if few.any() else ~few

    @property
    def checks(self) -> np.ndarray:
        """Each attribute's kind for `drop_chance_tests`."""
        sizes = np.array([len(a.categories or ()) for a in self.attributes])
        checks = np.where(sizes > MAX_UNCHECKED_CATEGORIES, MANY_CATEGORIES, FEW_CATEGORIES)
        return np.where([a.ordered for a in self.attributes], ORDERED, checks)

    @property
    def row_weight(self) -> float:
        """The weight of the row that the average case belongs to, and at least 1."""
        return max(1.0, self.squares / self.total / self._case_weight)

    @property
    def _case_weight(self) -> float:
        """The weight that counts as one case. With 1, a node of tiny weights could never split."""
        return min(1.0, self.total / self.rows)

    def cases(self, batch: Batch) -> Batch:
        """Return a batch's rows that have a class and a weight, with columns encoded lazily."""
        batch, weights = only_weighted(batch, self.target, self.weight)

        def load(name: str) -> pa.Array:
            if name == WEIGHT:
                return pa.array(weights / self._case_weight)
            if name == CLASS:
                codes = positions_in(self.classes, batch.stored(self.target), self.target)
                if (codes.to_numpy() == len(self.classes)).any():
                    raise SourceChangedError.on_second_read()
                return codes
            attribute = self.attributes[int(name)]
            return attribute.encoded(batch.pop(attribute.name))

        return Batch(batch.schema, batch.num_rows, load)

    def table(self, cases: Batch) -> pa.Table:
        """Load every column of a batch from `cases` into a table."""
        names = [*map(str, range(len(self.attributes))), CLASS, WEIGHT]
        return pa.table({name: cases.pop(name) for name in names})

    def ranked(self, table: pa.Table) -> Ranked:
        """Rank a table of cases, for growing subtrees in memory."""
        shape = len(self.attributes), table.num_rows
        codes, values = np.empty(shape, np.int32), np.zeros(shape, np.int64)
        kinds = np.full(shape[0], CATEGORY)
        for column, attribute in enumerate(self.attributes):
            array = one_chunk(table.column(column))
            if not attribute.ordered:
                codes[column] = attribute.codes(array, np.empty(0))
                continue
            numbers, valid = values_and_mask(array)
            known = non_missing_mask(numbers, valid)
            rows = known if len(known) else slice(None)
            codes[column] = -1
            distinct, codes[column, rows] = np.unique(numbers[rows], return_inverse=True)
            values[column, : len(distinct)] = distinct.view(np.int64)
            kinds[column] = FLOAT if numbers.dtype.kind == "f" else INTEGER
        classes, xlogx = np.array(table[CLASS], np.int32), xlog2x_table(table.num_rows)
        flags = self.typical, self.checks, self.row_weight
        return Ranked(codes, values, kinds, *flags, classes, len(self.classes), xlogx)


def survey(
    dataset: Dataset,
    names: Sequence[str],
    categorical: Collection[str],
    target: str,
    weight: str | None,
    sample_rows: int,
) -> tuple[Training, pa.Table]:
    """Read the data once, and return its `Training` and a sample as a table of cases.

    The sample depends only on the order of the rows. A column with too many categories to count
    exactly is left out of the attributes.
    """
    schema = dataset.schema
    nominal = [n for n in names if n in categorical or kind_of(schema.field(n)) is Kind.CATEGORY]
    columns = [*names, *([] if weight is None else [weight])]
    sample = BottomK(columns, sample_rows, RandomKeys.of(schema, 0, "tree"), target, hashed=True)
    empty = _Survey(Counts(nominal, target, MAX_CLASSES), sample, target, weight)
    (surveyed,) = summarize(with_row_offsets(dataset), empty, label="survey").compute()
    require_rows(surveyed.rows)
    if not surveyed.sample.rows:
        require_classes(target, 0)
    if not 0 < surveyed.sums[0] < _MAX_WEIGHT:
        raise DataError("The sample weights are all zero, or far too large. Give other weights.")
    groups = surveyed.categories.groups
    classes = groups.keys[0].take(class_slots(groups))
    attributes = []
    for name in names:
        if name not in nominal:
            attributes.append(Attribute(name, schema.field(name).type))
        elif (state := surveyed.categories.state(name)).exact:
            values = state.keys[0].take(sort_order(state.keys))
            attributes.append(Attribute(name, values.type, values))
    training = Training(
        attributes, classes, target, weight, int(groups.rows.sum()), *surveyed.sums.tolist()
    )
    # The sample may store categories as hashes, so it is encoded against hashed categories.
    hashed = [
        a
        if a.categories is None
        else replace(a, categories=surveyed.sample.to_stored_form(a.name, a.categories))
        for a in attributes
    ]
    cases = replace(training, attributes=hashed).cases(Batch.of(surveyed.sample.result(), schema))
    return training, training.table(cases)
