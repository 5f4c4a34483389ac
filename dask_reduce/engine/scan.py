"""Any number of summaries from one read.

Each partition's summaries on their own, in a given order, for as long as they are wanted.
"""

import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
import dask.threaded
from dask.delayed import Delayed
from dask.task_spec import DataNode, TaskRef

from dask_reduce._compat.dask_core import get_dependencies, get_scheduler
from dask_reduce.core.batch import Batch, Request
from dask_reduce.core.dtypes import Kind, kind_of
from dask_reduce.engine.checkpoint import counted_apart, kept_tasks
from dask_reduce.engine.dataset import Dataset, Stored, divided, unwrapped
from dask_reduce.engine.graph import call
from dask_reduce.engine.runtime import active_client, thread_count
from dask_reduce.engine.sources import read
from dask_reduce.engine.tasks import FAN_IN, Graph, Parcel, folded
from dask_reduce.errors import InputTypeError
from dask_reduce.io.parts import Extents
from dask_reduce.summaries.moments import Moments
from dask_reduce.summaries.summary import ColumnSummary, Summary, held_columns, update_together

_STRIP = 500  # columns
#: With fewer, threads would idle for long while the last tasks end.
_TASKS_PER_THREAD = 8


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
    if isinstance(wide, ColumnSummary) and _is_bulky(wide) and _splits(dataset):
        strips = summarize_in_strips(
            dataset, wide.names, _STRIP, lambda names: [wide.only(names)], _alone, label
        )
        return call("merge", _side_by_side, wide, *strips)
    return summarize_later(dataset, request, empty, label)


def summarize_in_strips(
    dataset: Dataset,
    names: Sequence[str],
    width: int,
    summaries_of: Callable[[Sequence[str]], Sequence[Summary]],
    finish: Callable[..., tuple[ColumnSummary, Any]],
    label: str,
) -> list[Delayed]:
    """Summarize a wide table in strips of about `width` columns, each in a read of its own.

    Each column has a state in each task, so thousands at once would fill a worker's memory.
    `finish` takes a strip's merged summaries, and gives the column summary and whatever else is to
    be kept. A strip computes to that pair, with the column summary compacted.
    """
    size = math.ceil(len(names) / max(round(len(names) / width), 1))
    strips = (summaries_of(names[i : i + size]) for i in range(0, len(names), size))
    return [call("merge", _compacted, finish, summarize(dataset, *s, label=label)) for s in strips]


def _is_bulky(summary: ColumnSummary) -> bool:
    """Each strip parses every footer again, which is not worth it for a few numbers a column."""
    light = isinstance(summary, Moments) and not summary.groups.by.columns
    return len(summary.names) > 2 * _STRIP and not light


def _splits(dataset: Dataset) -> bool:
    """Whether reading the columns a few at a time is no more work than reading all at once."""
    source, layers = unwrapped(dataset)
    return isinstance(source, Stored) and all(
        layer.step.keeps_rows and not layer.step.reads and layer.part_starts is None
        for layer in layers
    )


def _compacted(finish: Callable[..., tuple[ColumnSummary, Any]], summaries: Parcel) -> Parcel:
    columns, rest = finish(*summaries)
    columns.compact()  # in place: nothing else uses it, and doing so twice changes nothing
    return Parcel([columns, rest])


def _alone(summary: ColumnSummary) -> tuple[ColumnSummary, None]:
    return summary, None


def _side_by_side(empty: ColumnSummary, *parcels: Parcel) -> Parcel:
    """The strips met the same groups in the same order, so their slots agree."""
    whole, strips = copy.copy(empty), [strip for strip, _ in parcels]
    whole.groups = strips[0].groups
    whole.states = {name: state for strip in strips for name, state in strip.states.items()}
    return Parcel([whole])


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
    start, parts = _filled(graph, dataset, request, empty, label, _fan_in(request))
    return graph.delayed(graph.tree("merge", merged, parts, start, _fan_in(request)))


def _fan_in(request: Request) -> int:
    """Summaries of thousands of columns are too large to wait for many others."""
    return 2 if len(request.columns) > 2 * _STRIP else FAN_IN


