"""The `dask-reduce` command. The library is imported late, so that --help is quick."""

import io
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import dask_reduce as dr
from dask_reduce.cli.text import printable
from dask_reduce.core.checks import one_of
from dask_reduce.errors import ParameterError, ReduceError

_BINNERS = {
    "equal-width": "EqualWidthBinner",
    "quantile": "QuantileBinner",
    "kmeans": "KMeansBinner",
}

app = typer.Typer(
    help="Shrink datasets larger than memory: fewer columns, fewer values, fewer rows.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Data = Annotated[
    list[str],
    typer.Argument(metavar="DATA...", help="Parquet or CSV files, folders, globs or URLs."),
]
OutputFolder = Annotated[
    str, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")]
Bins = Annotated[int, typer.Option(min=1, help="Bins for each float column.")]
Columns = Annotated[list[str] | None, typer.Option(help="Only this column. May be repeated.")]
Csv = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OPTION=VALUE",
        help="For CSV: delimiter, encoding, skip_rows, names, decimal, date_format, as_text.",
    ),
]


def _patterns(help_: str) -> Any:
    return typer.Option(metavar="GLOB", help=f"{help_} May be repeated.")


@app.command()
def run(
    data: Data,
    output: OutputFolder,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="What is to be predicted.")
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Sample this many rows.")] = None,
    features: Annotated[
        int | None, typer.Option(min=1, help="Keep only the best features.")
    ] = None,
    bins: Bins = 32,
    exclude: Annotated[list[str] | None, _patterns("Columns to remove.")] = None,
    keep: Annotated[list[str] | None, _patterns("Columns to leave untouched.")] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Existing row weights.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The sample's seed.")] = 0,
    overwrite: Overwrite = False,
    csv: Csv = None,
) -> None:
    """Reduce a lake. Writes FOLDER/data/*.parquet and FOLDER/plan.json."""
    from dask_reduce.cli import display
    from dask_reduce.pipeline.jobs import run_job

    lake = _read(data, csv)
    reducer = dr.Reducer(
        exclude, keep, None, rows, seed, n_features=features, n_bins=bins, weights=weights
    )
    with display.progress():
        written = run_job(reducer, lake, target, output, overwrite)
    display.fates(reducer)
    display.sizes(lake, written, output)


@app.command()
def apply(
    plan: Annotated[Path, typer.Argument(help="A saved plan.")],
    data: Data,
    output: OutputFolder,
    overwrite: Overwrite = False,
    csv: Csv = None,
) -> None:
    """Give other data a plan's columns and values, keeping every row. Writes FOLDER/*.parquet."""
    from dask_reduce.cli import display
    from dask_reduce.pipeline.jobs import apply_job

    fitted, lake = dr.load(plan), _read(data, csv)
    with display.progress():
        written = apply_job(fitted, lake, output, overwrite)
    display.sizes(lake, written, output)


@app.command()
def profile(
    data: Data,
    column: Columns = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every statistic as JSON.")] = False,
    csv: Csv = None,
) -> None:
    """Describe each column, in one pass."""
    from dask_reduce.cli import display

    graph = dr.profile(_read(data, csv), column)
    with display.progress():
        table = graph.compute()
    (display.as_json if as_json else display.profile)(table)


@app.command()
def dependencies(
    data: Data,
    column: Columns = None,
    max_lhs: Annotated[
        int | None, typer.Option(min=0, help="The most columns on the left.")
    ] = None,
    max_error: Annotated[float, typer.Option(help="The share of rows that may disagree.")] = 0.0,
    nulls_equal: Annotated[bool, typer.Option(help="Whether null equals null.")] = True,
    discretize: Annotated[
        str | None, typer.Option(metavar="|".join(_BINNERS), help="Bin the float columns first.")
    ] = None,
    bins: Bins = 16,
    max_dependencies: Annotated[int, typer.Option(min=1, help="Stop at this many.")] = 2_000_000,
    top: Annotated[int, typer.Option(min=1, help="How many to show.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of them as JSON.")] = False,
    csv: Csv = None,
) -> None:
    """Find the minimal functional dependencies and keys. The most telling come first."""
    from dask_reduce.cli import display
    from dask_reduce.cli.dependencies import show

    lake, binner = _read(data, csv), None
    if discretize is not None:
        binner = getattr(dr, _BINNERS[one_of("--discretize", discretize, _BINNERS)])(bins)
    with display.progress():
        found = dr.discover_dependencies(
            lake, column, binner, max_lhs, max_error, nulls_equal, max_dependencies=max_dependencies
        ).ranked()
    if as_json:
        print(found.to_json())
    else:
        show(found, top)


def _read(data: list[str], csv: list[str] | None) -> "dr.Dataset":
    options: dict[str, Any] = {}
    for given in csv or ():
        name, equals, value = given.partition("=")
        if not equals:
            raise ParameterError(f"--csv takes OPTION=VALUE, not {given!r}.")
        options[name] = value
        if name == "skip_rows" and value.isdecimal():
            options[name] = int(value)
        elif name == "as_text":
            options[name] = one_of(name, value.lower(), ("true", "false")) == "true"
        elif name == "names":
            options[name] = value.split(",")
        elif name == "delimiter":
            options[name] = value.replace("\\t", "\t")
    return dr.read(data, csv=options)


def main() -> None:
    # A scheduler's SIGTERM must clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    try:
        app(prog_name="dask-reduce")
    except ReduceError as error:
        sys.exit(f"Error: {printable(str(error))}")
