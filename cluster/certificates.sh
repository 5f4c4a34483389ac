#!/usr/bin/env bash
# Make the certificates of one cluster, valid for DAYS (365): certificates.sh FOLDER
#
# Writes ca.pem, and a .pem and .key each for the scheduler, the workers and the client.
# The authority's own key is thrown away, so nobody can sign another.
set -euo pipefail
umask 077

folder=${1:?Usage: certificates.sh FOLDER}
if [[ -e $folder && -n $(ls -A -- "$folder") ]]; then
  echo "Error: $folder is not empty. Name a new folder." >&2
  exit 1
fi
mkdir -p -- "$folder"
cd -- "$folder"
trap 'rm -f ca.key openssl.cnf ./*.csr ./*.srl' EXIT

cat >openssl.cnf <<'END'
[req]
distinguished_name = names
[names]
[authority]
basicConstraints = critical, CA:TRUE, pathlen:0
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[member]
basicConstraints = critical, CA:FALSE
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth, clientAuth
authorityKeyIdentifier = keyid
END

quietly() {
  local said
  said=$(openssl "$@" 2>&1) || { echo "$said" >&2 && return 1; }
}
new=(req -config openssl.cnf -nodes -newkey ec
  -pkeyopt ec_paramgen_curve:prime256v1 -pkeyopt ec_param_enc:named_curve)
quietly "${new[@]}" -x509 -sha256 -extensions authority -days "${DAYS:-365}" \
  -subj "/CN=dask-reduce authority" -keyout ca.key -out ca.pem
for role in scheduler worker client; do
  quietly "${new[@]}" -subj "/CN=dask-reduce $role" -keyout "$role.key" -out "$role.csr"
  quietly x509 -req -sha256 -in "$role.csr" -CA ca.pem -CAkey ca.key -CAcreateserial \
    -extfile openssl.cnf -extensions member -days "${DAYS:-365}" -out "$role.pem"
done
