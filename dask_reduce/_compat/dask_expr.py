"""Inspection of a Dask DataFrame's expression tree, none of which is public.

If Dask has changed the tree, each function gives its most conservative answer. The frame is then
computed by Dask, its row order is checked, and its files are still protected from overwriting.
"""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import dask.dataframe as dd

_T = TypeVar("_T")
#: What inspecting an expression raises if Dask's internals have changed.
_API_CHANGE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
#: Expressions that always give the same rows in the same order. File reads are not among them,
#: because a file can be rewritten.
_DETERMINISTIC = {
    *("FromPandas", "FromArray", "Partitions", "Filter", "Projection", "Drop", "Assign"),
    *("RenameFrame", "ToFrame", "AsType", "ArrowStringConversion", "Add", "Sub", "Mul", "Div"),
    *("LT", "LE", "GT", "GE", "EQ", "NE", "And", "Or", "Invert", "IsNa", "NotNull"),
}
#: The parameters of a Parquet read that this module knows. An unknown one might change the rows.
_READ_PARAMETERS = {
    *("path", "columns", "filters", "categories"),
    *("index", "storage_options", "calculate_divisions", "ignore_metadata_file"),
    *("metadata_task_size", "split_row_groups", "blocksize", "aggregate_files"),
    *("parquet_file_extension", "filesystem", "engine", "kwargs"),
    *("_partitions", "_series", "_dataset_info_cache", "_pq_length_stats"),
}


def has_stable_order(frame: dd.DataFrame) -> bool:
    """Whether every computation of the frame is sure to give the same rows in the same order."""
    with suppress(*_API_CHANGE_ERRORS):
        return all(type(step).__name__ in _DETERMINISTIC for step in frame.expr.walk())
    return False


def frame_inputs(frame: dd.DataFrame, layer_type: type[_T]) -> tuple[list[_T], list[str]]:
    """The frame's inputs: `layer_type` graphs given to `dd.from_graph`, and Parquet paths."""
    with suppress(*_API_CHANGE_ERRORS):
        steps, reader = list(frame.expr.walk()), dd.dask_expr.io.parquet.ReadParquet
        layers = [each for step in steps for each in step.operands if isinstance(each, layer_type)]
        return layers, [path for step in steps if isinstance(step, reader) for path in _paths(step)]
    # Any string that the frame refers to may be a path. A false match only protects an extra file.
    reachable = list(_reachable_from(frame))
    texts = {os.fsdecode(each) for each in reachable if isinstance(each, (str, os.PathLike))}
    paths = [text for text in texts if "://" in text or "*" in text or os.path.exists(text)]
    return [each for each in reachable if isinstance(each, layer_type)], sorted(paths)


def _paths(read: Any) -> list[str]:
    given = [read.path] if isinstance(read.path, (str, os.PathLike)) else read.path
    return [os.fspath(path) for path in given]


def _reachable_from(frame: dd.DataFrame) -> Iterator[Any]:
    """Every object that is reachable through Dask's own objects and plain containers."""
    seen, pending = set(), [frame]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if type(value) in (list, tuple, set, dict) or type(value).__module__.startswith("dask."):
            pending += gc.get_referents(value)


def layer_of(expression: Any, layer_type: type[_T]) -> _T | None:
    """The layer, if the expression is that of `dd.from_graph` on a layer of this type."""
    operands = getattr(expression, "operands", ())
    return next((each for each in operands if isinstance(each, layer_type)), None)


#: The expression that the columns come from, and a map from each label to its label there.
_Trace = tuple[Any, dict[Any, Any]]


def trace_columns(frame: dd.DataFrame) -> _Trace:
    """Trace the frame's columns back through projections, renames and assignments of columns.

    Returns `(None, {})` if the tree cannot be read.
    """
    with suppress(*_API_CHANGE_ERRORS):
        return _trace(frame.expr, {})
    return None, {}


def _trace(expression: Any, memo: dict[str, _Trace]) -> _Trace:
    def trace_operand(operand: Any) -> _Trace:
        if operand._name not in memo:  # each assignment can double the paths to an operand
            memo[operand._name] = _trace(operand, memo)
        return memo[operand._name]

    kind, labels = type(expression).__name__, list(expression.columns)
    if kind in ("Projection", "Drop") and expression.frame.ndim == 2:
        root, sources = trace_operand(expression.frame)
        if all(label in sources for label in labels):
            return root, {label: sources[label] for label in labels}
    elif kind in ("ToFrame", "RenameFrame"):
        root, sources = trace_operand(expression.frame)
        if len(sources) == len(set(labels)) == len(labels):
            return root, dict(zip(labels, sources.values(), strict=True))
    elif kind == "Assign" and all(type(v).__name__ == "Projection" for v in expression.vals):
        (root, sources), added = (
            trace_operand(expression.frame),
            list(map(trace_operand, expression.vals)),
        )
        if all(other._name == root._name and len(only) == 1 for other, only in added):
            values = (source for _, only in added for source in only.values())
            return root, sources | dict(zip(expression.keys, values, strict=True))
    return expression, dict(zip(labels, labels, strict=True))


class ParquetRead(NamedTuple):
    """What Dask plans to read for a plain `dd.read_parquet`."""

    frame: dd.DataFrame
    fs: Any
    #: The paths that the user gave, without their protocol.
    paths: list[str]
    #: For each partition, its files and the row groups of each that are read, or None for all.
    partitions: list[list[tuple[str, Sequence[int] | None]]]
    #: Without an index, each partition's rows are numbered from 0.
    has_index: bool


def parquet_read(expression: Any) -> ParquetRead | None:
    """The read plan, if the expression reads whole Parquet files with Dask's reader, or None."""
    with suppress(*_API_CHANGE_ERRORS):
        if _is_plain_read(expression):
            fs = expression._dataset_info["fs"]
            return ParquetRead(
                dd.dask_expr.new_collection(expression),
                fs,
                [fs._strip_protocol(path) for path in _paths(expression)],
                [_pieces(partition) for partition in expression._plan["parts"]],
                bool(expression._dataset_info["index"]),
            )
    return None


def _is_plain_read(expression: Any) -> bool:
    return (
        type(expression).__name__ == "ReadParquetFSSpec"
        and set(expression._parameters) <= _READ_PARAMETERS
        and getattr(expression.engine, "__module__", "").startswith("dask.")
        and expression.kwargs.keys() <= {"dtype_backend"}
        and expression.ndim == 2
        and all(expression.operand(o) is None for o in ("filters", "categories", "_partitions"))
    )


def _pieces(partition: Any) -> list[tuple[str, Sequence[int] | None]]:
    parts = partition if isinstance(partition, list) else [partition]
    pieces = [part["piece"] for part in parts]
    return [(path, None if groups == [None] else groups) for path, groups, _ in pieces]
