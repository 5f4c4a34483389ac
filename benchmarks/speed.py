"""Our time, the peers' and the decode floor on the reference lake, with each result's error.

python benchmarks/speed.py [JOB ...]
"""

import functools
import tempfile

import ckwrap
import dask.dataframe as dd
import dask_ml.decomposition
import duckdb
import numpy as np
import polars as pl
from harness import Job, floors, run_jobs, verdict
from lake import COUNTS, NUMERIC, reference
from sklearn.decomposition import PCA
from sklearn.preprocessing import KBinsDiscretizer

import dask_reduce as dr

LAKE = reference()
FILES = f"{LAKE}/*.parquet"
Q = np.arange(1, 16) / 16
ENGINES = ("in-memory", "streaming")


def matrix():
    return pl.read_parquet(FILES, columns=NUMERIC).to_numpy()


def column(name):
    return pl.read_parquet(FILES, columns=[name])[name].to_numpy()


@functools.cache
def ordered():
    return np.sort(matrix(), axis=0)


def with_polars(job, query, error=None, note=""):
    """Polars has two engines; each is timed."""
    names = [f"Polars, {engine}{note}" for engine in ENGINES]
    for name, engine in zip(names, ENGINES, strict=True):
        job.run(name, lambda engine=engine: query.collect(engine=engine), error)
    return names


def polars_statistics(*methods):
    return [getattr(pl.col(NUMERIC), method)().name.suffix(f"_{method}") for method in methods]


ALL_MOMENTS = polars_statistics(
    "count", "null_count", "mean", "var", "skew", "kurtosis", "min", "max"
)


def relative_error(what, truth):
    return lambda found: (
        f"{what} error {np.abs(np.asarray(found, float).ravel() / truth - 1).max():.0e}"
    )


def polars_variances(frame):
    return frame.select(f"{name}_var" for name in NUMERIC).to_numpy()


def moments():
    floor = floors()
    error = relative_error("variance", ordered().var(axis=0, ddof=1))
    job = Job("moments", error)
    job.run("dask_reduce", lambda: dr.moments(LAKE, NUMERIC).compute()["var"])
    lazy = pl.scan_parquet(FILES)
    with_polars(job, lazy.select(ALL_MOMENTS), lambda r: error(polars_variances(r)))
    with_polars(job, lazy.select(pl.col(NUMERIC).var()), note=", variance only")
    variances = ", ".join(f"var_samp({name})" for name in NUMERIC)
    job.run(
        "DuckDB, variance only", lambda: duckdb.sql(f"select {variances} from '{FILES}'").fetchall()
    )
    job.near(1.5, floor)


def moments_by_class():
    values, label = matrix(), column("label")
    truth = np.concatenate([values[label == c].var(axis=0, ddof=1) for c in (0, 1)])
    error = relative_error("variance", truth)
    job = Job("moments by class", lambda r: error(polars_variances(r.sort("label"))))
    job.run("dask_reduce", lambda: dr.moments(LAKE, NUMERIC, by="label").compute()["var"], error)
    groups = pl.scan_parquet(FILES).group_by("label")
    peers = with_polars(job, groups.agg(ALL_MOMENTS))
    with_polars(job, groups.agg(polars_statistics("mean", "var")), note=", mean and variance")
    job.faster(2, *peers)


def rank_error(found, q=Q):
    worst = 0
    for values, estimates in zip(ordered().T, np.asarray(found, float).T, strict=True):
        low, high = (
            values.searchsorted(estimates, side) / len(values) for side in ("left", "right")
        )
        worst = max(worst, (low - q).max(), (q - high).max())
    return f"rank error {worst:.5f}"


def quantiles():
    job = Job("15 quantiles", rank_error)
    job.run("dask_reduce", lambda: dr.quantiles(LAKE, Q, NUMERIC).compute())
    job.run("dask_reduce, exact", lambda: dr.quantiles(LAKE, Q, NUMERIC, exact=True).compute())
    query = pl.scan_parquet(FILES).select(pl.col(NUMERIC).quantile(Q.tolist(), "linear"))
    job.faster(2, *with_polars(job, query, lambda r: rank_error(np.transpose(r.row(0)))))


