"""Ranking features by how much each tells of the target."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.base.target import (
    FEW_CLASSES,
    MAX_CLASSES,
    class_slots,
    require_classes,
    with_target,
)
from dask_reduce.core.batch import Request
from dask_reduce.core.dtypes import FLAT, NUMBERS, ORDERED, choose, kind_of, label_of
from dask_reduce.core.matrix import one_blas_thread
from dask_reduce.core.params import one_of, require_rows
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.graph import call
from dask_reduce.engine.scan import summarize, summarize_later
from dask_reduce.engine.sources import read
from dask_reduce.errors import DataError, LimitError, ParameterError
from dask_reduce.sampling.bottom_k_in_memory import BalancedBottomK, BottomK, numbered
from dask_reduce.selection import anova, information, relief
from dask_reduce.selection.by_target import (
    MOST_GROUPS,
    TARGET_BINS,
    ByTarget,
    possible_types,
    target_bins,
)
from dask_reduce.summaries.counts import Counts
from dask_reduce.summaries.histograms import ClassHistograms
from dask_reduce.summaries.moments import Ranges
from dask_reduce.summaries.quantile_sketch import Distributions
from dask_reduce.summaries.target_sums import Paired

#: Each method, and the kinds of column that it takes.
METHODS = {"t_test": NUMBERS, "anova": NUMBERS} | dict.fromkeys(
    ("chi2", "mutual_info", "gain_ratio", "correlation", "relief", "entropy"), FLAT
)
_OF_CLASSES = {"t_test", "anova", "chi2"}
_OF_TABLES = {
    "chi2": information.Table.chi2,
    "mutual_info": information.Table.mutual_info,
    "gain_ratio": information.Table.gain_ratio,
}
_OF_SAMPLES = {"relief", "entropy"}
_ROWS_PER_CELL = 20


def rank_features(
    data: Any,
    target: Any = None,
    method: str | Sequence[str] = "mutual_info",
    columns: Any = None,
    *,
    target_type: str = "auto",
    sample_rows: int = 10_000,
    random_state: int | None = 0,
) -> Delayed:
    """Score each feature against a target, by one method or several, in one pass.

    Rows without a target are left out. Memory grows with the features times the classes, of
    which there may be 1,000. A measured target takes a pass of its own first for "mutual_info"
    and "gain_ratio", which cut it into at most 10 bins.

    Parameters
    ----------
    data
        Anything that :func:`read` takes.
    target
        A column's name, or an array. Only "entropy" needs none.
    method
        One of these, or a list of them.

        - "t_test" (Welch's, for the best pair of classes) and "anova" (F) are exact, take number
          columns and a target of classes, and skip nulls. In "t_test", a small class with too
          few values to show its variance takes at least the pooled one.
        - "mutual_info" (in nats), "gain_ratio" and "chi2" (which needs classes) come from the
          table of values and classes, less what chance gives a large table. Numbers go into at
          most 32 equal-count bins, whose counts are within 0.2% of the rows. Missing is a value.
        - "correlation" is Pearson's, the correlation ratio or Cramér's V, as the two sides are
          numbers or categories. It is exact, and skips missing numbers. A column that is mostly
          null scores less than its plain ``correlation``.
        - "relief" (ReliefF) also finds features that matter only together. "entropy" ranks by
          the structure that a feature gives the rows. Both use a sample, of ``sample_rows``;
          that of "relief" holds every class, in like numbers.
    columns
        By default, every column that the method takes.
    target_type
        "classes" or "numbers", where the values would mislead "auto".
    sample_rows, random_state
        The most rows, and the seed, of the sample.

    Returns
    -------
    dask.delayed.Delayed
        Computes to a frame with a row for each feature, best first: ``score``, and ``p_value``
        if the method is a test. For a list, ``frame[method]`` holds each method's columns, and
        the first method decides the order.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [0.3, 0.6, 0.5, 0.2, 0.7, 0.4],
    ...                       "y": [0.7, 0.6, 0.5, 0.9, 0.7, 0.9], "class": list("AAABBB")})
    >>> dr.rank_features(frame, "class", "t_test").compute()["score"].round(4).to_dict()
    {'y': 2.6458, 'x': 0.1961}
    """
    several = isinstance(method, (list, tuple)) and len(method) > 0
    methods = [one_of("method", m, METHODS) for m in (method if several else [method])]
    dataset, name = read(data), None
    if target is not None:
        dataset, name = with_target(data, dataset, target)
    elif needy := [m for m in methods if m != "entropy"]:
        raise ParameterError(
            f"{needy[0]} needs a target. Give one, or use the method 'entropy', which needs none."
        )
    ranking = _Ranking(dataset.schema, name, methods, columns)
    sample = None
    if _OF_SAMPLES.intersection(methods):
        sample = relief.sample_of(dataset.schema, ranking.names, name, sample_rows, random_state)
    first = ranking.first_pass(dataset, target_type, sample)
    second = ranking.second_pass(dataset, first, target_type)
    return call("rank", functools.partial(ranking.result, several), first, second)


class _Ranking:
    """Which summaries some methods need, and their scores once those are filled."""

    def __init__(
        self, schema: pa.Schema, target: str | None, methods: Sequence[str], columns: Any
    ) -> None:
        self.schema, self.target = schema, target or ""
        kinds = max((METHODS[method] for method in methods), key=len)
        self.names = choose(schema, columns, kinds, without=[] if target is None else [target])
        self.ordered = [n for n in self.names if kind_of(schema.field(n)) in ORDERED]
        self.categories = [n for n in self.names if kind_of(schema.field(n)) not in ORDERED]
        # Flags that were asked for by name count as numbers too.
        flags = () if columns is None else (pa.bool_(), pa.null())
        fields = [*map(schema.field, self.names)]
        self.takes = {
            method: [f.name for f in fields if kind_of(f) in METHODS[method] or f.type in flags]
            for method in methods
        }
        for method, names in self.takes.items():
            if not names:
                raise DataError(f"There is no column that {method} can score.")
        if len(self.takes.get("entropy", ())) > relief.MOST_ENTROPY_COLUMNS:
            raise LimitError(
                f"The entropy ranking takes at most {relief.MOST_ENTROPY_COLUMNS:,} columns, "
                f"not {len(self.names):,}. Choose fewer columns."
            )
        self.counted = any(method in _OF_TABLES for method in methods)

    def _types(self, target_type: str) -> tuple[bool, bool]:
        classes, numbers = possible_types(self.schema, self.target, target_type)
        needy = sorted(_OF_CLASSES.intersection(self.takes))
        if needy and not classes:
            raise ParameterError(f"{needy[0]} needs classes. For numbers, use 'correlation'.")
        return classes, numbers and not needy

    def _table_summaries(self, by: Any) -> dict[str, Any]:
        summaries: dict[str, Any] = {"counts": Counts(self.categories, by, MOST_GROUPS)}
        if self.counted and self.ordered:
            summaries["histograms"] = ClassHistograms(self.ordered, by, MOST_GROUPS)
        return summaries

    def first_pass(self, dataset: Dataset, target_type: str, sample: BottomK | None) -> Delayed:
        dataset = dataset if sample is None else numbered(dataset)
        if sample and set(self.takes) == {"entropy"}:
            return summarize(dataset, sample)
        correlated = "correlation" in self.takes
        classes = self._table_summaries(self.target) if self.counted or correlated else {}
        spread = [*self.takes.get("t_test", ()), *self.takes.get("anova", ())]
        if correlated:
            spread += self.ordered
        if spread := list(dict.fromkeys(spread)):
            classes["moments"] = Ranges(spread, self.target, MOST_GROUPS)
        numbers: dict[str, Any] = {"target": Distributions([self.target])} if self.counted else {}
        if correlated:
            numbers["paired"] = Paired(self.names, self.target)
        either: dict[str, Any] = {}
        if sample and "relief" in self.takes:
            classes["sample"] = BalancedBottomK(sample)
        if "entropy" in self.takes:
            either["sample"] = sample
        elif sample:
            numbers["sample"] = sample
        may_be_classes, may_be_numbers = self._types(target_type)
        return ByTarget(
            self.target,
            classes if may_be_classes else None,
            numbers if may_be_numbers else None,
            either,
            FEW_CLASSES if set(self.takes) <= {"correlation", "entropy"} else MAX_CLASSES,
        ).summarize(dataset)

    def second_pass(self, dataset: Dataset, first: Delayed, target_type: str) -> Any:
        """Summaries by bins of the target. It reads nothing if the target holds classes."""
        if not (self.counted and self._types(target_type)[1]):
            return ()
        request = Request((self.target, *self.names), 2)
        return summarize_later(dataset, request, call("bin", self._by_bins, first), "summarize")

    def _by_bins(self, first: Sequence[Any]) -> tuple[Any, ...]:
        if not first[0].is_measured():
            return ()
        points = first[0].numbers["target"].state(self.target).points()
        require_classes(self.target, len(points.values))
        bins = min(max(math.isqrt(points.count // _ROWS_PER_CELL), 2), TARGET_BINS)
        summaries = self._table_summaries(target_bins(self.schema.field(self.target), points, bins))
        for summary in summaries.values():
            summary.bind(self.schema)
        return tuple(summaries.values())

    @one_blas_thread()
    def result(self, several: bool, first: Sequence[Any], second: Sequence[Any]) -> pd.DataFrame:
        (seen,), tables = first, {}
        if self.counted:
            keys = self._table_summaries(self.target)
            tables = _tables(dict(zip(keys, second, strict=True)) if second else seen.classes)
        frames = {}
        for method, names in self.takes.items():
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                scores = pd.DataFrame(self._scores(method, names, seen, tables))
            labels = [label_of(self.schema.field(name)) for name in names]
            scores.index = pd.Index(labels, name="feature")
            frames[method] = scores.sort_values("score", ascending=False, kind="stable")
        return pd.concat(frames, axis=1, sort=False) if several else frames[method]

    def _scores(
        self, method: str, names: Sequence[str], seen: Any, tables: Mapping[str, information.Table]
    ) -> Any:
        if method in _OF_TABLES:
            return [_OF_TABLES[method](tables[name]) for name in names]
        if method in _OF_SAMPLES:
            return self._on_sample(method, seen)
        if method == "correlation":
            return self._correlations(seen)
        test = anova.t_test if method == "t_test" else anova.anova
        return test(_class_moments(seen, names))

    def _correlations(self, seen: Any) -> pd.DataFrame:
        if seen.is_measured(ordered=True):
            paired = seen.numbers["paired"]
            target, *pairs = (paired.state(name) for name in [self.target, *self.ordered])
            squares = [pair.products[0, 0] for pair in [target, *pairs]]
            anova.require_finite(squares, [self.target, *self.ordered])
            require_classes(self.target, bool(target.count) + bool(target.products[1, 1]))
            numbers = anova.pearson(pairs, target.count)
            others = [anova.category_ratio(paired.state(n), target) for n in self.categories]
        else:
            others = [t.cramers_v() for t in _tables({"counts": seen.classes["counts"]}).values()]
            if not self.ordered:
                return pd.DataFrame(others)
            numbers = anova.correlation_ratio(_class_moments(seen, self.ordered))
        scores = {key: np.r_[numbers[key], [other[key] for other in others]] for key in numbers}
        return pd.DataFrame(scores, self.ordered + self.categories).loc[self.names]

    def _on_sample(self, method: str, seen: Any) -> dict[str, Any]:
        if method == "entropy":
            rows = (seen.either["sample"] if isinstance(seen, ByTarget) else seen).result()
            require_rows(len(rows))
            places, changes = relief.entropy(rows, self.names)
            return {"score": places, "change": changes, "sample_rows": len(rows)}
        if seen.is_measured():
            rows = (seen.either or seen.numbers)["sample"].result()
            scores = relief.regression_relief(rows, self.names, self.target)
        else:
            rows = seen.classes["sample"].result()
            scores = relief.relief(rows, self.names, self.target)
        return {"score": scores, "sample_rows": len(rows)}


def _class_moments(seen: Any, names: Sequence[str]) -> anova.ClassMoments:
    return anova.ClassMoments.of(seen.classes["moments"], names, class_slots(seen.groups))


def _tables(summaries: Mapping[str, Any]) -> dict[str, information.Table]:
    """All summaries of one read meet the classes in the same order, so their slots agree."""
    counts = summaries["counts"]
    classes, rows = class_slots(counts.groups), counts.groups.rows
    tables = {n: information.of_categories(counts.state(n), rows, classes) for n in counts.names}
    if ordered := summaries.get("histograms"):
        for name in ordered.names:
            tables[name] = information.of_histogram(ordered.state(name), rows, classes)
    return tables
