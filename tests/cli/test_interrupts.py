"""Each way in which Python loses a signal, in a process that would otherwise wait for ever."""

import signal
import sys

import pytest
from processes import SECONDS, running

PROGRAM = """
import ctypes, gc, signal, threading, time
from dask_reduce.cli.interrupts import stopping_on_signals
from dask_reduce.io.temporary import temporary_folder

def send(*args):
    signal.raise_signal({number})

def in_another_thread():
    threading.Timer(0.05, send).start()

def in_a_destructor():
    type("Doomed", (), dict(__del__=send))()

def in_the_collector():
    gc.callbacks.append(send)
    gc.collect()
    gc.callbacks.clear()

def in_a_c_callback():
    ctypes.CFUNCTYPE(None)(send)()

def wrapped():
    try:
        send()
    except BaseException as error:
        raise ImportError from error

def caught_once():
    try:
        in_a_destructor()
        time.sleep(3600)
    except KeyboardInterrupt:
        time.sleep(0.1)
        print("went on")
    send()

def task():
    with temporary_folder("."):
        begun.set()
        time.sleep(3600)

with stopping_on_signals():
    begun = threading.Event()
    threading.Thread(target=task).start()
    begun.wait()
    try:
        {way}()
        threading.Event().wait()
    finally:
        print("cleaned up")
"""


@pytest.mark.parametrize(
    ("way", "number"),
    [
        ("in_another_thread", signal.SIGINT),
        ("in_a_destructor", signal.SIGTERM),
        ("in_the_collector", signal.SIGINT),
        ("in_a_c_callback", signal.SIGINT),
        ("wrapped", signal.SIGINT),
        ("caught_once", signal.SIGINT),
    ],
)
def test_a_signal_is_neither_lost_nor_repeated(tmp_path, way, number):
    program = PROGRAM.format(way=way, number=int(number))
    with running([sys.executable, "-c", program], tmp_path) as job:
        output, errors = job.communicate(timeout=SECONDS)
    assert (job.returncode, errors) == (128 + number, "")
    assert output == ("went on\n" if way == "caught_once" else "") + "cleaned up\n"
    assert not any(tmp_path.iterdir())
