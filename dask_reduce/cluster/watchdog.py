"""A client for unattended jobs, which fails where Dask's would wait for ever."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from distributed import KilledWorker, futures_of, wait
from distributed.comm import CommClosedError

from dask_reduce._compat.distributed import (
    TimeLimitedClient,
    is_from_shuffle,
    job_status,
    workers_killed,
)
from dask_reduce.cluster import no_http
from dask_reduce.cluster.progress import OnProgress
from dask_reduce.engine.checkpoint_store import this_version
from dask_reduce.engine.runtime import release_memory
from dask_reduce.errors import ReduceError
from dask_reduce.io.temporary import full_disk_in, temporary_disk_error

#: Seconds between looks at a graph, at first and later. The scheduler logs each.
_FIRST_POLL, _LAST_POLL = 0.2, 2.0
#: Seconds that a begun job goes on without a usable worker, which covers a restart.
PATIENCE = 120.0
#: A cluster cannot work across releases of these.
_MATCHED = ("python", "dask", "distributed")
_SAME = "Install the same versions on the client, the scheduler and the workers, and restart them."
_LOST = "The scheduler was lost, or cancelled the job. See its log, and run the job again."


class ClusterError(ReduceError, OSError):
    """A cluster cannot be reached, or cannot run the job."""


class WatchedClient(TimeLimitedClient):
    """Gives no result that a worker with other code may have had a share in."""

    def __init__(self, address: Any, wait: float, **options: Any) -> None:
        self._patience = max(wait, PATIENCE)
        self._checked: set[str] = set()
        super().__init__(address, wait, **options)

    def check_http_ports(self, required: bool) -> None:
        """Refuse a cluster where the `no_http` preload failed, or, if `required`, did not run."""
        closed = {"The scheduler": self.run_on_scheduler(no_http.was_closed)}
        for address, outcome in self.run(no_http.was_closed, on_error="ignore").items():
            closed[f"The worker {address}"] = outcome
        for who, outcome in closed.items():
            if outcome is False or (required and outcome is None):
                raise ClusterError(
                    f"{who} could not close its HTTP port, which asks for no certificate. "
                    "Upgrade dask_reduce, or install an earlier version of distributed."
                )

    def check_versions(self) -> None:
        versions: Any = self.get_versions()
        ours = _releases(versions["client"])
        workers = {f"The worker {address}": found for address, found in versions["workers"].items()}
        for who, found in {"The scheduler": versions["scheduler"], **workers}.items():
            for name, theirs in _releases(found).items():
                if theirs != ours[name]:
                    raise ClusterError(
                        f"{who} has {name} {theirs}, and the client has {ours[name]}. {_SAME}"
                    )
        _require_our_code("The scheduler", self.run_on_scheduler(_version_probe()))
        self._check_workers(list(versions["workers"]))

    def _check_workers(self, addresses: Sequence[str]) -> None:
        if new := [address for address in addresses if address not in self._checked]:
            # One that has died since cannot answer.
            found = self.run(_version_probe(), workers=new, on_error="ignore")
            for address, version in found.items():
                _require_our_code(f"The worker {address}", version)
            self._checked.update(new)

    def get(self, dsk: Any, keys: Any, *args: Any, **options: Any) -> Any:
        sync, options["sync"] = options.get("sync", True), False
        with _explained():
            packed = super().get(dsk, keys, *args, **options)
            if not sync:
                return packed
            futures = futures_of(packed)
            try:
                self._watch(futures)
                return self.gather(packed)
            except (OSError, RuntimeError) as error:
                if is_from_shuffle(error) and (cause := full_disk_in(error.__cause__)):
                    raise temporary_disk_error(self._temporary_folders(), cause) from error
                raise
            finally:
                for future in futures:
                    future.release()  # which withdraws what has not run

    def _temporary_folders(self) -> str:
        """Those that hold the workers' own, where Dask's shuffle writes."""
        workers = self.scheduler_info(n_workers=-1)["workers"].values()
        return " or ".join(sorted({os.path.dirname(each["local_directory"]) for each in workers}))

    def _watch(self, futures: Sequence[Any]) -> None:
        keys, shown, moved = [future.key for future in futures], None, time.monotonic()
        finished, poll = False, _FIRST_POLL
        while not finished:
            with suppress(TimeoutError):
                wait(futures, poll)
            poll = min(1.25 * poll, _LAST_POLL)
            finished = all(future.done() for future in futures)
            try:
                status = job_status(self, keys)
            except OSError as error:
                raise ClusterError(_LOST) from error
            self._check_workers(status.workers)
            if status.paused:
                self.run(release_memory, workers=status.paused, on_error="ignore")
            if status.usable or status.done > (shown or 0):
                moved = time.monotonic()
            elif not finished and time.monotonic() - moved > self._patience:
                raise _stalled(bool(status.workers), self._patience)
            if status.tasks:
                for listener in OnProgress.listening:
                    if shown is None:
                        listener.begin(status.groups, status.tasks)
                    for _ in range(status.done - (shown or 0)):
                        listener.advance()
                shown = max(shown or 0, status.done)  # a lost worker's tasks are done again


def _version_probe() -> Callable[[], str | None]:
    """A function that gives a process's version, or None if it lacks the package.

    It is nested so that it is sent as code. A name could not be looked up without the package.
    """

    def probe() -> str | None:
        from importlib.util import find_spec

        if find_spec("dask_reduce") is None:
            return None
        try:
            from dask_reduce.engine.checkpoint_store import this_version
        except ImportError:
            return "unknown"
        return this_version()

    return probe


def _releases(versions: Mapping[str, Any]) -> dict[str, str]:
    found = {name: str(versions["packages"].get(name)) for name in _MATCHED}
    return found | {"python": ".".join(found["python"].split(".")[:2])}


def _require_our_code(who: str, version: str | None) -> None:
    if version is None:
        raise ClusterError(f"{who} does not have dask_reduce. {_SAME}")
    if version != this_version():
        raise ClusterError(
            f"{who} has another version of dask_reduce: its code is {version}, and the client's "
            f"is {this_version()}. {_SAME}"
        )


def _stalled(has_workers: bool, seconds: float) -> ClusterError:
    if has_workers:
        return ClusterError(
            f"The job has waited {seconds:g} s for workers that are paused, being short of memory. "
            "Give each more memory, or fewer threads."
        )
    return ClusterError(f"The cluster has had no worker for {seconds:g} s. See the workers' logs.")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except KilledWorker as error:
        raise ClusterError(
            f"{workers_killed(error)} workers died while running one task, most likely for "
            "lack of memory. Give each more memory, or fewer threads."
        ) from error
    except (CommClosedError, CancelledError) as error:
        raise ClusterError(_LOST) from error
