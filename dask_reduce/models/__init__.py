"""Learners, metrics and prediction, which measure what a table is worth to a model.

- `bagging` and `learning_curve`: the public `AverageSampler` and `incremental_sample`.
- `scikit_learn`: the adapter to the user's estimators.
- `predict`: lazy prediction and one-pass scoring.
- `inputs` and `encoding`: columns as model inputs.
- `learner`: the interface of the learners that `Reducer` trains, in `boosting` and `linear`.
- `metrics`: scores with standard errors.
"""
