"""Sharing a sample out among strata."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from dask_reduce.core.checks import whole_number
from dask_reduce.errors import DataError, ParameterError


@dataclass(frozen=True)
class Size:
    """A sample's size, as a count or as a share of the rows."""

    n: int | None
    frac: float = 0

    @classmethod
    def of(cls, n: Any, frac: Any, replace: bool = False) -> Self:
        if (n is None) == (frac is None):
            raise ParameterError("Give the sample's size as either n or frac.")
        if n is not None:
            return cls(whole_number("n", n))
        if not (isinstance(frac, Real) and 0 <= float(frac) <= (2**53 if replace else 1)):
            span = "of at least 0" if replace else "from 0 to 1"
            raise ParameterError(f"frac must be a number {span}, not {frac!r}.")
        return cls(None, float(frac))

    def total(self, rows: int) -> int:
        return math.floor(self.frac * rows + 0.5) if self.n is None else self.n

    def known(self, rows: int | None, replace: bool = False) -> int | None:
        """The count, if no read is needed to tell. Raises at once if it cannot be met."""
        if rows is None:
            return self.n
        if not replace or rows == 0:
            require_enough(self.total(rows), rows)
        return self.total(rows)


def require_enough(total: int, rows: int) -> None:
    if total > rows:
        raise DataError(f"A sample of {total:,} rows was asked for, but there are only {rows:,}.")


def allocate(sizes: np.ndarray, shares: np.ndarray, total: int, least: int) -> np.ndarray:
    """Whole quotas in proportion to `shares`, by the Sainte-Laguë method.

    Each is at least `least`, but no more than its stratum's size. No quota shrinks as `total`
    grows, so samples are nested. Ties go to the earlier stratum.
    """
    floor = np.minimum(sizes, least)
    require_enough(total, sizes.sum())
    if total < floor.sum():
        raise DataError(
            f"Taking at least {least:,} from each of {np.count_nonzero(sizes):,} strata needs "
            f"{floor.sum():,} rows, but only {total:,} were asked for. Ask for more."
        )
    if total > (reach := np.where(shares > 0, sizes, floor)).sum():
        # Strata without a share take what is left once the others are used up.
        return reach + allocate(sizes - reach, sizes - reach, total - reach.sum(), 0)

    def quotas(scale: float) -> np.ndarray:
        return np.clip(np.floor(shares * scale + 0.5), floor, sizes).astype(np.int64)

    low, high = 0.0, float(np.max(sizes / np.where(shares > 0, shares, 1), initial=0)) + 1
    while low < (middle := (low + high) / 2) < high:
        given = quotas(middle).sum()
        if given == total:
            return quotas(middle)
        low, high = (middle, high) if given < total else (low, middle)
    fewer = quotas(low)
    tied = np.flatnonzero(quotas(high) > fewer)
    fewer[tied[: total - fewer.sum()]] += 1
    return fewer
