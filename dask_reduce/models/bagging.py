"""Average sampling, or bagging: many models, each from its own sample, answer together."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import pyarrow as pa
from sklearn.base import MetaEstimatorMixin, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if

from dask_reduce.base.estimator import Estimator
from dask_reduce.base.target import target_name, with_target_and_weights
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import as_names, subset, unused_name
from dask_reduce.core.params import one_of, whole_number
from dask_reduce.engine.apply import apply_step
from dask_reduce.engine.dataset import Mapped
from dask_reduce.engine.graph import call
from dask_reduce.engine.shuffle import fan_out
from dask_reduce.engine.sources import as_table, csv_formats, is_array, read
from dask_reduce.engine.step import Edit, Step
from dask_reduce.errors import InputTypeError, LimitError, ParameterError, PlanError
from dask_reduce.models.predict import PREDICTION, Predict, Predictor, score
from dask_reduce.models.scikit_learn import (
    TrainingTable,
    features_of,
    one_thread,
    running,
    seeded,
    target_of,
)
from dask_reduce.sampling.bottom_k_out_of_core import KeepBottomK, OutOfCoreBottomK
from dask_reduce.sampling.random_keys import RandomKeys, seed_of
from dask_reduce.sampling.stratified import quotas_for
from dask_reduce.sampling.thresholds import StratumIndex, Thresholds, Window

_BLOCK_CELLS = 1 << 21  # every model copies what it is given, so blocks are kept small


class Committee(Predictor):
    """Models that know the same features, and the same classes in the same order."""

    def __init__(self, models: Sequence[Any], labels: dict[str, Any], votes: bool) -> None:
        """`labels` maps each feature's column name to what the models call it."""
        self.models, self.labels, self.votes = models, labels, votes
        self.reads = list(labels)
        self.classes = pa.array(models[0].classes_) if is_classifier(models[0]) else None

    def predict(self, batch: Batch) -> np.ndarray:
        if self.classes is None:
            return np.concatenate([*self._blocks(batch)])
        return np.concatenate([block.argmax(axis=1) for block in self._blocks(batch)])

    def probabilities(self, batch: Batch) -> np.ndarray:
        return np.concatenate([*self._blocks(batch)]).T

    def truth_and_prediction(self, batch: Batch, target: str) -> tuple[np.ndarray, np.ndarray]:
        truth, predicted = target_of(batch.to_arrow([target]), target), self.predict(batch)
        return truth, predicted if self.classes is None else self.models[0].classes_[predicted]

    def _blocks(self, batch: Batch) -> Iterator[np.ndarray]:
        """The models' mean answer, for some rows at a time."""
        table = batch.to_arrow(self.labels)
        width = max(len(self.labels), 0 if self.classes is None else len(self.classes))
        step = max(1, _BLOCK_CELLS // width)
        for start in range(0, batch.num_rows, step):
            # The copy is one array, which spares each model joining the columns itself.
            features = features_of(table.slice(start, step), self.labels).copy()
            with one_thread(), running(self.models[0]):
                total: Any = sum(self._answer(model, features) for model in self.models)
            yield total / len(self.models)

    def _answer(self, model: Any, features: Any) -> np.ndarray:
        if self.classes is None:
            return np.asarray(model.predict(features), np.float64).reshape(len(features))
        if self.votes:
            return np.equal.outer(model.predict(features), model.classes_).astype(np.float64)
        return np.asarray(model.predict_proba(features), np.float64)


_DEFAULT_ROWS = 100_000
_DEFAULT_CELLS = 1 << 25
_MOST_CELLS = 1 << 30
_MOST_SAMPLES = 10_000


def _classifies(sampler: "AverageSampler") -> bool:
    return is_classifier(sampler.estimator)


class AverageSampler(MetaEstimatorMixin, Estimator):
    """Train a model on each of many random samples, and combine what they predict.

    The samples are independent, and each is without replacement. A classifier's are stratified,
    and hold every class. Rows without a target are left out. `fit` takes two passes over the
    target and one over the features, however many samples there are, and trains each model in a
    task of its own. The workers hold all the samples, which may have 2**30 values together.

    Parameters
    ----------
    estimator
        Any scikit-learn classifier or regressor. It is given pandas frames, with NaN for null
        and for infinity.
    n_samples
        How many samples, and so models.
    n_rows
        The rows in each. By default half of the table's, but at most 100,000, and fewer if the
        samples would have more than 2**25 values together.
    combine
        "mean" of the predictions or, for a classifier, of the probabilities; or "vote", where a
        tie goes to the first class. By default the mean, unless there are only classes to count.
    columns
        The features. By default the numbers and flags, or all columns for a pipeline that has an
        encoder or a ``ColumnTransformer``.
    random_state, key
        As in :func:`stratified_sample`. The seed also sets any of the estimator's that is None.

    Attributes
    ----------
    estimators_ : list
        The fitted models.
    n_rows_ : int
        The rows in each sample.
    classes_ : numpy.ndarray
        A classifier's classes.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> from sklearn.linear_model import LinearRegression
    >>> frame = pd.DataFrame({"x": range(100), "y": range(0, 200, 2)})
    >>> model = dr.AverageSampler(LinearRegression(), n_samples=5, n_rows=20).fit(frame, "y")
    >>> model.predict(pd.DataFrame({"x": [1, 500]})).round().tolist()
    [2.0, 1000.0]
    """

    def __init__(
        self,
        estimator: Any,
        n_samples: int = 10,
        n_rows: int | None = None,
        combine: str | None = None,
        *,
        columns: Any = None,
        random_state: int | None = None,
        key: Any = None,
    ) -> None:
        self.estimator = estimator
        self.n_samples = n_samples
        self.n_rows = n_rows
        self.combine = combine
        self.columns = columns
        self.random_state = random_state
        self.key = key

    def fit(self, X: Any, y: Any) -> Self:
        """Draw the samples and train the models. `y` is a column's name or an array."""
        count = whole_number("n_samples", self.n_samples, 1, _MOST_SAMPLES)
        seed = seed_of(self.random_state)
        examples = TrainingTable.of(X, y, self.estimator, self.columns)
        votes, rows = self._votes(), self._rows(examples, count)
        dataset, strata = examples.dataset, examples.counts.strata
        quotas = quotas_for(strata, examples.sizes, rows, least=1)
        draws = [
            KeepBottomK(strata.by, RandomKeys.of(dataset.schema, seed, f"average/{i}", self.key))
            for i in range(count)
        ]
        shared = StratumIndex(strata)
        windows = tuple(Window.of_uniform(shared, draw.keys, quotas) for draw in draws)
        bottom_k = OutOfCoreBottomK(dataset, draws[0], examples.counts)
        thresholds = bottom_k.search(call("allocate", tuple, windows), rows)
        number = unused_name(dataset.schema, "sample")
        step = _KeepEachSample(draws, [*examples.features, examples.target], number)
        trainers = [
            functools.partial(
                _trained, seeded(self.estimator, (seed, i)), examples.labels, examples.target
            )
            for i in range(count)
        ]
        samples = Mapped(dataset, step, bottom_k.starts, thresholds)
        self.estimators_, self.n_rows_ = fan_out(samples, number, trainers).compute(), rows
        self._committee = Committee(self.estimators_, examples.labels, votes)
        self._prediction = examples.target if isinstance(y, str) else PREDICTION
        if _classifies(self):
            self.classes_ = self.estimators_[0].classes_
        self._csv_formats = csv_formats(examples.source)
        self._mark_fitted(examples.source.schema, y, examples.features)
        return self

    def _votes(self) -> bool:
        if not hasattr(self.estimator, "predict"):
            raise InputTypeError(f"{self.estimator!r} cannot predict. Give a model that can.")
        can_average = not _classifies(self) or hasattr(self.estimator, "predict_proba")
        if self.combine is None:
            return not can_average
        votes = one_of("combine", self.combine, ("mean", "vote")) == "vote"
        name = type(self.estimator).__name__
        if votes and not _classifies(self):
            raise ParameterError(f"{name} predicts no classes. Use combine='mean'.")
        if not votes and not can_average:
            raise ParameterError(f"{name} predicts no probabilities. Use combine='vote'.")
        return votes

    def _rows(self, examples: TrainingTable, count: int) -> int:
        cells = count * (len(examples.features) + 1)
        if self.n_rows is None:
            rows = min(-(-examples.sizes.sum() // 2), _DEFAULT_ROWS, _DEFAULT_CELLS // cells)
            return int(max(rows, np.count_nonzero(examples.sizes)))
        rows = whole_number("n_rows", self.n_rows, 1)
        if rows * cells > _MOST_CELLS and rows <= examples.sizes.sum():
            raise LimitError(
                f"{count:,} samples of {rows:,} rows have {rows * cells:,} values, but at most "
                f"{_MOST_CELLS:,} are held. Lower n_samples or n_rows, or choose columns."
            )
        return rows

    def predict(self, X: Any, keep: Any = None) -> Any:
        """The combined prediction for each row, named as the target was. Lazy input stays lazy.

        A frame gives a series, an array one of one dimension, and files a :class:`Dataset`. With
        `keep`, the result is a table that also has those columns of `X`.
        """
        self._require_fitted()
        result = self._predicted(X, [self._prediction], keep, shares=False)
        if keep is not None or not hasattr(result, "ndim") or result.ndim == 1:
            return result
        return result[:, 0] if is_array(X) else result[self._prediction]

    @available_if(_classifies)
    def predict_proba(self, X: Any, keep: Any = None) -> Any:
        """A column for each class: the mean probability, or the share of the votes."""
        self._require_fitted()
        return self._predicted(X, [str(label) for label in self.classes_], keep, shares=True)

    def _predicted(self, X: Any, names: Sequence[str], keep: Any, shares: bool) -> Any:
        step = Predict(self._committee, names, as_names(keep), shares)
        state = Predict.state_of(self._committee)
        return apply_step(self.as_in_fit(X), step, self._array_labels(X), state)

    def _array_labels(self, X: Any) -> Sequence[Any]:
        """An array has the columns that `fit` was given, or only the features."""
        only_features = is_array(X) and len(as_table(X).columns) == len(self._labels)
        labels = self._labels if only_features else self._input_labels
        self._check_width(X, labels)
        return labels

    def score(self, X: Any, y: Any) -> float:
        """Accuracy, or R², over all the rows that have a target. Takes one pass."""
        self._require_fitted()
        if is_array(X) and target_name(y) is None and not hasattr(X, "chunks"):
            X = as_table(X).set_axis(self._array_labels(X), axis=1)
        dataset, target, _ = with_target_and_weights(X, read(self.as_in_fit(X)), y)
        return score(self._committee, dataset, target)

    def _fitted_state(self) -> NoReturn:
        raise PlanError("An AverageSampler holds your models, which JSON cannot. Pickle it.")

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.estimator_type, tags.target_tags.required = inner.estimator_type, True
        tags.classifier_tags, tags.regressor_tags = inner.classifier_tags, inner.regressor_tags
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = False
        tags.input_tags.allow_nan = inner.input_tags.allow_nan
        return tags


class _KeepEachSample(Step):
    """Each row once for each sample that draws it, with that sample's number."""

    keeps_rows = False

    def __init__(self, draws: Sequence[KeepBottomK], columns: Sequence[str], number: str) -> None:
        self.draws, self.columns, self.number = draws, columns, number
        self.reads, self.writes = draws[0].reads, (number,)

    def output(self, schema: pa.Schema) -> pa.Schema:
        return subset(schema, self.columns).append(pa.field(self.number, pa.int16()))

    def edit(self, batch: Batch, last: Sequence[Thresholds]) -> Edit:
        each = [draw.drawn(batch, own).rows for draw, own in zip(self.draws, last, strict=True)]
        rows = np.concatenate(each)
        order = np.argsort(rows, kind="stable")
        numbers = np.repeat(np.arange(len(each), dtype=np.int16), [*map(len, each)])
        checksum = self.draws[0].checksum(batch, last[0])
        return Edit(rows[order], lambda name: pa.array(numbers[order]), checksum)

    def verify(self, part: int, checksum: int, last: Sequence[Thresholds]) -> bool:
        return self.draws[0].verify(part, checksum, last[0])


def _trained(model: Any, labels: dict[str, Any], target: str, sample: pa.Table) -> Any:
    with one_thread(), running(model):
        model.fit(features_of(sample, labels), target_of(sample, target))
    return model
