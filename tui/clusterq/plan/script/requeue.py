"""Warning the ranks before the time limit, and returning to the queue a bounded number of times."""

from clusterq.plan.model import Plan
from clusterq.plan.script.launch import TORCHRUN_PID_FILE
from clusterq.plan.script.shell import RUN_DIR

# EX_TEMPFAIL: not done, but worth another try.
OUT_OF_TIME_STATUS = 75


def retry_guard(plan: Plan) -> str:
    if not plan.requeue.enabled:
        return ""
    guard = f"""\
clusterq_max_retries={plan.requeue.max_retries}
if ((${{SLURM_RESTART_COUNT:-0}} > clusterq_max_retries)); then
    echo "clusterq: giving up after $clusterq_max_retries requeues" >&2
    exit 1
fi"""
    return guard if plan.body else f"{guard}\nclusterq_warned=\ntrap 'clusterq_warned=yes' USR1"


def supervised(plan: Plan, step: str) -> str:
    """The step, in the background if need be: the shell runs a trap only between commands."""
    requeue = plan.requeue
    if not requeue.enabled:
        return step
    grace = (requeue.warn_seconds or 0) * 4 // 5
    # A quantization that got to its end needs no further attempt. Of other programs that cannot be known.
    finished = f'\n[[ ! -e {RUN_DIR}/report.json ]] || {{ wait "$step"; exit; }}' if plan.quantize else ""
    return f"""\
{step} &
step=$!
status=0
[[ $clusterq_warned ]] || wait "$step" || status=$?
[[ $clusterq_warned ]] || exit "$status"

echo "clusterq: the time limit is near; the ranks get SIG{requeue.signal} and {grace} s to save"
{_signal_ranks(plan)} || true
timeout {grace} tail --pid="$step" --follow /dev/null || true{finished}
if ((${{SLURM_RESTART_COUNT:-0}} < clusterq_max_retries)); then
    echo "clusterq: requeueing"
    scontrol requeue {_this_job(plan)}
else
    echo "clusterq: stopped at the time limit, with all $clusterq_max_retries requeues used" >&2
fi
exit {OUT_OF_TIME_STATUS}"""


def _this_job(plan: Plan) -> str:
    """The job id of an array's last task is that of the whole array."""
    return '"${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' if plan.resources.array else '"$SLURM_JOB_ID"'


def _signal_ranks(plan: Plan) -> str:
    signal = plan.requeue.signal
    if plan.launch.launcher == "srun":
        return f"scancel --signal={signal} {_this_job(plan)}"
    return (
        "# torchrun would die of the signal, so it goes to torchrun's children.\n"
        f'srun --overlap --export=ALL bash -c \'pkill -{signal} -P "$(cat "{TORCHRUN_PID_FILE}")"\''
    )
