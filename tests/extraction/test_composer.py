import json
import operator
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.estimator_checks import check_estimator
from support import ROOT, computed, mixed_frame, no_compute, partitioned

import dask_reduce as dr

PLAN = ROOT / "tests/base/format_1/FeatureComposer.json"
EXPRESSIONS = {"ratio": "y / x**2", "odd": "(n * row) % 2", "both": "max(ratio, odd, 0.5)"}


def composed(text, **columns):
    return dr.FeatureComposer({"new": text}).fit_transform(pa.table(columns))["new"].to_pylist()


def expected(frame):
    frame = frame.assign(ratio=frame["y"] / frame["x"] ** 2, odd=frame["n"] * frame["row"] % 2)
    return frame.assign(both=np.maximum(np.maximum(frame["ratio"], frame["odd"]), 0.5))


@pytest.mark.usefixtures("small_tasks")
def test_equals_pandas(as_input):
    data = as_input(mixed_frame())
    with no_compute():
        composer = dr.FeatureComposer(EXPRESSIONS).fit(data, "label")
    result = computed(composer.transform(data))
    pd.testing.assert_frame_equal(result, expected(mixed_frame()), check_dtype=False)
    assert result["odd"].dtype.kind == "i"


def test_lazy_input_stays_lazy_and_sources_can_go():
    composer = dr.FeatureComposer({"x": "2 * x + y"}, drop=True)
    with no_compute():
        lazy = composer.fit_transform(partitioned(mixed_frame(), 3), "label")
    assert composer.get_feature_names_out().tolist() == ["row", "n", "city", "x"]
    np.testing.assert_allclose(lazy.compute()["x"], 2 * mixed_frame()["x"] + mixed_frame()["y"])


