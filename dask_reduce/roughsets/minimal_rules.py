"""Minimal rules: each drops every condition that it can without admitting another class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.base.target import MAX_CLASSES, KeepLabelled, Labelled
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.dtypes import label_of
from dask_reduce.core.grouping import Tally, canonicalize
from dask_reduce.core.jit import as_readonly, count_ones, kernel
from dask_reduce.core.params import check_integer
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.step import Select
from dask_reduce.roughsets.consistency import Granules, decision_table
from dask_reduce.sampling.bottom_k_in_memory import SAMPLE_BYTES, bounded_sample
from dask_reduce.sampling.stratified import stratified_sample
from dask_reduce.summaries.counts import Counts
from dask_reduce.summaries.summary import Summary
from dask_reduce.terminal import printable_lines
from dask_reduce.typing import Columns, Data, Seed, TargetLike

#: The search compares each rule with each row of the sample.
MAX_SAMPLE_ROWS = 100_000
_MIN_CLASS_ROWS = 100  # the rows of each class that the sample should have
_BLOCK_ROWS = 4096  # rows whose bits are held at a time


@dataclass(frozen=True)
class MinimalRules:
    """Rules that cover every row of the sample whose group has a single class.

    Attributes
    ----------
    rules : pandas.DataFrame
        ``conditions`` maps columns to values; ``then`` is the class; ``rows`` counts the rows of
        the whole table that meet the conditions, and ``confidence`` is their share in that class.
    rows, sample_rows : int
        The rows that have a class, and how many of them the rules were found on.

    See Also
    --------
    minimal_rules : Returns these rules.
    RuleList : The ordered rules of a decision tree.
    """

    rules: pd.DataFrame
    rows: int
    sample_rows: int

    def __repr__(self) -> str:
        found = f"{len(self.rules):,} rules, found on {self.sample_rows:,} of {self.rows:,} rows"
        return printable_lines(f"{found}\n{self.rules}")


def minimal_rules(
    data: Data,
    target: TargetLike,
    columns: Columns | None = None,
    *,
    sample_rows: int = 10_000,
    random_state: Seed = 0,
) -> MinimalRules:
    """Find if-then rules from which no condition can be dropped.

    The rules are found on a seeded sample of `sample_rows` rows, at most 100,000, and hold there
    without exception. A rare class gets up to 100 of those rows. Another pass measures each rule
    on all rows. Conditions test equality, so bin measurements first.

    Parameters
    ----------
    data, target, columns
        As in :func:`consistency`, which also gives the rules for nulls.
    sample_rows : int, default=10_000
        The rows held in memory for the search.
    random_state : int or None, default=0
        The seed of the sample.

    See Also
    --------
    find_reduct : Drops whole columns instead of conditions.
    C45Classifier : Rules with thresholds, which tolerate noise.

    Notes
    -----
    These are the minimal decision rules of Pawlak's rough sets.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"sky": list("aabb"), "wind": [0, 1, 0, 1], "play": [1, 1, 1, 0]})
    >>> dr.minimal_rules(frame, "play").rules
                    conditions  then  rows  confidence
    0              {'wind': 0}     1     2         1.0
    1             {'sky': 'a'}     1     2         1.0
    2  {'sky': 'b', 'wind': 1}     0     1         1.0
    """
    size = check_integer("sample_rows", sample_rows, 1, MAX_SAMPLE_ROWS)
    dataset, name, names = decision_table(data, target, columns)
    sample = bounded_sample(dataset, names, size, random_state, name, max_bytes=SAMPLE_BYTES)
    table = sample.result()
    if sample.rows > size:
        table = _with_rare_classes(table, dataset, name, random_state)
    tallies = [Tally.of([one_chunk(table.column(n))]) for n in [*names, name]]
    tests = _find_rules(np.array([tally.codes for tally in tallies]))
    matches = _Matches([*names, name], [tally.keys[0] for tally in tallies], tests)
    (measured,) = summarize(dataset, Labelled(name, matches), label="measure").compute()
    met, right = measured.summaries[0].counts.T
    labels = [label_of(dataset.schema.field(n)) for n in names]
    values = [tally.keys[0].to_pylist() for tally in tallies]
    rules = {
        "conditions": [
            {labels[i]: values[i][code] for i, code in enumerate(rule[:-1]) if code >= 0}
            for rule in tests.tolist()
        ],
        "then": [values[-1][code] for code in tests[:, -1]],
        "rows": met,
        "confidence": right / met,
    }
    frame = pd.DataFrame(rules).sort_values("rows", ascending=False, kind="stable")
    return MinimalRules(frame.reset_index(drop=True), sample.rows, table.num_rows)


def _with_rare_classes(table: pa.Table, dataset: Dataset, target: str, seed: Seed) -> pa.Table:
    """Return the uniform sample, or a stratified one if it expects too few rows of some class."""
    labelled = Mapped(Mapped(dataset, Select(table.column_names)), KeepLabelled(target))
    (counts,) = summarize(labelled, Counts([], target, MAX_CLASSES), label="count").compute()
    rows, size = counts.groups.rows, table.num_rows
    floor = min(_MIN_CLASS_ROWS, size // (2 * len(rows)))
    if rows.min() * size >= floor * rows.sum():
        return table
    return stratified_sample(
        labelled, target, size, min_per_stratum=floor, random_state=seed
    ).to_arrow()


def _find_rules(codes: np.ndarray) -> np.ndarray:
    """Return a row per rule: the code required of each column (-1 for any), then the class."""
    conditions, classes = codes[:-1], codes[-1]
    granules = Granules.of(conditions, classes)
    distinct = granules.cells.firsts[np.argsort(-granules.cells.sizes, kind="stable")]
    least_informative = np.argsort([-Granules.of([c], classes).entropy for c in conditions])
    rows = np.ascontiguousarray(codes[:, distinct])
    return _cover(rows, ~granules.undecided[distinct], least_informative.astype(np.int64))


@kernel()
def _cover(codes: np.ndarray, uncovered: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Make a rule from each `uncovered` row, dropping its conditions in `order` where possible.

    A condition must stay if it is the only one that excludes some row of another class. `unmet[i]`
    counts the remaining conditions that row i fails.
    """
    size, classes = codes.shape[1], codes[-1]
    rules, n_rules = np.empty((size, len(codes)), np.int32), 0
    unmet = np.empty(size, np.int32)
    for row in range(size):
        if not uncovered[row]:
            continue
        unmet[:] = 0
        for column in order:
            values, own = codes[column], codes[column, row]
            for i in range(size):
                unmet[i] += values[i] != own
        for column in order:
            values, own, admits = codes[column], codes[column, row], False
            for i in range(size):
                admits |= (unmet[i] == 1) & (values[i] != own) & (classes[i] != classes[row])
            rules[n_rules, column] = own if admits else -1
            for i in range(0 if admits else size):
                unmet[i] -= values[i] != own
        for i in range(size):
            uncovered[i] &= unmet[i] > 0
        rules[n_rules, -1] = classes[row]
        n_rules += 1
    return rules[:n_rules]


