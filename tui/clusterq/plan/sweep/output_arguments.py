"""Finding the paths that a user's program is told to write, by the names that programs give such options and keys.

A path that two runs share stops the submit. So a value counts only if it can be a path, and an option only if it is
not likely to name an input.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from clusterq.plan.command_line import SHELL_TOKEN
from clusterq.plan.outputs import absolute, workdir_of
from clusterq.plan.storage import Values
from clusterq.plan.sweep.settings_files import settings_in
from clusterq.plan.texts import readers_of

_PLACE = r"_?(dir|directory|folder|path|file|filename|prefix)"
# The names of each kind of option.
_KINDS = {
    "written": rf"out|output|(\w+_)?(out|output|save){_PLACE}|(out|output|save)_(to|model|jsonl?|csv)"
    rf"|(dump|export|results?|work|run|exp|default_root){_PLACE}|(log|metrics|report)_?(file|path)",
    # These also name an optimizer, a shell's option or a strategy, or they compare two numbers.
    "vague": r"o|save|results?|tee|>",
    # A trainer writes these, and an evaluation reads them.
    "checkpoint": rf"(ckpt|checkpoints?){_PLACE}",
    # Loggers make a folder in these for each name of a run.
    "log folder": r"(logs?|logging|tensorboard|tb)_?(dir|folder)",
    "run name": r"((run|exp|experiment)_?)?name",
}
_READS_CHECKPOINTS = re.compile(r"(?i).*(eval|infer|predict|generate|sample|score|bench)[^/]*")

_NO_PATH = re.compile(
    r"(?i)-.*|[<>;&|()\n]|[\d.]*\d|/dev/.*|true|false|none|null|no|yes|jsonl?|csv|tsv|yaml|te?xt|table|std(out|err)|"
)
_LIKE_A_PATH = re.compile(r"[^=]*(/.*|\.[A-Za-z]\w*)|(out|res|run|log|ckpt|checkpoint|exp)[\w-]*")
# Such a path is taken for an output if it does not exist, unless its option names an input.
_NAMES_OUTPUT = re.compile(r"(\.*/)*(out|outputs?|results?|runs|ckpts?|checkpoints?)(/\S*|\.[a-z]+)")
_NAMES_INPUT = re.compile(r"(?i)data|input|init|load|from|pretrained|teacher|base|source|src|^-*model$")
# What the job fills in may hold its id, or the time.
_FILLED_LATER = re.compile(r"[$`%]|\{output}")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)}")
_OF_THE_JOB = ("SLURM", "CLUSTERQ_", "TMPDIR")
_OWN_TO_A_JOB = re.compile(r"SLURM_(ARRAY_)?(JOB|TASK)_?ID|CLUSTERQ_RUN_DIR|\{output}")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*['"]?(\w+)['"]?(.*)\n[\s\S]*?^\t*\1$""", re.MULTILINE)


class Output(NamedTuple):
    # As they are written, such as --out and results.json.
    option: str
    path: str
    # What two runs must not have in common: the absolute path, with the variables that are known at the submit.
    place: str
    # The file that holds it, if the command does not.
    settings_file: str = ""


def outputs_of(values: Values, label: str) -> list[Output]:
    """Return what a run's arguments, redirections, variables and settings files name as outputs."""
    words, code = _words(values)
    candidates = list(_candidates(values, words, code))
    run_names = [item.path for item in candidates if _kind_of(item.option) == "run name"]
    outputs = []
    for item in candidates:
        kind = _kind_of(item.option)
        if _NO_PATH.fullmatch(item.path) or _FILLED_LATER.search(item.place):
            continue
        if kind == "log folder":
            outputs.append(item._replace(place="/".join([item.place, *run_names])))
        elif kind == "checkpoint":
            if not _is_only_read(item.place, values, words):
                outputs.append(item)
        elif kind == "written" or (kind == "vague" and _LIKE_A_PATH.fullmatch(item.path)):
            outputs.append(item)
    # Any place or name that the command gives may be what keeps the runs apart.
    if any(_kind_of(item.option) != "vague" for item in candidates) or outputs or "cd" in words:
        return outputs
    folder = workdir_of({"launch": _table(values, "launch")})
    return list(_new_paths(values, words, folder)) or _in_settings_files(values, words, folder, label)


