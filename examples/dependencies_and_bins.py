"""How binning changes the dependencies that a table shows.

    python examples/dependencies_and_bins.py [DATA] [--columns 12] [--plot dependencies.png]

Without DATA it uses the Wisconsin diagnostic breast cancer table (Wolberg, Street and
Mangasarian) that scikit-learn ships.
"""

import argparse

import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer

import dask_reduce as dr

BINNERS = {"equal width": dr.EqualWidthBinner, "k-means": dr.KMeansBinner}
BIN_COUNTS = [5, 10, 20, 50, 100]


def compare(data):
    rows = []
    for method, binner in BINNERS.items():
        for bins in BIN_COUNTS:
            found = dr.discover_dependencies(data, discretize=binner(bins))
            revealed = sum(not dependency.holds_on_raw for dependency in found)
            size = sum(len(dependency.lhs) for dependency in found) / max(len(found), 1)
            measures = {
                "all": len(found),
                "only when binned": revealed,
                "left side": round(size, 1),
            }
            rows.append({"method": method, "bins": bins} | measures)
    return pd.DataFrame(rows).pivot(index="bins", columns="method")


def plot(counts, raw, path):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.axhline(raw, color="grey", linestyle="--", label="raw values")
    titles = {"all": "Minimal dependencies", "left side": "Mean columns on the left side"}
    for axes, (measure, title) in zip((left, right), titles.items(), strict=True):
        for method in BINNERS:
            axes.plot(counts[measure, method], marker="o", label=method)
        axes.set(title=title, xlabel="Bins for each float column", xscale="log")
        axes.set_xticks(BIN_COUNTS, map(str, BIN_COUNTS))
    left.legend()
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="a Parquet or CSV file, or a folder")
    parser.add_argument("--columns", type=int, default=12, help="use this many of the first")
    parser.add_argument("--plot", default="dependencies.png")
    given = parser.parse_args()
    table = dr.read(given.data or load_breast_cancer(as_frame=True).frame)
    table = dr.read(table, columns=table.columns[: given.columns])
    raw, counts = len(dr.discover_dependencies(table)), compare(table)
    print(f"{raw} minimal dependencies on the raw values. When binned:\n\n{counts}")
    plot(counts, raw, given.plot)
