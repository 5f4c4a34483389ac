"""What all estimators share.

`estimator` has the base classes, `plan` saves and loads them as JSON, and `target` makes every
decision about a supervised target. `sql` and `plots` help to export fitted results.
"""
