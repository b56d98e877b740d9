"""What the script does as it ends: notice a preemption, record its status, and go back into the queue."""

from textwrap import indent

from clusterq.plan.model import Plan
from clusterq.plan.script.shell import RUN_DIR
from clusterq_ptq.spec import run_files

# EX_TEMPFAIL: not done, but worth another try.
OUT_OF_TIME_STATUS = 75
# The function of request.py. A script that has it runs right with other counts of nodes, tasks and GPUs.
NOTE_REQUEST = "clusterq_note_request"

_RECORD = """\
printf '{"format": 1, "job_id": "%s", "restarts": %d, "status": %d, "started": %d, "time": %(%s)T}\\n' \\
    "$SLURM_JOB_ID" "${SLURM_RESTART_COUNT:-0}" "$status" "$clusterq_started" -1 > "$clusterq_exit_file.new" &&
    mv "$clusterq_exit_file.new" "$clusterq_exit_file\""""

_MARK_LOG = """\
# Other jobs may write to the same log.
mark_log() {
    local line="clusterq: job $SLURM_JOB_ID of ${CLUSTERQ_RUN_DIR##*/} $1"
    echo "$line"
    [[ /dev/stdout -ef /dev/stderr ]] || echo "$line" >&2
}
mark_log starts"""

_NOTICE_PREEMPTION = """\
if [[ $clusterq_ending != own ]] && is_preempted; then
    echo "clusterq: preempted before the program finished" >&2
    {then}
fi"""


def this_job(plan: Plan) -> str:
    """Return the job's id as a shell word. That of an array's last task would name the whole array."""
    if plan.resources.array:
        return '"${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"'
    # The script of a sweep's array sets this variable.
    return '"${clusterq_task:-$SLURM_JOB_ID}"'


def exit_trap(plan: Plan) -> str:
    name = run_files.task_exit("$SLURM_ARRAY_TASK_ID") if plan.resources.array else run_files.EXIT
    shares_log = bool(plan.resources.output or plan.resources.error)
    parts = [_MARK_LOG] if shares_log else []
    on_exit = ["local status=$?", "set +e", "trap '' TERM"]
    on_term = "exit 143"

    # A body may start no step, and then a preemption's grace time does not disturb it.
    if plan.requeue.enabled or not plan.body:
        parts.append(_preemption_test(plan))
        then = "clusterq_ending=preempted" if plan.requeue.enabled else "status=143"
        on_exit.append(_NOTICE_PREEMPTION.format(then=then))
        on_term = "clusterq_ending=own; exit 143"
    if plan.requeue.enabled:
        on_exit.append(f"[[ $clusterq_ending != @(time-limit|preempted) ]] || status={OUT_OF_TIME_STATUS}")
    on_exit += [_RECORD, NOTE_REQUEST]
    if plan.requeue.enabled:
        on_exit.append(_requeue(plan))
    if shares_log:
        on_exit.append("mark_log ends")
    on_exit.append('exit "$status"')

    earlier_exits = run_files.earlier_exits("$clusterq_exit_file")
    body = indent("\n".join(on_exit), "    ")
    parts.append(f"""\
# Slurm forgets a job minutes after it ends; this file does not.
clusterq_exit_file={RUN_DIR}/{name}
printf -v clusterq_started '%(%s)T' -1
[[ ! -s $clusterq_exit_file ]] || cat "$clusterq_exit_file" >> "{earlier_exits}" || true
rm -f "$clusterq_exit_file"
clusterq_on_exit() {{
{body}
}}
trap clusterq_on_exit EXIT
trap '{on_term}' TERM""")
    return "\n\n".join(parts)


def _preemption_test(plan: Plan) -> str:
    return f"""\
# In a preemption's grace time Slurm signals only the steps, and takes the script's end for the job's own.
# So ask it, unless the program is known to have come to its own end.
clusterq_ending=
show_job() {{ SLURM_TIME_FORMAT=%s timeout 20 scontrol show job {this_job(plan)} 2> /dev/null; }}
is_preempted() {{ [[ $(show_job) =~ JobState=(RUNNING|SIGNALING).*PreemptTime=[0-9] ]]; }}"""


def _requeue(plan: Plan) -> str:
    retries = plan.requeue.max_retries
    return f"""\
if [[ $clusterq_ending == @(time-limit|preempted) ]] && ((${{SLURM_RESTART_COUNT:-0}} < {retries})); then
    echo "clusterq: requeueing"
    # From 24.05 on, Slurm itself requeues a preempted job that ends. Asked too, it would do so twice.
    [[ $clusterq_ending == preempted && $(scontrol --version) != *" 2"[0-3].* ]] &&
        [[ $(scontrol show partition "$SLURM_JOB_PARTITION") =~ PreemptMode=[A-Z,]*REQUEUE ]] ||
        scontrol requeue {this_job(plan)}
elif [[ $clusterq_ending == time-limit ]]; then
    echo "clusterq: stopped at the time limit, with all {retries} requeues used" >&2
elif [[ $clusterq_ending == preempted ]]; then
    echo "clusterq: all {retries} requeues are used" >&2
fi"""
