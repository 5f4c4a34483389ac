"""Cuts found by an artificial fish swarm."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from dask_reduce.base.plan import Field, Fields
from dask_reduce.binning.base import Fitting
from dask_reduce.binning.merging import chi_threshold, differ
from dask_reduce.binning.representatives import even_splits
from dask_reduce.binning.supervised import Histogram, Rows, Splits, WholeTableBinner, binned_view
from dask_reduce.binning.transform import Bin
from dask_reduce.core.hashing import mix
from dask_reduce.core.jit import kernel
from dask_reduce.core.params import real_number, whole_number
from dask_reduce.roughsets.consistency import Consistency, Granules, measure
from dask_reduce.roughsets.minimal_rules import MinimalRules, minimal_rules
from dask_reduce.stats.entropy import running_counts, total_entropy, total_entropy_between

#: What explaining the whole class by one column is worth, beside a dependency degree of 1.
_INFORMATION = 0.1
_TRIES = 4
_MOST_ROUNDS = 20


def _history(rounds: Any) -> pd.DataFrame:
    return pd.DataFrame(rounds, columns=["score", "dependency"]).rename_axis("round")


class FishSwarmBinner(WholeTableBinner):
    """Search for the cuts that give the whole table the highest dependency degree.

    A fish is a set of cuts for one column. It moves toward the centre of its neighbours if that is
    richer and not crowded; or else toward a richer place in sight; or else at random. Each column
    is optimised in turn, from equal counts, until a round no longer raises the degree. Last, cuts
    that neither keep the degree nor tell the class are dropped.

    Food is the degree, plus a tenth of the share of the class's entropy that the column explains.
    That breaks the ties and near ties of wide or noisy tables, whose degree is about 1 or 0 for
    any cuts. The information is from all rows, in one pass. The degree is from `sample_rows`
    seeded rows, drawn in a second; if the table has more, a third measures the result.

    Parameters
    ----------
    n_bins
        The most bins, or a mapping from columns to that.
    n_fish, n_steps
        The size of the swarm, and its moves for each column and round.
    sight
        How far a fish sees, as a share of the column's values.
    crowding
        A place is crowded if more than this share of the swarm is in sight.

    The other parameters and attributes are those of :class:`MDLPBinner`.

    Attributes
    ----------
    history_ : pandas.DataFrame
        At the start and after each round: the ``score``, which is the degree plus all columns'
        tenths, and the ``dependency`` degree, on the sample.
    consistency_ : Consistency
        Of the binned columns, on all rows.
    sample_rows_ : int
        How many rows the search saw.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["a"] * 15})
    >>> binner = dr.FishSwarmBinner().fit(frame, "label")
    >>> binner.cuts_, binner.consistency_.dependency
    ({'x': array([19.5, 44.5])}, 1.0)
    """

    _default_bins = 4
    _other_bins = ()
    _saved: ClassVar[Fields] = {"history": Field(_history, pd.DataFrame.to_numpy)}

    def __init__(
        self,
        n_bins: Any = 4,
        output: str = "code",
        *,
        n_fish: int = 16,
        n_steps: int = 25,
        sight: float = 0.3,
        crowding: float = 0.6,
        sample_rows: int = 20_000,
        random_state: int | None = 0,
        columns: Any = None,
        special: Any = None,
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
        whole_number("n_fish", self.n_fish, 1, 1000)
        whole_number("n_steps", self.n_steps, 1, 10_000)
        for name in ("sight", "crowding"):
            real_number(name, getattr(self, name), above=0, most=1)

    def _search(
        self, fitting: Fitting, histograms: Mapping[str, Histogram], rows: Rows, seed: int
    ) -> tuple[Splits, Consistency]:
        assert fitting.target is not None
        table = _Table(rows, histograms, fitting.n_bins)
        luck = np.random.SeedSequence(seed).generate_state(1, np.uint64)
        swarm = self.n_fish, self.n_steps, float(self.sight), float(self.crowding)
        history = [table.scores()]
        for _ in range(_MOST_ROUNDS):
            for name in table.open:
                table.cut(name, _swim(table.pond(name), table.splits[name], *swarm, luck))
            history.append(table.scores())
            if history[-1][1] <= history[-2][1]:
                break
        for name in sorted(table.open, key=table.information):
            table.cut(name, _pruned(table.pond(name), table.splits[name], histograms[name]))
        self.history_ = _history(history)
        if rows.whole:
            return table.splits, table.granules().consistency
        view = binned_view(fitting, histograms, table.splits)
        return table.splits, measure(fitting.dataset, fitting.target, [view])[0]

    def rules(self, X: Any, y: Any, sample_rows: int = 10_000) -> MinimalRules:
        """The :func:`minimal_rules` of the binned data, with intervals as their conditions."""
        binned = self._apply(X, Bin(self.complete_bins(), "interval"), self._input_labels)
        return minimal_rules(
            binned, y, self._labels, sample_rows=sample_rows, random_state=self.random_state
        )


class _Pond(NamedTuple):
    """What a fish's food depends on, while the other columns' cuts stand still."""

    #: The histogram's class counts before each point.
    running: np.ndarray
    #: The points of the sample's rows that this column could decide, ascending in each group.
    places: np.ndarray
    #: For each of those rows, the next one of another class or group.
    changes: np.ndarray
    #: Where each group starts, and the last one ends.
    groups: np.ndarray
    sample_rows: int


class _Table:
    """The sample under the cuts so far. A row's word is the sum of a hash for each of its bins."""

    def __init__(
        self, rows: Rows, histograms: Mapping[str, Histogram], n_bins: Mapping[str, int]
    ) -> None:
        self.rows, self.running = rows, {}
        self.splits: Splits = {}
        for name, (counts, *_) in histograms.items():
            bins, weights = min(n_bins[name], len(counts)), counts.sum(axis=1)
            self.splits[name] = even_splits(weights, bins) if bins else np.empty(0, np.int64)
            self.running[name] = running_counts(counts)
        self.open = [name for name, splits in self.splits.items() if len(splits)]
        self.salts = {name: i << 32 for i, name in enumerate(histograms)}
        self.words = np.zeros(len(rows.classes), np.uint64)
        for name, splits in self.splits.items():
            self._add(self.words, name, splits, 1)

    def _add(self, words: np.ndarray, name: str, splits: np.ndarray, times: int) -> None:
        cells = len(self.running[name])
        _add_hashes(words, self.rows.points[name], splits, cells, self.salts[name], times)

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
        return _explained(self.running[name], self.splits[name])

    def scores(self) -> tuple[float, float]:
        degree = self.granules().dependency
        return degree + _INFORMATION * sum(map(self.information, self.open)), degree

    def pond(self, name: str) -> _Pond:
        others = Granules(self._words_for(name, self.splits[name][:0]), self.rows.classes)
        points, running = self.rows.points[name], self.running[name]
        (rows,) = np.nonzero(others.undecided & (points >= 0))
        rows = rows[(others.labels[rows].astype(np.int64) * len(running) + points[rows]).argsort()]
        changes, groups = _boundaries(others.labels[rows], self.rows.classes[rows])
        return _Pond(running, points[rows], changes, groups, len(points))


