"""Learners that XGBoost grows: gradient-boosted trees, the default, and a random forest."""

import dataclasses
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xgboost as xgb

from dask_reduce.engine.runtime import trim_heaps
from dask_reduce.io.temporary import require_room
from dask_reduce.models.encoding import InputCoding, Levels, Slot, fit_codings, matrix_of
from dask_reduce.models.inputs import Columns, Examples, Input
from dask_reduce.models.learner import (
    FitOptions,
    Learner,
    Model,
    Standardized,
    from_margins,
    mean_loss,
)


@dataclass(frozen=True)
class Trees(Model):
    codings: Sequence[InputCoding]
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
                "levels": None if coding.levels is None else coding.levels.to_json(),
                "named": coding.named,
            }
            for coding in self.codings
        ]
        return {
            "codings": codings,
            "xgboost": json.loads(self.booster.save_raw("json")),
            "classes": self.classes,
            "origin": self.origin,
            "unit": self.unit,
            "log_odds": self.log_odds,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        codings = [
            InputCoding(
                Input(**coding["input"]),
                [np.array(cuts, float) for cuts in coding["cuts"]],
                None if coding["levels"] is None else Levels.from_json(coding["levels"]),
                coding["named"],
            )
            for coding in saved["codings"]
        ]
        booster = xgb.Booster(model_file=bytearray(json.dumps(saved["xgboost"]), "ascii"))
        return cls(codings, booster, *(saved[n] for n in ("classes", "origin", "unit", "log_odds")))


_STOPPING_SHARE, _MOST_STOPPING_ROWS, _LEAST_STOPPING_ROWS = 0.125, 100_000, 10
#: For each phase, the rounds without a gain that end it.
_PATIENCE = 10, 6
_MOST_ROUNDS = 1000
#: The rounds if too few rows can be set aside to stop by.
_FIXED_ROUNDS = 40
#: A gain of less than this share of the first round's loss does not count. With many classes a
#: round grows many trees, so it must gain more.
_TOLERANCE, _MOST_TOLERANCE = 5e-5, 2e-3
_FOREST_TREES = 40


class _Chunks(xgb.DataIter):
    """Hands XGBoost one chunk after another. It asks for each of them two or three times."""

    def __init__(
        self, count: int, make: Callable[[int], dict[str, Any]], folder: str | None
    ) -> None:
        self.count, self.make, self.position = count, make, 0
        prefix = None if folder is None else os.path.join(folder, "pages")
        super().__init__(cache_prefix=prefix, on_host=False)

    def next(self, input_data: Callable[..., None]) -> bool:
        if self.position == self.count:
            return False
        input_data(**self.make(self.position))
        self.position += 1
        return True

    def reset(self) -> None:
        self.position = 0


def _quantized(
    codings: Sequence[InputCoding],
    chunks: Sequence[Examples],
    training: FitOptions,
    in_memory: bool = False,
) -> xgb.DMatrix:
    """With a folder, XGBoost keeps the matrix there, and only a few numbers a row in memory."""
    layout = _layout(codings)
    types = [slot.feature_type for slot in layout]
    options: Any = {"enable_categorical": True, "nthread": training.threads}
    # The matrix holds bin numbers already, so XGBoost takes its own bins from a list of them.
    codes = np.minimum(np.arange(256)[:, None], [slot.greatest_code for slot in layout])
    options["ref"] = xgb.QuantileDMatrix(codes.astype(np.uint8), feature_types=types, **options)

    def arguments(index: int) -> dict[str, Any]:
        training.check()
        rows = chunks[index]
        matrix = matrix_of(codings, rows)
        return {
            "data": matrix,
            "label": rows.target,
            "weight": rows.weights,
            "feature_types": types,
        }

    if in_memory or training.folder is None:
        if len(chunks) == 1:
            return xgb.QuantileDMatrix(**arguments(0), **options)
        return xgb.QuantileDMatrix(_Chunks(len(chunks), arguments, None), **options)
    # XGBoost aborts the process if a page cannot be written. A page holds up to two bytes for each
    # value, an offset for each row, and each column's bins.
    pages = (len(rows) * (2 * len(layout) + 8) + 8192 * len(layout) for rows in chunks)
    require_room(training.folder, sum(pages))
    return xgb.ExtMemQuantileDMatrix(_Chunks(len(chunks), arguments, training.folder), **options)


def _layout(codings: Sequence[InputCoding]) -> list[Slot]:
    return [slot for coding in codings for slot in coding.layout]


def _without_large_categories(
    data: xgb.DMatrix, codings: Sequence[InputCoding]
) -> dict[str, float]:
    """Parameters under which each tree samples exactly the other columns."""
    allowed = np.array([not slot.large for slot in _layout(codings)], float)
    data.set_info(feature_weights=allowed)
    return {"colsample_bytree": min((allowed.sum() + 0.5) / len(allowed), 1)}


class Boosting(Learner):
    """Two phases of boosting, each with early stopping on a part of the training rows.

    In the first phase, large categories are seen only through their target means. In the second,
    trees may also split on sets of their levels. Such splits find interactions, but overfit too
    fast to be allowed from the start.
    """

    name = "gradient boosting"

    def row_bytes(self, inputs: int, classes: int) -> int:
        return 38 + 12 * (classes if classes > 2 else 1)

    def fit(self, chunks: Sequence[Examples], training: FitOptions) -> Trees:
        standard = Standardized.of(chunks, training.classes)
        fitted, stopping = _set_aside(standard)
        for_training, codings = fit_codings(fitted)
        matrices = [_quantized(for_training, fitted, training)]
        first, second = _phases(standard, training)
        first |= _without_large_categories(matrices[0], codings)
        if stopping is None:
            booster = xgb.train(first, matrices[0], _FIXED_ROUNDS)
            return _model(codings, booster, _FIXED_ROUNDS, training.outputs, standard)
        matrices.append(_quantized(codings, [stopping], training, in_memory=True))
        if training.folder is not None:
            trim_heaps()
        booster, losses = xgb.Booster(first, matrices), list[float]()
        tolerance = min(_TOLERANCE * max(training.outputs / 2, 1), _MOST_TOLERANCE)

        def boost(patience: int) -> None:
            least, waited = math.inf, 0
            while waited < patience and len(losses) < _MOST_ROUNDS:
                training.check()
                booster.update(matrices[0], len(losses))
                margins = booster.predict(matrices[1], output_margin=True)
                margins = margins.reshape(len(stopping), -1)
                loss = mean_loss(margins, stopping.target, stopping.weights, training.classes)
                losses.append(loss)
                if loss < least - tolerance * losses[0]:
                    least, waited = loss, 0
                else:
                    waited += 1

        boost(_PATIENCE[0])
        if first["colsample_bytree"] < 1:
            booster.set_param(second)
            boost(_PATIENCE[1])
        return _model(codings, booster, int(np.argmin(losses)) + 1, training.outputs, standard)


class _WithoutStoppingRows(Sequence[Examples]):
    """Chunks without the rows that decide when to stop."""

    def __init__(self, chunks: Sequence[Examples], least_unit: float) -> None:
        self.chunks, self.least_unit = chunks, least_unit

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: Any) -> Any:
        rows = self.chunks[index]
        return rows.take(np.flatnonzero(rows.units >= self.least_unit))


