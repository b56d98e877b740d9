"""The batch shell's part in a requeue: it hears of the time limit or a preemption, and warns the tasks."""

from clusterq.plan.model import Plan
from clusterq.plan.program import Program
from clusterq.plan.script.ending import this_job
from clusterq.plan.script.shell import RUN_DIR
from clusterq.plan.script.supervisor import SIGWINCH
from clusterq_ptq.spec import run_files

_ATTEMPT = "$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"
# Slurm may warn a minute early, and looks at the clock twice a minute.
EARLY_SECONDS = 90


def retry_guard(plan: Plan) -> str:
    if not plan.requeue.enabled:
        return ""
    guard = f"""\
if ((${{SLURM_RESTART_COUNT:-0}} > {plan.requeue.max_retries})); then
    echo "clusterq: giving up after {plan.requeue.max_retries} requeues" >&2
    exit 1
fi"""
    if plan.body:
        return guard
    return f"""\
{guard}
# Slurm sends SIGUSR1 before the time limit. A task sends SIGUSR2 when it gets SIGTERM.
clusterq_warned=
trap 'clusterq_warned=yes' USR1
trap '! is_preempted || clusterq_warned=yes' USR2
export CLUSTERQ_BATCH_NODE=$SLURMD_NODENAME CLUSTERQ_BATCH_PID=$$
export CLUSTERQ_WARNED_FILE={RUN_DIR}/{run_files.warning_marker(_ATTEMPT)}
mkdir -p "{RUN_DIR}/{run_files.RANK_LOGS}\""""


def run_step(plan: Plan, program: Program, step: str) -> str:
    """Return the lines that run the step, and that tell the exit trap how it ended."""
    # Whatever else happened, a program that has written its report needs no further attempt.
    reported = f"[[ -e {RUN_DIR}/{run_files.REPORT} ]]"
    if not plan.requeue.enabled:
        if not program.writes_report:
            return step
        return f'status=0\n{step} || status=$?\n! {reported} || clusterq_ending=own\nexit "$status"'
    finished = reported if program.writes_report else "[[ $status == 0 && ! -e $CLUSTERQ_WARNED_FILE ]]"
    # The step runs in the background, since the shell runs a trap only between commands.
    return f"""\
{step} &
step=$!
step_runs() {{ kill -0 "$step" 2> /dev/null; }}
while step_runs && [[ ! $clusterq_warned ]]; do wait "$step" || true; done

{_warn_tasks(plan)}

status=0
wait "$step" || status=$?
if {finished}; then
    clusterq_ending=own
elif [[ $clusterq_warned && -e $CLUSTERQ_WARNED_FILE ]]; then
    clusterq_ending=time-limit
fi
exit "$status\""""


def _warn_tasks(plan: Plan) -> str:
    warn_seconds = plan.requeue.warn_seconds or 0
    # What the requeue itself may need, from a slow controller.
    margin = min(warn_seconds // 5, 20)
    return f"""\
if step_runs; then
    left={warn_seconds}
    [[ ! $(show_job) =~ EndTime=([0-9]+) ]] || left=$((BASH_REMATCH[1] - $(date +%s)))
    if is_preempted; then
        reason="the job is being preempted" left=$((left - 2))
    else
        reason="the time limit is near" left=$((left - {margin}))
        # A warning long before the limit was sent by hand.
        ((left <= {warn_seconds + EARLY_SECONDS})) || left={warn_seconds * 4 // 5}
    fi
    echo "clusterq: $reason; ranks that handle SIG{plan.requeue.signal} get it, and have $left s to save"
    # Again and again, for ranks that are still starting.
    for ((pause = 2, deadline = SECONDS + left; ; pause *= 2)); do
        step_runs || break
        scancel --signal={SIGWINCH} {this_job(plan)} || true
        left=$((deadline - SECONDS))
        ((left > 0)) || break
        timeout $((pause < left ? pause : left)) tail --pid="$step" -f /dev/null &
        wait $! || true
    done
    ! step_runs || {{ clusterq_ending=time-limit; exit; }}
fi"""
