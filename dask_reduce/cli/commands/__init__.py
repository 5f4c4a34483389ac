"""One module for each command: its options, its call of the library, and its printing.

`--help` imports all of these modules, so none may import NumPy, pandas, Arrow, numba or Dask at its
top. They reach the library through `dr.`, which imports a name on first use. An internal name is
imported by the function that needs it, and a name for annotations under `TYPE_CHECKING`.

A command's docstring is its `--help` text.
"""
