"""The command and the variables with which a step becomes a shell in the job's environment and container."""

import os
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

from clusterq.plan.program import with_interpreter
from clusterq.services.shell.surroundings import NodeView, Surroundings
from clusterq.services.shell.variables import shell_variables
from clusterq.slurm.jobs import Job
from clusterq.slurm.sbatch import isolated_environ

# The job's variables travel under this prefix, so that they change neither srun nor the way into a container.
_PREFIX = "CLUSTERQ_JOB_ENV_"
_SHELL_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Bash exports a function, such as `module`, under such a name.
_FUNCTION_NAME = re.compile(r"BASH_FUNC_[\w:.-]+(%%|\(\))")


class Entrance(NamedTuple):
    argv: list[str]
    variables: dict[str, str]
    # How the shell's surroundings differ from the program's, if they do.
    shortfall: str

    @property
    def is_frozen(self) -> bool:
        """Tell whether programs in the shell read the job's frozen code."""
        return self.variables.get(f"{_PREFIX}CLUSTERQ_CODE_JOB") == self.variables.get(
            f"{_PREFIX}SLURM_JOB_ID", ""
        )


def entrance(job: Job, node: str, view: NodeView, command: Sequence[str]) -> Entrance:
    """Return the way in. Without a command, it leads to a shell."""
    place, prefix, variables, shortfall = view.program, [], {}, ""
    if place and place.is_contained:
        if "user" in place.namespaces:
            prefix = _join_container(place)
        elif image := place.environ.get("APPTAINER_CONTAINER") or place.environ.get("SINGULARITY_CONTAINER"):
            variables = _apptainer_settings(view)
            prefix = _start_image_again(image, place)
        else:
            place, shortfall = None, f"The job's container on {node} admits nobody, so this is outside it."
    place = place or view.outside
    if not place:
        shortfall = f"No process of job {job.id} shows its environment, so this has your present one."
        place = Surroundings(0, isolated_environ(), job.workdir, False, [], [])

    for name, value in shell_variables(place.environ, job, node).items():
        if _SHELL_NAME.fullmatch(name):
            variables[_PREFIX + name] = value
        elif _FUNCTION_NAME.fullmatch(name):
            variables[name] = value
    variables |= {
        "CLUSTERQ_ENTER": (files(__package__) / "enter.sh").read_text(encoding="utf-8"),
        "CLUSTERQ_FOLDER": place.folder,
        "CLUSTERQ_SHELL": os.environ.get("SHELL") or "bash",
        "CLUSTERQ_PROMPT": f"[job {job.id} on {node}]",
    }
    # `env` looks for bash on the job's PATH, which inside an image is not this machine's.
    search_path = place.environ.get("PATH") or os.defpath
    bash = [
        "/usr/bin/env",
        f"PATH={search_path}:/usr/bin:/bin",
        "bash",
        "--norc",
        "-c",
        'eval "$CLUSTERQ_ENTER"',
    ]
    return Entrance([*prefix, *bash, "clusterq", *with_interpreter(command)], variables, shortfall)


def _join_container(place: Surroundings) -> list[str]:
    """Return the command that joins a container which runs without root, as those of pyxis and Apptainer do.

    It is the program's very container, with its mounts and whatever it has written.
    """
    namespaces = [f"--{kind}" for kind in place.namespaces]
    return ["nsenter", f"--target={place.pid}", *namespaces, "--preserve-credentials", "--root", "--wd", "--"]


def _apptainer_settings(view: NodeView) -> dict[str, str]:
    """Return the variables with which the job started Apptainer. A module may have put that on its PATH."""
    of_job = view.outside.environ if view.outside else {}
    settings = {
        name: value for name, value in of_job.items() if name.startswith(("APPTAINER_", "SINGULARITY_"))
    }
    search_path = os.pathsep.join(filter(None, [of_job.get("PATH"), os.environ.get("PATH")]))
    return settings | {"PATH": search_path, "HOME": os.path.expanduser("~")}


def _start_image_again(image: str, place: Surroundings) -> list[str]:
    """Return the command that starts the image with the same mounts. Only root can join a setuid Apptainer's."""
    program = "apptainer" if "APPTAINER_CONTAINER" in place.environ else "singularity"
    words = [program, "--silent", "exec"]
    for bind in place.binds:
        words += ["--bind", bind]
    if place.environ.get("CUDA_VISIBLE_DEVICES"):
        words.append("--nv")
    return [*words, "--pwd", "/", image]
