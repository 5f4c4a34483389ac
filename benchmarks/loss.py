"""The main job's size ratio, and its loss by separate code on rows that the run never saw.

python benchmarks/loss.py [TABLE ...]

The adult table is taken from the folder FD_TABLES.
"""

import os
import runpy
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import floors, run_jobs, verdict
from lake import reference, table
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import r2_score, roc_auc_score

import dask_reduce as dr
from dask_reduce.pipeline.jobs import run_job
from dask_reduce.report.page import reporter

MAX_LOSS = 0.01
BASELINE_ROWS = 500_000
EXAMPLES = Path(__file__).parents[1] / "examples"


def predictions(train, test, target):
    """Of plain scikit-learn. Text that it cannot take as categories is numbered."""
    names = [name for name in train if name not in (target, "sample_weight")]
    both = pd.concat([train[names], test[names]], ignore_index=True)
    for name, column in both.items():
        if column.dtype.kind == "M":
            both[name] = column.astype("int64")
        elif column.dtype.kind not in "iufb":
            categories = column.astype("category")
            both[name] = categories if column.nunique() <= 255 else categories.cat.codes
    fitted, given = both[: len(train)], both[len(train) :]
    weights = train.get("sample_weight")
    if train[target].dtype.kind == "f":
        model = HistGradientBoostingRegressor(random_state=1)
        return model.fit(fitted, train[target], weights).predict(given)
    model = HistGradientBoostingClassifier(random_state=1)
    return model.fit(fitted, train[target].to_numpy(int), weights).predict_proba(given)[:, 1]


def outside_loss(raw, small, unseen, reduced_unseen, target):
    """The loss, and half its 95% bootstrap interval."""
    truth = unseen[target].to_numpy(float)
    score = r2_score if raw[target].dtype.kind == "f" else roc_auc_score
    before, after = predictions(raw, unseen, target), predictions(small, reduced_unseen, target)

    def loss(rows):
        return score(truth[rows], before[rows]) - score(truth[rows], after[rows])

    draws = np.random.default_rng(0).integers(0, len(truth), (30, len(truth)))
    return loss(slice(None)), 1.96 * np.std([*map(loss, draws)], ddof=1)


def measure(title, lake, raw, unseen, target, times, exclude=None):
    """Runs the whole job, report included, and gives its time."""
    print(f"\n{title}")
    with tempfile.TemporaryDirectory() as folder:
        start, reducer, lake = time.perf_counter(), dr.Reducer(exclude), dr.read(lake)
        written = run_job(reducer, lake, target, f"{folder}/out", False, reporter(reducer, lake))
        seconds, small = time.perf_counter() - start, pd.read_parquet(f"{folder}/out/data")
    print(f"  {seconds:.1f} s; {written.rows:,} rows, {written.columns} columns")
    print(f"  {reducer.quality_.headline}")
    fates = reducer.fates_
    eligible = [n for n in raw if fates["reason"].get(n) not in ("excluded", "identifier")]
    loss, noise = outside_loss(raw[eligible], small, unseen, reducer.transform(unseen), target)
    ratio = lake.origin.stored_bytes / written.bytes
    verdict(loss <= MAX_LOSS + noise, f"a loss of {loss:.4f} +- {noise:.4f} on unseen rows")
    verdict(ratio >= times, f"{ratio:,.1f}x smaller; the target is {times}x")
    return seconds


def real_table(title, frame, target, exclude=None):
    """A fifth of the rows is set aside, and the rest is written as pandas writes Parquet."""
    aside = np.random.default_rng(7).random(len(frame)) < 0.2
    with tempfile.TemporaryDirectory() as folder:
        frame[~aside].to_parquet(path := f"{folder}/table.parquet", index=False)
        raw, unseen = (frame[rows].dropna(subset=target) for rows in (~aside, aside))
        measure(title, path, raw, unseen, target, 10, exclude)


def flights_with_weather():
    return runpy.run_path(str(EXAMPLES / "flights_lake.py"))["flights_with_weather"]()


def flights():
    real_table("Late flights", flights_with_weather(), "late", ["arr_*", "dep_*", "air_time"])


def adult():
    if "FD_TABLES" not in os.environ:
        return print("\nadult is skipped: FD_TABLES is not set")
    frame = pd.read_csv(Path(os.environ["FD_TABLES"], "adult.csv"))
    return real_table("adult", frame.assign(income=frame["income"] == ">50K"), "income")


def regression():
    frame = flights_with_weather().drop(columns="late")
    real_table("The flights' arrival delay, once they left", frame, "arr_delay", ["a*r_time"])


def reference_lake():
    raw, unseen = table(0, BASELINE_ROWS).to_pandas(), table(1000, 200_000).to_pandas()
    dr.Reducer(baseline_rows=5000).fit(reference(), "label")  # compiles and imports
    seconds = measure("The reference lake", reference(), raw, unseen, "label", 500)
    for name, floor in floors("city", "label").items():
        ratio = seconds / floor
        verdict(ratio < 100, f"{ratio:.0f}x the floor, {name}; the target is 100x")


if __name__ == "__main__":
    run_jobs(flights, adult, regression, reference_lake)
