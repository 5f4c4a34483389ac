"""What `pca` prints."""

from dask_reduce.cli.display import print_json, print_rest, print_table
from dask_reduce.extraction.pca import PCA

_MOST_LISTED = 30
_HEAVIEST = 3


def show(fitted: PCA) -> None:
    table, loadings = fitted.variances_, fitted.loadings_

    def cells(name: str, variance: float, share: float, total: float, _: float) -> list[str]:
        heaviest = loadings[name].abs().nlargest(_HEAVIEST).index
        weights = ", ".join(f"{label} {loadings.at[label, name]:+.2f}" for label in heaviest)
        return [name, f"{variance:.6g}", f"{share:.1%}", f"{total:.1%}", weights]

    rows = (cells(*row) for row in table.head(_MOST_LISTED).itertuples())
    header = ["Component", "Variance", "Share", "Total", "Heaviest columns"]
    print_table(header, rows, (1, 2, 3))
    print_rest(len(table), _MOST_LISTED)
    how = "Exact."
    if fitted.solver_ != "exact":
        worst = max((table["error_bound"] / table["variance"])[table["variance"] > 0], default=0)
        how = f"Randomized, in {1 + fitted.n_iter_} passes; relative error at most {worst:.0e}."
    print(f"\n{fitted.n_samples_:,} rows, {len(fitted.columns_):,} columns. {how}")
    if fitted.missing_share_.any():
        print(f"Missing values filled with their column's mean: {fitted.missing_share_.mean():.2%}")


def show_json(fitted: PCA) -> None:
    loadings = fitted.loadings_.T.to_dict("records")
    print_json(fitted.variances_.assign(solver=fitted.solver_, loadings=loadings))
