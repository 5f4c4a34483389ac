"""A table to learn from, and a check of a reduction by other code."""

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import r2_score, roc_auc_score


def table(rows=12_000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 4)), columns=["a", "b", "noise", "more noise"])
    frame["kind"] = pd.Categorical(rng.choice(["u", "v", "w"], rows))
    signal = 2 * frame["a"] - 1.5 * frame["b"] + 2 * (frame["kind"] == "v")
    return frame.assign(label=signal + rng.logistic(size=rows) > 0)


def loss_by_other_code(reducer, frame, unseen, target="label"):
    """What a user would measure: plain scikit-learn, on rows that the fit never saw."""

    def score(train, test):
        names = [name for name in train if name not in (target, "sample_weight")]
        numeric = train[target].dtype.kind == "f"
        model = HistGradientBoostingRegressor if numeric else HistGradientBoostingClassifier
        model = model(random_state=1).fit(train[names], train[target], train.get("sample_weight"))
        if numeric:
            return r2_score(test[target], model.predict(test[names]))
        return roc_auc_score(test[target], model.predict_proba(test[names])[:, 1])

    return score(frame, unseen) - score(reducer.reduce(frame), reducer.transform(unseen))


def features(reducer):
    return reducer.fates_.query("action != 'dropped' and reason == 'feature'").index.tolist()


class SlopeThroughZero(RegressorMixin, BaseEstimator):
    """A model whose pickle holds nothing of scikit-learn's that a release of it could change."""

    def fit(self, X, y):
        self.slope_ = float(np.sum(X["a"] * y) / np.sum(X["a"] ** 2))
        return self

    def predict(self, X):
        return self.slope_ * X["a"].to_numpy()

    def __getstate__(self):
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
