"""A Dask preload that closes a scheduler's or worker's HTTP port.

Dask opens one even with the dashboard off, and asks for no certificate there.
"""

from typing import Any


def dask_setup(server: Any) -> None:
    server.services.pop("dashboard").stop()
