"""The passes that the main job would take."""

from typing import Any

import pandas as pd

_PASSES = {
    "survey": ("candidate columns", "distributions, distinct counts and correlations"),
    "confirm": ("columns that look alike", "their correlations, if there are such columns"),
    "measure": ("surviving columns", "scores, equivalent columns, the strata, and {}"),
    "refine": ("binned columns", "exact bin means, if any column has many values"),
    "threshold": ("the target", "which rows to take"),
    "write": ("output columns", "the output"),
}


def planned_passes(settings: Any, candidates: int, has_target: bool, wide: bool) -> pd.DataFrame:
    searching, passes = settings.max_loss is not None, dict(_PASSES)
    reads, finds = passes["measure"]
    passes["measure"] = reads, finds.format("the search's sample" if searching else "bin means")
    passes["survey"] = f"{candidates:,} {passes['survey'][0]}", passes["survey"][1]
    if not searching and (settings.pca is not None or settings.binner is not None):
        passes["refine"] = "features", "the components and the bins, in passes of their own"
    elif not searching or settings.binner is not None:
        del passes["refine"]
    if searching or not wide:
        del passes["confirm"]
    if settings.n_rows is None and not (searching and has_target):
        del passes["threshold"]
    index = pd.RangeIndex(1, len(passes) + 1, name="pass")
    return pd.DataFrame(passes.values(), index, ["reads", "finds"])
