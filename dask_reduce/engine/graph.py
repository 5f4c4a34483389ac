"""The operations that other packages build lazy computations from.

`call` is one task. `Partitioned` is a task for each partition, with ways to combine the results.
Wherever these take arguments for a function, a Delayed argument is replaced by its result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import dask
from dask.delayed import Delayed
from dask.task_spec import Task

from dask_reduce.engine.runtime import active_client
from dask_reduce.engine.tasks import Graph


def call(label: str, function: Callable[..., Any], *args: Any) -> Delayed:
    """`function(*args)`, lazily. Progress displays know the task by its `label`."""
    graph = Graph()
    return graph.delayed(graph.add(label, function, *map(graph.refer, args)))


def broadcast(value: Any) -> Delayed:
    """A large argument of many tasks, which is then sent once to each worker."""
    return call("start", _same, value)


def computed_and_shared(value: Delayed) -> tuple[Any, Any]:
    """The value, and what later tasks should take for it so that it is not sent to them again."""
    if active_client() is None:
        return (result := value.compute()), result
    (kept,) = dask.persist(value)
    return call("fetch", _same, kept).compute(), kept


def _same(value: Any) -> Any:
    return value


class Partitioned:
    """One lazy value for each partition, such as its iterator of batches. It is immutable.

    `Dataset.batches` and `shuffle` give these. A function gets the partition's value as its last
    argument, as with `functools.partial`.
    """

    def __init__(self, values: Sequence[Any], *graphs: Graph) -> None:
        """Values may be plain ones, or tasks that depend on those of `graphs`."""
        self.values, self._graphs = values, graphs

    def new_graph(self) -> Graph:
        """For the engine: a graph to add to, with all the tasks that the values depend on."""
        graph = Graph()
        for earlier in self._graphs:
            graph.tasks.update(earlier.tasks)
        return graph

    @property
    def has_own_inputs(self) -> bool:
        """Whether the partitions need several other tasks' results, as a persisted frame's do."""
        return len({key for value in self.values for key in value.dependencies}) > 1

    def map(self, function: Callable[..., Any], *args: Any) -> "Partitioned":
        """`function(*args, value)`, fused into the task that uses it, so it may be a generator."""
        graph, args = self._referring(args)
        return Partitioned([Task(None, function, *args, value) for value in self.values], graph)

    def map_with_index(self, function: Callable[..., Any], *args: Any) -> "Partitioned":
        """As `map`, for `function(*args, index of the partition, value)`."""
        graph, args = self._referring(args)
        tasks = [Task(None, function, *args, *pair) for pair in enumerate(self.values)]
        return Partitioned(tasks, graph)

    def run(self, label: str, function: Callable[..., Any], *args: Any) -> "Partitioned":
        """`function(*args, value)`, in a task of its own for each partition."""
        graph, args = self._referring(args)
        return Partitioned([graph.add(label, function, *args, v) for v in self.values], graph)

    def gather(self, label: str, function: Callable[..., Any], *args: Any) -> Delayed:
        """`function(*args, *values)`, in one task."""
        graph, args = self._referring(args)
        return graph.delayed(graph.add(label, function, *args, *self.values))

    def tree_merge(self, merge: Callable[..., Any], start: Delayed) -> Delayed:
        """The results of `run`, merged in order by `merge(start, *neighbours)`, level by level."""
        graph, (first,) = self._referring([start])
        return graph.delayed(graph.tree("merge", merge, self.values, first))

    def chained(self) -> Delayed:
        """The items of the lists that `run` gave, in order."""
        return self.new_graph().joined(self.values)

    def compute(self) -> tuple[Any, ...]:
        """The results of `run`, each fetched from its own task."""
        return dask.compute(*map(self.new_graph().delayed, self.values))

    def _referring(self, args: Sequence[Any]) -> tuple[Graph, tuple[Any, ...]]:
        graph = self.new_graph()
        return graph, tuple(map(graph.refer, args))


def concatenated(parts: Sequence[Partitioned]) -> Partitioned:
    """The partitions of all, one after another."""
    values = [value for part in parts for value in part.values]
    return Partitioned(values, *(part.new_graph() for part in parts))
