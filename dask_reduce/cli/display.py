"""What the commands print. Results go to standard output, and progress to standard error."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich import box, filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from dask_reduce.cli.text import printable
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.progress import OnProgress
from dask_reduce.graph.writing import Written

if TYPE_CHECKING:
    from dask_reduce.pipeline.reducer import Reducer

_MOST_LISTED = 20
_LONGEST_VALUE = 24
_STAGES = {
    "summarize": "Reading",
    "survey": "Surveying the columns",
    "measure": "Measuring",
    "write": "Writing",
    "search": "Searching",
}


@contextmanager
def progress() -> Iterator[None]:
    """A bar for each graph. A log file gets the finished bars once, and none after an error."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def start(labels: set[str], total: int) -> None:
        bars.add_task(next((_STAGES[s] for s in _STAGES if s in labels), "Working"), total=total)

    with bars, OnProgress(start, lambda: bars.advance(bars.task_ids[-1])):
        yield
    console.print(bars.get_renderable())


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int]
) -> None:
    columns = [
        Column(Text(printable(name)), justify="right" if i in numbers else "left", overflow="fold")
        for i, name in enumerate(header)
    ]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # Text is never read as markup
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def fates(reducer: "Reducer") -> None:
    table = reducer.fates_
    dropped = table[table["action"] == "dropped"]
    if len(dropped):
        listed = dropped[["reason", "detail"]].head(_MOST_LISTED).itertuples()
        print_table(["Dropped column", "Reason", ""], listed, ())
        if len(dropped) > _MOST_LISTED:
            print(f"and {len(dropped) - _MOST_LISTED:,} more, listed in plan.json")
        print()
    best = table[table["action"] != "dropped"]["score"].dropna().nlargest(5)
    _print_names("Best features, each alone", best.index)
    _print_names("Not analysed", table.index[table["reason"] == "not analysed"])
    print(f"Float columns binned: {(table['action'] == 'binned').sum():,}")
    if reducer.n_rows_without_target_:
        print(f"Rows left out, having no target: {reducer.n_rows_without_target_:,}")
    print()


def _print_names(heading: str, names: Sequence[str]) -> None:
    if len(names):
        print(f"{heading}: {printable(', '.join(names))}")


def sizes(lake: Dataset, written: Written, output: str) -> None:
    rows = [
        ("Rows", f"{lake.num_rows:,}", f"{written.rows:,}"),
        ("Columns", f"{len(lake.schema):,}", f"{written.columns:,}"),
        ("Size", filesize.decimal(lake.origin.stored_bytes or 0), filesize.decimal(written.bytes)),
    ]
    print_table(["", "Before", "After"], rows, (1, 2))
    print(f"\nWrote {printable(output)}")


def profile(table: pd.DataFrame) -> None:
    def cells(name: str, row: pd.Series) -> list[str]:
        if not row["analysed"]:
            return [name, brief(row["type"]), f"{row['nulls']:,}", *[""] * 5, "not analysed"]
        distinct = f"{'' if row['exact'] else '~'}{row['distinct']:,}"
        numbers = [brief(row[statistic]) for statistic in ("mean", "min", "50%", "max")]
        top = "".join(f"{brief(value)} ({count:,})" for value, count in row["top"][:1])
        return [name, brief(row["type"]), f"{row['nulls']:,}", distinct, *numbers, top]

    header = ["Column", "Type", "Nulls", "Distinct", "Mean", "Min", "Median", "Max", "Commonest"]
    print_table(header, (cells(*pair) for pair in table.iterrows()), range(2, 8))
    print(f"\n{table[['count', 'nulls', 'infinite']].head(1).to_numpy().sum():,} rows")


def brief(value: Any) -> str:
    if isinstance(value, float):
        return (
            ""
            if math.isnan(value)
            else f"{value:.0f}"
            if value.is_integer() and abs(value) < 1e15
            else f"{value:.6g}"
        )
    text = str(value)
    return text if len(text) <= _LONGEST_VALUE + 1 else text[:_LONGEST_VALUE] + "~"


def as_json(table: pd.DataFrame) -> None:
    """Strict JSON: one object for each row, with null for what is missing or infinite."""

    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [*map(plain, value)]
        missing = value is pd.NA or value is pd.NaT
        return None if missing or (isinstance(value, float) and not math.isfinite(value)) else value

    records = table.reset_index().to_dict("records")
    rows = [{name: plain(value) for name, value in record.items()} for record in records]
    print(json.dumps(rows, indent=1, default=str))
