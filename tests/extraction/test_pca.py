import json

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, decomposition
from support import computed, mixed_frame, no_compute, partitioned, public_data

import dask_reduce as dr

ATTRIBUTES = (
    "components explained_variance explained_variance_ratio singular_values mean noise_variance"
)


def correlated(rows=400, columns=5):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(rows, columns)) @ rng.normal(size=(columns, columns)) + 10
    return pd.DataFrame(values).add_prefix("x")


@pytest.mark.parametrize(
    "options", [{}, {"n_components": 2, "whiten": True}, {"n_components": 0.9}]
)
def test_equals_scikit_learn(as_input, options):
    frame = correlated()
    data = as_input(frame)
    mine, theirs = (
        dr.PCA(**options).fit(data),
        decomposition.PCA(svd_solver="full", **options).fit(frame),
    )
    for name in ATTRIBUTES.split():
        np.testing.assert_allclose(
            getattr(mine, f"{name}_"), getattr(theirs, f"{name}_"), atol=1e-9
        )
    scores = mine.transform(data)
    np.testing.assert_allclose(computed(scores), theirs.transform(frame), atol=1e-9)
    restored = computed(mine.inverse_transform(scores))
    np.testing.assert_allclose(restored, theirs.inverse_transform(theirs.transform(frame)))
    assert list(restored.columns) == list(frame.columns)


def test_standardized_iris():
    pca = dr.PCA(standardize=True).fit(partitioned(pd.DataFrame(datasets.load_iris().data), 4))
    np.testing.assert_allclose(
        pca.explained_variance_, [2.91850, 0.91403, 0.14676, 0.02071], atol=1e-5
    )


def test_the_original_iris():
    path = public_data("fd/iris.csv")
    variances = dr.PCA(standardize=True).fit(path).explained_variance_
    np.testing.assert_allclose(variances, [2.91082, 0.92122, 0.14735, 0.02061], atol=1e-5)
    kept = dr.PCA(0.95, standardize=True).fit(path).explained_variance_ratio_
    assert (len(kept), kept.sum().round(3)) == (2, 0.958)


@pytest.mark.parametrize("parts", [1, 6])
def test_far_from_zero(parts):
    values = np.random.default_rng(0).normal(size=(5000, 3)) * [3, 2, 1]
    pca = dr.PCA().fit(partitioned(pd.DataFrame(values + 1e9), parts))
    np.testing.assert_allclose(
        pca.explained_variance_, np.linalg.eigvalsh(np.cov(values.T))[::-1], rtol=1e-6
    )


@pytest.mark.parametrize("standardize", [False, True])
def test_whitening_drops_what_has_no_variance(standardize):
    frame = correlated(columns=2).assign(total=lambda f: f["x0"] + f["x1"], constant=0.1)
    pca = dr.PCA(whiten=True, standardize=standardize)
    scores = pca.fit_transform(frame)
    np.testing.assert_allclose(scores.cov(), np.eye(2), atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(scores), frame)


def test_whitening_keeps_a_small_variance_beside_a_huge_one():
    scores = dr.PCA(whiten=True).fit_transform(correlated(columns=3) * [1e-4, 1, 1e6])
    np.testing.assert_allclose(scores.cov(), np.eye(3), atol=1e-5)


@pytest.mark.parametrize("parts", [1, 5])
def test_gaps_take_the_mean(parts):
    frame = correlated().mask(np.random.default_rng(1).random((400, 5)) < [0, 0.1, 0.2, 0.3, 0.9])
    filled = frame.fillna(frame.mean())
    pca = dr.PCA(3).fit(partitioned(frame, parts))
    np.testing.assert_allclose(
        pca.transform(frame),
        decomposition.PCA(3, svd_solver="full").fit_transform(filled),
        atol=1e-9,
    )
    np.testing.assert_allclose(pca.missing_share_, frame.isna().mean())


def test_the_target_and_other_columns_pass_through():
    frame = mixed_frame()
    pca = dr.PCA(1, columns=["x", "y", "n"]).fit(frame, "n")
    with no_compute():
        lazy = pca.transform(partitioned(frame, 3))
    assert list(lazy.columns) == ["row", "n", "city", "label", "pca0"]
    pd.testing.assert_frame_equal(lazy.compute().iloc[:, :4], frame[["row", "n", "city", "label"]])
    assert pca.get_feature_names_out().tolist() == ["row", "city", "label", "pca0"]


def test_arrays():
    array = correlated().to_numpy()
    pca = dr.PCA().fit(array)
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(array)), array)


@pytest.mark.parametrize("n_components", [0, 6, 1.5, "all"])
def test_bad_sizes(n_components):
    with pytest.raises(dr.ParameterError, match="n_components"):
        dr.PCA(n_components).fit(correlated())


def test_a_column_is_never_overwritten():
    with pytest.raises(dr.DataError, match="already has a column 'pca0'"):
        dr.PCA(1).fit_transform(correlated().assign(pca0="mine"))


def test_the_inverse_restores_the_order_of_the_columns():
    array = correlated().to_numpy()
    for pca in (dr.PCA(columns=[0, 2]).fit(array), dr.PCA().fit(array, 1)):
        np.testing.assert_allclose(pca.inverse_transform(pca.transform(array)), array)


def test_plots(ax):
    frame = correlated().rename(columns={"x0": "$\\bad$"})
    pca = dr.PCA(3).fit(frame)
    assert pca.plot_scree(ax) is ax
    heights = [bar.get_height() for bar in ax.patches]
    np.testing.assert_allclose(heights, pca.explained_variance_ratio_)
    ax.clear()
    assert pca.plot_loadings(ax, n_components=2) is ax
    widths = [bar.get_width() for bar in ax.patches]
    np.testing.assert_allclose(widths, pca.components_[:2].ravel())
    heaviest = pca.loadings_["pca0"].abs().idxmax()
    other = pca.plot_loadings(ax.figure.add_subplot(), n_components=1, n_columns=1)
    assert [label.get_text() for label in other.get_yticklabels()] == [heaviest.replace("$", "\\$")]


def test_the_command_prints_and_writes(cli):
    expected = dr.PCA(2, standardize=True).fit(mixed_frame(), "row")
    command = "pca lake --components 2 --standardize --target row"
    error, printed = cli(command)
    assert error is None
    assert f"{expected.explained_variance_[0]:.6g}" in printed
    assert "600 rows, 3 columns. Exact." in printed
    assert "Randomized" in cli(f"{command} --solver randomized")[1]
    first, _ = json.loads(cli(f"{command} --json --output out")[1])
    assert first["loadings"] == pytest.approx(expected.loadings_["pca0"].to_dict())
    scores = expected.transform(mixed_frame())
    pd.testing.assert_frame_equal(pd.read_parquet("out/data"), scores)
    pd.testing.assert_frame_equal(dr.load("out/plan.json").transform(mixed_frame()), scores)
    assert "Error" in cli("pca lake --output out")[0]
    assert "Wrote out" in cli("pca lake --output out --overwrite")[1]


def test_the_command_tells_a_count_from_a_share(cli):
    sizes = [len(json.loads(cli(f"pca lake --json --components {n}")[1])) for n in ("1", "1.0")]
    assert sizes == [1, 4]
    assert "--components takes" in cli("pca lake --components many")[0]
