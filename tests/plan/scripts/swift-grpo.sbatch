#!/bin/bash
#SBATCH --job-name=swift-grpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=256000M
#SBATCH --time=1-00:00:00
#SBATCH --output=clusterq-%j.log
#SBATCH --error=clusterq-%j.err
#SBATCH --open-mode=append

# Written by clusterq. It runs without it: sbatch [options] job.sbatch [RUN_DIRECTORY]
# clusterq-plan 0000000000000000 {"command": ["-m", "swift.cli.rlhf", "--rlhf_type", "grpo", "--model", "Qwen/Qwen2.5-Omni-7B", "--dataset", "<fill in: your JSONL file>", "--reward_funcs", "accuracy", "format", "--train_type", "lora", "--deepspeed", "zero2", "--num_generations", "8", "--per_device_train_batch_size", "4", "--learning_rate", "5e-7", "--output_dir", "grpo-output"], "description": "GRPO with ms-swift and LoRA on 2 x 4 GPUs, with modules and a conda environment", "launch": {"separate_stderr": true, "workdir": "/project"}, "name": "swift-grpo", "resources": {"cpus_per_task": 32, "gpus_per_node": 4, "mem": "256000M", "nodes": 2, "time": "1-00:00:00"}, "runtime": {"cache": "/cache", "conda": "swift", "env": {"ENABLE_AUDIO_OUTPUT": "0", "MAX_PIXELS": "401408", "VIDEO_MAX_PIXELS": "50176"}, "modules": ["mamba", "cuda", "ffmpeg"]}}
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

# Activation scripts are not written for strict mode.
set +eu
for init in /etc/profile.d/*{modules,lmod}.sh; do
    if ! command -v module > /dev/null && [[ -r $init ]]; then source "$init"; fi
done
module load mamba || exit
module load cuda || exit
module load ffmpeg || exit
if command -v "${CONDA_EXE:-conda}" > /dev/null; then
    activation=$("${CONDA_EXE:-conda}" shell.bash activate swift) || exit
elif command -v "${MAMBA_EXE:-micromamba}" > /dev/null; then
    activation=$("${MAMBA_EXE:-micromamba}" shell activate --shell bash swift) || exit
else
    echo "conda: command not found" >&2
    exit 127
fi
eval "$activation"
set -eu

export PYTHONUNBUFFERED=1
# The stored login stays where it is, wherever the cache goes.
export HF_TOKEN_PATH=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
export HF_HOME=/cache
export HF_HUB_CACHE=$HF_HOME/hub
export MAX_PIXELS=401408
export VIDEO_MAX_PIXELS=50176
export ENABLE_AUDIO_OUTPUT=0

# The agent lets `clusterq top` look inside the job, which goes on without it.
[[ -d $CLUSTERQ_RUN_DIR/payload/clusterq_agent ]] ||
    { mkdir -p "$CLUSTERQ_RUN_DIR/payload" && cp -r /installed/clusterq_agent "$CLUSTERQ_RUN_DIR/payload/"; } 2> /dev/null || true
[[ ! -r $CLUSTERQ_RUN_DIR/payload/clusterq_agent/shell/stacks.sh ]] || source "$CLUSTERQ_RUN_DIR/payload/clusterq_agent/shell/stacks.sh" 2> /dev/null || true

CLUSTERQ_NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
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
    python3 -m swift.cli.rlhf
    --rlhf_type grpo
    --model Qwen/Qwen2.5-Omni-7B
    --dataset '<fill in: your JSONL file>'
    --reward_funcs accuracy format
    --train_type lora
    --deepspeed zero2
    --num_generations 8
    --per_device_train_batch_size 4
    --learning_rate 5e-7
    --output_dir grpo-output
)

# The quoted part runs on the nodes, once for each task. If one task fails, all end.
srun --kill-on-bad-exit=1 --wait=0 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
    set -eu
    [[ ! -d $CLUSTERQ_RUN_DIR/code/.clusterq ]] || source "$CLUSTERQ_RUN_DIR/code/.clusterq/task.sh"
    # One agent on each node samples the job. It ends with the last task of the node.
    ((SLURM_LOCALID > 0)) ||
        (set -m; python3 -I -S -B "$CLUSTERQ_RUN_DIR/payload/clusterq_agent" "$CLUSTERQ_RUN_DIR" $$ &) < /dev/null &> /dev/null || true
    # Its hook reports the stacks of Python programs, unless a script of the job needs PYTHONPATH to stay empty.
    [[ ! ${PYTHONPATH-} && -e $CLUSTERQ_RUN_DIR/own-python-path ]] ||
        export PYTHONPATH=$CLUSTERQ_RUN_DIR/payload/clusterq_agent/hook${PYTHONPATH:+:$PYTHONPATH}
    ranks=${SLURM_GPUS_ON_NODE:-4}
    echo "clusterq: ranks $((SLURM_NODEID * ranks))-$(((SLURM_NODEID + 1) * ranks - 1)) on $SLURMD_NODENAME"
    cpus=$(nproc)
    ((cpus <= ${SLURM_CPUS_PER_TASK:-cpus})) || cpus=$SLURM_CPUS_PER_TASK
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > ranks ? cpus / ranks : 1))}
    export TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE="[rank\${rank}]:"
    # torchrun reads $ in arguments as a template; doubled, it arrives as written.
    arguments=("${@:2}")
    exec torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" --nproc-per-node="$ranks" \
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
        --tee=3 --log-dir="$CLUSTERQ_RUN_DIR/ranks" --no-python -- "$1" "${arguments[@]//\$/\$\$}"
' task "${program[@]}"
