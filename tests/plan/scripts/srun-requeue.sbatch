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
# clusterq-plan 0000000000000000 {"command": ["./solver", "--steps", "10"], "launch": {"launcher": "srun", "workdir": "/project"}, "name": "solver", "requeue": {"enabled": true, "warn_seconds": 300}, "resources": {"cpus_per_task": 8, "directives": ["--comment=two words"], "gpu_request": "gres", "gpu_type": "h100", "gpus_per_node": 4, "mail_user": "team@example.org", "mem": "256000M", "time": "04:00:00"}, "runtime": {"cache": "/cache", "path": ["/opt/solver/bin"], "setup": "ulimit -l unlimited"}}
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
        clusterq_ending=preempted
    fi
    [[ $clusterq_ending != @(time-limit|preempted) ]] || status=75
    printf '{"format": 1, "job_id": "%s", "restarts": %d, "status": %d, "started": %d, "time": %(%s)T}\n' \
        "$SLURM_JOB_ID" "${SLURM_RESTART_COUNT:-0}" "$status" "$clusterq_started" -1 > "$clusterq_exit_file.new" &&
        mv "$clusterq_exit_file.new" "$clusterq_exit_file"
    clusterq_note_request
    if [[ $clusterq_ending == @(time-limit|preempted) ]] && ((${SLURM_RESTART_COUNT:-0} < 5)); then
        echo "clusterq: requeueing"
        # From 24.05 on, Slurm itself requeues a preempted job that ends. Asked too, it would do so twice.
        [[ $clusterq_ending == preempted && $(scontrol --version) != *" 2"[0-3].* ]] &&
            [[ $(scontrol show partition "$SLURM_JOB_PARTITION") =~ PreemptMode=[A-Z,]*REQUEUE ]] ||
            scontrol requeue "${clusterq_task:-$SLURM_JOB_ID}"
    elif [[ $clusterq_ending == time-limit ]]; then
        echo "clusterq: stopped at the time limit, with all 5 requeues used" >&2
    elif [[ $clusterq_ending == preempted ]]; then
        echo "clusterq: all 5 requeues are used" >&2
    fi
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

if ((${SLURM_RESTART_COUNT:-0} > 5)); then
    echo "clusterq: giving up after 5 requeues" >&2
    exit 1
fi
# Slurm sends SIGUSR1 before the time limit. A task sends SIGUSR2 when it gets SIGTERM.
clusterq_warned=
trap 'clusterq_warned=yes' USR1
trap '! is_preempted || clusterq_warned=yes' USR2
export CLUSTERQ_BATCH_NODE=$SLURMD_NODENAME CLUSTERQ_BATCH_PID=$$
export CLUSTERQ_WARNED_FILE=$CLUSTERQ_RUN_DIR/ranks/warned-$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}
mkdir -p "$CLUSTERQ_RUN_DIR/ranks"

# If clusterq froze the code, Python and Bash read it from the run directory, under its usual paths.
if [[ -s $CLUSTERQ_RUN_DIR/code/.clusterq/begin.sh ]]; then
    source "$CLUSTERQ_RUN_DIR/code/.clusterq/begin.sh"
elif [[ -e $CLUSTERQ_RUN_DIR/code.json ]]; then
    echo "clusterq: error: the job's frozen code is gone from $CLUSTERQ_RUN_DIR/code" >&2
    exit 1
fi
# The set-up may write files that the program reads.
export CLUSTERQ_CODE_SHELL=1

cd /project

export PYTHONUNBUFFERED=1
export PATH=/opt/solver/bin:"$PATH"
# The stored login stays where it is, wherever the cache goes.
export HF_TOKEN_PATH=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
export HF_HOME=/cache
export HF_HUB_CACHE=$HF_HOME/hub

[[ ! -f $CLUSTERQ_RUN_DIR/code/.clusterq/before-setup.sh ]] || source "$CLUSTERQ_RUN_DIR/code/.clusterq/before-setup.sh"
# Set-up from the plan.
set +u
ulimit -l unlimited
set -u
[[ ! -f $CLUSTERQ_RUN_DIR/code/.clusterq/after-setup.sh ]] || source "$CLUSTERQ_RUN_DIR/code/.clusterq/after-setup.sh"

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

program=(
    ./solver
    --steps 10
)

# When a task fails, srun ends the step at once and drops the lines on their way. This pause lets them arrive.
[[ -x $CLUSTERQ_RUN_DIR/linger ]] || install /dev/stdin "$CLUSTERQ_RUN_DIR/linger" <<< $'#!/bin/sh\nsleep 0.50' || true

