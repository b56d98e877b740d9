#!/bin/bash
#SBATCH --job-name=nemo-ptq
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=512000M
#SBATCH --time=04:00:00
#SBATCH --output=clusterq-%j.log
#SBATCH --open-mode=append

# Written by clusterq. It runs without it: sbatch [options] job.sbatch [RUN_DIRECTORY]
# clusterq-plan 0000000000000000 {"command": ["python", "/opt/NeMo/examples/nlp/language_modeling/megatron_gpt_ptq.py", "model.restore_from_path=<fill in: the .nemo file>", "model.tensor_model_parallel_size=8", "trainer.num_nodes=1", "trainer.devices=8", "quantization.algorithm=fp8", "export.decoder_type=llama", "export.inference_tensor_parallel=1", "export.save_path=model-fp8.qnemo"], "description": "Quantize a .nemo checkpoint to FP8 for TensorRT-LLM, with NeMo's own Megatron PTQ script", "launch": {"launcher": "srun", "workdir": "/project"}, "name": "nemo-ptq", "resources": {"cpus_per_task": 8, "gpus_per_node": 8, "mem": "512000M", "nodes": 1, "time": "04:00:00"}, "runtime": {"cache": "/cache", "image": "nvcr.io#nvidia/nemo:24.12"}}
# shellcheck disable=SC1090,SC1091,SC2016,SC2317,SC2329
set -euo pipefail