def _filled(
    graph: Graph,
    dataset: Dataset,
    request: Request,
    empty: Sequence[Summary] | Delayed,
    label: str,
    size: int,
) -> tuple[TaskRef, list[TaskRef]]:
    """The task that gives the empty summaries, and tasks that each fill a copy.

    Where there are plenty of partitions, a task takes `size` of them.
    """
    start = graph.refer(empty) if isinstance(empty, Delayed) else graph.add("start", Parcel, empty)
    if kept := kept_tasks(graph, dataset, request, empty, start, label, fill):
        return start, kept
    readers, streamed = dataset.readers(graph, request), isinstance(unwrapped(dataset)[0], Stored)
    if not (size > 1 and streamed and _is_plenty(len(readers) // size)):
        return start, [graph.add(label, fill, start, reader) for reader in readers]
    # The tree's first merges are done as the rows are read, which changes no result.
    runs = (readers[i : i + size] for i in range(0, len(readers), size))
    return start, [graph.add(label, _fill_and_merge, start, *run) for run in runs]


def _is_plenty(tasks: int) -> bool:
    return tasks >= _TASKS_PER_THREAD and tasks >= _TASKS_PER_THREAD * thread_count()


def _rejoined(
    apart: Sequence[bool], counted: Sequence[Summary], filled: Sequence[Summary]
) -> Sequence[Summary]:
    counters, others = iter(counted), iter(filled)
    return Parcel(next(counters if own else others) for own in apart)


def fill(empty: Sequence[Summary], batches: Iterable[Batch]) -> Parcel:
    """Copies of the summaries that have taken in the batches."""
    summaries = copy.deepcopy(Parcel(empty))
    if not all(summary.finished for summary in summaries):
        for batch in batches:
            update_together(summaries, batch)
    return summaries


def _fill_and_merge(empty: Sequence[Summary], *readers: Iterable[Batch]) -> Parcel:
    return folded(empty, (fill(empty, batches) for batches in readers))


def merged(empty: Sequence[Summary], *parts: Sequence[Summary]) -> Parcel:
    return folded(empty, parts)


def _results(summaries: Sequence[Summary]) -> tuple[Any, ...]:
    return tuple(summary.result() for summary in summaries)


def _only_result(summaries: Sequence[Summary]) -> Any:
    return summaries[0].result()


_PARTS_WANTED = 32
#: Tasks submitted for each thread, so that none idles while an earlier partition is awaited.
_AHEAD = 2
#: What this many partitions, taken at random, all need is taken to be needed by all.
_ASKED = 16
#: Seconds. On some systems Ctrl-C cannot break into a wait.
_LONGEST_WAIT = 0.25


def finer(dataset: Dataset) -> Dataset:
    """The same rows in more partitions, if it has few and they can be read apart."""
    return divided(dataset, lambda part: _PARTS_WANTED // dataset.npartitions)


def extents_of(dataset: Dataset, names: Sequence[str]) -> Extents | None:
    """What footers tell of the number columns among `names` that no step has changed."""
    names = [name for name in names if kind_of(dataset.schema.field(name)) is Kind.NUMBER]
    source, layers = unwrapped(dataset)
    names = [name for name in names if not any(name in layer.step.writes for layer in layers)]
    return Extents(source.parts, names) if isinstance(source, Stored) else None


class _Threads:
    """Stands in for every local scheduler, which can only run a graph to its end."""

    def __init__(self) -> None:
        self.threads = thread_count()
        self._pool = ThreadPoolExecutor(self.threads)

    def submit(self, tasks: Mapping[Any, Any], key: Any) -> Any:
        return self._pool.submit(dask.get, tasks, key, callbacks=())

    def withdraw(self, future: Any) -> bool:
        return future.cancel()

    def persist(self, tasks: Mapping[Any, Any], keys: list[Any]) -> list[Any]:
        get = get_scheduler() or dask.threaded.get
        return list(map(DataNode, keys, get(tasks, keys)))


class _Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client

    @property
    def threads(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def submit(self, tasks: Mapping[Any, Any], key: Any) -> Any:
        return self._client.get(tasks, key, sync=False)

    def withdraw(self, future: Any) -> bool:
        return False  # the task may have begun, which the client cannot tell

    def persist(self, tasks: Mapping[Any, Any], keys: list[Any]) -> list[Any]:
        return self._client.get(tasks, keys, sync=False)


class Feed:
    """Reads a little ahead. What was begun is kept until it is taken, so none is read twice.

    Results come in the given order, never as they finish: quick partitions are no fair sample.
    """

    def __init__(
        self, dataset: Dataset, request: Request, empty: Sequence[Summary], order: Sequence[int]
    ) -> None:
        graph = Graph()
        start, readers = graph.add("start", tuple, empty), dataset.readers(graph, request)
        parts = [graph.add("summarize", fill, start, reader) for reader in readers]
        self._tasks, self._keys = graph.tasks, [parts[i].key for i in order]
        self._begun: dict[int, Any] = {}
        client = active_client()
        self._runner = _Threads() if client is None else _Cluster(client)

    def take(self, turn: int, deadline: float) -> Sequence[Summary] | None:
        """The summaries of the `turn`-th partition, or None once `time.monotonic` passes."""
        self._begun.pop(turn - 1, None)
        if time.monotonic() >= deadline:
            return None
        self._begin(turn)
        # A cluster's `result(timeout)` would also cut off the fetch of a finished result.
        future, done = self._begun[turn], threading.Event()
        future.add_done_callback(lambda _: done.set())
        while not done.wait(min(deadline - time.monotonic(), _LONGEST_WAIT)):
            if time.monotonic() >= deadline:
                return None
        try:
            return future.result()
        except Exception:
            del self._begun[turn]  # so that resuming tries it again
            raise

    def pause(self) -> None:
        """Withdraw the tasks that have not begun."""
        for turn, future in reversed(list(self._begun.items())):
            if self._runner.withdraw(future):
                del self._begun[turn]

    def _begin(self, turn: int) -> None:
        for later in range(turn, min(turn + _AHEAD * self._runner.threads, len(self._keys))):
            if later not in self._begun:
                key = self._keys[later]
                tasks = _ancestry(self._tasks, key, self._shared)
                self._begun[later] = self._runner.submit(tasks, key)

    @functools.cached_property
    def _shared(self) -> dict[Any, Any]:
        """What every partition needs, such as a sample's thresholds, computed once.

        What only some need is computed for each. Keeping it could mean keeping the whole table.
        """
        asked = (set(_ancestry(self._tasks, key, {})) - {key} for key in self._keys[:_ASKED])
        common = dict.fromkeys(functools.reduce(set.intersection, asked))
        reached = {need for key in self._keys for need in _ancestry(self._tasks, key, common)}
        keys = list(reached & common.keys())
        tasks = {key: self._tasks[key] for key in common}
        return dict(zip(keys, self._runner.persist(tasks, keys), strict=True))


def _ancestry(tasks: Mapping[Any, Any], key: Any, known: Mapping[Any, Any]) -> dict[Any, Any]:
    """The tasks that `key` needs, as far back as those whose results are `known`."""
    needed, waiting = {}, [key]
    while waiting:
        key = waiting.pop()
        if key in known:
            needed[key] = known[key]
        elif key not in needed and key in tasks:
            needed[key] = tasks[key]
            waiting += get_dependencies(tasks, key)
    return needed