def _new_paths(values: Values, words: list[str], folder: str) -> Iterator[Output]:
    """Yield the arguments that are named like outputs, and that would have to exist if they were inputs."""
    runtime = _table(values, "runtime")
    waits = values.get("after") or _table(values, "resources").get("dependency")
    if waits or runtime.get("setup") or runtime.get("image"):
        return
    for before, word in zip(["", *words], words, strict=False):
        name, _, path = word.rpartition("=")
        option = name or (before if before.startswith("-") else "the argument")
        if not _NAMES_OUTPUT.fullmatch(path) or _FILLED_LATER.search(path) or before.endswith((">", "-a")):
            continue
        place = absolute(path, folder)
        # A folder that is not here may be on the nodes alone.
        is_here = os.path.isdir("/" + place.split("/")[1] if path.startswith("/") else folder)
        if is_here and not os.path.lexists(place) and not _NAMES_INPUT.search(option):
            yield Output(option, path, place)


def _in_settings_files(values: Values, words: list[str], folder: str, label: str) -> list[Output]:
    """Return the outputs that the command's settings files hold, unless it may override them."""
    settings: dict[str, Output] = {}
    others = [str(value) for value in _table(_table(values, "runtime"), "env").values()]
    for word in words:
        path = word.rpartition("=")[2]
        found = settings_in(absolute(path, folder))
        # A later file overrides an earlier one.
        settings |= {key: Output(key, value, absolute(value, folder), path) for key, value in found}
        if not found:
            others.append(word)
    if any(label in text or _OWN_TO_A_JOB.search(text) for text in others):
        return []
    # As in `--opts OUTPUT_DIR x` or `--set=output_dir=x`.
    overridden = {part for text in others for part in re.split(r"[=, ]", text)}
    outputs = []
    for key, item in settings.items():
        is_path = re.search(f"(?i){_PLACE}$", key) or _LIKE_A_PATH.fullmatch(item.path)
        is_certain = not _NO_PATH.fullmatch(item.path) and not re.search(r"[$%{?]", item.path)
        if _kind_of(key) == "written" and is_path and is_certain and key not in overridden:
            outputs.append(item)
    return outputs


@lru_cache(1024)
def _kind_of(option: str) -> str | None:
    """Go by the option's last word, or by its last two, as of hydra.run.dir."""
    words = option.lstrip("-+").replace("-", "_").lower().split(".")
    for kind, names in _KINDS.items():
        if re.fullmatch(names, words[-1]) or re.fullmatch(names, "_".join(words[-2:])):
            return kind
    return None


def _is_only_read(checkpoint: str, values: Values, words: list[str]) -> bool:
    if values.get("after") or os.path.isfile(checkpoint):
        return True
    programs = [word for word in words if word.endswith((".py", ".sh"))] or words[:3]
    return os.path.isdir(checkpoint) and any(map(_READS_CHECKPOINTS.fullmatch, programs))


def _words(values: Values) -> tuple[list[str], str]:
    """Return the words of the command and the body without their quotes, and the shell code among them."""
    command = values.get("command")
    given = [str(word) for word in command] if isinstance(command, list) else []
    words, code = [], ""
    for text, reader in [*zip(given, readers_of(given), strict=True), (values.get("body") or "", "shell")]:
        if reader == "plain":
            words.append(text)
        elif reader == "shell":
            code += f"{text}\n"
            for token in SHELL_TOKEN.finditer(_HERE_DOCUMENT.sub(r"\2", str(text))):
                if not token["skipped"]:
                    words.append(token[0].replace('"', "").replace("'", ""))
    return words, code


def _candidates(values: Values, words: list[str], code: str) -> Iterator[Output]:
    """Yield each option of a known kind, following the code's `cd` and its assignments."""
    folder = workdir_of({"launch": _table(values, "launch")})
    used = {plain or braced for plain, braced in _VARIABLE.findall(code)}
    variables = {
        name: os.environ[name] for name in used & os.environ.keys() if not name.startswith(_OF_THE_JOB)
    }

    def expanded(text: str) -> str:
        return _VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), text)

    of_plan = [(name, str(value)) for name, value in _table(_table(values, "runtime"), "env").items()]
    for option, value in [*of_plan, *_options(words)]:
        if option in used:
            # It counts where it is used, since the rest of the path may tell the runs apart.
            variables[option] = expanded(value)
        elif option == "cd":
            folder = absolute(expanded(value), folder)
        elif _kind_of(option):
            yield Output(option, value, absolute(expanded(value), folder))


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    for before, word, following in zip(["", *words], words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if equals:
            yield name, value
        elif word.startswith("-") or word in ("cd", "tee"):
            yield word, following
        # Runs may well append to one file, with >>.
        elif word in (">", "1>", "2>") and not before.endswith(">"):
            yield ">", following


def _table(values: Values, name: str) -> Values:
    table = values.get(name)
    return table if isinstance(table, dict) else {}
