"""The script's parts, in order."""

from clusterq.plan.model import Plan
from clusterq.plan.script import container, environment, launch, packages, requeue
from clusterq.plan.script.directives import directive_lines
from clusterq.plan.script.shell import RUN_DIR, quote

MAKE_RUN_DIR_ABSOLUTE = f"[[ {RUN_DIR} == /* ]] || CLUSTERQ_RUN_DIR=$PWD/{RUN_DIR}"


def render(plan: Plan) -> str:
    """The same text wherever the run directory is: that is the script's argument."""
    header = "\n".join(["#!/bin/bash", *directive_lines(plan)])
    start = [
        "# Written by clusterq. It runs without it: sbatch [options] job.sbatch [RUN_DIRECTORY]\n"
        "# shellcheck disable=SC1090,SC1091,SC2016\n"
        "set -euo pipefail",
        _run_directory(plan),
        requeue.retry_guard(plan),
        f"cd {quote(plan.launch.workdir)}" if plan.launch.workdir else "",
        environment.activation(plan.runtime),
        environment.variables(plan),
        environment.setup(plan.runtime),
    ]
    rest = (
        [f"# The plan's own shell, as it was written.\nset +euo pipefail\n{plan.body}"]
        if plan.body
        else _launch(plan)
    )
    return "\n\n".join(filter(None, [header, *start, *rest])).rstrip("\n") + "\n"


def _run_directory(plan: Plan) -> str:
    name = "exit-$SLURM_ARRAY_TASK_ID.json" if plan.resources.array else "exit.json"
    return f"""\
export CLUSTERQ_RUN_DIR=${{1:-$PWD/clusterq-$SLURM_JOB_ID}}
{MAKE_RUN_DIR_ABSOLUTE}
set --
mkdir -p "{RUN_DIR}"

# Slurm forgets a job minutes after it ends; this file does not.
clusterq_exit_file={RUN_DIR}/{name}
rm -f "$clusterq_exit_file"
# shellcheck disable=SC2317,SC2329
record_exit() {{
    printf '{{"format": 1, "job_id": "%s", "status": %d, "time": %(%s)T}}\\n' \\
        "$SLURM_JOB_ID" "$?" -1 > "$clusterq_exit_file.new" && mv "$clusterq_exit_file.new" "$clusterq_exit_file"
}}
trap 'record_exit || true' EXIT
trap 'exit 143' TERM"""


def _launch(plan: Plan) -> list[str]:
    install = packages.install_step(plan, launch.extra_srun_words(plan))
    preparation = [
        environment.payload_snapshot(plan, needed=bool(plan.bundled or install)),
        launch.rendezvous(plan),
    ]
    exports = [
        _run_directory(plan),
        environment.variables(plan),
        environment.setup(plan.runtime),
        *preparation,
    ]
    return [
        *preparation,
        container.container_setup(plan, environment.exported_names("\n".join(exports))),
        install,
        launch.program(plan),
        launch.linger(plan),
        requeue.supervised(plan, launch.step(plan)),
    ]
