#!/usr/bin/env bash
# Start a Dask cluster for mgknn, with mutual TLS. See docs/operations.md.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
PYTHON=${PYTHON:-python3}

usage() {
  cat <<'END'
Usage:
  cluster.sh certificates [--tls DIR]     make an authority, and a file for each role
  cluster.sh all [OPTIONS]                a scheduler and workers on this host
  cluster.sh scheduler [OPTIONS]          a scheduler only
  cluster.sh workers ADDRESS [OPTIONS]    workers only, for the scheduler at ADDRESS
  cluster.sh http ADDRESS --http FOLDER   the HTTP service only, for that scheduler

Options:
  --tls DIR              where the roles' files are [./tls]; "all" makes them if they are missing
  --serve NAME=PATH      a saved index for the scheduler to serve; repeat it for more
  --serve-writable NAME=PATH
                         the same, and writes to it are committed to PATH
  --host HOST            the address to listen on [127.0.0.1; for "workers", every interface]
  --port PORT            the scheduler's port [8786]
  --metrics HOST:PORT    the scheduler's /metrics, which has no TLS [127.0.0.1:8787]
  --cpu N                N CPU workers [one worker a GPU; with no GPU, 2 CPU workers]
  --trusted-fabric KIND  nccl or ucx: faster, and not encrypted; read trusted-fabric.yaml first
  --http FOLDER          with "all" or "http": serve the collections in FOLDER; see docs/http.md
  --http-port PORT       [6333]
  --http-processes N     how many share that port [1]
  --https DIR            where tls.crt and tls.key are, for HTTP's clients [no TLS]

It runs until it is stopped, and starts again whatever exits. Set PYTHON to choose the interpreter.
END
}

fail() {
  echo "cluster.sh: $1" >&2
  exit 2
}

# A role's file is Dask configuration with the certificates inside, so it can be copied anywhere.
role_file() {
  local role=$1 part
  printf 'distributed:\n  comm:\n    tls:\n      ca-file: |\n'
  sed 's/^/        /' ca.crt
  # Every role can act as a client too, as the readiness probe does.
  for part in $(printf '%s\n' "$role" client | uniq); do
    printf '      %s:\n        cert: |\n' "$part"
    sed 's/^/          /' "$role.crt"
    printf '        key: |\n'
    sed 's/^/          /' "$role.key"
  done
}

certificates() (
  command -v openssl >/dev/null || fail "making certificates needs openssl"
  [ -z "$(ls -A "$tls" 2>/dev/null)" ] || fail "$tls is not empty; name a new folder with --tls"
  umask 077
  mkdir -p "$tls"
  cd "$scratch"
  printf '[req]\ndistinguished_name=name\n[name]\n' >openssl.cnf
  printf '[ca]\nbasicConstraints=critical,CA:true\nkeyUsage=critical,keyCertSign\n' >>openssl.cnf
  printf '[role]\nbasicConstraints=CA:false\nextendedKeyUsage=serverAuth,clientAuth\n' >>openssl.cnf
  quietly() { "$@" 2>errors || fail "openssl failed: $(cat errors)"; }
  for role in ca scheduler worker client; do
    quietly openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$role.key"
    request=(openssl req -new -config openssl.cnf -key "$role.key" -subj "/CN=mgknn $role")
    if [ "$role" = ca ]; then
      quietly "${request[@]}" -x509 -days 825 -extensions ca -out ca.crt
      continue
    fi
    quietly "${request[@]}" -out "$role.csr"
    quietly openssl x509 -req -in "$role.csr" -CA ca.crt -CAkey ca.key -CAcreateserial -days 825 \
      -extfile openssl.cnf -extensions role -out "$role.crt"
    role_file "$role" >"$tls/$role.yaml"
  done
  # Nobody can add a member later, since the authority's key is not kept.
  rm -f ./*.key
  echo "Made scheduler.yaml, worker.yaml and client.yaml in $tls. Keep them secret."
)

# Dask reads the first folder first, so ~/.config/dask, DASK_CONFIG and DASK_* variables outrank it.
# The role's certificates come last, since one of those may hold a client's from an earlier set.
settings_for() {
  local folder=$scratch/$1 last=$scratch/$1-last own=${DASK_CONFIG:-} file
  mkdir "$folder" "$last"
  [[ -z $own || $own == /* ]] || own=$PWD/$own
  [ ! -f "$own" ] || ln -s "$own" "$last/1.yaml"
  for file in ${own:+"$own"/*}; do
    [ ! -f "$file" ] || ln -s "$file" "$last/1-${file##*/}"
  done
  for file in dask.yaml ${fabric:+trusted-fabric.yaml}; do
    [ -r "$here/$file" ] || fail "cannot read $here/$file; copy the whole deploy folder"
  done
  ln -s "$here/dask.yaml" "$folder/1.yaml"
  [ -z "$fabric" ] || ln -s "$here/trusted-fabric.yaml" "$folder/2.yaml"
  if [ "$protocol" = tls ]; then
    [ -r "$tls/$1.yaml" ] || fail "cannot read $tls/$1.yaml; run 'cluster.sh certificates' first"
    ln -s "$tls/$1.yaml" "$last/2.yaml"
  else
    echo 'distributed: {comm: {require-encryption: false}}' >"$folder/3.yaml"
  fi
}

