"""`python -m dask_reduce` is the `dask-reduce` command."""

from dask_reduce.cli.main import main

if __name__ == "__main__":
    main()
