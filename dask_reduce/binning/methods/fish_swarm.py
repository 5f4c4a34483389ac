"""Binning by the artificial fish swarm algorithm, a stochastic search for all columns' cuts.

A fish is one candidate: an array of splits for one column. Its fitness is what the algorithm's
literature calls food.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from dask_reduce.base.plan import Field, Fields
from dask_reduce.binning.base import Fitting
from dask_reduce.binning.merging import chi_threshold, differ_significantly
from dask_reduce.binning.representatives import even_splits
from dask_reduce.binning.supervised import (
    CellSample,
    Histogram,
    Splits,
    WholeTableBinner,
    binned_view,
)
from dask_reduce.binning.transform import Bin
from dask_reduce.core.hashing import mix
from dask_reduce.core.jit import kernel
from dask_reduce.core.params import check_integer, check_real
from dask_reduce.roughsets.consistency import Consistency, Granules, measure
from dask_reduce.roughsets.minimal_rules import MinimalRules, minimal_rules
from dask_reduce.stats.entropy import cumulative_counts, total_entropy, total_entropy_between
from dask_reduce.typing import Columns, Data, Seed, TargetLike

#: The fitness is the dependency degree plus this multiple of the share of class entropy explained.
_INFORMATION_WEIGHT = 0.1
_TRIES = 4
_MAX_ROUNDS = 20


def _history(rounds: Any) -> pd.DataFrame:
    return pd.DataFrame(rounds, columns=["score", "dependency"]).rename_axis("round")


class FishSwarmBinner(WholeTableBinner):
    """Search for the cuts that give the whole table the highest dependency degree.

    A fish is a set of cuts for one column. It moves to the centre of its neighbours if that is
    fitter and not crowded; or else to a fitter place in sight; or else at random. Each column is
    optimised in turn, from equal counts, until a round no longer raises the degree. Last, cuts
    that neither keep the degree nor carry information about the class are dropped.

    Fitness is the degree, plus a tenth of the share of the class entropy that the column explains.
    That breaks the ties and near ties of wide or noisy tables, whose degree is about 1 or 0 for
    any cuts. The information is from all rows, in one pass. The degree is from `sample_rows`
    seeded rows, drawn in a second; if the table has more, a third measures the result.

    Parameters
    ----------
    n_bins : int or mapping, default=4
        The maximum number of bins, or a mapping that gives one for each column.
    n_fish : int, default=16
        The size of the swarm.
    n_steps : int, default=25
        The moves of each fish, for each column and round.
    sight : float, default=0.3
        How far a fish sees, as a share of the column's values.
    crowding : float, default=0.6
        A place is crowded if more than this share of the swarm is in sight.
    sample_rows : int, default=20_000
        The rows on which the degree is searched, up to 1,000,000.
    random_state : int or None, default=0
        The seed of the sample and of the search.

    The other parameters and attributes are those of :class:`MDLPBinner`.

    Attributes
    ----------
    history_ : pandas.DataFrame
        At the start and after each round: the ``dependency`` degree on the sample, and the
        ``score``, which adds to it a tenth of the share of class entropy that each column explains.
    consistency_ : Consistency
        Of the binned columns, on all rows.
    sample_rows_ : int
        How many rows the search saw.

    See Also
    --------
    BMICBinner : A greedy method for all columns' cuts.
    minimal_rules : The rules that `rules` finds on the binned data.

    Notes
    -----
    The optimizer is Li, Shao and Qian's artificial fish swarm algorithm.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["a"] * 15})
    >>> binner = dr.FishSwarmBinner().fit(frame, "label")
    >>> binner.cuts_, binner.consistency_.dependency
    ({'x': array([19.5, 44.5])}, 1.0)
    """

    _default_n_bins = 4
    _other_n_bins = ()
    _saved: ClassVar[Fields] = {"history": Field(_history, pd.DataFrame.to_numpy)}

    def __init__(
        self,
        n_bins: int | Mapping[Any, int] = 4,
        output: str = "code",
        *,
        n_fish: int = 16,
        n_steps: int = 25,
        sight: float = 0.3,
        crowding: float = 0.6,
        sample_rows: int = 20_000,
        random_state: Seed = 0,
        columns: Columns | None = None,
        special: float | Collection[Any] | None = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)
        self.n_fish = n_fish
        self.n_steps = n_steps
        self.sight = sight
        self.crowding = crowding
        self.sample_rows = sample_rows
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_integer("n_fish", self.n_fish, 1, 1000)
        check_integer("n_steps", self.n_steps, 1, 10_000)
        for name in ("sight", "crowding"):
            check_real(name, getattr(self, name), above=0, most=1)

    def _search(
        self, fitting: Fitting, histograms: Mapping[str, Histogram], rows: CellSample, seed: int
    ) -> tuple[Splits, Consistency]:
        assert fitting.target is not None
        table = _BinnedSample(rows, histograms, fitting.n_bins)
        rng = np.random.SeedSequence(seed).generate_state(1, np.uint64)
        swarm = self.n_fish, self.n_steps, float(self.sight), float(self.crowding)
        history = [table.scores()]
        for _ in range(_MAX_ROUNDS):
            for name in table.searchable:
                table.cut(name, _run_swarm(table.landscape(name), table.splits[name], *swarm, rng))
            history.append(table.scores())
            if history[-1][1] <= history[-2][1]:
                break
        for name in sorted(table.searchable, key=table.information):
            table.cut(
                name, _drop_weak_splits(table.landscape(name), table.splits[name], histograms[name])
            )
        self.history_ = _history(history)
        if rows.is_complete:
            return table.splits, table.granules().consistency
        view = binned_view(fitting, histograms, table.splits)
        return table.splits, measure(fitting.dataset, fitting.target, [view])[0]

    def rules(self, X: Data, y: TargetLike, sample_rows: int = 10_000) -> MinimalRules:
        """The :func:`minimal_rules` of the binned data, with intervals as their conditions."""
        binned = self._apply(X, Bin(self.complete_bins(), "interval"), self._input_labels)
        return minimal_rules(
            binned, y, self._labels, sample_rows=sample_rows, random_state=self.random_state
        )


class _Landscape(NamedTuple):
    """The data for scoring one column's splits, while the other columns' splits are fixed.

    A group is the rows that are equal on the other columns. Only groups of several classes are
    kept.
    """

    #: The cumulative class counts of the column's histogram.
    running: np.ndarray
    #: Each kept row's histogram cell. The rows are sorted by group, and then by cell.
    cells: np.ndarray
    #: For each row, the index of the next row of another class or group.
    changes: np.ndarray
    #: Where each group starts, and the last one ends.
    groups: np.ndarray
    sample_rows: int


class _BinnedSample:
    """The sample under the current splits.

    A row's entry in `words` is the sum of a hash for each of its bins, so that one column's splits
    can change without hashing the other columns again.
    """

    def __init__(
        self, rows: CellSample, histograms: Mapping[str, Histogram], n_bins: Mapping[str, int]
    ) -> None:
        self.rows, self.running = rows, {}
        self.splits: Splits = {}
        for name, (counts, *_) in histograms.items():
            bins, weights = min(n_bins[name], len(counts)), counts.sum(axis=1)
            self.splits[name] = even_splits(weights, bins) if bins else np.empty(0, np.int64)
            self.running[name] = cumulative_counts(counts)
        self.searchable = [name for name, splits in self.splits.items() if len(splits)]
        self.salts = {name: i << 32 for i, name in enumerate(histograms)}
        self.words = np.zeros(len(rows.classes), np.uint64)
        for name, splits in self.splits.items():
            self._add(self.words, name, splits, 1)

    def _add(self, words: np.ndarray, name: str, splits: np.ndarray, times: int) -> None:
        cells = len(self.running[name])
        _add_hashes(words, self.rows.cells[name], splits, cells, self.salts[name], times)

    def _words_for(self, name: str, splits: np.ndarray) -> np.ndarray:
        words = self.words.copy()
        self._add(words, name, self.splits[name], -1)
        self._add(words, name, splits, 1)
        return words

    def cut(self, name: str, splits: np.ndarray) -> None:
        self.words = self._words_for(name, splits)
        self.splits[name] = splits

    def granules(self) -> Granules:
        return Granules(self.words, self.rows.classes)

    def information(self, name: str) -> float:
        return _explained_share(self.running[name], self.splits[name])

    def scores(self) -> tuple[float, float]:
        """Return the ``score`` and ``dependency`` of `history_` for the current splits."""
        degree = self.granules().dependency
        return degree + _INFORMATION_WEIGHT * sum(map(self.information, self.searchable)), degree

    def landscape(self, name: str) -> _Landscape:
        others = Granules(self._words_for(name, self.splits[name][:0]), self.rows.classes)
        points, running = self.rows.cells[name], self.running[name]
        (rows,) = np.nonzero(others.undecided & (points >= 0))
        rows = rows[(others.labels[rows].astype(np.int64) * len(running) + points[rows]).argsort()]
        changes, groups = _boundaries(others.labels[rows], self.rows.classes[rows])
        return _Landscape(running, points[rows], changes, groups, len(points))


@kernel()
def _add_hashes(
    words: np.ndarray, points: np.ndarray, splits: np.ndarray, cells: int, salt: int, times: int
) -> None:
    """Add `times` the hash of each row's bin to `words`."""
    hashes, bin_ = np.empty(cells, np.uint64), 0
    for cell in range(cells):
        while bin_ < len(splits) and splits[bin_] <= cell:
            bin_ += 1
        hashes[cell] = mix(np.uint64(salt + bin_))
    for i in range(len(words)):
        word = hashes[points[i]] if points[i] >= 0 else mix(np.uint64(salt + points[i]))
        words[i] += word * np.uint64(times)