# Nannies restart workers, but nothing in Dask restarts a scheduler, or a nanny that has lost one.
keep_running() {
  local role=$1 child='' status first=yes
  shift
  [ "$1" != dask ] || set -- "$@" --protocol "$protocol" --no-dashboard
  trap 'kill "$child" 2>/dev/null || true; wait; exit' TERM
  while true; do
    DASK_ROOT_CONFIG=$scratch/$role DASK_CONFIG=$scratch/$role-last "$PYTHON" -m "$@" &
    child=$!
    wait "$child" && status=0 || status=$?
    # An error at the very start, such as a port in use, would only repeat.
    if [ "$first" = yes ] && ((SECONDS < 30 && status > 0 && status < 128)); then
      fail "'$1 $2' could not start; see above"
    fi
    first=no
    echo "cluster.sh: '$1 $2' has exited, and is started again" >&2
    sleep 1
  done
}

scheduler() {
  settings_for scheduler
  if [ ${#served[@]} -gt 0 ]; then
    DASK_MGKNN__SERVE=$("$PYTHON" -c 'import sys
entries = [entry.split("=", 2) for entry in sys.argv[1:]]
print({name: {"path": path, "writable": True} if how == "--serve-writable" else path
       for name, how, path in entries})' "${served[@]}")
    export DASK_MGKNN__SERVE
  fi
  keep_running scheduler dask scheduler --preload mgknn.preload --host "${host:-127.0.0.1}" \
    --port "$port" --dashboard-address "$metrics" &
  scheduler_job=$!
}

workers() {
  local launcher=(worker --nworkers "${cpu:-2}") gpus
  settings_for worker
  # With no GPU, that says if the driver is at fault, and fails under mgknn.require-gpu.
  [ -n "$cpu" ] || gpus=$("$PYTHON" -c 'import sys
from mgknn.search import devices, driver
try:
    if not driver.gpu_count() and (warning := devices.select("auto").warning):
        print(warning, file=sys.stderr)
except ValueError as error:
    sys.exit(str(error))
print(driver.gpu_count())') || fail "the workers were not started"
  if [ -z "$cpu" ] && [ "$gpus" != 0 ]; then
    installed dask_cuda || fail "there is a GPU: install mgknn's cuda12 or cuda13 extra (12 up to Volta), or use --cpu"
    # With one thread, the GPU would be idle between two blocks of a lazy result.
    launcher=(cuda worker --nthreads 2)
  else
    export CUDA_VISIBLE_DEVICES=
  fi
  # Their HTTP servers cannot be turned off, and have no TLS.
  keep_running worker dask "${launcher[@]}" "$address" ${host:+--host "$host"} \
    --dashboard-address 127.0.0.1:0 --death-timeout 60 &
  workers_job=$!
}

# It is a client of the cluster, and takes its API keys from the environment.
http() {
  local options=(--scheduler "$address" --host "${host:-127.0.0.1}" --port "$http_port") n
  settings_for client
  [ "$http_processes" = 1 ] || options+=(--share-port)
  [ -z "$https" ] || options+=(--tls-cert "$https/tls.crt" --tls-key "$https/tls.key")
  for ((n = 0; n < http_processes; n++)); do
    keep_running client mgknn http "${options[@]}" -- "$collections" &
    http_jobs+=" $!"
  done
}

installed() {
  "$PYTHON" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "$1"
}

stop() {
  trap '' INT TERM HUP
  # HTTP drains while the cluster still answers, and workers take their leave of the scheduler.
  for job in $http_jobs; do kill "$job" 2>/dev/null || true; done
  for job in $http_jobs; do wait "$job" || true; done
  for job in $workers_job $scheduler_job; do
    kill "$job" 2>/dev/null || true
    wait "$job" || true
  done
  rm -rf "$scratch"
}

serve() {
  local name=${2%%=*} earlier
  [[ $2 == ?*=?* ]] || fail "$1 takes NAME=PATH, not '$2'"
  for earlier in ${served[@]+"${served[@]%%=*}"}; do
    [ "${earlier//-/_}" != "${name//-/_}" ] ||
      fail "$1 got '$earlier' and '$name', which are one name in Dask's settings"
  done
  served+=("$name=$1=${2#*=}")
}

command=${1:---help}
shift || true
tls=tls served=() address='' host='' port=8786 metrics=127.0.0.1:8787 cpu='' fabric=''
collections='' http_port=6333 http_processes=1 https=''
case $command in
  -h | --help) usage && exit ;;
  certificates | all | scheduler) ;;
  workers | http)
    [[ ${1:-} == *://* ]] || fail "$command needs the scheduler's address, such as tls://head:8786"
    address=$1
    shift
    ;;
  *) fail "unknown command '$command'; see --help" ;;
esac
while [ $# -gt 0 ]; do
  [[ $1 != -h && $1 != --help ]] || { usage && exit; }
  [ $# -ge 2 ] || fail "$1 needs a value; see --help"
  case $1 in
    --tls) tls=$2 ;;
    --serve | --serve-writable) serve "$1" "$2" ;;
    --host) host=$2 ;;
    --port) [[ $2 =~ ^[1-9][0-9]*$ ]] || fail "--port takes a number, not '$2'"; port=$2 ;;
    --metrics) [[ $2 == ?*:?* ]] || fail "--metrics takes HOST:PORT, not '$2'"; metrics=$2 ;;
    --cpu) [[ $2 =~ ^[1-9][0-9]*$ ]] || fail "--cpu takes a number of workers, not '$2'"; cpu=$2 ;;
    --trusted-fabric) [[ $2 =~ ^(nccl|ucx)$ ]] || fail "the fabric is nccl or ucx"; fabric=$2 ;;
    --http) [[ $command =~ ^(all|http)$ ]] || fail "--http goes with all or http"; collections=$2 ;;
    --http-port) [[ $2 =~ ^[1-9][0-9]*$ ]] || fail "$1 takes a number, not '$2'"; http_port=$2 ;;
    --http-processes) [[ $2 =~ ^[1-9][0-9]*$ ]] || fail "$1 takes a number"; http_processes=$2 ;;
    --https) https=$2 ;;
    *) fail "unknown option '$1'; see --help" ;;
  esac
  shift 2
