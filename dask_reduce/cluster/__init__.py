"""Joining or starting a Dask cluster, and watching it."""
