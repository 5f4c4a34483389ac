"""What a summary is, and the shape that column-by-column summaries share.

One column of one batch, in the forms that summaries consume. Each is computed once.

Any summary, once for each group of rows.
"""

import copy
import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.arrays import numbers_of, without_infinite_times
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import (
    FLAT,
    NUMBERS,
    Kind,
    as_names,
    choose,
    is_bytes,
    is_text,
    label_of,
    require,
)
from dask_reduce.core.frames import printable, to_pandas
from dask_reduce.core.grouping import By, Keys, Tally, sort_order, unite
from dask_reduce.core.hashing import words_of
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.errors import DataError, LimitError
from dask_reduce.summaries.weighted_points import EXACT_VALUES, count_distinct


class Finite(NamedTuple):
    """The finite values, group by group: group i is `values[bounds[i]:bounds[i + 1]]`."""

    values: np.ndarray
    bounds: np.ndarray
    infinite: np.ndarray

    def of_group(self, group: int) -> np.ndarray:
        return self.values[self.bounds[group] : self.bounds[group + 1]]


class Cells:
    def __init__(self, batch: Batch, name: str, by: By) -> None:
        # The batch holds this object, and a cycle would delay freeing both.
        self._batch, self._name = weakref.proxy(batch), name
        self.array = batch.stored(name)
        self.groups = by.tally(batch)

    @classmethod
    def of(cls, batch: Batch, name: str, by: By) -> "Cells":
        return batch.shared(name, by, lambda: cls(batch, name, by))

    @property
    def numbers(self) -> tuple[np.ndarray, np.ndarray, bool]:
        return numbers_of(self._batch, self._name)

    @functools.cached_property
    def finite(self) -> Finite:
        values, valid, all_finite = self.numbers
        order, bounds = self.groups.order, self.groups.bounds
        given, valid = valid, without_infinite_times(values, valid, self.array.type)
        if len(order) == 0 and len(valid) == 0 and all_finite:
            return Finite(values, bounds, np.zeros(1, np.int64))
        out, ends = np.empty_like(values), np.zeros(len(bounds), np.int64)
        infinite = np.zeros(len(bounds) - 1, np.int64)
        _gather_finite(values, valid, all_finite, order, bounds, out, ends, infinite)
        if valid is not given:
            endless = ~valid & (given if len(given) else True)
            infinite = np.bincount(self.groups.codes[endless], minlength=len(infinite))
        return Finite(frozen(out[: ends[-1]]), ends, infinite)

    @functools.cached_property
    def tally(self) -> Tally:
        return Tally.of([self.array])

    @functools.cached_property
    def words(self) -> np.ndarray | None:
        """A hash of each value that is not null, for text too varied to be worth a tally."""
        type_ = self.array.type
        if len(self.array) < 4 * EXACT_VALUES or not (is_text(type_) or is_bytes(type_)):
            return None
        pilot = words_of(self.array[: 2 * EXACT_VALUES].drop_null())
        if count_distinct(np.sort(pilot)) <= EXACT_VALUES:
            return None
        return words_of(self.array.drop_null())


@kernel()
def _gather_finite(
    values: np.ndarray,
    valid: np.ndarray,
    all_finite: bool,
    order: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
    ends: np.ndarray,
    infinite: np.ndarray,
) -> None:
    masked, ordered = len(valid) > 0, len(order) > 0
    kept = np.uint64(0)
    for group in range(len(infinite)):
        start, stop = np.uint64(bounds[group]), np.uint64(bounds[group + 1])
        if all_finite and not masked:
            for place in range(start, stop):
                out[place] = values[order[place]]
            kept = stop
        elif all_finite and not ordered:
            for place in range(start, stop):
                out[kept] = values[place]
                kept += np.uint64(valid[place])
        else:
            endless = 0
            for place in range(start, stop):
                row = np.uint64(order[place]) if ordered else place
                value = values[row]
                given = valid[row] if masked else True
                out[kept] = value
                kept += np.uint64(given & (value - value == 0))
                endless += given & (abs(value) == np.inf)
            infinite[group] = endless
        ends[group + 1] = kept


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
    #: True if it only passes rows on to summaries that it holds, so checkpoints look at those.
    is_wrapper: ClassVar[bool] = False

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


class PerGroup(Summary):
    """`parts[slot]` is a copy of `empty` that has seen the rows of one group."""

    is_wrapper = True

    def __init__(self, by: Sequence[str], empty: Summary, max_groups: int) -> None:
        self.groups = Groups(By(tuple(by)), max_groups)
        self.empty = empty
        self.parts: list[Any] = []

    def bind(self, schema: pa.Schema) -> None:
        self.empty.bind(schema)
        by = require(schema, self.groups.by.columns, FLAT)
        self.columns = list(dict.fromkeys([*by, *self.empty.columns]))

    def update(self, batch: Batch) -> None:
        tally = self.groups.by.tally(batch)
        for i, part in enumerate(self._parts_at(self.groups.add(tally.keys, tally.counts))):
            rows = tally.order[tally.bounds[i] : tally.bounds[i + 1]]
            part.update(batch.take(rows) if len(rows) else batch)

    def merge(self, other: Self) -> None:
        slots = self.groups.add(other.groups.keys, other.groups.rows)
        for part, theirs in zip(self._parts_at(slots), other.parts, strict=False):
            part.merge(theirs)

    def _parts_at(self, slots: np.ndarray) -> list[Any]:
        self.parts += [copy.deepcopy(self.empty) for _ in range(len(self.parts), len(self.groups))]
        return [self.parts[slot] for slot in slots]
