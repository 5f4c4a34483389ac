"""The undocumented parts of a Dask DataFrame's tasks, disk shuffle and helper functions."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd
from dask.task_spec import Alias, DataNode, Task
from pandas.api.types import union_categoricals

#: A function that computes a partition from `{key: result}`, and the keys that it needs.
Fused = tuple[Callable[[Mapping[Any, Any]], Any], list[Any]]


def fuse_partitions(frame: dd.DataFrame) -> tuple[list[Fused], dict[Any, Any]]:
    """Fuse the tasks that only one partition needs into one function for that partition.

    Returns those functions, and the graph of the remaining tasks. If tasks cannot be fused, they
    all stay in the graph, which only costs memory.
    """
    tasks, keys = dict(frame.__dask_graph__()), frame.__dask_keys__()
    # Shuffles and futures live on the scheduler, so such graphs must stay as they are.
    if all(type(task) in (Task, Alias, DataNode) for task in tasks.values()):
        with suppress(AttributeError, TypeError):
            shared, uses = dict(tasks), Counter(keys)
            for task in tasks.values():
                uses.update(task.dependencies)
            return [_pop_fused(shared, uses, key) for key in keys], shared
    return [_result_of(key) for key in keys], tasks


def _pop_fused(tasks: dict[Any, Any], uses: Mapping[Any, int], output_key: Any) -> Fused:
    """Remove from `tasks` those that only `output_key` needs, and return them fused."""
    exclusive, pending = [], [output_key]
    while pending:
        key = pending.pop()
        if uses[key] == 1 and key in tasks and type(tasks[key]) is not DataNode:
            task = tasks.pop(key)
            # from_delayed makes aliases that do not know their own key.
            exclusive.append(Alias(key, task.target) if type(task) is Alias else task)
            pending.extend(exclusive[-1].dependencies)
    if not exclusive:
        return _result_of(output_key)
    fused = Task.fuse(*exclusive)
    return fused, list(fused.dependencies)


def _result_of(key: Any) -> Fused:
    return operator.itemgetter(key), [key]


def call_of(task: Any) -> tuple[Any, ...]:
    """A task as `(function, *arguments)`, or `(None,)` if it cannot be inspected."""
    if type(task) is tuple and task:
        return task
    with suppress(AttributeError):
        return task.func, *task.args
    return (None,)


def may_shuffle_on_disk() -> bool:
    """Whether a shuffle would be Dask's disk shuffle, its default without a cluster."""
    with suppress(AttributeError):
        return dask.utils.get_default_shuffle_method() == "disk"
    return True


def set_index_tasks(
    frame: dd.DataFrame, column: str, divisions: list[int], make_store: Callable[[], Any]
) -> tuple[dict[Any, Any], list[Any]]:
    """The tasks and keys of `frame.set_index`, with `make_store()` in the place of partd.

    The store needs partd's `append`, `get` and `drop`. Partd reads a file that it cannot open as
    no rows, so if it cannot be replaced, the shuffle is done by tasks instead of on disk.
    """
    shuffled = frame.set_index(column, divisions=divisions).optimize()
    tasks = dict(shuffled.__dask_graph__())
    if not _replace_partd(tasks, make_store) and may_shuffle_on_disk():
        shuffled = frame.set_index(column, divisions=divisions, shuffle_method="tasks").optimize()
        tasks = dict(shuffled.__dask_graph__())
    return tasks, shuffled.__dask_keys__()


def _replace_partd(tasks: dict[Any, Any], make_store: Callable[[], Any]) -> bool:
    """Make the tasks that create a partd use `make_store`. False if none do, or one cannot."""
    keys = [key for key in tasks if str(key[0]).startswith("zpartd-")]
    for key in keys:
        make_partd = call_of(tasks[key])[0]
        if hasattr(make_partd, "buffer"):
            tasks[key] = Task(key, _create_store, make_partd, make_store)
        elif (
            make_partd is not _create_store
        ):  # `_create_store` belongs to an earlier shuffle in this graph
            return False
    return bool(keys)


def _create_store(make_partd: Any, make_store: Callable[[], Any]) -> Any:
    """Create the shuffle's store. An unbuffered one is shared by processes, so must be a partd."""
    return make_store() if make_partd.buffer else make_partd()


def with_unknown_categories(meta: pd.DataFrame, labels: Sequence[Any]) -> pd.DataFrame:
    """`meta`, with the categories of the categorical columns among `labels` marked unknown."""
    categorical = {label for label, dtype in meta.dtypes.items() if dtype.name == "category"}
    if not (labels := [label for label in labels if label in categorical]):
        return meta
    with suppress(AttributeError, TypeError):
        return dd.utils.clear_known_categories(meta, labels, index=False)
    meta = meta.copy()
    for label in labels:
        meta[label] = dd.utils.make_meta(dd.from_pandas(meta[label], 1).cat.as_unknown()).array
    return meta


def concat(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate frames. Unlike `pd.concat`, this takes the union of differing categories."""
    with suppress(AttributeError):
        return dd.dispatch.concat(frames)
    joined = pd.concat(frames)
    for label, dtype in frames[0].dtypes.items():
        if dtype.name == "category":
            joined[label] = union_categoricals([frame[label] for frame in frames])
    return joined
