"""Directives as a plan's resources. Whatever has no key of its own stays a directive."""

import re

from pydantic import ValidationError

from clusterq.plan.merge import nest
from clusterq.plan.model import Plan
from clusterq.sbatch.importer.result import Imported
from clusterq.sbatch.options import SlurmOption
from clusterq.sbatch.request import Request, whole_number

_COUNTS = ("nodes", "ntasks-per-node", "cpus-per-task")
_TEXTS = (
    "partition account qos mem time constraint exclude nodelist reservation dependency array output error"
)
_ABOUT_THE_SUBMIT = ("wait", "parsable", "test-only", "wrap")
KEYS = {
    "job-name": "name",
    "chdir": "launch.workdir",
    **{
        name: f"resources.{name.replace('-', '_')}"
        for name in (*_COUNTS, *_TEXTS.split(), "mail-user", "mail-type")
    },
}


def import_resources(options: list[SlurmOption]) -> Imported:
    request, imported = Request(options), Imported()
    taken = _take_gpus(request, imported) | _take_tasks(request, imported)
    if mail_types := [option.value or "" for option in options if option.name == "mail-type"]:
        request.options["mail-type"] = SlurmOption("mail-type", ",".join(mail_types))
    for name, option in request.options.items():
        if name in taken:
            continue
        value = whole_number(option.value) if name in _COUNTS else option.value
        if option.word == "--exclusive":
            imported.keys["resources.exclusive"] = True
        elif name in KEYS and value is not None and is_valid(KEYS[name], value):
            imported.keys[KEYS[name]] = value
        elif option.known:
            _keep(option, imported)
        else:
            # A plugin's option may add up when repeated.
            for repeat in options:
                if repeat.name == name:
                    _keep(repeat, imported)
    if "resources.nodes" not in imported.keys:
        _settle_nodes(request, imported)
    return imported


def is_valid(key: str, value: object) -> bool:
    try:
        Plan.model_validate({"body": "true", **nest({key: value})})
    except ValidationError:
        return False
    return True


def _keep(option: SlurmOption, imported: Imported) -> None:
    if option.name in _ABOUT_THE_SUBMIT or not is_valid("resources.directives", [option.word]):
        imported.remark(f"{option.word} is left out: a plan cannot hold it.", option.line)
        return
    imported.add("resources.directives", option.word)
    if not option.known or option.name in KEYS:
        imported.remark(f"{option.word} is not understood, and is carried over as a directive.", option.line)


def _take_gpus(request: Request, imported: Imported) -> set[str]:
    """Put the GPUs into the plan, and return the names of the options that this used up."""
    in_gres = "gpus-per-node" not in request and "," not in (request.value("gres") or "")
    if in_gres:
        name, asked = "gres", request.gres_gpus
    else:
        name, asked = "gpus-per-node", request.value("gpus-per-node")
    match = re.fullmatch(r"(?:([\w.-]+):)?([1-9][0-9]{0,2})", asked or "")
    if match:
        imported.keys |= {"resources.gpus_per_node": int(match[2]), "resources.gpu_type": match[1]}
        imported.keys["resources.gpu_request"] = name
        return {name}
    # The script's own way of asking stays a directive, and the plan must not add one.
    count = request.gpus_per_node
    imported.keys["resources.gpus_per_node"] = count if count and count <= 1024 else 0
    imported.keys["resources.gpu_request"] = "none"
    return set()


def _take_tasks(request: Request, imported: Imported) -> set[str]:
    """Turn --ntasks into a count for each node, which stays right when the nodes change."""
    nodes, per_node = request.nodes, request.tasks_per_node
    if not (nodes and per_node and request.number("ntasks") == nodes * per_node):
        return set()
    if max(nodes, per_node) > 1_000_000 or request.number("ntasks-per-node") not in (None, per_node):
        return set()
    imported.keys |= {"resources.nodes": nodes, "resources.ntasks_per_node": per_node}
    return {"ntasks", "nodes"}


def _settle_nodes(request: Request, imported: Imported) -> None:
    least = request.nodes or whole_number((request.value("nodes") or "").partition("-")[0])
    if least and is_valid("resources.nodes", least):
        imported.keys["resources.nodes"] = least
    elif (
        "nodes" not in request
        and "nodelist" not in request
        and any(name in request for name in ("ntasks", "gpus"))
    ):
        imported.remark(
            "The script leaves the node count to Slurm. The plan has 1; set resources.nodes for more."
        )
