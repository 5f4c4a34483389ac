"""The samplers against Polars, DuckDB and pandas on the reference lake, and their memory.

python benchmarks/rows.py [JOB ...]
"""

import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
from harness import Job, run_jobs, verdict
from lake import reference
from memory import peak_megabytes

import dask_reduce as dr

LAKE = reference()
FILES = f"{LAKE}/*.parquet"
ROWS, N = 8_000_000, 100_000


def compare(title, ours, with_pandas, peers, size=len):
    """Every way gives an exact-size sample with all columns, in memory."""
    job = Job(title, lambda result: f"{size(result):,} rows")
    job.run("dask_reduce", ours)
    for name, work in peers.items():
        job.run(name, work)
    job.run("pandas", lambda: with_pandas(pd.read_parquet(LAKE)))
    job.faster(1, *peers)
    job.faster(4, "pandas")


def by_row_numbers(columns, choose):
    """Polars choosing row numbers from some columns, then fetching them with either engine."""

    def rows():
        return choose(pl.scan_parquet(FILES).with_row_index().select("index", *columns).collect())

    def streamed():
        wanted = pl.col("index").is_in(pl.Series(rows(), dtype=pl.UInt32).implode())
        query = pl.scan_parquet(FILES).with_row_index().filter(wanted).drop("index")
        return query.collect(engine="streaming")

    return {
        "Polars, row numbers then gather": lambda: pl.read_parquet(FILES)[np.sort(rows())],
        "Polars, row numbers then stream": streamed,
    }


def in_duckdb(clauses):
    return lambda: duckdb.sql(f"select * from '{FILES}' {clauses}").to_arrow_table()


def random():
    peers = {
        "Polars, sample": lambda: pl.read_parquet(FILES).sample(N),
        **by_row_numbers([], lambda frame: frame["index"].sample(N)),
        "DuckDB, reservoir": in_duckdb(f"using sample reservoir({N} rows)"),
    }
    compare(
        "random_sample", lambda: dr.random_sample(LAKE, N).compute(), lambda f: f.sample(N), peers
    )


def replacement():
    compare(
        "random_sample, with replacement",
        lambda: dr.random_sample(LAKE, N, replace=True).compute(),
        lambda frame: frame.sample(N, replace=True),
        {"Polars, sample": lambda: pl.read_parquet(FILES).sample(N, with_replacement=True)},
    )


def weighted():
    def choose(frame):
        times = np.random.default_rng().standard_exponential(ROWS) / frame["x01"].to_numpy()
        return np.argpartition(times, N)[:N]

    compare(
        "random_sample, weighted",
        lambda: dr.random_sample(LAKE, N, weights="x01").compute(),
        lambda frame: frame.iloc[choose(frame)],  # its own sample refuses such uneven weights
        by_row_numbers(["x01"], choose)
        | {"DuckDB, top n": in_duckdb(f"order by -ln(random()) / x01 limit {N}")},
    )


def systematic():
    step = ROWS // N
    query = pl.scan_parquet(FILES).gather_every(step)
    numbered = f"read_parquet('{FILES}', file_row_number=true)"
    peers = {
        "Polars, in-memory": lambda: query.collect(engine="in-memory"),
        "Polars, streaming": lambda: query.collect(engine="streaming"),
        # Right only because the step divides each file's rows.
        "DuckDB": lambda: duckdb.sql(
            f"select * from {numbered} where file_row_number % {step} = 0"
        ).to_arrow_table(),
    }
    compare(
        "systematic_sample",
        lambda: dr.systematic_sample(LAKE, step).compute(),
        lambda frame: frame.iloc[::step].copy(),
        peers,
    )


def stratified():
    def choose(frame):
        drawn = frame.group_by("label").agg(pl.col("index").sample(fraction=N / ROWS))
        return drawn["index"].explode().drop_nulls()

    compare(
        "stratified_sample",
        lambda: dr.stratified_sample(LAKE, "label", N).compute(),
        lambda frame: frame.groupby("label").sample(frac=N / ROWS),
        by_row_numbers(["label"], choose),
    )


def many_strata():
    """Strata this small need quotas: rounding each one's share would not give the size."""
    by = ["city", "x02"]

    def choose(frame):
        groups = frame.group_by(by).agg("index", size=pl.len().cast(pl.Int64))
        ends = pl.col("size").cum_sum() * N // ROWS
        drawn = groups.select(pl.col("index").list.sample(ends - ends.shift(fill_value=0)))
        return drawn["index"].explode().drop_nulls()

    def with_pandas(frame):
        shuffled = frame[by].sample(frac=1)
        return frame.loc[shuffled.sort_values(by).index[:: ROWS // N]]

    compare(
        "stratified_sample, about 200,000 strata",
        lambda: dr.stratified_sample(LAKE, by, N).compute(),
        with_pandas,
        by_row_numbers(by, choose),
    )


def inverse():
    count = 20_000

    def choose(frame):
        order = np.random.default_rng().choice(ROWS, 10 * count, replace=False)
        return order[: np.flatnonzero(frame["label"].to_numpy()[order])[count - 1] + 1]

    compare(
        "inverse_sample",
        lambda: dr.inverse_sample(LAKE, "label", {1: count}).compute(),
        lambda frame: frame.iloc[choose(frame)],
        by_row_numbers(["label"], choose),
    )


def split():
    def held_out():
        mask = np.zeros(ROWS, bool)
        mask[np.random.default_rng().choice(ROWS, ROWS // 4, replace=False)] = True
        return mask

    def with_polars():
        frame, mask = pl.read_parquet(FILES), held_out()
        return frame.filter(~mask), frame.filter(mask)

    def with_pandas(frame):
        mask = held_out()
        return frame[~mask], frame[mask]

    compare(
        "train_test_split, both parts",
        lambda: [part.to_arrow() for part in dr.train_test_split(LAKE)],
        with_pandas,
        {"Polars, mask": with_polars},
        lambda parts: len(parts[1]),
    )


HALVES = {
    "random": "dr.random_sample(lake, frac=0.5)",
    "systematic": "dr.systematic_sample(lake, 2)",
    "weighted": "dr.random_sample(lake, frac=0.5, weights='x01')",
    "replacement": "dr.random_sample(lake, frac=0.5, replace=True)",
    "stratified": "dr.stratified_sample(lake, 'label', frac=0.5)",
    "many strata": "dr.stratified_sample(lake, ['city', 'n4'], frac=0.5)",
}


def memory(names=HALVES):
    print("\nPeak memory, writing half of ten times the lake; the target is under 1,000 MB")
    with tempfile.TemporaryDirectory() as folder:
        larger, out = Path(folder, "larger"), Path(folder, "out")
        larger.mkdir()
        for copy in range(10):
            for file in LAKE.glob("*.parquet"):
                (larger / f"{copy}-{file.name}").symlink_to(file)
        for name in names:
            job = f"assert dr.write_parquet({HALVES[name]}, out, True).rows == {5 * ROWS}"
            peak = peak_megabytes(job, larger, out)
            verdict(peak < 1000, f"{name:20}{peak:6.0f} MB")


if __name__ == "__main__":
    # Memory comes first: a child's peak counts from its parent's size.
    run_jobs(
        memory, random, replacement, weighted, systematic, stratified, many_strata, inverse, split
    )
