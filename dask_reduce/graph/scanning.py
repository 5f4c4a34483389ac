"""Any number of summaries from one read."""

import copy
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import dask
from dask.delayed import Delayed
from dask.task_spec import TaskRef

from dask_reduce.core.batch import Batch, Request
from dask_reduce.errors import InputTypeError
from dask_reduce.graph.checkpoints import counted_apart, kept_tasks
from dask_reduce.graph.dataset import Dataset, Stored, unwrapped
from dask_reduce.graph.sources import read
from dask_reduce.graph.tasks import FAN_IN, Graph, call
from dask_reduce.summaries.base import ColumnSummary, Summary, held_columns, update_together

_PIECES = 16
_STRIP = 500  # columns


def scan(data: Any, *summaries: Summary) -> Delayed:
    """Compute several summaries in one pass over the union of their columns.

    Each task holds one batch and its own copy of the summaries; these merge in a tree, in row
    order. Building the graph reads no rows.

    Parameters
    ----------
    data
        Anything that :func:`read` takes.
    *summaries
        Empty summaries, such as :class:`Moments`, or your own :class:`Summary`.

    Returns
    -------
    dask.delayed.Delayed
        Computes to a tuple with the result of each summary.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [1.0, 2.0, 6.0], "y": [2.0, 4.0, 12.0]})
    >>> moments, covariance = dr.scan(frame, dr.Moments(), dr.Covariance()).compute()
    >>> moments["mean"].tolist(), float(covariance.loc["x", "y"])
    ([3.0, 6.0], 14.0)
    """
    return call("finish", _results, summarize(read(data), *summaries))


def scan_one(data: Any, summary: Summary) -> Delayed:
    """The result of a single summary."""
    return call("finish", _only_result, summarize(read(data), summary))


def summarize(dataset: Dataset, *summaries: Summary, label: str = "summarize") -> Delayed:
    """The merged summaries themselves, as a tuple."""
    request, empty = bound(dataset, summaries)
    wide = empty[0] if len(empty) == 1 else None
    if isinstance(wide, ColumnSummary) and len(wide.names) > 2 * _STRIP and _splits(dataset):
        # Each column has a state in each task, so thousands at once would fill a worker.
        strips = (wide.only(wide.names[i : i + _STRIP]) for i in range(0, len(wide.names), _STRIP))
        parts = (summarize(dataset, strip, label=label) for strip in strips)
        return call("merge", _side_by_side, wide, *(call("merge", _compacted, p) for p in parts))
    return summarize_later(dataset, request, empty, label)


def _splits(dataset: Dataset) -> bool:
    """Whether reading the columns a few at a time is no more work than reading all at once."""
    source, layers = unwrapped(dataset)
    return isinstance(source, Stored) and all(
        layer.step.keeps_rows and not layer.step.reads and layer.part_starts is None
        for layer in layers
    )


def _compacted(summaries: Sequence[ColumnSummary]) -> ColumnSummary:
    summaries[0].compact()  # in place: nothing else uses it, and doing so twice changes nothing
    return summaries[0]


def _side_by_side(empty: ColumnSummary, *strips: ColumnSummary) -> tuple[ColumnSummary]:
    """The strips met the same groups in the same order, so their slots agree."""
    whole = copy.copy(empty)
    whole.groups = strips[0].groups
    whole.states = {name: state for strip in strips for name, state in strip.states.items()}
    return (whole,)


def bound(dataset: Dataset, summaries: Sequence[Summary]) -> tuple[Request, tuple[Summary, ...]]:
    """What the summaries need of a read, and copies of them that are bound to the dataset."""
    for summary in summaries:
        if not isinstance(summary, Summary):
            raise InputTypeError(
                f"{summary!r} is not a summary. Give an instance, such as dask_reduce.Moments()."
            )
    empty = tuple(map(copy.deepcopy, summaries))
    for summary in empty:
        summary.bind(dataset.schema)
    columns = tuple(dict.fromkeys(name for summary in empty for name in summary.columns))
    return Request(columns, min(len(columns), len(held_columns(empty)) + 1)), empty


