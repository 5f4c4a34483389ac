"""What the commands print. Results go to standard output, and progress to standard error."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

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

_LONGEST_VALUE = 24
_STAGES = {
    "summarize": "Reading",
    "survey": "Surveying the columns",
    "measure": "Measuring",
    "write": "Writing",
    "search": "Searching",
    "train": "Training",
    "grow": "Growing the tree",
    "count": "Counting",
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
    """One object for each row."""
    print_json(table.reset_index().to_dict("records"))


def print_json(value: Any) -> None:
    """Strict JSON, with null for what is missing or infinite."""
    print(json.dumps(_plain(value), indent=1, default=str))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [*map(_plain, value)]
    missing = value is pd.NA or value is pd.NaT
    return None if missing or (isinstance(value, float) and not math.isfinite(value)) else value