@pytest.mark.parametrize(
    ("text", "oracle"),
    [
        ("-a**2 + 2**-b", lambda a, b: -(a**2) + 2**-b),
        ("a ** b ** 2", lambda a, b: a**b**2),
        ("a - b - 1 / a / b * 3", lambda a, b: a - b - 1 / a / b * 3),
        ("-a // b + +a % -b", lambda a, b: -a // b + a % -b),
        ("1e-2 * (a + .5) * 2.", lambda a, b: 1e-2 * (a + 0.5) * 2),
        ("sqrt(a) + exp(b) * log(a)", lambda a, b: a**0.5 + np.e**b * np.log(a)),
        ("floor(a) - ceil(b) * abs(-a) + min(a, 1)", lambda a, b: 3 - 2 * a + 1),
        (" + ".join(["a"] * 3000), lambda a, b: 3000 * a),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_operators_bind_as_in_python(text, oracle):
    assert composed(text, a=[3.5], b=[1.25]) == [pytest.approx(oracle(3.5, 1.25))]


INTEGERS = st.integers(-(2**63), 2**63 - 1) | st.sampled_from(
    [-(2**63), 2**63 - 1, -7, -1, 0, 1, 3]
)
OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}


@pytest.mark.parametrize("sign", OPERATORS)
@given(INTEGERS, INTEGERS)
def test_integers_are_exact_or_refused(sign, a, b):
    exact = None if b == 0 and sign in ("//", "%") else OPERATORS[sign](a, b)
    if exact is None or -(2**63) <= exact < 2**63:
        assert composed(f"a {sign} b", a=[a, None], b=[b, b]) == [exact, None]
    else:
        with pytest.raises(dr.DataError, match="'new' overflows"):
            composed(f"a {sign} b", a=[a], b=[b])


def test_other_number_types():
    assert composed("a * a - 3 * a * a", a=pa.array([200], pa.uint8())) == [-80_000]
    assert composed("a + a", a=[True, None]) == [2, None]
    assert composed("a * 2", a=[Decimal("0.35")]) == [0.7]
    assert composed("float(a) * a + a**2", a=[2**40]) == [2.0**81]
    assert composed("a + 7 // 2 + 1 / 2", a=[1]) == [4.5]
    assert composed("a + 1 // 0", a=[1.0]) == [None]
    huge = pa.array([2**64 - 1], pa.uint64())
    assert composed("a / 2", a=huge) == [2.0**63]
    for text, values in (("a", huge), ("-a", [-(2**63)]), ("abs(a)", [-(2**63)])):
        with pytest.raises(dr.DataError, match="overflows"):
            composed(text, a=values)


def test_an_object_column_of_a_dask_frame():
    lazy = partitioned(pd.DataFrame({"a": pd.Series([1, 2], dtype=object)}), 2)
    assert dr.FeatureComposer({"b": "a + 1"}).fit_transform(lazy).compute()["b"].tolist() == [2, 3]


def test_missing_and_undefined_are_null():
    a, b = [None, np.nan, 0.0, 1.0, 1.0], [0.0, 0.0, 0.0, 0.0, None]
    assert composed("a / b", a=a, b=b) == [None, None, None, np.inf, None]
    assert composed("a ** b", a=a, b=b) == [None, None, 1, 1, None]
    assert composed("a ** 0", a=a) == [None, None, 1, 1, 1]
    assert composed("log(a)", a=[-1, 0, 1]) == [None, -np.inf, 0]
    assert composed("min(a, 3)", a=[None, 5]) == [None, 3]


def test_awkward_names():
    columns = {"unit price": [2], "a`b": [3], "class": [5], "µm": [7], "log": [11], "+": [13]}
    assert composed("`unit price` * `a``b` * class * µm * log * `+`", **columns) == [30030]
    result = dr.FeatureComposer({"sum": "`0` + `1`"}).fit_transform(np.array([[1.0, 2]]))
    assert result.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("print(x)", "the functions are abs"),
        ("x.real", "cannot have '.'"),
        ("x[0]", "cannot have '\\['"),
        ("x if n else y", "cannot have 'if'"),
        ("x ^ 2", "power as"),
        ("x > 2", "cannot have '>'"),
        ("unit price", "backticks"),
        ("`x", "Close the backtick"),
        ("(x", "ends too early"),
        ("", "ends too early"),
        ("log(x, 2)", "one argument, not 2"),
        ("max(x)", "two or more"),
        ("9**9**9**9", "reads no column"),
        pytest.param("(" * 999 + "x" + ")" * 999, "nested", id="deep"),
        (3, "must map"),
    ],
)
def test_only_arithmetic(text, message):
    with pytest.raises(dr.ParameterError, match=message):
        dr.FeatureComposer({"new": text}).fit(mixed_frame())


@pytest.mark.parametrize(
    ("expressions", "options", "error", "message"),
    [
        ({"new": "rows + 1"}, {}, dr.ColumnError, "Did you mean 'row'"),
        ({"new": "city + 1"}, {}, dr.InputTypeError, "'city'"),
        ({"y": "x + 1"}, {}, dr.DataError, "already has a column 'y'"),
        ({"new": "n + 1"}, {}, dr.ParameterError, "target 'n'"),
        ({"new": "x + y"}, {"columns": ["x"]}, dr.ParameterError, "not in columns"),
        ({}, {}, dr.ParameterError, "must map"),
    ],
)
def test_refusals(expressions, options, error, message):
    with pytest.raises(error, match=message):
        dr.FeatureComposer(expressions, **options).fit(mixed_frame(), "n")


def test_plans(tmp_path):
    path = tmp_path / "plan.json"
    dr.FeatureComposer(EXPRESSIONS).fit(mixed_frame(), "label").save(path)
    for saved in (PLAN, path):
        result = dr.load(saved).transform(mixed_frame())
        pd.testing.assert_frame_equal(result, expected(mixed_frame()))
    plan = json.loads(path.read_text())
    plan["fitted"]["expressions"]["ratio"] = "print(x)"
    path.write_text(json.dumps(plan))
    with pytest.raises(dr.PlanError, match="calls 'print'"):
        dr.load(path)


def test_scikit_learns_contract():
    check_estimator(dr.FeatureComposer({"half": "`0` / 2"}), on_skip=None)
