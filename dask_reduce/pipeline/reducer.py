"""The main job."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import pandas as pd
import pyarrow as pa
from sklearn.base import clone

from dask_reduce.base.estimator import Transformer
from dask_reduce.base.labelled import KeepLabelled
from dask_reduce.base.plans import from_plan
from dask_reduce.base.targets import target_name, with_target
from dask_reduce.cases.drawing import Census, Draw, Drawing, check_weight_column
from dask_reduce.cases.keys import RandomKeys, seed_of
from dask_reduce.core.batch import Batch
from dask_reduce.core.checks import require_rows, whole_number
from dask_reduce.core.columns import NUMBERS, Kind, kind_of, require, subset
from dask_reduce.core.groups import By
from dask_reduce.errors import ParameterError
from dask_reduce.graph.applying import apply_step, same_kind
from dask_reduce.graph.dataset import Dataset, Mapped
from dask_reduce.graph.sources import read
from dask_reduce.graph.steps import Edit, Step
from dask_reduce.pipeline.fates import Fate, matching
from dask_reduce.pipeline.fitting import Measurements, measure, screen
from dask_reduce.pipeline.strata import labelled_quotas
from dask_reduce.summaries.bins import ByBins
from dask_reduce.values.binner import MAX_BINS, Binner, require_binner
from dask_reduce.values.bins import Bins
from dask_reduce.values.quantile import QuantileBinner

WEIGHT = "sample_weight"


class Reducer(Transformer):
    """Make a table smaller in columns, values and rows.

    Removes excluded, constant, identifier-like, redundant and equivalent columns; ranks the rest;
    replaces each float by the mean of its equal-count bin; and samples the rows, stratified by
    the target. The target, hive keys, kept columns and nested columns never change. Rows without
    a target are counted and left out. `fit` takes two passes and `reduce` two more, one of them
    over the target alone. Memory depends on the columns, not the rows.

    Parameters
    ----------
    exclude, keep
        Names or glob patterns of columns to remove, and to carry through untouched. `keep` wins.
    max_loss
        Must be None: the settings are applied as given, and their cost is not measured.
    n_rows
        The size of the sample, which gets a ``sample_weight`` column. By default, every row.
    random_state
        The sample's seed.
    n_features
        Keep only this many features, those of highest mutual information with the target. By
        default none is dropped for its score, since columns may matter only together.
    n_bins
        Bins for each float column.
    binner
        Any unfitted binner, to use instead of `n_bins` equal-count means. It bins the float
        features, or those of its own `columns` that remain features, in passes of its own.
    weights
        A column of existing weights. It is kept, and ``sample_weight`` is multiplied by it.
    columns
        The columns that may be dropped or binned. By default all; the others are kept.

    Attributes
    ----------
    fates_ : pandas.DataFrame
        For each input column: type, action, reason, detail, substitute and score.
    binner_ : QuantileBinner, or a copy of `binner`
        The cuts and values of the binned columns.
    n_rows_in_, n_rows_without_target_ : int

    Examples
    --------
    >>> import numpy as np, pandas as pd, dask_reduce as dr
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> frame = pd.DataFrame({"id": range(1000), "x": x, "twice": 2 * x, "late": x > 1})
    >>> reducer = dr.Reducer(n_rows=100).fit(frame, "late")
    >>> reducer.fates_[["action", "reason"]]
             action      reason
    column
    id      dropped  identifier
    x        binned     feature
    twice   dropped   redundant
    late       kept      target
    >>> reducer.reduce(frame).shape
    (100, 3)
    """

    def __init__(
        self,
        exclude: Any = None,
        keep: Any = None,
        max_loss: None = None,
        n_rows: int | None = None,
        random_state: int | None = 0,
        *,
        n_features: int | None = None,
        n_bins: int = 32,
        binner: Binner | None = None,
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
        self.weights = weights
        self.columns = columns

    def fit(self, X: Any, y: Any = None) -> Self:
        """Decide each column's fate. `y` holds classes or numbers; without it, none is ranked."""
        self._check_parameters(y)
        seed = seed_of(self.random_state)
        source = read(X)
        dataset, target = (source, None) if y is None else with_target(X, source, y)
        require_rows(dataset.num_rows)
        fates = self._settled_fates(source, target)
        found = screen(dataset, target, [n for n in source.schema.names if n not in fates])
        default = QuantileBinner(self.n_bins, output="mean") if self.binner is None else None
        measured = measure(dataset, target, found, default)
        fates |= found.dropped | measured.dropped
        fates |= self._feature_fates([n for n in found.features if n not in fates], measured)
        features = [n for n in found.features if fates[n].reason == "feature"]
        if binner := default:
            binned = [name for name in features if name in measured.cuts]
            bins = {name: Bins(measured.cuts[name], measured.means[name]) for name in binned}
            binner.adopt(source.schema, y, bins)
        else:
            binner = _fitted_binner(self.binner, dataset, target, features)
        for name in binner._bins:
            fates[name] = Fate("binned", "feature", binner._describe(name))

        self.binner_, self.seed_, self.target_ = binner, seed, target_name(y)
        self.n_rows_in_, self.n_rows_without_target_ = found.rows, found.rows - found.labelled
        self.fates_ = _table(
            {"column": field.name, "type": str(field.type)}
            | dataclasses.asdict(fates[field.name])
            | {"score": measured.scores.get(field.name)}
            for field in source.schema
        )
        self._strata: By | None = found.strata if y is None or self.target_ is not None else None
        self._census = source.fingerprint, measured.census
        self._mark_fitted(source.schema, y, [n for n in source.schema.names if n != target])
        return self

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
        shrink = self._step(added=[WEIGHT] * (self.n_rows is not None))
        shrink.output(dataset.schema)
        if self.n_rows is not None:
            X = same_kind(
                X, self._sample(dataset, self._strata, whole_number("n_rows", self.n_rows, 1))
            )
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
            drawing.thresholds(functools.partial(labelled_quotas, n_rows)), n_rows
        )

    def _check_parameters(self, y: Any) -> None:
        if self.max_loss is not None:
            raise ParameterError(
                "This version does not measure the loss of a reduction. Give max_loss=None."
            )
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
        fates |= dict.fromkeys(matching(schema, self.exclude), Fate("dropped", "excluded"))
        fates |= dict.fromkeys(matching(schema, self.keep), Fate("kept", "keep"))
        fates |= dict.fromkeys(require(schema, self.weights, NUMBERS), Fate("kept", "weights"))
        if self.n_rows is not None or WEIGHT not in fates:
            check_weight_column(schema, WEIGHT, self.weights)
        return fates if target is None else fates | {target: Fate("kept", "target")}

    def _feature_fates(self, names: Sequence[str], measured: Measurements) -> dict[str, Fate]:
        fates = {}
        ranked = sorted(names, key=lambda name: -measured.scores.get(name, 0))
        for rank, name in enumerate(ranked, 1):
            if self.n_features is not None and rank > self.n_features:
                fates[name] = Fate("dropped", "low rank", f"ranked {rank} of {len(names)}")
            else:
                fates[name] = Fate("kept", "feature")
        return fates

    def _step(self, added: Sequence[str] = ()) -> Step:
        staying = self.fates_[self.fates_["action"] != "dropped"]
        optional = staying.index[staying["reason"].isin(["target", "weights"])]
        columns = list(dict.fromkeys([*staying.index, *added]))
        return Shrink(columns, {*optional, *added}, self.binner_._step())

    def to_plan(self) -> dict[str, Any]:
        plan = super().to_plan()
        if self.binner is not None:
            plan["parameters"]["binner"] = self.binner.get_params()
        return plan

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
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        self.target_, self.seed_ = state["target"], whole_number("seed", state["seed"])
        self.n_rows_in_, self.n_rows_without_target_ = state["rows"], state["rows_without_target"]
        self.fates_ = _table(state["columns"])
        self.binner_ = require_binner("binner", from_plan(state["binner"]))
        if self.binner is not None:
            self.binner = type(self.binner_)(**self.binner)
        self._strata, self._census = None, (None, Census(By()))
        if strata := state["strata"]:
            columns, cuts = tuple(strata["columns"]), strata.get("cuts")
            self._strata = (
                By(columns) if cuts is None else ByBins(columns, tuple(cuts), strata["unit"])
            )


