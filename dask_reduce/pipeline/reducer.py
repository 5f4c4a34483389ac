"""The main job."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import pandas as pd

from dask_reduce.base.estimator import Transformer
from dask_reduce.base.labelled import KeepLabelled
from dask_reduce.base.plans import from_plan
from dask_reduce.base.targets import target_name, with_target
from dask_reduce.cases.drawing import Draw, Drawing
from dask_reduce.cases.keys import RandomKeys, seed_of
from dask_reduce.core.checks import require_rows, whole_number
from dask_reduce.core.columns import require
from dask_reduce.core.groups import By
from dask_reduce.errors import ParameterError
from dask_reduce.features.pca import PCA
from dask_reduce.graph.applying import apply_step, as_array, same_kind
from dask_reduce.graph.dataset import Dataset, Mapped
from dask_reduce.graph.sources import as_table, is_array, is_files, read
from dask_reduce.graph.steps import Step
from dask_reduce.pipeline.choosing import Job, as_given
from dask_reduce.pipeline.compatibility import blank_columns, used_types, with_fitted_keys
from dask_reduce.pipeline.fates import Fate, matching
from dask_reduce.pipeline.fitting import screen
from dask_reduce.pipeline.passes import planned_passes
from dask_reduce.pipeline.portraits import Portrait
from dask_reduce.pipeline.quality import Quality
from dask_reduce.pipeline.settings import check_settings, settled_fates
from dask_reduce.pipeline.shrink import Shrink
from dask_reduce.pipeline.strata import Strata
from dask_reduce.pipeline.survey import is_wide
from dask_reduce.summaries.bins import ByBins
from dask_reduce.values.binner import Binner, require_binner
from dask_reduce.values.bins import Bins

WEIGHT = "sample_weight"


class Reducer(Transformer):
    """Make a table as small as a stated loss of model quality allows.

    Removes excluded, constant, identifier-like and equivalent columns. A search on a bounded
    sample then chooses the features, their bins and the number of rows together, and the choice
    is scored once on separate test rows. If it misses there, only the lossless steps are kept.
    The target, hive keys, kept columns and nested columns never change. Rows without a target are
    counted and left out. `fit` takes up to three passes and `reduce` two more. Memory depends on
    the columns and `baseline_rows`, not on the table's rows.

    Parameters
    ----------
    exclude, keep
        Names or glob patterns of columns to remove, and to carry through untouched. `keep` wins.
        Neither kind is given to the learner.
    max_loss
        How far the AUC or R2 may fall. Without a target, it is the share of any number column's
        variance that may be lost. None skips the search and the check: redundant columns go,
        floats get 32 bins, and the other settings are applied as given.
    n_rows
        Fixes the size of the sample, which gets a ``sample_weight`` column.
    random_state
        The seed of the sample, the held-out rows and the learner.
    n_features
        Fixes the features: those of highest mutual information with the target.
    n_bins
        Fixes the bins: this many of equal count for each float column.
    binner
        Fixes the bins: any unfitted binner, for the float features or those that it names. It
        cannot be given with `n_bins`.
    pca
        Names or glob patterns of number columns to replace by their principal components.
    group, time
        Hold out whole groups of this column, or the latest rows by it. It is kept.
    learner
        A scikit-learn classifier or regressor, instead of histogram gradient boosting. It gets
        numbers, with NaN for null and target means for categories. It is not saved in a plan.
    metric
        "auc" or "r2". By default, a number target has classes if it has up to 20 whole values.
    baseline_rows
        The most rows that a model trains on.
    weights
        A column of existing weights. It is kept, and ``sample_weight`` is multiplied by it.
    columns
        The columns that may be dropped or binned. By default all; the others are kept.

    Attributes
    ----------
    quality_ : Quality or None
        The verdict, the loss with its interval, and possible leaks.
    fates_ : pandas.DataFrame
        For each input column and component: type, action, reason, detail, substitute and score.
    n_rows_ : int or None
        The size of the sample, if there is one.
    binner_, pca_
        The fitted binner, and the fitted PCA or None.
    n_rows_in_, n_rows_without_target_ : int

    Examples
    --------
    >>> import numpy as np, pandas as pd, dask_reduce as dr
    >>> x, noise, luck = np.random.default_rng(0).normal(size=(3, 8000))
    >>> frame = pd.DataFrame({"id": range(8000), "x": x, "noise": noise, "late": 3 * x > luck})
    >>> reducer = dr.Reducer(max_loss=0.02).fit(frame, "late")
    >>> reducer.fates_[["action", "reason"]]
             action      reason
    column
    id      dropped  identifier
    x        binned     feature
    noise   dropped  not needed
    late       kept      target
    >>> reducer.quality_.verdict, len(reducer.reduce(frame)) < 1000
    ('within', True)
    """

    def __init__(
        self,
        exclude: Any = None,
        keep: Any = None,
        max_loss: float | None = 0.01,
        n_rows: int | None = None,
        random_state: int | None = 0,
        *,
        n_features: int | None = None,
        n_bins: int | None = None,
        binner: Binner | None = None,
        pca: Any = None,
        group: Any = None,
        time: Any = None,
        learner: Any = None,
        metric: str | None = None,
        baseline_rows: int = 500_000,
        weights: str | None = None,
        columns: Any = None,
    ) -> None:
        self.exclude = exclude
        self.keep = keep
        self.max_loss = max_loss
        self.n_rows = n_rows
        self.random_state = random_state
        self.n_features = n_features
        self.n_bins = n_bins
        self.binner = binner
        self.pca = pca
        self.group = group
        self.time = time
        self.learner = learner
        self.metric = metric
        self.baseline_rows = baseline_rows
        self.weights = weights
        self.columns = columns

    def fit(self, X: Any, y: Any = None) -> Self:
        """Decide each column's fate, and the sample's size. `y` holds classes or numbers."""
        source, dataset, target, settled = self._opened(X, y)
        searching, seed = self.max_loss is not None, seed_of(self.random_state)
        found = screen(
            dataset, target, [n for n in source.schema.names if n not in settled], searching
        )
        job = Job(self, dataset, target, seed, settled, found)
        if searching:
            from dask_reduce.pipeline.searching import searched  # slow to import

            choice = searched(job)
        else:
            choice = as_given(job)

        self.binner_, self.pca_, self.quality_ = choice.binner, choice.pca, choice.quality
        self.n_rows_, self.seed_, self.target_ = choice.n_rows, seed, target_name(y)
        self.n_rows_in_, self.n_rows_without_target_ = found.rows, found.rows - found.labelled
        fates = settled | found.dropped | choice.fates
        types = {field.name: str(field.type) for field in source.schema}
        types |= {name: "double" for name in choice.fates if name not in types}
        self.fates_ = _table(
            {"column": name, "type": type_}
            | dataclasses.asdict(fates[name])
            | {"score": choice.measured.scores.get(name)}
            for name, type_ in types.items()
        )
        self.portraits_ = {
            name: Portrait.of(found.profiles[name], points, found.labelled)
            for name, points in found.features.items()
            if fates[name].action != "dropped"
        }
        self.strata_ = Strata(
            found.strata if y is None or self.target_ is not None else None,
            choice.least_per_stratum,
            choice.measured.census,
            source.fingerprint,
        )
        self._mark_fitted(source.schema, y, [n for n in source.schema.names if n != target])
        return self

    def passes(self, X: Any, y: Any = None) -> pd.DataFrame:
        """The passes that `fit`, `reduce` and writing take at most. This reads no rows."""
        source, _, _, settled = self._opened(X, y)
        candidates = [name for name in source.schema.names if name not in settled]
        return planned_passes(self, len(candidates), y is not None, is_wide(source, candidates))

    def _opened(self, X: Any, y: Any) -> tuple[Dataset, Dataset, str | None, dict[str, Fate]]:
        """The data without and with its target, the target's name, and the settled fates."""
        check_settings(self, y)
        source = read(X)
        dataset, target = (source, None) if y is None else with_target(X, source, y)
        require_rows(dataset.num_rows)
        matching(source.schema, self.pca)
        return source, dataset, target, settled_fates(self, source, target, WEIGHT)

    def transform(self, X: Any) -> Any:
        """The same columns and values as `reduce` gives, for every row. It needs no target."""
        self._require_fitted()
        step = self._step(blank=blank_columns(X))
        return self._apply(self._conformed(X), step, self._input_labels)

    def _conformed(self, X: Any) -> Any:
        stored = is_files(X) or isinstance(X, Dataset)
        return with_fitted_keys(self.fates_, read(X)) if stored else X

    def reduce(self, X: Any) -> Any:
        """Fewer columns, values and rows, as the same kind of thing as `X`. Lazy for lazy input."""
        self._require_fitted()
        if (by := self.strata_.by) is None:
            raise ParameterError(
                "This reducer was fitted to a target array, so it cannot tell the target of a row. "
                "Fit it with a column's name, or use transform."
            )
        dataset = read(X := self._conformed(X))
        require(dataset.schema, by.columns)
        shrink = self._step([WEIGHT] * (self.n_rows_ is not None), blank_columns(X))
        shrink.output(dataset.schema)
        rows = as_table(X)  # between the steps, an array would lose the name of the weights
        if self.n_rows_ is not None:
            rows = same_kind(rows, self._sample(dataset, by, self.n_rows_))
        elif self.target_ is not None:
            rows = same_kind(rows, Mapped(dataset, KeepLabelled(self.target_)))
        rows = apply_step(rows, shrink)
        return as_array(rows, X, same_rows=False) if is_array(X) else rows

    def _sample(self, dataset: Dataset, by: By, n_rows: int) -> Mapped:
        draw = Draw(by, RandomKeys.of(dataset.schema, self.seed_, "sample"), WEIGHT, self.weights)
        drawing = Drawing(dataset, draw, self.strata_.census_of(dataset))
        return drawing.sample(drawing.thresholds(self.strata_.quotas(n_rows), n_rows), n_rows)

    @property
    def bins_(self) -> dict[str, Bins]:
        """The bins of the columns that stay. The user's binner may have had more columns."""
        binned = set(self.fates_.index[self.fates_["action"] == "binned"])
        return {name: bins for name, bins in self.binner_._bins.items() if name in binned}

    def _step(self, added: Sequence[str] = (), blank: Collection[str] = ()) -> Step:
        staying = self.fates_[self.fates_["action"].isin(["kept", "binned"])]
        optional = staying.index[staying["reason"].isin(["target", "weights", "group", "time"])]
        binner = copy.copy(self.binner_)
        binner._bins = self.bins_
        return Shrink(
            list(dict.fromkeys([*staying.index.tolist(), *added])),
            {*optional, *added},
            {name: type_ for name, type_ in used_types(self.fates_).items() if name not in blank},
            binner._step(),
            self.pca_ and self.pca_._step(),
        )

    def to_plan(self) -> dict[str, Any]:
        plan = super().to_plan()
        plan["parameters"] |= {"learner": None, "binner": self.binner and self.binner.get_params()}
        return plan

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if not self.__sklearn_is_fitted__():
            return super()._repr_mimebundle_(**options)
        verdict = self.quality_._repr_html_() if self.quality_ else ""
        return {"text/plain": repr(self), "text/html": verdict + self.fates_._repr_html_()}

    def _fitted_state(self) -> dict[str, Any]:
        by = self.strata_.by
        return {
            "target": self.target_,
            "strata": by and dataclasses.asdict(by),
            "seed": self.seed_,
            "rows": self.n_rows_in_,
            "rows_without_target": self.n_rows_without_target_,
            "columns": self.fates_.reset_index().to_dict("records"),
            "binner": self.binner_.to_plan(),
            "pca": self.pca_ and self.pca_.to_plan(),
            "sample": {"rows": self.n_rows_, "least_per_stratum": self.strata_.least},
            "quality": self.quality_ and self.quality_.to_dict(),
            "portraits": {name: portrait.to_plan() for name, portrait in self.portraits_.items()},
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        self.target_, self.seed_ = state["target"], whole_number("seed", state["seed"])
        self.n_rows_in_, self.n_rows_without_target_ = state["rows"], state["rows_without_target"]
        self.fates_ = _table(state["columns"])
        self.binner_ = require_binner("binner", from_plan(state["binner"]))
        if self.binner is not None:
            self.binner = type(self.binner_)(**self.binner)
        self.pca_ = PCA.from_plan(state["pca"]) if state.get("pca") else None
        self.quality_ = Quality.from_dict(state["quality"]) if state.get("quality") else None
        self.portraits_ = {n: Portrait.from_plan(p) for n, p in state.get("portraits", {}).items()}
        sample = state.get("sample", {"rows": self.n_rows, "least_per_stratum": 1})
        self.n_rows_ = None if sample["rows"] is None else whole_number("rows", sample["rows"], 1)
        by = None
        if strata := state["strata"]:
            columns, cuts = tuple(strata["columns"]), strata.get("cuts")
            by = By(columns) if cuts is None else ByBins(columns, tuple(cuts), strata["unit"])
        self.strata_ = Strata(by, whole_number("least_per_stratum", sample["least_per_stratum"], 1))


def _table(rows: Any) -> pd.DataFrame:
    types = dict.fromkeys(("column", "type", "action", "reason", "detail", "substitute"), "str")
    return pd.DataFrame(list(rows)).astype(types | {"score": "float64"}).set_index("column")
