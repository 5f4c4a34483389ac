"""The classifier's contract: inputs, predictions, rules, plans and errors."""

import datetime
import decimal
import json
import pickle
import runpy
import sys

import dask.array as da
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from plain_c45 import noisy_table
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import ROOT, arrow, computed, mixed_frame, no_compute, partitioned, write_lake

import dask_reduce as dr
from dask_reduce.cli.options import BINNERS


def fit(data, y="label", weights=None, **options):
    return dr.C45Classifier(**options).fit(data, y, weights)


def by_sql(rules, rows):
    with duckdb.connect() as database:
        database.register("rows", rows)
        return database.sql(f"SELECT {rules.to_sql()} FROM rows").to_arrow_table()[0].to_pylist()


@parametrize_with_checks([dr.C45Classifier()])
def test_scikit_learns_contract(estimator, check):
    check(estimator)


def test_predictions_for_every_kind_of_input(as_input):
    frame = mixed_frame()
    tree, data = fit(frame), as_input(frame)
    for method in (tree.predict, tree.predict_proba, tree.rules_.predict):
        if isinstance(data, (pd.DataFrame, pa.Table)):
            result = method(data)
        else:
            with no_compute():
                result = method(data)
            result = computed(result).to_numpy().squeeze()
        np.testing.assert_array_equal(result, method(frame))
    assert tree.score(data, "label") == np.mean(tree.predict(frame) == frame["label"])
    assert tree.score(data, "label") > np.mean(frame["label"] == "fine")


def test_lazy_results_keep_the_index_and_name_the_classes():
    frame = mixed_frame().set_index("row")
    tree, lazy = fit(frame), partitioned(frame[::-1], 3)
    assert tree.predict(lazy).compute().index.equals(frame.index[::-1])
    assert list(tree.predict_proba(lazy).columns) == ["fine", "late"]


def test_arrays():
    frame = mixed_frame()
    X, y = frame[["x", "y", "n"]].to_numpy(), (frame["label"] == "late").to_numpy() * 7
    lazy, tree = da.from_array(X, (250, 3)), fit(X, y)
    assert fit(lazy, da.from_array(y, 100)).to_text() == tree.to_text()
    assert fit(np.c_[X, y], 3).n_leaves_ == tree.n_leaves_
    with no_compute():
        classes, shares = tree.predict(lazy), tree.predict_proba(lazy)
    assert (classes.shape, classes.dtype, shares.shape) == ((600,), y.dtype, (600, 2))
    np.testing.assert_array_equal(classes.compute(), tree.classes_[shares.compute().argmax(1)])
    assert tree.score(lazy, da.from_array(y, 100)) == tree.score(X, y)
    named = fit(frame[["x", "y", "n"]], y)
    assert named.score(X, y) == tree.score(X, y)


def test_unseen_and_missing_categories():
    rows = [("a", 0, "x")] * 6 + [("a", 1, "y")] * 4 + [("b", 0, "z")] * 5 + [("b", 1, "z")] * 5
    tree = fit(pd.DataFrame(rows, columns=["k", "n", "label"]))
    new = pd.DataFrame({"k": ["new", None, "a"], "n": [1, 1, None]})
    expected = [[0.3, 0.2, 0.5], [0, 0.5, 0.5], [0.6, 0.4, 0]]
    np.testing.assert_allclose(tree.predict_proba(new), expected)
    np.testing.assert_allclose(tree.predict_proba(new.astype({"k": "category"})), expected)
    nothing = pd.DataFrame({"k": [np.nan], "n": [None]})
    np.testing.assert_allclose(tree.predict_proba(nothing), expected[:1])
    assert tree.predict(new[:0]).shape == (0,)


def test_object_columns_of_a_dask_frame():
    frame = noisy_table(0).astype({"b": object, "d": object, "a": object})
    tree, lazy = fit(frame), partitioned(frame, 3)
    assert fit(lazy).to_text() == tree.to_text()
    assert tree.score(lazy, "label") == tree.score(frame, "label")