def _fitted_binner(given: Any, dataset: Dataset, target: str | None, features: list[str]) -> Binner:
    binner, schema = clone(given), dataset.schema
    if binner._names_columns:
        names = [name for name in binner._choose(schema, ()) if name in features]
    else:
        names = [name for name in features if pa.types.is_floating(schema.field(name).type)]
    if names:
        labelled = dataset if target is None else Mapped(dataset, KeepLabelled(target))
        return binner.set_params(columns=names).fit(labelled, target)
    binner.adopt(schema, target, {})
    return binner


def _table(rows: Any) -> pd.DataFrame:
    types = dict.fromkeys(("column", "type", "action", "reason", "detail", "substitute"), "str")
    return pd.DataFrame(list(rows)).astype(types | {"score": "float64"}).set_index("column")


class Shrink(Step):
    """Keeps `columns`, of which the `optional` ones may be absent, and bins some of them."""

    def __init__(self, columns: Sequence[str], optional: set[str], binning: Step) -> None:
        self.columns, self.optional, self.binning = columns, optional, binning
        self.reads, self.writes = binning.reads, binning.writes

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        return self.binning.needs(wanted)

    def output(self, schema: pa.Schema) -> pa.Schema:
        absent = self.optional - set(schema.names)
        names = require(schema, [name for name in self.columns if name not in absent])
        return self.binning.output(subset(schema, names))

    def edit(self, batch: Batch, state: Any) -> Edit:
        return self.binning.edit(batch, state)
