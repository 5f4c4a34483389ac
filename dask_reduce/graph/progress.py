"""Progress of the graphs that run on the local scheduler."""

from collections.abc import Callable
from typing import Any

from dask.callbacks import Callback


class OnProgress(Callback):
    """In this context, each graph calls `start(its tasks' labels, their count)`, then `advance`."""

    def __init__(self, start: Callable[[set[str], int], None], advance: Callable[[], None]) -> None:
        def started(graph: Any, state: Any) -> None:
            keys = [*state["ready"], *state["waiting"]]
            start({str(key[0]).partition("-")[0] for key in keys}, len(keys))

        super().__init__(start_state=started, posttask=lambda *finished: advance())
