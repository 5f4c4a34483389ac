"""What a reduction costs LightGBM on unseen rows. This shares no code with dask_reduce."""

import fnmatch
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

MAX_LOSS = 0.01
PRECISION_LIMIT = 5 * MAX_LOSS  # a share of the average precision's own value
RARE_CLASS = 0.1
LARGE_SUBGROUP = 0.05
MIN_LEVEL_ROWS = 10
DRAWS = 40
# Without a penalty, leaves overshoot on a rare class, and a broken baseline is easy to match.
SETTINGS = {"lambda_l2": 10, "seed": 0, "force_col_wise": True, "verbose": -1}


@dataclass(eq=False)
class Table:
    """An input, rows that it does not hold, and what a careful user knows about its columns."""

    source: pd.DataFrame | Path
    unseen: pd.DataFrame
    target: str
    regression: bool = False
    exclude: tuple[str, ...] = ()
    group: str | None = None
    weights: str | None = None
    categories: tuple[str, ...] = ()  # stored as integers
    numbers: tuple[str, ...] = ()  # stored as text
    learning_rate: float = 0.1  # doubled on lakes, which would take thousands of rounds

    @cached_property
    def raw(self):
        """The input's rows that have a target."""
        whole = read(self.source) if isinstance(self.source, Path) else self.source
        return whole.dropna(subset=self.target)

    @cached_property
    def zstandard_bytes(self):
        """Of the input without its excluded columns."""
        if isinstance(self.source, Path):
            parts = map(pq.read_table, self.source.glob("*.parquet"))
        else:
            parts = [pa.Table.from_pandas(self.source, preserve_index=False)]
        return sum(zstandard_size(p.drop_columns(self.excluded(p.column_names))) for p in parts)

    def excluded(self, names):
        return [name for glob in self.exclude for name in fnmatch.filter(names, glob)]

    @cached_property
    def classes(self):
        """Those of the unseen rows, which leaves out a mistyped label."""
        return pd.Index(sorted(self.unseen[self.target].unique()))

    @cached_property
    def baseline(self):
        """The model of all raw rows."""
        return train(self, self.raw, self.unseen)

    def features(self, frame):
        others = (self.target, self.group, self.weights, "sample_weight")
        excluded = self.excluded(frame)
        return [name for name in frame if name not in others and name not in excluded]

    def truth(self, frame):
        """The target as numbers. A label that is not among the classes is -1."""
        column = frame[self.target]
        return column.to_numpy(float) if self.regression else self.classes.get_indexer(column)

    def row_weights(self, frame):
        """A sample's weights already include the input's own."""
        name = "sample_weight" if "sample_weight" in frame else self.weights
        return frame[name].to_numpy(float) if name else np.ones(len(frame))


@dataclass
class Model:
    predictions: np.ndarray = field(repr=False)  # of the unseen rows; a column for each class
    seconds: float


@dataclass
class Loss:
    name: str
    value: float
    noise: float  # half the 95% interval
    limit: float

    @property
    def share(self):
        """Of the limit, which puts unlike losses on one scale."""
        return self.value / self.limit

    @property
    def exceeded(self):
        return self.value > self.limit + self.noise

    @property
    def doubled(self):
        """Twice the limit, unless noise could explain all of the excess."""
        return self.exceeded and self.value > 2 * self.limit

    def __str__(self):
        return f"{self.name} {self.value:+.4f} +- {self.noise:.4f}"


def zstandard_size(data):
    pq.write_table(data, counter := pa.MockOutputStream(), compression="zstd")
    return counter.size()


def read(folder):
    """With text as categories, to save memory."""
    schema = pyarrow.dataset.dataset(folder).schema
    text = [column.name for column in schema if column.type in (pa.string(), pa.large_string())]
    return pq.read_table(folder, read_dictionary=text).to_pandas(
        split_blocks=True, self_destruct=True
    )


def as_numbers(column):
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0, tz=column.dt.tz)) / pd.Timedelta(days=1)
    elif column.dtype.kind not in "iufb":
        column = pd.to_numeric(column.astype(object), errors="coerce")
    return column.to_numpy(np.float32, na_value=np.nan)


def as_codes(column, levels):
    """0 for null, and 1 for any rare or new level, so that having a value at all can count."""
    return np.where(column.isna(), 0, levels.get_indexer(column) + 2)


def matrices(table, *frames):
    """The first frame's features in each frame, and which of them are categories."""
    names = table.features(frames[0])
    encoded = [np.empty((len(frame), len(names)), np.float32) for frame in frames]
    categories = []
    for i, name in enumerate(names):
        is_text = frames[0][name].dtype.kind not in "iufbM" and name not in table.numbers
        levels = None
        if is_text or name in table.categories:
            counts = frames[0][name].value_counts()
            levels = pd.Index(sorted(counts.index[counts >= MIN_LEVEL_ROWS]))
            categories.append(i)
        for matrix, frame in zip(encoded, frames, strict=True):
            column = frame[name]
            matrix[:, i] = as_numbers(column) if levels is None else as_codes(column, levels)
    return *encoded, categories


