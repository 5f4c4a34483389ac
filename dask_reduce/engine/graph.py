"""The operations that other packages build lazy computations from.

`call` is one task. `Partitioned` is a task for each partition, with ways to combine the results. A
Delayed argument to any of them is replaced by its result before the function is called.
"""

from collections.abc import Callable, Sequence
from typing import Any

import dask
from dask.delayed import Delayed
from dask.task_spec import Task

from dask_reduce.engine.runtime import active_client
from dask_reduce.engine.tasks import Graph


def call(label: str, function: Callable[..., Any], *args: Any) -> Delayed:
    """Return `function(*args)` as a Delayed. Progress displays show the task by its `label`."""
    graph = Graph()
    return graph.delayed(graph.add(label, function, *map(graph.refer, args)))


def broadcast(value: Any) -> Delayed:
    """Wrap a large argument of many tasks, so that it is sent only once to each worker."""
    return call("start", _identity, value)


def compute_and_persist(value: Delayed) -> tuple[Any, Any]:
    """Compute a value, and return it with a handle to pass to later tasks.

    On a cluster the handle is the persisted Delayed, so the value is not uploaded again. Otherwise
    it is the value itself.
    """
    if active_client() is None:
        result = value.compute()
        return result, result
    (persisted,) = dask.persist(value)
    return call("fetch", _identity, persisted).compute(), persisted


def _identity(value: Any) -> Any:
    return value


class Partitioned:
    """An immutable list of lazy values, one for each partition, such as its iterator of batches.

    `Dataset.batches` and `shuffle` return one. A function gets the partition's value as its last
    argument, as with `functools.partial`.
    """

    def __init__(self, values: Sequence[Any], *graphs: Graph) -> None:
        """Values may be plain ones, or tasks that depend on those of `graphs`."""
        self.values, self._graphs = values, graphs

    def new_graph(self) -> Graph:
        """Return a new graph with every task that the values depend on. Only for the engine."""
        graph = Graph()
        for earlier in self._graphs:
            graph.tasks.update(earlier.tasks)
        return graph

    @property
    def has_own_inputs(self) -> bool:
        """Whether the partitions depend on several other tasks, as a persisted frame's do."""
        return len({key for value in self.values for key in value.dependencies}) > 1

    def map(self, function: Callable[..., Any], *args: Any) -> "Partitioned":
        """`function(*args, value)`, fused into the task that uses it, so it may be a generator."""
        graph, args = self._resolve(args)
        return Partitioned([Task(None, function, *args, value) for value in self.values], graph)

    def map_with_index(self, function: Callable[..., Any], *args: Any) -> "Partitioned":
        """As `map`, for `function(*args, index of the partition, value)`."""
        graph, args = self._resolve(args)
        tasks = [Task(None, function, *args, *pair) for pair in enumerate(self.values)]
        return Partitioned(tasks, graph)

    def run(self, label: str, function: Callable[..., Any], *args: Any) -> "Partitioned":
        """`function(*args, value)`, in a task of its own for each partition."""
        graph, args = self._resolve(args)
        return Partitioned([graph.add(label, function, *args, v) for v in self.values], graph)

    def gather(self, label: str, function: Callable[..., Any], *args: Any) -> Delayed:
        """`function(*args, *values)`, in one task."""
        graph, args = self._resolve(args)
        return graph.delayed(graph.add(label, function, *args, *self.values))

    def tree_merge(self, merge: Callable[..., Any], start: Delayed) -> Delayed:
        """The results of `run`, merged in order by `merge(start, *neighbours)`, level by level."""
        graph, (first,) = self._resolve([start])
        return graph.delayed(graph.tree("merge", merge, self.values, first))

    def chained(self) -> Delayed:
        """The items of the lists that `run` gave, in order."""
        return self.new_graph().concat_lists(self.values)

    def compute(self) -> tuple[Any, ...]:
        """The results of `run`, each fetched from its own task."""
        return dask.compute(*map(self.new_graph().delayed, self.values))

    def _resolve(self, args: Sequence[Any]) -> tuple[Graph, tuple[Any, ...]]:
        """Return a new graph, and `args` with each Delayed replaced by a reference into it."""
        graph = self.new_graph()
        return graph, tuple(map(graph.refer, args))


def concat_partitioned(parts: Sequence[Partitioned]) -> Partitioned:
    """Return the partitions of all `parts`, one after another."""
    values = [value for part in parts for value in part.values]
    return Partitioned(values, *(part.new_graph() for part in parts))
