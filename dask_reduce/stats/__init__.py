"""Descriptive statistics, and statistical formulas that other packages share.

Public functions, which run the mergeable states of `summaries` over a table:

- `describe`: moments, covariance, correlation and profiles.
- `quantiles`: approximate or exact quantiles, by group.
- `distributions`: fitted distributions. `goodness_of_fit` has the families and the test.
- `progressive`: answers while reading. `intervals` has their confidence intervals.

Formulas on arrays in memory: `chi_square`, `entropy` and `eigen`.
"""
