"""The reference lake: 8 million rows in 16 Snappy files, 1.3 GB."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FLOATS = [f"x{i:02d}" for i in range(24)]
COUNTS = [f"n{i}" for i in range(6)]
NUMERIC = FLOATS + COUNTS
ROWS_PER_FILE = 500_000
FILES = 16
DATA = Path(os.environ.get("BENCH_DATA", Path(__file__).parent / "data")).resolve()


def table(seed, rows=ROWS_PER_FILE):
    """24 correlated floats of four shapes, 6 counts, a 300-value text column and a label."""
    loadings = np.random.default_rng(0).normal(size=(len(FLOATS), 6))
    rng = np.random.default_rng([1, seed])
    factors = rng.normal(size=(6, rows))
    columns = {}
    for i, name in enumerate(FLOATS):
        z = loadings[i] @ factors + rng.normal(size=rows)
        z /= np.sqrt(1 + loadings[i] @ loadings[i])
        if i % 4 == 0:
            columns[name] = 10 * i + (1 + i) * z
        elif i % 4 == 1:
            columns[name] = np.exp(z)
        elif i % 4 == 2:
            columns[name] = np.round(50 + 10 * z, 1)
        else:
            columns[name] = z + 6 * (rng.random(rows) < 0.4)
    for i, name in enumerate(COUNTS):
        columns[name] = rng.poisson(3.0 ** (i / 1.5) * np.exp(0.3 * factors[i]))
    cities = pa.array([f"city_{i:03d}" for i in range(300)])
    columns["city"] = cities.take(rng.integers(0, 300, rows))
    signal = factors[0] - 0.7 * factors[1] + 0.5 * factors[2] * factors[3]
    columns["label"] = (signal + rng.logistic(size=rows) > 2).astype(np.int64)
    return pa.table(columns)


def ensure(folder, files=FILES):
    """Write whichever of the lake's files are not in `folder` yet, and return the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(files):
        path = folder / f"part-{i:03d}.parquet"
        if not path.exists():
            partial = folder / "_partial"
            pq.write_table(table(i), partial, compression="snappy")
            partial.rename(path)
    return folder


def reference():
    """The reference lake, generated on first use. BENCH_DATA moves it."""
    return ensure(DATA / "reference")