@kernel()
def _boundaries(groups: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `changes` and `groups` of a `_Landscape`, for rows sorted by group."""
    size = change = free = len(groups)
    changes, starts = np.empty(size, np.int64), np.empty(size + 1, np.int64)
    starts[size] = size
    for i in range(size - 1, -1, -1):
        changes[i] = change
        if i == 0 or groups[i] != groups[i - 1]:
            free -= 1
            change = starts[free] = i
        elif classes[i] != classes[i - 1]:
            change = i
    return changes, starts[free:]


@kernel()
def _explained_share(running: np.ndarray, splits: np.ndarray) -> float:
    """Return the share of the class entropy that the bins explain."""
    first: Any = np.int64(0)
    last, left = len(running) - 1, 0.0
    whole = total_entropy_between(running, first, last)
    for i in range(len(splits) + 1):
        stop = splits[i] if i < len(splits) else last
        first, left = stop, left + total_entropy_between(running, first, stop)
    return 1 - left / whole if whole > 0 else 0.0


@kernel()
def _count_decided(landscape: _Landscape, splits: np.ndarray) -> int:
    """Count the rows that share their group and bin with no other class."""
    decided = 0
    for group in range(len(landscape.groups) - 1):
        first, end = landscape.groups[group], landscape.groups[group + 1]
        for split in splits:
            stop, high = first, end
            while stop < high:
                middle = (stop + high) // 2
                below = landscape.cells[middle] < split
                stop, high = middle + 1 if below else stop, high if below else middle
            if stop > first and landscape.changes[first] >= stop:
                decided += stop - first
            first = stop
        if end > first and landscape.changes[first] >= end:
            decided += end - first
    return decided


@kernel()
def _fitness(landscape: _Landscape, splits: np.ndarray) -> float:
    degree = _count_decided(landscape, splits) / landscape.sample_rows
    return degree + _INFORMATION_WEIGHT * _explained_share(landscape.running, splits)


@kernel()
def _random(rng: np.ndarray) -> float:
    """Return a uniform number in [0, 1), and advance the generator's `rng` state."""
    rng[0] += np.uint64(1)
    return float(mix(rng[0]) >> np.uint64(11)) / 2.0**53


@kernel()
def _clip_and_sort(fish: np.ndarray, last: int) -> None:
    """Clip a fish's splits to the range 1 to `last`, and sort them in place."""
    for i in range(len(fish)):
        cut, j = min(max(fish[i], 1), last), i
        while j and fish[j - 1] > cut:
            fish[j] = fish[j - 1]
            j -= 1
        fish[j] = cut


@kernel()
def _random_neighbour(fish: np.ndarray, out: np.ndarray, reach: float, rng: np.ndarray) -> None:
    """Write a random place within `reach` of `fish` to `out`.

    Distances are log-uniform, so that small moves are common enough to make a cut exact.
    """
    forced = int(_random(rng) * len(fish))
    for i in range(len(fish)):
        moves = i == forced or _random(rng) * len(fish) < 0.5
        distance = int((reach + 1) ** _random(rng)) if moves else 0
        out[i] = fish[i] + (distance if _random(rng) < 0.5 else -distance)


@kernel()
def _run_swarm(
    landscape: _Landscape,
    start: np.ndarray,
    size: int,
    steps: int,
    sight: float,
    crowding: float,
    rng: np.ndarray,
) -> np.ndarray:
    """Run the swarm, and return the fittest splits found. One fish begins at `start`."""
    last, cuts = len(landscape.running) - 2, len(start)
    reach, swarm, fitnesses = sight * last, np.empty((size, cuts), np.int64), np.empty(size)
    best, best_fitness, goal = np.empty(cuts, np.int64), -np.inf, np.empty(cuts, np.int64)
    for f in range(size):
        for i in range(cuts):
            swarm[f, i] = 1 + int(_random(rng) * last) if f else start[i]
        _clip_and_sort(swarm[f], last)
        fitnesses[f] = _fitness(landscape, swarm[f])
        if fitnesses[f] > best_fitness:
            best_fitness = fitnesses[f]
            _copy(swarm[f], best)
    for move in range(steps * size):
        fish, own = swarm[move % size], fitnesses[move % size]
        neighbours = 0
        for i in range(cuts):
            goal[i] = 0
        for f in range(size):
            distance = 0
            for i in range(cuts):
                distance = max(distance, abs(swarm[f, i] - fish[i]))
            if f != move % size and distance <= reach:
                neighbours += 1
                for i in range(cuts):
                    goal[i] += swarm[f, i]
        fitness = -1.0
        if 0 < neighbours <= crowding * size:
            for i in range(cuts):
                goal[i] = round(goal[i] / neighbours)
            fitness = _fitness(landscape, goal)
        for _ in range(_TRIES + 1):  # the last place looked at is the random step
            if fitness <= own:
                _random_neighbour(fish, goal, reach, rng)
                _clip_and_sort(goal, last)
                fitness = _fitness(landscape, goal)
        _copy(goal, fish)
        fitnesses[move % size] = fitness
        # The best place so far is searched too, since the fish that found it swims on.
        if fitness <= best_fitness:
            _random_neighbour(best, goal, last, rng)
            _clip_and_sort(goal, last)
            fitness = _fitness(landscape, goal)
        if fitness > best_fitness:
            best_fitness = fitness
            _copy(goal, best)
    # Last, single cuts move by halving distances, while that raises the fitness.
    distance = last
    while distance:
        before = best_fitness
        for move in range(2 * cuts):
            _copy(best, goal)
            goal[move // 2] += distance if move % 2 else -distance
            _clip_and_sort(goal, last)
            fitness = _fitness(landscape, goal)
            if fitness > best_fitness:
                best_fitness = fitness
                _copy(goal, best)
        distance = distance if best_fitness > before else distance // 2
    return best


@kernel()
def _copy(fish: np.ndarray, into: np.ndarray) -> None:
    for i in range(len(fish)):
        into[i] = fish[i]


def _drop_weak_splits(
    landscape: _Landscape, splits: np.ndarray, histogram: Histogram
) -> np.ndarray:
    """Drop the splits that decide no row and whose gain chance or rank error could explain."""
    splits, whole = np.unique(splits), landscape.running[-1]
    chance = max(int(np.count_nonzero(whole)) - 1, 1) * math.log(whole.sum())

    def doubtful(i: int) -> bool:
        if histogram.slack is None:
            return False
        bins = np.add.reduceat(histogram.counts, np.r_[0, splits])
        return not differ_significantly(
            bins[i], bins[i + 1], histogram.slack, chi_threshold(histogram.counts)
        )

    while len(splits):
        decided, explained = (
            _count_decided(landscape, splits),
            _explained_share(landscape.running, splits),
        )
        fewer = [np.delete(splits, i) for i in range(len(splits))]
        losses = {
            i: (explained - _explained_share(landscape.running, rest)) * total_entropy(whole)
            for i, rest in enumerate(fewer)
            if _count_decided(landscape, rest) == decided
        }
        removable = [i for i, loss in losses.items() if loss <= chance or doubtful(i)]
        if not removable:
            break
        splits = fewer[min(removable, key=losses.__getitem__)]
    return splits
