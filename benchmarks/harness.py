"""Timing, and the table that every benchmark prints."""

import functools
import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
from dask.system import CPU_COUNT
from lake import NUMERIC, reference

_SLOW = 4  # seconds; slower work is run only once after its warm-up


def timed(work, runs=7, warm=True):
    """The best time of `work`, after a warm-up if it needs one, and its result."""
    times = []
    while len(times) <= runs and (len(times) <= warm or sum(times) < _SLOW):
        gc.collect()
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times[warm:]), result


def decode(lake, columns, one_at_a_time):
    """Decode the columns with pyarrow, on every core, and throw them away."""

    def of_file(path):
        file = pq.ParquetFile(path, pre_buffer=False, read_dictionary={"city"} & set(columns))
        if one_at_a_time:
            for name in columns:
                file.read([name], use_threads=False)
        else:
            for _ in file.iter_batches(1 << 17, columns=columns, use_threads=False):
                pass

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(of_file, sorted(Path(lake).glob("*.parquet"))))


class Job:
    """Prints a line for each way to do one job, then whether each target is met."""

    def __init__(self, title, error=None):
        print(f"\n{title}")
        self.error = error
        self.seconds = {}

    def run(self, name, work, error=None, warm=True):
        self.seconds[name], result = timed(work, warm=warm)
        measure = error or self.error
        print(
            f"  {name:44}{self.seconds[name]:8.3f} s   {measure(result) if measure else ''}",
            flush=True,
        )

    def faster(self, times, *peers):
        peer = min(peers, key=self.seconds.get)
        ratio = self.seconds[peer] / self.seconds["dask_reduce"]
        verdict(ratio >= times, f"{ratio:.1f}x as fast as {peer}; the target is {times}x")

    def near(self, times, floors):
        for name, floor in floors.items():
            ratio = self.seconds["dask_reduce"] / floor
            verdict(ratio <= times, f"{ratio:.2f}x the floor, {name}; the target is {times}x")


def verdict(met, text):
    print(f"  {'met   ' if met else 'MISSED'} {text}", flush=True)


@functools.cache
def floors(*others):
    """The times to decode the reference lake's number columns, and these `others`."""
    lake, columns = reference(), [*NUMERIC, *others]
    job = Job(f"Decode floor, {len(columns)} columns")
    job.run("in batches of rows", lambda: decode(lake, columns, False))
    job.run("one column at a time", lambda: decode(lake, columns, True))
    return job.seconds


def run_jobs(*jobs):
    """Those that the command line names, or else all."""
    for job in jobs:
        if job.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            job()
