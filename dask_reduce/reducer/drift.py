"""How other data differs from the data that a reducer was fitted to."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.binning.bins import Bins, as_stored
from dask_reduce.core.arrays import is_infinite, on_axis
from dask_reduce.core.dtypes import FLAT, label_of, require, tick
from dask_reduce.core.grouping import canonical, count_codes
from dask_reduce.core.jit import frozen
from dask_reduce.core.params import require_rows
from dask_reduce.engine.casts import settled
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.sources import read
from dask_reduce.errors import InputTypeError, PlanError
from dask_reduce.models.inputs import category_hashes, spelled
from dask_reduce.reducer.drift_baseline import Portrait, lapses, names_of
from dask_reduce.reducer.reducer import Reducer
from dask_reduce.reducer.shrink import require_compatible, with_fitted_keys
from dask_reduce.stats import chi_square
from dask_reduce.summaries.batch_column import Cells
from dask_reduce.summaries.bin_totals import bin_codes
from dask_reduce.summaries.summary import ColumnSummary

_LEAST_PSI, _CHANCE = 0.1, 0.001
_LEAST_SHARE = 1e-4  # what an empty cell counts as, since its logarithm would be infinite
_EXAMPLES = 5
_TYPES = {
    "drifted": "bool",
    "psi": "float64",
    "null_share_in_fit": "float64",
    "null_share": "float64",
    "below": "Int64",
    "above": "Int64",
    "unseen": "Int64",
    "unseen_examples": "object",
    "change": "str",
}


def drift(data: Any, reducer: Reducer) -> pd.DataFrame:
    """Compare each feature that a reducer uses with how it looked in `fit`.

    One pass over those columns, now; memory does not grow with the rows. The counts are exact.
    The fit's shares of numbers are within 0.002, and come from the rows that had a target.

    Parameters
    ----------
    data
        Anything that :func:`read` takes, as it is before `transform`.
    reducer
        A fitted or loaded :class:`Reducer`.

    Returns
    -------
    pandas.DataFrame
        A row for each feature, the most changed first.

        - `psi`: the population stability index over the fit's deciles or commonest categories,
          with cells for null (or NaN) and for infinity.
        - `drifted`: `psi` is at least 0.1, and chance would give such a change less than once in
          1,000 times.
        - `null_share_in_fit`, `null_share`.
        - `below`, `above`: the rows outside the fitted range. Missing for categories.
        - `unseen`, `unseen_examples`: the rows with a new category, and up to five of those.
          Missing for numbers, and where the fit met more than 8,192 categories.

        Before those come, as `drifted` and with a `change` in words: each new column, and each that
        was dropped as constant or as a copy of another and no longer is. They take one more pass.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> old = pd.DataFrame({"x": [0.5, 1.5, 2.5, 3.5] * 50, "city": ["Oslo"] * 199 + ["Rome"]})
    >>> new = old.assign(x=old["x"] + 2, city=["Oslo"] * 199 + ["Kyiv"])
    >>> reducer = dr.Reducer(max_loss=None).fit(old)
    >>> dr.drift(new, reducer)[["drifted", "above", "unseen", "unseen_examples"]]
            drifted  above  unseen unseen_examples
    column
    x          True    100    <NA>              ()
    city      False   <NA>       1         (Kyiv,)
    """
    if not isinstance(reducer, Reducer):
        raise InputTypeError(
            f"drift needs the data and then a fitted Reducer, not {type(reducer).__name__}."
        )
    reducer._require_fitted()  # noqa: SLF001
    if not has_portraits(reducer):
        raise PlanError("This plan does not say how its columns looked. Fit and save again.")
    data = reducer.as_in_fit(data)
    dataset, portraits = with_fitted_keys(reducer.fates_, read(data)), reducer.portraits_
    dataset = settled(dataset, require(dataset.schema, list(portraits)))
    require_compatible(reducer.fates_, dataset.schema)
    require_rows(dataset.num_rows)
    narrow = set(reducer.fates_.index[reducer.fates_["type"] == "float"])
    (found,) = summarize(dataset, _Comparison(portraits, narrow), label="measure").compute()
    require_rows(rows := int(found.groups.rows.sum()))
    described = [found.state(name).describe(rows) for name in portraits]
    changes = {
        name: "new column" for name in dataset.schema.names if name not in reducer.fates_.index
    }
    changes |= lapses(dataset, reducer.fates_, reducer.constants_)
    described += [{"drifted": True, "unseen_examples": (), "change": c} for c in changes.values()]
    labels = [label_of(dataset.schema.field(name)) for name in [*portraits, *changes]]
    table = pd.DataFrame(described, pd.Index(labels, name="column"), list(_TYPES)).astype(_TYPES)
    return table.sort_values("psi", ascending=False, kind="stable", na_position="first")


def has_portraits(fitted: Any) -> bool:
    """Whether `drift` can use a loaded plan. One without a feature needs no portrait."""
    if not isinstance(fitted, Reducer):
        return False
    return bool(fitted.portraits_) or not fitted.fates_["reason"].isin(["feature", "pca"]).any()


class _Change:
    """One column's rows in the cells of its portrait, and those that the fit never met."""

    nbytes = 0  # a few dozen counts

    def __init__(self, portrait: Portrait, narrow: bool) -> None:
        self.portrait, self.narrow = portrait, narrow
        self.counts = np.zeros(len(portrait.counts), np.int64)
        self.infinite = self.below = self.above = self.unseen = 0
        self.examples: list[str] = []

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        if cells.array.null_count < len(cells.array):
            (self._add_ordered if self.portrait.marks is None else self._add_categories)(cells)

    def _add_categories(self, cells: Cells) -> None:
        (keys,), known = cells.tally.keys, self.portrait.known
        values = keys.drop_null()
        counts = cells.tally.counts[keys.is_valid().to_numpy(zero_copy_only=False)]
        places = pc.index_in(pa.array(category_hashes(values)), pa.array(known))
        other, new = len(self.counts) - 1, places.is_null()
        np.add.at(self.counts, np.minimum(places.fill_null(other).to_numpy(), other), counts)
        if self.portrait.complete and new.true_count:
            self.unseen += int(counts[new.to_numpy(zero_copy_only=False)].sum())
            self._note(_first_names(values.filter(new)))

    def _note(self, examples: list[str]) -> None:
        self.examples = sorted({*self.examples, *examples})[:_EXAMPLES]

    def _add_ordered(self, cells: Cells) -> None:
        array, portrait = cells.array, self.portrait
        if pa.types.is_dictionary(array.type) or cells.finite.infinite.any():
            array = canonical(array).drop_null()
            values = on_axis(array)[0]
            endless = values[infinite := is_infinite(values, array.type)]
            values, self.infinite = values[~infinite], self.infinite + len(endless)
            if not portrait.infinite:
                self.below += int(np.count_nonzero(endless < 0))
                self.above += int(np.count_nonzero(endless > 0))
        else:
            values = cells.finite.values
        if not len(values):
            return
        cuts = Bins(np.array(portrait.cuts), time=portrait.time).for_type(array.type).cuts
        self.counts += count_codes(frozen(bin_codes(values, cuts)), len(self.counts), 0)
        if portrait.ends:
            low, high = self._range(array.type, values.dtype)
            self.below += int(np.count_nonzero(values < low))
            self.above += int(np.count_nonzero(values > high))

    def _range(self, type_: pa.DataType, axis: np.dtype) -> tuple[Any, Any]:
        """The fitted range, as a column of this type would hold it."""
        (low, high), time = self.portrait.ends, self.portrait.time
        if self.narrow and type_ == pa.float64():  # all that rounds to the same float32
            with np.errstate(over="ignore"):
                beyond = np.nextafter(*np.array([[low, high], [-np.inf, np.inf]], np.float32))
            return (low + float(beyond[0])) / 2, (high + float(beyond[1])) / 2
        if axis.kind == "f":
            return as_stored(float(low), type_), as_stored(float(high), type_)
        ratio = 1 if time is None else Fraction(tick(time), tick(type_))
        return math.ceil(low * ratio), math.floor(high * ratio)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        for name in ("counts", "infinite", "below", "above", "unseen"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self._note(other.examples)

    def describe(self, rows: int) -> dict[str, Any]:
        fit, nulls = self.portrait, rows - int(self.counts.sum()) - self.infinite
        table = np.array(
            [[*fit.counts, fit.infinite, fit.nulls], [*self.counts, self.infinite, nulls]], float
        )
        before, now = np.maximum(table / [[fit.rows], [rows]], _LEAST_SHARE)
        psi = float((now - before) @ np.log(now / before))
        return {
            "drifted": psi >= _LEAST_PSI and _chance(table) < _CHANCE,
            "psi": psi,
            "null_share_in_fit": fit.nulls / fit.rows,
            "null_share": nulls / rows,
            "below": self.below if fit.ends else None,
            "above": self.above if fit.ends else None,
            "unseen": self.unseen if fit.marks is not None and fit.complete else None,
            "unseen_examples": tuple(self.examples),
            "change": "",
        }


def _first_names(values: pa.Array) -> list[str]:
    """The least by their text, which is the same for any partitioning."""
    return names_of(values.take(pc.bottom_k_unstable(spelled(values), _EXAMPLES)))


def _chance(table: np.ndarray) -> float:
    """The G-test's p-value for the two rows of counts having one distribution."""
    table = table[:, table.any(axis=0)]
    return float(chi_square.p_value(table.shape[1] - 1, chi_square.g_statistic(table)))


class _Comparison(ColumnSummary[_Change]):
    kinds = FLAT
    needs_columns = False

    def __init__(self, portraits: Mapping[str, Portrait], narrow: set[str]) -> None:
        super().__init__(list(portraits))
        self.portraits, self.narrow = portraits, narrow

    def new_state(self, field: pa.Field) -> _Change:
        return _Change(self.portraits[field.name], field.name in self.narrow)
