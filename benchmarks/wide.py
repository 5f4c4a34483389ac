"""PCA of wide tables: its speed at 2,000 columns, and its memory at 20,000.

python benchmarks/wide.py [exact] [randomized]

`randomized` writes a 4 GB lake to a temporary folder, and deletes it afterwards.
"""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Job, run_jobs, verdict
from lake import DATA

import dask_reduce as dr

COMPONENTS = 10
FACTORS = 30


def loadings(width):
    """Orthogonal rows, whose squared lengths fall from a tenth of the width."""
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(width, FACTORS)))[0].T
    return (axes * np.sqrt(width / 10 * 0.8 ** np.arange(FACTORS))[:, None]).astype(np.float32)


def write_lake(folder, rows, width, files):
    """Float32 columns that are mixtures of 30 factors, plus noise."""
    folder.mkdir(parents=True, exist_ok=True)
    factors = np.random.default_rng(1).standard_normal((FACTORS, rows), np.float32)
    weights, names = loadings(width).T, [f"x{i}" for i in range(width)]
    for i, part in enumerate(np.array_split(factors, files, axis=1)):
        if not (path := folder / f"part-{i}.parquet").exists():
            values = np.random.default_rng([2, i]).random((width, part.shape[1]), np.float32)
            values += weights @ part
            pq.write_table(pa.table(list(values), names), folder / "_partial", use_dictionary=False)
            (folder / "_partial").rename(path)


def exact():
    import dask.dataframe as dd
    import dask_ml.decomposition

    lake = DATA / "wide_2000"
    write_lake(lake, 50_000, 2000, 8)
    matrix = np.array([column.to_numpy() for column in pq.read_table(lake).columns], float)
    truth = np.linalg.eigvalsh(np.cov(matrix))[::-1][:COMPONENTS]
    del matrix

    def error(fitted):
        return f"eigenvalue error {np.abs(fitted.explained_variance_ / truth - 1).max():.0e}"

    def peer(solver):
        array = dd.read_parquet(lake).optimize().to_dask_array(lengths=True).astype(float)
        return dask_ml.decomposition.PCA(COMPONENTS, svd_solver=solver, random_state=0).fit(array)

    job = Job(f"PCA.fit, {COMPONENTS} components of 50,000 x 2,000", error)
    job.run("dask_reduce", lambda: dr.PCA(COMPONENTS).fit(lake))
    job.run("dask-ml, its approximate default", lambda: peer("auto"), warm=False)
    job.run("dask-ml, exact", lambda: peer("full"), warm=False)
    job.faster(5, "dask-ml, exact")


def peak_bytes():
    # Linux's ru_maxrss starts from the size of the parent, which has just written the lake.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def randomized(rows=50_000, width=20_000, files=10):
    from distributed import Client, LocalCluster

    print(f"\nPCA, {COMPONENTS} components of {rows:,} x {width:,}, on two workers of 2 GiB")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "2GiB"}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        write_lake(Path(folder), rows, width, files)
        workers, start = set(client.nthreads()), time.perf_counter()
        lake = dr.read(folder)
        pca = dr.PCA(COMPONENTS).fit(lake)
        seconds = time.perf_counter() - start
        print(f"  {pca.solver_}: {1 + pca.n_iter_} passes, {seconds:.0f} s", flush=True)
        scores = dr.covariance(pca.transform(lake)).compute().to_numpy()
        peaks = client.run(peak_bytes)
    bound = (pca.error_bound_ / pca.explained_variance_).max()
    gap = np.abs(scores.diagonal() / pca.explained_variance_ - 1).max()
    planted = np.square(loadings(width)).sum(axis=1)[:COMPONENTS]
    print(f"  error bound {bound:.0e}; the scores' own variances differ by {gap:.0e}")
    print(f"  within {np.abs(pca.explained_variance_ / planted - 1).max():.1%} of those planted")
    peak, restarted = max(peaks.values()) / 2**30, len(workers - set(peaks))
    text = f"{peak:.2f} GiB a worker to fit and transform, {restarted} restarted; the target is 2"
    verdict(peak < 2 and not restarted, text)


if __name__ == "__main__":
    run_jobs(exact, randomized)
