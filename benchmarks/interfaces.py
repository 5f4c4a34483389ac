"""Each operation through each interface, on shapes that nothing was tuned on.

python benchmarks/interfaces.py [SHAPE ...]
"""

import subprocess
import sys
import tempfile

import dask.dataframe as dd
import numpy as np
import pandas as pd
from harness import decode, timed
from lake import DATA, NUMERIC, table

import dask_reduce as dr


def base(rows):
    return table(seed=99, rows=rows).to_pandas()


def with_nulls():
    frame = base(2_000_000)
    gaps = np.random.default_rng(0).random((len(frame), len(NUMERIC))) < 0.3
    return frame.assign(**frame[NUMERIC].astype("float32").mask(gaps))


def wide():
    values = np.random.default_rng(0).normal(size=(40_000, 1000))
    return pd.DataFrame(values).add_prefix("x").assign(label=values[:, 0] > 1)


def mostly_text():
    rng, frame = np.random.default_rng(0), base(1_000_000)[["x00", "x01", "label"]]
    sizes = (3, 50, 1000, 30_000, 10**9)
    return frame.assign(**{f"t{n}": rng.integers(0, n, len(frame)).astype(str) for n in sizes})


#: Each shape's frame, and how many files it is written as.
SHAPES = {
    "small": (lambda: base(1000), 1),
    "plain": (lambda: base(2_000_000), 2),
    "nulls": (with_nulls, 8),
    "wide": (wide, 4),
    "text": (mostly_text, 4),
    "classes": (lambda: base(2_000_000).assign(label=np.arange(2_000_000) % 100), 4),
    "files": (lambda: base(1_000_000), 1000),
}
OPERATIONS = {
    "moments by class": lambda data, out: dr.moments(data, by="label").compute(),
    "quantiles": lambda data, out: dr.quantiles(data, [0.1, 0.5, 0.9]).compute(),
    "profile": lambda data, out: dr.profile(data).compute(),
    "rank_features": lambda data, out: dr.rank_features(data, "label").compute(),
    "PCA.fit": lambda data, out: dr.PCA(2).fit(data, "label"),
    "KMeansBinner.fit": lambda data, out: dr.KMeansBinner().fit(data, "label"),
    "bin and write": lambda data, out: dr.write_parquet(
        dr.QuantileBinner().fit_transform(data, "label"), out, True
    ),
    "sample and write": lambda data, out: dr.write_parquet(
        dr.stratified_sample(data, "label", 500), out, True
    ),
    "Reducer": lambda data, out: dr.write_parquet(
        dr.Reducer(max_loss=None, n_rows=500).fit(data, "label").reduce(data), out, True
    ),
}


def lake_of(shape):
    folder, (make, files) = DATA / shape, SHAPES[shape]
    if not folder.exists():
        dr.write_parquet(dd.from_pandas(make(), npartitions=files), folder)
    return folder


def report(shape, out):
    lake = lake_of(shape)
    frame = dr.read(lake).compute()
    floor, _ = timed(lambda: decode(lake, list(frame), False), runs=2)
    print(f"\n{shape}: {frame.shape[0]:,} x {frame.shape[1]:,}; decoding takes {floor:.3f} s")
    print(f"  {'':20}{'path':>8}{'Dask':>8}{'pandas':>8}")
    for name, operation in OPERATIONS.items():
        inputs = (lake, dd.read_parquet(lake), frame)
        times = [timed(lambda d=data, f=operation: f(d, out), runs=1)[0] for data in inputs]
        print(f"  {name:20}" + "".join(f"{seconds:8.3f}" for seconds in times), flush=True)
    command = [
        sys.executable,
        "-m",
        "dask_reduce",
        "run",
        lake,
        "--target",
        "label",
        "--rows",
        "500",
    ]
    command += ["--max-loss", "none", "--output", f"{out}-{shape}", "--overwrite"]
    seconds, _ = timed(lambda: subprocess.run(command, check=True, capture_output=True), runs=1)
    print(f"  {'dask-reduce run':20}{seconds:8.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for each in sys.argv[1:] or SHAPES:
            report(each, f"{scratch}/out")
