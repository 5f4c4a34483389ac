"""Cloud-model binning: bins with Gaussian membership functions, and so with soft edges."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.binning.base import Binner, Fitting
from dask_reduce.binning.bins import Bins, numpy_times
from dask_reduce.binning.representatives import even_splits
from dask_reduce.binning.splits import as_cuts, needs_integers
from dask_reduce.binning.transform import Bin, masked_array
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import tick_nanoseconds, time_unit
from dask_reduce.core.jit import float_difference
from dask_reduce.engine.step import Edit, Step
from dask_reduce.errors import DataError
from dask_reduce.summaries.summary import ColumnSummary
from dask_reduce.summaries.weighted_points import WeightedPoints
from dask_reduce.typing import Columns, Data

_MAX_CELLS = 128
#: A peak of the density is cut into at least this many pieces: two flanks and a top.
_MIN_PIECES = 3
_MAX_AUTO_BINS = 16
_DETAIL = 1024


class CloudBinner(Binner):
    """Describe each column by normal clouds, and give each value to that of highest membership.

    The column's density is divided at its valleys into hills, and each hill is cut into three or
    more pieces of equal count. A piece is a fuzzy number, with its mean as the expectation Ex and
    its standard deviation as the entropy En. The closest neighbours merge into clouds, first within
    a hill and then across valleys. A cloud's hyper-entropy He is the spread of its pieces' En.
    Membership is exp(-(x - Ex)**2 / (2 En**2)), and 0 beyond the centre of a neighbouring cloud,
    which keeps the bins in order. Fitting takes one pass, and
    works on a quantile sketch of each column.

    With ``n_bins="auto"`` there is a cloud for each hill, up to 16; a single hill keeps its three
    pieces. The other parameters, attributes and rules for nulls are those of
    :class:`EqualWidthBinner`.

    Attributes
    ----------
    clouds_ : dict
        For each column, a frame with a row for each bin: ``Ex``, ``En`` and ``He``.

    See Also
    --------
    KMeansBinner : Bins of least squared error, with hard edges.
    QuantileBinner : Bins of equal count.

    Examples
    --------
    >>> import numpy as np, pandas as pd, dask_reduce as dr
    >>> x = np.random.default_rng(0).normal([0, 10], 1, (5000, 2)).ravel()
    >>> binner = dr.CloudBinner().fit(pd.DataFrame({"x": x}))
    >>> binner.clouds_["x"][["Ex", "En"]].round(1).to_numpy().tolist()
    [[0.0, 1.0], [10.0, 1.0]]
    >>> binner.memberships(pd.DataFrame({"x": [1.0]})).round(1)
       x_0  x_1
    0  0.6  0.0
    """

    _default_n_bins = "auto"
    _other_n_bins = ("auto",)

    def __init__(
        self,
        n_bins: int | str | Mapping[Any, int | str] = "auto",
        output: str = "code",
        *,
        columns: Columns | None = None,
        special: float | Collection[Any] | None = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)

    def _cuts(
        self, fitting: Fitting, summary: ColumnSummary, points: Mapping[str, WeightedPoints]
    ) -> dict[str, np.ndarray]:
        self._clouds, cuts = {}, {}
        for name, column in points.items():
            self._clouds[name], cuts[name] = _clouds(column, fitting.n_bins[name])
        return cuts

    @property
    def clouds_(self) -> dict[Any, pd.DataFrame]:
        self._require_fitted()
        frames = {}
        for label in self._labels:
            centres, widths, spreads = self._clouds[str(label)].T
            if time := self.bins_[str(label)].time:
                lengths = np.stack([widths, spreads]).round().astype(f"m8[{time_unit(time)}]")
                centres, (widths, spreads) = numpy_times(centres, time), lengths
            frames[label] = pd.DataFrame({"Ex": centres, "En": widths, "He": spreads})
        return frames

    def memberships(self, X: Data) -> Any:
        """Replace each binned column `x` by its memberships `x_0`, `x_1`, ... Lazy for lazy input.

        A null or special value has null memberships.
        """
        return self._apply(X, _Memberships(self.complete_bins(), self._clouds), self._input_labels)

    def _fitted_state(self) -> dict[str, Any]:
        return super()._fitted_state() | {"clouds": [self._clouds[name] for name in self.bins_]}

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        self._clouds = {
            name: np.array(clouds, np.float64).reshape(len(bins.cuts) + 1, 3)
            for (name, bins), clouds in zip(self.bins_.items(), state["clouds"], strict=True)
        }


def _clouds(points: WeightedPoints, n_bins: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each cloud's Ex, En and He, and the cuts where adjacent memberships are equal."""
    if len(points.values) < 2:
        return np.array([[next(iter(points.values), np.nan), 0.0, 0.0]]), np.empty(0)
    if not points.exact:
        points = points.coarsened(points.count // _DETAIL, _DETAIL)
    # Large integers are centred, and values are scaled, so that squares stay in a float's range.
    values, weights = points.values, points.weights
    origin = values[len(values) // 2].item() if needs_integers(values) else 0
    scaled = np.array([float_difference(v, origin) for v in values.tolist()]) if origin else values
    size = float(np.abs(scaled.astype(np.float64)).max())
    scale = size if size < 1e-100 else max(size * 1e-100, 1.0)
    scaled = scaled / scale

    hills = [0, *_valleys(scaled, weights), len(values)]
    if n_bins == "auto":
        n_bins = min(len(hills) - 1, _MAX_AUTO_BINS) if len(hills) > 2 else _MIN_PIECES
    starts = _piece_starts(weights, hills, n_bins)
    pieces = _run_moments(scaled, weights, starts)
    firsts = _merge_pieces(scaled, weights, starts, set(hills), n_bins)
    rows, centres, widths = _run_moments(scaled, weights, firsts)
    spreads = _run_moments(pieces[2], pieces[0], starts.searchsorted(firsts))[2]
    # A cloud of one value still needs a width.
    room = np.diff(np.r_[-np.inf, centres, np.inf])
    room = np.minimum(room[1:], room[:-1]) if len(rows) > 1 else 1.0
    widths = np.where(widths > 0, widths, room / 6)
    crossings = centres[:-1] + np.diff(centres) * widths[:-1] / (widths[:-1] + widths[1:])
    crossings = np.maximum(crossings, np.nextafter(centres[:-1], np.inf)) * scale
    cuts = as_cuts(
        [origin + math.ceil(c) for c in crossings] if origin else crossings.tolist(), points
    )
    clouds = np.column_stack([centres * scale + float(origin), widths * scale, spreads * scale])
    return clouds[: len(cuts) + 1], cuts


def _valleys(scaled: np.ndarray, weights: np.ndarray) -> list[int]:
    """Return the index of the first point after each significant dip in the density.

    The density is measured on cells of equal count, so that it adapts to every scale.
    """
    count = int(weights.sum())
    cells = min(math.isqrt(count), _MAX_CELLS, len(weights) - 1)
    if cells < 3:
        return []
    bounds = np.r_[0, even_splits(weights[:-1], cells), len(weights) - 1]
    rows = np.add.reduceat(weights[:-1], bounds[:-1])
    with np.errstate(divide="ignore"):
        log_densities = np.log(rows) - np.log(np.diff(scaled[bounds]))
    margins = np.maximum(2.5 / np.sqrt(rows), 0.15)
    # The last value has no cell width, so it takes the gap before it.
    log_densities = np.r_[log_densities, np.log(weights[-1]) - np.log(scaled[-1] - scaled[-2] or 1)]
    margins = np.r_[margins, max(2.5 / math.sqrt(weights[-1]), 0.15) if weights[-1] > 9 else np.inf]
    valleys, peak, dip = [], -np.inf, None
    for cell, (log_density, margin) in enumerate(zip(log_densities, margins, strict=True)):
        if dip is not None and log_density - margin > log_densities[dip] + margins[dip]:
            valleys.append(_sparsest_gap(scaled, bounds[dip], bounds[dip + 1]))
            peak, dip = -np.inf, None
        if log_density + margin < peak and (dip is None or log_density < log_densities[dip]):
            dip = cell
        peak = max(peak, log_density - margin)
    return valleys


def _sparsest_gap(scaled: np.ndarray, first: int, last: int) -> int:
    """Return the point after a cell's sparsest spot, found by repeatedly taking the wider half."""
    while (gaps := (last - first + 1) // 2) < last - first:
        spans = scaled[first + gaps : last + 1] - scaled[first : last + 1 - gaps]
        first += int(spans.argmax())
        last = first + gaps
    return last


def _piece_starts(weights: np.ndarray, hills: Sequence[int], n_bins: int) -> np.ndarray:
    """Cut each hill into pieces of equal count, and return the first point of every piece."""
    each = max(_MIN_PIECES, math.ceil(n_bins / (len(hills) - 1)))
    sizes = np.diff(hills)
    while np.minimum(sizes, each).sum() < min(n_bins, len(weights)):
        each *= 2
    return np.concatenate(
        [
            first + np.r_[0, even_splits(weights[first:stop], min(each, stop - first))]
            for first, stop in itertools.pairwise(hills)
        ]
    )


def _run_moments(scaled: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the weight, mean and standard deviation of each run, as three rows."""
    sizes, rows = np.diff(np.r_[starts, len(scaled)]), np.add.reduceat(weights, starts)
    shifted = scaled - scaled[starts].repeat(sizes)
    means = np.add.reduceat(weights * shifted, starts) / rows
    squares = np.add.reduceat(weights * (shifted - means.repeat(sizes)) ** 2, starts)
    return np.array([rows, scaled[starts] + means, np.sqrt(squares / rows)])


def _merge_pieces(
    scaled: np.ndarray, weights: np.ndarray, starts: np.ndarray, valleys: set[int], n_bins: int
) -> np.ndarray:
    """Merge the closest adjacent pieces down to `n_bins`, crossing valleys only if needed."""
    while len(starts) > n_bins:
        _, centres, widths = _run_moments(scaled, weights, starts)
        with np.errstate(divide="ignore"):
            apart = np.diff(centres) / (widths[1:] + widths[:-1])
        across = [start in valleys for start in starts[1:].tolist()]
        starts = np.delete(starts, np.lexsort((np.diff(centres), apart, across))[0] + 1)
    return starts


class _Memberships(Step):
    """The step that replaces each binned column by one membership column for each cloud."""

    def __init__(self, bins: Mapping[str, Bins], clouds: Mapping[str, np.ndarray]) -> None:
        self.bins, self.clouds, self.reads = bins, clouds, list(bins)
        self.writes: dict[str, tuple[str, int]] = {
            f"{name}_{i}": (name, i) for name in bins for i in range(len(clouds[name]))
        }

    def output(self, schema: pa.Schema) -> pa.Schema:
        Bin(self.bins, "code").check(schema)
        fields = []
        for field in schema:
            if field.name in self.bins:
                made = range(len(self.clouds[field.name]))
                fields += [pa.field(f"{field.name}_{i}", pa.float64()) for i in made]
            elif field.name in self.writes:
                raise DataError(f"The input already has a column {field.name!r}. Rename it.")
            else:
                fields.append(field)
        return pa.schema(fields)

    def edit(self, batch: Batch, state: Any) -> Edit:
        def membership(label: str) -> pa.Array:
            name, i = self.writes[label]
            bins, array = self.bins[name], batch.stored(name)
            values, codes, valid = batch.shared(name, self, lambda: bins.locate(array))
            if bins.time and array.type != pa.null():
                values = values * (tick_nanoseconds(array.type) / tick_nanoseconds(bins.time))
            centres = np.r_[-np.inf, self.clouds[name][:, 0], np.inf]
            widths = self.clouds[name][:, 1]
            with np.errstate(all="ignore"):
                gaps = values - centres[i + 1]
                degree = np.exp(-np.square(np.where(gaps == 0, 0, gaps / widths[i])) / 2)
            degree[(values < centres[i]) | (values > centres[i + 2])] = 0
            known = (codes >= 0) & (valid if len(valid) else True) & (degree == degree)
            return masked_array(degree, known, pa.float64())

        return Edit(column=membership)
