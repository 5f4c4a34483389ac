"""Makes Ctrl-C, SIGTERM and a closed terminal always stop a command, after it has cleaned up.

Python acts on a signal by raising an exception in the main thread, and can lose it in three ways:

- The main thread sleeps on a lock, as it does while Dask's threads work. It is not woken if the
  signal reached another thread, or came just before it fell asleep.
- The exception is raised in a destructor, or in a callback of the garbage collector or of ctypes.
  Python prints it, and goes on.
- The code that was interrupted wraps the exception in another.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NoReturn

from dask_reduce.io.temporary import remove_temporary_folders

_STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_RETRY_SECONDS = 0.02


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """In this context, a signal runs the main thread's cleanup code and then ends the process."""
    with ExitStack() as stack:
        for number in _STOP_SIGNALS:
            # Ctrl-C has Python's own handler, and a signal that `nohup` ignores stays ignored.
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, frame: sys.exit(128 + number))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        if os.name == "posix":
            stack.enter_context(_Redelivery().running())
        try:
            yield
        except BaseException as error:
            if status := _exit_status(error):
                _exit_now(status)
            raise


def _exit_status(error: BaseException | None) -> int | None:
    """The shell's status for the signal that led to `error`, if one did."""
    while error is not None:
        if isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        if isinstance(error, SystemExit) and error.code in [
            128 + number for number in _STOP_SIGNALS
        ]:
            return int(error.code)
        error = error.__context__
    return None


def _exit_now(status: int) -> NoReturn:
    """Clean up and end the process. `sys.exit` would wait for the tasks running on threads."""
    try:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        remove_temporary_folders()
        sys.stdout.flush()
    finally:
        os._exit(status)


class _Redelivery:
    """Wakes the main thread after each signal, and raises again an interrupt that Python dropped.

    It wakes the thread with SIGURG, which has no other use, so one Ctrl-C never counts twice.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._report = sys.unraisablehook
        self._dropped: BaseException | None = None
        self._awake, self._finished = True, False

    @contextmanager
    def running(self) -> Iterator[None]:
        os.set_blocking(self._writer, False)
        handler = signal.signal(signal.SIGURG, self._on_waking)
        wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        sys.unraisablehook = self._on_unraisable
        threading.Thread(target=self._watch, name="interrupts", daemon=True).start()
        try:
            yield
        finally:
            self._finished = True
            sys.unraisablehook = self._report
            signal.set_wakeup_fd(wakeup)
            signal.signal(signal.SIGURG, handler)
            os.close(self._writer)

    def _watch(self) -> None:
        """Read signal numbers from the wakeup pipe, and send SIGURG until the main thread wakes."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        while numbers := os.read(self._reader, 64):
            self._awake = set(numbers).isdisjoint(_STOP_SIGNALS)
            while not (self._awake or self._finished):
                time.sleep(_RETRY_SECONDS)
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        os.close(self._reader)

    def _on_unraisable(self, unraisable: Any) -> None:
        """Keep an interrupt that was raised where Python ignores exceptions, for `_on_waking`."""
        if _exit_status(unraisable.exc_value):
            self._dropped = unraisable.exc_value
            os.write(self._writer, bytes([signal.SIGINT]))
        else:
            self._report(unraisable)

    def _on_waking(self, number: int, frame: FrameType | None) -> None:
        """Handle SIGURG: note that the main thread is awake, and raise any dropped interrupt.

        Python runs the handlers of all pending signals together, the lowest number first. The
        handler of the stopping signal has therefore run before this one.
        """
        while frame is not None:
            if frame.f_code is self._on_unraisable.__code__:
                return  # an exception in that hook would be dropped for good
            frame = frame.f_back
        self._awake = True
        dropped, self._dropped = self._dropped, None
        if status := _exit_status(dropped):
            raise KeyboardInterrupt if status == 128 + signal.SIGINT else SystemExit(status)
