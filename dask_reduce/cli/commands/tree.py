"""`tree`."""

from pathlib import Path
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
    SqlDialect,
    check_dialect,
    optional_binner,
    read_data,
    repeated,
)
from dask_reduce.cli.text import print_sql
from dask_reduce.errors import OutputError, ParameterError

_PICTURES = (".png", ".svg", ".pdf")


def tree(
    data: Data,
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The class to predict.")],
    column: Columns = None,
    categorical: Annotated[
        list[str] | None, repeated("COLUMN", "Treat these numbers as categories.")
    ] = None,
    missing: Annotated[
        list[str] | None, repeated("TEXT", "Text that means no value, such as ?.")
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
    dialect: SqlDialect = None,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the tree here.")] = None,
    save: Annotated[str | None, typer.Option(metavar="FILE", help="Save it as JSON here.")] = None,
    as_json: AsJson = False,
    csv: Csv = None,
) -> None:
    """Build a C4.5 decision tree and its rules."""
    from dask_reduce.cli import display
    from dask_reduce.cli.results import tree as results
    from dask_reduce.core.dtypes import NUMBERS, Kind, choose, kind_of
    from dask_reduce.engine.dataset import Mapped
    from dask_reduce.engine.step import Blank

    if sql and as_json:
        raise ParameterError("--sql and --json each take the whole output. Give one of them.")
    if method is not None and (sql or save):
        raise ParameterError(
            "With --bin the tree tests bin numbers, so --sql and --save would give a model that is "
            "wrong for the raw data. Write the binned data first, and build the tree on that."
        )
    check_dialect(sql, dialect)
    binner = optional_binner("--bin", method, bins, option)
    _check_outputs(plot, save)
    lake = binned = read_data(data, csv)
    if missing:
        lake = binned = Mapped(lake, Blank(lake.schema, missing))
    model = dr.C45Classifier(
        confidence, min_cases, max_depth, prune=prune, categorical=categorical, columns=column
    )
    with display.progress():
        if binner is not None:
            others = [target, weights or target, *(categorical or ())]
            names = choose(lake.schema, column, tuple(Kind), without=others)
            binner.columns = [name for name in names if kind_of(lake.schema.field(name)) in NUMBERS]
            binned = binner.fit(lake, target).transform(lake)
        accuracy = model.fit(binned, target, weights).score(binned, target, weights)
    if save is not None:
        model.save(save)
    if plot is not None:
        results.draw(model, plot)
    if sql:
        print_sql(model.rules_.to_sql(dialect))
    elif as_json:
        results.show_json(model, accuracy, binner)
    else:
        if binner is not None:
            results.show_binning(lake, binner, column and [*column, target])
        results.show(model, accuracy, lines, rules)


def _check_outputs(plot: str | None, save: str | None) -> None:
    """Before a long fit, rather than after it."""
    if plot is not None and Path(plot).suffix.lower() not in _PICTURES:
        raise ParameterError(f"--plot must end in {', '.join(_PICTURES)}, not {plot!r}.")
    for path in (plot, save):
        if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
            raise OutputError(f"{path} cannot be written. Name a file in a folder that exists.")