DAY = datetime.datetime(2024, 2, 28)
PAIRS = {
    "beyond floats": pa.array([2**53, 2**53 + 1]),
    "int64 ends": pa.array([-(2**63), 2**63 - 1]),
    "uint64": pa.array([2**64 - 2, 2**64 - 1], pa.uint64()),
    "neighbours": pa.array([1.0, np.nextafter(1, 2)]),
    "tiny": pa.array([1e-300, 2e-300]),
    "huge": pa.array([-1.7e308, 1.7e308]),
    "infinite": pa.array([-np.inf, np.inf]),
    "largest": pa.array([sys.float_info.max, np.inf]),
    "float32": pa.array([0.1, 0.2], pa.float32()),
    "decimal": pa.array([decimal.Decimal("0.35"), decimal.Decimal("0.36")], pa.decimal128(5, 2)),
    "time": pa.array([DAY, DAY + datetime.timedelta(microseconds=1)]),
    "zoned": pa.array([0, 1], pa.timestamp("s", "UTC")),
    "date": pa.array([DAY.date(), datetime.date(2024, 2, 29)]),
    "duration": pa.array([1, 2], pa.duration("ms")),
    "flag": pa.array([False, True]),
    "text": pa.array(["it's $x^$", 'a "b"\n\x1b[2J']),
    "dictionary": pa.array([5, 3]).dictionary_encode(),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("task_rows", [None, 10])
def test_values_stay_exact(name, task_rows, tmp_path):
    sides = np.arange(20 if task_rows is None else 5000) % 2  # long columns are coded otherwise
    table = pa.table({'the "x"': PAIRS[name].take(sides), "label": PAIRS[name].take(sides)})
    fit(table, sides, task_rows=task_rows, columns='the "x"').save(tmp_path / "tree.json")
    tree = dr.load(tmp_path / "tree.json")
    assert tree.predict(table).tolist() == tree.rules_.predict(table).tolist() == sides.tolist()
    assert tree.predict(table[:2]).tolist() == by_sql(tree.rules_, table[:2]) == [0, 1]
    assert [line.isprintable() for line in tree.to_text().split("\n")] == [True, True]
    fit(table, categorical='the "x"', task_rows=task_rows).save(tmp_path / "tree.json")
    assert dr.load(tmp_path / "tree.json").score(table, "label") == 1


def test_odd_values_can_be_drawn(ax):
    names = ["infinite", "huge", "decimal", "zoned", "text"]
    for name in names:
        fit(pa.table({"$x^$": PAIRS[name].take([0, 1] * 2)}), [0, 1] * 2).plot_tree(ax)
    assert len(ax.lines) == 2 * len(names)


@pytest.mark.parametrize(
    "type_", [pa.decimal128(38, 18), pa.decimal128(38, 9), pa.decimal256(40, 2)]
)
def test_thresholds_of_wide_decimals_are_values_that_occur(type_):
    values = [decimal.Decimal(cents) / 100 for cents in range(1, 121)]
    steps = np.repeat(np.arange(120), 5)
    table = pa.table({"x": pa.array(values, type_).take(steps), "label": steps})
    rules = fit(table).rules_
    assert {c.value for rule in rules for c in rule.conditions} == set(values[:-1])
    if pa.types.is_decimal128(type_):
        assert by_sql(rules, table) == rules.predict(table).tolist() == steps.tolist()


def test_other_types_at_prediction():
    def predict(fitted, given):
        tree = fit(pa.table({"x": pa.array(fitted).take([0, 1] * 4), "label": [0, 1] * 4}))
        return tree.predict(pa.table({"x": given})).tolist()

    assert predict([3, 5], [3.0, 3.5]) == predict([-2.5, 5], [-3, -2]) == [0, 1]
    assert predict([2**53 + 3, 2**60], [2.0**53 + 2, 2.0**53 + 4]) == [0, 1]
    assert predict([-1, 1], pa.array([0], pa.uint64())) == [1]
    assert predict(PAIRS["duration"], pa.array([1000, 1001], pa.duration("us"))) == [0, 1]
    assert predict(PAIRS["date"], PAIRS["time"]) == predict([False, True], [0, 1]) == [0, 1]
    for fitted, given in (([1, 2], ["1"]), (["a", "b"], [1]), (PAIRS["date"], [1])):
        with pytest.raises(dr.InputTypeError, match="'x' holds"):
            predict(fitted, given)


def test_rules_drop_conditions_that_do_not_help():
    bits = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (400, 4)), columns=list("abcd"))
    frame = bits.assign(label=(bits["a"] & bits["b"]) | (bits["c"] & bits["d"]))
    tree = fit(frame)
    rules = tree.rules_
    positive = {"".join(sorted(c.column for c in r.conditions)) for r in rules if r.label == 1}
    assert (positive, tree.depth_) == ({"ab", "cd"}, 4)
    assert max(len(rule.conditions) for rule in rules) == 2
    assert rules.score(frame, "label") == 1
    tree.fit(frame.assign(label=1 - frame["label"]), "label")
    assert rules.score(frame, "label") == 1


