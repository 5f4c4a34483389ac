"""Rows as the matrix of bytes that XGBoost is given, and a trained model of trees."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xgboost as xgb

from dask_reduce.graph.tasks import trim_heaps
from dask_reduce.models.encoding import FOLDS, Levels, LevelTotals, quantile_codes, quantile_cuts
from dask_reduce.models.examples import Columns, Examples
from dask_reduce.models.inputs import Input
from dask_reduce.models.learner import Model, Standardized, from_margins

#: A category with up to this many levels needs no target means.
_FEW_LEVELS = 16
#: Of a larger category, the commonest levels with so many rows get codes of their own.
_LEVEL_ROWS, _MOST_CODES = 50, 255
#: How many of a column's values, from all chunks together, are kept to find its quantiles.
_SKETCHED_CELLS, _MOST_SKETCHED = 8_000_000, 100_000
#: With many inputs, searching their histograms takes most of the time, so each gets fewer bins.
_WIDE_INPUTS, _WIDE_CUTS = 200, 48


@dataclass(frozen=True)
class Coding:
    """One input as columns of bytes.

    A number becomes its quantile bin. A small category becomes its level. A large one becomes the
    quantile bins of its target means, and then its level.
    """

    key: Input
    #: The cuts of each ordered column.
    cuts: Sequence[np.ndarray]
    levels: Levels | None = None
    #: How many levels have codes of their own. The others share one.
    named: int = 0

    def columns(self, rows: Examples) -> list[np.ndarray]:
        values = rows.columns[self.key]
        if self.levels is None:
            return [quantile_codes(values, self.cuts[0])]
        places = self.levels.places(values)
        cells = self.levels.cells(places, rows)
        pairs = zip(self.levels.tables, self.cuts, strict=False)
        columns = [quantile_codes(means, cuts)[cells] for means, cuts in pairs]
        if self.named:
            columns.append(np.minimum(places, self.named).astype(np.uint8))
        return columns

    @property
    def layout(self) -> list["Slot"]:
        slots = [Slot("q", len(cuts) + 1, False) for cuts in self.cuts]
        return [*slots, Slot("c", self.named, bool(slots))] if self.named else slots


@dataclass(frozen=True)
class Slot:
    """One column of the matrix."""

    #: XGBoost's name for ordered or categorical.
    feature_type: str
    greatest_code: int
    #: Whether it holds the levels of a large category.
    large: bool


def fit_codings(chunks: Standardized) -> tuple[list[Coding], list[Coding]]:
    """The codings for these training rows, and those for all other rows. It takes one pass."""
    inputs = list(chunks[0].columns)
    totals = {key: LevelTotals(len(chunks.shares)) for key in inputs if key.is_category}
    samples: dict[Input, list[np.ndarray]] = {key: [] for key in inputs}
    stride = chunks.rows // min(_SKETCHED_CELLS // len(inputs) + 1000, _MOST_SKETCHED) + 1
    ends, start = dict.fromkeys(inputs, np.array([np.nan, np.nan], np.float32)), 0
    for chunk in chunks:
        for key, values in chunk.columns.items():
            samples[key].append(values[start::stride].copy())
            if key.is_category:
                totals[key].add(values, chunk)
            else:  # the least and greatest values may be too rare to be sampled
                both = np.append(values, ends[key])
                ends[key] = np.array([np.fmin.reduce(both), np.fmax.reduce(both)])
        start = (start - len(chunk)) % stride
        del chunk, values  # or they would be held beside the next chunk
    if len(chunks) > 1:
        trim_heaps()
    for_training, for_others = [], []
    for key in inputs:
        sample = np.concatenate(samples.pop(key))
        if not key.is_category:
            fine = quantile_cuts(np.append(sample, ends[key]))
            step = len(fine) // _WIDE_CUTS + 1 if len(inputs) > _WIDE_INPUTS else 1
            for_training.append(Coding(key, [fine[step // 2 :: step]]))
            for_others.append(for_training[-1])
            continue
        out_of_fold, levels = totals[key].levels()
        cuts, named = [], len(levels.hashes)
        if named > _FEW_LEVELS:
            means = out_of_fold.means[levels.places(sample), np.arange(len(sample)) % FOLDS]
            cuts = [quantile_cuts(goal) for goal in means.T]
            named = min(int(np.count_nonzero(totals[key].counts >= _LEVEL_ROWS)), _MOST_CODES)
        for_training.append(Coding(key, cuts, out_of_fold, named))
        for_others.append(Coding(key, cuts, levels, named))
    return for_training, for_others


def matrix_of(codings: Sequence[Coding], rows: Examples) -> np.ndarray:
    return np.stack([column for coding in codings for column in coding.columns(rows)], axis=1)


@dataclass(frozen=True)
class Trees(Model):
    codings: Sequence[Coding]
    booster: xgb.Booster
    classes: int
    #: A number target was fitted from this origin, in this unit.
    origin: float
    unit: float
    #: Whether the trees sum to log odds, rather than to the classes' shares.
    log_odds: bool = True

    @property
    def inputs(self) -> Sequence[Input]:
        return [coding.key for coding in self.codings]

    def predict(self, rows: Examples) -> np.ndarray:
        return self._predicted(matrix_of(self.codings, rows))

    def predict_changed(self, rows: Examples, changes: Iterable[Columns]) -> Iterator[np.ndarray]:
        """Only the changed columns are coded again."""
        matrix, codings = matrix_of(self.codings, rows), {c.key: c for c in self.codings}
        ends = itertools.accumulate(len(coding.layout) for coding in self.codings)
        slots = {
            c.key: range(end - len(c.layout), end)
            for c, end in zip(self.codings, ends, strict=True)
        }
        for change in changes:
            places = [place for key in change for place in slots[key]]
            before = matrix[:, places]
            changed = dataclasses.replace(rows, columns=change)
            matrix[:, places] = matrix_of([codings[key] for key in change], changed)
            yield self._predicted(matrix)
            matrix[:, places] = before

    def _predicted(self, matrix: np.ndarray) -> np.ndarray:
        margins = self.booster.inplace_predict(matrix, predict_type="margin")
        margins = margins.reshape(len(matrix), -1)
        if not self.classes:
            return margins.astype(np.float64) * self.unit + self.origin
        if self.log_odds:
            return from_margins(margins, self.classes)
        shares = np.maximum(np.c_[1 - margins, margins] if self.classes == 2 else margins, 1e-4)
        return shares / shares.sum(axis=1, keepdims=True)

    @property
    def size(self) -> int:
        """A tree has one leaf more than it has splits."""
        splits = np.sum([*self.booster.get_score().values()])
        return int(splits) + int(self.booster.attr("trees") or 0)

    def to_json(self) -> dict[str, Any]:
        codings = [
            {
                "input": dataclasses.asdict(coding.key),
                "cuts": [cuts.tolist() for cuts in coding.cuts],
                "levels": coding.levels and coding.levels.to_json(),
                "named": coding.named,
            }
            for coding in self.codings
        ]
        return {
            "codings": codings,
            "xgboost": json.loads(self.booster.save_raw("json")),
            **{name: getattr(self, name) for name in ("classes", "origin", "unit", "log_odds")},
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        codings = [
            Coding(
                Input(**coding["input"]),
                [np.array(cuts, float) for cuts in coding["cuts"]],
                coding["levels"] and Levels.from_json(coding["levels"]),
                coding["named"],
            )
            for coding in saved["codings"]
        ]
        booster = xgb.Booster(model_file=bytearray(json.dumps(saved["xgboost"]), "ascii"))
        return cls(codings, booster, *(saved[n] for n in ("classes", "origin", "unit", "log_odds")))
