"""Every public operation, as the matrix times it: in Python, as a command, and by its peers."""

from collections.abc import Callable
from dataclasses import dataclass, field

import dask.dataframe as dd
import peers
from peers import CUTS, Q, polars, sampler
from sklearn.tree import DecisionTreeClassifier

import dask_reduce as dr


@dataclass(frozen=True)
class Operation:
    name: str
    #: Takes the data, its shape and an output folder; or the result of `prepare` as well.
    run: Callable
    #: The columns that it must decode.
    reads: Callable
    peers: dict = field(default_factory=dict)
    #: The command's words, with the data as {0}, the shape as {1} and the output as {2}.
    command: str | None = None
    #: Untimed work on the shape, such as fitting the model that `run` applies.
    prepare: Callable | None = None
    #: A summary, binner or sampler, which has 30 ms for 1,000 rows.
    quick: bool = True


def held(rows):
    """The rows in memory, as the peers give them."""
    if isinstance(rows, dr.Dataset):
        return rows.to_arrow()
    return rows.compute() if isinstance(rows, dd.DataFrame) else rows


def written(rows, out):
    return dr.write_parquet(rows, out, overwrite=True)


def everything(s):
    return s.columns


def numbers(s):
    return s.numbers


def labelled(s):
    return [*s.numbers, s.label]


def few(s):
    return [*s.few, s.label]


def discrete(s):
    return [*s.discrete, s.label]


def ranking(method, reads=everything, **peers):
    return Operation(
        f"rank_features {method}",
        lambda d, s, out: dr.rank_features(d, s.label, method).compute(),
        reads,
        peers,
        f"rank {{0}} --target {{1.label}} --method {method}",
    )


def binning(binner, method, reads=labelled, **peers):
    return Operation(
        f"{binner.__name__}.fit",
        lambda d, s, out: binner(columns=reads(s)[:-1]).fit(d, s.label),
        reads,
        peers,
        f"bin {{0}} --target {{1.label}} --method {method}" + " {few}" * (reads is few),
    )


def sampling(name, draw, peers, options):
    return Operation(
        name,
        lambda d, s, out: held(draw(d, s)),
        everything,
        peers,
        f"sample {{0}} --output {{2}} --overwrite {options}",
    )


def flagged(method, target, columns):
    def run(d, s, out):
        found = dr.OutlierFilter(method, flag=True, columns=columns(s)).fit_transform(d, target(s))
        return dr.moments(found, ["outlier"]).compute()

    return run


