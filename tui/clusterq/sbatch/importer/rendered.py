"""A script that clusterq wrote, read back by its structure.

The result is rendered again and compared, so an edit that this module does not know is never lost.
"""

import re
from collections.abc import Sequence

from clusterq.plan.model import CommTest, Plan, Quantize, Section
from clusterq.plan.payload import PACKAGE, REQUIREMENTS
from clusterq.plan.script.container import derived_mounts
from clusterq.plan.script.render import render
from clusterq.sbatch.importer.earlier import as_first_released
from clusterq.sbatch.importer.result import Imported, Tangled
from clusterq.sbatch.request import whole_number
from clusterq.sbatch.script import Script
from clusterq.sbatch.shell.model import Assignment, Command

_OWN_SRUN_FLAGS = ("--kill-on-bad-exit=1", "--wait=0", "--export=ALL", "--label")
_OWN_VARIABLES = {"PYTHONUNBUFFERED": "1"}


def import_rendered(script: Script, imported: Imported) -> None:
    commands = [command for command in script.trace.commands if not command.shell.parent]
    is_set = [command for command in commands if command.name == "set" and not command.place.branches]
    body_starts = next(
        (command.line for command in is_set if command.arguments == ["+euo", "pipefail"]), None
    )
    end = body_starts or len(script.lines)
    setup_starts = next((c.line for c in is_set if c.arguments == ["+u"] and c.line < end), end)
    setup_ends = max((c.line for c in is_set if c.arguments == ["-u"] and c.line < end), default=end)
    imported.keys["runtime.setup"] = "\n".join(script.lines[setup_starts : setup_ends - 1])
    own = [command for command in commands if command.line < setup_starts or setup_ends < command.line < end]
    made = [
        assignment
        for assignment in script.trace.assignments
        if not assignment.shell.parent
        and not setup_starts <= assignment.variable.line <= setup_ends
        and assignment.variable.line < end
    ]
    _take_own_directives(script, made, imported)
    _take_runtime(own, made, imported)
    try:
        if body_starts:
            imported.keys["body"] = "\n".join(script.lines[body_starts:])
        else:
            _take_launch(script, own, made, imported)
        plan = Plan.model_validate(imported.values)
        again = render(plan) if _values(made, "clusterq_exit_file") else as_first_released(plan)
    except (ValueError, LookupError):
        raise Tangled("it was changed after clusterq wrote it") from None
    theirs, ours = _code_lines(script.source.text), _code_lines(again)
    if [text for _, text in theirs] != [text for _, text in ours]:
        changed = (number for (number, text), (_, own) in zip(theirs, ours, strict=False) if text != own)
        raise Tangled("it is not as this clusterq would write it", next(changed, None))


