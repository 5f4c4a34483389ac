"""How far a mean over some partitions may be from the mean over all of them.

Rows of one partition may be alike, so the partitions are the sample, never the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from dask_reduce.io.extents import Extents

#: Standard errors by which a mean of independent rows is seldom off.
_CHANCE = 2
#: Partitions are dealt into this many units, whose differences give the intervals.
UNITS = 32
#: Unmet kinds of partition are allowed for until any as common as this would have been met.
COMMON = 0.1
#: The same, for the intervals that end a reading: nothing later can correct those.
COMMON_TO_STOP = 0.05


@dataclass(frozen=True)
class Design:
    """What is known of a random sample of partitions, apart from its values."""

    confidence: float
    common: float
    partitions_read: int
    #: The share of the partitions that was read, and of the rows where that is known.
    partition_share: float
    row_share: float
    #: Each unread partition's share of the table's rows, if that is known.
    unread_shares: np.ndarray | None
    unread_rows: int | None
    #: What the footers tell, and the partitions that are still unread.
    extents: Extents | None
    unread: Sequence[int]

    def unmet(self, units: np.ndarray | int) -> np.ndarray:
        """The share of the rows that may be unlike any in so many `units` with values.

        However well the partitions read agree, they say nothing of a kind that they all missed.
        """
        met = np.where(np.less(units, UNITS), units, self.partitions_read)
        missed = self.missable * self.partition_share / np.maximum(met, 1)
        largest = 0 if self.unread_shares is None else self.unread_shares.max()
        room = np.where(missed > self.common, -np.expm1(-missed), 0)
        return np.maximum(room, largest if largest > self.common else 0)

    def reach(self, name: str) -> tuple[float, float]:
        """The least and greatest mean that an unread partition can have."""
        if self.extents is None:
            return -np.inf, np.inf
        ends = self.extents.of(name)[self.unread][self.extents.rows[self.unread] > 0]
        if ends.size == 0 or np.isnan(ends).any():
            return -np.inf, np.inf
        return ends.min(), ends.max()

    def strays(self, name: str, least: np.ndarray, most: np.ndarray) -> np.ndarray:
        """The unread partitions that lie wholly below `least`, and those wholly above `most`.

        For each side and statistic: their share of the table's rows, and the sum of each one's
        share times its far end.
        """
        if self.extents is None or not self.extents.rows.any():
            return np.zeros((2, 2, len(least)))
        shares = self.extents.rows[self.unread] / self.extents.rows.sum()
        low, high = self.extents.of(name)[self.unread].T
        sides = (low, high[:, None] < least), (high, low[:, None] > most)
        return np.array([[shares, shares * np.nan_to_num(far)] @ beyond for far, beyond in sides])

    @property
    def unread_units(self) -> float | None:
        """How many equal units would vary as the unread partitions do, if their sizes are known."""
        if (shares := self.unread_shares) is None:
            return None
        return float(shares.sum() ** 2 / (shares @ shares) * min(UNITS / self.partitions_read, 1))

    @property
    def missable(self) -> float:
        """So many partitions can all have been missed, as often as the confidence allows."""
        return math.log((1 - self.confidence) / 2) / math.log1p(-self.partition_share)

    @property
    def deviations(self) -> float:
        """The margin of a normal estimate, in standard errors."""
        return NormalDist().inv_cdf((1 + self.confidence) / 2)


def least_units(confidence: float) -> int:
    """Fewer could, too often, all come from one half of the table."""
    return math.ceil(math.log2(2 / (1 - confidence)))


def independent_units(design: Design, sizes: np.ndarray) -> float:
    """How many independent rows the units are worth if all the rows within each are alike."""
    effective, share = sizes.sum() ** 2 / (sizes @ sizes), design.partition_share
    if design.unread_units is not None:
        effective = min(effective, design.unread_units * share / (1 - share))
    return float(effective * -math.log1p(-share) / share)


def margins(
    design: Design, sizes: np.ndarray, means: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far the truth may lie below and above the pooled mean; infinite if nothing is known.

    `sizes` and `means` have a row for each unit, which is one or more partitions that were read,
    and a column for each statistic; `spread` is the rows' standard deviation.

    The margin is Student's, from the jackknife, plus room for
    unread partitions that lie beyond all that were read. Without that room, sorted or skewed data
    falls outside a 95% interval one time in six.
    """
    from scipy.special import stdtrit

    tail, unread = (1 - design.confidence) / 2, 1 - design.row_share
    units, total = np.count_nonzero(sizes, axis=0), sizes.sum(axis=0)
    with np.errstate(all="ignore"):
        shares, means = sizes / total, np.where(sizes > 0, means, 0)
        offsets = means - (shares * means).sum(axis=0)
        pulls = offsets * shares / (1 - shares)
        effective = 1 / (shares * shares).sum(axis=0)
        odds = 1 / design.partition_share - 1
        others = effective * odds if design.unread_units is None else design.unread_units
        variance = (units - 1) / units * (pulls * pulls).sum(axis=0) * (1 + effective / others)
        student = stdtrit(np.maximum(effective - 1, 1), 1 - tail) * unread * np.sqrt(variance)

        hidden = np.minimum(max(design.missable, 1) / (units * odds), 1) * unread
        # A small unit has little pull, but shows how far a large one may lie, chance aside.
        chance = np.where(sizes > 0, _CHANCE * spread / np.sqrt(sizes), np.inf)
        down, up = (
            np.maximum(side * pulls * (units - 1), side * offsets - chance).max(axis=0)
            for side in (-1, 1)
        )
        # A longer tail on one side is taken to go on as it began.
        skew = np.nan_to_num(np.clip(up / down, 1 / units, units), nan=1)
        below = student + hidden * down * np.maximum(1 / skew, 1)
        above = student + hidden * up * np.maximum(skew, 1)
    known = (units >= least_units(design.confidence)) & np.isfinite(below + above)
    return np.where(known, below, np.inf), np.where(known, above, np.inf)
