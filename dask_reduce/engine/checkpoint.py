"""Scans that keep the summary of each file, and do not read that file again."""

import copy
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import TaskRef

from dask_reduce.core.batch import Batch, Request
from dask_reduce.engine.checkpoint_store import CheckpointStore, NotEncodableError, encode, logger
from dask_reduce.engine.dataset import Dataset, Mapped, Stored, unwrapped, with_source
from dask_reduce.engine.tasks import Graph, Parcel, folded
from dask_reduce.io.layout import rows_per_part
from dask_reduce.io.parts import Stretch, by_file, by_part, stamp
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.summary import ColumnSummary, Summary

Fill = Callable[[Sequence[Summary], Iterable[Batch]], Sequence[Summary]]

_FILES_PER_TASK = 64
#: Past this size, a summary is worth keeping only if it is smaller than its files.
_SMALL_BYTES = 1 << 25
#: Summaries, some from higher layers, that only pass rows on to those that they hold.
_WRAPPERS = {"Labelled", "ByTarget", "PerGroup"}
_active: ContextVar[CheckpointStore | None] = ContextVar("checkpoints", default=None)


@contextmanager
def checkpoint(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Keep the summaries of files in a folder, and use them instead of reading those again.

    This holds for every scan that is built inside the ``with`` block. A killed job resumes, and
    after files are added only those are read. A checkpoint is used only if the file, the schema,
    the filters and steps, the summary and the package's code are all the same; otherwise the file
    is read. Tables in memory, frames that Dask computes and your own summaries are always read.

    Results have the same null rules and error bounds as without checkpoints, and a task needs
    memory for one more summary. What the last 20 runs did not use is removed.

    Parameters
    ----------
    folder
        Made if it is missing. On a cluster, every worker must see it under the same path.

    Examples
    --------
    >>> import tempfile, pandas as pd, dask_reduce as dr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pd.DataFrame({"x": [1.0, 2.0, 6.0]}).to_parquet(f"{folder}/a.parquet")
    ...     with dr.checkpoint(f"{folder}/kept"):
    ...         dr.moments(f"{folder}/a.parquet").compute()["mean"].tolist()
    [3.0]
    """
    token = _active.set(CheckpointStore.opened(folder))
    try:
        yield
    finally:
        _active.reset(token)


def kept_tasks(
    graph: Graph,
    dataset: Dataset,
    request: Request,
    empty: Sequence[Summary] | Delayed,
    start: TaskRef,
    label: str,
    fill: Fill,
) -> list[TaskRef]:
    """Tasks that summarize the rows in order through checkpoints; none if those do not apply."""
    if (store := _active.get()) is None:
        return []
    source, layers, stretches = _unwrapped(dataset)
    if not stretches:
        logger.info("No checkpoints are kept of an input that was not given as paths.")
        return []
    told = [graph.refer(value) for layer in layers for value in (layer.part_starts, layer.state)]
    placed = _is_placed(layers)
    runs = [range(i, i + 1) for i in range(len(stretches))]
    if not placed and _ignores_partitions(empty):
        stretches = by_file(stretches)
        runs = _runs(stretches, len(source.schema))
    steps = tuple(layer.step for layer in layers)
    scan = graph.add("start", _Scan.of, store, fill, start, source.schema, steps, request, *told)
    stretched: Any = copy.copy(source)
    stretched.parts = stretches
    readers = with_source(dataset, stretched).readers(graph, request)
    return [
        graph.add(
            label,
            _Scan.summarize,
            scan,
            run.start if placed else None,
            tuple(stretches[i] for i in run),
            *(readers[i] for i in run),
        )
        for run in runs
    ]


def counted_apart(dataset: Dataset, empty: Sequence[Summary]) -> list[bool]:
    """Which summaries to give a scan of their own, so that the others can be kept by file.

    Those count the rows of each partition, and so decode no column unless a filter needs it.
    """
    if _active.get() is None:
        return []
    _, layers, stretches = _unwrapped(dataset)
    apart = [not _ignores_partitions([summary]) for summary in empty]
    reading = any(summary.columns for summary in itertools.compress(empty, apart))
    return apart if stretches and not (all(apart) or reading or _is_placed(layers)) else []


def _unwrapped(dataset: Dataset) -> tuple[Dataset, list[Mapped], list[Stretch]]:
    """The source, the steps on it, and its partitions if those are read from files."""
    source, layers = unwrapped(dataset)
    return source, layers, by_part(source.parts) if isinstance(source, Stored) else []


def _is_placed(layers: Sequence[Mapped]) -> bool:
    """What a step is told of positions, or of an earlier pass, holds for these very partitions."""
    return any(layer.part_starts is not None or layer.state is not None for layer in layers)


def _ignores_partitions(empty: Sequence[Summary] | Delayed) -> bool:
    """Whether the rows may be cut anywhere. Some summaries report on each partition."""
    inside: list[Any] = []
    try:
        encode(empty, inside.append)
    except NotEncodableError:
        return False
    return all(
        isinstance(value, (ColumnSummary, CrossProducts)) or type(value).__name__ in _WRAPPERS
        for value in inside
        if isinstance(value, Summary)
    )


def _runs(stretches: Sequence[Stretch], columns: int) -> list[range]:
    """The neighbours that share a task."""
    sizes = [stretch.part.rows // stretch.count for stretch in stretches]
    target = rows_per_part(sum(sizes), columns)
    runs, first, filled = [], 0, 0
    for i, size in enumerate(sizes):
        if filled and (filled + size > 1.25 * target or i - first >= _FILES_PER_TASK):
            runs.append(range(first, i))
            first, filled = i, 0
        filled += size
    return [*runs, range(first, len(sizes))]


@dataclass(frozen=True)
class _Scan:
    store: CheckpointStore
    fill: Fill
    empty: Sequence[Summary]
    #: A hash of all but the files that the result depends on, or None if that cannot be told.
    identity: str | None

    @classmethod
    def of(
        cls, store: CheckpointStore, fill: Fill, empty: Sequence[Summary], *settings: Any
    ) -> "_Scan":
        identity = None
        try:
            if not all(summary.finished for summary in empty):
                identity = _hash([empty, settings])
        except NotEncodableError as error:
            logger.info("No checkpoints are kept of a scan that depends on %s.", error)
        return cls(store, fill, empty, identity)

    def summarize(
        self, place: int | None, stretches: Sequence[Stretch], *readers: Iterable[Batch]
    ) -> Sequence[Summary]:
        parts = (self._one(place, *pair) for pair in zip(stretches, readers, strict=True))
        return Parcel(next(parts)) if len(stretches) == 1 else folded(self.empty, parts)

    def _one(
        self, place: int | None, stretch: Stretch, batches: Iterable[Batch]
    ) -> Sequence[Summary]:
        if self.identity is None or (proof := _proof(stretch)) is None:
            return self.fill(self.empty, batches)
        # The name leaves out the proof, so a changed file's checkpoint replaces its old one.
        name = _hash([self.identity, place, stretch.description()])
        summaries = self.store.load(name, proof)
        if summaries is None:
            summaries = self.fill(self.empty, batches)
            if _proof(stretch) == proof:
                most = max(_SMALL_BYTES, sum(file.size for file in stretch.files))
                self.store.save(name, proof, summaries, most)
        return summaries


def _proof(stretch: Stretch) -> bytes | None:
    stamps = [stamp(file) for file in stretch.files]
    return None if None in stamps else encode(stamps)


def _hash(value: Any) -> str:
    return hashlib.sha256(encode(value)).hexdigest()
