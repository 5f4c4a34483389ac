"""Peak resident memory of each job, on the reference lake and on ten times its rows.

Each figure is from a new process. The larger lake links to each reference file ten times.

python benchmarks/memory.py [JOB ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import verdict
from lake import reference

JOBS = {
    "moments by class": "dr.moments(lake, by='label').compute()",
    "quantiles": "dr.quantiles(lake, [0.25, 0.5, 0.75]).compute()",
    "profile": "dr.profile(lake).compute()",
    "PCA.fit": "dr.PCA().fit(lake, 'label')",
    "KMeansBinner.fit": "dr.KMeansBinner().fit(lake, 'label')",
    "MDLPBinner.fit": "dr.MDLPBinner().fit(lake, 'label')",
    "BMICBinner.fit": "dr.BMICBinner().fit(lake, 'label')",
    "FishSwarmBinner.fit": "dr.FishSwarmBinner().fit(lake, 'label')",
    "stratified_sample": "dr.stratified_sample(lake, 'label', 100_000).compute()",
    "Reducer": "reducer = dr.Reducer(max_loss=None, n_rows=100_000).fit(lake, 'label'); "
    "dr.write_parquet(reducer.reduce(lake), out, True)",
}


def peak_megabytes(job, lake, out):
    code = f"import sys, dask_reduce as dr; _, lake, out = sys.argv; {job}"
    process = subprocess.Popen([sys.executable, "-c", code, lake, out])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


if __name__ == "__main__":
    print("\nPeak memory; the target is under 1,000 MB, and within 20% of that on 10x the rows")
    with tempfile.TemporaryDirectory() as folder:
        larger, out = Path(folder, "larger"), Path(folder, "out")
        larger.mkdir()
        for copy in range(10):
            for file in reference().glob("*.parquet"):
                (larger / f"{copy}-{file.name}").symlink_to(file)
        for name in sys.argv[1:] or JOBS:
            job = JOBS[name]
            peak_megabytes(job, reference(), out)  # compiles, which takes memory of its own
            small, large = (peak_megabytes(job, lake, out) for lake in (reference(), larger))
            text = f"{name:20}{small:6.0f} MB, then {large:4.0f} MB ({large / small - 1:+.0%})"
            verdict(small < 1000 and large <= 1.2 * small, text)
