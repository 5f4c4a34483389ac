"""A few numbers on how each column looked in fit, kept in the plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from dask_reduce.summaries.profile import ColumnProfile


@dataclass(frozen=True)
class Portrait:
    null_share: float

    @classmethod
    def of(cls, column: ColumnProfile, rows: int) -> Self:
        return cls(column.nulls / rows)

    def to_plan(self) -> dict[str, Any]:
        return {"null_share": self.null_share}

    @classmethod
    def from_plan(cls, saved: Mapping[str, Any]) -> Self:
        return cls(saved["null_share"])
