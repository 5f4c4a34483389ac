"""Predictions as steps, so that lazy input stays lazy."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.base.target import only_weighted
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import require
from dask_reduce.core.jit import kernel
from dask_reduce.engine.apply import apply_step
from dask_reduce.engine.dataset import Mapped
from dask_reduce.engine.sources import is_array, is_instance, named_table, read
from dask_reduce.engine.step import Edit, Step
from dask_reduce.summaries.summary import Summary
from dask_reduce.tree.nodes import Attribute, Coder, Router, Tree, positions_in

PREDICTION = "prediction"


class Predict(Step):
    """Replaces all columns by the class that a model gives."""

    def __init__(self, coder: Coder, classes: pa.Array) -> None:
        self.coder, self.classes = coder, classes
        self.reads = [attribute.name for attribute in coder.used.values()]
        self.writes: Sequence[str] = (PREDICTION,)

    @abstractmethod
    def class_codes(self, batch: Batch) -> np.ndarray: ...

    def output(self, schema: pa.Schema) -> pa.Schema:
        require(schema, self.reads)
        return pa.schema({PREDICTION: self.classes.type})

    def edit(self, batch: Batch, state: Any) -> Edit:
        return Edit(column=lambda name: self.classes.take(self.class_codes(batch)))

    def encoded(self, batch: Batch) -> Callable[[int], pa.Array]:
        used = self.coder.used
        return lambda column: used[column].encoded(batch.stored(used[column].name))


class TreeClass(Predict):
    def __init__(self, tree: Tree, attributes: Sequence[Attribute], classes: pa.Array) -> None:
        self.router = Router(tree, attributes)
        self.shares = tree.counts / tree.totals[:, None]
        super().__init__(self.router.coder, classes)

    def class_codes(self, batch: Batch) -> np.ndarray:
        codes = np.empty(batch.num_rows, np.int32)
        for arrivals in self.router.route(self.encoded(batch), batch.num_rows):
            _mix(*arrivals, self.shares, codes, np.empty((len(self.classes), 0)))
        return codes


class TreeProbabilities(TreeClass):
    """Replaces all columns by one for each class."""

    def __init__(self, tree: Tree, attributes: Sequence[Attribute], classes: pa.Array) -> None:
        super().__init__(tree, attributes, classes)
        self.writes = [str(value) for value in classes.to_pylist()]

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        columns, held = super().needs(wanted)
        return columns, held + len(self.writes)

    def output(self, schema: pa.Schema) -> pa.Schema:
        super().output(schema)
        return pa.schema(dict.fromkeys(self.writes, pa.float64()))

    def edit(self, batch: Batch, state: Any) -> Edit:
        codes = np.empty(batch.num_rows, np.int32)
        table = np.empty((len(self.classes), batch.num_rows))
        for arrivals in self.router.route(self.encoded(batch), batch.num_rows):
            _mix(*arrivals, self.shares, codes, table)
        columns = dict(zip(self.writes, table, strict=True))
        return Edit(column=lambda name: pa.array(columns[name]))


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


def predictions(data: Any, step: Predict, labels: Sequence[Any]) -> Any:
    """A NumPy array for data in memory. Files give a dataset, and Dask collections stay lazy."""
    table, single = named_table(data, labels), not isinstance(step, TreeProbabilities)
    if isinstance(table, (pd.DataFrame, pa.Table, pa.RecordBatch)):
        columns = [column.to_numpy() for column in Mapped(read(table), step).to_arrow().columns]
        return np.array(columns[0]) if single else np.stack(columns, axis=1)
    result = apply_step(table, step)
    if is_instance(result, "dask.dataframe", "DataFrame") and single:
        result = result[PREDICTION]
    if not is_array(data):
        return result
    dtype = step.classes.to_numpy(zero_copy_only=False).dtype if single else np.dtype(float)
    lengths = None if np.isnan(data.shape[0]) else data.chunks[0]
    return result.astype(dtype).to_dask_array(lengths=lengths)


class Accuracy(Summary):
    """The weighted share of the labelled rows that a model gets right."""

    def __init__(self, step: Predict, target: str, weight: str | None) -> None:
        self.step, self.target, self.weight = step, target, weight
        self.columns = list(dict.fromkeys([*step.reads, target, *([weight] if weight else [])]))
        self.right = self.total = 0.0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accuracy":
        return Accuracy(self.step, self.target, self.weight)  # only empty ones are copied

    def update(self, batch: Batch) -> None:
        batch, weights = only_weighted(batch, self.target, self.weight)
        if batch.num_rows:
            truth = positions_in(self.step.classes, batch.stored(self.target), self.target)
            self.right += weights[self.step.class_codes(batch) == truth.to_numpy()].sum()
            self.total += weights.sum()

    def merge(self, other: Self) -> None:
        self.right, self.total = self.right + other.right, self.total + other.total
