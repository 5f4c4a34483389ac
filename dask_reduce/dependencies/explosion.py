"""Telling that a table has too many dependencies, without listing them.

A random order of the columns starts with any one set of k columns with chance 1 / C(width, k). So
the minimal dependencies whose left side is one of its prefixes, each counted C(width, k) times,
average at most the number of all. The evidence is the wealth from betting that they average more
than the limit. If they do not, it reaches `_CERTAIN` with a chance of at most 1 / `_CERTAIN`
(Ville's inequality).
"""

import math

import numpy as np

from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.partitions import Path, descend, violations

_CERTAIN = 1e12
_HOPELESS = 1e-3
_STAKE = 0.25
_MOST_ORDERS = 200


def surely_more_than(codes: np.ndarray, max_lhs: int, most: int) -> bool:
    """Whether some distinct rows have more than `most` minimal dependencies. False is no proof."""
    columns = np.flatnonzero(codes.any(axis=1))
    width, longest = len(columns), min(max_lhs, len(columns))
    # No left side of a column contains another, so there are no more than sets of the middle size.
    if width * math.comb(width, min(longest, width // 2)) <= most:
        return False
    path, random, evidence = Path.of(codes, longest), np.random.default_rng(0), 1.0
    for _ in range(_MOST_ORDERS):
        counted = _counted(path._replace(order=random.permutation(columns)), longest)
        evidence *= 1 - _STAKE + _STAKE * min(counted, most << 64) / most
        if not _HOPELESS < evidence < _CERTAIN:
            break
    return evidence >= _CERTAIN


def _counted(path: Path, longest: int) -> int:
    """The minimal dependencies with a prefix of `path.order` on the left, over their chance."""
    order, total = path.order, 0
    size = descend(path, bitsets.from_members([order[:longest]], len(path.codes))[0])
    determined = _determined(path, order[:size], order[size:])
    while size:
        shorter = _determined(path, order[: size - 1], np.append(determined, order[size - 1]))
        minimal = np.setdiff1d(determined, shorter)
        for left_out in reversed(range(size - 1)):  # in this order, most of the path is kept
            if len(minimal):
                rest = np.delete(order[:size], left_out)
                minimal = np.setdiff1d(minimal, _determined(path, rest, minimal))
        total += len(minimal) * math.comb(len(order), size)
        size, determined = size - 1, shorter
    return total


def _determined(path: Path, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Those of the columns `rhs` that `lhs` determines."""
    width = len(path.codes)
    agreed = violations(
        path, bitsets.from_members([lhs], width).repeat(len(rhs), axis=0), rhs.astype(np.int32), 1
    )
    return rhs[bitsets.to_flags(agreed, width)[:, rhs].all(axis=0)]
