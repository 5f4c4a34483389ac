"""`report.html`."""

from dask_reduce.graph.dataset import Dataset
from dask_reduce.pipeline.jobs import REPORT_MARK, Reporter
from dask_reduce.pipeline.reducer import Reducer


def reporter(reducer: Reducer, lake: Dataset) -> Reporter:
    """What makes the page, once `reducer` is fitted to `lake` and its output is written."""
    return lambda output, written: REPORT_MARK + reducer.fates_.to_html()
