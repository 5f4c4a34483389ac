"""Held-out rows and nested samples from one read, and how models trained on those compare."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import stdtrit

from dask_reduce.cases.allocation import Size
from dask_reduce.cases.drawing import Draw, Drawing
from dask_reduce.cases.keys import RandomKeys
from dask_reduce.cases.splitting import rows_to_test
from dask_reduce.cases.stratified import quotas_for
from dask_reduce.cases.thresholds import Thresholds
from dask_reduce.cases.training import Examples, features_of, running, target_of
from dask_reduce.core.batch import Batch
from dask_reduce.core.checks import whole_number
from dask_reduce.core.columns import subset, unused_name
from dask_reduce.core.groups import By
from dask_reduce.core.sizes import rows_within
from dask_reduce.errors import DataError
from dask_reduce.graph.dataset import estimated_width
from dask_reduce.graph.steps import Edit

_MOST_ROWS, _MOST_CELLS = 1_000_000, 1 << 24
_MOST_HELD_OUT, _HELD_OUT_SHARE = 50_000, 0.2
_START, _LEAST_START, _START_SHARE = 1000, 50, 32
_FOLDS, _LEAST_FOLD = 20, 5
_CONFIDENCE = 0.95
#: In standard errors. The test is repeated at each size, so it is stricter than `_CONFIDENCE`.
_CLEAR_ERRORS = 4


@dataclass(frozen=True)
class Trial:
    rows: int
    model: Any
    score: float
    folds: np.ndarray

    def against(self, best: "Trial | None", tolerance: float) -> dict[str, Any]:
        """Its row of the curve. Scores on the same folds share much noise, which cancels."""
        gain = noise = np.nan
        improved = True
        if best:
            gain, noise = self.score - best.score, _standard_error(self.folds - best.folds)
            by_chance = stdtrit(len(self.folds) - 1, _CONFIDENCE) * np.nan_to_num(noise)
            improved = bool(gain > max(tolerance * abs(best.score), by_chance))
        own = {"rows": self.rows, "score": self.score, "error": _standard_error(self.folds)}
        return own | {"gain": gain, "gain_error": noise, "improved": improved}


def _standard_error(folds: np.ndarray) -> float:
    return float(folds.std(ddof=1) / math.sqrt(len(folds))) if len(folds) > 1 else np.nan


class Pool:
    """In each stratum's random order, the first rows are held out, and the next are trained on."""

    def __init__(
        self, examples: Examples, keys: RandomKeys, test: Size | None, most: int | None
    ) -> None:
        self.strata, self.shares = examples.census.strata, examples.sizes
        rows, width = int(self.shares.sum()), len(examples.features) + 1
        fitting = max(_START, rows_within(estimated_width(examples.dataset, examples.features), 2))
        test = test or Size(min(_MOST_HELD_OUT, fitting, max(1, round(_HELD_OUT_SHARE * rows))))
        # Each class keeps a row to train on, and is tested if it has another.
        spare = np.maximum(self.shares - 1, 0)
        tested = int(np.clip(rows_to_test(test, rows), np.count_nonzero(spare), spare.sum()))
        if tested < 2:
            raise DataError(f"{rows:,} rows are too few to hold some out for a score.")
        self.held_out = quotas_for(self.strata, spare, tested, least=1)
        if most is None:
            most = max(_START, min(_MOST_ROWS, _MOST_CELLS // width, 2 * fitting))
        self.most = int(min(whole_number("max_rows", most, 1), rows - tested))
        self._fetch(examples, keys, self.held_out + self._quotas(self.most))
        self.test = self._examples(self.ranks < self.held_out[self.slots])
        self.folds = self._folds()

    def _quotas(self, rows: int) -> np.ndarray:
        return quotas_for(self.strata, self.shares - self.held_out, rows, least=1)

    def _fetch(self, examples: Examples, keys: RandomKeys, quotas: np.ndarray) -> None:
        columns = [*examples.features, examples.target]
        step = _DrawRanked(self.strata.by, keys, columns, examples.dataset.schema)
        drawing, rows = Drawing(examples.dataset, step, examples.census), int(quotas.sum())
        table = drawing.sample(drawing.thresholds(lambda strata: quotas, rows)).to_arrow()
        self.slots, luck, self.positions = (table.column(name).to_numpy() for name in step.writes)
        order = np.lexsort((luck, self.slots))
        self.ranks = np.empty(rows, np.int64)
        self.ranks[order] = np.arange(rows) - (np.cumsum(quotas) - quotas)[self.slots[order]]
        self.table, self.labels, self.target = table, examples.labels, examples.target

    def _examples(self, chosen: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        table = self.table.filter(chosen)
        return features_of(table, self.labels), target_of(table, self.target)

    def _folds(self) -> list[tuple[pd.DataFrame, np.ndarray]]:
        """A class too rare to divide is in every fold, since some scores need every class."""
        count = int(np.clip(self.held_out.max() // _LEAST_FOLD, 1, _FOLDS))
        held = self.ranks < self.held_out[self.slots]
        fold, rare = self.ranks[held] % count, self.held_out[self.slots[held]] < count
        features, target = self.test
        return [
            (features[mask], target[mask]) for i in range(count) for mask in [rare | (fold == i)]
        ]

    def sizes(self, start: int | None, growth: float) -> Iterator[int]:
        if start is None:
            start = max(_LEAST_START, min(_START, self.most // _START_SHARE))
            start = max(start, 2 * int(np.count_nonzero(self.shares)))
        rows = min(whole_number("start", start, 1), self.most)
        while rows < self.most:
            yield rows
            rows = max(rows + 1, round(rows * growth))
            if rows * math.sqrt(growth) > self.most:
                break  # a small last step would gain little, and so look like a level curve
        yield self.most

    def training(self, rows: int) -> np.ndarray:
        """Which of the pool's rows are in the sample of a size."""
        ranks = self.ranks - self.held_out[self.slots]
        return (ranks >= 0) & (ranks < self._quotas(rows)[self.slots])

    def trial(self, rows: int, model: Any, scorer: Any) -> Trial:
        examples = self._examples(self.training(rows))
        with running(model):
            model.fit(*examples)
            score, *folds = (float(scorer(model, *held)) for held in (self.test, *self.folds))
        if not math.isfinite(score):
            raise DataError(f"The score after {rows:,} rows is {score}. Choose another scoring.")
        return Trial(rows, model, score, np.array(folds))

    def beats_chance(self, trial: Trial, scorer: Any) -> bool:
        """Whether a model clearly scores better on the folds than with their targets shuffled."""
        shuffled = np.random.default_rng(0).permutation
        with running(trial.model):
            gains = trial.folds - [scorer(trial.model, X, shuffled(y)) for X, y in self.folds]
        return bool(gains.mean() > _CLEAR_ERRORS * np.nan_to_num(_standard_error(gains)))


class _DrawRanked(Draw):
    """Gives some columns of the rows drawn, then each one's stratum, key and position."""

    def __init__(self, by: By, keys: RandomKeys, columns: Sequence[str], schema: pa.Schema) -> None:
        super().__init__(by, keys)
        self.columns = columns
        self.added = pa.schema(
            (unused_name(schema, stem), type_)
            for stem, type_ in {"stratum": "int64", "key": "uint64", "position": "int64"}.items()
        )
        self.writes = self.added.names

    def output(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema([*subset(schema, self.columns), *self.added])

    def edit(self, batch: Batch, last: Thresholds) -> Edit:
        slots, keys, rows = self.drawn(batch, last)
        added = dict(zip(self.writes, (slots, keys, rows + batch.start), strict=True))
        return Edit(rows, lambda name: pa.array(added[name]), self.checksum(batch, last))
