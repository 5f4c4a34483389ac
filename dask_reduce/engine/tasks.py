"""Dask's low-level tasks, and the summaries that they hand on. Only the engine imports this.

Graphs of `dask.task_spec` tasks build many times faster than those of `dask.delayed`.
"""

import copy
import itertools
import pickle
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

import cloudpickle
from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef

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
