"""Systematic sampling: every k-th row."""

from typing import Any

import numpy as np

from dask_reduce.core.batch import Batch
from dask_reduce.core.params import whole_number
from dask_reduce.engine.apply import same_kind
from dask_reduce.engine.dataset import Mapped
from dask_reduce.engine.sources import read
from dask_reduce.engine.step import Edit
from dask_reduce.errors import ParameterError
from dask_reduce.sampling.bottom_k_out_of_core import SamplingStep
from dask_reduce.sampling.random_keys import Order, seed_of

_LARGEST = 2**62


def systematic_sample(
    data: Any,
    step: int = 2,
    *,
    start: int | None = None,
    random_state: int | None = None,
    output_weight: str | None = None,
    weights: Any = None,
) -> Any:
    """Take every `step`-th row of the whole table, counting across partitions.

    Takes one pass, after a count of the rows if that is not known. Memory is a batch; the sample
    stays lazy. A table that repeats with the period of `step` gives a biased sample.

    Parameters
    ----------
    data
        Anything that :func:`read` takes. The result is of the same kind.
    step
        The distance between the rows taken.
    start
        The position of the first. By default, 0.
    random_state
        A seed from which to draw `start`, so that each row has a chance of 1 in `step`.
    output_weight
        A column to add, holding `step`.
    weights
        A column of existing weights, which `output_weight` is multiplied by.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> dr.systematic_sample(pd.DataFrame({"x": range(10)}), 4, start=1)["x"].tolist()
    [1, 5, 9]
    """
    step = whole_number("step", step, 1, _LARGEST)
    if random_state is not None:
        if start is not None:
            raise ParameterError("random_state draws the start. Give only one of the two.")
        start = int(np.random.PCG64(seed_of(random_state)).random_raw()) % step
    start = whole_number("start", 0 if start is None else start, 0, _LARGEST)
    dataset = read(data)
    order = Order(dataset)
    starts = order.starts()
    sample = Mapped(dataset, _Every(step, start, output_weight, weights), starts)
    if isinstance(starts, np.ndarray):
        sample.part_rows = np.diff([len(range(start, end, step)) for end in starts]).tolist()
        sample.most_rows = sample.num_rows
    return same_kind(data, order.checked(sample))


class _Every(SamplingStep):
    def __init__(self, step: int, start: int, output_weight: str | None, weights: Any) -> None:
        super().__init__((), output_weight, weights)
        self.step, self.start = step, start

    def edit(self, batch: Batch, state: Any) -> Edit:
        ahead = self.start - batch.start
        rows = np.arange(max(ahead, ahead % self.step), batch.num_rows, self.step)
        factors = np.full(len(rows), float(self.step))
        return Edit(rows, lambda name: self.weight(batch, rows, factors))
