"""Ways through the subsets. Each gives the best subset that it finds of each size."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dask_reduce.features.criteria import Criterion

#: For each size, a subset and its score.
Path = dict[int, tuple[list[int], float]]

_TIED = 1e-9  # scores this close differ by rounding, which depends on the partitions
_PATIENCE = 5  # sizes past the best one
_OVERSHOOT = 2
_BLOCK = 1 << 15  # subsets


def all_subsets(features: int, size: int) -> Iterator[np.ndarray]:
    """Every subset of one size, in lexical order, some thousands at a time."""
    subsets = itertools.combinations(range(features), size)
    for _ in range(0, math.comb(features, size), _BLOCK):
        block = itertools.chain.from_iterable(itertools.islice(subsets, _BLOCK))
        yield np.fromiter(block, np.intp).reshape(-1, size)


def _best(scores: np.ndarray, preference: np.ndarray) -> int:
    """The highest score. Of tied ones, the most preferred, and then the first."""
    tied = scores >= scores.max() - _TIED * abs(scores.max())
    return int(np.where(tied, preference.round(9), -np.inf).argmax())


def _others(criterion: Criterion, subset: Sequence[int]) -> np.ndarray:
    return np.delete(np.arange(len(criterion.relevance)), list(subset))


def _grown(criterion: Criterion, subset: list[int]) -> tuple[list[int], float]:
    candidates = _others(criterion, subset)
    scores = criterion.added(subset, candidates)
    best = _best(scores, criterion.relevance[candidates])
    return [*subset, int(candidates[best])], float(scores[best])


def _shrunk(criterion: Criterion, subset: list[int]) -> tuple[list[int], float]:
    scores = criterion.removed(subset)
    worst = len(subset) - 1 - _best(scores[::-1], -criterion.relevance[subset[::-1]])
    return _scored(criterion, subset[:worst] + subset[worst + 1 :])


def _scored(criterion: Criterion, subset: list[int]) -> tuple[list[int], float]:
    return subset, float(criterion.scores(np.array([subset]))[0])


def _merits(criterion: Criterion, path: Path) -> np.ndarray:
    return criterion.merits(np.array([path[size][1] for size in sorted(path)]))


def _far_enough(criterion: Criterion, path: Path, size: int | None) -> bool:
    """Without a size, growing stops a few features after the merit has stopped rising."""
    if len(path) == len(criterion.relevance) or size is not None:
        return len(path) >= min(size or len(path), len(criterion.relevance))
    return len(path) > _PATIENCE and int(_merits(criterion, path).argmax()) < len(path) - _PATIENCE


def best_size(criterion: Criterion, path: Path, tolerance: float) -> int:
    """The fewest features whose merit is within a share `tolerance` of the best."""
    merits = _merits(criterion, path)
    return 1 + int((merits >= merits.max() - tolerance * abs(merits.max())).argmax())


def forward(criterion: Criterion, size: int | None) -> Path:
    path = {1: _grown(criterion, [])}
    while not _far_enough(criterion, path, size):
        path[len(path) + 1] = _grown(criterion, path[len(path)][0])
    return path


def backward(criterion: Criterion, size: int | None) -> Path:
    features = len(criterion.relevance)
    path = {features: _scored(criterion, list(range(features)))}
    for now in range(features, size or 1, -1):
        path[now - 1] = _shrunk(criterion, path[now][0])
    return path


def floating(criterion: Criterion, size: int | None) -> Path:
    """Pudil's search: after each step forward, step back for as long as that sets a record."""
    path: Path = {}

    def record(subset: list[int], score: float) -> bool:
        known = path.get(len(subset))
        if better := known is None or score > known[1] + _TIED * abs(known[1]):
            path[len(subset)] = subset, score
        return better

    now = 0
    while now < max(len(path), 1) or not _far_enough(criterion, path, size and size + _OVERSHOOT):
        record(*_grown(criterion, path[now][0] if now else []))
        now += 1
        while now > 2 and record(*_shrunk(criterion, path[now][0])):
            now -= 1
    return path


def exhaustive(criterion: Criterion, size: int | None) -> Path:
    features, path = len(criterion.relevance), {}
    for now in range(1, features + 1) if size is None else [size]:
        blocks = list(all_subsets(features, now))
        scores = np.concatenate([criterion.scores(block) for block in blocks])
        best = _best(scores, np.concatenate([criterion.relevance[b].sum(axis=1) for b in blocks]))
        path[now] = blocks[best // _BLOCK][best % _BLOCK].tolist(), float(scores[best])
    return path


def mrmr(criterion: Criterion, size: int | None) -> Path:
    """Peng's order: the most relevance, less the mean redundancy with those already chosen."""
    path: Path = {}
    subset: list[int] = []
    redundancy = np.zeros(len(criterion.relevance))
    while not (path and _far_enough(criterion, path, size)):
        candidates = _others(criterion, subset)
        relevance = criterion.relevance[candidates]
        gains = relevance - redundancy[candidates] / max(len(subset), 1)
        # A constant is redundant with nothing, but must not come before a column that tells.
        best = _best(np.where(relevance > 0, gains, -np.inf), relevance)
        subset = [*subset, int(candidates[best])]
        path[len(subset)] = _scored(criterion, subset)
        redundancy += criterion.redundancy(subset[-1])
    return path


SEARCHES: dict[str, Callable[[Criterion, int | None], Path]] = {
    search.__name__: search for search in (forward, backward, floating, exhaustive, mrmr)
}
