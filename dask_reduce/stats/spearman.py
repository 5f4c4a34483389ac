"""Spearman's correlation, from all rows and in bounded memory."""

import functools
from collections.abc import Sequence
from typing import Any

import pandas as pd
from dask.delayed import Delayed

from dask_reduce.core.batch import Request
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.scanning import summarize, summarize_later
from dask_reduce.graph.tasks import call
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.distribution import Distributions
from dask_reduce.summaries.ranks import GappyPairs, RankProducts, Ranks


def spearman(dataset: Dataset, columns: Any) -> Delayed:
    """The third pass reads nothing unless a column has gaps."""
    (empty := CrossProducts(columns)).bind(dataset.schema)
    request = Request.whole(empty.columns)
    first = summarize(dataset, Distributions(empty.columns))
    ranked = call("rank", functools.partial(_ranked, empty), first)
    second = summarize_later(dataset, request, ranked, "summarize")
    third = summarize_later(dataset, request, call("rank", _reranked, second), "summarize")
    return call("finish", _matrix, second, third)


def _ranked(empty: CrossProducts, first: Sequence[Distributions]) -> tuple[RankProducts]:
    (seen,) = first
    ranks = [Ranks.of(name, seen.state(name).points()) for name in seen.names]
    return (RankProducts(empty, ranks, int(seen.groups.rows.sum())),)


def _reranked(second: Sequence[RankProducts]) -> tuple[GappyPairs]:
    return (GappyPairs(second[0]),)


def _matrix(second: Sequence[RankProducts], third: Sequence[GappyPairs]) -> pd.DataFrame:
    products = second[0].products
    matrix = products.correlation()
    third[0].correct(matrix)
    return pd.DataFrame(matrix, products.labels, products.labels)
