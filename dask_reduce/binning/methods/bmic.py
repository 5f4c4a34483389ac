"""BMIC: boundary points' values merging and inconsistency checking."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from dask_reduce.base.plan import Fields, record
from dask_reduce.binning.base import MAX_BINS, Fitting
from dask_reduce.binning.merging import IntervalList, update_tournament
from dask_reduce.binning.supervised import (
    CellSample,
    Histogram,
    Splits,
    WholeTableBinner,
    binned_view,
    limit_bins,
)
from dask_reduce.core.jit import kernel
from dask_reduce.core.params import check_integer, check_real
from dask_reduce.roughsets.consistency import Consistency, group_sample, measure
from dask_reduce.stats.entropy import loss_of_merging, total_entropy
from dask_reduce.typing import Columns, Seed

_MAX_ROUNDS = 3
#: The share of the tolerance to aim for on a sample, since cuts overfit the rows that chose them.
_SAMPLE_TOLERANCE = 0.5


class BMICBinner(WholeTableBinner):
    """Merge runs of one majority class, then restore cuts until the table is consistent again.

    1. Neighbouring values with the same majority class form an interval. A tie goes to the class
       that is commoner in the column.
    2. The smallest interval with at most `minority` rows joins the neighbour at the least loss of
       information, equal labels merge again, and so on.
    3. While the binned table's inconsistency exceeds the raw table's by more than `tolerance`,
       the cut that lowers it most is restored. Ties go by the column's conditional entropy.

    It suits tables whose columns nearly determine the class: on noisy classes, step 3 needs many
    cuts. Steps 1 and 2 take one pass, with the bounds of :class:`MDLPBinner`. Step 3 works on
    `sample_rows` seeded rows, drawn in a second. If the table has more, it goes on with a sample
    of whole groups and measures all rows, in two more passes, and tries that up to three times.

    Parameters
    ----------
    minority : int or float, default=3
        The largest interval that step 2 merges: a number of rows or, below 1, a share of them.
    tolerance : float, default=0.01
        The inconsistency that binning may add, as a share of the rows. A low `n_bins`, or the rank
        error, can put it out of reach.
    sample_rows : int, default=50_000
        The rows that step 3 holds in memory, up to 1,000,000.
    random_state : int or None, default=0
        The seed of the samples.

    The other parameters and attributes are those of :class:`MDLPBinner`.

    Attributes
    ----------
    consistency_, raw_consistency_ : Consistency
        Of the binned columns after and before binning, on all rows.
    sample_rows_ : int
        How many rows step 3 saw at a time.

    See Also
    --------
    FishSwarmBinner : A stochastic search for all columns' cuts.
    consistency : The measure that step 3 restores.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> labels = list("a" * 50 + "b" + "a" * 49 + "b" * 100)
    >>> frame = pd.DataFrame({"x": range(200), "label": labels})
    >>> binner = dr.BMICBinner().fit(frame, "label")
    >>> binner.cuts_, binner.consistency_.inconsistency
    ({'x': array([99.5])}, 0.005)
    >>> dr.BMICBinner(tolerance=0).fit(frame, "label").cuts_
    {'x': array([49.5, 50.5, 99.5])}
    """

    _saved: ClassVar[Fields] = {"raw_consistency": record(Consistency)}

    def __init__(
        self,
        n_bins: int | Mapping[Any, int | None] | None = None,
        output: str = "code",
        *,
        minority: float = 3,
        tolerance: float = 0.01,
        sample_rows: int = 50_000,
        random_state: Seed = 0,
        columns: Columns | None = None,
        special: float | Collection[Any] | None = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)
        self.minority = minority
        self.tolerance = tolerance
        self.sample_rows = sample_rows
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if isinstance(self.minority, Integral):
            check_integer("minority", self.minority)
        else:
            check_real("minority, as a share,", self.minority, least=0, below=1)
        check_real("tolerance", self.tolerance, least=0, most=1)

    def _splits(self, counts: np.ndarray, max_bins: int) -> np.ndarray:
        """Run steps 1 and 2 on one column."""
        if len(counts) < 2:
            return np.empty(0, np.int64)
        rows = self.minority * counts.sum() if self.minority < 1 else self.minority
        commonest_first = np.argsort(-counts.sum(axis=0), kind="stable")
        counts = counts.take(commonest_first, 1)
        labels = counts.argmax(axis=1)
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        runs, chain = np.add.reduceat(counts, starts), IntervalList.unmerged(len(starts))
        _merge_minorities(runs, runs.sum(axis=1), labels[starts], int(rows), chain)
        return starts[chain.splits]

    def _search(
        self, fitting: Fitting, histograms: Mapping[str, Histogram], rows: CellSample, seed: int
    ) -> tuple[Splits, Consistency]:
        assert fitting.target is not None
        max_bins = {name: n_bins or MAX_BINS for name, n_bins in fitting.n_bins.items()}
        counts = {name: histogram.counts for name, histogram in histograms.items()}
        splits = {
            name: limit_bins(
                each.counts,
                each.significant(self._splits(each.counts, max_bins[name])),
                max_bins[name],
            )
            for name, each in histograms.items()
        }
        aim = self.tolerance * (1 if rows.is_complete else _SAMPLE_TOLERANCE)
        _restore_cuts(rows, counts, splits, max_bins, aim)
        if rows.is_complete:
            self.raw_consistency_ = rows.raw
            return splits, rows.granules(splits).consistency
        for attempt in range(_MAX_ROUNDS):
            view = binned_view(fitting, histograms, splits)
            sample = group_sample(
                fitting.dataset, fitting.target, view, self.sample_rows, seed + attempt
            )
            groups = CellSample.from_sample(sample, fitting, histograms)
            reached = _restore_cuts(groups, counts, splits, max_bins, aim)
            views = [binned_view(fitting, histograms, splits)]
            if attempt == 0:  # the unbinned columns share the first measuring pass
                views.append(dict.fromkeys(splits))
            measured, *raw = measure(fitting.dataset, fitting.target, views)
            if raw:
                self.raw_consistency_ = raw[0]
            excess = measured.outvoted - self.raw_consistency_.outvoted
            if not reached or excess <= self.tolerance * measured.rows:
                break
        return splits, measured


@kernel()
def _merge_minorities(
    counts: np.ndarray, rows: np.ndarray, labels: np.ndarray, minority: int, chain: IntervalList
) -> None:
    """Merge minority intervals, the smallest first, and then neighbours with the same label."""
    before, after, costs, tree, alive = chain
    size = len(counts)
    for i in range(size):
        costs[i] = rows[i]
    update_tournament(costs, tree, np.int64(-1))
    while costs[tree[1]] <= minority and after[0] < size:
        i = tree[1]
        if i and (
            after[i] == size
            or loss_of_merging(counts[before[i]], counts[i])
            <= loss_of_merging(counts[i], counts[after[i]])
        ):
            i = before[i]
        while True:
            removed, label = after[i], 0
            for k in range(counts.shape[1]):
                counts[i, k] += counts[removed, k]
                label = k if counts[i, k] > counts[i, label] else label
            labels[i], alive[removed] = label, False
            costs[i], costs[removed] = costs[i] + costs[removed], np.inf
            after[i], before[after[removed]] = after[removed], i
            update_tournament(costs, tree, removed)
            update_tournament(costs, tree, i)
            if i and labels[before[i]] == label:
                i = before[i]
            elif after[i] == size or labels[after[i]] != label:
                break


def _restore_cuts(
    rows: CellSample,
    counts: Mapping[str, np.ndarray],
    splits: Splits,
    max_bins: Mapping[str, int],
    tolerance: float,
) -> bool:
    """Run step 3, adding to `splits` in place. Return whether the sample met the tolerance."""
    granules, points = rows.granules(splits), rows.cells
    outvoted, allowed = granules.consistency.outvoted, rows.raw.outvoted + tolerance * rows.raw.rows
    if outvoted <= allowed:
        return True
    undecided, groups, cells = granules.undecided, granules.labels, granules.cells.labels
    pending, size = np.flatnonzero(undecided), len(granules.cells.firsts)
    orders = {name: np.argsort(points[name], kind="stable") for name in splits}
    gains = {name: _information_gains(counts[name], splits[name]) for name in splits}
    while outvoted > allowed:
        candidates = {}
        for name in splits:
            if len(splits[name]) + 1 < max_bins[name]:
                saved, gain, split, remaining = _best_cut(
                    orders[name], points[name], undecided, groups, cells, size, gains[name]
                )
                orders[name] = orders[name][:remaining]
                if split:
                    candidates[name, split] = saved, gain
        if not candidates:
            return False
        name, split = max(candidates, key=candidates.__getitem__)
        edges, place = [0, *splits[name].tolist(), None], splits[name].searchsorted(split)
        splits[name], bin_ = np.insert(splits[name], place, split), slice(*edges[place : place + 2])
        gains[name][bin_] = _information_gains(counts[name][bin_], np.array([split - bin_.start]))
        outvoted, size, remaining = _split_groups(
            pending, points[name], split, undecided, groups, cells, size
        )
        pending = pending[:remaining]
    return True


@kernel()
def _split_groups(
    pending: np.ndarray,
    points: np.ndarray,
    split: int,
    undecided: np.ndarray,
    groups: np.ndarray,
    cells: np.ndarray,
    size: int,
) -> tuple[int, int, int]:
    """Renumber the groups and cells of the `pending` rows after a cut, in place.

    A group is the rows with equal bins, and a cell is a group's rows of one class. Their numbers
    are below `size`. Rows whose group now has one class are dropped from `pending`.

    Returns the rows outside their group's majority, the new `size`, and the rows still pending.
    """
    group_of, cell_of = np.zeros(2 * size, np.int32), np.zeros(2 * size, np.int32)
    cell_sizes, majorities = np.zeros(2 * size + 1, np.int32), np.zeros(2 * size + 1, np.int32)
    n_classes, n_groups, n_cells, outvoted = np.zeros(2 * size + 1, np.int32), 0, 0, 0
    for i in range(len(pending)):
        row = np.uint32(pending[i])
        side = points[row] >= split
        old_group, old_cell = np.uint32(2 * groups[row] + side), np.uint32(2 * cells[row] + side)
        new_group, new_cell = group_of[old_group] == 0, cell_of[old_cell] == 0
        n_groups, n_cells = n_groups + new_group, n_cells + new_cell
        group_of[old_group] += n_groups * new_group
        cell_of[old_cell] += n_cells * new_cell
        group, cell = np.uint32(group_of[old_group] - 1), np.uint32(cell_of[old_cell] - 1)
        groups[row], cells[row] = group, cell
        cell_sizes[cell] += 1
        grew = cell_sizes[cell] > majorities[group]
        majorities[group] += grew
        n_classes[group] += new_cell
        outvoted += 1 - grew
    remaining = 0
    for i in range(len(pending)):
        row = pending[np.uint64(remaining)] = np.uint32(pending[i])
        undecided[row] = n_classes[np.uint32(groups[row])] > 1
        remaining += undecided[row]
    return outvoted, n_cells, remaining


@kernel()
def _information_gains(counts: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Return the information gain of a new split before each cell.

    The gain is -1 at an existing split, and inside a run of one class.
    """
    gains = np.zeros(len(counts))
    left, right = np.zeros(counts.shape[1], np.int64), np.zeros(counts.shape[1], np.int64)
    for bin_ in range(len(splits) + 1):
        first, stop = splits[bin_ - 1] if bin_ else 0, len(counts)
        stop = splits[bin_] if bin_ < len(splits) else stop
        for k in range(len(left)):
            left[k] = right[k] = 0
        for i in range(first, stop):
            for k in range(len(left)):
                right[k] += counts[i, k]
        before = total_entropy(right)
        if first < stop:
            gains[first] = -1
        for i in range(first + 1, stop):
            classes = 0
            for k in range(len(left)):
                left[k], right[k] = left[k] + counts[i - 1, k], right[k] - counts[i - 1, k]
                classes += counts[i - 1, k] + counts[i, k] > 0
            gains[i] = (
                max(before - total_entropy(left) - total_entropy(right), 0.0) if classes > 1 else -1
            )
    return gains


