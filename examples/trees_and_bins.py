"""How each way of binning changes a C4.5 tree's size and cross-validated accuracy.

    python examples/trees_and_bins.py [DATA --target COLUMN] [--folds 10] [--plot trees.png]

Without DATA it uses the wine table (Forina et al.) that scikit-learn ships. Each binner is fitted
on the training folds only. A large table is cut to a random sample of --rows rows.
"""

import argparse

import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_wine
from sklearn.model_selection import StratifiedKFold

import dask_reduce as dr
from dask_reduce.cli.options import BINNERS, binner_named

RAW = "raw values"


def measure(method, train, test, target):
    if method != RAW:
        binner = binner_named("method", method)
        if "random_state" in binner.get_params():
            binner.set_params(random_state=0)
        binner.fit(train, target)
        train, test = binner.transform(train), binner.transform(test)
    tree = dr.C45Classifier().fit(train, target)
    return {
        "method": method,
        "values a column": train.drop(columns=target).nunique().mean(),
        "leaves": tree.n_leaves_,
        "nodes": tree.n_nodes_,
        "accuracy %": 100 * tree.score(test, target),
    }


def compare(frame, target, folds):
    splits = StratifiedKFold(folds, shuffle=True, random_state=0).split(frame, frame[target])
    runs = pd.DataFrame(
        measure(method, frame.iloc[train], frame.iloc[test], target)
        for train, test in splits
        for method in (RAW, *BINNERS)
    ).groupby("method", sort=False)
    return runs.mean().assign(**{"standard error": runs["accuracy %"].sem()})


def plot(results, path):
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(results)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    left.barh(results.index, results["leaves"])
    left.set(title="Leaves")
    left.invert_yaxis()
    right.errorbar(results["accuracy %"], results.index, xerr=results["standard error"], fmt="o")
    right.axvline(results.loc[RAW, "accuracy %"], color="grey", linestyle="--")
    right.set(title="Cross-validated accuracy, %")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="a Parquet or CSV file, or a folder")
    parser.add_argument("--target", help="by default, the last column")
    parser.add_argument("--folds", type=int, default=10)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--plot", default="trees.png")
    given = parser.parse_args()
    table = dr.read(given.data or load_wine(as_frame=True).frame)
    target = given.target or table.columns[-1]
    if table.num_rows > given.rows:
        table = dr.stratified_sample(table, target, n=given.rows, random_state=0)
    frame = table.compute().dropna(subset=target)
    results = compare(frame, target, given.folds)
    print(
        f"Means over {given.folds} folds of {len(frame):,} rows:\n\n{results.round(1).to_string()}"
    )
    plot(results, given.plot)
