"""What every summary must obey."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from support import SHAPES, arrow, mixed_frame

import dask_reduce as dr
from dask_reduce.core.grouping import GroupBy, sort_order
from dask_reduce.core.matrix import Centres
from dask_reduce.summaries.bin_totals import BinEnds, BinTotals, bin_codes
from dask_reduce.summaries.bucketing import ClassCodes, summarize_values
from dask_reduce.summaries.counts import HyperLogLog
from dask_reduce.summaries.covariance import CrossProducts, ScatterBlock, ScatterTimes
from dask_reduce.summaries.histograms import ClassHistograms, ClassPoints
from dask_reduce.summaries.likelihood import (
    IntervalCounts,
    JointProducts,
    Likelihoods,
    ShellCounts,
    Shells,
)
from dask_reduce.summaries.quantile_sketch import Sketch
from dask_reduce.summaries.ranks import RankProducts, Ranks
from dask_reduce.summaries.summary import Groups, PerGroup
from dask_reduce.summaries.target_sums import GroupSums, TargetSums
from dask_reduce.summaries.weighted_points import EXACT_VALUES, RANK_ERROR, WeightedPoints

TABLE = arrow(mixed_frame())
CENTRES = Centres(["x", "y", "n"], [0.5, 1.0, 2], np.array([0.1, 0.0, 0.5]))


class BinMeans(BinTotals):
    def result(self):
        bins = self.state("y")
        return pd.DataFrame({"mean": bins.means, "count": bins.counts.sum(axis=0)})


class Ends(BinEnds):
    def result(self):
        return pd.DataFrame(self.state("y").ends)


class ByClass(ClassPoints):
    def result(self):
        points = self.state("y").points()
        return pd.DataFrame(points.classes[:, self.groups.order()], points.values)


class LogMoments(Likelihoods):
    def result(self):
        row, y = self.state("row"), self.state("y")
        positive = row.values.marks[:, 1] > 0
        logs = np.where(positive, row.logs.marks[:, 0] + row.logs.sums[:, 1], np.nan)
        spacings = {"row": row.rounding.spacing, "y": y.rounding.spacing}
        table = pd.DataFrame({"count": y.values.sums[:, 0], "log": logs, **spacings})
        return table.iloc[self.groups.order()].reset_index(drop=True)


class Joint(JointProducts):
    def result(self):
        slots = self.groups.order()
        return pd.DataFrame(np.vstack([self.products[slot].covariance() for slot in slots]))


class Intervals(IntervalCounts):
    def result(self):
        return pd.DataFrame(self.state("y").counts)


class InShells(ShellCounts):
    def result(self):
        return pd.DataFrame(self.counts)


class Block(ScatterBlock):
    def result(self):
        return pd.DataFrame(self.total / self.rows)


class Times(ScatterTimes):
    result = Block.result


class EachGroup(PerGroup):
    def result(self):
        return pd.concat([self.parts[slot].result() for slot in self.groups.order()])


class Pairs(TargetSums):
    def result(self):
        pair, city = self.state("x"), self.state("city")
        means = np.add(pair.origins, pair.means)
        totals = np.vstack([city.counts[sort_order(city.keys)], city.nulls])
        totals[:, 1] += totals[:, 0] * city.origin
        return pd.DataFrame(np.vstack([[pair.count] * 2, means, pair.products, totals]))


class Sums(GroupSums):
    def result(self):
        counts, sums = self.state("y").totals[self.groups.order()].T
        return pd.DataFrame({"count": counts, "sum": sums + counts * self.state("y").origin})


class Binned(ClassHistograms):
    def result(self):
        counts = self.state("y").counts(np.array([0.0, 2.0]), len(self.groups))
        return pd.DataFrame(counts[:, self.groups.order()])


class OfRanks(RankProducts):
    def result(self):
        counts = np.hstack(self.counts).ravel()
        return pd.DataFrame(np.r_[self.products.correlation().ravel(), counts])


def rank_products(names):
    (products := CrossProducts(names)).bind(TABLE.schema)
    ranks = [
        Ranks.of(name, WeightedPoints.of(mixed_frame()[name].dropna().to_numpy())) for name in names
    ]
    return OfRanks(products, ranks, len(TABLE))


def labels_seen():
    """The groups that a first pass leaves to a second."""
    moments = dr.Moments(["x"], by="label")
    moments.bind(TABLE.schema)
    moments.update(dr.Batch.of(TABLE, TABLE.schema))
    return moments.groups


LABELS = labels_seen()
SLOTS = range(len(LABELS))


@pytest.fixture(
    params=[
        Ends({"y": np.array([0.0, 2.0])}),
        ByClass(["y"], "city"),
        LogMoments(["y", "row"], "label"),
        Joint(CENTRES.names, Groups(GroupBy(("city",)))),
        Intervals({"y": [np.array([0.0, 1.0 + slot]) for slot in SLOTS]}, LABELS),
        InShells(
            CENTRES.names,
            LABELS,
            {s: Shells(CENTRES, np.eye(3), np.array([4.0 + s, 30])) for s in SLOTS},
        ),
        Block(CENTRES, np.ones(len(CENTRES.names)), 1),
        Times(CENTRES, np.arange(6.0).reshape(2, 3)),
        EachGroup(["city"], dr.Covariance(["x", "y"]), 10),
        Pairs(["x", "city"], "y"),
        Sums(["y"], "city"),
        Binned(["y"], "city"),
        Binned(["y"], ["city", "label", "n"]),
        rank_products(["x", "y"]),
        dr.Moments(),
        dr.Moments(by=["city", "label"]),
        dr.Quantiles([0.1, 0.5], by="city"),
        dr.Covariance(),
        dr.Correlation(),
        dr.Profile(),
        BinMeans({"y": np.array([0.0, 2.0])}, by="label"),
    ],
    ids=lambda summary: type(summary).__name__,
)
def empty(request):
    summary = copy.deepcopy(request.param)
    summary.bind(TABLE.schema)
    return summary


def filled(empty, *spans):
    summary = copy.deepcopy(empty)
    for start, stop in spans:
        summary.update(dr.Batch.of(TABLE[start:stop], TABLE.schema))
    return summary


def merged(empty, *summaries):
    total = copy.deepcopy(empty)
    for summary in summaries:
        total.merge(summary)
    return total


def assert_same(first, second):
    pd.testing.assert_frame_equal(first.result(), second.result(), rtol=1e-9, atol=1e-12)


def test_batching_and_merge_order_do_not_matter(empty):
    whole = filled(empty, (0, 600))
    a, b, c = filled(empty, (0, 1)), filled(empty, (1, 5), (5, 300)), filled(empty, (300, 600))
    assert_same(merged(empty, a, b, c), whole)
    assert_same(merged(empty, c, merged(empty, b, a)), whole)


def test_the_empty_summary_changes_nothing(empty):
    whole = filled(empty, (0, 600))
    assert_same(merged(empty, empty, whole, empty), whole)


def test_merging_leaves_its_inputs_alone(empty):
    first, second = filled(empty, (0, 200)), filled(empty, (200, 600))
    merged(empty, first, second).update(dr.Batch.of(TABLE, TABLE.schema))
    assert_same(first, filled(empty, (0, 200)))
    assert_same(second, filled(empty, (200, 600)))


def test_pickling(empty):
    summary = filled(empty, (0, 600))
    assert_same(pickle.loads(pickle.dumps(summary)), summary)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("detail", [0, 512])
def test_a_sketchs_stated_error_is_true_and_small(shape, detail):
    rng = np.random.default_rng(1)
    values = SHAPES[shape](rng, 600_000)
    sketch = Sketch(values.dtype, detail)
    for batch in np.split(values, np.sort(np.r_[rng.integers(0, 300_000, 300), 400_000])):
        sketch.add(batch)
    points = sketch.points()
    ordered = np.sort(values)
    running = np.cumsum(points.weights)
    at_or_below = ordered.searchsorted(points.values, "right")
    below = ordered.searchsorted(points.values, "left")
    assert np.all(at_or_below > below), "each point is a real value"
    assert np.abs(running - at_or_below).max() <= points.error
    assert np.abs(running - points.weights - below).max() <= points.error
    assert points.error <= RANK_ERROR * len(values)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("size", "classes"), [(12_000, 3), (60_000, 3), (60_000, 40)])
def test_each_class_is_counted_within_the_error(shape, size, classes):
    rng = np.random.default_rng(2)
    values = SHAPES[shape](rng, size)
    codes = np.where(values > np.median(values), 0, rng.integers(0, classes, size)).astype("i4")
    points = summarize_values(values, 0, EXACT_VALUES, ClassCodes(codes, classes))
    np.testing.assert_array_equal(points.classes.sum(axis=1), points.weights)
    np.testing.assert_array_equal(points.classes.sum(axis=0), np.bincount(codes))
    for k in range(classes):
        true = np.sort(values[codes == k]).searchsorted(points.values, "right")
        assert np.abs(points.classes[:, k].cumsum() - true).max() <= points.error


def test_looking_at_a_sketch_does_not_change_it():
    rng = np.random.default_rng(0)
    watched, unseen = Sketch(np.dtype(float)), Sketch(np.dtype(float))
    for batch in rng.normal(size=(25, 3000)):
        watched.add(batch)
        watched.points()
        unseen.add(batch)
        batch[:] = 0  # a batch's memory may be used again
    np.testing.assert_array_equal(watched.points().values, unseen.points().values)
    assert 0 not in unseen.points().values


def test_a_sketch_stays_small():
    rng = np.random.default_rng(0)
    sketch = Sketch(np.dtype(float))
    for _ in range(700):
        sketch.add(rng.normal(size=20_000))
        assert sum(len(run.values) for run in sketch.runs) < 20 * EXACT_VALUES


@pytest.mark.parametrize("size", [0, 1, 1000, 40_000, 2_000_000])
def test_distinct_estimate(size):
    sketch = HyperLogLog()
    sketch.add(np.arange(size, dtype=np.uint64))
    assert sketch.estimate() == pytest.approx(size, rel=0.025)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1, 2, 31, 1000])
def test_bin_codes_equal_a_search(shape, size):
    rng = np.random.default_rng(size)
    values = np.r_[SHAPES[shape](rng, 5000), np.inf, -np.inf, 0.0, -0.0, 1.7e308, -1.7e308]
    cuts = np.unique(rng.choice(values[np.isfinite(values)], size))
    np.testing.assert_array_equal(bin_codes(values, cuts), cuts.searchsorted(values, "right"))
