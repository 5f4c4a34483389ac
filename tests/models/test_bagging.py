import io
import itertools
import pickle
import threading

import dask
import dask.array as da
import dask.dataframe as dd
import learning
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import ROOT, computed, mixed_frame, no_compute, partitioned, write_lake

import dask_reduce as dr
from dask_reduce.io.parquet import ParquetPart

FEATURES = ["row", "x", "y", "n"]


def trees(**options):
    return dr.AverageSampler(DecisionTreeClassifier(), 5, 100, random_state=0, **options)


class Spy(DummyRegressor):
    def fit(self, X, y):
        self.rows_ = X["row"].tolist()
        return super().fit(X, y)


@pytest.fixture(scope="module")
def expected():
    return trees().fit(mixed_frame(), "label").predict(mixed_frame())


@pytest.mark.usefixtures("small_tasks")
def test_every_kind_gives_the_same_answers(as_input, expected):
    frame = mixed_frame()
    data = as_input(frame)
    model = trees().fit(data, "label")
    found = computed(model.predict(data, keep="row"))
    assert found.to_dict("list") == {"row": list(range(600)), "label": expected.tolist()}
    assert model.score(data, "label") == pytest.approx((expected == frame["label"]).mean())


@pytest.mark.usefixtures("no_threads")
@parametrize_with_checks(
    [dr.AverageSampler(model, 2) for model in (DecisionTreeClassifier(), DecisionTreeRegressor())]
)
def test_scikit_learns_contract(estimator, check):
    check(estimator)


def test_text_in_an_array_is_not_dropped_unseen():
    frame = mixed_frame()
    with pytest.raises(dr.InputTypeError, match="all numbers"):
        trees().fit(frame[["x", "city"]].to_numpy(), frame["label"])


def test_the_mean_and_the_vote():
    frame = mixed_frame().set_index(np.arange(600)[::-1])
    shallow = {"estimator__max_depth": 2}
    model = trees().set_params(**shallow).fit(frame, "city")
    mean = np.mean([tree.predict_proba(frame[FEATURES]) for tree in model.estimators_], axis=0)
    expected = pd.DataFrame(mean, frame.index, ["Kyiv", "Oslo", "Rome"])
    pd.testing.assert_frame_equal(model.predict_proba(frame), expected)
    assert model.predict(frame).tolist() == expected.idxmax(axis=1).tolist()
    model = trees(combine="vote").set_params(**shallow).fit(frame, "city")
    votes = pd.DataFrame([tree.predict(frame[FEATURES]) for tree in model.estimators_])
    assert model.predict(frame).tolist() == votes.mode().iloc[0].tolist()


def test_a_regressor_skips_rows_without_a_target():
    frame = mixed_frame().assign(y=lambda f: f["y"] + 1e9)
    frame.loc[:9, "y"] = np.inf
    model = dr.AverageSampler(DecisionTreeRegressor(), 4, random_state=0).fit(frame, "y")
    known = frame[10:].dropna(subset="y")
    mean = np.mean([m.predict(known[["row", "x", "n"]]) for m in model.estimators_], axis=0)
    np.testing.assert_allclose(model.predict(known), mean, rtol=1e-14)
    assert model.score(partitioned(frame, 4), "y") == pytest.approx(r2_score(known["y"], mean))
    assert not hasattr(model, "predict_proba")


def test_the_samples_are_exact_uniform_and_independent():
    model = dr.AverageSampler(Spy(), 40, 50, random_state=0)
    samples = [m.rows_ for m in model.fit(partitioned(mixed_frame(200), 11), "x").estimators_]
    assert {len(set(rows)) for rows in samples} == {50}
    assert stats.chisquare(np.bincount(np.concatenate(samples))).pvalue > 0.01
    shared = [len({*a} & {*b}) for a, b in itertools.combinations(samples, 2)]
    assert np.mean(shared) == pytest.approx(50 * 50 / 200, abs=0.5)


def test_features_are_read_once_and_models_train_side_by_side(tmp_path, monkeypatch):
    requests, read, both = [], ParquetPart.read, threading.Barrier(2, timeout=20)
    monkeypatch.setattr(ParquetPart, "read", lambda p, r: requests.append(r.columns) or read(p, r))

    class Waiting(Spy):
        def fit(self, X, y):
            both.wait()
            return super().fit(X, y)

    with dask.config.set(num_workers=2):
        dr.AverageSampler(Waiting(), 6).fit(write_lake(tmp_path, mixed_frame(), 1), "x")
    assert ["row" in columns for columns in requests] == [False, False, True]


