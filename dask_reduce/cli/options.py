"""The arguments that several commands share."""

from typing import Annotated, Any

import typer

import dask_reduce as dr
from dask_reduce.core.checks import one_of
from dask_reduce.errors import ParameterError

BINNERS = {
    "equal-width": "EqualWidthBinner",
    "quantile": "QuantileBinner",
    "kmeans": "KMeansBinner",
}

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
Target = Annotated[str | None, typer.Option(metavar="COLUMN", help="What is to be predicted.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of every random choice.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def binner_named(option: str, method: str, bins: int | None = None) -> Any:
    """The binner that the command line calls `method`. Without `bins`, it has its default."""
    binner = getattr(dr, BINNERS[one_of(option, method, BINNERS)])()
    return binner if bins is None else binner.set_params(n_bins=bins)


def read_data(data: list[str], csv: list[str] | None) -> "dr.Dataset":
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
