"""How good a subset of the features is, judged from scatter matrices. Higher is better.

Criteria that need the rows themselves, and so judge a subset on a bounded sample.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from dask_reduce.selection.scatter import ClassScatter, ScatterMatrices
from dask_reduce.stats import chi_square

#: Added to each variance of a singular matrix, in standard scores. A column that others determine
#: then adds nothing, and one that parts the classes perfectly scores very high, but not infinitely.
RIDGE = 1e-10
_FLAT = 1e-8
_HEAVY = 9  # the kurtosis of an exponential distribution
_BLOCK_CELLS = 1 << 21


class Criterion(ABC):
    """Features are known by their positions."""

    #: The most subsets that an exhaustive search tries, and features that a backward one takes.
    most_subsets = 1 << 20
    most_backward = 128

    #: How much each feature alone tells of the target, in nats.
    relevance: np.ndarray

    @abstractmethod
    def redundancy(self, feature: int) -> np.ndarray:
        """How much each feature tells of the given one, in nats."""

    @abstractmethod
    def scores(self, subsets: np.ndarray) -> np.ndarray:
        """The score of each row of `subsets`."""

    @abstractmethod
    def merits(self, path: np.ndarray) -> np.ndarray:
        """The scores of subsets of 1, 2, ... features, less what as many noise columns may add."""

    def added(self, subset: Sequence[int], candidates: np.ndarray) -> np.ndarray:
        """The score of `subset` with each candidate in turn."""
        same = np.tile(np.array(subset, np.intp), (len(candidates), 1))
        return self.scores(np.column_stack([same, candidates]))

    def removed(self, subset: Sequence[int]) -> np.ndarray:
        """The score of `subset` without each member in turn."""
        return self.scores(np.array([np.delete(subset, i) for i in range(len(subset))]))

    def details(self, subset: Sequence[int]) -> dict[str, float]:
        """What the path shows beside the score."""
        return {}


def _blocks(matrices: np.ndarray, subsets: np.ndarray) -> np.ndarray:
    return matrices[..., subsets[:, :, None], subsets[:, None, :]]


def _ridge(matrices: np.ndarray) -> np.ndarray:
    """What to add to these, so that they can be solved."""
    ridge = RIDGE * np.eye(matrices.shape[-1])
    try:
        np.linalg.cholesky(matrices - ridge)
    except np.linalg.LinAlgError:
        return ridge
    return 0 * ridge


def _normal_information(correlations: np.ndarray) -> np.ndarray:
    return -np.log1p(-np.minimum(np.square(correlations), 1 - RIDGE)) / 2


class _OfScatter(Criterion):
    _matrices = 2

    def __init__(self, scatter: ScatterMatrices) -> None:
        total, self.factor = scatter.standardized()
        self.total = total + _ridge(total - self.factor @ self.factor.T)
        self.rows, self.freedom = scatter.rows, scatter.freedom
        self.relevance = _normal_information(scatter.correlations())

    def redundancy(self, feature: int) -> np.ndarray:
        return _normal_information(self.total[feature])

    def scores(self, subsets: np.ndarray) -> np.ndarray:
        size = subsets.shape[1]
        step = max(_BLOCK_CELLS // (size * (size * self._matrices + self.freedom)), 1)
        runs = (subsets[start : start + step] for start in range(0, len(subsets), step))
        return np.concatenate([*map(self._scores, runs)])

    @abstractmethod
    def _scores(self, subsets: np.ndarray) -> np.ndarray: ...

    def _luck(self, freedom: float | np.ndarray) -> float | np.ndarray:
        """A chi-square that the best noise column passes one time in 20 at most, over the rows."""
        return chi_square.critical_value(freedom, 1 / (20 * len(self.total))) / self.rows

    def _within(self) -> np.ndarray:
        return self.total - self.factor @ self.factor.T


class _Trace(_OfScatter):
    """tr(`matrix`^-1 Sb). One solution gives the gain, or the loss, of every single change."""

    most_backward = 1000
    matrix: np.ndarray

    def _finish(self, traces: np.ndarray) -> np.ndarray:
        return traces

    def _scores(self, subsets: np.ndarray) -> np.ndarray:
        factors = self.factor[subsets]
        solved = np.linalg.solve(_blocks(self.matrix, subsets), factors)
        return self._finish(np.einsum("ijk,ijk->i", factors, solved))

    def added(self, subset: Sequence[int], candidates: np.ndarray) -> np.ndarray:
        kept = np.array(subset, np.intp)
        root = np.linalg.cholesky(self.matrix[np.ix_(kept, kept)])
        known = np.linalg.solve(root, self.factor[kept])
        shared = np.linalg.solve(root, self.matrix[np.ix_(kept, candidates)])
        left = np.maximum(
            self.matrix[candidates, candidates] - np.square(shared).sum(axis=0), RIDGE
        )
        gains = np.square(self.factor[candidates] - shared.T @ known).sum(axis=1) / left
        return self._finish(np.square(known).sum() + gains)

    def removed(self, subset: Sequence[int]) -> np.ndarray:
        matrix, factor = self.matrix[np.ix_(subset, subset)], self.factor[list(subset)]
        solved = np.linalg.solve(matrix, np.hstack([factor, np.eye(len(matrix))]))
        weights, inverse = np.hsplit(solved, [factor.shape[1]])
        losses = np.square(weights).sum(axis=1) / inverse.diagonal()
        return self._finish((factor * weights).sum() - losses)


class ScatterRatio(_Trace):
    """tr(Sw^-1 Sb)."""

    def __init__(self, scatter: ScatterMatrices) -> None:
        super().__init__(scatter)
        self.matrix = self._within()

    def merits(self, path: np.ndarray) -> np.ndarray:
        return path - np.cumsum(self._luck(self.freedom) + np.r_[0, path[:-1]] * self._luck(1))


class MultipleCorrelation(_Trace):
    """R. For more than two classes, the root mean square of the canonical correlations."""

    def __init__(self, scatter: ScatterMatrices) -> None:
        super().__init__(scatter)
        self.matrix = self.total

    def _finish(self, traces: np.ndarray) -> np.ndarray:
        return np.sqrt(np.clip(traces / self.freedom, 0, 1))

    def merits(self, path: np.ndarray) -> np.ndarray:
        unexplained = 1 - np.square(np.r_[0, path[:-1]])
        return np.square(path) - np.cumsum(unexplained * self._luck(self.freedom) / self.freedom)


class Wilks(_OfScatter):
    """-ln(|Sw| / |St|)."""

    def __init__(self, scatter: ScatterMatrices) -> None:
        super().__init__(scatter)
        self.both = np.stack([self.total, self._within()])

    def _scores(self, subsets: np.ndarray) -> np.ndarray:
        total, within = np.linalg.slogdet(_blocks(self.both, subsets))[1]
        return total - within

    def merits(self, path: np.ndarray) -> np.ndarray:
        return path - np.arange(1, len(path) + 1) * self._luck(self.freedom)


class _OfDensities(_OfScatter):
    """A distance between two classes' normal densities, averaged by the pairs' priors."""

    #: The distance of two close classes, over their squared Mahalanobis distance.
    _unit: float

    def __init__(self, scatter: ClassScatter, kurtoses: np.ndarray | None = None) -> None:
        super().__init__(scatter)
        self.means, self._matrices = scatter.means / scatter.scale, 2 * len(scatter.counts)
        self.covariances = _regular(scatter, kurtoses)
        a, b = (scatter.counts[i] / scatter.rows for i in np.triu_indices(len(scatter.counts), 1))
        self.weights = a * b / (a @ b)
        self.excess = 0.0 if kurtoses is None else float(kurtoses.max().clip(3, _HEAVY)) - 3
        self.sparsity = float(self.weights @ (1 / a + 1 / b))

    @abstractmethod
    def pairs(self, subsets: np.ndarray) -> np.ndarray:
        """Distances by (pair of classes, subset), in the order of `np.triu_indices`."""

    def _scores(self, subsets: np.ndarray) -> np.ndarray:
        return self.weights @ self.pairs(subsets)

    def merits(self, path: np.ndarray) -> np.ndarray:
        # The k-th feature brings a mean, a variance and k - 1 covariances. Heavy tails make
        # the variance less sure than in a normal column.
        own = self._luck(np.arange(2, len(path) + 2)) + self._luck(1) * self.excess / 2
        luck = self._unit * own + np.r_[0, path[:-1]] * self._luck(1) / 4
        return path - np.cumsum(luck * self.sparsity)


def _tempered(covariances: np.ndarray, pooled: np.ndarray, kurtoses: np.ndarray) -> np.ndarray:
    """Class covariances, drawn towards the pooled one in the columns with heavy tails.

    The variance of a sparse or wild column rests on a few rows. It differs much between classes
    by chance, and says little of the other rows if it truly differs.
    """
    trust = np.sqrt((_HEAVY - 1) / (np.maximum(kurtoses, _HEAVY) - 1))
    if trust.min() == 1:
        return covariances
    # Only the part of a column that the more trusted do not predict is changed. So those stay as
    # they are, a copy stays a copy, and no variance becomes negative.
    order = np.argsort(-trust.round(9), kind="stable")
    root = np.linalg.cholesky(pooled[np.ix_(order, order)] + RIDGE * np.eye(len(order)))
    shrink = np.empty_like(pooled)
    shrink[np.ix_(order, order)] = np.linalg.solve(root.T, (root * np.sqrt(trust[order])).T).T
    return pooled + shrink @ (covariances - pooled) @ shrink.T


def _regular(scatter: ClassScatter, kurtoses: np.ndarray | None) -> np.ndarray:
    """Class covariances in standard scores. Where one has no variance, it takes the pooled one.

    Otherwise a column that happens to be constant in one class would outweigh all others.
    """
    squares = scatter.squares / scatter.scale / scatter.scale[:, None]
    covariances = squares / np.maximum(scatter.counts - 1, 1)[:, None, None]
    pooled = squares.sum(axis=0) / max(scatter.rows - len(squares), 1)
    if kurtoses is not None:
        covariances = _tempered(covariances, pooled, kurtoses)
    values, axes = np.linalg.eigh(pooled)
    roots, axes = np.sqrt(values[values > _FLAT]), axes[:, values > _FLAT]
    for covariance in covariances:
        own, directions = np.linalg.eigh((axes / roots).T @ covariance @ (axes / roots))
        flat = (axes * roots) @ directions[:, own < 10 * _FLAT]
        covariance += flat @ flat.T
    return covariances + _ridge(covariances)


class Bhattacharyya(_OfDensities):
    _unit = 1 / 8

    def pairs(self, subsets: np.ndarray) -> np.ndarray:
        covariances, means = _blocks(self.covariances, subsets), self.means[:, subsets]
        sizes, distances = np.linalg.slogdet(covariances)[1], []
        for a in range(len(means) - 1):
            mixed, gaps = (covariances[a] + covariances[a + 1 :]) / 2, means[a] - means[a + 1 :]
            apart = (gaps * np.linalg.solve(mixed, gaps[..., None])[..., 0]).sum(axis=-1)
            unlike = np.linalg.slogdet(mixed)[1] - (sizes[a] + sizes[a + 1 :]) / 2
            distances.append(apart / 8 + unlike / 2)
        return np.concatenate(distances)


class Divergence(_OfDensities):
    """Kullback and Leibler's, summed over both directions."""

    _unit = 1

    def pairs(self, subsets: np.ndarray) -> np.ndarray:
        covariances, means = _blocks(self.covariances, subsets), self.means[:, subsets]
        inverses, distances = np.linalg.inv(covariances), []
        for a in range(len(means) - 1):
            later, gaps = slice(a + 1, None), means[a] - means[a + 1 :]
            apart = np.einsum("...i,...ij,...j", gaps, inverses[a] + inverses[later], gaps)
            unlike = (covariances[a] - covariances[later]) * (inverses[later] - inverses[a])
            distances.append((apart + unlike.sum(axis=(-2, -1))) / 2)
        return np.concatenate(distances)


OF_SCATTER: dict[str, Callable[[ScatterMatrices], Criterion]] = {
    "scatter": ScatterRatio,
    "wilks": Wilks,
    "correlation": MultipleCorrelation,
}
OF_DENSITIES: dict[str, Callable[..., _OfDensities]] = {
    "bhattacharyya": Bhattacharyya,
    "divergence": Divergence,
}
