"""What all binners share. A method is only its rule for choosing cuts.

A binner's arguments that may differ from column to column.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.base.estimator import Transformer
from dask_reduce.base.plan import Field, Fields
from dask_reduce.base.sql import Dialect, is_wide_decimal
from dask_reduce.binning import describing, representatives
from dask_reduce.binning.bins import (
    Bins,
    case,
    ceiled_ticks,
    is_number,
    load_bins,
    numpy_times,
    save_bins,
)
from dask_reduce.binning.splits import Positions, as_cuts
from dask_reduce.binning.transform import Bin, ColumnStep, Unbin, Unspecial
from dask_reduce.core.dtypes import NUMBERS, ORDERED, Kind, choose, kind_of, require, unknown_column
from dask_reduce.core.literals import ticks_of
from dask_reduce.core.params import one_of, require_rows, whole_number
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.scan import summarize
from dask_reduce.errors import InputTypeError, ParameterError
from dask_reduce.summaries.bin_totals import BinEnds, BinTotals
from dask_reduce.summaries.moments import Ranges
from dask_reduce.summaries.quantile_sketch import Distributions
from dask_reduce.summaries.summary import ColumnSummary
from dask_reduce.summaries.weighted_points import Points
from dask_reduce.typing import Column, Columns, Data, TargetLike

MAX_SPECIAL = 100


def for_each(value: Any, schema: pa.Schema, names: Sequence[str], default: Any) -> dict[str, Any]:
    """One value for all columns, or a mapping, which leaves the others with `default`."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    given = dict(zip(require(schema, list(value)), value.values(), strict=True))
    return {name: given.get(name, default) for name in names}


def named_by(value: Any, columns: Columns | None) -> Any:
    """`columns`; or without any, the keys of a `value` that is a mapping."""
    return list(value) if columns is None and isinstance(value, Mapping) else columns


def listed(values: Any) -> list[Any]:
    if values is None:
        return []
    # An iterator would be empty the second time, so it is left to be refused as a value.
    several = isinstance(values, Iterable) and not isinstance(values, (str, Iterator))
    return list(values) if several else [values]


def positions(argument: str, values: Any, field: pa.Field) -> list[Any]:
    """A user's values, on a column's axis."""
    timed = kind_of(field) is Kind.TIME
    for value in listed(values):
        if is_number(value) == timed or not (timed or math.isfinite(value)):
            raise ParameterError(
                f"{argument} for column {field.name!r} must be "
                f"{'times' if timed else 'finite numbers'}, not {value!r}."
            )
    if timed:
        try:
            return [ticks_of(value, field.type) for value in listed(values)]
        except ValueError as error:
            raise ParameterError(f"In {argument} for column {field.name!r}, {error}.") from error
    return [int(value) if isinstance(value, Integral) else float(value) for value in listed(values)]


def special_values(special: Any, schema: pa.Schema, names: Sequence[str]) -> dict[str, tuple]:
    """Each column's. Of a list for all columns, each takes the numbers or the times."""
    chosen, found = for_each(special, schema, names, None), {}
    kinds = {kind_of(schema.field(name)) is Kind.TIME for name in names}
    for name, values in chosen.items():
        timed = kind_of(field := schema.field(name)) is Kind.TIME
        if len(kinds) > 1 and not isinstance(special, Mapping):
            values = [value for value in listed(values) if is_number(value) != timed]
        given = positions("special", values, field)
        given = [int(tick) for tick in given if tick == int(tick)] if timed else given
        if len(given) > MAX_SPECIAL:
            raise ParameterError(f"A column may have {MAX_SPECIAL} special values, not more.")
        found[name] = tuple(dict.fromkeys(given))
    return found


MAX_BINS = 1024
#: The outputs that name a bin, and those that are values.
NAMES, SMOOTHING = ("code", "interval"), ("mean", "median", "mode", "boundary")


