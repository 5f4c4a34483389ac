"""CAIM: class-attribute interdependence maximization."""

import numpy as np

from dask_reduce.binning.supervised import SupervisedBinner
from dask_reduce.core.jit import kernel
from dask_reduce.stats.entropy import cumulative_counts


class CAIMBinner(SupervisedBinner):
    """Add the cut that most raises the mean over bins of (largest class count)**2 / rows.

    Cuts are added while that mean rises, and in any case until there is a bin for each class. So
    even a column of noise gets that many, unless `n_bins` is less. Passes, memory, error bounds and
    the parameters are those of :class:`MDLPBinner`.

    See Also
    --------
    MDLPBinner : Gives a column of noise a single bin.
    ChiMergeBinner : Bottom-up merging by a chi-square test.

    Notes
    -----
    This is Kurgan and Cios' CAIM discretization (class-attribute interdependence maximization).

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["c"] * 15})
    >>> dr.CAIMBinner().fit(frame, "label").cuts_
    {'x': array([19.5, 44.5])}
    """

    _tests_cuts = False

    def _splits(self, counts: np.ndarray, max_bins: int) -> np.ndarray:
        running = cumulative_counts(counts)
        classes = np.count_nonzero(running[-1])
        total, splits = _score(running, 0, len(counts)), []
        candidates = {(0, len(counts)): _best_split(running, 0, len(counts))}
        while len(candidates) < min(max_bins, len(counts)):
            first, stop = max(sorted(candidates), key=lambda interval: candidates[interval][0])
            (gain, split), bins = candidates[first, stop], len(candidates)
            if bins >= classes and (total + gain) / (bins + 1) <= total / bins:
                break
            del candidates[first, stop]
            candidates |= {
                pair: _best_split(running, *pair) for pair in ((first, split), (split, stop))
            }
            total += gain
            splits.append(split)
        return np.array(sorted(splits), np.int64)


@kernel()
def _score(running: np.ndarray, first: int, stop: int) -> float:
    """Return an interval's term of the CAIM criterion: (largest class count)**2 / rows."""
    largest = rows = 0
    for k in range(running.shape[1]):
        count = running[stop, k] - running[first, k]
        largest, rows = max(largest, count), rows + count
    return float(largest) * largest / rows


@kernel()
def _best_split(running: np.ndarray, first: int, stop: int) -> tuple[float, int]:
    """Return how much an interval's best split adds to the summed scores, and that split."""
    best, chosen = -np.inf, 0
    for split in range(first + 1, stop):
        score = _score(running, first, split) + _score(running, split, stop)
        if score > best * (1 + 1e-12):
            best, chosen = score, split
    return best - _score(running, first, stop), chosen
