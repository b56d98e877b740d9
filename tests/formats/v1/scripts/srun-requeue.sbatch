#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --time=04:00:00
#SBATCH --output=clusterq-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@300

# Written by clusterq. It runs without it: sbatch [options] job.sbatch [RUN_DIRECTORY]
# shellcheck disable=SC1090,SC1091,SC2016
set -euo pipefail

export CLUSTERQ_RUN_DIR=${1:-$PWD/clusterq-$SLURM_JOB_ID}
set --
mkdir -p "$CLUSTERQ_RUN_DIR"

# Slurm forgets a job minutes after it ends; this file does not.
exit_file=$CLUSTERQ_RUN_DIR/exit.json
rm -f "$exit_file"
# shellcheck disable=SC2317,SC2329
record_exit() {
    printf '{"format": 1, "job_id": "%s", "status": %d, "time": %(%s)T}\n' \
        "$SLURM_JOB_ID" "$?" -1 > "$exit_file.new" && mv "$exit_file.new" "$exit_file"
}
trap 'record_exit || true' EXIT
trap 'exit 143' TERM

max_retries=5
if ((${SLURM_RESTART_COUNT:-0} > max_retries)); then
    echo "clusterq: giving up after $max_retries requeues" >&2
    exit 1
fi
warned=
trap 'warned=yes' USR1

cd /home/user/project

# Activation scripts are not written for strict mode.
set +eu
if command -v "${CONDA_EXE:-conda}" > /dev/null; then
    activation=$("${CONDA_EXE:-conda}" shell.bash activate train) || exit
elif command -v "${MAMBA_EXE:-micromamba}" > /dev/null; then
    activation=$("${MAMBA_EXE:-micromamba}" shell activate --shell bash train) || exit
else
    echo "conda: command not found" >&2
    exit 127
fi
eval "$activation"
set -eu

export PYTHONUNBUFFERED=1

# Slurm may number tasks by their place in the network, so ask them where they are.
CLUSTERQ_NODES=$(srun --label --export=ALL printenv SLURMD_NODENAME | sort -n | sed 's/.* //')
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
    python3 train.py
)

# The quoted part runs on the nodes, once for each task. If one task fails, all end.
srun --kill-on-bad-exit=1 --wait=0 --export=ALL --label bash -c '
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
[[ $warned ]] || wait "$step" || status=$?
[[ $warned ]] || exit "$status"

echo "clusterq: the time limit is near; the ranks get SIGUSR1 and 240 s to save"
scancel --signal=USR1 "$SLURM_JOB_ID" || true
timeout 240 tail --pid="$step" --follow /dev/null || true
if ((${SLURM_RESTART_COUNT:-0} < max_retries)); then
    echo "clusterq: requeueing"
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "clusterq: stopped at the time limit, with all $max_retries requeues used" >&2
fi
exit 75
