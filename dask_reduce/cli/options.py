"""The arguments that several commands share."""

import inspect
import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import dask_reduce as dr
from dask_reduce.core.checks import one_of
from dask_reduce.errors import ParameterError

#: The binners that need no argument.
BINNERS = {
    "equal-width": "EqualWidthBinner",
    "quantile": "QuantileBinner",
    "kmeans": "KMeansBinner",
    "optimal": "OptimalBinner",
    "cloud": "CloudBinner",
    "round": "Rounder",
    "mdlp": "MDLPBinner",
    "gain-ratio": "GainRatioBinner",
    "chimerge": "ChiMergeBinner",
    "caim": "CAIMBinner",
    "bmic": "BMICBinner",
    "fish-swarm": "FishSwarmBinner",
}
_METHODS = {**BINNERS, "fixed": "FixedBinner"}

Data = Annotated[
    list[str],
    typer.Argument(metavar="DATA...", help="Parquet or CSV files, folders, globs or URLs."),
]
OutputFolder = Annotated[
    str, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")]
Bins = Annotated[int | None, typer.Option(min=1, help="Bins for each float column.")]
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
BinnerOptions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE",
        help="Any other argument of the binner, as JSON or text: places=2, cuts=[18,65].",
    ),
]


def method_option(more: str) -> Any:
    return typer.Option(metavar="METHOD", help=f"One of {', '.join(_METHODS)}. {more}")


def binner_named(
    option: str,
    method: str,
    bins: Any = None,
    given: list[str] | None = None,
    lenient: bool = False,
) -> Any:
    """The binner that the command line calls `method`, with the `given` NAME=VALUE arguments.

    If `lenient`, those that it does not take are taken to be for another.
    """
    kind = getattr(dr, _METHODS[one_of(option, method, _METHODS)])
    taken = inspect.signature(kind).parameters
    arguments = {name: parsed(value) for name, value in _pairs("--option", given)}
    arguments |= {} if bins is None else {"n_bins": bins}
    if not lenient and (unknown := arguments.keys() - taken.keys()):
        raise ParameterError(f"{method} takes no {min(unknown)}. It takes {', '.join(taken)}.")
    if "cuts" in taken.keys() - arguments.keys():
        raise ParameterError(f"{method} needs its cuts, as in --option 'cuts=[18,65]'.")
    return kind(**{name: value for name, value in arguments.items() if name in taken})


def parsed(text: str) -> Any:
    """A JSON value, or else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _pairs(option: str, given: list[str] | None) -> Iterator[tuple[str, str]]:
    for text in given or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise ParameterError(f"{option} takes OPTION=VALUE, not {text!r}.")
        yield name, value


def read_data(data: list[str], csv: list[str] | None) -> "dr.Dataset":
    options: dict[str, Any] = {}
    for name, value in _pairs("--csv", csv):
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
