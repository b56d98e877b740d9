"""Running the step inside an image: mounts, variables, and the flags of pyxis or Apptainer."""

import os
from pathlib import Path

from clusterq.plan.model import Plan
from clusterq.plan.paths import is_local
from clusterq.plan.script.packages import packages_root
from clusterq.plan.script.shell import RUN_DIR, array, quote, quote_item

# What the script puts between `srun` and the program.
CONTAINER_WORDS = '"${container[@]}"'


def needed_folders(plan: Plan) -> list[str]:
    """Folders that the job writes to, which have to exist before they can be mounted."""
    folders = [packages_root(plan)]
    if plan.quantize and plan.quantize.export_dir:
        # The export is staged beside its folder, then renamed.
        folders.append(str(Path(plan.quantize.export_dir).parent))
    return [folder for folder in folders if folder]


def derived_mounts(plan: Plan) -> list[str]:
    """The plan's own paths, each to be seen inside under the same name."""
    paths = [plan.launch.workdir, plan.runtime.wheels, plan.runtime.modelopt_source, *needed_folders(plan)]
    if job := plan.quantize:
        # A recipe may import the files beside it.
        paths += [job.model, job.dataset, str(Path(job.recipe).parent), *_link_targets(job.model)]
    local = {path for path in paths if path and is_local(path) and path != "/"}
    paths += [os.path.realpath(path) for path in local if any(_holds(other, path) for other in local)]
    local = {path for path in paths if path and is_local(path) and path != "/"}
    return sorted(path for path in local if not any(_holds(other, path) for other in local))


def _holds(folder: str, path: str) -> bool:
    return path.startswith(f"{folder}/")


def _link_targets(model: str) -> set[str]:
    """A snapshot in the hub's cache holds only links, to files outside it."""
    if not is_local(model) or not os.path.isdir(model):
        return set()
    return {str(entry.resolve().parent) for entry in Path(model).glob("*") if entry.is_symlink()}


def container_setup(plan: Plan, variables: list[str]) -> str:
    runtime = plan.runtime
    if not runtime.image:
        return ""
    # The user's mount of a place wins over ours.
    taken = {_destination(mount) for mount in runtime.mounts}
    mounts = [f"{path}:{path}" for path in derived_mounts(plan) if path not in taken]
    mounts += [mount if ":" in mount else f"{mount}:{mount}" for mount in runtime.mounts]
    folders = " ".join(['"$HF_HOME" "$HF_HUB_CACHE"', *map(quote, needed_folders(plan))])
    lines = [
        "# The image sees the job's paths under their own names.",
        f"mkdir -p {folders}",
        f'mounts="{RUN_DIR}:{RUN_DIR},$HF_HOME:$HF_HOME,$HF_HUB_CACHE:$HF_HUB_CACHE"',
        *(f"mounts+={quote(f',{mount}')}" for mount in mounts),
        '[[ ! -f $HF_TOKEN_PATH ]] || mounts+=",$HF_TOKEN_PATH:$HF_TOKEN_PATH:ro"',
    ]
    names = list(dict.fromkeys([*variables, *runtime.pass_env]))
    engine = _pyxis if runtime.engine == "pyxis" else _apptainer
    lines += engine(plan, runtime.image, names)
    if "PATH" in runtime.env:
        lines.append(f"container+=(env {quote_item('PATH=' + runtime.env['PATH'])})")
    return "\n".join(lines)


def _destination(mount: str) -> str:
    return [*mount.split(":"), mount][1]


def _pyxis(plan: Plan, image: str, names: list[str]) -> list[str]:
    flags = [
        quote_item(f"--container-image={image}"),
        '--container-mounts="$mounts"',
        quote_item(f"--container-workdir={plan.launch.workdir}"),
        quote_item(f"--container-env={','.join(names)}"),
    ]
    return ["# The image's own variables win unless --container-env names them.", array("container", flags)]


def _apptainer(plan: Plan, image: str, names: list[str]) -> list[str]:
    on_cpu = not plan.resources.gpus_per_node or (plan.bundled and plan.bundled.device == "cpu")
    words = [
        # Without --no-eval, Apptainer runs the values of variables through a shell.
        "apptainer exec --no-eval" + ("" if on_cpu else " --nv"),
        '--bind "$mounts"',
        f"--pwd {quote_item(plan.launch.workdir or '.')}",
        quote_item(image if is_local(image) or "://" in image else f"docker://{image.replace('#', '/')}"),
    ]
    return [
        "# The image's own variables win unless these override them.",
        f"for name in {' '.join(names)}; do",
        '    [[ ! -v $name ]] || export "APPTAINERENV_$name=${!name}"',
        "done",
        array("container", words),
    ]
