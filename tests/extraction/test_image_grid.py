import runpy
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets, decomposition
from sklearn.utils.estimator_checks import check_estimator
from support import ROOT, computed, no_compute, partitioned, public_data

import dask_reduce as dr

DIGITS = datasets.load_digits(as_frame=True).frame


def enlarged(image, down=5, across=5, crop=True):
    """The oracle: repeat each pixel until the cells' edges fall between pixels."""
    if crop and image.any():
        rows, columns = np.nonzero(image)
        image = image[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    large = np.kron(image, np.ones((down, across)))
    return large.reshape(down, len(image), across, -1).mean(axis=(1, 3)).ravel()


def of_images(frame, side, full):
    return np.array([enlarged(row.reshape(side, side) / full) for row in frame.to_numpy()])


@pytest.mark.usefixtures("small_tasks")
def test_digits(as_input):
    frame = DIGITS[:300]
    result = computed(dr.GridFeatures().fit_transform(as_input(frame), "target"))
    assert list(result)[:3] == ["target", "grid0_0", "grid0_1"]
    np.testing.assert_allclose(result.iloc[:, 1:], of_images(frame.iloc[:, :64], 8, 16), atol=1e-12)


@given(st.integers(0, 999), st.lists(st.integers(1, 9), min_size=4, max_size=4), st.booleans())
def test_any_shape_and_grid(seed, sizes, crop):
    height, width, *grid = sizes
    rng = np.random.default_rng(seed)
    images = rng.random((6, height, width)) < np.linspace(0, 0.5, 6)[:, None, None]
    expected = np.array([enlarged(image, *grid, crop) for image in images])
    total = expected.sum(axis=1, keepdims=True)
    for share_of, wanted in (("cell", expected), ("image", expected / np.where(total, total, 1))):
        features = dr.GridFeatures((-1, width), grid, crop=crop, share_of=share_of, full_ink=1)
        result = features.fit_transform(images.reshape(6, -1).astype(np.uint8))
        np.testing.assert_allclose(result, wanted, atol=1e-12)


def test_a_bitmap_of_flags(as_input):
    flags = DIGITS.iloc[:40, :64] > 8
    expected = of_images(flags, 8, 1)
    result = computed(dr.GridFeatures().fit_transform(as_input(flags.assign(id=range(40)))))
    np.testing.assert_allclose(result.drop(columns="id"), expected, atol=1e-12)
    np.testing.assert_allclose(
        dr.GridFeatures().fit_transform(flags.to_numpy()), expected, 0, 1e-12
    )


def test_many_images_in_a_batch():
    many = pd.concat([DIGITS.iloc[:100, :64]] * 90)
    expected = np.tile(of_images(many[:100], 8, 16), (90, 1))
    np.testing.assert_allclose(dr.GridFeatures().fit_transform(many), expected, atol=1e-12)


def test_faint_missing_and_strong_pixels():
    image = np.array([[1, np.nan, np.inf, -3, 9, 4, 0, 2, 1]])
    features = dr.GridFeatures(grid=2, threshold=1, full_ink=4)
    assert features.fit_transform(image).tolist() == [[1, 1, 0.5, 0]]


def test_given_full_ink_nothing_is_read():
    with no_compute():
        lazy = dr.GridFeatures(full_ink=16).fit_transform(partitioned(DIGITS, 3), "target")
    assert lazy.compute().shape == (1797, 26)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (8, 9)}, "64 number columns do not make"),
        ({"columns": DIGITS.columns[:10]}, "square"),
        ({"shape": 8}, "two whole numbers"),
        ({"grid": 0}, "grid must be"),
        ({"share_of": "row"}, "'cell'"),
        ({"threshold": -1}, "threshold must be"),
        ({"threshold": 16}, "no ink"),
        ({"full_ink": 0}, "full_ink must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(dr.ReduceError, match=message):
        dr.GridFeatures(**options).fit(DIGITS, "target")


def test_plans(tmp_path):
    dr.GridFeatures().fit(DIGITS, "target").save(tmp_path / "plan.json")
    pixels = DIGITS.iloc[:20, :64]
    for path in (ROOT / "tests/base/format_1/GridFeatures.json", tmp_path / "plan.json"):
        result = dr.load(path).transform(pixels)
        np.testing.assert_allclose(result, of_images(pixels, 8, 16), atol=1e-12)


def test_scikit_learns_contract():
    check_estimator(dr.GridFeatures((1, -1), 2), on_skip=None)


@pytest.mark.parametrize("side", [8, 32])
def test_the_digit_study(side, tmp_path, monkeypatch, capsys):
    given = [] if side == 8 else [str(public_data("tables/optdigits_32x32.parquet"))]
    monkeypatch.setattr(sys, "argv", ["digit_study.py", *given, "--plot", f"{tmp_path}/study.png"])
    names = runpy.run_path(str(ROOT / "examples/digit_study.py"), run_name="__main__")
    assert f"pixels: {side**2:,}, grid: 25, row sums: 5, first" in capsys.readouterr().out
    assert (tmp_path / "study.png").stat().st_size > 10_000
    frame = pd.read_parquet(given[0]) if given else DIGITS
    pixels = frame.iloc[:, :-1]
    sums = of_images(pixels, side, pixels.max(axis=None)).reshape(-1, 5, 5).sum(axis=2)
    first = pd.Series(decomposition.PCA(1, svd_solver="full").fit_transform(sums)[:, 0])
    expected = first.groupby(frame.iloc[:, -1]).agg(["count", "mean", "std"])
    np.testing.assert_allclose(names["table"][["count", "mean", "std"]], expected)
    assert names["table"].loc[1, "normal"] == "rejected", "a 1 is written in two ways"
