import collections
import functools
import hashlib
import itertools
import json
import runpy
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, mixed_frame, partitioned, public_data

import dask_reduce as dr
from dask_reduce.dependencies.exact import surely_more_than

BENCHMARKS = """abalone adult balance-scale breast-cancer-wisconsin bridges chess echocardiogram
flight_1k hepatitis horse iris letter nursery wdbc"""


class Oracle:
    """The definitions, applied to every set of columns."""

    def __init__(self, frame, nulls_equal=True):
        self.names = list(frame)
        self.rows = [
            {
                name: (None if nulls_equal else object()) if pd.isna(v) else v
                for name, v in row.items()
            }
            for row in frame.to_dict("records")
        ]

    def groups(self, lhs):
        groups = collections.defaultdict(list)
        for row in self.rows:
            groups[tuple(row[name] for name in lhs)].append(row)
        return groups.values()

    def error(self, lhs, rhs):
        counts = (collections.Counter(row[rhs] for row in group) for group in self.groups(lhs))
        return sum(c.total() - max(c.values()) for c in counts) / len(self.rows)

    def redundancy(self, lhs):
        return sum(len(group) for group in self.groups(lhs) if len(group) > 1)

    def minimal(self, names, holds, max_lhs):
        found = []
        for size in range(min(max_lhs, len(names)) + 1):
            for lhs in itertools.combinations(names, size):
                if not any(set(smaller) <= set(lhs) for smaller in found) and holds(lhs):
                    found.append(lhs)
        return found

    def dependencies(self, max_lhs=99, max_error=0):
        return {
            (lhs, rhs): self.error(lhs, rhs)
            for rhs in self.names
            for lhs in self.minimal(
                [name for name in self.names if name != rhs],
                lambda lhs, rhs=rhs: self.error(lhs, rhs) <= max_error,
                max_lhs,
            )
        }

    def keys(self, max_lhs=99):
        return self.minimal(self.names, lambda lhs: self.redundancy(lhs) == 0, max_lhs)


def listed(found):
    errors = {(one.lhs, one.rhs): one.error for one in found}
    assert len(errors) == len(found)
    return errors


