"""One S3 server for all tests in this folder, and a new bucket for each test."""

import os
import threading
import uuid

import fsspec
import pytest
from s3_server import KEY, SECRET, Quiet, Server
from werkzeug.serving import make_server


@pytest.fixture(scope="session")
def running():
    server = Server()
    http = make_server("127.0.0.1", 0, server, threaded=True, request_handler=Quiet)
    server.endpoint = f"http://127.0.0.1:{http.port}"
    server.options = {
        "endpoint_url": server.endpoint,
        "key": KEY,
        "secret": SECRET,
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
    }
    threading.Thread(target=http.serve_forever, daemon=True).start()
    yield server
    http.shutdown()
    http.server_close()


@pytest.fixture
def server(running, monkeypatch):
    """Whatever a test leaves unsaid, no client can turn to another host or to real keys."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": running.endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", running.options)
    monkeypatch.setattr("dask_reduce.io.stores._RETRY_DELAYS", (0, 0, 0))
    running.reset()
    return running


@pytest.fixture
def fs(server):
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def bucket(fs):
    name = uuid.uuid4().hex
    fs.mkdir(name)
    return f"s3://{name}"