@pytest.mark.parametrize("seed", range(4))
def test_rules_predict_what_they_say(seed):
    frame, others = noisy_table(seed, 1500, 0.05), noisy_table(99, 1500, 0.05)
    tree = fit(frame)
    rules, operators = tree.rules_, {"<=": pd.Series.le, ">": pd.Series.gt, "=": pd.Series.eq}
    expected, left = np.full(1500, rules.default), np.ones(1500, bool)
    for rule in rules:
        holds = [operators[c.operator](frame[c.column], c.value) for c in rule.conditions]
        decided = left & np.all(holds, axis=0)
        expected[decided], left = rule.label, left & ~decided
        assert (rule.cases, rule.errors) == (
            decided.sum(),
            (frame["label"][decided] != rule.label).sum(),
        )
    with_nan = arrow(frame).set_column(0, "a", pa.array(frame["a"].to_numpy()))
    assert rules.predict(frame).tolist() == expected.tolist() == by_sql(rules, with_nan)
    assert len(rules) < tree.n_leaves_
    assert rules.score(others, "label") > tree.score(others, "label") - 0.04


def test_rules_say_when_they_rest_on_a_sample():
    rules = fit(noisy_table(0, 25_000), max_rules=6).rules_
    assert (rules.sampled, rules.rows) == (True, 20_000)
    assert "sample of 20,000" in str(rules)
    assert len(rules) <= 6
    assert {rule.label for rule in rules} == {0, 1, 2}


def test_rules_cover_a_tree_of_many_leaves():
    shop = np.arange(12_000) % 1200
    frame = pd.DataFrame({"shop": shop.astype(str), "label": shop % 3})
    assert fit(frame).rules_.score(frame, "label") == 1


def test_a_tree_of_one_leaf(ax, tmp_path):
    frame = pd.DataFrame({"x": 1, "k": None, "label": list("aab") * 3})
    for task_rows in (None, 2):
        fit(frame, task_rows=task_rows).save(tmp_path / "tree.json")
        tree = dr.load(tmp_path / "tree.json")
        assert (tree.to_text(), tree.rules_.to_sql(), tree.depth_) == ("a (9.0/3.0)", "'a'", 0)
        for data in (frame, partitioned(frame, 2), write_lake(tmp_path / "lake", frame, 1)):
            assert np.ravel(computed(tree.predict(data))).tolist() == ["a"] * 9
    assert tree.plot_tree(ax).texts[0].get_text() == "a\n(9.0/3.0)"


def test_saving_and_pickling(tmp_path):
    frame = mixed_frame()
    tree = fit(frame, prune=False)
    tree.save(tmp_path / "tree.json")
    old = dr.load(ROOT / "tests/base/format_1/C45Classifier.json")
    for twin in (dr.load(tmp_path / "tree.json"), pickle.loads(pickle.dumps(tree)), old):
        assert (twin.to_text(), str(twin.rules_)) == (tree.to_text(), str(tree.rules_))
        np.testing.assert_allclose(twin.predict_proba(frame), tree.predict_proba(frame))
        np.testing.assert_allclose(twin.feature_importances_, tree.feature_importances_)


