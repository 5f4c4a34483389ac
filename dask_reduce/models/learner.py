"""The interfaces of a `Learner` and of the `Model` that it fits, and what learners share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax

from dask_reduce.models.inputs import Examples, Input, InputArrays

_CELLS_AT_ONCE = 1_000_000


def _never_cancel() -> None:
    pass


@dataclass(frozen=True)
class FitOptions:
    """What a learner needs to know besides its training rows."""

    #: The number of classes, or 0 for a number target.
    classes: int
    seed: int = 0
    threads: int = 1
    #: A folder for the quantized training matrix. If None, the matrix is held in memory.
    folder: str | None = None
    #: Called periodically during a fit. It raises to cancel the fit.
    check: Callable[[], None] = _never_cancel

    @property
    def outputs(self) -> int:
        """How many numbers a model fits for each row. Two classes need only one."""
        return self.classes if self.classes > 2 else 1


class Model(ABC):
    """A fitted model that predicts from `Examples`."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Input]: ...

    @abstractmethod
    def predict(self, rows: Examples) -> np.ndarray:
        """A column of predicted values, or a column of probabilities for each class."""

    def predict_changed(
        self, rows: Examples, changes: Iterable[InputArrays]
    ) -> Iterator[np.ndarray]:
        """For each change, the predictions after its columns replace those of `rows`."""
        remaining, at_once = iter(changes), _CELLS_AT_ONCE // (len(rows) * len(rows.columns)) + 1
        while group := list(itertools.islice(remaining, at_once)):
            copies = [*map(rows.with_columns, group)]
            yield from np.split(self.predict(Examples.joined(copies)), len(group))

    @property
    def size(self) -> int | None:
        """The number of leaves or coefficients, if it is known."""
        return None

    def to_json(self) -> dict[str, Any]:
        """The model as lists, numbers and text. Only some models can be saved so."""
        raise NotImplementedError


@dataclass(frozen=True)
class ConstantModel(Model):
    """The model that any learner gives if all its training rows have the same target."""

    outputs: int

    @property
    def inputs(self) -> Sequence[Input]:
        return ()

    def predict(self, rows: Examples) -> np.ndarray:
        return np.full((len(rows), self.outputs), 1 / self.outputs)


class Learner(ABC):
    """A training algorithm. Learners of the same type and settings are equal."""

    #: The name shown in reports.
    name: str

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.name)

    @abstractmethod
    def fit(self, chunks: Sequence[Examples], training: FitOptions) -> Model:
        """Train a model. The chunks may be on disk, and then each access reads one."""

    def row_bytes(self, inputs: int, classes: int) -> int:
        """About how much memory each training row takes."""
        return 64 * inputs + 32 * max(classes, 2)


@dataclass(frozen=True)
class Standardized(Sequence[Examples]):
    """Chunks whose weights average 1, and whose number target has mean 0 and variance 1."""

    chunks: Sequence[Examples]
    rows: int
    mean_weight: float
    origin: float
    unit: float
    #: Each class's share of the weight. Empty for a number target.
    shares: np.ndarray

    @classmethod
    def of(cls, chunks: Sequence[Examples], classes: int) -> Self:
        """Measure the chunks in one pass. `classes` is 0 for a numeric target."""
        sizes, totals, means, spreads, shares = [], [], [], [], np.zeros(classes)
        for chunk in chunks:
            sizes.append(len(chunk))
            totals.append(chunk.weights.sum(dtype=np.float64))
            if classes:
                shares += np.bincount(chunk.target, chunk.weights, classes)
            else:
                means.append(np.average(chunk.target, weights=chunk.weights))
                spreads.append(_root_mean_square(chunk.target - means[-1], chunk.weights))
        origin, unit = 0.0, 1.0
        if not classes:
            origin = float(np.average(means, weights=totals))
            unit = _root_mean_square(np.hypot(spreads, np.subtract(means, origin)), totals) or 1.0
        weight = float(sum(totals))
        return cls(chunks, sum(sizes), weight / sum(sizes), origin, unit, shares / weight)

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: Any) -> Any:
        chunk = self.chunks[index]
        target = chunk.target if len(self.shares) else (chunk.target - self.origin) / self.unit
        return replace(chunk, target=target, weights=chunk.weights / np.float32(self.mean_weight))


def _root_mean_square(values: np.ndarray, weights: Any) -> float:
    scale = np.abs(values).max() or 1  # so that no square overflows
    return float(scale * np.average((values / scale) ** 2, weights=weights) ** 0.5)


def from_margins(margins: np.ndarray, classes: int) -> np.ndarray:
    """Convert log odds to probabilities. The margins of a regression are returned unchanged."""
    if classes == 2:
        return expit(margins * np.array([-1, 1], margins.dtype))
    return softmax(margins, axis=1) if classes else margins


def mean_loss(margins: np.ndarray, target: np.ndarray, weights: np.ndarray, classes: int) -> float:
    """The weighted mean log loss, or squared error if `classes` is 0."""
    if not classes:
        return float(np.average((margins[:, 0] - target) ** 2, weights=weights))
    probabilities = from_margins(margins, classes)[np.arange(len(target)), target]
    return float(np.average(-np.log(np.maximum(probabilities, 1e-30)), weights=weights))
