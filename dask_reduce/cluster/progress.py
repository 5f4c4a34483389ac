"""Progress of the graphs that run on threads, or on a `WatchedClient`.

Every command reports progress, so this module does not import `distributed`, which is slow.
"""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

from dask.callbacks import Callback

from dask_reduce._compat.dask_core import keys_to_run


class OnProgress(Callback):
    """A context in which every graph reports its progress.

    A graph calls `start(task labels, task count)` once, and `advance()` for each finished task.
    """

    #: The instances whose context is open. A cluster runs no Dask callbacks, so `WatchedClient`
    #: calls these itself.
    active_listeners: ClassVar[list["OnProgress"]] = []

    def __init__(self, start: Callable[[set[str], int], None], advance: Callable[[], None]) -> None:
        def started(graph: Any, state: Any) -> None:
            keys = keys_to_run(graph, state)
            self.begin((str(key[0]) for key in keys), len(keys))

        super().__init__(start_state=started, posttask=lambda *finished: advance())
        self._on_start, self.advance = start, advance

    def begin(self, names: Iterable[str], tasks: int) -> None:
        """Report the start of a graph of `tasks` tasks, given their key names."""
        self._on_start({name.partition("-")[0] for name in names}, tasks)

    def __enter__(self) -> Self:
        self.active_listeners.append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.active_listeners.remove(self)
        super().__exit__(*error)
