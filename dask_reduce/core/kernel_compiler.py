"""Numba's compiler, without the work that a kernel does not need.

Numba gives every function an entry from Python and machine code of its own, which cost more than
the body of a small one. A kernel that another calls needs neither: the caller links its LLVM code.
Bodies go through numba's own passes, so they run as fast as under `numba.njit`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from numba.core import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from dask_reduce.core.kernel_cache import KernelCache


class _Code(JITCodeLibrary):
    def add_ir_module(self, ir_module: Any) -> None:
        if ir_module.name == "wrapper":  # it only unpacks the arguments
            for function in ir_module.functions:
                if not function.is_declaration:
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        super().add_ir_module(ir_module)

    def _optimize_functions(self, ll_module: Any) -> None:
        if ll_module.name == "wrapper":
            ll_module.data_layout = self._codegen._data_layout
        else:
            super()._optimize_functions(ll_module)


class _LinkedCode(JITCodeLibrary):
    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Compiler(Compiler):
    def define_pipelines(self) -> Any:
        state = self.state
        state.library = _Code(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().define_pipelines()


class _InnerCompiler(Compiler):
    def define_pipelines(self) -> Any:
        state = self.state
        state.library = _LinkedCode(state.targetctx.codegen(), state.func_id.func_qualname)
        # Set as options, these would make numba compile its own functions once more for them.
        state.flags.no_cpython_wrapper = state.flags.no_compile = True
        return super().define_pipelines()


class _Inner(CPUDispatcher):
    """A kernel as other kernels call it."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        # A counter that starts at 0 would otherwise be compiled for 0, and then for any integer.
        args = [a.literal_type if isinstance(a, types.IntegerLiteral) else a for a in args]
        return super().get_call_template(args, kws)

    def add_overload(self, cres: Any) -> None:
        key = object()  # in place of the entry point, by which numba finds the code to link
        self.targetctx.insert_user_function(key, cres.fndesc, [cres.library])
        self.overloads[tuple(cres.signature.args)] = cres._replace(entry_point=key)


class Kernel(CPUDispatcher):
    """A function that is compiled on first use, and cached on disk where that is possible."""

    def __init__(self, function: Callable[..., Any], locals_: Any, options: Any) -> None:
        super().__init__(function, locals_, options, _Compiler)
        with suppress(RuntimeError):  # no cache folder is writable
            self._cache = KernelCache(function)

    @cached_property
    def _inner(self) -> _Inner:
        return _Inner(self.py_func, self.locals, self.targetoptions, _InnerCompiler)

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self._inner)

    def _compilation_chain_init_hook(self) -> None:
        """Kernels use no other package's extension, and some are slow to import."""
