"""Rough sets: how well some columns determine a class, and which columns and conditions suffice.

- `consistency`: groups of equal rows (granules), their inconsistency and dependency degree.
- `reduct`: a minimal set of columns that keeps the dependency degree.
- `minimal_rules`: if-then rules from which no condition can be dropped.
"""
