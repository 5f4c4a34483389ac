"""`report.html`.

What a bounded sample of the output shows: dependencies, and a small tree.

Rows, columns, left sides and depth are all capped, which bounds the work on any data.
"""

import functools
import logging
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Self

import jinja2
import numpy as np
import pyarrow as pa
from dask.callbacks import local_callbacks

from dask_reduce.base.target import Target
from dask_reduce.core.arrays import on_axis
from dask_reduce.core.batch import one_chunk
from dask_reduce.core.dtypes import Kind, kind_of
from dask_reduce.core.grouping import Tally
from dask_reduce.dependencies.discover import discover_dependencies
from dask_reduce.engine.dataset import Dataset, Stored
from dask_reduce.engine.write import Written
from dask_reduce.errors import first_line
from dask_reduce.io.layout import Layout
from dask_reduce.reducer.config import WEIGHT
from dask_reduce.reducer.drift_baseline import names_of
from dask_reduce.reducer.jobs import REPORT_MARK, Reporter
from dask_reduce.reducer.reducer import Reducer
from dask_reduce.report import figures
from dask_reduce.report.figures import best_first
from dask_reduce.sampling.bottom_k_in_memory import SAMPLE_BYTES, bounded_sample
from dask_reduce.summaries.bin_totals import ByBins
from dask_reduce.tree.c45 import C45Classifier

_ROWS, _COLUMNS = 10_000, 20
_MOST_READ = 30_000_000  # values
_MAX_LHS, _MOST_LISTED = 2, 10
_LEAST_REPEATED = 0.25  # the share of the rows; a near-key determines everything by chance
_DEPTH, _MOST_LINES = 3, 24
_MOST_BRANCHES = _MOST_CLASSES = 8
_LEAST_LEAF = 0.03


@dataclass(frozen=True)
class Glimpse:
    """Some rows of the output's best features, with any target and weights."""

    table: pa.Table
    features: list[str]
    target: str | None
    weight: str | None
    #: The output's rows and features, and the share of its rows that the sample was drawn from.
    rows: int
    width: int
    reach: float

    @classmethod
    def of(cls, reducer: Reducer, output: Dataset) -> Self:
        fates, names = best_first(reducer.fates_), output.schema.names
        used = fates["reason"].isin(["feature", "component", "hive key"])
        features = list(fates.index[used & fates.index.isin(names)])
        target = None if reducer.target_ is None else str(reducer.target_)
        weight = WEIGHT if reducer.n_rows_ is not None else reducer.weights
        wanted = [*features[:_COLUMNS], *(name for name in (target, weight) if name is not None)]
        assert isinstance(output, Stored)
        rows = output.num_rows or 0
        every = math.ceil(rows * len(wanted) / _MOST_READ) or 1
        some = Stored(Layout(output.schema, output.parts[::every]))
        with local_callbacks():
            table = bounded_sample(
                some, wanted, _ROWS, reducer.seed_, most_bytes=SAMPLE_BYTES
            ).result()
        reach = (some.num_rows or 0) / max(rows, 1)
        return cls(table, features[:_COLUMNS], target, weight, rows, len(features), reach)

    def column(self, name: str) -> pa.Array:
        return one_chunk(self.table.column(name))


def dependencies(glimpse: Glimpse) -> dict[str, Any] | None:
    """Those that explain the most repeated values."""
    names = [*glimpse.features, *filter(None, [glimpse.target])]
    if len(names) < 2 or not glimpse.table.num_rows:
        return None
    with local_callbacks():  # or each of these small graphs would get a progress bar
        found = discover_dependencies(glimpse.table, names, max_lhs=_MAX_LHS)
        ranked = found.ranked() if len(found) else found
    by_left: dict[tuple[str, ...], tuple[list[str], float]] = {}
    for each in ranked:
        repeated = (each.redundancy or 0) / glimpse.table.num_rows
        if each.lhs and repeated >= _LEAST_REPEATED:
            by_left.setdefault(each.lhs, ([], repeated))[0].append(each.rhs)
    rows = [(lhs, *found) for lhs, found in by_left.items()]
    return {"glimpse": glimpse, "rows": rows[:_MOST_LISTED], "total": len(rows)}


