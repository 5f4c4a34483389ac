"""The main job."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

import pandas as pd
from sklearn.base import is_classifier, is_regressor

from dask_reduce.base.estimator import Transformer
from dask_reduce.base.labelled import KeepLabelled
from dask_reduce.base.plans import from_plan
from dask_reduce.base.targets import target_name, with_target
from dask_reduce.cases.drawing import Census, Draw, Drawing, check_weight_column
from dask_reduce.cases.keys import RandomKeys, seed_of
from dask_reduce.core.checks import one_of, require_rows, whole_number
from dask_reduce.core.columns import FLAT, NUMBERS, ORDERED, Kind, kind_of, require
from dask_reduce.core.groups import By
from dask_reduce.errors import ParameterError
from dask_reduce.features.pca import PCA
from dask_reduce.graph.applying import apply_step, same_kind
from dask_reduce.graph.dataset import Dataset, Mapped
from dask_reduce.graph.sources import read
from dask_reduce.graph.steps import Step
from dask_reduce.pipeline.choosing import Job, as_given
from dask_reduce.pipeline.fates import Fate, matching
from dask_reduce.pipeline.fitting import screen
from dask_reduce.pipeline.portraits import Portrait
from dask_reduce.pipeline.quality import Quality
from dask_reduce.pipeline.shrink import Shrink
from dask_reduce.pipeline.strata import labelled_quotas
from dask_reduce.summaries.bins import ByBins
from dask_reduce.values.binner import MAX_BINS, Binner, require_binner

WEIGHT = "sample_weight"
_PASSES = {
    "survey": ("candidate columns", "distributions, distinct counts and correlations"),
    "measure": ("surviving columns", "scores, equivalent columns, the strata, and {}"),
    "refine": ("binned columns", "exact bin means, if any column has many values"),
    "threshold": ("the target", "which rows to take"),
    "write": ("output columns", "the output"),
}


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
        Fixes the bins: any unfitted binner, for the float features or those that it names.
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
        self.n_rows_, self._least = choice.n_rows, choice.least_per_stratum
        self.seed_, self.target_ = seed, target_name(y)
        self.n_rows_in_, self.n_rows_without_target_ = found.rows, found.rows - found.labelled
        fates = settled | found.dropped | choice.fates
        types = {field.name: str(field.type) for field in source.schema}
        types |= {name: "double" for name in choice.features if name not in types}
        self.fates_ = _table(
            {"column": name, "type": type_}
            | dataclasses.asdict(fates[name])
            | {"score": choice.measured.scores.get(name)}
            for name, type_ in types.items()
        )
        self.portraits_ = {
            name: Portrait.of(found.profiles[name], found.labelled)
            for name in found.features
            if fates[name].action != "dropped"
        }
        self._strata: By | None = found.strata if y is None or self.target_ is not None else None
        self._census = source.fingerprint, choice.measured.census
        self._mark_fitted(source.schema, y, [n for n in source.schema.names if n != target])
        return self

    def passes(self, X: Any, y: Any = None) -> pd.DataFrame:
        """The passes that `fit`, `reduce` and writing take at most. This reads no rows."""
        source, _, _, settled = self._opened(X, y)
        searching, passes = self.max_loss is not None, dict(_PASSES)
        reads, finds = passes["measure"]
        passes["measure"] = reads, finds.format("the search's sample" if searching else "bin means")
        candidates = len(source.schema) - len(settled)
        passes["survey"] = f"{candidates:,} {passes['survey'][0]}", passes["survey"][1]
        if not searching and (self.pca is not None or self.binner is not None):
            passes["refine"] = "features", "the components and the bins, in passes of their own"
        elif not searching or self.binner is not None:
            del passes["refine"]
        if self.n_rows is None and not (searching and y is not None):
            del passes["threshold"]
        index = pd.RangeIndex(1, len(passes) + 1, name="pass")
        return pd.DataFrame(passes.values(), index, ["reads", "finds"])

    def _opened(self, X: Any, y: Any) -> tuple[Dataset, Dataset, str | None, dict[str, Fate]]:
        """The data without and with its target, the target's name, and the settled fates."""
        self._check_parameters(y)
        source = read(X)
        dataset, target = (source, None) if y is None else with_target(X, source, y)
        require_rows(dataset.num_rows)
        matching(source.schema, self.pca)
        return source, dataset, target, self._settled_fates(source, target)

    def reduce(self, X: Any) -> Any:
        """Fewer columns, values and rows, as the same kind of thing as `X`. Lazy for lazy input."""
        self._require_fitted()
        if self._strata is None:
            raise ParameterError(
                "This reducer was fitted to a target array, so it cannot tell the target of a row. "
                "Fit it with a column's name, or use transform."
            )
        dataset = read(X)
        require(dataset.schema, self._strata.columns)
        shrink = self._step(added=[WEIGHT] * (self.n_rows_ is not None))
        shrink.output(dataset.schema)
        if self.n_rows_ is not None:
            X = same_kind(X, self._sample(dataset, self._strata, self.n_rows_))
        elif self.target_ is not None:
            X = same_kind(X, Mapped(dataset, KeepLabelled(self.target_)))
        return apply_step(X, shrink)

    def _sample(self, dataset: Dataset, strata: By, n_rows: int) -> Mapped:
        keys = RandomKeys.of(dataset.schema, self.seed_, "sample")
        fingerprint, census = self._census
        same = fingerprint is not None and fingerprint == dataset.fingerprint
        drawing = Drawing(
            dataset, Draw(strata, keys, WEIGHT, self.weights), census if same else None
        )
        return drawing.sample(
            drawing.thresholds(functools.partial(labelled_quotas, n_rows, self._least), n_rows),
            n_rows,
        )

    def _check_parameters(self, y: Any) -> None:
        searching = self.max_loss is not None
        if searching and not (isinstance(self.max_loss, Real) and 0 < float(self.max_loss) < 1):
            raise ParameterError(
                f"max_loss must be between 0 and 1, or None, not {self.max_loss!r}."
            )
        for name in ("group", "time", "learner", "metric"):
            if getattr(self, name) is not None and not searching:
                raise ParameterError(f"{name} is for measuring the loss, so max_loss must be set.")
        if self.group is not None and self.time is not None:
            raise ParameterError("Hold out by either group or time, not both.")
        if self.learner is not None and not (
            hasattr(self.learner, "__sklearn_tags__")
            and not isinstance(self.learner, type)
            and (is_classifier(self.learner) or is_regressor(self.learner))
        ):
            raise ParameterError(
                f"learner must be a classifier or regressor, not {self.learner!r}."
            )
        if self.metric is not None:
            one_of("metric", self.metric, ("auc", "r2"))
        whole_number("baseline_rows", self.baseline_rows, 100)
        if self.n_bins is not None:
            whole_number("n_bins", self.n_bins, 1, MAX_BINS)
        if self.binner is not None:
            require_binner("binner", self.binner)._check_for(y)
        if self.n_rows is not None:
            whole_number("n_rows", self.n_rows, 1)
        if self.n_features is not None:
            whole_number("n_features", self.n_features, 1)
            if y is None:
                raise ParameterError("Choosing the best features needs a target. Give one.")

    def _settled_fates(self, source: Dataset, target: str | None) -> dict[str, Fate]:
        """The fates that need no look at the rows. Later rules override earlier ones."""
        schema = source.schema
        chosen = schema.names if self.columns is None else require(schema, self.columns)
        fates = {f.name: Fate("kept", "not analysed") for f in schema if kind_of(f) is Kind.OTHER}
        fates |= dict.fromkeys(set(schema.names) - set(chosen), Fate("kept", "keep"))
        fates |= {n: Fate("kept", "hive key") for n in source.origin.hive_keys if n in schema.names}
        fates |= dict.fromkeys(require(schema, self.group, FLAT), Fate("kept", "group"))
        fates |= dict.fromkeys(require(schema, self.time, ORDERED), Fate("kept", "time"))
        fates |= dict.fromkeys(matching(schema, self.exclude), Fate("dropped", "excluded"))
        fates |= dict.fromkeys(matching(schema, self.keep), Fate("kept", "keep"))
        fates |= dict.fromkeys(require(schema, self.weights, NUMBERS), Fate("kept", "weights"))
        may_sample = self.n_rows is not None or (self.max_loss is not None and target is not None)
        if may_sample or WEIGHT not in fates:
            check_weight_column(schema, WEIGHT, self.weights)
        return fates if target is None else fates | {target: Fate("kept", "target")}

    def _step(self, added: Sequence[str] = ()) -> Step:
        staying = self.fates_[self.fates_["action"].isin(["kept", "binned"])]
        optional = staying.index[staying["reason"].isin(["target", "weights", "group", "time"])]
        columns = list(dict.fromkeys([*staying.index, *added]))
        binning = self.binner_._step()
        # A binner of the user's was fitted before the search dropped some of its columns.
        binning.writes = binning.bins = {n: b for n, b in binning.bins.items() if n in columns}
        binning.reads = list(binning.bins)
        return Shrink(columns, {*optional, *added}, binning, self.pca_ and self.pca_._step())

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
        strata = self._strata
        return {
            "target": self.target_,
            "strata": strata and dataclasses.asdict(strata),
            "seed": self.seed_,
            "rows": self.n_rows_in_,
            "rows_without_target": self.n_rows_without_target_,
            "columns": self.fates_.reset_index().to_dict("records"),
            "binner": self.binner_.to_plan(),
            "pca": self.pca_ and self.pca_.to_plan(),
            "sample": {"rows": self.n_rows_, "least_per_stratum": self._least},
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
        self._least = whole_number("least_per_stratum", sample["least_per_stratum"], 1)
        self._strata, self._census = None, (None, Census(By()))
        if strata := state["strata"]:
            columns, cuts = tuple(strata["columns"]), strata.get("cuts")
            self._strata = (
                By(columns) if cuts is None else ByBins(columns, tuple(cuts), strata["unit"])
            )


def _table(rows: Any) -> pd.DataFrame:
    types = dict.fromkeys(("column", "type", "action", "reason", "detail", "substitute"), "str")
    return pd.DataFrame(list(rows)).astype(types | {"score": "float64"}).set_index("column")
