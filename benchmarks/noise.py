"""Outlier filters beside scikit-learn, and progressive results beside one scan.

python benchmarks/noise.py [JOB ...]
"""

import resource
import subprocess
import sys
import time

import numpy as np
import polars as pl
from harness import Job, floors, run_jobs, verdict
from lake import FILES, NUMERIC, ROWS_PER_FILE, reference
from sklearn.decomposition import PCA
from sklearn.linear_model import HuberRegressor
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dask_reduce as dr

LAKE = reference()
PATHS = sorted(LAKE.glob("*.parquet"))
SAMPLE, NEIGHBOURS = 5000, 9
PEER = "scikit-learn"


def ours(paths, method, target):
    flagged = dr.OutlierFilter(method, flag=True, columns=NUMERIC).fit_transform(paths, target)
    return dr.moments(flagged, ["outlier"]).compute()["mean"].item()


def loaded(paths, target):
    """The features, the target, and the rows of a sample as large as ours."""
    features = [name for name in NUMERIC if name != target]
    frame = pl.read_parquet(paths, columns=[*features, target])
    sample = np.random.default_rng(0).choice(len(frame), SAMPLE, replace=False)
    return frame.select(features).to_numpy(), frame[target].to_numpy(), sample


def beyond_four_deviations(residuals, sample):
    return np.mean(np.abs(residuals) > 4 * 1.4826 * np.median(np.abs(residuals[sample])))


def by_regression(paths, target, *steps):
    x, y, sample = loaded(paths, target)
    model = make_pipeline(StandardScaler(copy=False), *steps, HuberRegressor(max_iter=500))
    return beyond_four_deviations(y - model.fit(x[sample], y[sample]).predict(x), sample)


def by_neighbours(paths, target):
    x, y, sample = loaded(paths, target)
    x = np.ascontiguousarray(StandardScaler(copy=False).fit(x[sample]).transform(x))
    search = NearestNeighbors(n_neighbors=NEIGHBOURS, algorithm="brute").fit(x[sample])
    nearest = search.kneighbors(x, return_distance=False)
    nearest[sample] = search.kneighbors(return_distance=False)
    if target == "label":
        return np.mean((y[sample][nearest] != y[:, None]).all(axis=1))
    return beyond_four_deviations(y - np.median(y[sample][nearest], axis=1), sample)


def compare(method, target, peer, paths=PATHS):
    rows = len(paths) * ROWS_PER_FILE
    job = Job(f"{method}: fit, and judge {rows:,} rows", lambda share: f"{share:.2%} flagged")
    job.run("dask_reduce", lambda: ours(paths, method, target))
    job.run(PEER, lambda: peer(paths, target), warm=False)
    job.faster(2, PEER)


def regression():
    compare("regression", "x00", by_regression)


def pca_regression():
    compare("pca_regression", "x00", lambda *given: by_regression(*given, PCA(0.95)))


def knn_class():
    """Two files only, since scikit-learn takes about a minute for the lake."""
    compare("knn_class", "label", by_neighbours, PATHS[:2])


def knn_target():
    compare("knn_target", "x00", by_neighbours, PATHS[:2])


def whole_lake():
    """In a process of its own, for its peak memory."""
    code = (
        "import dask_reduce as dr, sys\n"
        "kept = dr.OutlierFilter().fit_transform(sys.argv[1], 'label')\n"
        "print(' ', dr.moments(kept, ['label']).compute()['count'].item(), 'rows kept')"
    )
    print(f"\nknn_class: start Python, fit, and judge {FILES * ROWS_PER_FILE:,} rows", flush=True)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, LAKE], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    verdict(peak < 1, f"{time.perf_counter() - start:.1f} s and {peak:.2f} GB; the target is 1 GB")


def progressive():
    for summary in (dr.Moments(), dr.Profile()):
        job = Job(f"progressive {type(summary).__name__}, to the end")
        job.run("dask_reduce", lambda s=summary: dr.progressive(LAKE, s).compute().result)
        job.run("scan", lambda s=summary: dr.scan(LAKE, s).compute())
        job.run("with every result", lambda s=summary: [e.result for e in dr.progressive(LAKE, s)])
        job.run(
            "testing a precision never reached",
            lambda s=summary: dr.progressive(LAKE, s, precision=1e-12).compute().result,
        )
        job.near(1.2, {"scan": job.seconds["scan"]})


if __name__ == "__main__":
    run_jobs(whole_lake, floors, regression, pca_regression, knn_class, knn_target, progressive)
