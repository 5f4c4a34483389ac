"""C4.5 decision trees and their rules.

- `c45`: `C45Classifier`, the estimator. Start here.
- `training`: the first pass, which finds the classes and categories and draws a sample.
- `grow`: the whole tree, with large nodes split from histograms and small ones sent to tasks.
- `subtree`: exact growing and pruning of a subtree whose rows are in memory.
- `split`, `prune`: the scoring of tests, and the error estimates for pruning.
- `attributes`, `nodes`: columns as integer codes; the tree as arrays, and prediction.
- `rules`: the simplified rule list.
- `export`, `serialization`: the tree as text, as a plot, and in a saved plan.

As in C4.5, an attribute is an input column, and a case is a row with a weight.
"""
