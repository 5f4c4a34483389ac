"""The main job's rival: a uniform sample of the raw rows, saved as Parquet with Zstandard.

This shares no code with dask_reduce, so its learning curve is trained once and kept in BENCH_DATA.
"""

import hashlib
import itertools
from dataclasses import dataclass
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
from lake import DATA
from loss_check import Model, Table, losses, train, zstandard_size
from sklearn.isotonic import isotonic_regression

STEP = 2**0.5  # between the sizes of the learning curve
MIN_ROWS = 200
MAX_DRAWS = 3
ROWS_PER_SIZE = 150_000  # a size gets as many draws as fit in this, and at least one
LAST_SHARE = 3  # the curve ends at the first size that loses so many times a limit
SOURCES = ("clicks.py", "loss_cases.py", "loss_check.py", "loss_rival.py")


def sample(table, rows, draw=0):
    """In the input's order, without the excluded columns. The samples of one draw are nested."""
    raw = table.raw
    chosen = np.random.default_rng([12, draw]).permutation(len(raw))[:rows]
    return raw.iloc[np.sort(chosen)].drop(columns=table.excluded(raw))


def learning_curve(table, by):
    """Sizes in rising order, their numbers of draws, and each mean loss as a share of its limit."""
    points = []
    for step in itertools.count(1):
        rows = round(len(table.raw) / STEP**step)
        draws = int(np.clip(ROWS_PER_SIZE // rows, 1, MAX_DRAWS))
        found = [losses(table, sample(table, rows, n), table.unseen, by) for n in range(draws)]
        shares = np.mean([[loss.share for loss in each] for each in found], axis=0)
        points.append((rows, draws, shares))
        if shares.max() > LAST_SHARE or rows < STEP * MIN_ROWS:
            return map(np.array, zip(*reversed(points), strict=True))


@dataclass
class Rival:
    """The learning curve of uniform samples, whose last point is the whole table."""

    table: Table
    rows: np.ndarray
    shares: np.ndarray  # the worst loss as a share of its limit; it falls to 0

    def rows_for(self, share):
        """The fewest rows on the curve that lose at most `share`, interpolated in log(rows)."""
        share = max(share, 0)
        enough = np.argmax(self.shares <= share)
        if enough == 0:
            return int(self.rows[0])
        pair = [enough, enough - 1]
        return round(np.exp(np.interp(share, self.shares[pair], np.log(self.rows[pair]))))

    def stored_bytes(self, rows):
        """Without pandas' metadata or the unused levels of a category, which would pad the file."""
        data = pa.Table.from_pandas(sample(self.table, rows), preserve_index=False)
        columns = [
            column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
            for column in data.columns
        ]
        return zstandard_size(pa.table(columns, data.column_names))

    def training_seconds(self, rows):
        """Never cached, since a time depends on the machine's load."""
        return train(self.table, sample(self.table, rows), self.table.unseen).seconds


def cache_path(name, table):
    """The digest covers the checking code and the unseen rows, which follow the seed and scale."""
    digest = hashlib.sha256(lightgbm.__version__.encode())
    for source in SOURCES:
        digest.update(Path(__file__).with_name(source).read_bytes())
    digest.update(pd.util.hash_pandas_object(table.unseen).to_numpy().tobytes())
    return DATA / "rivals" / f"{name}-{len(table.raw)}-{digest.hexdigest()[:16]}.npz"


def rival_of(name, table, by=None):
    """The table's rival. This also gives the table its cached baseline."""
    path = cache_path(name, table)
    if not path.exists():
        rows, draws, shares = learning_curve(table, by)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, rows=rows, draws=draws, shares=shares, **vars(table.baseline))
        partial.replace(path)
    with np.load(path) as saved:
        table.baseline = Model(saved["predictions"], float(saved["seconds"]))
        # Each loss is smoothed before the worst is taken, as a maximum of noisy values is too high.
        fits = [
            isotonic_regression(shares, sample_weight=saved["draws"], y_min=0, increasing=False)
            for shares in saved["shares"].T
        ]
        rows = np.append(saved["rows"], len(table.raw))
    return Rival(table, rows, np.append(np.max(fits, axis=0), 0))
