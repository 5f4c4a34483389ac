"""Building graphs of Dask's low-level tasks, and passing summaries between those tasks.

Only the engine imports this module. Graphs of `dask.task_spec` tasks build many times faster than
those of `dask.delayed`.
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

#: How many results one task of a tree reduction merges.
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
        """Add a Delayed's tasks and return a reference to its result. Return other values as is."""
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
        """Add a tree reduction of `refs` by `merge(start, *neighbours)`, which keeps order."""
        while len(refs) > 1:
            groups = (refs[i : i + fan_in] for i in range(0, len(refs), fan_in))
            refs = [self.add(label, merge, start, *group) for group in groups]
        return refs[0]

    def concat_lists(self, lists: Iterable[TaskRef]) -> Delayed:
        """Concatenate the lists that several tasks return."""
        return self.delayed(self.add("collect", _concat_lists, *lists))

    def delayed(self, ref: TaskRef) -> Delayed:
        return Delayed(ref.key, self.tasks)


def _concat_lists(*lists: Iterable[Any]) -> list[Any]:
    return list(itertools.chain(*lists))


#: Buffers of at least this size are pickled out of band, which avoids a copy.
_LARGE_BYTES = 1 << 18


class PackedTuple(tuple[Any, ...]):
    """A tuple that is pickled as one buffer, apart from its large arrays.

    Dask sends each array of an ordinary tuple separately, and summaries hold thousands of small
    arrays.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedTuple":
        return PackedTuple(copy.deepcopy(summary, memo) for summary in self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        large: list[pickle.PickleBuffer] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if int(protocol) < 5 or memoryview(buffer).nbytes < _LARGE_BYTES:
                return True
            large.append(buffer)
            return False

        return _unpickle, (cloudpickle.dumps(tuple(self), 5, is_in_band), *large)


def _unpickle(data: bytes, *large: Any) -> PackedTuple:
    return PackedTuple(pickle.loads(data, buffers=large))


def merge_in_order(empty: Sequence[Summary], parts: Iterable[Sequence[Summary]]) -> PackedTuple:
    """Merge the summaries of consecutive `parts` into copies of the `empty` summaries."""
    total = copy.deepcopy(
        PackedTuple(empty)
    )  # a task may be run again, so its inputs must not change
    for part in parts:
        for summary, other in zip(total, part, strict=True):
            summary.merge(other)
    return total
