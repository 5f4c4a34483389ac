"""Criteria that score a subset of the features from scatter matrices. Higher is better.

`Criterion` is the interface that the searches in `subsets` use. Sw, Sb and St are the within-class,
between-class and total scatter matrices.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from dask_reduce.selection.scatter import ClassScatter, ScatterMatrices
from dask_reduce.stats import chi_square

#: Added to the diagonal of a singular standardized matrix. A column that others determine then adds
#: nothing, and one that separates the classes perfectly has a large but finite score.
RIDGE = 1e-10
#: A standardized variance below this counts as zero.
_ZERO_VARIANCE = 1e-8
#: The kurtosis of an exponential distribution. A column above it has heavy tails.
_HEAVY_KURTOSIS = 9
_BLOCK_CELLS = 1 << 21


class Criterion(ABC):
    """Scores subsets of the features. A feature is identified by its position."""

    #: Limits on the subsets in an exhaustive search, and on the features in a backward search.
    max_subsets = 1 << 20
    max_backward_features = 128

    #: Each feature's mutual information with the target, in nats.
    relevance: np.ndarray

    @abstractmethod
    def redundancy(self, feature: int) -> np.ndarray:
        """Each feature's mutual information with `feature`, in nats."""

    @abstractmethod
    def scores(self, subsets: np.ndarray) -> np.ndarray:
        """The score of each row of `subsets`."""

    @abstractmethod
    def penalized(self, path: np.ndarray) -> np.ndarray:
        """The scores `path` of subsets of 1, 2, ... features, less what noise columns could add."""

    def scores_with(self, subset: Sequence[int], candidates: np.ndarray) -> np.ndarray:
        """The score of `subset` with each candidate in turn."""
        same = np.tile(np.array(subset, np.intp), (len(candidates), 1))
        return self.scores(np.column_stack([same, candidates]))

    def scores_without(self, subset: Sequence[int]) -> np.ndarray:
        """The score of `subset` without each member in turn."""
        return self.scores(np.array([np.delete(subset, i) for i in range(len(subset))]))

    def details(self, subset: Sequence[int]) -> dict[str, float]:
        """Extra columns for `SubsetSelector.path_`."""
        return {}


def _submatrices(matrices: np.ndarray, subsets: np.ndarray) -> np.ndarray:
    """The principal submatrix of each matrix for each row of `subsets`."""
    return matrices[..., subsets[:, :, None], subsets[:, None, :]]


def _ridge(matrices: np.ndarray) -> np.ndarray:
    """`RIDGE` times the identity if any of the matrices is nearly singular, and otherwise zeros."""
    ridge = RIDGE * np.eye(matrices.shape[-1])
    try:
        np.linalg.cholesky(matrices - ridge)
    except np.linalg.LinAlgError:
        return ridge
    return 0 * ridge


def _normal_information(correlations: np.ndarray) -> np.ndarray:
    """The mutual information, in nats, of two jointly normal variables with each correlation."""
    return -np.log1p(-np.minimum(np.square(correlations), 1 - RIDGE)) / 2