def tree(reducer: Reducer, glimpse: Glimpse) -> dict[str, Any] | None:
    """A tree of balanced classes, so that a rare one shows. Its shares are of the real mix."""
    if glimpse.target is None or not glimpse.features:
        return None
    names = [name for name in glimpse.features if _has_few_branches(glimpse.column(name))]
    codes, classes = _classes(reducer, glimpse.column(glimpse.target))
    weights = np.ones(len(codes))
    if glimpse.weight is not None:
        weights = glimpse.column(glimpse.weight).cast(pa.float64(), safe=False).to_numpy(False)
        weights = np.where(np.isfinite(weights) & (weights > 0), weights, 0)
    totals = np.bincount(codes, weights, len(classes))
    if not names or np.count_nonzero(totals) < 2:
        return {"glimpse": glimpse, "lines": []}
    scale = totals * np.count_nonzero(totals) / len(codes)
    model = C45Classifier(min_cases=max(2, _LEAST_LEAF * len(codes)), max_depth=_DEPTH, max_rules=0)
    kept = weights > 0
    with local_callbacks():
        table = glimpse.table.select(names).filter(kept)
        model.fit(table, codes[kept], weights[kept] / scale[codes[kept]])
    view, present = model.view(), model.classes_
    counts, depths = view.tree.counts * scale[present], view.tree.walk()[1]
    deepest = max(d for d in range(_DEPTH + 1) if np.count_nonzero(depths <= d) <= _MOST_LINES)
    lines = []
    for node in np.flatnonzero(depths <= deepest).tolist():
        if rows := counts[node].sum():
            shares = counts[node] / rows
            shown = 1 if len(present) == 2 else shares.argmax()
            test = view.condition(node, True) if node else ""
            label = classes[present[shown]]
            lines.append((depths[node], test, rows / counts[0].sum(), label, shares[shown]))
    return {"glimpse": glimpse, "lines": lines if len(lines) > 1 else []}


def _has_few_branches(column: pa.Array) -> bool:
    if kind_of(pa.field("", column.type)) is not Kind.CATEGORY:
        return True
    return len(Tally.of([column]).counts) <= _MOST_BRANCHES


def _classes(reducer: Reducer, target: pa.Array) -> tuple[np.ndarray, list[str]]:
    """A measurement is split at its median. Classes go by falling count, the rare ones pooled."""
    if isinstance(reducer.strata_.by, ByBins) or not Target.of_column("", target).has_classes:
        values = on_axis(target)[0]
        middle = int(np.argpartition(values, len(values) // 2)[len(values) // 2])
        value = target[middle].as_py()
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
        if values[middle] == values.max():
            return (values >= values[middle]).astype(int), [f"below {text}", f"{text} or more"]
        return (values > values[middle]).astype(int), [f"up to {text}", f"above {text}"]
    tally = Tally.of([target])
    order = np.argsort(-tally.counts, kind="stable")
    names = names_of(tally.keys[0].take(order[:_MOST_CLASSES]))
    codes = np.minimum(order.argsort(), _MOST_CLASSES)[tally.codes]
    return codes, [*names, "(another class)"]


_PACKAGES = (
    "dask-reduce",
    "dask",
    "numpy",
    "pandas",
    "pyarrow",
    "numba",
    "scikit-learn",
    "xgboost",
)


def reporter(reducer: Reducer, lake: Dataset) -> Reporter:
    """What makes the page, once `reducer` is fitted to `lake` and its output is written."""
    return functools.partial(_page, reducer, lake)


def _page(reducer: Reducer, lake: Dataset, output: Dataset, written: Written) -> str:
    glimpse = functools.cache(lambda: Glimpse.of(reducer, output))
    sections: dict[str, Callable[[], Any]] = {
        "sizes": lambda: figures.sizes(reducer, lake, written),
        "loss": lambda: figures.losses(reducer.quality_),
        "comparison": lambda: figures.comparison(reducer.quality_),
        "columns": lambda: figures.columns(reducer),
        "distributions": lambda: figures.distributions(reducer),
        "components": lambda: figures.components(reducer.pca_),
        "strata": lambda: figures.strata(reducer, lake),
        "dependencies": lambda: dependencies(glimpse()),
        "tree": lambda: tree(reducer, glimpse()),
        "repairs": lambda: lake.origin.repairs,
        "provenance": lambda: {"fingerprint": lake.fingerprint, "versions": _versions()},
    }
    template = _templates().get_template
    parts, failed = [], []
    for name, gather in sections.items():
        try:
            if found := gather():
                parts.append(template(f"{name}.html").render(reducer=reducer, it=found))
        except Exception as error:  # the data is written, and worth more than a part of its report
            logging.getLogger(__name__).warning(
                "The report lacks its %s: %r", name, first_line(error)
            )
            failed.append(name)  # the message stays off the page, as it may hold a path
    return template("page.html").render(
        mark=REPORT_MARK,
        reducer=reducer,
        quality=reducer.quality_,
        gauge=figures.gauge(reducer.quality_),
        parts=parts,
        failed=failed,
    )


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["count"] = "{:,}".format
    templates.filters["share"] = figures.share
    return templates


def _visible(value: Any) -> Any:
    """Users' text with its control characters spelled out: some would reorder the page's text."""
    plain = isinstance(value, str) and not hasattr(value, "__html__")
    return repr(value)[1:-1] if plain and not value.isprintable() else value


def _versions() -> list[str]:
    installed = (d for name in _PACKAGES for d in metadata.distributions(name=name))
    found = {d.name: d.version for d in reversed([*installed])}
    return [
        *(f"{n} {v}" for n, v in reversed(found.items())),
        f"Python {platform.python_version()}",
    ]
