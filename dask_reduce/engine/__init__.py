"""Dask graphs: datasets, steps, scans, shuffles, writing and checkpoints."""
