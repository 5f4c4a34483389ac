"""The table and the plot that show how some data falls into fitted bins."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dask_reduce.base import plots
from dask_reduce.base.target import MAX_CLASSES, class_slots, with_target
from dask_reduce.binning.bins import Bins, numpy_times
from dask_reduce.binning.transform import Bin, MaskSpecial
from dask_reduce.core.arrays import lossless_number_array
from dask_reduce.core.dtypes import label_of, type_family
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.sources import named_table, read
from dask_reduce.errors import DataError
from dask_reduce.summaries.counts import Counts
from dask_reduce.summaries.histograms import ClassPoints
from dask_reduce.summaries.summary import Groups

_BARS = 80
_TAIL = 0.002  # the share of the rows that may lie beyond each end of a plot


def _read_with_target(X: Any, y: Any, labels: Sequence[Any]) -> tuple[Dataset, str | None]:
    X = named_table(X, labels)
    return (read(X), None) if y is None else with_target(X, read(X), y)


def _classes(groups: Groups) -> dict[int, Any]:
    """Map each class's index in `groups` to its label, in sorted order."""
    if not groups.by.columns:
        return {}
    slots = class_slots(groups, allow_one=True)
    return dict(zip(slots.tolist(), groups.keys[0].take(slots).to_pylist(), strict=True))


def table(X: Any, y: Any, columns: Mapping[str, Bins], labels: Sequence[Any]) -> pd.DataFrame:
    """Return the frame of `Binner.table`. `labels` names the columns if `X` is an array."""
    dataset, target = _read_with_target(X, y, labels)
    coded = Mapped(dataset, Bin(columns, "code"))
    (summary,) = summarize(coded, Counts(list(columns), target, MAX_CLASSES + 1)).compute()
    classes, parts = _classes(summary.groups), {}
    for name, bins in columns.items():
        state = summary.state(name)
        state.reserve(len(summary.groups))
        counts = np.zeros((len(bins.codes), len(summary.groups)), np.int64)
        if state.keys:
            counts[np.array(state.keys[0], np.int64) + len(bins.special)] = state.counts
        counts = np.vstack([counts, state.nulls])
        rows = _bounds_frame(bins).assign(count=counts.sum(axis=1))
        labelled = counts[:, list(classes)].sum(axis=1)
        shares = counts[:, list(classes)] / np.where(labelled, labelled, np.nan)[:, None]
        shares = pd.DataFrame(shares, rows.index, [f"{target}={c}" for c in classes.values()])
        rows = pd.concat([rows, shares], axis=1)
        parts[label_of(dataset.schema.field(name))] = rows if state.nulls.any() else rows[:-1]
    if not parts:
        return _bounds_frame(Bins()).assign(count=0)[:0]
    return pd.concat(parts, names=["column", "interval"])


def _bounds_frame(bins: Bins) -> pd.DataFrame:
    """Return a frame of bounds and representatives, with a row for each code and one for null."""
    special, cuts = bins.special[::-1], bins.cuts.tolist()
    values = [np.nan] * (len(cuts) + 1) if bins.values is None else bins.values.tolist()
    open_ = np.nan if bins.time else np.inf
    parts = {"low": [-open_, *cuts], "high": [*cuts, open_], "representative": values}
    columns = {
        part: lossless_number_array(bins.to_python([*special, *positions, np.nan]))
        for part, positions in parts.items()
    }
    codes = pd.array([*bins.codes, None], "Int16")
    return pd.DataFrame({"code": codes, **columns}, [*bins.labels(), "null"])


def plot(X: Any, y: Any, name: str, bins: Bins, labels: Sequence[Any], ax: Any) -> Any:
    """Draw the figure of `Binner.plot`. `labels` names the columns if `X` is an array."""
    dataset, target = _read_with_target(X, y, labels)
    dataset = Mapped(dataset, MaskSpecial({name: bins}))
    bins = bins.for_type(dataset.schema.field(name).type)
    (summary,) = summarize(dataset, ClassPoints([name], target, MAX_CLASSES + 1)).compute()
    points, classes = summary.state(name).points(), _classes(summary.groups)
    if not points.count:
        raise DataError(f"Column {name!r} has no value to plot.")
    tail = int(_TAIL * points.count)
    shown = [*points.at_ranks(np.array([tail, points.count - 1 - tail])), *bins.cuts]
    low, high = float(min(shown)), float(max(shown))
    margin = max((high - low) / 50, 4 * _BARS * np.spacing(abs(high))) if low < high else 0.5
    edges = np.linspace(low - margin, high + margin, _BARS + 1)

    def to_axis(positions: np.ndarray) -> np.ndarray:
        if bins.time and "zone" in type_family(bins.time):
            return numpy_times(positions, bins.time)
        return positions

    layers = {"": points.weights}
    if classes:
        counts = np.pad(points.classes, ((0, 0), (0, len(summary.groups))))
        commonest = sorted(classes, key=lambda slot: -counts[:, slot].sum())
        named = sorted(commonest[: len(plots.COLOURS) - 1], key=list(classes).index)
        layers = {plots.escape_label(classes[slot]): counts[:, slot] for slot in named}
        if (rest := points.weights - counts[:, named].sum(axis=1)).any():
            layers["(other)"] = rest
    ax, top, drawn = plots.axes(ax, f"{len(bins.cuts) + 1} bins", name, "rows"), 0, []
    for weights in layers.values():
        bottom, top = top, top + np.histogram(points.values, edges, weights=weights)[0]
        drawn.append(ax.stairs(top, to_axis(edges), baseline=bottom, fill=True))
    for cut in to_axis(bins.cuts):
        ax.axvline(cut, color=plots.INK, linewidth=0.8)
    if classes:
        ax.legend(drawn, list(layers), title=plots.escape_label(target), frameon=False)
    return ax