def _code_lines(text: str) -> list[tuple[int, str]]:
    lines = enumerate((line.strip() for line in text.split("\n")), start=1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def _take_own_directives(script: Script, made: list[Assignment], imported: Imported) -> None:
    keys, own = imported.keys, {"--open-mode=append"}
    if re.fullmatch(r"clusterq-%\w+(_%a)?\.log", keys.get("resources.output", "")):
        del keys["resources.output"]
    if re.fullmatch(r"clusterq-%\w+(_%a)?\.err", keys.get("resources.error", "")):
        keys |= {"resources.error": None, "launch.separate_stderr": True}
    if retries := _values(made, "clusterq_max_retries") or _values(made, "max_retries"):
        signal = script.request.value("signal") or ""
        keys |= {"requeue.enabled": True, "requeue.max_retries": whole_number(retries[0])}
        keys["requeue.warn_seconds"] = whole_number(signal.removeprefix("B:USR1@"))
        sent = re.search(r"(?:pkill -|scancel --signal=)(\w+)", script.source.text)
        keys["requeue.signal"] = sent[1] if sent and sent[1] != "USR1" else None
        own |= {"--requeue", f"--signal=B:USR1@{keys['requeue.warn_seconds']}"}
    elif "no-requeue" in script.request:
        keys["requeue.enabled"] = False
        own.add("--no-requeue")
    keys["resources.directives"] = [word for word in keys.get("resources.directives", []) if word not in own]


def _values(made: list[Assignment], name: str) -> list[str]:
    """The items of its last assignment."""
    last = [assignment.variable.items for assignment in made if assignment.name == name][-1:]
    return [item.text for items in last for item in items]


def _take_runtime(commands: list[Command], made: list[Assignment], imported: Imported) -> None:
    keys = imported.keys
    for command in commands:
        words = [word.text for word in command.words]
        if words[:1] == ["cd"] and len(words) == 2:
            keys["launch.workdir"] = words[1]
        elif words[:2] == ["module", "load"]:
            imported.add("runtime.modules", *words[2:])
        elif words[1:3] == ["shell.bash", "activate"]:
            keys["runtime.conda"] = words[-1]
        elif words[:1] == ["source"] and words[-1].endswith("/bin/activate"):
            keys["runtime.venv"] = words[-1].removesuffix("/bin/activate")
    env = keys["runtime.env"] = {}
    has_cache = any(
        assignment.name == "HF_TOKEN_PATH" and not assignment.variable.value.is_literal for assignment in made
    )
    for assignment in made:
        name, value = assignment.name, assignment.variable.value
        if not assignment.declared or assignment.place.branches or _OWN_VARIABLES.get(name) == value.text:
            continue
        if name == "PATH" and not value.is_literal:
            keys["runtime.path"] = value.text[:-2].split(":")
        elif (name, value.text) == ("HF_HUB_OFFLINE", "1"):
            keys["runtime.offline"] = True
        elif name == "HF_HOME" and has_cache and value.is_literal:
            keys["runtime.cache"] = value.text
        elif value.is_literal and not (name == "HF_HUB_CACHE" and "runtime.cache" in keys):
            env[name] = value.text


def _take_launch(script: Script, commands: list[Command], made: list[Assignment], imported: Imported) -> None:
    keys = imported.keys
    steps = [command for command in commands if command.own_step and not command.place.branches]
    step, *_ = (command for command in steps if command.inner and not command.place.captured)
    _take_program(_values(made, "program"), imported)
    container = _values(made, "container")
    flags = [word.text for word in step.words[1:]]
    flags = flags[: flags.index(container[0] if container else "bash")]
    for flag in flags:
        if flag.startswith("--mpi=") and "launch.mpi" not in keys:
            keys["launch.mpi"] = flag.removeprefix("--mpi=")
        elif flag not in _OWN_SRUN_FLAGS and not script.trace.holes_in(flag):
            imported.add("launch.srun_flags", flag)
    ranks = [
        a.variable.value.text for a in script.trace.assignments if a.shell is step.inner and a.name == "ranks"
    ]
    keys["launch.launcher"] = "torchrun" if ranks else "srun"
    if ranks:
        keys["launch.nproc_per_node"] = whole_number(ranks[0])
        keys.pop("resources.ntasks_per_node", None)
        if not keys["launch.nproc_per_node"] and keys["resources.gpu_request"] == "none":
            keys |= {"resources.gpu_request": None, "resources.gpus_per_node": 0}
    if "--nv" in container and not keys["resources.gpus_per_node"]:
        # The site does not have Slurm count its GPUs, so only the ranks tell of them.
        keys["resources.gpus_per_node"] = keys.get("launch.nproc_per_node") or keys.get(
            "resources.ntasks_per_node"
        )
    for command in steps:
        if any(word.basename == "install_packages.py" for word in command.program):
            _take_packages(command.arguments, imported)
    if container:
        _take_container(script, container, made, imported)


def _take_program(words: list[str], imported: Imported) -> None:
    if words[:2] == ["nsys", "profile"] and "%q{RANK}" in "".join(words[:4]):
        words, imported.keys["launch.nsys"] = words[4:], True
        while words[0].startswith("-"):
            imported.add("launch.nsys_flags", words.pop(0))
    bundled: dict[str, tuple[str, type[Section]]] = {
        PACKAGE: ("quantize", Quantize),
        f"{PACKAGE}.comm_test": ("comm_test", CommTest),
    }
    if words[:2] != ["python3", "-m"] or "".join(words[2:3]) not in bundled:
        imported.keys["command"] = words
        return
    table, model = bundled[words[2]]
    given: dict[str, object] = {}
    for word in words[3:]:
        flag, equals, value = word.removeprefix("--").partition("=")
        key = flag.removeprefix("no-").replace("-", "_")
        if key == "skip_layers":
            imported.add(f"{table}.{key}", value)
        elif key != "run_dir":
            given[key] = value if equals else not flag.startswith("no-")
    typed = model.model_validate(given).model_dump(exclude_unset=True)
    imported.keys |= {f"{table}.{key}": value for key, value in typed.items()}


def _take_packages(arguments: Sequence[str], imported: Imported) -> None:
    for word in arguments:
        flag, _, value = word.partition("=")
        if key := {"--wheels": "wheels", "--source": "modelopt_source"}.get(flag):
            imported.keys[f"runtime.{key}"] = value
    for_payload = REQUIREMENTS if "quantize.model" in imported.keys else ()
    imported.add(
        "runtime.packages", *(w for w in arguments[arguments.index("--") + 1 :] if w not in for_payload)
    )


def _take_container(script: Script, words: list[str], made: list[Assignment], imported: Imported) -> None:
    keys, is_pyxis = imported.keys, words[0] != "apptainer"
    keys["runtime.container"] = "pyxis" if is_pyxis else "apptainer"
    keys["runtime.image"] = words[0].removeprefix("--container-image=") if is_pyxis else words[-1]
    plan = Plan.model_validate(imported.values)
    derived = {f"{path}:{path}" for path in derived_mounts(plan)}
    added = [
        assignment.variable.value.text
        for assignment in made
        if assignment.name == "mounts" and not assignment.place.branches
    ]
    mounts = added[-1].removeprefix(added[0]).split(",")[1:]
    imported.add("runtime.mounts", *(mount for mount in mounts if mount not in derived))
    # The names that the script hands to the container, less those that a plan without pass_env hands over.
    listed = r"--container-env=([\w,]+)|^for name in ([\w ]+);"
    theirs, ours = (
        re.findall(r"\w+", "".join(re.findall(listed, text, re.MULTILINE)[-1]))
        for text in (script.source.text, render(plan))
    )
    imported.add("runtime.pass_env", *(name for name in theirs if name not in ours))
