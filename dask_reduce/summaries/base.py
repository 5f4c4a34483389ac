"""What a summary is, and the shape that column-by-column summaries share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import FLAT, NUMBERS, Kind, as_names, choose, label_of, require
from dask_reduce.core.frames import printable, to_pandas
from dask_reduce.core.groups import By, Keys, sort_order, unite
from dask_reduce.errors import DataError, LimitError
from dask_reduce.summaries.cells import Cells

#: The most groups that one summary keeps apart, unless it says otherwise.
MAX_GROUPS = 250_000
#: The most memory that the groups' keys may take. Adding a group copies them several times.
MAX_KEY_BYTES = 1 << 26
#: The most memory that one summary's per-column states may take.
MAX_BYTES = 1 << 30


class Summary(ABC):
    """A small, mergeable digest of a table. Subclass it to run your own in :func:`scan`.

    Each task works on a deep copy of the empty summary that you pass, so it must be picklable.

    Attributes
    ----------
    columns
        The columns that `update` reads. None means all of them.

    Examples
    --------
    >>> import pandas as pd, pyarrow.compute as pc, dask_reduce as dr
    >>> class Negatives(dr.Summary):
    ...     columns = ["x"]
    ...     count = 0
    ...     def update(self, batch):
    ...         self.count += pc.less(batch["x"], 0).true_count
    ...     def merge(self, other):
    ...         self.count += other.count
    ...     def result(self):
    ...         return self.count
    >>> dr.scan(pd.DataFrame({"x": [-1, 2, -3]}), Negatives()).compute()
    (2,)
    """

    columns: Any = None

    def bind(self, schema: pa.Schema) -> None:
        """Settle `columns` against the table's schema, before any row is read."""
        self.columns = choose(schema, self.columns, tuple(Kind))

    @abstractmethod
    def update(self, batch: Batch) -> None:
        """Take in one batch, which has at least one row."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Take in the summary of later rows, and leave that summary unchanged."""

    @property
    def finished(self) -> bool:
        """Whether no row can change the result, so that none need be read."""
        return False

    def result(self) -> Any:
        """What :func:`scan` gives for this summary."""
        return self


class Groups:
    """The groups met so far, each with a slot number and a count of rows."""

    def __init__(self, by: By, limit: int = MAX_GROUPS) -> None:
        self.by = by
        self.limit = limit
        self.keys: Keys = ()
        self.rows = np.zeros(0 if by.columns else 1, np.int64)

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, keys: Keys, rows: np.ndarray) -> np.ndarray:
        """Count more rows of the given groups, and return their slots."""
        if len(rows) == 0:
            return np.empty(0, np.int64)
        self.keys, slots = unite(self.keys, keys)
        if keys:
            if len(self.keys[0]) > self.limit:
                raise LimitError(
                    f"{', '.join(map(repr, self.by.columns))} has more than {self.limit:,} "
                    "distinct values, too many for groups or classes. If it is continuous, bin it; "
                    "or choose another."
                )
            if max(key.nbytes for key in self.keys) > MAX_KEY_BYTES:
                raise LimitError(
                    f"The distinct values of {', '.join(map(repr, self.by.columns))} take more "
                    f"than {MAX_KEY_BYTES >> 20} MiB, too much for groups or classes. Choose a "
                    "column with fewer or shorter values."
                )
            self.rows = grown(self.rows, len(self.keys[0]))
        np.add.at(self.rows, slots, rows)
        return slots.astype(np.int64)

    def emptied(self) -> "Groups":
        """The same groups in the same slots, with no rows: what a second read starts from."""
        groups = copy.copy(self)
        groups.rows = np.zeros_like(self.rows)
        return groups

    def order(self) -> np.ndarray:
        """The slots by ascending key, nulls last."""
        return sort_order(self.keys) if len(self) else np.empty(0, np.int64)

    def index(self, schema: pa.Schema, inner: pd.Index | None = None) -> pd.Index:
        """The index of a result with the groups in order, and within each the labels `inner`."""
        if not self.by.columns:
            return pd.RangeIndex(1) if inner is None else inner
        slots = np.repeat(self.order(), 1 if inner is None else len(inner))
        names = [label_of(schema.field(name)) for name in self.by.columns]
        levels = [to_pandas(printable(key.take(slots))) for key in self.keys] or [[] for _ in names]
        if inner is not None:
            levels.append(np.tile(inner, len(self)))
            names.append(inner.name)
        if len(levels) == 1:
            return pd.Index(levels[0], name=names[0])
        return pd.MultiIndex.from_arrays(levels, names=names)


