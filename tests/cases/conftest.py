import dask
import pytest


@pytest.fixture
def no_threads():
    """For loops over many seeds, where handing tiny tasks to threads takes most of the time."""
    with dask.config.set(scheduler="sync"):
        yield
