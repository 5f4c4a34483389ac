# From the repository's root: docker build -f cluster/Dockerfile -t dask-reduce:local .
FROM python:3.12-slim

COPY pyproject.toml README.md /src/
COPY dask_reduce /src/dask_reduce
RUN pip install --no-cache-dir "/src[s3]" && rm -r /src

# With these settings, a scheduler or worker that has no certificates refuses to start.
COPY cluster/dask.yaml /etc/dask/dask.yaml
ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
USER 1000:1000
WORKDIR /data
CMD ["dask-reduce", "--help"]
