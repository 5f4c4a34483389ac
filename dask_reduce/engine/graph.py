"""Graphs of `dask.task_spec` tasks, which build many times faster than `dask.delayed`.

Ending long tasks early. Dask cannot interrupt a task, so these look at a flag now and then.

The summaries that one task hands to the next.
"""

import copy
import ctypes
import gc
import itertools
import pickle
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, SupportsIndex

import cloudpickle
import dask
import pyarrow as pa
from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef

from dask_reduce._compat.dask_core import CPU_COUNT, get_scheduler, memory_limit
from dask_reduce.summaries.summary import Summary

FAN_IN = 8


class Graph:
    """A graph under construction.

    Keys are random. A key derived from a path would serve stale rows after the file changed.
    """

    def __init__(self) -> None:
        self.tasks: dict[Any, Any] = {}
        self._token = uuid.uuid4().hex

    def add(self, label: str, function: Callable[..., Any], *args: Any) -> TaskRef:
        """Add a task. Arguments may be references, or nested tasks that run inside it."""
        key = (f"{label}-{self._token}", len(self.tasks))
        self.tasks[key] = Task(key, function, *args)
        return TaskRef(key)

    def refer(self, value: Any) -> Any:
        """A reference to a Delayed's result, whose tasks join this graph. Other values pass."""
        if not isinstance(value, Delayed):
            return value
        self.tasks.update(value.dask)
        return TaskRef(value.key)

    def tree(
        self,
        label: str,
        merge: Callable[..., Any],
        refs: Sequence[TaskRef],
        start: TaskRef,
        fan_in: int = FAN_IN,
    ) -> TaskRef:
        """`merge(start, *neighbours)`, level by level, so that order is kept."""
        while len(refs) > 1:
            runs = (refs[i : i + fan_in] for i in range(0, len(refs), fan_in))
            refs = [self.add(label, merge, start, *run) for run in runs]
        return refs[0]

    def joined(self, lists: Iterable[TaskRef]) -> Delayed:
        """The items of several tasks' lists, in order."""
        return self.delayed(self.add("collect", _chained, *lists))

    def delayed(self, ref: TaskRef) -> Delayed:
        return Delayed(ref.key, self.tasks)


def _chained(*lists: Iterable[Any]) -> list[Any]:
    return list(itertools.chain(*lists))


def active_client() -> Any:
    """The client that would run a graph now, or None if this process would."""
    client = getattr(get_scheduler(), "__self__", None)
    return client if hasattr(client, "nthreads") else None


def client_of_task() -> Any:
    """The client of the worker that is running this task, or None outside a cluster."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # this is no worker
            distributed.get_worker()
            return distributed.get_client()
    return None


def temporary_directory() -> str | None:
    """Where this process is to keep temporary files, or None for the system's folder."""
    return dask.config.get("temporary-directory", None)


def thread_count() -> int:
    """How many tasks would run at once."""
    if client := active_client():
        return max(sum(client.nthreads().values()), 1)
    serial = get_scheduler() is dask.get
    return 1 if serial else dask.config.get("num_workers", None) or CPU_COUNT


def largest_task() -> tuple[int, int]:
    """The threads and the bytes of memory that one task can count on, if it runs alone."""
    workers = (client := active_client()) and client.scheduler_info(n_workers=-1)["workers"]
    if not workers:
        return thread_count(), memory_limit()
    threads = min(worker["nthreads"] for worker in workers.values())
    return threads, min(worker["memory_limit"] or memory_limit() for worker in workers.values())


def release_memory() -> None:
    """Free all that is unused, since a worker pauses by its resident size."""
    gc.collect()
    trim_heaps()


def trim_heaps() -> None:
    """Give the system back the freed memory that allocators keep. It takes a few milliseconds.

    Arrow's pool and each thread's arena keep their own, so one phase of a job cannot reuse what
    another has freed.
    """
    pa.default_memory_pool().release_unused()
    # Arrow's system pool leaves glibc's arenas as they are. Other C libraries have no such call.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))


def computed_and_shared(value: Delayed) -> tuple[Any, Any]:
    """The value, and what later graphs should `refer` to so that it is not sent to them again."""
    if active_client() is None:
        return (result := value.compute()), result
    (kept,) = dask.persist(value)
    return call("fetch", _same, kept).compute(), kept


def _same(value: Any) -> Any:
    return value


def call(label: str, function: Callable[..., Any], *args: Any) -> Delayed:
    """`function(*args)`, lazily. Delayed arguments are replaced by their results."""
    graph = Graph()
    return graph.delayed(graph.add(label, function, *map(graph.refer, args)))


#: The names of the flags that are raised, in this process.
_raised: set[str] = set()


class StoppedError(Exception):
    """The work is no longer wanted."""


@dataclass(frozen=True)
class StopFlag:
    name: str

    def check(self) -> None:
        if self.name in _raised:
            raise StoppedError


@contextmanager
def stop_flag(seconds: float | None) -> Iterator[StopFlag]:
    """A flag that is raised here and on every worker after `seconds`, or on any error."""
    flag, client = StopFlag(uuid.uuid4().hex), active_client()
    timer = threading.Timer(min(seconds or 0, threading.TIMEOUT_MAX), _stop, (flag, client))
    timer.daemon = True
    if seconds is not None and seconds <= 0:
        _raise(flag.name)
    elif seconds is not None:
        timer.start()
    try:
        yield flag
    except BaseException:
        _stop(flag, client)
        raise
    finally:
        timer.cancel()


def _stop(flag: StopFlag, client: Any) -> None:
    _raise(flag.name)
    if client is not None and client.status == "running":
        with suppress(OSError):  # the cluster is gone, and its tasks with it
            client.run(_raise, flag.name, on_error="ignore")


def _raise(name: str) -> None:
    _raised.add(name)


_LARGE_BYTES = 1 << 18


class Parcel(tuple[Any, ...]):
    """A tuple that travels between workers in few pieces.

    Dask sends each array of an ordinary one on its own, and summaries hold thousands of small ones.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parcel":
        return Parcel(copy.deepcopy(summary, memo) for summary in self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        large: list[pickle.PickleBuffer] = []

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            if int(protocol) < 5 or memoryview(buffer).nbytes < _LARGE_BYTES:
                return True
            large.append(buffer)
            return False

        return _unpacked, (cloudpickle.dumps(tuple(self), 5, is_copied), *large)


def _unpacked(data: bytes, *large: Any) -> Parcel:
    return Parcel(pickle.loads(data, buffers=large))


def folded(empty: Sequence[Summary], parts: Iterable[Sequence[Summary]]) -> Parcel:
    """New summaries of all the parts, which are in row order."""
    total = copy.deepcopy(Parcel(empty))  # a task may be run again, so its inputs must not change
    for part in parts:
        for summary, other in zip(total, part, strict=True):
            summary.merge(other)
    return total
