"""The main job and its reuse, from an input to a finished folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dask_reduce.base.estimator import Transformer
from dask_reduce.base.plans import is_plan
from dask_reduce.core.checks import require_rows
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.writing import Written, write_into
from dask_reduce.io.output import Output, is_our_part
from dask_reduce.pipeline.reducer import Reducer


def run_job(
    reducer: Reducer, lake: Dataset, target: Any, output: str | os.PathLike[str], overwrite: bool
) -> Written:
    """Fit and reduce. `data/` and `plan.json` appear together or not at all."""
    return _fit_and_write(reducer, reducer.reduce, lake, target, output, overwrite)


def transform_job(
    estimator: Transformer,
    lake: Dataset,
    target: Any,
    output: str | os.PathLike[str],
    overwrite: bool,
) -> Written:
    """Fit and transform, with the same output as `run_job`."""
    return _fit_and_write(estimator, estimator.transform, lake, target, output, overwrite)


def _fit_and_write(
    estimator: Transformer,
    apply: Callable[[Dataset], Dataset],
    lake: Dataset,
    target: Any,
    output: str | os.PathLike[str],
    overwrite: bool,
) -> Written:
    with Output(output, overwrite, lake.origin.paths, _is_from_run).staged() as folder:
        estimator.fit(lake, target)
        (folder / "data").mkdir()
        estimator.save(folder / "plan.json")
        return write_into(apply(lake), folder / "data")


def apply_job(
    fitted: Transformer, lake: Dataset, output: str | os.PathLike[str], overwrite: bool
) -> Written:
    """Transform every row."""
    require_rows(lake.num_rows)
    with Output(output, overwrite, lake.origin.paths).staged() as folder:
        return write_into(fitted.transform(lake), folder)


def _is_from_run(entry: Path) -> bool:
    if entry.name == "data" and entry.is_dir():
        return all(map(is_our_part, entry.iterdir()))
    return entry.name == "plan.json" and is_plan(entry)
