"""Discovered dependencies: arrays inside, and an object for one only when it is asked for."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.check import measure
from dask_reduce.dependencies.depminer import DepMinerSteps
from dask_reduce.dependencies.hitting_sets import Candidates
from dask_reduce.dependencies.relation import Relation
from dask_reduce.terminal import printable

_SHOWN = 10
_CHUNK = 4096


@dataclass(frozen=True)
class Dependency:
    """Rows that are equal on `lhs` are equal on `rhs`, once a share `error` of them is removed."""

    lhs: tuple[Any, ...]
    rhs: Any
    error: float = 0.0
    #: Whether any of its columns was binned.
    binned: bool = False
    #: Whether it also holds, within the same `max_error`, on the values before binning.
    holds_on_raw: bool = True
    #: The rows whose `lhs` occurs more than once. Known after `Dependencies.ranked`.
    redundancy: int | None = None

    def __str__(self) -> str:
        return printable(f"{', '.join(map(str, self.lhs)) or '()'} -> {self.rhs}")


@dataclass(frozen=True, repr=False, eq=False)
class Dependencies:
    """Every minimal dependency, shortest first. Iterate, index or slice it.

    Attributes
    ----------
    columns : tuple
        The columns that were searched.
    max_lhs : int or None
        The longest left side searched, if that is fewer than the columns allow.
    steps : DepMinerSteps or None
        The intermediate results of ``algorithm="depminer"``.
    """

    columns: tuple[Any, ...]
    max_lhs: int | None
    steps: DepMinerSteps | None
    _relation: Relation
    _found: Candidates
    _keys: np.ndarray
    #: Arrays for those fields of `Dependency` that are not at their default.
    _fields: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self._found.rhs)

    def __iter__(self) -> Iterator[Dependency]:
        for start in range(0, len(self), _CHUNK):
            chunk = self[start : start + _CHUNK]._columns()
            for values in zip(*chunk.values(), strict=True):
                yield Dependency(**dict(zip(chunk, values, strict=True)))

    def __getitem__(self, chosen: Any) -> Any:
        if isinstance(chosen, (int, np.integer)):
            return next(iter(self[np.array([chosen])]))
        fields = {name: values[chosen] for name, values in self._fields.items()}
        return dataclasses.replace(self, _found=self._found.where(chosen), _fields=fields)

    def __repr__(self) -> str:
        limit = "" if self.max_lhs is None else f", with max_lhs={self.max_lhs}"
        lines = [*map(str, self[:_SHOWN]), *["..."] * (len(self) > _SHOWN)]
        return "\n  ".join([f"{len(self):,} dependencies{limit}", *lines])

    @property
    def keys(self) -> list[tuple[Any, ...]]:
        """The minimal sets of columns on which no two rows agree, within `max_lhs`."""
        return self._named(self._keys)

    def ranked(self) -> "Dependencies":
        """The same, by falling `redundancy`. This reads the data again.

        A near-key determines everything but explains no repeated value, so it comes last.
        """
        redundancy = measure(self._relation, self._found, allowed=-1).counts[:, 1]
        measured = dataclasses.replace(self, _fields=self._fields | {"redundancy": redundancy})
        return measured[np.argsort(-redundancy, kind="stable")]

    def to_frame(self) -> pd.DataFrame:
        """A row for each dependency, with the fields of :class:`Dependency`."""
        defaults = {"error": 0.0, "binned": False, "holds_on_raw": True}
        frame = pd.DataFrame(self._columns())
        frame = frame.assign(
            **{name: value for name, value in defaults.items() if name not in frame}
        )
        return frame[
            [field.name for field in dataclasses.fields(Dependency) if field.name in frame]
        ]

    def to_json(self) -> str:
        """An object with the columns, `max_lhs`, the keys and the dependencies."""
        listed = [vars(dependency) for dependency in self]
        about = {"columns": self.columns, "max_lhs": self.max_lhs, "keys": self.keys}
        return json.dumps(about | {"dependencies": listed})

    def _columns(self) -> dict[str, Sequence[Any]]:
        rhs = [self.columns[i] for i in self._found.rhs.tolist()]
        fields = {name: values.tolist() for name, values in self._fields.items()}
        return {"lhs": self._named(self._found.lhs), "rhs": rhs, **fields}

    def _named(self, sets: np.ndarray) -> list[tuple[Any, ...]]:
        members = np.nonzero(bitsets.to_flags(sets, len(self.columns)))[1].tolist()
        labels = map(self.columns.__getitem__, members)
        return [tuple(itertools.islice(labels, size)) for size in bitsets.sizes(sets).tolist()]
