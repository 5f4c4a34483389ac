"""What the client, the scheduler and the workers must have in common."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path


@functools.cache
def this_version() -> str:
    """A digest of the code, since two checkouts can share a release number."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:10]


def version_probe() -> Callable[[], str | None]:
    """A function that gives a process's version, or None if it lacks the package.

    It is nested so that it is sent as code. A name could not be looked up without the package.
    """

    def probe() -> str | None:
        from importlib.util import find_spec

        if find_spec("dask_reduce") is None:
            return None
        try:
            from dask_reduce.graph.versions import this_version
        except ImportError:
            return "unknown"
        return this_version()

    return probe
