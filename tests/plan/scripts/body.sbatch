#!/bin/bash
#SBATCH --job-name=job
#SBATCH --nodes=1
#SBATCH --array=0-3
#SBATCH --output=clusterq-%A_%a.log
#SBATCH --open-mode=append

# Written by clusterq. It runs without it: sbatch [options] job.sbatch [RUN_DIRECTORY]
# clusterq-plan 0000000000000000 {"launch": {"workdir": "/project"}, "name": "job", "resources": {"array": "0-3"}, "runtime": {"cache": "/cache"}}
# shellcheck disable=SC1090,SC1091,SC2016,SC2317,SC2329
set -euo pipefail

export CLUSTERQ_RUN_DIR=${1:-$PWD/clusterq-$SLURM_JOB_ID}
[[ $CLUSTERQ_RUN_DIR == /* ]] || CLUSTERQ_RUN_DIR=$PWD/$CLUSTERQ_RUN_DIR
set --
mkdir -p "$CLUSTERQ_RUN_DIR"

# Slurm forgets a job minutes after it ends; this file does not.
clusterq_exit_file=$CLUSTERQ_RUN_DIR/exit-$SLURM_ARRAY_TASK_ID.json
printf -v clusterq_started '%(%s)T' -1
[[ ! -s $clusterq_exit_file ]] || cat "$clusterq_exit_file" >> "$clusterq_exit_file.earlier" || true
rm -f "$clusterq_exit_file"
clusterq_on_exit() {
    local status=$?
    set +e
    trap '' TERM
    printf '{"format": 1, "job_id": "%s", "restarts": %d, "status": %d, "started": %d, "time": %(%s)T}\n' \
        "$SLURM_JOB_ID" "${SLURM_RESTART_COUNT:-0}" "$status" "$clusterq_started" -1 > "$clusterq_exit_file.new" &&
        mv "$clusterq_exit_file.new" "$clusterq_exit_file"
    clusterq_note_request
    exit "$status"
}
trap clusterq_on_exit EXIT
trap 'exit 143' TERM

# The request may be changed after the submit. `clusterq resubmit` learns of that from this file.
clusterq_note_request() {
    clusterq_request=$(timeout 20 scontrol show job "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" 2> /dev/null) || return 0
    grep -v SubmitLine= <<< "$clusterq_request"$'\nEnd=yes' > "$CLUSTERQ_RUN_DIR/slurm-$SLURM_ARRAY_TASK_ID.txt" || true
}
clusterq_note_request
# After a change these variables still have the old counts, and srun would obey them.
if [[ ${SLURM_NTASKS_PER_NODE:-} ]]; then
    [[ ! $clusterq_request =~ NtasksPerN:B:S:C=([1-9][0-9]*) ]] || SLURM_NTASKS_PER_NODE=${BASH_REMATCH[1]}
    export SLURM_NTASKS=$((SLURM_NTASKS_PER_NODE * SLURM_JOB_NUM_NODES))
    export SLURM_NPROCS=$SLURM_NTASKS
fi
if [[ ${SLURM_GPUS_PER_NODE:-} && $clusterq_request =~ TresPerNode=[^[:space:]]*gpu:([^,[:space:]]+) ]]; then
    [[ $SLURM_GPUS_PER_NODE == *,* ]] || SLURM_GPUS_PER_NODE=${BASH_REMATCH[1]}
    [[ $SLURM_GPUS_PER_NODE != ?(*:)0 ]] || unset SLURM_GPUS_PER_NODE
fi

# If clusterq froze the code, Python and Bash read it from the run directory, under its usual paths.
if [[ -s $CLUSTERQ_RUN_DIR/code/.clusterq/begin.sh ]]; then
    source "$CLUSTERQ_RUN_DIR/code/.clusterq/begin.sh"
elif [[ -e $CLUSTERQ_RUN_DIR/code.json ]]; then
    echo "clusterq: error: the job's frozen code is gone from $CLUSTERQ_RUN_DIR/code" >&2
    exit 1
fi

cd /project

# The stored login stays where it is, wherever the cache goes.
export HF_TOKEN_PATH=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
export HF_HOME=/cache
export HF_HUB_CACHE=$HF_HOME/hub

# The agent lets `clusterq top` look inside the job, which goes on without it.
[[ -d $CLUSTERQ_RUN_DIR/payload/clusterq_agent ]] ||
    { mkdir -p "$CLUSTERQ_RUN_DIR/payload" && cp -r /installed/clusterq_agent "$CLUSTERQ_RUN_DIR/payload/"; } 2> /dev/null || true
[[ ! -r $CLUSTERQ_RUN_DIR/payload/clusterq_agent/shell/batch.sh ]] || source "$CLUSTERQ_RUN_DIR/payload/clusterq_agent/shell/batch.sh" 2> /dev/null || true

[[ ! -d $CLUSTERQ_RUN_DIR/code/.clusterq ]] || source "$CLUSTERQ_RUN_DIR/code/.clusterq/body.sh"

# The plan's own shell, as it was written.
set +euo pipefail
srun hostname
