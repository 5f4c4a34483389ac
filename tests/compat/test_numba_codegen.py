"""Numba still has the compiler parts that kernels use, and kernels compile without them."""

import numba
import numpy as np
from numba.core.base import BaseContext
from numba.extending import intrinsic

from dask_reduce._compat.numba_codegen import element_pointer, optional_flags


def test_the_flag_is_given_only_while_numba_knows_it(monkeypatch):
    assert optional_flags() == {"no_cfunc_wrapper": True}
    monkeypatch.setattr("numba.core.cpu.CPUTargetOptions", object)
    assert optional_flags() == {}
    monkeypatch.delattr("numba.core.cpu.CPUTargetOptions")
    assert optional_flags() == {}


def test_an_element_is_found_without_make_array():
    class Without:
        def __init__(self, context):
            self.context = context

        def __getattr__(self, name):
            return getattr(self.context, "gone" if name == "make_array" else name)

    @intrinsic
    def element(typing_context, array, index):
        def generate(context, builder, signature, values):
            return builder.load(element_pointer(Without(context), builder, array, *values))

        return array.dtype(array, index), generate

    assert hasattr(BaseContext, "make_array")
    assert numba.njit(lambda values: element(values, 2))(np.array([5, 6, 7])) == 7
