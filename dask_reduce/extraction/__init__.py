"""Feature extraction: new columns computed from the given ones.

- `pca` is principal component analysis, and `krylov` is its solver for very wide tables.
- `composer` evaluates arithmetic expressions on columns.
- `image_grid` summarizes bitmaps.
- `new_columns` has the steps that write the new columns.
"""
