# A scheduler and two workers with mutual TLS. No port is published. See docs/clusters.md.
name: dask-reduce

x-member: &member
  image: dask-reduce:local
  pull_policy: never
  init: true
  user: ${OWNER:?Set OWNER to the uid:gid that owns the certificates and the data}
  cap_drop: [ALL]
  volumes:
    - ${TLS:?Set TLS to the absolute path of the certificates}:/tls:ro
    - ${DATA:?Set DATA to the absolute path of the data}:/data

services:
  scheduler:
    <<: *member
    command: >-
      dask scheduler --protocol tls --port 8786 --no-dashboard --dashboard-address 127.0.0.1:0
      --tls-ca-file /tls/ca.pem --tls-cert /tls/scheduler.pem --tls-key /tls/scheduler.key

  worker:
    <<: *member
    command: >-
      dask worker tls://scheduler:8786 --protocol tls --nthreads 2 --memory-limit 3GiB
      --no-dashboard --dashboard-address 127.0.0.1:0
      --tls-ca-file /tls/ca.pem --tls-cert /tls/worker.pem --tls-key /tls/worker.key
    depends_on: [scheduler]
    restart: unless-stopped
    deploy:
      replicas: 2
      resources:
        limits: {memory: 4g}

  client:
    <<: *member
    profiles: [client]
    entrypoint: [dask-reduce]
    command: [--help]
    depends_on: [worker]
