"""Every binner on the reference lake.

python benchmarks/values.py [JOB ...]
"""

import numpy as np
import pandas as pd
from harness import Job, floors, run_jobs
from lake import NUMERIC, reference
from sklearn.preprocessing import KBinsDiscretizer

import dask_reduce as dr

LAKE = reference()
BY_COLUMN = [
    dr.EqualWidthBinner(),
    dr.QuantileBinner(),
    dr.KMeansBinner(),
    dr.KMeansBinner("auto"),
    dr.OptimalBinner(),
    dr.OptimalBinner(centre="mode"),
    dr.OptimalBinner(algorithm="greedy"),
    dr.CloudBinner(),
    dr.FixedBinner([0, 10, 50]),
    dr.Rounder(),
    dr.MDLPBinner(),
    dr.GainRatioBinner(),
    dr.ChiMergeBinner(),
    dr.CAIMBinner(),
]


def fits(binners, times, error):
    floor = floors()
    for binner in binners:
        job = Job(f"{binner!r}.fit", error)
        job.run("dask_reduce", lambda b=binner: b.fit(LAKE, "label"))
        job.near(times, floor)


def intervals(binner):
    return f"{sum(len(cuts) + 1 for cuts in binner.cuts_.values())} intervals"


def by_column():
    fits(BY_COLUMN, 3, intervals)


def whole_table():
    binners = [dr.BMICBinner(), dr.FishSwarmBinner()]
    fits(binners, 30, lambda fitted: f"{intervals(fitted)}, {fitted.consistency_}")


def mdlp():
    from optbinning import MDLP

    def peer(frame):
        label = frame["label"].to_numpy()
        return [MDLP().fit(frame[name], label).splits for name in NUMERIC]

    def cuts(found):
        return f"{sum(map(len, found))} cuts"

    columns = [*NUMERIC, "label"]
    job = Job("MDLP of the lake", cuts)
    job.run("dask_reduce", lambda: dr.MDLPBinner().fit(LAKE, "label").cuts_.values())
    job.run("optbinning", lambda: peer(pd.read_parquet(LAKE, columns=columns)), warm=False)
    job.faster(20, "optbinning")
    frame = pd.read_parquet(min(LAKE.glob("*.parquet")), columns=columns)
    job = Job(f"MDLP of {len(frame):,} rows in memory", cuts)
    job.run("dask_reduce", lambda: dr.MDLPBinner().fit(frame, "label").cuts_.values())
    job.run("optbinning", lambda: peer(frame))
    job.faster(20, "optbinning")


def transform():
    frame = pd.read_parquet(LAKE, columns=NUMERIC)
    ours = dr.QuantileBinner().fit(frame)
    peer = KBinsDiscretizer(16, encode="ordinal", strategy="uniform").fit(frame[:1000])
    peer.bin_edges_ = [np.r_[-np.inf, cuts, np.inf] for cuts in ours.cuts_.values()]
    job = Job("transform of a pandas frame", lambda codes: f"sum {np.asarray(codes).sum():,.0f}")
    job.run("dask_reduce", lambda: ours.transform(frame))
    job.run("scikit-learn", lambda: peer.transform(frame))
    job.faster(5, "scikit-learn")


if __name__ == "__main__":
    run_jobs(by_column, whole_table, mdlp, transform)
