"""Feature selection: ranking columns, and choosing subsets of them.

- `ranking` scores each feature alone, by the formulas in `anova`, `information` and `relief`.
- `selector` has the estimators' base class and `FeatureFilter`; `redundancy` drops correlated
  columns.
- `subsets` searches for the best subset, by a criterion from `criteria` or `sample_criteria`.
- `combinations` and `separability` report on the matrices that `scatter` computes.
- `by_target` decides, during the pass, whether the target holds classes or numbers.
"""
