"""C4.5 against scikit-learn's tree, and on the whole lake with little memory.

python benchmarks/trees.py [speed] [missing] [interfaces] [lake]
"""

import resource
import subprocess
import sys
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from harness import Job, run_jobs, verdict
from lake import NUMERIC, reference, table
from sklearn.tree import DecisionTreeClassifier

import dask_reduce as dr

FIRST, SECOND = (reference() / f"part-00{i}.parquet" for i in range(2))
PEER = "scikit-learn, in memory"


def matrix(frame):
    """What scikit-learn's tree works on: float32, and a number for each city."""
    city = frame["city"].str.removeprefix("city_").astype(int)
    return np.asfortranarray(frame[NUMERIC].assign(city=city), np.float32)


def against_scikit_learn(title, data, train, test):
    job, accuracy = Job(title), {}

    def ours(tree):
        accuracy["ours"] = tree.score(test, "label")
        return f"{tree.n_leaves_:,} leaves, accuracy {accuracy['ours']:.4f}"

    def theirs(tree):
        accuracy["theirs"] = tree.score(matrix(test), test["label"])
        return f"{tree.get_n_leaves():,} leaves, accuracy {accuracy['theirs']:.4f}"

    job.run("dask_reduce", lambda: dr.C45Classifier().fit(data, "label"), ours)
    peer = DecisionTreeClassifier(criterion="entropy", min_samples_leaf=2, random_state=0)
    values = matrix(train)
    job.run(PEER, lambda: peer.fit(values, train["label"]), theirs, warm=False)
    verdict(accuracy["ours"] >= accuracy["theirs"], "held-out accuracy no lower")
    return job


def speed():
    train, test = pd.read_parquet(FIRST), pd.read_parquet(SECOND)
    against_scikit_learn("A tree on 500,000 rows", FIRST, train, test).faster(3, PEER)


def missing():
    train, test = (pd.read_parquet(path)[:250_000] for path in (FIRST, SECOND))
    rng = np.random.default_rng(0)
    for frame in (train, test):
        frame[NUMERIC] = frame[NUMERIC].mask(rng.random((len(frame), len(NUMERIC))) < 0.05)
    title = "A tree on 250,000 rows that lack 5% of their numbers"
    against_scikit_learn(title, train, train, test).faster(2, PEER)


def interfaces():
    job = Job("A tree on 500,000 rows, by each interface")
    inputs = {"path": FIRST, "Dask frame": dd.read_parquet(FIRST), "pandas": pd.read_parquet(FIRST)}
    dr.C45Classifier(task_rows=100).fit(inputs["pandas"][:5000], "label")
    for name, data in inputs.items():
        job.run(name, lambda data=data: dr.C45Classifier().fit(data, "label"), warm=False)
    command = [sys.executable, "-m", "dask_reduce", "tree", FIRST, "--target", "label"]
    job.run(
        "command line", lambda: subprocess.run(command, check=True, capture_output=True), warm=False
    )


def lake():
    print("\nA tree on the whole lake, on two workers of 1 GiB")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, memory_limit="1GiB", **options) as cluster,
        Client(cluster) as on,
    ):
        workers, start = set(on.nthreads()), time.perf_counter()
        tree = dr.C45Classifier().fit(reference(), "label")
        seconds = time.perf_counter() - start
        peaks = on.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    peak = max(peaks.values()) / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    accuracy = tree.score(table(seed=99), "label")
    print(f"  {seconds:.0f} s, {tree.n_leaves_:,} leaves, held-out accuracy {accuracy:.4f}")
    verdict(
        set(peaks) == workers and peak < 1024, f"no worker restarted; the peak is {peak:.0f} MiB"
    )


if __name__ == "__main__":
    # The lake comes first: a worker's peak counts from its parent's size.
    run_jobs(lake, speed, missing, interfaces)
