#!/usr/bin/env bash
# Runs torchrun on GPU nodes, and Farstep's servers on large-memory nodes for as long as it takes.
# Submit it from a folder that all nodes share, with `farstep` and `torchrun` on the PATH:
#
#   sbatch -p gpu -N 4 : -p bigmem -N 2 deploy/slurm/train.sbatch train.py --lr 1e-5
#
# The arguments go to torchrun. FARSTEP_SERVE_* variables reach the servers. Five minutes before
# the time limit, it stops the trainers and saves their named jobs in $FARSTEP_SAVE_TO.
#
# With FARSTEP_JOB_REPLICAS=2, training goes on when a server dies, and that server is started again.
# `.farstep-JOBID-*/drain NODE [FLAG...]` empties a node's server.
#
#SBATCH --job-name=farstep --ntasks-per-node=1 --exclusive --mem=0 --gpus-per-node=8
#SBATCH --signal=B:USR1@300
#SBATCH hetjob
#SBATCH --ntasks-per-node=1 --exclusive --mem=0
set -euo pipefail

# Added to the servers' node names, where the fast network has names of its own, such as node1-ib.
export FARSTEP_NODE_SUFFIX=${FARSTEP_NODE_SUFFIX:-}
readonly patience=${FARSTEP_START_TIMEOUT:-300}
# The folder that the optimizer has as checkpoint=.
readonly save_to=${FARSTEP_SAVE_TO:-${FARSTEP_SERVE_DATA_DIR:-}}
export FARSTEP_JOB_REPLICAS=${FARSTEP_JOB_REPLICAS:-1}
time_is_short=''
trap 'time_is_short=1' USR1

die() {
  echo "train.sbatch: $*" >&2
  exit 1
}

# Becomes a node's server, and prints its node, port and job step once it is ready.
run_server() {
  exec farstep serve --listen "${FARSTEP_SERVE_LISTEN:-0.0.0.0:0}" --token-file "$FARSTEP_TOKEN_FILE" \
    > >(read -r line && echo "$SLURMD_NODENAME ${line##*:} $SLURM_STEP_ID")
}