done
[[ $command != http || -n $collections ]] || fail "http needs --http FOLDER"
[[ $tls == /* ]] || tls=$PWD/$tls
protocol=tls
[ "$fabric" != ucx ] || protocol=ucx
[[ ${address:-$protocol://} == $protocol://* ]] || fail "the address must begin with $protocol://"

scratch=$(mktemp -d) scheduler_job='' workers_job='' http_jobs=''
trap stop EXIT
trap 'exit 0' INT TERM HUP
if [ "$command" = certificates ]; then
  certificates
  exit
fi
installed mgknn || fail "$PYTHON has no mgknn; install it, or set PYTHON"
[ "$protocol" = tls ] || installed distributed_ucxx || fail "install mgknn's ucx12 or ucx13 extra"
if [ "$command" = all ]; then
  [ "$protocol" != tls ] || [ -e "$tls/scheduler.yaml" ] || certificates
  host=${host:-127.0.0.1}
  address=$protocol://$host:$port
  # Workers must tell the others an address, which "every interface" is not.
  [ "$host" != 0.0.0.0 ] || fail "give --host one of this machine's addresses"
fi
[[ ! $command =~ ^(all|scheduler)$ ]] || scheduler
[[ ! $command =~ ^(all|workers)$ ]] || workers
[ -z "$collections" ] || http
wait -n