class _ScatterCriterion(Criterion):
    """A criterion that is computed from standardized scatter matrices."""

    # How many submatrices one subset needs, which sets how many subsets are scored at once.
    _matrices_per_subset = 2

    def __init__(self, scatter: ScatterMatrices) -> None:
        total, self.factor = scatter.standardized()
        self.total = total + _ridge(total - self.factor @ self.factor.T)
        self.rows, self.freedom = scatter.rows, scatter.freedom
        self.relevance = _normal_information(scatter.correlations())

    def redundancy(self, feature: int) -> np.ndarray:
        return _normal_information(self.total[feature])

    def scores(self, subsets: np.ndarray) -> np.ndarray:
        size = subsets.shape[1]
        step = max(_BLOCK_CELLS // (size * (size * self._matrices_per_subset + self.freedom)), 1)
        runs = (subsets[start : start + step] for start in range(0, len(subsets), step))
        return np.concatenate([*map(self._scores, runs)])

    @abstractmethod
    def _scores(self, subsets: np.ndarray) -> np.ndarray: ...

    def _chance_gain(self, freedom: float | np.ndarray) -> float | np.ndarray:
        """The chi-square value that the best noise column exceeds at most 1 time in 20, per row."""
        return chi_square.critical_value(freedom, 1 / (20 * len(self.total))) / self.rows

    def _within(self) -> np.ndarray:
        return self.total - self.factor @ self.factor.T


class _TraceCriterion(_ScatterCriterion):
    """tr(`matrix`^-1 Sb). One linear solve scores every addition, or every removal."""

    max_backward_features = 1000
    matrix: np.ndarray

    def _finish(self, traces: np.ndarray) -> np.ndarray:
        """Turn traces into scores."""
        return traces

    def _scores(self, subsets: np.ndarray) -> np.ndarray:
        factors = self.factor[subsets]
        solved = np.linalg.solve(_submatrices(self.matrix, subsets), factors)
        return self._finish(np.einsum("ijk,ijk->i", factors, solved))

    def scores_with(self, subset: Sequence[int], candidates: np.ndarray) -> np.ndarray:
        kept = np.array(subset, np.intp)
        root = np.linalg.cholesky(self.matrix[np.ix_(kept, kept)])
        known = np.linalg.solve(root, self.factor[kept])
        shared = np.linalg.solve(root, self.matrix[np.ix_(kept, candidates)])
        residual_variance = np.maximum(
            self.matrix[candidates, candidates] - np.square(shared).sum(axis=0), RIDGE
        )
        gains = (
            np.square(self.factor[candidates] - shared.T @ known).sum(axis=1) / residual_variance
        )
        return self._finish(np.square(known).sum() + gains)

    def scores_without(self, subset: Sequence[int]) -> np.ndarray:
        matrix, factor = self.matrix[np.ix_(subset, subset)], self.factor[list(subset)]
        solved = np.linalg.solve(matrix, np.hstack([factor, np.eye(len(matrix))]))
        weights, inverse = np.hsplit(solved, [factor.shape[1]])
        losses = np.square(weights).sum(axis=1) / inverse.diagonal()
        return self._finish((factor * weights).sum() - losses)


class ScatterRatio(_TraceCriterion):
    """The Hotelling-Lawley trace, tr(Sw^-1 Sb)."""

    def __init__(self, scatter: ScatterMatrices) -> None:
        super().__init__(scatter)
        self.matrix = self._within()

    def penalized(self, path: np.ndarray) -> np.ndarray:
        return path - np.cumsum(
            self._chance_gain(self.freedom) + np.r_[0, path[:-1]] * self._chance_gain(1)
        )


class MultipleCorrelation(_TraceCriterion):
    """The multiple correlation R, or the root mean square of several canonical correlations."""

    def __init__(self, scatter: ScatterMatrices) -> None:
        super().__init__(scatter)
        self.matrix = self.total

    def _finish(self, traces: np.ndarray) -> np.ndarray:
        return np.sqrt(np.clip(traces / self.freedom, 0, 1))

    def penalized(self, path: np.ndarray) -> np.ndarray:
        unexplained = 1 - np.square(np.r_[0, path[:-1]])
        return np.square(path) - np.cumsum(
            unexplained * self._chance_gain(self.freedom) / self.freedom
        )


class Wilks(_ScatterCriterion):
    """The negative logarithm of Wilks' lambda, -ln(det Sw / det St)."""

    def __init__(self, scatter: ScatterMatrices) -> None:
        super().__init__(scatter)
        self.total_and_within = np.stack([self.total, self._within()])

    def _scores(self, subsets: np.ndarray) -> np.ndarray:
        total, within = np.linalg.slogdet(_submatrices(self.total_and_within, subsets))[1]
        return total - within

    def penalized(self, path: np.ndarray) -> np.ndarray:
        return path - np.arange(1, len(path) + 1) * self._chance_gain(self.freedom)


class _DensityCriterion(_ScatterCriterion):
    """A distance between normal class densities, averaged over pairs of classes by their priors."""

    #: For two similar classes, the ratio of this distance to the squared Mahalanobis distance.
    _per_mahalanobis: float

    def __init__(self, scatter: ClassScatter, kurtoses: np.ndarray | None = None) -> None:
        super().__init__(scatter)
        self.means, self._matrices_per_subset = (
            scatter.means / scatter.scale,
            2 * len(scatter.counts),
        )
        self.covariances = _regularized_covariances(scatter, kurtoses)
        a, b = (scatter.counts[i] / scatter.rows for i in np.triu_indices(len(scatter.counts), 1))
        self.weights = a * b / (a @ b)
        self.excess_kurtosis = (
            0.0 if kurtoses is None else float(kurtoses.max().clip(3, _HEAVY_KURTOSIS)) - 3
        )
        self.inverse_priors = float(self.weights @ (1 / a + 1 / b))

    @abstractmethod
    def pairs(self, subsets: np.ndarray) -> np.ndarray:
        """Distances by (pair of classes, subset), in the order of `np.triu_indices`."""

    def _scores(self, subsets: np.ndarray) -> np.ndarray:
        return self.weights @ self.pairs(subsets)

    def penalized(self, path: np.ndarray) -> np.ndarray:
        # The k-th feature adds a mean, a variance and k - 1 covariances as parameters. Heavy tails
        # make the estimate of the variance noisier than in a normal column.
        of_parameters = (
            self._chance_gain(np.arange(2, len(path) + 2))
            + self._chance_gain(1) * self.excess_kurtosis / 2
        )
        by_chance = (
            self._per_mahalanobis * of_parameters + np.r_[0, path[:-1]] * self._chance_gain(1) / 4
        )
        return path - np.cumsum(by_chance * self.inverse_priors)


def _shrink_heavy_tails(
    covariances: np.ndarray, pooled: np.ndarray, kurtoses: np.ndarray
) -> np.ndarray:
    """Shrink the class covariances towards the pooled covariance in heavy-tailed columns.

    The variance of a sparse or heavy-tailed column depends on a few rows. It differs much between
    classes by chance, and even a true difference says little about the other rows.
    """
    trust = np.sqrt((_HEAVY_KURTOSIS - 1) / (np.maximum(kurtoses, _HEAVY_KURTOSIS) - 1))
    if trust.min() == 1:
        return covariances
    # Shrink only each column's residual on the lighter-tailed columns. Those columns then stay
    # unchanged, a duplicate column stays a duplicate, and no variance becomes negative.
    order = np.argsort(-trust.round(9), kind="stable")
    root = np.linalg.cholesky(pooled[np.ix_(order, order)] + RIDGE * np.eye(len(order)))
    shrink = np.empty_like(pooled)
    shrink[np.ix_(order, order)] = np.linalg.solve(root.T, (root * np.sqrt(trust[order])).T).T
    return pooled + shrink @ (covariances - pooled) @ shrink.T


def _regularized_covariances(scatter: ClassScatter, kurtoses: np.ndarray | None) -> np.ndarray:
    """Standardized class covariances that can be inverted.

    In a direction in which a class has no variance, it takes the pooled variance. Otherwise a
    column that happens to be constant in one class would outweigh all others.
    """
    squares = scatter.squares / scatter.scale / scatter.scale[:, None]
    covariances = squares / np.maximum(scatter.counts - 1, 1)[:, None, None]
    pooled = squares.sum(axis=0) / max(scatter.rows - len(squares), 1)
    if kurtoses is not None:
        covariances = _shrink_heavy_tails(covariances, pooled, kurtoses)
    values, axes = np.linalg.eigh(pooled)
    roots, axes = np.sqrt(values[values > _ZERO_VARIANCE]), axes[:, values > _ZERO_VARIANCE]
    for covariance in covariances:
        variances, directions = np.linalg.eigh((axes / roots).T @ covariance @ (axes / roots))
        degenerate = (axes * roots) @ directions[:, variances < 10 * _ZERO_VARIANCE]
        covariance += degenerate @ degenerate.T
    return covariances + _ridge(covariances)


class Bhattacharyya(_DensityCriterion):
    _per_mahalanobis = 1 / 8

    def pairs(self, subsets: np.ndarray) -> np.ndarray:
        covariances, means = _submatrices(self.covariances, subsets), self.means[:, subsets]
        log_dets, distances = np.linalg.slogdet(covariances)[1], []
        for a in range(len(means) - 1):
            mixed, differences = (
                (covariances[a] + covariances[a + 1 :]) / 2,
                means[a] - means[a + 1 :],
            )
            mean_term = (differences * np.linalg.solve(mixed, differences[..., None])[..., 0]).sum(
                axis=-1
            )
            covariance_term = np.linalg.slogdet(mixed)[1] - (log_dets[a] + log_dets[a + 1 :]) / 2
            distances.append(mean_term / 8 + covariance_term / 2)
        return np.concatenate(distances)


class Divergence(_DensityCriterion):
    """The symmetric Kullback-Leibler divergence: the sum of both directions."""

    _per_mahalanobis = 1

    def pairs(self, subsets: np.ndarray) -> np.ndarray:
        covariances, means = _submatrices(self.covariances, subsets), self.means[:, subsets]
        inverses, distances = np.linalg.inv(covariances), []
        for a in range(len(means) - 1):
            later, differences = slice(a + 1, None), means[a] - means[a + 1 :]
            mean_term = np.einsum(
                "...i,...ij,...j", differences, inverses[a] + inverses[later], differences
            )
            covariance_term = (covariances[a] - covariances[later]) * (
                inverses[later] - inverses[a]
            )
            distances.append((mean_term + covariance_term.sum(axis=(-2, -1))) / 2)
        return np.concatenate(distances)


SCATTER_CRITERIA: dict[str, Callable[[ScatterMatrices], Criterion]] = {
    "scatter": ScatterRatio,
    "wilks": Wilks,
    "correlation": MultipleCorrelation,
}
DENSITY_CRITERIA: dict[str, Callable[..., _DensityCriterion]] = {
    "bhattacharyya": Bhattacharyya,
    "divergence": Divergence,
}