def goal(s):
    return {"where": [(s.numbers[3], ">=", 3)], "n": s.n // 2}


def reduced(search):
    def run(d, s, out):
        reducer = dr.Reducer(metric="auc") if search else dr.Reducer(max_loss=None, n_rows=s.n)
        return written(reducer.fit(d, s.label).reduce(d), out)

    return run


def plain_reducer(s):
    return dr.Reducer(max_loss=None).fit(s.path, s.label)


def small_tree():
    return DecisionTreeClassifier(max_depth=4)


COVARIANCE = {"pandas": peers.covariance}
ANOVA = {"scikit-learn": peers.anova, **polars(peers.class_variances)}
MODEL = "--target {1.label} --model tree --rows {1.n} {few}"
RUN = "run {0} --target {1.label} --output {2} --overwrite"

OPERATIONS = [
    Operation(
        "read, to Arrow",
        lambda d, s, out: dr.read(d).to_arrow(),
        everything,
        {"pyarrow": peers.read_with_arrow, **polars(peers.lazy)},
        quick=False,
    ),
    Operation(
        "write_parquet",
        lambda d, s, out: written(d, out),
        everything,
        {"Polars": peers.copy},
        quick=False,
    ),
    Operation(
        "moments",
        lambda d, s, out: dr.moments(d, s.numbers).compute(),
        numbers,
        polars(peers.moments),
    ),
    Operation(
        "moments by class",
        lambda d, s, out: dr.moments(d, s.numbers, by=s.label).compute(),
        labelled,
        polars(peers.moments_by_class),
    ),
    Operation(
        "quantiles",
        lambda d, s, out: dr.quantiles(d, Q, s.numbers).compute(),
        numbers,
        polars(peers.quantiles),
    ),
    Operation(
        "quantiles exact",
        lambda d, s, out: dr.quantiles(d, Q, s.numbers, exact=True).compute(),
        numbers,
        polars(peers.quantiles),
    ),
    Operation(
        "scan of two",
        lambda d, s, out: dr.scan(d, dr.Moments(s.numbers), dr.Quantiles(Q, s.numbers)).compute(),
        numbers,
        polars(peers.moments_and_quantiles),
    ),
    Operation(
        "profile",
        lambda d, s, out: dr.profile(d).compute(),
        everything,
        polars(peers.profile),
        "profile {0}",
    ),
    Operation(
        "progressive",
        lambda d, s, out: dr.progressive(d, dr.Profile()).compute().result,
        everything,
        command="profile {0} --time-budget 600s",
    ),
    Operation(
        "covariance", lambda d, s, out: dr.covariance(d, s.numbers).compute(), numbers, COVARIANCE
    ),
    Operation(
        "correlation", lambda d, s, out: dr.correlation(d, s.numbers).compute(), numbers, COVARIANCE
    ),
    Operation(
        "correlation spearman",
        lambda d, s, out: dr.correlation(d, s.numbers, "spearman").compute(),
        numbers,
        {"Polars": peers.spearman},
    ),
    Operation(
        "fit_distributions",
        lambda d, s, out: dr.fit_distributions(
            d, s.numbers, families=["normal", "lognormal", "exponential", "gamma"]
        ).compute(),
        numbers,
        {"SciPy": peers.distributions},
    ),
    ranking("t_test", labelled, **ANOVA),
    ranking("anova", labelled, **ANOVA),
    ranking("chi2"),
    ranking("mutual_info", **{"scikit-learn": peers.mutual_info}),
    ranking("gain_ratio"),
    Operation(
        "rank_features correlation",
        lambda d, s, out: dr.rank_features(
            d, s.measure, "correlation", [c for c in s.numbers if c != s.measure]
        ).compute(),
        numbers,
        polars(peers.target_correlations),
        "rank {0} --target {1.measure} --method correlation",
    ),
    Operation(
        "rank_features relief",
        lambda d, s, out: dr.rank_features(d, s.label, "relief").compute(),
        everything,
        command="rank {0} --target {1.label} --method relief",
        quick=False,
    ),
    Operation(
        "rank_features entropy",
        lambda d, s, out: dr.rank_features(d, None, "entropy", s.some).compute(),
        lambda s: s.some,
        command="rank {0} --method entropy {some}",
        quick=False,
    ),
    Operation(
        "FeatureFilter.fit",
        lambda d, s, out: dr.FeatureFilter("anova", 2).fit(d, s.label),
        labelled,
        ANOVA,
    ),
    Operation(
        "RedundancyFilter.fit",
        lambda d, s, out: dr.RedundancyFilter(columns=s.numbers).fit(d),
        numbers,
        COVARIANCE,
    ),
    Operation(
        "SubsetSelector.fit",
        lambda d, s, out: dr.SubsetSelector(3, columns=s.numbers).fit(d, s.label),
        labelled,
        quick=False,
    ),
    Operation(
        "best_combinations",
        lambda d, s, out: dr.best_combinations(d, s.measure, columns=s.some).compute(),
        lambda s: [*s.some, s.measure],
        quick=False,
    ),
    Operation(
        "separability",
        lambda d, s, out: dr.separability(d, s.label, s.some).compute(),
        lambda s: [*s.some, s.label],
        quick=False,
    ),
    Operation(
        "PCA.fit",
        lambda d, s, out: dr.PCA(3, columns=s.numbers).fit(d),
        numbers,
        {"scikit-learn": peers.pca},
        "pca {0} --target {1.label} --components 3",
    ),
    Operation(
        "PCA and write",
        lambda d, s, out: written(dr.PCA(3, columns=s.numbers).fit_transform(d), out),
        everything,
        {"scikit-learn": peers.pca_and_write},
        "pca {0} --target {1.label} --components 3 --output {2} --overwrite",
        quick=False,
    ),
    Operation(
        "FeatureComposer and write",
        lambda d, s, out: written(
            dr.FeatureComposer({"new": "float({}) * {} + 1".format(*s.few)}).fit_transform(d), out
        ),
        everything,
        {"Polars": peers.compose_and_write},
        quick=False,
    ),
    Operation(
        "GridFeatures and write",
        lambda d, s, out: written(
            dr.GridFeatures((4, -1), 2, columns=s.numbers).fit_transform(d), out
        ),
        everything,
        quick=False,
    ),
    binning(dr.EqualWidthBinner, "equal-width", **polars(peers.ranges)),
    binning(dr.QuantileBinner, "quantile", **polars(peers.quantiles)),
    binning(dr.KMeansBinner, "kmeans", **{"scikit-learn": peers.kmeans}),
    binning(dr.OptimalBinner, "optimal", ckwrap=peers.kmedians),
    binning(dr.CloudBinner, "cloud"),
    binning(dr.MDLPBinner, "mdlp", optbinning=peers.mdlp),
    binning(dr.GainRatioBinner, "gain-ratio"),
    binning(dr.ChiMergeBinner, "chimerge"),
    binning(dr.CAIMBinner, "caim"),
    binning(dr.BMICBinner, "bmic", few),
    binning(dr.FishSwarmBinner, "fish-swarm", few),
    Operation(
        "FixedBinner and write",
        lambda d, s, out: written(dr.FixedBinner(CUTS, columns=s.numbers).fit_transform(d), out),
        everything,
        {"Polars": peers.cut_and_write},
        "bin {0} --target {1.label} --method fixed --option cuts=[0,1,5,20] "
        "--output {2} --overwrite",
    ),
    Operation(
        "Rounder and write",
        lambda d, s, out: written(dr.Rounder(columns=s.numbers).fit_transform(d), out),
        everything,
        {"Polars": peers.round_and_write},
    ),
    Operation(
        "compare_binners",
        lambda d, s, out: dr.compare_binners(
            d, [dr.QuantileBinner(), dr.MDLPBinner()], s.label, s.few
        ),
        few,
        command="bin {0} --target {1.label} --method quantile --method mdlp {few}",
        quick=False,
    ),
    Operation(
        "consistency",
        lambda d, s, out: dr.consistency(d, s.label, s.discrete),
        discrete,
        {"DuckDB": peers.consistency_in_duckdb, **polars(peers.consistency)},
    ),
    Operation(
        "find_reduct",
        lambda d, s, out: dr.find_reduct(d, s.label, s.discrete),
        discrete,
        quick=False,
    ),
    Operation(
        "minimal_rules",
        lambda d, s, out: dr.minimal_rules(d, s.label, s.discrete),
        discrete,
        quick=False,
    ),
    sampling(
        "random_sample",
        lambda d, s: dr.random_sample(d, s.n),
        sampler(peers.at_random),
        "--rows {1.n}",
    ),
    sampling(
        "random_sample replace",
        lambda d, s: dr.random_sample(d, s.n, replace=True),
        {"Polars": peers.with_replacement},
        "--rows {1.n} --replace",
    ),
    sampling(
        "random_sample weights",
        lambda d, s: dr.random_sample(d, s.n, weights=s.measure),
        sampler(peers.by_weight),
        "--rows {1.n} --weights {1.measure}",
    ),
    sampling(
        "systematic_sample",
        lambda d, s: dr.systematic_sample(d, 100),
        polars(peers.every_hundredth),
        "--step 100",
    ),
    sampling(
        "stratified_sample",
        lambda d, s: dr.stratified_sample(d, s.label, s.n),
        sampler(peers.by_stratum),
        "--rows {1.n} --by {1.label}",
    ),
    sampling(
        "inverse_sample",
        lambda d, s: dr.inverse_sample(d, **goal(s)),
        sampler(peers.until_enough),
        "--rows {half} --where {1.numbers[3]}>=3",
    ),
    Operation(
        "estimate_share",
        lambda d, s, out: dr.estimate_share(dr.inverse_sample(d, **goal(s)), **goal(s)),
        lambda s: [s.numbers[3]],
    ),
    Operation(
        "train_test_split",
        lambda d, s, out: [held(part) for part in dr.train_test_split(d)],
        everything,
        {"Polars": peers.split},
        "sample {0} --output {2} --overwrite --method split",
    ),
    Operation(
        "incremental_sample",
        lambda d, s, out: dr.incremental_sample(
            d, s.label, small_tree(), columns=s.few, max_rows=4 * s.n, random_state=0
        ),
        few,
        command="sample {0} --method incremental " + MODEL,
        quick=False,
    ),
    Operation(
        "AverageSampler.fit",
        lambda d, s, out: dr.AverageSampler(small_tree(), 4, s.n, columns=s.few).fit(d, s.label),
        few,
        {"scikit-learn": peers.bagging},
        "sample {0} --method average --samples 4 " + MODEL,
        quick=False,
    ),
    Operation(
        "OutlierFilter regression",
        flagged("regression", lambda s: s.measure, lambda s: s.some),
        lambda s: [*s.some, s.measure],
        {"scikit-learn": peers.regression_outliers},
        quick=False,
    ),
    Operation(
        "OutlierFilter knn_class",
        flagged("knn_class", lambda s: s.label, lambda s: s.few),
        few,
        {"scikit-learn": peers.neighbour_outliers},
        quick=False,
    ),
    Operation(
        "check_dependency",
        lambda d, s, out: dr.check_dependency(d, s.discrete, s.label),
        discrete,
        {"DuckDB": peers.consistency_in_duckdb, **polars(peers.consistency)},
        quick=False,
    ),
    Operation(
        "discover_dependencies",
        lambda d, s, out: dr.discover_dependencies(d, [*s.few, s.category, s.label]),
        lambda s: [*few(s), s.category],
        {"Desbordante": peers.dependencies},
        "dependencies {0} --column {1.category} --column {1.label} {few}",
        quick=False,
    ),
    Operation(
        "C45Classifier.fit",
        lambda d, s, out: dr.C45Classifier(columns=s.few).fit(d, s.label),
        few,
        {"scikit-learn": peers.tree},
        "tree {0} --target {1.label} {few}",
        quick=False,
    ),
    Operation(
        "C45Classifier.score",
        lambda d, s, out, tree: tree.score(d, s.label),
        few,
        prepare=lambda s: dr.C45Classifier(columns=s.few).fit(
            dr.random_sample(s.path, s.n, random_state=0).compute(), s.label
        ),
        quick=False,
    ),
    Operation(
        "Reducer, no search",
        reduced(search=False),
        everything,
        command=RUN + " --max-loss none --rows {1.n}",
        quick=False,
    ),
    Operation(
        "Reducer.transform and write",
        lambda d, s, out, reducer: written(reducer.transform(d), out),
        everything,
        command="apply {plan} {0} --output {2} --overwrite",
        prepare=plain_reducer,
        quick=False,
    ),
    Operation(
        "drift",
        lambda d, s, out, reducer: dr.drift(d, reducer),
        everything,
        prepare=plain_reducer,
        quick=False,
    ),
    Operation(
        "Reducer", reduced(search=True), everything, command=RUN + " --metric auc", quick=False
    ),
]
