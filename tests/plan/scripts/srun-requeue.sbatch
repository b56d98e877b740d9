#!/bin/bash
#SBATCH --job-name=solver
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:h100:4
#SBATCH --cpus-per-task=8
#SBATCH --mem=256000M
#SBATCH --time=04:00:00
#SBATCH --mail-user=team@example.org
#SBATCH --mail-type=END,FAIL
#SBATCH --output=clusterq-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --comment="two words"

# Written by clusterq. It runs without it: sbatch [options] job.sbatch [RUN_DIRECTORY]
# shellcheck disable=SC1090,SC1091,SC2016
set -euo pipefail

export CLUSTERQ_RUN_DIR=${1:-$PWD/clusterq-$SLURM_JOB_ID}
[[ $CLUSTERQ_RUN_DIR == /* ]] || CLUSTERQ_RUN_DIR=$PWD/$CLUSTERQ_RUN_DIR
set --
mkdir -p "$CLUSTERQ_RUN_DIR"

# Slurm forgets a job minutes after it ends; this file does not.
clusterq_exit_file=$CLUSTERQ_RUN_DIR/exit.json
rm -f "$clusterq_exit_file"
# shellcheck disable=SC2317,SC2329
record_exit() {
    printf '{"format": 1, "job_id": "%s", "status": %d, "time": %(%s)T}\n' \
        "$SLURM_JOB_ID" "$?" -1 > "$clusterq_exit_file.new" && mv "$clusterq_exit_file.new" "$clusterq_exit_file"
}
trap 'record_exit || true' EXIT
trap 'exit 143' TERM

clusterq_max_retries=5
if ((${SLURM_RESTART_COUNT:-0} > clusterq_max_retries)); then
    echo "clusterq: giving up after $clusterq_max_retries requeues" >&2
    exit 1
fi
clusterq_warned=
trap 'clusterq_warned=yes' USR1

cd /project

export PYTHONUNBUFFERED=1
export PATH=/opt/solver/bin:"$PATH"
# The stored login stays where it is, wherever the cache goes.
export HF_TOKEN_PATH=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
export HF_HOME=/cache
export HF_HUB_CACHE=$HF_HOME/hub

# Set-up from the plan.
set +u
ulimit -l unlimited
set -u

# Slurm may number tasks by their place in the network, so ask them where they are. A site's prolog may print too.
CLUSTERQ_NODES=$(srun --export=ALL sh -c 'echo "task $SLURM_PROCID on $SLURMD_NODENAME"' |
    sort -nk2 | sed -n 's/^task [0-9]* on //p')
head_node=${CLUSTERQ_NODES%%$'\n'*}
# Node names do not resolve at every site. Where Slurm does not tell the address either, the name has to do.
MASTER_ADDR=$(scontrol show node "$head_node" | sed -n 's/^ *NodeAddr=\([^ ]*\).*/\1/p') || true
export MASTER_ADDR=${MASTER_ADDR:-$head_node}
# A port of this job's own, below the range that the kernel hands out, and not in use.
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 12000))
while grep -qs ":$(printf %04X "$MASTER_PORT") " /proc/net/tcp /proc/net/tcp6; do
    MASTER_PORT=$((20000 + (MASTER_PORT + 1009) % 12000))
done

program=(
    ./solver
    --steps 10
)

# When a task fails, srun ends the step at once and drops the lines on their way. This pause lets them arrive.
[[ -x $CLUSTERQ_RUN_DIR/linger ]] || install /dev/stdin "$CLUSTERQ_RUN_DIR/linger" <<< $'#!/bin/sh\nsleep 0.50' || true

# The quoted part runs on the nodes, once for each task. If one task fails, all end.
srun --kill-on-bad-exit=1 --wait=0 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" --label --task-epilog="$CLUSTERQ_RUN_DIR/linger" bash -c '
    set -eu
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    export NODE_RANK=$SLURM_NODEID LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))
    echo "clusterq: rank $RANK on $SLURMD_NODENAME"
    cpus=$(nproc)
    ((cpus <= ${SLURM_CPUS_PER_TASK:-cpus})) || cpus=$SLURM_CPUS_PER_TASK
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpus}
    exec "$@"
' task "${program[@]}" &
step=$!
status=0
[[ $clusterq_warned ]] || wait "$step" || status=$?
[[ $clusterq_warned ]] || exit "$status"

echo "clusterq: the time limit is near; the ranks get SIGUSR1 and 240 s to save"
scancel --signal=USR1 "$SLURM_JOB_ID" || true
timeout 240 tail --pid="$step" --follow /dev/null || true
if ((${SLURM_RESTART_COUNT:-0} < clusterq_max_retries)); then
    echo "clusterq: requeueing"
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "clusterq: stopped at the time limit, with all $clusterq_max_retries requeues used" >&2
fi
exit 75
