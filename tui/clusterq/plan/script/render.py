"""The script's parts, in order."""

from clusterq.plan.model import Plan
from clusterq.plan.program import Program
from clusterq.plan.script import (
    agent,
    alerts,
    container,
    ending,
    environment,
    frozen_code,
    gate,
    launch,
    packages,
    requeue,
)
from clusterq.plan.script.directives import directive_lines
from clusterq.plan.script.embedded_plan import BODY_HEADING, with_plan
from clusterq.plan.script.request import follow_request
from clusterq.plan.script.shell import RUN_DIR, quote

_PREFACE = "# Written by clusterq. It runs without it: sbatch [options] job.sbatch [RUN_DIRECTORY]"

_STRICT_MODE = """\
# shellcheck disable=SC1090,SC1091,SC2016,SC2317,SC2329
set -euo pipefail"""

_RUN_DIRECTORY = f"""\
export CLUSTERQ_RUN_DIR=${{1:-$PWD/clusterq-$SLURM_JOB_ID}}
[[ {RUN_DIR} == /* ]] || CLUSTERQ_RUN_DIR=$PWD/{RUN_DIR}
set --
mkdir -p "{RUN_DIR}\""""


def render(plan: Plan, program: Program) -> str:
    """Return the job's script. It is the same wherever the run directory is, since that is the script's argument."""
    parts = [
        _STRICT_MODE,
        _RUN_DIRECTORY,
        gate.hand_to_stored_script(plan),
        ending.exit_trap(plan),
        follow_request(plan),
        gate.stop_if_refused(plan),
        requeue.retry_guard(plan),
        alerts.on_hang(plan),
        alerts.pass_on(plan),
        frozen_code.begin(plan),
        f"cd {quote(plan.launch.workdir)}" if plan.launch.workdir else "",
        environment.activation(plan.runtime),
        environment.variables(plan, program),
        frozen_code.around_setup(plan, environment.setup(plan.runtime)),
        agent.in_batch_shell(plan),
        frozen_code.before_body(plan),
    ]
    parts += [BODY_HEADING + plan.body] if plan.body else _launch(plan, program)
    commands = "\n\n".join(filter(None, parts)).rstrip("\n") + "\n"
    return "\n".join(["#!/bin/bash", *directive_lines(plan), "", _PREFACE, with_plan(plan, commands)])


def _launch(plan: Plan, program: Program) -> list[str]:
    preparation = [
        environment.payload_snapshot(plan, program),
        launch.rendezvous(plan, program),
        launch.prepare_launcher(plan),
        packages.install_command(plan, program),
    ]
    # An image has to be told the name of every variable that these parts export.
    exports = [
        _RUN_DIRECTORY,
        requeue.retry_guard(plan),
        environment.variables(plan, program),
        frozen_code.begin(plan),
        environment.setup(plan.runtime),
        *preparation,
    ]
    return [
        *preparation,
        container.container_setup(plan, program, environment.exported_names("\n".join(exports))),
        launch.launcher_flags_array(plan),
        launch.program_array(plan, program),
        launch.linger(plan),
        requeue.run_step(plan, program, launch.step(plan, program)),
    ]
