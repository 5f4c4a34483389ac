"""What the binners that judge all columns together share."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dask_reduce.cases.bounded import Sample, bounded_sample
from dask_reduce.cases.keys import seed_of
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.checks import whole_number
from dask_reduce.core.groups import Tally
from dask_reduce.rules.granules import Consistency, Granules
from dask_reduce.rules.rough import View, fingerprints
from dask_reduce.summaries.base import ColumnSummary
from dask_reduce.summaries.points import Points
from dask_reduce.values.binner import Fitting
from dask_reduce.values.supervised import Histogram, SupervisedBinner, histograms_of

#: For each column, the first cell of each bin but the first.
Splits = dict[str, np.ndarray]
MAX_SAMPLE_ROWS = 1_000_000


@dataclass(frozen=True)
class Rows:
    """A sample. Each value is the number of its histogram's cell, or else a negative code."""

    points: dict[str, np.ndarray]
    classes: np.ndarray
    #: The consistency of the values before binning.
    raw: Consistency
    #: Whether these are all the rows that have a class.
    whole: bool

    @classmethod
    def of(cls, sample: Sample, fitting: Fitting, histograms: Mapping[str, Histogram]) -> Self:
        table = sample.result()
        points = {
            name: replace(blank, cuts=histograms[name].cuts).keys(one_chunk(table.column(name)))
            for name, blank in fitting.blank.items()
        }
        classes = Tally.of([one_chunk(table.column(fitting.target))]).codes
        (words,) = fingerprints(Batch.of(table, table.schema), [dict.fromkeys(fitting.names)])
        return cls(points, classes, Granules(words, classes).consistency, len(words) == sample.rows)

    def codes(self, name: str, splits: np.ndarray) -> np.ndarray:
        points = self.points[name]
        bins = splits.searchsorted(np.arange(max(points.max(), 0) + 1), "right")
        return np.where(points < 0, points, bins.take(points, mode="clip"))

    def granules(self, splits: Splits) -> Granules:
        return Granules.of((self.codes(name, splits[name]) for name in splits), self.classes)


class WholeTableBinner(SupervisedBinner):
    """Searches on a bounded sample, and measures the outcome on all rows."""

    sample_rows: int
    random_state: int | None

    def _search(
        self, fitting: Fitting, histograms: Mapping[str, Histogram], rows: Rows, seed: int
    ) -> tuple[Splits, Consistency]:
        raise NotImplementedError

    def _check_parameters(self) -> None:
        super()._check_parameters()
        whole_number("sample_rows", self.sample_rows, 1, MAX_SAMPLE_ROWS)
        seed_of(self.random_state)

    def _cuts(
        self, fitting: Fitting, summary: ColumnSummary, points: Mapping[str, Points]
    ) -> dict[str, np.ndarray]:
        histograms, seed = dict(histograms_of(summary, points)), seed_of(self.random_state)
        sample = bounded_sample(
            fitting.dataset, fitting.names, self.sample_rows, seed, fitting.target
        )
        rows = Rows.of(sample, fitting, histograms)
        splits, self.consistency_ = self._search(fitting, histograms, rows, seed)
        self.sample_rows_ = len(rows.classes)
        return {name: histograms[name].cuts[splits[name] - 1] for name in splits}

    def _fitted_state(self) -> dict[str, Any]:
        found = {"consistency": dataclasses.asdict(self.consistency_), "sample": self.sample_rows_}
        return super()._fitted_state() | found

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        self.consistency_, self.sample_rows_ = Consistency(**state["consistency"]), state["sample"]


def binned_view(fitting: Fitting, histograms: Mapping[str, Histogram], splits: Splits) -> View:
    return {
        name: fitting.bins(name, histograms[name].cuts[splits[name] - 1]).keys for name in splits
    }
