"""Ready-made models, for those who name one rather than build it."""

from typing import Any

from sklearn import ensemble, linear_model, tree
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dask_reduce.cases.drawing import census_of
from dask_reduce.core.checks import require_rows
from dask_reduce.core.columns import FLAT, NUMBERS, kind_of, require
from dask_reduce.core.groups import By
from dask_reduce.errors import LimitError
from dask_reduce.graph.dataset import Dataset

#: Each name's regressor and classifier.
MODELS = {
    "boosting": (ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier),
    "forest": (ensemble.RandomForestRegressor, ensemble.RandomForestClassifier),
    "tree": (tree.DecisionTreeRegressor, tree.DecisionTreeClassifier),
    "linear": (linear_model.Ridge, linear_model.LogisticRegression),
}
_MOST_NUMBERED_CLASSES = 20


def model_for(name: str, dataset: Dataset, target: str) -> Any:
    """A classifier or a regressor, as the target calls for. All of them take nulls."""
    model = MODELS[name][_has_classes(dataset, target)]()
    if name == "boosting":
        return model.set_params(early_stopping=False)  # its own split fails on a class of one row
    if name == "linear":
        return make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), model)
    return model.set_params(min_samples_leaf=5)


def _has_classes(dataset: Dataset, target: str) -> bool:
    """Numbers are classes if they are whole and few. That takes a pass over them."""
    require(dataset.schema, target, FLAT)
    if kind_of(dataset.schema.field(target)) not in NUMBERS:
        return True
    try:
        strata = census_of(dataset, By((target,))).compute().strata
    except LimitError:
        return False
    require_rows(strata.rows.sum())
    values = strata.keys[0].drop_null().to_pylist()
    return len(values) <= _MOST_NUMBERED_CLASSES and all(value % 1 == 0 for value in values)
