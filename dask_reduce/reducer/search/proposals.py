"""Which columns to drop or bin, and in what order, as far as one model tells without retraining.

A harm is the rise of the squared error, as a share of the target's variance. It only suggests what
to try: every proposal is then trained and scored.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import dask
import numpy as np
import xgboost

from dask_reduce.binning.methods.quantile import QuantileBinner
from dask_reduce.engine.graph import Partitioned
from dask_reduce.models.encoding import quantile_codes, quantile_cuts
from dask_reduce.models.inputs import Examples, Input
from dask_reduce.models.learner import Model
from dask_reduce.models.scikit_learn import one_thread
from dask_reduce.reducer.evaluation.baseline import Judge
from dask_reduce.reducer.evaluation.features import Feature
from dask_reduce.reducer.evaluation.trials import Recipe, Trials

_LADDER = (64, 16, 8, 4)
_MOST_BINNED, _MOST_COMPARED = 60, 300  # features
_LEAST_PROBED, _MOST_PROBED = 400, 40_000  # rows
_MOST_CELLS, _TASKS = 2_000_000_000, 8
_LEAST_CORRELATION = 0.9

#: A feature with its number of bins, or with None for dropping it.
Change = tuple[Feature, int | None]


@dataclass(frozen=True)
class Harms:
    of_change: dict[Change, float]
    #: The share of the target's variance that the model explains.
    explained: float
    #: For a feature that a more important one resembles, the share of its harm that is its own.
    own_share: dict[Feature, float]

    @property
    def of_dropping(self) -> dict[Feature, float]:
        return {f: harm for (f, level), harm in self.of_change.items() if level is None}

    @property
    def ranking(self) -> list[Feature]:
        """The most important first."""
        harms = self.of_dropping
        return sorted(harms, key=harms.__getitem__, reverse=True)

    def without_bins_of(self, features: Collection[Feature]) -> Self:
        kept = {(f, n): h for (f, n), h in self.of_change.items() if not (n and f in features)}
        return replace(self, of_change=kept)

    def without_substitutes(self) -> Self:
        return replace(self, own_share={})


class _Probe:
    """Some validation rows, and how a model's predictions for them respond to changed columns."""

    def __init__(
        self, trials: Trials, recipe: Recipe, model: Model, held: Examples, size: int
    ) -> None:
        chosen = np.random.default_rng(trials.training.seed).permutation(len(held))[:size]
        self.trials, self.model = trials, model
        self.rows = trials.view(recipe).of(held.take(chosen)).materialized()
        self.shares = self.rows.weights / self.rows.weights.sum(dtype=np.float64)
        self.before, target = model.predict(self.rows), self.rows.target
        classes = trials.training.classes
        self.truth = np.eye(classes)[target] if classes else target[:, None]
        centred = self.truth - self.shares @ self.truth
        self.unit = np.abs(centred).max() or 1
        variances = self.shares @ (centred / self.unit) ** 2
        # Each class counts by its own variance, so that a rare one is not overlooked.
        self.factors = np.where(variances > 0, 1 / np.maximum(variances, 1e-300), 0) / len(
            variances
        )

    @property
    def explained(self) -> float:
        errors = ((self.before - self.truth) / self.unit) ** 2
        return float(1 - self.shares @ errors @ self.factors)

    def harms(self, changes: Sequence[Change]) -> list[float]:
        with one_thread(), xgboost.config_context(nthread=1):
            changed = itertools.starmap(self._changed, changes)
            harms = [*map(self._harm, self.model.predict_changed(self.rows, changed))]
        # A shuffled column errs twice over: its true value is gone, and a false one is there.
        pairs = zip(harms, changes, strict=True)
        return [harm / 2 if level is None else harm for harm, (_, level) in pairs]

    def _changed(self, feature: Feature, level: int | None) -> Mapping[Input, np.ndarray]:
        self.trials.training.check()
        if level is None:
            return {key: np.roll(self.rows.columns[key], 1) for key in feature.inputs}
        return dict(self.trials.view(Recipe(((feature, level),), 0)).of(self.rows).columns)

    def _harm(self, after: np.ndarray) -> float:
        """The measured rise plus its standard error, but no more than the predictions' movement.

        The movement needs no labels, so it is precise, but it also counts what was only overfitted.
        """
        moved, errors = (after - self.before) / self.unit, (self.before - self.truth) / self.unit
        movement = self.shares @ moved**2 @ self.factors
        rises = self.shares * ((moved * (moved + 2 * errors)) @ self.factors)
        return float(np.clip(rises.sum() + np.linalg.norm(rises), movement / 10, movement))