# The quoted part runs on the nodes, once for each task. If one task fails, all end.
srun --kill-on-bad-exit=1 --wait=0 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" --label --task-epilog="$CLUSTERQ_RUN_DIR/linger" bash -c '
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
    # The program gets a process group of its own, which a watchdog ends with this shell.
    set +eu -m
    "$@" &
    program=$!
    (tail --pid=$$ -f /dev/null && kill -KILL -- "-$program") &> /dev/null &
    watchdog=$!
    set +m
    # warn SIGNAL PID: signals, once, the topmost processes that handle it. Others would die of it.
    warn() {
        local handled child
        # The processes of Ray are below clusterq-ray. Some handle signals, but only to end.
        [[ $warned != *" $2 "* && $(< "/proc/$2/comm") != clusterq-ray ]] || return
        handled=$((0 $(sed -En "s/^Sig(Cgt|Blk):\s*/| 0x/p" "/proc/$2/status")))
        # What handles even SIGVTALRM handles all signals, as a shell with an EXIT trap does.
        if ((handled >> ($(kill -l "$1") - 1) & ~(handled >> 25) & 1)) &&
            [[ $(< "/proc/$2/comm") != @(torchrun|pt_elastic|pt_data_worker|uv|uvx|pixi|nsys|mpirun|timeout|clusterq-launch) ]]; then
            warned+=" $2 "
            : > "$CLUSTERQ_WARNED_FILE"
            kill "-$1" "$2"
        else
            for child in $(cat /proc/"$2"/task/*/children); do warn "$1" "$child"; done
        fi
    }
    on_warning() {
        kill "$timer"
        timer=
        warn USR1 "$program"
        [[ ! $terminated || $warned ]] || warn TERM "$program"
    }
    # SIGTERM is a preemption if the batch shell answers with a warning, and otherwise goes to the program.
    on_term() {
        (sleep 5 && kill -TERM -- "-$program") &> /dev/null &
        timer=$! terminated=yes
        [[ $SLURMD_NODENAME:$SLURM_LOCALID != "$CLUSTERQ_BATCH_NODE:0" ]] || kill -USR2 "$CLUSTERQ_BATCH_PID"
    }
    warned= terminated= timer=
    trap "on_warning 2> /dev/null" WINCH
    trap "on_term 2> /dev/null" TERM
    for signal in HUP INT QUIT USR1 USR2; do trap "kill -$signal $program" "$signal"; done
    while kill -0 "$program" 2> /dev/null; do wait "$program"; done
    # Some sites signal every process of a step. If the watchdog died of that, the program got it too.
    [[ ! $terminated ]] || kill -0 "$watchdog" 2> /dev/null || : > "$CLUSTERQ_WARNED_FILE"
    # A failure would end the tasks that still save.
    [[ ! $warned ]] || exit 0
    wait "$program"
' task "${program[@]}" &
step=$!
step_runs() { kill -0 "$step" 2> /dev/null; }
while step_runs && [[ ! $clusterq_warned ]]; do wait "$step" || true; done

if step_runs; then
    left=300
    [[ ! $(show_job) =~ EndTime=([0-9]+) ]] || left=$((BASH_REMATCH[1] - $(date +%s)))
    if is_preempted; then
        reason="the job is being preempted" left=$((left - 2))
    else
        reason="the time limit is near" left=$((left - 20))
        # A warning long before the limit was sent by hand.
        ((left <= 390)) || left=240
    fi
    echo "clusterq: $reason; ranks that handle SIGUSR1 get it, and have $left s to save"
    # Again and again, for ranks that are still starting.
    for ((pause = 2, deadline = SECONDS + left; ; pause *= 2)); do
        step_runs || break
        scancel --signal=28 "${clusterq_task:-$SLURM_JOB_ID}" || true
        left=$((deadline - SECONDS))
        ((left > 0)) || break
        timeout $((pause < left ? pause : left)) tail --pid="$step" -f /dev/null &
        wait $! || true
    done
    ! step_runs || { clusterq_ending=time-limit; exit; }
fi

status=0
wait "$step" || status=$?
if [[ $status == 0 && ! -e $CLUSTERQ_WARNED_FILE ]]; then
    clusterq_ending=own
elif [[ $clusterq_warned && -e $CLUSTERQ_WARNED_FILE ]]; then
    clusterq_ending=time-limit
fi
exit "$status"
