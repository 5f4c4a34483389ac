"""Peak resident memory of each job, on a lake and on ten times its rows.

Each figure is from a new process. The larger lake links to each file ten times.

python benchmarks/memory.py [reference] [long_text] [many_groups] [large_row_groups] [JOB ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import verdict
from lake import DATA, reference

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

WRITE = "dr.write_parquet({}, out, True)".format
TEXT_JOBS = {
    "write_parquet": WRITE("lake"),
    "write_parquet from Arrow": "import pyarrow.dataset as ds; " + WRITE("ds.dataset(lake)"),
    "profile": JOBS["profile"],
    "progressive": "dr.progressive(lake, dr.Profile()).compute()",
    "moments by text": "dr.moments(lake, by='template').compute()",
    "quantiles by text": "dr.quantiles(lake, 0.5, by='template').compute()",
    "rank_features": "dr.rank_features(lake, 'label', 'mutual_info').compute()",
    "rank_features relief": "dr.rank_features(lake, 'label', 'relief').compute()",
    "PCA and write": WRITE("dr.PCA(2).fit_transform(lake, 'label')"),
    "MDLPBinner and write": WRITE("dr.MDLPBinner().fit_transform(lake, 'label')"),
    "OutlierFilter and write": WRITE("dr.OutlierFilter().fit_transform(lake, 'x0')"),
    "stratified_sample": WRITE("dr.stratified_sample(lake, 'label', 100_000)"),
    "random_sample replace": WRITE("dr.random_sample(lake, 500_000, replace=True)"),
    "train_test_split": WRITE("dr.train_test_split(lake, key='body')[1]"),
    "consistency": "dr.consistency(lake, 'label', ['template', 'body'])",
    "find_reduct": "dr.find_reduct(lake, 'label', ['template', 'body'])",
    "minimal_rules": "dr.minimal_rules(lake, 'label', ['template', 'body'])",
    "C45Classifier.fit": "dr.C45Classifier().fit(lake, 'label')",
    "Reducer": JOBS["Reducer"],
    "Reducer, no target": WRITE("dr.Reducer().fit(lake).reduce(lake)"),
    "Reducer, with a search": "dr.Reducer(random_state=0).fit(lake, 'label')",
    "drift": "dr.drift(lake, dr.Reducer(max_loss=None).fit(lake, 'label'))",
}


def generated(name, files, table):
    """A lake of one row group a file, written on first use."""
    folder = DATA / name
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(files):
        if not (path := folder / f"part-{i:03d}.parquet").exists():
            pq.write_table(table(np.random.default_rng(i)), folder / "_partial")
            (folder / "_partial").rename(path)
    return folder


def texts(rng, count, size):
    letters = rng.integers(ord("a"), ord("q"), (count, size), np.uint8)
    return pa.array(letters.view(f"S{size}").ravel()).cast(pa.string())


def text_table(rng, rows=75_000):
    """100 repeated texts of 2.4 kB, distinct texts of 1 kB, four floats and a label."""
    floats, kinds = rng.normal(size=(4, rows)), rng.integers(100, size=rows)
    return pa.table(
        {
            **{f"x{i}": values for i, values in enumerate(floats)},
            "template": texts(np.random.default_rng(99), 100, 2400).take(kinds),
            "body": texts(rng, rows, 1000),
            "label": (floats[0] + (kinds < 30) + rng.logistic(size=rows) > 1).astype(np.int64),
        }
    )


def group_table(rng, rows=1_000_000):
    return pa.table({"group": rng.integers(20_000, size=rows), "x": rng.normal(size=rows)})


def float_table(rng, rows=1_000_000):
    return pa.table({f"x{i}": rng.normal(size=rows) for i in range(40)})


#: For each lake: how to get it, its jobs, and the most megabytes that one may take.
LAKES = {
    "reference": (reference, JOBS, 1000),
    "long_text": (lambda: generated("long-text", 4, text_table), TEXT_JOBS, 800),
    "many_groups": (
        lambda: generated("many-groups", 10, group_table),
        {"quantiles by group": "dr.quantiles(lake, [0.25, 0.5, 0.75], by='group').compute()"},
        800,
    ),
    "large_row_groups": (
        lambda: generated("large-row-groups", 2, float_table),
        {"PCA.fit": "dr.PCA().fit(lake)"},
        1000,
    ),
}


def peak_megabytes(job, lake, out):
    code = f"import sys, dask_reduce as dr; _, lake, out = sys.argv; {job}"
    process = subprocess.Popen([sys.executable, "-c", code, lake, out])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(title, lake, jobs, most):
    print(f"\n{title}; the target is under {most:,} MB, and within 20% of that on 10x the rows")
    with tempfile.TemporaryDirectory() as folder:
        larger, out = Path(folder, "larger"), Path(folder, "out")
        larger.mkdir()
        for copy in range(10):
            for file in lake.glob("*.parquet"):
                (larger / f"{copy}-{file.name}").symlink_to(file)
        for name, job in jobs.items():
            peak_megabytes(job, lake, out)  # compiles, which takes memory of its own
            small, large = (peak_megabytes(job, each, out) for each in (lake, larger))
            text = f"{name:26}{small:6.0f} MB, then {large:4.0f} MB ({large / small - 1:+.0%})"
            verdict(max(small, large) < most and large <= 1.2 * small, text)


if __name__ == "__main__":
    names = set(sys.argv[1:]) - set(LAKES)
    for title in [title for title in LAKES if title in sys.argv] or LAKES:
        make, jobs, most = LAKES[title]
        if chosen := {name: job for name, job in jobs.items() if name in names or not names}:
            # A child's peak starts from its parent's, so the lake is made in another process.
            if (maker := os.fork()) == 0:
                make()
                os._exit(0)
            os.waitpid(maker, 0)
            measure(title, make(), chosen, most)
