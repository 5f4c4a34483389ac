"""A client for unattended jobs: it reports progress, and fails where Dask's would wait for ever.

Progress of the graphs that run on threads, or on a `WatchedClient`.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Final, NamedTuple, Self

from dask.callbacks import Callback
from dask.core import flatten
from distributed import Client, KilledWorker, Scheduler, wait
from distributed.comm import CommClosedError
from distributed.core import Status

from dask_reduce.engine.checkpoint_store import this_version, version_probe
from dask_reduce.engine.runtime import release_memory
from dask_reduce.errors import ReduceError
from dask_reduce.io.temporary import full_disk_in, temporary_disk_error


class OnProgress(Callback):
    """In this context, each graph calls `start(its tasks' labels, their count)`, then `advance`."""

    #: Those whose context is open. A cluster calls none of Dask's callbacks, so its client does.
    listening: ClassVar[list["OnProgress"]] = []

    def __init__(self, start: Callable[[set[str], int], None], advance: Callable[[], None]) -> None:
        def started(graph: Any, state: Any) -> None:
            keys = [*state["ready"], *state["waiting"]]
            self.begin((str(key[0]) for key in keys), len(keys))

        super().__init__(start_state=started, posttask=lambda *finished: advance())
        self._announce, self.advance = start, advance

    def begin(self, names: Iterable[str], tasks: int) -> None:
        self._announce({name.partition("-")[0] for name in names}, tasks)

    def __enter__(self) -> Self:
        self.listening.append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.listening.remove(self)
        super().__exit__(*error)


#: Seconds between looks at a graph, at first and later. The scheduler logs each.
_FIRST_POLL, _LAST_POLL = 0.2, 2.0
#: Seconds that a begun job goes on without a usable worker, which covers a restart.
PATIENCE = 120.0
_UNFINISHED: Final = ("waiting", "queued", "no-worker", "processing")
#: A cluster cannot work across releases of these.
_MATCHED = ("python", "dask", "distributed")
_SAME = "Install the same versions on the client, the scheduler and the workers, and restart them."
_LOST = "The scheduler was lost, or cancelled the job. See its log, and run the job again."


class ClusterError(ReduceError, OSError):
    """A cluster cannot be reached, or cannot run the job."""


class _Status(NamedTuple):
    groups: list[str]
    tasks: int
    done: int
    workers: list[str]
    #: Whether work can go on. One that is short of memory pauses.
    usable: bool
    paused: list[str]


class WatchedClient(Client):
    """Gives no result that a worker with other code may have had a share in."""

    def __init__(self, address: Any, wait: float, **options: Any) -> None:
        self._patience = max(wait, PATIENCE)
        self._checked: set[str] = set()
        try:
            super().__init__(address, timeout=wait, **options)
        except BaseException:
            self.close()  # or the half-made client stays Dask's default scheduler
            raise

    async def _ensure_connected(self, timeout: Any = None) -> None:
        # Dask's own limit does not cover a port that takes the connection and says nothing.
        with suppress(TimeoutError):
            return await asyncio.wait_for(super()._ensure_connected(timeout), timeout + 0.5)
        raise OSError("it did not answer")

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
        _require_our_code("The scheduler", self.run_on_scheduler(version_probe()))
        self._check_workers(list(versions["workers"]))

    def _check_workers(self, addresses: Sequence[str]) -> None:
        if new := [address for address in addresses if address not in self._checked]:
            # One that has died since cannot answer.
            found = self.run(version_probe(), workers=new, on_error="ignore")
            for address, version in found.items():
                _require_our_code(f"The worker {address}", version)
            self._checked.update(new)

    def get(self, dsk: Any, keys: Any, *args: Any, **options: Any) -> Any:
        sync, options["sync"] = options.get("sync", True), False
        with _explained():
            packed = super().get(dsk, keys, *args, **options)
            if not sync:
                return packed
            futures = list(flatten([packed]))
            try:
                self._watch(futures)
                return self.gather(packed)
            except (OSError, RuntimeError) as error:
                if "P2P" in str(error) and (cause := full_disk_in(error.__cause__)):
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
                status = self.run_on_scheduler(_status, keys)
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


def _status(keys: Sequence[Any], dask_scheduler: Scheduler) -> _Status:
    """Runs on the scheduler. It counts by group, so a large graph costs no more than a small."""
    groups = set()
    waiting = {dask_scheduler.tasks[key].group for key in keys if key in dask_scheduler.tasks}
    while waiting:
        groups.add(group := waiting.pop())
        waiting |= set(group.dependencies) - groups
    tasks = sum(sum(group.states.values()) for group in groups)
    left = sum(group.states[state] for group in groups for state in _UNFINISHED)
    workers = dask_scheduler.workers
    paused = [address for address, worker in workers.items() if worker.status == Status.paused]
    running = [worker for worker in workers.values() if worker.status == Status.running]
    # A paused worker finishes the task that it has begun. Its other tasks are not given away.
    usable = any(worker.processing or not paused for worker in running)
    usable |= any(workers[address].executing for address in paused)
    names = [group.name for group in groups]
    return _Status(names, tasks, tasks - left, list(workers), usable, paused)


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
            f"{error.allowed_failures + 1} workers died while running one task, most likely for "
            "lack of memory. Give each more memory, or fewer threads."
        ) from error
    except (CommClosedError, CancelledError) as error:
        raise ClusterError(_LOST) from error