@pytest.mark.parametrize(
    "damage",
    [
        lambda plan: plan["tree"]["parent"].reverse(),
        lambda plan: plan["tree"]["parent"].__setitem__(2, 2),
        lambda plan: plan["tree"]["branch"].__setitem__(1, 9),
        lambda plan: plan["tree"]["column"].__setitem__(-1, 0),
        lambda plan: plan["tree"]["column"].__setitem__(0, -2),
        lambda plan: plan["tree"]["counts"].pop(),
        lambda plan: plan["rules"][0].update({"class": 5}),
        lambda plan: plan["rules"].pop(),
        lambda plan: plan["rules"].clear(),
    ],
)
def test_damaged_plans(damage, tmp_path):
    plan = json.loads((ROOT / "tests/base/format_1/C45Classifier.json").read_text())
    damage(plan["fitted"])
    (tmp_path / "tree.json").write_text(json.dumps(plan))
    with pytest.raises(dr.PlanError, match="damaged"):
        dr.load(tmp_path / "tree.json")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: fit(f, "x"), "continuous"),
        (lambda f: fit(mixed_frame(5000), "x"), "too many for groups or classes"),
        (lambda f: fit(f.assign(label=np.nan)), "No row has a value"),
        (lambda f: fit(partitioned(f.assign(label=None), 2)), "No row has a value"),
        (lambda f: fit(f.assign(label=1)), "only one class"),
        (lambda f: fit(f, "lable"), "Did you mean 'label'"),
        (lambda f: fit(f, [1, "a"] * 300), "one type"),
        (lambda f: fit(partitioned(f[:0], 2)), "no rows"),
        (lambda f: fit(f[["label"]]), "no column to test"),
        (lambda f: fit(f, weights="y"), "missing, negative or infinite"),
        (lambda f: fit(f, weights="city"), "number column"),
        (lambda f: fit(f, weights=[1, 2]), "sample weight has 2 values"),
        (lambda f: fit(f, confidence=0.9), "confidence"),
        (lambda f: fit(f, min_cases=0), "min_cases"),
        (lambda f: fit(f, max_depth=0), "max_depth"),
        (lambda f: fit(f, categorical=["town"]), "no column 'town'"),
        (lambda f: fit(f).predict(f[["row"]]), "no column"),
        (lambda f: fit(f).score(f[["label"]], "label"), "no column"),
        (lambda f: dr.C45Classifier().to_text(), "not fitted"),
    ],
)
def test_errors(call, message):
    with pytest.raises(dr.ReduceError, match=message):
        call(mixed_frame())


@pytest.fixture
def command(cli):
    def run(options):
        error, printed = cli(f"tree lake --target label {options}")
        return error or printed

    return run


def test_the_command(command, tmp_path):
    tree = fit(mixed_frame(), prune=False)
    printed = command("--no-prune --rules --plot tree.svg --save tree.json")
    assert tree.to_text() in printed
    assert str(tree.rules_) in printed
    assert dr.load("tree.json").to_text() == tree.to_text()
    assert "<svg" in (tmp_path / "tree.svg").read_text()
    assert command("--no-prune --sql").strip() == tree.rules_.to_sql()
    assert command("--no-prune --lines 2").startswith(tree.to_text(1) + "\n(2 of")
    found = json.loads(command("--no-prune --json"))
    assert found["training_accuracy"] == tree.score(mixed_frame(), "label")
    blanked = fit(mixed_frame().replace({"city": {"Oslo": None}}), columns="city", prune=False)
    assert f"{blanked.to_text()}\n" in command("--no-prune --column city --missing Oslo")
    assert "only one class" in command("--missing late")
    assert "Error: With --bin" in command("--bin quantile --save tree.json")
    assert "Error: no/tree.png cannot" in command("--plot no/tree.png")


@pytest.mark.parametrize("method", ["quantile", "bmic", "round"])
def test_the_command_bins_first(command, method):
    frame = mixed_frame()[["x", "y", "label"]]
    binned = getattr(dr, BINNERS[method])().fit(frame, "label").transform(frame)
    printed = command(f"--bin {method} --column x --column y --weights n --lines 999")
    before, after = printed.split("after binning")
    assert f"{frame['x'][0]:.6g}" in before
    assert [*map(float, after.split("\n")[3].split()[:2])] == binned.iloc[0, :2].tolist()
    assert fit(binned, weights=mixed_frame()["n"]).to_text() in after


def test_the_command_blanks_a_dictionary(cli, tmp_path):
    frame = pd.DataFrame({"k": pd.Categorical(list("aab?b") * 4), "label": list("xxyyy") * 4})
    frame.to_parquet(tmp_path / "votes.parquet")
    _, printed = cli("tree votes.parquet --target label --missing ?")
    assert printed.startswith("k = a: x (10.0/2.0)\nk = b: y (10.0)\n")


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--folds", "2", "--plot", f"{tmp_path}/plot.png"])
    names = runpy.run_path(str(ROOT / "examples/trees_and_bins.py"), run_name="__main__")
    assert list(names["results"].index) == ["raw values", *BINNERS]
    assert names["results"]["accuracy %"].min() > 70
    assert "leaves" in capsys.readouterr().out
    assert (tmp_path / "plot.png").stat().st_size > 1000
