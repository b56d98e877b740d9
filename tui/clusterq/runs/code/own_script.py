"""Freezing the code of a script that is submitted unchanged. The hook reaches the job through its environment."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from clusterq.plan.environments import active_prefix
from clusterq.runs.code.request import CodeRequest
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.record import Run
from clusterq.sbatch.script import Script
from clusterq_ptq.spec import run_files

# Bash expands BASH_ENV, and passes over a file that is empty or gone. So the value itself has to stop the job.
# Without the code's record, the node does not see the run directory, and the script runs as under plain sbatch.
_STOP_IF_DAMAGED = (
    "$({ [[ -s $CLUSTERQ_CODE/.clusterq/bash-env.sh && -s $CLUSTERQ_CODE/.clusterq/begin.sh"
    f" || ! -e ${{CLUSTERQ_CODE%/*}}/{run_files.CODE_RECORD} ]]; }} 2> /dev/null ||"
    """ { echo "clusterq: error: the job's frozen code is gone from $CLUSTERQ_CODE" >&2; kill $$; })"""
)


def freeze_for_script(
    run: Run,
    script: Script,
    arguments: Sequence[str],
    environ: Mapping[str, str],
    snapshot: Snapshot,
    *,
    freeze: bool,
) -> dict[str, str]:
    """Give the run its code, and return the variables that make the script's shell read from it."""
    request = CodeRequest()
    request.add_place(run.workdir, environ.get("PYTHONPATH", ""), active_prefix())
    request.add_inline_shell(os.fsdecode(script.source.raw), run.workdir)
    request.add_command(["sbatch", *arguments], run.workdir)
    obstacle = _obstacle(script) if freeze else ""
    note = f"The code is not frozen, since {obstacle}." if obstacle else ""
    snapshot.give_to_script(run.folder, request, freezes=freeze and not obstacle, note=note)
    if not (run.folder / run_files.CODE_TOOLS / "bash-env.sh").exists():
        return {}
    # What would have been read in its place: the agent's start, or Lmod's.
    before = environ.get("BASH_ENV", "")
    if before == "$CLUSTERQ_AGENT_START":
        before = environ["CLUSTERQ_AGENT_START"]
    return {
        # Bash expands this value, so the path itself cannot stand in it.
        "BASH_ENV": f"$CLUSTERQ_CODE/.clusterq/bash-env.sh{_STOP_IF_DAMAGED}",
        "CLUSTERQ_CODE": str(run.folder / run_files.CODE),
        "CLUSTERQ_CODE_JOB": "waiting",
        "CLUSTERQ_CODE_BASH_ENV": before,
    }


def _obstacle(script: Script) -> str:
    if not any(PurePath(word).name == "bash" for word in script.source.interpreter):
        return "the script is not Bash's"
    export = script.request.value("export") or "ALL"
    if "ALL" not in export.upper().split(","):
        return "--export keeps the job from getting its environment"
    return ""
