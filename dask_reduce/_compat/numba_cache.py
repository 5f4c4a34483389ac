"""Numba's disk cache, made safe for upgrades and for processes that share it.

Machine code holds a copy of every kernel, intrinsic and constant that it uses, but numba looks for
changes only in a kernel's own file. Here the cache is valid for a digest of all of them. A digest
of the whole package would compile every kernel again after any edit.

Numba's cache classes are private. If they have changed, kernels are compiled in each process.
"""

import functools
import hashlib
import inspect
import pickle
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types

try:
    from numba.core.caching import FunctionCache, IndexDataCacheFile
    from numba.core.runtime import rtsys
except ImportError:
    FunctionCache = IndexDataCacheFile = object  # type: ignore[assignment, misc]

#: An index pickles the classes of its arguments, which may since have moved.
_LOAD_ERRORS = (OSError, EOFError, pickle.UnpicklingError, ImportError, AttributeError)
#: What a call of a private method raises once its name or its parameters have changed.
_API_CHANGE_ERRORS = (AttributeError, TypeError)
_PACKAGE = __name__.partition(".")[0]


def cache_on_disk(dispatcher: Any, function: Any, compiler: Callable[..., Any]) -> None:
    """Give a compiled function a disk cache, if a folder is writable and every safeguard applies.

    `compiler` is the function that sets the compiler's options, so its source counts too.
    """
    if hasattr(dispatcher, "_cache") and _overrides_apply():
        with suppress(
            RuntimeError, *_API_CHANGE_ERRORS
        ):  # RuntimeError: no cache folder is writable
            dispatcher._cache = _KernelCache(function, compiler)


def _overrides_apply() -> bool:
    """Whether numba still has each overridden method. If not, it could load stale code."""
    return all(
        hasattr(subclass.__base__, name)
        for subclass in (_CacheFiles, _KernelCache)
        for name, member in vars(subclass).items()
        if isinstance(member, FunctionType)
    )


def _referenced_names(code: CodeType) -> Iterator[str]:
    """The global and attribute names that some code uses, nested functions included."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _referenced_names(constant)


def _used_by(function: FunctionType) -> list[Any]:
    """The defaults and the globals that a function names, also as `module.name` in this package."""
    names = dict.fromkeys(_referenced_names(function.__code__))
    used, scopes = [function.__defaults__], [function.__globals__]
    for scope in scopes:
        for value in (scope[name] for name in names if name in scope):
            if not isinstance(value, ModuleType):
                used.append(inspect.unwrap(value))
            elif value.__name__.startswith(_PACKAGE) and all(s is not vars(value) for s in scopes):
                scopes.append(vars(value))
    return used


@functools.cache
def _module_digest(name: str) -> bytes:
    """The SHA-256 of a module's source. Empty for other packages, or without a source file."""
    if name.partition(".")[0] == _PACKAGE:
        with suppress(OSError):
            return hashlib.sha256(Path(inspect.getfile(sys.modules[name])).read_bytes()).digest()
    return b""


def _digest_of_source(value: Any) -> bytes:
    return _module_digest(getattr(value, "__module__", None) or "")


def _dependencies(value: Any, seen: set[FunctionType]) -> Iterator[bytes]:
    """Yield the bytes that decide a value's compiled form.

    These are a constant's value, or the digest of a definition's module followed, for a function,
    by the dependencies of all that it uses.
    """
    source = _digest_of_source(value)
    yield source
    if isinstance(value, FunctionType):
        if (source or not seen) and value not in seen:
            seen.add(value)
            for used in _used_by(value):
                yield from _dependencies(used, seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _dependencies(item, seen)
    elif isinstance(value, (np.ndarray, np.generic)):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, (int, float, complex, str, bytes, np.dtype, type)):
        yield repr(value).encode()


def _field_names(type_: Any) -> tuple[Any, ...]:
    """The field names of the named tuples in a signature.

    Numba's cache key omits them, although the machine code accesses the fields by position.
    """
    members: Any = type_ if isinstance(type_, (tuple, types.BaseTuple)) else ()
    return getattr(type_, "fields", None), *map(_field_names, members)


class _CacheFiles(IndexDataCacheFile):
    """A kernel's cache files, with unique names. An unreadable file counts as a cache miss."""

    def _data_name(self, number: int) -> str:
        # Numba takes the first free number. Two processes that compile for different types can
        # take the same one, and the index then leads to machine code for the wrong type.
        return super()._data_name(secrets.randbits(63))

    def _load_index(self) -> dict[Any, str]:
        with suppress(*_LOAD_ERRORS):
            return super()._load_index()
        return {}

    def _load_data(self, name: str) -> Any:
        with suppress(*_LOAD_ERRORS):
            return super()._load_data(name)
        return None


class _KernelCache(FunctionCache):
    """A kernel's cache, which is invalidated when anything that the kernel uses changes."""

    def __init__(self, function: Any, compiler: Callable[..., Any]) -> None:
        super().__init__(function)
        del self._cache_file  # the kernels that this one calls may not be defined yet
        self._stamp = self._impl.locator.get_source_stamp(), _digest_of_source(compiler)
        # The files are read at import, since an upgrade may replace them while this process runs.
        for value in (function, *_used_by(function)):
            _digest_of_source(value)

    @functools.cached_property
    def _cache_file(self) -> _CacheFiles:
        digest = hashlib.sha256(b"\0".join(_dependencies(self._py_func, set()))).digest()
        return _CacheFiles(self.cache_path, self._impl.filename_base, (self._stamp, digest))

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return super()._index_key(sig, codegen), _field_names(getattr(sig, "args", sig))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own method first imports all its compiler's implementations, and scipy.linalg.
        # That is slow, and cached machine code needs only the runtime.
        with suppress(*_API_CHANGE_ERRORS):
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(
            OSError, *_API_CHANGE_ERRORS
        ):  # OSError: the disk is full, or no longer writable
            super().save_overload(sig, data)
