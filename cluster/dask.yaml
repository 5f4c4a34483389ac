# Settings for every scheduler and worker that the files in this folder start.
distributed:
  comm:
    require-encryption: true
  scheduler:
    http: {routes: []}
    preload: [dask_reduce.graph.no_http]
  worker:
    http: {routes: []}
    preload: [dask_reduce.graph.no_http]
