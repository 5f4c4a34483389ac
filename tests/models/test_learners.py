import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score

from dask_reduce.core.batch import Batch
from dask_reduce.models.boosting import Boosting, Forest
from dask_reduce.models.inputs import Examples, Input
from dask_reduce.models.learner import FitOptions
from dask_reduce.models.linear import BestColumn, Linear


def examples(target, weights=None, **columns):
    """Integer columns are categories."""
    arrays = {
        Input(name, "category" if values.dtype.kind == "i" else "number"): values.astype(
            "u4" if values.dtype.kind == "i" else "f4"
        )
        for name, values in columns.items()
    }
    weights = np.ones(len(target)) if weights is None else weights
    units = np.random.default_rng(9).integers(0, 2**32, len(target), dtype="u4")
    return Examples(arrays, target, weights.astype("f4"), units)


def halves(rows):
    return rows.take(slice(len(rows) // 2)), rows.take(slice(len(rows) // 2, None))


def test_many_classes():
    x, luck = np.random.default_rng(0).normal(size=(2, 9000))
    classes = pd.qcut(x + luck, 25, labels=False)
    model = Boosting().fit([examples(classes[:3000], x=x[:3000])], FitOptions(25))
    best = LogisticRegression().fit(x[:, None], classes).predict_proba(x[3000:, None])
    predicted = model.predict(examples(classes[3000:], x=x[3000:])).astype(float)
    ours, possible = (
        roc_auc_score(classes[3000:], shares, multi_class="ovr")
        for shares in (predicted / predicted.sum(axis=1, keepdims=True), best)
    )
    assert ours > possible - 0.025


@pytest.mark.parametrize("seed", range(3))
def test_rare_positives(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4, 160_000))
    odds = x[0] + x[1] - 7.2
    rows = examples(
        (odds + rng.logistic(size=160_000) > 0).astype(int), **dict(zip("abcd", x, strict=True))
    )
    train, test = halves(rows)
    predicted = Boosting().fit([train], FitOptions(2)).predict(test)[:, 1]
    assert train.target.mean() < 0.003
    assert roc_auc_score(test.target, predicted) > roc_auc_score(test.target, odds[80_000:]) - 0.04


def test_large_categories_give_their_effects_and_interactions_but_no_noise():
    rng = np.random.default_rng(0)
    shop, left, right, idle = (rng.integers(0, size, 60_000) for size in (3000, 20, 20, 9000))
    signs = np.resize([-1, 1], 20)
    signal = rng.normal(size=3000)[shop] + signs[left] * signs[right]
    train, test = halves(
        examples(signal + rng.normal(size=60_000), shop=shop, a=left, b=right, idle=idle)
    )
    predicted = Boosting().fit([train], FitOptions(0)).predict(test)
    assert r2_score(test.target, predicted) > 0.55  # of 0.67; without either part, 0.33


def test_weighted_trees_are_as_good_as_scikit_learns_own():
    rng = np.random.default_rng(0)
    x, weights = rng.lognormal(size=4000), rng.choice([1e-9, 0.1, 3], 4000)
    truth = np.sin(2 * np.log(x)) + 50 * (weights < 0.1)
    x[::9] = np.nan
    rows = examples(truth, weights, x=x)
    theirs = HistGradientBoostingRegressor().fit(x[:, None], truth, weights).predict(x[:, None])
    assert r2_score(theirs, Boosting().fit([rows], FitOptions(0)).predict(rows)) > 0.98


@pytest.mark.parametrize("sign", [1, -1])
def test_weighted_trees_see_the_few_values_of_a_sparse_column(sign):
    rare = (np.arange(3000) < 400).astype(np.int64)
    x, weights = sign * rare * np.random.default_rng(0).lognormal(size=3000), 1 - 0.99 * rare
    rows = examples(rare, weights, x=x)
    assert roc_auc_score(rare, Boosting().fit([rows], FitOptions(2)).predict(rows)[:, 1]) > 0.998


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_linear_models_equal_scikit_learns(classes):
    rng = np.random.default_rng(0)
    x, weights = rng.uniform(size=(3, 2000)), rng.uniform(0.5, 1.5, 2000)
    target = 1e6 + 3 * x[0] - x[1] + rng.normal(size=2000)
    target = pd.qcut(target, classes, labels=False) if classes else target
    rows, matrix = examples(target, weights, a=x[0], b=x[1], c=x[2]), (x.T - 0.5) / x.std()
    oracle = (LogisticRegression() if classes else Ridge()).fit(matrix, target, weights)
    expected = oracle.predict_proba(matrix) if classes else oracle.predict(matrix)[:, None]
    np.testing.assert_allclose(
        Linear().fit([rows], FitOptions(classes)).predict(rows), expected, 0, 0.004
    )
    assert BestColumn().fit([rows], FitOptions(classes)).inputs == [Input("a", "number")]


@pytest.mark.parametrize("learner", [Boosting(), Forest(), Linear()], ids=lambda each: each.name)
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_chunks_on_disk_and_json_change_nothing(learner, classes, tmp_path):
    rng = np.random.default_rng(0)
    x, shop, kind = rng.normal(size=3000), rng.integers(0, 30, 3000), rng.integers(0, 3, 3000)
    target = x + shop % 2 + kind + rng.normal(size=3000)
    x[::7] = np.nan
    target = pd.qcut(target, classes, labels=False) if classes else target
    rows = examples(target, x=x, shop=shop, kind=kind)
    model = learner.fit([rows], FitOptions(classes))
    predicted = model.predict(rows)
    assert np.corrcoef(predicted[:, -1], target)[0, 1] > 0.6
    loaded = type(model).from_json(json.loads(json.dumps(model.to_json(), allow_nan=False)))
    np.testing.assert_allclose(loaded.predict(rows), predicted, atol=1e-6)
    chunks = [rows.take(slice(start, start + 1000)) for start in (0, 1000, 2000)]
    from_disk = learner.fit(chunks, FitOptions(classes, folder=str(tmp_path))).predict(rows)
    assert np.abs(from_disk - predicted).mean() < 0.01


@pytest.mark.parametrize("encode", [pa.array, lambda values: pa.array(values).dictionary_encode()])
def test_numbers_and_order_are_read_from_text(encode):
    texts = ["$1,234.50", " -2.5e3", "order-17", "12 kg", "0,75", "n/a", None]
    table = pa.table(
        {"x": encode(texts), "id": encode(["k-b", "k-a", None, "k-", "k-ab", "k-c", "k-b"])}
    )
    batch = Batch.of(table, table.schema)
    numbers = Input("x", "first number").read(batch)
    np.testing.assert_array_equal(numbers, [1234.5, -2500, 17, 12, 0.75, np.nan, np.nan])
    ranks = pd.Series(Input("id", "order", 2).read(batch)).rank()
    pd.testing.assert_series_equal(ranks, pd.Series(table["id"].to_pylist()).rank())


@pytest.mark.parametrize("learner", [Boosting(), Linear()], ids=["boosting", "linear"])
def test_changed_columns_are_predicted_as_new_rows_would_be(learner):
    rng = np.random.default_rng(0)
    level, (x, z) = rng.integers(0, 20, 2000), rng.normal(size=(2, 2000))
    rows = examples((x + z + level % 3).round().clip(0, 2).astype(int), level=level, x=x, z=z)
    model = learner.fit([rows], FitOptions(3))
    changes = [{key: values[::-1]} for key, values in rows.columns.items()]
    for change, predicted in zip(changes, model.predict_changed(rows, changes), strict=True):
        np.testing.assert_allclose(predicted, model.predict(rows.with_columns(change)), atol=1e-5)
        assert not np.allclose(predicted, model.predict(rows))
