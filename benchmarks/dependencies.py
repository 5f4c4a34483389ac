"""Dependency discovery beside Desbordante's HyFD, loading the same CSV file; and at scale.

    python benchmarks/dependencies.py [TABLE ... | scale]

The Metanome tables (adult.csv and so on) are used if FD_TABLES names a folder that holds them.
"""

import os
import resource
import runpy
import sys
import time
from pathlib import Path

import desbordante
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from harness import Job, verdict
from lake import DATA
from tables import lineitem

import dask_reduce as dr

TARGETS = {
    "adult": 10,
    "letter": 10,
    "flights": 10,
    "lineitem": 10,
    "hepatitis": 3,
    "horse": 3,
    "flight_1k": 3,
}


def csv_of(name):
    if name == "lineitem":
        return lineitem(0.1, "csv")
    if name != "flights":
        return Path(os.environ.get("FD_TABLES", DATA), f"{name}.csv")
    DATA.mkdir(exist_ok=True)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/flights_lake.py"))
    example["package_table"]("flights").to_csv(DATA / "flights.csv", index=False)
    return DATA / "flights.csv"


def hyfd(path):
    algorithm = desbordante.fd.algorithms.HyFD()
    algorithm.load_data(table=(str(path), ",", True))
    algorithm.execute(threads=CPU_COUNT)
    return algorithm.get_fds()


def compare(name):
    if not (path := csv_of(name)).exists():
        print(f"\n{name}: skipped, as {path} does not exist")
        return
    job = Job(name, lambda found: f"{len(found):,} dependencies")
    job.run("dask_reduce", lambda: dr.discover_dependencies(dr.read(path, csv={"as_text": True})))
    job.run("Desbordante HyFD", lambda: hyfd(path), warm=False)
    job.faster(TARGETS[name], "Desbordante HyFD")


def peak_gibibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        30 if sys.platform == "darwin" else 20
    )


def scale():
    path = lineitem(1, "parquet")
    print("\nlineitem at scale 1, on two workers of 1 GiB")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, memory_limit="1GiB", **options) as cluster,
        Client(cluster) as client,
    ):
        workers, start = client.run(os.getpid), time.perf_counter()
        count = len(dr.discover_dependencies(path))
        verdict(count == 3984, f"{count:,} dependencies in {time.perf_counter() - start:.0f} s")
        most = max(client.run(peak_gibibytes).values())
        verdict(
            client.run(os.getpid) == workers,
            f"no worker restarts; the larger peak is {most:.2f} GiB",
        )
    verdict(peak_gibibytes() < 1, f"the client and scheduler peak at {peak_gibibytes():.2f} GiB")


if __name__ == "__main__":
    for each in sys.argv[1:] or ["scale", *TARGETS]:  # scale goes first, as it reads peak memory
        scale() if each == "scale" else compare(each)
