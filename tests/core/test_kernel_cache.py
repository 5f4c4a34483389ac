"""Kernels work whatever state their disk cache is in."""

import shutil
import sys
from contextlib import ExitStack

import numba
import numpy as np
import pytest
from processes import SECONDS, running

from dask_reduce.core.jit import kernel


def last(values):
    return values[-1]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    numba.core.config.reload_config()
    yield tmp_path / "cache"
    monkeypatch.undo()
    numba.core.config.reload_config()


def test_a_warm_cache_is_used_and_a_damaged_one_is_mended(cache):
    for damaged in ("*.nbi", "*.nbc"):
        kernel()(last)(np.arange(3))
        for file in cache.rglob(damaged):
            file.write_bytes(file.read_bytes()[:40])
        for hits in (0, 1):
            compiled = kernel()(last)
            assert compiled(np.arange(3)) == 2
            assert compiled.stats.cache_hits.total() == hits


def test_a_cache_that_cannot_be_written(cache):
    earlier = kernel()(last)
    shutil.rmtree(cache)
    cache.touch()  # unlike a read-only folder, this stops root too
    assert earlier(np.arange(3)) == kernel()(last)(np.arange(3)) == 2


def test_two_that_find_the_cache_empty_keep_their_code_apart(cache):
    """The order in which numba's own cache gives a float array the code for integers."""
    kernel()(last)(np.array([1.5]))
    (index,) = cache.rglob("*.nbi")
    for_floats = index.read_bytes()
    index.unlink()
    kernel()(last)(np.array([7]))
    index.write_bytes(for_floats)
    compiled = kernel()(last)
    assert compiled(np.array([2.5])) == 2.5
    assert compiled.stats.cache_hits.total() == 1


def test_processes_that_start_together_on_a_cold_cache(cache, tmp_path):
    code = "import dask_reduce as dr, numpy as np; "
    code += "print(dr.moments(np.arange(6, dtype='{}')[:, None]).compute()['mean'].item())"
    with ExitStack() as stack:
        commands = ([sys.executable, "-c", code.format(kind)] for kind in ("f8", "i8"))
        started = [stack.enter_context(running(command, tmp_path)) for command in commands]
        assert [each.communicate(timeout=SECONDS) for each in started] == [("2.5\n", "")] * 2
    assert any(cache.rglob("*.nbc"))