@kernel()
def _add_hashes(
    words: np.ndarray, points: np.ndarray, splits: np.ndarray, cells: int, salt: int, times: int
) -> None:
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
    """A pond's `changes` and `groups`."""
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
def _explained(running: np.ndarray, splits: np.ndarray) -> float:
    """The share of the class's entropy that the bins explain."""
    first: Any = np.int64(0)
    last, left = len(running) - 1, 0.0
    whole = total_entropy_between(running, first, last)
    for i in range(len(splits) + 1):
        stop = splits[i] if i < len(splits) else last
        first, left = stop, left + total_entropy_between(running, first, stop)
    return 1 - left / whole if whole > 0 else 0.0


@kernel()
def _decided(pond: _Pond, splits: np.ndarray) -> int:
    """The pond's rows that share their group and bin with no other class."""
    decided = 0
    for group in range(len(pond.groups) - 1):
        first, end = pond.groups[group], pond.groups[group + 1]
        for split in splits:
            stop, high = first, end
            while stop < high:
                middle = (stop + high) // 2
                below = pond.places[middle] < split
                stop, high = middle + 1 if below else stop, high if below else middle
            if stop > first and pond.changes[first] >= stop:
                decided += stop - first
            first = stop
        if end > first and pond.changes[first] >= end:
            decided += end - first
    return decided


@kernel()
def _food(pond: _Pond, splits: np.ndarray) -> float:
    degree = _decided(pond, splits) / pond.sample_rows
    return degree + _INFORMATION * _explained(pond.running, splits)


