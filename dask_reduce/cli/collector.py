"""Keeps Python's garbage collector from searching the libraries, which never become garbage."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sparing_modules() -> Iterator[None]:
    """What survives a collection during an import is left out of later ones, and all is at exit.

    Cycles that the work makes after its imports are collected as usual.
    """
    modules = len(sys.modules)

    def spare(phase: str, details: dict[str, int]) -> None:
        nonlocal modules
        if phase == "stop" and len(sys.modules) > modules:
            modules = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(spare)
    try:
        yield
    finally:
        gc.callbacks.remove(spare)
        gc.unfreeze()
        atexit.register(gc.freeze)
