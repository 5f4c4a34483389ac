"""Awkward lakes: 10,000 small files, one 2 GB row group, and 5,000 columns.

Each job runs in a new process, which checks its result. The lakes are removed afterwards.

python benchmarks/shapes.py [many_files] [one_row_group] [many_columns]
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import run_jobs, verdict
from wide import peak_bytes

import dask_reduce as dr

MAX_BYTES = 1.5 * 2**30
SAMPLED = 5000


def write(lake, files, rows, width):
    """Column i is normal about i, with a variance of 1 of its own and 1 that all share."""
    rng = np.random.default_rng(0)
    lake.mkdir()
    for file in range(files):
        shared = rng.normal(size=rows)
        columns = {f"x{i}": i + shared + rng.normal(size=rows) for i in range(width)}
        table = pa.table({**columns, "label": (shared > 1).astype(np.int8)})
        pq.write_table(table, lake / f"{file}.parquet", row_group_size=rows, use_dictionary=False)


def profile(lake, rows, width):
    table = dr.profile(lake).compute().drop(index="label")
    assert (table["count"] == rows).all()
    np.testing.assert_allclose(table["mean"].astype(float), np.arange(width), atol=0.1)


def pca(lake, rows, width):
    variances = dr.PCA(3).fit(lake, "label").explained_variance_
    np.testing.assert_allclose(variances[0], width + 1, rtol=0.05)


def kmeans_bins(lake, rows, width):
    cuts = dr.KMeansBinner(8).fit(lake, "label").cuts_
    np.testing.assert_allclose([cuts[f"x{i}"][3] for i in range(width)], range(width), atol=0.5)


def stratified_sample(lake, rows, width):
    sample = dr.stratified_sample(lake, "label", n=SAMPLED, random_state=0)
    assert dr.write_parquet(sample, lake.with_name("sample"), overwrite=True).rows == SAMPLED


def main_job(lake, rows, width):
    reducer = dr.Reducer(max_loss=None, random_state=0).fit(lake, "label")
    assert dr.write_parquet(reducer.reduce(lake), lake.with_name("out"), True).rows == rows


def measured(job, *args):
    start = time.perf_counter()
    job(*args)
    return time.perf_counter() - start, peak_bytes()


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def run_shape(title, files, rows, width):
    print(f"\n{title}; the target is a peak under {MAX_BYTES / 2**30} GiB")
    with tempfile.TemporaryDirectory() as folder:
        lake = Path(folder, "lake")
        apart(write, lake, files, rows, width)
        for job in (profile, pca, kmeans_bins, stratified_sample, main_job):
            seconds, peak = apart(measured, job, lake, files * rows, width)
            verdict(peak < MAX_BYTES, f"{job.__name__:20}{seconds:6.1f} s{peak / 2**20:7.0f} MiB")


def many_files():
    run_shape("10,000 files of 200 rows x 20 columns", 10_000, 200, 20)


def one_row_group():
    run_shape("One row group of 2 GB, 8,400,000 rows x 30 columns", 1, 8_400_000, 30)


def many_columns():
    run_shape("5,000 columns x 50,000 rows, 2 GB in 10 files", 10, 5000, 5000)


if __name__ == "__main__":
    run_jobs(many_files, one_row_group, many_columns)