def profile():
    q = np.array([0.01, 0.25, 0.5, 0.75, 0.99])
    distinct = relative_error("distinct", (np.diff(ordered(), axis=0) != 0).sum(axis=0) + 1)

    def our_error(table):
        rows = table.loc[NUMERIC]
        found = rows[[f"{share:.0%}" for share in q]].T
        return f"{rank_error(found, q)}, {distinct(rows['distinct'])}"

    def polars_error(row):
        counts = row.select(f"{name}_distinct" for name in NUMERIC)
        return f"{rank_error(np.transpose(row.select(NUMERIC).row(0)), q)}, {distinct(counts)}"

    job = Job("profile")
    job.run("dask_reduce", lambda: dr.profile(LAKE).compute(), our_error)
    # Polars is spared the top values of the floats, which would take it many times longer.
    tops = [
        pl.col(name).value_counts(sort=True).head(5).implode().alias(f"{name}_top")
        for name in [*COUNTS, "city", "label"]
    ]
    query = pl.scan_parquet(FILES).select(
        *ALL_MOMENTS,
        *tops,
        pl.col(NUMERIC).quantile(q.tolist(), "linear"),
        pl.all().approx_n_unique().name.suffix("_distinct"),
    )
    job.faster(2, *with_polars(job, query, polars_error))


def pca():
    error = relative_error("eigenvalue", np.linalg.eigvalsh(np.cov(matrix().T))[::-1])
    job = Job("PCA.fit", lambda fitted: error(fitted.explained_variance_))
    job.run("dask_reduce", lambda: dr.PCA(columns=NUMERIC).fit(LAKE))
    job.run("Polars, then scikit-learn", lambda: PCA().fit(matrix()))

    def dask_ml_pca():
        frame = dd.read_parquet(LAKE, columns=NUMERIC).astype(float)
        array = frame.optimize().to_dask_array(lengths=True)
        return dask_ml.decomposition.PCA(svd_solver="full").fit(array)

    job.run("dask-ml", dask_ml_pca)
    job.faster(2.5, "Polars, then scikit-learn")
    job.faster(20, "dask-ml")


def squared_error(values, cuts):
    return sum(
        part.var() * len(part) for part in np.split(values, values.searchsorted(cuts)) if len(part)
    )


def kmeans():
    # The optimum is slow to find, so the error is measured on one column of each shape.
    checked, best = [0, 1, 2, 3, 29], []
    for values in ordered().T[checked]:
        distinct, counts = np.unique(values, return_counts=True)
        labels = ckwrap.ckmeans(distinct.astype(float), 16, weights=counts.astype(float)).labels
        best.append(squared_error(values, distinct[1:][np.diff(labels) > 0]))

    def error(cuts):
        found = [squared_error(ordered()[:, i], cuts[i]) for i in checked]
        return f"{max(np.divide(found, best)) - 1:.4%} above the least squared error"

    job = Job("KMeansBinner.fit, 16 bins", error)
    job.run(
        "dask_reduce", lambda: list(dr.KMeansBinner(16, columns=NUMERIC).fit(LAKE).cuts_.values())
    )
    peer = KBinsDiscretizer(16, strategy="kmeans", encode="ordinal", random_state=0)
    name = "Polars, then scikit-learn (200,000 rows)"
    job.run(name, lambda: [edges[1:-1] for edges in peer.fit(matrix()).bin_edges_])
    job.faster(8, name)


def main_job():
    from dask_reduce.io.parquet import ParquetPart

    floor, reads, read = floors("city", "label"), [], ParquetPart.read
    with tempfile.TemporaryDirectory() as folder:

        def work():
            small = dr.Reducer(max_loss=None, n_rows=100_000).fit(LAKE, "label").reduce(LAKE)
            return dr.write_parquet(small, f"{folder}/out", overwrite=True)

        job = Job(
            "Reducer: fit, reduce and write", lambda w: f"{w.rows:,} rows, {w.bytes / 1e6:.1f} MB"
        )
        job.run("dask_reduce", work)
        ParquetPart.read = lambda *args: reads.append(1) or read(*args)
        work()
        ParquetPart.read = read
    job.near(8, floor)
    passes = len(reads) / dr.read(LAKE).npartitions
    verdict(passes <= 4, f"{passes:g} passes; the target is 4")


if __name__ == "__main__":
    run_jobs(moments, moments_by_class, quantiles, profile, pca, kmeans, main_job)
