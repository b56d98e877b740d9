#!/bin/bash
#SBATCH --job-name=nemotron-nvfp4
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --output=clusterq-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@300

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
export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}
# The stored login stays where it is, wherever the cache goes.
export HF_TOKEN_PATH=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
export HF_HOME=/cache
export HF_HUB_CACHE=$HF_HOME/hub

# The job runs its own copy of the payload, so nothing is installed for it.
mkdir -p "$CLUSTERQ_RUN_DIR/payload"
[[ -d $CLUSTERQ_RUN_DIR/payload/clusterq_ptq ]] || cp -r /installed/clusterq_ptq "$CLUSTERQ_RUN_DIR/payload/"
export PYTHONPATH=$CLUSTERQ_RUN_DIR/payload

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

# The image sees the job's paths under their own names.
mkdir -p "$HF_HOME" "$HF_HUB_CACHE" /cache/clusterq-packages /project
mounts="$CLUSTERQ_RUN_DIR:$CLUSTERQ_RUN_DIR,$HF_HOME:$HF_HOME,$HF_HUB_CACHE:$HF_HUB_CACHE"
mounts+=,/cache/clusterq-packages:/cache/clusterq-packages
mounts+=,/project:/project
[[ ! -f $HF_TOKEN_PATH ]] || mounts+=",$HF_TOKEN_PATH:$HF_TOKEN_PATH:ro"
# The image's own variables win unless --container-env names them.
container=(
    '--container-image=nvcr.io#nvidia/pytorch:26.02-py3'
    --container-mounts="$mounts"
    --container-workdir=/project
    '--container-env=CLUSTERQ_RUN_DIR,PYTHONUNBUFFERED,PYTORCH_CUDA_ALLOC_CONF,HF_TOKEN_PATH,HF_HOME,HF_HUB_CACHE,PYTHONPATH,MASTER_ADDR,MASTER_PORT'
)

# One task installs what is missing, into a folder that later jobs reuse.
srun --nodes=1 --ntasks=1 --ntasks-per-node=1 --export=ALL "${container[@]}" \
    python3 "$CLUSTERQ_RUN_DIR/payload/clusterq_ptq/install_packages.py" \
    --link="$CLUSTERQ_RUN_DIR/packages" \
    --root=/cache/clusterq-packages \
    '--image=nvcr.io#nvidia/pytorch:26.02-py3' \
    --minimum-torch=2.10 \
    -- 'accelerate>=1.0' 'datasets>=3.0' 'nvidia-modelopt>=0.49,<0.50' 'transformers>=5.0,<5.24'

program=(
    python3 -m clusterq_ptq
    --model=nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
    --recipe=general/ptq/nvfp4_default-kv_fp8_cast
    --dataset=cnn_dailymail
    --calib-size=512
    --seq-len=512
    --batch-size=4
    --export-dir=/project/NVIDIA-Nemotron-3-Super-120B-A12B-BF16-nvfp4
    --device=cuda
    --run-dir="$CLUSTERQ_RUN_DIR"
)

# The quoted part runs on the nodes, once for each task. If one task fails, all end.
srun --kill-on-bad-exit=1 --wait=0 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" "${container[@]}" bash -c '
    set -eu
    export PYTHONPATH=$CLUSTERQ_RUN_DIR/packages${PYTHONPATH:+:$PYTHONPATH}
    export PATH=$CLUSTERQ_RUN_DIR/packages/bin:$PATH
    ranks=${SLURM_GPUS_ON_NODE:-8}
    echo "clusterq: ranks $((SLURM_NODEID * ranks))-$(((SLURM_NODEID + 1) * ranks - 1)) on $SLURMD_NODENAME"
    cpus=$(nproc)
    ((cpus <= ${SLURM_CPUS_PER_TASK:-cpus})) || cpus=$SLURM_CPUS_PER_TASK
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > ranks ? cpus / ranks : 1))}
    export TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE="[rank\${rank}]:"
    mkdir -p "$CLUSTERQ_RUN_DIR/ranks"
    echo $$ > "$CLUSTERQ_RUN_DIR/ranks/$SLURM_JOB_ID.$SLURM_NODEID.pid"
    # torchrun reads $ in arguments as a template; doubled, it arrives as written.
    arguments=("${@:2}")
    exec torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" --nproc-per-node="$ranks" \
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
        --tee=3 --log-dir="$CLUSTERQ_RUN_DIR/ranks" --no-python -- "$1" "${arguments[@]//\$/\$\$}"
' task "${program[@]}" &
step=$!
status=0
[[ $clusterq_warned ]] || wait "$step" || status=$?
[[ $clusterq_warned ]] || exit "$status"

echo "clusterq: the time limit is near; the ranks get SIGUSR1 and 240 s to save"
# torchrun would die of the signal, so it goes to torchrun's children.
srun --overlap --export=ALL bash -c 'pkill -USR1 -P "$(cat "$CLUSTERQ_RUN_DIR/ranks/$SLURM_JOB_ID.$SLURM_NODEID.pid")"' || true
timeout 240 tail --pid="$step" --follow /dev/null || true
[[ ! -e $CLUSTERQ_RUN_DIR/report.json ]] || { wait "$step"; exit; }
if ((${SLURM_RESTART_COUNT:-0} < clusterq_max_retries)); then
    echo "clusterq: requeueing"
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "clusterq: stopped at the time limit, with all $clusterq_max_retries requeues used" >&2
fi
exit 75
