"""Finding a conda environment by its name. Only conda knows every folder that its settings name."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.plan.environments import conda_environments, conda_program

_SECONDS = 20
_IS_ABSENT = re.compile(r"EnvironmentNameNotFound|Could not find conda environment|prefix does not exist")


def find_conda_prefix(name: str) -> Path | None:
    """Return the named environment's folder, asked of conda as the job will ask.

    The result is None if conda does not say. If there is no such environment, this raises BadInput.
    """
    program = conda_program()
    if not program:
        return None
    # For an environment that is active already, conda would not print the prefix.
    environ = dict(os.environ)
    environ.pop("CONDA_PREFIX", None)
    environ.pop("CONDA_SHLVL", None)
    try:
        answer = subprocess.run(
            [*program, name],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    if answer.returncode and _IS_ABSENT.search(answer.stderr):
        tool, known = Path(program[0]).name, [folder.name for folder in conda_environments()]
        raise BadInput(
            f"There is no conda environment named {name}.",
            f"{did_you_mean(name, known)}`{tool} env list` shows yours; a path works too.",
        )
    exported = re.search(r"^export CONDA_PREFIX=(.+)$", answer.stdout, re.MULTILINE)
    return Path(shlex.split(exported[1])[0]) if exported else None
