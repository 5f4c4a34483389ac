import platform
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dask_reduce.engine.runtime import trim_heaps


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_memory_that_another_thread_freed_goes_back_to_the_system():
    def blocks():
        """They are too small to be mapped on their own, and so come from the thread's arena."""
        return [b"x" * 100_000 for _ in range(500)]

    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(blocks).result()
    before = psutil.Process().memory_info().rss
    held[:] = held[::50] + held[-1:]
    trim_heaps()
    assert psutil.Process().memory_info().rss < before - 30_000_000
