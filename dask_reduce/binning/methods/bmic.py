"""BMIC: boundary points' values merging and inconsistency checking."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from dask_reduce.base.plan import Fields, record
from dask_reduce.binning.base import MAX_BINS, Fitting
from dask_reduce.binning.merging import Chain, rank_costs
from dask_reduce.binning.supervised import (
    Histogram,
    Rows,
    Splits,
    WholeTableBinner,
    binned_view,
    limited,
)
from dask_reduce.core.jit import kernel
from dask_reduce.core.params import real_number, whole_number
from dask_reduce.roughsets.consistency import Consistency, group_sample, measure
from dask_reduce.stats.entropy import loss_of_merging, total_entropy

_ROUNDS = 3
_AIM = 0.5  # of the tolerance, on a sample: the cuts suit it better than the other rows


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
    minority
        A number of rows or, below 1, a share of them.
    tolerance
        A share of the rows. It can be out of reach for `n_bins`, or for the rank error.

    The other parameters and attributes are those of :class:`MDLPBinner`.

    Attributes
    ----------
    consistency_, raw_consistency_ : Consistency
        Of the binned columns after and before binning, on all rows.
    sample_rows_ : int
        How many rows step 3 saw at a time.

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
        n_bins: Any = None,
        output: str = "code",
        *,
        minority: float = 3,
        tolerance: float = 0.01,
        sample_rows: int = 50_000,
        random_state: int | None = 0,
        columns: Any = None,
        special: Any = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)
        self.minority = minority
        self.tolerance = tolerance
        self.sample_rows = sample_rows
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if isinstance(self.minority, Integral):
            whole_number("minority", self.minority)
        else:
            real_number("minority, as a share,", self.minority, least=0, below=1)
        real_number("tolerance", self.tolerance, least=0, most=1)

    def _splits(self, counts: np.ndarray, most_bins: int) -> np.ndarray:
        """Steps 1 and 2."""
        if len(counts) < 2:
            return np.empty(0, np.int64)
        rows = self.minority * counts.sum() if self.minority < 1 else self.minority
        commonest_first = np.argsort(-counts.sum(axis=0), kind="stable")
        counts = counts.take(commonest_first, 1)
        labels = counts.argmax(axis=1)
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        runs, chain = np.add.reduceat(counts, starts), Chain.of(len(starts))
        _absorb(runs, runs.sum(axis=1), labels[starts], int(rows), chain)
        return starts[chain.splits]

    def _search(
        self, fitting: Fitting, histograms: Mapping[str, Histogram], rows: Rows, seed: int
    ) -> tuple[Splits, Consistency]:
        assert fitting.target is not None
        most = {name: n_bins or MAX_BINS for name, n_bins in fitting.n_bins.items()}
        counts = {name: histogram.counts for name, histogram in histograms.items()}
        splits = {
            name: limited(
                each.counts, each.trusted(self._splits(each.counts, most[name])), most[name]
            )
            for name, each in histograms.items()
        }
        aim = self.tolerance * (1 if rows.whole else _AIM)
        _restore_cuts(rows, counts, splits, most, aim)
        if rows.whole:
            self.raw_consistency_ = rows.raw
            return splits, rows.granules(splits).consistency
        for attempt in range(_ROUNDS):
            view = binned_view(fitting, histograms, splits)
            sample = group_sample(
                fitting.dataset, fitting.target, view, self.sample_rows, seed + attempt
            )
            groups = Rows.of(sample, fitting, histograms)
            reached = _restore_cuts(groups, counts, splits, most, aim)
            views = [binned_view(fitting, histograms, splits)]
            views += [dict.fromkeys(splits)] * (attempt == 0)
            found, *raw = measure(fitting.dataset, fitting.target, views)
            (self.raw_consistency_,) = raw or [self.raw_consistency_]
            excess = found.outvoted - self.raw_consistency_.outvoted
            if not reached or excess <= self.tolerance * found.rows:
                break
        return splits, found


@kernel()
def _absorb(
    counts: np.ndarray, rows: np.ndarray, labels: np.ndarray, minority: int, chain: Chain
) -> None:
    """Merge the minority intervals, the smallest first, and then neighbours of one label."""
    before, after, costs, tree, left = chain
    size = len(counts)
    for i in range(size):
        costs[i] = rows[i]
    rank_costs(costs, tree, np.int64(-1))
    while costs[tree[1]] <= minority and after[0] < size:
        i = tree[1]
        if i and (
            after[i] == size
            or loss_of_merging(counts[before[i]], counts[i])
            <= loss_of_merging(counts[i], counts[after[i]])
        ):
            i = before[i]
        while True:
            gone, label = after[i], 0
            for k in range(counts.shape[1]):
                counts[i, k] += counts[gone, k]
                label = k if counts[i, k] > counts[i, label] else label
            labels[i], left[gone] = label, False
            costs[i], costs[gone] = costs[i] + costs[gone], np.inf
            after[i], before[after[gone]] = after[gone], i
            rank_costs(costs, tree, gone)
            rank_costs(costs, tree, i)
            if i and labels[before[i]] == label:
                i = before[i]
            elif after[i] == size or labels[after[i]] != label:
                break


def _restore_cuts(
    rows: Rows,
    counts: Mapping[str, np.ndarray],
    splits: Splits,
    most: Mapping[str, int],
    tolerance: float,
) -> bool:
    """Step 3, which adds to `splits`. Tells whether the sample came within the tolerance."""
    granules, points = rows.granules(splits), rows.points
    outvoted, allowed = granules.consistency.outvoted, rows.raw.outvoted + tolerance * rows.raw.rows
    if outvoted <= allowed:
        return True
    undecided, groups, cells = granules.undecided, granules.labels, granules.cells.labels
    waiting, size = np.flatnonzero(undecided), len(granules.cells.firsts)
    orders = {name: np.argsort(points[name], kind="stable") for name in splits}
    gains = {name: _information_gains(counts[name], splits[name]) for name in splits}
    while outvoted > allowed:
        offers = {}
        for name in splits:
            if len(splits[name]) + 1 < most[name]:
                saved, gain, split, left = _best_cut(
                    orders[name], points[name], undecided, groups, cells, size, gains[name]
                )
                orders[name] = orders[name][:left]
                if split:
                    offers[name, split] = saved, gain
        if not offers:
            return False
        name, split = max(offers, key=offers.__getitem__)
        edges, place = [0, *splits[name].tolist(), None], splits[name].searchsorted(split)
        splits[name], bin_ = np.insert(splits[name], place, split), slice(*edges[place : place + 2])
        gains[name][bin_] = _information_gains(counts[name][bin_], np.array([split - bin_.start]))
        outvoted, size, left = _part(waiting, points[name], split, undecided, groups, cells, size)
        waiting = waiting[:left]
    return True


@kernel()
def _part(
    waiting: np.ndarray,
    points: np.ndarray,
    split: int,
    undecided: np.ndarray,
    groups: np.ndarray,
    cells: np.ndarray,
    size: int,
) -> tuple[int, int, int]:
    """Number the groups and cells of the `waiting` rows anew after a cut, and drop decided rows.

    All numbers are below `size`. Gives the rows outvoted, the new size, and the rows still waiting.
    """
    group_of, cell_of = np.zeros(2 * size, np.int32), np.zeros(2 * size, np.int32)
    seen, most = np.zeros(2 * size + 1, np.int32), np.zeros(2 * size + 1, np.int32)
    kinds, n_groups, n_cells, outvoted = np.zeros(2 * size + 1, np.int32), 0, 0, 0
    for i in range(len(waiting)):
        row = np.uint32(waiting[i])
        side = points[row] >= split
        old_group, old_cell = np.uint32(2 * groups[row] + side), np.uint32(2 * cells[row] + side)
        new_group, new_cell = group_of[old_group] == 0, cell_of[old_cell] == 0
        n_groups, n_cells = n_groups + new_group, n_cells + new_cell
        group_of[old_group] += n_groups * new_group
        cell_of[old_cell] += n_cells * new_cell
        group, cell = np.uint32(group_of[old_group] - 1), np.uint32(cell_of[old_cell] - 1)
        groups[row], cells[row] = group, cell
        seen[cell] += 1
        grew = seen[cell] > most[group]
        most[group] += grew
        kinds[group] += new_cell
        outvoted += 1 - grew
    left = 0
    for i in range(len(waiting)):
        row = waiting[np.uint64(left)] = np.uint32(waiting[i])
        undecided[row] = kinds[np.uint32(groups[row])] > 1
        left += undecided[row]
    return outvoted, n_cells, left


@kernel()
def _information_gains(counts: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """What a cut before each point would tell of the class. It is -1 where none is possible.

    A cut within a run of one class, or where there is one already, is not.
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
    """Of the cuts that part an undecided group: the rows saved, the gain, and the cut (or 0).

    Decided rows stay so. They are dropped from `order`, whose new length is given last.
    """
    size = 0
    for row in order:
        order[size] = row
        size += undecided[row] & (points[row] >= 0)
    # For the rows before each point, and those from it on: their groups' majorities, and groups.
    majorities, met = np.zeros(len(gains) + 1, np.int64), np.zeros(len(gains) + 1, np.int64)
    for backward in (False, True):
        seen, most = np.zeros(n_cells, np.int32), np.zeros(n_cells, np.int32)
        for i in range(size):
            row = np.uint32(order[size - 1 - i if backward else i])
            cell, group, point = np.uint32(cells[row]), np.uint32(groups[row]), points[row] + 1
            seen[cell] += 1
            grew, fresh = seen[cell] > most[group], most[group] == 0
            most[group] += grew
            majorities[np.uint32(point)] += -np.int64(grew) if backward else grew
            met[np.uint32(point)] += -np.int64(fresh) if backward else fresh
    best, saved, parted = (-1, -1.0, 0), 0, 0
    for split in range(1, len(gains)):
        saved, parted = saved + majorities[split], parted + met[split]
        better = saved > best[0] or (saved == best[0] and gains[split] > best[1])
        if parted and gains[split] >= 0 and better:
            best = saved, gains[split], split
    return best[0], best[1], best[2], size
