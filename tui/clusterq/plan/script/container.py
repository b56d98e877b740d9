"""Running the step inside an image: mounts, variables, and the flags of pyxis or Apptainer."""

import os

from clusterq.plan.model import Plan
from clusterq.plan.paths import is_local
from clusterq.plan.program import Program
from clusterq.plan.script import frozen_code
from clusterq.plan.script.packages import packages_root
from clusterq.plan.script.shell import RUN_DIR, array, quote, quote_item

# What the script puts between `srun` and the program.
CONTAINER_WORDS = '"${container[@]}"'


def _needed_folders(plan: Plan, program: Program) -> list[str]:
    """Return the folders that the job writes to, which have to exist before they can be mounted."""
    folders = [packages_root(plan, program), *program.output_folders]
    return [folder for folder in folders if folder]


def derived_mounts(plan: Plan, program: Program) -> list[str]:
    """Return the plan's own paths, each to be seen inside under the same name."""
    named = [plan.launch.workdir, plan.runtime.wheels, plan.runtime.modelopt_source]
    named += [*_needed_folders(plan, program), *program.input_paths]
    paths = {path for path in named if path and is_local(path) and path != "/"}
    # A path inside another needs no mount of its own. But it may be a link that leads outside.
    targets = {os.path.realpath(path) for path in paths if _is_inside_any(path, paths)}
    paths |= targets - {"/"}
    return sorted(path for path in paths if not _is_inside_any(path, paths))


def _is_inside_any(path: str, folders: set[str]) -> bool:
    return any(path.startswith(f"{folder}/") for folder in folders)


def container_setup(plan: Plan, program: Program, variables: list[str]) -> str:
    runtime = plan.runtime
    if not runtime.image:
        return ""
    # The user's mount of a place wins over ours.
    taken = {_destination(mount) for mount in runtime.mounts}
    mounts = [f"{path}:{path}" for path in derived_mounts(plan, program) if path not in taken]
    for mount in runtime.mounts:
        mounts.append(mount if ":" in mount else f"{mount}:{mount}")
    folders = " ".join(['"$HF_HOME" "$HF_HUB_CACHE"', *map(quote, _needed_folders(plan, program))])
    lines = [
        "# The image sees the job's paths under their own names.",
        f"mkdir -p {folders}",
        f'mounts="{RUN_DIR}:{RUN_DIR},$HF_HOME:$HF_HOME,$HF_HUB_CACHE:$HF_HUB_CACHE"',
    ]
    for mount in mounts:
        lines.append("mounts+=" + quote(f",{mount}"))
    lines.append('[[ ! -f $HF_TOKEN_PATH ]] || mounts+=",$HF_TOKEN_PATH:$HF_TOKEN_PATH:ro"')
    lines += frozen_code.mounts(plan)
    names = list(dict.fromkeys([*variables, *runtime.pass_env]))
    if runtime.engine == "pyxis":
        lines += _pyxis(plan, runtime.image, names)
    else:
        lines += _apptainer(plan, program, runtime.image, names)
    if "PATH" in runtime.env:
        lines.append(f"container+=(env {quote_item('PATH=' + runtime.env['PATH'])})")
    return "\n".join(lines)


def _destination(mount: str) -> str:
    source, *rest = mount.split(":")
    return rest[0] if rest else source


def _pyxis(plan: Plan, image: str, names: list[str]) -> list[str]:
    flags = [
        quote_item(f"--container-image={image}"),
        '--container-mounts="$mounts"',
        quote_item(f"--container-workdir={plan.launch.workdir}"),
        quote_item(f"--container-env={','.join(names)}"),
    ]
    return ["# The image's own variables win unless --container-env names them.", array("container", flags)]


def _apptainer(plan: Plan, program: Program, image: str, names: list[str]) -> list[str]:
    # Without --no-eval, Apptainer runs the values of variables through a shell.
    command = "apptainer exec --no-eval"
    if plan.resources.gpus_per_node and program.device != "cpu":
        command += " --nv"
    if not is_local(image) and "://" not in image:
        # pyxis writes registry#image, where Apptainer wants a URL.
        image = "docker://" + image.replace("#", "/")
    words = [
        command,
        '--bind "$mounts"',
        f"--pwd {quote_item(plan.launch.workdir or '.')}",
        quote_item(image),
    ]
    return [
        "# The image's own variables win unless these override them.",
        f"for name in {' '.join(names)}; do",
        '    [[ ! -v $name ]] || export "APPTAINERENV_$name=${!name}"',
        "done",
        array("container", words),
    ]
