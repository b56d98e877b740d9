"""What beats a script's directives: the user's SBATCH_ variables, and then the command line."""

from collections.abc import Mapping

from clusterq.base.errors import BadInput
from clusterq.plan.storage import Values
from clusterq.sbatch.importer.resources import KEYS
from clusterq.sbatch.options import SBATCH, SlurmOption, Token
from clusterq.sbatch.request import Request

_NAMED_AFTER_OPTION = """
account clusters constraint cpus-per-gpu error gpus gpus-per-node gpus-per-task gres job-name mem-per-cpu mem-per-gpu
output partition qos reservation
""".split()
_VARIABLES = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_TIMELIMIT": "time",
    **{f"SBATCH_{name.upper().replace('-', '_')}": name for name in _NAMED_AFTER_OPTION},
}


def from_environment(environ: Mapping[str, str]) -> list[SlurmOption]:
    return [
        SlurmOption(name, environ[variable]) for variable, name in _VARIABLES.items() if environ.get(variable)
    ]


def in_scripts_words(flags: Values, request: Request) -> Values:
    """Return the flags with their GPUs asked for as the script does. An option overrides only its own directive."""
    resources = dict(flags.get("resources", {}))
    if not resources.keys() & {"gpus_per_node", "gpu_type"} or "gpu_request" in resources:
        return flags
    written = request.value("gpus-per-node") or request.gres_gpus or ""
    gpu_type, _, count = written.rpartition(":")
    if count:
        resources = {"gpus_per_node": count, "gpu_type": gpu_type} | resources
    if "gpus" in request and str(resources.get("gpus_per_node")).isdecimal():
        # The script's total would contradict the new count.
        total = int(resources.get("nodes") or request.nodes or 1) * int(resources["gpus_per_node"])
        total_type = resources.get("gpu_type") or (request.value("gpus") or "").rpartition(":")[0]
        gpus_in_all = f"{total_type}:{total}" if total_type else total
        resources["directives"] = [f"--gpus={gpus_in_all}", *resources.get("directives", [])]
    if request.gres_gpus and "gpus-per-node" not in request:
        gpus = filter(None, ["gpu", resources.pop("gpu_type"), str(resources.pop("gpus_per_node"))])
        others = [
            item for item in (request.value("gres") or "").split(",") if "gpu" not in item.split(":")[0]
        ]
        gres = ",".join([":".join(gpus), *others])
        resources["directives"] = [f"--gres={gres}", *resources.get("directives", [])]
    return flags | {"resources": resources}


def from_flags(flags: Values) -> list[SlurmOption]:
    """Return the options for the partial plan that clusterq's flags made. Only those that sbatch shares apply."""
    given = {key: value for key, value in flags.items() if not isinstance(value, dict)}
    for table, values in flags.items():
        if isinstance(values, dict):
            given |= {f"{table}.{key}": value for key, value in values.items()}
    # Each key is taken out as it becomes an option, so what is left at the end cannot be set.
    options = [SlurmOption(name, str(given.pop(key))) for name, key in KEYS.items() if key in given]
    if "resources.gpus_per_node" in given:
        parts = [given.pop("resources.gpu_type", None), given.pop("resources.gpus_per_node")]
        count = ":".join(str(part) for part in parts if part not in (None, ""))
        if given.get("resources.gpu_request") == "gres":
            del given["resources.gpu_request"]
            options.append(SlurmOption("gres", f"gpu:{count}"))
        else:
            options.append(SlurmOption("gpus-per-node", count))
    if given.get("resources.exclusive") is True:
        options.append(SlurmOption("exclusive"))
        del given["resources.exclusive"]
    if "requeue.enabled" in given:
        options.append(SlurmOption("requeue" if given.pop("requeue.enabled") else "no-requeue"))
    for directive in given.pop("resources.directives", []):
        options += _options_in(directive)
    if given:
        raise BadInput(
            f"A script is submitted unchanged, so {next(iter(given))} cannot be set; only sbatch's own flags can.",
            "Edit the script, or turn it into a plan with `clusterq import`.",
        )
    return options


def _options_in(directive: str) -> list[SlurmOption]:
    words = [directive] if "=" in directive else directive.split(maxsplit=1)
    parsed = SBATCH.parse([Token(word, 0) for word in words])
    if parsed.mistakes or parsed.end < len(words):
        raise BadInput(
            f"--directive {directive} is not one sbatch option.", "Write it as in --directive=--nice=10."
        )
    return parsed.options
