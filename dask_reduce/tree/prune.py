"""C4.5's error-based pruning: a leaf's pessimistic error, and the decision at each node."""

import math
from typing import NamedTuple

import numpy as np

from dask_reduce.core.jit import kernel
from dask_reduce.tree.split import EPSILON

#: Keep a subtree, replace it by a leaf, or replace it by its largest branch (subtree raising).
KEEP, CUT, RAISE = range(3)


class TreeSettings(NamedTuple):
    """The parameters of growing and pruning, in a form that Numba kernels accept."""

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
    """Return the upper confidence limit on a leaf's errors, as a weight of cases."""
    if total < EPSILON:
        return 0.0
    observed, z = max(errors, 1.0), settings.deviate
    if observed + 0.5 >= total:
        limit = max(total, observed)
    else:  # Wilson's limit, with a continuity correction
        observed += 0.5
        spread = z * math.sqrt(observed * (1 - observed / total) + z * z / 4)
        limit = (observed + z * z / 2 + spread) * total / (total + z * z)
    if errors >= 1:
        return limit
    # Wilson's limit is poor below one error, so interpolate from the exact limit for no errors.
    limit_for_none = total * (1 - settings.confidence ** (1 / total))
    return limit_for_none + errors * (limit - limit_for_none)


@kernel()
def may_split(total: float, errors: float, depth: int, settings: TreeSettings) -> bool:
    """Whether a node is large, impure and shallow enough to look for a test."""
    return (
        total > 2 * settings.min_cases - EPSILON and errors > EPSILON and depth < settings.max_depth
    )


@kernel()
def pruning_decision(
    saved: float, leaf: float, subtree: float, branch: float, settings: TreeSettings
) -> int:
    """Return `KEEP`, `CUT` or `RAISE` for a node whose subtree `saved` that many training errors.

    `leaf`, `subtree` and `branch` are the pessimistic errors of the node as a leaf, as it is, and
    with its largest branch in its place.
    """
    if saved <= 1e-3 or (settings.prune and leaf < min(subtree, branch) + 0.1 + EPSILON):
        return CUT
    return RAISE if settings.prune and branch < subtree + 0.1 + EPSILON else KEEP


@kernel()
def prune_by_counts(
    parent: np.ndarray, totals: np.ndarray, errors: np.ndarray, settings: TreeSettings
) -> np.ndarray:
    """Prune bottom-up from class counts alone, and return a mask of the nodes that end as leaves.

    Subtree raising needs the rows, so it is not tried.
    """
    leaf = np.ones(len(parent), np.bool_)
    expected, training_errors = np.zeros(len(parent)), np.zeros(len(parent))
    for node in range(len(parent) - 1, -1, -1):
        as_leaf = expected_errors(totals[node], errors[node], settings)
        saved = errors[node] - training_errors[node]
        if (
            leaf[node]
            or pruning_decision(saved, as_leaf, expected[node], math.inf, settings) == CUT
        ):
            leaf[node], expected[node], training_errors[node] = True, as_leaf, errors[node]
        if node:
            leaf[parent[node]] = False
            expected[parent[node]] += expected[node]
            training_errors[parent[node]] += training_errors[node]
    return leaf