def random_frame(seed, rows, width):
    """Skewed values, nulls, repeated rows, and a column that two others nearly determine."""
    rng = np.random.default_rng(seed)
    values = (rng.random((rows, width)) ** 2 * rng.choice([1, 2, 3, 6, 40], width)).astype(int)
    values[:, -1] = (values[:, 0] + values[:, width // 2]) % 3 + (rng.random(rows) < 0.03)
    frame = pd.DataFrame(values).add_prefix("c").astype("Int64")
    frame = frame.mask(rng.random(frame.shape) < rng.choice([0, 0, 0.2], width))
    frame = frame.astype({"c0": "str"})
    return frame.iloc[rng.integers(0, rows, rows)] if seed % 3 == 0 else frame


frames = st.builds(random_frame, st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 6))


@pytest.mark.parametrize("how", ["all pairs", "validation", "buckets", "depminer"])
def test_equals_brute_force(how, monkeypatch):
    if how in ("validation", "buckets"):
        monkeypatch.setattr("dask_reduce.dependencies.exact._ALL_PAIRS_UP_TO", 0)
        monkeypatch.setattr("dask_reduce.dependencies.relation._MIN_SAMPLE_ROWS", 2)
    options = {"buckets": {"bucket_rows": 12}, "depminer": {"algorithm": "depminer"}}.get(how, {})

    @settings(max_examples=25 if how == "buckets" else 80)
    @given(frames, st.sampled_from([1, 3, 7]), st.booleans(), st.sampled_from([0, 1, 2, 9, 9, 9]))
    def check(frame, parts, nulls_equal, max_lhs):
        oracle, data = Oracle(frame, nulls_equal), partitioned(frame, parts)
        found = dr.discover_dependencies(data, max_lhs=max_lhs, nulls_equal=nulls_equal, **options)
        assert listed(found) == oracle.dependencies(max_lhs)
        assert found.keys == oracle.keys(max_lhs)

    check()


@pytest.mark.parametrize("bucket_rows", [None, 15])
def test_errors_and_redundancy_equal_brute_force(bucket_rows):
    @settings(max_examples=12 if bucket_rows else 60)
    @given(frames, st.booleans(), st.sampled_from([0.05, 0.1, 0.3]))
    def check(frame, nulls_equal, max_error):
        oracle, options = (
            Oracle(frame, nulls_equal),
            {"nulls_equal": nulls_equal, "bucket_rows": bucket_rows},
        )
        found = dr.discover_dependencies(partitioned(frame, 3), max_error=max_error, **options)
        assert listed(found) == oracle.dependencies(3, max_error)
        ranked = [(one.redundancy, oracle.redundancy(one.lhs)) for one in found.ranked()]
        assert ranked == sorted(((true, true) for _, true in ranked), reverse=True)

    check()


@pytest.mark.parametrize("bucket_rows", [None, 10])
def test_check_dependency(bucket_rows):
    @settings(max_examples=25)
    @given(frames, st.booleans(), st.integers(0, 3))
    def check(frame, nulls_equal, size):
        *others, rhs = frame
        lhs, data = others[:size], partitioned(frame, 3)
        result = dr.check_dependency(
            data, lhs, rhs, nulls_equal, examples=2, bucket_rows=bucket_rows
        )
        assert result.error == Oracle(frame, nulls_equal).error(lhs, rhs)
        assert len(result.examples) in ([0] if result.holds else [2, 4])
        for start in range(0, len(result.examples), 2):
            assert (
                Oracle(result.examples.iloc[start : start + 2], nulls_equal).error(lhs, rhs) == 0.5
            )

    check()


@pytest.mark.parametrize("glance", [1, 10_000])
@pytest.mark.parametrize("parts", [1, 3, 20])
def test_a_check_counts_repeated_rows_without_a_shuffle(parts, glance, monkeypatch):
    monkeypatch.setattr("dask_reduce.dependencies.check._PROBE_ROWS", glance)
    monkeypatch.delattr("dask_reduce.dependencies.check.measure")
    frame = mixed_frame(2000)[["city", "n", "label"]].assign(zero=[0.0, -0.0] * 1000)
    lhs, options = ["city", "n", "zero"], {"bucket_rows": 200} if glance > 1 else {}
    check = dr.check_dependency(partitioned(frame, parts), lhs, "label", **options)
    assert check.error == Oracle(frame).error(lhs, "label")
    counts = frame.value_counts(dropna=False)
    assert [counts[row] for row in check.examples[[*frame]].dropna().itertuples(index=False)] == [
        *check.examples.dropna().index
    ]
    pd.testing.assert_frame_equal(check.examples, dr.check_dependency(frame, lhs, "label").examples)


def test_every_kind_of_input(as_input):
    frame = mixed_frame(200)
    assert listed(dr.discover_dependencies(as_input(frame))) == Oracle(frame).dependencies()


def test_a_value_seen_once_in_each_of_two_partitions(monkeypatch):
    monkeypatch.setattr("dask_reduce.dependencies.relation._MIN_SAMPLE_ROWS", 2)
    frame = pd.DataFrame({"x": [*range(99), 0], "y": range(100)})
    found = dr.discover_dependencies(partitioned(frame, 4), bucket_rows=20)
    assert (list(map(str, found)), found.keys) == (["y -> x"], [("y",)])


def test_skewed_and_repeated_rows_overfill_no_bucket(monkeypatch):
    from dask_reduce.dependencies import relation

    rng, sizes, encode = np.random.default_rng(0), [], relation.encode
    frame = pd.DataFrame({"a": rng.random(20_000) < 0.02, "b": rng.integers(0, 3, 20_000)})
    frame = frame.assign(
        c=frame["a"] + frame["b"], d=frame["b"] * 2, e=rng.integers(0, 5000, 20_000)
    )
    frame.loc[19_999, "d"] = 1
    expected = listed(dr.discover_dependencies(frame))
    monkeypatch.setattr(
        relation, "encode", lambda t, *args: sizes.append(len(t)) or encode(t, *args)
    )
    data = partitioned(frame, 10)
    assert listed(dr.discover_dependencies(data, bucket_rows=2000)) == expected
    assert dr.check_dependency(data, "a", "e", bucket_rows=2000).error == Oracle(frame).error(
        ["a"], "e"
    )
    assert max(sizes) <= 3000


@pytest.mark.parametrize("bucket_rows", [None, 3])
def test_values_decide_equality(bucket_rows):
    table = pa.table(
        {
            "zero": [0.0, -0.0, 0.0, 0.0],
            "null": [None, np.nan, None, None],
            "text": [None, "NULL", "", "null"],
            "big": [2**53, 2**53 + 1, 2**53 + 2, None],
            "nested": [[1], [2], [3], [4]],
        }
    )
    found = dr.discover_dependencies(table, bucket_rows=bucket_rows)
    assert list(map(str, found)) == ["() -> zero", "() -> null", "text -> big", "big -> text"]


@pytest.mark.parametrize("width", [63, 64, 65, 130])
@pytest.mark.parametrize("options", [{}, {"bucket_rows": 700}, {"max_error": 0.0001, "max_lhs": 2}])
def test_more_columns_than_a_word(width, options):
    frame = pd.DataFrame(np.zeros((1500, width), int))
    frame[1], frame[width - 2] = np.divmod(np.arange(1500), 30)
    frame[width - 1] = (frame[1] + frame[width - 2]) % 7
    found = dr.discover_dependencies(frame, **options)
    assert [(one.lhs, one.rhs) for one in found if one.lhs] == [((1, width - 2), width - 1)]
    assert (len(found), found.keys) == (width - 2, [(1, width - 2)])


@pytest.mark.parametrize("name", BENCHMARKS.split())
def test_the_published_listings(name):
    expected = json.loads(public_data("fd/expected.json").read_text())[name]
    data = dr.read(public_data(f"fd/{name}.csv"), csv={"as_text": True})
    found, number = (
        dr.discover_dependencies(data).to_frame(),
        {c: str(i) for i, c in enumerate(data.columns)},
    )
    lines = [
        f"{','.join(map(number.get, lhs))}->{number[rhs]}"
        for lhs, rhs in zip(found["lhs"], found["rhs"], strict=True)
    ]
    assert len(lines) == expected["count"]
    assert hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest() == expected["sha256"]


def test_the_flights():
    flights = runpy.run_path(str(ROOT / "examples/flights_lake.py"))["package_table"]("flights")
    assert len(dr.discover_dependencies(flights)) == 3635
    some = flights.iloc[:30_000]
    assert listed(dr.discover_dependencies(some, bucket_rows=8000)) == listed(
        dr.discover_dependencies(some)
    )


@pytest.mark.parametrize(
    ("binner", "counts"),
    [(dr.EqualWidthBinner, [11, 11, 88, 500, 696]), (dr.KMeansBinner, [11, 69, 388, 711, 573])],
)
def test_the_binned_counts_on_wdbc(binner, counts):
    data = dr.read(public_data("fd/wdbc.csv"))
    columns = data.columns[:12]
    assert len(dr.discover_dependencies(data, columns)) == 443
    found = [dr.discover_dependencies(data, columns, binner(bins)) for bins in (5, 10, 20, 50, 100)]
    assert list(map(len, found)) == counts


@pytest.mark.parametrize("bucket_rows", [None, 100])
def test_binning_reveals_what_noise_hides(bucket_rows):
    rng = np.random.default_rng(0)
    kind = rng.integers(0, 3, 300)
    frame = pd.DataFrame({"kind": kind, "size": 10 * kind + rng.random(300), "odd": kind % 2})
    binner = dr.KMeansBinner(3)
    found = dr.discover_dependencies(frame, discretize=binner, bucket_rows=bucket_rows)
    assert {str(one): (one.binned, one.holds_on_raw) for one in found} == {
        "kind -> size": (True, False),
        "kind -> odd": (False, True),
        "size -> kind": (True, True),
        "size -> odd": (True, True),
    }
    assert binner.columns is None


def test_depminers_steps():
    frame = pd.DataFrame({"a": [1, 1, 1, 2], "b": [1, 1, 2, 3], "c": [1, 2, 3, 3]})
    steps = dr.discover_dependencies(partitioned(frame, 4), algorithm="depminer").steps
    assert steps.stripped_partitions == {"a": [(0, 1, 2)], "b": [(0, 1)], "c": [(2, 3)]}
    assert steps.maximal_classes == [(0, 1, 2), (2, 3)]
    assert steps.agree_sets == [(), ("a",), ("a", "b"), ("c",)]
    assert steps.maximal_sets == {"a": [("c",)], "b": [("a",), ("c",)], "c": [("a", "b")]}
    with pytest.raises(dr.LimitError, match="5,000"):
        dr.discover_dependencies(mixed_frame(5001), algorithm="depminer")


@pytest.mark.parametrize("rows", [200, 1100])  # up to 1,024 rows, all pairs are compared
def test_a_search_that_explodes_is_stopped(rows):
    values = np.random.default_rng(0).integers(0, 4, (rows, 40))
    with pytest.raises(dr.LimitError, match="max_lhs"):
        dr.discover_dependencies(values, max_dependencies=20_000)
    assert len(dr.discover_dependencies(values, max_lhs=2, max_dependencies=20_000)) == 0


def test_an_explosion_is_seen_before_any_candidate_is_listed(monkeypatch):
    monkeypatch.delattr("dask_reduce.dependencies.hitting_sets._hitting_sets")
    with pytest.raises(dr.LimitError, match="max_lhs"):
        dr.discover_dependencies(np.random.default_rng(0).integers(0, 4, (50_000, 40)))


@pytest.mark.parametrize(("values", "max_lhs"), [(3, 99), (5, 99), (20, 3)])
def test_only_a_true_explosion_is_foreseen(values, max_lhs):
    codes = np.random.default_rng(0).integers(0, values, (14, 60), np.int32)
    codes[0], codes[1] = 0, codes[2] // 2
    count = len(dr.discover_dependencies(codes.T, max_lhs=max_lhs))
    assert not surely_more_than(codes, max_lhs, count)
    assert surely_more_than(codes, max_lhs, count // 20)


@pytest.mark.parametrize("max_error", [0.02, 0.1])
def test_errors_are_exact_after_a_look_at_a_few_groups(max_error, monkeypatch):
    monkeypatch.setattr("dask_reduce.dependencies.lattice._MIN_PROBE_ROWS", 1)
    for seed in range(4):
        frame = random_frame(seed, 300, 6)
        found = dr.discover_dependencies(partitioned(frame, 1 + seed), max_error=max_error)
        assert listed(found) == Oracle(frame).dependencies(3, max_error)


def test_the_result():
    found = dr.discover_dependencies(mixed_frame(100), max_lhs=2)
    assert found[-1] == list(found)[-1]
    assert found.to_frame().to_dict("records")[0] == {
        k: v for k, v in vars(found[0]).items() if k != "redundancy"
    }
    document = json.loads(found.to_json())
    assert (document["max_lhs"], len(document["dependencies"])) == (2, len(found))
    assert "max_lhs=2" in repr(found)
    assert found[:0].to_frame().empty


@pytest.mark.parametrize(
    "options",
    [
        {"max_lhs": -1},
        {"max_error": 1},
        {"algorithm": "tane"},
        {"discretize": 5},
        {"columns": ["lable"]},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(dr.ReduceError):
        dr.discover_dependencies(mixed_frame(), **options)


def test_the_example(tmp_path, monkeypatch, capsys):
    script, plot = ROOT / "examples/dependencies_and_bins.py", tmp_path / "plot.png"
    monkeypatch.setattr(sys, "argv", [str(script), "--plot", str(plot)])
    runpy.run_path(str(script), run_name="__main__")
    assert "k-means" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("bucket_rows", [None, 300])
def test_object_columns_get_one_type_across_partitions(bucket_rows):
    values = [*map(Decimal, range(1998)), Decimal("0.5"), Decimal(7)]
    frame = pd.DataFrame({"x": values, "y": range(2000), "lists": [[1]] * 2000})
    frame["month"] = pd.period_range("2000", periods=2, freq="M").repeat(1000)
    found = dr.discover_dependencies(partitioned(frame, 2), bucket_rows=bucket_rows)
    assert listed(found) == Oracle(frame.drop(columns="lists")).dependencies()
    with pytest.raises(dr.DataError, match="'x' is int64"):
        dr.discover_dependencies(partitioned({"x": [1, 2, "a", "b"]}, 2))


def test_the_limit_counts_approximate_results():
    with pytest.raises(dr.LimitError):
        dr.discover_dependencies(np.eye(100)[:, :6], max_error=0.02, max_dependencies=2)


def test_a_refusal_by_the_sample_says_how_to_search_all_rows():
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 30, (2000, 15)))
    search = functools.partial(dr.discover_dependencies, frame, max_lhs=3, max_dependencies=1000)
    with pytest.raises(dr.LimitError, match=r"sample of 100 rows.*bucket_rows=2000"):
        search(bucket_rows=100)
    assert len(search(bucket_rows=2000)) == 0