def stopping_rows(strata):
    """A random tenth of each stratum."""
    rng, chosen = np.random.default_rng(0), np.zeros(len(strata), bool)
    for stratum in np.unique(strata):
        chosen[rng.permutation(np.flatnonzero(strata == stratum))[9::10]] = True
    return chosen


def train(table, rows, unseen):
    """LightGBM on `rows`, stopped early by a tenth of them."""
    usable = (table.row_weights(rows) > 0) & (table.regression | (table.truth(rows) >= 0))
    rows = rows if usable.all() else rows[usable]
    y, weights = table.truth(rows), table.row_weights(rows)
    classes = 1 if table.regression else len(table.classes)
    if not table.features(rows):
        constant = np.average(y, weights=weights) if table.regression else 1 / classes
        return Model(np.full((len(unseen), classes), constant), 0.0)
    x, unseen_x, categories = matrices(table, rows, unseen)
    settings = SETTINGS | {"learning_rate": table.learning_rate}
    if classes > 2:
        settings |= {"objective": "multiclass", "num_class": classes}
    else:
        settings |= {"objective": "regression" if table.regression else "binary"}
    stopping = stopping_rows(np.zeros(len(y)) if table.regression else y)

    start = time.perf_counter()
    fitted, watched = (
        lightgbm.Dataset(x[part], y[part], weight=weights[part], categorical_feature=categories)
        for part in (~stopping, stopping)
    )
    stop = lightgbm.early_stopping(20, verbose=False)
    booster = lightgbm.train(settings, fitted, 1000, [watched], callbacks=[stop])
    seconds = time.perf_counter() - start

    predictions = booster.predict(unseen_x).reshape(len(unseen), -1)
    return Model(
        np.hstack([1 - predictions, predictions]) if classes == 2 else predictions, seconds
    )


# Each metric gives a function of the rows' weights, so that a bootstrap sorts only once.


def r2(truth, predictions):
    errors = (truth - predictions[:, 0]) ** 2

    def score(weights):
        return 1 - weights @ errors / (weights @ (truth - np.average(truth, weights=weights)) ** 2)

    return score


def auc(hits, misses):
    """From the weights of the class and of the rest at each score, highest first."""
    return misses @ (hits.cumsum() - hits / 2) / (hits.sum() * misses.sum())


def average_precision(hits, misses):
    return hits @ (hits.cumsum() / np.maximum((hits + misses).cumsum(), 1e-12)) / hits.sum()


def one_against_rest(measure, classes):
    """The metric that is the mean of `measure` over these classes."""

    def metric(truth, predictions):
        ranked = [
            (truth == c, np.unique(-predictions[:, c], return_inverse=True)[1]) for c in classes
        ]

        def score(weights):
            tallies = [
                (np.bincount(ranks, weights * members), np.bincount(ranks, weights * ~members))
                for members, ranks in ranked
            ]
            return np.mean([measure(*tally) for tally in tallies])

        return score

    return metric


def paired_loss(table, model, metric, rows=slice(None)):
    """The baseline's score, the model's loss, and its noise by a Bayesian bootstrap."""
    unseen = table.unseen[rows]
    truth, weights = table.truth(unseen), table.row_weights(unseen)
    before, after = (metric(truth, each.predictions[rows]) for each in (table.baseline, model))
    units = pd.factorize(unseen[table.group])[0] if table.group else np.arange(len(unseen))
    rng = np.random.default_rng(0)
    draws = (weights * rng.exponential(size=units.max() + 1)[units] for _ in range(DRAWS))
    noise = 1.96 * np.std([before(draw) - after(draw) for draw in draws], ddof=1)
    return before(weights), before(weights) - after(weights), noise


def is_reduced(table, small, small_unseen):
    """Whether any rows, features or distinct values are gone."""
    return len(small) < len(table.raw) or any(
        name not in small or small_unseen[name].nunique() < table.unseen[name].nunique()
        for name in table.features(table.raw)
    )


def losses(table, small, small_unseen, by=None):
    """Every loss that has a limit: the main one, then those of rare classes and of subgroups."""
    model = train(table, small, small_unseen)
    name, metric, rare = "R2", r2, []
    if not table.regression:
        count = len(table.classes)
        name, metric = "AUC", one_against_rest(auc, range(count) if count > 2 else [1])
        shares = np.bincount(table.truth(table.raw) + 1, table.row_weights(table.raw))[1:]
        rare = np.flatnonzero(shares < RARE_CLASS * shares.sum())
    found = [Loss(name, *paired_loss(table, model, metric)[1:], MAX_LOSS)]
    if len(rare):
        score, loss, noise = paired_loss(table, model, one_against_rest(average_precision, rare))
        found.append(Loss("share of precision", loss / score, noise / score, PRECISION_LIMIT))
    if by:
        shares = table.raw[by].value_counts(normalize=True)
        for level in shares.index[shares >= LARGE_SUBGROUP]:
            rows = (table.unseen[by] == level).to_numpy(bool)
            found.append(Loss(level, *paired_loss(table, model, metric, rows)[1:], MAX_LOSS))
    return found