def probe(judge: Judge, recipe: Recipe, binnable: Collection[Feature]) -> Harms:
    """Shuffle each feature, and bin the important ones. It costs about half of one training."""
    trials, features = judge.trials, recipe.features
    fold = next(f for f in trials.folds.validation if len(trials.held((f,))))
    width, work = len(recipe.inputs), len(features) + 2 * min(len(binnable), _MOST_BINNED)
    trained = min(recipe.rows, judge.baseline.rows) * len(trials.folds.validation)
    size = min(2 * trained // work, _MOST_CELLS // (work * width), _MOST_PROBED)
    models = [trials.trial(recipe, learner, fold).model for learner in judge.learners]
    held, size = trials.held((fold,)), max(size, _LEAST_PROBED)
    probes = [_Probe(trials, recipe, model, held, size) for model in models]

    def measured(changes: Sequence[Change]) -> dict[Change, float]:
        """The worst over the learners. The models are here, so the tasks run here too."""
        step = len(changes) // _TASKS + 1
        runs = [changes[i : i + step] for i in range(0, len(changes), step)]
        tasks = [Partitioned(runs).run("trial", p.harms).chained() for p in probes]
        found = dask.compute(*tasks, scheduler="threads")
        return dict(zip(changes, np.max(found, axis=0).tolist(), strict=True))

    harms = Harms(measured([(feature, None) for feature in features]), probes[0].explained, {})
    ranking = harms.ranking
    binnings: list[Change] = [
        (feature, count)
        for feature in [feature for feature in ranking if feature in binnable][:_MOST_BINNED]
        for count in _LADDER
        if feature.points and len(feature.points.values) > 1.5 * count
    ]
    of_change = harms.of_change | measured(binnings)
    return Harms(of_change, harms.explained, _own_shares(probes[0].rows, ranking))


def _own_shares(rows: Examples, ranking: Sequence[Feature]) -> dict[Feature, float]:
    """One less the greatest squared rank correlation with a more important number."""
    numbers = [f for f in ranking if f.inputs[0].form == "number"][:_MOST_COMPARED]
    if len(numbers) < 2:
        return {}
    columns = (rows.columns[feature.inputs[0]] for feature in numbers)
    ranks = np.array([quantile_codes(values, quantile_cuts(values)) for values in columns], float)
    ranks -= ranks.mean(axis=1, keepdims=True)
    ranks /= np.maximum(np.linalg.norm(ranks, axis=1, keepdims=True), 1e-30)
    closest = np.abs(np.tril(ranks @ ranks.T, -1)).max(axis=1)
    return {
        feature: max(1 - correlation**2, 0.01)
        for feature, correlation in zip(numbers, closest.tolist(), strict=True)
        if correlation >= _LEAST_CORRELATION
    }


@dataclass(frozen=True)
class Path:
    """Ever narrower rows: the changes in order of their harm for each byte that they save."""

    start: Recipe
    changes: Sequence[Change]
    #: Before the first change and after each: the summed harm, and the bytes of a row's features.
    harms: np.ndarray
    row_bytes: np.ndarray

    @classmethod
    def of(
        cls,
        start: Recipe,
        harms: Harms,
        droppable: Collection[Feature],
        dropped_after: Mapping[Feature, Feature],
    ) -> Self:
        """A feature in `dropped_after` may go only once the one that it maps to has gone."""
        best = harms.ranking[0]
        offers: dict[Feature, list[_Offer]] = {feature: [] for feature in start.features}
        for (feature, level), harm in harms.of_change.items():
            if level is not None:
                offers[feature].append(_Offer(level, harm, _binned_bytes(feature, level)))
            elif feature in droppable and feature is not best:
                offers[feature].append(_Offer(None, harm * harms.own_share.get(feature, 1), 0))
        moves = [move for feature, own in offers.items() for move in _convex_moves(feature, own)]
        drop_prices = {move.feature: move.price for move in moves if move.level is None}

        def turn(move: _Move) -> tuple[float, bool]:
            """Its own price; or, if it must wait, just after the drop that it waits for."""
            first = dropped_after.get(move.feature) if move.level is None else None
            waited = drop_prices.get(first, np.inf) if first in offers else -np.inf
            return max(move.price, waited), waited >= move.price

        moves = sorted((move for move in moves if turn(move)[0] < np.inf), key=turn)
        whole = sum(feature.row_bytes for feature in start.features)
        return cls(
            start,
            [(move.feature, move.level) for move in moves],
            np.cumsum([0, *(move.harm for move in moves)]),
            whole - np.cumsum([0, *(move.saved for move in moves)]),
        )

    def recipe(self, steps: int, rows: int) -> Recipe:
        levels: dict[Feature, int | None] = dict(self.start.levels)
        levels.update(itertools.islice(self.changes, steps))
        return Recipe(tuple((f, level) for f, level in levels.items() if level is not None), rows)


class _Offer(NamedTuple):
    """A feature's harm and bytes with so many bins, or if it is dropped."""

    level: int | None
    harm: float
    bytes: float


class _Move(NamedTuple):
    """From one of a feature's offers to the next: the harm that is added, and the bytes saved."""

    feature: Feature
    level: int | None
    harm: float
    saved: float

    @property
    def price(self) -> float:
        return self.harm / self.saved


def _convex_moves(feature: Feature, offers: Sequence[_Offer]) -> list[_Move]:
    """Along the lower convex hull of the offers. Each move saves at least a tenth of the bytes."""
    moves, harm, size = [], 0.0, feature.row_bytes
    while possible := [
        _Move(feature, offer.level, max(offer.harm - harm, 0), size - offer.bytes)
        for offer in offers
        if offer.bytes < 0.9 * size
    ]:
        moves.append(move := min(possible, key=lambda each: (each.price, -each.saved)))
        harm, size = harm + move.harm, size - move.saved
    return moves


def _binned_bytes(feature: Feature, count: int) -> float:
    """Parquet packs each bin's number in whole bits, and compression gains little on those."""
    cuts = feature.bins(count, QuantileBinner).cuts
    return max(len(cuts).bit_length(), 0.1) / 8
