"""Choosing columns, bins and rows together, on the validation rows alone."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from dask_reduce.pipeline.recipes import RAW, Recipe
from dask_reduce.pipeline.scores import Score
from dask_reduce.pipeline.trials import MANY_COLUMNS, Trial, Trials

_LADDER = (64, 16, 8, 4)
_MOST_PROBED = 40  # columns whose bins are tried in one round
_FIRST_ROWS, _LEAST_ROWS = 16_000, 200
_MOST_PROPOSALS = 12
_SHORTEST_LIST = 50  # columns
#: The test rows are as noisy as the validation rows, so a 95% margin is widened by the root of 2.
CONFIDENCE = 0.99
#: The share of the allowed loss that is kept back besides: the best of many trials was lucky, and
#: the output's rows are not quite those that were trained on.
_RESERVE = 0.15
#: With more than this share of the loss left once the rows are settled, narrowing goes on.
_WORTH_SPENDING = 0.15
#: A sample of more than this share of a table saves less than its weights cost.
_NEARLY_ALL = 0.8
#: The loss from having few rows falls about as rows to the power of minus this.
_LEARNING_RATE = 0.8

#: For each level that a column could take, with None for dropping it: its harm and its bytes.
Offers = dict[str, dict[int | None, tuple[float, float]]]


@dataclass(frozen=True)
class Freedom:
    """What the search may change."""

    rows: bool
    droppable: Collection[str]
    binnable: Collection[str]
    #: Columns that another one nearly equals. Their harm is overrated, so they are tried first.
    redundant: Collection[str]
    #: What a row of the target and its weight take, whatever is chosen.
    fixed_bytes: float


class Search:
    def __init__(self, trials: Trials, baseline: Trial, max_loss: float, free: Freedom) -> None:
        self.trials, self.baseline, self.max_loss, self.free = trials, baseline, max_loss, free
        #: What the search narrows down: the baseline, or some of its columns.
        self.shortlist = self._shortlisted()

    def loss(self, recipe: Recipe) -> Score:
        return self.baseline.score - self.trials.run(recipe).score

    def margin(self, recipe: Recipe) -> float:
        return self.loss(recipe).reach(CONFIDENCE) + _RESERVE * self.max_loss

    def passes(self, recipe: Recipe) -> bool:
        return self.loss(recipe).value + self.margin(recipe) <= self.max_loss

    def row_bytes(self, recipe: Recipe) -> float:
        return (
            sum(self.trials.features.size(*level) for level in recipe.levels)
            + self.free.fixed_bytes
        )

    def best(self, start: Recipe) -> Recipe:
        """The smallest recipe that passes, or else `start`."""
        left_out = {*self.baseline.recipe.names} - {*self.shortlist.names}
        narrow = start.with_levels({n: level for n, level in start.levels if n not in left_out})
        narrow = self._fewest_rows(narrow, 0) if self.free.rows else narrow
        if not self.passes(narrow):
            return start
        accepted = [narrow, *self._narrowed(narrow, self.free.rows)]
        passing = list(filter(self.passes, accepted))
        # If no number of rows makes up for the last narrowing, it is taken back.
        for recipe in reversed(accepted) if self.free.rows else ():
            if self.passes(fewest := self._fewest_rows(recipe, 2)):
                passing.append(fewest)
                break
        best = min(passing, key=lambda recipe: recipe.rows * self.row_bytes(recipe))
        unspent = 1 - (self.loss(best).value + self.margin(best)) / self.max_loss
        taken_back = len(accepted) > 1 and best.levels == narrow.levels
        if self.free.rows and (taken_back or unspent > _WORTH_SPENDING):
            *_, best = best, *self._narrowed(best, more_rows=False)
        return best

    def _shortlisted(self) -> Recipe:
        """Of very many columns, the few that the baseline relies on, if they do as well as all.

        A model's cost grows with its columns however few its rows are, so columns must go first.
        """
        whole, droppable = self.baseline.recipe, set(self.free.droppable)
        if len(droppable.intersection(whole.names)) <= MANY_COLUMNS:
            return whole
        ranked = [name for name in self.trials.importance(self.baseline) if name in droppable]
        size, passing = _SHORTEST_LIST, []
        while 2 * size <= len(ranked):
            left_out, size = set(ranked[size:]), 2 * size
            recipe = self.trials.raw((n for n in whole.names if n not in left_out), whole.rows)
            if self.passes(recipe):
                if self.loss(recipe).value <= _RESERVE * self.max_loss:
                    return recipe
                passing.append(recipe)
        return passing[0] if passing else whole

    def _fewest_rows(self, recipe: Recipe, refinements: int) -> Recipe:
        """Halve or double the rows until passing changes, and then bisect."""
        most, rows = self.trials.most_rows, recipe.rows
        least = min(max(_LEAST_ROWS, 20 * self.trials.learner.classes), most)
        while not refinements and rows > _FIRST_ROWS:
            rows //= 2

        def passes(size: int) -> bool:
            return self.passes(replace(recipe, rows=size))

        while not passes(rows) and rows < most:
            rows = most if 2.5 * rows > most else 2 * rows
        if not passes(rows):
            return replace(recipe, rows=most)
        while rows // 2 >= least and passes(rows // 2):
            rows //= 2
        for step in (2**0.5, 2**0.25)[:refinements]:
            if least <= (fewer := round(rows / step)) <= _NEARLY_ALL * most and passes(fewer):
                rows = fewer
        return replace(recipe, rows=rows)

    def _narrowed(self, first: Recipe, more_rows: bool) -> Iterator[Recipe]:
        """Ever smaller rows. A refused proposal is followed by a more timid one.

        With `more_rows`, one that fails is accepted if more rows promise to make up for it.
        """

        def is_gain(old: Recipe, new: Recipe) -> bool:
            if not more_rows:
                return self.passes(new)
            return self._foreseen_bytes(first, new) < self._foreseen_bytes(first, old)

        spare = set(self.free.redundant) & set(self.free.droppable)
        recipe = first.with_levels({n: level for n, level in first.levels if n not in spare})
        if recipe != first and is_gain(first, recipe):
            yield recipe
        else:
            recipe = first
        offers, boldness = self._offers(recipe), 1.0
        for _ in range(_MOST_PROPOSALS):
            size = self.row_bytes(recipe) * 0.6**boldness
            proposal = recipe.with_levels(_proposal(offers, size, boldness * self.max_loss / 2))
            if proposal != recipe and is_gain(recipe, proposal):
                yield (recipe := proposal)
                offers = self._offers(recipe)
            elif (boldness := boldness / 2) < 0.2:
                return

    def _foreseen_bytes(self, first: Recipe, recipe: Recipe) -> float:
        """The output's size once its rows are tuned, by the learning curve's slope at `first`."""
        half = self.trials.done.get(replace(first, rows=first.rows // 2))
        step = self.trials.run(first).score.value - half.score.value if half else 0.0
        to_gain = max(step / (2**_LEARNING_RATE - 1), self.max_loss / 2)
        left = 1 - (self.loss(recipe).value + self.margin(recipe) - self.max_loss) / to_gain
        rows = recipe.rows * left ** (-1 / _LEARNING_RATE) if left > 0 else np.inf
        return rows * self.row_bytes(recipe) if rows <= self.trials.most_rows else np.inf

    def _offers(self, recipe: Recipe) -> Offers:
        features, trial, levels = self.trials.features, self.trials.run(recipe), dict(recipe.levels)
        importance = self.trials.importance(trial)
        changes = [
            (name, bins)
            for name in [*importance][:_MOST_PROBED]
            if name in self.free.binnable
            for bins in features.coarser(name, _LADDER)
            if levels[name] == RAW or bins < levels[name]
        ]
        offers: Offers = {n: {level: (0.0, features.size(n, level))} for n, level in levels.items()}
        for (name, bins), harm in zip(changes, self.trials.harms(trial, changes), strict=True):
            offers[name][bins] = harm, features.size(name, bins)
        best = next(iter(importance))
        for name in levels.keys() & set(self.free.droppable) - {best}:
            offers[name][None] = importance[name], 0.0
        return offers


def _proposal(offers: Offers, size: float, harm: float) -> Mapping[str, int]:
    """The least harmful levels that come down to `size` bytes; and further while within `harm`."""

    def chosen(price: float) -> dict[str, int | None]:
        return {
            name: min(own, key=lambda level: own[level][0] + price * own[level][1])
            for name, own in offers.items()
        }

    def totals(price: float) -> np.ndarray:
        return np.sum([offers[name][level] for name, level in chosen(price).items()], axis=0)

    def first_price(reached: Callable[[np.ndarray], bool]) -> tuple[float, float]:
        low, high = 1e-15, 1e3
        while high > 1.001 * low:
            middle = (low * high) ** 0.5
            low, high = (low, middle) if reached(totals(middle)) else (middle, high)
        return low, high

    price = max(first_price(lambda t: t[1] <= size)[1], first_price(lambda t: t[0] > harm)[0])
    return {name: level for name, level in chosen(price).items() if level is not None}
