"""The shell that stands between Slurm and a task's program, in a job that may be requeued.

Slurm's own signals will not do. They reach torchrun, not its ranks; they kill a program that has no
handler; and a task cannot tell the SIGTERM of a preemption from that of a cancel. So:

1. The batch shell decides that the ranks are to save, and sends the tasks SIGWINCH, which harms nobody.
2. Each task's shell then sends the plan's signal to those of its processes that handle it.
3. At a SIGTERM, a task prods the batch shell, which asks Slurm. If no SIGWINCH follows, it was no
   preemption, and the program gets the SIGTERM.

The text goes between single quotes, and has to work in an image that has only bash and coreutils.
"""

from clusterq.plan.model import Plan
from clusterq.plan.program import Program

# By number, since the scancel of Slurm 22.05 does not know the name.
SIGWINCH = 28

# These handle signals only to pass them on or to die, so the search goes on below them.
_GO_BETWEENS = "torchrun|pt_elastic|pt_data_worker|uv|uvx|pixi|nsys|mpirun|timeout|clusterq-launch"

_WARN = f"""\
# warn SIGNAL PID: signals, once, the topmost processes that handle it. Others would die of it.
warn() {{
    local handled child
    # The processes of Ray are below clusterq-ray. Some handle signals, but only to end.
    [[ $warned != *" $2 "* && $(< "/proc/$2/comm") != clusterq-ray ]] || return
    handled=$((0 $(sed -En "s/^Sig(Cgt|Blk):\\s*/| 0x/p" "/proc/$2/status")))
    # What handles even SIGVTALRM handles all signals, as a shell with an EXIT trap does.
    if ((handled >> ($(kill -l "$1") - 1) & ~(handled >> 25) & 1)) &&
        [[ $(< "/proc/$2/comm") != @({_GO_BETWEENS}) ]]; then
        warned+=" $2 "
        : > "$CLUSTERQ_WARNED_FILE"
        kill "-$1" "$2"
    else
        for child in $(cat /proc/"$2"/task/*/children); do warn "$1" "$child"; done
    fi
}}"""


def supervise(plan: Plan, program: Program, command: str) -> str:
    """Return the end of a task's shell, which runs `command`."""
    if not plan.requeue.enabled:
        return f"exec {command}"
    # Where a report tells a finished run from a saved one, the program's own status can stand.
    spare_peers = ""
    if not program.writes_report:
        spare_peers = "\n# A failure would end the tasks that still save.\n[[ ! $warned ]] || exit 0"
    return f"""\
# The program gets a process group of its own, which a watchdog ends with this shell.
set +eu -m
{command} &
program=$!
(tail --pid=$$ -f /dev/null && kill -KILL -- "-$program") &> /dev/null &
watchdog=$!
set +m
{_WARN}
on_warning() {{
    kill "$timer"
    timer=
    warn {plan.requeue.signal} "$program"
    [[ ! $terminated || $warned ]] || warn TERM "$program"
}}
# SIGTERM is a preemption if the batch shell answers with a warning, and otherwise goes to the program.
on_term() {{
    (sleep 5 && kill -TERM -- "-$program") &> /dev/null &
    timer=$! terminated=yes
    [[ $SLURMD_NODENAME:$SLURM_LOCALID != "$CLUSTERQ_BATCH_NODE:0" ]] || kill -USR2 "$CLUSTERQ_BATCH_PID"
}}
warned= terminated= timer=
trap "on_warning 2> /dev/null" WINCH
trap "on_term 2> /dev/null" TERM
for signal in HUP INT QUIT USR1 USR2; do trap "kill -$signal $program" "$signal"; done
while kill -0 "$program" 2> /dev/null; do wait "$program"; done
# Some sites signal every process of a step. If the watchdog died of that, the program got it too.
[[ ! $terminated ]] || kill -0 "$watchdog" 2> /dev/null || : > "$CLUSTERQ_WARNED_FILE"{spare_peers}
wait "$program\""""
