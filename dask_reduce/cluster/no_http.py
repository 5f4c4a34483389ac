"""A Dask preload that closes a scheduler's or worker's HTTP port.

Dask opens that port even with the dashboard off, and asks for no certificate on it. Dask only logs
a preload's error, so the outcome is recorded on the server, where `WatchedClient` checks it.
"""

from typing import Any

from dask_reduce._compat.distributed import stop_http_server


def dask_setup(server: Any) -> None:
    server.dask_reduce_closed_http = False  # remains if the next line raises
    server.dask_reduce_closed_http = stop_http_server(server)
    if not server.dask_reduce_closed_http:
        raise RuntimeError("This version of distributed has an HTTP port that cannot be closed.")


def was_closed(dask_scheduler: Any = None, dask_worker: Any = None) -> bool | None:
    """Whether this scheduler or worker closed its port, or None if the preload did not run."""
    server = dask_worker if dask_scheduler is None else dask_scheduler
    return getattr(server, "dask_reduce_closed_http", None)