def _set_aside(chunks: Standardized) -> tuple[Standardized, Examples | None]:
    """The rows to fit, and those that decide when to stop, unless those would be too few."""
    bound = min(_STOPPING_SHARE, _MOST_STOPPING_ROWS / chunks.rows) * 2.0**32
    aside = Examples.joined(
        [c.take(np.flatnonzero(c.units < bound)).materialized() for c in chunks]
    )
    telling = len(aside) // 5
    if len(chunks.shares):  # rows of the commonest class tell little on their own
        telling = len(aside) - np.bincount(aside.target).max(initial=0)
    if telling < _LEAST_STOPPING_ROWS or 2 * len(aside) > chunks.rows:
        return chunks, None
    return dataclasses.replace(chunks, chunks=_WithoutStoppingRows(chunks.chunks, bound)), aside


def _phases(rows: Standardized, training: FitOptions) -> tuple[dict[str, Any], dict[str, Any]]:
    """The first phase's parameters, and what the second changes.

    Depth and penalties follow the sum of the loss's second derivatives, which measures how much
    the rows can tell: a million rows with a hundred positives are a small table.
    """
    classes, curvature = training.classes, float(rows.rows)
    first: dict[str, Any] = {"objective": "reg:squarederror", "eta": 0.25, "min_child_weight": 5}
    if classes:
        curvature *= float(rows.shares @ (1 - rows.shares)) / classes
        # With a rare class the curvature starts near 0, and an unlimited Newton step overshoots.
        first |= {"objective": "binary:logistic", "max_delta_step": 4}
        first["min_child_weight"] = min(curvature / 2000, 1)
    if classes > 2:
        first |= {"objective": "multi:softprob", "num_class": classes, "eta": 0.4}
    first |= {
        "max_depth": 6 if curvature > 400 else 4,
        "reg_lambda": float(np.clip(curvature**0.5, 3, 20)),
        "seed": training.seed,
        "nthread": training.threads,
    }
    least_leaf = float(np.clip(curvature / 1000, 5, 200))
    return first, {"colsample_bytree": 1, "max_depth": 5, "min_child_weight": least_leaf}


def _model(
    codings: Sequence[InputCoding],
    booster: xgb.Booster,
    rounds: int,
    trees_in_round: int,
    rows: Standardized,
    log_odds: bool = True,
) -> Trees:
    booster = booster[:rounds]  # a copy, which also lets go of the training rows
    booster.set_param({"nthread": 1})
    booster.set_attr(trees=str(rounds * trees_in_round))
    return Trees(codings, booster, len(rows.shares), rows.origin, rows.unit, log_odds)


class Forest(Learner):
    """Deep trees on random rows and columns, fitted to the values or to the classes' indicators."""

    name = "a random forest"

    def row_bytes(self, inputs: int, classes: int) -> int:
        return 12 * inputs + 64 + (4 * _FOREST_TREES + 24) * (classes if classes > 2 else 1)

    def fit(self, chunks: Sequence[Examples], training: FitOptions) -> Trees:
        classes = training.classes
        standard = Standardized.of(chunks, classes)
        for_training, codings = fit_codings(standard)
        rows = Examples.joined([*standard])
        if classes:
            indicators = np.eye(classes, dtype=np.float32)[:, -training.outputs :]
            rows = dataclasses.replace(rows, target=indicators[rows.target])
        data = _quantized(for_training, [rows], training, in_memory=True)
        parameters = _without_large_categories(data, codings) | {
            "num_parallel_tree": _FOREST_TREES,
            "eta": 1,
            "max_depth": 12,
            "min_child_weight": 5,
            "reg_lambda": 1e-5,
            "subsample": 0.63,
            "colsample_bynode": max(data.num_col() ** -0.5, 0.5),
            "seed": training.seed,
            "nthread": training.threads,
        }
        booster = xgb.train(parameters, data, 1)
        return _model(codings, booster, 1, _FOREST_TREES * training.outputs, standard, False)
