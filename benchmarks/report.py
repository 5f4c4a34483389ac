"""What the report and the drift check add to the main job: python benchmarks/report.py [JOB...]"""

import functools
import tempfile

from harness import Job, decode, run_jobs, verdict
from lake import reference

import dask_reduce as dr
from dask_reduce.reducer.drift import drift
from dask_reduce.reducer.jobs import run_job
from dask_reduce.report.page import reporter


def page():
    """Without a search every feature stays, which is the most work for the report."""
    lake, reducer = dr.read(reference()), dr.Reducer(max_loss=None, n_rows=100_000)
    with tempfile.TemporaryDirectory() as folder:
        written = run_job(reducer, lake, "label", f"{folder}/out", False)
        make = functools.partial(reporter(reducer, lake), dr.read(f"{folder}/out/data"), written)
        job = Job("The report", lambda text: f"{len(text):,} characters")
        job.run("dask_reduce", make)
    verdict(job.seconds["dask_reduce"] < 1, "the target is under 1 s")


def changes():
    lake = reference()
    reducer = dr.Reducer(max_loss=None).fit(lake, "label")
    job = Job(f"Drift of {len(reducer.drift_baselines_)} features")
    job.run("dask_reduce", lambda: drift(lake, reducer))
    job.run("decode", lambda: decode(lake, list(reducer.drift_baselines_), False))
    job.near(3, {"in batches of rows": job.seconds["decode"]})


if __name__ == "__main__":
    run_jobs(page, changes)
