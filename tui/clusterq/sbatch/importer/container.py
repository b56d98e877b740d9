"""pyxis's and Apptainer's words as a plan's image and mounts, where the plan would start it in the same way."""

from pathlib import PurePosixPath

from clusterq.sbatch.importer.known_text import changes_folder, known_text
from clusterq.sbatch.importer.result import Imported
from clusterq.sbatch.script import Script
from clusterq.sbatch.shell.model import Command
from clusterq.sbatch.shell.wrappers import PYTHON

_VARIABLES_WIN = "In the plan's container, the variables that the script exports win over the image's."


def take_pyxis(script: Script, flags: dict[str, str | None], imported: Imported) -> None:
    """Move pyxis's flags into the plan, unless the container starts in another folder than the job's."""
    chdir, workdir = script.request.value("chdir"), flags.get("container-workdir")
    # A program that is named by its full path does not depend on the folder.
    starts_alike = workdir == chdir if workdir else _program_of(imported.keys["command"]).startswith("/")
    if not flags.get("container-image") or changes_folder(script) or not starts_alike:
        return
    flags.pop("container-workdir", None)
    imported.remark(_VARIABLES_WIN)
    imported.keys |= {"runtime.image": flags.pop("container-image"), "runtime.container": "pyxis"}
    imported.add("runtime.mounts", *filter(None, (flags.pop("container-mounts", None) or "").split(",")))
    imported.add("runtime.pass_env", *filter(None, (flags.pop("container-env", None) or "").split(",")))


def _program_of(command: list[str]) -> str:
    """Return the file or module that the command runs, behind Python and its options."""
    words = command[1:] if PYTHON.fullmatch(PurePosixPath(command[0]).name) else command
    return next((word for word in words if not word.startswith("-")), "")


def take_apptainer(script: Script, launch: Command, imported: Imported) -> bool:
    """Tell whether the launch's wrappers were a plain `apptainer exec`, and are now in the plan."""
    if [word.text for word in launch.wrappers[:2]] != ["apptainer", "exec"] or changes_folder(script):
        return False
    words = [known_text(word.text, script, imported) for word in launch.wrappers[2:]]
    mounts, uses_gpus = [], False
    while len(words) > 1:
        flag, _, value = words.pop(0).partition("=")
        if flag in ("--bind", "-B"):
            mounts += (value or words.pop(0)).split(",")
        elif flag == "--nv":
            uses_gpus = True
        else:
            return False
    has_gpus = bool(imported.keys["resources.gpus_per_node"])
    if not words or not words[0].endswith(".sif") or uses_gpus != has_gpus:
        return False
    imported.keys |= {"runtime.image": words[0], "runtime.mounts": mounts}
    imported.remark(_VARIABLES_WIN)
    return True
