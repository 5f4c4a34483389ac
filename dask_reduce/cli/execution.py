"""The options of every command that say where it runs, and what it keeps for the next run."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

from dask_reduce.cli.options import described
from dask_reduce.errors import ParameterError


@contextmanager
def _execution(
    *,
    workers: Annotated[
        int | None, described("N", "Run on this many local processes, not on threads.", min=1)
    ] = None,
    memory_limit: Annotated[
        str | None, described("SIZE", "For each of --workers, such as 2GiB.")
    ] = None,
    scheduler: Annotated[
        str | None, described("ADDRESS", "Run on this Dask cluster, such as tls://host:8786.")
    ] = None,
    tls: Annotated[
        Path | None,
        described("FOLDER", "Holds ca.pem, client.pem and client.key, for --scheduler."),
    ] = None,
    wait: Annotated[
        float | None,
        described("SECONDS", "How long to wait for --scheduler (10) and for a worker (120)."),
    ] = None,
    checkpoint: Annotated[
        str | None, described("FOLDER", "Keep each file's summaries here, and reuse them.")
    ] = None,
) -> Iterator[None]:
    if scheduler is not None and workers is not None:
        raise ParameterError("Give --scheduler to use a cluster, or --workers to start one.")
    if memory_limit is not None and workers is None:
        raise ParameterError("--memory-limit is for each local worker. Give --workers too.")
    if (tls, wait) != (None, None) and scheduler is None:
        raise ParameterError("--tls and --wait are for a running cluster. Give --scheduler too.")
    with ExitStack() as stack:
        if checkpoint is not None:
            from dask_reduce.engine import checkpoint as checkpoints

            stack.enter_context(checkpoints.checkpoint(checkpoint))
        if scheduler is not None:
            from dask_reduce.cluster.connect import connect

            stack.enter_context(connect(scheduler, tls, wait))
        elif workers is not None:
            from dask_reduce.cluster.connect import local_cluster

            stack.enter_context(local_cluster(workers, memory_limit))
        elif "distributed" not in sys.modules:
            import dask.threaded

            # Dask would import distributed to look for a client, where there can be none.
            chosen = dask.config.get("scheduler", None) or dask.threaded.get
            stack.enter_context(dask.config.set(scheduler=chosen))
        yield


def with_execution_options(command: Callable[..., None]) -> Callable[..., None]:
    """The same command, which also takes the options of `_execution` and runs under them."""
    added, own = inspect.signature(_execution).parameters, inspect.signature(command)

    @functools.wraps(command)
    def extended(**arguments: Any) -> None:
        with _execution(**{name: arguments.pop(name) for name in added}):
            command(**arguments)

    parameters = {**own.parameters, **added}
    vars(extended)["__signature__"] = own.replace(parameters=list(parameters.values()))
    extended.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return extended
