#!/usr/bin/env bash
# Run a scheduler and workers with mutual TLS until Ctrl-C: start.sh FOLDER
#
# FOLDER holds the certificates, which are made if it has none. Settings, from the environment:
#   BIND       this machine's address to listen on (127.0.0.1)
#   PORT       the scheduler's (8786)
#   WORKERS    processes (2), with THREADS (1) and MEMORY (2GiB) each
#   JOIN       the tls:// address of a scheduler elsewhere; then only workers start
set -euo pipefail

here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
tls=${1:?Usage: start.sh FOLDER}
bind=${BIND:-127.0.0.1}
port=${PORT:-8786}
address=${JOIN:-tls://$bind:$port}
export DASK_CONFIG=$here/dask.yaml
common=(--protocol tls --host "$bind" --tls-ca-file "$tls/ca.pem"
  --no-dashboard --dashboard-address 127.0.0.1:0)

started=()
# Workers stop first. One that loses its scheduler while closing hangs until it is killed.
stop() {
  for ((i = ${#started[@]} - 1; i >= 0; i--)); do
    kill "${started[i]}" 2>/dev/null || true
    wait "${started[i]}" || true
  done
}
trap stop EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

if [[ -z ${JOIN:-} ]]; then
  [[ -e $tls/ca.pem ]] || "$here/certificates.sh" "$tls"
  dask scheduler "${common[@]}" --port "$port" \
    --tls-cert "$tls/scheduler.pem" --tls-key "$tls/scheduler.key" &
  started+=($!)
fi
dask worker "$address" "${common[@]}" --tls-cert "$tls/worker.pem" --tls-key "$tls/worker.key" \
  --nworkers "${WORKERS:-2}" --nthreads "${THREADS:-1}" --memory-limit "${MEMORY:-2GiB}" \
  --death-timeout 60 &
started+=($!)

echo "Add to any dask-reduce command: --scheduler $address --tls $tls"
wait "${started[0]}"
