"""The parts of a reduction that the user fixed, as a search sees them."""

from dataclasses import replace

import pyarrow as pa

from dask_reduce.core.batch import one_chunk
from dask_reduce.features.pca import PCA
from dask_reduce.graph.sources import read
from dask_reduce.pipeline.choosing import Choice, Job, fitted_binner, pca_block
from dask_reduce.pipeline.recipes import GIVEN, RAW, Features
from dask_reduce.pipeline.working import Holdout
from dask_reduce.summaries.points import Points
from dask_reduce.values.binner import NAMES, Binner


def fit_fixed(job: Job, choice: Choice, features: Features, holdout: Holdout) -> Binner | None:
    """Fit the user's PCA and binner to the training rows, and give `features` their columns."""
    settings, table = job.settings, features.sample.table
    if block := pca_block(job, choice.features):
        share = 1 - min(settings.max_loss, 0.04) / 4
        pca = PCA(share, standardize=True, columns=block, random_state=job.seed)
        choice.compress(pca.fit(table.select(block).take(holdout.training)))
        pca.transform(job.dataset)  # lazy: it only refuses a column with a component's name
        made = pca.transform(table.select(block))
        for name, column in zip(made.column_names, map(one_chunk, made.columns), strict=True):
            table = table.append_column(name, column)
            points = Points.of(column.to_numpy()[holdout.training]).thinned(0)
            features.points[name] = replace(points, exact=False)
        features.sample = replace(features.sample, table=table)
    if settings.binner is None:
        return None
    training = read(table.take(holdout.training))
    binner = fitted_binner(settings.binner, training, job.target, choice.features)
    if names := list(binner._bins):
        binned = binner.transform(table.select(names))
        features.given = {name: one_chunk(binned.column(name)) for name in names}
        features.coded = binner.output in NAMES
    return binner


def fixed_level(job: Job, features: Features, name: str) -> int:
    if name in features.given:
        return GIVEN
    floating = pa.types.is_floating(features.sample.table.field(name).type)
    return (job.settings.n_bins or RAW) if floating and job.settings.binner is None else RAW
