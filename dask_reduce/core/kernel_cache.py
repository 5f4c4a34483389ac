"""Numba's disk cache, made safe for processes that share it. It only ever saves time."""

import pickle
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

_UNREADABLE = (OSError, EOFError, pickle.UnpicklingError)


class _Files(IndexDataCacheFile):
    def _data_name(self, number: int) -> str:
        # Numba takes the first free number. Two processes that compile for different types can
        # take the same one, and the index then leads to machine code for the wrong type.
        return super()._data_name(secrets.randbits(63))

    def _load_index(self) -> dict[Any, str]:
        with suppress(*_UNREADABLE):
            return super()._load_index()
        return {}

    def _load_data(self, name: str) -> Any:
        with suppress(*_UNREADABLE):
            return super()._load_data(name)
        return None


class KernelCache(FunctionCache):
    """Raises RuntimeError if no cache folder is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first import all that it can compile, and scipy.linalg. Machine code needs
        # only the runtime.
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # the disk is full, or no longer writable
            super().save_overload(sig, data)