export CLUSTERQ_RUN_DIR=${1:-$PWD/clusterq-$SLURM_JOB_ID}
[[ $CLUSTERQ_RUN_DIR == /* ]] || CLUSTERQ_RUN_DIR=$PWD/$CLUSTERQ_RUN_DIR
set --
mkdir -p "$CLUSTERQ_RUN_DIR"

# In a preemption's grace time Slurm signals only the steps, and takes the script's end for the job's own.
# So ask it, unless the program is known to have come to its own end.
clusterq_ending=
show_job() { SLURM_TIME_FORMAT=%s timeout 20 scontrol show job "${clusterq_task:-$SLURM_JOB_ID}" 2> /dev/null; }
is_preempted() { [[ $(show_job) =~ JobState=(RUNNING|SIGNALING).*PreemptTime=[0-9] ]]; }

# Slurm forgets a job minutes after it ends; this file does not.
clusterq_exit_file=$CLUSTERQ_RUN_DIR/exit.json
printf -v clusterq_started '%(%s)T' -1
[[ ! -s $clusterq_exit_file ]] || cat "$clusterq_exit_file" >> "$clusterq_exit_file.earlier" || true
rm -f "$clusterq_exit_file"
clusterq_on_exit() {
    local status=$?
    set +e
    trap '' TERM
    if [[ $clusterq_ending != own ]] && is_preempted; then
        echo "clusterq: preempted before the program finished" >&2
        status=143
    fi
    printf '{"format": 1, "job_id": "%s", "restarts": %d, "status": %d, "started": %d, "time": %(%s)T}\n' \
        "$SLURM_JOB_ID" "${SLURM_RESTART_COUNT:-0}" "$status" "$clusterq_started" -1 > "$clusterq_exit_file.new" &&
        mv "$clusterq_exit_file.new" "$clusterq_exit_file"
    clusterq_note_request
    exit "$status"
}
trap clusterq_on_exit EXIT
trap 'clusterq_ending=own; exit 143' TERM

# The request may be changed after the submit. `clusterq resubmit` learns of that from this file.
clusterq_note_request() {
    clusterq_request=$(timeout 20 scontrol show job "${clusterq_task:-$SLURM_JOB_ID}" 2> /dev/null) || return 0
    grep -v SubmitLine= <<< "$clusterq_request"$'\nEnd=yes' > "$CLUSTERQ_RUN_DIR/slurm.txt" || true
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

export PYTHONUNBUFFERED=1
# The stored login stays where it is, wherever the cache goes.
export HF_TOKEN_PATH=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
export HF_HOME=/cache
export HF_HUB_CACHE=$HF_HOME/hub

# The agent lets `clusterq top` look inside the job, which goes on without it.
[[ -d $CLUSTERQ_RUN_DIR/payload/clusterq_agent ]] ||
    { mkdir -p "$CLUSTERQ_RUN_DIR/payload" && cp -r /installed/clusterq_agent "$CLUSTERQ_RUN_DIR/payload/"; } 2> /dev/null || true
[[ ! -r $CLUSTERQ_RUN_DIR/payload/clusterq_agent/shell/stacks.sh ]] || source "$CLUSTERQ_RUN_DIR/payload/clusterq_agent/shell/stacks.sh" 2> /dev/null || true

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

# The image sees the job's paths under their own names.
mkdir -p "$HF_HOME" "$HF_HUB_CACHE"
mounts="$CLUSTERQ_RUN_DIR:$CLUSTERQ_RUN_DIR,$HF_HOME:$HF_HOME,$HF_HUB_CACHE:$HF_HUB_CACHE"
mounts+=,/project:/project
[[ ! -f $HF_TOKEN_PATH ]] || mounts+=",$HF_TOKEN_PATH:$HF_TOKEN_PATH:ro"
if [[ -d $CLUSTERQ_RUN_DIR/code/.clusterq ]]; then
    [[ ! -L $CLUSTERQ_RUN_DIR/code ]] || mounts+=",$(readlink "$CLUSTERQ_RUN_DIR/code"):$(readlink "$CLUSTERQ_RUN_DIR/code")"
    marks=${CLUSTERQ_RUN_DIR%/*}/.written-${SLURM_JOB_UID:-}
    (umask 077 && mkdir -p "$marks") && mounts+=",$marks:$marks"
fi
# The image's own variables win unless --container-env names them.
container=(
    '--container-image=nvcr.io#nvidia/nemo:24.12'
    --container-mounts="$mounts"
    --container-workdir=/project
    '--container-env=CLUSTERQ_RUN_DIR,PYTHONUNBUFFERED,HF_TOKEN_PATH,HF_HOME,HF_HUB_CACHE,MASTER_ADDR,MASTER_PORT'
)

program=(
    python /opt/NeMo/examples/nlp/language_modeling/megatron_gpt_ptq.py 'model.restore_from_path=<fill in: the .nemo file>' model.tensor_model_parallel_size=8 trainer.num_nodes=1 trainer.devices=8 quantization.algorithm=fp8 export.decoder_type=llama export.inference_tensor_parallel=1 export.save_path=model-fp8.qnemo
)

# When a task fails, srun ends the step at once and drops the lines on their way. This pause lets them arrive.
[[ -x $CLUSTERQ_RUN_DIR/linger ]] || install /dev/stdin "$CLUSTERQ_RUN_DIR/linger" <<< $'#!/bin/sh\nsleep 0.50' || true

# The quoted part runs on the nodes, once for each task. If one task fails, all end.
srun --kill-on-bad-exit=1 --wait=0 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" --label --task-epilog="$CLUSTERQ_RUN_DIR/linger" "${container[@]}" bash -c '
    set -eu
    [[ ! -d $CLUSTERQ_RUN_DIR/code/.clusterq ]] || source "$CLUSTERQ_RUN_DIR/code/.clusterq/task.sh"
    # One agent on each node samples the job. It ends with the last task of the node.
    ((SLURM_LOCALID > 0)) ||
        (set -m; python3 -I -S -B "$CLUSTERQ_RUN_DIR/payload/clusterq_agent" "$CLUSTERQ_RUN_DIR" $$ &) < /dev/null &> /dev/null || true
    # Its hook reports the stacks of Python programs, unless a script of the job needs PYTHONPATH to stay empty.
    [[ ! ${PYTHONPATH-} && -e $CLUSTERQ_RUN_DIR/own-python-path ]] ||
        export PYTHONPATH=$CLUSTERQ_RUN_DIR/payload/clusterq_agent/hook${PYTHONPATH:+:$PYTHONPATH}
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    export NODE_RANK=$SLURM_NODEID LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))
    echo "clusterq: rank $RANK on $SLURMD_NODENAME"
    cpus=$(nproc)
    ((cpus <= ${SLURM_CPUS_PER_TASK:-cpus})) || cpus=$SLURM_CPUS_PER_TASK
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpus}
    exec "$@"
' task "${program[@]}"
