"""C4.5's pessimistic pruning: what a leaf is expected to cost, and what becomes of a node."""

import math
from typing import NamedTuple

import numpy as np

from dask_reduce.core.jit import kernel
from dask_reduce.tree.split import SMALL

KEEP, CUT, RAISE = range(3)


class TreeSettings(NamedTuple):
    """How to grow and prune, in a form that kernels take."""

    min_cases: float
    max_depth: int
    prune: bool
    raising: bool
    chance_check: bool
    confidence: float
    #: The normal deviate that is exceeded with probability `confidence`.
    deviate: float


@kernel()
def expected_errors(total: float, errors: float, settings: TreeSettings) -> float:
    """The upper confidence limit of a leaf's errors, in cases."""
    if total < SMALL:
        return 0.0
    seen, z = max(errors, 1.0), settings.deviate
    if seen + 0.5 >= total:
        limit = max(total, seen)
    else:  # Wilson's limit, with a continuity correction
        seen += 0.5
        spread = z * math.sqrt(seen * (1 - seen / total) + z * z / 4)
        limit = (seen + z * z / 2 + spread) * total / (total + z * z)
    if errors >= 1:
        return limit
    # That is poor below one error, so go in a line from the exact limit for none.
    flawless = total * (1 - settings.confidence ** (1 / total))
    return flawless + errors * (limit - flawless)


@kernel()
def may_split(total: float, errors: float, depth: int, settings: TreeSettings) -> bool:
    return total > 2 * settings.min_cases - SMALL and errors > SMALL and depth < settings.max_depth


@kernel()
def verdict(
    saved: float, leaf: float, subtree: float, branch: float, settings: TreeSettings
) -> int:
    """What becomes of a node whose subtree `saved` so many errors in training.

    The rest are expected errors: as a leaf, as it is, and with its largest branch in its place.
    """
    if saved <= 1e-3 or (settings.prune and leaf < min(subtree, branch) + 0.1 + SMALL):
        return CUT
    return RAISE if settings.prune and branch < subtree + 0.1 + SMALL else KEEP


@kernel()
def cut_nodes(
    parent: np.ndarray, totals: np.ndarray, errors: np.ndarray, settings: TreeSettings
) -> np.ndarray:
    """Which nodes end as leaves when no rows are at hand, so that no branch can be raised."""
    leaf = np.ones(len(parent), np.bool_)
    expected, made = np.zeros(len(parent)), np.zeros(len(parent))
    for node in range(len(parent) - 1, -1, -1):
        alone = expected_errors(totals[node], errors[node], settings)
        saved = errors[node] - made[node]
        if leaf[node] or verdict(saved, alone, expected[node], math.inf, settings) == CUT:
            leaf[node], expected[node], made[node] = True, alone, errors[node]
        if node:
            leaf[parent[node]] = False
            expected[parent[node]] += expected[node]
            made[parent[node]] += made[node]
    return leaf
