"""What all commands print with. Results go to standard output, and progress to standard error."""

import dataclasses
import json
import logging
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

from dask_reduce.cluster.progress import OnProgress
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.write import Written
from dask_reduce.terminal import printable

_LONGEST_VALUE = 24
_STAGES = {
    "summarize": "Reading",
    "survey": "Surveying the columns",
    "measure": "Measuring",
    "sample": "Sampling",
    "gather": "Reading the rows for trials",
    "write": "Writing",
    "search": "Searching",
    "train": "Training",
    "grow": "Growing the tree",
    "count": "Counting",
}


@contextmanager
def progress() -> Iterator[None]:
    """A bar for each graph, and a line for each step of a search.

    A log file gets the finished bars once, and none after an error.
    """
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def start(labels: set[str], total: int) -> None:
        stage = next((_STAGES[s] for s in _STAGES if s in labels), "Working")
        bars.add_task(stage, total=total, visible="trial" not in labels)

    counting = OnProgress(start, lambda: bars.advance(bars.task_ids[-1]))
    with bars, counting, _lines_of("dask_reduce.search", console):
        yield
    console.print(bars.get_renderable())


@contextmanager
def _lines_of(name: str, console: Console) -> Iterator[None]:
    """Show a logger's messages above the bars."""

    class Lines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console.print(Text(printable(record.getMessage())), soft_wrap=True)

    logger, handler = logging.getLogger(name), Lines()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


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


def print_rest(rows: int, shown: int, where: str = "which --json lists") -> None:
    if rows > shown:
        print(f"and {rows - shown:,} more, {where}")


def print_sizes(lake: Dataset, written: Written, output: str) -> None:
    rows = [
        ("Rows", f"{lake.num_rows:,}", f"{written.rows:,}"),
        ("Columns", f"{len(lake.schema):,}", f"{written.columns:,}"),
        ("Size", filesize.decimal(lake.origin.stored_bytes or 0), filesize.decimal(written.bytes)),
    ]
    print_table(["", "Before", "After"], rows, (1, 2))
    print(f"\nWrote {printable(output)}")


def sizes(lake: Dataset, written: Written, output: str) -> dict[str, Any]:
    """What `print_sizes` prints, for JSON."""
    before = {"rows": lake.num_rows, "columns": len(lake.schema), "bytes": lake.origin.stored_bytes}
    return {"output": output, "before": before, "after": dataclasses.asdict(written)}


def brief(value: Any) -> str:
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
    text = str(value)
    return text if len(text) <= _LONGEST_VALUE + 1 else text[:_LONGEST_VALUE] + "~"


def print_json(value: Any) -> None:
    """Strict JSON, with null for what is missing or infinite, and an object for a frame's row."""
    print(json.dumps(_plain(value), indent=1, default=str))


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return _plain(value.reset_index().to_dict("records"))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [*map(_plain, value)]
    missing = value is pd.NA or value is pd.NaT
    return None if missing or (isinstance(value, float) and not math.isfinite(value)) else value
