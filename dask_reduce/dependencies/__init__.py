"""Discovery of functional dependencies and keys, and exact checks of them.

- `discover`: the public functions and their results.
- `exact`: the search for exact dependencies. `hitting_sets` turns agree sets into left sides.
- `lattice`: the level-wise search for approximate dependencies.
- `check`: the g3 error and the redundancy of given dependencies.
- `relation`: the table, and its shuffle into buckets that fit in memory.
- `partitions` and `bitsets`: stripped partitions and column sets, with their kernels.
"""
