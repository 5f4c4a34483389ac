"""What `tree` prints and draws."""

import bisect
from typing import Any

from dask_reduce.cli.display import brief, print_json, print_table
from dask_reduce.engine.dataset import Dataset, first_rows
from dask_reduce.engine.sources import read
from dask_reduce.errors import OutputError, first_line
from dask_reduce.terminal import printable
from dask_reduce.tree.c45 import C45Classifier

_FIRST_ROWS = 5
_MOST_COLUMNS = 16
_MOST_CUTS = 15


def show_binning(lake: Dataset, binner: Any, columns: list[str] | None) -> None:
    before = first_rows(read(lake, columns and list(dict.fromkeys(columns))), _FIRST_ROWS)
    names = before.column_names
    names = names if len(names) <= _MOST_COLUMNS else [*names[: _MOST_COLUMNS - 1], names[-1]]
    for title, table in (("before", before), ("after", binner.transform(before))):
        print(f"The first rows {title} binning:")
        rows = [
            ["" if value is None else brief(value) for value in row.values()]
            for row in table.select(names).to_pylist()
        ]
        print_table(names, rows, range(len(names)))
        print()
    rows = [[name, f"{len(cuts) + 1}", _listed(cuts)] for name, cuts in _cuts(binner).items()]
    if rows:
        print("The tree tests bin numbers. Bin 0 is below the first cut:")
        print_table(["Column", "Bins", "Cuts"], rows, (1,))
        print()


def _listed(cuts: list[Any]) -> str:
    return ", ".join(map(brief, cuts[:_MOST_CUTS])) + ", ..." * (len(cuts) > _MOST_CUTS)


def _cuts(binner: Any) -> dict[str, list[Any]]:
    """What the bin numbers stand for, if the tree tests any."""
    coded = binner is not None and binner.output == "code"
    return {name: cuts.tolist() for name, cuts in binner.cuts_.items()} if coded else {}


def show(model: C45Classifier, accuracy: float, most: int, rules: bool) -> None:
    depths = range(1, min(model.depth_, most) + 1)
    depth = bisect.bisect(depths, most - 1, key=lambda depth: model.to_text(depth).count("\n"))
    lines = model.to_text(max(depth, 1)).split("\n")[:most]
    print("\n".join(lines))
    if len(lines) < model.n_nodes_ - 1:
        print(f"({len(lines):,} of {model.n_nodes_ - 1:,} lines; --lines shows more)")
    print(f"\nLeaves: {model.n_leaves_:,}. Nodes: {model.n_nodes_:,}. Depth: {model.depth_:,}.")
    print(f"Accuracy on the training rows: {accuracy:.2%}")
    if model.skipped_columns_:
        print(f"Too many categories to test: {printable(', '.join(model.skipped_columns_))}")
    if rules:
        print(f"\n{model.rules_}")


def show_json(model: C45Classifier, accuracy: float, binner: Any) -> None:
    importances = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    result = {
        "leaves": model.n_leaves_,
        "nodes": model.n_nodes_,
        "depth": model.depth_,
        "training_accuracy": accuracy,
        "importances": {name: importances[name] for name in model.columns_},
        "skipped_columns": model.skipped_columns_,
        "cuts": _cuts(binner),
        "tree": model.to_text().split("\n"),
        "rules": str(model.rules_).split("\n"),
    }
    print_json(result)


def draw(model: C45Classifier, path: str) -> None:
    from matplotlib import pyplot  # slow to import

    figure = model.plot_tree().figure
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise OutputError(f"{path} cannot be written ({first_line(error)}).") from error
    finally:
        pyplot.close(figure)
