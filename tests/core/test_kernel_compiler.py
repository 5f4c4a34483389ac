"""A kernel gives what its Python function gives, whoever calls it."""

import pickle

import numpy as np
import pytest
from numba.core import event

from dask_reduce.core.jit import kernel


@kernel()
def _factorial(n):
    if n < 0:
        raise ValueError("negative")
    return 1 if n == 0 else n * _factorial(n - 1)


@kernel()
def _factorials(stop):
    found, n = np.empty(stop, np.int64), 0
    while n < stop:
        found[n] = _factorial(n)
        n += 1
    return found, _factorial(stop - 1)


def test_a_kernel_may_be_called_by_kernels_by_itself_and_by_python():
    found, last = _factorials(5)
    assert (found.tolist(), last, _factorial(5)) == ([1, 1, 2, 6, 24], 24, 120)
    with pytest.raises(ValueError, match="negative"):
        _factorials(0)
    assert pickle.loads(pickle.dumps(_factorial))(3) == 6


def test_an_inner_kernel_is_compiled_once_for_all_integers():
    namespace = {}  # a function without a file is not cached
    exec("def twice(n): return 2 * n\ndef outer(n): return twice(1) + twice(n)", namespace)
    namespace["twice"] = kernel()(namespace["twice"])
    with event.install_recorder("numba:compile") as recorded:
        assert kernel()(namespace["outer"])(4) == 10
    names = [each.data["dispatcher"].__name__ for _, each in recorded.buffer if each.is_start]
    assert names == ["outer", "twice"]
