"""The `report.html` of `dask-reduce run`. Start at `page.py`; each section has a template."""
