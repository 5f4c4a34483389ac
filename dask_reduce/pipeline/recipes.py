"""A way to reduce a table, and the working sample's columns under it."""

import functools
import io
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce.core.columns import ORDERED, Kind, kind_of
from dask_reduce.core.groups import Tally, sort_order
from dask_reduce.core.numbers import on_axis, present
from dask_reduce.pipeline.working import Working
from dask_reduce.summaries.points import Points
from dask_reduce.values.bin_step import Bin
from dask_reduce.values.binner import Binner
from dask_reduce.values.bins import Bins
from dask_reduce.values.representatives import bin_means

#: A column's level is its number of bins, or one of these.
RAW, GIVEN = 0, -1
#: What a model is given for an infinity.
VERY_LARGE = 1e30
_WEIGHED_ROWS = 30_000


@dataclass(frozen=True)
class Recipe:
    """The features that stay, each with its level, and how many rows to train on."""

    levels: tuple[tuple[str, int], ...]
    rows: int

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.levels]

    def with_levels(self, levels: Mapping[str, int]) -> "Recipe":
        return replace(self, levels=tuple(levels.items()))


class Features:
    """The working sample's features at any level. `given` has those of the user's binner."""

    def __init__(
        self, sample: Working, points: Mapping[str, Points | None], rule: type[Binner]
    ) -> None:
        self.sample, self.points, self.rule = sample, dict(points), rule
        self.given: dict[str, pa.Array] = {}
        self.bins = functools.cache(self._bins)
        self.size = functools.cache(self._size)
        self.tally = functools.cache(self._tally)

    def is_ordered(self, name: str) -> bool:
        return kind_of(self.sample.table.field(name)) in ORDERED

    def coarser(self, name: str, ladder: tuple[int, ...]) -> list[int]:
        """The numbers of bins that would change a column."""
        points = self.points.get(name)
        return [bins for bins in ladder if points and len(points.values) > bins]

    def _bins(self, name: str, level: int) -> Bins:
        points, field = self.points[name], self.sample.table.field(name)
        assert points is not None
        cuts, time = self.rule(level).cuts_for(points), None
        if kind_of(field) is Kind.TIME:
            cuts, time = np.unique(np.array([*map(math.ceil, cuts.tolist())], np.int64)), field.type
        return Bins(cuts, bin_means(points, cuts), time=time)

    def array(self, name: str, level: int, rows: np.ndarray) -> pa.Array:
        if level == GIVEN:
            return self.given[name].take(rows)
        array = self.sample.column(name).take(rows)
        if level == RAW:
            return array
        step = Bin({name: self.bins(name, level)}, "mean")
        return step.replaced(name, array, step.type_of(name, array.type))

    def _tally(self, name: str) -> tuple[np.ndarray, int]:
        """A category column's codes, by ascending value and with NaN for null; and their number."""
        tally = Tally.of([self.sample.column(name)])
        codes = sort_order(tally.keys).argsort().astype(np.float64)
        codes[tally.keys[0].is_null().to_numpy(zero_copy_only=False)] = np.nan
        return codes[tally.codes], len(codes) - tally.keys[0].null_count

    def numbers(self, name: str, level: int, rows: np.ndarray) -> np.ndarray:
        """As floats for a model, with NaN for null."""
        if not self.is_ordered(name):
            return self.tally(name)[0][rows]
        array = self.array(name, level, rows)
        values, valid = on_axis(getattr(array, "indices", array))
        given, numbers = (
            present(values, valid),
            np.clip(values.astype(np.float64), -VERY_LARGE, VERY_LARGE),
        )
        return np.where(given, numbers, np.nan) if len(given) else numbers

    def _size(self, name: str, level: int) -> float:
        """The bytes that a row of the column takes in the output."""
        rows, sink = len(self.sample.keys), io.BytesIO()
        some = np.arange(0, rows, max(rows // _WEIGHED_ROWS, 1))
        table = pa.table({"": self.array(name, level, some)})
        pq.write_table(table, sink, compression="zstd", store_schema=False)
        return sink.tell() / len(some)
