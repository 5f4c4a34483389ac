"""`tree`."""

from typing import Annotated

import typer

import dask_reduce as dr
from dask_reduce.cli.options import (
    BINNERS,
    AsJson,
    BinnerOptions,
    Columns,
    Csv,
    Data,
    binner_named,
    read_data,
)
from dask_reduce.errors import ParameterError


def tree(
    data: Data,
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The class to predict.")],
    column: Columns = None,
    categorical: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Treat these numbers as categories. May be repeated."),
    ] = None,
    missing: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Text that means no value, such as ?. May be repeated."),
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="How many cases each row stands for.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option("--bin", metavar="METHOD", help=f"Bin numbers first: {', '.join(BINNERS)}."),
    ] = None,
    bins: Annotated[int | None, typer.Option(min=1, help="Bins a column, for --bin.")] = None,
    option: BinnerOptions = None,
    max_depth: Annotated[int | None, typer.Option(min=1, help="The most tests on a path.")] = None,
    min_cases: Annotated[float, typer.Option(help="The least cases in two branches.")] = 2,
    confidence: Annotated[
        float | None,
        typer.Option(help="Lower values prune more. By default 0.25, and less beyond 1,000 rows."),
    ] = None,
    prune: Annotated[bool, typer.Option(help="Whether to prune.")] = True,
    lines: Annotated[int, typer.Option(min=1, help="The most lines of the tree to show.")] = 60,
    rules: Annotated[bool, typer.Option("--rules", help="Show the rules too.")] = False,
    sql: Annotated[bool, typer.Option("--sql", help="Print only the rules, as SQL.")] = False,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the tree here.")] = None,
    save: Annotated[str | None, typer.Option(metavar="FILE", help="Save it as JSON here.")] = None,
    as_json: AsJson = False,
    csv: Csv = None,
) -> None:
    """Build a C4.5 decision tree and its rules."""
    from dask_reduce.cli import display, trees

    if sql and as_json:
        raise ParameterError("--sql and --json each take the whole output. Give one of them.")
    if method is None and (bins is not None or option):
        raise ParameterError("--bins and --option need --bin, which names the method.")
    if method is not None and (sql or save):
        raise ParameterError(
            "With --bin the tree tests bin numbers, so --sql and --save would give a model that is "
            "wrong for the raw data. Write the binned data first, and build the tree on that."
        )
    binner = None if method is None else binner_named("--bin", method, bins, option)
    trees.check_outputs(plot, save)
    lake = binned = trees.without(read_data(data, csv), missing)
    model = dr.C45Classifier(
        confidence, min_cases, max_depth, prune=prune, categorical=categorical, columns=column
    )
    with display.progress():
        if binner is not None:
            binner.set_params(columns=trees.to_bin(lake, column, target, weights, categorical))
            binned = binner.fit(lake, target).transform(lake)
        accuracy = model.fit(binned, target, weights).score(binned, target, weights)
    if save is not None:
        model.save(save)
    if plot is not None:
        trees.draw(model, plot)
    if sql:
        trees.show_sql(model)
    elif as_json:
        trees.show_json(model, accuracy, binner)
    else:
        if binner is not None:
            trees.show_binning(lake, binner, column and [*column, target])
        trees.show(model, accuracy, lines, rules)