def test_predictions_stay_lazy(tmp_path):
    frame = mixed_frame()
    model, lake = trees().fit(frame, "label"), write_lake(tmp_path, frame[FEATURES], 2)
    array = da.from_array(frame[FEATURES].to_numpy(), chunks=(250, 4))
    with no_compute():
        lazy = [model.predict(data) for data in (partitioned(frame, 3), array, lake)]
    assert all(map(isinstance, lazy, (dd.Series, da.Array, dr.Dataset)))
    for result in lazy:
        assert np.ravel(result.compute()).tolist() == model.predict(frame).tolist()
    assert model.predict(partitioned(frame[:1], 2)).compute().equals(model.predict(frame[:1]))


def test_arrays_and_scikit_learns_tools():
    X = np.random.default_rng(0).normal(size=(400, 3))
    y = np.where(X[:, 1] > 0, 7, 3)
    model = dr.AverageSampler(RidgeClassifier(), 3, random_state=0)
    assert cross_val_score(model, X, y, cv=2).min() > 0.9
    predicted = pickle.loads(pickle.dumps(model.fit(X, y))).predict(X)
    assert (predicted.shape, predicted.dtype, set(predicted)) == ((400,), y.dtype, {3, 7})
    with pytest.raises(dr.DataError, match="expecting 3"):
        model.predict(X[:, :2])


def test_a_rare_class_is_in_every_sample():
    frame = mixed_frame()
    frame.loc[5, "label"] = "rare"
    assert {len(tree.classes_) for tree in trees().fit(frame, "label").estimators_} == {3}


@pytest.mark.usefixtures("small_tasks")
def test_a_cluster_gives_what_threads_give(tmp_path):
    lake = write_lake(tmp_path, mixed_frame(), 3)

    def everything():
        lazy = [
            trees().fit(lake, "label").predict_proba(lake),
            dr.random_sample(lake, 99, replace=True, weights="n", random_state=0),
            dr.stratified_sample(lake, "y", 50, "neyman", bins=3, variable="x", random_state=0),
            dr.inverse_sample(lake, where=[("x", ">", 1)], n=5, random_state=0),
            dr.systematic_sample(lake, 7),
            *dr.train_test_split(lake, group="n", random_state=0),
            dr.incremental_sample(lake, "y", LinearRegression(), random_state=0).sample,
        ]
        return [result.compute() for result in lazy]

    expected = everything()
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    # Over TCP, tasks and results are pickled as they would be for another process.
    options |= {"processes": False, "protocol": "tcp"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster):
        for found, wanted in zip(everything(), expected, strict=True):
            pd.testing.assert_frame_equal(found, wanted)
        parts = dr.train_test_split(dd.from_pandas(mixed_frame(), npartitions=3).shuffle("n"))
        assert sorted(row for part in parts for row in part.compute()["row"]) == list(range(600))


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({"n_samples": 0}, "label", "n_samples must"),
        ({"n_rows": 601}, "label", "only 600"),
        ({"combine": "best"}, "label", "combine must"),
        ({"estimator": RidgeClassifier(), "combine": "mean"}, "label", "no probabilities"),
        ({"estimator": LinearRegression(), "combine": "vote"}, "x", "no classes"),
        ({"estimator": "tree"}, "label", "not a scikit-learn estimator"),
        ({"estimator": RidgeClassifier()}, "label", "RidgeClassifier failed: Input X contains NaN"),
        ({}, "x", "looks continuous"),
        ({}, None, "requires y"),
    ],
)
def test_impossible_requests(options, target, message):
    with pytest.raises(dr.ReduceError, match=message):
        trees().set_params(**options).fit(mixed_frame(), target)


def test_use_before_fit_a_missing_column_and_saving(tmp_path):
    with pytest.raises(dr.NotFittedError):
        trees().predict(mixed_frame())
    model = trees().fit(mixed_frame(), "label")
    with pytest.raises(dr.ColumnError, match="'x'"):
        model.predict(mixed_frame().drop(columns="x"))
    with pytest.raises(dr.PlanError, match="Pickle it"):
        model.save(tmp_path / "plan.json")


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_a_pickle_of_an_earlier_release_predicts_as_it_did(release):
    with (ROOT / f"tests/models/pickles/{release}.pickle").open("rb") as file:
        old = dr.AverageSampler.from_pickle(file)
    for sampler in (old, dr.AverageSampler.from_pickle(io.BytesIO(pickle.dumps(old)))):
        assert sampler.predict(learning.table(200)).sum() == pytest.approx(-0.026913617)
        assert sampler.score(learning.table(200), "b") == pytest.approx(-0.000337102)