def summarize_later(
    dataset: Dataset, request: Request, empty: Sequence[Summary] | Delayed, label: str
) -> Delayed:
    """As `summarize`, for bound summaries that an earlier pass may still have to make."""
    if not isinstance(empty, Delayed) and any(apart := counted_apart(dataset, empty)):
        counters = [summary for summary, own in zip(empty, apart, strict=True) if own]
        others = [summary for summary, own in zip(empty, apart, strict=True) if not own]
        counted = summarize_later(dataset, Request.whole(()), counters, label)
        filled = summarize_later(dataset, request, others, label)
        return call("merge", _rejoined, apart, counted, filled)
    graph = Graph()
    start, parts = _filled(graph, dataset, request, empty, label)
    return graph.delayed(graph.tree("merge", merged, parts, start, _fan_in(request)))


def summarize_and_gather(dataset: Dataset, *summaries: Summary, label: str) -> Sequence[Any]:
    """Compute now. The last summary may be too large for one worker, so it comes in pieces."""
    graph, (request, empty) = Graph(), bound(dataset, summaries)
    start, parts = _filled(graph, dataset, request, empty, label)

    def total(which: slice, refs: Sequence[TaskRef]) -> Delayed:
        first, *rest = (graph.add("split", operator.itemgetter(which), r) for r in (start, *refs))
        return graph.delayed(graph.tree("merge", merged, rest, first, _fan_in(request)))

    step, last = math.ceil(len(parts) / _PIECES), slice(-1, None)
    pieces = [total(last, parts[i : i + step]) for i in range(0, len(parts), step)]
    others, *gathered = dask.compute(total(slice(-1), parts), *pieces)
    return (*others, *merged(empty[last], *gathered))


def _fan_in(request: Request) -> int:
    """Summaries of thousands of columns are too large to wait for many others."""
    return 2 if len(request.columns) > 2 * _STRIP else FAN_IN


def _filled(
    graph: Graph, dataset: Dataset, request: Request, empty: Sequence[Summary] | Delayed, label: str
) -> tuple[TaskRef, list[TaskRef]]:
    start = _start(graph, empty)
    return start, kept_tasks(graph, dataset, request, empty, start, label, _fill) or [
        graph.add(label, _fill, start, reader) for reader in dataset.readers(graph, request)
    ]


def partition_tasks(
    graph: Graph, dataset: Dataset, request: Request, empty: Sequence[Summary] | Delayed, label: str
) -> tuple[TaskRef, list[TaskRef]]:
    """The task that gives the empty summaries, and for each partition one that fills a copy."""
    start = _start(graph, empty)
    return start, [graph.add(label, _fill, start, r) for r in dataset.readers(graph, request)]


def _start(graph: Graph, empty: Sequence[Summary] | Delayed) -> TaskRef:
    return graph.refer(empty) if isinstance(empty, Delayed) else graph.add("start", tuple, empty)


def _rejoined(
    apart: Sequence[bool], counted: Sequence[Summary], filled: Sequence[Summary]
) -> Sequence[Summary]:
    counters, others = iter(counted), iter(filled)
    return tuple(next(counters if own else others) for own in apart)


def _fill(empty: Sequence[Summary], batches: Iterable[Batch]) -> Sequence[Summary]:
    summaries = copy.deepcopy(empty)
    if not all(summary.finished for summary in summaries):
        for batch in batches:
            update_together(summaries, batch)
    return summaries


def merged(empty: Sequence[Summary], *parts: Sequence[Summary]) -> Sequence[Summary]:
    """New summaries of all the parts, which are in row order."""
    total = copy.deepcopy(empty)  # a task may be run again, so its inputs must not change
    for part in parts:
        for summary, other in zip(total, part, strict=True):
            summary.merge(other)
    return total


def _results(summaries: Sequence[Summary]) -> tuple[Any, ...]:
    return tuple(summary.result() for summary in summaries)


def _only_result(summaries: Sequence[Summary]) -> Any:
    return summaries[0].result()
