"""Ranking and selection on the reference lake, against the peers and the decode floor.

python benchmarks/columns.py [JOB ...]
"""

import numpy as np
import polars as pl
from harness import Job, floors, run_jobs, verdict
from lake import NUMERIC, reference
from sklearn.feature_selection import f_classif, r_regression

import dask_reduce as dr
from dask_reduce.io.parquet import ParquetPart

LAKE = reference()
FILES = f"{LAKE}/*.parquet"


def in_memory(score, target):
    """Polars is the fastest way to get the lake into NumPy."""
    frame = pl.read_parquet(FILES, columns=list({*NUMERIC, target}))
    features = frame.select(name for name in NUMERIC if name != target)
    return score(features.to_numpy(), frame[target].to_numpy())


def ranked(target, method, columns=None):
    return lambda: dr.rank_features(LAKE, target, method, columns).compute()


def variance():
    peer = Job("scikit-learn's analysis of variance")
    peer.run("f_classif", lambda: in_memory(f_classif, "label"), warm=False)
    for method in ("t_test", "anova"):
        job = Job(method)
        job.seconds |= peer.seconds
        job.run("dask_reduce", ranked("label", method))
        job.faster(3, "f_classif")


def mutual_info():
    floor, job = floors("city", "label"), Job("mutual_info")
    job.run("dask_reduce", ranked("label", "mutual_info"))
    job.near(3, floor)


def correlation():
    job, others = Job("Correlation with a measured target"), NUMERIC[1:]
    job.run("dask_reduce", ranked("x00", "correlation", others))
    job.run("r_regression", lambda: in_memory(r_regression, "x00"), warm=False)
    query = pl.scan_parquet(FILES).select(pl.corr(name, "x00") for name in others)
    job.run("Polars", lambda: query.collect(engine="streaming"))
    job.faster(1, "r_regression", "Polars")


def forward():
    floor, reads, read = floors("label"), [], ParquetPart.read
    job = Job("Forward search for 10 of 30 columns")
    job.run("dask_reduce", lambda: dr.SubsetSelector(10).fit(LAKE, "label"))
    job.near(3, floor)
    ParquetPart.read = lambda *args: reads.append(1) or read(*args)
    dr.SubsetSelector(10).fit(LAKE, "label")
    ParquetPart.read = read
    passes = len(reads) / dr.read(LAKE).npartitions
    verdict(passes == 1, f"{passes:g} pass; the target is 1")


def spearman():
    def with_polars():
        ranks = pl.scan_parquet(FILES).select(pl.col(NUMERIC).rank()).collect()
        return np.corrcoef(ranks.to_numpy().T)

    job, found = Job("Spearman's correlation of 30 columns"), []
    job.run(
        "dask_reduce", lambda: found.append(dr.correlation(LAKE, NUMERIC, "spearman").compute())
    )
    job.run("Polars", lambda: found.append(with_polars()), warm=False)
    job.faster(2, "Polars")
    error = np.abs(found[0].to_numpy() - found[-1]).max()
    verdict(error <= 0.02, f"the greatest error is {error:.1e}; the bound is 0.02")


if __name__ == "__main__":
    run_jobs(variance, mutual_info, correlation, forward, spearman)