@dataclass(frozen=True)
class Fitting:
    """What one fit works on."""

    #: The input, with the target as a column if the method uses one.
    dataset: Dataset
    schema: pa.Schema
    y: TargetLike | None
    #: For each column, bins without cuts, and how many are asked for.
    blank: dict[str, Bins]
    n_bins: dict[str, Any]
    target: str | None = None

    @property
    def names(self) -> list[str]:
        return list(self.blank)

    @property
    def ordinary(self) -> Dataset:
        """`dataset` with nulls for its special values."""
        special = {name: bins for name, bins in self.blank.items() if bins.special}
        return Mapped(self.dataset, Unspecial(special)) if special else self.dataset

    def bins(self, name: str, cuts: np.ndarray) -> Bins:
        blank = self.blank[name]
        if blank.time is not None:
            cuts = np.unique(ceiled_ticks(cuts.tolist(), blank.time))
        return replace(blank, cuts=cuts)


class Binner(Transformer):
    """Replaces each value of some ordered columns by its bin, or by a value for that bin.

    To add a method, subclass this and write `_positions`.

    Other estimators use a binner through its public members. `fit` is `begin_fit`, a pass that
    fills `summary_for`, and `finish_fit`, so several binners can share that pass. `adopt` takes
    bins that were found elsewhere. `bins_` holds the result by column name, and `step` applies it.
    """

    #: For the columns that a mapping in `n_bins` leaves out.
    _default_bins: ClassVar[Any] = 16
    #: What `n_bins` may be besides a count.
    _other_bins: ClassVar[tuple[Any, ...]] = ()
    _outputs: ClassVar[tuple[str, ...]] = NAMES + SMOOTHING
    _saved: ClassVar[Fields] = {
        "float32": Field(list, attribute="_float32", default=(), omit_empty=True),
        "wide_decimals": Field(list, attribute="_wide_decimals", default=(), omit_empty=True),
    }

    def __init__(
        self,
        n_bins: Any = 16,
        output: str = "code",
        *,
        columns: Columns | None = None,
        special: Any = None,
    ) -> None:
        self.n_bins = n_bins
        self.output = output
        self.columns = columns
        self.special = special

    def _positions(self, points: Points, n_bins: Any) -> Positions:
        """The cuts for a column with at least two distinct values, unless `_cuts` is replaced."""
        raise NotImplementedError

    def summary_for(self, fitting: Fitting) -> ColumnSummary:
        """The empty summary that the first pass fills for `finish_fit`."""
        return Distributions(fitting.names)

    def fit(self, X: Data, y: TargetLike | None = None) -> Self:
        """Choose the cuts in one pass. A column named as `y` is left alone.

        Exact means and boundaries take a second pass, unless the first saw every distinct value.
        """
        fitting = self.begin_fit(X, y)
        self.finish_fit(
            fitting, summarize(fitting.ordinary, self.summary_for(fitting)).compute()[0]
        )
        return self

    @property
    def _named(self) -> Any:
        """The columns that the arguments name, or None."""
        return self.columns

    def _choose(self, schema: pa.Schema, target: Sequence[str]) -> list[str]:
        return choose(schema, self._named, NUMBERS if self._named is None else ORDERED, target)

    def named_columns(self, schema: pa.Schema) -> list[str] | None:
        """The columns of `schema` that the arguments name, or None if they name none."""
        return None if self._named is None else self._choose(schema, ())

    def check_fit(self, y: TargetLike | None) -> None:
        """Refuse a fit that cannot work, before anything is read."""
        self._check_parameters()

    def begin_fit(self, X: Data, y: TargetLike | None) -> Fitting:
        """Check the arguments and choose the columns, without reading any rows."""
        self.check_fit(y)
        return self._fitting(*self._open(X, y), y)

    def _fitting(self, dataset: Dataset, names: Sequence[str], y: TargetLike | None) -> Fitting:
        schema, blank = dataset.schema, {}
        for name, special in special_values(self.special, schema, names).items():
            field = schema.field(name)
            time = field.type if kind_of(field) is Kind.TIME else None
            blank[name] = Bins(special=special, time=time)
        n_bins = for_each(getattr(self, "n_bins", None), schema, names, self._default_bins)
        return Fitting(dataset, schema, y, blank, n_bins)

    def _check_parameters(self) -> None:
        one_of("output", self.output, self._outputs)
        wanted = getattr(self, "n_bins", 1)
        for n_bins in wanted.values() if isinstance(wanted, Mapping) else [wanted]:
            if not (isinstance(n_bins, (str, type(None))) and n_bins in self._other_bins):
                whole_number("n_bins", n_bins, 1, MAX_BINS)

    def finish_fit(self, fitting: Fitting, summary: ColumnSummary, refine: bool = True) -> None:
        """Choose the bins from the summary. `refine` allows a second pass over the rows."""
        require_rows(summary.groups.rows.sum())
        points = {name: summary.state(name).points() for name in fitting.names}
        field = fitting.schema.field
        bins = {
            name: self._represented(field(name), fitting.bins(name, cuts), points[name])
            for name, cuts in self._cuts(fitting, summary, points).items()
        }
        rough = {name: bins[name].cuts for name in bins if not points[name].exact}
        if refine and rough and self.output == "mean":
            bins |= with_exact_means(fitting.ordinary, {name: bins[name] for name in rough})
        elif refine and rough and self.output == "boundary":
            (ends,) = summarize(fitting.ordinary, BinEnds(rough), label="refine").compute()
            for name in rough:
                bins[name] = replace(bins[name], ends=ends.state(name).filled(bins[name].ends))
        self.adopt(fitting.schema, fitting.y, bins)

    def _cuts(
        self, fitting: Fitting, summary: ColumnSummary, points: Mapping[str, Points]
    ) -> dict[str, np.ndarray]:
        return {name: self._cuts_of(points[name], fitting.n_bins[name]) for name in points}

    def _cuts_of(self, points: Points, n_bins: Any) -> np.ndarray:
        return as_cuts(self._positions(points, n_bins) if len(points.values) > 1 else [], points)

    def cuts_for(self, points: Points) -> np.ndarray:
        return self._cuts_of(points, self.n_bins)

    def _represented(self, field: pa.Field, bins: Bins, points: Points) -> Bins:
        rule = {"median": representatives.bin_medians, "mode": representatives.bin_modes}
        if points.count and self.output in rule:
            return replace(bins, values=rule[self.output](points, bins.cuts))
        if points.count and self.output == "boundary":
            bins = replace(bins, ends=representatives.bin_ends(points, bins.cuts))
        if not points.exact and points.error >= points.count:  # only the range is known
            return replace(bins, values=representatives.bin_middles(points, bins.cuts))
        return replace(bins, values=representatives.bin_means(points, bins.cuts))

    def adopt(self, schema: pa.Schema, y: TargetLike | None, bins: Mapping[str, Bins]) -> None:
        """Become fitted, with bins that were found elsewhere."""
        self.bins_, self._fitted_output = dict(bins), self.output
        #: The columns whose special values are rounded to float32, which SQL must be told.
        self._float32 = [
            name for name in bins if bins[name].special and schema.field(name).type == pa.float32()
        ]
        #: The decimal columns that SQL must compare as floats, as `transform` does.
        self._wide_decimals = [name for name in bins if is_wide_decimal(schema.field(name).type)]
        self._mark_fitted(schema, y, list(bins))

    @property
    def cuts_(self) -> dict[Any, np.ndarray]:
        """Each column's ascending inner cut points."""
        return self._shown("cuts")

    @property
    def representatives_(self) -> dict[Any, np.ndarray]:
        """For each column, the value that stands for each bin."""
        self._require_values()
        return self._shown("values")

    @property
    def means_(self) -> dict[Any, np.ndarray] | None:
        """Each column's bin means, if it was fitted with ``output="mean"``."""
        self._require_fitted()
        return self._shown("values") if self._fitted_output == "mean" else None

    def _shown(self, part: str) -> dict[Any, np.ndarray]:
        self._require_fitted()
        return {
            label: numpy_times(getattr(bins, part), bins.time) if bins.time else getattr(bins, part)
            for label in self._labels
            if (bins := self.bins_.get(str(label)))
        }

    def step(self) -> ColumnStep:
        self._check_parameters()
        if self.output not in (*NAMES, self._fitted_output):
            raise ParameterError(
                f"This binner was fitted without output={self.output!r}. Fit it again."
            )
        return Bin(self.complete_bins(), self.output)

    def step_for(self, names: Iterable[str]) -> ColumnStep:
        """The step that bins only these of the fitted columns."""
        narrowed = copy.copy(self)
        narrowed.bins_ = {name: self.bins_[name] for name in names}
        return narrowed.step()

    def complete_bins(self) -> dict[str, Bins]:
        """`bins_`, or an error if a column has too many bins to list, as a `Rounder`'s may."""
        self._require_fitted()
        return self.bins_

    def describe(self, name: str) -> str:
        """What is done to one fitted column, in a few words for a report."""
        size = len(self.bins_[name].cuts) + 1
        return "1 bin" if size == 1 else f"{size} bins"

    def _require_values(self) -> None:
        if any(bins.values is None for bins in self.complete_bins().values()):
            raise ParameterError("This plan holds no values for its bins. Fit the binner again.")

    def inverse_transform(self, X: Data) -> Any:
        """Replace codes or intervals by `representatives_`. Smoothed values stay as they are."""
        self._require_fitted()
        if self.output not in NAMES:
            return X
        self._require_values()
        return self._apply(X, Unbin(self.bins_, self.output), self._input_labels)

    def table(self, X: Data, y: TargetLike | None = None) -> pd.DataFrame:
        """Each bin's range, representative and exact count in `X`; given `y`, its class shares.

        One pass. Special values and nulls have rows of their own.
        """
        bins = self.complete_bins()
        self._check_width(X, self._input_labels)
        return describing.table(self.as_in_fit(X), y, bins, self._input_labels)

    def plot(self, X: Data, column: Column, y: TargetLike | None = None, ax: Any = None) -> Any:
        """Draw one column's cuts over its histogram in `X`, by class if given `y`. One pass."""
        name = self._binned(column)
        X = self.as_in_fit(X)
        return describing.plot(X, y, name, self.complete_bins()[name], self._input_labels, ax)

    def to_sql(self, column: Column | None = None, dialect: str | None = None) -> str:
        """A ``CASE`` expression that bins one column; by default, a select list for all.

        `dialect` is "duckdb", "postgres", "sqlite", "spark", "databricks", "mysql", "trino",
        "snowflake" or "bigquery". The default is standard SQL, for DuckDB and PostgreSQL.
        """
        self._require_fitted()
        sql = Dialect(dialect)
        if column is not None:
            return self._sql(sql, self._binned(column))
        return ",\n".join(f"{self._sql(sql, str(c))} AS {sql.name(c)}" for c in self._labels)

    def _sql(self, sql: Dialect, name: str) -> str:
        column = sql.as_float(sql.name(name)) if name in self._wide_decimals else sql.name(name)
        return case(sql, column, self.step().bins[name], self.output, name in self._float32)

    def _binned(self, column: Column) -> str:
        self._require_fitted()
        if str(column) not in map(str, self._labels):
            raise unknown_column(str(column), map(str, self._labels))
        return str(column)

    def _fitted_state(self) -> dict[str, Any]:
        bins = [self.bins_[str(label)] for label in self._labels]
        # A binner that adopted no columns never ran its method, so it has no other fitted state.
        fields = super()._fitted_state() if bins else {}
        return save_bins(bins, self._fitted_output) | fields

    def _restore(self, state: Mapping[str, Any]) -> None:
        bins, self._fitted_output = load_bins(state)
        self.bins_ = dict(zip(map(str, self._labels), bins, strict=True))
        if bins:
            super()._restore(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"] * (self.output not in NAMES)
        return tags


def with_exact_means(dataset: Dataset, bins: Mapping[str, Bins]) -> dict[str, Bins]:
    """One pass. An empty bin keeps its value."""
    cuts = {name: each.cuts for name, each in bins.items()}
    (totals,) = summarize(dataset, BinTotals(cuts), label="refine").compute()
    return {
        name: replace(
            each, values=representatives.exact_means(totals, name, np.asarray(each.values))
        )
        for name, each in bins.items()
    }


def require_binner(argument: str, value: Any) -> Binner:
    if not isinstance(value, Binner):
        raise InputTypeError(
            f"{argument} must be a binner, such as KMeansBinner(8), not {value!r}."
        )
    return value


def range_summary(fitting: Fitting, output: str) -> ColumnSummary:
    """For a method that needs only each column's range, unless its `output` needs more."""
    if output in ("median", "mode"):
        return Distributions(fitting.names, detail=MAX_BINS)
    return Ranges(fitting.names)
