"""Outlier removal: finding the rows whose target does not fit their features.

- `filter` has the estimator, `OutlierFilter`. Start there.
- `detector` chooses a model and a threshold, and applies them to batches.
- `regression` and `knn` are the models, `reference` is what they share, and `knn_search` finds
  neighbours.
- `subgroups` finds groups of rows that only look like outliers, in a sample from `case_control`.
"""