class _Matches(Summary):
    """Counts the rows that meet each rule's conditions, and those of them in its class."""

    def __init__(self, names: list[str], values: Sequence[pa.Array], tests: np.ndarray) -> None:
        used = [i for i, codes in enumerate(tests.T) if np.any(codes >= 0)]
        self.columns = [names[i] for i in used]
        self.values: list[pa.Array] = []
        #: Each test's number among all the (column, value) pairs that are tested, or -1.
        self.tests = np.full((len(tests), len(used)), -1, np.int32)
        for place, i in enumerate(used):
            asked = tests[:, i] >= 0
            codes, numbers = np.unique(tests[asked, i], return_inverse=True)
            self.tests[asked, place] = numbers + sum(map(len, self.values))
            self.values.append(values[i].take(codes))
        self.counts = np.zeros((len(tests), 2), np.int64)

    @property
    def finished(self) -> bool:
        return not self.columns

    def update(self, batch: Batch) -> None:
        passed, first = np.empty((len(self.columns), batch.num_rows), np.int32), 0
        for name, values, row in zip(self.columns, self.values, passed, strict=True):
            tally = Tally.of([batch.stored(name)])
            places = pc.index_in(canonicalize(tally.keys[0]), values)
            pc.add(places, first).fill_null(-1).to_numpy().take(tally.codes, out=row)
            first += len(values)
        _count_matches(passed, first, as_readonly(self.tests), self.counts)

    def merge(self, other: Self) -> None:
        self.counts += other.counts


@kernel()
def _count_matches(passed: np.ndarray, pairs: int, tests: np.ndarray, counts: np.ndarray) -> None:
    """Add to each rule's two counts, by intersecting the bitsets of its tests."""
    bits, met = (
        np.empty((pairs + 1, _BLOCK_ROWS // 64), np.uint64),
        np.empty(_BLOCK_ROWS // 64, np.uint64),
    )
    for start in range(0, passed.shape[1], _BLOCK_ROWS):
        bits[:] = 0
        rows = min(_BLOCK_ROWS, passed.shape[1] - start)
        for column in passed:
            for i in range(rows):
                bits[column[start + i], i >> 6] |= np.uint64(1) << np.uint64(i & 63)
        for rule in range(len(tests)):
            met[:] = ~np.uint64(0)
            absent = _BLOCK_ROWS - rows  # only a rule without conditions takes these for rows
            for test in tests[rule, :-1]:
                if test >= 0:
                    absent = 0
                    for word in range(len(met)):
                        met[word] &= bits[test, word]
            meeting, right = -absent, 0
            for word in range(len(met)):
                meeting += count_ones(met[word])
                right += count_ones(met[word] & bits[tests[rule, -1], word])
            counts[rule, 0] += meeting
            counts[rule, 1] += right
