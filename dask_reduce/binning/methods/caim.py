"""Kurgan and Cios' bins of greatest class-attribute interdependence."""

import numpy as np

from dask_reduce.binning.supervised import SupervisedBinner
from dask_reduce.core.jit import kernel
from dask_reduce.stats.entropy import running_counts


class CAIMBinner(SupervisedBinner):
    """Add the cut that most raises the mean over bins of (largest class count)**2 / rows.

    Cuts are added while that mean rises, and in any case until there is a bin for each class. So
    even a column of noise gets that many, unless `n_bins` is less. All else is as for
    :class:`MDLPBinner`.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["c"] * 15})
    >>> dr.CAIMBinner().fit(frame, "label").cuts_
    {'x': array([19.5, 44.5])}
    """

    _tests_cuts = False

    def _splits(self, counts: np.ndarray, most_bins: int) -> np.ndarray:
        running = running_counts(counts)
        classes = np.count_nonzero(running[-1])
        total, splits = _score(running, 0, len(counts)), []
        offers = {(0, len(counts)): _best_split(running, 0, len(counts))}
        while len(offers) < min(most_bins, len(counts)):
            first, stop = max(sorted(offers), key=lambda interval: offers[interval][0])
            (gain, split), bins = offers[first, stop], len(offers)
            if bins >= classes and (total + gain) / (bins + 1) <= total / bins:
                break
            del offers[first, stop]
            offers |= {
                pair: _best_split(running, *pair) for pair in ((first, split), (split, stop))
            }
            total += gain
            splits.append(split)
        return np.array(sorted(splits), np.int64)


@kernel()
def _score(running: np.ndarray, first: int, stop: int) -> float:
    most = rows = 0
    for k in range(running.shape[1]):
        count = running[stop, k] - running[first, k]
        most, rows = max(most, count), rows + count
    return float(most) * most / rows


@kernel()
def _best_split(running: np.ndarray, first: int, stop: int) -> tuple[float, int]:
    """How much an interval's best split adds to the summed scores, and that split."""
    best, chosen = -np.inf, 0
    for split in range(first + 1, stop):
        score = _score(running, first, split) + _score(running, split, stop)
        if score > best * (1 + 1e-12):
            best, chosen = score, split
    return best - _score(running, first, stop), chosen