@kernel()
def _random(luck: np.ndarray) -> float:
    """From 0 up to 1. `luck` holds the generator's state."""
    luck[0] += np.uint64(1)
    return float(mix(luck[0]) >> np.uint64(11)) / 2.0**53


@kernel()
def _settle(fish: np.ndarray, last: int) -> None:
    """Put a fish's cuts in range and in order."""
    for i in range(len(fish)):
        cut, j = min(max(fish[i], 1), last), i
        while j and fish[j - 1] > cut:
            fish[j] = fish[j - 1]
            j -= 1
        fish[j] = cut


@kernel()
def _look(fish: np.ndarray, seen: np.ndarray, reach: float, luck: np.ndarray) -> None:
    """A random place in sight. Near ones are as likely as far ones, so that cuts can get exact."""
    sure = int(_random(luck) * len(fish))
    for i in range(len(fish)):
        moves = i == sure or _random(luck) * len(fish) < 0.5
        distance = int((reach + 1) ** _random(luck)) if moves else 0
        seen[i] = fish[i] + (distance if _random(luck) < 0.5 else -distance)


@kernel()
def _swim(
    pond: _Pond,
    start: np.ndarray,
    size: int,
    steps: int,
    sight: float,
    crowding: float,
    luck: np.ndarray,
) -> np.ndarray:
    """The richest place that any fish found. One fish starts from the present cuts."""
    last, cuts = len(pond.running) - 2, len(start)
    reach, swarm, foods = sight * last, np.empty((size, cuts), np.int64), np.empty(size)
    best, richest, goal = np.empty(cuts, np.int64), -np.inf, np.empty(cuts, np.int64)
    for f in range(size):
        for i in range(cuts):
            swarm[f, i] = 1 + int(_random(luck) * last) if f else start[i]
        _settle(swarm[f], last)
        foods[f] = _food(pond, swarm[f])
        if foods[f] > richest:
            richest = foods[f]
            _copy(swarm[f], best)
    for move in range(steps * size):
        fish, own = swarm[move % size], foods[move % size]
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
        food = -1.0
        if 0 < neighbours <= crowding * size:
            for i in range(cuts):
                goal[i] = round(goal[i] / neighbours)
            food = _food(pond, goal)
        for _ in range(_TRIES + 1):  # the last place looked at is the random step
            if food <= own:
                _look(fish, goal, reach, luck)
                _settle(goal, last)
                food = _food(pond, goal)
        _copy(goal, fish)
        foods[move % size] = food
        # The best place so far is searched too, since the fish that found it swims on.
        if food <= richest:
            _look(best, goal, last, luck)
            _settle(goal, last)
            food = _food(pond, goal)
        if food > richest:
            richest = food
            _copy(goal, best)
    # Last, single cuts move by halving distances, while that gives more food.
    distance = last
    while distance:
        before = richest
        for move in range(2 * cuts):
            _copy(best, goal)
            goal[move // 2] += distance if move % 2 else -distance
            _settle(goal, last)
            food = _food(pond, goal)
            if food > richest:
                richest = food
                _copy(goal, best)
        distance = distance if richest > before else distance // 2
    return best


@kernel()
def _copy(fish: np.ndarray, into: np.ndarray) -> None:
    for i in range(len(fish)):
        into[i] = fish[i]


def _pruned(pond: _Pond, splits: np.ndarray, histogram: Histogram) -> np.ndarray:
    """Without the cuts that decide no row, and tell no more than chance or the rank error would."""
    splits, whole = np.unique(splits), pond.running[-1]
    chance = max(int(np.count_nonzero(whole)) - 1, 1) * math.log(whole.sum())

    def doubtful(i: int) -> bool:
        if histogram.slack is None:
            return False
        bins = np.add.reduceat(histogram.counts, np.r_[0, splits])
        return not differ(bins[i], bins[i + 1], histogram.slack, chi_threshold(histogram.counts))

    while len(splits):
        decided, explained = _decided(pond, splits), _explained(pond.running, splits)
        fewer = [np.delete(splits, i) for i in range(len(splits))]
        losses = {
            i: (explained - _explained(pond.running, rest)) * total_entropy(whole)
            for i, rest in enumerate(fewer)
            if _decided(pond, rest) == decided
        }
        spare = [i for i, loss in losses.items() if loss <= chance or doubtful(i)]
        if not spare:
            break
        splits = fewer[min(spare, key=losses.__getitem__)]
    return splits