@kernel()
def _best_cut(
    order: np.ndarray,
    points: np.ndarray,
    undecided: np.ndarray,
    groups: np.ndarray,
    cells: np.ndarray,
    n_cells: int,
    gains: np.ndarray,
) -> tuple[int, float, int, int]:
    """Find the split of one column that lowers the inconsistency most. Ties go by `gains`.

    Only splits that divide a group of several classes count. Rows in groups of one class never
    matter again, so they are dropped from `order`, the rows sorted by this column.

    Returns the inconsistent rows saved, the gain, the split (or 0), and the new length of `order`.
    """
    size = 0
    for row in order:
        order[size] = row
        size += undecided[row] & (points[row] >= 0)
    # Prefix sums of these arrays give, for each split, the rise in majority rows and the number of
    # groups that it divides. One sweep counts the left sides, and one the right.
    majority_steps, group_steps = (
        np.zeros(len(gains) + 1, np.int64),
        np.zeros(len(gains) + 1, np.int64),
    )
    for backward in (False, True):
        cell_sizes, largest = np.zeros(n_cells, np.int32), np.zeros(n_cells, np.int32)
        for i in range(size):
            row = np.uint32(order[size - 1 - i if backward else i])
            cell, group, point = np.uint32(cells[row]), np.uint32(groups[row]), points[row] + 1
            cell_sizes[cell] += 1
            grew, fresh = cell_sizes[cell] > largest[group], largest[group] == 0
            largest[group] += grew
            majority_steps[np.uint32(point)] += -np.int64(grew) if backward else grew
            group_steps[np.uint32(point)] += -np.int64(fresh) if backward else fresh
    best, saved, divided = (-1, -1.0, 0), 0, 0
    for split in range(1, len(gains)):
        saved, divided = saved + majority_steps[split], divided + group_steps[split]
        better = saved > best[0] or (saved == best[0] and gains[split] > best[1])
        if divided and gains[split] >= 0 and better:
            best = saved, gains[split], split
    return best[0], best[1], best[2], size
