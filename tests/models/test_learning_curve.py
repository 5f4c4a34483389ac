import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support import computed, mixed_frame, no_compute, partitioned

import dask_reduce as dr


@pytest.mark.usefixtures("small_tasks")
def test_every_kind_gives_the_same_curve(as_input):
    frame = mixed_frame()
    expected, found = (
        dr.incremental_sample(data, "label", DecisionTreeClassifier(), start=200, random_state=0)
        for data in (frame, as_input(frame))
    )
    pd.testing.assert_frame_equal(found.curve, expected.curve)
    assert computed(found.sample)["row"].tolist() == expected.sample["row"].tolist()


def test_samples_are_nested_and_the_score_is_on_other_rows():
    frame, trained, scored = mixed_frame(2000), [], []

    class Spy(LinearRegression):
        def fit(self, X, y):
            trained.append(set(X["row"]))
            return super().fit(X, y)

    def scoring(model, X, y):
        scored.append(set(X["row"]))
        return model.score(X, y)

    data = partitioned(frame, 3)
    found = dr.incremental_sample(
        data, "y", Spy(), scoring=scoring, start=100, patience=9, test_size=200
    )
    assert [*map(len, trained)] == found.curve.index.tolist()
    assert found.curve.index.tolist() == [100, 200, 400, 800, frame["y"].count() - 200]
    assert all(small < large for small, large in itertools.pairwise(trained))
    assert not trained[-1] & set().union(*scored)
    held = frame.loc[list(scored[0])]
    predicted = found.estimator.predict(held[["row", "x", "n"]])
    assert found.score == pytest.approx(r2_score(held["y"], predicted))
    assert not found.converged
    with no_compute():
        assert list(found.sample.columns) == list(frame.columns)
    assert set(found.sample.compute()["row"]) == trained[-1]


def test_it_goes_on_while_rows_help_and_stops_when_they_do_not(ax):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.integers(0, 500, 80_000)})
    frame["y"] = 1e-6 * rng.normal(size=500)[frame["x"]] + 3e-7 * rng.normal(size=len(frame))
    found = dr.incremental_sample(
        frame, "y", DecisionTreeRegressor(), start=100, tolerance=0.01, random_state=0
    )
    assert found.converged
    assert 3200 <= found.n_rows == len(found.sample) <= 12_800
    assert found.curve.index[-1] == 4 * found.n_rows
    assert found.plot_curve(ax).lines[0].get_ydata().tolist() == found.curve["score"].tolist()


@pytest.mark.usefixtures("no_threads")
def test_noise_is_not_taken_for_improvement():
    class Guess(DummyRegressor):
        def predict(self, X):
            return np.sin(X["row"].to_numpy() * 1e6 * self.constant_[0, 0])

    curves = [
        dr.incremental_sample(mixed_frame(1000), "x", Guess(), start=400, random_state=seed).curve
        for seed in range(30)
    ]
    last = pd.concat(curve[1:] for curve in curves)
    assert (last["gain"] > 0.01).sum() > 8
    assert last["improved"].sum() <= 4


@pytest.mark.parametrize("scoring", ["neg_log_loss", "balanced_accuracy", "roc_auc_ovr"])
def test_a_rare_class_is_in_every_sample_and_fold(scoring):
    frame = mixed_frame(1000)
    frame.loc[:2, "label"] = "rare"
    found = dr.incremental_sample(
        frame, "label", LogisticRegression(), columns="x", scoring=scoring, max_rows=50
    )
    assert found.estimator.classes_.tolist() == ["fine", "late", "rare"]
    assert np.isfinite(found.curve["error"]).all()


def test_a_pipeline_that_encodes_gets_text_and_a_target_may_be_an_array():
    frame = mixed_frame().dropna()
    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["city"])), LinearRegression())
    found = dr.incremental_sample(frame, (frame["city"] == "Oslo").to_numpy() * 2.5, model)
    assert found.score == pytest.approx(1)
    assert found.sample.equals(frame.loc[found.sample.index])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"growth": 1}, "growth must"),
        ({"start": 0}, "start must"),
        ({"max_rows": -1}, "max_rows must"),
        ({"tolerance": -1}, "tolerance must"),
        ({"test_size": 600}, "none to train on"),
        ({"scoring": "best"}, "scoring cannot"),
        ({"estimator": LinearRegression}, "Give an instance"),
        ({"target": "x"}, "looks continuous"),
        ({"estimator": LinearRegression()}, "number column is needed"),
    ],
)
def test_impossible_requests(options, message):
    arguments = {"target": "label", "estimator": DecisionTreeClassifier(), **options}
    with pytest.raises(dr.ReduceError, match=message):
        dr.incremental_sample(mixed_frame(), **arguments)
