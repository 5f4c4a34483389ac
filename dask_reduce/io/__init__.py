"""Reading and writing tables. Nothing here knows of Dask.

Reading turns a source into a `layout.Layout`: a schema, and parts that tasks read on their own.
Start at `files.open_files`, or at `in_memory` for frames and Arrow objects. `open_files` uses:

- `listing` to find the data files, and `tables` to respect the logs of Spark and Delta tables;
- `footers` to learn each Parquet file's columns, and `schema` to unify them;
- `filters` to skip the files and row groups that cannot match;
- `parquet` and `csv` to decode rows.

`parts` splits the parts further, and tells whether their files have changed.

Writing starts at `output.Output`. `metadata` keeps what the input's footers said about the
columns, and `commit` makes the finished folder visible.

Both directions use `stores` for URLs, retries and secrets. `temporary` manages scratch folders.
"""
