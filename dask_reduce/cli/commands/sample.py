"""`sample`."""

from typing import Annotated

import typer

from dask_reduce.cli.options import (
    AsJson,
    Columns,
    Csv,
    Data,
    Output,
    Overwrite,
    Seed,
    Target,
    described,
    read_data,
    repeated,
)
from dask_reduce.core.params import one_of
from dask_reduce.errors import ParameterError

#: For each method, the options that it needs, then the others that it takes.
_METHODS = {
    "random": ("output", "rows frac replace weights key output_weight"),
    "systematic": ("output", "step start weights output_weight"),
    "stratified": (
        "output by",
        "rows frac bins allocation variable count min_per_stratum weights key output_weight",
    ),
    "inverse": ("output", "by count where rows weights key output_weight"),
    "split": ("output", "test_size by bins group key"),
    "incremental": ("target", "output model column scoring rows start test_size key"),
    "average": ("target", "output model column samples rows combine test_size keep key"),
}
_COMMON = ("data", "method", "seed", "overwrite", "as_json", "csv")


def sample(
    data: Data,
    output: Output = None,
    method: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(_METHODS)}. By default, the first that fits the options."),
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(
            "--rows",
            "-n",
            min=0,
            help="The sample's size. Inverse: the rows that must meet --where. "
            "Incremental: the largest size.",
        ),
    ] = None,
    frac: Annotated[float | None, typer.Option(help="The size, as a share of the rows.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Draw with replacement.")] = False,
    weights: Annotated[
        str | None,
        described("COLUMN", "Random: each row's chance. Otherwise, existing row weights."),
    ] = None,
    step: Annotated[int | None, typer.Option(help="Systematic: every so many rows.")] = None,
    start: Annotated[
        int | None, typer.Option(help="Systematic: the first row. Incremental: the first size.")
    ] = None,
    by: Annotated[list[str] | None, repeated("COLUMN", "The strata, or the values.")] = None,
    bins: Annotated[
        list[str] | None,
        repeated("[COLUMN=]N|CUT,...", "Bins of a --by column: how many, or where to cut."),
    ] = None,
    allocation: Annotated[str | None, typer.Option(help="proportional, equal or neyman.")] = None,
    variable: Annotated[
        str | None, described("COLUMN", "For neyman: whose spread decides.")
    ] = None,
    min_per_stratum: Annotated[int | None, typer.Option(help="A floor for each stratum.")] = None,
    count: Annotated[
        list[str] | None,
        repeated("VALUE=N", "Rows of a stratum or value; commas join values, and empty is null."),
    ] = None,
    where: Annotated[
        list[str] | None, repeated("CONDITION", "For --method inverse: such as 'x>=10'.")
    ] = None,
    test_size: Annotated[
        float | None, typer.Option(help="The share, or count, of rows to hold out.")
    ] = None,
    group: Annotated[list[str] | None, repeated("COLUMN", "Split: keep together.")] = None,
    target: Target = None,
    model: Annotated[
        str | None, typer.Option(help="boosting (the default), forest, tree or linear.")
    ] = None,
    column: Columns = None,
    scoring: Annotated[str | None, typer.Option(help="A scikit-learn scorer's name.")] = None,
    samples: Annotated[int | None, typer.Option(help="Average: how many models.")] = None,
    combine: Annotated[str | None, typer.Option(help="Average: mean or vote.")] = None,
    keep: Annotated[
        list[str] | None, repeated("COLUMN", "Average: write it beside the predictions.")
    ] = None,
    key: Annotated[list[str] | None, repeated("COLUMN", "What identifies a row.")] = None,
    output_weight: Annotated[
        str | None, described("COLUMN", "Add how many rows each stands for.")
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    csv: Csv = None,
) -> None:
    """Take fewer rows. Writes FOLDER/*.parquet, or for a split FOLDER/train and FOLDER/test.

    Incremental sampling prints a learning curve, and writes the sample that it chooses. Average
    sampling prints its score on held-out rows, and writes a prediction for each row.
    """
    given = {
        name: value
        for name, value in locals().items()
        if name not in _COMMON and value is not None and value is not False and value != []
    }
    method = _method_for(method, set(given))

    from dask_reduce.cli import display
    from dask_reduce.cli.results import sample as results
    from dask_reduce.cli.sampling import Sampler

    sampler = Sampler(read_data(data, csv), given, seed, overwrite)
    with display.progress():
        facts, table = sampler.run(method)
    (results.show_json if as_json else results.show)(facts, table)


def _method_for(method: str | None, given: set[str]) -> str:
    foreign = {name: given - {*" ".join(both).split()} for name, both in _METHODS.items()}
    if method is None:
        method = min(foreign, key=lambda name: len(foreign[name]))
        if {"by", "count"} <= given and method == "stratified":
            raise ParameterError("--count needs --method stratified or --method inverse.")
        if "where" in given:
            raise ParameterError(
                "--where does not filter. With --method inverse, it draws rows of any kind until "
                "--rows of them meet it. For N rows of one value, give --method stratified "
                "--by COLUMN --count VALUE=N."
            )
        if method == "incremental" and given <= {"target", "rows", "output", "key", "column"}:
            raise ParameterError(
                "--target trains models, so it needs --method incremental or --method average. "
                "To keep the share of each class, give --by."
            )
    needed = _METHODS[one_of("--method", method, _METHODS)][0].split()
    for names, problem in ((foreign[method], "does not take"), ({*needed} - given, "needs")):
        if names:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in sorted(names))
            raise ParameterError(f"The {method} method {problem} {flags}.")
    return method
