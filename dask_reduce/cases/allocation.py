"""Sharing a sample out among strata."""

import numpy as np

from dask_reduce.errors import DataError


def allocate(sizes: np.ndarray, shares: np.ndarray, total: int, least: int) -> np.ndarray:
    """Whole quotas in proportion to `shares`, by the Sainte-Laguë method.

    Each is at least `least`, but no more than its stratum's size. No quota shrinks as `total`
    grows, so samples are nested. Ties go to the earlier stratum.
    """
    floor = np.minimum(sizes, least)
    if total > sizes.sum():
        raise DataError(
            f"A sample of {total:,} rows was asked for, but there are only {sizes.sum():,}."
        )
    if total < floor.sum():
        raise DataError(
            f"Taking at least {least:,} from each of {np.count_nonzero(sizes):,} strata needs "
            f"{floor.sum():,} rows, but only {total:,} were asked for. Ask for more."
        )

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