class ColumnState(Protocol):
    """What a summary knows of one column, for each slot of its groups."""

    @property
    def nbytes(self) -> int: ...

    def add(self, cells: Cells, slots: np.ndarray) -> object:
        """Take in a batch's column; its i-th group has the slot `slots[i]`."""

    def merge(self, other: Self, slots: np.ndarray) -> None:
        """Take in another state; its i-th group has the slot `slots[i]`."""


State = TypeVar("State", bound=ColumnState)


class ColumnSummary(Summary, Generic[State]):
    """A summary that treats each column on its own, so that a scan need hold only one."""

    kinds: ClassVar[Collection[Kind]] = NUMBERS
    #: Whether a table without a column of these kinds is an error.
    needs_columns = True
    #: Every task copies its summaries, but for these attributes, which never change.
    shared: ClassVar[tuple[str, ...]] = ("schema", "names", "columns")

    def __init__(self, columns: Any = None, by: Any = None, max_groups: int = MAX_GROUPS) -> None:
        self.names = columns
        self.groups = Groups(by if isinstance(by, By) else By(tuple(as_names(by))), max_groups)
        self.states: dict[str, State] = {}

    @abstractmethod
    def new_state(self, field: pa.Field) -> State:
        """The state of a column of which nothing is known yet."""

    def bind(self, schema: pa.Schema) -> None:
        by = require(schema, self.groups.by.columns, FLAT)
        if self.names is None:
            self.names = choose(schema, None, self.kinds, without=by)
        self.names = require(schema, self.names, self.kinds)
        if self.needs_columns and not self.names:
            kinds = " or ".join(kind.value for kind in self.kinds)
            raise DataError(f"There is no {kinds} column to work on.")
        self.schema = schema
        self.columns = list(dict.fromkeys([*by, *self.names]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if name not in self.shared:
                setattr(twin, name, copy.deepcopy(value, memo))
        return twin

    def state(self, name: str) -> State:
        if name not in self.states:
            self.states[name] = self.new_state(self.schema.field(name))
        return self.states[name]

    @property
    def open_names(self) -> Sequence[str]:
        """The columns whose states still take in rows."""
        return self.names

    def labels(self) -> pd.Index:
        return pd.Index([label_of(self.schema.field(name)) for name in self.names])

    def update(self, batch: Batch) -> None:
        update_together([self], batch)

    def merge(self, other: Self) -> None:
        slots = self.groups.add(other.groups.keys, other.groups.rows)
        for name, state in other.states.items():
            self.state(name).merge(state, slots)
        self.check_size()

    @property
    def _too_large(self) -> bool:
        return sum(state.nbytes for state in self.states.values()) > MAX_BYTES

    def compact(self) -> None:
        """Let the states that can do so spend some of their allowed error on taking less memory."""
        for state in self.states.values():
            if hasattr(state, "compact"):
                state.compact()

    def only(self, names: Sequence[str]) -> Self:
        """This bound, empty summary for some of its columns."""
        twin = copy.deepcopy(self)
        twin.names, twin.columns = names, list(dict.fromkeys([*self.groups.by.columns, *names]))
        return twin

    def check_size(self) -> None:
        if not self._too_large:
            return
        self.compact()
        if self._too_large:
            raise LimitError(
                f"Summarizing {len(self.names):,} columns for {len(self.groups):,} groups takes "
                f"more than {MAX_BYTES >> 30} GiB. Ask for fewer columns at a time."
            )


def held_columns(summaries: Sequence[Summary]) -> set[str]:
    """The columns that must stay in memory for the whole of a batch."""
    held: set[str] = set()
    for summary in summaries:
        held.update(
            summary.groups.by.columns if isinstance(summary, ColumnSummary) else summary.columns
        )
    return held


def update_together(summaries: Sequence[Summary], batch: Batch) -> None:
    """Give one batch to all summaries, decoding each column once and dropping it when done."""
    held = held_columns(summaries)
    takers: dict[str, list[tuple[ColumnSummary, np.ndarray]]] = {}
    for summary in summaries:
        if isinstance(summary, ColumnSummary):
            tally = summary.groups.by.tally(batch)
            slots = summary.groups.add(tally.keys, tally.counts)
            for name in summary.open_names:
                takers.setdefault(name, []).append((summary, slots))
    for name, waiting in takers.items():
        for summary, slots in waiting:
            summary.state(name).add(Cells.of(batch, name, summary.groups.by), slots)
        if name not in held:
            batch.release(name)
    for summary in summaries:
        if isinstance(summary, ColumnSummary):
            summary.check_size()
        else:
            summary.update(batch)


def grown(array: np.ndarray, size: int) -> np.ndarray:
    """`array` with zeros appended along its first axis, up to `size`."""
    if len(array) >= size:
        return array
    longer = np.zeros((size, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer
