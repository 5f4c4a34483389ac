"""`distributed` still has the internals that are used, and the safeguards hold without them."""

import os
import socket
from types import SimpleNamespace

import dask
import distributed
import pytest
from processes import deadline, listening

from dask_reduce._compat import dask_core
from dask_reduce._compat import distributed as compat
from dask_reduce.cluster import no_http
from dask_reduce.cluster.watchdog import ClusterError, WatchedClient


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as started:
        yield started


@pytest.fixture
def client(cluster):
    with deadline(), WatchedClient(cluster, 10) as connected:
        yield connected


def test_a_jobs_status_with_and_without_the_schedulers_state(client, monkeypatch):
    future = client.submit(abs, -1)
    future.result()
    known = compat.job_status(client, [future.key])
    assert (known.tasks, known.done, known.usable) == (1, 1, True)
    assert compat._status_on_scheduler([future.key], SimpleNamespace()) is None
    monkeypatch.setattr(compat, "_status_on_scheduler", lambda keys: None)
    assert compat.job_status(client, [future.key]) == known._replace(groups=[], tasks=0, done=0)
    assert client.get({"one": (abs, -1)}, "one") == 1
    paused = {"workers": {known.workers[0]: {"status": "paused"}}}
    assert client.scheduler_info()["workers"][known.workers[0]]["status"] == "running"
    monkeypatch.setattr(client, "scheduler_info", lambda n_workers: paused)
    assert not compat.job_status(client, [future.key]).usable


def test_the_client_is_found_without_dasks_function(client, monkeypatch):
    monkeypatch.delattr(dask.base, "get_scheduler")
    assert dask_core.get_scheduler().__self__ is client


def test_an_http_port_is_closed_or_the_cluster_is_refused(cluster, client, monkeypatch):
    scheduler, worker = cluster.scheduler, cluster.workers[0]
    client.check_http_ports(required=False)
    with pytest.raises(ClusterError, match="HTTP port"):
        client.check_http_ports(required=True)

    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "services", {})
        patch.delattr(scheduler, "http_server")
        with pytest.raises(RuntimeError, match="HTTP port"):
            no_http.dask_setup(scheduler)
    with pytest.raises(ClusterError, match="HTTP port"):
        client.check_http_ports(required=False)

    ports = {f"127.0.0.1:{server.http_server.port}" for server in (scheduler, worker)}
    assert ports <= set(listening(os.getpid()))
    worker.services["renamed"] = worker.services.pop("dashboard")
    client.run_on_scheduler(lambda dask_scheduler: no_http.dask_setup(dask_scheduler))
    client.run(lambda dask_worker: no_http.dask_setup(dask_worker))
    assert "dashboard" not in scheduler.services
    assert not ports & set(listening(os.getpid()))
    client.check_http_ports(required=True)


def test_a_silent_port_is_an_error_without_the_clients_private_method(monkeypatch):
    monkeypatch.delattr(distributed.Client, "_ensure_connected")
    monkeypatch.setattr(compat, "_GRACE_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent, deadline(), pytest.raises(OSError):  # noqa: PT011
        compat.TimeLimitedClient(f"tcp://127.0.0.1:{silent.getsockname()[1]}", 0.1)


def test_messages_and_shutdown_survive_missing_attributes():
    assert compat.workers_killed(distributed.KilledWorker("task", None, 2)) == "3"
    assert compat.workers_killed(SimpleNamespace()) == "Several"
    compat.stop_workers(SimpleNamespace(), 1)