# As run_server, but starts it again on the same port whenever it ends, until this is told to stop.
keep_server() {
  local listen=${FARSTEP_SERVE_LISTEN:-0.0.0.0:0} port='' server='' stopping='' line output
  trap 'stopping=1; kill "$server" 2>/dev/null' INT TERM
  until [[ -n $stopping ]]; do
    exec {output}< <(exec farstep serve --listen "$listen" --token-file "$FARSTEP_TOKEN_FILE")
    server=$!
    read -r line <&"$output"
    exec {output}<&-
    if [[ -z $port ]]; then
      port=${line##*:}
      echo "$SLURMD_NODENAME ${port:-none} $SLURM_STEP_ID"
      [[ -n $port ]] || return 1
      listen=${listen%:*}:$port
    fi
    wait "$server"
    # The server may have got the step's signal first.
    [[ -n $stopping ]] || sleep 1
    [[ -n $stopping ]] || echo "train.sbatch: starting the server on $SLURMD_NODENAME again" >&2
  done
  wait
}

# drain NODE FLAG...: what the private folder's command of that name runs.
drain() {
  [[ -n ${1:-} && -v ports[$1] ]] || die "name one of the servers' nodes: ${!ports[*]}"
  exec farstep drain "$1$FARSTEP_NODE_SUFFIX:${ports[$1]}" "${@:2}"
}

# Becomes a node's torchrun, with a rank for each of its GPUs.
run_trainers() { exec torchrun --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" "$@"; }

# on_nodes COMPONENT FUNCTION ARGUMENT...: becomes a job step that runs the function on each node.
# RDMA locks its buffers, and Slurm hands on the login node's soft limit, which is often small.
on_nodes() {
  local on_failure=(--kill-on-bad-exit)
  [[ $2 != keep_server ]] || on_failure=(--kill-on-bad-exit=0 --no-kill --wait=0)
  exec srun --het-group="$1" --export=ALL --cpu-bind=none "${on_failure[@]}" --input=none \
    bash -c "ulimit -Sl hard; $(declare -f "$2"); $2"' "$@"' "$2" "${@:3}"
}

stop_trainers() {
  if [[ -n $trainers ]] && kill "$trainers" 2>/dev/null; then wait "$trainers" || true; fi
  trainers=''
}

# The servers hold the last committed step, whatever the trainers are doing. The status is that of
# `timeout`, so that unfinished training does not pass for finished.
save_and_exit() {
  trap '' USR1
  echo "train.sbatch: the time limit is near, so the trainers are stopped and their jobs saved" >&2
  stop_trainers
  farstep job save --to "$save_to" --stop-trainers --timeout 60 ||
    die "the steps since the last checkpoint have not been saved"
  exit 124
}

clean_up() {
  trap '' TERM INT
  rm -rf "$private"
  stop_trainers
  [[ -n $servers ]] || return 0
  # A signal to srun would kill the servers, and log errors even after a good run.
  if [[ -n $server_step ]] && kill -0 "$servers" 2>/dev/null &&
    scancel --signal=INT "$SLURM_JOB_ID_HET_GROUP_1.$server_step"; then
    timeout 60 tail --pid="$servers" --follow /dev/null || true
  fi
  kill "$servers" 2>/dev/null || true
}

(($# > 0)) || die "name the training script, and its arguments, after this one"
[[ ${SLURM_HET_SIZE:-} == 2 ]] || die "submit it with: sbatch GPU_NODES : SERVER_NODES train.sbatch"
mapfile -t gpu_nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_0")
mapfile -t server_nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1")
case $FARSTEP_JOB_REPLICAS in
  1) serve=run_server ;;
  2) serve=keep_server ;;
  *) die "FARSTEP_JOB_REPLICAS must be 1 or 2" ;;
esac
((${#server_nodes[@]} >= FARSTEP_JOB_REPLICAS)) || die "FARSTEP_JOB_REPLICAS=2 needs two nodes for servers"
[[ -n $save_to ]] ||
  echo "train.sbatch: without FARSTEP_SAVE_TO, nothing will be saved at the time limit" >&2

servers='' server_step='' trainers=''
private=$(mktemp -d "$PWD/.farstep-$SLURM_JOB_ID-XXXXXX")
trap clean_up EXIT
trap 'exit 143' TERM INT
export FARSTEP_TOKEN_FILE=$private/token
od -An -vN32 -tx1 /dev/urandom | tr -d ' \n' >"$FARSTEP_TOKEN_FILE"

exec {reports}< <(on_nodes 1 "$serve")
servers=$!
declare -A ports=()
deadline=$((SECONDS + patience))
while ((${#ports[@]} < ${#server_nodes[@]} && SECONDS < deadline)) &&
  read -r -t $((deadline - SECONDS)) -u "$reports" node port step; do
  # A site's task prolog may print too.
  [[ " ${server_nodes[*]} " == *" $node "* ]] || continue
  [[ $port != none ]] || die "no server on $node: it failed, as logged above"
  ports[$node]=$port server_step=$step
done

addresses=() missing=()
for node in "${server_nodes[@]}"; do
  [[ -v ports[$node] ]] || missing+=("$node")
  addresses+=("$node$FARSTEP_NODE_SUFFIX:${ports[$node]:-}")
done
((${#missing[@]} == 0)) ||
  die "no server on ${missing[*]}: it failed, as logged above, or took over $patience s to start"
FARSTEP_SERVERS=$(IFS=,; echo "${addresses[*]}")
export FARSTEP_SERVERS
{
  echo '#!/usr/bin/env bash'
  declare -p ports FARSTEP_NODE_SUFFIX FARSTEP_TOKEN_FILE
  declare -f die drain
  echo 'drain "$@"'
} >"$private/drain"
chmod +x "$private/drain"
# Proves that a GPU node reaches them, before any model is loaded.
farstep status --timeout "$patience"

on_nodes 0 run_trainers --nnodes "${#gpu_nodes[@]}" --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "${gpu_nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))" "$@" &
trainers=$!

# Without this, trainers would hold their GPUs through a timeout and every restart.
while kill -0 "$trainers" 2>/dev/null; do
  kill -0 "$servers" 2>/dev/null || die "a server has stopped, so the trainers are stopped too"
  [[ -z $time_is_short || -z $save_to ]] || save_and_exit
  sleep 1
done
wait "$trainers"
