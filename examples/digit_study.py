"""Handwritten digits: from pixels to 25 grid features, to 5, to one; and is that one normal?

    python examples/digit_study.py [DATA] [--label digit] [--plot digit_study.png]

DATA has a square bitmap in each row, with a column for each pixel, and the label. Without it,
this uses the 8 x 8 digits (Alpaydin and Kaynak, through UCI) that scikit-learn ships.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import dask_reduce as dr

SIDE = 5
ROW_SUMS = {f"row{i}": " + ".join(f"grid{i}_{j}" for j in range(SIDE)) for i in range(SIDE)}
LEVEL = 0.05


@dataclass
class Study:
    label: str
    #: The lazy table after each step.
    stages: dict
    grid: dr.GridFeatures
    pca: dr.PCA
    #: Normal fits of the first component, and multivariate normal fits of the row sums.
    first: object
    joint: object


def study(digits, label):
    grid = dr.GridFeatures(grid=SIDE).fit(digits, label)
    cells = grid.transform(digits)
    rows = dr.FeatureComposer(ROW_SUMS, drop=True).fit_transform(cells, label)
    pca = dr.PCA().fit(rows, label)
    scores = dr.read(pca.transform(rows), columns=["pca0", label])
    first = dr.fit_distributions(scores, by=label, families="normal").compute()
    joint = dr.fit_distributions(rows, by=label, families="multivariate_normal").compute()
    stages = {"pixels": digits, "grid": cells, "row sums": rows, "first component": scores}
    return Study(label, stages, grid, pca, first, joint)


def normality(found):
    """A row for each class."""
    tests = found.first.fits.droplevel(["column", "family"])
    limits = found.first.moments.droplevel("column")
    table = limits[["count", "mean", "mean_low", "mean_high", "std", "skew"]].join(
        tests[["chi2", "df", "p_value", "effect_size"]]
    )
    verdicts = np.where(table["p_value"] < LEVEL, "rejected", "not rejected")
    table["normal"] = np.where(table["p_value"].isna(), "untested", verdicts)
    return table.assign(row_sums_p_value=found.joint.multivariate["p_value"])


def draw_means(panel, found, stage, shape, title):
    """Each class's mean image."""
    means = dr.moments(found.stages[stage], by=found.label).compute()["mean"]
    classes = means.groupby(level=found.label, dropna=False)
    panel.suptitle(title)
    for ax, (name, image) in zip(
        panel.subplots(1, len(classes), squeeze=False)[0], classes, strict=True
    ):
        ax.imshow(image.to_numpy().reshape(shape), cmap="Greys", vmin=0, vmax=means.max())
        ax.set(xticks=[], yticks=[])
        ax.set_xlabel(name, parse_math=False)


def plot(found, table, path):
    figure = Figure(figsize=(13, 12), layout="constrained")
    pixels, cells, components, fits = figure.subfigures(4, 1, height_ratios=[1, 1, 1.8, 2.8])
    draw_means(pixels, found, "pixels", found.grid.shape_, "The mean bitmap of each class")
    draw_means(cells, found, "grid", (SIDE, SIDE), "Its mean ink in each cell, after cropping")
    components.suptitle("Principal components of the five row sums")
    left, right = components.subplots(1, 2)
    found.pca.plot_scree(left)
    found.pca.plot_loadings(right, n_components=2)
    fits.suptitle("The first component in each class, and its fitted normal")
    grid = fits.subplots(2, -(-len(table) // 2), sharex=True)
    for ax, (name, row) in zip(grid.flat, table.iterrows(), strict=False):
        found.first.plot_fit(group=name, ax=ax).get_legend().remove()
        ax.set_title(f"{ax.get_title()}\np = {row['p_value']:.2g}, effect {row['effect_size']:.2f}")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="a Parquet or CSV file, or a folder")
    parser.add_argument("--label", default="digit", help="the column that holds the class")
    parser.add_argument("--plot", default="digit_study.png")
    given = parser.parse_args()
    source = given.data or load_digits(as_frame=True).frame.rename(columns={"target": given.label})
    found = study(dr.read(source), given.label)
    table = normality(found)
    print(", ".join(f"{name}: {len(data.columns) - 1:,}" for name, data in found.stages.items()))
    print(f"The first component has {found.pca.explained_variance_ratio_[0]:.1%} of the variance.")
    print(f"\nIs it normal in each class, at the {LEVEL:.0%} level?\n{table.round(3).to_string()}")
    plot(found, table, given.plot)
    print(f"\nWrote {given.plot}")
