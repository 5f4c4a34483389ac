"""Fitted bins beside some data: as a table, and as a plot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dask_reduce.base import plots
from dask_reduce.base.target import MAX_CLASSES, class_slots, with_target
from dask_reduce.binning.bins import Bins, numpy_times
from dask_reduce.binning.transform import Bin, Unspecial
from dask_reduce.core.arrays import plain_numbers
from dask_reduce.core.dtypes import family, label_of
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.sources import named_table, read
from dask_reduce.errors import DataError
from dask_reduce.summaries.counts import Counts
from dask_reduce.summaries.histograms import ClassPoints
from dask_reduce.summaries.summary import Groups

_BARS = 80
_TAIL = 0.002  # of the rows, which may lie beyond each end of a plot


def _opened(X: Any, y: Any, labels: Sequence[Any]) -> tuple[Dataset, str | None]:
    X = named_table(X, labels)
    return (read(X), None) if y is None else with_target(X, read(X), y)


def _classes(groups: Groups) -> dict[int, Any]:
    """Each class's slot and value, in order."""
    if not groups.by.columns:
        return {}
    slots = class_slots(groups, allow_one=True)
    return dict(zip(slots.tolist(), groups.keys[0].take(slots).to_pylist(), strict=True))


def table(X: Any, y: Any, columns: Mapping[str, Bins], labels: Sequence[Any]) -> pd.DataFrame:
    dataset, target = _opened(X, y, labels)
    coded = Mapped(dataset, Bin(columns, "code"))
    (summary,) = summarize(coded, Counts(list(columns), target, MAX_CLASSES + 1)).compute()
    classes, parts = _classes(summary.groups), {}
    for name, bins in columns.items():
        seen = summary.state(name)
        seen.reserve(len(summary.groups))
        counts = np.zeros((len(bins.codes), len(summary.groups)), np.int64)
        if seen.keys:
            counts[np.array(seen.keys[0], np.int64) + len(bins.special)] = seen.counts
        counts = np.vstack([counts, seen.nulls])
        rows = _ranges(bins).assign(count=counts.sum(axis=1))
        labelled = counts[:, list(classes)].sum(axis=1)
        shares = counts[:, list(classes)] / np.where(labelled, labelled, np.nan)[:, None]
        shares = pd.DataFrame(shares, rows.index, [f"{target}={c}" for c in classes.values()])
        rows = pd.concat([rows, shares], axis=1)
        parts[label_of(dataset.schema.field(name))] = rows if seen.nulls.any() else rows[:-1]
    if not parts:
        return _ranges(Bins()).assign(count=0)[:0]
    return pd.concat(parts, names=["column", "interval"])


def _ranges(bins: Bins) -> pd.DataFrame:
    """A row for each code, and one for null."""
    special, cuts = bins.special[::-1], bins.cuts.tolist()
    values = [np.nan] * (len(cuts) + 1) if bins.values is None else bins.values.tolist()
    open_ = np.nan if bins.time else np.inf
    parts = {"low": [-open_, *cuts], "high": [*cuts, open_], "representative": values}
    columns = {
        part: plain_numbers(bins.plain([*special, *positions, np.nan]))
        for part, positions in parts.items()
    }
    codes = pd.array([*bins.codes, None], "Int16")
    return pd.DataFrame({"code": codes, **columns}, [*bins.labels(), "null"])


def plot(X: Any, y: Any, name: str, bins: Bins, labels: Sequence[Any], ax: Any) -> Any:
    dataset, target = _opened(X, y, labels)
    dataset = Mapped(dataset, Unspecial({name: bins}))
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

    def placed(positions: np.ndarray) -> np.ndarray:
        instants = bins.time and "zone" in family(bins.time)
        return numpy_times(positions, bins.time) if instants else positions

    layers = {"": points.weights}
    if classes:
        counts = np.pad(points.classes, ((0, 0), (0, len(summary.groups))))
        commonest = sorted(classes, key=lambda slot: -counts[:, slot].sum())
        named = sorted(commonest[: len(plots.COLOURS) - 1], key=list(classes).index)
        layers = {plots.plain(classes[slot]): counts[:, slot] for slot in named}
        if (rest := points.weights - counts[:, named].sum(axis=1)).any():
            layers["(other)"] = rest
    ax, top, drawn = plots.axes(ax, f"{len(bins.cuts) + 1} bins", name, "rows"), 0, []
    for weights in layers.values():
        bottom, top = top, top + np.histogram(points.values, edges, weights=weights)[0]
        drawn.append(ax.stairs(top, placed(edges), baseline=bottom, fill=True))
    for cut in placed(bins.cuts):
        ax.axvline(cut, color=plots.INK, linewidth=0.8)
    if classes:
        ax.legend(drawn, list(layers), title=plots.plain(target), frameon=False)
    return ax
