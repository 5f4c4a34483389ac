"""The main jobs on two workers of 1 GiB, over a lake of ten times their memory.

Each lake is made of links to the reference files, so it is read from the page cache.

python benchmarks/scale.py [JOB ...]
"""

import itertools
import pickle
import resource
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
from distributed import WorkerPlugin
from harness import verdict
from lake import reference

import dask_reduce as dr
from dask_reduce.cluster.connect import local_cluster
from dask_reduce.cluster.watchdog import ClusterError

GIB = 1 << 30
#: Files in each lake.
WARM_UP, SMALL, LARGE = 1, 17, 170


def main_job(max_loss):
    def job(lake):
        reducer = dr.Reducer(n_rows=100_000, max_loss=max_loss).fit(lake, "label")
        dr.write_parquet(reducer.reduce(lake), lake.with_name("out"), overwrite=True)

    return job


JOBS = {
    "profile": lambda lake: dr.profile(lake).compute(),
    "pca": lambda lake: dr.PCA().fit(lake, "label"),
    "kmeans": lambda lake: dr.KMeansBinner().fit(lake, "label"),
    "sample": lambda lake: dr.stratified_sample(lake, "label", 100_000).compute(),
    "main": main_job(None),
    "search": main_job(0.01),
}


class Sizes(WorkerPlugin):
    """The pickled size of each task's result, by label."""

    name = "sizes"

    def setup(self, worker):
        self.worker, self.sizes = worker, defaultdict(list)

    def transition(self, key, start, finish, **details):
        if (start, finish) == ("executing", "memory") and isinstance(key, tuple):
            arrays = []  # not copied, which would count against the worker's memory
            rest = pickle.dumps(self.worker.data[key], 5, buffer_callback=arrays.append)
            size = len(rest) + sum(memoryview(array).nbytes for array in arrays)
            self.sizes[key[0].partition("-")[0]].append(size)


def print_sizes(client, job, lake):
    """Also warms the workers up."""
    client.register_plugin(Sizes())
    job(lake)
    found = client.run(lambda dask_worker: dict(dask_worker.plugins["sizes"].sizes)).values()
    client.unregister_worker_plugin("sizes")
    for label in sorted({label for worker in found for label in worker} - {"start", "finish"}):
        sizes = [size for worker in found for size in worker.get(label, ())]
        print(f"  {len(sizes):4} {label} tasks, results of at most {max(sizes) / 1e6:.2f} MB")


def linked(folder, files):
    folder.mkdir()
    originals = itertools.cycle(sorted(reference().glob("*.parquet")))
    for number in range(files):
        (folder / f"part-{number}.parquet").symlink_to(next(originals))
    return folder


def once(job, lake):
    start = time.perf_counter()
    job(lake)
    return time.perf_counter() - start


def peak_gib():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB


def growth(names, lakes):
    seconds = {}
    with local_cluster(2, GIB, threads=1) as client:
        for name in names:
            print(f"\n{name}, on two workers")
            job, workers = JOBS[name], client.nthreads().keys()
            try:
                print_sizes(client, job, lakes[SMALL])
                small = once(job, lakes[SMALL])
                large = seconds[name] = once(job, lakes[LARGE])
            except ClusterError as error:
                verdict(False, str(error))
                continue
            text = f"{small:.2f} s, then {large:.2f} s on 10x the rows: {large / small:.1f}x"
            verdict(large <= 11 * small, f"{text}; the target is 11x")
            peak = max(client.run(peak_gib).values())
            verdict(client.nthreads().keys() == workers, f"no restart; peak {peak:.2f} GiB so far")
            text = f"client and scheduler {peak_gib():.2f} GiB so far"
            verdict(peak_gib() < 1.5, f"{text}; the target is 1.5")
    return seconds


def on_one_worker(names, lakes):
    with local_cluster(1, GIB, threads=1):
        for name in names:
            JOBS[name](lakes[WARM_UP])
            yield name, once(JOBS[name], lakes[LARGE])


def linked_lakes(folder):
    lakes = {n: linked(Path(folder, str(n)), n) for n in (WARM_UP, SMALL, LARGE)}
    batches = pq.ParquetFile(lakes[LARGE] / "part-0.parquet").iter_batches(10_000)
    decoded = LARGE * sum(batch.nbytes for batch in batches)
    text = f"{decoded / 1e9:.1f} GB decoded in {dr.read(lakes[LARGE]).npartitions} partitions"
    verdict(decoded >= 20 * GIB, f"{text}, {decoded / (2 * GIB):.1f}x the workers' memory")
    return lakes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lakes, names = linked_lakes(folder), sys.argv[1:] or JOBS
        on_two = growth(names, lakes)
        print("\nTwo workers against one; the target is 1.7x")
        for name, one in on_one_worker(on_two, lakes):
            two = on_two[name]
            verdict(one >= 1.7 * two, f"{name:8}{one:6.2f} s, then {two:5.2f} s: {one / two:.2f}x")
