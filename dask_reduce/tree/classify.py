"""Classifying a batch of rows with a fitted tree."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.jit import kernel
from dask_reduce.models.predict import Predictor
from dask_reduce.tree.nodes import Attribute, Coder, Router, Tree, positions_in


class CodedClassifier(Predictor):
    """A tree or a rule list, which both test the codes of a tree's attributes."""

    classes: pa.Array

    def __init__(self, coder: Coder, classes: pa.Array) -> None:
        self.coder, self.classes = coder, classes
        self.reads = [attribute.name for attribute in coder.used.values()]

    def truth_and_prediction(self, batch: Batch, target: str) -> tuple[np.ndarray, np.ndarray]:
        truth = positions_in(self.classes, batch.stored(target), target)
        return truth.to_numpy(), self.predict(batch)

    def encoded(self, batch: Batch) -> Callable[[int], pa.Array]:
        used = self.coder.used
        return lambda column: used[column].encoded(batch.stored(used[column].name))


class TreeClassifier(CodedClassifier):
    def __init__(self, tree: Tree, attributes: Sequence[Attribute], classes: pa.Array) -> None:
        self.router = Router(tree, attributes)
        self.shares = tree.counts / tree.totals[:, None]
        super().__init__(self.router.coder, classes)

    def predict(self, batch: Batch) -> np.ndarray:
        return self._classify(batch, np.empty((len(self.classes), 0)))

    def probabilities(self, batch: Batch) -> np.ndarray:
        table = np.empty((len(self.classes), batch.num_rows))
        self._classify(batch, table)
        return table

    def _classify(self, batch: Batch, table: np.ndarray) -> np.ndarray:
        codes = np.empty(batch.num_rows, np.int32)
        for arrivals in self.router.route(self.encoded(batch), batch.num_rows):
            _mix(*arrivals, self.shares, codes, table)
        return codes


@kernel()
def _mix(
    rows: np.ndarray,
    nodes: np.ndarray,
    parts: np.ndarray,
    shares: np.ndarray,
    codes: np.ndarray,
    table: np.ndarray,
) -> None:
    """Each row's likeliest class, and its probabilities if `table` has room for them."""
    mixed = np.zeros(shares.shape[1])
    for i in range(len(rows)):
        for class_ in range(len(mixed)):
            mixed[class_] += parts[i] * shares[nodes[i], class_]
        if i + 1 == len(rows) or rows[i + 1] != rows[i]:
            best, most = 0, -1.0
            for class_ in range(len(mixed)):
                if mixed[class_] > most:
                    best, most = class_, mixed[class_]
                if table.shape[1]:
                    table[class_, rows[i]] = min(mixed[class_], 1.0)
                mixed[class_] = 0.0
            codes[rows[i]] = best
