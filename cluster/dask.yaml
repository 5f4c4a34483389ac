# Settings for every scheduler and worker that the files in this folder start.
distributed:
  comm:
    require-encryption: true
  scheduler:
    http: {routes: []}
    preload: [dask_reduce.cluster.no_http]
  worker:
    http: {routes: []}
    preload: [dask_reduce.cluster.no_http]
    profile: {enabled: false}
  nanny:
    # Dask's setting makes glibc map and clear new pages for every array.
    pre-spawn-environ: {MALLOC_MMAP_THRESHOLD_: 16777216, MALLOC_TRIM_THRESHOLD_: 67108864}
